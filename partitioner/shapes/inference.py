"""Walk a graph node by node, into bodies and functions, collecting what is known of each tensor."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import NamedTuple

from onnx import FunctionProto, GraphProto, NodeProto, TensorProto, ValueInfoProto

from partitioner.common.errors import SeamError
from partitioner.model import protos
from partitioner.model.graph import Graph
from partitioner.model.tensors import Array, TensorSpec, common_spec, filled_from
from partitioner.runtime.backend import BackendChoice
from partitioner.runtime.registry import default_choice
from partitioner.shapes.constraints import implied_type
from partitioner.shapes.doubts import without_doubts
from partitioner.shapes.libraries import Libraries, schema_of
from partitioner.shapes.loops import Nest, body_inputs, loop_outputs, mapped
from partitioner.shapes.repeats import Repeats, signature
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
    known: dict[str, Array]  # the values of small tensors that are the same in every run


def infer_types(
    graph: Graph, inputs: Mapping[str, TensorSpec] | None = None, choice: BackendChoice | None = None
) -> Inferred:
    """Type every tensor. Each fixed size and rank holds for every input."""
    walk = _Walk(graph, choice or default_choice())
    facts = _weight_facts(graph.model.proto.graph)
    for name, spec in {**graph.inputs, **graph.defaults, **(inputs or {})}.items():
        facts[name] = Fact(spec.map_dims(walk.symbols.named))
    walk.visit(graph.nodes, facts, graph.declarations, protos.opsets_of(graph.model.proto), 0)
    published = cache(lambda spec: spec.map_dims(public))
    types = Inferred({name: published(fact.spec) for name, fact in facts.items()})
    types.inside = walk.inside
    types.known = {
        name: fact.value for name, fact in facts.items() if fact.value is not None and fact.is_concrete
    }
    for name, declared in graph.declarations.items():  # the file may name sizes that have no name yet
        if name in graph.producer and None in (types[name].shape or ()):
            labels = TensorSpec.from_proto(declared.type).map_dims(
                lambda s: s if isinstance(s, str) else None
            )
            types[name] = filled_from(types[name], labels)
    return types


def _weight_facts(graph: GraphProto) -> dict[str, Fact]:
    facts = {tensor.name: constant_fact(tensor) for tensor in graph.initializer}
    for sparse in graph.sparse_initializer:
        facts[sparse.values.name] = Fact(TensorSpec(sparse.values.data_type, tuple(sparse.dims)))
    return facts


class _Walk:
    def __init__(self, graph: Graph, choice: BackendChoice) -> None:
        self.symbols = Symbols()
        self.inside: dict[str, list[Inner]] = {}
        self._visited: list[Inner] = []  # inside the main graph's current node
        self._nest: Nest | None = None
        self._repeats = Repeats()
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
        """Add what the nodes make to `facts`. `depth` counts the bodies and functions around them."""
        if depth > MAX_CALL_DEPTH:
            raise SeamError(
                f"functions and bodies in {self._graph.model.name} nest more than {MAX_CALL_DEPTH} deep",
                "A function probably calls itself, which ONNX forbids. Export the model again.",
            )
        shared, known = self._repeats.shared, self._repeats.results_under(opsets)
        facts.update({name: shared(fact) for name, fact in facts.items()})
        for node in nodes:
            names = node.output[:]
            key = signature(node, names, facts)
            if (results := known.get(key)) is None:
                results = list(map(shared, self._outputs(node, facts, opsets, depth)))
                results += [_UNKNOWN] * (len(names) - len(results))
                if not self._has_inner_nodes(node):
                    known[key] = results
            for name, fact in zip(names, results, strict=False):
                if name and (fact.spec.shape is None or None in fact.spec.shape):
                    facts[name] = shared(self._completed(node, fact, declared.get(name), opsets))
                elif name:
                    facts[name] = fact
            if depth:
                self._visited.append(
                    Inner(node, {n: facts[n] for n in (*node.input, *node.output) if n in facts})
                )
            elif self._visited:
                self.inside[protos.first_output(node)], self._visited = self._visited, []

    def _has_inner_nodes(self, node: NodeProto) -> bool:
        return protos.function_key(node) in self._graph.functions or any(protos.bodies(node))

    def _completed(
        self, node: NodeProto, fact: Fact, declared: ValueInfoProto | None, opsets: dict[str, int]
    ) -> Fact:
        """Give each unknown size a symbol. It may depend on data, so no two nodes share one."""
        spec = fact.spec
        if declared is not None and spec.leaf.shape is None:
            spec = self._with_declared(node, spec, TensorSpec.from_proto(declared.type), opsets)
        return Fact(spec.map_dims(self.symbols.named), fact.value, fact.is_weight)

    def _outputs(
        self, node: NodeProto, facts: dict[str, Fact], opsets: dict[str, int], depth: int
    ) -> list[Fact]:
        if (tensor := protos.constant_tensor(node)) is not None:
            return [constant_fact(tensor)]
        read = {name: facts.get(name, _UNKNOWN) for name in protos.reads(node)}
        operands = [read.get(name, _UNKNOWN) for name in node.input]
        if self._graph.functions and (function := self._graph.functions.get(protos.function_key(node))):
            return self._call(node, function, operands, opsets, depth + 1)
        if protos.is_op(node, "If", "Loop") and operands and any(protos.bodies(node)):
            control = self._if if node.op_type == "If" else self._loop
            return control(node, operands, read, opsets, depth + 1)
        for body in protos.bodies(node):  # only SequenceMap needs its results; the rest fills `inside`
            specs = body_inputs(Site(node, operands, self.symbols))
            given = [Fact(spec.map_dims(self.symbols.named)) for spec in specs]
            made = self._body(body, given, read, opsets, depth + 1)
            if protos.is_op(node, "SequenceMap"):
                return list(map(mapped, made))
        results = []
        for position, inferred in enumerate(self._libraries.output_types(node, read, opsets)):
            site = Site(node, operands, self.symbols, position)
            spec = refine(site, without_doubts(site, inferred))
            value = evaluate(site, spec)
            if not spec.is_typed and not all(fact.spec.is_typed for fact in read.values()):
                schema = schema_of(node, opsets)
                spec = spec if schema is None else implied_type(site, schema)
            results.append(Fact(spec, value))
        return results

    def _with_declared(
        self, node: NodeProto, spec: TensorSpec, declared: TensorSpec, opsets: dict[str, int]
    ) -> TensorSpec:
        """Use the file's word for a missing dtype, and for the shape behind an op that onnx does not know."""
        is_known = schema_of(node, opsets) is not None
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
        site = Site(node, operands, self.symbols)
        if self._nest is not None:
            return self._round(site, self._nest, outer, opsets, depth)
        self._nest, visited = Nest(), len(self._visited)
        while not self._nest.is_settled:
            del self._visited[visited:]
            self._nest.start_pass()
            results = self._round(site, self._nest, outer, opsets, depth)
        self._nest = None
        return results

    def _round(
        self, site: Site, nest: Nest, outer: dict[str, Fact], opsets: dict[str, int], depth: int
    ) -> list[Fact]:
        body = next(protos.bodies(site.node))
        counters = [
            Fact(TensorSpec(dtype, TensorSpec.from_proto(value.type).shape))
            for dtype, value in zip((TensorProto.INT64, TensorProto.BOOL), body.input, strict=False)
        ]
        number, carried = nest.enter([fact.spec for fact in site.operands[2:]])
        given = [Fact(spec.map_dims(self.symbols.named)) for spec in carried]
        results = [fact.spec for fact in self._body(body, counters + given, outer, opsets, depth)[1:]]
        return list(map(Fact, loop_outputs(site, nest.leave(number, results), results[len(carried) :])))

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
