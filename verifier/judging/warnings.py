"""What the user should know beside the verdict."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from partitioner.common.errors import quoted
from verifier.judging.blind_spots import unseen_by_limits, unseen_on_the_board
from verifier.judging.tally import Tally
from verifier.results.rows import CHAINED, Row
from verifier.running.job import Job

_NOISE_MARGIN = 4


def run_warnings(job: Job, tally: Tally, verdict: str) -> Iterator[str]:
    tolerances = job.setup.tolerances
    if tally.overflow:
        yield f"in {tally.overflow.part}, {tally.overflow.reason}"
    yield from tally.warnings
    yield from unseen_on_the_board(job, tally)
    yield from _coverage_warnings(job)
    yield from _noise_warnings(tally.failing_rows)
    compared = [(name, part.file, part.device) for part in job.parts for name in part.outputs]
    yield from (f"{where} matches no compared tensor" for where in tolerances.idle_rules(compared))
    if verdict != "fail":
        yield from unseen_by_limits(job, tally)
        yield from tally.evidence.warnings()
    if tolerances.general.min_top1 is not None and not any(row.metrics.top1_rows for row in tally.rows):
        yield "--min-top1 applies to no output: none holds float scores along its last axis"


def _coverage_warnings(job: Job) -> Iterator[str]:
    """A boundary inside a recorded rewrite, such as one shard's result, is meant to have no counterpart."""
    foreign = [
        name
        for part in job.parts
        for name in part.outputs
        if not job.source.has_tensor(name) and name not in job.setup.rewritten
    ]
    if foreign:
        yield f"the source has no tensor named {quoted(foreign)}, so only what is made from that was compared"


def _noise_warnings(failing: Iterable[Row]) -> Iterator[str]:
    are_noise = {
        bool(row.noise_floor and (row.metrics.max_abs_error or 0) <= _NOISE_MARGIN * row.noise_floor)
        for row in failing
        if row.mode == CHAINED
    }
    if are_noise == {True}:
        yield (
            f"every failing error is within {_NOISE_MARGIN} times the "
            "unsplit source's own on the same backend, "
            "so the backend or its optimisation is the likelier cause than the split"
        )
