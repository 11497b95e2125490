"""Compare one value with the source's. Sums are in float64, a chunk at a time."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from onnx import TensorProto

from partitioner.common.notation import format_shape
from partitioner.common.reasons import Kind, Reason
from partitioner.metrics.closeness import chunks, default_tolerance, is_identical, scale_of, widened
from partitioner.metrics.limits import Limits
from partitioner.metrics.precision import adapted, dtype_of, half_between
from partitioner.model.tensors import Array, Value, array_dtype, dtype_name, is_float

HISTOGRAM_DECADES = range(-12, 5)  # bin d holds errors from 10**d up to 10**(d + 1); the ends are open


class Objection(Kind):
    """Why a tensor fails."""

    UNLIKE = "{difference}"
    OTHER_DTYPE = "it has another dtype"
    UNEQUAL = "{count:,} of {elements:,} values differ"
    NOT_FINITE = "{count:,} of {elements:,} values differ in being NaN or Inf"
    INEXACT = "not bit-identical, with errors up to {error:.3g}"
    METRIC = "{metric} is {value:.6g}, and {flag} is {limit:g}"
    TOP1 = "top-1 agreement over all samples is {rate:.4g}, and --min-top1 is {limit:g}"
    VALUES = (
        "{count:,} of {elements:,} values are outside atol {atol:.2g} + rtol {rtol:g}, "
        "the worst at {worst}; --atol {passing_atol:g} would pass"
    )


@dataclass(slots=True)
class Metrics:
    """Errors cover the places where both sides are finite; elsewhere the two must simply agree."""

    status: str = "exact"  # or pass, or fail
    shape: str = ""
    dtype: str = ""
    elements: int = 0
    mismatches: int = 0
    max_abs_error: float | None = None
    mean_abs_error: float | None = None
    max_rel_error: float | None = None
    mse: float | None = None
    cosine: float | None = None
    sqnr_db: float | None = None
    top1_agreement: float | None = None
    worst_index: str = ""
    nan_count: int = 0
    inf_count: int = 0
    ref_nan_count: int = 0
    ref_inf_count: int = 0
    atol: float | None = None
    rtol: float | None = None
    tolerance_used: float = 0.0  # the worst error over its tolerance
    passing_atol: float | None = None  # with the same rtol
    objections: tuple[Reason, ...] = ()
    is_own_fault: bool = False  # the objections are to the part's run on the source's values, not to this
    top1_rows: int = 0
    histogram: list[int] | None = None

    @property
    def reason(self) -> str:
        words = "; ".join(map(str, self.objections))
        return f"on the source's own values, {words}" if self.is_own_fault else words

    def fails_by(self, kind: Objection) -> bool:
        return any(objection.kind is kind for objection in self.objections)

    def failed(self, *objections: Reason) -> Metrics:
        return replace(self, status="fail", objections=objections)

    @property
    def finite(self) -> int:
        return self.elements - self.ref_nan_count - self.ref_inf_count


class _Unlike(Exception):
    """The two values differ in kind, length, keys, shape or dtype."""


def measure(got: Value, ref: Value, limits: Limits, *, precision: int = 0, ranked: bool = False) -> Metrics:
    """`precision` is a coarser dtype that `got` has been through; `ranked` asks for top-1 agreement."""
    metrics = Metrics(shape=describe_shape(got))
    try:
        pairs = list(leaves(got, ref))
    except _Unlike as difference:
        metrics.tolerance_used = math.inf
        metrics.dtype = dtype_name(array_dtype(got)) if isinstance(got, np.ndarray) else ""
        return metrics.failed(Objection.UNLIKE(difference=str(difference)))
    metrics.dtype = dtype_name(array_dtype(pairs[0][2])) if pairs else ""
    sums = _Sums(metrics, limits, precision)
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
    if not is_exact:
        metrics.objections = tuple(_objections(metrics, limits, sums, ranked))
        metrics.status = "fail" if metrics.objections else "pass"
        if metrics.objections and sums.histogram.any():
            metrics.histogram = sums.histogram.tolist()
    return metrics


def measure_converted(
    got: Value, ref: Value, limits: Limits, *, precision: int = 0, ranked: bool = False
) -> Metrics:
    """Measure, first casting a half-precision value to the source's type."""
    cast = half_between(got, dtype_of(ref))
    metrics = measure(adapted(got, dtype_of(ref)), ref, limits, precision=max(precision, cast), ranked=ranked)
    if cast and metrics.status == "exact":
        return metrics.failed(Objection.OTHER_DTYPE()) if limits.exact else replace(metrics, status="pass")
    return metrics


def describe_shape(value: Value) -> str:
    if isinstance(value, list | dict):
        return f"{'sequence' if isinstance(value, list) else 'map'} of {len(value)}"
    return "empty" if value is None else format_shape(np.shape(value))


def leaves(got: Value, ref: Value, where: str = "") -> Iterator[tuple[str, Array, Array]]:
    """Pair up the tensors inside two values."""
    if isinstance(ref, dict) and isinstance(got, dict):
        if got.keys() != ref.keys():
            raise _Unlike(f"{where} the keys differ: {sorted(map(str, got.keys() ^ ref.keys()))[:5]}".strip())
        got, ref = (_map_values([side[key] for key in ref]) for side in (got, ref))
    if isinstance(ref, list) and isinstance(got, list) and len(got) == len(ref):
        for position, pair in enumerate(zip(got, ref, strict=True)):
            yield from leaves(*pair, f"{where}[{position}]")
    elif describe_shape(got) != describe_shape(ref):
        raise _Unlike(
            f"{where} it is {describe_shape(got)}, and the source's is {describe_shape(ref)}".strip()
        )
    elif ref is not None:
        got, ref = np.asarray(got), np.asarray(ref)
        if array_dtype(got) != array_dtype(ref):
            ours, theirs = dtype_name(array_dtype(got)), dtype_name(array_dtype(ref))
            raise _Unlike(f"{where} it is {ours}, and the source's is {theirs}".strip())
        yield where, got, ref


def _map_values(values: list[Value]) -> Array:
    """Runtimes hand a map's float32 values over as Python floats."""
    array = np.array(values)
    return array.astype(np.float32) if array.dtype == np.float64 else array


class _Sums:
    def __init__(self, metrics: Metrics, limits: Limits, precision: int) -> None:
        self._metrics, self._limits, self._precision = metrics, limits, precision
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

    def _tolerance(self, ref: Array, dtype: int) -> tuple[float, float]:
        limits = self._limits
        rtol, scaled = max(default_tolerance(kind) for kind in (dtype, self._precision) if kind)
        scaled = scaled if limits.scaled_atol is None else limits.scaled_atol
        magnitude, self._masked_from = scale_of(ref)
        atol = scaled * magnitude if limits.atol is None else limits.atol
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
        norms = np.sqrt(signal) * np.sqrt(energy)
        metrics.cosine = 1.0 if is_clean else float(np.clip(overlap / norms, -1, 1)) if norms else 0.0
        metrics.sqnr_db = math.inf if is_clean else float(10 * np.log10(signal / noise))
        if self.is_float and metrics.mismatches and not self.unequal:
            metrics.passing_atol = _rounded_up(float(self._peaks[2]))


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
    metrics.top1_agreement = 1.0 if is_exact else float(np.mean(got.argmax(-1) == ref.argmax(-1)))


def _objections(metrics: Metrics, limits: Limits, sums: _Sums, is_output: bool) -> Iterator[Reason]:
    """A limit on a metric replaces the default check of each element, but not one that was asked for."""
    if sums.unequal:
        kind = Objection.NOT_FINITE if sums.is_float else Objection.UNEQUAL
        yield kind(count=sums.unequal, elements=metrics.elements)
        return
    if limits.exact:
        yield Objection.INEXACT(error=metrics.max_abs_error or 0)
        return
    gates = [
        ("cosine", metrics.cosine, limits.min_cosine, 1, "--min-cosine"),
        ("SQNR", metrics.sqnr_db, limits.min_sqnr, 1, "--min-sqnr"),
        ("MSE", metrics.mse, limits.max_mse, -1, "--max-mse"),
    ]
    # With a top-1 limit, the outputs answer for the boundaries before them.
    is_gated = limits.min_top1 is not None and (metrics.top1_agreement is not None or not is_output)
    for name, value, limit, sign, flag in gates:
        if limit is not None and value is not None:
            is_gated = True
            if not sign * value >= sign * limit:
                yield Objection.METRIC(metric=name, value=value, flag=flag, limit=limit)
    is_asked = any(limit is not None for limit in (limits.atol, limits.scaled_atol, limits.rtol))
    if metrics.mismatches and (is_asked or not is_gated):
        yield Objection.VALUES(
            count=metrics.mismatches,
            elements=metrics.elements,
            atol=metrics.atol,
            rtol=metrics.rtol,
            worst=metrics.worst_index,
            passing_atol=metrics.passing_atol,
        )
