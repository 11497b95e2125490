"""Read every row of a table that the parts hold in shards, by running the nodes that look a row up."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np
from onnx import NodeProto

from partitioner.common.errors import LoadError, RunError
from partitioner.layers.stretches import Stretches
from partitioner.model import protos
from partitioner.model.graph import Graph
from partitioner.model.tensors import Array, TensorSpec, Values, numpy_dtype
from verifier.running.job import Job
from verifier.running.tables import ChangedRows, lookup_at, standing_out

_AXES = {"Gather": "axis", "GatherBlockQuantized": "gather_axis"}


def changed_shard_rows(job: Job) -> Iterator[ChangedRows]:
    source, choice = job.source, job.setup.backends.baseline

    def stretches(graph: Graph) -> Stretches:
        return Stretches(graph, job.backends[choice], choice, choice)

    whole = stretches(source)
    for node in filter(lambda node: _is_lookup(source, node), source.nodes):
        name = node.output[0]
        part = next((part for part in job.parts if name in part.graph.producer), None)
        if part is None or not _joins_shards(part.graph, name):
            continue
        table, ids = (whole.types[read] for read in node.input[:2])
        if not (table.is_static and table.shape and ids.shape):
            continue
        axis = protos.attribute(node, _AXES[node.op_type], 0) % len(table.shape)
        chain = [stretches(each.graph) for each in job.parts[: job.parts.index(part) + 1]]
        count = int(table.shape[axis] or 0)
        new, old = (_Table(sides, source, node, ids, axis, count) for sides in (chain, [whole]))
        with contextlib.suppress(LoadError, RunError):
            if new.is_whole and (rows := standing_out(part, lookup_at(source, node, axis), new, old)):
                yield rows


def _is_lookup(graph: Graph, node: NodeProto) -> bool:
    return node.op_type in _AXES and list(map(graph.is_constant, node.input[:2])) == [True, False]


def _joins_shards(graph: Graph, name: str) -> bool:
    """Each shard is looked up apart, and a Where takes the row from the one that has it."""
    maker = graph.maker(graph.origin(name, ("Cast", "Identity")))
    return maker is not None and protos.is_op(maker, "Where")


class _Table:
    """What a lookup gives for each index, computed when it is asked for."""

    def __init__(
        self,
        chain: Sequence[Stretches],
        source: Graph,
        node: NodeProto,
        ids: TensorSpec,
        axis: int,
        count: int,
    ) -> None:
        self._name, self._ids, self._axis, self._count = node.output[0], ids, axis, count
        # A rewrite may have removed a copy of the indices.
        copied = source.origin(node.input[1], ("Identity", "Cast"))
        self._starts, wanted = {node.input[1], copied}, {self._name}
        self._steps: list[tuple[Stretches, list[int], list[str], list[str]]] = []
        for side in reversed(chain):
            if made := sorted((wanted - self._starts) & side.graph.producer.keys()):
                nodes, read = side.upto(made, self._starts)
                self._steps.insert(0, (side, nodes, read, made))
                wanted = wanted.difference(made).union(read)
        self.is_whole = wanted <= self._starts  # it depends on the indices alone

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return (self._count, *self[:1].shape[1:])

    def __getitem__(self, rows: slice | Array) -> Array:
        numbers = np.arange(*rows.indices(self._count)) if isinstance(rows, slice) else rows
        ones = [1] * (len(self._ids.shape or ()) - 1)
        ids = numbers.astype(numpy_dtype(self._ids.dtype)).reshape(*ones, -1)
        values: Values = dict.fromkeys(self._starts, ids)
        for side, nodes, read, made in self._steps:
            feeds = {name: values[name] for name in read}
            values |= side.runner(nodes, feeds, made).run(feeds)
        return np.moveaxis(np.asarray(values[self._name]), self._axis + len(ones), 0).reshape(
            len(numbers), -1
        )
