"""Scales and zero points: where a graph keeps them, and how they map its integers to real values.

Which ops are quantised, and how the nodes around them are grouped, is in `qdq.py`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import ml_dtypes
import numpy as np
from onnx import NodeProto

from onnx_seam.graph.index import Graph
from onnx_seam.graph.ops import DEQUANTIZE, QUANTIZE, SCALE_PRESERVING
from onnx_seam.graph.protos import attribute
from onnx_seam.graph.tensors import Array, array_dtype, is_float, numpy_dtype

# Where an op takes the scale of its result. The zero point is the next operand.
RESULT_SCALE = {QUANTIZE: 1, "QLinearConcat": 0, "QGemm": 7, "QLinearWhere": 7}
RESULT_SCALE |= dict.fromkeys(("QLinearConv", "QLinearMatMul", "QLinearAdd", "QLinearMul"), 6)
RESULT_SCALE |= dict.fromkeys(
    "QLinearSigmoid QLinearLeakyRelu QLinearSoftmax QLinearAveragePool QLinearGlobalAveragePool".split(), 3
)
DYNAMIC_QUANTIZE = "DynamicQuantizeLinear"
INTEGER_PRODUCTS = ("MatMulInteger", "ConvInteger")
QUANTIZING_OPS = frozenset([*RESULT_SCALE, *INTEGER_PRODUCTS]) | frozenset(
    "DequantizeLinear DynamicQuantizeLinear DynamicQuantizeMatMul MatMulIntegerToFloat MatMulNBits "
    "GatherBlockQuantized QAttention DynamicQuantizeLSTM".split()
)
"""The ops that make or read quantised values."""
_SAFE_WEIGHT = 64  # 2 x 255 x 64 still fits 16 bits
SATURATING_OPS = frozenset(
    "MatMulInteger MatMulIntegerToFloat DynamicQuantizeMatMul QLinearMatMul QGemm QLinearConv QAttention "
    "DynamicQuantizeLSTM".split()
)  # ConvInteger has an exact kernel


def float_op(op_type: str) -> str:
    """Return the float op that a quantised or fused one stands for, such as Conv for QLinearConv."""
    if op_type not in QUANTIZING_OPS and not op_type.startswith("Fused"):
        return op_type
    stems = ("MatMul", "Gemm", "Conv", "Gather", "Attention", "LSTM")
    return next((stem for stem in stems if stem in op_type), op_type.removeprefix("QLinear"))


@dataclass(frozen=True, eq=False)
class QuantParams:
    """A tensor's scale and zero point, such that real = (stored - zero) * scale.

    With an `axis`, the two hold a value for each channel or block.
    """

    scale: Array
    zero: Array
    axis: int | None = None
    block: int = 0

    def real(self, stored: Array) -> Array:
        """Dequantise, to float32."""
        scale, zero = self.broadcast(stored.shape)
        return np.asarray((stored.astype(np.float32) - zero) * scale, np.float32)

    def stored(self, real: Array, dtype: int) -> Array:
        """Quantise, saturating at the ends of `dtype`."""
        scale, zero = self.broadcast(real.shape)
        with np.errstate(all="ignore"):
            steps = real.astype(np.float32) / scale
            steps = steps if is_float(dtype) else np.rint(steps)
            return np.asarray(np.clip(steps + zero, *_dtype_range(dtype))).astype(numpy_dtype(dtype))

    def real_range(self, dtype: int) -> tuple[float, float]:
        """Return the least and the greatest real value, given one scale for the whole tensor."""
        low, high = self.real(np.array(_dtype_range(dtype))).tolist()
        return low, high

    def clipped_share(self, real: Array, dtype: int) -> float:
        """Return the share of values that lie more than a step outside its range."""
        scale, zero = self.broadcast(real.shape)
        low, high = _dtype_range(dtype)
        with np.errstate(all="ignore"):
            steps = real / scale + zero
        return float(np.mean((steps < low - 1) | (steps > high + 1))) if real.size else 0.0

    def broadcast(self, shape: tuple[int, ...]) -> Iterator[Array]:
        """Yield the scale and then the zero point, shaped to broadcast against a tensor of this shape."""
        for values in (self.scale.astype(np.float32), self.zero.astype(np.float32)):
            if self.axis is None or values.size == 1:
                yield values.reshape(())
            elif self.block:
                yield values.take(np.arange(shape[self.axis]) // self.block, self.axis)
            else:
                yield values.reshape(-1, *[1] * (len(shape) - 1 - self.axis % len(shape)))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, QuantParams) and all(
            np.array_equal(own, others) for own, others in zip(self._key(), other._key(), strict=True)
        )

    def _key(self) -> tuple[Array, ...]:
        return self.scale.ravel(), self.zero.ravel(), np.array([self.axis, self.block], object)


def _dtype_range(dtype: int) -> tuple[float, float]:
    info = (ml_dtypes.finfo if is_float(dtype) else ml_dtypes.iinfo)(numpy_dtype(dtype))
    return float(info.min), float(info.max)


def constants_only(name: str) -> None:
    """The `fetch` of a caller that has no run to take a computed scale from."""


class QuantOperands(NamedTuple):
    """The tensors that hold a scale and a zero point. An empty name is a scale of 1, or a zero point of 0."""

    scale: str = ""
    zero: str = ""
    axis: int | None = None
    block: int = 0

    def read(self, graph: Graph, fetch: Callable[[str], Array | None] = constants_only) -> QuantParams:
        """Return their values. `fetch` gives those that are computed at run time, where it can."""

        def value(name: str, default: int) -> Array:
            found = graph.array(name) if name else None
            found = fetch(name) if name and found is None else found
            return np.array(default) if found is None else found

        found = QuantParams(value(self.scale, 1), value(self.zero, 0))
        if found.scale.size == found.zero.size == 1:
            return found
        # Without the axis of the channels, the integers can only be taken as they are.
        is_lost = self.axis is None
        return QuantOperands().read(graph) if is_lost else replace(found, axis=self.axis, block=self.block)


def quant_operands(graph: Graph, name: str) -> QuantOperands | None:
    """Find a tensor's scale and zero point: at the node that makes it, or else at one that reads it."""
    for search in (_stated_by_producer, _stated_by_readers):
        for operands, between in search(graph, name):
            carried = _carried_through(graph, operands, between, forwards=search is _stated_by_producer)
            if carried is not None:
                return carried
    return None


def calibrated_range(graph: Graph, name: str) -> tuple[float, float] | None:
    """Return the real values that an input of the graph can span, if it has one fixed scale."""
    if is_float(graph.inputs[name].dtype):
        name = next((node.output[0] for node in graph.reader_nodes(name) if node.op_type == QUANTIZE), "")
    operands = quant_operands(graph, name) if name else None
    if operands is None or not graph.is_constant(operands.scale):
        return None
    params = operands.read(graph)
    dtype = graph.inputs[name].dtype if name in graph.inputs else array_dtype(params.zero)
    if params.axis is not None or not (operands.zero or name in graph.inputs):
        return None
    low, high = params.real_range(dtype)
    return (low, high) if low < high else None


def quantized_weight(graph: Graph, product: NodeProto, layer: list[int]) -> tuple[str, QuantParams] | None:
    """Name the integer weight of a product in any quantised form, and return its scale and zero point.

    `layer` has the nodes around it, among which the dynamic form applies the scale.
    """
    name = graph.origin(product.input[3 if product.op_type.startswith("Q") else 1], (DEQUANTIZE,))
    stored = graph.array(name)
    if stored is None or is_float(array_dtype(stored)):
        return None
    operands = quant_operands(graph, name)
    if product.op_type in INTEGER_PRODUCTS:
        # Its weight's scale comes in later, through the only Mul that reads a constant.
        muls = (graph.nodes[at] for at in layer if graph.nodes[at].op_type == "Mul")
        scales = [each for node in muls for each in node.input if graph.is_constant(each)]
        axis = -1 if product.op_type == "MatMulInteger" else 0
        operands = QuantOperands(scales[0], "".join(product.input[3:]), axis) if len(scales) == 1 else None
    elif product.op_type == "QGemm" and operands and not attribute(product, "transB", 0):
        operands = operands._replace(axis=-1)
    if operands is None or any(each and graph.array(each) is None for each in operands[:2]):
        return None
    return name, operands.read(graph)


def tensor_quantized_by(node: NodeProto) -> str | None:
    """Return the tensor that a node rounds to a given scale: a Q node's input, or an integer op's result."""
    if node.op_type == QUANTIZE:
        return str(node.input[0])
    return node.output[0] if node.op_type.startswith(("Quant", "QLinear", "QGemm")) else None


def _stated_by_producer(graph: Graph, name: str) -> Iterator[tuple[QuantOperands, list[NodeProto]]]:
    """Yield the operands with which a tensor was quantised, and the nodes that have moved it since."""
    between: list[NodeProto] = []
    while (node := graph.producer_node(name)) is not None and node.op_type in SCALE_PRESERVING and node.input:
        between, name = [node, *between], node.input[0]
    if node is None:
        return
    if node.op_type in RESULT_SCALE and any(node.input[RESULT_SCALE[node.op_type] :]):
        yield operands_at(node, RESULT_SCALE[node.op_type]), between
    elif node.op_type == DYNAMIC_QUANTIZE and name != node.output[1]:
        yield (
            QuantOperands(node.output[1], node.output[2]) if name == node.output[0] else QuantOperands(),
            between,
        )
    elif node.op_type in INTEGER_PRODUCTS:
        yield QuantOperands(), between


def _stated_by_readers(graph: Graph, name: str) -> Iterator[tuple[QuantOperands, list[NodeProto]]]:
    """Yield the operands that each reader takes for a tensor, and the nodes that move it on the way there."""
    pending: list[tuple[str, list[NodeProto]]] = [(name, [])]
    for current, between in pending:
        for node in graph.reader_nodes(current):
            if node.op_type in SCALE_PRESERVING and node.input[:1] == [current]:
                pending += [(made, [node, *between]) for made in node.output[:1]]
            for at in (at for at in quantized_inputs(node) if node.input[at] == current):
                yield operands_at(node, at + 1), between


def quantized_inputs(node: NodeProto) -> list[int]:
    """Return the position of each quantised input of a node. Its scale and zero point are the next two."""
    if node.op_type == DEQUANTIZE:
        positions = range(1)
    elif node.op_type == "QLinearConcat":
        positions = range(2, len(node.input), 3)
    elif node.op_type in RESULT_SCALE and node.op_type != QUANTIZE:
        last = RESULT_SCALE[node.op_type]
        positions = range(node.op_type == "QLinearWhere", last - 2, 3)
    else:
        return []
    return [at for at in positions if at < len(node.input)]


def operands_at(node: NodeProto, scale_at: int) -> QuantOperands:
    """Return the scale at this position among a node's inputs, and the zero point after it."""
    scale, zero, *_ = (*node.input[scale_at : scale_at + 2], "", "")
    has_axis = node.op_type in (QUANTIZE, DEQUANTIZE)
    axis = attribute(node, "axis", 1) if has_axis else -1 if "MatMul" in node.op_type else 0
    return QuantOperands(scale, zero, axis, attribute(node, "block_size", 0))


def _carried_through(
    graph: Graph, operands: QuantOperands, between: list[NodeProto], forwards: bool
) -> QuantOperands | None:
    """Follow a scale for each channel through the nodes between. Only a Transpose keeps channels apart."""
    scale = graph.array(operands.scale) if operands.scale else None
    if operands.axis is None or (scale is not None and scale.size == 1):
        return operands
    axis = operands.axis
    for node in between:
        perm = attribute(node, "perm") if node.op_type == "Transpose" and not operands.block else None
        if perm is None:  # a scale that is computed may yet prove to be one number
            return operands._replace(axis=None) if scale is None else None
        axis = perm.index(axis % len(perm)) if forwards else perm[axis]
    return operands._replace(axis=axis)


def can_saturate(graph: Graph) -> bool:
    """Tell whether a graph has an integer product whose 16-bit sums could overflow."""
    products = (node for node in graph.nodes if node.op_type in SATURATING_OPS)
    return any(_reads_uint8(graph, node) and _has_wide_int8_weight(graph, node) for node in products)


def _reads_uint8(graph: Graph, node: NodeProto) -> bool:
    """Tell whether a product's first operand is uint8, as it is if its zero point is computed or left out."""
    operands = quant_operands(graph, node.input[0]) if node.input else None
    zero = graph.array(operands.zero) if operands and operands.zero else None
    return zero is None or zero.dtype == np.uint8


def _has_wide_int8_weight(graph: Graph, node: NodeProto) -> bool:
    """Tell whether a product has int8 weights that use more than seven bits.

    Scales, zero points and biases have at most one axis. A depthwise convolution has an exact kernel.
    """
    is_grouped = attribute(node, "group", 1) > 1
    return any(
        weight is not None
        and weight.dtype == np.int8
        and weight.ndim > 1
        and not (is_grouped and weight.shape[1] == 1)
        and (weight.max(initial=0) > _SAFE_WEIGHT or weight.min(initial=0) < -_SAFE_WEIGHT)
        for weight in map(graph.array, filter(None, node.input[1:]))
    )
