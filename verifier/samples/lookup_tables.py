"""Find the rows of a lookup table that a part changed. A few samples read hardly any of them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np
from onnx import NodeProto

from onnx_seam.chain.parts import Part
from onnx_seam.chain.subgraphs import SubgraphRunner
from onnx_seam.compare.numerics import CHUNK_ELEMENTS
from onnx_seam.compare.thresholds import CHANGED_ROW_FACTOR, MIN_CHANGED_ROW_ERROR
from onnx_seam.graph import protos
from onnx_seam.graph.encoding import quant_params_of
from onnx_seam.graph.index import Graph
from onnx_seam.graph.ops import CONVERTERS, COPIES, REARRANGING, VIEWS
from onnx_seam.graph.tensors import Array, TensorSpec, Values, array_dtype, numpy_dtype
from onnx_seam.util.errors import LoadError, RunError
from verifier.job.job import Job

_INDEX_PRESERVING = REARRANGING | {"Cast", "Expand"}
_SIGNS = {"Add": 1, "Sub": -1}
_MAX_ROWS = 64
# The operands that have a row for each position.
_POSITION_OPERANDS = {"RotaryEmbedding": (1, 2, 3), "GroupQueryAttention": (7, 8)}
_AXES = {"Gather": "axis", "GatherBlockQuantized": "gather_axis"}


class Rows(Protocol):
    """A table with its rows first, which need not be in memory."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, rows: slice | Array, /) -> Array: ...


class Lookup(NamedTuple):
    """A node that takes rows from a constant table."""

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
        quantization = quant_params_of(self.graph, self.table, array_dtype(stored))
        return np.moveaxis(stored if quantization is None else quantization.real(stored), self.axis, 0)


class ChangedRows(NamedTuple):
    """The rows of one table that a part changed by far more than rounding."""

    part: Part
    lookup: Lookup  # the source's
    numbers: Array  # the most changed first
    part_values: Array | None  # None if the part's table lacks those rows
    source_values: Array | None
    failure: str | None = None  # why the rows could not be compared; there are then no `numbers`

    @property
    def ids(self) -> dict[str, Array]:
        """The indices that read these rows, under the name of the tensor that they come from."""
        return {self.lookup.ids: self.numbers - self.lookup.offset}


def lookups(graph: Graph) -> Iterator[Lookup]:
    """Yield each Gather from a stored table by computed indices, such as an embedding."""
    for node in protos.nested_nodes(graph.nodes):
        if protos.is_op(node, "Gather") and len(node.input) == 2 and not graph.is_constant(node.input[1]):
            lookup = _lookup_at(graph, node, protos.attribute(node, "axis", 0))
            if graph.stored_weight(lookup.table) is not None:
                yield lookup
    yield from _one_hot_products(graph)


def _one_hot_products(graph: Graph) -> Iterator[Lookup]:
    """Yield each product of one-hot rows and a stored table, which is a lookup too."""
    for node in (node for node in graph.nodes if node.op_type in ("MatMul", "Gemm")):
        maker = graph.producer_node(graph.origin(node.input[0], CONVERTERS | VIEWS))
        table = graph.origin(node.input[1], CONVERTERS)
        if maker is None or maker.op_type not in ("OneHot", "Equal") or graph.stored_weight(table) is None:
            continue
        if indices := [name for name in maker.input if not graph.is_constant(name)]:
            ids, offset = _origin_of_indices(graph, indices[0])
            yield Lookup(graph, node, table, ids=ids, offset=offset, axis=protos.attribute(node, "transB", 0))


def _lookup_at(graph: Graph, node: NodeProto, axis: int) -> Lookup:
    ids, offset = _origin_of_indices(graph, node.input[1])
    return Lookup(graph, node, graph.origin(node.input[0], CONVERTERS), ids=ids, offset=offset, axis=axis)


def position_tables(graph: Graph) -> Iterator[Lookup]:
    """Yield the constants of which a node takes as much as the sequence is long. No ids lead to them."""
    for node in graph.nodes:
        is_sliced = protos.is_op(node, "Slice") and not all(
            map(graph.is_constant, filter(None, node.input[1:]))
        )
        for position in (0,) if is_sliced else _POSITION_OPERANDS.get(node.op_type, ()):
            table = graph.origin(node.input[position] if position < len(node.input) else "", CONVERTERS)
            if dims := graph.weight_shape(table):
                yield Lookup(
                    graph, node, table, ids="", offset=0, axis=dims.index(max(dims)) if is_sliced else 0
                )


def _origin_of_indices(graph: Graph, indices: str) -> tuple[str, int]:
    """Return the tensor that the indices come from, and the number that is added to it on the way."""
    offset = 0
    while True:
        indices = graph.origin(indices, _INDEX_PRESERVING)
        node = graph.producer_node(indices)
        if node is None or node.op_type not in _SIGNS:
            return indices, offset
        constant = 1 if node.op_type == "Sub" or not graph.is_constant(node.input[0]) else 0
        added = graph.array(node.input[constant])
        if added is None or added.size != 1:
            return indices, offset
        indices = node.input[1 - constant]
        offset += int(added.item()) * _SIGNS[node.op_type]


def changed_rows(source: Graph, parts: list[Part], changed: set[str]) -> list[ChangedRows]:
    """Find the changed rows of each table that a part stores whole. `changed` names what differs."""
    source_lookups, found = [*lookups(source), *position_tables(source)], {}
    for part in parts:
        for part_lookup in (*lookups(part.graph), *position_tables(part.graph)):
            lookup = _matching_lookup(part_lookup, source_lookups) if part_lookup.table in changed else None
            if lookup and (rows := _outlier_rows(part, lookup, part_lookup.rows(), lookup.rows())):
                found[part_lookup.table, lookup.ids] = rows
    return list(found.values())


def _matching_lookup(part_lookup: Lookup, source_lookups: list[Lookup]) -> Lookup | None:
    """Find the source's lookup for a part's: by its output, its table's name, its ids or its shape."""
    shape = part_lookup.graph.weight_shape(part_lookup.table)
    same_shape = [each for each in source_lookups if each.graph.weight_shape(each.table) == shape]
    for candidates in (
        [each for each in source_lookups if each.node.output == part_lookup.node.output],
        [each for each in source_lookups if each.table == part_lookup.table],
        [each for each in same_shape if each.ids == part_lookup.ids],
        same_shape,
    ):
        if len({each.table for each in candidates}) == 1:
            return candidates[0]
    return None


def _outlier_rows(
    part: Part, source_lookup: Lookup, new: Rows | None, old: Rows | None
) -> ChangedRows | None:
    """Return the rows that a part lost, or changed far more than the median row.

    Rounding moves every row a little, and the usual samples show that.
    """
    if new is None or old is None or new.shape[1:] != old.shape[1:]:
        return None
    length = old.shape[0]
    if new.shape[0] < length:
        lost = np.arange(length - 1, new.shape[0] - 1, -1)[:_MAX_ROWS]
        return ChangedRows(part, source_lookup, lost, None, old[lost])
    errors, sizes = np.zeros((2, length))
    step = max(1, CHUNK_ELEMENTS // old[:1].size)
    with np.errstate(all="ignore"):
        for start in range(0, length, step):
            rows = slice(start, min(start + step, length))
            a, b = (table[rows].reshape(rows.stop - start, -1).astype(np.float64) for table in (new, old))
            errors[rows] = np.linalg.norm(np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, a - b), axis=1)
            sizes[rows] = np.linalg.norm(np.where(np.isfinite(b), b, 0), axis=1)
        relative = np.nan_to_num(errors / np.maximum(sizes, np.median(sizes) or 1e-30), nan=np.inf)
    count = np.count_nonzero(relative > max(CHANGED_ROW_FACTOR * np.median(relative), MIN_CHANGED_ROW_ERROR))
    numbers = np.argsort(-relative, kind="stable")[: min(count, _MAX_ROWS)]
    return ChangedRows(part, source_lookup, numbers, new[numbers], old[numbers]) if count else None


def changed_shard_rows(job: Job) -> Iterator[ChangedRows]:
    """Find the changed rows of each table that was split into shards, by looking up every index."""
    source, choice = job.source, job.setup.backends.baseline

    def subgraphs(graph: Graph) -> SubgraphRunner:
        return SubgraphRunner(graph, job.backends[choice], choice, choice)

    unsharded = job.reference.subgraphs
    for node in filter(lambda node: _is_lookup(source, node), source.nodes):
        name = node.output[0]
        part = next((part for part in job.parts if name in part.graph.producer), None)
        if part is None or not _joins_shards(part.graph, name):
            continue
        table, ids = (unsharded.types[read] for read in node.input[:2])
        if not (table.is_static and table.shape and ids.shape):
            continue
        axis = protos.attribute(node, _AXES[node.op_type], 0) % len(table.shape)
        chain = [subgraphs(each.graph) for each in job.parts[: job.parts.index(part) + 1]]
        count = int(table.shape[axis] or 0)
        new, old = (
            _ComputedTable(graphs, source=source, node=node, ids=ids, axis=axis, count=count)
            for graphs in (chain, [unsharded])
        )
        lookup = _lookup_at(source, node, axis)
        try:
            rows = _outlier_rows(part, lookup, new, old) if new.needs_only_indices else None
        except (LoadError, RunError) as error:
            rows = ChangedRows(part, lookup, np.arange(0), None, None, failure=error.cause)
        if rows:
            yield rows


def _is_lookup(graph: Graph, node: NodeProto) -> bool:
    return node.op_type in _AXES and list(map(graph.is_constant, node.input[:2])) == [True, False]


def _joins_shards(graph: Graph, name: str) -> bool:
    """Tell whether a tensor comes from the Where that takes each row from the shard that has it."""
    maker = graph.producer_node(graph.origin(name, COPIES))
    return maker is not None and protos.is_op(maker, "Where")


class _ComputedTable:
    """A table whose rows are computed on demand, by running a lookup's nodes through a chain of graphs."""

    def __init__(
        self,
        chain: Sequence[SubgraphRunner],
        *,
        source: Graph,
        node: NodeProto,
        ids: TensorSpec,
        axis: int,
        count: int,
    ) -> None:
        self._name, self._ids, self._axis, self._count = node.output[0], ids, axis, count
        # A rewrite may have removed a copy of the indices.
        copied = source.origin(node.input[1], COPIES)
        self._index_names, wanted = {node.input[1], copied}, {self._name}
        self._steps: list[tuple[SubgraphRunner, list[int], list[str], list[str]]] = []
        for subgraphs in reversed(chain):
            if made := sorted((wanted - self._index_names) & subgraphs.graph.producer.keys()):
                nodes, read = subgraphs.nodes_making(made, self._index_names)
                self._steps.insert(0, (subgraphs, nodes, read, made))
                wanted = wanted.difference(made).union(read)
        self.needs_only_indices = wanted <= self._index_names

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return (self._count, *self[:1].shape[1:])

    def __getitem__(self, rows: slice | Array) -> Array:
        numbers = np.arange(*rows.indices(self._count)) if isinstance(rows, slice) else rows
        ones = [1] * (len(self._ids.shape or ()) - 1)
        ids = numbers.astype(numpy_dtype(self._ids.dtype)).reshape(*ones, -1)
        values: Values = dict.fromkeys(self._index_names, ids)
        for subgraphs, nodes, read, made in self._steps:
            feeds = {name: values[name] for name in read}
            values |= subgraphs.run(nodes, feeds, made)
        return np.moveaxis(np.asarray(values[self._name]), self._axis + len(ones), 0).reshape(
            len(numbers), -1
        )
