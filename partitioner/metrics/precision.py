"""Connect a part that was converted to narrower types with neighbours that were not."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
from onnx import TensorProto

from partitioner.metrics.closeness import HALF_TYPES
from partitioner.model.tensors import TensorSpec, Value, Values, array_dtype, dtype_name, numpy_dtype

_CONVERTIBLE = ("float32", "float64", "float16", "bfloat16")
_ID_TYPES = (TensorProto.INT64, TensorProto.INT32, TensorProto.UINT32)


def dtype_of(value: Value) -> int:
    """Return a tensor's data type, and 0 for any other value."""
    return array_dtype(value) if isinstance(value, np.ndarray) else 0


def half_between(value: Value, dtype: int) -> int:
    """Return the half type involved if `value` must be cast to become `dtype`, and otherwise 0."""
    own = dtype_of(value)
    return 0 if own == dtype else _half_in_cast(own, dtype)


def _half_in_cast(*dtypes: int) -> int:
    if not all(dtype_name(dtype) in _CONVERTIBLE for dtype in dtypes):
        return 0
    return max((dtype for dtype in dtypes if dtype in HALF_TYPES), default=0)


def is_adaptable(given: int, wanted: int) -> bool:
    """Tell whether `adapted` casts from the one type to the other."""
    return (given in _ID_TYPES and wanted in _ID_TYPES) or bool(_half_in_cast(given, wanted))


def adapted(value: Value, dtype: int) -> Value:
    """Cast to or from half precision, and between the integer types of ids, where the values fit."""
    if (own := dtype_of(value)) == dtype:
        return value
    if own in _ID_TYPES and dtype in _ID_TYPES:
        converted = value.astype(numpy_dtype(dtype), copy=False)
        return converted if converted is value or np.array_equal(converted, value) else value
    if not half_between(value, dtype):
        return value
    with np.errstate(over="ignore"):
        return value.astype(numpy_dtype(dtype))


def adapted_feeds(values: Values, specs: Mapping[str, TensorSpec]) -> Values:
    return {name: adapted(values[name], spec.dtype) for name, spec in specs.items() if name in values}
