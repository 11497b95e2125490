"""The text that the command prints, and that a failing test shows."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from onnx_seam.compare.results import ISOLATED, TensorResult
from onnx_seam.util.messages import align_table, counted, printable, quoted
from verifier.report.text import (
    NO_CURVE,
    SPREAD_WIDELY,
    changes_by_relevance,
    curve_misses_the_error,
    curve_samples_phrase,
    headline,
    is_at_blamed_node,
    is_final_output,
    is_spread_widely,
    largest_error,
    number,
    reproducer_command,
    sample_name,
    seconds_by_op,
    state_lines,
    step_findings,
    task_figure,
)
from verifier.results import Blame, LayerRow, Layers, Result, StepPoint, Steps, TaskResult

_MAX_LISTED = 5
_MAX_LAYERS = 10
_MAX_WORST_SAMPLES = 3
_EVENLY_SPACED_STEPS = 6
_MAX_NOTES = 15  # every kind of note on the samples fits, with room for the backends'


def summary(result: Result, *, with_warnings: bool = False) -> str:
    """Describe a result for the terminal: the verdict, the culprit, the worst tensors and what to do next."""
    lines = [f"{result.verdict.upper()}: {headline(result)}"]
    is_inconclusive = result.verdict == "inconclusive"
    lines += ["", *result.advice] if is_inconclusive else []
    lines += (line for task in result.tasks for line in _task_lines(task))
    if blame := result.blame:
        when = "" if blame.step is None else f", in sample {blame.sample} at step {blame.step}"
        lines += ["", f"Culprit: {_location(blame)}{when}", f"  {blame.reason}"]
        lines += ["  --layers ranks them all"] if blame.is_spread and result.layers is None else []
    others = [problem for problem in result.problems if problem != result.blamed_problem]
    lines += _section("Problems:", [f"{problem.part}: {problem.message}" for problem in others])
    if result.changes:
        lines += ["", f"Structure: modified, {counted(len(result.changes), 'change')}"]
        lines += [f"  {line}" for line in _change_lines(result)]
    elif result.structure == "identical":
        lines += ["", "Structure: identical; every node and weight is the source's"]
    lines += _step_lines(result.steps) if result.steps else ()
    lines += _worst_tensor_lines(result)
    lines += _layer_lines(result.layers) if result.layers else ()
    lines += _section("Notes:", [*result.notes, *_profile_notes(result)], _MAX_NOTES)
    lines += _section("Warnings:", result.warnings if with_warnings else [])
    lines += ["", *result.advice] if result.advice and not is_inconclusive else []
    if result.report is not None:
        lines += ["", f"Report: {result.report / 'report.html'}"]
    if command := reproducer_command(result):
        lines.append(f"Reproduce the node alone: {command}")
    return "\n".join(map(printable, lines))


def _task_lines(task: TaskResult) -> Iterator[str]:
    """Give a task's figure, how its outputs were read, and its worst samples."""
    yield from ("", f"Task: {task.kind} of {quoted(task.outputs)}, {task_figure(task)}", f"  {task.counts}")
    yield f"  read as {task.reading}"
    for each in task.worst[:_MAX_WORST_SAMPLES] if task.is_missed else ():
        texts = each.view.texts if each.view else None
        shown = f"{texts[0]!r:.80} became {texts[1]!r:.80}" if texts else each.counts
        yield f"  {sample_name(each)}: {number(each.agreement, 4)}; {shown}"


def _location(blame: Blame) -> str:
    """Say where the fault is, as closely as it is known."""
    if blame.node or blame.op:
        node = f"node {blame.node!r}" if blame.node else "the unnamed node"
        return f"{blame.part}, {node}{f' ({blame.op})' if blame.op else ''}, at tensor {blame.tensor!r}"
    return f"{blame.part}, at tensor {blame.tensor!r}" if blame.tensor else blame.part


def _change_lines(result: Result) -> list[str]:
    """List a few changes in full. Of many, give those at the blamed node, and then the rest by kind."""
    changes, blame = changes_by_relevance(result), result.blame
    if len(changes) > _MAX_LISTED:
        at_culprit = (c for c in changes if blame and c.part == blame.part and is_at_blamed_node(c, blame))
        changes = [c for c in at_culprit if c not in result.conversion_changes][:2]
    spelled_out = [f"{change.part}: {change.message}" for change in changes]
    return spelled_out if len(changes) == len(result.changes) else spelled_out + result.change_summary


def _section(heading: str, items: Sequence[str], most: int = _MAX_LISTED) -> list[str]:
    """Return a headed list, cut short, or nothing if it has no items."""
    if not items:
        return []
    lines = ["", heading, *(f"  {item}" for item in items[:most])]
    if len(items) > most:
        lines.append(f"  and {len(items) - most} more")
    return lines


def _profile_notes(result: Result) -> list[str]:
    seconds = seconds_by_op(result)
    slowest = ", ".join(f"{op} {time * 1000:.3g} ms" for op, time in seconds.most_common(_MAX_LISTED))
    return [f"Slowest ops: {slowest}"] if seconds else []


def _worst_tensor_lines(result: Result) -> Iterator[str]:
    """Tabulate the few tensors that say most about the error, and give the worst one's reason."""
    rows = result.worst_rows
    own = {(row.part, row.tensor): largest_error(row.metrics) for row in rows if row.mode == ISOLATED}
    inexact = [row for row in rows if row.mode != ISOLATED and row.metrics.status != "exact"]
    culprit_part = result.blame.part if result.blame else None

    def priority(row: TensorResult) -> tuple[int, bool, bool, tuple[float, ...]]:
        """Put first, among hundreds of failures, the outputs and those where the error enters."""
        return (
            row.severity_key[0],
            is_final_output(row, result.steps),
            row.part == culprit_part,
            row.severity_key,
        )

    shown = sorted(inexact, key=priority, reverse=True)[:_MAX_LISTED]
    if not shown:
        return
    columns: dict[str, list[str]] = {
        "worst tensors": [row.tensor for row in shown],
        "part": [row.part for row in shown],
        "result": [row.metrics.status for row in shown],
        ">max error": [largest_error(row.metrics) for row in shown],
        ">own error": [own.get((row.part, row.tensor), "-") for row in shown],
        ">noise floor": [number(row.noise_floor) for row in shown],
        ">cosine": [number(None if row.metrics.is_incomparable else row.metrics.cosine, 6) for row in shown],
    }
    if all(row.noise_floor is None for row in shown):
        del columns[">noise floor"]
    yield from ("", *align_table(list(columns), zip(*columns.values(), strict=True)))
    blame, worst = result.blame, shown[0]
    is_already_blamed = (
        blame is not None
        and blame.op is None
        and (blame.part, blame.tensor, blame.sample) == (worst.part, worst.tensor, worst.sample)
    )
    if worst.metrics.status == "fail" and not is_already_blamed:
        is_edge_case = worst.sample in result.edge_case_samples
        where = f", on sample {worst.sample}, an edge case with looser limits" if is_edge_case else ""
        yield f"{worst.tensor}: {worst.metrics.explanation}{where}"


def _layer_lines(layers: Layers) -> Iterator[str]:
    """Tabulate the costliest layers, and what restoring them would gain."""
    costly, measured = layers.costly, len(layers.rows) - len(layers.unmeasured)
    on = f"on {counted(len(layers.ranking_samples), 'sample')}"
    if costly:
        yield ""
        yield f"The costliest of {counted(measured, 'layer')}, {on} (SQNR in dB, so lower is worse):"
        headings = ("layer", "op", ">effect", ">own", ">accumulated", ">clipped", ">agreement")
        width, where = (7, "on the task") if layers.has_task else (6, "at the outputs")
        yield from align_table(headings[:width], (_layer_cells(row)[:width] for row in costly[:_MAX_LAYERS]))
        yield f"effect: {where}, if only it differed. own: at the layer, on the source's inputs."
        yield from _layer_notes(costly[:_MAX_LAYERS])
    elif measured:
        yield from ("", f"None of {counted(measured, 'measured layer')} changes the outputs, {on}.")
    if layers.unmeasured:
        yield f"Not measured (layers.csv says why): {quoted(row.node for row in layers.unmeasured)}"
    if layers.curve:
        yield from ("", f"The outputs with the costliest layers restored, {curve_samples_phrase(layers)}:")
        yield from align_table(
            ("layers restored", *(f">{point.restored}" for point in layers.curve)),
            [
                ("SQNR in dB", *(_sqnr(point.sqnr_db) for point in layers.curve)),
                *[("agreement", *(number(point.agreement, 4) for point in layers.curve))] * layers.has_task,
            ],
        )
        if curve_misses_the_error(layers):
            yield "These samples show little of the error, so the curve says little. Give more of them."
        elif is_spread_widely(layers):
            yield SPREAD_WIDELY
    elif costly:
        yield NO_CURVE


def _layer_notes(rows: list[LayerRow]) -> Iterator[str]:
    """Give each note once, with the layers that have it."""
    for note in dict.fromkeys(row.note for row in rows if row.note):
        yield f"{quoted((row.node for row in rows if row.note == note), 3)}: {note}"


def _layer_cells(row: LayerRow) -> list[str]:
    clipped = "-" if row.clipped_share is None else f"{row.clipped_share:.2%}"
    return [
        row.node,
        row.op,
        *map(_sqnr, (row.effect_db, row.own_sqnr_db, row.sqnr_db)),
        clipped,
        number(row.agreement, 4),
    ]


def _sqnr(value: float | None) -> str:
    return "-" if value is None else f"{value:.1f}"


def _step_lines(steps: Steps) -> Iterator[str]:
    """Describe a loop: its state, its error at some steps, and where it first goes wrong."""
    yield from ("", "State, from each step to the next:", *(f"  {line}" for line in state_lines(steps)))
    if any(point.status != "exact" for point in steps.points):
        yield from ("", *_step_table(steps))
    if findings := step_findings(steps):
        yield from ("", *findings)


def _step_table(steps: Steps) -> list[str]:
    """Tabulate evenly spaced steps, and those at which something first happens."""
    points, miss = steps.points, steps.first_miss
    numbers = {
        round(at * (len(points) - 1) / (_EVENLY_SPACED_STEPS - 1)) for at in range(_EVENLY_SPACED_STEPS)
    }
    first_inexact = next(point.step for point in points if point.status != "exact")
    numbers |= {first_inexact - 1, first_inexact}
    shown = [p for p in points if p.step in (*numbers, steps.first_failure, miss.step if miss else None)]
    headings = [">step", "result", ">max error", ">SQNR dB", ">own SQNR dB", ">state SQNR dB", ">same token"]
    width = len(headings) - (steps.token_agreement is None)
    return align_table(headings[:width], (_step_cells(point)[:width] for point in shown))


def _step_cells(point: StepPoint) -> list[str]:
    figures = (point.max_abs_error, point.sqnr_db, point.own_sqnr_db, point.state_sqnr_db)
    return [
        str(point.step),
        point.status,
        *map(number, figures),
        f"{point.matching_tokens} of {point.tokens}",
    ]
