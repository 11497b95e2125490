"""Read and copy ONNX messages, including the bodies of If, Loop and Scan and of functions.

A repeated field is sliced before a loop over it, since protobuf's own iteration takes twice as long.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any, TypeVar

import numpy as np
from google.protobuf.message import Message
from onnx import (
    FunctionProto,
    GraphProto,
    ModelProto,
    NodeProto,
    SparseTensorProto,
    TensorProto,
    defs,
    helper,
    numpy_helper,
)

from onnx_seam.graph.tensors import stored_bytes

M = TypeVar("M", bound=Message)
FunctionKey = tuple[str, str, str]

_RANDOM_OPS = {"RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
_RANDOM_OPS |= {"Bernoulli", "Multinomial"}
# Dropout is random only in training, which this input switches on.
_TRAINING_INPUT = {"Dropout": 2, "BitmaskDropout": 2, "BiasDropout": 4, "BitmaskBiasDropout": 4}


def copied(message: M) -> M:
    copy = type(message)()
    copy.CopyFrom(message)
    return copy


def copied_without(message: M, *left_out: str) -> M:
    """Copy a message without paying for the fields left out."""
    kept = {}
    for field, value in message.ListFields():
        if field.name not in left_out:
            # Protobuf reads text that is not UTF-8 as bytes, and then refuses to take it back.
            is_invalid_utf8 = field.type == field.TYPE_STRING and isinstance(value, bytes)
            kept[field.name] = value.decode(errors="replace") if is_invalid_utf8 else value
    return type(message)(**kept)


def copied_without_in_graph(model: ModelProto, *left_out: str) -> ModelProto:
    """Copy a model without paying for some fields of its main graph."""
    copy = copied_without(model, "graph")
    copy.graph.CopyFrom(copied_without(model.graph, *left_out))
    return copy


def domain_of(item: Any) -> str:
    """Return the domain of a node, function or opset, with the default one always spelt as empty."""
    return "" if item.domain == "ai.onnx" else str(item.domain)


def opset_of(model: ModelProto) -> int:
    """Return the version of the standard ops that a model imports, or 0."""
    return opsets_of(model).get("", 0)


def opsets_of(owner: ModelProto | FunctionProto) -> dict[str, int]:
    return {domain_of(entry): entry.version for entry in owner.opset_import}


def is_op(node: NodeProto, *op_types: str) -> bool:
    """Tell whether a node is one of these ops of the default domain."""
    return node.op_type in op_types and not domain_of(node)


def is_standard(node: NodeProto) -> bool:
    """Tell whether onnx defines a node's op.

    Some vendors put their own ops in the default domain, so the domain alone does not tell.
    """
    return defs.has(node.op_type, domain_of(node))


@cache
def op_version(op_type: str, opset: int, domain: str = "") -> int:
    """Return the opset in which an op last changed, up to this one. It is 0 for an op that onnx lacks."""
    is_known = defs.has(op_type, opset, domain)
    return int(defs.get_schema(op_type, opset, domain).since_version) if is_known else 0


def attribute(node: NodeProto, name: str, default: Any = None) -> Any:
    """Return the value of a node's attribute, or `default` if it is absent or left to a caller."""
    for item in node.attribute[:]:
        if item.name == name and not item.ref_attr_name:
            return helper.get_attribute_value(item)
    return default


def first_output(node: NodeProto) -> str:
    """Return a node's first output, which identifies it in its graph, as its name may not."""
    return next(filter(None, node.output), "")


def label(node: NodeProto) -> str:
    """Name a node for people: by its name, or else by what it makes."""
    return node.name or f"{node.op_type} making {first_output(node) or 'nothing'}"


def bodies(node: NodeProto) -> Iterator[GraphProto]:
    """Yield the subgraphs that a node holds directly."""
    for item in node.attribute[:]:
        if item.HasField("g"):
            yield item.g
        elif item.graphs:
            yield from item.graphs


def nested_nodes(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    """Yield the nodes and those of their bodies."""
    for node in nodes:
        yield node
        if node.attribute:
            for body in bodies(node):
                yield from nested_nodes(body.node)


def all_nodes(model: ModelProto) -> Iterator[NodeProto]:
    """Yield every node, in bodies and functions too."""
    yield from nested_nodes(model.graph.node[:])
    for function in model.functions:
        yield from nested_nodes(function.node)


def _nodes_with_attributes(*scopes: GraphProto | FunctionProto) -> Iterator[NodeProto]:
    """Yield the nodes that can hold a body or a tensor, at any depth."""
    for scope in scopes:
        for node in [node for node in scope.node[:] if node.attribute]:
            yield node
            yield from _nodes_with_attributes(*bodies(node))


def all_graphs(model: ModelProto) -> Iterator[GraphProto]:
    """Yield the main graph and every body, each before those inside it."""
    yield model.graph
    for node in _nodes_with_attributes(model.graph, *model.functions):
        yield from bodies(node)


def all_tensors(model: ModelProto) -> Iterator[tuple[TensorProto, bool]]:
    """Yield every tensor, and whether runtimes accept it as external data."""
    yield from _graph_tensors(model.graph)
    for node in _nodes_with_attributes(model.graph, *model.functions):
        yield from _attribute_tensors(node)


def node_tensors(node: NodeProto) -> Iterator[TensorProto]:
    """Yield the tensors inside a node, at any depth."""
    return (tensor for inner in nested_nodes([node]) for tensor, _ in _attribute_tensors(inner))


def _attribute_tensors(node: NodeProto) -> Iterator[tuple[TensorProto, bool]]:
    """Yield the tensors in a node's own attributes, as `all_tensors` does."""
    for item in node.attribute[:]:
        if item.HasField("t"):
            yield item.t, node.op_type == "Constant"
        elif item.HasField("g"):
            yield from _graph_tensors(item.g)
        elif item.HasField("sparse_tensor"):
            yield from _sparse_tensors([item.sparse_tensor])
        elif item.tensors or item.graphs or item.sparse_tensors:
            yield from ((tensor, False) for tensor in item.tensors)
            yield from _sparse_tensors(item.sparse_tensors)
            for graph in item.graphs:
                yield from _graph_tensors(graph)


def _graph_tensors(graph: GraphProto) -> Iterator[tuple[TensorProto, bool]]:
    yield from ((tensor, True) for tensor in graph.initializer)
    yield from _sparse_tensors(graph.sparse_initializer)


def _sparse_tensors(items: Iterable[Any]) -> Iterator[tuple[TensorProto, bool]]:
    for item in items:
        yield from ((item.values, False), (item.indices, False))


def constant_tensor(node: NodeProto) -> TensorProto | None:
    """Return the dense value of a Constant node, however it is spelt."""
    if not is_op(node, "Constant") or not node.attribute or node.attribute[0].ref_attr_name:
        return None
    item = node.attribute[0]
    if item.name == "value":
        return item.t
    kinds = {"value_int": np.int64, "value_float": np.float32, "value_string": object}
    kind = kinds.get(item.name.removesuffix("s"))
    return None if kind is None else numpy_helper.from_array(np.array(helper.get_attribute_value(item), kind))


def weight_bytes(weight: TensorProto | SparseTensorProto) -> int:
    if isinstance(weight, SparseTensorProto):
        return stored_bytes(weight.values) + stored_bytes(weight.indices)
    return stored_bytes(weight)


def held_bytes(node: NodeProto) -> int:
    """Return the size of the weights inside a node: a Constant's value, or those of its bodies."""
    if not node.attribute:
        return 0
    value = constant_tensor(node)
    return sum(map(stored_bytes, node_tensors(node) if value is None else [value]))


def reads(node: NodeProto) -> tuple[str, ...]:
    """Return what a node reads, once each: its inputs, then what its bodies capture."""
    names = dict.fromkeys(node.input[:])
    if node.attribute:
        for body in bodies(node):
            names.update(dict.fromkeys(_captures(body)))
    names.pop("", None)
    return tuple(names)


def _captures(body: GraphProto) -> list[str]:
    """Return the tensors of outer scopes that a body reads."""
    used = [name for node in body.node for name in reads(node)] + [value.name for value in body.output]
    local = defined_names(body)
    return [name for name in used if name not in local]


def defined_names(graph: GraphProto) -> set[str]:
    """Return the tensors that a graph itself defines, not counting its bodies."""
    names = {value.name for value in graph.input} | {tensor.name for tensor in graph.initializer}
    names.update(sparse.values.name for sparse in graph.sparse_initializer)
    names.update(name for node in graph.node for name in node.output)
    return names


def all_names(model: ModelProto) -> set[str]:
    """Return the name of every tensor, in bodies and functions too."""
    names = {name for graph in all_graphs(model) for name in defined_names(graph)}
    for function in model.functions:
        names.update(function.input, *(node.output for node in function.node))
    return names


def function_table(model: ModelProto) -> dict[FunctionKey, FunctionProto]:
    return {(domain_of(item), item.name, item.overload): item for item in model.functions}


def function_key(node: NodeProto) -> FunctionKey:
    return domain_of(node), node.op_type, node.overload


def called_functions(
    nodes: Iterable[NodeProto], table: dict[FunctionKey, FunctionProto]
) -> dict[FunctionKey, FunctionProto]:
    """Return the functions that the nodes call, directly or not."""
    called: dict[FunctionKey, FunctionProto] = {}
    pending = [nodes] if table else []
    while pending:
        for key in map(function_key, nested_nodes(pending.pop())):
            if key in table and key not in called:
                called[key] = table[key]
                pending.append(table[key].node)
    return {key: function for key, function in table.items() if key in called} if called else {}


def executed_nodes(node: NodeProto, table: dict[FunctionKey, FunctionProto]) -> Iterator[NodeProto]:
    """Yield a node, and those in its bodies and in the functions that it calls."""
    yield from nested_nodes([node])
    for function in called_functions([node], table).values():
        yield from nested_nodes(function.node)


def is_random(node: NodeProto) -> bool:
    """Tell whether a node may draw random numbers."""
    if node.op_type in _TRAINING_INPUT:
        return any(node.input[_TRAINING_INPUT[node.op_type] :])
    return node.op_type in _RANDOM_OPS


def has_random_nodes(model: ModelProto) -> bool:
    return any(map(is_random, all_nodes(model)))
