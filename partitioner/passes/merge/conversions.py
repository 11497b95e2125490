"""Convert a tensor that one part gives in another type or layout than the next one takes."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from onnx import GraphProto, TensorProto, ValueInfoProto, helper, numpy_helper

from onnx_seam.graph.encoding import (
    Permutation,
    inverse,
    may_be_quantized,
    moves_channels,
    order_on_entering,
    order_on_leaving,
)
from onnx_seam.graph.index import Graph
from onnx_seam.graph.quantization import QuantParams, quant_operands
from onnx_seam.graph.tensors import TensorSpec, is_castable, is_float, may_be_same_shape, numpy_dtype
from onnx_seam.util.errors import SeamError

_FLOAT = TensorProto.FLOAT


class End(NamedTuple):
    """One side of a boundary. With no graph, it is the merged model's own input or output."""

    spec: TensorSpec
    graph: Graph | None = None

    def __str__(self) -> str:
        return self.graph.model.name if self.graph else "the model"


def bridge(name: str, giver: End, taker: End) -> GraphProto | None:
    """Return the nodes that convert `name`, or None if it fits as it is."""
    given, taken = giver.spec, taker.spec
    if not (given.is_typed and taken.is_typed) or given.inner or taken.inner:
        return None
    orders = _transposes(name, giver, taker)
    stored, wanted = (
        (None, None) if given.dtype == taken.dtype else (_scales(name, e) for e in (giver, taker))
    )
    real = (_FLOAT if stored else given.dtype, _FLOAT if wanted else taken.dtype)
    is_convertible = all(map(is_float, real)) if stored or wanted else is_castable(*real)
    if orders is None or not (given.dtype == taken.dtype or is_convertible):
        raise SeamError(
            f"{giver} gives {name!r} as {given}, and {taker} takes it as {taken}",
            "Convert the parts so that they agree. `verify` shows what changed in them.",
        )
    steps = _Steps(name, given)
    if stored:
        steps.add_scaling("DequantizeLinear", stored, given.dtype)
    if real[0] != real[1]:
        steps.add("Cast", to=real[1])
    for order in orders:
        steps.add("Transpose", perm=order)
    if wanted:
        steps.add_scaling("QuantizeLinear", wanted, taken.dtype)
    steps.graph.output.append(ValueInfoProto(name=steps.last, type=taken.to_proto()))
    return steps.graph if steps.graph.node else None


def _scales(name: str, end: End) -> QuantParams | None:
    graph = end.graph
    if graph is None or not may_be_quantized(end.spec.dtype) or not (operands := quant_operands(graph, name)):
        return None
    is_stored = all(graph.array(each) is not None for each in (operands.scale, operands.zero) if each)
    return operands.read(graph, lambda _: None) if is_stored else None


def _transposes(name: str, giver: End, taker: End) -> list[Permutation] | None:
    """Return the fewest that make the shapes fit, going by those at the parts' own ends."""
    given, taken = giver.spec.shape, taker.spec.shape
    if given is None or taken is None or may_be_same_shape(given, taken):
        return []
    leaving = order_on_leaving(giver.graph, name) if giver.graph else None
    entering = order_on_entering(taker.graph, name) if taker.graph else None
    moves = [
        order
        for order in (leaving and inverse(leaving), entering)
        if order and len(order) == len(given) and moves_channels(order)
    ]
    for orders in (moves[:1], moves[1:], moves):
        shape = given
        for order in orders:
            shape = tuple(shape[axis] for axis in order)
        if may_be_same_shape(shape, taken):
            return orders
    # Runtimes hold a model to the shapes of its inputs only, so those of its outputs may be stale.
    return [] if giver.graph and giver.spec.dtype == taker.spec.dtype else None


class _Steps:
    def __init__(self, name: str, spec: TensorSpec) -> None:
        self.graph = GraphProto(input=[ValueInfoProto(name=name, type=spec.to_proto())])
        self.last = name

    def add(self, op_type: str, *operands: str, **attributes: Any) -> None:
        made = f"{self.last}/{op_type}"
        self.graph.node.append(helper.make_node(op_type, [self.last, *operands], [made], made, **attributes))
        self.last = made

    def add_scaling(self, op_type: str, scales: QuantParams, dtype: int) -> None:
        scale = scales.scale.astype(np.float32)
        zero = np.broadcast_to(scales.zero, scale.shape) if scales.zero.size != scale.size else scales.zero
        operands = {
            f"{self.last}/scale": scale,
            f"{self.last}/zero": zero.reshape(scale.shape).astype(numpy_dtype(dtype)),
        }
        self.graph.initializer.extend(numpy_helper.from_array(value, key) for key, value in operands.items())
        self.add(op_type, *operands, axis=scales.axis, block_size=scales.block or None)
