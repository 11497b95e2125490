"""Find the changes that lie in no node or weight: in the sizes, order or names of inputs and outputs."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from onnx_seam.chain.loader import PartSet
from onnx_seam.chain.parts import Finding, Part
from onnx_seam.graph.index import Graph
from onnx_seam.graph.storage.hashing import FileHasher
from onnx_seam.shapes.inference import infer_types
from onnx_seam.util.messages import quoted
from verifier.job.input_sizes import sizes_fixed_by_parts
from verifier.job.job import Job
from verifier.job.tensor_names import RenamedParts
from verifier.verdict.hashes import as_written
from verifier.verdict.structure import Change


def interface_changes(
    job: Job, renamed: RenamedParts, hashes: FileHasher, node_changes: list[Finding]
) -> list[Finding]:
    """Compare the parts' inputs and outputs with the source's. `node_changes` come from `find_changes`."""
    # `partition` declares only sizes that it has proved, so its own files need no second look.
    skipped = as_written(renamed.found, hashes) | {change.part for change in node_changes}
    return [
        *_frozen_boundaries(job, [part for part in job.parts if part.file not in skipped]),
        *_reordered_interfaces(job.source, renamed.found),
        *(Finding(file, name, Change.RENAMED(own=own, name=name)) for file, own, name in renamed.guessed),
    ]


def _frozen_boundaries(job: Job, parts: list[Part]) -> Iterator[Finding]:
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
    sizes, _ = sizes_fixed_by_parts(source.all_inputs, PartSet(job.parts, []))
    types = infer_types(source, sizes, job.setup.backends.baseline)
    for part, name, spec in declared:
        made = types[name].leaf.shape
        if made is not None and not spec.leaf.accepts(made):
            yield Finding(part.file, name, Change.FROZEN(name=name, taken=spec, made=types[name]))


def _reordered_interfaces(source: Graph, found: PartSet) -> Iterator[Finding]:
    """Find inputs or outputs in another order, which would break an application that goes by position."""
    listed = {entry.file: entry for entry in found.manifest.parts} if found.manifest else {}
    if found.manifest:
        last, manifest = found.parts[-1], found.manifest
        yield from _reordered(last, "inputs", (tensor.name for tensor in manifest.inputs), source.inputs)
        yield from _reordered(last, "outputs", (tensor.name for tensor in manifest.outputs), source.outputs)
    for part in found.parts:
        if entry := listed.get(part.file):
            yield from _reordered(part, "inputs", part.inputs, (tensor.name for tensor in entry.inputs))
            yield from _reordered(part, "outputs", part.outputs, (tensor.name for tensor in entry.outputs))
            continue
        if len(found.parts) == 1:
            yield from _reordered(part, "inputs", part.inputs, source.inputs)
        if source.outputs.keys() <= part.outputs.keys():
            yield from _reordered(part, "outputs", part.outputs, source.outputs)


def _reordered(
    part: Part, side: str, candidate: Iterable[str], reference: Iterable[str]
) -> Iterator[Finding]:
    """Yield a change if the names that two lists share are in another order."""
    candidate, reference = list(candidate), list(reference)
    new = [name for name in candidate if name in reference]
    old = [name for name in reference if name in candidate]
    if new != old:
        change = Change.REORDERED(side=side, candidate=quoted(new), reference=quoted(old))
        yield Finding(part.file, new[0], change)
