"""Find which values of a mask mean "attend" and "ignore", from what each adds to attention's scores.

Exporters use 1 and 0, 0 and 1, 0 and a large negative number, or the integers that those are quantised to.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto

from onnx_seam.data.flat_graph import FlatGraph
from onnx_seam.graph import protos
from onnx_seam.graph.ops import CONVERTERS, DATA_MOVEMENT, DEQUANTIZE
from onnx_seam.graph.tensors import Array, is_float, is_integer, numpy_dtype

MASKED_OUT = -1e4  # which float16 can hold
_LEAST_GAP = 10  # between the two in the scores; a smaller one is a bias, and hides nothing
_MASK_OPERANDS = {
    ("", "Attention", 3),
    ("com.microsoft", "MultiHeadAttention", 5),
    ("com.microsoft", "GroupQueryAttention", 10),
}
_WITH_A_NUMBER: dict[str, Callable[[Any, Any], Any]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": operator.truediv,
    "Equal": operator.eq,
    "Greater": operator.gt,
    "Less": operator.lt,
}


def mask_values(flat: FlatGraph, name: str) -> tuple[float, float] | None:
    """Return the values with which an input shows a key, and hides it; or None if it is no mask."""
    dtype = flat.inputs[name].dtype
    pairs = [(1.0, 0.0), (0.0, 1.0)]
    if is_float(dtype):
        pairs.append((0, MASKED_OUT))
    elif is_integer(dtype):
        quantizers = (
            node for node, at in flat.readers.get(name, ()) if node.op_type == DEQUANTIZE and not at
        )
        pairs += [(_zero_point(flat, node), np.iinfo(numpy_dtype(dtype)).min) for node in quantizers]
    for added in _added_to_scores(flat, name, np.array(pairs, np.float64)):
        for pair, (attended, hidden) in zip(pairs, added.tolist(), strict=True):
            if attended - hidden >= _LEAST_GAP and abs(attended) < _LEAST_GAP:
                return pair
    return None


def _added_to_scores(flat: FlatGraph, name: str, values: Array) -> Iterator[Array]:
    """Follow values of an input through scalar arithmetic, and yield what they come to at each attention."""
    pending, seen = [(name, values)], {name}
    for current, held in pending:
        for node, position in flat.readers.get(current, ()):
            with np.errstate(all="ignore"):
                if (added := _at_attention(flat, node, position, held)) is not None:
                    yield added
                elif node.output[0] not in seen:
                    made = _node_result(flat, node, position, held, current == name)
                    if made is not None:
                        seen.add(node.output[0])
                        pending.append((node.output[0], made))


def _at_attention(flat: FlatGraph, node: NodeProto, position: int, values: Array) -> Array | None:
    """Return what an operand adds to the scores, in a fused attention or just before a Softmax."""
    if (protos.domain_of(node), node.op_type, position) in _MASK_OPERANDS:
        is_flag = (
            values.dtype == bool
            or getattr(flat.inputs.get(node.input[position]), "dtype", 0) == TensorProto.BOOL
        )
        return np.where(values, 0, MASKED_OUT) if is_flag else values
    if node.op_type not in ("Add", "Where") or not _is_before_attention(flat, node.output[0]):
        return None
    if node.op_type == "Add":
        return values.astype(np.float64) if node.input[1 - position] in flat.producers else None
    filled, kept = (flat.scalar(each) or 0 for each in node.input[1:])
    return np.where(values, filled, kept) if not position else None


def _is_before_attention(flat: FlatGraph, name: str) -> bool:
    readers = (node for node, _ in flat.uses(flat.downstream(name, CONVERTERS)) if node.op_type == "Softmax")
    weights = [each for node in readers for each in flat.downstream(node.output[0], CONVERTERS)]
    return any(node.op_type == "MatMul" for node, _ in flat.uses(weights))


def _node_result(
    flat: FlatGraph, node: NodeProto, position: int, values: Array, is_stored: bool
) -> Array | None:
    """Return what a node makes of some values, or None if that depends on more than numbers."""
    op = node.op_type
    if op == DEQUANTIZE and is_stored and not position:  # any later one only undoes a QuantizeLinear
        scale = flat.scalar(node.input[1])
        return None if scale is None else (values - _zero_point(flat, node)) * scale
    if op == "Not" or (op == "Cast" and protos.attribute(node, "to") == TensorProto.BOOL):
        return np.asarray((values != 0) != (op == "Not"))
    if op == "Cast":
        return values.astype(np.float64)
    if op in DATA_MOVEMENT | CONVERTERS:
        return values if not position or op == "Concat" else None
    if op == "Where" and not position:
        first, second = map(flat.scalar, node.input[1:])
        return None if first is None or second is None else np.where(values, first, second)
    if op in _WITH_A_NUMBER and (number := flat.scalar(node.input[1 - position])) is not None:
        operands = values.astype(np.float64), number
        return np.asarray(_WITH_A_NUMBER[op](*operands[:: -1 if position else 1]))
    return None


def _zero_point(flat: FlatGraph, node: NodeProto) -> float:
    return flat.scalar([*node.input, ""][2]) or 0
