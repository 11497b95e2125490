"""The figures of one tensor's comparison, the ways in which it can fail, and how near its limits it is."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from onnx_seam.compare.thresholds import TOP1_NOMINAL_DB, UNMEASURED_FAILURE_RATIO
from onnx_seam.compare.tolerances import Limits
from onnx_seam.util.messages import Kind, Message

HISTOGRAM_DECADES = range(-12, 5)  # bin d holds errors from 10**d up to 10**(d + 1); the ends are open
_NO_LIMITS = Limits()
MAX_ERROR_RATIO = 1e12  # that of a result which is not finite, or which cannot be had
STATUS_RANK = {"exact": 0, "pass": 1, "fail": 2}


class Violation(Kind):
    """Why a tensor fails."""

    TYPE_MISMATCH = "{difference}"
    BESIDE_THE_TASK = "in the channels that the task does not read, {explanation}"
    CONVERTED = "it equals the source's only once it is converted"
    UNEQUAL = "{count:,} of {elements:,} values differ"
    NOT_FINITE = "{count:,} of {elements:,} values differ in being NaN or Inf"
    INEXACT = "not bit-identical, with errors up to {error:.3g}"
    METRIC = "{metric} is {value:.6g}, and its limit ({flag}) is {limit:.10g}"
    CHANNELS = "{channels} are far smaller than the rest, and there {violation}"
    CHANNEL_VALUES = "values of up to {peak:.3g} are off by up to {error:.3g}"
    PICKS = "in the scores that it picks, {violation}"
    WORSE = "its SQNR is {sqnr:.3g} dB, and with the same rounding it was {before:.3g} dB"
    TOP1 = "top-1 agreement over all {over} is {rate:.4g}, and --min-top1 is {limit:g}"
    AGREEMENT = "{kind} agreement over all {over} is {rate:.4g}, and --min-agreement is {limit:g}"
    VALUES = (
        "{count:,} of {elements:,} values are outside atol {atol:.2g} + rtol {rtol:g}, the worst at {worst}"
    )


class UncheckedDifference(Kind):
    """What is wrong with a tensor that passes, where its limits do not look."""

    GAIN = "it is {gain:.3g} times as large as the source's, which {flag} does not see; add --min-sqnr"
    ERROR = "its SQNR is only {sqnr:.3g} dB{where}, which {flag} does not see; add --min-sqnr"
    FLATTENED = "{channels} are constant, where the source's reach {peak:.2g}; try real data with --inputs"
    EXCUSED = "{explanation}, which a rule excuses, so only the outputs decide"
    LEFT_TO_OUTPUTS = "{explanation}, but that limit is for the outputs, which meet it"
    SATURATED = "it is saturated, so its SQNR of {sqnr:.3g} dB was excused; try real data with --inputs"


@dataclass(slots=True)
class TensorMetrics:
    """How one value differs from the reference's, and whether that is within its limits.

    Errors cover the places where both sides are finite; elsewhere the two must simply agree.
    """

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
    channel_sqnr_db: float | None = None  # the least of any group of channels with a scale of its own
    top1_agreement: float | None = None
    agreement: float | None = None  # on its task, in this sample
    worst_index: str = ""
    nan_count: int = 0
    inf_count: int = 0
    ref_nan_count: int = 0
    ref_inf_count: int = 0
    atol: float | None = None
    rtol: float | None = None
    tolerance_used: float = 0.0  # the worst error over its tolerance
    passing_atol: float | None = None  # with the same rtol
    least_atol: float = 0.0  # that every value is within, whether or not it fails now
    gain: float | None = None  # its size over the source's
    violations: tuple[Message, ...] = ()
    unchecked: Message | None = None
    is_own_fault: bool = False  # the violations are those of the part's isolated run
    top1_rows: int = 0
    top1_only: int | None = None  # the class that the source picks, if it is the same in every row
    task_db: float | None = None  # the SQNR of the values that its task's decisions rest on
    min_agreement: float | None = None  # if its task decides
    histogram: list[int] | None = None
    limits: Limits = _NO_LIMITS  # those that it was held to, with the defaults filled in

    @property
    def reason(self) -> str:
        """Why it fails, with the tolerance that it would need; or why it passes, if that is in doubt."""
        remedy = f"; --atol {self.passing_atol:g} would pass" if self.passes_with_larger_atol else ""
        return self.explanation + remedy if self.violations else str(self.unchecked or "")

    @property
    def passes_with_larger_atol(self) -> bool:
        """It fails, and a larger atol is all that it needs."""
        return self.passing_atol is not None and self.fails_only_by(Violation.VALUES)

    @property
    def explanation(self) -> str:
        """Its violations in one sentence."""
        words = "; ".join(map(str, self.violations))
        return f"on the source's own values, {words}" if self.is_own_fault else words

    @property
    def min_group_sqnr_db(self) -> float:
        """The lowest SQNR of the whole tensor or any group of its channels."""
        return min((db for db in (self.sqnr_db, self.channel_sqnr_db) if db is not None), default=math.inf)

    @property
    def is_incomparable(self) -> bool:
        """It differs in shape, in type, in text or in being finite, and no error or SQNR measures that."""
        if not self.violations or self.is_own_fault:
            return False
        kinds = [violation.kind for violation in self.violations]
        is_text = Violation.UNEQUAL in kinds and self.max_abs_error is None
        return is_text or Violation.TYPE_MISMATCH in kinds or Violation.NOT_FINITE in kinds

    @property
    def ranking_sqnr_db(self) -> float:
        """`min_group_sqnr_db`, or minus infinity if no SQNR measures the difference."""
        return -math.inf if self.is_incomparable else self.min_group_sqnr_db

    @property
    def blame_db(self) -> float:
        """The figure that layers' effects are set against: its task's, if it has one."""
        return self.ranking_sqnr_db if self.task_db is None else self.task_db

    @property
    def picks_otherwise(self) -> bool:
        """Whether some decision differs: one of its task's, or else a top class."""
        return (self.top1_agreement if self.task_db is None else self.agreement) not in (None, 1)

    @property
    def worst_error(self) -> float | None:
        """The largest error, which is infinite beside a wrong NaN or shape, as `max_abs_error` is not."""
        return math.inf if self.is_incomparable else self.max_abs_error

    def fails_only_by(self, kind: Violation) -> bool:
        return {violation.kind for violation in self.violations} == {kind}

    def failed(self, *violations: Message) -> TensorMetrics:
        """Return a copy that fails with these violations."""
        return replace(self, status="fail", violations=violations)

    def excused(self, why: UncheckedDifference) -> TensorMetrics:
        """Return a copy that passes, and keeps its violations as an unchecked difference."""
        excuse = why(explanation=self.explanation, sqnr=self.ranking_sqnr_db)
        return replace(
            self, status="pass", violations=(), unchecked=excuse, is_own_fault=False, histogram=None
        )

    @property
    def finite_count(self) -> int:
        """How many of the reference's values are finite."""
        return self.elements - self.ref_nan_count - self.ref_inf_count


class _LimitUsage(NamedTuple):
    """A tensor's error by one of its limits. `limit_used`, `error_ratio` and `severity` all build on it."""

    used: float  # the share of the error that the limit allows, so over 1 is a miss
    error: float  # by that limit's own figure; larger is worse


def worst_status(*statuses: str) -> str:
    return max(statuses, key=STATUS_RANK.__getitem__, default="exact")


def limit_used(metrics: TensorMetrics) -> float:
    """Return the largest share of any of its limits that the error takes up, whatever the verdict."""
    if metrics.status == "exact":
        return 0.0
    if metrics.is_incomparable or metrics.limits.exact:
        return math.inf
    return max((usage.used for usage in _limit_usages(metrics)), default=0.0)


def error_ratio(metrics: TensorMetrics) -> float:
    """Return the error's power divided by what the limits allow; above 1 is a failure.

    At 37 dB under a limit of 40 dB it is 2. The ratios of independent layers roughly add up, which the
    accuracy search relies on.
    """
    ratio, least_top1 = noise_ratio(metrics), metrics.limits.min_top1
    if metrics.min_agreement is not None and not metrics.violations:
        return _as_judged(
            ratio, is_missed=(1 if metrics.agreement is None else metrics.agreement) < metrics.min_agreement
        )
    misses_top1 = metrics.top1_agreement is not None and metrics.top1_agreement < (least_top1 or 0)
    return _as_judged(ratio, is_missed=metrics.status == "fail" or misses_top1)


def noise_ratio(metrics: TensorMetrics) -> float:
    """Return the error ratio by the figures alone, whatever the verdict. It has no jump at the limit."""
    if metrics.status == "exact":
        return 0
    if metrics.is_incomparable:
        return MAX_ERROR_RATIO
    if metrics.min_agreement is not None and not metrics.violations:
        return task_noise_ratio(metrics.blame_db, metrics.min_agreement)
    ratios = [min(usage.used, MAX_ERROR_RATIO) ** 2 for usage in _limit_usages(metrics)]
    if metrics.limits.min_top1 is not None:
        ratios.append(10 ** min((TOP1_NOMINAL_DB - metrics.min_group_sqnr_db) / 10, 30))
    ratio = min(max(ratios, default=0), MAX_ERROR_RATIO)
    return ratio if ratio > 1 or metrics.status != "fail" else UNMEASURED_FAILURE_RATIO


def task_noise_ratio(task_db: float, limit: float) -> float:
    """Return the noise in the values that a task rests on, divided by what its limit allows.

    A cosine of `limit` allows noise of twice what it lacks of 1. Other tasks allow no definite noise, but
    about as much.
    """
    return min(10 ** min(-task_db / 10, 30) / (2 * max(1 - limit, 1e-6)), MAX_ERROR_RATIO)


def agreement_ratio(agreement: float | None, task_db: float, limit: float) -> float:
    """Return the error ratio of one sample on a task."""
    return _as_judged(task_noise_ratio(task_db, limit), is_missed=agreement is not None and agreement < limit)


def _as_judged(ratio: float, *, is_missed: bool) -> float:
    """Bring a ratio to the side of 1 that the verdict is on."""
    return (ratio if ratio > 1 else UNMEASURED_FAILURE_RATIO) if is_missed else min(ratio, 1)


def severity(metrics: TensorMetrics) -> tuple[Any, ...]:
    """Order the samples of one tensor: by result, then by the limits that they miss, then by the rest."""
    if metrics.status == "exact":
        return (0,)
    usages = list(_limit_usages(metrics))
    return (
        STATUS_RANK[metrics.status],
        metrics.is_incomparable,
        [usage.error if usage.used > 1 else -math.inf for usage in usages],
        [usage.error for usage in usages],
        metrics.tolerance_used,
    )


def _limit_usages(metrics: TensorMetrics) -> Iterator[_LimitUsage]:
    """Yield the error by each limit that applies, the most informative first."""
    limits = metrics.limits
    if limits.min_sqnr is not None:
        for db in (metrics.sqnr_db, metrics.channel_sqnr_db):
            db = math.inf if db is None else db
            yield _LimitUsage(10 ** (min(limits.min_sqnr - db, 6000) / 20), -db)
    if limits.min_cosine is not None:
        distance = 0.0 if metrics.cosine is None else 1 - metrics.cosine
        yield _LimitUsage(math.sqrt(_share(distance, 1 - limits.min_cosine)), distance)
    if limits.max_mse is not None:
        yield _LimitUsage(math.sqrt(_share(metrics.mse or 0, limits.max_mse)), metrics.mse or 0)
    if limits.rtol is not None:
        yield _LimitUsage(metrics.tolerance_used, metrics.tolerance_used)
    if limits.min_top1 is not None and metrics.top1_agreement is not None:
        # The limit is on the rate over all samples, so one sample cannot use it up.
        yield _LimitUsage(0.0, 1 - metrics.top1_agreement)
    if metrics.min_agreement is not None:
        yield _LimitUsage(0.0, 0 if metrics.agreement is None else 1 - metrics.agreement)


def _share(error: float, allowed: float) -> float:
    return error / allowed if allowed else math.inf if error else 0.0


def limit_terms(metrics: TensorMetrics, *, scaled: bool = False) -> list[str]:
    """Spell each limit that applied. With `scaled`, an atol that follows the tensor's magnitude says so."""
    limits = metrics.limits
    if limits.exact:
        return ["bit-identical"]
    templates = {
        "SQNR \u2265 {:g} dB": limits.min_sqnr,
        "cosine \u2265 {:.10g}": limits.min_cosine,
        "MSE \u2264 {:g}": limits.max_mse,
    }
    terms = [template.format(limit) for template, limit in templates.items() if limit is not None]
    if limits.rtol is not None:
        terms.append(_elementwise_term(metrics, scaled))
    if limits.min_top1 is not None and metrics.top1_agreement is not None:
        terms.append(f"top-1 \u2265 {limits.min_top1:g}")
    terms += [] if metrics.min_agreement is None else [f"agreement \u2265 {metrics.min_agreement:g}"]
    return terms or ["left to the outputs' top-1"]


def _elementwise_term(metrics: TensorMetrics, scaled: bool) -> str:
    """Spell the tolerance that each value was held to."""
    limits = metrics.limits
    if limits.atol == limits.rtol == 0:
        return "equal values"
    # The magnitude of a tensor that is identical is never worked out.
    if limits.atol is None and (scaled or metrics.atol is None):
        return f"atol {limits.scaled_atol:g} \u00d7 magnitude, rtol {limits.rtol:g}"
    atol = f"{metrics.atol:.2g}" if limits.atol is None else f"{limits.atol:g}"
    return f"atol {atol}, rtol {limits.rtol:g}"
