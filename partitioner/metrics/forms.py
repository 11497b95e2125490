"""How a part stores a tensor: quantised, or with its axes in another order than the source's."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from partitioner.metrics.precision import dtype_of
from partitioner.model.graph import Graph
from partitioner.model.protos import attribute
from partitioner.model.quantisation import CONVERTERS, Quantisation, quantised_by
from partitioner.model.tensors import Array, Value, dtype_name

Order = tuple[int, ...]  # as Transpose's `perm`, from the source's axes to the stored ones

_NEVER_QUANTISED = frozenset(
    "unknown float16 bfloat16 float32 float64 complex64 complex128 int64 uint64 bool string".split()
)


class Form(NamedTuple):
    quantisation: Quantisation | None = None
    order: Order | None = None

    def decoded(self, stored: Array) -> Array:
        real = stored if self.quantisation is None else self.quantisation.real(stored)
        return real if self.order is None else np.ascontiguousarray(real.transpose(inverse(self.order)))

    def encoded(self, real: Array, dtype: int) -> Array:
        moved = real if self.order is None else np.ascontiguousarray(real.transpose(self.order))
        return moved if self.quantisation is None else self.quantisation.stored(moved, dtype)


PLAIN = Form()


def form_of(graph: Graph, name: str, value: Value, fetch: Callable[[str], Value]) -> Form:
    """Return the form of one of a graph's own values. `fetch` gives a scale that is not a constant."""
    return Form(quantisation_of(graph, name, dtype_of(value), fetch))


def may_be_quantised(dtype: int) -> bool:
    return dtype_name(dtype) not in _NEVER_QUANTISED


def quantisation_of(
    graph: Graph, name: str, dtype: int, fetch: Callable[[str], Value]
) -> Quantisation | None:
    operands = quantised_by(graph, name) if may_be_quantised(dtype) else None
    return None if operands is None else operands.read(graph, fetch)


def inverse(order: Order) -> Order:
    return tuple(np.argsort(order).tolist())


def moves_channels(order: Order) -> bool:
    """Tell whether it goes from channels first to channels last, or back."""
    last = (0, *range(2, len(order)), 1)
    return len(order) > 2 and order in (last, inverse(last))


def order_on_leaving(graph: Graph, name: str) -> Order | None:
    """Return the Transpose that a tensor has just been through."""
    node = graph.maker(graph.origin(name, CONVERTERS))
    perm = attribute(node, "perm") if node is not None and node.op_type == "Transpose" else None
    return None if perm is None else tuple(perm)


def order_on_entering(graph: Graph, name: str) -> Order | None:
    """Return the order that every reader of a tensor starts by undoing."""
    orders: set[Order | None] = set()
    pending = [name]
    for current in pending:
        for node in (graph.nodes[index] for index in graph.readers.get(current, ())):
            perm = attribute(node, "perm") if node.op_type == "Transpose" else None
            if node.op_type in CONVERTERS:
                pending.append(node.output[0])
            elif node.op_type != "Shape":
                orders.add(None if perm is None else inverse(tuple(perm)))
    return orders.pop() if len(orders) == 1 else None
