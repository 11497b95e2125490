"""Ask onnx, and then onnxruntime, for the output types of one node."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Any

import onnx
from onnx import NodeProto, TensorProto, helper, numpy_helper, shape_inference

from onnx_seam.backends.base import BackendChoice
from onnx_seam.backends.registry import capabilities_of, create_backend
from onnx_seam.graph import protos
from onnx_seam.graph.editing import forget_shapes
from onnx_seam.graph.storage.model import Model
from onnx_seam.graph.tensors import TensorSpec, numpy_dtype
from onnx_seam.shapes.context import InferenceContext, TensorInfo
from onnx_seam.util.errors import LoadError

# onnx fixed its inference for these ops only from a later opset on, though they compute the same before.
# The values are the first opset with the later one's operands, and the later one.
_INFERENCE_FIXED_IN = {
    **dict.fromkeys(("MaxPool", "AveragePool", "LpPool"), (1, 22)),  # one window too many with ceil_mode
    **dict.fromkeys(("Squeeze", "Unsqueeze", "Split", "Flatten"), (2, 11)),  # negative axes
    **dict.fromkeys(("Compress", "OneHot", "Scan"), (9, 11)),
    "Slice": (10, 11),
}
WINDOW_DEFAULTS = {"strides": 1, "dilations": 1, "pads": 0, "output_padding": 0}
"""The value for each axis, in the attributes whose defaults the standard gives only in words."""


def schema_of(node: NodeProto, opsets: Mapping[str, int]) -> Any:
    """Return onnx's definition of a node's op, or None if it has none."""
    domain = protos.domain_of(node)
    return _find_schema(node.op_type, domain, opsets.get(domain, 0))


@cache
def _find_schema(op_type: str, domain: str, version: int) -> Any:
    """Look up an op's schema, taking a later opset's where only that one infers correctly."""
    if not domain and op_type in _INFERENCE_FIXED_IN and version >= _INFERENCE_FIXED_IN[op_type][0]:
        version = max(version, _INFERENCE_FIXED_IN[op_type][1])
    try:
        return onnx.defs.get_schema(op_type, version, domain)
    except (onnx.defs.SchemaError, TypeError):
        return None


def default_of(schema: Any, attribute: str) -> Any:
    """Return an attribute's default in a schema, or None if it has none."""
    default = schema.attributes[attribute].default_value if attribute in schema.attributes else None
    return helper.get_attribute_value(default) if default is not None and default.type else None


class OpInference:
    """Infers one node's output types with onnx's own inference, or else by loading it in the runtime."""

    def __init__(self, model: Model, choice: BackendChoice) -> None:
        self._model, self._choice = model, choice

    def output_types(
        self, node: NodeProto, infos: Mapping[str, TensorInfo], opsets: dict[str, int]
    ) -> list[TensorSpec]:
        """Return the type of each output, with None for unknown sizes. `infos` covers what it reads."""
        node, specs = _without_stale_shapes(node), {name: info.spec for name, info in infos.items()}
        data = _known_values(infos)
        outputs = [name for name in node.output if name]
        found = infer_with_onnx(node, specs, data, opsets)
        if not found:  # the shapes alone may have made it fail
            found = infer_with_onnx(
                node, {name: spec.without_shape() for name, spec in specs.items()}, {}, opsets
            )
        if not all(found.get(name, TensorSpec()).is_typed for name in outputs):
            found |= self._ask_runtime(node, specs, data, opsets)
        symbols = {size for spec in specs.values() for size in spec.leaf.shape or ()}
        return [
            found.get(name, TensorSpec()).map_dims(
                lambda s: s if isinstance(s, int) or s in symbols else None
            )
            for name in node.output
        ]

    def _ask_runtime(
        self,
        node: NodeProto,
        specs: dict[str, TensorSpec],
        data: dict[str, TensorProto],
        opsets: dict[str, int],
    ) -> dict[str, TensorSpec]:
        """Load the node alone, without running it. That types contrib and custom ops."""
        can_answer = capabilities_of(self._choice.name).infers_output_types
        if not can_answer or not all(spec.is_typed for spec in specs.values()):
            return {}
        inputs = [
            helper.make_value_info(name, spec.to_proto()) for name, spec in specs.items() if name not in data
        ]
        outputs = [onnx.ValueInfoProto(name=name) for name in node.output if name]
        proto = helper.make_model(
            helper.make_graph([node], "probe", inputs, outputs, list(data.values())),
            ir_version=max(4, self._model.proto.ir_version),
            opset_imports=[helper.make_opsetid(*entry) for entry in opsets.items()],
            functions=list(
                protos.called_functions([node], protos.function_table(self._model.proto)).values()
            ),
        )
        backend: Any = create_backend(self._choice)
        try:
            found: dict[str, TensorSpec] = backend.load(self._model.with_proto(proto)).output_types
            # A scalar and an unknown rank look alike, but their Shape does not.
            unranked = [name for name, spec in found.items() if spec.kind == "tensor" and spec.shape is None]
            for name in unranked:
                proto.graph.node.append(helper.make_node("Shape", [name], [f"{name}/rank?"]))
                proto.graph.output.add(name=f"{name}/rank?")
            ranks = backend.load(self._model.with_proto(proto)).output_types if unranked else {}
        except LoadError:
            return {}
        return found | {n: found[n]._replace(shape=()) for n in unranked if ranks[f"{n}/rank?"].shape == (0,)}


def infer_with_onnx(
    node: NodeProto, specs: dict[str, TensorSpec], data: dict[str, TensorProto], opsets: dict[str, int]
) -> dict[str, TensorSpec]:
    """Return the output types that onnx infers for a node, or nothing if it cannot."""
    schema = schema_of(node, opsets)
    if schema is None:
        return {}
    types = {name: spec.to_proto() for name, spec in specs.items()}
    imports = [helper.make_opsetid(*entry) for entry in opsets.items()]
    try:
        found = shape_inference.infer_node_outputs(schema, node, types, data, opset_imports=imports)
    except Exception:  # its C++ errors arrive as several unrelated types
        return {}
    return {name: TensorSpec.from_proto(proto) for name, proto in found.items()}


def _known_values(infos: Mapping[str, TensorInfo]) -> dict[str, TensorProto]:
    """Return the operands whose values are wholly known, as tensors for onnx's data propagation."""
    return {
        name: numpy_helper.from_array(info.value.astype(numpy_dtype(info.spec.dtype)), name)
        for name, info in infos.items()
        if info.value is not None and info.is_concrete
    }


def _without_stale_shapes(node: NodeProto) -> NodeProto:
    """Return the node as onnx should see it: in the empty domain, with no shapes declared in its bodies."""
    if node.domain != "ai.onnx" and next(protos.bodies(node), None) is None:
        return node
    node = protos.copied(node)
    node.domain = protos.domain_of(node)
    for inner in protos.nested_nodes([node]):
        for body in protos.bodies(inner):
            del body.value_info[:]
            forget_shapes((*body.input, *body.output))
    return node


def implied_type(ctx: InferenceContext, schema: Any) -> TensorSpec:
    """Return the dtype that an op's schema implies for an output, though some operand is untyped.

    `MatMul(unknown, weight)` has the weight's dtype, and `Shape(unknown)` is int64.
    """
    if ctx.op == "Cast" and ctx.attribute("to") in TensorProto.DataType.values():
        return TensorSpec(ctx.attribute("to"))
    variable = dict(_type_variables(schema.outputs, ctx.output + 1)).get(ctx.output)
    for position, own in _type_variables(schema.inputs, len(ctx.operands)):
        if own == variable and ctx.operands[position].spec.is_typed:
            return ctx.operands[position].spec.without_shape()
    choices = {each.type_param_str: each.allowed_type_strs for each in schema.type_constraints}
    only = re.fullmatch(r"tensor\((\w+)\)", " ".join(choices.get(variable, [variable or ""])))
    return TensorSpec(TensorProto.DataType.Value(only[1].upper())) if only else TensorSpec()


def with_parameters(names: Sequence[str], parameters: Sequence[Any]) -> Iterator[tuple[str, Any]]:
    """Pair each name with its parameter in a schema. A variadic one repeats."""
    return ((name, parameters[min(at, len(parameters) - 1)]) for at, name in enumerate(names) if name)


def _type_variables(parameters: Sequence[Any], count: int) -> Iterator[tuple[int, str]]:
    """Yield each position with its type variable, such as `T`. A variadic parameter repeats."""
    for position in range(count if parameters else 0):
        parameter = parameters[min(position, len(parameters) - 1)]
        if parameter.is_homogeneous:
            yield position, parameter.type_str
