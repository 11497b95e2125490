"""Order units into few single-device parts: provably the fewest for two devices, in linear time.

Given the device of the first part, running everything that is ready before switching can never be
beaten, and with two devices there is no choice of what to switch to (typed fusion; Kennedy and McKinley).
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache

from partitioner.planning.strategies.units import Units

Edges = Sequence[Sequence[int]]
_MAX_SWEEPS = 3


def fewest_islands(units: Units, bytes_of: Callable[[str], int]) -> list[list[int]]:
    """Group the units into the fewest islands, in run order, and such that few bytes cross."""
    devices = units.devices
    if len(set(devices)) == 1:
        return [list(range(len(devices)))]
    after = _reversed_edges(units.predecessors)
    schedules = [
        _schedule_early(devices, units.predecessors, after, first) for first in dict.fromkeys(devices)
    ]
    fewest = min(len(order) for order, _ in schedules)
    starts: dict[tuple[int, ...], None] = {}
    for order, earliest in schedules:
        if len(order) == fewest:
            starts |= dict.fromkeys([tuple(_schedule_late(devices, after, order)), tuple(earliest)])
    options = [_reduce_crossing(units, after, start, bytes_of) for start in starts]
    part_of = min(options, key=lambda option: _crossing_bytes(units, option, bytes_of))
    parts: list[list[int]] = [[] for _ in range(fewest)]
    for at, number in enumerate(part_of):
        parts[number].append(at)
    merged: list[list[int]] = []
    for part in filter(None, parts):  # with three devices or more, moving units can empty a part
        if merged and devices[merged[-1][0]] == devices[part[0]]:
            part = sorted(merged.pop() + part)
        merged.append(part)
    return merged


def count_islands(units: Units) -> int:
    """Count the parts of the best order, with each unit on its own device."""
    return count_islands_on(units.devices, units.predecessors)


def count_islands_on(devices: Sequence[str], before: Edges) -> int:
    """Count the islands of the best order that is found, for units on these devices."""
    names = set(devices)
    if len(names) <= 2:
        return min(_count_alternating(devices, before, first) for first in names)
    after = _reversed_edges(before)
    return min(len(_schedule_early(devices, before, after, first)[0]) for first in names)


def _count_alternating(devices: Sequence[str], before: Edges, first: str) -> int:
    """Count the islands when two devices take turns, which is several times quicker than scheduling."""
    part_of: list[int] = []
    for device, earlier in zip(devices, before, strict=True):
        part = 0
        for other in earlier:
            if part_of[other] > part:
                part = part_of[other]
        part_of.append(part + (part % 2 != (device != first)))
    return max(part_of) + 1


def lower_bounds(units: Units) -> tuple[int, dict[str, int]]:
    """Return lower bounds on the number of parts: in all, and on each device.

    A path through the graph needs a new part wherever it changes device.
    """
    devices = units.devices
    if len(set(devices)) == 1:
        return 1, {devices[0]: 1}
    each = {}
    for device in dict.fromkeys(devices):
        runs: list[int] = []
        for own, before in zip(devices, units.predecessors, strict=True):
            is_on_device = own == device
            runs.append(
                max(
                    (runs[b] + (is_on_device and devices[b] != device) for b in before),
                    default=int(is_on_device),
                )
            )
        each[device] = max(runs)
    if len(each) <= 2:
        return count_islands(units), each
    switches = max(_switches_ahead(devices, _reversed_edges(units.predecessors)))
    return max(switches + 1, sum(each.values())), each


def _reversed_edges(before: Edges) -> list[list[int]]:
    after: list[list[int]] = [[] for _ in before]
    for at, earlier in enumerate(before):
        for other in earlier:
            after[other].append(at)
    return after


def _switches_ahead(devices: Sequence[str], after: Edges) -> list[int]:
    """For each unit, return the most changes of device on any path that starts at it."""
    ahead = [0] * len(devices)
    for at in reversed(range(len(devices))):
        ahead[at] = max((ahead[later] + (devices[later] != devices[at]) for later in after[at]), default=0)
    return ahead


def _schedule_early(
    devices: Sequence[str], before: Edges, after: Edges, first: str
) -> tuple[list[str], list[int]]:
    """Schedule each unit as early as possible. Return each part's device and each unit's part.

    The next device is the one that has the longest path waiting.
    """
    ready: dict[str, list[int]] = {device: [] for device in devices}
    ahead = _switches_ahead(devices, after) if len(ready) > 2 else [0] * len(devices)
    urgency = dict.fromkeys(ready, -1)
    waiting = list(map(len, before))

    def release(at: int) -> None:
        ready[devices[at]].append(at)
        urgency[devices[at]] = max(urgency[devices[at]], ahead[at])

    for at, count in enumerate(waiting):
        if not count:
            release(at)
    order: list[str] = []
    part_of = [0] * len(devices)
    device = first if ready[first] else max(urgency, key=urgency.__getitem__)
    while queue := ready[device]:
        while queue:
            at = queue.pop()
            part_of[at] = len(order)
            for later in after[at]:
                waiting[later] -= 1
                if not waiting[later]:
                    release(later)
        order.append(device)
        urgency[device] = -1
        device = max(urgency, key=urgency.__getitem__)
    return order, part_of


def _schedule_late(devices: Sequence[str], after: Edges, order: list[str]) -> list[int]:
    """Place each unit as late as its readers allow, so that what it makes seldom has to cross."""
    last_of: list[dict[str, int]] = []
    for part, device in enumerate(order):
        last_of.append((last_of[-1] if last_of else {}) | {device: part})
    part_of = [0] * len(devices)
    for at in reversed(range(len(devices))):
        part_of[at] = last_of[min((part_of[later] for later in after[at]), default=-1)][devices[at]]
    return part_of


def _crossing_bytes(units: Units, part_of: list[int], bytes_of: Callable[[str], int]) -> int:
    """Return the bytes that parts read from other parts."""
    entries = {
        (name, part)
        for unit, part in zip(units.items, part_of, strict=True)
        for name in unit.reads
        if name in units.producer and part_of[units.producer[name]] != part
    }
    return sum(bytes_of(name) for name, _ in entries)


def _reduce_crossing(
    units: Units, after: Edges, start: Sequence[int], bytes_of: Callable[[str], int]
) -> list[int]:
    """Move single units to a neighbour's part while that saves bytes, as for a Shape of a large tensor."""
    part_of = list(start)
    part_at = part_of.__getitem__

    @cache
    def read_in(name: str) -> Counter[int]:
        """Count a tensor's readers in each part. A move updates the counts."""
        return Counter(map(part_at, units.readers[name]))

    def cost(at: int, part: int) -> int:
        """Return the bytes that the unit would bring into that part, less those that it would save it."""
        total = 0
        for name in units.items[at].reads:
            if name in units.producer and part_of[units.producer[name]] != part:
                total += 0 if read_in(name)[part] > (part == part_of[at]) else bytes_of(name)
        for name in units.outputs[at]:
            total -= bytes_of(name) if read_in(name)[part] else 0
        return total

    for sweep in range(_MAX_SWEEPS):
        moved = False
        for at in range(len(part_of))[:: -1 if sweep % 2 else 1]:
            low = max(map(part_at, units.predecessors[at]), default=0)
            high = min(map(part_at, after[at]), default=len(part_of))
            if low == high:
                continue
            device, neighbors = units.items[at].device, (*units.predecessors[at], *after[at])
            same = {part_of[other] for other in neighbors if units.items[other].device == device}
            options = sorted(same & {low, high} - {part_of[at]})
            if (
                options
                and (best := min([part_of[at], *options], key=lambda part: cost(at, part))) != part_of[at]
            ):
                for name in units.items[at].reads:
                    read_in(name).update({part_of[at]: -1, best: 1})
                part_of[at], moved = best, True
        if not moved:
            break
    return part_of
