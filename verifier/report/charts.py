"""The geometry of the charts, in percent of the plot, so that a chart stretches and its text does not."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

_RAIL = 13  # the room for a value that the scale cannot hold, such as 0 among logarithms
_MOST_TICKS, _MOST_LEVELS, _MOST_POINTS = 12, 6, 1000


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
