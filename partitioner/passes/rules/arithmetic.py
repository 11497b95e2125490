"""Div, Pow, Neg and Expand as Mul."""

from __future__ import annotations

import numpy as np
from onnx import TensorProto, numpy_helper

from onnx_seam.graph import protos
from onnx_seam.graph.ops import COPIES, DATA_MOVEMENT
from onnx_seam.graph.tensors import is_float
from partitioner.passes.builder import (
    FLOATS,
    GraphBuilder,
    Node,
    Replacements,
    Rule,
    Value,
    float_limits,
    is_op,
    known_size,
    product,
    require,
)

_HIGHEST_POWER = 8
_DISCONTINUOUS = (
    *("Floor", "Ceil", "Round", "Sign", "Mod", "Range"),
    *("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"),
)
# An error in the last bit passes through these unchanged, or nearly so.
_PASS_THROUGH = (
    *("Add", "Sub", "Mul", "Div", "Neg", "Abs", "Relu", "Clip", "Min", "Max", "Where"),
    *COPIES,
    *DATA_MOVEMENT - {"Split", "Tile"},
)
_MAX_FOLLOWED = 32


def div_as_mul(builder: GraphBuilder, node: Node) -> Replacements:
    """Replace a division by a constant with a multiplication by its inverse."""
    x, result = node.inputs[0], node.outputs[0]
    dtype = builder.spec(x).dtype
    require(dtype in FLOATS)
    inverse = 1 / builder.array(node.inputs[1]).astype(np.float64)
    limits = float_limits(dtype)
    require(np.all((np.abs(inverse) >= float(limits.tiny)) & (np.abs(inverse) <= float(limits.max))))
    is_exact = np.all(np.abs(np.frexp(inverse)[0]) == 0.5)
    require(is_exact or not _reaches_discontinuity(builder, result))
    return {result: builder.add("Mul", x, builder.constant(inverse, dtype))}


def _reaches_discontinuity(builder: GraphBuilder, value: Value) -> bool:
    """Tell whether a value reaches a Floor, a comparison or another op whose result jumps.

    41 * (1 / 41) is just under 1, so a Floor after it gives 0: there, the last bit matters.
    """
    followed = [value]
    for each in followed:
        for node in each.consumers():
            is_truncated = is_op(node, "Cast") and not is_float(builder.spec(node.outputs[0]).dtype)
            is_a_scale = is_op(node, "Resize", "Upsample") and node.inputs[0] is not each
            if is_op(node, *_DISCONTINUOUS) or is_truncated or is_a_scale:
                return True
            if is_op(node, *_PASS_THROUGH) and len(followed) < _MAX_FOLLOWED:
                followed.append(node.outputs[0])
    return False


def pow_as_mul(builder: GraphBuilder, node: Node) -> Replacements:
    """Replace a small whole power by repeated squaring."""
    x, exponent = node.inputs[0], builder.number(node.inputs[1])
    require(exponent in range(1, _HIGHEST_POWER + 1) and builder.spec(x).dtype in FLOATS)
    require(not builder.shape(node.inputs[1]) or len(builder.shape(node.inputs[1])) <= len(builder.shape(x)))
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
        graph = builder.context.typed.graph
        filler: TensorProto | None = protos.attribute(graph.nodes[graph.producer[result.name]], "value")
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
    Rule("neg_as_mul", ("Neg",), neg_as_mul),
    Rule("expand_as_mul", ("Expand", "ConstantOfShape"), expand_as_mul),
)
