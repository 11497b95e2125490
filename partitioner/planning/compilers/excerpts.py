"""Any nodes of a graph as a model of their own, to try on a device."""

from __future__ import annotations

from collections.abc import Iterable

from partitioner.model import protos
from partitioner.model.slicing import Slicer
from partitioner.model.storage.stored import Model
from partitioner.planning.devices.support import Support
from partitioner.planning.plan import is_copyable


class Excerpts:
    def __init__(self, support: Support, device: str) -> None:
        self._support, self._device, self._graph = support, device, support.graph
        self._slicer, self._live = Slicer(support.graph, support.types), set(support.graph.live)

    def prepared(self, nodes: Iterable[int]) -> list[int]:
        """Add what a part would carry for them: their quantisation, and what prepares their weights."""
        graph, support = self._graph, self._support
        found = {member for index in nodes for member in support.groups.get(index, [index])}
        pending = list(found)
        for index in pending:
            for before in graph.predecessors(index):
                if (
                    before not in found
                    and is_copyable(graph, before)
                    and not support.rejection(self._device, before)
                ):
                    found.add(before)
                    pending.append(before)
        return sorted(found)

    def model(self, nodes: Iterable[int]) -> Model:
        """Constant nodes come along. Whatever else the nodes read, and do not make, is an input."""
        graph, types, given = self._graph, self._support.types, set(nodes)
        held = (before for index in given for before in graph.predecessors(index))
        inside = given | {index for index in held if graph.nodes[index].op_type == "Constant"}
        order = sorted(inside)
        read = dict.fromkeys(name for index in order for name in graph.reads[index])
        inputs = [
            name for name in read if name not in graph.weights and graph.producer.get(name) not in inside
        ]
        made = (name for index in order for name in graph.writes[index])
        outputs = {name: types[name] for name in made if self._leaves(name, inside)}
        model = self._slicer.slice(graph.model.name, order, inputs, outputs, declares_sizes=True)
        protos.make_node_names_unique(model.proto)
        if self._support.profile[self._device].denies_constants:
            protos.constants_to_weights(model.proto)
        return model

    def _leaves(self, name: str, inside: set[int]) -> bool:
        """Readers elsewhere have their own copies of a copyable node, so they need what it reads instead."""
        graph = self._graph
        readers = self._live.intersection(graph.readers.get(name, ()))
        if name in graph.outputs:
            return True
        if is_copyable(graph, graph.producer[name]):
            return bool(readers) and inside.isdisjoint(readers)
        through = (after for at in readers if is_copyable(graph, at) for after in graph.successors(at))
        return not inside.issuperset(readers.union(self._live.intersection(through)))
