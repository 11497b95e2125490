"""Which device each unit has, and why not an earlier one, while a plan is being found."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence

from onnx_seam.util.errors import SeamError
from onnx_seam.util.messages import Message
from onnx_seam.util.notation import format_size
from partitioner.planning.constraints import Constraints
from partitioner.planning.devices.profile import Rejection
from partitioner.planning.strategies import loads
from partitioner.planning.strategies.units import Units


class OverCap(SeamError):
    """These nodes must stay together, and do not fit a part even alone."""

    def __init__(self, cause: str, remedy: str, nodes: Sequence[int] = (), cap: int = 0) -> None:
        super().__init__(cause, remedy)
        self.nodes, self.cap = nodes, cap


class DeviceAssignment:
    """Changes show in `units` and `sizes` after `rebuild`, which may also number the units afresh."""

    def __init__(self, limits: Constraints) -> None:
        self._limits, self._graph = limits, limits.support.graph
        self._devices = [device.name for device in limits.support.profile.devices]
        self._too_large: dict[int, dict[str, Message]] = {}  # holds for good
        self._given_up: dict[int, dict[str, Message]] = {}  # may be taken back
        self._unshared: set[int] = set()
        self.rebuild()

    def rebuild(self) -> None:
        limits = self._limits
        barred = {
            node: self._given_up.get(node, {}) | self._too_large.get(node, {})
            for node in (*self._given_up, *self._too_large)
        }
        self.units = Units(limits.support, limits.pins, barred, self._unshared)
        self.sizes = loads.disk_loads(self.units) if limits.caps or limits.goal.parts else []

    def can_take(self, device: str, at: int) -> bool:
        unit = self.units.items[at]
        if device == unit.device:
            return True
        if device in self._too_large.get(unit.own[0], ()) or not self.units.can_move(unit, device):
            return False
        size = sum(self.sizes[at].values()) if self.sizes else 0
        return size <= self._limits.caps.get(device, size) or self._limits.spares_lone_node(device, size)

    def _later_devices(self, at: int) -> list[str]:
        return self._devices[self._devices.index(self.units.items[at].device) + 1 :]

    def is_movable(self, at: int) -> bool:
        return any(self.can_take(device, at) for device in self._later_devices(at))

    def give_up(self, members: Iterable[int], reason: Message) -> bool:
        """Send units on to a later device. Return whether any could go."""
        moved = [self.units.items[at] for at in members if self.is_movable(at)]
        for unit in moved:
            self._given_up.setdefault(unit.own[0], {})[unit.device] = reason
        return bool(moved)

    def take_back(self) -> None:
        self._given_up.clear()

    def put(self, at: int, device: str, reason: Message) -> None:
        """Give a unit to any device that can take it, an earlier one too."""
        node, earlier = self.units.items[at].own[0], self._devices[: self._devices.index(device)]
        reasons = self._given_up.get(node, {})
        self._given_up[node] = {name: reasons.get(name, reason) for name in earlier}

    def shed_oversized(self) -> bool:
        """Deal with every unit whose own bytes are over its device's cap. Return whether any changed."""
        caps = self._limits.caps
        sizes = loads.each(self.sizes) if caps else []
        over = [at for at, size in enumerate(sizes) if size > caps.get(self.units.items[at].device, math.inf)]
        # The largest goes first, so that a refusal names a cap that is enough for the others too.
        changes = [self.shed(at, sizes[at]) for at in sorted(over, key=lambda at: -sizes[at])]
        return any(changes)

    def shed(self, at: int, size: int) -> bool:
        """Move or lighten a unit that cannot fit its device even alone, or refuse. False: it may stay."""
        unit, limits = self.units.items[at], self._limits
        cap = limits.caps[unit.device]
        has_next = any(self.units.can_move(unit, device) for device in self._later_devices(at))
        if has_next and size <= (limits.goal.max_size or math.inf):
            self._too_large.setdefault(unit.own[0], {})[unit.device] = Rejection.TOO_LARGE(
                cap=format_size(cap)
            )
            return True
        is_spared = limits.spares_lone_node(unit.device, size)
        is_hopeless = max(self.sizes[at].values()) > cap  # whichever part gets that weight
        if (prepared := self._heavy_preparations(at, cap)) and not (is_spared and is_hopeless):
            self._unshared.update(prepared)
            return True
        if is_spared:
            return False
        raise self._refusal(at, size, cap)

    def _heavy_preparations(self, at: int, cap: int) -> set[int]:
        """Choose those of the nodes that prepare a unit's weights which should go in earlier parts."""
        unit, graph, sizes = self.units.items[at], self._graph, self.sizes[at]
        prepared = {i for i in unit.copies if i in graph.constant and graph.nodes[i].op_type != "Constant"}
        behind: dict[int, int] = {}  # the bytes that a node takes with it
        for index in sorted(unit.copies):
            read = (
                behind.get(graph.producer.get(name, -1), sizes.get(name, 0)) for name in graph.reads[index]
            )
            behind[index] = min(sizes[index] + sum(read), cap)
        last = prepared.intersection(graph.producer.get(name) for i in unit.own for name in graph.reads[i])
        # Taking only the last would leave a long chain to be shortened by one node at a time.
        return (last or prepared) | {index for index in prepared if behind[index] > cap / 2}

    def _refusal(self, at: int, size: int, cap: int) -> SeamError:
        unit, graph = self.units.items[at], self._graph
        weights: Mapping[str, int] = {name: graph.weight_bytes(name) for name in unit.weights} | {
            graph.writes[index][0]: graph.held_bytes(index) for index in unit.copies
        }
        name = max(weights, key=weights.__getitem__, default="")
        node = f"node {graph.label(unit.own[0])!r}"
        if weights.get(name, 0) > cap:
            cause = f"the weight {name!r} of {node} is {weights[name]:,} bytes"
        else:
            cause = f"{node} needs {size:,} bytes in a part of its own"
            if name:
                cause += f", with the weight {name!r}"
        return OverCap(
            f"{cause}, over the cap of {cap:,} ({format_size(cap)})",
            f"Raise the cap above {format_size(size * 1.01 + 1000)}, or quantise the model.",
            unit.own,
            cap,
        )
