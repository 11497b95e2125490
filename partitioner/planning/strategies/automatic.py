"""The automatic planner: find parts from the devices, a size cap or a number of parts."""

from __future__ import annotations

import heapq
import itertools
import logging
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
from partitioner.planning.strategies.constraint_search import Piece, SearchProblem, search_parts
from partitioner.planning.strategies.division import Divider, Grouping, split_at_cuts
from partitioner.planning.strategies.islands import fewest_islands, lower_bounds
from partitioner.planning.strategies.min_cut import unprofitable_units
from partitioner.planning.strategies.ordering import narrow_order
from partitioner.planning.strategies.units import Units

logger = logging.getLogger(__name__)

_SEARCH_ROUNDS = 4


def plan_automatically(constraints: Constraints, costs: Costs, measure: Measure) -> Plan:
    """Return a plan that meets the constraints, or raise an error that names one that it cannot."""
    return _Planner(constraints, costs, measure).plan()


class _LimitConflict(NamedTuple):
    """A limit that cannot be met by letting whole parts fall back."""

    reason: Message  # for the nodes that are moved because of it
    error: SeamError


class _Planner:
    """Plans, then takes from a device whatever breaks one of its limits, until nothing does."""

    def __init__(self, constraints: Constraints, costs: Costs, measure: Measure) -> None:
        self._constraints, self._costs, self._measure = constraints, costs, measure
        self._profile, self._goal = constraints.support.profile, constraints.goal
        self._assignment = DeviceAssignment(constraints)
        self._capacity = dict(constraints.caps)  # less the bytes that a part needs beyond its units' own
        self._divider = self._new_divider()

    @property
    def _units(self) -> Units:
        return self._assignment.units

    def _new_divider(self) -> Divider:
        return Divider(self._units, self._constraints, self._costs, self._assignment.sizes, self._capacity)

    def _rebuild(self) -> None:
        self._assignment.rebuild()
        self._divider = self._new_divider()

    def plan(self) -> Plan:
        """Form islands and cut them into parts, until the parts as built fit their caps."""
        while True:
            islands = self._islands_within_limits()
            wanted = self._goal.parts
            parts = self._divider.exactly(islands, wanted) if wanted else self._divider.fewest(islands)
            plan = self._to_plan(parts)
            if self._fits_caps(plan, parts):
                return plan

    def _islands_within_limits(self) -> Grouping:
        """Return islands that meet min_island and the quotas, letting parts fall back until they do."""
        while True:
            islands = self._islands()
            outcome = self._fall_back_small_islands(islands) or self._fall_back_over_quota(islands)
            if isinstance(outcome, _LimitConflict):
                return self._search_islands(outcome)
            if not outcome:
                return islands
            self._rebuild()

    def _islands(self) -> Grouping:
        """Return the islands, once oversized and unprofitable units have fallen back."""
        while self._assignment.resolve_all_oversized() or self._fall_back_unprofitable():
            self._rebuild()
        return self._ordered_islands()

    def _ordered_islands(self) -> Grouping:
        """Group the units into islands as they are assigned now, each ordered for cutting."""
        islands = split_at_cuts(
            self._units, fewest_islands(self._units, self._costs.transfer_cost), self._constraints.boundaries
        )
        if not self._assignment.sizes:
            return islands
        return [narrow_order(self._units, island, self._costs.transfer_cost) for island in islands]

    def _fall_back_unprofitable(self) -> bool:
        """Let the units that are slower on their accelerator fall back. Return whether any did."""
        return any(
            self._assignment.fall_back(
                unprofitable_units(self._units, device, self._costs.transfer_cost), Rejection.SLOWER()
            )
            for device in self._profile.accelerators
            if device.times
        )

    def _is_movable(self, part: list[int]) -> bool:
        return all(map(self._assignment.is_movable, part))

    def _fall_back_small_islands(self, islands: Grouping) -> bool | _LimitConflict:
        """Let islands under their min_island fall back. Return whether any did, or a conflict."""
        indivisible = [island for island in islands if not self._divider.can_divide(island)]
        free = [island for island in indivisible if self._units.is_small(island) and self._is_movable(island)]
        for island in free:
            least = self._profile[self._units.device_of(island)].min_island
            self._assignment.fall_back(island, Rejection.SMALL_ISLAND(least=least))
        if free or not indivisible:
            return bool(free)
        device = self._profile[self._units.device_of(indivisible[0])]
        first = self._units.graph.label(self._units.items[indivisible[0][0]].nodes[0])
        return _LimitConflict(
            Rejection.FOR_MIN_ISLAND(owner=device.name, least=device.min_island),
            SeamError(
                f"{device.name} needs {device.min_island} nodes in each part (min_island), but no plan "
                f"was found in which the nodes from {first!r} on meet that and the other limits",
                "Lower min_island, raise any size cap or max_parts, or let another device run those nodes.",
            ),
        )

    def _fall_back_over_quota(self, islands: Grouping) -> bool | _LimitConflict:
        """Meet each quota by letting the parts with the least compute fall back. Return whether any did."""
        units, parts = self._units, self._divider.fewest(islands) if self._constraints.quotas else []
        for quota in self._constraints.quotas:
            excess = quota.excess(map(units.device_of, parts))
            if not excess:
                continue
            reason = Rejection.OVER_QUOTA(key=quota.key, owner=quota.owner, most=quota.most)
            is_direct = quota.device not in (None, self._profile.fallback.name)
            held = (part for part in parts if not is_direct or units.device_of(part) == quota.device)
            # A part that falls back also joins its two neighbours.
            cheapest = heapq.nsmallest(
                excess if is_direct else (excess + 1) // 2,
                filter(self._is_movable, held),
                lambda part: sum(map(self._compute, part)),
            )
            moved = self._assignment.fall_back(itertools.chain(*cheapest), reason)
            return moved or _LimitConflict(reason, _quota_error(quota, excess))
        return False

    def _compute(self, at: int) -> int:
        return self._costs.compute(self._units.items[at].nodes[0])

    def _search_islands(self, conflict: _LimitConflict) -> Grouping:
        """Start again with the constraint search, in which any unit may go to any device that can run it."""
        logger.info("searching every device for each node, as otherwise %s", conflict.error.cause)
        self._assignment.undo_fallbacks()
        self._rebuild()
        islands = self._islands()
        for _ in range(_SEARCH_ROUNDS):
            units = self._units
            device_costs = list(map(self._device_costs, range(len(units.items))))
            problem = SearchProblem(
                units, device_costs, self._assignment.sizes, self._capacity, self._constraints.quotas
            )
            pieces = search_parts(problem, list(itertools.chain(*islands)))
            if pieces is None:
                break
            for piece in pieces:
                for at in piece.members:
                    self._assignment.assign(at, piece.device, conflict.reason)
            self._rebuild()
            if (parts := _renumber(pieces, units, self._units)) and (joined := self._join_neighbors(parts)):
                return joined
            islands = self._ordered_islands()
        raise conflict.error

    def _device_costs(self, at: int) -> dict[str, int]:
        """Return the unit's cost on each device that can take it.

        To move a unit costs its work, and a little more for each device further down the list.
        """
        devices, own = self._profile.devices, self._units.items[at].device
        return {
            device.name: 0 if device.name == own else (1 + self._compute(at)) * (len(devices) + rank)
            for rank, device in enumerate(devices)
            if self._assignment.can_take(device.name, at)
        }

    def _join_neighbors(self, parts: Grouping) -> Grouping | None:
        """Make islands of neighbouring parts, so that their cuts can be chosen for narrow boundaries."""
        islands = []
        for _, group in itertools.groupby(parts, self._units.device_of):
            neighbors = list(group)
            whole = list(itertools.chain(*neighbors))
            is_as_good = self._divider.can_divide(whole) and len(self._divider.fewest([whole])) <= len(
                neighbors
            )
            islands += [whole] if is_as_good else neighbors
        islands = split_at_cuts(self._units, islands, self._constraints.boundaries)
        if not all(map(self._divider.can_divide, islands)):
            return None
        devices = list(map(self._units.device_of, self._divider.fewest(islands)))
        return None if any(quota.excess(devices) for quota in self._constraints.quotas) else islands

    def _fits_caps(self, plan: Plan, parts: Grouping) -> bool:
        """Tell whether the parts as built fit their caps. Where one does not, reserve more for next time."""
        caps, needs_more_room, has_moved = self._constraints.caps, False, False
        for part, size in zip(parts, self._measure(plan), strict=True) if caps else ():
            device = self._units.device_of(part)
            if size <= caps.get(device, math.inf):
                continue
            if len(part) == 1:
                has_moved |= self._assignment.resolve_oversized(part[0], size)
            else:
                load, cap = loads.total(self._assignment.sizes[at] for at in part), caps[device]
                # Compiled files grow with the weights, while a part's other bytes hardly do.
                room = (
                    min(load * cap // size, load - 1) if self._goal.counts_compiled else cap - (size - load)
                )
                self._capacity[device], needs_more_room = min(self._capacity[device], room), True
        if has_moved or needs_more_room:
            logger.info("a part is over its size cap once built, so planning again")
        if has_moved:
            self._rebuild()
        elif needs_more_room:
            self._divider = self._new_divider()
        return not (needs_more_room or has_moved)

    def _to_plan(self, parts: Grouping) -> Plan:
        """Turn groups of units into a Plan, with its strategy's name and a lower bound on its parts."""
        units, goal = self._units, self._goal
        fewest, runs = lower_bounds(units)
        for device, cap in self._constraints.caps.items():
            sized = zip(self._assignment.sizes, units.items, strict=True)
            own = [size for size, unit in sized if unit.device == device]
            held = loads.total(size for size in own if sum(size.values()) <= cap)
            runs[device] = max(runs.get(device, 0), math.ceil(held / cap))
        notes = [self._divider.balance_note(parts)] if goal.parts else []
        options = {"devices": self._profile.accelerators, "size": goal.max_size, "parts": goal.parts}
        options |= {"cuts": bool(self._constraints.boundaries)}
        strategy = "+".join(name for name, is_given in options.items() if is_given) or "devices"
        bound = None if goal.parts else max(fewest, sum(runs.values()))
        placements = list(map(self._placement, parts))
        is_by_device = bool(self._profile.accelerators) or not (goal.max_size or goal.parts)
        return Plan(
            strategy,
            placements,
            fewest_parts=bound,
            notes=notes,
            fallbacks=units.fallbacks,
            is_by_device=is_by_device,
            support=self._constraints.support,
        )

    def _placement(self, part: list[int]) -> Placement:
        """Return the placement of a part's units.

        A tensor that the user cut at is given out, even if no later part reads it.
        """
        named = dict.fromkeys(itertools.chain(*self._constraints.boundaries))
        exports = tuple(name for name in named if self._units.producer.get(name) in part)
        return self._units.placement(part)._replace(exports=exports)


def _quota_error(quota: Quota, excess: int) -> SeamError:
    """Return the error for a quota that no plan meets."""
    return SeamError(
        f"{quota.owner} allows {counted(quota.most, 'part')} ({quota.key}), "
        f"but the pins and the other limits need {quota.most + excess}",
        f"Raise {quota.key} or the size cap, or remove pins or named cuts.",
    )


def _renumber(pieces: list[Piece], old: Units, new: Units) -> Grouping | None:
    """Renumber the pieces for the rebuilt units. None if a move has left a weight's nodes on their own."""
    number = {unit.nodes[0]: at for at, unit in enumerate(new.items)}
    parts, done = [], set[int]()
    for device, members in pieces:
        part = [number[old.items[at].nodes[0]] for at in members if old.items[at].nodes[0] in number]
        for at in part:
            if new.items[at].device != device or not done.issuperset(new.predecessors[at]):
                return None
            done.add(at)
        parts.append(part)
    return list(filter(None, parts)) if len(done) == len(new.items) else None
