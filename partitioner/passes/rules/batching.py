"""Undo the merging of leading axes around a product, which takes shape arithmetic where sizes are dynamic."""

from __future__ import annotations

from onnx_seam.graph.ops import SHAPE_OPS
from onnx_seam.graph.tensors import Shape
from partitioner.passes.builder import (
    GraphBuilder,
    Node,
    Replacements,
    Rule,
    Value,
    attribute,
    is_op,
    operand,
    require,
    transpose_order,
)
from partitioner.passes.rules.linear import emit_gemm

_BY_ROW = ("Gemm", "MatMul", "Transpose", "Softmax")


def _unmerged(builder: GraphBuilder, value: Value, leading: Shape) -> Value:
    """Compute a value with its first axis divided into `leading`, from before those were merged."""
    node, shape = value.producer(), builder.shape(value)
    require(shape and None not in shape[1:])
    if is_op(node, "Reshape", "Flatten"):
        return builder.reshape(node.inputs[0], builder.shape(node.inputs[0]), (*leading, *shape[1:]))
    require(is_op(node, *_BY_ROW) and value.name not in builder.context.kept)
    require(sum(not is_op(reader, *SHAPE_OPS) for reader in value.consumers()) == 1)
    source, added = builder.shape(node.inputs[0]), len(leading) - 1
    require(len(source) == len(shape) > 1 and source[0] is not None and source[0] == shape[0])
    x = _unmerged(builder, node.inputs[0], leading)
    if node.op_type == "Transpose":
        first, *others = transpose_order(node, len(shape))
        require(first == 0)
        return builder.transpose(x, [*range(len(leading)), *(axis + added for axis in others)])
    builder.is_exact = False
    if node.op_type == "Softmax":
        require(axis := builder.softmax_axis(node))
        return builder.softmax(x, axis + added, len(shape) + added)
    if node.op_type == "Gemm":
        require(not attribute(node, "transA"))
        require(operand(node, 2) is None or builder.shape(node.inputs[2])[:-1] in ((), (1,)))
        return emit_gemm(builder, node, x)
    other = node.inputs[1]
    if len(builder.shape(other)) == 2:
        return builder.add("MatMul", x, other)
    require(len(builder.shape(other)) == len(shape) and builder.shape(other)[0] == shape[0])
    return builder.add("MatMul", x, _unmerged(builder, other, leading))


def keep_leading_axes(builder: GraphBuilder, node: Node) -> Replacements:
    """Replace a Reshape that divides the first axis again by ops that never merged it."""
    x, result = node.inputs[0], node.outputs[0]
    require(is_op(x.producer(), *_BY_ROW))
    old, new = builder.shape(x), builder.shape(result)
    count = len(new) - len(old) + 1
    require(count > 1 and None not in new and new[count:] == old[1:])
    return {result: _unmerged(builder, x, new[:count])}


RULES = (Rule("keep_leading_axes", ("Reshape",), keep_leading_axes, is_exact=True),)
