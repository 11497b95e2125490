"""Judge a tensor by what it means in the source: probabilities, picks, a mask or quantised values."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from onnx import NodeProto, TensorProto

from onnx_seam.compare.measurement import Squashed, as_converted, measure, measure_identical, set_agreement
from onnx_seam.compare.metrics import TensorMetrics, Violation
from onnx_seam.compare.numerics import describe_shape, is_identical, with_filler_restored
from onnx_seam.compare.thresholds import LEAST_FILLER
from onnx_seam.compare.tolerances import Limits, limits_in_force
from onnx_seam.graph import protos
from onnx_seam.graph.encoding import PLAIN, Encoding, encoding_of_tensor
from onnx_seam.graph.index import Graph
from onnx_seam.graph.ops import (
    CONVERTERS,
    ORDER_PRESERVING,
    SELECTING,
    VIEWS,
)
from onnx_seam.graph.tensors import (
    HALF_TYPES,
    Array,
    Value,
    cast_if_compatible,
    dtype_name,
    dtype_of,
    half_type_in_cast,
    is_float,
    is_integer,
)
from onnx_seam.util.errors import LoadError, RunError

Fetch = Callable[[str], Value]  # any tensor of the source, on the sample in hand

_RANGE_PRESERVING = SELECTING | CONVERTERS | {"MaxPool", "ReduceMax", "ReduceMean", "Resize"}
_SQUASHING = {"Sigmoid": Squashed.SIGMOID, "Tanh": Squashed.TANH, "Softmax": Squashed.SOFTMAX}


class TensorComparator:
    """Compares values with those of one source, on one sample."""

    def __init__(self, source: Graph, fetch: Fetch) -> None:
        self._source, self._fetch = source, fetch

    def form(self, name: str, ref: Value) -> Encoding:
        return encoding_of_tensor(self._source, name, ref, self._fetch)

    def measure(
        self,
        name: str,
        got: Value,
        ref: Value,
        limits: Limits,
        *,
        form: Encoding | None = None,
        precision: int = 0,
        is_output: bool = False,
    ) -> TensorMetrics:
        """`form` is how `got` is stored, if that may not be the source's way."""
        if not isinstance(got, np.ndarray) or not isinstance(ref, np.ndarray):
            return measure(got, ref, limits, precision=precision, ranked=is_output)
        picker = self._picker(name, ref)
        if (form is None or form == self.form(name, ref)) and is_identical(got, ref):
            metrics = measure_identical(ref, limits, precision=precision, ranked=is_output)
            if picker is not None or (form and form.quantization):
                # Had they differed, it is the scores or the real values that would have been judged.
                is_list = picker is not None and picker.op_type == "TopK"
                metrics.limits = limits_in_force(limits, TensorProto.FLOAT, precision, is_list)
        else:
            metrics = self._measure_unequal(name, got, ref, limits, form, precision, is_output)
        if is_output and picker is not None and picker.op_type != "TopK" and got.shape == ref.shape:
            set_agreement(metrics, got, ref)
        return metrics

    def sqnr_db(self, name: str, got: Value, ref: Value) -> float:
        """Return the least SQNR of a tensor or its channel groups; minus infinity if none measures it."""
        metrics = self.measure(name, got, ref, Limits())
        return -math.inf if metrics.is_incomparable else metrics.least_sqnr_db

    def _measure_unequal(
        self,
        name: str,
        got: Array,
        ref: Array,
        limits: Limits,
        form: Encoding | None,
        half: int,
        is_output: bool,
    ) -> TensorMetrics:
        theirs = self.form(name, ref)
        form = (theirs if dtype_of(got) == dtype_of(ref) else PLAIN) if form is None else form
        ours, real = form.decoded(got), theirs.decoded(ref)
        half = max(half, half_type_in_cast(ours, dtype_of(real)))
        ours = cast_if_compatible(ours.astype(real.dtype) if form.quantization else ours, dtype_of(real))
        picker = self._picker(name, ref)
        if picker is not None and ours.shape == real.shape and ours.dtype == real.dtype:
            metrics = _measure_picks(picker, self._fetch(picker.input[0]), ours, real, limits, half)
        else:
            if is_float(dtype_of(real)) and ours.dtype == real.dtype and not limits.exact:
                ours = with_filler_restored(ours, real)
            squashed = self._squashed(name)
            metrics = measure(ours, real, limits, precision=half, ranked=is_output, squashed=squashed)
            if metrics.status == "fail" and not half and (half := self._half_behind(name)):
                metrics = measure(ours, real, limits, precision=half, ranked=is_output, squashed=squashed)
        metrics.shape, metrics.dtype = describe_shape(got), dtype_name(dtype_of(got))
        return as_converted(metrics, limits)

    def _half_behind(self, name: str) -> int:
        """Return the half type that the source computed this in, before a Cast widened it; or 0."""
        cast = self._source.producer_node(self._source.origin(name, VIEWS))
        if cast is None or not protos.is_op(cast, "Cast") or self._source.is_constant(cast.input[0]):
            return 0
        try:
            dtype = dtype_of(self._fetch(cast.input[0]))
        except (LoadError, RunError):
            return 0
        return dtype if dtype in HALF_TYPES else 0

    def _picker(self, name: str, ref: Array) -> NodeProto | None:
        """Return the ArgMax, ArgMin or TopK whose indices these are, even after a cast to a float."""
        if not (is_integer(dtype_of(ref)) or is_float(dtype_of(ref))) or not ref.size:
            return None
        origin = self._source.origin(name, ORDER_PRESERVING)
        node = self._source.producer_node(origin)
        is_picker = node is not None and protos.is_op(node, "ArgMax", "ArgMin", "TopK")
        return node if node is not None and is_picker and origin == node.output[-1] else None

    def _squashed(self, name: str) -> Squashed | None:
        node = self._source.producer_node(self._source.origin(name, _RANGE_PRESERVING))
        if node is not None and node.op_type == "Concat":
            kinds = {self._squashed(operand) for operand in node.input}
            return kinds.pop() if len(kinds) == 1 else None
        return None if node is None else _SQUASHING.get(node.op_type)


def _measure_picks(
    picker: NodeProto, scores: Array, got: Array, ref: Array, limits: Limits, precision: int
) -> TensorMetrics:
    """Compare the source's scores at both sides' indices, so that a tie may fall either way."""
    if is_float(dtype_of(got)) and not np.all(np.isfinite(got) & (got == np.rint(got))):
        return measure(got, ref, limits, precision=precision)
    is_list = picker.op_type == "TopK"
    axis = protos.attribute(picker, "axis", -1 if is_list else 0) % scores.ndim
    shape = (*scores.shape[:axis], -1, *scores.shape[axis + 1 :])
    indices = [side.reshape(shape).astype(np.int64) for side in (got, ref)]
    is_in_range = got.min() >= 0 and got.max() < scores.shape[axis]
    are_distinct = np.diff(np.sort(indices[0], axis), axis=axis).all()
    if not (is_float(dtype_of(scores)) and is_in_range and are_distinct):
        return measure(got, ref, limits)
    ours, theirs = (np.take_along_axis(scores, side, axis) for side in indices)
    if limits.has_metric:
        # An offset that all the scores share would count as signal, and it has no say in what is picked.
        middle = np.median(scores, axis, keepdims=True)
        middle = np.where(np.abs(middle) < LEAST_FILLER, middle, 0).astype(scores.dtype)
        ours, theirs = ours - middle, theirs - middle
    limits = replace(limits, min_top1=None) if is_list else limits
    metrics = measure(ours.reshape(ref.shape), theirs.reshape(ref.shape), limits, precision=precision)
    violations = [Violation.PICKS(violation=violation) for violation in metrics.violations]
    return replace(metrics, violations=tuple(violations), unchecked=None)
