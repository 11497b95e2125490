"""The graph as the automatic strategies see it: units of work, each with its device.

A unit is a node, a quantised group, or nodes that a compiler fuses. Weights and what prepares them are
not units: each reader carries copies, where its device can run them.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from onnx_seam.graph.index import Graph
from onnx_seam.graph.ops import DEQUANTIZE, QUANTIZE
from onnx_seam.graph.qdq import can_fuse
from onnx_seam.util.errors import SeamError
from onnx_seam.util.messages import Message
from partitioner.planning.devices.profile import CPU, FallbackReason, format_rejections
from partitioner.planning.devices.support import OperatorSupport
from partitioner.planning.plan import Placement, counts_as_work

_MAX_COPIED = 64


class Unit(NamedTuple):
    """Nodes that go to a device, and into a part, as one."""

    device: str
    nodes: tuple[int, ...]  # its nodes; the first one identifies it
    copies: tuple[int, ...]  # nodes that prepare its operands, and that other units may hold too
    reads: tuple[str, ...]  # from other units, or from the model's inputs
    weights: tuple[str, ...]
    pinned: bool


class Units:
    """Units in topological order, each known by its position in `items`.

    `excluded[node][device]` says why a unit must not go where it could.
    Nodes in `unshared` are units of their own, although they could be copied.
    """

    def __init__(
        self,
        support: OperatorSupport,
        pins: Mapping[int, str],
        excluded: Mapping[int, Mapping[str, Message]],
        unshared: Iterable[int] = (),
    ) -> None:
        graph = self.graph = support.graph
        self.support = support
        self.fallbacks: dict[int, FallbackReason] = {}
        self._pins, self._excluded = pins, excluded
        self._is_all_on_cpu = support.profile.devices == (CPU,) and not excluded  # as in a split by size
        self._unshared = {*unshared, *_too_costly_to_copy(graph)}
        self._runnable: dict[tuple[str, bool], set[int]] = {}
        dequantizers = (index for index, op_type in enumerate(graph.op_types) if op_type == DEQUANTIZE)
        self._shareable = graph.constant.union(dequantizers)
        self._shareable_tensors = {name for index in self._shareable for name in graph.writes[index]}
        self.items = self._build()
        self.producer = {  # the unit that makes each tensor
            name: at for at, unit in enumerate(self.items) for i in unit.nodes for name in graph.writes[i]
        }

    @cached_property
    def readers(self) -> dict[str, list[int]]:
        """The units that read each tensor."""
        readers: dict[str, list[int]] = {}
        for at, unit in enumerate(self.items):
            for name in unit.reads:
                readers.setdefault(name, []).append(at)
        return readers

    @cached_property
    def outputs(self) -> list[list[str]]:
        """The tensors that each unit makes for others."""
        writes, readers = self.graph.writes, self.readers
        return [
            [name for index in unit.nodes for name in writes[index] if name in readers] for unit in self.items
        ]

    @cached_property
    def predecessors(self) -> list[list[int]]:
        """The units that each one reads from."""
        predecessors: list[list[int]] = [[] for _ in self.items]
        for earlier, unit in zip(predecessors, self.items, strict=True):
            for name in unit.reads:
                if name in self.producer:
                    earlier.append(self.producer[name])
        return predecessors

    @property
    def devices(self) -> list[str]:
        return [unit.device for unit in self.items]

    @cached_property
    def work(self) -> list[int]:
        """How many nodes each unit counts as, towards a min_island."""
        return [sum(counts_as_work(self.support, index) for index in unit.nodes) for unit in self.items]

    def device_of(self, members: list[int]) -> str:
        return self.items[members[0]].device

    def is_pinned(self, members: list[int]) -> bool:
        return bool(self._pins) and any(self.items[at].pinned for at in members)

    def is_small(self, members: list[int]) -> bool:
        """Tell whether the units are fewer than their device's min_island."""
        least = self.support.profile[self.device_of(members)].min_island
        return least > 1 and sum(self.work[at] for at in members) < least

    def placement(self, members: Iterable[int]) -> Placement:
        """Return the part that these units of one device make."""
        units = [self.items[at] for at in members]
        device = units[0].device
        nodes = sorted({index for unit in units for index in unit.nodes + unit.copies})
        return Placement(device, tuple(nodes), precisions=self.support.assignment(device, nodes))

    def can_move(self, unit: Unit, device: str) -> bool:
        return not unit.pinned and not self._rejection(device, unit.nodes)

    def _build(self) -> list[Unit]:
        """Group the live nodes into units, going backwards so as to know which tensors are wanted."""
        graph = self.graph
        groups = {leader: tuple(members) for leader, members in self.support.groups.items()}
        taken = {member for members in groups.values() for member in members[1:]}
        for fusion_group in self.support.fusion_groups:
            # It may read what is made between its nodes, so it takes the position of the last.
            groups[fusion_group[-1]] = tuple(fusion_group)
            taken.update(fusion_group)
            taken.remove(fusion_group[-1])
        exported = {graph.producer[name] for name in graph.outputs if name in graph.producer}
        wanted: set[str] = set()
        units = []
        for index in reversed(graph.live):
            if index in taken:
                continue
            if index in self._shareable and index not in exported and wanted.isdisjoint(graph.writes[index]):
                continue  # all its readers have copies
            if graph.op_types[index] == QUANTIZE and self._join_to_producer(index, groups, taken):
                continue
            own = groups.get(index, (index,))
            unit = self._make_unit(own, self._choose_device(own))
            units.append(unit)
            exported.difference_update(unit.copies)
            wanted.update(unit.reads)
        if not units:
            raise SeamError(
                f"{graph.model.name} has no node that an output needs", "There is nothing to split."
            )
        return units[::-1]

    def _join_to_producer(self, index: int, groups: dict[int, tuple[int, ...]], taken: set[int]) -> bool:
        """Keep a lone QuantizeLinear with the node before it, so that the smaller tensor crosses."""
        graph = self.graph
        producer = graph.producer.get(graph.reads[index][0])
        if producer is None or producer in taken or index in self._pins or producer in self._shareable:
            return False
        if graph.nodes[producer].op_type == QUANTIZE or not can_fuse(graph, index, (QUANTIZE,)):
            return False
        own = groups.get(producer, (producer,))
        if self.support.rejection(self._choose_device(own), index):
            return False
        groups[producer] = (*own, index)
        return True

    def _rejection(self, device: str, own: Sequence[int]) -> Message | None:
        """Return why the device cannot run one of a unit's nodes, or None if it can run all."""
        in_group = own[0] in self.support.groups
        for index in own:
            if reason := self.support.rejection(device, index, in_group=in_group):
                return reason
        return None

    def _choose_device(self, own: Sequence[int]) -> str:
        """Return the pinned or else the first device that can run the nodes, and record any fallback."""
        if self._is_all_on_cpu:
            return CPU.name
        graph, devices = self.graph, self.support.profile.devices
        pinned = sorted({self._pins[index] for index in own if index in self._pins}) if self._pins else []
        if len(pinned) > 1:
            raise SeamError(
                f"the group of {graph.label(own[0])!r} is pinned to both {pinned[0]} and {pinned[1]}",
                "A group moves as one. Narrow one of the pins.",
            )
        excluded = self._excluded.get(own[0], {})
        rejections: dict[str, Message] = {}
        for name in pinned or [device.name for device in devices]:
            reason = self._rejection(name, own) or excluded.get(name)
            if reason is None:
                if name != devices[0].name:
                    self.fallbacks.update(dict.fromkeys(own, FallbackReason(name, rejections)))
                return name
            rejections[name] = reason
        problem = "cannot go where it is pinned" if pinned else "can run on no device"
        raise SeamError(
            f"{graph.label(own[0])!r} {problem} ({format_rejections(rejections)})",
            "Change the profile's pins or limits.",
        )

    def _make_unit(self, own: tuple[int, ...], device: str) -> Unit:
        """Return the unit of these nodes, with the copies that it carries on this device."""
        names, is_weight = self.graph.reads[own[0]], self.graph.weights.__contains__
        copies: tuple[int, ...] = ()
        if len(own) > 1 or not self._shareable_tensors.isdisjoint(names):
            copies, names = self._copies_and_operands(own, device)
        weights = tuple(filter(is_weight, names))
        reads = tuple(itertools.filterfalse(is_weight, names)) if weights else names
        return Unit(device, own, copies, reads, weights, not self._pins.keys().isdisjoint(own))

    def _copies_and_operands(
        self, own: tuple[int, ...], device: str
    ) -> tuple[tuple[int, ...], tuple[str, ...]]:
        """Return the nodes to copy in, and what they and the unit's own then need from outside it."""
        graph, in_group = self.graph, own[0] in self.support.groups
        copies, operands = [], []
        seen = {name for index in own for name in graph.writes[index]}
        pending = [name for index in own for name in graph.reads[index]]
        for name in pending:
            if name in seen:
                continue
            seen.add(name)
            if name in self._shareable_tensors and self._can_copy(
                producer := graph.producer[name], device, in_group
            ):
                copies.append(producer)
                seen.update(graph.writes[producer])
                pending += graph.reads[producer]
            else:
                operands.append(name)
        return tuple(copies), tuple(operands)

    def _can_copy(self, index: int, device: str, in_group: bool) -> bool:
        """Tell whether a unit on the device may carry its own copy of a shareable node."""
        graph = self.graph
        if index not in graph.constant:
            is_free = self._pins.get(index, device) == device
            return is_free and not self.support.rejection(device, index, in_group=in_group)
        if (device, in_group) not in self._runnable:
            runnable = self._runnable[device, in_group] = set()
            for constant in sorted(graph.constant):
                supported = not self.support.rejection(device, constant, in_group=in_group)
                is_free = constant not in self._unshared and self._pins.get(constant, device) == device
                if supported and is_free and runnable.issuperset(graph.predecessors(constant)):
                    runnable.add(constant)
        return index in self._runnable[device, in_group]


def _too_costly_to_copy(graph: Graph) -> list[int]:
    """Find the nodes with both a long preparation behind them and many readers ahead.

    If each reader had its own copy, the planner's work would be the product of the two.
    """
    behind: dict[int, int] = {}
    ahead: dict[int, int] = {}
    order = sorted(index for index in graph.constant if graph.reads[index])
    for index in order:
        steps = (1 + behind.get(graph.producer.get(name, -1), 0) for name in graph.reads[index])
        behind[index] = min(sum(steps), _MAX_COPIED)
    # Whatever follows a long preparation has one too.
    long = [index for index in order if behind[index] == _MAX_COPIED]
    for index in reversed(long):
        ahead[index] = min(sum(ahead.get(reader, 1) for reader in graph.successors(index)), _MAX_COPIED)
    return [index for index in long if ahead[index] == _MAX_COPIED]
