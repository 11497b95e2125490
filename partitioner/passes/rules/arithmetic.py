"""Div, Pow, Neg and Expand as Mul."""

from __future__ import annotations

import numpy as np
from onnx import TensorProto, numpy_helper

from onnx_seam.graph import protos
from onnx_seam.graph.tensors import float_limits
from partitioner.passes.builder import (
    FLOATS,
    GraphBuilder,
    Node,
    Replacements,
    Rule,
    known_size,
    require,
)
from partitioner.passes.shapes import product

_HIGHEST_POWER = 8


def div_as_mul(builder: GraphBuilder, node: Node) -> Replacements:
    """Replace a division by a constant with a multiplication by its inverse."""
    x, result = node.inputs[0], node.outputs[0]
    dtype = builder.spec(x).dtype
    require(dtype in FLOATS)
    inverse = 1 / builder.array(node.inputs[1]).astype(np.float64)
    limits = float_limits(dtype)
    require(np.all((np.abs(inverse) >= float(limits.tiny)) & (np.abs(inverse) <= float(limits.max))))
    builder.is_exact = bool(np.all(np.abs(np.frexp(inverse)[0]) == 0.5))  # powers of two
    return {result: builder.add("Mul", x, builder.constant(inverse, dtype))}


def pow_as_mul(builder: GraphBuilder, node: Node) -> Replacements:
    """Replace a small whole power by repeated squaring."""
    x, exponent = node.inputs[0], builder.number(node.inputs[1])
    require(exponent in range(1, _HIGHEST_POWER + 1) and builder.spec(x).dtype in FLOATS)
    require(not builder.shape(node.inputs[1]) or len(builder.shape(node.inputs[1])) <= len(builder.shape(x)))
    builder.is_exact = exponent <= 2  # one product is rounded once, as the power is
    result = x
    for bit in f"{int(exponent):b}"[1:]:
        result = builder.add("Mul", result, result)
        if bit == "1":
            result = builder.add("Mul", result, x)
    return {node.outputs[0]: result}


def neg_as_mul(builder: GraphBuilder, node: Node) -> Replacements:
    dtype = builder.spec(node.inputs[0]).dtype
    require(dtype in FLOATS)
    return {node.outputs[0]: builder.add("Mul", node.inputs[0], builder.constant(-1, dtype))}


def expand_as_mul(builder: GraphBuilder, node: Node) -> Replacements:
    """Replace Expand or ConstantOfShape by multiplying with ones.

    It goes an axis at a time, so that no constant is as large as the result.
    """
    result = node.outputs[0]
    new, dtype = builder.shape(result), builder.spec(result).dtype
    require(dtype in FLOATS)
    if node.op_type == "Expand":
        x, old = node.inputs[0], builder.shape(node.inputs[0])
        require(builder.stored(node.inputs[1]) is not None and product(old) and product(new))
    else:
        require(product(new))
        filler: TensorProto | None = protos.attribute(builder.proto(node), "value")
        x, old = builder.constant(0 if filler is None else numpy_helper.to_array(filler).item(), dtype), ()
    padded = (None,) * (len(new) - len(old)) + old
    grown = [axis for axis, size in enumerate(new) if size != padded[axis] and (size != 1 or axis == 0)]
    require(grown)
    for axis in reversed(grown):
        ones = np.ones([known_size(new[axis]), *[1] * (len(new) - axis - 1)])
        x = builder.add("Mul", x, builder.constant(ones, dtype))
    return {result: x}


RULES = (
    Rule("div_as_mul", ("Div",), div_as_mul),
    Rule("pow_as_mul", ("Pow",), pow_as_mul),
    Rule("neg_as_mul", ("Neg",), neg_as_mul, is_exact=True),
    Rule("expand_as_mul", ("Expand", "ConstantOfShape"), expand_as_mul, is_exact=True),
)
