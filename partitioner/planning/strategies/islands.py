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
_SWEEPS = 3


def fewest_parts(units: Units, crossing: Callable[[str], int]) -> list[list[int]]:
    """Return the units of each part, in run order."""
    devices = units.devices
    if len(set(devices)) == 1:
        return [list(range(len(devices)))]
    after = _reversed_edges(units.before)
    schedules = [_earliest(devices, units.before, after, first) for first in dict.fromkeys(devices)]
    fewest = min(len(order) for order, _ in schedules)
    starts: dict[tuple[int, ...], None] = {}
    for order, earliest in schedules:
        if len(order) == fewest:
            starts |= dict.fromkeys([tuple(_latest(devices, after, order)), tuple(earliest)])
    options = [_narrowed(units, after, start, crossing) for start in starts]
    places = min(options, key=lambda option: _crossing_bytes(units, option, crossing))
    parts: list[list[int]] = [[] for _ in range(fewest)]
    for at, place in enumerate(places):
        parts[place].append(at)
    merged: list[list[int]] = []
    for part in filter(None, parts):  # with three devices or more, moving units can empty a part
        if merged and devices[merged[-1][0]] == devices[part[0]]:
            part = sorted(merged.pop() + part)
        merged.append(part)
    return merged


def least_parts(units: Units) -> int:
    """Count the parts of the best order, with each unit on its own device."""
    return count_parts(units.devices, units.before)


def count_parts(devices: Sequence[str], before: Edges) -> int:
    names = set(devices)
    if len(names) <= 2:
        return min(_count_alternating(devices, before, first) for first in names)
    after = _reversed_edges(before)
    return min(len(_earliest(devices, before, after, first)[0]) for first in names)


def _count_alternating(devices: Sequence[str], before: Edges, first: str) -> int:
    """With two devices the even parts are the first one's, which makes counting several times quicker."""
    places: list[int] = []
    for device, earlier in zip(devices, before, strict=True):
        place = 0
        for other in earlier:
            if places[other] > place:
                place = places[other]
        places.append(place + (place % 2 != (device != first)))
    return max(places) + 1


def least_runs(units: Units) -> tuple[int, dict[str, int]]:
    """Return lower bounds on the number of parts: in all, and on each device.

    A path through the graph needs a new part wherever it changes device.
    """
    devices = units.devices
    if len(set(devices)) == 1:
        return 1, {devices[0]: 1}
    each = {}
    for device in dict.fromkeys(devices):
        runs: list[int] = []
        for own, before in zip(devices, units.before, strict=True):
            is_ours = own == device
            runs.append(
                max((runs[b] + (is_ours and devices[b] != device) for b in before), default=int(is_ours))
            )
        each[device] = max(runs)
    if len(each) <= 2:
        return count_parts(devices, units.before), each
    return max(max(_switches_ahead(devices, _reversed_edges(units.before))) + 1, sum(each.values())), each


def _reversed_edges(before: Edges) -> list[list[int]]:
    after: list[list[int]] = [[] for _ in before]
    for at, earlier in enumerate(before):
        for other in earlier:
            after[other].append(at)
    return after


def _switches_ahead(devices: Sequence[str], after: Edges) -> list[int]:
    ahead = [0] * len(devices)
    for at in reversed(range(len(devices))):
        ahead[at] = max((ahead[later] + (devices[later] != devices[at]) for later in after[at]), default=0)
    return ahead


def _earliest(devices: Sequence[str], before: Edges, after: Edges, first: str) -> tuple[list[str], list[int]]:
    """Return each part's device and each unit's part. The next device has the longest path waiting."""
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
    places = [0] * len(devices)
    device = first if ready[first] else max(urgency, key=urgency.__getitem__)
    while queue := ready[device]:
        while queue:
            at = queue.pop()
            places[at] = len(order)
            for later in after[at]:
                waiting[later] -= 1
                if not waiting[later]:
                    release(later)
        order.append(device)
        urgency[device] = -1
        device = max(urgency, key=urgency.__getitem__)
    return order, places


def _latest(devices: Sequence[str], after: Edges, order: list[str]) -> list[int]:
    """Place each unit as late as its readers allow, so that what it makes seldom has to cross."""
    last_of: list[dict[str, int]] = []
    for place, device in enumerate(order):
        last_of.append((last_of[-1] if last_of else {}) | {device: place})
    places = [0] * len(devices)
    for at in reversed(range(len(devices))):
        places[at] = last_of[min((places[later] for later in after[at]), default=-1)][devices[at]]
    return places


def _crossing_bytes(units: Units, places: list[int], crossing: Callable[[str], int]) -> int:
    entries = {
        (name, place)
        for unit, place in zip(units.items, places, strict=True)
        for name in unit.reads
        if name in units.maker and places[units.maker[name]] != place
    }
    return sum(crossing(name) for name, _ in entries)


def _narrowed(units: Units, after: Edges, start: Sequence[int], crossing: Callable[[str], int]) -> list[int]:
    """Move single units to a neighbour's part while that saves bytes, as for a Shape of a large tensor."""
    places = list(start)
    place_of = places.__getitem__

    @cache
    def read_in(name: str) -> Counter[int]:
        """Count a tensor's readers in each part. A move updates the counts."""
        return Counter(map(place_of, units.readers[name]))

    def cost(at: int, place: int) -> int:
        """Return the bytes that the unit would bring into that part, less those that it would spare it."""
        total = 0
        for name in units.items[at].reads:
            if name in units.maker and places[units.maker[name]] != place:
                total += 0 if read_in(name)[place] > (place == places[at]) else crossing(name)
        for name in units.made[at]:
            total -= crossing(name) if read_in(name)[place] else 0
        return total

    for sweep in range(_SWEEPS):
        moved = False
        for at in range(len(places))[:: -1 if sweep % 2 else 1]:
            low = max(map(place_of, units.before[at]), default=0)
            high = min(map(place_of, after[at]), default=len(places))
            if low == high:
                continue
            device, neighbors = units.items[at].device, (*units.before[at], *after[at])
            same = {places[other] for other in neighbors if units.items[other].device == device}
            options = sorted(same & {low, high} - {places[at]})
            if (
                options
                and (best := min([places[at], *options], key=lambda place: cost(at, place))) != places[at]
            ):
                for name in units.items[at].reads:
                    read_in(name).update({places[at]: -1, best: 1})
                places[at], moved = best, True
        if not moved:
            break
    return places
