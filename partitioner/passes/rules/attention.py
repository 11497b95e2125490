"""Remove the IsNaN guard after an attention's Softmax.

PyTorch's attention ends in Where(IsNaN(p), 0, p), so that a row that is all masked gives zeros.

The mask alone says which rows those are. Both rules take the scores to be finite, and the mask not to
hold NaN or +Inf. That rules out half types, in which a finite mask and a score can add up to -Inf.
"""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

import numpy as np
from onnx import TensorProto

from onnx_seam.graph.ops import SELECTING
from partitioner.passes.builder import (
    GraphBuilder,
    Node,
    NoMatch,
    Replacements,
    Rule,
    Value,
    is_op,
    require,
)

_LAYOUT_OPS = SELECTING - {"Flatten", "Split", "Tile", "Gather"}  # that exporters put around scores and masks


class _GuardedSoftmax(NamedTuple):
    """A guarded Softmax, and the scores and the mask that are added up for it."""

    softmax: Node
    scores: Value
    mask: Value | None


def _guard_pattern(op: Any, logits: Any, filler: Any) -> Any:
    weights = op.Softmax(logits, _outputs=["weights"])
    return op.Where(op.IsNaN(weights), filler, weights)


def _match_guard(builder: GraphBuilder, node: Node) -> _GuardedSoftmax:
    """Match the guard that ends at a Where."""
    found = builder.match(_guard_pattern, node, after="IsNaN")
    logits, softmax = found["logits"], found["weights"].producer()
    require(builder.number(found["filler"]) == 0 and builder.spec(logits) == builder.spec(node.outputs[0]))
    require(builder.spec(logits).dtype in (TensorProto.FLOAT, TensorProto.DOUBLE))
    if _are_scores(builder, logits):
        return _GuardedSoftmax(softmax, logits, None)
    require(is_op(logits.producer(), "Add"))
    for scores, mask in (logits.producer().inputs, logits.producer().inputs[::-1]):
        if _are_scores(builder, scores):
            return _GuardedSoftmax(softmax, scores, mask)
    raise NoMatch


def _are_scores(builder: GraphBuilder, value: Value) -> bool:
    """Tell whether it is a product of matrices, perhaps scaled and with a bias."""
    node = value.producer()
    if is_op(node, *_LAYOUT_OPS):
        return _are_scores(builder, node.inputs[0])
    if is_op(node, "Add", "Mul"):
        other, weight = builder.weights_last(node)
        is_modest = builder.stored(weight) is not None and np.all(np.abs(builder.array(weight)) < 1e4)
        return bool(is_modest) and _are_scores(builder, other)
    return is_op(node, "MatMul")


def _is_finite(builder: GraphBuilder, value: Value) -> bool:
    """Tell whether a mask is made only of finite constants."""
    node = value.producer()
    if builder.stored(value) is not None:
        return bool(np.isfinite(builder.array(value)).all())
    if is_op(node, "Where"):
        return all(_is_finite(builder, choice) for choice in node.inputs[1:])
    return is_op(node, *_LAYOUT_OPS) and _is_finite(builder, node.inputs[0])


def remove_guard(builder: GraphBuilder, node: Node) -> Replacements:
    """Drop the guard where the mask is finite, since no row is then all masked."""
    softmax, _, mask = _match_guard(builder, node)
    require(mask is None or _is_finite(builder, mask))
    return {node.outputs[0]: softmax.outputs[0]}


def guard_from_mask(builder: GraphBuilder, node: Node) -> Replacements:
    """Replace the guard: unmask the rows that are all masked, and multiply them by 0 afterwards."""
    softmax, scores, mask = _match_guard(builder, node)
    require(mask is not None and builder.shape(mask))
    require(builder.softmax_axis(softmax) == len(builder.shape(node.outputs[0])) - 1)
    dtype = builder.spec(scores).dtype
    number = partial(builder.constant, dtype=dtype)
    with builder.auxiliary():
        is_seen = builder.add("Cast", builder.add("Greater", mask, number(-np.inf)), to=TensorProto.INT32)
        any_seen = builder.add_with_axes("ReduceMax", is_seen, [len(builder.shape(mask)) - 1], keepdims=1)
        is_open = builder.add("Cast", any_seen, to=TensorProto.BOOL)
        safe_mask = builder.add("Where", is_open, mask, number(0))
        factor = builder.add("Cast", is_open, to=dtype)
    weights = builder.add_like(softmax, [builder.add("Add", scores, safe_mask)])
    return {node.outputs[0]: builder.add("Mul", weights, factor)}


RULES = (
    Rule("remove_softmax_guard", ("Where",), remove_guard, is_exact=True),
    Rule("softmax_guard_from_mask", ("Where",), guard_from_mask, is_exact=True),
)
