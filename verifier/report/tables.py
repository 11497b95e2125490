"""The page's tables: their cells, their columns, and the meaning of each heading."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Iterable
from dataclasses import replace
from typing import Any, Generic, NamedTuple, TypeVar

from onnx_seam.compare.metrics import TensorMetrics, limit_terms
from onnx_seam.compare.results import CHAINED, ISOLATED, RECORDED, TensorResult, without_repeats
from verifier.report.text import is_answer, largest_error, number
from verifier.results import LayerRow, Layers, Result, Steps

Item = TypeVar("Item")
# The results that a row can have, each with its place from best to worst and the tone that it is drawn in.
RESULTS = {
    "exact": (0, "exact"),
    "passed": (0, "exact"),
    "pass": (1, "pass"),
    "skipped": (2, "idle"),
    "not run": (2, "idle"),
    "xfailed": (3, "inherited"),
    "inherited": (3, "inherited"),
    "fail": (4, "fail"),
    "failed": (4, "fail"),
}
_count = "{:,.0f}".format
TERMS = {
    "source": "The whole model, whose results count as right.",
    "part": "One model in the chain, on one device.",
    "backend": "The runtime that ran a part here.",
    "boundary": "A tensor that one part makes and a later one reads.",
    "crossing": "The boundaries that are on their way at one place in the chain.",
    "sample": "One set of inputs. Each tensor is shown for the sample that did worst against its limit.",
    "structure": "Identical if every node and weight of the parts is the source's, and otherwise modified.",
    "exact": "Every bit is the source's.",
    "pass": "It differs from the source's, within its limit.",
    "fail": "It is outside its limit, or the part is missing or will not run.",
    "inherited": "A part that fails only because of the error in what it was fed.",
    "accumulated error": "The largest difference from the source in the real chain, with all that came "
    "before it. The CSV and JSON files call this chained.",
    "own error": "The same when the part is fed the source's values, so that it is the part's alone. The "
    "CSV and JSON files call this isolated.",
    "mean error": "The mean size of the differences.",
    "noise floor": "The error of the unsplit source on the same backend, which is not the split's fault.",
    "limit": "What the tensor was held to. Each value may be off by atol + rtol \u00d7 the source's value. "
    "By default, atol follows the tensor's magnitude.",
    "limit used": "The error as a multiple of what the limit allows. Over 1 is a failure.",
    "mismatches": "The values that are outside atol and rtol, whether or not those are the limit.",
    "SQNR": "Signal over error, in decibels. Higher is better: 20 dB is an error of 10%, and 40 dB of 1%.",
    "cosine": "How nearly two tensors point the same way, whatever their scale. 1 is best.",
    "MSE": "The mean of the squared differences.",
    "top-1": "The share of rows whose highest score is in the same place as the source's.",
    "NaN, Inf, unlike": "An error that no number measures: a value is finite on one side only, or the "
    "shapes or types differ. Charts draw it as infinite.",
    "running": "The mean time that a part takes for a sample or a step, once it is loaded.",
    "loading": "The longest that a sample waited for a part to be loaded and compiled.",
}
LAYER_TERMS = {
    "layer": "An op with its weights and its quantisers.",
    "depth": "A layer's place in run order.",
    "effect": "The SQNR of the model's outputs if only this layer differed from the source's.",
    "own SQNR": "That of the layer's result, when it is fed the source's values.",
    "accumulated SQNR": "That of the layer's result in the real chain.",
    "clipped": "The share of the layer's values that its quantiser cuts off.",
    "float16 headroom": "How many times larger the layer's values could be before they overflow float16.",
    "restored": "Put back as the source has it, which for a quantised model means kept in float.",
}
STEP_TERMS = {
    "step": "One turn of the loop, counted from 0. A decoder's step 0 takes the prompt.",
    "state": "An output that is fed back as an input of the next step, such as a cache.",
}
SUITE_TERMS = {
    "outcome": "What pytest made of the case: its comparison, its expectations and its baseline together.",
    "comparison": "Whether the parts match the source: exact in every bit, pass within limits, or fail.",
    "accumulated error": "The largest difference from the source in any compared tensor.",
    "baseline": "The figures that were last accepted. They were checked or stored; or the case uses none; "
    "or they are missing; or the case failed first, so they were not checked or not stored.",
}
_MEANINGS = {
    term.lower(): meaning for term, meaning in (SUITE_TERMS | TERMS | LAYER_TERMS | STEP_TERMS).items()
}


class Cell(NamedTuple):
    text: str
    badness: float | None = None  # the first click on its column puts the largest first
    under: str = ""  # a quieter second line
    tone: str = ""
    link: str = ""
    share: float | None = None  # drawn as a bar

    @property
    def key(self) -> str:
        """The badness as JavaScript reads it."""
        return "" if self.badness is None else repr(float(self.badness)).replace("inf", "Infinity")


class Column(NamedTuple, Generic[Item]):
    heading: str
    kind: str  # name, result, number, text, lines or prose
    cell: Callable[[Item], Cell]
    is_extra: bool = False  # shown only on demand
    is_low_bad: bool = False  # so the worst first is a rising order


class Grid(NamedTuple):
    columns: list[tuple[str, str, bool]]  # the heading, the classes, and whether the worst first is rising
    rows: list[list[Cell]]
    results: list[str]  # those that its rows have, the worst first

    @property
    def has_extras(self) -> bool:
        return any("extra" in classes for _, classes, _ in self.columns)


def grid(items: Iterable[Item], columns: list[Column[Item]]) -> Grid:
    """A column that is empty in every row is left out."""
    items = list(items)
    filled = [(column, list(map(column.cell, items))) for column in columns]
    filled = [(column, cells) for column, cells in filled if any(cell.text for cell in cells)]
    results = {cell.text for column, cells in filled if column.kind == "result" for cell in cells}
    return Grid(
        [(c.heading, f"{c.kind} extra" if c.is_extra else c.kind, c.is_low_bad) for c, _ in filled],
        [list(row) for row in zip(*(cells for _, cells in filled), strict=True)],
        sorted(results, key=RESULTS.__getitem__, reverse=True),
    )


def result_cell(result: str) -> Cell:
    rank, tone = RESULTS[result]
    return Cell(result, rank, tone=tone)


def high_is_bad(value: float | None, form: Callable[[float], str] = number) -> Cell:
    return Cell("") if value is None or math.isnan(value) else Cell(form(value), value)


def low_is_bad(value: float | None, form: Callable[[float], str] = number) -> Cell:
    return Cell("") if value is None or math.isnan(value) else Cell(form(value), -value)


def decibels(value: float) -> str:
    return f"{value:.1f} dB".replace("inf", "\u221e")


def percent(share: float) -> str:
    """Never round a little to none, or nearly all to all."""
    return "<1%" if 0 < share < 0.005 else ">99%" if 0.995 <= share < 1 else f"{share:.0%}"


def duration(seconds: float) -> str:
    for unit, size in (("\u00b5s", 1e-6), ("ms", 1e-3)):
        if seconds < 999.5 * size:
            return f"{seconds / size:.3g} {unit}"
    return f"{seconds:.3g} s" if seconds < 999.5 else f"{seconds:,.0f} s"


class _Tensor(NamedTuple):
    row: TensorResult
    own: TensorMetrics | None


def _error_cell(metrics: TensorMetrics | None) -> Cell:
    if metrics is None or metrics.worst_error is None:
        return Cell("")
    return Cell(largest_error(metrics), metrics.worst_error)


def tensor_table(
    worst: list[TensorResult], every: Iterable[TensorResult], aimed: Container[str], steps: Steps | None
) -> Grid:
    """Each tensor of a part has one row, with both its errors. `worst` has its worst sample in each mode."""
    isolated = {(row.part, row.tensor): row.metrics for row in worst if row.mode == ISOLATED}
    state = steps.carried if steps else {}
    atols = _passing_atols(every) if any(row.metrics.passing_atol for row in worst) else {}

    def own(row: TensorResult) -> TensorMetrics | None:
        # A chain that is exact throughout has only ever been fed the source's values.
        is_its_own = row.mode != CHAINED or not isolated
        return row.metrics if is_its_own else isolated.get((row.part, row.tensor))

    def name(item: _Tensor) -> Cell:
        row = item.row
        role = "state" if row.tensor in state else "output" if row.role == "output" else ""
        marks = [row.part, role, "recorded on a board" if row.mode == RECORDED else ""]
        return Cell(row.tensor, under=" \u00b7 ".join(filter(None, marks)))

    def limit(item: _Tensor) -> Cell:
        under = "on a sample aimed at the changes" if str(item.row.sample) in aimed else ""
        return Cell("\n".join(limit_terms(item.row.metrics)), under=under)

    def figure(name: str, cell: Callable[[float | None], Cell]) -> Callable[[_Tensor], Cell]:
        """These cover only the finite values, so beside a NaN they would flatter the tensor."""
        return lambda item: (
            Cell("-", math.inf)
            if item.row.metrics.is_beyond_figures
            else cell(getattr(item.row.metrics, name))
        )

    def sqnr(item: _Tensor) -> Cell:
        cell, channels = whole_sqnr(item), item.row.metrics.channel_sqnr_db
        if channels is None or item.row.metrics.limits.min_sqnr is None or -channels <= (cell.badness or 0):
            return cell
        return cell._replace(under=f"{decibels(channels)} in small channels")

    def interest(row: TensorResult) -> tuple[int, bool, bool, bool, tuple[float, ...]]:
        """Among hundreds of failures, the telling ones are where the error enters, and the outputs."""
        enters = (metrics := own(row)) is not None and metrics.status == "fail"
        return row.badness[0], row.metrics.is_beyond_figures, enters, is_answer(row, steps), row.badness

    def used(item: _Tensor) -> Cell:
        """A tensor may fail by something that its figures do not show."""
        share = item.row.limit_used
        return (
            Cell(">1\u00d7", 1)
            if item.row.metrics.status == "fail" and share < 1.005
            else Cell(_multiple(share), share)
        )

    def reason(item: _Tensor) -> Cell:
        row, atol = item.row, atols.get((item.row.part, item.row.tensor), math.inf)
        return Cell(replace(row.metrics, passing_atol=atol if atol < math.inf else None).reason)

    def is_unused(limit: str) -> bool:
        return all(getattr(row.metrics.limits, limit) is None for row in worst)

    rows = sorted((row for row in worst if row.mode != ISOLATED), key=interest, reverse=True)
    is_exact = all(row.metrics.status == "exact" for row in worst)
    whole_sqnr = figure("sqnr_db", lambda value: low_is_bad(value, decibels))
    cosine = figure("cosine", lambda value: low_is_bad(value, lambda each: number(each, 6)))
    top1 = figure("top1_agreement", low_is_bad)
    columns: list[Column[_Tensor]] = [
        Column("Tensor", "name", name),
        Column("Result", "result", lambda t: result_cell(t.row.metrics.status)),
        Column("Accumulated error", "number", lambda t: _error_cell(t.row.metrics)),
        Column("Own error", "number", lambda t: _error_cell(t.own), is_extra=is_exact),
        Column("Noise floor", "number", lambda t: high_is_bad(t.row.noise_floor), is_extra=True),
        Column("SQNR", "number", sqnr, is_extra=is_exact, is_low_bad=True),
        Column("Cosine", "number", cosine, is_extra=is_unused("min_cosine"), is_low_bad=True),
        Column("MSE", "number", figure("mse", high_is_bad), is_extra=is_unused("max_mse")),
        Column("Top-1", "number", top1, is_extra=is_unused("min_top1"), is_low_bad=True),
        Column(
            "Step", "number", lambda t: low_is_bad(t.row.step if steps else None, _count), is_low_bad=True
        ),
        Column("Limit", "lines", limit),
        Column("Limit used", "number", used, is_extra=is_exact),
        Column("Reason", "prose", reason),
        Column(
            "Type", "text", lambda t: Cell(t.row.metrics.dtype + t.row.metrics.shape), is_extra=not is_exact
        ),
        Column("Mean error", "number", figure("mean_abs_error", high_is_bad), is_extra=True),
        Column(
            "Mismatches", "number", lambda t: high_is_bad(t.row.metrics.mismatches, _count), is_extra=True
        ),
        Column(
            "NaN", "number", lambda t: high_is_bad(t.row.metrics.nan_count or None, _count), is_extra=True
        ),
        Column(
            "Inf", "number", lambda t: high_is_bad(t.row.metrics.inf_count or None, _count), is_extra=True
        ),
        Column(
            "Sample", "number", lambda t: low_is_bad(t.row.sample, _count), is_extra=True, is_low_bad=True
        ),
    ]
    return grid((_Tensor(row, own(row)) for row in rows), columns)


def _passing_atols(rows: Iterable[TensorResult]) -> dict[tuple[str, str], float]:
    """By part and tensor: what all samples and steps need. The worst by its limit may need less."""
    atols: dict[tuple[str, str], float] = {}
    for row in rows:
        metrics, key = row.metrics, (row.part, row.tensor)
        needed = math.inf if metrics.status == "fail" and not metrics.is_mendable else metrics.least_atol
        atols[key] = max(needed, atols.get(key, 0))
    return atols


def _multiple(used: float) -> str:
    if math.isinf(used):
        return "\u221e"
    return f"{_count(used) if 999.5 <= used < 1e6 else number(used)}\u00d7"


def part_table(result: Result) -> Grid:
    parts = result.parts
    beyond = {
        row.part: largest_error(row.metrics)
        for row in without_repeats(result.rows)
        if row.metrics.is_beyond_figures
    }

    def error(at: int, value: float | None) -> Cell:
        return high_is_bad(
            value, lambda _: beyond.get(parts[at].file, "inf") if value == math.inf else number(value)
        )

    columns: list[Column[int]] = [
        Column("Part", "name", lambda at: Cell(parts[at].file, -at, link=f"#part-{at}"), is_low_bad=True),
        Column("Result", "result", lambda at: result_cell(parts[at].status)),
        Column("Device", "text", lambda at: Cell(parts[at].device)),
        Column("Backend", "text", lambda at: Cell(parts[at].backend)),
        Column("Nodes", "number", lambda at: high_is_bad(parts[at].nodes or None, _count)),
        Column("Accumulated error", "number", lambda at: error(at, parts[at].chained_error)),
        Column("Own error", "number", lambda at: error(at, parts[at].own_error)),
        Column("Noise floor", "number", lambda at: high_is_bad(parts[at].noise_floor)),
        Column("Running", "number", lambda at: high_is_bad(parts[at].seconds, duration)),
        Column("Loading", "number", lambda at: high_is_bad(parts[at].load_seconds, duration)),
    ]
    return grid(range(len(parts)), columns)


def layer_table(layers: Layers) -> Grid:
    worst = min((row.effect_db for row in layers.costly if row.effect_db is not None), default=0)

    def effect(row: LayerRow) -> Cell:
        """The bar is the size of the error at the outputs, beside the costliest layer's."""
        cell = low_is_bad(row.effect_db, decibels)
        if row.effect_db is None:
            return cell
        return cell._replace(share=1 if row.effect_db == worst else 10 ** ((worst - row.effect_db) / 20))

    columns: list[Column[LayerRow]] = [
        Column("Layer", "name", lambda row: Cell(row.node, under=f"{row.op} \u00b7 {row.part}")),
        Column("Effect", "number", effect, is_low_bad=True),
        Column("Own SQNR", "number", lambda row: low_is_bad(row.own_sqnr_db, decibels), is_low_bad=True),
        Column("Accumulated SQNR", "number", lambda row: low_is_bad(row.sqnr_db, decibels), is_low_bad=True),
        Column("Clipped", "number", lambda row: high_is_bad(row.clipped_share, "{:.2%}".format)),
        Column("Depth", "number", lambda row: low_is_bad(row.depth, _count), is_low_bad=True),
        Column("Note", "prose", lambda row: Cell(row.note)),
        Column("Least", "number", lambda row: low_is_bad(row.min), is_extra=True, is_low_bad=True),
        Column("Greatest", "number", lambda row: high_is_bad(row.max), is_extra=True),
        Column(
            "Float16 headroom",
            "number",
            lambda row: low_is_bad(row.float16_headroom, _multiple),
            is_extra=True,
            is_low_bad=True,
        ),
        Column("Includes", "prose", lambda row: Cell(row.includes), is_extra=True),
    ]
    return grid([*layers.costly, *layers.unmeasured], columns)


def case_table(entries: list[dict[str, Any]]) -> Grid:
    def name(entry: dict[str, Any]) -> Cell:
        suite, _, case = entry["case"].partition("::")
        return Cell(case or suite, under=suite if case else "", link=entry["report"] or "")

    def error(entry: dict[str, Any]) -> Cell:
        return high_is_bad(entry["max_abs_error"], lambda value: entry.get("beyond_figures") or number(value))

    columns: list[Column[dict[str, Any]]] = [
        Column("Case", "name", name),
        Column("Outcome", "result", lambda entry: result_cell(entry["outcome"])),
        Column("Comparison", "text", lambda entry: Cell(entry["verdict"] or "")),
        Column("Parts", "number", lambda entry: high_is_bad(entry["parts"], _count)),
        Column("Accumulated error", "number", error),
        Column("Baseline", "text", lambda entry: Cell(entry["baseline"] or "")),
        Column("Time", "number", lambda entry: high_is_bad(entry["seconds"] or None, duration)),
        Column("Message", "prose", lambda entry: Cell(entry["message"] or "")),
    ]
    return grid(sorted(entries, key=lambda entry: -(result_cell(entry["outcome"]).badness or 0)), columns)


def meaning_of(heading: str) -> str:
    return _MEANINGS.get(heading.lower(), "")
