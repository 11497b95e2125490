"""Raise a model's opset, and convert only the nodes that the new one defines differently."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from functools import cache

from onnx import GraphProto, ModelProto, NodeProto, ValueInfoProto, defs, helper, version_converter

from onnx_seam.graph import protos
from onnx_seam.graph.editing import rename_tensors, replace_nodes, unused_name
from onnx_seam.graph.protos import first_output
from onnx_seam.graph.tensors import TensorSpec
from onnx_seam.util.messages import one_line


class OpsetError(Exception):
    """The opset cannot be raised. The message says why."""


@cache
def _first_opsets() -> dict[str, int]:
    schemas = sorted(defs.get_all_schemas_with_history(), key=lambda schema: -schema.since_version)
    return {schema.name: schema.since_version for schema in schemas if not schema.domain}


def first_opset(node: NodeProto) -> int:
    """Return the opset that introduced a node's op; 1 for an op of another domain."""
    return 1 if protos.domain_of(node) else _first_opsets().get(node.op_type, 1)


def raise_opset(proto: ModelProto, opset: int, types: Mapping[str, TensorSpec]) -> dict[str, list[NodeProto]]:
    """Raise the opset of `proto` in place. Return what replaced each converted node, by its first output."""
    for function in proto.functions:
        if _convert_nodes(function.node, protos.opsets_of(function).get("", opset), opset, {}, ()):
            raise OpsetError(f"the function {function.name!r} would have to change")
    taken = protos.all_names(proto)
    old = list(proto.graph.node)
    replaced = _convert_nodes(old, protos.opsets_of(proto)[""], opset, types, taken)
    replace_nodes(proto.graph, (new for node in old for new in replaced.get(first_output(node), [node])))
    for entry in (*proto.opset_import, *(each for f in proto.functions for each in f.opset_import)):
        entry.version = entry.version if protos.domain_of(entry) else opset
    proto.ir_version = max(proto.ir_version, helper.find_min_ir_version_for([helper.make_opsetid("", opset)]))
    return replaced


def _convert_nodes(
    nodes: Sequence[NodeProto], old: int, new: int, types: Mapping[str, TensorSpec], taken: Container[str]
) -> dict[str, list[NodeProto]]:
    """Return the new nodes for each node that must change, by its first output.

    onnx's converter sees only the nodes that may change: it refuses unknown ops, and drops metadata.
    """

    def has_new_version(node: NodeProto) -> bool:
        is_standard = not protos.domain_of(node) and defs.has(node.op_type, old)
        return is_standard and node.op_type != "Constant" and op_version(node.op_type, new) > old

    affected = [node for node in nodes if any(map(has_new_version, protos.nested_nodes([node])))]
    if not affected:
        return {}
    converted = _run_converter(affected, old, new, types)
    known = {name for node in affected for name in (*protos.reads(node), *node.output)}
    made = [helper.make_node("Constant", [], [t.name], value=t) for t in converted.initializer]
    producers = {name: node for node in (*made, *converted.node) for name in node.output}
    replaced = {}
    for node in affected:
        if first_output(node) not in producers:
            raise OpsetError(f"onnx's converter loses the output of {protos.label(node)!r}")
        group = _with_helpers(producers[first_output(node)], producers, known)
        if len(group) > 1 or _node_signature(group[0]) != _node_signature(node):
            replaced[first_output(node)] = _named_after(node, group, taken)
    return replaced


@cache
def op_version(op_type: str, opset: int, domain: str = "") -> int:
    """Return the opset in which an op last changed, up to this one. It is 0 for an op that onnx lacks."""
    is_known = defs.has(op_type, opset, domain)
    return int(defs.get_schema(op_type, opset, domain).since_version) if is_known else 0


def _run_converter(nodes: list[NodeProto], old: int, new: int, types: Mapping[str, TensorSpec]) -> GraphProto:
    """Run onnx's version converter on a graph of just these nodes."""

    def declared(name: str) -> ValueInfoProto:
        return ValueInfoProto(name=name, type=types.get(name, TensorSpec()).to_proto())

    made = dict.fromkeys(name for node in nodes for name in node.output if name)
    read = dict.fromkeys(name for node in nodes for name in protos.reads(node) if name not in made)
    graph = helper.make_graph(nodes, "raised", list(map(declared, read)), list(map(declared, made)))
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", old)])
    try:
        return version_converter.convert_version(model, new).graph
    except Exception as error:  # native code raises several kinds
        words = str(error).rpartition("` failed: ")[2]  # after the place and the text of a C++ assertion
        raise OpsetError(one_line(words or error)) from error


def _with_helpers(node: NodeProto, producers: Mapping[str, NodeProto], known: set[str]) -> list[NodeProto]:
    """Return a converted node, after those that the converter added to feed it."""
    added = (producers[name] for name in node.input if name in producers and name not in known)
    group = [*(each for producer in added for each in _with_helpers(producer, producers, known)), node]
    return list({first_output(each): each for each in group}.values())


def _node_signature(node: NodeProto) -> object:
    """Return what decides whether the converter changed a node: its op, inputs and attributes."""
    attributes = {
        item.name: list(map(_node_signature, item.g.node)) if item.HasField("g") else item
        for item in node.attribute
    }
    return node.op_type, list(node.input), attributes


def _named_after(source: NodeProto, group: list[NodeProto], taken: Container[str]) -> list[NodeProto]:
    """Give the last node the source's name, and the helpers before it names derived from its output."""
    graph = GraphProto(node=group)
    names = {
        first_output(node): unused_name(f"{first_output(source)}/{node.op_type}_{position}", taken)
        for position, node in enumerate(group[:-1])
    }
    rename_tensors(graph, names)
    for node in graph.node[:-1]:
        node.name = first_output(node)
    graph.node[-1].name = source.name
    return list(graph.node)
