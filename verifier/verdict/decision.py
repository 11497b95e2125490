"""The verdict: whether a run shows the parts to be right, shows them to be wrong, or cannot tell."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from onnx_seam.chain.manifest import FALLBACK_DEVICE
from onnx_seam.chain.parts import Finding, Part
from onnx_seam.compare.results import TensorResult
from onnx_seam.util.messages import Kind, Message, counted, quoted
from verifier.job.job import Job
from verifier.verdict.run_results import RunResults

_CPU = "the CPU"


class Inconclusive(Kind):
    """Why a run that found nothing wrong does not show the parts to be right, and what would settle it."""

    NOT_ON_PLANNED_RUNTIME = (
        "The {device} parts ran on the CPU, and not where they were compiled. "
        "To check them there, add {flags}"
    )
    NOT_ON_DEVICE = (
        "{provider} took no node of {listed}, so the CPU ran them, which shows nothing of the device. "
        "Split with --provider to get parts that it takes."
    )
    NOT_RECORDED = (
        "{part} has no recording in {listed}, so there it was run here instead. "
        "Beside its expected_N files, save the board's output_N.npy, output_N.bin or outputs.npz."
    )
    NOTHING_FINITE = (
        "On these inputs, {source} gives only NaN, Inf or empty outputs. "
        "Give values that suit it, with --range NAME=LO,HI, --value NAME=V or --inputs FILE."
    )
    ONE_CLASS = (
        "Only --min-top1 checks {tensor!r}, and on generated inputs the source picks class {picked} "
        "in all of {rows}. Give real data with --inputs."
    )


def has_failed(job: Job, results: RunResults, changes: list[Finding]) -> bool:
    """Tell whether the samples, or under --exact the structure, show the parts to be wrong."""
    results.fail_rows_of_missed_metrics()
    return results.verdict == "fail" or bool(changes and job.setup.tolerances.general.exact)


def missing_evidence(job: Job, results: RunResults, changes: list[Finding]) -> Iterator[Message]:
    """Yield each reason why samples that all match still do not show the parts to be right."""
    yield from _missing_recordings(job, results)
    yield from _parts_left_to_the_cpu(job, results)
    # The source's own nodes, on the source's own backend, are right for every input.
    if not changes and results.verdict == "exact" and places_of(job, results) == [_CPU]:
        return
    has_finite = any(row.metrics.finite_count for row in results.deciding_rows)
    # A changed part is known to be right only by its numbers, so then the outputs must have some.
    if not has_finite or (changes and not results.coverage.has_finite_output):
        yield Inconclusive.NOTHING_FINITE(source=job.source.model.name)
    for name, rows in () if job.setup.has_given_inputs else checked_only_by_top1(job, results).items():
        if (picked := only_class(rows)) is not None:
            count = counted(sum(row.metrics.top1_rows for row in rows), "row")
            yield Inconclusive.ONE_CLASS(tensor=name, picked=picked, rows=count)


def places_of(job: Job, results: RunResults) -> list[str]:
    """Name where the parts really ran, in the order of the chain."""
    recorded = {part for part, _ in results.recordings()}

    def place(part: Part) -> str:
        choice = job.choice(part)
        if part.file in recorded:
            return "a board"
        if choice.name != job.setup.backends.baseline.name:
            return choice.name if choice.provider is None else f"{choice.name}'s {choice.provider}"
        return _CPU if choice.provider is None or part.file in results.left_to_the_cpu else choice.provider

    return list(dict.fromkeys(map(place, job.parts)))


def checked_only_by_top1(job: Job, results: RunResults) -> dict[str, list[TensorResult]]:
    """Return the results of each output that differs from the source's, and has no limit but on top-1."""
    by_tensor: dict[str, list[TensorResult]] = {}
    for row in results.deciding_rows:
        if row.metrics.top1_rows:
            by_tensor.setdefault(row.tensor, []).append(row)

    def is_unchecked(rows: list[TensorResult]) -> bool:
        limits = job.setup.tolerances.of(rows[0].tensor, rows[0].part, rows[0].device)
        differs = any(row.metrics.status == "pass" and row.metrics.mismatches for row in rows)
        return differs and limits.min_top1 is not None and not (limits.has_metric or limits.has_value_limit)

    return {name: rows for name, rows in by_tensor.items() if is_unchecked(rows)}


def only_class(rows: list[TensorResult]) -> int | None:
    """Return the class that the source picks in every row of these results, if it picks no other."""
    classes = {row.metrics.top1_only for row in rows}
    return classes.pop() if len(classes) == 1 else None


def _parts_left_to_the_cpu(job: Job, results: RunResults) -> Iterator[Message]:
    """Name the parts of which their provider took no node.

    A provider that is set for every device has nothing to show of the parts that were made for the CPU,
    as long as it took some other.
    """
    meant = [part for part in job.parts if job.choice(part).provider]
    on_devices = [
        part for part in meant if part.device != FALLBACK_DEVICE or part.device in job.setup.backends.choices
    ]
    left = [part for part in on_devices if part.file in results.left_to_the_cpu]
    if all(part.file in results.left_to_the_cpu for part in meant):
        left = meant
    if left:
        files = [part.file for part in left]
        provider = job.choice(left[0]).provider
        yield Inconclusive.NOT_ON_DEVICE(provider=provider, listed=quoted(files), parts=files)


def _missing_recordings(job: Job, results: RunResults) -> Iterator[Message]:
    """Name the samples that a board did not record, of each part that it was to run.

    Those are the parts of every device for which it recorded something, and the CPU's that it began on.
    """
    if not job.setup.recorded:
        return
    recordings = results.recordings()
    counts = Counter(part for part, _ in recordings)
    begun = [part for part in job.parts if part.file in counts]
    devices = {part.device for part in begun or job.parts} - {FALLBACK_DEVICE}
    expected = [part for part in job.parts if part.file in counts or part.device in devices]
    for part in expected or job.parts:
        folders = enumerate(job.setup.recorded[: results.samples])
        if gaps := [folder.name for number, folder in folders if (part.file, number) not in recordings]:
            yield Inconclusive.NOT_RECORDED(part=part.file, listed=quoted(gaps), folders=gaps)
