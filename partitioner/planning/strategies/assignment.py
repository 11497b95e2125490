"""Assign each unit to a device while a plan is being found.

A unit falls back when it is over a size cap, or when the planner asks for that.
"""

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


class OverCapError(SeamError):
    """Raised for nodes that must stay together, and that are over a size cap even alone."""

    def __init__(self, cause: str, remedy: str, nodes: Sequence[int] = (), cap: int = 0) -> None:
        super().__init__(cause, remedy)
        self.nodes, self.cap = nodes, cap


class DeviceAssignment:
    """The device of each unit, and why it is not an earlier one.

    Changes show in `units` and `sizes` after `rebuild`, which may also number the units afresh.
    """

    def __init__(self, constraints: Constraints) -> None:
        self._constraints, self._graph = constraints, constraints.support.graph
        self._devices = [device.name for device in constraints.support.profile.devices]
        self._too_large: dict[int, dict[str, Message]] = {}  # holds for good
        self._fallen_back: dict[int, dict[str, Message]] = {}  # may be taken back
        self._unshared: set[int] = set()
        self.rebuild()

    def rebuild(self) -> None:
        """Build the units and their sizes again, with every fallback so far."""
        constraints = self._constraints
        excluded = {
            node: self._fallen_back.get(node, {}) | self._too_large.get(node, {})
            for node in (*self._fallen_back, *self._too_large)
        }
        self.units = Units(constraints.support, constraints.pins, excluded, self._unshared)
        self.sizes = loads.disk_loads(self.units) if constraints.caps or constraints.goal.parts else []

    def can_take(self, device: str, at: int) -> bool:
        """Tell whether a device can run the unit, and has room for it in one part."""
        unit = self.units.items[at]
        if device == unit.device:
            return True
        if device in self._too_large.get(unit.nodes[0], ()) or not self.units.can_move(unit, device):
            return False
        size = sum(self.sizes[at].values()) if self.sizes else 0
        return size <= self._constraints.caps.get(device, size) or self._constraints.allows_oversized_node(
            device, size
        )

    def _later_devices(self, at: int) -> list[str]:
        return self._devices[self._devices.index(self.units.items[at].device) + 1 :]

    def is_movable(self, at: int) -> bool:
        return any(self.can_take(device, at) for device in self._later_devices(at))

    def fall_back(self, members: Iterable[int], reason: Message) -> bool:
        """Send units on to a later device. Return whether any could go."""
        moved = [self.units.items[at] for at in members if self.is_movable(at)]
        for unit in moved:
            self._fallen_back.setdefault(unit.nodes[0], {})[unit.device] = reason
        return bool(moved)

    def undo_fallbacks(self) -> None:
        """Undo every fallback but those of units that are over a cap."""
        self._fallen_back.clear()

    def assign(self, at: int, device: str, reason: Message) -> None:
        """Give a unit to any device that can take it, an earlier one too."""
        node, earlier = self.units.items[at].nodes[0], self._devices[: self._devices.index(device)]
        reasons = self._fallen_back.get(node, {})
        self._fallen_back[node] = {name: reasons.get(name, reason) for name in earlier}

    def resolve_all_oversized(self) -> bool:
        """Deal with every unit whose own bytes are over its device's cap. Return whether any changed."""
        caps = self._constraints.caps
        sizes = loads.each(self.sizes) if caps else []
        over = [at for at, size in enumerate(sizes) if size > caps.get(self.units.items[at].device, math.inf)]
        # The largest goes first, so that a refusal names a cap that is enough for the others too.
        changes = [self.resolve_oversized(at, sizes[at]) for at in sorted(over, key=lambda at: -sizes[at])]
        return any(changes)

    def resolve_oversized(self, at: int, size: int) -> bool:
        """Move a unit that is over its device's cap even alone, or move its weights' nodes out of it.

        Return False if it may stay as it is. Raises OverCapError if nothing helps.
        """
        unit, constraints = self.units.items[at], self._constraints
        cap = constraints.caps[unit.device]
        has_next = any(self.units.can_move(unit, device) for device in self._later_devices(at))
        if has_next and size <= (constraints.goal.max_size or math.inf):
            self._too_large.setdefault(unit.nodes[0], {})[unit.device] = Rejection.TOO_LARGE(
                cap=format_size(cap)
            )
            return True
        is_exempt = constraints.allows_oversized_node(unit.device, size)
        has_oversized_weight = max(self.sizes[at].values()) > cap  # whichever part gets that weight
        if (weight_nodes := self._weight_nodes_to_unshare(at, cap)) and not (
            is_exempt and has_oversized_weight
        ):
            self._unshared.update(weight_nodes)
            return True
        if is_exempt:
            return False
        raise self._over_cap_error(at, size, cap)

    def _weight_nodes_to_unshare(self, at: int, cap: int) -> set[int]:
        """Choose those of the nodes that prepare a unit's weights which should go in earlier parts."""
        unit, graph, sizes = self.units.items[at], self._graph, self.sizes[at]
        weight_nodes = {
            i for i in unit.copies if i in graph.constant and graph.nodes[i].op_type != "Constant"
        }
        behind: dict[int, int] = {}  # the bytes that a node takes with it
        for index in sorted(unit.copies):
            read = (
                behind.get(graph.producer.get(name, -1), sizes.get(name, 0)) for name in graph.reads[index]
            )
            behind[index] = min(sizes[index] + sum(read), cap)
        last = weight_nodes.intersection(
            graph.producer.get(name) for i in unit.nodes for name in graph.reads[i]
        )
        # Taking only the last would leave a long chain to be shortened by one node at a time.
        return (last or weight_nodes) | {index for index in weight_nodes if behind[index] > cap / 2}

    def _over_cap_error(self, at: int, size: int, cap: int) -> SeamError:
        """Return the error that names the weight, or else the node, that is over the cap."""
        unit, graph = self.units.items[at], self._graph
        weights: Mapping[str, int] = {name: graph.weight_bytes(name) for name in unit.weights} | {
            graph.writes[index][0]: graph.held_bytes(index) for index in unit.copies
        }
        name = max(weights, key=weights.__getitem__, default="")
        node = f"node {graph.label(unit.nodes[0])!r}"
        if weights.get(name, 0) > cap:
            cause = f"the weight {name!r} of {node} is {weights[name]:,} bytes"
        else:
            cause = f"{node} needs {size:,} bytes in a part of its own"
            if name:
                cause += f", with the weight {name!r}"
        return OverCapError(
            f"{cause}, over the cap of {cap:,} ({format_size(cap)})",
            f"Raise the cap above {format_size(size * 1.01 + 1000)}, or quantise the model.",
            unit.nodes,
            cap,
        )
