"""The geometry of the charts, in percent of the plot, so that a chart stretches and its text does not."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from onnx_seam.compare.metrics import HISTOGRAM_DECADES
from onnx_seam.compare.results import ISOLATED, TensorResult
from onnx_seam.util.messages import counted
from verifier.report.tables import decibels
from verifier.report.text import number
from verifier.results import Layers, PartSummary, Steps

_RAIL = 13  # the room for a value that the scale cannot hold, such as 0 among logarithms
_MOST_TICKS, _MOST_LEVELS, _MOST_POINTS = 12, 6, 1000
_FIRST_HISTOGRAMS, _MOST_HISTOGRAMS = 2, 4


class Point(NamedTuple):
    at: int  # its place along the axis, from 0
    value: float
    words: str


class Series(NamedTuple):
    name: str  # its class in the style sheet
    words: str
    points: list[Point]
    is_joined: bool = True


class Mark(NamedTuple):
    x: float
    y: float
    words: str
    is_flawless: bool = False


class Drawn(NamedTuple):
    series: Series
    marks: list[Mark]


class Chart(NamedTuple):
    drawn: list[Drawn]
    levels: list[Mark]  # the horizontal lines
    ticks: list[Mark]
    events: list[Mark]  # the vertical lines
    along: str  # the name of the horizontal axis
    is_dense: bool


class Scale(NamedTuple):
    """A value that the axis cannot hold, such as an error of 0, goes on a rail above or below the rest."""

    linear: Callable[[float], float]  # infinite for a value that goes on a rail
    label: Callable[[float], str]  # of a linear value
    top: str  # the label of the upper rail
    bottom: str
    flawless: float  # the value that means no error


ERRORS = Scale(
    lambda error: math.log10(error) if error else -math.inf,
    lambda power: f"{10.0**power:g}" if -4 < power < 4 else f"1e{power:g}",
    top="\u221e",
    bottom="0",
    flawless=0,
)
DECIBELS = Scale(float, "{:g} dB".format, top="exact", bottom="-\u221e dB", flawless=math.inf)


def chart(
    series: list[Series],
    scale: Scale,
    places: Sequence[object],
    along: str,
    events: Mapping[str, int] | None = None,
) -> Chart | None:
    """`places` label the axis, and `events` are at some of them. Return None if no point has any error."""
    series = [each._replace(points=_thinned(each.points, scale, len(places))) for each in series]
    if all(point.value == scale.flawless for each in series for point in each.points):
        return None
    values = [scale.linear(point.value) for each in series for point in each.points]
    levels = _levels(list(filter(math.isfinite, values)))
    rails = {
        end: rail
        for end, rail in ((math.inf, Mark(0, 0, scale.top)), (-math.inf, Mark(0, 100, scale.bottom)))
        if end in values
    }
    top, bottom = _RAIL * (math.inf in rails), 100 - _RAIL * (-math.inf in rails)

    def x(at: int) -> float:
        return round((at + 0.5) * 100 / len(places), 2)

    def y(value: float) -> float:
        if value in rails:
            return rails[value].y
        return round(bottom - (value - levels[0]) / (levels[-1] - levels[0]) * (bottom - top), 2)

    def marks(points: list[Point]) -> list[Mark]:
        return [Mark(x(p.at), y(scale.linear(p.value)), p.words, p.value == scale.flawless) for p in points]

    every = _round_step(len(places) / _MOST_TICKS)
    return Chart(
        [Drawn(each, marks(each.points)) for each in series if each.points],
        [*rails.values(), *(Mark(0, y(level), scale.label(level)) for level in levels)],
        [Mark(x(at), 100, str(places[at])) for at in range(0, len(places), every)],
        [Mark(x(at), 0, words) for words, at in (events or {}).items()],
        along,
        is_dense=len(places) > 24,
    )


def _thinned(points: list[Point], scale: Scale, places: int) -> list[Point]:
    """Of the points that would share a pixel, keep the worst."""
    together: dict[int, list[Point]] = {}
    for point in points:
        if not math.isnan(point.value):
            together.setdefault(point.at * _MOST_POINTS // places, []).append(point)
    worst = min if scale.flawless else max
    return [worst(group, key=lambda point: point.value) for group in together.values()]


def _levels(values: list[float]) -> list[int]:
    if not values:
        return []
    step = _round_step((max(values) - min(values)) / (_MOST_LEVELS - 1))
    low = math.floor(min(values) / step)
    return [level * step for level in range(low, max(math.ceil(max(values) / step), low + 1) + 1)]


def _round_step(least: float) -> int:
    steps = (size * 10**power for power in range(20) for size in (1, 2, 5))
    return next(int(step) for step in steps if step >= least)


class Histogram(NamedTuple):
    row: TensorResult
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


def histograms(worst: list[TensorResult]) -> list[Histogram]:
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
