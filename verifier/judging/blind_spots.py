"""Warnings about what a pass did not look at: by the user's limits, or on a board."""

from __future__ import annotations

from collections.abc import Iterator

from partitioner.common.errors import counted, quoted
from partitioner.parts.manifest import FALLBACK_DEVICE
from verifier.judging.tally import Tally
from verifier.results.rows import RECORDED, Row, worst_rows
from verifier.running.job import Job

_MOST_NAMED = 3
_CLOSE_SQNR = 30


def unseen_by_limits(job: Job, tally: Tally) -> Iterator[str]:
    rows = worst_rows(
        row for row in tally.deciding_rows if row.metrics.status == "pass" and row.metrics.unseen
    )
    unseen: dict[str, Row] = {}
    for row in sorted(rows, key=lambda row: row.role != "output"):
        unseen.setdefault(row.tensor, row)
    for row in list(unseen.values())[:_MOST_NAMED]:
        yield f"{row.tensor!r} passes, but {row.metrics.unseen}"
    if others := list(unseen)[_MOST_NAMED:]:
        yield f"the limits see as little of {quoted(others)}"
    yield from _top1_warnings(job, [row for row in tally.deciding_rows if row.metrics.top1_rows], set(unseen))


def _top1_warnings(job: Job, ranked: list[Row], told: set[str]) -> Iterator[str]:
    by_tensor: dict[str, list[Row]] = {}
    for row in ranked:
        by_tensor.setdefault(row.tensor, []).append(row)
    for name, every in by_tensor.items():
        rows = [row for row in every if row.metrics.status == "pass" and row.metrics.mismatches]
        limits = job.setup.tolerances.of(name, every[0].part, every[0].device)
        if not rows or limits.min_top1 is None or limits.has_metric or limits.has_value_limit:
            continue
        picks = {row.metrics.top1_only for row in every}
        sqnr = min(row.metrics.least_sqnr_db for row in rows)
        if len(picks) == 1 and None not in picks:
            count = counted(sum(row.metrics.top1_rows for row in every), "row")
            yield (
                f"in {name!r} the source picks class {picks.pop()} in all of {count}, "
                "so --min-top1 proves little; give varied data with --inputs, or add --min-sqnr"
            )
        elif len(by_tensor) > 1 and sqnr < _CLOSE_SQNR and name not in told:
            yield (
                f"--min-top1 sees only which value of {name!r} is the largest, "
                f"and its SQNR is {sqnr:.3g} dB; if it does not hold scores, add --min-sqnr"
            )


def unseen_on_the_board(job: Job, tally: Tally) -> Iterator[str]:
    if not job.setup.recorded:
        return
    recorded = tally.recorded_samples()
    devices = {part.device for part in job.parts if part.file in recorded} - {FALLBACK_DEVICE}
    have = {(row.part, row.sample) for row in tally.rows if row.mode == RECORDED}
    for part in job.parts:
        if recorded[part.file] < tally.samples and (recorded[part.file] or part.device in devices):
            gaps = [
                folder.name for at, folder in enumerate(job.setup.recorded) if (part.file, at) not in have
            ]
            gaps = gaps[: tally.samples - recorded[part.file]]
            yield f"{part.file} has no recording in {quoted(gaps)}, so there it was run here instead"
    inexact = (row for row in tally.rows if row.mode == RECORDED and row.metrics.status == "pass")
    if inner := list(dict.fromkeys(row.tensor for row in inexact if row.role != "output")):
        yield (
            f"the board's errors in {quoted(inner)} were judged part by part, and not end to end: "
            "later parts ran on the source's values"
        )
