"""Divide islands into parts: as few as the size caps allow, or as many as `--parts` asks for.

An island's units are in a fixed order, so a division is a list of positions at which to cut it.
"""

from __future__ import annotations

import bisect
import heapq
import itertools
import math
import operator
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Generic, TypeVar

import numpy as np

from onnx_seam.graph.tensors import Array
from onnx_seam.shapes.costs import Costs
from onnx_seam.util.errors import SeamError
from onnx_seam.util.messages import Kind, Message
from onnx_seam.util.notation import format_size
from partitioner.planning.constraints import Boundary, Constraints
from partitioner.planning.strategies import loads
from partitioner.planning.strategies.loads import Load, RunningLoad, latest_ends
from partitioner.planning.strategies.ordering import crossing_widths, inside_layers
from partitioner.planning.strategies.units import Units

Grouping = list[list[int]]  # the units of each part
_BALANCE_SLACK = 1.15  # how much heavier than necessary a part may be, for the sake of a narrower boundary
_MID_LAYER_PENALTY = 0.5  # a cut inside a layer costs as much as a boundary that is half as wide again
_CANDIDATES_PER_CUT = 48
T = TypeVar("T")


class BalanceNote(Kind):
    """How even the parts are."""

    HEAVIEST_PART = "The heaviest part {load}, {excess:.1%} above the lower bound."


class Divider:
    """Divides islands into parts.

    `sizes` are the units' bytes, and `capacity` is how many of them a part on each device may have.
    """

    def __init__(
        self,
        units: Units,
        constraints: Constraints,
        costs: Costs,
        sizes: Sequence[Load],
        capacity: Mapping[str, int],
    ) -> None:
        self._units, self._constraints, self._goal = units, constraints, constraints.goal
        self._costs, self._sizes, self._capacity = costs, sizes, capacity
        self._cutters: dict[tuple[int, ...], IslandCutter] = {}

    @cached_property
    def _loads(self) -> Sequence[Load]:
        if self._goal.balance == "compute":
            return loads.compute_loads(self._units, self._costs.compute)
        return self._sizes

    def _cutter(self, island: list[int]) -> IslandCutter:
        """Return the island's cutter, which is built once."""
        if (key := tuple(island)) not in self._cutters:
            units, device = self._units, self._units.device_of(island)
            earliest = earliest_ends(units, island, device)
            if units.is_pinned(island):  # it may stay whole, however small it is
                earliest[0] = min(earliest[0], len(island))
            sizes, balanced = ([each[at] for at in island] for each in (self._sizes, self._loads))
            self._cutters[key] = IslandCutter(sizes, balanced, self._capacity.get(device), earliest)
        return self._cutters[key]

    def can_divide(self, island: list[int]) -> bool:
        """Tell whether the island can be cut into parts that are neither too small nor too large."""
        if self._sizes:
            return bool(self._cutter(island).counts)
        return not self._units.is_small(island) or self._units.is_pinned(island)

    def fewest(self, islands: Grouping) -> Grouping:
        """Cut each island into the fewest parts that its size cap allows."""
        if not self._capacity:
            return islands
        return self._cut(islands, [self._cutter(island).counts[0] for island in islands], even=False)

    def exactly(self, islands: Grouping, wanted: int) -> Grouping:
        """Cut the islands into `wanted` parts in all, as even as possible."""
        return self._cut(islands, self._allot_parts(islands, wanted), even=True)

    def _cut(self, islands: Grouping, counts: list[int], *, even: bool) -> Grouping:
        """Cut each island into its count of parts."""
        parts = []
        for island, count in zip(islands, counts, strict=True):
            cuts = [0, len(island)]
            if count > 1:
                width = crossing_widths(self._units, island, self._costs.cut_cost)
                cuts = self._cutter(island).cuts(count, width, inside_layers(self._units, island), even=even)
            parts += [island[start:end] for start, end in itertools.pairwise(cuts)]
        return parts

    def _allot_parts(self, islands: Grouping, wanted: int) -> list[int]:
        """Share the wanted number of parts among the islands, each further one to the heaviest."""
        cutters, devices = list(map(self._cutter, islands)), list(map(self._units.device_of, islands))
        counts = [cutter.counts[0] for cutter in cutters]
        if sum(counts) > wanted:
            cause = "the size cap needs" if len(cutters) == 1 else "the devices need"
            raise SeamError(
                f"--parts is {wanted}, but {cause} {sum(counts)}", f"Ask for {sum(counts)} or more."
            )
        quota_left = {
            quota: quota.most - sum(itertools.compress(counts, map(quota.covers, devices)))
            for quota in self._constraints.quotas
        }
        heaviest = [(-cutter.weight / counts[at], at) for at, cutter in enumerate(cutters)]
        heapq.heapify(heaviest)
        unallotted = wanted - sum(counts)
        while heaviest and unallotted:
            _, at = heapq.heappop(heaviest)
            quotas = [quota for quota in quota_left if quota.covers(devices[at])]
            if counts[at] + 1 in cutters[at].counts and all(quota_left[quota] for quota in quotas):
                counts[at], unallotted = counts[at] + 1, unallotted - 1
                quota_left |= {quota: quota_left[quota] - 1 for quota in quotas}
                heapq.heappush(heaviest, (-cutters[at].weight / counts[at], at))
        if unallotted:
            is_limited = quota_left or any(
                self._units.support.profile[name].min_island > 1 for name in devices
            )
            limits = " and the profile's limits" if is_limited else ""
            raise SeamError(
                f"--parts is {wanted}, but the model's nodes{limits} allow only {sum(counts)}",
                f"Ask for {sum(counts)} or fewer.",
            )
        return counts

    def balance_note(self, parts: Grouping) -> Message:
        """Say how far the heaviest part is from a perfect balance."""
        balanced = self._loads
        heaviest = max(loads.total(balanced[at] for at in part) for part in parts)
        bound = max(loads.total(balanced) / len(parts), max(loads.each(balanced)))
        by_compute = self._goal.balance == "compute"
        described = (
            f"does about {heaviest:.3g} operations" if by_compute else f"holds {format_size(heaviest)}"
        )
        return BalanceNote.HEAVIEST_PART(load=described, excess=heaviest / bound - 1)


def split_at_cuts(units: Units, islands: Grouping, boundaries: Sequence[Boundary]) -> Grouping:
    """Split each island in which a named cut lies."""
    for boundary in boundaries:
        producers = {units.producer[name] for name in boundary if name in units.producer}
        islands = list(
            itertools.chain.from_iterable(_split_island(units, each, producers) for each in islands)
        )
    return islands


def _split_island(units: Units, island: list[int], producers: set[int]) -> Iterator[list[int]]:
    """Split an island after the units that make a boundary's tensors.

    The producers go first with all that they need, unless nothing in the rest reads from them.
    """
    first = producers.intersection(island)
    for at in reversed(island) if first else ():
        if at in first:
            first.update(units.predecessors[at])
    rest = [at for at in island if at not in first]
    if any(not producers.isdisjoint(first.intersection(units.predecessors[at])) for at in rest):
        yield [at for at in island if at in first]
        yield rest
    else:
        yield island


class IslandCutter:
    """Cuts one island into consecutive parts that fit a cap, weigh alike and have narrow boundaries.

    `sizes` are held to the cap, and `loads` are balanced.
    A part that starts at `position` may not end before `earliest[position]`.
    """

    def __init__(
        self, sizes: Sequence[Load], loads: Sequence[Load], cap: float | None, earliest: list[int]
    ) -> None:
        self.length = len(sizes)
        self._loads, self._earliest = loads, earliest
        self._latest = [self.length] * self.length if cap is None else latest_ends(sizes, cap)
        self._may_be_short = _allows_single_units(earliest)
        fewest, most = 1.0, float(self.length)
        if cap is not None or not self._may_be_short:
            counts = PartCounts(earliest, self._latest)
            fewest, most = counts.fewest[0], counts.most[0]
        # The possible numbers of parts.
        self.counts = range(int(fewest), int(most) + 1) if fewest <= most else range(0)

    @cached_property
    def _running_load(self) -> RunningLoad:
        return RunningLoad(self._loads)

    @property
    def weight(self) -> int:
        return self._running_load.running[-1]

    def cuts(self, parts: int, width: list[int], inside: list[bool], *, even: bool) -> list[int]:
        """Return where each part starts, and the end. Unless `even`, only the cap limits a part.

        `width` is the bytes that cross at each position, and `inside` whether it lies inside a layer.
        """
        furthest_ends = (
            self._furthest_ends(self._minimax_load(parts) * _BALANCE_SLACK) if even else self._latest
        )
        return self._narrowest_cuts(self._even_cuts(parts, furthest_ends), furthest_ends, width, inside)

    def _furthest_ends(self, heaviest: float) -> list[int]:
        """For each start, return the furthest end within both the cap and this load."""
        return list(map(min, self._latest, self._running_load.furthest_ends(heaviest)))

    def _minimax_load(self, parts: int) -> float:
        """Find, to within 1%, the least that the heaviest part can weigh."""
        running_load = self._running_load

        def suffices(heaviest: float) -> bool:
            if self._may_be_short:  # then filling each part in turn is best, and much quicker
                return running_load.fits(heaviest, parts, self._latest)
            return PartCounts(self._earliest, self._furthest_ends(heaviest)).allows(0, parts)

        low, high = max(running_load.heaviest, 1.0), max(running_load.running[-1], 1.0)
        while high > low * 1.01:
            middle = (low * high) ** 0.5
            low, high = (low, middle) if suffices(middle) else (middle, high)
        return high

    def _even_cuts(self, parts: int, furthest_ends: list[int]) -> list[int]:
        """Return cuts that are valid, and as even as one pass can make them."""
        running, counts = self._running_load.running, PartCounts(self._earliest, furthest_ends)
        cuts = [0]
        for left in range(parts - 1, 0, -1):
            start = cuts[-1]
            first, last = self._earliest[start], min(furthest_ends[start], self.length - left)
            target = running[start] + (running[-1] - running[start]) / (left + 1)
            ideal = min(max(bisect.bisect_left(running, target), first), last)
            nearby = (ideal + sign * step for step in range(last - first + 1) for sign in (1, -1))
            cuts.append(next(end for end in nearby if first <= end <= last and counts.allows(end, left)))
        return [*cuts, self.length]

    def _narrowest_cuts(
        self, cuts: list[int], furthest_ends: list[int], width: list[int], inside: list[bool]
    ) -> list[int]:
        """Move the cuts to narrow boundaries: each as far as its neighbours, in the best combination."""
        running = np.array(self._running_load.running, float)
        widths, firsts, ends = np.array(width, float), np.array(self._earliest), np.array(furthest_ends)
        share = _target_load(np.diff(running), len(cuts) - 1)
        mid_layer_penalty = _MID_LAYER_PENALTY * np.array(inside)
        ranking = widths * (1 + mid_layer_penalty)
        candidates = [np.array([0])]  # for each cut, the narrowest place in each band between its neighbours
        for low, own, high in zip(cuts, cuts[1:], cuts[2:], strict=False):
            bands = np.array_split(np.arange(low + 1, high), min(_CANDIDATES_PER_CUT, high - low - 1))
            candidates.append(np.array(sorted({own, *(band[ranking[band].argmin()] for band in bands)})))
        candidates.append(np.array([self.length]))
        # Being narrower than usual earns little, or a sliver with a tiny boundary would beat an even part.
        narrow = np.array([_quantile(widths[positions], 0.25) for positions in candidates[1:-1]])
        typical_width = max(_quantile(narrow, 0.5), 1)
        penalty = np.maximum(widths / typical_width, 0.75 + 0.25 * widths / typical_width) + mid_layer_penalty
        # The cheapest path through the candidates. A part costs the square of its weight, plus its boundary.
        best, choices = np.zeros(1), []
        for starts, stops in itertools.pairwise(candidates):
            cost = best[:, None] + ((running[stops] - running[starts, None]) / share) ** 2 + penalty[stops]
            cost[(stops < firsts[starts, None]) | (stops > ends[starts, None])] = np.inf
            best = cost.min(axis=0)
            choices.append(cost.argmin(axis=0))
        found, chosen = [self.length], 0
        for positions, choice in zip(candidates[-2::-1], choices[::-1], strict=True):
            chosen = choice[chosen]
            found.append(int(positions[chosen]))
        return found[::-1]


def _quantile(values: Array, share: float) -> float:
    """Return a quantile by linear interpolation.

    NumPy's own would import its masked arrays, which takes longer than choosing the cuts does.
    """
    return float(np.interp(share * (len(values) - 1), np.arange(len(values)), np.sort(values)))


def _target_load(weights: Array, parts: int) -> float:
    """Return what a part should weigh, once units too heavy for that have parts of their own."""
    rest = float(weights.sum())
    for weight in np.sort(weights)[::-1]:
        if parts == 1 or weight <= rest / parts:
            break
        rest, parts = rest - weight, parts - 1
    return max(rest / parts, 1)


def earliest_ends(units: Units, order: Sequence[int], device: str) -> list[int]:
    """For each start, return the first end that meets the device's min_island, or one past the last."""
    least = units.support.profile[device].min_island
    if least <= 1:
        return list(range(1, len(order) + 1))
    done = [0, *itertools.accumulate(units.work[at] for at in order)]
    return [bisect.bisect_left(done, before + least) for before in done[:-1]]


def _allows_single_units(earliest: list[int]) -> bool:
    return earliest == list(range(1, len(earliest) + 1))


class SlidingMinimum(Generic[T]):
    """A sliding-window minimum: the lowest score among items that expire in the order of adding."""

    def __init__(self) -> None:
        self._items: deque[tuple[float, int, T]] = deque()

    def add(self, score: float, expiry: int, item: T) -> None:
        while self._items and self._items[-1][0] >= score:
            self._items.pop()
        self._items.append((score, expiry, item))

    def lowest(self, now: int) -> tuple[float, T] | None:
        """Return the lowest score and its item. An item still counts when `now` is its expiry."""
        while self._items and self._items[0][1] < now:
            self._items.popleft()
        return (self._items[0][0], self._items[0][2]) if self._items else None


class PartCounts:
    """For each start, the fewest and the most parts that can cover the remaining units.

    Any number between the two is possible as well, as both ends of a part only ever move forwards.
    """

    def __init__(self, earliest: list[int], latest: Sequence[int]) -> None:
        self.fewest: Sequence[float]
        self.most: Sequence[float]
        if _allows_single_units(earliest) and all(map(operator.le, earliest, latest)):
            self.fewest, self.most = _count_longest_parts(latest), range(len(earliest), -1, -1)
        else:
            self.fewest = _lowest_totals(earliest, latest, 1)
            self.most = [-total for total in _lowest_totals(earliest, latest, -1)]

    def allows(self, start: int, parts: int) -> bool:
        return self.fewest[start] <= parts <= self.most[start]


def _count_longest_parts(latest: Sequence[int]) -> list[int]:
    """Count the fewest parts from each start. If none can be too short, the longest parts are best."""
    counts = [0] * (len(latest) + 1)
    for start in reversed(range(len(latest))):
        counts[start] = counts[latest[start]] + 1
    return counts


def _lowest_totals(earliest: Sequence[int], latest: Sequence[int], part_cost: int) -> list[float]:
    """For each start, find the least that the remaining parts cost, when each has the same cost."""
    totals = [math.inf] * len(earliest) + [0]
    window, end = SlidingMinimum[int](), len(earliest)
    for start in reversed(range(len(earliest))):
        while end >= earliest[start]:
            window.add(totals[end], -end, end)
            end -= 1
        if best := window.lowest(-latest[start]):
            totals[start] = best[0] + part_cost
    return totals
