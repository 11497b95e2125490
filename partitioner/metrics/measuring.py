"""Compare one value with the source's. Sums are in float64, a chunk at a time."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from enum import Enum, auto

import numpy as np
from onnx import TensorProto

from partitioner.common.notation import format_shape
from partitioner.metrics.channels import ChannelGroup, small_groups
from partitioner.metrics.closeness import (
    chunks,
    coarsest_tolerance,
    cosine,
    decibels,
    is_identical,
    scale_of,
    widened,
)
from partitioner.metrics.figures import HISTOGRAM_DECADES, Metrics, Objection
from partitioner.metrics.gates import Gates, limits_in_force
from partitioner.metrics.limits import Limits
from partitioner.metrics.precision import adapted, dtype_of, half_between
from partitioner.model.tensors import Array, Value, array_dtype, dtype_name, is_float

_SATURATED_BELOW = 0.1
_LARGEST_ADVICE = 1e30


class Squashed(Enum):
    """How a tensor came to lie within a range of 1."""

    SIGMOID = auto()
    TANH = auto()
    SOFTMAX = auto()


class Unlike(Exception):
    """The two values differ in kind, length, keys, shape or dtype."""


def measure(
    got: Value,
    ref: Value,
    limits: Limits,
    *,
    precision: int = 0,
    ranked: bool = False,
    squashed: Squashed | None = None,
) -> Metrics:
    """`precision` is a coarser dtype that `got` has been through; `ranked` asks for top-1 agreement."""
    metrics = Metrics(shape=describe_shape(got))
    try:
        pairs = list(leaves(got, ref))
    except Unlike as difference:
        metrics.tolerance_used = math.inf
        metrics.dtype = dtype_name(array_dtype(got)) if isinstance(got, np.ndarray) else ""
        metrics.limits = limits_in_force(limits, dtype_of(ref), precision, ranked)
        return metrics.failed(Objection.UNLIKE(difference=str(difference)))
    dtype = array_dtype(pairs[0][2]) if pairs else 0
    metrics.dtype = dtype_name(dtype) if pairs else ""
    sums = _Sums(metrics, limits, precision, squashed)
    is_exact = is_identical(got, ref)
    with np.errstate(all="ignore"):
        for where, got_leaf, ref_leaf in pairs:
            if is_exact:
                sums.add_identical(ref_leaf)
            else:
                sums.add(where, got_leaf, ref_leaf)
        if ranked and isinstance(ref, np.ndarray):
            _rank(metrics, got, ref, is_exact)
        sums.finish()
    metrics.limits = limits_in_force(limits, dtype, precision, ranked and metrics.top1_agreement is None)
    if is_exact:
        return metrics
    metrics.status = "pass"
    if sums.unequal:
        kind = Objection.NOT_FINITE if sums.is_float else Objection.UNEQUAL
        metrics.objections = (kind(count=sums.unequal, elements=metrics.elements),)
    elif limits.exact:
        metrics.objections = (Objection.INEXACT(error=metrics.max_abs_error or 0),)
    else:
        gates = Gates(metrics, limits, sums.groups, sums.scaled_atol, sums.is_saturated, ranked)
        metrics.objections = tuple(gates.objections())
        metrics.unseen = None if metrics.objections else gates.unseen()
    if metrics.objections:
        metrics.status = "fail"
        metrics.histogram = sums.histogram.tolist() if sums.histogram.any() else None
    return metrics


def measure_converted(got: Value, ref: Value, limits: Limits, *, precision: int = 0) -> Metrics:
    """Measure, first casting a half-precision value to the source's type."""
    cast = half_between(got, dtype_of(ref))
    metrics = measure(adapted(got, dtype_of(ref)), ref, limits, precision=max(precision, cast))
    return as_converted(metrics, limits) if cast else metrics


def as_converted(metrics: Metrics, limits: Limits) -> Metrics:
    """A value that equals the source's only after a conversion is not exact."""
    if metrics.status != "exact":
        return metrics
    return metrics.failed(Objection.CONVERTED()) if limits.exact else replace(metrics, status="pass")


def describe_shape(value: Value) -> str:
    if isinstance(value, list | dict):
        return f"{'sequence' if isinstance(value, list) else 'map'} of {len(value)}"
    return "empty" if value is None else format_shape(np.shape(value))


def leaves(got: Value, ref: Value, where: str = "") -> Iterator[tuple[str, Array, Array]]:
    """Pair up the tensors inside two values."""
    if isinstance(ref, dict) and isinstance(got, dict):
        if got.keys() != ref.keys():
            raise Unlike(f"{where} the keys differ: {sorted(map(str, got.keys() ^ ref.keys()))[:5]}".strip())
        got, ref = (_map_values([side[key] for key in ref]) for side in (got, ref))
    if isinstance(ref, list) and isinstance(got, list) and len(got) == len(ref):
        for position, pair in enumerate(zip(got, ref, strict=True)):
            yield from leaves(*pair, f"{where}[{position}]")
    elif describe_shape(got) != describe_shape(ref):
        raise Unlike(
            f"{where} it is {describe_shape(got)}, and the source's is {describe_shape(ref)}".strip()
        )
    elif ref is not None:
        got, ref = np.asarray(got), np.asarray(ref)
        if array_dtype(got) != array_dtype(ref):
            ours, theirs = dtype_name(array_dtype(got)), dtype_name(array_dtype(ref))
            raise Unlike(f"{where} it is {ours}, and the source's is {theirs}".strip())
        yield where, got, ref


def _map_values(values: list[Value]) -> Array:
    """Runtimes hand a map's float32 values over as Python floats."""
    array = np.array(values)
    return array.astype(np.float32) if array.dtype == np.float64 else array


class _Sums:
    def __init__(self, metrics: Metrics, limits: Limits, precision: int, squashed: Squashed | None) -> None:
        self._metrics, self._limits, self._precision, self._squashed = metrics, limits, precision, squashed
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

    def add_identical(self, ref: Array) -> None:
        metrics = self._metrics
        metrics.elements += ref.size
        self._count += 0 if ref.dtype.kind in "OUS" else ref.size
        for (chunk,) in chunks(ref) if is_float(array_dtype(ref)) else ():
            if not np.isfinite(chunk).all():
                metrics.nan_count = metrics.ref_nan_count = metrics.nan_count + int(np.isnan(chunk).sum())
                metrics.inf_count = metrics.ref_inf_count = metrics.inf_count + int(np.isinf(chunk).sum())

    def add(self, where: str, got: Array, ref: Array) -> None:
        metrics, dtype = self._metrics, array_dtype(ref)
        metrics.elements += ref.size
        self.is_float = is_float(dtype)
        atol, rtol = self._tolerance(ref, dtype) if self.is_float else (0.0, 0.0)
        start = 0
        for ours, theirs in chunks(got, ref):
            if self.is_float:
                excess = self._add_floats(widened(ours), widened(theirs), atol, rtol)
            else:
                excess = self._add_exactly(ours, theirs, dtype)
            position = int(excess.argmax())
            if excess[position] > max(self._worst, 0):
                self._worst = float(excess[position])
                metrics.worst_index = where + format_shape(np.unravel_index(start + position, ref.shape))  # type: ignore[arg-type]
            start += theirs.size
        if self.is_float:
            metrics.atol, metrics.rtol = max(atol, metrics.atol or 0), rtol
            if ref.dtype.kind != "c" and self._squashed is None:
                self.groups += small_groups(got, ref, self._masked_from)

    def _tolerance(self, ref: Array, dtype: int) -> tuple[float, float]:
        limits = self._limits
        rtol, scaled = coarsest_tolerance(dtype, self._precision)
        self.scaled_atol = scaled if limits.scaled_atol is None else limits.scaled_atol
        magnitude, self._masked_from = scale_of(ref)
        self.is_saturated = _is_saturated(ref, self._squashed, magnitude)
        atol = (
            self.scaled_atol * (1 if self.is_saturated else magnitude) if limits.atol is None else limits.atol
        )
        return atol, rtol if limits.rtol is None else limits.rtol

    def _add_floats(self, got: Array, ref: Array, atol: float, rtol: float) -> Array:
        """Return each place's error over its tolerance."""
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
        unequal: Array = got != ref
        self.unequal += int(unequal.sum())
        if dtype == TensorProto.STRING:
            return unequal
        error = np.abs(widened(got) - widened(ref))
        if ref.itemsize == 8:  # float64 would lose a difference of 1 between large integers
            error = (np.maximum(got, ref).astype(np.uint64) - np.minimum(got, ref).astype(np.uint64)).astype(
                float
            )
        self._add_errors(widened(got), widened(ref), error, ref.size, 0)
        return np.asarray(error)

    def _add_errors(self, got: Array, ref: Array, error: Array, count: int, rtol: float) -> None:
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
        living = (group.sqnr_db for group in self.groups if not group.is_dead)
        metrics.channel_sqnr_db = min(living, default=None)
        # An atol as large as a mask's filler would pass anything.
        is_sensible = self._peaks[2] < min(self._masked_from, _LARGEST_ADVICE)
        metrics.least_atol = _rounded_up(float(self._peaks[2])) if is_sensible else math.inf
        if self.is_float and metrics.mismatches and not self.unequal and is_sensible:
            metrics.passing_atol = metrics.least_atol


def _is_saturated(ref: Array, squashed: Squashed | None, magnitude: float) -> bool:
    """Small values of a flat Softmax, or of a Tanh near 0, are signal. A Sigmoid's are not."""
    if squashed is Squashed.SOFTMAX:
        return bool(ref.size and ref.max() > 1 - _SATURATED_BELOW)
    if squashed is Squashed.TANH:
        return magnitude > 1 - _SATURATED_BELOW
    return squashed is Squashed.SIGMOID and magnitude < _SATURATED_BELOW


def _rounded_up(number: float) -> float:
    """Round up to two digits, so that the figure still passes as printed."""
    if not 1e-300 < number < 1e300:
        return number
    step = 10.0 ** (math.floor(math.log10(number)) - 1)
    return float(f"{(math.floor(number / step * (1 + 1e-9)) + 1) * step:.2g}")


def _rank(metrics: Metrics, got: Array, ref: Array, is_exact: bool) -> None:
    """Top-1 agreement applies to float scores along a last axis of two or more."""
    if not (
        is_float(array_dtype(ref)) and ref.dtype.kind != "c" and ref.ndim and ref.shape[-1] > 1 and ref.size
    ):
        return
    metrics.top1_rows = ref.size // ref.shape[-1]
    metrics.top1_agreement = 1.0
    if not is_exact:
        set_agreement(metrics, got.argmax(-1), ref.argmax(-1))


def set_agreement(metrics: Metrics, picked: Array, wanted: Array) -> None:
    metrics.top1_rows, metrics.top1_agreement = wanted.size, float(np.mean(picked == wanted))
    metrics.top1_only = int(wanted.max()) if wanted.min() == wanted.max() else None
