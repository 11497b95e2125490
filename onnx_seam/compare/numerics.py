"""Arithmetic for comparing tensors: chunked sums, bitwise equality, magnitude, and signal and noise power."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from onnx_seam.compare.thresholds import (
    ALWAYS_FILLER,
    CLIPPED_FILLER_ABOVE,
    CLIPPED_FILLER_GAP,
    CLIPPED_FILLER_SPREAD,
    FILLER_GAP,
    FILLER_RTOL,
    FILLER_SPREAD,
    MIN_FILLER,
)
from onnx_seam.graph.tensors import (
    Array,
    Value,
    array_dtype,
    cast_if_compatible,
    dtype_name,
    dtype_of,
    is_float,
)
from onnx_seam.util.notation import format_shape

CHUNK_ELEMENTS = 1 << 16
_spelled_shape = lru_cache(1024)(format_shape)  # the same few come up in every sample
_MAX_COPIED = 1 << 15  # bytes; up to here, comparing copies is quicker than comparing in place
_MAX_SAMPLED = 1 << 16


def dot(first: Array, second: Array) -> float:
    """Return the dot product without BLAS, whose idle threads would spin and slow the model down."""
    return float(np.einsum("i,i", first, second.conj()).real)


def decibels(signal: float, noise: float) -> float:
    """Return the ratio of two sums of squares, in dB."""
    with np.errstate(all="ignore"):
        return float(10 * np.log10(np.float64(signal) / noise)) if noise else math.inf


def cosine(overlap: float, first: float, second: float) -> float:
    """Return the cosine similarity of two tensors, from their dot product and each one's sum of squares."""
    norms = np.sqrt(first) * np.sqrt(second)
    return float(np.clip(overlap / norms, -1, 1)) if norms else 0.0


def to_float64(array: Array) -> Array:
    with np.errstate(invalid="ignore"):  # a signalling NaN
        return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)


def chunks_of(array: Array) -> Iterator[Array]:
    """Yield an array in flat pieces, so that arithmetic on it makes no large copy."""
    flat = array.reshape(-1)
    for start in range(0, flat.size, CHUNK_ELEMENTS):
        yield flat[start : start + CHUNK_ELEMENTS]


def chunks(got: Array, ref: Array) -> Iterator[tuple[Array, Array]]:
    """Walk two arrays of one shape in step."""
    return zip(chunks_of(got), chunks_of(ref), strict=True)


class TypeMismatch(Exception):
    """The two values differ in kind, length, keys, shape or dtype."""


def describe_shape(value: Value) -> str:
    """Spell a value's shape, as in "[2,4]" or "sequence of 3"."""
    if isinstance(value, list | dict):
        return f"{'sequence' if isinstance(value, list) else 'map'} of {len(value)}"
    return "empty" if value is None else _spelled_shape(np.shape(value))


def paired_tensors(got: Value, ref: Value, where: str = "") -> Iterator[tuple[str, Array, Array]]:
    """Yield the matching tensors of two values, each pair after its place, such as "[2]".

    Raises TypeMismatch if the values do not have one structure.
    """
    if isinstance(ref, dict) and isinstance(got, dict):
        if got.keys() != ref.keys():
            raise TypeMismatch(
                f"{where} the keys differ: {sorted(map(str, got.keys() ^ ref.keys()))[:5]}".strip()
            )
        got, ref = (_map_values([side[key] for key in ref]) for side in (got, ref))
    if isinstance(ref, list) and isinstance(got, list) and len(got) == len(ref):
        for position, pair in enumerate(zip(got, ref, strict=True)):
            yield from paired_tensors(*pair, f"{where}[{position}]")
    elif describe_shape(got) != describe_shape(ref):
        raise TypeMismatch(
            f"{where} it is {describe_shape(got)}, and the source's is {describe_shape(ref)}".strip()
        )
    elif ref is not None:
        got, ref = np.asarray(got), np.asarray(ref)
        if array_dtype(got) != array_dtype(ref):
            got_type, ref_type = dtype_name(array_dtype(got)), dtype_name(array_dtype(ref))
            raise TypeMismatch(f"{where} it is {got_type}, and the source's is {ref_type}".strip())
        yield where, got, ref


def tensors_in(value: Value) -> list[Array]:
    """Return the tensors that a value holds, be it a tensor, a sequence, a map or an optional."""
    return (
        [value] if isinstance(value, np.ndarray) else [array for _, _, array in paired_tensors(value, value)]
    )


def _map_values(values: list[Value]) -> Array:
    """Return a map's values as one array. Runtimes hand float32 ones over as Python floats."""
    array = np.array(values)
    return array.astype(np.float32) if array.dtype == np.float64 else array


def is_identical(got: Value, ref: Value) -> bool:
    """Compare bit for bit."""
    if got is ref:
        return True
    if isinstance(ref, dict):
        same_keys = isinstance(got, dict) and got.keys() == ref.keys()
        return same_keys and all(is_identical(got[key], ref[key]) for key in ref)
    if isinstance(ref, list):
        same_length = isinstance(got, list) and len(got) == len(ref)
        return same_length and all(is_identical(a, b) for a, b in zip(got, ref, strict=True))
    if ref is None or got is None or isinstance(got, list | dict):
        return False
    got, ref = np.asarray(got), np.asarray(ref)
    return got.shape == ref.shape and array_dtype(got) == array_dtype(ref) and _same_bits(got, ref)


def _same_bits(got: Array, ref: Array) -> bool:
    if array_dtype(ref) == TensorProto.STRING:
        return bool(got.tolist() == ref.tolist())
    if ref.nbytes <= _MAX_COPIED:
        return got.tobytes() == ref.tobytes()
    return all((_words_of(a) == _words_of(b)).all() for a, b in chunks(got, ref))


def _words_of(chunk: Array) -> Array:
    """Return a chunk's bits in the widest integers that they fill, which are the quickest to compare."""
    return np.ascontiguousarray(chunk).view(np.uint8 if chunk.nbytes % 8 else np.uint64)


class Magnitude(NamedTuple):
    """The typical size of a tensor's values, and the size from which they are filler."""

    magnitude: float  # what a default atol follows
    masked_from: float  # values of this size or more are a mask's filler, not signal


def magnitude_of(array: Array) -> Magnitude:
    """Return the typical size of a tensor's values, from a sample of them.

    It is the root mean square, capped at 1 or the median non-zero size, whichever is larger.
    Filler such as -1e9 is left out, or it would excuse any error in the rest.
    """
    flat = array.reshape(-1)
    # An odd stride does not keep to one column of an even-sized tensor.
    values = to_float64(flat[:: flat.size // _MAX_SAMPLED | 1])
    values = values[np.isfinite(values)]
    masked_from = _filler_size(values)
    sizes = np.abs(values[np.abs(values) < masked_from])
    peak = float(sizes.max(initial=0))
    if not peak:
        return Magnitude(0.0, masked_from)
    rms = peak * float(np.sqrt(np.mean(np.square(sizes / peak))))
    return Magnitude(rms if rms <= 1 else min(rms, max(1.0, float(np.median(sizes[sizes > 0])))), masked_from)


def _filler_size(values: Array) -> float:
    """Return the size from which values are a mask's filler, or infinity if there is none.

    Filler is huge, lies far above every other value, and is all negative or all alike.
    """
    sizes = np.abs(values)
    if sizes.max(initial=0) < MIN_FILLER:
        return math.inf
    distinct = np.unique(sizes)
    for least in distinct[1:][(distinct[1:] >= MIN_FILLER) & (distinct[1:] / FILLER_GAP > distinct[:-1])]:
        if (values[sizes >= least].real < 0).all() or distinct[-1] / FILLER_SPREAD < least:
            return float(least) / 2
    return math.inf


def with_filler_restored(got: Array, ref: Array) -> Array:
    """Put the source's filler back where `got` has clipped it, as -3.4e38 is to -65504, and still masks.

    A large activation that saturates looks much the same, so the filler must be plainly artificial.
    """
    if got.shape != ref.shape or not ref.size or ref.dtype.kind == "c":
        return got
    if not (float(ref.min()) <= -MIN_FILLER or float(ref.max()) >= ALWAYS_FILLER):
        return got
    ref_values, got_values = to_float64(ref), to_float64(got)
    is_masked = np.abs(ref_values) >= min(magnitude_of(ref).masked_from, ALWAYS_FILLER)
    is_filler = is_masked & ((ref_values < 0) | (np.isfinite(ref_values) & (ref_values >= ALWAYS_FILLER)))
    sizes = np.abs(ref_values[is_filler])
    are_alike = sizes.size > 1 and sizes.max() < CLIPPED_FILLER_SPREAD * sizes.min()
    if not sizes.size or not (are_alike or sizes.min() >= CLIPPED_FILLER_ABOVE):
        return got
    least = max(MIN_FILLER, CLIPPED_FILLER_GAP * np.nanmax(np.abs(ref_values[~is_masked]), initial=0))
    with np.errstate(invalid="ignore"):
        is_clipped = is_filler & (got_values != ref_values) & (got_values * np.sign(ref_values) >= least)
    return np.where(is_clipped, ref, got) if is_clipped.any() else got


class Power(NamedTuple):
    """The sums of squares of a signal and its noise, which give an SQNR over any number of tensors.

    The noise is infinite where values differ in shape, or in being finite.
    """

    signal: float = 0.0
    noise: float = 0.0

    def plus(self, other: Power) -> Power:
        return Power(self.signal + other.signal, self.noise + other.noise)

    @property
    def db(self) -> float:
        return decibels(self.signal, self.noise) if math.isfinite(self.noise) else -math.inf


INCOMPARABLE = Power(0, math.inf)


def power_of(got: Value, ref: Value) -> Power:
    """Return the power of `ref` and of the error in `got`. It is much quicker than a full measurement.

    A mask's filler counts only where it is wrong, as its size would drown any error in the rest.
    """
    total = Power()
    try:
        for _, got_values, ref_values in paired_tensors(cast_if_compatible(got, dtype_of(ref)), ref):
            total = total.plus(_power_of_arrays(got_values, ref_values))
    except TypeMismatch:
        return INCOMPARABLE
    return total


def _power_of_arrays(got: Array, ref: Array) -> Power:
    """Sum the squares of the signal and of the error, leaving out a mask's filler where both agree."""
    if ref.dtype.kind in "OUS":
        return Power(1, 0) if is_identical(got, ref) else INCOMPARABLE
    signal = noise = 0.0
    with np.errstate(all="ignore"):
        has_floats = ref.size and is_float(dtype_of(ref))
        is_plain = not has_floats or max(abs(ref.min()), abs(ref.max())) < MIN_FILLER  # no filler or NaN
        masked_from = math.inf if is_plain else magnitude_of(ref).masked_from
        for got_values, ref_values in chunks(got if is_plain else with_filler_restored(got, ref), ref):
            got_values, ref_values = to_float64(got_values), to_float64(ref_values)
            if not is_plain:
                is_same = (got_values == ref_values) | (np.isnan(got_values) & np.isnan(ref_values))
                is_near = np.abs(got_values - ref_values) <= FILLER_RTOL * np.abs(ref_values)
                counts = (np.abs(ref_values) < masked_from) | ~(is_same | is_near)
                got_values, ref_values = got_values[counts], ref_values[counts]
            error = got_values - ref_values
            signal, noise = signal + dot(ref_values, ref_values), noise + dot(error, error)
    return Power(signal, noise) if math.isfinite(signal + noise) else INCOMPARABLE
