"""The nodes that have been moved for accuracy, and those that still could be.

A move takes a node up one level: to its device's next precision, and at last to the CPU.
"""

from __future__ import annotations

import contextlib
import logging
import math
from collections.abc import Callable, Collection, Container, Iterable, Iterator
from typing import NamedTuple

from onnx_seam.shapes.typed_graph import TypedGraph
from onnx_seam.util.messages import Message, quoted
from partitioner.planning.accuracy.sensitivity import NodeGroup
from partitioner.planning.accuracy.steps import Step
from partitioner.planning.cost_model import PART_COST, CostModel
from partitioner.planning.devices.profile import Rejection
from partitioner.planning.devices.support import OperatorSupport
from partitioner.planning.plan import Plan, is_copyable
from partitioner.planning.plan_summary import idle_parts
from partitioner.planning.strategies.units import Units
from partitioner.precision.formats import W8A16

logger = logging.getLogger(__name__)


class Move(NamedTuple):
    """Why a group of nodes was sent to the CPU."""

    reason: Message
    error_ratio: float  # that it causes alone on its device; infinite if that is not known


class Moves:
    """Moves nodes to the CPU and back, by changing what the devices refuse in the next plan.

    `parts` and `movable` describe the plan that was last given to `update`.
    """

    def __init__(self, typed: TypedGraph, support: OperatorSupport) -> None:
        self._graph, self._support = typed.graph, support
        self._cost_model = CostModel(typed.graph, typed.costs)
        self.made: dict[NodeGroup, Move] = {}
        self.parts: list[tuple[str, list[NodeGroup]]] = []  # those on a real device, or with precisions
        self.movable: dict[NodeGroup, str] = {}  # with its device
        self.may_leave: dict[int, NodeGroup] = {}  # the group of each node that could go to the CPU
        self._precisions: dict[int, str] = {}
        self._on_devices: set[int] = set()
        self._initial_refusals: dict[str, dict[int, Message]] = {}  # before the first move

    @property
    def share(self) -> float:
        """The share of the compute that has been moved."""
        return self._cost_model.share(index for group in self.made for index in group)

    @property
    def with_wider_precision(self) -> list[NodeGroup]:
        """The groups whose next level is still on their device."""
        return [group for group, device in self.movable.items() if self._next_precision(device, group)]

    def update(self, plan: Plan) -> None:
        """Find what this plan runs on real devices, and which of that may be moved."""
        profile = self._support.profile
        units = Units(self._support, self._support.pins(), {})
        self.parts, self.movable, self.may_leave = [], {}, {}
        self._precisions = {index: own for each in plan.placements for index, own in each.precisions}
        for device, nodes in ((each.device, set(each.nodes)) for each in plan.placements):
            if not (profile[device].compiler or profile[device].precisions):
                continue
            members = [unit for unit in units.items if unit.nodes[0] in nodes]
            self.parts.append((device, [unit.nodes for unit in members]))
            for unit in members:
                if device != profile.fallback.name and units.can_move(unit, profile.fallback.name):
                    self.may_leave |= dict.fromkeys(unit.nodes, unit.nodes)
                if unit.nodes[0] in self.may_leave or self._next_precision(device, unit.nodes):
                    self.movable[unit.nodes] = device
        self._on_devices = {index for _, groups in self.parts for group in groups for index in group}

    def move_cost(self, group: NodeGroup) -> float:
        """Return what moving a group would cost in compute and new parts; infinity if it cannot move."""
        if group not in self.movable:
            return math.inf
        if self._next_precision(self.movable[group], group):
            return self._cost_model.share(group)
        return self._cost_model.move_cost(
            group, lambda at: at not in self._on_devices and not is_copyable(self._graph, at)
        )

    def score(self, plan: Plan) -> float:
        """Return a plan's share of the compute on accelerators, less a little for each part."""
        fallback = self._support.profile.fallback.name
        nodes = {index for part in plan.placements if part.device != fallback for index in part.nodes}
        return self._cost_model.share(nodes) - PART_COST * len(plan.placements)

    def add(self, group: NodeGroup, kind: Rejection, error_ratio: float = math.inf) -> None:
        """Move a group one level up from where it is in the plan."""
        device, op = self.movable[group], self._graph.op_types[group[0]]
        if (precisions := self._support.precisions) and (wider := self._next_precision(device, group)):
            for index in group:
                precisions.raise_to(device, index, wider, kind(op=op))
            logger.info("raised %s to %s: %s", self.labels([group]), wider, kind(op=op))
            if kind is Rejection.WORSE_ON_DEVICE:
                self._rule_out_alike(device, group)
        else:
            self.send_to_cpu(group, kind, error_ratio)

    def raise_overflowing(self, tensors: Iterable[str]) -> bool:
        """Move the groups that these tensors of the lowered parts belong to. Return whether any could be."""
        assert self._support.precisions is not None
        recipe = self._support.precisions.recipe
        nodes = set(map((recipe.origins | recipe.conversions).get, tensors))
        groups = [group for group in self.movable if not nodes.isdisjoint(group)]
        for group in groups:
            self.add(group, Rejection.FLOAT16_OVERFLOW)
        return bool(groups)

    def take(self, step: Step) -> None:
        """Make a move that the roundings' ranking chose, which may skip levels."""
        assert self._support.precisions is not None
        for index in step.nodes:
            if step.precision:
                self._support.precisions.raise_to(step.device, index, step.precision, Rejection.ROUNDING())
            else:
                self.send_to_cpu(self.may_leave[index], Rejection.ROUNDING)
        logger.debug("raised %s to %s", self.labels([step.nodes]), step.precision or "the CPU")

    def _rule_out_alike(self, device: str, group: NodeGroup) -> None:
        """Keep every group with the same ops out of 16-bit integers, now and later, unless they are products.

        A device's fault there shows only on some values, and float16 costs such a group no more.
        """
        precisions, op_types = self._support.precisions, self._graph.op_types
        if precisions is None or self._precisions.get(group[0]) != W8A16:
            return
        ops, costs = [op_types[index] for index in group], precisions.recipe.typed.costs
        for other in self.movable:
            if [op_types[index] for index in other] == ops and not any(map(costs.multiply_adds, other)):
                precisions.rule_out(device, other[0], W8A16, Rejection.WORSE_ON_DEVICE())

    def _next_precision(self, device: str, group: NodeGroup) -> str | None:
        precisions, own = self._support.precisions, (at for at in group if at in self._precisions)
        wider = (precisions.wider(device, at, self._precisions[at]) for at in own) if precisions else ()
        return next((each[0] for each in wider if each), None)

    def send_to_cpu(self, group: NodeGroup, kind: Rejection, error_ratio: float = math.inf) -> None:
        """Have every accelerator refuse a group."""
        self._initial_refusals = self._initial_refusals or self._refusals()
        reason = kind(op=self._graph.nodes[group[0]].op_type)
        self.made[group] = Move(reason, error_ratio)
        for device in self._support.profile.accelerators:
            self._support.refused[device.name].setdefault(group[0], reason)

    def labels(self, groups: Iterable[NodeGroup]) -> str:
        """List the nodes of some groups, for the log."""
        return quoted(self._graph.label(index) for group in groups for index in group)

    def log_since(self, earlier: Container[NodeGroup]) -> None:
        """Log the moves that are not among the `earlier` ones, by reason."""
        by_reason: dict[Message, list[NodeGroup]] = {}
        for group, move in self.made.items():
            if group not in earlier:
                by_reason.setdefault(move.reason, []).append(group)
        for reason, groups in by_reason.items():
            logger.info("moved %s: %s", self.labels(groups), reason)

    def move_small_parts(self, replan: Callable[[], Plan]) -> bool:
        """Move the parts that other moves have left with too little work. Return whether there were any."""
        if not self.made:
            return False
        plan = replan()
        self.update(plan)
        moved = {index for group in self.made for index in group}
        idle = {index for at in idle_parts(self._graph, plan) for index in plan.placements[at].nodes}
        small = [
            group
            for _, groups in self.parts
            if self._has_too_little_work({index for group in groups for index in group}, moved, idle)
            and all(group[0] in self.may_leave for group in groups)
            for group in groups
        ]
        for group in small:
            self.send_to_cpu(group, Rejection.TOO_LITTLE_WORK)
        if small and len(replan().placements) >= len(plan.placements):
            self._undo(small)
            return False
        return bool(small)

    def _has_too_little_work(self, nodes: set[int], moved: set[int], idle: set[int]) -> bool:
        """Tell whether a part computes nothing, or is tiny and borders on a moved node."""
        near = self._graph.neighbors(*nodes)
        return nodes <= idle or (self._cost_model.is_too_small_for_part(nodes) and not moved.isdisjoint(near))

    def revertible_within(self, room: float) -> list[NodeGroup]:
        """Return moved groups whose error ratios fit in `room`, with as much compute as possible."""
        found = []
        for group in sorted(
            self.made,
            key=lambda group: self.made[group].error_ratio / (self._cost_model.share(group) + PART_COST),
        ):
            if self.made[group].error_ratio <= room:
                room -= self.made[group].error_ratio
                found.append(group)
        return found

    @contextlib.contextmanager
    def without(self, groups: Collection[NodeGroup]) -> Iterator[Callable[[], None]]:
        """Undo these moves, and those of small parts. That lasts only if the function given is called."""
        before, refusals, is_confirmed = dict(self.made), self._refusals(), False

        def confirm() -> None:
            nonlocal is_confirmed
            is_confirmed = True

        self._undo(
            {
                *groups,
                *(group for group, move in before.items() if move.reason.kind is Rejection.TOO_LITTLE_WORK),
            }
        )
        for device, refused in refusals.items():  # a move may have torn these from their pattern
            for index in refused.keys() - self._initial_refusals[device].keys():
                if refused[index].kind is Rejection.UNSUPPORTED:
                    del self._support.refused[device][index]
        yield confirm
        if not is_confirmed:
            self.made = before
            self._support.refused.update(refusals)

    def _refusals(self) -> dict[str, dict[int, Message]]:
        return {device: dict(refused) for device, refused in self._support.refused.items()}

    def _undo(self, groups: Collection[NodeGroup]) -> None:
        for group in groups:
            reason = self.made.pop(group).reason
            for refused in self._support.refused.values():
                if refused.get(group[0]) is reason:
                    del refused[group[0]]
