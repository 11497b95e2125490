"""Hold a value to its declared type, as a runtime does."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from partitioner.common.errors import SeamError, quoted
from partitioner.common.notation import format_shape
from partitioner.inputs.arrays import restored
from partitioner.model.tensors import Array, TensorSpec, Value, is_float, numpy_dtype


def conform(value: Any, spec: TensorSpec, what: str) -> Value:
    """Check a value against its type. Python numbers and lists are converted; arrays never are."""
    return each_tensor(value, spec, what, _conformed)


def each_tensor(
    value: Any,
    spec: TensorSpec,
    what: str,
    change: Callable[[Any, TensorSpec, str], Array],
    otherwise: Callable[[Any], Value] = lambda value: value,
) -> Value:
    """Apply `change` to the tensors in a value, inside any sequences and optionals. Maps get `otherwise`."""
    if spec.kind == "map" or not spec.is_typed or (value is None and spec.kind == "optional"):
        return otherwise(value)
    if spec.inner is None:
        return change(value, spec, what)
    if spec.kind == "optional":
        return each_tensor(value, spec.inner, what, change, otherwise)
    if not isinstance(value, Iterable) or getattr(value, "ndim", None) == 0:
        raise SeamError(f"{what} is not a sequence", f"Give a list, for {spec}.")
    return [each_tensor(item, spec.inner, what, change, otherwise) for item in value]


def as_array(value: Any, spec: TensorSpec, what: str) -> Array:
    try:
        return restored(np.asarray(value), spec.dtype)
    except ValueError as error:
        raise SeamError(f"{what} is not an array: {error}", f"Give {spec}.") from error


def is_plain(value: Any) -> bool:
    """Tell whether a value is Python's own, and so has no dtype that the user chose."""
    return isinstance(value, list | tuple | int | float)


def misfit(array: Array, spec: TensorSpec, what: str, remedy: str) -> SeamError:
    given = f"records of {quoted(array.dtype.names)} " if array.dtype.names else array.dtype.name
    return SeamError(f"{what}: expected {spec}, given {given}{format_shape(array.shape)}", remedy)


def _conformed(value: Any, spec: TensorSpec, what: str) -> Array:
    array, dtype = as_array(value, spec, what), numpy_dtype(spec.dtype)
    if is_plain(value) and array.dtype.kind in "biuf" and dtype.kind != "O":
        converted = array.astype(dtype)
        array = converted if is_float(spec.dtype) or np.array_equal(converted, array) else array
    if array.dtype != dtype:
        raise misfit(array, spec, what, f"Convert it with .astype({dtype.name!r}).")
    if not spec.accepts(array.shape):
        raise misfit(array, spec, what, "Give it that shape.")
    return array
