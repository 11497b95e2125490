"""Read `--range` and `--value`, and check samples against the values that were fixed."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from onnx import TensorProto

from onnx_seam.graph.tensors import (
    Array,
    TensorSpec,
    Value,
    Values,
    dtype_name,
    is_float,
    min_bytes,
    numpy_dtype,
)
from onnx_seam.shapes.input_sizes import input_settings
from onnx_seam.util.errors import SeamError
from onnx_seam.util.notation import Settings, format_shape, format_size, split_list

FixedValues = Mapping[str, Array]  # the values of the inputs that --value made into weights
MAX_BYTES = 1 << 28
_MAX_SHOWN = 8


def parse_range(name: str, text: object, spec: TensorSpec) -> tuple[Any, Any]:
    """Read one input's `--range` as the lowest and the highest value, both of which its dtype can hold."""
    dtype = spec.leaf.dtype
    try:
        low, high = _parse_numbers(text)
        if not is_float(dtype):
            low, high = math.ceil(low), math.floor(high)
        if low <= high and math.isfinite(high - low) and _cast_exactly([low, high], dtype) is not None:
            return low, high
    except (ValueError, TypeError, OverflowError):
        pass
    raise SeamError(
        f"--range {name}={text} is not a range of {dtype_name(dtype)}",
        "Write the lowest and the highest value: NAME=0,255",
    )


def parse_value(name: str, text: object, spec: TensorSpec) -> Array:
    """Read one input's `--value` in that input's dtype, and in the shape that it was written in."""
    if spec.leaf.dtype == TensorProto.STRING:
        return np.asarray(text, object)
    try:
        value = _cast_exactly(_parse_numbers(text), spec.leaf.dtype)
    except ValueError:
        value = None
    if value is None:
        raise SeamError(
            f"--value {name}={text} is not a value of {dtype_name(spec.leaf.dtype)}",
            "Give one number to fill the input, or a list such as 0.667,1,0.8",
        )
    return value


def spec_for_value(name: str, spec: TensorSpec, value: Array | None) -> TensorSpec:
    """Return the input's type with its last dimensions set to the shape of a `--value` list."""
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


def read_fixed(values: Settings, inputs: Mapping[str, TensorSpec]) -> dict[str, Array]:
    """Read `--value` as a whole array for each input that it names."""
    given = input_settings(values, "--value", inputs)
    return {name: whole_value(name, text, inputs[name]) for name, text in given.items()}


def whole_value(name: str, text: object, spec: TensorSpec) -> Array:
    """Expand one `--value` to the input's whole shape.

    One number fills the input, and a list gives its last dimensions.
    """
    if spec.kind != "tensor" or not spec.dtype:
        raise SeamError(f"--value cannot fix {name!r}, which is {spec.onnx_type()}", "Fix only tensors.")
    value = parse_value(name, text, spec)
    spec = spec_for_value(name, spec._replace(shape=value.shape) if spec.shape is None else spec, value)
    if not spec.is_static:
        raise SeamError(
            f"--value fills {name!r}, but its shape {format_shape(spec.shape)} is not fixed",
            "Give its sizes with --shape or --dim, or give a list of all its values.",
        )
    if min_bytes(spec) > MAX_BYTES:
        raise SeamError(
            f"--value makes {name!r} {format_size(min_bytes(spec))}, "
            f"over the limit of {format_size(MAX_BYTES)}",
            "Leave it an input.",
        )
    return np.broadcast_to(value, [int(size or 0) for size in spec.shape or ()]).copy()


def is_same_value(given: Value, fixed: Array) -> bool:
    if not isinstance(given, np.ndarray) or given.shape != fixed.shape:
        return False
    return bool(np.all((given == fixed) | ((given != given) & (fixed != fixed))))  # NaN equals NaN


def format_value(value: Array) -> str:
    """Spell a value for a message, as `--value` would take it unless it is long."""
    items = [str(item).lower() if value.dtype == bool else str(item) for item in value.flat]
    if len(set(items)) == 1:
        return items[0]
    return f"[{','.join(items[:_MAX_SHOWN])}{',...' if math.prod(value.shape) > _MAX_SHOWN else ''}]"


def without_fixed(sample: Values, fixed: FixedValues, where: str) -> Values:
    """Drop the fixed inputs from a sample, which may repeat their values but not give others."""
    for name, value in fixed.items():
        if name in sample and not is_same_value(sample[name], value):
            given = np.asarray(sample[name])
            shapes = [
                "" if given.shape == value.shape else f" in {format_shape(v.shape)}" for v in (given, value)
            ]
            raise SeamError(
                f"{where}: {name!r} is {format_value(given)}{shapes[0]}, "
                f"but was fixed at {format_value(value)}{shapes[1]}",
                "Give that value or leave the input out, or partition again with another --value.",
            )
    return {name: value for name, value in sample.items() if name not in fixed}


def _cast_exactly(numbers: Any, dtype: int) -> Array | None:
    """Convert to a dtype, unless that would change an integer."""
    try:
        given = np.asarray(numbers)
        converted = given.astype(numpy_dtype(dtype))
    except (ValueError, TypeError, OverflowError):
        return None
    return converted if is_float(dtype) or converted.tolist() == given.tolist() else None


def _parse_numbers(text: object) -> Any:
    """Read a number or a list of numbers, as JSON or with only commas between them."""
    if not isinstance(text, str):
        return text
    try:
        return json.loads(text.lower())
    except ValueError:
        items = split_list(text.strip("[]() "))
        numbers = [int(item) if item.lstrip("+-").isdecimal() else float(item) for item in items]
        return numbers[0] if len(numbers) == 1 else numbers
