"""Inputs that `--value` fixes for good, so that the parts no longer take them."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np

from partitioner.common.errors import SeamError
from partitioner.common.notation import Settings, format_shape, format_size
from partitioner.inputs.overrides import fitted, parse_value
from partitioner.model.sizes import input_settings
from partitioner.model.tensors import Array, TensorSpec, Value, Values, least_bytes

Fixed = Mapping[str, Array]
MOST_BYTES = 1 << 28
_MOST_SHOWN = 8


def read_fixed(values: Settings, inputs: Mapping[str, TensorSpec]) -> dict[str, Array]:
    given = input_settings(values, "--value", inputs)
    return {name: whole_value(name, text, inputs[name]) for name, text in given.items()}


def whole_value(name: str, text: object, spec: TensorSpec) -> Array:
    """One number fills the input, and a list gives its last dimensions."""
    if spec.kind != "tensor" or not spec.dtype:
        raise SeamError(f"--value cannot fix {name!r}, which is {spec.onnx_type()}", "Fix only tensors.")
    value = parse_value(name, text, spec)
    spec = fitted(name, spec._replace(shape=value.shape) if spec.shape is None else spec, value)
    if not spec.is_static:
        raise SeamError(
            f"--value fills {name!r}, but its shape {format_shape(spec.shape)} is not fixed",
            "Give its sizes with --shape or --dim, or give a list of all its values.",
        )
    if least_bytes(spec) > MOST_BYTES:
        raise SeamError(
            f"--value makes {name!r} {format_size(least_bytes(spec))}, "
            f"over the limit of {format_size(MOST_BYTES)}",
            "Leave it an input.",
        )
    return np.broadcast_to(value, [int(size or 0) for size in spec.shape or ()]).copy()


def is_same_value(given: Value, fixed: Array) -> bool:
    if not isinstance(given, np.ndarray) or given.shape != fixed.shape:
        return False
    return bool(np.all((given == fixed) | ((given != given) & (fixed != fixed))))  # NaN equals NaN


def shown(value: Array) -> str:
    """Spell a value for a message, as `--value` would take it unless it is long."""
    items = [str(item).lower() if value.dtype == bool else str(item) for item in value.flat]
    if len(set(items)) == 1:
        return items[0]
    return f"[{','.join(items[:_MOST_SHOWN])}{',...' if math.prod(value.shape) > _MOST_SHOWN else ''}]"


def without_fixed(sample: Values, fixed: Fixed, where: str) -> Values:
    """A sample may leave a fixed input out, or repeat its value."""
    for name, value in fixed.items():
        if name in sample and not is_same_value(sample[name], value):
            given = np.asarray(sample[name])
            shapes = [
                "" if given.shape == value.shape else f" in {format_shape(v.shape)}" for v in (given, value)
            ]
            raise SeamError(
                f"{where}: {name!r} is {shown(given)}{shapes[0]}, but was fixed at {shown(value)}{shapes[1]}",
                "Give that value or leave the input out, or partition again with another --value.",
            )
    return {name: value for name, value in sample.items() if name not in fixed}
