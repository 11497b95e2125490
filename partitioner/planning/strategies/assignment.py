"""Assign each unit to a device while a plan is being found.

A unit falls back when it is over a size cap, when the planner asks for that, or when the profile's times
show that it does not pay for its transfers. The last is decided by one minimum s-t cut.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence

from onnx_seam.util.errors import SeamError
from onnx_seam.util.messages import Message
from onnx_seam.util.notation import format_size
from partitioner.planning.constraints import Constraints
from partitioner.planning.devices.profile import Device, Rejection
from partitioner.planning.strategies import loads
from partitioner.planning.strategies.units import Units

_HOST, _ACCELERATOR = 0, 1
_TIME_SCALE = 10**12  # whole numbers keep the flow exact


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

        Return False if it may stay as it is. Raises OverCap if nothing helps.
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


def unprofitable_units(units: Units, device: Device, crossing: Callable[[str], int]) -> list[int]:
    """Return the device's units that the fallback should run instead. A tie stays on the device."""
    profile, graph = units.support.profile, units.graph
    network = _FlowNetwork()
    vertex = [_HOST] * len(units.items)
    for at, unit in enumerate(units.items):
        if unit.device != device.name:
            continue
        if not units.can_move(unit, profile.fallback.name):
            vertex[at] = _ACCELERATOR
            continue
        vertex[at] = network.add_vertex()
        op_type = graph.nodes[unit.nodes[0]].op_type
        device_time, fallback_time = device.time(op_type), profile.fallback.time(op_type)
        if device_time is not None and fallback_time is not None:
            network.add_edge(_HOST, vertex[at], round((device_time - fallback_time) * _TIME_SCALE))
            network.add_edge(vertex[at], _ACCELERATOR, round((fallback_time - device_time) * _TIME_SCALE))
    for name in dict.fromkeys([*units.readers, *graph.outputs]):
        touching = {vertex[at] for at in units.readers.get(name, ())}
        touching.add(vertex[units.producer[name]] if name in units.producer else _HOST)
        touching.update([_HOST] if name in graph.outputs else [])
        if len(touching) > 1 and (profile.time_per_tensor or profile.time_per_mb):
            time = profile.transfer_time(crossing(name))
            network.charge_once_if_split(sorted(touching), round(time * _TIME_SCALE))
    host_side = network.source_side()
    return [at for at, own in enumerate(vertex) if own > _ACCELERATOR and host_side[own] >= 0]


class _FlowNetwork:
    """Dinic's maximum flow from _HOST to _ACCELERATOR, on Python's unbounded integers."""

    def __init__(self) -> None:
        self._edges: list[list[int]] = [[], []]
        self._head: list[int] = []  # edge e ^ 1 is the reverse of edge e
        self._residual: list[int] = []

    def add_vertex(self) -> int:
        self._edges.append([])
        return len(self._edges) - 1

    def add_edge(self, tail: int, head: int, capacity: int, back: int = 0) -> None:
        """Add an edge whose reverse has the capacity `back`, unless its own is not positive."""
        if capacity > 0:
            self._edges[tail].append(len(self._head))
            self._edges[head].append(len(self._head) + 1)
            self._head += [head, tail]
            self._residual += [capacity, back]

    def charge_once_if_split(self, vertices: list[int], cost: int) -> None:
        """Make a cut pay `cost` once if it separates any of the vertices, as a tensor is sent once."""
        if len(vertices) == 2:
            self.add_edge(vertices[0], vertices[1], cost, cost)
            return
        entry, outlet = self.add_vertex(), self.add_vertex()
        self.add_edge(entry, outlet, cost)
        for vertex in vertices:
            self.add_edge(vertex, entry, cost + 1)
            self.add_edge(outlet, vertex, cost + 1)

    def source_side(self) -> list[int]:
        """Saturate the network; then a vertex has a level of 0 or more if it is on the host's side."""
        while (levels := self._levels())[_ACCELERATOR] >= 0:
            self._push_along(levels)
        return levels

    def _levels(self) -> list[int]:
        """Return each vertex's distance from the host in the residual graph, or -1."""
        levels = [-1] * len(self._edges)
        levels[_HOST] = 0
        queue = deque([_HOST])
        while queue:
            tail = queue.popleft()
            for edge in self._edges[tail] if tail != _ACCELERATOR else ():
                if self._residual[edge] and levels[self._head[edge]] < 0:
                    levels[self._head[edge]] = levels[tail] + 1
                    queue.append(self._head[edge])
        return levels

    def _push_along(self, levels: list[int]) -> None:
        """Push a blocking flow along the level graph."""
        # Entering the sink from any level lets one pass serve paths of every length.
        head, residual = self._head, self._residual
        tried = [0] * len(self._edges)
        path: list[int] = []
        while True:
            tail = head[path[-1]] if path else _HOST
            if tail == _ACCELERATOR:
                flow = min(residual[edge] for edge in path)
                for edge in path:
                    residual[edge] -= flow
                    residual[edge ^ 1] += flow
                del path[next(at for at, edge in enumerate(path) if not residual[edge]) :]
            elif tried[tail] < len(self._edges[tail]):
                edge = self._edges[tail][tried[tail]]
                if residual[edge] and (head[edge] == _ACCELERATOR or levels[head[edge]] == levels[tail] + 1):
                    path.append(edge)
                else:
                    tried[tail] += 1
            elif path:
                tried[head[path.pop() ^ 1]] += 1
            else:
                return
