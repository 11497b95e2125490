"""Changes that lie in no node or weight: a file's hash, or a part's declared sizes and order of tensors."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from onnx_seam.chain.loader import PartSet
from onnx_seam.chain.parts import Finding, Part
from onnx_seam.graph.index import Graph
from onnx_seam.graph.storage.model import FileHasher
from onnx_seam.shapes.inference import infer_types
from onnx_seam.util.messages import quoted
from verifier.job.input_sizes import sizes_fixed_by_parts
from verifier.job.job import Job
from verifier.verdict.structure import Change


class ListedFile(NamedTuple):
    part: str  # one that reads it
    path: Path
    sha256: str | None  # as the manifest gives it


def files_with_hashes(found: PartSet) -> list[ListedFile]:
    """List each part's files. One that several parts share is there for each of them."""
    listed = {part.file: part for part in found.manifest.parts} if found.manifest else {}
    files = []
    for part in found.parts:
        if record := listed.get(part.file):
            digests = {data.file: data.sha256 for data in record.data}
            files.append(ListedFile(part.file, part.model.path, record.sha256))
            files += [
                ListedFile(part.file, path, digests.get(name))
                for name, path in part.model.named_files.items()
            ]
    return files


def as_written(found: PartSet, hashes: FileHasher) -> set[str]:
    """Name the parts that are, byte for byte, what their manifest says was written."""
    files = files_with_hashes(found)
    edited = {file.part for file in files if file.sha256 is None or file.sha256 != hashes.get(file.path)}
    return {file.part for file in files} - edited


def hash_warnings(source: Graph, found: PartSet, hashes: FileHasher, changes: list[Finding]) -> Iterator[str]:
    edited = {
        file.part: None
        for file in files_with_hashes(found)
        if file.sha256 not in (None, hashes.get(file.path))
    }
    if edited:
        same = (
            ""
            if {change.part for change in changes} & edited.keys()
            else ", though not in any node or weight"
        )
        yield f"changed since the manifest was written (its hash differs){same}: {quoted(edited)}"
    if changes and found.manifest and found.manifest.source.sha256:
        record, model = found.manifest.source, source.model
        with FileHasher(model.files) as actual:
            recorded = [record.sha256, *(data.sha256 for data in record.data)]
            if list(map(actual.get, model.files))[: len(recorded)] != recorded:
                yield (
                    f"the parts were cut from another file than this {model.name}: "
                    "its hash differs from the manifest's"
                )


def frozen_boundaries(job: Job, parts: list[Part]) -> Iterator[Finding]:
    """Find a size that a part insists on, and that does not follow from the sizes of the model's inputs."""
    source = job.source
    declared = [
        (part, name, spec)
        for part in parts
        for name, spec in part.inputs.items()
        if name in source.producer and name not in job.reference.inner_inputs
        if any(isinstance(size, int) for size in spec.leaf.shape or ())
    ]
    if not declared:
        return
    sizes, _ = sizes_fixed_by_parts(source.inputs | source.defaults, PartSet(job.parts, []))
    types = infer_types(source, sizes, job.setup.backends.baseline)
    for part, name, spec in declared:
        made = types[name].leaf.shape
        if made is not None and not spec.leaf.accepts(made):
            yield Finding(part.file, name, Change.FROZEN(name=name, taken=spec, made=types[name]))


def reordered_interfaces(source: Graph, found: PartSet) -> Iterator[Finding]:
    """An application that feeds or reads by position would get other tensors."""
    listed = {entry.file: entry for entry in found.manifest.parts} if found.manifest else {}
    if found.manifest:
        last = found.parts[-1]
        yield from _reordered(
            last, "inputs", (tensor.name for tensor in found.manifest.inputs), source.inputs
        )
        yield from _reordered(
            last, "outputs", (tensor.name for tensor in found.manifest.outputs), source.outputs
        )
    for part in found.parts:
        if entry := listed.get(part.file):
            yield from _reordered(part, "inputs", part.inputs, (tensor.name for tensor in entry.inputs))
            yield from _reordered(part, "outputs", part.outputs, (tensor.name for tensor in entry.outputs))
            continue
        if len(found.parts) == 1:
            yield from _reordered(part, "inputs", part.inputs, source.inputs)
        if source.outputs.keys() <= part.outputs.keys():
            yield from _reordered(part, "outputs", part.outputs, source.outputs)


def _reordered(part: Part, side: str, ours: Iterable[str], theirs: Iterable[str]) -> Iterator[Finding]:
    ours, theirs = list(ours), list(theirs)
    new, old = [name for name in ours if name in theirs], [name for name in theirs if name in ours]
    if new != old:
        yield Finding(part.file, new[0], Change.REORDERED(side=side, ours=quoted(new), theirs=quoted(old)))
