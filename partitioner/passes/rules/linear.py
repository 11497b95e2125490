"""Convert between Gemm and MatMul, and fold BatchNormalization into a Conv or into Mul and Add."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from onnx_seam.graph.tensors import HALF_TYPES, Array
from partitioner.passes.builder import (
    FLOATS,
    GraphBuilder,
    Node,
    NoMatch,
    Replacements,
    Rule,
    Value,
    attribute,
    is_op,
    known_size,
    operand,
    require,
)
from partitioner.passes.shapes import merge_axes, product

# x * scale + shift is rounded at the size of mean * scale, which then cancels. These limits on that size,
# over the result's own, keep the error near 1e-5 in float32, and near 1e-2 in float16.
_LARGEST_MEAN, _LARGEST_HALF_MEAN = 128, 16


def _transposed(builder: GraphBuilder, matrix: Value) -> Value:
    """Return the transpose of a matrix.

    A weight is stored the other way round, unless that would store it twice.
    """
    if builder.stored(matrix) is None or not builder.has_one_reader(matrix):
        return builder.add("Transpose", matrix, perm=[1, 0])
    return builder.weight(lambda: builder.array(matrix).T, builder.spec(matrix).dtype)


def gemm_as_matmul(builder: GraphBuilder, node: Node) -> Replacements:
    """Replace a Gemm by a MatMul, with a Mul and an Add where it scales or has a bias."""
    a = node.inputs[0]
    return {
        node.outputs[0]: emit_gemm(builder, node, _transposed(builder, a) if attribute(node, "transA") else a)
    }


def emit_gemm(builder: GraphBuilder, node: Node, a: Value) -> Value:
    """Add what a Gemm computes from the rows `a`, which may have any leading axes."""
    b, bias = node.inputs[1], operand(node, 2)
    dtype, alpha, beta = builder.spec(b).dtype, attribute(node, "alpha", 1), attribute(node, "beta", 1)
    require(dtype in FLOATS)
    b = _transposed(builder, b) if attribute(node, "transB") else b
    result = builder.add("MatMul", a, b)
    if alpha != 1:
        result = builder.add("Mul", result, builder.constant(alpha, dtype))
    if bias is not None and beta:
        scaled = bias if beta == 1 else builder.add("Mul", bias, builder.constant(beta, dtype))
        result = builder.add("Add", result, scaled)
    return result


def _product_and_bias(builder: GraphBuilder, node: Node) -> tuple[Node, Value | None]:
    """Match a MatMul, or the Add of a bias after one. Return the MatMul and any bias."""
    if node.op_type == "MatMul":
        return node, None
    for made, bias in (node.inputs, node.inputs[::-1]):
        if is_op(made.producer(), "MatMul") and builder.has_one_reader(made):
            shape = builder.shape(made)
            require(shape == builder.shape(node.outputs[0]))
            # Gemm stretches the bias to fit the product, but never the product to fit the bias.
            pairs = zip(shape[::-1], builder.shape(bias)[::-1], strict=False)
            require(all(own == 1 or (own == size and own is not None) for size, own in pairs))
            return made.producer(), bias
    raise NoMatch


def matmul_as_gemm(builder: GraphBuilder, node: Node, *, transposes: bool) -> Replacements:
    """Replace a MatMul, with any bias, by a Gemm. With `transposes`, it has transB set.

    Gemm takes matrices only, so the leading axes are merged before it and restored after it.
    """
    matmul, bias = _product_and_bias(builder, node)
    a, b = matmul.inputs
    shape, dtype = builder.shape(a), builder.spec(a).dtype
    require(dtype in FLOATS and shape and len(builder.shape(b)) == 2)
    inner, width = builder.shape(b)
    if bias is None:
        bias = None if builder.context.opset >= 11 else builder.constant(np.zeros(known_size(width)), dtype)
    elif len(shape) != 2:
        require(product(builder.shape(bias)[:-1]) == 1)
        if len(builder.shape(bias)) > 2:
            bias = builder.reshape(bias, builder.shape(bias), builder.shape(bias)[-1:])
    (rows,) = merge_axes(shape[:-1])
    operands = [
        a if len(shape) == 2 else builder.reshape(a, shape, (rows, inner)),
        _transposed(builder, b) if transposes else b,
        *([] if bias is None else [bias]),
    ]
    result = builder.add("Gemm", *operands, transB=int(transposes))
    if len(shape) != 2:
        result = builder.reshape(result, (rows, width), (*shape[:-1], width))
    return {node.outputs[0]: result}


def _scale_and_shift(builder: GraphBuilder, node: Node) -> tuple[Array, Array]:
    """Return what a BatchNormalization multiplies each channel by, and then adds."""
    require(not attribute(node, "training_mode") and not any(value.name for value in node.outputs[1:]))
    gamma, beta, mean, variance = (builder.array(value).astype(np.float64) for value in node.inputs[1:])
    scale = gamma / np.sqrt(variance + attribute(node, "epsilon", 1e-5))
    require(attribute(node, "spatial", 1) and np.isfinite(scale).all())
    largest = _LARGEST_HALF_MEAN if builder.spec(node.inputs[0]).dtype in HALF_TYPES else _LARGEST_MEAN
    require(np.all(np.abs(mean * scale) <= largest * np.maximum(np.abs(gamma) + np.abs(beta), 1)))
    return scale, beta - mean * scale


def _conv_batch_norm_pattern(op: Any, x: Any, weight: Any) -> Any:
    conv = op.Conv(x, weight, _allow_other_inputs=True, _outputs=["conv"])
    return op.BatchNormalization(conv, _allow_other_inputs=True)


def batch_norm_into_conv(builder: GraphBuilder, node: Node) -> Replacements:
    """Fold a BatchNormalization into the weight and the bias of the Conv before it."""
    found = builder.match(_conv_batch_norm_pattern, node, after="Conv")
    require(builder.has_one_reader(found["conv"]))
    conv, dtype = found["conv"].producer(), builder.spec(found["x"]).dtype
    weight, (scale, shift) = builder.array(found["weight"]), _scale_and_shift(builder, node)
    bias = 0 if operand(conv, 2) is None else builder.array(conv.inputs[2]).astype(np.float64)
    scaled = builder.weight(lambda: (weight.T.astype(np.float64) * scale).T, dtype)
    shifted = builder.constant(bias * scale + shift, dtype)
    result = builder.add_like(conv, [found["x"], scaled, shifted])
    builder.nodes[-1].name = builder.proto(conv).name or result.name  # pins and blame go by it
    return {node.outputs[0]: result}


def batch_norm_as_mul(builder: GraphBuilder, node: Node) -> Replacements:
    """Replace a BatchNormalization by a Mul and an Add for each channel."""
    x = node.inputs[0]
    by_channel = (-1, *[1] * (len(builder.shape(x)) - 2))
    scale, shift = (
        builder.constant(each.reshape(by_channel), builder.spec(x).dtype)
        for each in _scale_and_shift(builder, node)
    )
    return {node.outputs[0]: builder.add("Add", builder.add("Mul", x, scale), shift)}


RULES = (
    Rule("gemm_as_matmul", ("Gemm",), gemm_as_matmul),
    *(
        Rule("matmul_as_gemm", (op_type,), partial(matmul_as_gemm, transposes=transposes))
        for op_type in ("Add", "MatMul")
        for transposes in (False, True)
    ),
    Rule("batch_norm_into_conv", ("BatchNormalization",), batch_norm_into_conv),
    Rule("batch_norm_as_mul", ("BatchNormalization",), batch_norm_as_mul),
)
