"""What the reader of a page should do next, the most promising first."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from partitioner.options.spelling import IN_MEMORY
from verifier.report.findings import relevant_changes, reproducer_command
from verifier.report.layer_lines import SPREAD_WIDELY, is_spread_widely
from verifier.results.packing import without_repeats
from verifier.results.records import Result
from verifier.results.rows import RECORDED, Row

_ROUNDING_DB = 60  # an error below this is not worth looking into


class NextStep(NamedTuple):
    words: str
    command: str | None = None
    section: str | None = None  # of the page, where the rest is


def next_steps(result: Result) -> list[NextStep]:
    advice, ranking, alone = list(map(NextStep, result.advice)), list(_ranking(result)), list(_alone(result))
    blame = result.blame
    if blame is None:
        is_lossy = any(
            row.role == "output" and row.metrics.least_sqnr_db < _ROUNDING_DB
            for row in without_repeats(result.rows)
        )
        has_parts = not result.run.get("case", {}).get("partition_command")  # a suite deletes those it made
        is_worth_ranking = is_lossy and (has_parts or result.layers)
        return [*_for_the_case(result), *advice, *(ranking if is_worth_ranking else [])]
    changes = relevant_changes(result)
    is_fault = bool(changes) and changes[0] not in result.conversion_changes
    if blame.is_spread or result.layers:
        steps = [*advice, *(ranking or alone)]
    elif is_fault:  # looser limits would only hide it
        steps = [*(alone or ranking), *advice]
    else:
        steps = [*advice, *alone, *ranking]
    return steps or [_last_resort(result)]


def _for_the_case(result: Result) -> Iterator[NextStep]:
    case = result.run.get("case")
    if case and case["accept_command"]:
        yield NextStep("If these results are right, store them as the baseline:", case["accept_command"])
    elif case and case["faults"]:
        yield NextStep("Change the split to meet what the case expects, or change that in the suite.")


def _alone(result: Result) -> Iterator[NextStep]:
    if command := reproducer_command(result):
        yield NextStep("Run that layer alone:", command)


def _last_resort(result: Result) -> NextStep:
    if result.problems:
        return NextStep("Replace that part, or partition the model again.")
    return NextStep(
        "Look at what differs from the source.", section="changes" if result.changes else "tensors"
    )


def _ranking(result: Result) -> Iterator[NextStep]:
    layers, command = result.layers, result.run["command"]
    if layers is not None and is_spread_widely(layers):
        yield NextStep(f"{SPREAD_WIDELY} Try a finer precision, or better calibration.", section="layers")
    elif layers is not None and layers.costly:
        yield NextStep(
            f"The layer that is most worth restoring is {layers.costly[0].node!r}.", section="layers"
        )
    elif (
        layers is None and not result.problems and any(map(_can_be_taken_apart, without_repeats(result.rows)))
    ):
        words = "Rank the layers by what each costs the outputs"
        is_python = IN_MEMORY in command
        yield (
            NextStep(f"{words}, with layers=True.")
            if is_python
            else NextStep(f"{words}:", f"{command} --layers")
        )


def _can_be_taken_apart(row: Row) -> bool:
    """What a board did cannot be run again here."""
    return row.metrics.status != "exact" and row.mode != RECORDED
