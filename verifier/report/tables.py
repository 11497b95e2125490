"""The page's tables: which columns each has, and which of them matter most."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Iterable
from dataclasses import replace
from typing import Any, NamedTuple

from partitioner.metrics.figures import Metrics
from verifier.report.findings import is_answer, largest_error, number
from verifier.report.grid import (
    Cell,
    Column,
    Grid,
    decibels,
    duration,
    grid,
    high_is_bad,
    low_is_bad,
    result_cell,
)
from verifier.results.layers import LayerRow, Layers
from verifier.results.packing import without_repeats
from verifier.results.records import Result
from verifier.results.rows import CHAINED, ISOLATED, RECORDED, Row
from verifier.results.standing import limit_terms
from verifier.results.steps import Steps

_count = "{:,.0f}".format


class _Tensor(NamedTuple):
    row: Row
    own: Metrics | None


def _error_cell(metrics: Metrics | None) -> Cell:
    if metrics is None or metrics.worst_error is None:
        return Cell("")
    return Cell(largest_error(metrics), metrics.worst_error)


def tensor_table(worst: list[Row], every: Iterable[Row], aimed: Container[str], steps: Steps | None) -> Grid:
    """Each tensor of a part has one row, with both its errors. `worst` has its worst sample in each mode."""
    isolated = {(row.part, row.tensor): row.metrics for row in worst if row.mode == ISOLATED}
    state = steps.carried if steps else {}
    atols = _passing_atols(every) if any(row.metrics.passing_atol for row in worst) else {}

    def own(row: Row) -> Metrics | None:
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

    def interest(row: Row) -> tuple[int, bool, bool, bool, tuple[float, ...]]:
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


def _passing_atols(rows: Iterable[Row]) -> dict[tuple[str, str], float]:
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
