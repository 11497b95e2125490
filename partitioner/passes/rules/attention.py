"""PyTorch's attention ends in Where(IsNaN(p), 0, p), so that a row that is all masked gives zeros.

The mask alone says which rows those are. Both rules take the scores to be finite, and the mask not to
hold NaN or +Inf. That rules out half types, in which a finite mask and a score can add up to -Inf.
"""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

import numpy as np
from onnx import TensorProto

from partitioner.passes.builder import (
    GraphBuilder,
    Node,
    NoMatch,
    Replacements,
    Rule,
    Value,
    attribute,
    is_op,
    require,
)

_VIEWS = ("Reshape", "Transpose", "Squeeze", "Unsqueeze", "Expand", "Slice", "Identity")


class _Guarded(NamedTuple):
    softmax: Node
    scores: Value
    mask: Value | None


def _pattern(op: Any, logits: Any, filler: Any) -> Any:
    weights = op.Softmax(logits, _outputs=["weights"])
    return op.Where(op.IsNaN(weights), filler, weights)


def _guarded(builder: GraphBuilder, node: Node) -> _Guarded:
    found = builder.match(_pattern, node, after="IsNaN")
    logits, softmax = found["logits"], found["weights"].producer()
    require(builder.number(found["filler"]) == 0 and builder.spec(logits) == builder.spec(node.outputs[0]))
    require(builder.spec(logits).dtype in (TensorProto.FLOAT, TensorProto.DOUBLE))
    if _are_scores(builder, logits):
        return _Guarded(softmax, logits, None)
    require(is_op(logits.producer(), "Add"))
    for scores, mask in (logits.producer().inputs, logits.producer().inputs[::-1]):
        if _are_scores(builder, scores):
            return _Guarded(softmax, scores, mask)
    raise NoMatch


def _are_scores(builder: GraphBuilder, value: Value) -> bool:
    """Tell whether it is a product of matrices, perhaps scaled and with a bias."""
    node = value.producer()
    if is_op(node, *_VIEWS):
        return _are_scores(builder, node.inputs[0])
    if is_op(node, "Add", "Mul"):
        other, weight = builder.weights_last(node)
        is_modest = builder.stored(weight) is not None and np.all(np.abs(builder.array(weight)) < 1e4)
        return bool(is_modest) and _are_scores(builder, other)
    return is_op(node, "MatMul")


def _is_finite(builder: GraphBuilder, value: Value) -> bool:
    node = value.producer()
    if builder.stored(value) is not None:
        return bool(np.isfinite(builder.array(value)).all())
    if is_op(node, "Where"):
        return all(_is_finite(builder, choice) for choice in node.inputs[1:])
    return is_op(node, *_VIEWS) and _is_finite(builder, node.inputs[0])


def remove_guard(builder: GraphBuilder, node: Node) -> Replacements:
    """A finite mask leaves no row without weight."""
    softmax, _, mask = _guarded(builder, node)
    require(mask is None or _is_finite(builder, mask))
    return {node.outputs[0]: softmax.outputs[0]}


def guard_from_mask(builder: GraphBuilder, node: Node) -> Replacements:
    """Unmask the rows that are all masked, and multiply them by 0 afterwards."""
    softmax, scores, mask = _guarded(builder, node)
    require(mask is not None and builder.shape(mask))
    axis = attribute(softmax, "axis", -1 if builder.context.opset >= 13 else 1)
    require(axis in (-1, len(builder.shape(node.outputs[0])) - 1))
    dtype = builder.spec(scores).dtype
    number = partial(builder.constant, dtype=dtype)
    with builder.aside():
        is_seen = builder.add("Cast", builder.add("Greater", mask, number(-np.inf)), to=TensorProto.INT32)
        any_seen = builder.along("ReduceMax", is_seen, [len(builder.shape(mask)) - 1], keepdims=1)
        is_open = builder.add("Cast", any_seen, to=TensorProto.BOOL)
        safe_mask = builder.add("Where", is_open, mask, number(0))
        factor = builder.add("Cast", is_open, to=dtype)
    weights = builder.add_like(softmax, [builder.add("Add", scores, safe_mask)])
    return {node.outputs[0]: builder.add("Mul", weights, factor)}


RULES = (
    Rule("remove_softmax_guard", ("Where",), remove_guard),
    Rule("softmax_guard_from_mask", ("Where",), guard_from_mask),
)
