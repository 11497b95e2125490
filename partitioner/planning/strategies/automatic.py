"""Plan from what the user knows instead of where to cut: devices, a size cap, a number of parts."""

from __future__ import annotations

import heapq
import itertools
import math
from collections.abc import Callable, Iterable

from partitioner.common.errors import SeamError, counted
from partitioner.common.notation import format_size
from partitioner.common.reasons import Reason
from partitioner.planning.costs import Costs
from partitioner.planning.devices.rejections import Rejection
from partitioner.planning.devices.support import Support
from partitioner.planning.plan import Plan
from partitioner.planning.request import Goal
from partitioner.planning.strategies import loads
from partitioner.planning.strategies.balance import Run
from partitioner.planning.strategies.fewest import fewest_parts, least_runs
from partitioner.planning.strategies.offload import unprofitable
from partitioner.planning.strategies.ordering import narrow_order, widths
from partitioner.planning.strategies.units import Unit, Units

Grouping = list[list[int]]  # the units of each part


def plan_automatically(
    support: Support, costs: Costs, goal: Goal, measure: Callable[[Plan], list[int]]
) -> Plan:
    """`measure` gives the exact bytes on disk of each part of a plan."""
    return _Planner(support, costs, goal, measure).plan()


class _Planner:
    """Plans, then bars from a device whatever breaks one of its limits, until nothing does."""

    def __init__(
        self, support: Support, costs: Costs, goal: Goal, measure: Callable[[Plan], list[int]]
    ) -> None:
        self._support, self._costs, self._goal, self._measure = support, costs, goal, measure
        self._profile, self._graph = support.profile, support.graph
        self._pins = support.pins()
        self._barred: dict[int, dict[str, Reason]] = {}
        self._unshared: set[int] = set()
        self._caps = {
            device.name: min(caps)
            for device in self._profile.devices
            if (caps := [*filter(None, (device.max_size, goal.max_size))])
        }
        self._reserve = dict.fromkeys(self._caps, 0)  # bytes that a part needs beyond its units' own
        self._rebuild()

    def _rebuild(self) -> None:
        self._units = Units(self._support, self._pins, self._barred, self._unshared)
        self._sizes = loads.disk_loads(self._units) if self._caps or self._goal.parts else []

    def _bar(self, members: Iterable[int], reason: Reason) -> bool:
        """Send units on to a later device. Return whether any could go."""
        moved = [unit for at in members if self._is_movable(unit := self._units.items[at])]
        for unit in moved:
            self._barred.setdefault(unit.own[0], {})[unit.device] = reason
        return bool(moved)

    def _is_movable(self, unit: Unit) -> bool:
        names = [device.name for device in self._profile.devices]
        return any(self._units.can_move(unit, name) for name in names[names.index(unit.device) + 1 :])

    def plan(self) -> Plan:
        while True:
            if self._bar_oversized() or self._bar_unprofitable():
                self._rebuild()
                continue
            islands = fewest_parts(self._units, self._costs.crossing)
            if self._bar_small(islands):
                self._rebuild()
                continue
            parts = self._subdivide(islands)
            if self._bar_surplus(parts):
                self._rebuild()
                continue
            plan = self._describe(parts)
            if self._fits(plan, parts):
                return plan

    def _bar_oversized(self) -> bool:
        oversized = [
            at
            for at, unit in enumerate(self._units.items if self._caps else ())
            if sum(self._sizes[at].values()) > self._caps.get(unit.device, math.inf)
        ]
        for at in oversized:
            self._too_large(at, sum(self._sizes[at].values()))
        return bool(oversized)

    def _too_large(self, at: int, size: int) -> None:
        """Move a unit that cannot fit its device even alone, or refuse."""
        unit, graph = self._units.items[at], self._graph
        cap = self._caps[unit.device]
        fits_elsewhere = size <= (self._goal.max_size or math.inf)
        if fits_elsewhere and self._bar([at], Rejection.TOO_LARGE(cap=format_size(cap))):
            return
        prepared = {i for i in unit.copies if i in graph.constant and graph.nodes[i].op_type != "Constant"}
        if prepared:  # what prepares its weights can go in an earlier part
            self._unshared.update(
                prepared.intersection(graph.producer.get(n) for i in unit.own for n in graph.reads[i])
                or prepared
            )
            return
        weights = {name: graph.weight_bytes(name) for name in unit.weights}
        weights |= {graph.writes[index][0]: graph.held_bytes(index) for index in unit.copies}
        name = max(weights, key=weights.__getitem__, default="")
        node = f"node {graph.label(unit.own[0])!r}"
        if weights.get(name, 0) > cap:
            cause = f"the weight {name!r} of {node} is {weights[name]:,} bytes"
        else:
            cause = f"{node} needs {size:,} bytes in a part of its own"
            if name:
                cause += f", with the weight {name!r}"
        raise SeamError(
            f"{cause}, over the cap of {cap:,} ({format_size(cap)})",
            f"A node and its weights cannot be split. Raise the cap above {format_size(size * 1.01 + 1000)}, "
            "or quantise the model.",
        )

    def _bar_unprofitable(self) -> bool:
        return any(
            self._bar(unprofitable(self._units, device, self._costs.crossing), Rejection.SLOWER())
            for device in self._profile.accelerators
            if device.times
        )

    def _device(self, part: list[int]) -> str:
        return self._units.items[part[0]].device

    def _bar_small(self, islands: Grouping) -> bool:
        barred = False
        for island in islands:
            least = self._profile[self._device(island)].min_island
            if len(island) < least and all(self._is_movable(self._units.items[at]) for at in island):
                barred |= self._bar(island, Rejection.SMALL_ISLAND(least=least))
        return barred

    def _bar_surplus(self, parts: Grouping) -> bool:
        """Meet each max_parts by giving up the accelerator parts that do the least work."""
        units = self._units.items
        limits = [
            (d.max_parts, [p for p in parts if self._device(p) == d.name], d.name)
            for d in self._profile.devices
        ]
        for most, held, owner in [*limits, (self._profile.max_parts, parts, "the profile")]:
            if most is None or len(held) <= most:
                continue
            is_direct = owner in (device.name for device in self._profile.accelerators)
            free = [
                part
                for part in (held if is_direct else parts)
                if all(self._is_movable(units[at]) for at in part)
            ]
            if not free:
                raise SeamError(
                    f"{owner} allows {counted(most, 'part')} (max_parts), "
                    f"but the pins and size caps need {len(held)}",
                    "Raise max_parts or the size cap, or remove pins.",
                )
            # Giving up one part also joins its two neighbours.
            surplus = len(held) - most if is_direct else (len(held) - most + 1) // 2
            cheapest = heapq.nsmallest(
                surplus, free, lambda p: sum(self._costs.compute(units[at].own[0]) for at in p)
            )
            return self._bar(itertools.chain(*cheapest), Rejection.SURPLUS(owner=owner, most=most))
        return False

    def _loads(self) -> list[loads.Load]:
        if self._goal.balance == "compute":
            return loads.compute_loads(self._units, self._costs.compute)
        return self._sizes

    def _subdivide(self, islands: Grouping) -> Grouping:
        if not self._sizes:
            return islands
        balanced = self._loads()
        islands = [narrow_order(self._units, island, self._costs.crossing) for island in islands]
        runs = []
        for island in islands:
            device = self._device(island)
            cap = self._caps[device] - self._reserve[device] if device in self._caps else None
            runs.append(Run([self._sizes[at] for at in island], [balanced[at] for at in island], cap))
        parts = []
        for island, run, count in zip(islands, runs, self._allot(islands, runs), strict=True):
            cuts = [0, len(island)]
            if count > 1:
                cuts = run.cuts(
                    count, widths(self._units, island, self._costs.crossing), even=bool(self._goal.parts)
                )
            parts += [island[start:end] for start, end in itertools.pairwise(cuts)]
        return parts

    def _allot(self, islands: Grouping, runs: list[Run]) -> list[int]:
        """Share the wanted number of parts among the islands, each further one to the heaviest."""
        counts, wanted = [run.fewest for run in runs], self._goal.parts
        if wanted is None:
            return counts
        if sum(counts) > wanted:
            demands = "the size cap needs" if len(runs) == 1 else "the devices need"
            raise SeamError(
                f"--parts is {wanted}, but {demands} {sum(counts)}", f"Ask for {sum(counts)} or more."
            )
        room = {device.name: device.max_parts or wanted for device in self._profile.devices}
        for island, count in zip(islands, counts, strict=True):
            room[self._device(island)] -= count
        heaviest = [(-run.weight / counts[at], at) for at, run in enumerate(runs)]
        heapq.heapify(heaviest)
        spare = min(wanted, self._profile.max_parts or wanted) - sum(counts)
        while heaviest and spare > 0:
            _, at = heapq.heappop(heaviest)
            most = runs[at].length // self._profile[self._device(islands[at])].min_island
            if counts[at] < most and room[self._device(islands[at])] > 0:
                counts[at], spare = counts[at] + 1, spare - 1
                room[self._device(islands[at])] -= 1
                heapq.heappush(heaviest, (-runs[at].weight / counts[at], at))
        if sum(counts) < wanted:
            raise SeamError(
                f"--parts is {wanted}, but the model's nodes and the "
                f"profile's limits allow only {sum(counts)}",
                f"Ask for {sum(counts)} or fewer.",
            )
        return counts

    def _fits(self, plan: Plan, parts: Grouping) -> bool:
        """Hold the plan's real sizes to the caps; where one is over, leave more room next time."""
        if not self._caps:
            return True
        measured = zip(parts, self._measure(plan), strict=True)
        over = [
            (part, size) for part, size in measured if size > self._caps.get(self._device(part), math.inf)
        ]
        for part, size in over:
            device = self._device(part)
            if len(part) == 1:
                self._too_large(part[0], size)
            else:
                needed = size - loads.total(self._sizes[at] for at in part)
                self._reserve[device] = max(self._reserve[device], needed)
        if any(len(part) == 1 for part, _ in over):
            self._rebuild()
        return not over

    def _describe(self, parts: Grouping) -> Plan:
        units, goal = self._units, self._goal
        fewest, runs = least_runs(units)
        for device, cap in self._caps.items():
            held = loads.total(
                size for size, unit in zip(self._sizes, units.items, strict=True) if unit.device == device
            )
            runs[device] = max(runs.get(device, 0), math.ceil(held / cap))
        notes = [self._balance_note(parts)] if goal.parts else []
        demands = {"devices": self._profile.accelerators, "size": goal.max_size, "parts": goal.parts}
        strategy = "+".join(name for name, demand in demands.items() if demand) or "devices"
        bound = None if goal.parts else max(fewest, sum(runs.values()))
        placements = [units.placement(part) for part in parts]
        is_by_device = bool(self._profile.accelerators) or not (goal.max_size or goal.parts)
        return Plan(strategy, placements, bound, notes, units.fallbacks, is_by_device, self._support)

    def _balance_note(self, parts: Grouping) -> str:
        balanced = self._loads()
        heaviest = max(loads.total(balanced[at] for at in part) for part in parts)
        bound = max(loads.total(balanced) / len(parts), *(sum(load.values()) for load in balanced))
        by_compute = self._goal.balance == "compute"
        described = (
            f"does about {heaviest:.3g} operations" if by_compute else f"holds {format_size(heaviest)}"
        )
        return f"The heaviest part {described}, {heaviest / bound - 1:.1%} above the lower bound."
