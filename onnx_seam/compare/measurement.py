"""Measure how one value differs from the reference's, and hold those figures to its limits.

`measure` adds up the errors in float64, a chunk at a time. It then lists the limits that they violate,
or else any difference that those limits do not see.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from enum import Enum, auto
from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from onnx_seam.compare.channels import ChannelGroup, small_groups
from onnx_seam.compare.metrics import HISTOGRAM_DECADES, TensorMetrics, UncheckedDifference, Violation
from onnx_seam.compare.numerics import (
    TypeMismatch,
    chunks,
    chunks_of,
    cosine,
    decibels,
    describe_shape,
    is_identical,
    magnitude_of,
    paired_tensors,
    tensors_in,
    to_float64,
)
from onnx_seam.compare.thresholds import (
    GROSS_ERROR_DB,
    NOTABLE_GAIN_ERROR,
    NOTABLE_GAIN_ERROR_FOR_TOP1,
    SATURATED_BELOW,
    SATURATED_SHARE_OF_RANGE,
)
from onnx_seam.compare.tolerances import Limits, coarsest_tolerance, error_at_cosine, limits_in_force
from onnx_seam.graph.tensors import (
    Array,
    Value,
    array_dtype,
    cast_if_compatible,
    dtype_name,
    dtype_of,
    half_type_in_cast,
    is_float,
)
from onnx_seam.util.messages import Message
from onnx_seam.util.notation import format_shape
from onnx_seam.util.options import flag_name

_LARGEST_ADVISED_ATOL = 1e30


class BoundedActivation(Enum):
    """An op that confines a tensor to a range of about 1, at whose ends it saturates."""

    SIGMOID = auto()
    TANH = auto()
    SOFTMAX = auto()
    IN_SOME_CHANNELS = auto()  # a Sigmoid's or a Softmax's values, joined with others such as boxes


def measure(
    got: Value,
    ref: Value,
    limits: Limits,
    *,
    precision: int = 0,
    is_output: bool = False,
    activation: BoundedActivation | None = None,
) -> TensorMetrics:
    """Return the figures of `got` against `ref`, and whether they are within the limits.

    `precision` is a coarser dtype that `got` has been through. An output also gets its top-1 agreement.
    """
    if is_identical(got, ref):
        return measure_identical(ref, limits, precision=precision, is_output=is_output)
    metrics = TensorMetrics("pass", describe_shape(got))
    try:
        pairs = list(paired_tensors(got, ref))
    except TypeMismatch as difference:
        metrics.tolerance_used = math.inf
        metrics.dtype = dtype_name(array_dtype(got)) if isinstance(got, np.ndarray) else ""
        metrics.limits = limits_in_force(limits, dtype_of(ref), precision, is_output)
        return metrics.failed(Violation.TYPE_MISMATCH(difference=str(difference)))
    dtype = array_dtype(pairs[0][2]) if pairs else 0
    metrics.dtype = dtype_name(dtype) if pairs else ""
    sums = _ErrorSums(metrics, limits, precision, activation)
    with np.errstate(all="ignore"):
        for where, got_leaf, ref_leaf in pairs:
            sums.add(where, got_leaf, ref_leaf)
        if is_output and _holds_scores(ref):
            set_agreement(metrics, got.argmax(-1), ref.argmax(-1))
        sums.finish()
    metrics.limits = limits_in_force(limits, dtype, precision, is_output and metrics.top1_agreement is None)
    if sums.unequal:
        kind = Violation.NOT_FINITE if sums.is_float else Violation.UNEQUAL
        metrics.violations = (kind(count=sums.unequal, elements=metrics.elements),)
    elif limits.exact:
        metrics.violations = (Violation.INEXACT(error=metrics.max_abs_error or 0),)
    else:
        check = _LimitCheck(metrics, limits, sums.groups, sums.scaled_atol, sums.is_saturated, is_output)
        metrics.violations = tuple(check.violations())
        metrics.unchecked = None if metrics.violations else check.unchecked()
    if metrics.violations:
        metrics.status = "fail"
        metrics.histogram = sums.histogram.tolist() if sums.histogram.any() else None
    return metrics


def measure_identical(
    ref: Value, limits: Limits, *, precision: int = 0, is_output: bool = False
) -> TensorMetrics:
    """Return the figures of a value that has every bit of the source's, which needs no sums."""
    metrics, dtype = TensorMetrics("exact", describe_shape(ref), tolerance_used=0), 0
    for array in tensors_in(ref):
        dtype = array_dtype(array)
        metrics.dtype = dtype_name(dtype)
        metrics.elements += array.size
        for chunk in chunks_of(array) if is_float(dtype) else ():
            if np.count_nonzero(np.isfinite(chunk)) < chunk.size:
                metrics.nan_count += int(np.isnan(chunk).sum())
                metrics.inf_count += int(np.isinf(chunk).sum())
    metrics.ref_nan_count, metrics.ref_inf_count = metrics.nan_count, metrics.inf_count
    if metrics.elements and dtype != TensorProto.STRING:
        metrics.max_abs_error = metrics.mean_abs_error = metrics.max_rel_error = metrics.mse = 0.0
        metrics.cosine, metrics.sqnr_db = 1.0, math.inf
    if is_output and _holds_scores(ref):
        metrics.top1_rows, metrics.top1_agreement = ref.size // ref.shape[-1], 1.0
    metrics.limits = limits_in_force(limits, dtype, precision, is_output and metrics.top1_agreement is None)
    return metrics


def measure_converted(got: Value, ref: Value, limits: Limits, *, precision: int = 0) -> TensorMetrics:
    """Measure, first casting a half-precision value to the source's type."""
    cast = half_type_in_cast(got, dtype_of(ref))
    metrics = measure(cast_if_compatible(got, dtype_of(ref)), ref, limits, precision=max(precision, cast))
    return as_converted(metrics, limits) if cast else metrics


def as_converted(metrics: TensorMetrics, limits: Limits) -> TensorMetrics:
    """Take the status "exact" from a value that equals the source's only after a conversion."""
    if metrics.status != "exact":
        return metrics
    return metrics.failed(Violation.CONVERTED()) if limits.exact else replace(metrics, status="pass")


def set_agreement(metrics: TensorMetrics, picked: Array, wanted: Array) -> None:
    """Record top-1 agreement, from the class that each side picks in each row."""
    metrics.top1_rows, metrics.top1_agreement = wanted.size, float(np.mean(picked == wanted))
    metrics.top1_only = int(wanted.max()) if wanted.min() == wanted.max() else None


class _ErrorSums:
    """Adds up the differences between the tensors of two values, and fills in `metrics`."""

    def __init__(
        self, metrics: TensorMetrics, limits: Limits, precision: int, activation: BoundedActivation | None
    ) -> None:
        self._metrics, self._limits = metrics, limits
        self._precision, self._activation = precision, activation
        self.groups: list[ChannelGroup] = []
        self.scaled_atol = 0.0
        self.is_saturated = False
        self.histogram = np.zeros(len(HISTOGRAM_DECADES), np.int64)
        self.unequal = 0  # places that no tolerance can excuse
        self.is_float = False
        self._count, self._worst = 0, -1.0
        self._sums = np.zeros(6)  # |error|, error²; then without a mask's filler: error², ref², got², got·ref
        self._masked_from = math.inf
        self._peaks = np.zeros(3)  # |error|, relative error, atol that would pass

    def add(self, where: str, got: Array, ref: Array) -> None:
        """Add one pair of tensors. `where` is their place in a sequence, such as "[2]"."""
        metrics, dtype = self._metrics, array_dtype(ref)
        metrics.elements += ref.size
        self.is_float = is_float(dtype)
        atol, rtol = self._tolerance(ref, dtype) if self.is_float else (0.0, 0.0)
        start = 0
        for got_chunk, ref_chunk in chunks(got, ref):
            if self.is_float:
                excess = self._add_floats(to_float64(got_chunk), to_float64(ref_chunk), atol, rtol)
            else:
                excess = self._add_exactly(got_chunk, ref_chunk, dtype)
            position = int(excess.argmax())
            if excess[position] > max(self._worst, 0):
                self._worst = float(excess[position])
                metrics.worst_index = where + format_shape(np.unravel_index(start + position, ref.shape))  # type: ignore[arg-type]
            start += ref_chunk.size
        if self.is_float:
            metrics.atol, metrics.rtol = max(atol, metrics.atol or 0), rtol
            if ref.dtype.kind != "c" and self._activation in (None, BoundedActivation.IN_SOME_CHANNELS):
                groups = small_groups(got, ref, self._masked_from, has_probabilities=bool(self._activation))
                self.groups += map(self._negligible_if_saturated, groups)

    def _negligible_if_saturated(self, group: ChannelGroup) -> ChannelGroup:
        is_saturated = self._activation is not None and group.are_scores and group.peak < SATURATED_BELOW
        is_near = is_saturated and group.max_error <= _saturated_allowance(self._limits)
        return group._replace(is_negligible=True) if is_near else group

    def _tolerance(self, ref: Array, dtype: int) -> tuple[float, float]:
        """Return the atol and rtol for a tensor, and note its filler and whether it is saturated."""
        limits = self._limits
        rtol, scaled = coarsest_tolerance(dtype, self._precision)
        self.scaled_atol = scaled if limits.scaled_atol is None else limits.scaled_atol
        magnitude, self._masked_from = magnitude_of(ref)
        self.is_saturated = _is_saturated(ref, self._activation, magnitude)
        atol = (
            self.scaled_atol * (1 if self.is_saturated else magnitude) if limits.atol is None else limits.atol
        )
        return atol, rtol if limits.rtol is None else limits.rtol

    def _add_floats(self, got: Array, ref: Array, atol: float, rtol: float) -> Array:
        """Add a chunk of floats, and return each place's error over its tolerance."""
        metrics = self._metrics
        finite = np.isfinite(got) & np.isfinite(ref)
        unequal = None
        if not finite.all():
            metrics.nan_count += int(np.isnan(got).sum())
            metrics.inf_count += int(np.isinf(got).sum())
            metrics.ref_nan_count += int(np.isnan(ref).sum())
            metrics.ref_inf_count += int(np.isinf(ref).sum())
            unequal = ~(finite | (got == ref) | (np.isnan(got) & np.isnan(ref)))
            got, ref = np.where(finite, got, 0), np.where(finite, ref, 0)
        error, size = np.abs(got - ref), np.abs(ref)
        allowed = atol + rtol * size
        metrics.mismatches += int(np.count_nonzero(error > allowed))
        self._add_errors(got, ref, error, int(finite.sum()), rtol)
        excess: Array = np.divide(error, allowed, out=np.zeros_like(error), where=error > 0)
        if unequal is not None:
            self.unequal += int(unequal.sum())
            excess[unequal] = np.inf
        return excess

    def _add_exactly(self, got: Array, ref: Array, dtype: int) -> Array:
        """Add a chunk of values that must be equal, and return each place's error."""
        unequal: Array = got != ref
        self.unequal += int(unequal.sum())
        if dtype == TensorProto.STRING:
            return unequal
        error = np.abs(to_float64(got) - to_float64(ref))
        if ref.itemsize == 8:  # float64 would lose a difference of 1 between large integers
            larger, smaller = np.maximum(got, ref), np.minimum(got, ref)
            error = (larger.astype(np.uint64) - smaller.astype(np.uint64)).astype(float)
        self._add_errors(to_float64(got), to_float64(ref), error, ref.size, 0)
        return np.asarray(error)

    def _add_errors(self, got: Array, ref: Array, error: Array, count: int, rtol: float) -> None:
        """Update the sums, the peaks and the histogram with a chunk's errors."""
        size = np.abs(ref)
        self._count += count
        signal = (size < self._masked_from) | (error > rtol * size) if self._masked_from < math.inf else True
        products = (error * error, size * size, np.abs(got) ** 2, (got * ref.conj()).real)
        self._sums += [error.sum(), products[0].sum(), *(product.sum(where=signal) for product in products)]
        relative = np.divide(error, size, out=np.zeros_like(error), where=size > 0)
        self._peaks = np.maximum(self._peaks, [error.max(), relative.max(), (error - rtol * size).max()])
        decades = np.clip(np.floor(np.log10(error[error > 0])), HISTOGRAM_DECADES[0], HISTOGRAM_DECADES[-1])
        self.histogram += np.bincount(
            decades.astype(int) - HISTOGRAM_DECADES[0], minlength=self.histogram.size
        )

    def finish(self) -> None:
        """Turn the sums into the figures of `metrics`."""
        metrics = self._metrics
        metrics.mismatches += self.unequal
        metrics.tolerance_used = math.inf if self.unequal else max(self._worst, 0)
        if not self._count:
            return
        total, squares, noise, signal, energy, overlap = self._sums
        metrics.max_abs_error, metrics.max_rel_error = float(self._peaks[0]), float(self._peaks[1])
        metrics.mean_abs_error, metrics.mse = float(total / self._count), float(squares / self._count)
        is_clean = not total or (squares > 0 and not noise)
        metrics.cosine = 1.0 if is_clean else cosine(overlap, signal, energy)
        metrics.sqnr_db = math.inf if is_clean else decibels(signal, noise)
        metrics.gain = float(np.sqrt(energy / signal)) if signal else None
        channel_sqnrs = (group.sqnr_db for group in self.groups if not group.is_negligible)
        metrics.channel_sqnr_db = min(channel_sqnrs, default=None)
        # An atol as large as a mask's filler would pass anything.
        is_sensible = self._peaks[2] < min(self._masked_from, _LARGEST_ADVISED_ATOL)
        metrics.least_atol = _rounded_up(float(self._peaks[2])) if is_sensible else math.inf
        if self.is_float and metrics.mismatches and not self.unequal and is_sensible:
            metrics.passing_atol = metrics.least_atol


class _LimitCheck(NamedTuple):
    """Holds the figures of a float tensor to its limits. It differs, but not in being finite."""

    metrics: TensorMetrics
    limits: Limits
    groups: list[ChannelGroup]
    scaled_atol: float
    is_saturated: bool
    is_output: bool

    def violations(self) -> Iterator[Message]:
        """Yield the limits that the whole tensor misses, or else one that a group of its channels does.

        A limit on a metric replaces the default check of each value, but not one that was asked for.
        """
        metrics, limits = self.metrics, self.limits
        missed = (
            []
            if self._passes_as_saturated
            else list(self._metric_violations(metrics.cosine, metrics.sqnr_db))
        )
        if limits.max_mse is not None and metrics.mse is not None and not metrics.mse <= limits.max_mse:
            missed.append(
                Violation.METRIC(metric="MSE", value=metrics.mse, flag="--max-mse", limit=limits.max_mse)
            )
        if metrics.mismatches and self._checks_values:
            missed.append(
                Violation.VALUES(
                    count=metrics.mismatches,
                    elements=metrics.elements,
                    atol=metrics.atol,
                    rtol=metrics.rtol,
                    worst=metrics.worst_index,
                )
            )
        yield from missed or list(self._channel_violations())[:1]

    def unchecked(self) -> Message | None:
        """Return a large difference that the limits do not see, in a tensor that passes them."""
        metrics, limits = self.metrics, self.limits
        if metrics.sqnr_db is None or metrics.gain is None:
            return None
        if self._passes_as_saturated:
            is_poor = self.is_output and any(self._metric_violations(metrics.cosine, metrics.sqnr_db))
            return (
                UncheckedDifference.SATURATED(sqnr=metrics.sqnr_db)
                if is_poor and metrics.sqnr_db < GROSS_ERROR_DB
                else None
            )
        for group in self.groups:
            if group.is_flattened and group.is_negligible and self.is_output:
                return UncheckedDifference.FLATTENED(channels=str(group), peak=group.peak)
        given = [key for key in limits.given() if key != "scaled_atol"]
        if limits.min_sqnr is not None or not given:
            return None
        flag = " or ".join(map(flag_name, given))
        if (
            not self._checks_values
            and limits.max_mse is None
            and abs(metrics.gain - 1) > self._notable_gain_error
        ):
            return UncheckedDifference.GAIN(gain=metrics.gain, flag=flag)
        if limits.min_cosine is not None or self.is_saturated:
            return None
        if metrics.sqnr_db < GROSS_ERROR_DB and math.isfinite(metrics.sqnr_db):
            return UncheckedDifference.ERROR(sqnr=metrics.sqnr_db, where="", flag=flag)
        lost = [group for group in self._significant_groups if group.sqnr_db < GROSS_ERROR_DB]
        return (
            UncheckedDifference.ERROR(sqnr=lost[0].sqnr_db, where=f" in {lost[0]}", flag=flag)
            if lost
            else None
        )

    @property
    def _significant_groups(self) -> list[ChannelGroup]:
        return [group for group in self.groups if not group.is_negligible]

    @property
    def _checks_values(self) -> bool:
        return self.metrics.limits.rtol is not None

    @property
    def _notable_gain_error(self) -> float:
        """How far the scale may be off before that is worth saying."""
        least = self.limits.min_cosine
        return (
            NOTABLE_GAIN_ERROR_FOR_TOP1 if least is None else max(NOTABLE_GAIN_ERROR, error_at_cosine(least))
        )

    @property
    def _passes_as_saturated(self) -> bool:
        """It is saturated, and so has next to no signal, but its error is small beside its range."""
        return self.is_saturated and (self.metrics.max_abs_error or 0) <= _saturated_allowance(self.limits)

    def _metric_violations(self, cosine: float | None, sqnr_db: float | None) -> Iterator[Message]:
        """Yield a violation for each of the two figures that is under its limit."""
        for name, value, limit, flag in (
            ("cosine", cosine, self.limits.min_cosine, "--min-cosine"),
            ("SQNR", sqnr_db, self.limits.min_sqnr, "--min-sqnr"),
        ):
            if limit is not None and value is not None and not value >= limit:
                yield Violation.METRIC(metric=name, value=value, flag=flag, limit=limit)

    def _channel_violations(self) -> Iterator[Message]:
        """Yield the limits that groups of small channels miss, the worst group first."""
        for group in sorted(self._significant_groups, key=lambda group: group.sqnr_db):
            missed = list(self._metric_violations(group.cosine, group.sqnr_db))
            # The default atol follows the tensor's magnitude, which may be that of its large channels.
            allowed = self.scaled_atol * max(1, group.peak) + (self.metrics.rtol or 0) * group.peak
            if self._checks_values and self.limits.atol is None and group.max_error > allowed:
                missed.append(Violation.CHANNEL_VALUES(peak=group.peak, error=group.max_error))
            yield from (Violation.CHANNELS(channels=str(group), violation=reason) for reason in missed)


def _saturated_allowance(limits: Limits) -> float:
    """Return the error that limits on SQNR and cosine allow in a saturated value, or -1 if there are none."""
    allowed = limits.relative_errors
    return min(allowed) * SATURATED_SHARE_OF_RANGE if allowed else -1


def _is_saturated(ref: Array, activation: BoundedActivation | None, magnitude: float) -> bool:
    """Tell whether an activation's values are at an end of its range.

    Small values of a flat Softmax, or of a Tanh near 0, are signal. A Sigmoid's are not.
    """
    if activation is BoundedActivation.SOFTMAX:
        return bool(ref.size and ref.max() > 1 - SATURATED_BELOW)
    if activation is BoundedActivation.TANH:
        return magnitude > 1 - SATURATED_BELOW
    return activation is BoundedActivation.SIGMOID and magnitude < SATURATED_BELOW


def _rounded_up(number: float) -> float:
    """Round up to two digits, so that the figure still passes as printed."""
    if not 1e-300 < number < 1e300:
        return number
    step = 10.0 ** (math.floor(math.log10(number)) - 1)
    return float(f"{(math.floor(number / step * (1 + 1e-9)) + 1) * step:.2g}")


def _holds_scores(ref: Value) -> bool:
    """Tell whether top-1 agreement applies: to real floats, along a last axis of two or more."""
    is_real = is_float(dtype_of(ref)) and ref.dtype.kind != "c"
    return bool(is_real and ref.ndim and ref.shape[-1] > 1 and ref.size)
