"""How a part stores a tensor: quantised, or with its axes in another order than the source's."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from onnx_seam.graph.index import Graph
from onnx_seam.graph.ops import CONVERTERS
from onnx_seam.graph.protos import attribute
from onnx_seam.graph.quantization import QuantParams, constants_only, quant_operands
from onnx_seam.graph.tensors import Array, Fetch, Value, dtype_name, dtype_of

Permutation = tuple[int, ...]  # as Transpose's `perm`, from the source's axes to the stored ones

_NEVER_QUANTIZED = frozenset(
    "unknown float16 bfloat16 float32 float64 complex64 complex128 int64 uint64 bool string".split()
)


class Encoding(NamedTuple):
    """The way from a tensor's real values, in the source's layout, to what is stored."""

    quantization: QuantParams | None = None
    order: Permutation | None = None

    def decoded(self, stored: Array) -> Array:
        """Dequantise, and put the axes back in the source's order."""
        real = stored if self.quantization is None else self.quantization.real(stored)
        return real if self.order is None else np.ascontiguousarray(real.transpose(inverse(self.order)))

    def encoded(self, real: Array, dtype: int) -> Array:
        """Move the axes, and quantise to `dtype`."""
        moved = real if self.order is None else np.ascontiguousarray(real.transpose(self.order))
        return moved if self.quantization is None else self.quantization.stored(moved, dtype)


PLAIN = Encoding()


def encoding_of_tensor(graph: Graph, name: str, value: Value, fetch: Fetch) -> Encoding:
    """Return the encoding of one of a graph's own values. `fetch` gives a scale that is not a constant."""
    return Encoding(quant_params_of(graph, name, dtype_of(value), fetch))


def may_be_quantized(dtype: int) -> bool:
    return dtype_name(dtype) not in _NEVER_QUANTIZED


def quant_params_of(graph: Graph, name: str, dtype: int, fetch: Fetch = constants_only) -> QuantParams | None:
    """Return the scale and zero point of a tensor of this dtype, or None if it is not quantised."""
    operands = quant_operands(graph, name) if may_be_quantized(dtype) else None
    return None if operands is None else operands.read(graph, fetch)


def inverse(order: Permutation) -> Permutation:
    """Return the permutation that undoes this one."""
    return tuple(np.argsort(order).tolist())


def moves_channels(order: Permutation) -> bool:
    """Tell whether a permutation goes from channels first to channels last, or back."""
    last = (0, *range(2, len(order)), 1)
    return len(order) > 2 and order in (last, inverse(last))


def order_on_leaving(graph: Graph, name: str) -> Permutation | None:
    """Return the permutation of the Transpose that a tensor has just been through."""
    node = graph.producer_node(graph.origin(name, CONVERTERS))
    perm = attribute(node, "perm") if node is not None and node.op_type == "Transpose" else None
    return None if perm is None else tuple(perm)


def order_on_entering(graph: Graph, name: str) -> Permutation | None:
    """Return the order that every reader of a tensor starts by undoing."""
    orders: set[Permutation | None] = set()
    pending = [name]
    for current in pending:
        for node in graph.reader_nodes(current):
            perm = attribute(node, "perm") if node.op_type == "Transpose" else None
            if node.op_type in CONVERTERS:
                pending.append(node.output[0])
            elif node.op_type != "Shape":
                orders.add(None if perm is None else inverse(tuple(perm)))
    return orders.pop() if len(orders) == 1 else None
