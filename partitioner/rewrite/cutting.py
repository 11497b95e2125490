"""Cut a weight into shards along an axis, through the nodes that prepare it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from fractions import Fraction
from functools import cache
from typing import NamedTuple

from onnx import TensorProto

from partitioner.model import protos
from partitioner.model.storage.scratch import Scratch
from partitioner.model.storage.stored import Model, Stored, belongs_on_disk, is_on_disk, store
from partitioner.model.tensors import raw_bytes
from partitioner.planning.devices.quantised import DEQUANTIZE, QUANTIZE
from partitioner.rewrite.drafting import (
    Draft,
    NoMatch,
    Scene,
    Value,
    attribute,
    is_op,
    known_size,
    product,
    require,
)

Span = tuple[Fraction, Fraction]  # where a shard starts and ends, as shares of the axis


class Operand(NamedTuple):
    """How to take a share of a constant: from the weight itself, or from its maker's operands."""

    value: Value
    axis: int
    size: int
    sources: dict[int, Operand]  # by position among the maker's inputs; none for a stored weight

    def walk(self) -> Iterator[Operand]:
        yield self
        for source in self.sources.values():
            yield from source.walk()


def trace(draft: Draft, value: Value, axis: int) -> Operand:
    shape, node = draft.shape(value), value.producer()
    require(shape and product(shape))
    axis %= len(shape)
    if draft.stored(value) is not None:
        axes = {}
    elif is_op(node, "Identity", "Cast"):
        axes = {0: axis}
    elif is_op(node, "Transpose"):
        axes = {0: attribute(node, "perm", range(len(shape))[::-1])[axis]}
    elif is_op(node, "Reshape"):
        old = draft.shape(node.inputs[0])
        same = [at for at, size in enumerate(old) if product(old[:at]) == product(shape[:axis]) and size != 1]
        require(same)
        axes = {0: same[0]}
    elif node is not None and node.op_type in (QUANTIZE, DEQUANTIZE):
        axes, block = {0: axis}, attribute(node, "block_size", 0)
        is_along = attribute(node, "axis", 1) % len(shape) == axis
        if block:
            require(not is_along or shape[axis] % block == 0)
        for position, parameter in enumerate(node.inputs[1:], 1):
            if parameter is not None and (block or (is_along and product(draft.shape(parameter)) != 1)):
                axes[position] = axis if block else 0
    else:
        raise NoMatch
    sources = {position: trace(draft, node.inputs[position], at) for position, at in axes.items()}
    return Operand(value, axis, known_size(shape[axis]), sources)


def bounds(span: Span, size: int) -> tuple[int, int]:
    return int(span[0] * size), int(span[1] * size)


class Cutter:
    """Whoever asks for the same share of a weight gets the same shard, so a tied weight stays tied."""

    def __init__(self, scene: Scene) -> None:
        self._scene = scene
        self._shards: dict[tuple[str, int, int, int], tuple[Value, Callable[[], Stored]]] = {}

    def cut(self, draft: Draft, operand: Operand, span: Span) -> Value:
        start, end = bounds(span, operand.size)
        if not operand.sources:
            shard, make = self._shard(draft, operand, start, end)
            draft.weights[shard.name] = make
            return shard
        node = operand.value.producer()
        inputs = list(node.inputs)
        for position, source in operand.sources.items():
            inputs[position] = self.cut(draft, source, span)
        if is_op(node, "Reshape"):
            shape = draft.shape(operand.value)
            inputs[1] = draft.constant([*shape[: operand.axis], end - start, *shape[operand.axis + 1 :]])
        return draft.add_like(node, inputs)

    def _shard(
        self, draft: Draft, operand: Operand, start: int, end: int
    ) -> tuple[Value, Callable[[], Stored]]:
        scene, axis, tensor = self._scene, operand.axis, draft.stored(operand.value)
        assert tensor is not None
        key = operand.value.name, axis, start, end
        if key not in self._shards:
            name = protos.unused_name(f"{operand.value.name}/axis{axis}_{start}_{end}", scene.taken)
            model = scene.typed.graph.model
            self._shards[key] = (
                Value(name=name),
                cache(lambda: _sliced(model, tensor, name, key[1:], scene.scratch)),
            )
        return self._shards[key]


def _sliced(
    model: Model, whole: TensorProto, name: str, place: tuple[int, int, int], scratch: Scratch
) -> Stored:
    """Rows are a range of the source's file, and are not copied."""
    axis, start, end = place
    dims = list(whole.dims)
    shard = TensorProto(
        name=name, data_type=whole.data_type, dims=[*dims[:axis], end - start, *dims[axis + 1 :]]
    )
    row = math.prod(dims[axis + 1 :])
    row_bytes = raw_bytes(whole.data_type, row)
    is_whole_bytes = raw_bytes(whole.data_type, 8 * row) == 8 * row_bytes
    if is_on_disk(whole) and belongs_on_disk(shard) and math.prod(dims[:axis]) == 1 and is_whole_bytes:
        extent = model.extent(whole)
        return Stored(
            shard, extent._replace(offset=extent.offset + start * row_bytes, length=(end - start) * row_bytes)
        )
    return store(name, model.array(whole)[(*[slice(None)] * axis, slice(start, end))], scratch)
