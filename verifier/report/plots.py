"""What the page's charts show."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

from partitioner.common.errors import counted
from partitioner.metrics.figures import HISTOGRAM_DECADES
from verifier.report.charts import DECIBELS, ERRORS, Chart, Point, Series, chart
from verifier.report.findings import number
from verifier.report.grid import decibels
from verifier.results.layers import Layers
from verifier.results.records import PartSummary
from verifier.results.rows import ISOLATED, Row
from verifier.results.steps import Steps

_FIRST_HISTOGRAMS, _MOST_HISTOGRAMS = 2, 4


class Histogram(NamedTuple):
    row: Row
    bars: list[tuple[str, int, float]]  # each decade's label, count and share of the tallest


def _points(named: Iterable[tuple[str, float | None]], form: Callable[[float], str]) -> list[Point]:
    return [
        Point(at, value, f"{name}: {form(value)}")
        for at, (name, value) in enumerate(named)
        if value is not None
    ]


def error_by_part(parts: list[PartSummary]) -> Chart | None:
    def points(figure: str) -> list[Point]:
        return _points(((part.file, getattr(part, figure)) for part in parts), number)

    series = [
        Series("noise", "noise floor", points("noise_floor")),
        Series("accumulated", "accumulated error", points("chained_error")),
        Series("own", "own error", points("own_error"), is_joined=False),
    ]
    return chart(series, ERRORS, range(len(parts)), "part") if len(parts) > 1 else None


def error_by_depth(layers: Layers) -> Chart | None:
    rows = {row.depth: row for row in layers.rows if row.depth is not None}
    depths = range(max(rows, default=-1) + 1)

    def points(figure: str) -> list[Point]:
        named = ((rows[at].node, getattr(rows[at], figure)) if at in rows else ("", None) for at in depths)
        # Exact layers lie among the others, as on the way to a mask, and would only tear the line apart.
        return [point for point in _points(named, decibels) if point.value != math.inf]

    series = [
        Series("accumulated", "accumulated SQNR", points("sqnr_db")),
        Series("own", "own SQNR", points("own_sqnr_db"), is_joined=False),
    ]
    return chart(series, DECIBELS, depths, "depth")


def restored_curve(layers: Layers) -> Chart | None:
    named = ((f"{counted(point.restored, 'layer')} restored", point.sqnr_db) for point in layers.curve)
    series = Series("accumulated", "SQNR of the outputs", _points(named, decibels))
    counts = [point.restored for point in layers.curve]
    return chart([series], DECIBELS, counts, "layers restored") if len(counts) > 1 else None


def error_by_step(steps: Steps) -> dict[str, Chart]:
    """Return the charts that have something to show, by title."""

    def points(figure: str, form: Callable[[float], str]) -> list[Point]:
        return _points(((f"step {point.step}", getattr(point, figure)) for point in steps.points), form)

    firsts = {
        "first failure": steps.first_failure,
        "first other token": steps.first_miss.step if steps.first_miss else None,
    }
    events = {words: step for words, step in firsts.items() if step is not None}
    errors = [
        Series("state", "state", points("state_max_abs_error", number)),
        Series("accumulated", "outputs", points("max_abs_error", number)),
    ]
    ratios = [
        Series("state", "state", points("state_sqnr_db", decibels)),
        Series("accumulated", "outputs", points("sqnr_db", decibels)),
        Series("own", "lowest own SQNR", points("own_sqnr_db", decibels)),
    ]
    places = range(len(steps.points))
    charts = {
        "Accumulated error": chart(errors, ERRORS, places, "step", events),
        "SQNR": chart(ratios, DECIBELS, places, "step", events),
    }
    return {title: drawn for title, drawn in charts.items() if drawn}


def histograms(worst: list[Row]) -> list[Histogram]:
    """The first failures show the fault as it enters, and the outputs show what comes of it."""
    failures = [row for row in worst if row.metrics.histogram and row.mode != ISOLATED]
    later = sorted(failures[_FIRST_HISTOGRAMS:], key=lambda row: row.role != "output")
    shown = [*failures[:_FIRST_HISTOGRAMS], *later][:_MOST_HISTOGRAMS]
    return [Histogram(row, _bars(row.metrics.histogram or [])) for row in shown]


def _bars(counts: list[int]) -> list[tuple[str, int, float]]:
    """The lowest decades are gathered into one bar, so that the labels have room."""
    used = [at for at, count in enumerate(counts) if count]
    first = max(used[0], used[-1] - 4)
    bars = {f"<{ERRORS.label(HISTOGRAM_DECADES[first] + 1)}": sum(counts[: first + 1])}
    for at in range(first + 1, used[-1] + 1):
        is_open = at == len(counts) - 1
        label = ERRORS.label(HISTOGRAM_DECADES[at] + (not is_open))
        bars[f"\u2265{label}" if is_open else f"<{label}"] = counts[at]
    return [(label, count, count / max(bars.values())) for label, count in bars.items()]
