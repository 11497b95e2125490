"""Walk a graph node by node, into bodies and functions, collecting what is known of each tensor."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import NamedTuple

from onnx import FunctionProto, GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto

from onnx_seam.backends.base import BackendChoice
from onnx_seam.backends.registry import default_choice
from onnx_seam.graph import protos
from onnx_seam.graph.editing import rename_reads
from onnx_seam.graph.index import Graph
from onnx_seam.graph.tensors import HALF_TYPES, Array, TensorSpec, common_spec, filled_from
from onnx_seam.shapes.context import InferenceContext, Repeats, TensorInfo, signature
from onnx_seam.shapes.data_propagation import constant_fact, propagate_data
from onnx_seam.shapes.op_schemas import Libraries, implied_type, schema_of
from onnx_seam.shapes.ort_overrides import with_ort_overrides
from onnx_seam.shapes.rules import refine
from onnx_seam.shapes.symbols import Symbols, public
from onnx_seam.util.errors import SeamError

Types = dict[str, TensorSpec]
MAX_CALL_DEPTH = 64
_UNKNOWN = TensorInfo()


class Inner(NamedTuple):
    """A node inside a body or a function, with the attributes that its caller gave it."""

    node: NodeProto
    facts: dict[str, TensorInfo]  # of what it reads and makes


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
        facts[name] = TensorInfo(spec.map_dims(walk.symbols.named))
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


def _weight_facts(graph: GraphProto) -> dict[str, TensorInfo]:
    facts = {tensor.name: constant_fact(tensor) for tensor in graph.initializer}
    for sparse in graph.sparse_initializer:
        facts[sparse.values.name] = TensorInfo(TensorSpec(sparse.values.data_type, tuple(sparse.dims)))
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
        facts: dict[str, TensorInfo],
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
        self, node: NodeProto, fact: TensorInfo, declared: ValueInfoProto | None, opsets: dict[str, int]
    ) -> TensorInfo:
        """Give each unknown size a symbol. It may depend on data, so no two nodes share one."""
        spec = fact.spec
        if declared is not None and spec.leaf.shape is None:
            spec = self._with_declared(node, spec, TensorSpec.from_proto(declared.type), opsets)
        return TensorInfo(spec.map_dims(self.symbols.named), fact.value, fact.is_weight)

    def _outputs(
        self, node: NodeProto, facts: dict[str, TensorInfo], opsets: dict[str, int], depth: int
    ) -> list[TensorInfo]:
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
            specs = body_inputs(InferenceContext(node, operands, self.symbols))
            given = [TensorInfo(spec.map_dims(self.symbols.named)) for spec in specs]
            made = self._body(body, given, read, opsets, depth + 1)
            if protos.is_op(node, "SequenceMap"):
                return list(map(mapped, made))
        results = []
        for position, inferred in enumerate(self._libraries.output_types(node, read, opsets)):
            site = InferenceContext(node, operands, self.symbols, position)
            spec = refine(site, with_ort_overrides(site, inferred))
            value = propagate_data(site, spec)
            if not spec.is_typed and not all(fact.spec.is_typed for fact in read.values()):
                schema = schema_of(node, opsets)
                spec = spec if schema is None else implied_type(site, schema)
            results.append(TensorInfo(spec, value))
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
        given: Sequence[TensorInfo],
        outer: dict[str, TensorInfo],
        opsets: dict[str, int],
        depth: int,
    ) -> list[TensorInfo]:
        own = _weight_facts(body) | dict(zip((value.name for value in body.input), given, strict=False))
        facts = outer | own
        self.visit(body.node, facts, {v.name: v for v in (*body.value_info, *body.output)}, opsets, depth)
        return [facts.get(value.name, _UNKNOWN) for value in body.output]

    def _if(
        self,
        node: NodeProto,
        operands: list[TensorInfo],
        outer: dict[str, TensorInfo],
        opsets: dict[str, int],
        depth: int,
    ) -> list[TensorInfo]:
        then, otherwise = (
            self._body(protos.attribute(node, name, GraphProto()), (), outer, opsets, depth)
            for name in ("then_branch", "else_branch")
        )
        condition = operands[0]
        if condition.value is not None and condition.is_concrete and condition.value.size == 1:
            return then if condition.value.item() else otherwise
        return [TensorInfo(common_spec(a.spec, b.spec)) for a, b in zip(then, otherwise, strict=False)]

    def _loop(
        self,
        node: NodeProto,
        operands: list[TensorInfo],
        outer: dict[str, TensorInfo],
        opsets: dict[str, int],
        depth: int,
    ) -> list[TensorInfo]:
        """Widen the carried types until one more round would change none of them."""
        site = InferenceContext(node, operands, self.symbols)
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
        self,
        site: InferenceContext,
        nest: Nest,
        outer: dict[str, TensorInfo],
        opsets: dict[str, int],
        depth: int,
    ) -> list[TensorInfo]:
        body = next(protos.bodies(site.node))
        counters = [
            TensorInfo(TensorSpec(dtype, TensorSpec.from_proto(value.type).shape))
            for dtype, value in zip((TensorProto.INT64, TensorProto.BOOL), body.input, strict=False)
        ]
        number, carried = nest.enter([fact.spec for fact in site.operands[2:]])
        given = [TensorInfo(spec.map_dims(self.symbols.named)) for spec in carried]
        results = [fact.spec for fact in self._body(body, counters + given, outer, opsets, depth)[1:]]
        return list(map(TensorInfo, loop_outputs(site, nest.leave(number, results), results[len(carried) :])))

    def _call(
        self,
        call: NodeProto,
        function: FunctionProto,
        operands: list[TensorInfo],
        opsets: dict[str, int],
        depth: int,
    ) -> list[TensorInfo]:
        facts = {
            name: fact
            for name, fact, actual in zip(function.input, operands, call.input, strict=False)
            if actual
        }
        nodes = [protos.copied(node) for node in function.node]
        rename_reads(nodes, {name: "" for name in function.input if name not in facts})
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


class Nest:
    """What a Loop and all those inside it carry. Each pass over them meets them in the same order.

    They are widened together. To settle an inner one anew for each round of an outer one would take
    twice as long with each level.
    """

    def __init__(self) -> None:
        self.is_settled = False
        self._carried: list[list[TensorSpec]] = []
        self._met = 0

    def start_pass(self) -> None:
        self.is_settled, self._met = True, 0

    def enter(self, initial: Sequence[TensorSpec]) -> tuple[int, list[TensorSpec]]:
        """Return the next Loop's number, and types that cover all that its body has been given so far."""
        number, self._met = self._met, self._met + 1
        if number == len(self._carried):
            self._carried.append(list(map(_present, initial)))
        return number, list(map(_optional_like, self._widen(number, initial), initial))

    def leave(self, number: int, results: Sequence[TensorSpec]) -> list[TensorSpec]:
        given = self._carried[number]
        self.is_settled &= self._widen(number, results) == given
        return list(map(_optional_like, self._carried[number], results))

    def _widen(self, number: int, specs: Sequence[TensorSpec]) -> list[TensorSpec]:
        self._carried[number] = list(map(common_spec, self._carried[number], map(_present, specs)))
        return self._carried[number]


def _present(spec: TensorSpec) -> TensorSpec:
    return spec.inner if spec.kind == "optional" and spec.inner else spec


def _optional_like(spec: TensorSpec, other: TensorSpec) -> TensorSpec:
    """A body may take an optional and give a plain value back. The Loop's output is then plain too."""
    return other._replace(inner=spec) if other.kind == "optional" else spec


def loop_outputs(
    site: InferenceContext, carried: list[TensorSpec], scanned: list[TensorSpec]
) -> list[TensorSpec]:
    # After no rounds at all, onnxruntime makes up a scan output's other sizes, so only its rank holds.
    runs_once = _is_positive(site.operands[0]) and (not site.has(1) or _is_positive(site.operands[1]))
    rows = scanned if runs_once else [spec.map_dims(lambda _: None) for spec in scanned]
    return carried + [row if row.shape is None else row._replace(shape=(None, *row.shape)) for row in rows]


def _is_positive(fact: TensorInfo) -> bool:
    return fact.value is not None and fact.is_concrete and bool((fact.value > 0).all())


def body_inputs(site: InferenceContext) -> list[TensorSpec]:
    """A Scan's body gets a slice of each scanned input, and a SequenceMap's an element of each sequence."""
    specs = [fact.spec.inner or fact.spec for fact in site.operands]
    scanned = site.attribute("num_scan_inputs", 0)
    axes = site.attribute("scan_input_axes", [0] * scanned)
    for position, axis in enumerate(axes[: len(specs)], max(0, len(specs) - scanned)):
        if shape := specs[position].shape:
            kept = (size for at, size in enumerate(shape) if at != axis % len(shape))
            specs[position] = specs[position]._replace(shape=tuple(kept))
    return specs


def mapped(result: TensorInfo) -> TensorInfo:
    """Type an output of a SequenceMap. A size with no name may differ from one element to the next."""
    return TensorInfo(TensorSpec(kind="sequence", inner=result.spec.map_dims(public)))


def half_tensors(graph: Graph, choice: BackendChoice) -> dict[str, int]:
    """Return the dtype of each tensor in half precision, those in bodies and functions included."""
    if not mentions_halves(graph.model.proto):
        return {}
    types = infer_types(graph, choice=choice)
    inside = (inner for nodes in types.inside.values() for inner in nodes)
    specs = {name: fact.spec for inner in inside for name, fact in inner.facts.items()} | types
    return {
        name: spec.dtype for name, spec in specs.items() if spec.inner is None and spec.dtype in HALF_TYPES
    }


def mentions_halves(model: ModelProto) -> bool:
    """A quick look, so that other models are spared the inference."""
    if any(TensorSpec.from_proto(value.type).leaf.dtype in HALF_TYPES for value in model.graph.input):
        return True
    if any(tensor.data_type in HALF_TYPES for tensor in model.graph.initializer):
        return True
    for node in protos.all_nodes(model):
        for item in node.attribute:
            named = item.i if item.name in ("to", "dtype", "output_dtype") else item.t.data_type
            if named in HALF_TYPES or any(tensor.data_type in HALF_TYPES for tensor in item.g.initializer):
                return True
    return False
