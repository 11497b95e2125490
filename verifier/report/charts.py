"""The page's charts: error by part, depth and step, histograms of errors, and where the time goes.

Positions are in percent of the plot, so that a chart stretches and its text does not.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from onnx_seam.chain.manifest import SQNR_METRIC, PrecisionSearch
from onnx_seam.compare.metrics import HISTOGRAM_DECADES
from onnx_seam.compare.results import ISOLATED, TensorResult
from onnx_seam.util.messages import counted
from onnx_seam.util.notation import format_share
from verifier.report.text import decibels, duration, number, seconds_by_op
from verifier.results import Layers, PartSummary, Result, Steps

_OFF_SCALE_MARGIN = 13  # the room for a value that the scale cannot hold, such as 0 among logarithms
_MAX_TICKS, _MAX_GRIDLINES, _MAX_POINTS = 12, 6, 1000
_FIRST_HISTOGRAMS, _MAX_HISTOGRAMS = 2, 4
_MAX_SHARES = 6


class Point(NamedTuple):
    """One measurement, before it is placed."""

    at: int  # its place along the axis, from 0
    value: float
    label: str


class Series(NamedTuple):
    """The points that share a style and an entry in the legend."""

    css_class: str
    label: str
    points: list[Point]
    is_joined: bool = True


class Marker(NamedTuple):
    """Something with a label at a position in the plot."""

    x: float
    y: float
    label: str
    is_exact: bool = False


class PlottedSeries(NamedTuple):
    """A series with its points placed."""

    series: Series
    markers: list[Marker]


class Chart(NamedTuple):
    """A line chart, ready for the template to draw."""

    series: list[PlottedSeries]
    gridlines: list[Marker]  # horizontal
    ticks: list[Marker]
    events: list[Marker]  # vertical lines, such as at the first failure
    x_label: str
    is_dense: bool


class Scale(NamedTuple):
    """A vertical axis. A value that it cannot hold, such as an error of 0, gets a line above or below it."""

    linear: Callable[[float], float]  # infinite for a value that is off the scale
    label: Callable[[float], str]  # of a linear value
    top: str  # the label of the line for values above the scale
    bottom: str
    exact_value: float  # the value that means no error


ERRORS = Scale(
    lambda error: math.log10(error) if error else -math.inf,
    lambda power: f"{10.0**power:g}" if -4 < power < 4 else f"1e{power:g}",
    top="\u221e",
    bottom="0",
    exact_value=0,
)
DECIBELS = Scale(float, "{:g} dB".format, top="exact", bottom="-\u221e dB", exact_value=math.inf)
AGREEMENTS = Scale(
    lambda value: value * 1000, lambda value: f"{value / 1000:g}", "", "", exact_value=math.inf
)


def chart(
    series: list[Series],
    scale: Scale,
    x_values: Sequence[object],
    x_label: str,
    events: Mapping[str, int] | None = None,
) -> Chart | None:
    """Lay out a line chart, or return None if no point has any error.

    `events` names some positions among `x_values`.
    """
    series = [each._replace(points=_downsample(each.points, scale, len(x_values))) for each in series]
    if all(point.value == scale.exact_value for each in series for point in each.points):
        return None
    values = [scale.linear(point.value) for each in series for point in each.points]
    gridlines = _gridline_values(list(filter(math.isfinite, values)))
    off_scale = {
        end: line
        for end, line in ((math.inf, Marker(0, 0, scale.top)), (-math.inf, Marker(0, 100, scale.bottom)))
        if end in values
    }
    top = _OFF_SCALE_MARGIN if math.inf in off_scale else 0
    bottom = 100 - _OFF_SCALE_MARGIN if -math.inf in off_scale else 100

    def x(at: int) -> float:
        return round((at + 0.5) * 100 / len(x_values), 2)

    def y(value: float) -> float:
        if value in off_scale:
            return off_scale[value].y
        return round(bottom - (value - gridlines[0]) / (gridlines[-1] - gridlines[0]) * (bottom - top), 2)

    def markers(points: list[Point]) -> list[Marker]:
        return [
            Marker(x(p.at), y(scale.linear(p.value)), p.label, p.value == scale.exact_value) for p in points
        ]

    tick_step = _round_step(len(x_values) / _MAX_TICKS)
    return Chart(
        series=[PlottedSeries(each, markers(each.points)) for each in series if each.points],
        gridlines=[*off_scale.values(), *(Marker(0, y(value), scale.label(value)) for value in gridlines)],
        ticks=[Marker(x(at), 100, str(x_values[at])) for at in range(0, len(x_values), tick_step)],
        events=[Marker(x(at), 0, label) for label, at in (events or {}).items()],
        x_label=x_label,
        is_dense=len(x_values) > 24,
    )


def _downsample(points: list[Point], scale: Scale, x_count: int) -> list[Point]:
    """Of the points that would share a pixel, keep the worst."""
    by_pixel: dict[int, list[Point]] = {}
    for point in points:
        if not math.isnan(point.value):
            by_pixel.setdefault(point.at * _MAX_POINTS // x_count, []).append(point)
    worst = min if scale.exact_value else max
    return [worst(group, key=lambda point: point.value) for group in by_pixel.values()]


def _gridline_values(values: list[float]) -> list[int]:
    """Return round values, evenly spaced, that span these."""
    if not values:
        return []
    step = _round_step((max(values) - min(values)) / (_MAX_GRIDLINES - 1))
    low = math.floor(min(values) / step)
    return [gridline * step for gridline in range(low, max(math.ceil(max(values) / step), low + 1) + 1)]


def _round_step(least: float) -> int:
    """Return the first of 1, 2, 5, 10, 20... that is at least this."""
    steps = (size * 10**power for power in range(20) for size in (1, 2, 5))
    return next(int(step) for step in steps if step >= least)


def _labeled_points(
    named: Iterable[tuple[str, float | None]], format_value: Callable[[float], str]
) -> list[Point]:
    """Make a point of each value that was measured, labelled with its name."""
    return [
        Point(at, value, f"{name}: {format_value(value)}")
        for at, (name, value) in enumerate(named)
        if value is not None
    ]


def error_by_part(parts: list[PartSummary]) -> Chart | None:
    """Chart each part's own and accumulated error, and the noise floor."""

    def points(figure: str) -> list[Point]:
        return _labeled_points(((part.file, getattr(part, figure)) for part in parts), number)

    series = [
        Series("noise", "noise floor", points("noise_floor")),
        Series("accumulated", "accumulated error", points("chained_error")),
        Series("own", "own error", points("own_error"), is_joined=False),
    ]
    return chart(series, ERRORS, range(len(parts)), "part") if len(parts) > 1 else None


def error_by_depth(layers: Layers) -> Chart | None:
    """Chart each layer's own and accumulated SQNR, in run order."""
    rows = {row.depth: row for row in layers.rows if row.depth is not None}
    depths = range(max(rows, default=-1) + 1)

    def points(figure: str) -> list[Point]:
        named = ((rows[at].node, getattr(rows[at], figure)) if at in rows else ("", None) for at in depths)
        # Exact layers lie among the others, as on the way to a mask, and would only tear the line apart.
        return [point for point in _labeled_points(named, decibels) if point.value != math.inf]

    series = [
        Series("accumulated", "accumulated SQNR", points("sqnr_db")),
        Series("own", "own SQNR", points("own_sqnr_db"), is_joined=False),
    ]
    return chart(series, DECIBELS, depths, "depth")


def restored_curve(layers: Layers) -> Chart | None:
    """Chart the outputs' SQNR against the number of layers that are restored."""
    named = ((f"{counted(point.restored, 'layer')} restored", point.sqnr_db) for point in layers.curve)
    series = Series("accumulated", "SQNR of the outputs", _labeled_points(named, decibels))
    counts = [point.restored for point in layers.curve]
    return chart([series], DECIBELS, counts, "layers restored") if len(counts) > 1 else None


def precision_curve(search: PrecisionSearch) -> Chart | None:
    """Chart the accuracy of each plan that the search tried, against its share in the cheapest precision."""
    shares = [format_share(point.share) for point in search.curve]
    named = (
        (f"{share} in {search.precision}", point.value)
        for share, point in zip(shares, search.curve, strict=True)
    )
    series = [
        Series("noise", "limit", _labeled_points((("limit", search.limit) for _ in shares), number)),
        Series("accumulated", search.metric, _labeled_points(named, lambda value: number(value, 4))),
    ]
    scale = DECIBELS if search.metric == SQNR_METRIC else AGREEMENTS
    return (
        chart(series, scale, shares, f"multiply-accumulates in {search.precision}")
        if len(shares) > 1
        else None
    )


def error_by_step(steps: Steps) -> dict[str, Chart]:
    """Chart a loop's error and its SQNR. Return the charts that have something to show, by title."""

    def points(figure: str, format_value: Callable[[float], str]) -> list[Point]:
        return _labeled_points(
            ((f"step {point.step}", getattr(point, figure)) for point in steps.points), format_value
        )

    firsts = {
        "first failure": steps.first_failure,
        "first other token": steps.first_miss.step if steps.first_miss else None,
    }
    events = {label: step for label, step in firsts.items() if step is not None}
    errors = [
        Series("state", "state", points("state_max_abs_error", number)),
        Series("accumulated", "outputs", points("max_abs_error", number)),
    ]
    ratios = [
        Series("state", "state", points("state_sqnr_db", decibels)),
        Series("accumulated", "outputs", points("sqnr_db", decibels)),
        Series("own", "lowest own SQNR", points("own_sqnr_db", decibels)),
    ]
    x_values = range(len(steps.points))
    charts = {
        "Accumulated error": chart(errors, ERRORS, x_values, "step", events),
        "SQNR": chart(ratios, DECIBELS, x_values, "step", events),
    }
    return {title: each for title, each in charts.items() if each}


class Histogram(NamedTuple):
    """How many of a failing tensor's values are off by how much."""

    row: TensorResult
    bars: list[tuple[str, int, float]]  # each decade's label, count and share of the tallest


def histograms(worst: list[TensorResult]) -> list[Histogram]:
    """Choose the failing tensors that get a histogram.

    The first failures show the fault as it enters, and the outputs show what comes of it.
    """
    failures = [row for row in worst if row.metrics.histogram and row.mode != ISOLATED]
    later = sorted(failures[_FIRST_HISTOGRAMS:], key=lambda row: row.role != "output")
    shown = [*failures[:_FIRST_HISTOGRAMS], *later][:_MAX_HISTOGRAMS]
    return [Histogram(row, _histogram_bars(row.metrics.histogram or [])) for row in shown]


def _histogram_bars(counts: list[int]) -> list[tuple[str, int, float]]:
    """Turn the counts by decade into bars. The lowest decades share one, so that the labels have room."""
    used = [at for at, count in enumerate(counts) if count]
    first = max(used[0], used[-1] - 4)
    bars = {f"<{ERRORS.label(HISTOGRAM_DECADES[first] + 1)}": sum(counts[: first + 1])}
    for at in range(first + 1, used[-1] + 1):
        is_open = at == len(counts) - 1
        label = ERRORS.label(HISTOGRAM_DECADES[at] + (not is_open))
        bars[f"\u2265{label}" if is_open else f"<{label}"] = counts[at]
    return [(label, count, count / max(bars.values())) for label, count in bars.items()]


class TimeShare(NamedTuple):
    """One bar of a breakdown of time."""

    name: str
    seconds: float
    share: float


class Timing(NamedTuple):
    """The chain's times, and their breakdowns by heading."""

    running: float  # one sample through every part
    loading: float
    breakdowns: dict[str, list[TimeShare]]


def time_breakdowns(result: Result) -> Timing | None:
    """Add up the times of the parts, and break them down by device, part and op."""
    parts = [part for part in result.parts if part.seconds is not None]
    by_part = _sum_by_name((part.file, part.seconds) for part in parts)
    by_device = _sum_by_name((part.device, part.seconds) for part in parts)
    loading = _sum_by_name((part.file, part.load_seconds) for part in parts)
    profiled = [file for file in by_part if file in result.run.get("profile", {})]
    by_op = seconds_by_op(result)
    only = f", in only {len(profiled)} of {len(by_part)} parts" if len(profiled) < len(by_part) else ""
    coverage = f"{only}: {duration(sum(by_op.values()))}, of {duration(sum(by_part.values()))} in all"
    breakdowns = {
        "Running, by device": _time_shares(by_device, "devices") if len(by_device) > 1 else [],
        "Running, by part": _time_shares(by_part, "parts") if len(parts) > 1 else [],
        f"Running, by op{coverage}": _time_shares(by_op, "ops"),
        "Loading, by part": _time_shares(loading, "parts") if len(parts) > 1 else [],
    }
    shown = {heading: shares for heading, shares in breakdowns.items() if shares}
    return Timing(sum(by_part.values()), sum(loading.values()), shown) if parts else None


def _sum_by_name(pairs: Iterable[tuple[str, float | None]]) -> Counter[str]:
    totals: Counter[str] = Counter()
    for name, seconds in pairs:
        totals.update({name: seconds or 0})
    return totals


def _time_shares(seconds: Counter[str], noun: str) -> list[TimeShare]:
    """List the slowest, and the rest as one, so that the shares add up."""
    ranked: list[tuple[str, float]] = list(seconds.most_common())
    if len(rest := ranked[_MAX_SHARES - 1 :]) > 1:
        ranked[_MAX_SHARES - 1 :] = [(f"{len(rest):,} other {noun}", sum(time for _, time in rest))]
    total = sum(seconds.values())
    return [TimeShare(name, time, time / total) for name, time in ranked if total]
