"""The geometry of the report's charts. The template draws them as SVG."""

from __future__ import annotations

import math
from typing import NamedTuple

from partitioner.metrics.figures import HISTOGRAM_DECADES
from verifier.results.records import PartSummary

WIDTH, LEFT, RIGHT = 1040, 52, 12
TOP, FLOOR, ZERO = 12, 160, 184  # zero has a line of its own below the logarithmic range


class Mark(NamedTuple):
    x: float
    y: float
    label: str


class ErrorChart(NamedTuple):
    series: dict[str, list[Mark]]
    levels: list[Mark]


def position(at: int, count: int) -> float:
    return round(LEFT + (at + 0.5) * (WIDTH - LEFT - RIGHT) / count, 1)


def part_ticks(count: int) -> list[Mark]:
    step = next(
        size * 10**power for power in range(9) for size in (1, 2, 5) if count <= 24 * size * 10**power
    )
    return [Mark(position(at, count), 0, str(at)) for at in range(0, count, step)]


def error_chart(parts: list[PartSummary]) -> ErrorChart | None:
    values = {
        "noise": [part.noise_floor for part in parts],
        "chained": [part.chained_error for part in parts],
        "own": [part.own_error for part in parts],
    }
    logs = [
        math.log10(value) for series in values.values() for value in series if value and math.isfinite(value)
    ]
    if not logs:
        return None
    low = math.floor(min(logs))
    high = max(math.ceil(max(logs)), low + 1)

    def height(value: float) -> float:
        return (
            round(max(TOP, FLOOR - (math.log10(value) - low) / (high - low) * (FLOOR - TOP)), 1)
            if value
            else ZERO
        )

    series = {
        name: [
            Mark(position(at, len(parts)), height(value), f"{parts[at].file}: {value:.3g}")
            for at, value in enumerate(numbers)
            if value is not None and not math.isnan(value)
        ]
        for name, numbers in values.items()
    }
    powers = range(low, min(high, 308) + 1, math.ceil((high - low) / 7))
    levels = [
        Mark(LEFT, ZERO, "0"),
        *(Mark(LEFT, height(10.0**power), f"{10.0**power:g}") for power in powers),
    ]
    return ErrorChart({name: marks for name, marks in series.items() if marks}, levels)


def histogram_bars(counts: list[int]) -> list[tuple[str, int, float]]:
    """Return each decade's label, count and share of the tallest, without the empty ends."""
    used = [at for at, count in enumerate(counts) if count]
    span = range(used[0], used[-1] + 1)
    return [(str(HISTOGRAM_DECADES[at]), counts[at], counts[at] / max(counts)) for at in span]
