"""Div, Pow, Neg and Expand as Mul."""

from __future__ import annotations

import numpy as np
from onnx import TensorProto, numpy_helper

from partitioner.model import protos
from partitioner.model.tensors import is_float
from partitioner.rewrite.drafting import (
    FLOATS,
    Draft,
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
_STEPS = (
    *("Floor", "Ceil", "Round", "Sign", "Mod", "Range"),
    *("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"),
)
_CARRIERS = (
    *("Add", "Sub", "Mul", "Div", "Neg", "Abs", "Relu", "Clip", "Min", "Max", "Cast", "Identity", "Where"),
    *("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Concat", "Slice", "Gather", "Expand"),
)
_MOST_FOLLOWED = 32


def div_as_mul(draft: Draft, node: Node) -> Replacements:
    x, result = node.inputs[0], node.outputs[0]
    dtype = draft.spec(x).dtype
    require(dtype in FLOATS)
    inverse = 1 / draft.array(node.inputs[1]).astype(np.float64)
    limits = float_limits(dtype)
    require(np.all((np.abs(inverse) >= float(limits.tiny)) & (np.abs(inverse) <= float(limits.max))))
    is_exact = np.all(np.abs(np.frexp(inverse)[0]) == 0.5)
    require(is_exact or not _reaches_a_step(draft, result))
    return {result: draft.add("Mul", x, draft.constant(inverse, dtype))}


def _reaches_a_step(draft: Draft, value: Value) -> bool:
    """41 * (1 / 41) is just under 1, so a Floor after it gives 0: there, the last bit matters."""
    followed = [value]
    for each in followed:
        for node in each.consumers():
            is_truncated = is_op(node, "Cast") and not is_float(draft.spec(node.outputs[0]).dtype)
            is_a_scale = is_op(node, "Resize", "Upsample") and node.inputs[0] is not each
            if is_op(node, *_STEPS) or is_truncated or is_a_scale:
                return True
            if is_op(node, *_CARRIERS) and len(followed) < _MOST_FOLLOWED:
                followed.append(node.outputs[0])
    return False


def pow_as_mul(draft: Draft, node: Node) -> Replacements:
    x, exponent = node.inputs[0], draft.number(node.inputs[1])
    require(exponent in range(1, _HIGHEST_POWER + 1) and draft.spec(x).dtype in FLOATS)
    require(not draft.shape(node.inputs[1]) or len(draft.shape(node.inputs[1])) <= len(draft.shape(x)))
    result = x
    for bit in f"{int(exponent):b}"[1:]:
        result = draft.add("Mul", result, result)
        if bit == "1":
            result = draft.add("Mul", result, x)
    return {node.outputs[0]: result}


def neg_as_mul(draft: Draft, node: Node) -> Replacements:
    dtype = draft.spec(node.inputs[0]).dtype
    require(dtype in FLOATS)
    return {node.outputs[0]: draft.add("Mul", node.inputs[0], draft.constant(-1, dtype))}


def expand_as_mul(draft: Draft, node: Node) -> Replacements:
    """Multiply by ones, an axis at a time, so that no constant is as large as the result."""
    result = node.outputs[0]
    new, dtype = draft.shape(result), draft.spec(result).dtype
    require(dtype in FLOATS)
    if node.op_type == "Expand":
        x, old = node.inputs[0], draft.shape(node.inputs[0])
        require(draft.stored(node.inputs[1]) is not None and product(old) and product(new))
    else:
        require(product(new))
        graph = draft.scene.typed.graph
        filler: TensorProto | None = protos.attribute(graph.nodes[graph.producer[result.name]], "value")
        x, old = draft.constant(0 if filler is None else numpy_helper.to_array(filler).item(), dtype), ()
    padded = (None,) * (len(new) - len(old)) + old
    grown = [axis for axis, size in enumerate(new) if size != padded[axis] and (size != 1 or axis == 0)]
    require(grown)
    for axis in reversed(grown):
        ones = np.ones([known_size(new[axis]), *[1] * (len(new) - axis - 1)])
        x = draft.add("Mul", x, draft.constant(ones, dtype))
    return {result: x}


RULES = (
    Rule("div_as_mul", ("Div",), div_as_mul),
    Rule("pow_as_mul", ("Pow",), pow_as_mul),
    Rule("neg_as_mul", ("Neg",), neg_as_mul),
    Rule("expand_as_mul", ("Expand", "ConstantOfShape"), expand_as_mul),
)
