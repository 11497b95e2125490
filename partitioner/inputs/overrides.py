"""What `--range` and `--value` say about inputs."""

from __future__ import annotations

import json
import math
from typing import Any

import numpy as np
from onnx import TensorProto

from partitioner.common.errors import SeamError
from partitioner.common.notation import format_shape, split_list
from partitioner.model.tensors import Array, TensorSpec, dtype_name, is_float, numpy_dtype


def _exactly(numbers: Any, dtype: int) -> Array | None:
    """Convert to a dtype, unless that would change an integer."""
    try:
        given = np.asarray(numbers)
        converted = given.astype(numpy_dtype(dtype))
    except (ValueError, TypeError, OverflowError):
        return None
    return converted if is_float(dtype) or converted.tolist() == given.tolist() else None


def _numbers(text: object) -> Any:
    if not isinstance(text, str):
        return text
    try:
        return json.loads(text.lower())
    except ValueError:
        items = split_list(text.strip("[]() "))
        numbers = [int(item) if item.lstrip("+-").isdecimal() else float(item) for item in items]
        return numbers[0] if len(numbers) == 1 else numbers


def parse_range(name: str, text: object, spec: TensorSpec) -> tuple[Any, Any]:
    dtype = spec.leaf.dtype
    try:
        low, high = _numbers(text)
        if not is_float(dtype):
            low, high = math.ceil(low), math.floor(high)
        if low <= high and math.isfinite(high - low) and _exactly([low, high], dtype) is not None:
            return low, high
    except (ValueError, TypeError, OverflowError):
        pass
    raise SeamError(
        f"--range {name}={text} is not a range of {dtype_name(dtype)}",
        "Write the lowest and the highest value: NAME=0,255",
    )


def parse_value(name: str, text: object, spec: TensorSpec) -> Array:
    if spec.leaf.dtype == TensorProto.STRING:
        return np.asarray(text, object)
    try:
        value = _exactly(_numbers(text), spec.leaf.dtype)
    except ValueError:
        value = None
    if value is None:
        raise SeamError(
            f"--value {name}={text} is not a value of {dtype_name(spec.leaf.dtype)}",
            "Give one number to fill the input, or a list such as 0.667,1,0.8",
        )
    return value


def fitted(name: str, spec: TensorSpec, value: Array | None) -> TensorSpec:
    """Let a list of values settle the input's last dimensions."""
    if value is None or not value.ndim or spec.inner is not None:
        return spec
    shape = (*(spec.shape or ())[: -value.ndim], *value.shape)
    tail = spec._replace(shape=spec.shape and spec.shape[-value.ndim :])
    if not tail.accepts(value.shape):
        raise SeamError(
            f"--value gives {name!r} the shape {format_shape(value.shape)}, "
            f"but it is {format_shape(spec.shape)}",
            "Give one number to fill the input, or a list that fits it.",
        )
    return spec._replace(shape=shape)
