"""Replace each If whose condition is known by its live branch."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, helper

from partitioner.common.errors import LoadError, RunError
from partitioner.model import protos
from partitioner.model.graph import Graph
from partitioner.model.slicing import Slicer
from partitioner.model.storage.stored import Model
from partitioner.model.tensors import TensorSpec, numpy_dtype
from partitioner.runtime.registry import create_backend
from partitioner.runtime.runner import Runner
from partitioner.shapes.typed import TypedGraph

MayInline = Callable[[Graph, int], bool]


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
                inner.name = protos.unused_name(inner.name, node_names)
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
        renamed[name] = protos.unused_name(name, names)
        names.add(renamed[name])
    protos.rename_tensors(branch, renamed)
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
