"""Meet min_island, max_parts and the size caps together, where letting whole parts fall back cannot.

Any unit may go to any device that can run it, an earlier one too. A few topological orders are tried,
and dynamic programming cuts each so that the least compute leaves its preferred device.
"""

from __future__ import annotations

import itertools
import random
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from partitioner.planning.constraints import Quota
from partitioner.planning.strategies.division import SlidingMinimum, earliest_ends
from partitioner.planning.strategies.loads import Load, latest_ends
from partitioner.planning.strategies.units import Units

QuotaUse = tuple[int, ...]  # how many parts count towards each quota so far
_SEARCHED_UNITS = 20_000  # what one step of a search may go through
_MIN_BEAM_WIDTH = 4
_MAX_SHUFFLES = 100


class Piece(NamedTuple):
    """One part that the search proposes: a device and its units."""

    device: str
    members: list[int]


class SearchProblem(NamedTuple):
    """What the search minimises, and the limits that it must meet."""

    units: Units
    unit_costs: Sequence[Mapping[str, int]]  # of each unit, on each device that can take it
    sizes: Sequence[Load]
    capacity: Mapping[str, int]  # the bytes that the units of one part may have, by device
    quotas: Sequence[Quota]


def search_parts(problem: SearchProblem, first_order: list[int]) -> list[Piece] | None:
    """Return parts that meet every limit, if `first_order` or another order that is tried has such."""
    orders = (first_order, range(len(first_order)), _order_within_quotas(problem))
    plans = filter(
        None, (_cheapest_cuts(problem, order) for order in dict.fromkeys(map(tuple, orders)) if order)
    )

    def cost(plan: list[Piece]) -> tuple[int, int]:
        return sum(problem.unit_costs[at][piece.device] for piece in plan for at in piece.members), len(plan)

    shuffled = (_cheapest_cuts(problem, order) for order in _shuffled_orders(problem.units))
    return min(plans, key=cost, default=None) or next(filter(None, shuffled), None)


def _shuffled_orders(units: Units) -> Iterator[list[int]]:
    """Yield other run orders, the same ones every time. A small graph gets more of them."""
    generator = random.Random(0)
    for _ in range(min(_MAX_SHUFFLES, _SEARCHED_UNITS // len(units.items))):
        times: list[float] = []
        for before in units.predecessors:
            times.append(max((times[at] for at in before), default=0) + generator.expovariate(1))
        yield sorted(range(len(times)), key=times.__getitem__)


def _add_part(used: QuotaUse, quotas: Sequence[Quota], device: str) -> QuotaUse | None:
    """Count one more part on the device. None if that is over a quota."""
    more = tuple(count + quota.covers(device) for count, quota in zip(used, quotas, strict=True))
    return more if all(count <= quota.most for count, quota in zip(more, quotas, strict=True)) else None


def _order_within_quotas(problem: SearchProblem) -> list[int]:
    """Find an order that meets the quotas, by a beam search over sequences of devices.

    Each device runs all that it can. With two devices, no sequence is left untried.
    """
    count, devices = len(problem.unit_costs), problem.units.support.profile.devices
    beam: list[tuple[QuotaUse, list[int]]] = [((0,) * len(problem.quotas), [])]
    while beam:
        longer: dict[tuple[QuotaUse, frozenset[int]], list[int]] = {}
        for (used, done), device in itertools.product(beam, devices):
            if (more := _add_part(used, problem.quotas, device.name)) is not None:
                extended = [*done, *_runnable(problem, device.name, set(done))]
                if len(extended) == count:
                    return extended
                if len(extended) > len(done):
                    longer.setdefault((more, frozenset(extended)), extended)
        beam = [(used, extended) for (used, _), extended in longer.items()]
        beam.sort(key=lambda state: (sum(state[0]), -len(state[1])))
        del beam[max(_MIN_BEAM_WIDTH, _SEARCHED_UNITS // count) :]
    return []


def _runnable(problem: SearchProblem, device: str, done: set[int]) -> Iterator[int]:
    """Yield the units that the device can run next, and add them to `done`."""
    for at, before in enumerate(problem.units.predecessors):
        if at not in done and device in problem.unit_costs[at] and done.issuperset(before):
            done.add(at)
            yield at


def _cheapest_cuts(problem: SearchProblem, order: Sequence[int]) -> list[Piece] | None:
    """Cut one order into the cheapest parts that meet every limit.

    Each quota multiplies the work, so one is counted only once it has been overrun.
    """
    counted: list[Quota] = []
    while plan := _cuts_within_quotas(problem, order, counted):
        overrun = [quota for quota in problem.quotas if quota.excess(piece.device for piece in plan)]
        if not overrun:
            break
        counted += overrun
    return plan


class _DeviceTable:
    """For one device and one order of units: where a part may end, and what it costs."""

    def __init__(self, problem: SearchProblem, order: Sequence[int], device: str) -> None:
        units, length = problem.units, len(order)
        self.earliest = earliest_ends(units, order, device)
        capacity = problem.capacity.get(device)
        self.latest = (
            [length] * length
            if capacity is None
            else latest_ends([problem.sizes[at] for at in order], capacity)
        )
        pinned, unsupported = length, length
        for position in reversed(range(length)):
            pinned = position if units.items[order[position]].pinned else pinned
            unsupported = unsupported if device in problem.unit_costs[order[position]] else position
            self.earliest[position] = min(self.earliest[position], pinned + 1)
            self.latest[position] = min(self.latest[position], unsupported)
        # A part costs 1, so any work that is moved outweighs any number of parts.
        unit_costs = (problem.unit_costs[at].get(device, 0) * (length + 1) for at in order)
        self.cost_before = [0, *itertools.accumulate(unit_costs)]
        self.opened = 0  # the starts before this one are in `windows`
        # By what is used once the part is added.
        self.windows: dict[QuotaUse, SlidingMinimum[tuple[int, QuotaUse]]] = {}


class _Prefix(NamedTuple):
    """The cheapest way to cover the order up to some position, by its last part."""

    cost: float
    device: str = ""
    start: int = 0
    used_before: QuotaUse = ()


def _cuts_within_quotas(
    problem: SearchProblem, order: Sequence[int], quotas: Sequence[Quota]
) -> list[Piece] | None:
    """Find the cheapest cuts by dynamic programming over positions and the use of these quotas."""
    tables = {d.name: _DeviceTable(problem, order, d.name) for d in problem.units.support.profile.devices}
    prefixes: list[dict[QuotaUse, _Prefix]] = [{(0,) * len(quotas): _Prefix(0)}]
    for end in range(1, len(order) + 1):
        prefixes.append({})
        for device, table in tables.items():
            while (start := table.opened) < end and table.earliest[start] <= end:
                for used, prefix in prefixes[start].items():
                    if (more := _add_part(used, quotas, device)) is not None:
                        window = table.windows.setdefault(more, SlidingMinimum())
                        window.add(prefix.cost - table.cost_before[start], table.latest[start], (start, used))
                table.opened += 1
            for more, window in table.windows.items():
                if best := window.lowest(end):
                    prefix = _Prefix(best[0] + table.cost_before[end] + 1, device, *best[1])
                    prefixes[end][more] = min(
                        prefixes[end].get(more, prefix), prefix, key=lambda each: each.cost
                    )
    if not prefixes[-1]:
        return None
    pieces, end, used = [], len(order), min(prefixes[-1], key=lambda each: prefixes[-1][each].cost)
    while end:
        _, device, start, used = prefixes[end][used]
        pieces.append(Piece(device, list(order[start:end])))
        end = start
    return pieces[::-1]
