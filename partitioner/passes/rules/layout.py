"""Replace ops that only move values by Reshape or Slice, or remove them."""

from __future__ import annotations

import numpy as np

from onnx_seam.graph.ops import COPIES, RESHAPES
from partitioner.passes.builder import (
    TO_THE_END,
    GraphBuilder,
    Node,
    Replacements,
    Rule,
    attribute,
    known_size,
    operand,
    require,
)

_MAYBE_COPIES = (*COPIES, "Dropout", "Expand", "Tile")


def _require_copy(builder: GraphBuilder, node: Node) -> None:
    """Give up unless the node's output equals its input."""
    spec = builder.spec(node.inputs[0])
    require(spec.is_typed and spec == builder.spec(node.outputs[0]))
    if node.op_type == "Dropout":
        require(operand(node, 2) is None or not builder.number(node.inputs[2]))
    elif node.op_type in ("Expand", "Tile"):
        require(spec.is_static)


def remove_copy(builder: GraphBuilder, node: Node) -> Replacements:
    _require_copy(builder, node)
    return {node.outputs[0]: node.inputs[0]}


def as_reshape(builder: GraphBuilder, node: Node) -> Replacements:
    """Replace a node that only changes the shape by a Reshape to a constant one."""
    if node.op_type in _MAYBE_COPIES:  # of a model's output, whose name must stay
        _require_copy(builder, node)
    x, result = node.inputs[0], node.outputs[0]
    return {result: builder.reshape(x, builder.shape(x), builder.shape(result), always=True)}


def constant_reshape(builder: GraphBuilder, node: Node) -> Replacements:
    """Replace a Reshape's computed shape by a constant.

    Open sizes that stay in place need no arithmetic: [batch, length, 12, 32] is [0, 0, 12, 32].
    """
    require(len(node.inputs) == 2 and builder.stored(node.inputs[1]) is None)
    return as_reshape(builder, node)


def gather_as_slice(builder: GraphBuilder, node: Node) -> Replacements:
    """Replace a Gather of constant indices that rise in even steps by a Slice."""
    x, result = node.inputs[0], node.outputs[0]
    shape, indices = builder.shape(x), builder.array(node.inputs[1])
    require(shape and indices.size)
    axis, flat = attribute(node, "axis", 0) % len(shape), indices.ravel().astype(np.int64)
    size = shape[axis]
    if isinstance(size, int):
        require(-size <= flat.min() and flat.max() < size)
        flat %= size
    first, last = int(flat[0]), int(flat[-1])
    step = int(flat[1]) - first if flat.size > 1 else 1
    require(step > 0 and np.all(np.diff(flat) == step) and (first < 0) == (last < 0))
    piece = builder.slice(x, axis, first, last + 1 or TO_THE_END, step)
    if indices.ndim == 1:
        return {result: piece}
    return {
        result: builder.reshape(piece, (*shape[:axis], flat.size, *shape[axis + 1 :]), builder.shape(result))
    }


def reverse_as_slice(builder: GraphBuilder, node: Node) -> Replacements:
    """Replace a ReverseSequence whose sequences all have the full length by a Slice that steps backwards."""
    x, axis = node.inputs[0], attribute(node, "time_axis", 0)
    require(np.all(builder.array(node.inputs[1]) == known_size(builder.shape(x)[axis])))
    return {node.outputs[0]: builder.slice(x, axis, -1, -TO_THE_END, -1)}


RULES = (
    Rule("remove_copy", _MAYBE_COPIES, remove_copy, is_exact=True),
    Rule("as_reshape", (*RESHAPES - {"Reshape"}, *_MAYBE_COPIES), as_reshape, is_exact=True),
    Rule("constant_reshape", ("Reshape",), constant_reshape, is_exact=True),
    Rule("gather_as_slice", ("Gather",), gather_as_slice, is_exact=True),
    Rule("reverse_as_slice", ("ReverseSequence",), reverse_as_slice, is_exact=True),
)
