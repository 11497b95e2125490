"""Decide which part is at fault, from the error that each makes on the source's own values."""

from __future__ import annotations

from typing import NamedTuple

from partitioner.model.tensors import Values
from verifier.results.records import CHAINED, RECORDED, Blame
from verifier.running.walk import Outcome


class Suspect(NamedTuple):
    rank: tuple[int, float]  # the lowest is the best explanation
    blame: Blame
    feeds: Values | None
    can_rerun: bool  # false for what happened on a board


def find_suspect(outcome: Outcome, feeds: Values | None, positions: dict[str, int]) -> Suspect | None:
    """Take the first part that fails by itself; if none does, the one that strays most before the failure."""
    failures = [
        row.part for row in outcome.rows if row.mode in (CHAINED, RECORDED) and row.metrics.status == "fail"
    ]
    failures += [problem.part for problem in outcome.problems]
    own = [row for row in outcome.rows if row.mode != CHAINED and row.metrics.status != "exact"]
    if failures:
        first = min(positions[part] for part in failures)
        own = [row for row in own if positions[row.part] <= first]
    failing = [row for row in own if row.metrics.status == "fail"] if failures else []
    problem = outcome.own_problem or (outcome.problems[0] if outcome.problems and not own else None)
    if problem and not failing:
        blame = Blame(problem.part, None, problem.tensor, sample=outcome.index, reason=problem.message)
        return Suspect((0, positions[problem.part]), blame, feeds, True)
    if not own:
        return None
    row = max([row for row in failing if row.part == failing[0].part] or own, key=lambda row: row.badness)
    rank = (0, positions[row.part]) if failing else (1 if failures else 2, -row.metrics.tolerance_used)
    reason = row.metrics.reason or "its own error is within tolerance, but grows later in the chain"
    return Suspect(
        rank, Blame(row.part, None, row.tensor, sample=row.sample, reason=reason), feeds, row.mode != RECORDED
    )
