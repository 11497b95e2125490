"""Type and shape inference: walk a graph node by node, into bodies and functions.

For each node, `op_schemas` asks onnx or the runtime, `ort_overrides` removes the sizes that a runtime
computes differently, `rules` fills in what is missing, and `data_propagation` follows small values.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import NamedTuple

from onnx import FunctionProto, GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto

from onnx_seam.backends.base import BackendChoice
from onnx_seam.backends.registry import default_choice
from onnx_seam.graph import protos
from onnx_seam.graph.editing import bound_nodes
from onnx_seam.graph.index import Graph
from onnx_seam.graph.tensors import HALF_TYPES, Array, TensorSpec, common_spec, fill_unknown_dims
from onnx_seam.shapes.context import InferenceCache, InferenceContext, TensorInfo, node_cache_key
from onnx_seam.shapes.data_propagation import constant_info, propagate_data
from onnx_seam.shapes.op_schemas import OpInference, implied_type, schema_of
from onnx_seam.shapes.ort_overrides import with_ort_overrides
from onnx_seam.shapes.rules import refine
from onnx_seam.shapes.symbols import Symbols, hide_anonymous
from onnx_seam.util.errors import SeamError

Types = dict[str, TensorSpec]
MAX_CALL_DEPTH = 64
_UNKNOWN = TensorInfo()


class InnerNode(NamedTuple):
    """A node inside a body or a function, with the attributes that its caller gave it."""

    node: NodeProto
    infos: dict[str, TensorInfo]  # of what it reads and makes


class InferredTypes(Types):
    """The main graph's types, and by each node's first output, what runs inside it."""

    inner_nodes: dict[str, list[InnerNode]]
    constant_values: dict[str, Array]  # the values of small tensors that are the same in every run


def infer_types(
    graph: Graph, inputs: Mapping[str, TensorSpec] | None = None, choice: BackendChoice | None = None
) -> InferredTypes:
    """Type every tensor. Each fixed size and rank holds for every input."""
    walker = _GraphWalker(graph, choice or default_choice())
    infos = _weight_infos(graph.model.proto.graph)
    for name, spec in {**graph.inputs, **graph.defaults, **(inputs or {})}.items():
        infos[name] = TensorInfo(spec.map_dims(walker.symbols.named))
    walker.visit(graph.nodes, infos, graph.declarations, _Scope(protos.opsets_of(graph.model.proto)))
    without_anonymous = cache(lambda spec: spec.map_dims(hide_anonymous))
    types = InferredTypes({name: without_anonymous(info.spec) for name, info in infos.items()})
    types.inner_nodes = walker.inside
    types.constant_values = {
        name: info.value for name, info in infos.items() if info.value is not None and info.is_concrete
    }
    for name, declared in graph.declarations.items():  # the file may name sizes that have no name yet
        if name in graph.producer and None in (types[name].shape or ()):
            labels = TensorSpec.from_proto(declared.type).map_dims(
                lambda s: s if isinstance(s, str) else None
            )
            types[name] = fill_unknown_dims(types[name], labels)
    return types


def half_tensors(graph: Graph, choice: BackendChoice) -> dict[str, int]:
    """Return the dtype of each tensor in half precision, those in bodies and functions included."""
    if not mentions_half_precision(graph.model.proto):
        return {}
    types = infer_types(graph, choice=choice)
    inside = (inner for nodes in types.inner_nodes.values() for inner in nodes)
    specs = {name: info.spec for inner in inside for name, info in inner.infos.items()} | types
    return {
        name: spec.dtype for name, spec in specs.items() if spec.inner is None and spec.dtype in HALF_TYPES
    }


def mentions_half_precision(model: ModelProto) -> bool:
    """Tell whether a model names a half-precision dtype. It is quick, so it can spare an inference."""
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


def _weight_infos(graph: GraphProto) -> dict[str, TensorInfo]:
    infos = {tensor.name: constant_info(tensor) for tensor in graph.initializer}
    for sparse in graph.sparse_initializer:
        infos[sparse.values.name] = TensorInfo(TensorSpec(sparse.values.data_type, tuple(sparse.dims)))
    return infos


class _Scope(NamedTuple):
    """Where a node is: the opsets in force, and how many bodies and functions surround it."""

    opsets: dict[str, int]
    depth: int = 0

    @property
    def deeper(self) -> _Scope:
        return _Scope(self.opsets, self.depth + 1)


class _GraphWalker:
    """The state of one inference: its symbols, its cache, and the nodes seen inside bodies."""

    def __init__(self, graph: Graph, choice: BackendChoice) -> None:
        self.symbols = Symbols()
        self.inside: dict[str, list[InnerNode]] = {}
        self._visited: list[InnerNode] = []  # inside the main graph's current node
        self._nest: _LoopNest | None = None
        self._cache = InferenceCache()
        self._graph = graph
        self._ops = OpInference(graph.model, choice)
        self._is_static = all(spec.is_static for spec in graph.inputs.values())

    def visit(
        self,
        nodes: Iterable[NodeProto],
        infos: dict[str, TensorInfo],
        declared: Mapping[str, ValueInfoProto],
        scope: _Scope,
    ) -> None:
        """Infer the nodes in order, and add their outputs to `infos`."""
        opsets, depth = scope
        if depth > MAX_CALL_DEPTH:
            raise SeamError(
                f"functions and bodies in {self._graph.model.name} nest more than {MAX_CALL_DEPTH} deep",
                "A function probably calls itself, which ONNX forbids. Export the model again.",
            )
        intern, cached = self._cache.intern, self._cache.results_under(opsets)
        infos.update({name: intern(info) for name, info in infos.items()})
        for node in nodes:
            names = node.output[:]
            key = node_cache_key(node, names, infos)
            if (results := cached.get(key)) is None:
                results = list(map(intern, self._infer_outputs(node, infos, scope)))
                results += [_UNKNOWN] * (len(names) - len(results))
                if not self._has_inner_nodes(node):
                    cached[key] = results
            for name, info in zip(names, results, strict=False):
                if name and (info.spec.shape is None or None in info.spec.shape):
                    infos[name] = intern(self._with_symbols(node, info, declared.get(name), opsets))
                elif name:
                    infos[name] = info
            if depth:
                self._visited.append(
                    InnerNode(node, {n: infos[n] for n in (*node.input, *node.output) if n in infos})
                )
            elif self._visited:
                self.inside[protos.first_output(node)], self._visited = self._visited, []

    def _has_inner_nodes(self, node: NodeProto) -> bool:
        return protos.function_key(node) in self._graph.functions or any(protos.bodies(node))

    def _with_symbols(
        self, node: NodeProto, info: TensorInfo, declared: ValueInfoProto | None, opsets: dict[str, int]
    ) -> TensorInfo:
        """Give each unknown size a symbol. It may depend on data, so no two nodes share one."""
        spec = info.spec
        if declared is not None and spec.leaf.shape is None:
            spec = self._with_declared(node, spec, TensorSpec.from_proto(declared.type), opsets)
        return TensorInfo(spec.map_dims(self.symbols.named), info.value, info.is_weight)

    def _infer_outputs(
        self, node: NodeProto, infos: dict[str, TensorInfo], scope: _Scope
    ) -> list[TensorInfo]:
        """Infer one node's outputs from what is known of the tensors that it reads."""
        if (tensor := protos.constant_tensor(node)) is not None:
            return [constant_info(tensor)]
        read = {name: infos.get(name, _UNKNOWN) for name in protos.reads(node)}
        operands = [read.get(name, _UNKNOWN) for name in node.input]
        if self._graph.functions and (function := self._graph.functions.get(protos.function_key(node))):
            return self._infer_call(node, function, operands, scope.deeper)
        if protos.is_op(node, "If", "Loop") and operands and any(protos.bodies(node)):
            control = self._infer_if if node.op_type == "If" else self._infer_loop
            return control(node, operands, read, scope.deeper)
        for body in protos.bodies(node):  # only SequenceMap needs its results; the rest fills `inside`
            specs = _body_inputs(InferenceContext(node, operands, self.symbols))
            given = [TensorInfo(spec.map_dims(self.symbols.named)) for spec in specs]
            made = self._infer_body(body, given, read, scope.deeper)
            if protos.is_op(node, "SequenceMap"):
                return list(map(_sequence_map_output, made))
        results = []
        for position, inferred in enumerate(self._ops.output_types(node, read, scope.opsets)):
            ctx = InferenceContext(node, operands, self.symbols, position)
            spec = refine(ctx, with_ort_overrides(ctx, inferred))
            value = propagate_data(ctx, spec)
            if not spec.is_typed and not all(info.spec.is_typed for info in read.values()):
                schema = schema_of(node, scope.opsets)
                spec = spec if schema is None else implied_type(ctx, schema)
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

    def _infer_body(
        self, body: GraphProto, given: Sequence[TensorInfo], outer: dict[str, TensorInfo], scope: _Scope
    ) -> list[TensorInfo]:
        """Infer a body's outputs from its `given` inputs and the `outer` tensors that it captures."""
        own = _weight_infos(body) | dict(zip((value.name for value in body.input), given, strict=False))
        infos = outer | own
        self.visit(body.node, infos, {v.name: v for v in (*body.value_info, *body.output)}, scope)
        return [infos.get(value.name, _UNKNOWN) for value in body.output]

    def _infer_if(
        self, node: NodeProto, operands: list[TensorInfo], outer: dict[str, TensorInfo], scope: _Scope
    ) -> list[TensorInfo]:
        """Return the live branch's outputs if the condition is known, or else types that cover both."""
        then, otherwise = (
            self._infer_body(protos.attribute(node, name, GraphProto()), (), outer, scope)
            for name in ("then_branch", "else_branch")
        )
        condition = operands[0]
        if condition.value is not None and condition.is_concrete and condition.value.size == 1:
            return then if condition.value.item() else otherwise
        return [TensorInfo(common_spec(a.spec, b.spec)) for a, b in zip(then, otherwise, strict=False)]

    def _infer_loop(
        self, node: NodeProto, operands: list[TensorInfo], outer: dict[str, TensorInfo], scope: _Scope
    ) -> list[TensorInfo]:
        """Infer a Loop's outputs, widening the carried types until an iteration changes none of them."""
        ctx = InferenceContext(node, operands, self.symbols)
        if self._nest is not None:
            return self._loop_iteration(ctx, self._nest, outer, scope)
        self._nest, visited = _LoopNest(), len(self._visited)
        while not self._nest.has_converged:
            del self._visited[visited:]
            self._nest.start_pass()
            results = self._loop_iteration(ctx, self._nest, outer, scope)
        self._nest = None
        return results

    def _loop_iteration(
        self, ctx: InferenceContext, nest: _LoopNest, outer: dict[str, TensorInfo], scope: _Scope
    ) -> list[TensorInfo]:
        """Infer a Loop's body once with the carried types so far, and return the Loop's outputs."""
        body = next(protos.bodies(ctx.node))
        counters = [
            TensorInfo(TensorSpec(dtype, TensorSpec.from_proto(value.type).shape))
            for dtype, value in zip((TensorProto.INT64, TensorProto.BOOL), body.input, strict=False)
        ]
        number, carried = nest.enter([info.spec for info in ctx.operands[2:]])
        given = [TensorInfo(spec.map_dims(self.symbols.named)) for spec in carried]
        results = [info.spec for info in self._infer_body(body, counters + given, outer, scope)[1:]]
        return list(map(TensorInfo, _loop_outputs(ctx, nest.leave(number, results), results[len(carried) :])))

    def _infer_call(
        self, call: NodeProto, function: FunctionProto, operands: list[TensorInfo], scope: _Scope
    ) -> list[TensorInfo]:
        """Infer a function's outputs for one call, with the caller's attributes put into its nodes."""
        infos = {
            name: info
            for name, info, actual in zip(function.input, operands, call.input, strict=False)
            if actual
        }
        nodes = bound_nodes(call, function)
        declared = {value.name: value for value in function.value_info}
        self.visit(nodes, infos, declared, _Scope(scope.opsets | protos.opsets_of(function), scope.depth))
        return [infos.get(name, _UNKNOWN) for name in function.output]


class _LoopNest:
    """The carried types of a Loop and of all those inside it, iterated together to a fixed point.

    Each pass meets the Loops in the same order. To converge an inner one anew for each iteration of an
    outer one would take twice as long with each level.
    """

    def __init__(self) -> None:
        self.has_converged = False
        self._carried: list[list[TensorSpec]] = []
        self._next_loop = 0

    def start_pass(self) -> None:
        self.has_converged, self._next_loop = True, 0

    def enter(self, initial: Sequence[TensorSpec]) -> tuple[int, list[TensorSpec]]:
        """Return the next Loop's number, and types that cover all that its body has been given so far."""
        number, self._next_loop = self._next_loop, self._next_loop + 1
        if number == len(self._carried):
            self._carried.append(list(map(_unwrap_optional, initial)))
        return number, list(map(_optional_like, self._widen(number, initial), initial))

    def leave(self, number: int, results: Sequence[TensorSpec]) -> list[TensorSpec]:
        """Widen a Loop's carried types to cover its body's results, and return them."""
        given = self._carried[number]
        self.has_converged &= self._widen(number, results) == given
        return list(map(_optional_like, self._carried[number], results))

    def _widen(self, number: int, specs: Sequence[TensorSpec]) -> list[TensorSpec]:
        self._carried[number] = list(map(common_spec, self._carried[number], map(_unwrap_optional, specs)))
        return self._carried[number]


def _unwrap_optional(spec: TensorSpec) -> TensorSpec:
    return spec.inner if spec.kind == "optional" and spec.inner else spec


def _optional_like(spec: TensorSpec, other: TensorSpec) -> TensorSpec:
    """Wrap `spec` in an optional if `other` is one.

    A body may take an optional and give a plain value back. The Loop's output is then plain too.
    """
    return other._replace(inner=spec) if other.kind == "optional" else spec


def _loop_outputs(
    ctx: InferenceContext, carried: list[TensorSpec], scanned: list[TensorSpec]
) -> list[TensorSpec]:
    """Return a Loop's output types: the carried ones, then each scan output with its new first axis."""
    # After no iterations at all, onnxruntime makes up a scan output's other sizes, so only its rank holds.
    runs_once = _is_positive(ctx.operands[0]) and (not ctx.has(1) or _is_positive(ctx.operands[1]))
    rows = scanned if runs_once else [spec.map_dims(lambda _: None) for spec in scanned]
    return carried + [row if row.shape is None else row._replace(shape=(None, *row.shape)) for row in rows]


def _is_positive(info: TensorInfo) -> bool:
    """Tell whether a trip count or a condition is known to allow an iteration."""
    return info.value is not None and info.is_concrete and bool((info.value > 0).all())


def _body_inputs(ctx: InferenceContext) -> list[TensorSpec]:
    """Return the types of the inputs of a node's body.

    A Scan's body gets a slice of each scanned input, and a SequenceMap's an element of each sequence.
    """
    specs = [info.spec.inner or info.spec for info in ctx.operands]
    scanned = ctx.attribute("num_scan_inputs", 0)
    axes = ctx.attribute("scan_input_axes", [0] * scanned)
    for position, axis in enumerate(axes[: len(specs)], max(0, len(specs) - scanned)):
        if shape := specs[position].shape:
            kept = (size for at, size in enumerate(shape) if at != axis % len(shape))
            specs[position] = specs[position]._replace(shape=tuple(kept))
    return specs


def _sequence_map_output(result: TensorInfo) -> TensorInfo:
    """Type an output of a SequenceMap. A size with no name may differ from one element to the next."""
    return TensorInfo(TensorSpec(kind="sequence", inner=result.spec.map_dims(hide_anonymous)))
