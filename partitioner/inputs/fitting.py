"""Fit a sample's names, dtypes and shapes to the model, wherever there is only one way to do so."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from copy import deepcopy
from functools import partial
from typing import Any

import numpy as np

from partitioner.common.errors import SeamError, did_you_mean, quoted
from partitioner.common.notation import format_shape, natural_key
from partitioner.inputs.conforming import as_array, conform, each_tensor, is_plain, misfit
from partitioner.inputs.fixed import whole_value, without_fixed
from partitioner.inputs.intake import Intake, Taken
from partitioner.inputs.overrides import fitted, parse_value
from partitioner.model.tensors import Array, TensorSpec, Value, Values, numpy_dtype

_MAY_ROUND_TO = ("float64", "float32", "float16", "bfloat16", "complex64")


def fitted_samples(given: Mapping[str, Any], intake: Intake, where: str) -> Iterator[Values]:
    """Return the one sample, or those of a stack. They are copies, as `given` may be refilled."""
    values = {
        name: _typed(value, name, intake, f"{where}: input {name!r}")
        for name, value in _by_input_name(given, intake, where).items()
    }
    samples = (_shaped(sample, intake, where) for sample in _unstacked(values, intake, where))
    return (without_fixed(_completed(sample, intake), intake.fixed, where) for sample in samples)


def _by_input_name(given: Mapping[str, Any], intake: Intake, where: str) -> Mapping[str, Any]:
    unknown = [name for name in given if name not in intake.specs]
    absent = [name for name in intake.in_order(len(given)) if name not in given]
    if len(unknown) == len(absent) > 0 and all(re.fullmatch(r"arr_\d+", str(name)) for name in unknown):
        renamed = dict(zip(sorted(unknown, key=natural_key), absent, strict=True))
        for old, new in renamed.items():
            intake.note(Taken.POSITIONAL, f"{old} as {new!r}")
        return {renamed.get(name, name): value for name, value in given.items()}
    needed = {name for name, spec in intake.required.items() if spec.kind != "optional"}
    missing = [name for name in absent if name in needed and name not in intake.spare]
    if unknown or missing:
        cause = f"has no input named {unknown[0]!r}" if unknown else f"also needs {quoted(missing)}"
        raise SeamError(
            f"{where}: the model {cause}",
            f"{did_you_mean(str(unknown[0]), intake.specs) if unknown else ''}"
            f"Expected {quoted(intake.required, 20)}; given {quoted(given, 20)}.",
        )
    return given


def _typed(value: Any, name: str, intake: Intake, what: str) -> Value:
    def converted(tensor: Any, spec: TensorSpec, what: str) -> Array:
        array, dtype = as_array(tensor, spec, what), numpy_dtype(spec.dtype)
        if array.dtype == dtype:
            return array.copy()
        if not is_plain(tensor):
            intake.note(Taken.CONVERTED, f"{name!r} from {array.dtype.name} to {dtype.name}")
        return _cast(array, spec, what, is_plain(tensor))

    return each_tensor(value, intake.specs[name], what, converted, otherwise=deepcopy)


def _cast(array: Array, spec: TensorSpec, what: str, has_no_dtype: bool) -> Array:
    """A float may be rounded to a narrower one. Any other value must stay just what it is."""
    dtype = numpy_dtype(spec.dtype)
    if (
        not _is_number(array.dtype)
        or not _is_number(dtype)
        or (array.dtype.kind == "c" and dtype.kind != "c")
    ):
        raise misfit(array, spec, what, f"Give {spec.type_name()} values.")
    is_float = "float" in dtype.name
    may_round = (has_no_dtype and is_float) or (array.dtype.kind not in "biu" and dtype.name in _MAY_ROUND_TO)
    with np.errstate(all="ignore"):
        result = array.astype(dtype, order="C")
        if may_round:
            changed = np.isfinite(array) != np.isfinite(result)
        else:
            back = (result.real if dtype.kind == "c" else result).astype(array.dtype)
            # Between signed and unsigned, a value wraps round and back again.
            changed = (back != array) | ((result < 0) != (array < 0))
            changed &= ~(np.isnan(array) & np.isnan(result))
    if changed.any():
        index = np.unravel_index(np.argmax(changed), array.shape)
        place = f" at {format_shape(list(map(int, index)))}" if index else ""
        raise SeamError(
            f"{what}: the {array.dtype.name} value {array[index]}{place} does not fit {dtype.name}",
            f"Give values that {dtype.name} can hold.",
        )
    return result


def _is_number(dtype: np.dtype[Any]) -> bool:
    return dtype.name.startswith(("bool", "int", "uint", "float", "bfloat", "complex"))


def _unstacked(values: Values, intake: Intake, where: str) -> Iterator[Values]:
    arrays = {name: value for name, value in values.items() if isinstance(value, np.ndarray) and value.ndim}
    rows = {name: _rows(array, intake.specs[name].leaf) for name, array in arrays.items()}
    stacks = {name: stack for name, stack in rows.items() if stack is not None}
    # Without a batch of one, an axis too many is more likely a mistake than a stack.
    if not any(intake.are_chunks or (intake.specs[name].leaf.shape or ())[:1] == (1,) for name in stacks):
        yield values
        return
    count = _stack_length(stacks, arrays, intake, where)
    for name in values:
        intake.note(Taken.STACK if name in stacks else Taken.REPEATED, repr(name))
    for index in range(count):
        yield values | {name: stack[index, ...].copy() for name, stack in stacks.items()}


def _rows(array: Array, spec: TensorSpec) -> Array | None:
    """If the array does not fit but each of its rows does, return those."""
    if spec.accepts(array.shape) or not len(array):
        return None
    if spec.accepts((1, *array.shape[1:])):
        return array[:, np.newaxis]
    return array if spec.accepts(array.shape[1:]) else None


def _stack_length(
    stacks: Mapping[str, Array], arrays: Mapping[str, Array], intake: Intake, where: str
) -> int:
    first, count = next((name, len(stack)) for name, stack in stacks.items())
    for name, array in arrays.items():
        spec = intake.specs[name].leaf
        takes_any_length = not spec.shape or not isinstance(spec.shape[0], int)
        if name in stacks and len(array) != count:
            cause = f"{name!r} is a stack of {len(array)}"
        elif (
            name not in stacks and len(array) == count > 1 and spec.accepts(array.shape) and takes_any_length
        ):
            cause = f"the {count} rows of {name!r} may be a stack too, or one value"
        else:
            continue
        raise SeamError(
            f"{where}: {first!r} is a stack of {count} samples, but {cause}", "Save each sample by itself."
        )
    return count


def _shaped(sample: Values, intake: Intake, where: str) -> Values:
    def with_batch_axis(name: str, array: Array, spec: TensorSpec, _: str) -> Array:
        if spec.shape is None or array.ndim != len(spec.shape) - 1:
            return array
        axis = next((at for at, size in enumerate(spec.shape) if "batch" in str(size).lower()), 0)
        expanded = np.expand_dims(array, axis)
        if not spec.accepts(expanded.shape):
            return array
        intake.note(Taken.BATCH_AXIS, repr(name))
        return expanded

    shaped = dict.fromkeys(intake.required)
    for name, value in sample.items():
        spec, what = intake.specs[name], f"{where}: input {name!r}"
        shaped[name] = conform(each_tensor(value, spec, what, partial(with_batch_axis, name)), spec, what)
    return shaped


def _completed(sample: Values, intake: Intake) -> Values:
    """Fill in the spare values. An open size is that of its namesake in the given inputs, or else 1."""
    lacking = [name for name in intake.required if sample[name] is None and name in intake.spare]
    if not lacking:
        return sample
    sizes = {
        symbol: size
        for name, value in sample.items()
        if isinstance(value, np.ndarray)
        for symbol, size in zip(
            intake.graph.inputs.get(name, TensorSpec()).shape or (), value.shape, strict=False
        )
        if isinstance(symbol, str)
    }
    for name in lacking:
        text, spec = intake.spare[name], intake.likely[name]
        spec = fitted(name, spec, parse_value(name, text, spec))
        sized = spec.map_dims(lambda size: size if isinstance(size, int) else sizes.get(size or "", 1))
        sample[name] = whole_value(name, text, sized)
        intake.spare_used.add(name)
        intake.note(Taken.FILLED, repr(name))
    return sample
