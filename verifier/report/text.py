"""What the terminal and the page both say of a result."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from onnx_seam.compare.metrics import TensorMetrics, Violation
from onnx_seam.compare.results import ISOLATED, TensorResult
from onnx_seam.util.messages import aligned, command_line, counted, quoted
from verifier.diagnosis.reproducer import DATA
from verifier.results import Blame, LayerRow, Layers, ReportedFinding, Result, StepPoint, Steps

SPREAD_WIDELY = "The error is spread widely, so restoring a few layers will not mend it."
NO_CURVE = "There is no curve of layers restored, as the paired layers do not make up the whole model."
_MOST_SHOWN = 10
_FEW, _WORTHWHILE_DB = 10, 6
_UNSEEN_DB = 20  # by which all the layers together may seem better than the costliest alone
_MOST_KINDS = 8
_EVENLY_SHOWN = 6
_MOST_SHARES = 6


def number(value: float | None, digits: int = 3) -> str:
    return "-" if value is None else f"{value:.{digits}g}"


def largest_error(metrics: TensorMetrics) -> str:
    """Where no number measures the difference, say what it is."""
    if not metrics.is_beyond_figures:
        return number(metrics.max_abs_error)
    if not metrics.fails_only_by(Violation.NOT_FINITE):
        return "unlike"
    has_infinities = metrics.inf_count or metrics.ref_inf_count
    return "Inf" if has_infinities and metrics.nan_count == metrics.ref_nan_count else "NaN"


def headline(result: Result) -> str:
    rows = [row for row in result.worst_rows if row.mode != ISOLATED]
    tensors, scope = counted(len(rows), "compared tensor"), _scope(result)
    if result.problems:
        return f"the chain is broken ({counted(len(result.problems), 'problem')})"
    if failing := sum(row.metrics.status == "fail" for row in rows):
        return f"a mismatch in {failing} of {tensors} ({scope})"
    if not result.passed:
        return f"the parts are not the source's, and --exact allows no change ({scope})"
    return f"{tensors}, {'bit-identical' if result.verdict == 'exact' else 'within tolerance'} ({scope})"


def _scope(result: Result) -> str:
    """Aimed samples do not go round a loop, so beside its steps they are counted apart."""
    parts, samples = counted(len(result.parts), "part"), result.run["samples"]
    if result.steps is None:
        return f"{parts}, {counted(samples, 'sample')}"
    aimed = len(result.run.get("aimed", ()))
    looped = f"{parts}, {counted(samples - aimed, 'sample')}, {counted(result.steps.count, 'step')}"
    return f"{looped}, and {counted(aimed, 'aimed sample')}" if aimed else looped


def is_answer(row: TensorResult, steps: Steps | None) -> bool:
    """Tell whether it is an output of the model, other than a loop's state."""
    return row.role == "output" and (steps is None or row.tensor not in steps.carried)


def relevant_changes(result: Result) -> list[ReportedFinding]:
    """Put the changes at the blamed node first, then those in its part."""
    blame = result.blame
    if blame is None:
        return result.changes
    return sorted(result.changes, key=lambda change: (change.part != blame.part, not is_at(change, blame)))


def is_at(change: ReportedFinding, blame: Blame) -> bool:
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


def layer_lines(layers: Layers) -> Iterator[str]:
    costly, measured = layers.costly, len(layers.rows) - len(layers.unmeasured)
    on = f"on {counted(len(layers.ranking_samples), 'sample')}"
    if costly:
        yield from (
            "",
            f"The costliest of {counted(measured, 'layer')}, {on} (SQNR in dB, so lower is worse):",
        )
        yield from aligned(
            ("layer", "op", ">effect", ">own", ">accumulated", ">clipped"),
            (
                (
                    row.node,
                    row.op,
                    *map(_sqnr, (row.effect_db, row.own_sqnr_db, row.sqnr_db)),
                    _share(row.clipped_share),
                )
                for row in costly[:_MOST_SHOWN]
            ),
        )
        yield "effect: at the outputs, if only it differed. own: at the layer, on the source's inputs."
        yield from _note_lines(costly[:_MOST_SHOWN])
    elif measured:
        yield from ("", f"None of {counted(measured, 'layer')} changes the outputs, {on}.")
    if layers.unmeasured:
        yield f"Not measured (layers.csv says why): {quoted(row.node for row in layers.unmeasured)}"
    if layers.curve:
        yield from ("", f"The outputs with the costliest layers restored, {curve_basis(layers)}:")
        yield from aligned(
            ("layers restored", *(f">{point.restored}" for point in layers.curve)),
            [("SQNR in dB", *(_sqnr(point.sqnr_db) for point in layers.curve))],
        )
        if _hides_the_error(layers):
            yield "These samples show little of the error, so the curve says little. Give more of them."
        elif is_spread_widely(layers):
            yield SPREAD_WIDELY
    elif costly:
        yield NO_CURVE


def _note_lines(rows: list[LayerRow]) -> Iterator[str]:
    for note in dict.fromkeys(row.note for row in rows if row.note):
        yield f"{quoted((row.node for row in rows if row.note == note), 3)}: {note}"


def is_spread_widely(layers: Layers) -> bool:
    few = [point.sqnr_db for point in layers.curve if point.restored <= _FEW]
    is_flat = bool(few) and len(layers.costly) > _FEW and few[-1] < few[0] + _WORTHWHILE_DB
    return is_flat and not _hides_the_error(layers)


def _hides_the_error(layers: Layers) -> bool:
    return layers.curve[0].sqnr_db > (layers.costly[0].effect_db or 0) + _UNSEEN_DB


def curve_basis(layers: Layers) -> str:
    samples = counted(len(layers.curve_samples), "sample")
    if layers.curve_samples == layers.ranking_samples:
        return f"on the same {samples}, which flatters it (give 6 or more to hold some out)"
    return f"on {samples} that the ranking did not use"


def _sqnr(value: float | None) -> str:
    return "-" if value is None else f"{value:.1f}"


def _share(value: float | None) -> str:
    return "-" if value is None else f"{value:.2%}"


def step_lines(steps: Steps) -> Iterator[str]:
    yield from ("", "State, from each step to the next:", *(f"  {line}" for line in pair_lines(steps)))
    if any(point.status != "exact" for point in steps.points):
        yield from ("", *_table(steps))
    if findings := step_findings(steps):
        yield from ("", *findings)


def pair_lines(steps: Steps) -> list[str]:
    """Pairs whose names differ only in their numbers share a line."""
    kinds: dict[str, list[str]] = {}
    for output, name in steps.carried.items():
        pair = f"{output} -> {name}"
        kinds.setdefault(re.sub(r"\d+", "0", pair), []).append(pair)
    lines = [f"{first}, and {len(rest)} more like it" if rest else first for first, *rest in kinds.values()]
    unlisted = sum(map(len, list(kinds.values())[_MOST_KINDS:]))
    return lines[:_MOST_KINDS] + ([f"and {unlisted} more, which report.json lists"] if unlisted else [])


def step_findings(steps: Steps) -> list[str]:
    lines = (
        [] if steps.first_failure is None else [f"The first step that fails is step {steps.first_failure}."]
    )
    if 0 < len(steps.points) < steps.count:
        lines.append(
            f"The parts could not go on after step {steps.points[-1].step}, so the loop ended there."
        )
    if steps.token_agreement is not None:
        lines.append(
            f"The parts pick the source's token {steps.matching_tokens:,} of {steps.tokens:,} times "
            f"({steps.token_agreement:.1%})."
        )
    if miss := steps.first_miss:
        lines.append(
            f"The first different token is at step {miss.step} of sample {miss.sample}: "
            f"the parts pick {miss.parts_token}, and the source {miss.source_token}."
        )
    return lines


def _table(steps: Steps) -> list[str]:
    """Show evenly spaced steps, and those at which something first happens."""
    points, miss = steps.points, steps.first_miss
    numbers = {round(at * (len(points) - 1) / (_EVENLY_SHOWN - 1)) for at in range(_EVENLY_SHOWN)}
    first_inexact = next(point.step for point in points if point.status != "exact")
    numbers |= {first_inexact - 1, first_inexact}
    shown = [p for p in points if p.step in (*numbers, steps.first_failure, miss.step if miss else None)]
    headings = [">step", "result", ">max error", ">SQNR dB", ">own SQNR dB", ">state SQNR dB", ">same token"]
    width = len(headings) - (steps.token_agreement is None)
    return aligned(headings[:width], (_cells(point)[:width] for point in shown))


def _cells(point: StepPoint) -> list[str]:
    figures = (point.max_abs_error, point.sqnr_db, point.own_sqnr_db, point.state_sqnr_db)
    return [
        str(point.step),
        point.status,
        *map(number, figures),
        f"{point.matching_tokens} of {point.tokens}",
    ]


class Share(NamedTuple):
    name: str
    seconds: float
    share: float


class Timing(NamedTuple):
    running: float  # one sample through every part
    loading: float
    breakdowns: dict[str, list[Share]]


def seconds_by_op(result: Result) -> Counter[str]:
    return _added(pair for by_op in result.run.get("profile", {}).values() for pair in by_op.items())


def timing(result: Result) -> Timing | None:
    parts = [part for part in result.parts if part.seconds is not None]
    by_part = _added((part.file, part.seconds) for part in parts)
    by_device = _added((part.device, part.seconds) for part in parts)
    loading = _added((part.file, part.load_seconds) for part in parts)
    breakdowns = {
        "Running, by device": _shares(by_device, "devices") if len(by_device) > 1 else [],
        "Running, by part": _shares(by_part, "parts") if len(parts) > 1 else [],
        "Running, by op": _shares(seconds_by_op(result), "ops"),
        "Loading, by part": _shares(loading, "parts") if len(parts) > 1 else [],
    }
    shown = {heading: shares for heading, shares in breakdowns.items() if shares}
    return Timing(sum(by_part.values()), sum(loading.values()), shown) if parts else None


def _added(pairs: Iterable[tuple[str, float | None]]) -> Counter[str]:
    totals: Counter[str] = Counter()
    for name, seconds in pairs:
        totals.update({name: seconds or 0})
    return totals


def _shares(seconds: Counter[str], noun: str) -> list[Share]:
    """List the slowest, and the rest as one, so that the shares add up."""
    ranked: list[tuple[str, float]] = list(seconds.most_common())
    if len(rest := ranked[_MOST_SHARES - 1 :]) > 1:
        ranked[_MOST_SHARES - 1 :] = [(f"{len(rest):,} other {noun}", sum(time for _, time in rest))]
    total = sum(seconds.values())
    return [Share(name, time, time / total) for name, time in ranked if total]
