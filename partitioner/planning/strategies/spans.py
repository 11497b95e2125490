"""Where a part may end, for each place in a line of units at which it may start."""

from __future__ import annotations

import bisect
import itertools
import math
import operator
from collections import deque
from collections.abc import Sequence
from typing import Generic, TypeVar

from partitioner.planning.strategies.units import Units

T = TypeVar("T")


def earliest_ends(units: Units, line: Sequence[int], device: str) -> list[int]:
    """For each start, return the first end that meets the device's min_island, or one past the line."""
    least = units.support.profile[device].min_island
    if least <= 1:
        return list(range(1, len(line) + 1))
    done = [0, *itertools.accumulate(units.work[at] for at in line)]
    return [bisect.bisect_left(done, before + least) for before in done[:-1]]


def allows_single_units(earliest: list[int]) -> bool:
    return earliest == list(range(1, len(earliest) + 1))


class Window(Generic[T]):
    """Finds the lowest score among items that expire in the order in which they were added."""

    def __init__(self) -> None:
        self._items: deque[tuple[float, int, T]] = deque()

    def add(self, score: float, expiry: int, item: T) -> None:
        while self._items and self._items[-1][0] >= score:
            self._items.pop()
        self._items.append((score, expiry, item))

    def lowest(self, now: int) -> tuple[float, T] | None:
        """An item still counts when `now` is its expiry."""
        while self._items and self._items[0][1] < now:
            self._items.popleft()
        return (self._items[0][0], self._items[0][2]) if self._items else None


class Counts:
    """For each start, the fewest and the most parts that can cover the rest of the line.

    Any number between the two is possible as well, as both ends of a part only ever move forwards.
    """

    def __init__(self, earliest: list[int], latest: Sequence[int]) -> None:
        self.fewest: Sequence[float]
        self.most: Sequence[float]
        if allows_single_units(earliest) and all(map(operator.le, earliest, latest)):
            self.fewest, self.most = _count_longest_parts(latest), range(len(earliest), -1, -1)
        else:
            self.fewest = _lowest_totals(earliest, latest, 1)
            self.most = [-total for total in _lowest_totals(earliest, latest, -1)]

    def allows(self, start: int, parts: int) -> bool:
        return self.fewest[start] <= parts <= self.most[start]


def _count_longest_parts(latest: Sequence[int]) -> list[int]:
    """Where no part can be too short, making each as long as it may be gives the fewest."""
    counts = [0] * (len(latest) + 1)
    for start in reversed(range(len(latest))):
        counts[start] = counts[latest[start]] + 1
    return counts


def _lowest_totals(earliest: Sequence[int], latest: Sequence[int], price: int) -> list[float]:
    """Going backwards, find the least that the rest costs when each part has the same price."""
    totals = [math.inf] * len(earliest) + [0]
    window, end = Window[int](), len(earliest)
    for start in reversed(range(len(earliest))):
        while end >= earliest[start]:
            window.add(totals[end], -end, end)
            end -= 1
        if best := window.lowest(-latest[start]):
            totals[start] = best[0] + price
    return totals
