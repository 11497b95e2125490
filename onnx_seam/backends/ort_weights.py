"""Prepare weights for onnxruntime: align those that are summed, and rearrange large ones only once."""

from __future__ import annotations

import re
from collections.abc import Callable

from onnx import ModelProto, TensorProto

from onnx_seam.backends.base import Session
from onnx_seam.graph import protos
from onnx_seam.graph.index import Graph
from onnx_seam.graph.ops import (
    REARRANGING,
    VIEWS,
)
from onnx_seam.graph.slicing import Slicer
from onnx_seam.graph.storage.model import Model, is_on_disk, may_refer_to_files
from onnx_seam.graph.storage.scratch import ALIGNMENT
from onnx_seam.graph.tensors import TensorSpec, Values, spec_of_array

_SUMS = re.compile("Reduce|Softmax|Normalization|Pool|Einsum")
_HOISTED_OPS = REARRANGING | {"Concat"}


def with_summed_weights_aligned(model: Model) -> ModelProto:
    """Load the weights that a reduction reads directly, unless they are aligned in their file.

    The order of a vectorised sum depends on its data's address, and so then does its last bit.
    """
    if not may_refer_to_files(model.proto):
        return model.proto
    summed: set[str] = set()
    nodes = list(protos.all_nodes(model.proto))
    for node in reversed(nodes):
        if node.op_type in VIEWS:
            summed.update(node.input[:1] if summed.intersection(node.output) else ())
        elif _SUMS.search(node.op_type):
            summed.update(node.input if node.op_type == "Einsum" else node.input[:1])

    def misaligned(proto: ModelProto) -> list[TensorProto]:
        tensors = [t for graph in protos.all_graphs(proto) for t in graph.initializer if t.name in summed]
        constants = (n for n in protos.all_nodes(proto) if n.op_type == "Constant" and n.output[0] in summed)
        tensors += [tensor for node in constants for tensor in protos.node_tensors(node)]
        return [
            tensor for tensor in tensors if is_on_disk(tensor) and model.extent(tensor).offset % ALIGNMENT
        ]

    if not summed or not misaligned(model.proto):
        return model.proto
    proto = protos.copied(model.proto)
    for tensor in misaligned(proto):
        model.inline(tensor)
    return proto


def hoisted(model: Model, load: Callable[[Model], Session]) -> tuple[Model, Values]:
    """Return the model without the nodes that only move large weights, and the inputs in their place."""
    graph = Graph(model)
    moved, made = set[int](), set[str]()
    for index in sorted(graph.constant):
        reads, writes = graph.reads[index], graph.writes[index]
        is_large = any(name in made or _is_large(graph, name) for name in reads)
        is_at_hand = all(name in made or graph.stored(name) is not None for name in reads)
        if (
            protos.is_op(graph.nodes[index], *_HOISTED_OPS)
            and is_large
            and is_at_hand
            and graph.outputs.keys().isdisjoint(writes)
        ):
            moved.add(index)
            made.update(writes)
    wanted = [name for name in sorted(made) if not moved.issuperset(graph.readers.get(name, ()))]
    if not wanted:
        return model, {}
    alone = Slicer(graph, {}).slice(
        model.name, graph.ancestors(wanted), [], dict.fromkeys(wanted, TensorSpec())
    )
    values, proto = load(alone).run({}), protos.copied(model.proto)
    del proto.graph.node[:]
    proto.graph.node.extend(node for index, node in enumerate(graph.nodes) if index not in moved)
    for name, value in values.items():
        proto.graph.input.add(name=name, type=spec_of_array(value).to_proto())
    return model.with_proto(proto), values


def _is_large(graph: Graph, name: str) -> bool:
    tensor = graph.stored(name)
    return isinstance(tensor, TensorProto) and is_on_disk(tensor)
