"""Capability queries: compile a subgraph for one device, and record the nodes that are refused."""

from __future__ import annotations

import logging
from collections import ChainMap, Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from onnx import NodeProto

from onnx_seam.backends.compiler import CompileResult
from onnx_seam.graph import protos
from onnx_seam.graph.editing import constants_to_weights, make_node_names_unique
from onnx_seam.graph.index import Graph
from onnx_seam.graph.slicing import Slicer
from onnx_seam.graph.storage.model import Model
from onnx_seam.graph.tensors import is_float
from onnx_seam.util.messages import Message, counted, join_shortened
from partitioner.planning.devices.profile import Rejection
from partitioner.planning.devices.support import OperatorSupport
from partitioner.planning.plan import is_copyable
from partitioner.precision.formats import INTEGER_TYPES

logger = logging.getLogger(__name__)

_Signature = tuple[str, str, tuple[bytes, ...]]  # a node's domain, op type and attributes
_Edge = tuple[int, int, int]  # the producer and the reader, by position in the pattern, and the input's slot


class CapabilityQuery:
    """Asks one device's compiler about one graph. What it refuses is recorded in `support`."""

    action, failure_kind = "compile", Rejection.COMPILE_FAILURE  # what a failure of `compile` means

    def __init__(self, support: OperatorSupport, device: str, is_optimized: bool = False) -> None:
        self.support, self.device, self._is_optimized = support, device, is_optimized
        self.compiler, self.subgraphs = support.profile.compilers[device], DeviceSubgraphs(support, device)
        self._pins = support.pins()
        self._precisions = dict(support.assignment(device, support.graph.live))  # as last compiled

    def compile(self, nodes: Iterable[int], *, keep: bool = False) -> CompileResult:
        """Compile the nodes as a model of their own. With `keep`, the session is kept for running it."""
        model = self.model(nodes)
        logger.info("%s: compiling %s", self.device, counted(len(model.proto.graph.node), "node"))
        result = self.compiler.compile(model, is_optimized=self._is_optimized, keep=keep)
        self.log_refused_ops(result)
        return result

    def model(self, nodes: Iterable[int]) -> Model:
        """Build the nodes' model, and remember their precisions, which are what a rejection rules out."""
        listed = list(nodes)
        self._precisions.update(self.support.assignment(self.device, listed))
        return self.subgraphs.model(listed)

    def unsupported_nodes(self, result: CompileResult) -> list[int]:
        """Return the nodes that the compiler left to the CPU, whole or in some step of their lowering."""
        lowering = self.support.lowering(self.device)
        recipe = self.support.precisions and self.support.precisions.recipe
        producers = self.support.graph.producer
        origins = ChainMap(producers, lowering.origins if lowering else {}, recipe.origins if recipe else {})
        # The conversions around a refused node are left with it, and are no fault of its neighbours.
        for known in (origins, recipe.conversions if recipe else {}):
            if found := {known[name] for name in result.cpu_nodes if name in known}:
                return sorted(found)
        return []

    def took_nothing(self, nodes: Iterable[int], result: CompileResult) -> bool:
        working = set(nodes) - self.support.graph.constant
        return bool(result.failure) or working <= set(self.unsupported_nodes(result))

    def log_refused_ops(self, result: CompileResult) -> None:
        """Log which ops a compile left to the CPU. The compiler logs its own failures."""
        if ops := Counter(self.support.graph.op_types[index] for index in self.unsupported_nodes(result)):
            listed = join_shortened(f"{op} ({count})" for op, count in ops.most_common())
            logger.info("%s: refused %s", self.device, listed)

    def may_run(self, index: int) -> bool:
        """Tell whether no pin, profile rule or earlier query keeps the node off the device."""
        is_pinned_elsewhere = self._pins.get(index, self.device) != self.device
        return not (is_pinned_elsewhere or self.support.rejection(self.device, index))

    def reject(self, index: int, reason: Message | None = None) -> None:
        """Keep a node out of its precision, or off the device. By default that is as it is unsupported."""
        reason = reason or self._unsupported_reason(index)
        self.support.refuse(self.device, index, reason, self._precisions.get(index))

    def reject_control_flow(self, nodes: Sequence[int]) -> bool:
        """Reject those of the nodes that have bodies, and that the compiler refuses alone. Tell if any were.

        A compiler may overlook what a body reads from outside, and then fail on the graph around it.
        """
        graph = self.support.graph
        with_bodies = [index for index in nodes if any(protos.bodies(graph.nodes[index]))]
        refused = [index for index in with_bodies if index in self.unsupported_nodes(self.compile([index]))]
        for index in refused:
            self.reject(index)
        return bool(refused)

    def needs_quantizing(self, index: int) -> bool:
        """Tell whether a node computes in floats, while the device takes only integers."""
        support = self.support
        is_quantized = index in support.grouped or self._precisions.get(index) in INTEGER_TYPES
        if is_quantized or is_copyable(support.graph, index):
            return False
        has_floats = any(is_float(support.types[name].dtype) for name in support.graph.writes[index])
        return has_floats and self.compiler.takes_only_integers

    def _unsupported_reason(self, index: int) -> Message:
        graph, types = self.support.graph, self.support.types
        is_static = all(types[name].is_static for name in (*graph.reads[index], *graph.writes[index]))
        kind = Rejection.UNSUPPORTED if is_static else Rejection.UNSUPPORTED_DYNAMIC
        op, precision = graph.nodes[index].op_type, self._precisions.get(index)
        return kind(compiler=self.compiler.name, op=f"{op} in {precision}" if precision else op)


class DeviceSubgraphs:
    """Slices nodes out of a graph in the form that a part for one device would give them."""

    def __init__(self, support: OperatorSupport, device: str) -> None:
        self._support, self._device, self._graph = support, device, support.graph
        self._slicer, self._live = Slicer(support.graph, support.types), set(support.graph.live)

    def with_qdq_and_constants(self, nodes: Iterable[int]) -> list[int]:
        """Return the nodes with what a part would carry for them: their Q/DQ and their weights' nodes."""
        graph, support = self._graph, self._support
        found = {member for index in nodes for member in support.groups.get(index, [index])}
        pending = list(found)
        for index in pending:
            for predecessor in graph.predecessors(index):
                if (
                    predecessor not in found
                    and is_copyable(graph, predecessor)
                    and not support.rejection(self._device, predecessor)
                ):
                    found.add(predecessor)
                    pending.append(predecessor)
        return sorted(found)

    def model(self, nodes: Iterable[int]) -> Model:
        """Build a model of these nodes, in the device's opset. Any that it has no form for are left out.

        Constant nodes come along. Whatever else the nodes read, and do not make, is an input.
        """
        graph, types, given = self._graph, self._support.types, set(nodes)
        producers = (predecessor for index in given for predecessor in graph.predecessors(index))
        inside = given | {index for index in producers if graph.nodes[index].op_type == "Constant"}
        inside = {index for index in inside if self._support.can_be_lowered(self._device, index)}
        order = sorted(inside)
        read = dict.fromkeys(name for index in order for name in graph.reads[index])
        inputs = [
            name for name in read if name not in graph.weights and graph.producer.get(name) not in inside
        ]
        made = (name for index in order for name in graph.writes[index])
        outputs = {name: types[name] for name in made if self._is_output(name, inside)}
        model = self._slicer.slice(graph.model.name, order, inputs, outputs, declares_sizes=True)
        model = self._support.lower(self._device, self._support.assignment(self._device, order), model)
        make_node_names_unique(model.proto)
        if self._support.profile[self._device].denies_constants:
            constants_to_weights(model.proto)
        return model

    def _is_output(self, name: str, inside: set[int]) -> bool:
        """Tell whether a tensor that is made inside the subgraph must be one of its outputs.

        Readers elsewhere have their own copies of a copyable node, so they need what it reads instead.
        """
        graph = self._graph
        readers = self._live.intersection(graph.readers.get(name, ()))
        if name in graph.outputs:
            return True
        if is_copyable(graph, graph.producer[name]):
            return bool(readers) and inside.isdisjoint(readers)
        indirect_readers = (
            successor for at in readers if is_copyable(graph, at) for successor in graph.successors(at)
        )
        return not inside.issuperset(readers.union(self._live.intersection(indirect_readers)))


class Pattern(NamedTuple):
    """The ops, attributes and wiring of a few nodes, for finding the same subgraph elsewhere in a graph."""

    signatures: tuple[_Signature, ...]
    edges: tuple[_Edge, ...]

    @classmethod
    def of(cls, graph: Graph, nodes: Sequence[int]) -> Pattern:
        """Return the pattern of these nodes, in this order."""
        position = {index: at for at, index in enumerate(nodes)}
        edges = (
            (position[graph.producer[name]], at, slot)
            for at, index in enumerate(nodes)
            for slot, name in enumerate(graph.nodes[index].input)
            if graph.producer.get(name) in position
        )
        return cls(tuple(signature_of(graph.nodes[index]) for index in nodes), tuple(edges))

    def occurrences(self, graph: Graph) -> Iterator[list[int]]:
        """Yield the nodes of each occurrence, in the pattern's order. A disconnected pattern has none."""
        for index in graph.live:
            if self._matches_node(graph, 0, index) and (found := self._complete_match(graph, {0: index})):
                yield [found[at] for at in range(len(self.signatures))]

    def _matches_node(self, graph: Graph, at: int, index: int) -> bool:
        node = graph.nodes[index]
        return node.op_type == self.signatures[at][1] and signature_of(node) == self.signatures[at]

    def _complete_match(self, graph: Graph, found: dict[int, int]) -> dict[int, int] | None:
        """Extend a partial match, from positions in the pattern to nodes, by backtracking."""
        for producer, reader, slot in self.edges:
            if producer in found and reader in found:
                if _input_producer(graph, found[reader], slot) != found[producer]:
                    return None
            elif producer in found or reader in found:
                at = reader if producer in found else producer
                neighbors = (
                    graph.successors(found[producer])
                    if producer in found
                    else graph.predecessors(found[reader])
                )
                candidates = (
                    index
                    for index in neighbors
                    if index not in found.values() and self._matches_node(graph, at, index)
                )
                return next(
                    filter(None, (self._complete_match(graph, found | {at: index}) for index in candidates)),
                    None,
                )
        return found if len(found) == len(self.signatures) else None


def _input_producer(graph: Graph, index: int, slot: int) -> int | None:
    names = graph.nodes[index].input
    return graph.producer.get(names[slot]) if slot < len(names) else None


def signature_of(node: NodeProto) -> _Signature:
    return node.domain, node.op_type, tuple(sorted(item.SerializeToString() for item in node.attribute))
