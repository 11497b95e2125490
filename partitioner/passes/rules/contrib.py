"""onnxruntime's fused products and attention as standard ops. Its norms and Gelus are with their kind."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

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
    contrib,
    known_size,
    operand,
    require,
)
from partitioner.passes.rules.activations import UNFUSE
from partitioner.passes.rules.permutation import Shaped

_PARAMETERS = {  # the attributes of each activation that may be fused, in the order of its parameters
    **dict.fromkeys(("Relu", "Tanh", "Sigmoid", "Softplus", "Softsign", "HardSwish"), ()),
    **dict.fromkeys(("LeakyRelu", "Elu", "ThresholdedRelu"), ("alpha",)),
    "HardSigmoid": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
}


def _standard(builder: GraphBuilder, node: Node, op_type: str, inputs: Sequence[Value | None]) -> Value:
    """Add the standard op that a fused one starts with, and give it the attributes that are its own."""
    own = {name: attribute(node, name) for name in node.attributes if not name.startswith("activation")}
    return builder.add(op_type, *(value for value in inputs if value is not None), **own)


def unfuse_conv(builder: GraphBuilder, node: Node) -> Replacements:
    """Replace a FusedConv by a Conv, the Add of any fourth operand, and the activation."""
    result = builder.total(_standard(builder, node, "Conv", node.inputs[:3]), operand(node, 3))
    activation, values = attribute(node, "activation", b"").decode(), attribute(node, "activation_params", ())
    if activation == "Clip":
        require(len(values) == 2)
        result = builder.clip(result, values[0], values[1], builder.spec(node.inputs[0]).dtype)
    elif activation:
        require(activation in _PARAMETERS and len(values) == len(_PARAMETERS[activation]))
        result = builder.add(activation, result, **dict(zip(_PARAMETERS[activation], values, strict=True)))
    return {node.outputs[0]: result}


def unfuse_gemm(builder: GraphBuilder, node: Node) -> Replacements:
    activation = attribute(node, "activation", b"").decode()
    require(activation in _PARAMETERS and (operand(node, 2) is not None or builder.context.opset >= 11))
    settings = {name: attribute(node, f"activation_{name}") for name in _PARAMETERS[activation]}
    return {
        node.outputs[0]: builder.add(activation, _standard(builder, node, "Gemm", node.inputs), **settings)
    }


def unfuse_matmul(builder: GraphBuilder, node: Node) -> Replacements:
    """Replace a FusedMatMul by a MatMul between Transposes and a Mul."""

    def arranged(x: Value, side: str) -> Value:
        order = list(range(len(builder.shape(x))))
        if attribute(node, f"transBatch{side}"):  # the rows come first, and then the batch
            require(len(order) > 2)
            order = [*order[1:-1], 0, order[-1]]
        if attribute(node, f"trans{side}"):
            order[-2:] = order[-2:][::-1]
        return builder.transpose(x, order)

    result = builder.add("MatMul", arranged(node.inputs[0], "A"), arranged(node.inputs[1], "B"))
    if (alpha := attribute(node, "alpha", 1)) != 1:
        result = builder.add("Mul", result, builder.constant(alpha, builder.spec(node.inputs[0]).dtype))
    return {node.outputs[0]: result}


def unfuse_quick_gelu(builder: GraphBuilder, node: Node) -> Replacements:
    x, alpha = node.inputs[0], attribute(node, "alpha", 1.702)
    scaled = x if alpha == 1 else builder.add("Mul", x, builder.constant(alpha, builder.spec(x).dtype))
    return {node.outputs[0]: builder.add("Mul", x, builder.add("Sigmoid", scaled))}


def _positions(builder: GraphBuilder, length: int | str | None) -> Value:
    """Add 0, 1, 2... as floats. A dynamic length comes from a model's input, which is there at once."""
    number, typed = partial(builder.constant, dtype=TensorProto.FLOAT), builder.context.typed
    if isinstance(length, int):
        return number(np.arange(length))
    require(length is not None)
    for name in typed.graph.inputs:
        if length in (shape := typed.types[name].shape or ()):
            sizes = builder.add("Shape", builder.context.values[name])
            size = builder.add("Gather", sizes, builder.constant(shape.index(length)))
            return builder.add("Range", number(0), builder.add("Cast", size, to=TensorProto.FLOAT), number(1))
    raise NoMatch


def _mask_term(builder: GraphBuilder, node: Node, mask: Value, keys: int | str | None) -> Value:
    """Add what a mask of keys, or a count of them for each row of the batch, adds to the scores."""
    (batch, *rest), dtype = builder.shape(mask), builder.spec(node.inputs[0]).dtype
    require(rest in ([], [keys]) and batch == builder.shape(node.inputs[0])[0] and batch is not None)
    with builder.auxiliary():
        wide = builder.add(
            "Cast", builder.add_with_axes("Unsqueeze", mask, range(1, 4 - len(rest))), to=TensorProto.FLOAT
        )
        places = builder.constant(0, TensorProto.FLOAT) if rest else _positions(builder, keys)
        filler = builder.constant(attribute(node, "mask_filter_value", -1e4), dtype)
        return builder.add("Where", builder.add("Greater", wide, places), builder.constant(0, dtype), filler)


def _attend(
    builder: GraphBuilder, node: Node, projected: Sequence[Shaped], mask: Value | None, bias: Value | None
) -> Value:
    """Add attention over queries, keys and values that are each [batch, length, heads * size]."""
    heads, dtype = attribute(node, "num_heads"), builder.spec(node.inputs[0]).dtype
    require(all(len(each.shape) == 3 for each in projected))
    query, key, value = (
        builder.transpose(
            each.reshaped(builder, (*each.shape[:2], heads, known_size(each.shape[2]) // heads)), order
        )
        for each, order in zip(projected, ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3]), strict=True)
    )
    (batch, queries, width), (_, keys, _), (_, _, result_width) = (each.shape for each in projected)
    scale = attribute(node, "scale") or (known_size(width) // heads) ** -0.5
    scores = builder.add("MatMul", builder.add("Mul", query, builder.constant(scale, dtype)), key)
    require(not attribute(node, "unidirectional"))
    scores = builder.total(scores, bias, None if mask is None else _mask_term(builder, node, mask, keys))
    mixed = builder.transpose(builder.add("MatMul", builder.softmax(scores, 3, 4), value), [0, 2, 1, 3])
    by_head = (batch, queries, heads, known_size(result_width) // heads)
    return builder.reshape(mixed, by_head, (batch, queries, result_width))


def unfuse_attention(builder: GraphBuilder, node: Node) -> Replacements:
    """Replace an encoder's Attention, which has the three projections in it."""
    x, weight, dtype = node.inputs[0], builder.array(node.inputs[1]), builder.spec(node.inputs[0]).dtype
    require(operand(node, 4) is None and not attribute(node, "do_rotary"))
    widths = attribute(node, "qkv_hidden_sizes") or [weight.shape[1] // 3] * 3
    biases = np.zeros(sum(widths)) if operand(node, 2) is None else builder.array(node.inputs[2])
    projected = []
    for matrix, bias in zip(
        *(np.split(each, np.cumsum(widths[:2]), -1) for each in (weight, biases)), strict=True
    ):
        rows = builder.add("MatMul", x, builder.constant(matrix, dtype))
        projected.append(
            Shaped(builder.total(rows, builder.constant(bias, dtype)), (*builder.shape(x)[:2], len(bias)))
        )
    return {node.outputs[0]: _attend(builder, node, projected, operand(node, 3), operand(node, 5))}


def unfuse_multi_head_attention(builder: GraphBuilder, node: Node) -> Replacements:
    """Replace a MultiHeadAttention that has no cache, and whose three operands are not packed."""
    require(all(operand(node, at) is not None for at in range(3)) and set(node.inputs[6:]) <= {None})
    projected = [Shaped(value, builder.shape(value)) for value in node.inputs[:3]]
    if operand(node, 3) is not None:
        ends = np.cumsum([known_size(each.shape[-1]) for each in projected[:2]])
        biases, dtype = np.split(builder.array(node.inputs[3]), ends), builder.spec(node.inputs[0]).dtype
        projected = [
            Shaped(builder.total(each.value, builder.constant(bias, dtype)), each.shape)
            for each, bias in zip(projected, biases, strict=True)
        ]
    return {node.outputs[0]: _attend(builder, node, projected, operand(node, 4), operand(node, 5))}


RULES = (
    Rule(UNFUSE, contrib("FusedConv"), unfuse_conv, is_first_step=True),
    Rule(UNFUSE, contrib("FusedGemm"), unfuse_gemm, is_first_step=True),
    Rule(UNFUSE, contrib("FusedMatMul", "TransposeMatMul"), unfuse_matmul, is_first_step=True),
    Rule(UNFUSE, contrib("QuickGelu"), unfuse_quick_gelu),
    Rule(UNFUSE, contrib("Attention"), unfuse_attention),
    Rule(UNFUSE, contrib("MultiHeadAttention"), unfuse_multi_head_attention),
)
