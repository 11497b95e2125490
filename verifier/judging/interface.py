"""Changes that lie in no node or weight: a part takes fewer sizes, or has its tensors in another order."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from partitioner.common.errors import quoted
from partitioner.model.graph import Graph
from partitioner.parts.findings import Finding
from partitioner.parts.loading import PartSet
from partitioner.parts.part import Part
from partitioner.shapes.inference import infer_types
from verifier.judging.structure import Change
from verifier.running.job import Job
from verifier.running.made_for import sizes_fixed_by_parts


def frozen_boundaries(job: Job, parts: list[Part]) -> Iterator[Finding]:
    """Find a size that a part insists on, and that does not follow from the sizes of the model's inputs."""
    source = job.source
    declared = [
        (part, name, spec)
        for part in parts
        for name, spec in part.inputs.items()
        if name in source.producer and name not in job.borrowed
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
