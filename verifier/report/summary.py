"""The text that the command prints, and that a failing test shows."""

from __future__ import annotations

from collections.abc import Iterator

from onnx_seam.compare.results import ISOLATED, TensorResult
from onnx_seam.util.messages import aligned, counted, printable
from verifier.report.text import (
    headline,
    is_answer,
    is_at,
    largest_error,
    layer_lines,
    number,
    relevant_changes,
    reproducer_command,
    seconds_by_op,
    step_lines,
)
from verifier.results import Blame, Result

_MOST_LISTED = 5
_MOST_NOTES = 15  # every kind of note on the samples fits, with room for the backends'


def _culprit(blame: Blame) -> str:
    if blame.node or blame.op:
        node = f"node {blame.node!r}" if blame.node else "the unnamed node"
        return f"{blame.part}, {node}{f' ({blame.op})' if blame.op else ''}, at tensor {blame.tensor!r}"
    return f"{blame.part}, at tensor {blame.tensor!r}" if blame.tensor else blame.part


def _when(blame: Blame) -> str:
    return "" if blame.step is None else f", in sample {blame.sample} at step {blame.step}"


def _change_lines(result: Result) -> list[str]:
    """List a few changes in full. Of many, give those at the blamed node, and then the rest by kind."""
    changes, blame = relevant_changes(result), result.blame
    if len(changes) > _MOST_LISTED:
        at_culprit = (c for c in changes if blame and c.part == blame.part and is_at(c, blame))
        changes = [c for c in at_culprit if c not in result.conversion_changes][:2]
    spelled_out = [f"{change.part}: {change.message}" for change in changes]
    return spelled_out if len(changes) == len(result.changes) else spelled_out + result.change_summary


def summary(result: Result, *, with_warnings: bool = False) -> str:
    lines = [f"{result.verdict.upper()}: {headline(result)}"]
    if result.blame:
        lines += ["", f"Culprit: {_culprit(result.blame)}{_when(result.blame)}", f"  {result.blame.reason}"]
        lines += ["  --layers ranks them all"] if result.blame.is_spread and result.layers is None else []
    others = [problem for problem in result.problems if problem != result.blamed_problem]
    lines += _listed("Problems:", [f"{problem.part}: {problem.message}" for problem in others])
    if result.changes:
        lines += ["", f"Structure: modified, {counted(len(result.changes), 'change')}"]
        lines += [f"  {line}" for line in _change_lines(result)]
    elif result.structure == "identical":
        lines += ["", "Structure: identical; every node and weight is the source's"]
    lines += step_lines(result.steps) if result.steps else ()
    lines += _worst_tensors(result)
    lines += layer_lines(result.layers) if result.layers else ()
    lines += _listed("Notes:", result.notes + _profile_notes(result), _MOST_NOTES)
    lines += _listed("Warnings:", result.warnings if with_warnings else [])
    lines += ["", *result.advice] if result.advice else []
    if result.report is not None:
        lines += ["", f"Report: {result.report / 'report.html'}"]
    if command := reproducer_command(result):
        lines.append(f"Reproduce the node alone: {command}")
    return "\n".join(map(printable, lines))


def _listed(heading: str, items: list[str], most: int = _MOST_LISTED) -> list[str]:
    if not items:
        return []
    lines = ["", heading, *(f"  {item}" for item in items[:most])]
    if len(items) > most:
        lines.append(f"  and {len(items) - most} more")
    return lines


def _profile_notes(result: Result) -> list[str]:
    seconds = seconds_by_op(result)
    slowest = ", ".join(f"{op} {time * 1000:.3g} ms" for op, time in seconds.most_common(_MOST_LISTED))
    return [f"Slowest ops: {slowest}"] if seconds else []


def _worst_tensors(result: Result) -> Iterator[str]:
    rows = result.worst_rows
    own = {(row.part, row.tensor): largest_error(row.metrics) for row in rows if row.mode == ISOLATED}
    inexact = [row for row in rows if row.mode != ISOLATED and row.metrics.status != "exact"]
    culprit_part = result.blame.part if result.blame else None

    def interest(row: TensorResult) -> tuple[int, bool, bool, tuple[float, ...]]:
        """Of hundreds of failures, the telling ones are the outputs and those where the error enters."""
        return row.badness[0], is_answer(row, result.steps), row.part == culprit_part, row.badness

    shown = sorted(inexact, key=interest, reverse=True)[:_MOST_LISTED]
    if not shown:
        return
    columns: dict[str, list[str]] = {
        "worst tensors": [row.tensor for row in shown],
        "part": [row.part for row in shown],
        "result": [row.metrics.status for row in shown],
        ">max error": [largest_error(row.metrics) for row in shown],
        ">own error": [own.get((row.part, row.tensor), "-") for row in shown],
        ">noise floor": [number(row.noise_floor) for row in shown],
        ">cosine": [
            number(None if row.metrics.is_beyond_figures else row.metrics.cosine, 6) for row in shown
        ],
    }
    if all(row.noise_floor is None for row in shown):
        del columns[">noise floor"]
    yield from ("", *aligned(list(columns), zip(*columns.values(), strict=True)))
    blame, worst = result.blame, shown[0]
    is_told_as_the_culprit = (
        blame is not None
        and blame.op is None
        and (blame.part, blame.tensor, blame.sample) == (worst.part, worst.tensor, worst.sample)
    )
    if worst.metrics.status == "fail" and not is_told_as_the_culprit:
        yield f"{worst.tensor}: {worst.metrics.complaint}"
