"""The nodes that have been sent to the CPU for accuracy, and those that still could be."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

from onnx_seam.shapes.typed_graph import TypedGraph
from onnx_seam.util.messages import Message
from partitioner.planning.accuracy.sensitivity import Step
from partitioner.planning.cost_model import PART_COST, CostModel
from partitioner.planning.devices.profile import Rejection
from partitioner.planning.devices.support import OperatorSupport
from partitioner.planning.plan import Plan, idle_parts, is_copyable
from partitioner.planning.strategies.units import Units


class _Move(NamedTuple):
    reason: Message
    error_ratio: float  # that it causes alone on its device; infinite if that is not known


class Moves:
    """`parts` and `movable` describe the plan that was last looked at."""

    def __init__(self, typed: TypedGraph, support: OperatorSupport) -> None:
        self._graph, self._support = typed.graph, support
        self.prices = CostModel(typed.graph, typed.costs)
        self.made: dict[Step, _Move] = {}
        self.parts: list[tuple[str, list[Step]]] = []  # those that run on a real device
        self.movable: dict[Step, str] = {}  # with its device
        self._on_devices: set[int] = set()
        self._refused_anyway: dict[str, dict[int, Message]] = {}  # before the first move

    @property
    def share(self) -> float:
        """The share of the compute that has been moved."""
        return self.prices.share(index for step in self.made for index in step)

    def look_at(self, plan: Plan) -> None:
        profile = self._support.profile
        units = Units(self._support, self._support.pins(), {})
        self.parts, self.movable = [], {}
        for placement in plan.placements:
            if placement.device in profile.compilers:
                inside = set(placement.nodes)
                members = [unit for unit in units.items if unit.nodes[0] in inside]
                self.parts.append((placement.device, [tuple(unit.nodes) for unit in members]))
                free = (unit for unit in members if units.can_move(unit, profile.fallback.name))
                if placement.device != profile.fallback.name:
                    self.movable.update((tuple(unit.nodes), placement.device) for unit in free)
        self._on_devices = {index for _, steps in self.parts for step in steps for index in step}

    def price(self, step: Step) -> float:
        if step not in self.movable:
            return math.inf
        return self.prices.move_cost(
            step, lambda at: at not in self._on_devices and not is_copyable(self._graph, at)
        )

    def worth(self, plan: Plan) -> float:
        """Return its share of the compute on accelerators, less a little for each part."""
        fallback = self._support.profile.fallback.name
        nodes = {index for part in plan.placements if part.device != fallback for index in part.nodes}
        return self.prices.share(nodes) - PART_COST * len(plan.placements)

    def add(self, step: Step, kind: Rejection, error_ratio: float = math.inf) -> None:
        self._refused_anyway = self._refused_anyway or self._refusals()
        self._apply(step, _Move(kind(op=self._graph.nodes[step[0]].op_type), error_ratio))

    def error_ratio_of(self, step: Step) -> float:
        return self.made[step].error_ratio

    def absorb_leftovers(self, draft: Callable[[], Plan]) -> bool:
        """Give up the parts that moving has left with too little work. Return whether there were any."""
        if not self.made:
            return False
        plan = draft()
        self.look_at(plan)
        moved = {index for step in self.made for index in step}
        idle = {index for at in idle_parts(self._graph, plan) for index in plan.placements[at].nodes}
        leftovers = [
            step
            for _, steps in self.parts
            if self._is_leftover({index for step in steps for index in step}, moved, idle)
            and self.movable.keys() >= set(steps)
            for step in steps
        ]
        for step in leftovers:
            self.add(step, Rejection.TOO_LITTLE_WORK)
        if leftovers and len(draft().placements) >= len(plan.placements):
            self._undo(leftovers)
            return False
        return bool(leftovers)

    def _is_leftover(self, nodes: set[int], moved: set[int], idle: set[int]) -> bool:
        near = self._graph.neighbors(*nodes)
        return nodes <= idle or (self.prices.is_too_small_for_part(nodes) and not moved.isdisjoint(near))

    def dearest_within(self, room: float) -> list[Step]:
        """Return moved steps whose burdens fit in `room`, with as much compute as possible."""
        found = []
        for step in sorted(
            self.made, key=lambda step: self.made[step].error_ratio / (self.prices.share(step) + PART_COST)
        ):
            if self.made[step].error_ratio <= room:
                room -= self.made[step].error_ratio
                found.append(step)
        return found

    @contextlib.contextmanager
    def without(self, steps: Collection[Step]) -> Iterator[Callable[[], None]]:
        """Undo these moves, and those of the leftovers: for good only if the function given is called."""
        before, refusals, is_confirmed = dict(self.made), self._refusals(), False

        def confirm() -> None:
            nonlocal is_confirmed
            is_confirmed = True

        self._undo(
            {
                *steps,
                *(step for step, move in before.items() if move.reason.kind is Rejection.TOO_LITTLE_WORK),
            }
        )
        for device, refused in refusals.items():  # a move may have torn these from their pattern
            for index in refused.keys() - self._refused_anyway[device].keys():
                if refused[index].kind is Rejection.UNSUPPORTED:
                    del self._support.refused[device][index]
        yield confirm
        if not is_confirmed:
            self.made = before
            self._support.refused.update(refusals)

    def _refusals(self) -> dict[str, dict[int, Message]]:
        return {device: dict(refused) for device, refused in self._support.refused.items()}

    def _apply(self, step: Step, move: _Move) -> None:
        self.made[step] = move
        for device in self._support.profile.accelerators:
            self._support.refused[device.name].setdefault(step[0], move.reason)

    def _undo(self, steps: Collection[Step]) -> None:
        for step in steps:
            reason = self.made.pop(step).reason
            for refused in self._support.refused.values():
                if refused.get(step[0]) is reason:
                    del refused[step[0]]
