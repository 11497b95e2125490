"""Find the rows of a lookup table that a part changed. A few samples read hardly any of them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple, Protocol

import numpy as np
from onnx import NodeProto

from partitioner.metrics.chunking import CHUNK_ELEMENTS
from partitioner.metrics.forms import quantisation_of
from partitioner.model import protos
from partitioner.model.graph import Graph
from partitioner.model.quantisation import CONVERTERS
from partitioner.model.tensors import Array, array_dtype
from partitioner.parts.part import Part

_CARRIERS = frozenset("Cast Identity Reshape Flatten Squeeze Unsqueeze Transpose Slice Split Expand".split())
_SIGNS = {"Add": 1, "Sub": -1}
_STANDS_OUT = 4  # times the median row's error
_LEAST_ERROR = 1e-4
_MOST_ROWS = 64
# The operands that have a row for each position.
_CACHES = {"RotaryEmbedding": (1, 2, 3), "GroupQueryAttention": (7, 8)}


class Rows(Protocol):
    """A table with its rows first, which need not be in memory."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, rows: slice | Array, /) -> Array: ...


class Lookup(NamedTuple):
    graph: Graph
    node: NodeProto
    table: str
    ids: str  # the tensor that the indices come from
    offset: int  # what is added to that on the way
    axis: int

    def rows(self) -> Array | None:
        """Return the table's real values, with its rows first."""
        stored = self.graph.array(self.table)
        if stored is None or stored.dtype == object or not stored.size or not stored.ndim:
            return None
        quantisation = quantisation_of(self.graph, self.table, array_dtype(stored), lambda _: None)
        return np.moveaxis(stored if quantisation is None else quantisation.real(stored), self.axis, 0)


class ChangedRows(NamedTuple):
    part: Part
    lookup: Lookup  # the source's
    numbers: Array  # the most changed first
    ours: Array | None  # their values; None if the part's table lacks them
    theirs: Array


def lookups(graph: Graph) -> Iterator[Lookup]:
    for node in protos.nested(graph.nodes):
        if protos.is_op(node, "Gather") and len(node.input) == 2 and not graph.is_constant(node.input[1]):
            lookup = lookup_at(graph, node, protos.attribute(node, "axis", 0))
            if graph.stored(lookup.table) is not None:
                yield lookup


def lookup_at(graph: Graph, node: NodeProto, axis: int) -> Lookup:
    return Lookup(graph, node, graph.origin(node.input[0], CONVERTERS), *_traced(graph, node.input[1]), axis)


def position_tables(graph: Graph) -> Iterator[Lookup]:
    """Yield the constants of which a node takes as much as the sequence is long. No ids lead to them."""
    for node in graph.nodes:
        is_cut = protos.is_op(node, "Slice") and not all(map(graph.is_constant, filter(None, node.input[1:])))
        for position in (0,) if is_cut else _CACHES.get(node.op_type, ()):
            table = graph.origin(node.input[position] if position < len(node.input) else "", CONVERTERS)
            if dims := list(getattr(graph.stored(table), "dims", ())):
                yield Lookup(graph, node, table, "", 0, dims.index(max(dims)) if is_cut else 0)


def _traced(graph: Graph, indices: str) -> tuple[str, int]:
    """Return the tensor that the indices come from, and the number that is added to it on the way."""
    offset = 0
    while True:
        indices = graph.origin(indices, _CARRIERS)
        node = graph.maker(indices)
        if node is None or node.op_type not in _SIGNS:
            return indices, offset
        constant = 1 if node.op_type == "Sub" or not graph.is_constant(node.input[0]) else 0
        added = graph.array(node.input[constant])
        if added is None or added.size != 1:
            return indices, offset
        indices = node.input[1 - constant]
        offset += int(added.item()) * _SIGNS[node.op_type]


def changed_rows(source: Graph, parts: list[Part], changed: set[str]) -> list[ChangedRows]:
    """`changed` names the tensors and weights that differ."""
    own, found = [*lookups(source), *position_tables(source)], {}
    for part in parts:
        for ours in (*lookups(part.graph), *position_tables(part.graph)):
            theirs = _counterpart(ours, own) if ours.table in changed else None
            if theirs is not None and (rows := standing_out(part, theirs, ours.rows(), theirs.rows())):
                found[ours.table, theirs.ids] = rows
    return list(found.values())


def _counterpart(ours: Lookup, own: list[Lookup]) -> Lookup | None:
    def dims(lookup: Lookup) -> list[int]:
        return list(getattr(lookup.graph.stored(lookup.table), "dims", ()))

    alike = [theirs for theirs in own if dims(theirs) == dims(ours)]
    for candidates in (
        [theirs for theirs in own if theirs.node.output == ours.node.output],
        [theirs for theirs in own if theirs.table == ours.table],
        [theirs for theirs in alike if theirs.ids == ours.ids],
        alike,
    ):
        if len({theirs.table for theirs in candidates}) == 1:
            return candidates[0]
    return None


def standing_out(part: Part, theirs: Lookup, new: Rows | None, old: Rows | None) -> ChangedRows | None:
    """Rounding moves every row a little, and the usual samples show that. Take those that moved far more."""
    if new is None or old is None or new.shape[1:] != old.shape[1:]:
        return None
    length = old.shape[0]
    if new.shape[0] < length:
        lost = np.arange(length - 1, new.shape[0] - 1, -1)[:_MOST_ROWS]
        return ChangedRows(part, theirs, lost, None, old[lost])
    errors, sizes = np.zeros((2, length))
    step = max(1, CHUNK_ELEMENTS // old[:1].size)
    with np.errstate(all="ignore"):
        for start in range(0, length, step):
            rows = slice(start, min(start + step, length))
            a, b = (side[rows].reshape(rows.stop - start, -1).astype(np.float64) for side in (new, old))
            errors[rows] = np.linalg.norm(np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, a - b), axis=1)
            sizes[rows] = np.linalg.norm(np.where(np.isfinite(b), b, 0), axis=1)
        relative = np.nan_to_num(errors / np.maximum(sizes, np.median(sizes) or 1e-30), nan=np.inf)
    count = np.count_nonzero(relative > max(_STANDS_OUT * np.median(relative), _LEAST_ERROR))
    numbers = np.argsort(-relative, kind="stable")[: min(count, _MOST_ROWS)]
    return ChangedRows(part, theirs, numbers, new[numbers], old[numbers]) if count else None
