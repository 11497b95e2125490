"""Raise a model's opset, and respell only the nodes that the new one spells differently."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from functools import cache

from onnx import GraphProto, ModelProto, NodeProto, ValueInfoProto, defs, helper, version_converter

from onnx_seam.backends.base import one_line
from onnx_seam.graph import protos
from onnx_seam.graph.editing import rename_tensors, unused_name
from onnx_seam.graph.protos import first_output
from onnx_seam.graph.tensors import TensorSpec


class CannotRaise(Exception):
    """The message says why."""


@cache
def _first_opsets() -> dict[str, int]:
    schemas = sorted(defs.get_all_schemas_with_history(), key=lambda schema: -schema.since_version)
    return {schema.name: schema.since_version for schema in schemas if not schema.domain}


def first_opset(node: NodeProto) -> int:
    return 1 if protos.domain_of(node) else _first_opsets().get(node.op_type, 1)


def raised(proto: ModelProto, opset: int, types: Mapping[str, TensorSpec]) -> dict[str, list[NodeProto]]:
    """Change `proto` in place. Return what stands for each respelt node, by that node's first output."""
    for function in proto.functions:
        if _respelled(function.node, protos.opsets_of(function).get("", opset), opset, {}, ()):
            raise CannotRaise(f"the function {function.name!r} would have to change")
    taken = protos.all_names(proto)
    old = list(proto.graph.node)
    respelled = _respelled(old, protos.opsets_of(proto)[""], opset, types, taken)
    nodes = [protos.copied(new) for node in old for new in respelled.get(first_output(node), [node])]
    del proto.graph.node[:]
    proto.graph.node.extend(nodes)
    for entry in (*proto.opset_import, *(each for f in proto.functions for each in f.opset_import)):
        entry.version = entry.version if protos.domain_of(entry) else opset
    proto.ir_version = max(proto.ir_version, helper.find_min_ir_version_for([helper.make_opsetid("", opset)]))
    return respelled


def _respelled(
    nodes: Sequence[NodeProto], old: int, new: int, types: Mapping[str, TensorSpec], taken: Container[str]
) -> dict[str, list[NodeProto]]:
    """onnx's converter sees only the nodes that may change: it refuses unknown ops, and drops metadata."""

    def has_new_version(node: NodeProto) -> bool:
        is_standard = not protos.domain_of(node) and defs.has(node.op_type, old)
        return is_standard and node.op_type != "Constant" and op_version(node.op_type, new) > old

    doubtful = [node for node in nodes if any(map(has_new_version, protos.nested([node])))]
    if not doubtful:
        return {}
    converted = _converted(doubtful, old, new, types)
    known = {name for node in doubtful for name in (*protos.reads(node), *node.output)}
    made = [helper.make_node("Constant", [], [t.name], value=t) for t in converted.initializer]
    makers = {name: node for node in (*made, *converted.node) for name in node.output}
    respelled = {}
    for node in doubtful:
        if first_output(node) not in makers:
            raise CannotRaise(f"onnx's converter loses the output of {protos.label(node)!r}")
        group = _with_helpers(makers[first_output(node)], makers, known)
        if len(group) > 1 or _spelling(group[0]) != _spelling(node):
            respelled[first_output(node)] = _named_after(node, group, taken)
    return respelled


@cache
def op_version(op_type: str, opset: int, domain: str = "") -> int:
    """Return the opset in which an op last changed, up to this one. It is 0 for an op that onnx lacks."""
    is_known = defs.has(op_type, opset, domain)
    return int(defs.get_schema(op_type, opset, domain).since_version) if is_known else 0


def _converted(nodes: list[NodeProto], old: int, new: int, types: Mapping[str, TensorSpec]) -> GraphProto:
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
        raise CannotRaise(one_line(words or error)) from error


def _with_helpers(node: NodeProto, makers: Mapping[str, NodeProto], known: set[str]) -> list[NodeProto]:
    """Return a converted node, after those that the converter added to feed it."""
    added = (makers[name] for name in node.input if name in makers and name not in known)
    group = [*(each for maker in added for each in _with_helpers(maker, makers, known)), node]
    return list({first_output(each): each for each in group}.values())


def _spelling(node: NodeProto) -> object:
    attributes = {
        item.name: list(map(_spelling, item.g.node)) if item.HasField("g") else item
        for item in node.attribute
    }
    return node.op_type, list(node.input), attributes


def _named_after(source: NodeProto, group: list[NodeProto], taken: Container[str]) -> list[NodeProto]:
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
