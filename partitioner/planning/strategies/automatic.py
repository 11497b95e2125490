"""Plan from what the user knows instead of where to cut: devices, a size cap, a number of parts."""

from __future__ import annotations

import heapq
import itertools
import math
from typing import NamedTuple

from onnx_seam.shapes.costs import Costs
from onnx_seam.util.errors import SeamError
from onnx_seam.util.messages import Message, counted
from partitioner.planning.constraints import Constraints, Measure, Quota
from partitioner.planning.devices.profile import Rejection
from partitioner.planning.plan import Placement, Plan
from partitioner.planning.strategies import loads
from partitioner.planning.strategies.assignment import DeviceAssignment
from partitioner.planning.strategies.constrained import Demands, Piece, fit
from partitioner.planning.strategies.division import Divider, Grouping, divided
from partitioner.planning.strategies.islands import fewest_parts, least_runs
from partitioner.planning.strategies.offload import unprofitable
from partitioner.planning.strategies.ordering import narrow_order
from partitioner.planning.strategies.units import Units

_FITTINGS = 4


def plan_automatically(limits: Constraints, costs: Costs, measure: Measure) -> Plan:
    return _Planner(limits, costs, measure).plan()


class _Impasse(NamedTuple):
    """A limit that no giving up of parts will meet."""

    reason: Message  # for the nodes that are moved because of it
    refusal: SeamError


class _Planner:
    """Plans, then takes from a device whatever breaks one of its limits, until nothing does."""

    def __init__(self, limits: Constraints, costs: Costs, measure: Measure) -> None:
        self._limits, self._costs, self._measure = limits, costs, measure
        self._profile, self._goal = limits.support.profile, limits.goal
        self._assignment = DeviceAssignment(limits)
        self._room = dict(limits.caps)  # less the bytes that a part needs beyond its units' own
        self._divider = self._new_divider()

    @property
    def _units(self) -> Units:
        return self._assignment.units

    def _new_divider(self) -> Divider:
        return Divider(self._units, self._limits, self._costs, self._assignment.sizes, self._room)

    def _rebuild(self) -> None:
        self._assignment.rebuild()
        self._divider = self._new_divider()

    def plan(self) -> Plan:
        while True:
            islands = self._islands_within_limits()
            wanted = self._goal.parts
            parts = self._divider.exactly(islands, wanted) if wanted else self._divider.fewest(islands)
            plan = self._describe(parts)
            if self._fits(plan, parts):
                return plan

    def _islands_within_limits(self) -> Grouping:
        while True:
            islands = self._islands()
            outcome = self._give_up_small(islands) or self._give_up_surplus(islands)
            if isinstance(outcome, _Impasse):
                return self._fitted(outcome)
            if not outcome:
                return islands
            self._rebuild()

    def _islands(self) -> Grouping:
        while self._assignment.shed_oversized() or self._give_up_unprofitable():
            self._rebuild()
        return self._lined_up()

    def _lined_up(self) -> Grouping:
        islands = divided(
            self._units, fewest_parts(self._units, self._costs.crossing), self._limits.boundaries
        )
        if not self._assignment.sizes:
            return islands
        return [narrow_order(self._units, island, self._costs.crossing) for island in islands]

    def _give_up_unprofitable(self) -> bool:
        return any(
            self._assignment.give_up(
                unprofitable(self._units, device, self._costs.crossing), Rejection.SLOWER()
            )
            for device in self._profile.accelerators
            if device.times
        )

    def _is_movable(self, part: list[int]) -> bool:
        return all(map(self._assignment.is_movable, part))

    def _give_up_small(self, islands: Grouping) -> bool | _Impasse:
        awkward = [island for island in islands if not self._divider.can_divide(island)]
        free = [island for island in awkward if self._units.is_small(island) and self._is_movable(island)]
        for island in free:
            least = self._profile[self._units.device_of(island)].min_island
            self._assignment.give_up(island, Rejection.SMALL_ISLAND(least=least))
        if free or not awkward:
            return bool(free)
        device = self._profile[self._units.device_of(awkward[0])]
        first = self._units.graph.label(self._units.items[awkward[0][0]].own[0])
        return _Impasse(
            Rejection.FOR_ISLAND(owner=device.name, least=device.min_island),
            SeamError(
                f"{device.name} needs {device.min_island} nodes in each part (min_island), but no plan "
                f"was found in which the nodes from {first!r} on meet that and the other limits",
                "Lower min_island, raise any size cap or max_parts, or let another device run those nodes.",
            ),
        )

    def _give_up_surplus(self, islands: Grouping) -> bool | _Impasse:
        """Meet each max_parts by giving up the accelerator parts that do the least work."""
        units, parts = self._units, self._divider.fewest(islands) if self._limits.quotas else []
        for quota in self._limits.quotas:
            excess = quota.excess(map(units.device_of, parts))
            if not excess:
                continue
            reason = Rejection.SURPLUS(key=quota.key, owner=quota.owner, most=quota.most)
            is_direct = quota.device not in (None, self._profile.fallback.name)
            held = (part for part in parts if not is_direct or units.device_of(part) == quota.device)
            # Giving up one part also joins its two neighbours.
            cheapest = heapq.nsmallest(
                excess if is_direct else (excess + 1) // 2,
                filter(self._is_movable, held),
                lambda part: sum(map(self._work, part)),
            )
            moved = self._assignment.give_up(itertools.chain(*cheapest), reason)
            return moved or _Impasse(reason, _too_many(quota, excess))
        return False

    def _work(self, at: int) -> int:
        return self._costs.compute(self._units.items[at].own[0])

    def _fitted(self, impasse: _Impasse) -> Grouping:
        """Start again, and let any node go to any device that can run it."""
        self._assignment.take_back()
        self._rebuild()
        islands = self._islands()
        for _ in range(_FITTINGS):
            units = self._units
            prices = list(map(self._prices, range(len(units.items))))
            demands = Demands(units, prices, self._assignment.sizes, self._room, self._limits.quotas)
            pieces = fit(demands, list(itertools.chain(*islands)))
            if pieces is None:
                break
            for piece in pieces:
                for at in piece.members:
                    self._assignment.put(at, piece.device, impasse.reason)
            self._rebuild()
            if (parts := _carried_over(pieces, units, self._units)) and (joined := self._joined(parts)):
                return joined
            islands = self._lined_up()
        raise impasse.refusal

    def _prices(self, at: int) -> dict[str, int]:
        """To move a unit costs its work, and a little more for each device further down the list."""
        devices, own = self._profile.devices, self._units.items[at].device
        return {
            device.name: 0 if device.name == own else (1 + self._work(at)) * (len(devices) + rank)
            for rank, device in enumerate(devices)
            if self._assignment.can_take(device.name, at)
        }

    def _joined(self, parts: Grouping) -> Grouping | None:
        """Make islands of neighbouring parts, so that their cuts can be chosen for narrow boundaries."""
        islands = []
        for _, group in itertools.groupby(parts, self._units.device_of):
            neighbors = list(group)
            whole = list(itertools.chain(*neighbors))
            is_as_good = self._divider.can_divide(whole) and len(self._divider.fewest([whole])) <= len(
                neighbors
            )
            islands += [whole] if is_as_good else neighbors
        islands = divided(self._units, islands, self._limits.boundaries)
        if not all(map(self._divider.can_divide, islands)):
            return None
        devices = list(map(self._units.device_of, self._divider.fewest(islands)))
        return None if any(quota.excess(devices) for quota in self._limits.quotas) else islands

    def _fits(self, plan: Plan, parts: Grouping) -> bool:
        """Hold the plan's real sizes to the caps; where one is over, leave more room next time."""
        caps, is_crowded, has_shed = self._limits.caps, False, False
        for part, size in zip(parts, self._measure(plan), strict=True) if caps else ():
            device = self._units.device_of(part)
            if size <= caps.get(device, math.inf):
                continue
            if len(part) == 1:
                has_shed |= self._assignment.shed(part[0], size)
            else:
                overhead = size - loads.total(self._assignment.sizes[at] for at in part)
                self._room[device], is_crowded = min(self._room[device], caps[device] - overhead), True
        if has_shed:
            self._rebuild()
        elif is_crowded:
            self._divider = self._new_divider()
        return not (is_crowded or has_shed)

    def _describe(self, parts: Grouping) -> Plan:
        units, goal = self._units, self._goal
        fewest, runs = least_runs(units)
        for device, cap in self._limits.caps.items():
            sized = zip(self._assignment.sizes, units.items, strict=True)
            own = [size for size, unit in sized if unit.device == device]
            held = loads.total(size for size in own if sum(size.values()) <= cap)
            runs[device] = max(runs.get(device, 0), math.ceil(held / cap))
        notes = [self._divider.balance_note(parts)] if goal.parts else []
        demands = {"devices": self._profile.accelerators, "size": goal.max_size, "parts": goal.parts}
        demands |= {"cuts": bool(self._limits.boundaries)}
        strategy = "+".join(name for name, demand in demands.items() if demand) or "devices"
        bound = None if goal.parts else max(fewest, sum(runs.values()))
        placements = list(map(self._placement, parts))
        is_by_device = bool(self._profile.accelerators) or not (goal.max_size or goal.parts)
        return Plan(strategy, placements, bound, notes, units.fallbacks, is_by_device, self._limits.support)

    def _placement(self, part: list[int]) -> Placement:
        """A tensor that the user cut at is given out, even if no later part reads it."""
        named = dict.fromkeys(itertools.chain(*self._limits.boundaries))
        exports = tuple(name for name in named if self._units.maker.get(name) in part)
        return self._units.placement(part)._replace(exports=exports)


def _too_many(quota: Quota, excess: int) -> SeamError:
    return SeamError(
        f"{quota.owner} allows {counted(quota.most, 'part')} ({quota.key}), "
        f"but the pins and the other limits need {quota.most + excess}",
        f"Raise {quota.key} or the size cap, or remove pins or named cuts.",
    )


def _carried_over(pieces: list[Piece], old: Units, new: Units) -> Grouping | None:
    """Find the pieces among the rebuilt units, unless a move has left a weight's preparation on its own."""
    number = {unit.own[0]: at for at, unit in enumerate(new.items)}
    parts, done = [], set[int]()
    for device, members in pieces:
        part = [number[old.items[at].own[0]] for at in members if old.items[at].own[0] in number]
        for at in part:
            if new.items[at].device != device or not done.issuperset(new.before[at]):
                return None
            done.add(at)
        parts.append(part)
    return list(filter(None, parts)) if len(done) == len(new.items) else None
