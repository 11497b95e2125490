"""Hold a tensor's figures to its limits, and notice what those limits leave unseen."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from partitioner.common.reasons import Reason
from partitioner.metrics.channels import ChannelGroup
from partitioner.metrics.closeness import coarsest_tolerance
from partitioner.metrics.figures import Metrics, Objection, Unseen
from partitioner.metrics.limits import Limits
from partitioner.model.tensors import is_float
from partitioner.options.declaring import flag_of

GROSS_SQNR = 10  # no conversion that is worth shipping does worse
_LEAST_GAIN_ERROR, _TOP1_GAIN_ERROR = 0.01, 0.1
_SHARE_OF_RANGE = 0.1


@lru_cache(256)
def limits_in_force(limits: Limits, dtype: int, precision: int, is_unranked_output: bool) -> Limits:
    """Fill in the defaults for a tensor, and leave out what does not apply to it.

    Each value is checked if the result has an rtol. `precision` is a coarser dtype that it has been through.
    """
    if limits.exact:
        return Limits(exact=True)
    if not is_float(dtype):
        return Limits(atol=0, rtol=0)
    # With a top-1 limit, the outputs answer for the boundaries before them.
    limits = replace(limits, min_top1=None) if is_unranked_output else limits
    if not limits.has_value_limit and (limits.has_metric or limits.min_top1 is not None):
        return limits
    rtol, scaled = coarsest_tolerance(dtype, precision)
    return Limits(rtol=rtol, scaled_atol=scaled).then(limits)


class Gates(NamedTuple):
    """For a float tensor that differs from the source's, but not in being finite."""

    metrics: Metrics
    limits: Limits
    groups: list[ChannelGroup]
    scaled_atol: float
    is_saturated: bool
    is_output: bool

    def objections(self) -> Iterator[Reason]:
        """A limit on a metric replaces the default check of each value, but not one that was asked for."""
        metrics, limits = self.metrics, self.limits
        missed = [] if self._is_excused else list(self._missed(metrics.cosine, metrics.sqnr_db))
        if limits.max_mse is not None and metrics.mse is not None and not metrics.mse <= limits.max_mse:
            missed.append(
                Objection.METRIC(metric="MSE", value=metrics.mse, flag="--max-mse", limit=limits.max_mse)
            )
        if metrics.mismatches and self._checks_values:
            missed.append(
                Objection.VALUES(
                    count=metrics.mismatches,
                    elements=metrics.elements,
                    atol=metrics.atol,
                    rtol=metrics.rtol,
                    worst=metrics.worst_index,
                )
            )
        yield from missed or list(self._channel_objections())[:1]

    def unseen(self) -> Reason | None:
        """For a tensor that passes."""
        metrics, limits = self.metrics, self.limits
        if metrics.sqnr_db is None or metrics.gain is None:
            return None
        if self._is_excused:
            is_poor = self.is_output and any(self._missed(metrics.cosine, metrics.sqnr_db))
            return (
                Unseen.SATURATED(sqnr=metrics.sqnr_db) if is_poor and metrics.sqnr_db < GROSS_SQNR else None
            )
        for group in self.groups:
            if group.is_flattened and group.is_dead and self.is_output:
                return Unseen.FLATTENED(channels=str(group), peak=group.peak)
        given = [key for key in limits.given() if key != "scaled_atol"]
        if limits.min_sqnr is not None or not given:
            return None
        flag = " or ".join(map(flag_of, given))
        if not self._checks_values and limits.max_mse is None and abs(metrics.gain - 1) > self._gain_error:
            return Unseen.GAIN(gain=metrics.gain, flag=flag)
        if limits.min_cosine is not None or self.is_saturated:
            return None
        if metrics.sqnr_db < GROSS_SQNR and math.isfinite(metrics.sqnr_db):
            return Unseen.ERROR(sqnr=metrics.sqnr_db, where="", flag=flag)
        lost = [group for group in self._living if group.sqnr_db < GROSS_SQNR]
        return Unseen.ERROR(sqnr=lost[0].sqnr_db, where=f" in {lost[0]}", flag=flag) if lost else None

    @property
    def _living(self) -> list[ChannelGroup]:
        return [group for group in self.groups if not group.is_dead]

    @property
    def _checks_values(self) -> bool:
        return self.metrics.limits.rtol is not None

    @property
    def _gain_error(self) -> float:
        """How far the scale may be off before that is worth saying."""
        least = self.limits.min_cosine
        return _TOP1_GAIN_ERROR if least is None else max(_LEAST_GAIN_ERROR, _error_at_cosine(least))

    @property
    def _is_excused(self) -> bool:
        """A saturated tensor has next to no signal, so its error is set against its range instead."""
        limits = self.limits
        allowed = [] if limits.min_sqnr is None else [10 ** (-max(limits.min_sqnr, 0) / 20)]
        allowed += [] if limits.min_cosine is None else [_error_at_cosine(limits.min_cosine)]
        error = self.metrics.max_abs_error or 0
        return self.is_saturated and bool(allowed) and error <= min(allowed) * _SHARE_OF_RANGE

    def _missed(self, cosine: float | None, sqnr_db: float | None) -> Iterator[Reason]:
        for name, value, limit, flag in (
            ("cosine", cosine, self.limits.min_cosine, "--min-cosine"),
            ("SQNR", sqnr_db, self.limits.min_sqnr, "--min-sqnr"),
        ):
            if limit is not None and value is not None and not value >= limit:
                yield Objection.METRIC(metric=name, value=value, flag=flag, limit=limit)

    def _channel_objections(self) -> Iterator[Reason]:
        for group in sorted(self._living, key=lambda group: group.sqnr_db):
            missed = list(self._missed(group.cosine, group.sqnr_db))
            # The default atol follows the tensor's magnitude, which may be that of its large channels.
            allowed = self.scaled_atol * max(1, group.peak) + (self.metrics.rtol or 0) * group.peak
            if self._checks_values and self.limits.atol is None and group.max_error > allowed:
                missed.append(Objection.CHANNEL_VALUES(peak=group.peak, error=group.max_error))
            yield from (Objection.CHANNELS(channels=str(group), objection=reason) for reason in missed)


def _error_at_cosine(cosine: float) -> float:
    """Return the relative error that turns a tensor by this much."""
    return math.sqrt(2 * (1 - cosine))
