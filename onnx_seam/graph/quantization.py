"""What a graph says its quantised integers stand for."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import ml_dtypes
import numpy as np
from onnx import NodeProto

from onnx_seam.graph.index import Graph
from onnx_seam.graph.ops import SCALE_PRESERVING
from onnx_seam.graph.protos import attribute
from onnx_seam.graph.tensors import Array, is_float, numpy_dtype

# Where an op takes the scale of its result. The zero point is the next operand.
_RESULT_SCALE = {"QuantizeLinear": 1, "QLinearConcat": 0, "QGemm": 7, "QLinearWhere": 7}
_RESULT_SCALE |= dict.fromkeys(("QLinearConv", "QLinearMatMul", "QLinearAdd", "QLinearMul"), 6)
_RESULT_SCALE |= dict.fromkeys(
    "QLinearSigmoid QLinearLeakyRelu QLinearSoftmax QLinearAveragePool QLinearGlobalAveragePool".split(), 3
)
INTEGER_PRODUCTS = ("MatMulInteger", "ConvInteger")
QUANTIZING_OPS = frozenset([*_RESULT_SCALE, *INTEGER_PRODUCTS]) | frozenset(
    "DequantizeLinear DynamicQuantizeLinear DynamicQuantizeMatMul MatMulIntegerToFloat MatMulNBits "
    "GatherBlockQuantized QAttention DynamicQuantizeLSTM".split()
)


def plain_op(op_type: str) -> str:
    """Return the float op that a quantised or fused one stands for, such as Conv for QLinearConv."""
    if op_type not in QUANTIZING_OPS and not op_type.startswith("Fused"):
        return op_type
    stems = ("MatMul", "Gemm", "Conv", "Gather", "Attention", "LSTM")
    return next((stem for stem in stems if stem in op_type), op_type.removeprefix("QLinear"))


@dataclass(frozen=True, eq=False)
class QuantParams:
    """real = (stored - zero) * scale. With an `axis`, the two hold a value for each channel or block."""

    scale: Array
    zero: Array
    axis: int | None = None
    block: int = 0

    def real(self, stored: Array) -> Array:
        scale, zero = self._spread(stored.shape)
        return np.asarray((stored.astype(np.float32) - zero) * scale, np.float32)

    def stored(self, real: Array, dtype: int) -> Array:
        scale, zero = self._spread(real.shape)
        with np.errstate(all="ignore"):
            steps = real.astype(np.float32) / scale
            steps = steps if is_float(dtype) else np.rint(steps)
            return np.asarray(np.clip(steps + zero, *_ends(dtype))).astype(numpy_dtype(dtype))

    def clipped_share(self, real: Array, dtype: int) -> float:
        """Return the share of values that lie more than a step outside its range."""
        scale, zero = self._spread(real.shape)
        low, high = _ends(dtype)
        with np.errstate(all="ignore"):
            steps = real / scale + zero
        return float(np.mean((steps < low - 1) | (steps > high + 1))) if real.size else 0.0

    def _spread(self, shape: tuple[int, ...]) -> Iterator[Array]:
        for values in (self.scale.astype(np.float32), self.zero.astype(np.float32)):
            if self.axis is None or values.size == 1:
                yield values.reshape(())
            elif self.block:
                yield values.take(np.arange(shape[self.axis]) // self.block, self.axis)
            else:
                yield values.reshape(-1, *[1] * (len(shape) - 1 - self.axis % len(shape)))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, QuantParams) and all(
            np.array_equal(ours, theirs) for ours, theirs in zip(self._key(), other._key(), strict=True)
        )

    def _key(self) -> tuple[Array, ...]:
        return self.scale.ravel(), self.zero.ravel(), np.array([self.axis, self.block], object)


def _ends(dtype: int) -> tuple[float, float]:
    info = (ml_dtypes.finfo if is_float(dtype) else ml_dtypes.iinfo)(numpy_dtype(dtype))
    return float(info.min), float(info.max)


class QuantOperands(NamedTuple):
    """The tensors that hold a scale and a zero point. An empty name is a scale of 1, or a zero point of 0."""

    scale: str = ""
    zero: str = ""
    axis: int | None = None
    block: int = 0

    def read(self, graph: Graph, fetch: Callable[[str], Array | None]) -> QuantParams:
        """`fetch` gives those that are computed at run time, where it can."""

        def value(name: str, default: int) -> Array:
            found = graph.array(name) if name else None
            found = fetch(name) if name and found is None else found
            return np.array(default) if found is None else found

        found = QuantParams(value(self.scale, 1), value(self.zero, 0))
        return replace(found, axis=self.axis, block=self.block) if found.scale.size > 1 else found


def quant_operands(graph: Graph, name: str) -> QuantOperands | None:
    """Say how a tensor is quantised: by the node that makes it, or else by one that reads it."""
    for search in (_from_maker, _from_readers):
        for operands, passed in search(graph, name):
            if (moved := _moved(graph, operands, passed, forwards=search is _from_maker)) is not None:
                return moved
    return None


def _from_maker(graph: Graph, name: str) -> Iterator[tuple[QuantOperands, list[NodeProto]]]:
    passed: list[NodeProto] = []
    while (node := graph.producer_node(name)) is not None and node.op_type in SCALE_PRESERVING and node.input:
        passed, name = [node, *passed], node.input[0]
    if node is None:
        return
    if node.op_type in _RESULT_SCALE and any(node.input[_RESULT_SCALE[node.op_type] :]):
        yield _operands(node, _RESULT_SCALE[node.op_type]), passed
    elif node.op_type == "DynamicQuantizeLinear" and name != node.output[1]:
        yield (
            (QuantOperands(node.output[1], node.output[2]) if name == node.output[0] else QuantOperands()),
            passed,
        )
    elif node.op_type in INTEGER_PRODUCTS:
        yield QuantOperands(), passed


def _from_readers(graph: Graph, name: str) -> Iterator[tuple[QuantOperands, list[NodeProto]]]:
    pending: list[tuple[str, list[NodeProto]]] = [(name, [])]
    for current, passed in pending:
        for node in (graph.nodes[index] for index in graph.readers.get(current, ())):
            if node.input[:1] != [current] and current not in _quantized_operands(node):
                continue
            if node.op_type in SCALE_PRESERVING:
                pending += [(made, [node, *passed]) for made in node.output[:1]]
            elif current in _quantized_operands(node):
                yield _operands(node, _quantized_operands(node)[current] + 1), passed


def _quantized_operands(node: NodeProto) -> dict[str, int]:
    """These come in threes: the values, their scale and their zero point."""
    if node.op_type == "DequantizeLinear":
        positions = range(1)
    elif node.op_type == "QLinearConcat":
        positions = range(2, len(node.input), 3)
    elif node.op_type in _RESULT_SCALE and node.op_type != "QuantizeLinear":
        last = _RESULT_SCALE[node.op_type]
        positions = range(node.op_type == "QLinearWhere", last - 2, 3)
    else:
        return {}
    return {node.input[at]: at for at in positions if at < len(node.input)}


def _operands(node: NodeProto, scale_at: int) -> QuantOperands:
    scale, zero, *_ = (*node.input[scale_at : scale_at + 2], "", "")
    has_axis = node.op_type in ("QuantizeLinear", "DequantizeLinear")
    axis = attribute(node, "axis", 1) if has_axis else -1 if "MatMul" in node.op_type else 0
    return QuantOperands(scale, zero, axis, attribute(node, "block_size", 0))


def _moved(
    graph: Graph, operands: QuantOperands, passed: list[NodeProto], forwards: bool
) -> QuantOperands | None:
    """Follow a scale for each channel through the nodes between. Only a Transpose keeps channels apart."""
    scale = graph.array(operands.scale) if operands.scale else None
    if scale is None or scale.size == 1 or operands.axis is None:
        return operands._replace(axis=None) if passed and scale is None else operands
    axis = operands.axis
    for node in passed:
        perm = attribute(node, "perm") if node.op_type == "Transpose" and not operands.block else None
        if perm is None:
            return None
        axis = perm.index(axis % len(perm)) if forwards else perm[axis]
    return operands._replace(axis=axis)
