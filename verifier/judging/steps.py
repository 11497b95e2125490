"""What the steps of all samples showed together."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from verifier.results.rows import ISOLATED, Row
from verifier.results.standing import worst_status
from verifier.results.steps import StepPoint, Steps, TokenMiss
from verifier.running.job import Job
from verifier.running.outcome import Outcome


class StepTally:
    def __init__(self) -> None:
        self._points: dict[int, StepPoint] = {}
        self._miss: TokenMiss | None = None

    def add(self, outcome: Outcome) -> None:
        for point in outcome.points:
            earlier = self._points.get(point.step)
            self._points[point.step] = point if earlier is None else _worst_of(earlier, point)
        self._miss = min(filter(None, (self._miss, outcome.miss)), default=None)

    def record(self, job: Job, rows: Iterable[Row]) -> Steps | None:
        """`rows` are the loop's, once top-1 agreement has been judged."""
        loop = job.setup.loop
        if loop is None:
            return None
        failing = {row.step for row in rows if row.mode != ISOLATED and row.metrics.status == "fail"}
        points = [replace(p, status="fail") if p.step in failing else p for p in self._points.values()]
        tokens = sum(point.tokens for point in points)
        return Steps(
            loop.steps,
            loop.carried,
            points,
            next((point.step for point in points if point.status == "fail"), None),
            sum(point.matching_tokens for point in points) / tokens if tokens else None,
            self._miss,
        )


def token_warnings(job: Job, steps: Steps | None) -> Iterator[str]:
    """For a run that passes. Every step may be within its limits, and the text still be another."""
    if steps is None or steps.first_miss is None:
        return
    remedy = "; to fail on that, add --min-top1" if job.setup.tolerances.general.min_top1 is None else ""
    yield (
        f"the limits are met, but the parts would write other text than the source from step "
        f"{steps.first_miss.step} on: {steps.matching_tokens:,} of {steps.tokens:,} tokens match{remedy}"
    )


def _worst_of(first: StepPoint, second: StepPoint) -> StepPoint:
    def worst(choose: Callable[[list[float]], float], figure: str) -> float | None:
        known = [value for point in (first, second) if (value := getattr(point, figure)) is not None]
        return choose(known) if known else None

    return StepPoint(
        first.step,
        worst_status(first.status, second.status),
        worst(max, "max_abs_error"),
        worst(min, "sqnr_db"),
        worst(min, "own_sqnr_db"),
        worst(max, "state_max_abs_error"),
        worst(min, "state_sqnr_db"),
        first.tokens + second.tokens,
        first.matching_tokens + second.matching_tokens,
    )
