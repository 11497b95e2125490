"""Adapt the user's samples to a model's input names, dtypes and shapes, and record each adjustment."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from onnx_seam.data.arrays import as_array, conform, is_python_value, map_tensors, mismatch_error
from onnx_seam.data.images import Normalization
from onnx_seam.data.overrides import FixedValues, parse_value, spec_for_value, whole_value, without_fixed
from onnx_seam.graph.index import Graph
from onnx_seam.graph.tensors import Array, Dim, Specs, TensorSpec, Value, Values, numpy_dtype
from onnx_seam.shapes.input_sizes import symbol_sizes
from onnx_seam.util.errors import SeamError
from onnx_seam.util.messages import Diagnostics, Kind, Message, did_you_mean, join_shortened, quoted
from onnx_seam.util.notation import format_shape, natural_key
from onnx_seam.util.option_groups import ImageOptions
from onnx_seam.util.paths import to_utf8

_MAY_ROUND_TO = ("float64", "float32", "float16", "bfloat16", "complex64")


class Adjustment(Kind):
    """The ways in which a sample may be adjusted to fit. Each is made only where it is unambiguous."""

    POSITIONAL = "arrays without an input's name were taken in the model's order: {listed}"
    GROUPED = "files were made into samples by their names: {listed}"
    PROTOBUF = ".pb files were read as ONNX values for {listed}"
    RAW = "raw files were read as little-endian values for {listed}"
    CONVERTED = "given values were converted: {listed}"
    BATCH_AXIS = "a batch axis of 1 was added to {listed}"
    STACK = "a stack was read as a sample for each row, since the batch size is 1: {listed}"
    REPEATED = "every sample of a stack has the one value given for {listed}"
    FILLED = "where a sample lacked it, --value gave {listed}"
    IMAGES = "images were fed to {listed}"
    IMAGE_CHANGES = "some images were {listed}"
    FIRST_ONLY = "only the first {listed} samples were used"


class InputWarning(Kind):
    """Signs that the samples are not what the user meant them to be."""

    SKIPPED = "skipped among the inputs, as no sample of this model: {listed}"
    SMALL_NORMALIZATION = (
        "--image-mean and --image-std apply to pixels from 0 to 255; these look 255 times too small"
    )
    NO_IMAGE = "no image was given with --inputs, so {flags} did nothing"


class LazySample(NamedTuple):
    """A sample, or a stack of them, that is read when it is needed. `where` names it in messages."""

    where: str
    load: Callable[[], Mapping[str, Any]]


class InputAdapter:
    """Holds what a model takes, and the record of how samples were adjusted to fit it.

    `specs` types each input. `likely` may have narrower sizes, for files that do not state theirs. A sample
    need not give the inputs in `fixed`, which `graph` no longer takes.
    """

    def __init__(
        self,
        graph: Graph,
        specs: Specs,
        likely: Specs | None = None,
        images: ImageOptions | None = None,
        fixed: FixedValues | None = None,
    ) -> None:
        self.graph, self.images = graph, images or ImageOptions()
        self.normalization = Normalization.from_options(self.images)
        self.required = {name: specs[name] for name in graph.inputs}
        self.fixed = fixed or {}
        self.specs = self.required | {name: specs[name] for name in (*graph.defaults, *self.fixed)}
        self._required_or_fixed = [name for name in specs if name in self.required or name in self.fixed]
        self.likely = likely or specs
        self.skipped: list[Path] = []
        self.reader_diagnostics = Diagnostics()  # for whoever reads the samples to add to
        self.are_chunks = False  # of a streaming model
        self.fill_values: Mapping[str, object] = {}  # by input: what --value gives a sample that lacks it
        self.filled_inputs: set[str] = set()
        self._cases: dict[Adjustment, dict[str, None]] = {}

    def require_only(self, names: Collection[str], are_chunks: bool) -> None:
        """Let a sample of a loop leave the other inputs out. A stack of chunks may have any batch size."""
        self.required = {name: spec for name, spec in self.required.items() if name in names}
        self.are_chunks = are_chunks

    @property
    def only_input(self) -> str | None:
        """The name of the one input that a sample must give, if there is just one."""
        return next(iter(self.required)) if len(self.required) == 1 else None

    def positional_inputs(self, count: int) -> list[str]:
        """Return the inputs that this many values without names stand for, in the source's order."""
        orders = (self._required_or_fixed, list(self.graph.inputs))
        return next((names for names in orders if len(names) == count), list(self.required))

    def note(self, kind: Adjustment, case: str) -> None:
        """Record an adjustment. `case` says what it was made to, such as an input's name."""
        self._cases.setdefault(kind, {})[case] = None

    def forget(self, kind: Adjustment) -> None:
        self._cases.pop(kind, None)

    @property
    def diagnostics(self) -> Diagnostics:
        """What to tell the user so far: one note for each kind of adjustment, and any warnings."""
        found = Diagnostics()
        found.note(
            *(kind(listed=join_shortened(cases), cases=list(cases)) for kind, cases in self._cases.items())
        )
        if paths := list(map(to_utf8, self.skipped)):
            found.warn(InputWarning.SKIPPED(listed=quoted(paths, 20), paths=paths))
        found.merge(self.reader_diagnostics)
        if Adjustment.IMAGES in self._cases:
            if self.normalization.looks_too_small:
                found.warn(InputWarning.SMALL_NORMALIZATION())
        elif flags := " and ".join(option.flag for option, _ in self.images.given()):
            found.warn(InputWarning.NO_IMAGE(flags=flags))
        return found

    @property
    def notes(self) -> list[Message]:
        return self.diagnostics.notes

    @property
    def warnings(self) -> list[Message]:
        return self.diagnostics.warnings


def adapt_samples(given: Mapping[str, Any], adapter: InputAdapter, where: str) -> Iterator[Values]:
    """Yield the one sample that `given` holds, or those of a stack, adjusted to fit the model.

    They are copies, as `given` may be refilled.
    """
    values = {
        name: _with_input_dtype(value, name, adapter, f"{where}: input {name!r}")
        for name, value in _by_input_name(given, adapter, where).items()
    }
    samples = (_with_input_shapes(sample, adapter, where) for sample in _split_stack(values, adapter, where))
    return (without_fixed(_with_missing_inputs(sample, adapter), adapter.fixed, where) for sample in samples)


def _by_input_name(given: Mapping[str, Any], adapter: InputAdapter, where: str) -> Mapping[str, Any]:
    """Give `arr_0`, `arr_1` and so on the inputs' names, and refuse unknown or missing inputs."""
    unknown = [name for name in given if name not in adapter.specs]
    absent = [name for name in adapter.positional_inputs(len(given)) if name not in given]
    if len(unknown) == len(absent) > 0 and all(re.fullmatch(r"arr_\d+", str(name)) for name in unknown):
        renamed = dict(zip(sorted(unknown, key=natural_key), absent, strict=True))
        for old, new in renamed.items():
            adapter.note(Adjustment.POSITIONAL, f"{old} as {new!r}")
        return {renamed.get(name, name): value for name, value in given.items()}
    needed = {name for name, spec in adapter.required.items() if spec.kind != "optional"}
    missing = [name for name in absent if name in needed and name not in adapter.fill_values]
    if unknown or missing:
        cause = f"has no input named {unknown[0]!r}" if unknown else f"also needs {quoted(missing)}"
        raise SeamError(
            f"{where}: the model {cause}",
            f"{did_you_mean(str(unknown[0]), adapter.specs) if unknown else ''}"
            f"Expected {quoted(adapter.required, 20)}; given {quoted(given, 20)}.",
        )
    return given


def _with_input_dtype(value: Any, name: str, adapter: InputAdapter, what: str) -> Value:
    """Return a copy of a value, with its tensors cast to the input's dtype."""

    def converted(tensor: Any, spec: TensorSpec, what: str) -> Array:
        array, dtype = as_array(tensor, spec, what), numpy_dtype(spec.dtype)
        if array.dtype == dtype:
            return array.copy()
        if not is_python_value(tensor):
            adapter.note(Adjustment.CONVERTED, f"{name!r} from {array.dtype.name} to {dtype.name}")
        return _cast(array, spec, what, is_python_value(tensor))

    return map_tensors(value, adapter.specs[name], what, converted, otherwise=deepcopy)


def _cast(array: Array, spec: TensorSpec, what: str, has_no_dtype: bool) -> Array:
    """Cast to the spec's dtype, and refuse a value that does not fit it.

    A float may be rounded to a narrower one. Any other value must stay just what it is.
    """
    dtype = numpy_dtype(spec.dtype)
    if (
        not _is_number(array.dtype)
        or not _is_number(dtype)
        or (array.dtype.kind == "c" and dtype.kind != "c")
    ):
        raise mismatch_error(array, spec, what, f"Give {spec.type_name()} values.")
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


def _split_stack(values: Values, adapter: InputAdapter, where: str) -> Iterator[Values]:
    """Yield a sample for each row if the values are stacks, and otherwise the values as they are."""
    arrays = {name: value for name, value in values.items() if isinstance(value, np.ndarray) and value.ndim}
    rows = {name: _as_stack(array, adapter.specs[name].leaf) for name, array in arrays.items()}
    stacks = {name: stack for name, stack in rows.items() if stack is not None}
    # Without a batch of one, an axis too many is more likely a mistake than a stack.
    if not any(adapter.are_chunks or (adapter.specs[name].leaf.shape or ())[:1] == (1,) for name in stacks):
        yield values
        return
    count = _stack_length(stacks, arrays, adapter, where)
    for name in values:
        adapter.note(Adjustment.STACK if name in stacks else Adjustment.REPEATED, repr(name))
    for index in range(count):
        yield values | {name: stack[index, ...].copy() for name, stack in stacks.items()}


def _as_stack(array: Array, spec: TensorSpec) -> Array | None:
    """Return the array as a stack of values that fit `spec`, if it does not fit but each row does."""
    if spec.accepts(array.shape) or not len(array):
        return None
    if spec.accepts((1, *array.shape[1:])):
        return array[:, np.newaxis]
    return array if spec.accepts(array.shape[1:]) else None


def _stack_length(
    stacks: Mapping[str, Array], arrays: Mapping[str, Array], adapter: InputAdapter, where: str
) -> int:
    """Return the number of samples in the stacks, and raise if the inputs leave it in doubt."""
    first, count = next((name, len(stack)) for name, stack in stacks.items())
    for name, array in arrays.items():
        spec = adapter.specs[name].leaf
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


def _with_input_shapes(sample: Values, adapter: InputAdapter, where: str) -> Values:
    """Add any missing batch axis, and check each value against its input's type."""

    def with_batch_axis(name: str, array: Array, spec: TensorSpec, _: str) -> Array:
        if spec.shape is None or array.ndim != len(spec.shape) - 1:
            return array
        axis = next((at for at, size in enumerate(spec.shape) if "batch" in str(size).lower()), 0)
        expanded = np.expand_dims(array, axis)
        if not spec.accepts(expanded.shape):
            return array
        adapter.note(Adjustment.BATCH_AXIS, repr(name))
        return expanded

    shaped = dict.fromkeys(adapter.required)
    for name, value in sample.items():
        spec, what = adapter.specs[name], f"{where}: input {name!r}"
        shaped[name] = conform(map_tensors(value, spec, what, partial(with_batch_axis, name)), spec, what)
    return shaped


def _with_missing_inputs(sample: Values, adapter: InputAdapter) -> Values:
    """Fill in from `--value` the inputs that a sample lacks.

    A dynamic size is that of the same symbol in the given inputs, or else 1.
    """
    missing = [name for name in adapter.required if sample[name] is None and name in adapter.fill_values]
    if not missing:
        return sample
    sizes: dict[Dim, int] = {}
    for name, value in sample.items():
        if isinstance(value, np.ndarray) and name in adapter.graph.inputs:
            sizes |= symbol_sizes(adapter.graph.inputs[name].shape, value.shape)
    for name in missing:
        text, spec = adapter.fill_values[name], adapter.likely[name]
        spec = spec_for_value(name, spec, parse_value(name, text, spec))
        sized = spec.map_dims(lambda size: size if isinstance(size, int) else sizes.get(size, 1))
        sample[name] = whole_value(name, text, sized)
        adapter.filled_inputs.add(name)
        adapter.note(Adjustment.FILLED, repr(name))
    return sample
