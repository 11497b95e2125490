"""Cut a run of units into consecutive parts that fit a cap, weigh alike and have narrow boundaries."""

from __future__ import annotations

import bisect
import itertools
import math
import operator
from collections import deque
from collections.abc import Hashable, Sequence
from functools import cached_property
from typing import Generic, TypeVar

import numpy as np

from onnx_seam.graph.tensors import Array
from partitioner.planning.strategies.loads import Load, each
from partitioner.planning.strategies.units import Units

SLACK = 1.15  # how much heavier than necessary a part may be, for the sake of a narrower boundary
_INSIDE_A_LAYER = 0.5  # costs as much as a boundary that is half as wide again
_CANDIDATES = 48  # for each cut
T = TypeVar("T")


class _Scale:
    """Weighs runs of units. An item counts at a unit if no earlier unit of the same run has it."""

    def __init__(self, loads: Sequence[Load]) -> None:
        self._count = len(loads)
        self._enter: dict[int, list[tuple[int, int]]] = {}  # by place: (previous user, size)
        self._leave: dict[int, list[tuple[int, int]]] = {}  # by place: (next user, size)
        self._unshared = each(loads)
        # For evenness, `running` counts a shared item again wherever it was not used just before.
        steps, near = list(self._unshared), max(4, len(loads) // 50)
        self.heaviest, self.total = max(steps), sum(steps)
        last_user: dict[Hashable, int] = {}
        for place, load in enumerate(loads):
            for key in load:
                if key in last_user:
                    user, size = last_user[key], load[key]
                    self._enter.setdefault(place, []).append((user, size))
                    self._leave.setdefault(user, []).append((place, size))
                    self.total -= size
                    steps[place] -= size if user >= place - near else 0
                last_user[key] = place
        self.running = [0, *itertools.accumulate(steps)]

    def _added(self, place: int, start: int) -> int:
        """Return what the unit at `place` adds to a run that begins at `start`."""
        added = self._unshared[place]
        for user, size in self._enter.get(place, ()):
            if user >= start:
                added -= size
        return added

    def reach(self, cap: float) -> list[int]:
        """For each start, return the furthest end within the cap. One unit alone always fits."""
        ends, end, weight = [], 0, 0
        for start, alone in enumerate(self._unshared):
            while end < self._count:
                added = self._added(end, start) if end in self._enter else self._unshared[end]
                if weight + added > cap and end > start:
                    break
                weight, end = weight + added, end + 1
            ends.append(end)
            weight -= alone
            for user, size in self._leave.get(start, ()):
                if user < end:
                    weight += size
        return ends

    def fits(self, cap: float, parts: int, limits: list[int]) -> bool:
        """Tell whether so many parts are enough, if each is filled up to the cap or to its limit."""
        if cap * parts < self.total:
            return False
        start, weight = 0, 0
        for place, alone in enumerate(self._unshared):
            weight += self._added(place, start) if place in self._enter else alone
            if (weight > cap or place >= limits[start]) and place > start:
                start, weight, parts = place, alone, parts - 1
        return parts >= 1


def latest_ends(sizes: Sequence[Load], cap: float) -> list[int]:
    return _Scale(sizes).reach(cap)


class Run:
    """The units of one island. `sizes` are held to the cap, and `loads` are balanced.

    A part that starts at `place` may not end before `earliest[place]`.
    """

    def __init__(
        self, sizes: Sequence[Load], loads: Sequence[Load], cap: float | None, earliest: list[int]
    ) -> None:
        self.length = len(sizes)
        self._loads, self._earliest = loads, earliest
        self._limits = [self.length] * self.length if cap is None else latest_ends(sizes, cap)
        self._may_be_short = allows_single_units(earliest)
        fewest, most = 1.0, float(self.length)
        if cap is not None or not self._may_be_short:
            counts = Counts(earliest, self._limits)
            fewest, most = counts.fewest[0], counts.most[0]
        self.counts = range(int(fewest), int(most) + 1) if fewest <= most else range(0)  # of parts

    @cached_property
    def _scale(self) -> _Scale:
        return _Scale(self._loads)

    @property
    def weight(self) -> int:
        return self._scale.running[-1]

    def cuts(self, parts: int, width: list[int], inside: list[bool], *, even: bool) -> list[int]:
        """Return where each part starts, and the end. Unless `even`, only the cap limits a part.

        `width` is the bytes that cross at each place, and `inside` whether it lies inside a layer.
        """
        reach = self._reach(self._least_heaviest(parts) * SLACK) if even else self._limits
        return self._narrowest(self._evenly(parts, reach), reach, width, inside)

    def _reach(self, heaviest: float) -> list[int]:
        return list(map(min, self._limits, self._scale.reach(heaviest)))

    def _least_heaviest(self, parts: int) -> float:
        """Find, to within 1%, the least that the heaviest part can weigh."""
        scale = self._scale

        def suffices(heaviest: float) -> bool:
            if self._may_be_short:  # then filling each part in turn is best, and much quicker
                return scale.fits(heaviest, parts, self._limits)
            return Counts(self._earliest, self._reach(heaviest)).allows(0, parts)

        low, high = max(scale.heaviest, 1.0), max(scale.running[-1], 1.0)
        while high > low * 1.01:
            middle = (low * high) ** 0.5
            low, high = (low, middle) if suffices(middle) else (middle, high)
        return high

    def _evenly(self, parts: int, reach: list[int]) -> list[int]:
        """Return cuts that are valid, and as even as one pass can make them."""
        running, counts = self._scale.running, Counts(self._earliest, reach)
        cuts = [0]
        for left in range(parts - 1, 0, -1):
            start = cuts[-1]
            first, last = self._earliest[start], min(reach[start], self.length - left)
            target = running[start] + (running[-1] - running[start]) / (left + 1)
            ideal = min(max(bisect.bisect_left(running, target), first), last)
            nearby = (ideal + sign * step for step in range(last - first + 1) for sign in (1, -1))
            cuts.append(next(end for end in nearby if first <= end <= last and counts.allows(end, left)))
        return [*cuts, self.length]

    def _narrowest(
        self, cuts: list[int], reach: list[int], width: list[int], inside: list[bool]
    ) -> list[int]:
        """Let every cut move as far as its neighbours, and find the best combination."""
        running = np.array(self._scale.running, float)
        widths, firsts, ends = np.array(width, float), np.array(self._earliest), np.array(reach)
        share = _fair_share(np.diff(running), len(cuts) - 1)
        surcharge = _INSIDE_A_LAYER * np.array(inside)
        ranking = widths * (1 + surcharge)
        candidates = [np.array([0])]  # for each cut, the narrowest place in each band between its neighbours
        for low, own, high in zip(cuts, cuts[1:], cuts[2:], strict=False):
            bands = np.array_split(np.arange(low + 1, high), min(_CANDIDATES, high - low - 1))
            candidates.append(np.array(sorted({own, *(band[ranking[band].argmin()] for band in bands)})))
        candidates.append(np.array([self.length]))
        # Being narrower than usual earns little, or a sliver with a tiny boundary would beat an even part.
        usual = max(
            _quantile(np.array([_quantile(widths[places], 0.25) for places in candidates[1:-1]]), 0.5), 1
        )
        penalty = np.maximum(widths / usual, 0.75 + 0.25 * widths / usual) + surcharge
        # The cheapest path through the candidates. A part costs the square of its weight, plus its boundary.
        best, choices = np.zeros(1), []
        for starts, stops in itertools.pairwise(candidates):
            cost = best[:, None] + ((running[stops] - running[starts, None]) / share) ** 2 + penalty[stops]
            cost[(stops < firsts[starts, None]) | (stops > ends[starts, None])] = np.inf
            best = cost.min(axis=0)
            choices.append(cost.argmin(axis=0))
        found, chosen = [self.length], 0
        for places, choice in zip(candidates[-2::-1], choices[::-1], strict=True):
            chosen = choice[chosen]
            found.append(int(places[chosen]))
        return found[::-1]


def _quantile(values: Array, share: float) -> float:
    """NumPy's own would import its masked arrays, which takes longer than choosing the cuts does."""
    return float(np.interp(share * (len(values) - 1), np.arange(len(values)), np.sort(values)))


def _fair_share(weights: Array, parts: int) -> float:
    """Return what a part should weigh, once units too heavy for that have parts of their own."""
    rest = float(weights.sum())
    for weight in np.sort(weights)[::-1]:
        if parts == 1 or weight <= rest / parts:
            break
        rest, parts = rest - weight, parts - 1
    return max(rest / parts, 1)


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
