"""Compare a tensor by what it stands for in the source: scores, indices, a mask or quantised values."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import cached_property, partial

import numpy as np
from onnx import NodeProto, TensorProto

from onnx_seam.chain.subgraphs import ActivationCache
from onnx_seam.compare.measurement import (
    BoundedActivation,
    as_converted,
    measure,
    measure_identical,
    set_agreement,
)
from onnx_seam.compare.metrics import TensorMetrics, Violation, worst_status
from onnx_seam.compare.numerics import describe_shape, is_identical, magnitude_of, with_filler_restored
from onnx_seam.compare.padding import find_tokens, without_padding
from onnx_seam.compare.row_order import RowOrder
from onnx_seam.compare.thresholds import MIN_FILLER, PROBABILITY_SUM_ERROR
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
    Fetch,
    Value,
    cast_if_compatible,
    dtype_name,
    dtype_of,
    half_type_in_cast,
    is_float,
    is_integer,
)
from onnx_seam.util.errors import LoadError, RunError

_RANGE_PRESERVING = SELECTING | CONVERTERS | {"MaxPool", "ReduceMax", "ReduceMean", "Resize"}
_BOUNDED_ACTIVATIONS = {
    "Sigmoid": BoundedActivation.SIGMOID,
    "Tanh": BoundedActivation.TANH,
    "Softmax": BoundedActivation.SOFTMAX,
}
_IN_SOME_CHANNELS = BoundedActivation.IN_SOME_CHANNELS


def _softmax_if_normalized(ref: Array) -> BoundedActivation | None:
    """Recognise a Softmax that is written out, in any way, by values that add up to 1 along an axis."""
    if not (is_float(dtype_of(ref)) and ref.dtype.kind != "c" and ref.size and 0 <= ref.flat[0] <= 1):
        return None
    sums = (ref.sum(axis, np.float64) for axis in range(ref.ndim) if ref.shape[axis] > 1)
    is_normalized = ref.min() >= 0 and any(np.abs(each - 1).max() <= PROBABILITY_SUM_ERROR for each in sums)
    return BoundedActivation.SOFTMAX if is_normalized else None


def index_op_of(graph: Graph, name: str) -> NodeProto | None:
    """Return the ArgMax, ArgMin or TopK whose indices a tensor holds, even after a cast to a float."""
    origin = graph.origin(name, ORDER_PRESERVING)
    node = graph.producer_node(origin)
    gives_indices = node is not None and protos.is_op(node, "ArgMax", "ArgMin", "TopK")
    return node if node is not None and gives_indices and origin == node.output[-1] else None


class TensorComparator:
    """Compares values with the source's on one sample, in the way that suits the op that made each."""

    def __init__(self, source: Graph, fetch: Fetch, custom_ops: tuple[str, ...] = ()) -> None:
        """`custom_ops` are the source's libraries, for running the nodes after a TopK again."""
        self._source, self._fetch = source, fetch
        self._row_order = RowOrder(source, fetch, custom_ops)

    @classmethod
    def over(cls, source: ActivationCache) -> TensorComparator:
        """Return the comparator for the sample whose tensors a cache gives."""
        return cls(source.subgraphs.graph, source.__getitem__, source.subgraphs.custom_ops)

    def source_encoding(self, name: str, ref: Value) -> Encoding:
        """Return how the source stores a tensor: its scale and zero point, if it is quantised."""
        return encoding_of_tensor(self._source, name, ref, self._fetch)

    def measure(
        self,
        name: str,
        got: Value,
        ref: Value,
        limits: Limits,
        *,
        encoding: Encoding | None = None,
        precision: int = 0,
        is_output: bool = False,
    ) -> TensorMetrics:
        """Return the figures of one tensor, and whether they are within the limits.

        `encoding` is how `got` is stored, if that may not be the source's way. `precision` is a half type
        that it has been through.
        """
        if not isinstance(got, np.ndarray) or not isinstance(ref, np.ndarray):
            return measure(got, ref, limits, precision=precision, is_output=is_output)
        index_op = self._index_op(name, ref)
        if (encoding is None or encoding == self.source_encoding(name, ref)) and is_identical(got, ref):
            metrics = measure_identical(ref, limits, precision=precision, is_output=is_output)
            if index_op is not None or (encoding and encoding.quantization):
                # Had they differed, it is the scores or the real values that would have been compared.
                is_top_k = index_op is not None and index_op.op_type == "TopK"
                metrics.limits = limits_in_force(limits, TensorProto.FLOAT, precision, is_top_k)
        else:
            metrics = self._measure_unequal(
                name, got, ref, limits, encoding=encoding, half=precision, is_output=is_output
            )
        if is_output and index_op is not None and index_op.op_type != "TopK" and got.shape == ref.shape:
            set_agreement(metrics, got, ref)
        return metrics

    def sqnr_db(self, name: str, got: Value, ref: Value) -> float:
        """Return the least SQNR of a tensor or its channel groups; minus infinity if none measures it."""
        return self.measure(name, got, ref, Limits()).ranking_sqnr_db

    def _measure_unequal(
        self,
        name: str,
        got: Array,
        ref: Array,
        limits: Limits,
        *,
        encoding: Encoding | None,
        half: int,
        is_output: bool,
    ) -> TensorMetrics:
        """Decode both sides to real values, or to the scores that they index, and measure those."""
        ref_encoding = self.source_encoding(name, ref)
        encoding = (
            (ref_encoding if dtype_of(got) == dtype_of(ref) else PLAIN) if encoding is None else encoding
        )
        got_real, ref_real = encoding.decoded(got), ref_encoding.decoded(ref)
        half = max(half, half_type_in_cast(got_real, dtype_of(ref_real)))
        got_real = cast_if_compatible(
            got_real.astype(ref_real.dtype) if encoding.quantization else got_real, dtype_of(ref_real)
        )
        index_op = self._index_op(name, ref)
        if index_op is not None and got_real.shape == ref_real.shape and got_real.dtype == ref_real.dtype:
            metrics = self._measure_indices(index_op, got_real, ref_real, limits, half)
        else:
            ref_real = self._row_order.aligned(name, got_real, ref_real, limits, half)
            if is_float(dtype_of(ref_real)) and got_real.dtype == ref_real.dtype and not limits.exact:
                got_real = with_filler_restored(got_real, ref_real)
            metrics = self._measure_values(name, got_real, ref_real, limits, half, is_output)
            if metrics.status == "fail" and not half and (half := self._half_before_cast(name)):
                metrics = self._measure_values(name, got_real, ref_real, limits, half, is_output)
        metrics.shape, metrics.dtype = describe_shape(got), dtype_name(dtype_of(got))
        return as_converted(metrics, limits)

    def _measure_values(
        self, name: str, got: Array, ref: Array, limits: Limits, half: int, is_output: bool
    ) -> TensorMetrics:
        """Measure real values. Wherever padding would change the verdict, it is left out."""
        activation = self._bounded_activation(name) or _softmax_if_normalized(ref)
        measured = partial(measure, limits=limits, precision=half, is_output=is_output, activation=activation)
        metrics = measured(got, ref)
        # A NaN counts even there, as pooling multiplies it by 0 and keeps it.
        if metrics.is_incomparable or limits.exact or ref.ndim < 3 or self._tokens is None:
            return metrics
        if is_float(dtype_of(ref)) and magnitude_of(ref).masked_from < math.inf:
            return metrics  # it holds the mask itself, whose padding is what matters
        got_tokens, ref_tokens = (without_padding(self._source, side, self._tokens) for side in (got, ref))
        if got_tokens is None or ref_tokens is None:
            return metrics
        unpadded = measured(got_tokens, ref_tokens)
        unpadded.status = worst_status(unpadded.status, "pass" if metrics.status != "exact" else "exact")
        return unpadded if unpadded.status != metrics.status or limits.min_top1 is not None else metrics

    @cached_property
    def _tokens(self) -> Array | None:
        return find_tokens(self._source, self._fetch)

    def _half_before_cast(self, name: str) -> int:
        """Return the half type that the source computed this in, before a Cast widened it; or 0."""
        cast = self._source.producer_node(self._source.origin(name, VIEWS))
        if cast is None or not protos.is_op(cast, "Cast") or self._source.is_constant(cast.input[0]):
            return 0
        try:
            dtype = dtype_of(self._fetch(cast.input[0]))
        except (LoadError, RunError):
            return 0
        return dtype if dtype in HALF_TYPES else 0

    def _index_op(self, name: str, ref: Array) -> NodeProto | None:
        is_numeric = (is_integer(dtype_of(ref)) or is_float(dtype_of(ref))) and ref.size
        return index_op_of(self._source, name) if is_numeric else None

    def _bounded_activation(self, name: str) -> BoundedActivation | None:
        """Return the Sigmoid, Tanh or Softmax whose range this tensor still has, if any."""
        node = self._source.producer_node(self._source.origin(name, _RANGE_PRESERVING))
        if node is not None and node.op_type == "Concat":
            kinds = {self._bounded_activation(operand) for operand in node.input}
            has_probabilities = kinds - {None, BoundedActivation.TANH}
            return kinds.pop() if len(kinds) == 1 else _IN_SOME_CHANNELS if has_probabilities else None
        return None if node is None else _BOUNDED_ACTIVATIONS.get(node.op_type)

    def _measure_indices(
        self, index_op: NodeProto, got: Array, ref: Array, limits: Limits, precision: int
    ) -> TensorMetrics:
        """Compare the source's scores at both sides' indices, so that a tie may fall either way."""
        if is_float(dtype_of(got)) and not np.all(np.isfinite(got) & (got == np.rint(got))):
            return measure(got, ref, limits, precision=precision)
        scores = self._fetch(index_op.input[0])
        is_top_k = index_op.op_type == "TopK"
        axis = protos.attribute(index_op, "axis", -1 if is_top_k else 0) % scores.ndim
        shape = (*scores.shape[:axis], -1, *scores.shape[axis + 1 :])
        indices = [side.reshape(shape).astype(np.int64) for side in (got, ref)]
        is_in_range = got.min() >= 0 and got.max() < scores.shape[axis]
        are_distinct = np.diff(np.sort(indices[0], axis), axis=axis).all()
        if not (is_float(dtype_of(scores)) and is_in_range and are_distinct):
            return measure(got, ref, limits)
        got_scores, ref_scores = (np.take_along_axis(scores, side, axis) for side in indices)
        if limits.has_metric:
            # An offset that all the scores share would count as signal, but changes no index.
            middle = np.median(scores, axis, keepdims=True)
            middle = np.where(np.abs(middle) < MIN_FILLER, middle, 0).astype(scores.dtype)
            got_scores, ref_scores = got_scores - middle, ref_scores - middle
        limits = replace(limits, min_top1=None) if is_top_k else limits
        metrics = measure(
            got_scores.reshape(ref.shape), ref_scores.reshape(ref.shape), limits, precision=precision
        )
        violations = [Violation.PICKS(violation=violation) for violation in metrics.violations]
        return replace(metrics, violations=tuple(violations), unchecked=None)
