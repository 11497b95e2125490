"""Drop attributes that only spell out their default, which some compilers refuse to read."""

from __future__ import annotations

from typing import Any

from onnx import AttributeProto, NodeProto, helper

from onnx_seam.graph import protos
from onnx_seam.shapes.op_schemas import WINDOW_DEFAULTS, default_of, schema_of
from partitioner.passes.builder import ANY_OP, GraphBuilder, Node, Replacements, Rule, is_op, require
from partitioner.passes.rules.recurrent import default_activations

_WINDOW_OPS = "Conv ConvInteger QLinearConv ConvTranspose MaxPool AveragePool LpPool".split()


def _is_default(node: Node, schema: Any, item: AttributeProto) -> bool:
    value = helper.get_attribute_value(item)
    if item.name == "activations" and is_op(node, "RNN", "GRU", "LSTM"):
        return [name.decode() for name in value] == default_activations(node)
    if item.name in WINDOW_DEFAULTS and is_op(node, *_WINDOW_OPS):
        return set(value) == {WINDOW_DEFAULTS[item.name]}
    return (default := default_of(schema, item.name)) is not None and value == default


def drop_default_attributes(builder: GraphBuilder, node: Node) -> Replacements:
    require(node.attributes and not node.domain)
    old = builder.proto(node)
    schema = schema_of(old, {"": builder.context.opset})
    require(schema is not None and not any(protos.bodies(old)))
    kept = [item for item in old.attribute if not _is_default(node, schema, item)]
    require(len(kept) < len(old.attribute))
    return builder.add_copy(node, NodeProto(op_type=old.op_type, input=old.input, attribute=kept))


RULES = (Rule("drop_default_attributes", (ANY_OP,), drop_default_attributes, is_exact=True),)
