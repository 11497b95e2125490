"""Keep a sum from depending on where in its file a weight happens to lie."""

from __future__ import annotations

import re

from onnx import ModelProto, TensorProto

from partitioner.model import protos
from partitioner.model.storage.scratch import ALIGNMENT
from partitioner.model.storage.stored import Model, is_on_disk, may_refer_to_files

_VIEWS = {"Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze"}
_SUMS = re.compile("Reduce|Softmax|Normalization|Pool|Einsum")


def with_summed_weights_aligned(model: Model) -> ModelProto:
    """Load the weights that a reduction reads directly, unless they are aligned in their file.

    The order of a vectorised sum depends on its data's address, and so then does its last bit.
    """
    if not may_refer_to_files(model.proto):
        return model.proto
    summed: set[str] = set()
    nodes = list(protos.all_nodes(model.proto))
    for node in reversed(nodes):
        if node.op_type in _VIEWS:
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
