"""The load of units, in bytes or in compute, where a weight that several of them share counts once."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cache

from onnx import NodeProto, TensorProto

from onnx_seam.graph import protos
from onnx_seam.graph.storage.contexts import ContextIndex, context_nodes, embedded_bytes, is_context
from onnx_seam.graph.storage.model import is_on_disk
from onnx_seam.graph.tensors import stored_bytes
from partitioner.planning.strategies.units import Unit, Units

Load = dict[Hashable, int]  # the size of each thing that a unit needs: a node, a weight, a function


def total(loads: Iterable[Load]) -> int:
    """Return what the units weigh together."""
    together: Load = {}
    for load in loads:
        together |= load
    return sum(together.values())


def each(loads: Iterable[Load]) -> list[int]:
    """Return what each unit weighs alone."""
    return list(map(sum, map(dict.values, loads)))


def disk_loads(units: Units) -> list[Load]:
    """Return each unit's bytes on disk: its nodes, weights and functions, but not its boundary's types."""
    graph, contexts = units.graph, ContextIndex(units.graph.model)
    has_contexts = bool(context_nodes(graph.model.proto))

    @cache
    def weight_bytes(name: str) -> int:
        weight = graph.weights[name]
        return weight.ByteSize() + (_extra_bytes(weight) if isinstance(weight, TensorProto) else 0)

    def load(unit: Unit) -> Load:
        nodes = unit.nodes + unit.copies
        sizes: Load = {}
        for index in nodes:
            sizes[index] = _node_bytes(graph.nodes[index])
        for name in unit.weights:
            sizes[name] = weight_bytes(name)
        for node in filter(is_context, (graph.nodes[index] for index in unit.nodes)) if has_contexts else ():
            if main := contexts.main_of(node):
                sizes[("context", *main.output)] = contexts.binary_bytes(main)
        if graph.functions:
            called = protos.called_functions((graph.nodes[index] for index in nodes), graph.functions)
            sizes.update((key, sum(map(_node_bytes, function.node))) for key, function in called.items())
        return sizes

    loads = list(map(load, units.items))
    for name in graph.outputs:
        if name in graph.weights and name not in graph.readers:  # the last part gives it out
            loads[-1][name] = weight_bytes(name)
    return loads


def compute_loads(units: Units, compute: Callable[[int], int]) -> list[Load]:
    """Return each unit's compute, and at least 1."""
    return [{unit.nodes[0]: 1 + sum(map(compute, unit.nodes))} for unit in units.items]


def _node_bytes(node: NodeProto) -> int:
    """Return a node's bytes, with any tensors of its attributes that are on disk."""
    if not node.attribute:
        return int(node.ByteSize())
    if is_context(node):  # its binary counts apart, as other nodes may share it
        return int(node.ByteSize()) - embedded_bytes(node)
    return int(node.ByteSize()) + sum(map(_extra_bytes, protos.node_tensors(node)))


def _extra_bytes(tensor: TensorProto) -> int:
    """Return what a tensor on disk adds to its message: its data, less the reference to it."""
    if not is_on_disk(tensor):
        return 0
    return stored_bytes(tensor) - sum(entry.ByteSize() + 2 for entry in tensor.external_data)


class RunningLoad:
    """Adds up the loads of consecutive units, counting once an item that several of them share."""

    def __init__(self, loads: Sequence[Load]) -> None:
        self._count = len(loads)
        self._enter: dict[int, list[tuple[int, int]]] = {}  # by position: (previous user, size)
        self._leave: dict[int, list[tuple[int, int]]] = {}  # by position: (next user, size)
        self._unshared = each(loads)
        # For evenness, `running` counts a shared item again wherever it was not used just before.
        steps, near = list(self._unshared), max(4, len(loads) // 50)
        self.heaviest, self.total = max(steps), sum(steps)
        last_user: dict[Hashable, int] = {}
        for position, load in enumerate(loads):
            for key in load:
                if key in last_user:
                    user, size = last_user[key], load[key]
                    self._enter.setdefault(position, []).append((user, size))
                    self._leave.setdefault(user, []).append((position, size))
                    self.total -= size
                    steps[position] -= size if user >= position - near else 0
                last_user[key] = position
        self.running = [0, *itertools.accumulate(steps)]

    def _added(self, position: int, start: int) -> int:
        """Return what the unit at `position` adds to a run that begins at `start`."""
        added = self._unshared[position]
        for user, size in self._enter.get(position, ()):
            if user >= start:
                added -= size
        return added

    def furthest_ends(self, cap: float) -> list[int]:
        """For each start, return the furthest end within the cap. One unit alone always fits."""
        ends, end, weight = [], 0, 0
        for start, alone in enumerate(self._unshared):
            while end < self._count:
                added = self._added(end, start) if end in self._enter else self._unshared[end]
                if weight + added > cap and end > start:
                    break
                weight, end = weight + added, end + 1
            ends.append(end)
            weight -= alone
            for user, size in self._leave.get(start, ()):
                if user < end:
                    weight += size
        return ends

    def fits(self, cap: float, parts: int, latest: list[int]) -> bool:
        """Tell whether so many parts are enough, if each is filled up to the cap or to its limit."""
        if cap * parts < self.total:
            return False
        start, weight = 0, 0
        for position, alone in enumerate(self._unshared):
            weight += self._added(position, start) if position in self._enter else alone
            if (weight > cap or position >= latest[start]) and position > start:
                start, weight, parts = position, alone, parts - 1
        return parts >= 1


def latest_ends(sizes: Sequence[Load], cap: float) -> list[int]:
    """For each start, return the furthest end at which a part is within the cap."""
    return RunningLoad(sizes).furthest_ends(cap)
