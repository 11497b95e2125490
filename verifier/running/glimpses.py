"""What a sample leaves behind of its tensors, for judging whether a pass proves anything."""

from __future__ import annotations

import zlib
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from partitioner.metrics.closeness import chunks, widened
from partitioner.metrics.measuring import leaves
from partitioner.model.graph import Graph
from partitioner.model.tensors import TensorSpec, Value, Values


class Glimpse(NamedTuple):
    """Enough of one output of one sample to judge it by."""

    size: int  # finite values
    low: float
    high: float
    digest: int


def glimpse(value: Value) -> Glimpse:
    size, low, high, digest = 0, np.inf, -np.inf, 0
    for _, _, array in leaves(value, value):
        for (chunk,) in chunks(array):
            if chunk.dtype.kind in "OUS":
                chunk = np.array([zlib.crc32(str(text).encode(errors="replace")) for text in chunk])
            digest = zlib.crc32(chunk.tobytes(), digest)
            numbers = chunk if chunk.dtype.kind in "iu" or chunk.dtype == np.float32 else widened(chunk).real
            numbers = numbers[np.isfinite(numbers)]
            if numbers.size:
                size, low, high = (
                    size + numbers.size,
                    min(low, numbers.min().item()),
                    max(high, numbers.max().item()),
                )
    return Glimpse(size, low, high, digest)


def joined(first: Glimpse, second: Glimpse) -> Glimpse:
    """Return a glimpse of one output over two steps."""
    digest = zlib.crc32(second.digest.to_bytes(4), first.digest)
    return Glimpse(
        max(first.size, second.size), min(first.low, second.low), max(first.high, second.high), digest
    )


def empty_inputs(source: Graph, feeds: Values) -> set[str]:
    """Leave out those that the source declares to be empty."""
    arrays = ((name, value) for name, value in feeds.items() if isinstance(value, np.ndarray))
    return {
        n
        for n, array in arrays
        if not array.size and 0 not in (source.inputs.get(n, TensorSpec()).shape or ())
    }


def sizes_at_one(specs: Mapping[str, TensorSpec], feeds: Values) -> set[str]:
    return {
        size or f"{name}[{axis}]"
        for name, value in feeds.items()
        for axis, size in enumerate(specs[name].shape or ())
        if not isinstance(size, int) and value.shape[axis] == 1
    }
