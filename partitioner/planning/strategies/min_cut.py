"""Find the units that a device runs too slowly to pay for their transfers, by one minimum s-t cut."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable

from partitioner.planning.devices.profile import Device
from partitioner.planning.strategies.units import Units

_HOST, _ACCELERATOR = 0, 1
_TIME_SCALE = 10**12  # whole numbers keep the flow exact


def unprofitable_units(units: Units, device: Device, bytes_of: Callable[[str], int]) -> list[int]:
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
            time = profile.transfer_time(bytes_of(name))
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
