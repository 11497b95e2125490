"""Edits to ONNX messages: renaming, replacing nodes, and adding weights and outputs."""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence
from typing import Any

from onnx import FunctionProto, GraphProto, ModelProto, NodeProto, ValueInfoProto, helper

from onnx_seam.graph.protos import (
    all_graphs,
    bodies,
    constant_tensor,
    copied,
    defined_names,
    nested_nodes,
    reads,
)


def constants_to_weights(model: ModelProto) -> None:
    """Turn the main graph's dense Constant nodes into initializers."""
    graph = model.graph
    for position in reversed(range(len(graph.node))):
        if (value := constant_tensor(graph.node[position])) is not None:
            graph.initializer.append(value)
            name = graph.initializer[-1].name = graph.node[position].output[0]
            declare_weight(model, name, value.data_type, value.dims)
            del graph.node[position]


def rename_reads(nodes: Iterable[NodeProto], renamed: dict[str, str]) -> None:
    """Make nodes read other names, except where a body defines the name itself."""
    for node in nodes:
        node.input[:] = [renamed.get(name, name) for name in node.input]
        for body in bodies(node):
            local = defined_names(body)
            outer = {old: new for old, new in renamed.items() if old not in local}
            rename_reads(body.node, outer)
            for value in body.output:
                value.name = outer.get(value.name, value.name)


def rename_tensors(graph: GraphProto, renamed: dict[str, str]) -> None:
    """Rename tensors of a graph everywhere: where they are made, read and declared."""
    rename_reads(graph.node, renamed)
    for node in graph.node:
        node.output[:] = [renamed.get(name, name) for name in node.output]
    named: list[Any] = [*graph.input, *graph.output, *graph.value_info, *graph.initializer]
    for item in (*named, *(sparse.values for sparse in graph.sparse_initializer)):
        item.name = renamed.get(item.name, item.name)


def forget_shapes(values: Iterable[ValueInfoProto]) -> None:
    """Keep only the kinds and dtypes of declarations."""
    for value in values:
        declared = value.type
        while (kind := declared.WhichOneof("value")) in ("sequence_type", "optional_type"):
            declared = getattr(declared, kind).elem_type
        if kind == "tensor_type":
            declared.tensor_type.ClearField("shape")


def unused_name(stem: str, taken: Container[str]) -> str:
    """Return `stem`, or else the first of `stem_2`, `stem_3`... that is not taken."""
    name, number = stem, 1
    while name in taken:
        number += 1
        name = f"{stem}_{number}"
    return name


def claim_name(stem: str, taken: set[str]) -> str:
    """Return a name that is not in `taken`, and add it there."""
    name = unused_name(stem, taken)
    taken.add(name)
    return name


def make_node_names_unique(model: ModelProto) -> list[str]:
    """Rename nodes that share a name within a graph, which onnxruntime refuses. Return those names."""
    repeated = []
    for graph in all_graphs(model):
        names = [name for node in graph.node[:] if (name := node.name)]
        if len(set(names)) == len(names):
            continue
        # Constants become initializers before onnxruntime looks at names.
        named = [node for node in graph.node if node.name and node.op_type != "Constant"]
        taken, seen = {node.name for node in named}, set()
        for position, node in enumerate(named):
            if node.name in seen:
                repeated.append(node.name)
                node.name = claim_name(f"{node.name}_{position}", taken)
            seen.add(node.name)
    return repeated


def replace_nodes(scope: GraphProto | FunctionProto, nodes: Iterable[NodeProto]) -> None:
    """Make `nodes` the nodes of a graph or a function. They may include its present ones."""
    copies = list(map(copied, nodes))
    del scope.node[:]
    scope.node.extend(copies)


def without_dead_nodes(nodes: Sequence[NodeProto], outputs: Iterable[str]) -> list[NodeProto]:
    """Drop the nodes that no output needs."""
    wanted, kept = set(filter(None, outputs)), []
    for node in reversed(nodes):
        if not wanted.isdisjoint(node.output):
            kept.append(node)
            wanted.update(reads(node))
    return kept[::-1]


def bound_nodes(call: NodeProto, function: FunctionProto) -> list[NodeProto]:
    """Copy a function's nodes with the attributes of one call, and without the inputs that it leaves out."""
    nodes = [copied(node) for node in function.node]
    passed = {name for name, actual in zip(function.input, call.input, strict=False) if actual}
    rename_reads(nodes, {name: "" for name in function.input if name not in passed})
    given = {item.name: item for item in (*function.attribute_proto, *call.attribute)}
    for node in nested_nodes(nodes):
        for position, item in reversed(list(enumerate(node.attribute))):
            if item.ref_attr_name in given:
                name = item.name
                item.CopyFrom(given[item.ref_attr_name])
                item.name = name
            elif item.ref_attr_name:
                del node.attribute[position]
    return nodes


def remove_named(items: Any, names: Container[str]) -> None:
    """Remove by name from a repeated field, such as a graph's inputs or initializers."""
    for position in reversed([at for at, item in enumerate(items) if item.name in names]):
        del items[position]


def declare_weight(model: ModelProto, name: str, dtype: int, dims: Iterable[int]) -> None:
    """List a new initializer as an input, where the IR version demands that, as those before 4 do."""
    if model.ir_version < 4:
        model.graph.input.append(helper.make_tensor_value_info(name, dtype, list(dims)))


class NodeList:
    """Builds new nodes, whose outputs get names that are not in `taken`."""

    def __init__(self, stem: str, taken: set[str]) -> None:
        self.nodes: list[NodeProto] = []
        self._stem, self._taken = stem, taken

    def add(self, op_type: str, *inputs: str, output: str | None = None, **attributes: Any) -> str:
        """Append a node with one output, and return that output's name."""
        output = output or claim_name(f"{self._stem}/{op_type}", self._taken)
        self.nodes.append(helper.make_node(op_type, inputs, [output], **attributes))
        return output
