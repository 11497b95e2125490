"""What the user should know beside the verdict."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator

from partitioner.common.errors import quoted
from verifier.judging.blind_spots import unseen_by_limits, unseen_on_the_board
from verifier.judging.saturation import saturation_warnings
from verifier.judging.tally import Tally
from verifier.results.layers import Layers
from verifier.results.rows import CHAINED, Row
from verifier.running.job import Job

_NOISE_MARGIN = 4
_UNEXPLAINED_DB = 20


def run_warnings(job: Job, tally: Tally, verdict: str) -> Iterator[str]:
    tolerances = job.setup.tolerances
    if tally.overflow:
        yield f"in {tally.overflow.part}, {tally.overflow.reason}"
    yield from tally.warnings
    yield from unseen_on_the_board(job, tally)
    yield from _coverage_warnings(job)
    yield from _noise_warnings(tally.failing_rows)
    yield from saturation_warnings(job, tally, verdict)
    compared = [(name, part.file, part.device) for part in job.parts for name in part.outputs]
    yield from (f"{where} matches no compared tensor" for where in tolerances.idle_rules(compared))
    if verdict != "fail":
        yield from unseen_by_limits(job, tally)
        yield from tally.evidence.warnings()
    if tolerances.general.min_top1 is not None and not any(row.metrics.top1_rows for row in tally.rows):
        yield "--min-top1 applies to no output: none holds float scores along its last axis"


def unexplained_by_layers(layers: Layers, tally: Tally) -> Iterator[str]:
    """The curve starts from all the layers, each run alone. That should be as bad as the chain is."""
    worst: dict[int, float] = {}
    for row in tally.usual_rows:
        if row.mode == CHAINED and row.role == "output" and row.metrics.sqnr_db is not None:
            worst[row.sample] = min(row.metrics.sqnr_db, worst.get(row.sample, math.inf))
    if layers.curve and layers.curve[0].sqnr_db > max(worst.values(), default=math.inf) + _UNEXPLAINED_DB:
        yield (
            "run one at a time, the layers show little of the outputs' error, so their ranking says little; "
            "the error may come from how the backend fuses them, or build up over a loop's steps"
        )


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
