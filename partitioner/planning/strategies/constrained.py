"""Meet min_island, max_parts and the size caps together, where giving up whole parts cannot.

Any unit may go to any device that can run it, an earlier one too. The units are lined up in a few orders,
and each line is cut in the way that moves the least work from where it would rather be.
"""

from __future__ import annotations

import itertools
import random
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from partitioner.planning.constraints import Quota
from partitioner.planning.strategies.balance import Window, earliest_ends, latest_ends
from partitioner.planning.strategies.loads import Load
from partitioner.planning.strategies.units import Units

Used = tuple[int, ...]  # of each quota
_SEARCHED_UNITS = 20_000  # what one step of a search may go through
_FEWEST_RIVALS = 4
_MOST_SHUFFLES = 100


class Piece(NamedTuple):
    device: str
    members: list[int]


class Demands(NamedTuple):
    units: Units
    prices: Sequence[Mapping[str, int]]  # of each unit, on each device that can take it
    sizes: Sequence[Load]
    room: Mapping[str, int]  # for the units of one part
    quotas: Sequence[Quota]


def fit(demands: Demands, order: list[int]) -> list[Piece] | None:
    """Return the parts of a plan that meets every limit, if `order` or another that is tried has one."""
    lines = (order, range(len(order)), _order_within_quotas(demands))
    plans = filter(None, (_cheapest_cuts(demands, line) for line in dict.fromkeys(map(tuple, lines)) if line))

    def price(plan: list[Piece]) -> tuple[int, int]:
        return sum(demands.prices[at][piece.device] for piece in plan for at in piece.members), len(plan)

    last_resorts = (_cheapest_cuts(demands, line) for line in _shuffled_orders(demands.units))
    return min(plans, key=price, default=None) or next(filter(None, last_resorts), None)


def _shuffled_orders(units: Units) -> Iterator[list[int]]:
    """Yield other run orders, the same ones every time. A small graph gets more of them."""
    dice = random.Random(0)
    for _ in range(min(_MOST_SHUFFLES, _SEARCHED_UNITS // len(units.items))):
        times: list[float] = []
        for before in units.before:
            times.append(max((times[at] for at in before), default=0) + dice.expovariate(1))
        yield sorted(range(len(times)), key=times.__getitem__)


def _with_one_more(used: Used, quotas: Sequence[Quota], device: str) -> Used | None:
    more = tuple(count + quota.covers(device) for count, quota in zip(used, quotas, strict=True))
    return more if all(count <= quota.most for count, quota in zip(more, quotas, strict=True)) else None


def _order_within_quotas(demands: Demands) -> list[int]:
    """Try sequences of devices, each running all that it can. With two devices, none is left untried."""
    count, devices = len(demands.prices), demands.units.support.profile.devices
    rivals: list[tuple[Used, list[int]]] = [((0,) * len(demands.quotas), [])]
    while rivals:
        longer: dict[tuple[Used, frozenset[int]], list[int]] = {}
        for (used, done), device in itertools.product(rivals, devices):
            if (more := _with_one_more(used, demands.quotas, device.name)) is not None:
                order = [*done, *_runnable(demands, device.name, set(done))]
                if len(order) == count:
                    return order
                if len(order) > len(done):
                    longer.setdefault((more, frozenset(order)), order)
        rivals = [(used, order) for (used, _), order in longer.items()]
        rivals.sort(key=lambda rival: (sum(rival[0]), -len(rival[1])))
        del rivals[max(_FEWEST_RIVALS, _SEARCHED_UNITS // count) :]
    return []


def _runnable(demands: Demands, device: str, done: set[int]) -> Iterator[int]:
    for at, before in enumerate(demands.units.before):
        if at not in done and device in demands.prices[at] and done.issuperset(before):
            done.add(at)
            yield at


def _cheapest_cuts(demands: Demands, line: Sequence[int]) -> list[Piece] | None:
    """Each quota multiplies the work, so one is counted only once it has been overrun."""
    counted: list[Quota] = []
    while plan := _cuts_counting(demands, line, counted):
        overrun = [quota for quota in demands.quotas if quota.excess(piece.device for piece in plan)]
        if not overrun:
            break
        counted += overrun
    return plan


class _Lane:
    """One device's view of a line: where its parts may end, and what they cost."""

    def __init__(self, demands: Demands, line: Sequence[int], device: str) -> None:
        units, length = demands.units, len(line)
        self.earliest = earliest_ends(units, line, device)
        room = demands.room.get(device)
        self.latest = (
            [length] * length if room is None else latest_ends([demands.sizes[at] for at in line], room)
        )
        pinned, barred = length, length
        for place in reversed(range(length)):
            pinned = place if units.items[line[place]].pinned else pinned
            barred = barred if device in demands.prices[line[place]] else place
            self.earliest[place] = min(self.earliest[place], pinned + 1)
            self.latest[place] = min(self.latest[place], barred)
        # A part costs 1, so any work that is moved outweighs any number of parts.
        prices = (demands.prices[at].get(device, 0) * (length + 1) for at in line)
        self.price_before = [0, *itertools.accumulate(prices)]
        self.opened = 0  # the starts before this one are in `windows`
        self.windows: dict[Used, Window[tuple[int, Used]]] = {}  # by what is used once the part is added


class _Way(NamedTuple):
    """The cheapest way to some place in the line, by its last part."""

    price: float
    device: str = ""
    start: int = 0
    used_before: Used = ()


def _cuts_counting(demands: Demands, line: Sequence[int], quotas: Sequence[Quota]) -> list[Piece] | None:
    lanes = {d.name: _Lane(demands, line, d.name) for d in demands.units.support.profile.devices}
    ways: list[dict[Used, _Way]] = [{(0,) * len(quotas): _Way(0)}]
    for end in range(1, len(line) + 1):
        ways.append({})
        for device, lane in lanes.items():
            while (start := lane.opened) < end and lane.earliest[start] <= end:
                for used, way in ways[start].items():
                    if (more := _with_one_more(used, quotas, device)) is not None:
                        window = lane.windows.setdefault(more, Window())
                        window.add(way.price - lane.price_before[start], lane.latest[start], (start, used))
                lane.opened += 1
            for more, window in lane.windows.items():
                if best := window.lowest(end):
                    way = _Way(best[0] + lane.price_before[end] + 1, device, *best[1])
                    ways[end][more] = min(ways[end].get(more, way), way, key=lambda each: each.price)
    if not ways[-1]:
        return None
    pieces, end, used = [], len(line), min(ways[-1], key=lambda each: ways[-1][each].price)
    while end:
        _, device, start, used = ways[end][used]
        pieces.append(Piece(device, list(line[start:end])))
        end = start
    return pieces[::-1]
