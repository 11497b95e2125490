"""Specialise a model for fixed inputs: they become weights, and an If that they decide becomes a branch."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper

from onnx_seam.backends.registry import create_backend
from onnx_seam.backends.runner import Runner
from onnx_seam.chain import manifest
from onnx_seam.data.overrides import Fixed, read_fixed, shown, whole_value
from onnx_seam.graph import protos
from onnx_seam.graph.editing import rename_tensors, unused_name
from onnx_seam.graph.index import Graph
from onnx_seam.graph.slicing import Slicer
from onnx_seam.graph.storage.model import Model
from onnx_seam.graph.tensors import Array, TensorSpec, array_dtype, dtype_name, is_float, numpy_dtype
from onnx_seam.shapes.typed_graph import TypedGraph
from onnx_seam.util.errors import LoadError, RunError, SeamError
from onnx_seam.util.messages import counted, quoted
from onnx_seam.util.notation import Settings

MayInline = Callable[[Graph, int], bool]


def fix_values(
    typed: TypedGraph,
    values: Settings,
    may_inline: MayInline = lambda *_: True,
    *,
    is_rewriting: bool = False,
) -> TypedGraph:
    """With no value or size given, and no leave to rewrite, the graph stays just as it is."""
    fixed = read_fixed(values, typed.input_types)
    if not (fixed or typed.has_given_sizes or is_rewriting):
        return typed
    return with_fixed(typed, fixed, may_inline)


def with_fixed(typed: TypedGraph, fixed: Fixed, may_inline: MayInline) -> TypedGraph:
    if fixed:
        left = {name: spec for name, spec in typed.input_types.items() if name not in fixed}
        typed = replace(typed, input_types=left, fixed=fixed).rewritten(_as_weights(typed.graph, fixed))
    typed, inlined = with_live_branches(typed, may_inline)
    return replace(typed, inlined=inlined)


def _as_weights(graph: Graph, fixed: Fixed) -> Model:
    proto = protos.copied(graph.model.proto)
    lists: list[Any] = [proto.graph.input, proto.graph.initializer]
    for items in lists:
        for position in reversed([at for at, item in enumerate(items) if item.name in fixed]):
            del items[position]
    if proto.ir_version < 4:
        proto.graph.input.extend(
            helper.make_tensor_value_info(name, array_dtype(value), value.shape)
            for name, value in fixed.items()
        )
    return graph.model.with_proto(proto).with_weights(fixed.items())


def fixing_notes(typed: TypedGraph) -> list[str]:
    notes = [
        f"{name!r} is fixed at {shown(value)}, and is no longer an input."
        for name, value in typed.fixed.items()
    ]
    if typed.inlined:
        notes.append(
            f"{counted(len(typed.inlined), 'If')} gave way to the live branch: {quoted(typed.inlined, 3)}."
        )
    return notes


def with_live_branches(typed: TypedGraph, may_inline: MayInline) -> tuple[TypedGraph, list[str]]:
    """Return the new graph and the labels of the Ifs that went. Each round may expose or decide others."""
    labels: list[str] = []
    while taken := dict(_decided(typed, may_inline)):
        labels += map(typed.graph.label, taken)
        typed = typed.rewritten(_inlined(typed.graph, taken))
    return typed, labels


def _decided(typed: TypedGraph, may_inline: MayInline) -> Iterator[tuple[int, GraphProto]]:
    graph = typed.graph
    for index in graph.live:
        node = graph.nodes[index]
        if not (protos.is_op(node, "If") and node.input and may_inline(graph, index)):
            continue
        if (condition := _condition(typed, node.input[0])) is not None:
            branch = protos.attribute(node, "then_branch" if condition else "else_branch")
            if branch is not None and len(branch.output) == len(node.output):
                yield index, branch


def _condition(typed: TypedGraph, name: str) -> bool | None:
    """Inference follows the usual shape arithmetic. What is left is run, if it needs no other input."""
    graph, known = typed.graph, typed.types.known
    value = known.get(name)
    if value is None:
        nodes = graph.ancestors([name], known)
        made = {tensor for index in nodes for tensor in graph.writes[index]}
        leaves = dict.fromkeys(
            t for t in (name, *(r for i in nodes for r in graph.reads[i])) if t not in made
        )
        fed = [tensor for tensor in leaves if tensor not in graph.weights or tensor in graph.defaults]
        if not all(tensor in known for tensor in fed) or not all(map(graph.is_deterministic, nodes)):
            return None
        model = Slicer(graph, typed.types).slice(graph.model.name, nodes, fed, {name: TensorSpec()})
        feeds = {tensor: known[tensor].astype(numpy_dtype(typed.types[tensor].dtype)) for tensor in fed}
        try:
            value = np.asarray(Runner(Graph(model), create_backend(typed.choice)).run(feeds)[name])
        except (LoadError, RunError):
            return None
    return bool(value.item()) if value.size == 1 else None


def _inlined(graph: Graph, taken: dict[int, GraphProto]) -> Model:
    source = graph.model.proto
    proto = protos.copied_without_in_graph(source, "node")
    staying = [node for index, node in enumerate(graph.nodes) if index not in taken]
    # A name may be used once in a graph and all the bodies inside it.
    names = protos.defined_names(source.graph) | _names_in_bodies(staying)
    names |= _names_in_bodies(node for branch in taken.values() for node in branch.node)
    node_names = {node.name for node in staying}
    for index, node in enumerate(graph.nodes):
        if index not in taken:
            proto.graph.node.append(node)
            continue
        branch = _in_place_of(node, taken[index], names)
        for inner in branch.node:
            if inner.name:
                inner.name = unused_name(inner.name, node_names)
                node_names.add(inner.name)
        _add(branch, proto)
    return graph.model.with_proto(proto)


def _names_in_bodies(nodes: Iterable[NodeProto]) -> set[str]:
    bodies = (body for node in protos.nested(nodes) for body in protos.bodies(node))
    return {name for body in bodies for name in protos.defined_names(body)}


def _in_place_of(node: NodeProto, original: GraphProto, names: set[str]) -> GraphProto:
    """Return the branch, making the If's outputs. `names` are those in use, and gain the branch's."""
    branch = protos.copied(original)
    made = {name for inner in branch.node for name in inner.output}
    deeper = _names_in_bodies(branch.node)
    renamed: dict[str, str] = {}
    for value, name in zip(branch.output, node.output, strict=True):
        if name and value.name in made and (name == value.name or name not in deeper):
            renamed.setdefault(value.name, name)
    local = protos.defined_names(branch) - {""}
    clashing = sorted((local & names) - renamed.keys())
    names |= local
    for name in clashing:
        renamed[name] = unused_name(name, names)
        names.add(renamed[name])
    rename_tensors(branch, renamed)
    for value, name in zip(branch.output, node.output, strict=True):
        if name and name != value.name:
            branch.node.append(helper.make_node("Identity", [value.name], [name]))
    return branch


def _add(branch: GraphProto, model: ModelProto) -> None:
    graph = model.graph
    graph.node.extend(branch.node)
    graph.initializer.extend(branch.initializer)
    graph.sparse_initializer.extend(branch.sparse_initializer)
    graph.quantization_annotation.extend(branch.quantization_annotation)
    declared = {value.name for value in (*graph.input, *graph.output, *graph.value_info)}
    own = {value.name: value for value in (*branch.value_info, *branch.output) if value.HasField("type")}
    made = (name for node in branch.node for name in node.output)
    graph.value_info.extend(own[name] for name in made if name in own and name not in declared)
    if model.ir_version < 4:
        graph.input.extend(
            helper.make_tensor_value_info(t.name, t.data_type, t.dims) for t in branch.initializer
        )


def value_records(fixed: Fixed) -> list[manifest.FixedValue]:
    return [
        manifest.FixedValue(name, dtype_name(array_dtype(value)), list(value.shape), _plain(value))
        for name, value in fixed.items()
    ]


def _plain(value: Array) -> object:
    """One value stands for all if they are alike. What JSON has no number for becomes text."""
    items = np.array(value.tolist(), object)
    if is_float(array_dtype(value)):
        spelled = np.frompyfunc(lambda x: x if isinstance(x, float) and math.isfinite(x) else str(x), 1, 1)
        items = np.asarray(spelled(items), object)
    if not items.size:
        return 0
    return items.flat[0] if len(set(map(repr, items.flat))) == 1 else items.tolist()


def recorded_values(
    record: manifest.Manifest, inputs: Mapping[str, TensorSpec] | None = None
) -> dict[str, Array]:
    """Read the values as a user's are read, and hold them to the source's `inputs` if those are known."""
    values = {}
    for item in record.values:
        spec = TensorSpec.from_text(item.dtype.partition("(")[0])._replace(shape=tuple(item.shape))
        own = spec if inputs is None else inputs.get(item.name)
        if (
            own is None
            or (own.kind, own.dtype) != (spec.kind, spec.dtype)
            or not own.accepts(tuple(item.shape))
        ):
            raise SeamError(
                f"the manifest fixes {item.name!r} as {spec}, and the source has no such input",
                "Check that the parts are of this model.",
            )
        try:
            values[item.name] = whole_value(item.name, _numbers(item.value, spec.dtype), spec)
        except (SeamError, ValueError, TypeError, OverflowError) as error:
            raise SeamError(
                f"the manifest fixes {item.name!r} at {item.value!r:.60}, which cannot be taken as {spec}",
                "Partition the model again.",
            ) from error
    return values


def _numbers(value: object, dtype: int) -> object:
    if dtype == TensorProto.STRING:
        return np.array(value, str).tolist()
    if is_float(dtype):
        return np.array(value, complex if dtype_name(dtype).startswith("complex") else float)
    return value
