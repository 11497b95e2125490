"""Fixed inputs, as a manifest records them."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np
from onnx import TensorProto

from partitioner.common.errors import SeamError
from partitioner.inputs.fixed import Fixed, whole_value
from partitioner.model.tensors import Array, TensorSpec, array_dtype, dtype_name, is_float
from partitioner.parts import manifest


def value_records(fixed: Fixed) -> list[manifest.FixedValue]:
    return [
        manifest.FixedValue(name, dtype_name(array_dtype(value)), list(value.shape), _plain(value))
        for name, value in fixed.items()
    ]


def _plain(value: Array) -> object:
    """One value stands for all if they are alike. What JSON has no number for becomes text."""
    items = np.array(value.tolist(), object)
    if is_float(array_dtype(value)):
        spelt = np.frompyfunc(lambda x: x if isinstance(x, float) and math.isfinite(x) else str(x), 1, 1)
        items = np.asarray(spelt(items), object)
    if not items.size:
        return 0
    return items.flat[0] if len(set(map(repr, items.flat))) == 1 else items.tolist()


def recorded_values(
    record: manifest.Manifest, inputs: Mapping[str, TensorSpec] | None = None
) -> dict[str, Array]:
    """Read the values as a user's are read, and hold them to the source's `inputs` if those are known."""
    values = {}
    for item in record.values:
        spec = TensorSpec.from_text(item.dtype.partition("(")[0])._replace(shape=tuple(item.shape))
        own = spec if inputs is None else inputs.get(item.name)
        if (
            own is None
            or (own.kind, own.dtype) != (spec.kind, spec.dtype)
            or not own.accepts(tuple(item.shape))
        ):
            raise SeamError(
                f"the manifest fixes {item.name!r} as {spec}, and the source has no such input",
                "Check that the parts are of this model.",
            )
        try:
            values[item.name] = whole_value(item.name, _numbers(item.value, spec.dtype), spec)
        except (SeamError, ValueError, TypeError, OverflowError) as error:
            raise SeamError(
                f"the manifest fixes {item.name!r} at {item.value!r:.60}, which cannot be taken as {spec}",
                "Partition the model again.",
            ) from error
    return values


def _numbers(value: object, dtype: int) -> object:
    if dtype == TensorProto.STRING:
        return np.array(value, str).tolist()
    if is_float(dtype):
        return np.array(value, complex if dtype_name(dtype).startswith("complex") else float)
    return value
