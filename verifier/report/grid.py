"""A table as the page draws it. Cells carry what they sort by, so that a NaN can be the worst of numbers."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Generic, NamedTuple, TypeVar

from verifier.report.findings import number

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
