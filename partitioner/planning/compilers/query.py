"""Put questions about one graph to one device's compiler, and note what it refuses."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from onnx import NodeProto

from onnx_seam.backends.compiler import CompileResult
from onnx_seam.graph.editing import constants_to_weights, make_node_names_unique
from onnx_seam.graph.index import Graph
from onnx_seam.graph.slicing import Slicer
from onnx_seam.graph.storage.model import Model
from onnx_seam.util.messages import Message
from partitioner.planning.devices.profile import Rejection
from partitioner.planning.devices.support import Support
from partitioner.planning.plan import is_copyable

_Kind = tuple[str, str, tuple[bytes, ...]]
_Wire = tuple[int, int, int]  # the maker and the reader, by position in the pattern, and the reader's operand


class CapabilityQuery:
    def __init__(self, support: Support, device: str, is_optimized: bool = False) -> None:
        self.support, self.device, self._is_optimized = support, device, is_optimized
        self.compiler, self.excerpts = support.profile.compilers[device], DeviceSubgraphs(support, device)
        self._pins = support.pins()

    def ask(self, nodes: Iterable[int]) -> CompileResult:
        return self.compiler.ask(self.excerpts.model(nodes), is_optimized=self._is_optimized)

    def may_run(self, index: int) -> bool:
        """As far as is known yet."""
        return self._pins.get(index, self.device) == self.device and not self.support.rejection(
            self.device, index
        )

    def left_in(self, answer: CompileResult) -> list[int]:
        producer = self.support.graph.producer
        return sorted(producer[name] for name in answer.left if name in producer)

    def refuse(self, index: int, reason: Message | None = None) -> None:
        self.support.refused[self.device][index] = reason or self._not_taken(index)

    def _not_taken(self, index: int) -> Message:
        graph, types = self.support.graph, self.support.types
        if all(types[name].is_static for name in (*graph.reads[index], *graph.writes[index])):
            return Rejection.NOT_TAKEN(compiler=self.compiler.name, op=graph.nodes[index].op_type)
        return Rejection.NOT_TAKEN_DYNAMIC(compiler=self.compiler.name, op=graph.nodes[index].op_type)


class DeviceSubgraphs:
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
        make_node_names_unique(model.proto)
        if self._support.profile[self._device].denies_constants:
            constants_to_weights(model.proto)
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


class Pattern(NamedTuple):
    kinds: tuple[_Kind, ...]
    wires: tuple[_Wire, ...]

    @classmethod
    def of(cls, graph: Graph, nodes: Sequence[int]) -> Pattern:
        position = {index: at for at, index in enumerate(nodes)}
        wires = (
            (position[graph.producer[name]], at, operand)
            for at, index in enumerate(nodes)
            for operand, name in enumerate(graph.nodes[index].input)
            if graph.producer.get(name) in position
        )
        return cls(tuple(_kind(graph.nodes[index]) for index in nodes), tuple(wires))

    def repeats(self, graph: Graph) -> Iterator[list[int]]:
        """Yield the nodes of each, in the pattern's order. One that is not connected has none."""
        for index in graph.live:
            if self._fits(graph, 0, index) and (found := self._completed(graph, {0: index})):
                yield [found[at] for at in range(len(self.kinds))]

    def _fits(self, graph: Graph, at: int, index: int) -> bool:
        node = graph.nodes[index]
        return node.op_type == self.kinds[at][1] and _kind(node) == self.kinds[at]

    def _completed(self, graph: Graph, found: dict[int, int]) -> dict[int, int] | None:
        for maker, reader, operand in self.wires:
            if maker in found and reader in found:
                if _maker_of(graph, found[reader], operand) != found[maker]:
                    return None
            elif maker in found or reader in found:
                at = reader if maker in found else maker
                near = graph.successors(found[maker]) if maker in found else graph.predecessors(found[reader])
                free = (
                    index for index in near if index not in found.values() and self._fits(graph, at, index)
                )
                return next(
                    filter(None, (self._completed(graph, found | {at: index}) for index in free)), None
                )
        return found if len(found) == len(self.kinds) else None


def _maker_of(graph: Graph, index: int, operand: int) -> int | None:
    names = graph.nodes[index].input
    return graph.producer.get(names[operand]) if operand < len(names) else None


def _kind(node: NodeProto) -> _Kind:
    return node.domain, node.op_type, tuple(sorted(item.SerializeToString() for item in node.attribute))
