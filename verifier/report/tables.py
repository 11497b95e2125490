"""The page's tables: of tensors, parts, layers and the cases of a suite."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, Generic, NamedTuple, TypeVar

from onnx_seam.compare.metrics import STATUS_RANK, TensorMetrics, limit_terms, limit_used, severity
from onnx_seam.compare.results import CHAINED, ISOLATED, RECORDED, TensorResult, without_repeats
from verifier.report.text import decibels, duration, is_final_output, largest_error, number
from verifier.results import LayerRow, Layers, Result

Item = TypeVar("Item")
# The results that a row can have, each with its place from best to worst and the colour that it is drawn in.
STATUS_STYLES = {
    "exact": (0, "exact"),
    "passed": (0, "exact"),
    "pass": (1, "pass"),
    "skipped": (2, "idle"),
    "not run": (2, "idle"),
    "xfailed": (3, "inherited"),
    "inherited": (3, "inherited"),
    "inconclusive": (3, "inherited"),
    "fail": (4, "fail"),
    "failed": (4, "fail"),
}
_count = "{:,.0f}".format


class Cell(NamedTuple):
    """What one cell shows, and how it sorts."""

    text: str
    severity: float | None = None  # the first click on its column puts the largest first
    subtext: str = ""  # a quieter second line
    color: str = ""  # a class in the style sheet
    link: str = ""
    share: float | None = None  # drawn as a bar
    subtext_link: str = ""

    @property
    def sort_key(self) -> str:
        """The severity, as JavaScript reads a number."""
        return "" if self.severity is None else repr(float(self.severity)).replace("inf", "Infinity")


class Column(NamedTuple, Generic[Item]):
    """A column's heading and style, and how to make its cell for each item."""

    heading: str
    kind: str  # name, result, number, text, lines or prose
    cell: Callable[[Item], Cell]
    is_extra: bool = False  # shown only on demand
    is_low_bad: bool = False  # so the worst first is a rising order


class Grid(NamedTuple):
    """A table, ready for the template to draw."""

    columns: list[tuple[str, str, bool]]  # the heading, the classes, and whether the worst first is rising
    rows: list[list[Cell]]
    results: list[str]  # those that its rows have, the worst first

    @property
    def has_extras(self) -> bool:
        return any("extra" in classes for _, classes, _ in self.columns)


def _grid(items: Iterable[Item], columns: list[Column[Item]]) -> Grid:
    """Make a table with a row for each item. A column that is empty in every row is left out."""
    items = list(items)
    filled = [(column, list(map(column.cell, items))) for column in columns]
    filled = [(column, cells) for column, cells in filled if any(cell.text for cell in cells)]
    results = {cell.text for column, cells in filled if column.kind == "result" for cell in cells}
    return Grid(
        [(c.heading, f"{c.kind} extra" if c.is_extra else c.kind, c.is_low_bad) for c, _ in filled],
        [list(row) for row in zip(*(cells for _, cells in filled), strict=True)],
        sorted(results, key=STATUS_STYLES.__getitem__, reverse=True),
    )


def _status_cell(result: str) -> Cell:
    rank, color = STATUS_STYLES[result]
    return Cell(result, rank, color=color)


def _high_is_bad(value: float | None, format_value: Callable[[float], str] = number) -> Cell:
    """Make the cell of a figure that is worse when higher. One that was not measured is empty."""
    return Cell("") if value is None or math.isnan(value) else Cell(format_value(value), value)


def _low_is_bad(value: float | None, format_value: Callable[[float], str] = number) -> Cell:
    """Make the cell of a figure that is worse when lower."""
    return Cell("") if value is None or math.isnan(value) else Cell(format_value(value), -value)


class _TensorRow(NamedTuple):
    """A tensor's worst result in the chain, with its own error."""

    row: TensorResult
    own: TensorMetrics | None  # when its part is fed the source's values

    @property
    def limit_used(self) -> float:
        """Both errors are held to the limit, so this is the larger share."""
        return max(self.row.limit_used, limit_used(self.own) if self.own else 0)

    @property
    def nearness_to_limit(self) -> tuple[Any, ...]:
        metrics = self.row.metrics
        return STATUS_RANK[metrics.status], metrics.is_incomparable, self.limit_used, severity(metrics)


def _error_cell(metrics: TensorMetrics | None) -> Cell:
    if metrics is None or metrics.worst_error is None:
        return Cell("")
    return Cell(largest_error(metrics), metrics.worst_error)


def _nearest_to_limit(rows: Iterable[TensorResult]) -> list[_TensorRow]:
    """Keep the sample and step of each part's tensor that uses the most of its own limit."""
    latest: dict[tuple[str, str, bool], TensorResult] = {}
    kept: dict[tuple[str, str, bool], tuple[tuple[Any, ...], _TensorRow]] = {}
    for row in rows:
        key = row.part, row.tensor, row.mode == RECORDED
        if row.mode != ISOLATED:
            # A sample that is exact throughout has only ever been fed the source's values.
            is_its_own = row.mode == RECORDED or row.metrics.status == "exact"
            latest[key], item = row, _TensorRow(row, row.metrics if is_its_own else None)
        elif (chained := latest.get(key)) and (chained.sample, chained.step) == (row.sample, row.step):
            item = _TensorRow(chained, row.metrics)
        else:
            continue
        # The isolated result of the row that is kept replaces what was assumed of it.
        if key not in kept or item.nearness_to_limit > kept[key][0] or item.row is kept[key][1].row:
            kept[key] = item.nearness_to_limit, item
    return [item for _, item in kept.values()]


def tensor_table(result: Result) -> Grid:
    """Tabulate each tensor of each part, with its own and its accumulated error, failures first.

    All the figures of a row are those of one sample and step.
    """
    steps, edge_cases = result.steps, result.edge_case_samples
    items = _nearest_to_limit(without_repeats(result.rows))
    worst = [item.row for item in items]
    at_fault = {
        (row.part, row.tensor)
        for row in without_repeats(result.rows)
        if row.mode != CHAINED and row.metrics.status == "fail"
    }
    state, places = steps.carried if steps else {}, {part.file: at for at, part in enumerate(result.parts)}
    has_atols = any(row.metrics.passing_atol for row in worst)
    atols = _passing_atols(without_repeats(result.rows)) if has_atols else {}

    def name(item: _TensorRow) -> Cell:
        row = item.row
        role = "state" if row.tensor in state else "output" if row.role == "output" else ""
        tags = [row.part, role, "recorded on a board" if row.mode == RECORDED else ""]
        link = f"#part-{places[row.part]}" if row.part in places else ""
        return Cell(row.tensor, subtext=" \u00b7 ".join(filter(None, tags)), subtext_link=link)

    def limit(item: _TensorRow) -> Cell:
        subtext = "on an edge-case sample" if item.row.sample in edge_cases else ""
        return Cell("\n".join(limit_terms(item.row.metrics)), subtext=subtext)

    def figure(name: str, cell: Callable[[float | None], Cell]) -> Callable[[_TensorRow], Cell]:
        """Return the maker of one metric's cells.

        Metrics cover only the finite values, so beside a NaN they would flatter, and a dash is shown.
        """
        return lambda item: (
            Cell("-", math.inf) if item.row.metrics.is_incomparable else cell(getattr(item.row.metrics, name))
        )

    def sqnr(item: _TensorRow) -> Cell:
        """Show the whole tensor's SQNR, and under it that of its small channels if they do worse."""
        cell, channels = whole_sqnr(item), item.row.metrics.channel_sqnr_db
        if channels is None or item.row.metrics.limits.min_sqnr is None or -channels <= (cell.severity or 0):
            return cell
        return cell._replace(subtext=f"{decibels(channels)} in small channels")

    def priority(item: _TensorRow) -> tuple[int, bool, bool, bool, float, float]:
        """Put first, among hundreds of failures, those where the error enters, and the outputs."""
        row = item.row
        return (
            STATUS_RANK[row.metrics.status],
            row.metrics.is_incomparable,
            (row.part, row.tensor) in at_fault,
            is_final_output(row, steps),
            item.limit_used,
            row.metrics.tolerance_used,
        )

    def share_of_limit(item: _TensorRow) -> Cell:
        """Show the error as a multiple of the limit, and say where the result does not follow from that."""
        share, has_failed = item.limit_used, item.row.metrics.status == "fail"
        is_at_odds = share < 1 if has_failed else share > 1
        subtext = "fails otherwise" if has_failed else "excused"
        return Cell(_multiple(share), share, subtext if is_at_odds else "")

    def reason(item: _TensorRow) -> Cell:
        row, atol = item.row, atols.get((item.row.part, item.row.tensor), math.inf)
        return Cell(replace(row.metrics, passing_atol=atol if atol < math.inf else None).reason)

    def is_unused(limit: str) -> bool:
        return all(getattr(row.metrics.limits, limit) is None for row in worst)

    is_exact = all(row.metrics.status == "exact" for row in worst)
    whole_sqnr = figure("sqnr_db", lambda value: _low_is_bad(value, decibels))
    cosine = figure("cosine", lambda value: _low_is_bad(value, lambda each: number(each, 6)))
    top1 = figure("top1_agreement", _low_is_bad)
    columns: list[Column[_TensorRow]] = [
        Column("Tensor", "name", name),
        Column("Result", "result", lambda t: _status_cell(t.row.metrics.status)),
        Column("Accumulated error", "number", lambda t: _error_cell(t.row.metrics)),
        Column("Own error", "number", lambda t: _error_cell(t.own), is_extra=is_exact),
        Column("Noise floor", "number", lambda t: _high_is_bad(t.row.noise_floor), is_extra=True),
        Column("SQNR", "number", sqnr, is_extra=is_exact, is_low_bad=True),
        Column("Cosine", "number", cosine, is_extra=is_unused("min_cosine"), is_low_bad=True),
        Column("MSE", "number", figure("mse", _high_is_bad), is_extra=is_unused("max_mse")),
        Column("Top-1", "number", top1, is_extra=is_unused("min_top1"), is_low_bad=True),
        Column("Agreement", "number", figure("agreement", _low_is_bad), is_low_bad=True),
        Column(
            "Sample",
            "number",
            lambda t: _low_is_bad(t.row.sample, _count),
            is_extra=is_exact,
            is_low_bad=True,
        ),
        Column(
            "Step", "number", lambda t: _low_is_bad(t.row.step if steps else None, _count), is_low_bad=True
        ),
        Column("Limit", "lines", limit),
        Column("Limit used", "number", share_of_limit, is_extra=is_exact),
        Column("Reason", "prose", reason),
        Column(
            "Type", "text", lambda t: Cell(t.row.metrics.dtype + t.row.metrics.shape), is_extra=not is_exact
        ),
        Column("Mean error", "number", figure("mean_abs_error", _high_is_bad), is_extra=True),
        Column(
            "Mismatches", "number", lambda t: _high_is_bad(t.row.metrics.mismatches, _count), is_extra=True
        ),
        Column(
            "NaN", "number", lambda t: _high_is_bad(t.row.metrics.nan_count or None, _count), is_extra=True
        ),
        Column(
            "Inf", "number", lambda t: _high_is_bad(t.row.metrics.inf_count or None, _count), is_extra=True
        ),
    ]
    return _grid(sorted(items, key=priority, reverse=True), columns)


def _passing_atols(rows: Iterable[TensorResult]) -> dict[tuple[str, str], float]:
    """Return the atol with which each tensor would pass on all samples and steps, by part and tensor.

    The sample that is worst by its limit may need less.
    """
    atols: dict[tuple[str, str], float] = {}
    for row in rows:
        metrics, key = row.metrics, (row.part, row.tensor)
        needed = (
            math.inf
            if metrics.status == "fail" and not metrics.passes_with_larger_atol
            else metrics.least_atol
        )
        atols[key] = max(needed, atols.get(key, 0))
    return atols


def _multiple(limit_used: float) -> str:
    if math.isinf(limit_used):
        return "\u221e"
    return f"{_count(limit_used) if 999.5 <= limit_used < 1e6 else number(limit_used)}\u00d7"


def part_table(result: Result) -> Grid:
    """Tabulate the parts in run order, with their errors and times."""
    parts = result.parts
    not_finite = {
        row.part: largest_error(row.metrics)
        for row in without_repeats(result.rows)
        if row.metrics.is_incomparable
    }

    def error(at: int, value: float | None) -> Cell:
        return _high_is_bad(
            value, lambda _: not_finite.get(parts[at].file, "inf") if value == math.inf else number(value)
        )

    columns: list[Column[int]] = [
        Column("Part", "name", lambda at: Cell(parts[at].file, -at, link=f"#part-{at}"), is_low_bad=True),
        Column("Result", "result", lambda at: _status_cell(parts[at].status)),
        Column("Device", "text", lambda at: Cell(parts[at].device)),
        Column("Backend", "text", lambda at: Cell(parts[at].backend)),
        Column("Nodes", "number", lambda at: _high_is_bad(parts[at].nodes or None, _count)),
        Column("Accumulated error", "number", lambda at: error(at, parts[at].chained_error)),
        Column("Own error", "number", lambda at: error(at, parts[at].own_error)),
        Column("Noise floor", "number", lambda at: _high_is_bad(parts[at].noise_floor)),
        Column("Running", "number", lambda at: _high_is_bad(parts[at].seconds, duration)),
        Column("Loading", "number", lambda at: _high_is_bad(parts[at].load_seconds, duration)),
    ]
    if any(part.transfer_seconds is not None for part in parts):
        columns.append(
            Column("Transfer", "number", lambda at: _high_is_bad(parts[at].transfer_seconds, duration))
        )
    return _grid(range(len(parts)), columns)


def layer_table(layers: Layers) -> Grid:
    """Tabulate the layers that have an effect, the costliest first, and then those that were not measured."""
    worst = min((row.effect_db for row in layers.costly if row.effect_db is not None), default=0)

    def effect(row: LayerRow) -> Cell:
        """Show the SQNR, with a bar for the size of that error beside the costliest layer's."""
        cell = _low_is_bad(row.effect_db, decibels)
        if row.effect_db is None:
            return cell
        return cell._replace(share=1 if row.effect_db == worst else 10 ** ((worst - row.effect_db) / 20))

    columns: list[Column[LayerRow]] = [
        Column("Layer", "name", lambda row: Cell(row.node, subtext=f"{row.op} \u00b7 {row.part}")),
        Column("Effect", "number", effect, is_low_bad=True),
        Column("Agreement", "number", lambda row: _low_is_bad(row.agreement), is_low_bad=True),
        Column("Own SQNR", "number", lambda row: _low_is_bad(row.own_sqnr_db, decibels), is_low_bad=True),
        Column("Accumulated SQNR", "number", lambda row: _low_is_bad(row.sqnr_db, decibels), is_low_bad=True),
        Column("Clipped", "number", lambda row: _high_is_bad(row.clipped_share, "{:.2%}".format)),
        Column("Depth", "number", lambda row: _low_is_bad(row.depth, _count), is_low_bad=True),
        Column("Note", "prose", lambda row: Cell(row.note)),
        Column("Least", "number", lambda row: _low_is_bad(row.min), is_extra=True, is_low_bad=True),
        Column("Greatest", "number", lambda row: _high_is_bad(row.max), is_extra=True),
        Column(
            "Float16 headroom",
            "number",
            lambda row: _low_is_bad(row.float16_headroom, _multiple),
            is_extra=True,
            is_low_bad=True,
        ),
        Column("Includes", "prose", lambda row: Cell(row.includes), is_extra=True),
    ]
    return _grid([*layers.costly, *layers.unmeasured], columns)


def case_table(entries: list[dict[str, Any]]) -> Grid:
    """Tabulate the cases of a run of pytest, the worst first: by outcome, comparison and error."""

    def name(entry: dict[str, Any]) -> Cell:
        suite, _, case = entry["case"].partition("::")
        return Cell(case or suite, subtext=suite if case else "", link=entry["report"] or "")

    def error(entry: dict[str, Any]) -> Cell:
        return _high_is_bad(
            entry["max_abs_error"], lambda value: entry.get("incomparable_error") or number(value)
        )

    columns: list[Column[dict[str, Any]]] = [
        Column("Case", "name", name),
        Column("Outcome", "result", lambda entry: _status_cell(entry["outcome"])),
        Column("Comparison", "text", lambda entry: Cell(entry["verdict"] or "")),
        Column("Parts", "number", lambda entry: _high_is_bad(entry["parts"], _count)),
        Column("Accumulated error", "number", error),
        Column("Baseline", "text", lambda entry: Cell(entry["baseline"] or "")),
        Column("Time", "number", lambda entry: _high_is_bad(entry["seconds"] or None, duration)),
        Column("Message", "prose", lambda entry: Cell(entry["message"] or "")),
    ]

    def badness(entry: dict[str, Any]) -> tuple[float, ...]:
        comparison = STATUS_STYLES.get(entry["verdict"], (0, ""))[0]
        return STATUS_STYLES[entry["outcome"]][0], comparison, error(entry).severity or 0

    return _grid(sorted(entries, key=badness, reverse=True), columns)
