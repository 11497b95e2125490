"""The text that the command prints, and that a failing test shows."""

from __future__ import annotations

from collections.abc import Iterator

from partitioner.common.errors import counted, printable
from partitioner.common.notation import aligned
from partitioner.common.quoting import command_line
from partitioner.metrics.figures import Metrics, Objection
from verifier.diagnosis.reproducer import DATA
from verifier.report.layer_lines import layer_lines
from verifier.report.step_lines import step_lines
from verifier.report.timing import seconds_by_op
from verifier.results.records import Blame, Remark, Result
from verifier.results.rows import ISOLATED, Row

_MOST_LISTED = 5
_MOST_NOTES = 15  # every kind of note on the samples fits, with room for the backends'


def number(value: float | None, digits: int = 3) -> str:
    return "-" if value is None else f"{value:.{digits}g}"


def largest_error(metrics: Metrics) -> str:
    """Where no number measures the difference, say what it is."""
    if not metrics.is_beyond_figures:
        return number(metrics.max_abs_error)
    if not metrics.fails_only_by(Objection.NOT_FINITE):
        return "unlike"
    has_infinities = metrics.inf_count or metrics.ref_inf_count
    return "Inf" if has_infinities and metrics.nan_count == metrics.ref_nan_count else "NaN"


def headline(result: Result) -> str:
    rows = [row for row in result.worst_rows if row.mode != ISOLATED]
    scope = f"{counted(len(result.parts), 'part')}, {counted(result.run['samples'], 'sample')}"
    scope += f", {counted(result.steps.count, 'step')}" if result.steps else ""
    tensors = counted(len(rows), "compared tensor")
    if result.problems:
        return f"the chain is broken ({counted(len(result.problems), 'problem')})"
    if failing := _failing(rows):
        return f"a mismatch in {len(failing)} of {tensors} ({scope})"
    if not result.passed:
        return f"the parts are not the source's, and --exact allows no change ({scope})"
    return f"{tensors}, {'bit-identical' if result.verdict == 'exact' else 'within tolerance'} ({scope})"


def culprit(blame: Blame) -> str:
    if blame.node or blame.op:
        node = f"node {blame.node!r}" if blame.node else "the unnamed node"
        return f"{blame.part}, {node}{f' ({blame.op})' if blame.op else ''}, at tensor {blame.tensor!r}"
    return f"{blame.part}, at tensor {blame.tensor!r}" if blame.tensor else blame.part


def relevant_changes(result: Result) -> list[Remark]:
    """Put the changes at the blamed node first, then those in its part."""
    blame = result.blame
    if blame is None:
        return result.changes
    return sorted(
        result.changes,
        key=lambda c: (c.part != blame.part, not _is_at(c, blame)),
    )


def change_lines(result: Result) -> list[str]:
    """List a few changes in full. Of many, give those at the blamed node, and then the rest by kind."""
    changes, blame = relevant_changes(result), result.blame
    if len(changes) > _MOST_LISTED:
        at_culprit = (c for c in changes if blame and c.part == blame.part and _is_at(c, blame))
        changes = [c for c in at_culprit if c not in result.conversion_changes][:2]
    spelt_out = [f"{change.part}: {change.message}" for change in changes]
    return spelt_out if len(changes) == len(result.changes) else spelt_out + result.change_summary


def _is_at(change: Remark, blame: Blame) -> bool:
    return change.tensor == blame.tensor or (change.node is not None and change.node == blame.node)


def reproducer_command(result: Result) -> str | None:
    if result.report is None or result.blame is None or result.blame.reproducer is None:
        return None
    folder = result.report / result.blame.reproducer
    return command_line(
        "verify",
        folder / "source.onnx",
        folder / "model.onnx",
        "--inputs",
        folder / DATA,
        *result.blame.reproducer_options,
    )


def summary(result: Result, *, with_warnings: bool = False) -> str:
    lines = [f"{result.verdict.upper()}: {headline(result)}"]
    if result.blame:
        when = (
            ""
            if result.blame.step is None
            else f", in sample {result.blame.sample} at step {result.blame.step}"
        )
        lines += ["", f"Culprit: {culprit(result.blame)}{when}", f"  {result.blame.reason}"]
        lines += ["  --layers ranks them all"] if result.blame.is_spread and result.layers is None else []
    others = [problem for problem in result.problems if problem != result.blamed_problem]
    lines += _listed("Problems:", [f"{problem.part}: {problem.message}" for problem in others])
    if result.changes:
        lines += ["", f"Structure: modified, {counted(len(result.changes), 'change')}"]
        lines += [f"  {line}" for line in change_lines(result)]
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


def _failing(rows: list[Row]) -> list[Row]:
    return [row for row in rows if row.metrics.status == "fail"]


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
    state = result.steps.carried if result.steps else {}
    culprit_part = result.blame.part if result.blame else None

    def interest(row: Row) -> tuple[int, bool, bool, tuple[float, ...]]:
        """Of hundreds of failures, the telling ones are the outputs and those where the error enters."""
        is_answer = row.role == "output" and row.tensor not in state
        return row.badness[0], is_answer, row.part == culprit_part, row.badness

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
    failing = _failing([row for row in result.worst_rows if row.mode != ISOLATED])
    blame, worst = result.blame, shown[0]
    is_told = (
        blame is not None
        and blame.op is None
        and (blame.part, blame.tensor, blame.sample) == (worst.part, worst.tensor, worst.sample)
    )
    if failing and not is_told:
        yield f"{shown[0].tensor}: {shown[0].metrics.complaint}"
