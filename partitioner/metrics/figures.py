"""The figures of one comparison, and the reasons that go with them."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from partitioner.common.reasons import Kind, Reason
from partitioner.metrics.limits import Limits

HISTOGRAM_DECADES = range(-12, 5)  # bin d holds errors from 10**d up to 10**(d + 1); the ends are open
_NO_LIMITS = Limits()


class Objection(Kind):
    """Why a tensor fails."""

    UNLIKE = "{difference}"
    CONVERTED = "it equals the source's only once it is converted"
    UNEQUAL = "{count:,} of {elements:,} values differ"
    NOT_FINITE = "{count:,} of {elements:,} values differ in being NaN or Inf"
    INEXACT = "not bit-identical, with errors up to {error:.3g}"
    METRIC = "{metric} is {value:.6g}, and {flag} is {limit:.10g}"
    CHANNELS = "{channels} are far smaller than the rest, and there {objection}"
    CHANNEL_VALUES = "values of up to {peak:.3g} are off by up to {error:.3g}"
    PICKS = "in the scores that it picks, {objection}"
    UNJUDGED = "no limit given applies to it, and its SQNR is only {sqnr:.3g} dB"
    UNANSWERED = "{complaint}, and beside a recording no output can answer for what a rule excuses"
    TOP1 = "top-1 agreement over all {over} is {rate:.4g}, and --min-top1 is {limit:g}"
    VALUES = (
        "{count:,} of {elements:,} values are outside atol {atol:.2g} + rtol {rtol:g}, the worst at {worst}"
    )


class Unseen(Kind):
    """What is wrong with a tensor that passes, where its limits do not look."""

    GAIN = "it is {gain:.3g} times as large as the source's, which {flag} does not see; add --min-sqnr"
    ERROR = "its SQNR is only {sqnr:.3g} dB{where}, which {flag} does not see; add --min-sqnr"
    FLATTENED = "{channels} are constant, where the source's reach {peak:.2g}; try real data with --inputs"
    EXCUSED = "{complaint}, which a rule excuses, so only the outputs answer for it"
    SATURATED = "it is saturated, so its SQNR of {sqnr:.3g} dB was excused; try real data with --inputs"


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
    channel_sqnr_db: float | None = None  # the least of any group of channels with a scale of its own
    least_atol: float = 0.0  # that every value is within, whether or not it fails now
    gain: float | None = None  # its size over the source's
    objections: tuple[Reason, ...] = ()
    unseen: Reason | None = None
    is_own_fault: bool = False  # the objections are to the part's run on the source's values, not to this
    top1_rows: int = 0
    top1_only: int | None = None  # the class that the source picks, if it is the same in every row
    histogram: list[int] | None = None
    limits: Limits = _NO_LIMITS  # those that it was held to, with the defaults filled in

    @property
    def reason(self) -> str:
        """The complaint, with the tolerance that this one tensor of this one sample would need."""
        remedy = f"; --atol {self.passing_atol:g} would pass" if self.is_mendable else ""
        return self.complaint + remedy

    @property
    def is_mendable(self) -> bool:
        """It fails, and a larger atol is all that it needs."""
        return self.passing_atol is not None and self.fails_only_by(Objection.VALUES)

    @property
    def complaint(self) -> str:
        words = "; ".join(map(str, self.objections))
        return f"on the source's own values, {words}" if self.is_own_fault else words

    @property
    def least_sqnr_db(self) -> float:
        """Of the whole tensor, or of any group of its channels."""
        return min((db for db in (self.sqnr_db, self.channel_sqnr_db) if db is not None), default=math.inf)

    @property
    def is_beyond_figures(self) -> bool:
        """It differs in shape, in type, in text or in being finite, and no error or SQNR measures that."""
        if not self.objections or self.is_own_fault:
            return False
        kinds = [objection.kind for objection in self.objections]
        is_text = Objection.UNEQUAL in kinds and self.max_abs_error is None
        return is_text or Objection.UNLIKE in kinds or Objection.NOT_FINITE in kinds

    @property
    def worst_error(self) -> float | None:
        """`max_abs_error` covers only the finite values, and may be 0 beside a NaN."""
        return math.inf if self.is_beyond_figures else self.max_abs_error

    def fails_only_by(self, kind: Objection) -> bool:
        return {objection.kind for objection in self.objections} == {kind}

    def failed(self, *objections: Reason) -> Metrics:
        return replace(self, status="fail", objections=objections)

    @property
    def finite(self) -> int:
        return self.elements - self.ref_nan_count - self.ref_inf_count
