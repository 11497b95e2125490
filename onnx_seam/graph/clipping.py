"""The values of a tensor that its readers cannot tell apart, and that a quantiser may therefore clip."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from onnx import NodeProto

from onnx_seam.graph import protos
from onnx_seam.graph.index import Graph
from onnx_seam.graph.ops import DATA_MOVEMENT, DEQUANTIZE, QUANTIZE, SHAPE_OPS
from onnx_seam.graph.tensors import Value, dtype_of, is_float

_COMMUTING_WITH_CLIP = DATA_MOVEMENT | {
    DEQUANTIZE,
    "MaxPool",
    "GlobalMaxPool",
    "DepthToSpace",
    "SpaceToDepth",
}


class KeptRange(NamedTuple):
    """The values of a tensor that its readers tell apart. Before a Relu, all negative ones are the same."""

    low: float = -math.inf
    high: float = math.inf

    def clipped(self, value: Value) -> Value:
        if self == KeptRange() or not is_float(dtype_of(value)):
            return value
        with np.errstate(over="ignore"):
            return np.asarray(np.clip(value, self.low, self.high), value.dtype)


_SIGMOID_END = 12
_FLAT_BEYOND = {
    "Sigmoid": KeptRange(-_SIGMOID_END, _SIGMOID_END),
    "Tanh": KeptRange(-6, 6),
    "Gelu": KeptRange(low=-5),
    "HardSwish": KeptRange(low=-3),
}


def kept_range(graph: Graph, name: str) -> KeptRange:
    """Return the range outside which every reader of a tensor clips it, at once or after moving it."""
    low, high, pending = math.inf, -math.inf, [name]
    for tensor in pending:
        if tensor in graph.outputs:
            return KeptRange()
        for node in graph.reader_nodes(tensor):
            if _commutes_with_clip(graph, node):
                pending += (made for made in node.output if made not in pending)
            elif node.op_type not in SHAPE_OPS:
                bounds = _flat_beyond(graph, node)
                low, high = min(low, bounds.low), max(high, bounds.high)
    return KeptRange(low, high) if low < high else KeptRange()


def _commutes_with_clip(graph: Graph, node: NodeProto) -> bool:
    if node.op_type == QUANTIZE:
        return all(graph.op_types[at] == DEQUANTIZE for at in graph.readers.get(node.output[0], ()))
    if node.op_type == "Cast":
        return is_float(protos.attribute(node, "to", 0))
    return node.op_type in _COMMUTING_WITH_CLIP and not (node.op_type == "MaxPool" and node.output[1:])


def _flat_beyond(graph: Graph, node: NodeProto) -> KeptRange:
    """Return the range beyond which an activation's result does not change, or by under a step of 16 bits."""
    if protos.is_op(node, "HardSigmoid") and (slope := protos.attribute(node, "alpha", 0.2)) > 0:
        offset = protos.attribute(node, "beta", 0.5)
        return KeptRange(-offset / slope, (1 - offset) / slope)
    if protos.is_op(node, "Mul"):
        gates = (graph.producer_node(name) for name in node.input)
        is_silu = any(
            each and protos.is_op(each, "Sigmoid") and each.input[0] in node.input for each in gates
        )
        return KeptRange(low=-_SIGMOID_END) if is_silu else KeptRange()
    return _FLAT_BEYOND[node.op_type] if protos.is_op(node, *_FLAT_BEYOND) else clip_bounds(graph, node)


def clip_bounds(graph: Graph, node: NodeProto) -> KeptRange:
    """Return the range of a Relu, or of a Clip with stored bounds; for any other node, all numbers."""
    if not protos.is_op(node, "Clip"):
        return KeptRange(low=0) if protos.is_op(node, "Relu") else KeptRange()
    bounds = [protos.attribute(node, "min", -math.inf), protos.attribute(node, "max", math.inf)]
    for at, name in enumerate(node.input[1:]):
        stored = graph.array(name) if name and graph.is_constant(name) else None
        if name and stored is None:
            return KeptRange()
        bounds[at] = bounds[at] if stored is None else float(stored.item())
    return KeptRange(*bounds)
