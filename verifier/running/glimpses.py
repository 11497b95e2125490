"""What a sample leaves behind of its tensors, for judging whether a pass proves anything."""

from __future__ import annotations

import zlib
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from partitioner.metrics.chunking import chunks_of, widened
from partitioner.metrics.leaves import tensors_in
from partitioner.model.graph import Graph
from partitioner.model.tensors import TensorSpec, Value, Values


class Glimpse(NamedTuple):
    """Enough of one output of one sample to judge it by."""

    size: int  # finite values
    low: float
    high: float
    digest: int  # differs between samples if the output does


def glimpse(value: Value) -> Glimpse:
    size, low, high, digest = 0, np.inf, -np.inf, 0
    for array in tensors_in(value):
        for chunk in chunks_of(array):
            if chunk.dtype.kind in "OUS":
                chunk = np.array([zlib.crc32(str(text).encode(errors="replace")) for text in chunk])
            digest = zlib.crc32(chunk.tobytes(), digest)
            numbers = chunk if chunk.dtype.kind in "iu" or chunk.dtype == np.float32 else widened(chunk).real
            numbers = numbers[np.isfinite(numbers)]
            if numbers.size:
                size += numbers.size
                low, high = min(low, numbers.min().item()), max(high, numbers.max().item())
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
    empty = (name for name, array in arrays if not array.size)
    return {name for name in empty if 0 not in (source.inputs.get(name, TensorSpec()).shape or ())}


def sizes_at_one(specs: Mapping[str, TensorSpec], feeds: Values) -> set[str]:
    """Name the dynamic sizes that are 1 in this sample."""
    return {
        size or f"{name}[{axis}]"
        for name, value in feeds.items()
        for axis, size in enumerate(specs[name].shape or ())
        if not isinstance(size, int) and value.shape[axis] == 1
    }
