"""An index of a model's main graph, by integer node id in topological order."""

from __future__ import annotations

import heapq
import itertools
from collections import Counter
from collections.abc import Collection, Container, Iterable
from functools import cached_property
from typing import NamedTuple

from onnx import GraphProto, ModelProto, NodeProto, SparseTensorProto, TensorProto, ValueInfoProto

from onnx_seam.graph import protos
from onnx_seam.graph.ops import COPIES, SHAPE_OPS
from onnx_seam.graph.storage.model import Model
from onnx_seam.graph.tensors import Array, TensorSpec, Values
from onnx_seam.util.errors import SeamError
from onnx_seam.util.messages import command_line, did_you_mean, quoted

_IF_REMEDY = "\nAn If becomes its live branch if --value, --shape or --dim fixes what decides it."


class Graph:
    """A read-only index of a model's nodes and tensors. Creating one checks that the graph is valid.

    A node is an index into `nodes`, `reads` and `writes`. `producer` and `readers` map a tensor to nodes.
    What a node's bodies capture counts among its `reads`.
    """

    def __init__(self, model: Model) -> None:
        self.model = model
        proto = model.proto.graph
        self.functions = protos.function_table(model.proto)
        self.weights = weights_of(proto)
        self.inputs, self.defaults, self.outputs = interface_of(model.proto, self.weights)
        nodes = proto.node[:]
        self._index(nodes, list(map(protos.reads, nodes)))

    def _index(self, nodes: list[NodeProto], reads: list[tuple[str, ...]]) -> None:
        """Build and check the tables, sorting the nodes first if they are out of order."""
        self.nodes, self.reads = nodes, reads
        self.writes = [tuple(filter(None, node.output[:])) for node in nodes]
        producer = self.producer = {name: index for index, names in enumerate(self.writes) for name in names}
        given = self.weights.keys() | self.inputs.keys()
        if len(producer) < sum(map(len, self.writes)) or not given.isdisjoint(producer):
            ((name, _),) = Counter(itertools.chain(given, *self.writes)).most_common(1)
            raise self._invalid(f"tensor {name!r} is defined twice")
        for name in (*producer, *self.inputs, *self.weights):
            if not isinstance(name, str):
                raise self._invalid(f"the name {name!r} is not UTF-8 text")
        self.readers: dict[str, list[int]] = {}
        is_sorted = True
        for index, names in enumerate(reads):
            for name in names:
                if name in producer:
                    is_sorted &= producer[name] < index
                elif name not in given:
                    raise self._invalid(f"node {self.label(index)!r} reads {name!r}, which nothing makes")
                self.readers.setdefault(name, []).append(index)
        for name in self.outputs:
            if not self.has_tensor(name):
                raise self._invalid(f"nothing makes its output {name!r}")
        if not is_sorted:
            order = self._topological_order()
            self._index([nodes[index] for index in order], [reads[index] for index in order])

    def _topological_order(self) -> list[int]:
        """Return the order that is nearest to the file's own, or raise if there is a cycle."""
        in_degree = [sum(name in self.producer for name in names) for names in self.reads]
        ready = [index for index, count in enumerate(in_degree) if not count]
        order = []
        while ready:
            order.append(heapq.heappop(ready))
            for reader in self.successors(order[-1]):
                in_degree[reader] -= 1
                if not in_degree[reader]:
                    heapq.heappush(ready, reader)
        if len(order) < len(in_degree):
            path: dict[int, None] = {}
            index = next(index for index, count in enumerate(in_degree) if count)
            while index not in path:
                path[index] = None
                index = next(before for before in self.predecessors(index) if in_degree[before])
            cycle = list(path)[list(path).index(index) :]
            raise self._invalid(f"it has a cycle through the nodes {quoted(map(self.label, cycle[::-1]))}")
        return order

    def _invalid(self, cause: str) -> SeamError:
        return SeamError(f"{self.model.name} is not a valid model: {cause}", "Repair it, or export it again.")

    @property
    def all_inputs(self) -> dict[str, TensorSpec]:
        """The inputs that must be fed, and the defaults that may be."""
        return self.inputs | self.defaults

    def feeds_of(self, values: Values) -> Values:
        """Pick its inputs from among a run's values."""
        return {name: values[name] for name in self.all_inputs if name in values}

    def has_tensor(self, name: str) -> bool:
        return name in self.producer or name in self.weights or name in self.inputs

    def label(self, index: int) -> str:
        return protos.label(self.nodes[index])

    def predecessors(self, index: int) -> list[int]:
        return [self.producer[name] for name in self.reads[index] if name in self.producer]

    def successors(self, index: int) -> list[int]:
        return [reader for name in self.writes[index] for reader in self.readers.get(name, ())]

    def neighbors(self, *nodes: int) -> list[int]:
        return [other for index in nodes for other in (*self.predecessors(index), *self.successors(index))]

    def ancestors(self, tensors: Iterable[str], given: Container[str] = ()) -> list[int]:
        """Return, in order, the nodes needed to make the tensors when those in `given` are at hand."""
        found: set[int] = set()
        pending = list(tensors)
        while pending:
            name = pending.pop()
            index = self.producer.get(name)
            if index is not None and index not in found and name not in given:
                found.add(index)
                pending += self.reads[index]
        return sorted(found)

    def upstream_tensors(self, tensor: str, *, values_only: bool = False) -> set[str]:
        """Return a tensor and all that it is made from, or only those whose values count, not just sizes."""
        found, pending = set(), [tensor]
        for name in pending:
            if name not in found:
                found.add(name)
                node = self.producer_node(name)
                if node is not None and not (values_only and protos.is_op(node, *SHAPE_OPS)):
                    pending += self.reads[self.producer[name]]
        return found

    def downstream_tensors(self, tensors: Iterable[str], nodes: Iterable[int]) -> set[str]:
        """Return the tensors, and all that is made from them by these nodes, which are in run order."""
        found = set(tensors)
        for index in nodes:
            if not found.isdisjoint(self.reads[index]):
                found.update(self.writes[index])
        return found

    @cached_property
    def op_types(self) -> list[str]:
        """Each node's op. A search of this is several times quicker than one of the nodes themselves."""
        distinct: dict[str, str] = {}
        return [distinct.setdefault(op_type := node.op_type, op_type) for node in self.nodes]

    @cached_property
    def live(self) -> list[int]:
        """The nodes that contribute to an output."""
        return self.ancestors(self.outputs)

    @cached_property
    def constant(self) -> frozenset[int]:
        """Deterministic nodes that depend on weights alone, and so can be copied between parts."""
        found: set[int] = set()
        fixed = self.weights.keys() - self.defaults.keys()
        for index, names in enumerate(self.reads):
            if fixed.issuperset(names) and self.is_deterministic(index):
                found.add(index)
                fixed.update(self.writes[index])
        return frozenset(found)

    def is_deterministic(self, index: int) -> bool:
        """Tell whether a node, with all that runs inside it, surely gives the same result every time."""
        return all(
            not protos.is_random(node) and (_is_known_op(node) or protos.function_key(node) in self.functions)
            for node in protos.executed_nodes(self.nodes[index], self.functions)
        )

    def is_random(self, index: int) -> bool:
        """Tell whether a node, or any that runs inside it, may draw random numbers."""
        return any(map(protos.is_random, protos.executed_nodes(self.nodes[index], self.functions)))

    def is_constant(self, name: str) -> bool:
        """Tell whether a tensor depends only on weights that cannot be overridden."""
        if name in self.weights:
            return name not in self.defaults
        return self.producer.get(name) in self.constant

    @cached_property
    def declarations(self) -> dict[str, ValueInfoProto]:
        """What the file says of each tensor. Beyond the inputs, it may be stale."""
        proto = self.model.proto.graph
        return {value.name: value for value in (*proto.value_info, *proto.output, *proto.input)}

    def producer_node(self, name: str) -> NodeProto | None:
        """Return the node that produces a tensor, or None for an input or an initializer."""
        return self.nodes[self.producer[name]] if name in self.producer else None

    def reader_nodes(self, name: str) -> list[NodeProto]:
        return [self.nodes[index] for index in self.readers.get(name, ())]

    def stored_weight(self, name: str) -> TensorProto | SparseTensorProto | None:
        """Return a weight, whether it is an initializer or a Constant node."""
        node = self.producer_node(name)
        return self.weights.get(name) if node is None else protos.constant_tensor(node)

    def weight_shape(self, name: str) -> tuple[int, ...]:
        """Return the shape of a stored weight, or () for any other tensor."""
        weight = self.stored_weight(name)
        return () if weight is None else tuple(weight.dims)

    def origin(self, name: str, through: Container[str]) -> str:
        """Return the tensor that `name` comes from, going back along the first operand of these ops."""
        while (node := self.producer_node(name)) is not None and node.op_type in through and node.input:
            name = node.input[0]
        return name

    def array(self, name: str) -> Array | None:
        """Return a dense weight's values, as they are before any Cast."""
        tensor = self.stored_weight(self.origin(name, COPIES))
        return self.model.array(tensor) if isinstance(tensor, TensorProto) else None

    def weight_bytes(self, name: str) -> int:
        return protos.weight_bytes(self.weights[name])

    def held_bytes(self, index: int) -> int:
        """Return the size of the weights inside a node: a Constant's value, or those of its bodies."""
        return protos.held_bytes(self.nodes[index])

    def stored_bytes(self, holders: Iterable[int]) -> int:
        """Return the size of all the initializers, and of the weights that these nodes hold."""
        return sum(map(self.weight_bytes, self.weights)) + sum(map(self.held_bytes, holders))

    def bytes_needed_by(self, nodes: Collection[int]) -> int:
        """Return the size of the weights that the nodes read or hold, each counted once."""
        names = {name for index in nodes for name in self.reads[index] if name in self.weights}
        return sum(map(self.weight_bytes, names)) + sum(map(self.held_bytes, nodes))

    def unknown_name_error(self, name: str) -> SeamError:
        """Return the error for a name that is not in the main graph."""
        for index, node in enumerate(self.nodes):
            for body in protos.bodies(node):
                inner = list(protos.nested_nodes(body.node))
                if name in protos.defined_names(body) or any(name in (n.name, *n.output) for n in inner):
                    return SeamError(
                        f"{name!r} is inside a body of the {node.op_type} node {self.label(index)!r}",
                        f"A body stays with its node. Use one of that node's inputs "
                        f"({quoted(self.reads[index])}) or outputs ({quoted(self.writes[index])})."
                        + (_IF_REMEDY if node.op_type == "If" else ""),
                    )
        names = [*self.producer, *self.inputs, *(node.name for node in self.nodes)]
        return SeamError(
            f"no tensor or node named {name!r} in {self.model.name}",
            did_you_mean(name, names) + self.listing_hint(f"*{name[:6]}*"),
        )

    def listing_hint(self, pattern: str) -> str:
        """Return a sentence with the command that lists the names which match a pattern."""
        return f"To list names: {command_line('partition', 'inspect', self.model.name, '--find', pattern)}"


class Interface(NamedTuple):
    """A model's inputs and outputs. A default is an initializer that is also listed as an input."""

    inputs: dict[str, TensorSpec]  # that must be fed
    defaults: dict[str, TensorSpec]  # that may be
    outputs: dict[str, TensorSpec]


def interface_of(proto: ModelProto, weights: Container[str]) -> Interface:
    declared = {value.name: TensorSpec.from_proto(value.type) for value in proto.graph.input}
    # Before IR 4 every initializer had to be listed as an input, and none could be overridden.
    overridable = proto.ir_version >= 4
    return Interface(
        {name: spec for name, spec in declared.items() if name not in weights},
        {name: spec for name, spec in declared.items() if overridable and name in weights},
        {value.name: TensorSpec.from_proto(value.type) for value in proto.graph.output},
    )


def weights_of(proto: GraphProto) -> dict[str, TensorProto | SparseTensorProto]:
    """Return a graph's dense and sparse initializers by name."""
    weights: dict[str, TensorProto | SparseTensorProto] = {t.name: t for t in proto.initializer}
    weights.update((sparse.values.name, sparse) for sparse in proto.sparse_initializer)
    return weights


def data_dependent_tensors(graph: Graph) -> set[str]:
    """Return the tensors that depend on an input's values or on chance, and not just on sizes."""
    data = {*graph.all_inputs}
    for index, node in enumerate(graph.nodes):
        reads_data = not data.isdisjoint(graph.reads[index]) and not protos.is_op(node, *SHAPE_OPS)
        if reads_data or not graph.is_deterministic(index):
            data.update(graph.writes[index])
    return data


def _is_known_op(node: NodeProto) -> bool:
    """Tell whether an op's behaviour is known. A custom one may be random, or keep state."""
    if node.domain == "com.microsoft":
        return bool(node.op_type != "EPContext")  # which may stand for anything
    return protos.domain_of(node) in ("", "ai.onnx.ml") and protos.is_standard(node)
