"""Walk a graph node by node, into bodies and functions, collecting what is known of each tensor."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from onnx import FunctionProto, GraphProto, NodeProto, TensorProto, ValueInfoProto

from partitioner.common.errors import SeamError
from partitioner.model import protos
from partitioner.model.graph import Graph
from partitioner.model.tensors import TensorSpec, common_spec
from partitioner.runtime.backend import BackendChoice
from partitioner.runtime.registry import default_choice
from partitioner.shapes.doubts import without_doubts
from partitioner.shapes.libraries import Libraries, find_schema
from partitioner.shapes.rules import refine
from partitioner.shapes.site import Fact, Site
from partitioner.shapes.symbols import Symbols, public
from partitioner.shapes.values import constant_fact, evaluate

Types = dict[str, TensorSpec]
MAX_CALL_DEPTH = 64
_UNKNOWN = Fact()


class Inner(NamedTuple):
    """A node inside a body or a function, with the attributes that its caller gave it."""

    node: NodeProto
    facts: dict[str, Fact]  # of what it reads and makes


class Inferred(Types):
    """The main graph's types, and by each node's first output, what runs inside it."""

    inside: dict[str, list[Inner]]


def infer_types(
    graph: Graph, inputs: Mapping[str, TensorSpec] | None = None, choice: BackendChoice | None = None
) -> Inferred:
    """Type every tensor. Each fixed size and rank holds for every input."""
    walk = _Walk(graph, choice or default_choice())
    facts = _weight_facts(graph.model.proto.graph)
    for name, spec in {**graph.inputs, **graph.defaults, **(inputs or {})}.items():
        facts[name] = Fact(spec.map_dims(walk.symbols.named))
    walk.visit(graph.nodes, facts, graph.declarations, protos.opsets_of(graph.model.proto), 0)
    types = Inferred({name: fact.spec.map_dims(public) for name, fact in facts.items()})
    types.inside = walk.inside
    for name, declared in graph.declarations.items():
        if name in graph.producer and None in (types[name].shape or ()):
            labels = TensorSpec.from_proto(declared.type).map_dims(
                lambda s: s if isinstance(s, str) else None
            )
            types[name] = filled_from(types[name], labels)
    return types


def filled_from(spec: TensorSpec, other: TensorSpec) -> TensorSpec:
    """Fill in the unknown sizes of `spec` from another type of the same rank."""
    if spec.shape is None or other.shape is None or len(spec.shape) != len(other.shape):
        return spec
    pairs = zip(spec.shape, other.shape, strict=True)
    return spec._replace(shape=tuple(theirs if ours is None else ours for ours, theirs in pairs))


def _weight_facts(graph: GraphProto) -> dict[str, Fact]:
    facts = {tensor.name: constant_fact(tensor) for tensor in graph.initializer}
    for sparse in graph.sparse_initializer:
        facts[sparse.values.name] = Fact(TensorSpec(sparse.values.data_type, tuple(sparse.dims)))
    return facts


class _Walk:
    def __init__(self, graph: Graph, choice: BackendChoice) -> None:
        self.symbols = Symbols()
        self.inside: dict[str, list[Inner]] = {}
        self._visited: list[Inner] = []
        self._graph = graph
        self._libraries = Libraries(graph.model, choice)
        self._is_static = all(spec.is_static for spec in graph.inputs.values())

    def visit(
        self,
        nodes: Iterable[NodeProto],
        facts: dict[str, Fact],
        declared: Mapping[str, ValueInfoProto],
        opsets: dict[str, int],
        depth: int,
    ) -> None:
        if depth > MAX_CALL_DEPTH:
            raise SeamError(
                f"functions and bodies in {self._graph.model.name} nest more than {MAX_CALL_DEPTH} deep",
                "A function probably calls itself, which ONNX forbids. Export the model again.",
            )
        for node in nodes:
            for name, (spec, value, is_weight) in zip(
                node.output, self._outputs(node, facts, opsets, depth), strict=False
            ):
                if name in declared and spec.leaf.shape is None:
                    spec = self._with_declared(node, spec, TensorSpec.from_proto(declared[name].type), opsets)
                if name:
                    facts[name] = Fact(
                        spec if spec.is_static else spec.map_dims(self.symbols.named), value, is_weight
                    )
            for name in node.output:
                facts.setdefault(name, _UNKNOWN)
            facts.pop("", None)
            if depth:
                self._visited.append(
                    Inner(node, {n: facts[n] for n in (*node.input, *node.output) if n in facts})
                )
            elif self._visited:
                self.inside[next(filter(None, node.output), "")], self._visited = self._visited, []

    def _outputs(
        self, node: NodeProto, facts: dict[str, Fact], opsets: dict[str, int], depth: int
    ) -> list[Fact]:
        if (tensor := protos.constant_tensor(node)) is not None:
            return [constant_fact(tensor)]
        read = {name: facts.get(name, _UNKNOWN) for name in protos.reads(node)}
        operands = [read.get(name, _UNKNOWN) for name in node.input]
        if self._graph.functions and (function := self._graph.functions.get(protos.function_key(node))):
            return self._call(node, function, operands, opsets, depth + 1)
        is_standard = not protos.domain_of(node)
        if is_standard and node.op_type in ("If", "Loop") and operands and any(protos.bodies(node)):
            control = self._if if node.op_type == "If" else self._loop
            return control(node, operands, read, opsets, depth + 1)
        results = list(map(Fact, self._libraries.output_types(node, read, opsets)))
        if is_standard and results:
            site = Site(node, operands, self.symbols)
            first, *others = (without_doubts(site, fact.spec) for fact in results)
            first = refine(site, first)
            results = [Fact(first, evaluate(site, first)), *map(Fact, others)]
        for body in protos.bodies(node):  # only to learn what is inside
            self._body(body, _body_inputs(node, operands), read, opsets, depth + 1)
        return results

    def _with_declared(
        self, node: NodeProto, spec: TensorSpec, declared: TensorSpec, opsets: dict[str, int]
    ) -> TensorSpec:
        """Use the file's word for a missing dtype, and for the shape behind an op that onnx does not know."""
        domain = protos.domain_of(node)
        is_known = find_schema(node.op_type, domain, opsets.get(domain, 0)) is not None
        if is_known or protos.function_key(node) in self._graph.functions or not declared.is_typed:
            return spec if spec.is_typed else declared.without_shape()
        if declared.is_static and not self._is_static:
            declared = declared.map_dims(lambda _: None)  # written before the inputs were made dynamic
        return spec._replace(shape=declared.shape) if spec.is_typed and spec.inner is None else declared

    def _body(
        self,
        body: GraphProto,
        given: Sequence[Fact],
        outer: dict[str, Fact],
        opsets: dict[str, int],
        depth: int,
    ) -> list[Fact]:
        own = _weight_facts(body) | dict(zip((value.name for value in body.input), given, strict=False))
        facts = outer | own
        self.visit(body.node, facts, {v.name: v for v in (*body.value_info, *body.output)}, opsets, depth)
        return [facts.get(value.name, _UNKNOWN) for value in body.output]

    def _if(
        self,
        node: NodeProto,
        operands: list[Fact],
        outer: dict[str, Fact],
        opsets: dict[str, int],
        depth: int,
    ) -> list[Fact]:
        then, otherwise = (
            self._body(protos.attribute(node, name, GraphProto()), (), outer, opsets, depth)
            for name in ("then_branch", "else_branch")
        )
        condition = operands[0]
        if condition.value is not None and condition.is_concrete and condition.value.size == 1:
            return then if condition.value.item() else otherwise
        return [Fact(common_spec(a.spec, b.spec)) for a, b in zip(then, otherwise, strict=False)]

    def _loop(
        self,
        node: NodeProto,
        operands: list[Fact],
        outer: dict[str, Fact],
        opsets: dict[str, int],
        depth: int,
    ) -> list[Fact]:
        """Widen the carried types until one more round would change none of them."""
        body = next(protos.bodies(node))
        counters = [
            Fact(TensorSpec(dtype, TensorSpec.from_proto(value.type).shape))
            for dtype, value in zip((TensorProto.INT64, TensorProto.BOOL), body.input, strict=False)
        ]
        carried = [fact.spec for fact in operands[2:]]
        while True:
            given = [Fact(spec.map_dims(self.symbols.named)) for spec in carried]
            results = [fact.spec for fact in self._body(body, counters + given, outer, opsets, depth)[1:]]
            widened = [common_spec(old, new) for old, new in zip(carried, results, strict=False)]
            if widened == carried:
                break
            carried = widened
        # After no rounds at all, onnxruntime makes up a scan output's other sizes, so only its rank holds.
        trips = operands[0].value.item() if operands[0].is_concrete and operands[0].value is not None else 0
        certain = trips > 0 and (len(operands) < 2 or not node.input[1] or _is_true(operands[1]))
        scans = [spec if certain else spec.map_dims(lambda _: None) for spec in results[len(carried) :]]
        stacked = [s if s.shape is None else s._replace(shape=(None, *s.shape)) for s in scans]
        return list(map(Fact, carried + stacked))

    def _call(
        self,
        call: NodeProto,
        function: FunctionProto,
        operands: list[Fact],
        opsets: dict[str, int],
        depth: int,
    ) -> list[Fact]:
        facts = {
            name: fact
            for name, fact, actual in zip(function.input, operands, call.input, strict=False)
            if actual
        }
        nodes = [protos.copied(node) for node in function.node]
        protos.rename_reads(nodes, {name: "" for name in function.input if name not in facts})
        given = {item.name: item for item in (*function.attribute_proto, *call.attribute)}
        for node in protos.nested(nodes):
            for position, item in reversed(list(enumerate(node.attribute))):
                if item.ref_attr_name in given:
                    name = item.name
                    item.CopyFrom(given[item.ref_attr_name])
                    item.name = name
                elif item.ref_attr_name:
                    del node.attribute[position]
        declared = {value.name: value for value in function.value_info}
        self.visit(nodes, facts, declared, opsets | protos.opsets_of(function), depth)
        return [facts.get(name, _UNKNOWN) for name in function.output]


def _body_inputs(node: NodeProto, operands: list[Fact]) -> list[Fact]:
    """A Scan's body gets a slice of each scanned input, and a SequenceMap's an element of each sequence."""
    specs = [fact.spec.inner or fact.spec for fact in operands]
    scanned = protos.attribute(node, "num_scan_inputs", 0)
    axes = protos.attribute(node, "scan_input_axes", [0] * scanned)
    for position, axis in enumerate(axes[: len(specs)], max(0, len(specs) - scanned)):
        if shape := specs[position].shape:
            kept = (size for at, size in enumerate(shape) if at != axis % len(shape))
            specs[position] = specs[position]._replace(shape=tuple(kept))
    return list(map(Fact, specs))


def _is_true(fact: Fact) -> bool:
    return fact.value is not None and fact.is_concrete and bool(fact.value.all())
