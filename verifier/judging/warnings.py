"""What the user should know beside the verdict."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from partitioner.common.errors import quoted
from partitioner.common.notation import format_shape
from partitioner.metrics.forms import inverse, moves_channels, order_on_entering
from partitioner.model.graph import Graph
from partitioner.model.sizes import fix_sizes
from partitioner.model.storage.hashing import Hashes
from partitioner.model.tensors import Shape, TensorSpec
from partitioner.options.shared import SizeOptions
from partitioner.parts.findings import Finding
from partitioner.parts.loading import PartSet
from partitioner.parts.part import Part
from verifier.judging.blind_spots import unseen_by_limits, unseen_on_the_board
from verifier.judging.tally import Tally
from verifier.results.records import CHAINED, Row
from verifier.running.job import Job

_NOISE_MARGIN = 4


def sizes_fixed_by_parts(
    specs: dict[str, TensorSpec], found: PartSet
) -> tuple[dict[str, TensorSpec], list[str]]:
    """Parts that were made for fixed sizes are tested at those. Unless the manifest asked for that, warn."""
    shapes: dict[str, Shape] = {}
    for part in found.parts:
        for name, spec in part.inputs.items():
            open_shape = specs[name].shape if name in specs else ()
            if spec.shape and (open_shape is None or len(open_shape) == len(spec.shape)):
                taken = _in_source_order(part, name, specs[name])
                pairs = zip(shapes.get(name, open_shape or taken), taken, strict=True)
                shape = tuple(
                    new if isinstance(new, int) and not isinstance(old, int) else old for old, new in pairs
                )
                if shape != open_shape and any(isinstance(size, int) for size in shape):
                    shapes[name] = shape
    intended = (
        {tensor.name: tuple(tensor.shape or ()) for tensor in found.manifest.inputs} if found.manifest else {}
    )
    # Where shape arithmetic was folded, an input that gave only its size is read by no part.
    read = {name for part in found.parts for name in part.inputs}
    for name in intended.keys() & specs.keys() - read:
        if any(isinstance(size, int) for size in intended[name]) and specs[name].accepts(intended[name]):
            shapes[name] = intended[name]
    warnings = [
        f"the parts take {name!r} only as {format_shape(shape)}, where the source takes "
        f"{format_shape(specs[name].shape)}, so only that was tested"
        for name, shape in shapes.items()
        if intended.get(name) != shape
    ]
    # A model's own symbols, such as "length / 2", need not be ones that a user could type.
    numbers = {name: [n if isinstance(n, int) else None for n in shape] for name, shape in shapes.items()}
    return fix_sizes(specs, SizeOptions(numbers)), warnings


def _in_source_order(part: Part, name: str, own: TensorSpec) -> Shape:
    """Return the shape in which a part takes a model input, with the channels where the source has them."""
    shape, order = part.inputs[name].shape or (), order_on_entering(part.graph, name)
    if order is None or len(order) != len(shape) or not moves_channels(order) or own.shape is None:
        return shape

    def clashes(candidate: Shape) -> int:
        """Count the sizes that the source fixes and this shape does not repeat."""
        return sum(
            isinstance(old, int) and old != new for old, new in zip(own.shape or (), candidate, strict=True)
        )

    return min(shape, tuple(shape[axis] for axis in inverse(order)), key=clashes)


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


def as_written(found: PartSet, hashes: Hashes) -> set[str]:
    """Name the parts that are, byte for byte, what their manifest says was written."""
    files = files_with_hashes(found)
    edited = {file.part for file in files if file.sha256 is None or file.sha256 != hashes.get(file.path)}
    return {file.part for file in files} - edited


def hash_warnings(source: Graph, found: PartSet, hashes: Hashes, changes: list[Finding]) -> Iterator[str]:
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
        with Hashes(model.files) as actual:
            recorded = [record.sha256, *(data.sha256 for data in record.data)]
            if list(map(actual.get, model.files))[: len(recorded)] != recorded:
                yield (
                    f"the parts were cut from another file than this {model.name}: "
                    "its hash differs from the manifest's"
                )


def run_warnings(job: Job, tally: Tally, verdict: str) -> Iterator[str]:
    tolerances = job.setup.tolerances
    if tally.overflow:
        yield f"in {tally.overflow.part}, {tally.overflow.reason}"
    yield from tally.warnings
    yield from unseen_on_the_board(job, tally)
    yield from _coverage_warnings(job.source, job.parts)
    yield from _noise_warnings(tally.rows)
    compared = [(name, part.file, part.device) for part in job.parts for name in part.outputs]
    yield from (f"{where} matches no compared tensor" for where in tolerances.idle_rules(compared))
    if verdict != "fail":
        yield from unseen_by_limits(job, tally)
        yield from tally.evidence.warnings()
    if tolerances.general.min_top1 is not None and not any(row.metrics.top1_rows for row in tally.rows):
        yield "--min-top1 applies to no output: none holds float scores along its last axis"


def _coverage_warnings(source: Graph, parts: list[Part]) -> Iterator[str]:
    if foreign := [name for part in parts for name in part.outputs if not source.has_tensor(name)]:
        yield f"the source has no tensor named {quoted(foreign)}, so only what is made from that was compared"


def _noise_warnings(rows: list[Row]) -> Iterator[str]:
    failing = [row for row in rows if row.mode == CHAINED and row.metrics.status == "fail"]
    if failing and all(
        row.noise_floor and (row.metrics.max_abs_error or 0) <= _NOISE_MARGIN * row.noise_floor
        for row in failing
    ):
        yield (
            f"every failing error is within {_NOISE_MARGIN} times the "
            "unsplit source's own on the same backend, "
            "so the backend or its optimisation is the likelier cause than the split"
        )
