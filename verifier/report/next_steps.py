"""What the reader of a page should do next, the most promising first."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from partitioner.options.spelling import IN_MEMORY
from verifier.report.layer_lines import is_spread_widely
from verifier.report.summary import reproducer_command
from verifier.results.records import RECORDED, Result


class NextStep(NamedTuple):
    words: str
    command: str | None = None
    section: str | None = None  # of the page, where the rest is


def next_steps(result: Result) -> Iterator[NextStep]:
    case, blame = result.run.get("case"), result.blame
    if case and case["accept_command"]:
        yield NextStep("If these results are right, store them as the baseline:", case["accept_command"])
    elif case and case["faults"]:
        yield NextStep("Change the split to meet the case's expect, or change that in the suite.")
    yield from map(NextStep, result.advice)
    ranking, is_spread = list(_ranking(result)), blame is not None and blame.is_spread
    if is_spread or result.layers:
        yield from ranking
    if command := reproducer_command(result):
        yield NextStep(f"Run the {'costliest' if is_spread else 'faulty'} layer alone:", command)
    elif result.problems and not result.advice:
        yield NextStep("Replace the part that is named here, or partition the model again.")
    elif blame and not (is_spread or result.layers):
        yield from ranking or [NextStep("See what differs from the source.", section="changes" if result.changes else "tensors")]
    if result.passed and not result.layers and not (case and case["partition_command"]):
        yield from ranking


def _ranking(result: Result) -> Iterator[NextStep]:
    layers, command = result.layers, result.run["command"]
    if layers is not None and is_spread_widely(layers):
        yield NextStep(
            "The error is spread widely, so restoring a few layers will not mend it. "
            "Try a finer precision, or better calibration.",
            section="layers",
        )
    elif layers is not None and layers.costly:
        yield NextStep(f"Restore the costliest layers, from {layers.costly[0].node!r} on.", section="layers")
    elif layers is None and not result.problems:
        # What a board did cannot be taken apart here.
        if any(row.metrics.status != "exact" and row.mode != RECORDED for row in result.rows):
            words = "Rank the layers by what each costs the outputs"
            if IN_MEMORY in command:
                yield NextStep(f"{words}, with layers=True.")
            else:
                yield NextStep(f"{words}:", f"{command} --layers")
