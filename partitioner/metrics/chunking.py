"""Arithmetic on large tensors: in float64, a chunk at a time, so that no large copy is made."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from partitioner.model.tensors import Array

CHUNK_ELEMENTS = 1 << 16


def dot(first: Array, second: Array) -> float:
    """Without BLAS, whose idle threads would spin and slow the model down."""
    return float(np.einsum("i,i", first, second.conj()).real)


def decibels(signal: float, noise: float) -> float:
    """Return the ratio of two sums of squares."""
    with np.errstate(all="ignore"):
        return float(10 * np.log10(np.float64(signal) / noise)) if noise else math.inf


def cosine(overlap: float, first: float, second: float) -> float:
    """Take the dot product of two tensors, and the sum of squares of each."""
    norms = np.sqrt(first) * np.sqrt(second)
    return float(np.clip(overlap / norms, -1, 1)) if norms else 0.0


def widened(array: Array) -> Array:
    with np.errstate(invalid="ignore"):  # a signalling NaN
        return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)


def chunks_of(array: Array) -> Iterator[Array]:
    flat = array.reshape(-1)
    for start in range(0, flat.size, CHUNK_ELEMENTS):
        yield flat[start : start + CHUNK_ELEMENTS]


def chunks(got: Array, ref: Array) -> Iterator[tuple[Array, Array]]:
    """Walk two arrays of one shape in step."""
    return zip(chunks_of(got), chunks_of(ref), strict=True)
