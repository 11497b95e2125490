"""Turn quantised nodes into float ones that neither round nor clip an activation.

Every scale and zero point stays where it is, so all that sets the result apart from the float model's is
the rounding of the weights, and any fault.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from onnx import NodeProto, TensorProto, helper

from onnx_seam.graph import protos
from onnx_seam.graph.editing import NodeList, claim_name, remove_named, replace_nodes
from onnx_seam.graph.index import Graph
from onnx_seam.graph.ops import CONVERTERS, DEQUANTIZE, QUANTIZE, SCALE_PRESERVING
from onnx_seam.graph.quantization import (
    DYNAMIC_QUANTIZE,
    INTEGER_PRODUCTS,
    QUANTIZING_OPS,
    RESULT_SCALE,
    QuantOperands,
    float_op,
    operands_at,
    quantized_inputs,
)
from onnx_seam.graph.storage.model import Model
from onnx_seam.graph.tensors import Array, Values, array_dtype, is_float, spec_of_array
from onnx_seam.util.errors import UnsupportedError

_BIAS = {"QLinearConv": 8, "QGemm": 6}
# Where a fused product takes each side's scale and zero point, and its bias. -1 is nowhere.
_FUSED_PRODUCTS = {"DynamicQuantizeMatMul": (-1, -1, 2, 3, 4), "MatMulIntegerToFloat": (2, 4, 3, 5, 6)}
_FLOAT8_STEP = 1 / 8  # of a value's size


class UnpackedWeight(NamedTuple):
    """A quantised weight as the float op takes it."""

    name: str  # that it has in an UnroundedModel
    real: Array
    step: Array  # of each value


def unpacked_weights(graph: Graph, node: NodeProto) -> list[UnpackedWeight]:
    """Return the weights of a MatMulNBits or a DynamicQuantizeLSTM, or none if they cannot be read."""
    arrays = [graph.array(name) if name else None for name in (*node.input, *[""] * 12)]
    if node.op_type == "MatMulNBits":
        is_in_order = not any(node.input[4:5])
        found = [_from_blocks(node, *arrays[1:4])] if is_in_order else []
    else:
        is_lstm = node.op_type == "DynamicQuantizeLSTM"
        found = [_by_gate(arrays[at], *arrays[6 + 2 * at :][:2]) for at in (1, 2)] if is_lstm else []
    weights = [UnpackedWeight(f"{node.input[at]}/real", *each) for at, each in enumerate(found, 1) if each]
    return weights if len(weights) == len(found) else []


def _by_gate(stored: Array | None, scale: Array | None, zero: Array | None) -> tuple[Array, Array] | None:
    """Dequantise an LSTM's weight, which is stored transposed, with scales by direction and perhaps gate."""
    if stored is None or scale is None or zero is None:
        return None
    step, offset = (each.astype(np.float32).reshape(len(stored), -1, 1) for each in (scale, zero))
    real = (stored.transpose(0, 2, 1).astype(np.float32) - offset) * step
    return np.ascontiguousarray(real), np.broadcast_to(step, real.shape)


def _from_blocks(
    node: NodeProto, packed: Array | None, scales: Array | None, zeros: Array | None
) -> tuple[Array, Array] | None:
    """Dequantise a MatMulNBits' weight, whose integers are packed in blocks along each column."""
    bits, block, rows, columns = (protos.attribute(node, key, 4) for key in ("bits", "block_size", "K", "N"))
    if packed is None or scales is None or 8 % bits:
        return None

    def unpack(values: Array) -> Array:
        fields = values.reshape(columns, -1, 1) >> np.arange(0, 8, bits, dtype=np.uint8)
        return np.asarray((fields & (2**bits - 1)).reshape(columns, -1), np.float32)

    def by_row(values: Array) -> Array:
        return values.reshape(columns, -1).astype(np.float32)[:, np.arange(rows) // block].T

    zero = 2 ** (bits - 1) if zeros is None else by_row(unpack(zeros) if zeros.dtype == np.uint8 else zeros)
    step = by_row(scales)
    return np.ascontiguousarray((unpack(packed)[:, :rows].T - zero) * step), step


class UnroundedModel:
    """A model without its activations' rounding, whose quantised weights have become inputs.

    Raises UnsupportedError for a quantised op that it cannot spell in floats.
    """

    def __init__(self, model: Model, clips: Mapping[str, tuple[float, float]]) -> None:
        """`clips` has, by a quantiser's output, the range of any Relu or Clip that it stands for."""
        self._graph = graph = Graph(model)
        self._clips = clips
        self._taken = protos.all_names(model.proto)
        self._new = NodeList("unrounded", self._taken)
        self._constants: Values = {}
        self._steps: dict[str, Array | float] = {}  # of those constants that were rounded
        for node in graph.nodes:
            self._add(node)
        proto = protos.copied(model.proto)
        kept = (node for node in self._new.nodes if self._constants.keys().isdisjoint(node.output))
        replace_nodes(proto.graph, kept)
        proto.graph.ClearField("value_info")
        for output in proto.graph.output:  # quantised integers have become floats
            output.ClearField("type")
        for declared in (proto.graph.initializer, proto.graph.input):
            remove_named(declared, self._constants)
        for name, value in self._constants.items():
            proto.graph.input.add(name=name, type=spec_of_array(value).to_proto())
        self.model = model.with_proto(proto)

    def weights(self, *, are_rounded_again: bool = False) -> Values:
        """Return the new inputs. Rounded again, each weight is moved at random by up to half its step."""
        rng, values = np.random.default_rng(0), dict(self._constants)
        for name, step in self._steps.items() if are_rounded_again else ():
            moves = rng.random(values[name].shape, np.float32) - np.float32(0.5)
            values[name] = np.asarray(values[name] + moves * step, np.float32)
        return values

    def _add(self, node: NodeProto) -> None:
        """Add a node, or the float nodes that stand for it."""
        op, new, inputs = node.op_type, self._new, [*node.input, *[""] * 9]
        if op not in QUANTIZING_OPS:
            if not QUANTIZING_OPS.isdisjoint(inner.op_type for inner in protos.nested_nodes([node])):
                raise UnsupportedError(f"the {op} has quantised nodes inside")
            new.nodes.append(node)
            return
        if op == DEQUANTIZE:
            result = self._real(inputs[0], operands_at(node, 1))
        elif op == QUANTIZE:
            result = self._stored(node, inputs[0])
        elif op == DYNAMIC_QUANTIZE:
            result = inputs[0]
            for name, value in zip(node.output[1:], (1, 0), strict=True):
                new.add("Identity", self._constant(value), output=name)
        elif op in INTEGER_PRODUCTS:
            axis = 0 if op == "ConvInteger" else -1
            sides = (self._real(inputs[at], QuantOperands("", inputs[at + 2], axis)) for at in (0, 1))
            result = self._float_op(node, *sides)
        elif op in _FUSED_PRODUCTS:
            a_scale, a_zero, b_scale, b_zero, bias = (inputs[at] for at in _FUSED_PRODUCTS[op])
            first = self._real(inputs[0], QuantOperands(a_scale, a_zero))
            second = self._real(inputs[1], QuantOperands(b_scale, b_zero, -1))
            result = self._product(first, second, bias)
        elif op == "MatMulNBits":
            result = self._product(inputs[0], self._unpacked(node)[0], inputs[5])
        elif op == "DynamicQuantizeLSTM":
            new.nodes.append(
                helper.make_node("LSTM", [inputs[0], *self._unpacked(node), *inputs[3:8]], node.output)
            )
            new.nodes[-1].attribute.extend(node.attribute)
            return
        elif op in RESULT_SCALE:
            result = self._stored(node, self._integer_op(node, inputs))
        else:
            raise UnsupportedError(f"{op} has no float form")
        new.add("Identity", result, output=node.output[0])

    def _integer_op(self, node: NodeProto, inputs: list[str]) -> str:
        """Add the float op of a QOperator node, and return its real result."""
        op, operands = node.op_type, inputs[:1] if node.op_type == "QLinearWhere" else []
        for at in quantized_inputs(node):
            found = operands_at(node, at + 1)
            is_by_column = op == "QGemm" and not protos.attribute(node, "transB", 0)
            operands.append(self._real(inputs[at], found._replace(axis=-1) if is_by_column else found))
        if bias := inputs[_BIAS.get(op, -1)]:
            alpha = self._constant(protos.attribute(node, "alpha", 1))
            scale = self._new.add("Mul", self._new.add("Mul", inputs[1], inputs[4]), alpha)
            operands.append(self._new.add("Mul", self._real(bias, QuantOperands()), scale))
        if protos.attribute(node, "channels_last", 0):
            raise UnsupportedError(f"{op} has no float form with its channels last")
        return self._float_op(node, *operands)

    def _float_op(self, node: NodeProto, *operands: str) -> str:
        kept = (item for item in node.attribute if item.name not in ("opset", "channels_last"))
        attributes = {item.name: helper.get_attribute_value(item) for item in kept}
        return self._new.add(float_op(node.op_type), *operands, **attributes)

    def _product(self, first: str, second: str, bias: str) -> str:
        product = self._new.add("MatMul", self._as_float(first), second)
        total = self._new.add("Add", product, self._as_float(bias)) if bias else product
        declared = self._graph.inputs.get(first)
        return (
            self._new.add("Cast", total, to=declared.dtype)
            if declared and is_float(declared.dtype)
            else total
        )

    def _real(self, name: str, operands: QuantOperands) -> str:
        """Dequantise a tensor. If it comes from a stored weight, that becomes an input."""
        weight = self._graph.origin(name, SCALE_PRESERVING)
        if (stored := self._graph.array(weight)) is not None:
            self._constants[weight] = values = stored.astype(np.float32)
            self._steps[weight] = np.abs(values) * _FLOAT8_STEP if is_float(array_dtype(stored)) else 1
        scale, zero = self._scale_and_zero(name, operands)
        real = self._new.add("Mul", self._new.add("Sub", self._as_float(name), zero), scale)
        scales = self._graph.array(operands.scale) if operands.scale else None
        return real if scales is None else self._new.add("Cast", real, to=array_dtype(scales))

    def _stored(self, node: NodeProto, name: str) -> str:
        """Scale a tensor as a node quantises its result."""
        scale, zero = self._scale_and_zero(name, operands_at(node, RESULT_SCALE[node.op_type]))
        real = self._as_float(name)
        for op, bound in zip(("Max", "Min"), self._clips.get(node.output[0], ()), strict=False):
            real = self._new.add(op, real, self._constant(bound))
        return self._new.add("Add", self._new.add("Div", real, scale), zero)

    def _scale_and_zero(self, name: str, operands: QuantOperands) -> list[str]:
        """Return a tensor's scale and zero point as floats that broadcast against it."""
        params, stored = operands.read(self._graph), self._graph.array(self._graph.origin(name, CONVERTERS))
        if max(params.scale.size, params.zero.size) == 1:
            given = zip(operands[:2], (1, 0), strict=True)
            return [self._as_float(each) if each else self._constant(default) for each, default in given]
        if stored is None:
            raise UnsupportedError(f"{name!r} has a scale for each channel, and is no weight")
        return list(map(self._constant, params.broadcast(stored.shape)))

    def _unpacked(self, node: NodeProto) -> list[str]:
        """Return the real weights of an op that keeps them in a layout of its own."""
        weights = unpacked_weights(self._graph, node)
        if not weights:
            raise UnsupportedError(f"the weights of the {node.op_type} are not stored in a known way")
        for weight in weights:
            self._constants[weight.name], self._steps[weight.name] = weight.real, weight.step
        return [weight.name for weight in weights]

    def _as_float(self, name: str) -> str:
        return self._new.add("Cast", name, to=TensorProto.FLOAT)

    def _constant(self, value: Array | float) -> str:
        name = claim_name("unrounded/constant", self._taken)
        self._constants[name] = np.asarray(value, np.float32, order="C")
        return name
