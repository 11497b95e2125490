"""When two values count as the same, unless the user says otherwise."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from onnx import TensorProto

from partitioner.metrics.chunking import chunks, widened
from partitioner.metrics.magnitude import scale_of
from partitioner.model.tensors import Array, Value, array_dtype, dtype_name, is_float

# (rtol, atol per unit of magnitude)
_DEFAULTS = {
    "float64": (1e-7, 1e-9),
    "complex128": (1e-7, 1e-9),
    "float32": (1e-3, 1e-4),
    "complex64": (1e-3, 1e-4),
    "float16": (1e-2, 1e-2),
    "bfloat16": (5e-2, 5e-2),
}
_NARROWER = (0.25, 0.05)  # 8 bits and fewer: about one step
_MOST_COPIED = 1 << 15  # bytes; up to here, comparing copies is quicker than comparing in place

HALF_TYPES = (TensorProto.FLOAT16, TensorProto.BFLOAT16)


def default_tolerance(dtype: int) -> tuple[float, float]:
    """Return rtol, and the atol for a tensor of magnitude 1."""
    return _DEFAULTS.get(dtype_name(dtype), _NARROWER)


def coarsest_tolerance(*dtypes: int) -> tuple[float, float]:
    """Return the default tolerance of a tensor that has been through these types; 0 stands for none."""
    return max(default_tolerance(dtype) for dtype in dtypes if dtype)


def is_identical(got: Value, ref: Value) -> bool:
    """Compare bit for bit."""
    return got is ref or _all_leaves(got, ref, _same_bits)


def is_close(got: Value, ref: Value) -> bool:
    """Compare within the default tolerance."""
    return _all_leaves(got, ref, _within_default)


def _all_leaves(got: Value, ref: Value, agree: Callable[[Array, Array], bool]) -> bool:
    if isinstance(ref, dict):
        same_keys = isinstance(got, dict) and got.keys() == ref.keys()
        return same_keys and all(_all_leaves(got[key], ref[key], agree) for key in ref)
    if isinstance(ref, list):
        same_length = isinstance(got, list) and len(got) == len(ref)
        return same_length and all(_all_leaves(a, b, agree) for a, b in zip(got, ref, strict=True))
    if ref is None or got is None or isinstance(got, list | dict):
        return got is ref
    got, ref = np.asarray(got), np.asarray(ref)
    return got.shape == ref.shape and array_dtype(got) == array_dtype(ref) and agree(got, ref)


def _same_bits(got: Array, ref: Array) -> bool:
    if array_dtype(ref) == TensorProto.STRING:
        return bool(got.tolist() == ref.tolist())
    if ref.nbytes <= _MOST_COPIED:
        return got.tobytes() == ref.tobytes()
    return all((_bytes_of(a) == _bytes_of(b)).all() for a, b in chunks(got, ref))


def _bytes_of(chunk: Array) -> Array:
    return np.ascontiguousarray(chunk).view(np.uint8)


def _within_default(got: Array, ref: Array) -> bool:
    if not is_float(array_dtype(ref)):
        return _same_bits(got, ref)
    rtol, atol = default_tolerance(array_dtype(ref))
    atol *= scale_of(ref).magnitude
    return all(np.allclose(widened(a), widened(b), rtol, atol, equal_nan=True) for a, b in chunks(got, ref))
