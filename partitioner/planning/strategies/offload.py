"""Keep on an accelerator only the work that pays for its transfers: one minimum s-t cut."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable

from partitioner.planning.devices.profile import Device
from partitioner.planning.strategies.units import Units

_HOST, _ACCELERATOR = 0, 1
_TICKS = 10**12  # whole numbers keep the flow exact


def unprofitable(units: Units, device: Device, crossing: Callable[[str], int]) -> list[int]:
    """Return the device's units that the fallback should run instead. A tie stays on the device."""
    profile, graph = units.support.profile, units.graph
    network = _Network()
    vertex = [_HOST] * len(units.items)
    for at, unit in enumerate(units.items):
        if unit.device != device.name:
            continue
        if not units.can_move(unit, profile.fallback.name):
            vertex[at] = _ACCELERATOR
            continue
        vertex[at] = network.add_vertex()
        op_type = graph.nodes[unit.own[0]].op_type
        there, here = device.time(op_type), profile.fallback.time(op_type)
        if there is not None and here is not None:
            network.add_edge(_HOST, vertex[at], round((there - here) * _TICKS))
            network.add_edge(vertex[at], _ACCELERATOR, round((here - there) * _TICKS))
    for name in dict.fromkeys([*units.readers, *graph.outputs]):
        touching = {vertex[at] for at in units.readers.get(name, ())}
        touching.add(vertex[units.maker[name]] if name in units.maker else _HOST)
        touching.update([_HOST] if name in graph.outputs else [])
        if len(touching) > 1 and (profile.time_per_tensor or profile.time_per_mb):
            time = profile.transfer_time(crossing(name))
            network.charge_once_if_split(sorted(touching), round(time * _TICKS))
    host_side = network.source_side()
    return [at for at, own in enumerate(vertex) if own > _ACCELERATOR and host_side[own] >= 0]


class _Network:
    """Dinic's maximum flow from _HOST to _ACCELERATOR, on Python's unbounded integers."""

    def __init__(self) -> None:
        self._edges: list[list[int]] = [[], []]
        self._head: list[int] = []  # edge e ^ 1 is the reverse of edge e
        self._room: list[int] = []

    def add_vertex(self) -> int:
        self._edges.append([])
        return len(self._edges) - 1

    def add_edge(self, tail: int, head: int, capacity: int, back: int = 0) -> None:
        if capacity > 0:
            self._edges[tail].append(len(self._head))
            self._edges[head].append(len(self._head) + 1)
            self._head += [head, tail]
            self._room += [capacity, back]

    def charge_once_if_split(self, vertices: list[int], cost: int) -> None:
        if len(vertices) == 2:
            self.add_edge(vertices[0], vertices[1], cost, cost)
            return
        entry, way_out = self.add_vertex(), self.add_vertex()
        self.add_edge(entry, way_out, cost)
        for vertex in vertices:
            self.add_edge(vertex, entry, cost + 1)
            self.add_edge(way_out, vertex, cost + 1)

    def source_side(self) -> list[int]:
        """Saturate the network; then a vertex has a level of 0 or more if it is on the host's side."""
        while (levels := self._levels())[_ACCELERATOR] >= 0:
            self._push_along(levels)
        return levels

    def _levels(self) -> list[int]:
        levels = [-1] * len(self._edges)
        levels[_HOST] = 0
        queue = deque([_HOST])
        while queue:
            tail = queue.popleft()
            for edge in self._edges[tail] if tail != _ACCELERATOR else ():
                if self._room[edge] and levels[self._head[edge]] < 0:
                    levels[self._head[edge]] = levels[tail] + 1
                    queue.append(self._head[edge])
        return levels

    def _push_along(self, levels: list[int]) -> None:
        # Entering the sink from any level lets one pass serve paths of every length.
        head, room = self._head, self._room
        tried = [0] * len(self._edges)
        path: list[int] = []
        while True:
            tail = head[path[-1]] if path else _HOST
            if tail == _ACCELERATOR:
                flow = min(room[edge] for edge in path)
                for edge in path:
                    room[edge] -= flow
                    room[edge ^ 1] += flow
                del path[next(at for at, edge in enumerate(path) if not room[edge]) :]
            elif tried[tail] < len(self._edges[tail]):
                edge = self._edges[tail][tried[tail]]
                if room[edge] and (head[edge] == _ACCELERATOR or levels[head[edge]] == levels[tail] + 1):
                    path.append(edge)
                else:
                    tried[tail] += 1
            elif path:
                tried[head[path.pop() ^ 1]] += 1
            else:
                return
