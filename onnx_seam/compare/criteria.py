"""Hold a tensor's figures to its limits, and notice what those limits leave unseen."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from onnx_seam.compare.channels import ChannelGroup
from onnx_seam.compare.metrics import TensorMetrics, Unchecked, Violation
from onnx_seam.compare.thresholds import (
    GROSS_ERROR_DB,
    NOTABLE_GAIN_ERROR,
    NOTABLE_GAIN_ERROR_FOR_TOP1,
    SATURATED_SHARE_OF_RANGE,
)
from onnx_seam.compare.tolerances import Limits
from onnx_seam.util.messages import Message
from onnx_seam.util.options import flag_name


class Criteria(NamedTuple):
    """For a float tensor that differs from the source's, but not in being finite."""

    metrics: TensorMetrics
    limits: Limits
    groups: list[ChannelGroup]
    scaled_atol: float
    is_saturated: bool
    is_output: bool

    def violations(self) -> Iterator[Message]:
        """A limit on a metric replaces the default check of each value, but not one that was asked for."""
        metrics, limits = self.metrics, self.limits
        missed = [] if self._is_excused else list(self._missed(metrics.cosine, metrics.sqnr_db))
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
        yield from missed or list(self._channel_objections())[:1]

    def unchecked(self) -> Message | None:
        """For a tensor that passes."""
        metrics, limits = self.metrics, self.limits
        if metrics.sqnr_db is None or metrics.gain is None:
            return None
        if self._is_excused:
            is_poor = self.is_output and any(self._missed(metrics.cosine, metrics.sqnr_db))
            return (
                Unchecked.SATURATED(sqnr=metrics.sqnr_db)
                if is_poor and metrics.sqnr_db < GROSS_ERROR_DB
                else None
            )
        for group in self.groups:
            if group.is_flattened and group.is_dead and self.is_output:
                return Unchecked.FLATTENED(channels=str(group), peak=group.peak)
        given = [key for key in limits.given() if key != "scaled_atol"]
        if limits.min_sqnr is not None or not given:
            return None
        flag = " or ".join(map(flag_name, given))
        if not self._checks_values and limits.max_mse is None and abs(metrics.gain - 1) > self._gain_error:
            return Unchecked.GAIN(gain=metrics.gain, flag=flag)
        if limits.min_cosine is not None or self.is_saturated:
            return None
        if metrics.sqnr_db < GROSS_ERROR_DB and math.isfinite(metrics.sqnr_db):
            return Unchecked.ERROR(sqnr=metrics.sqnr_db, where="", flag=flag)
        lost = [group for group in self._living if group.sqnr_db < GROSS_ERROR_DB]
        return Unchecked.ERROR(sqnr=lost[0].sqnr_db, where=f" in {lost[0]}", flag=flag) if lost else None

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
        return (
            NOTABLE_GAIN_ERROR_FOR_TOP1 if least is None else max(NOTABLE_GAIN_ERROR, _error_at_cosine(least))
        )

    @property
    def _is_excused(self) -> bool:
        """A saturated tensor has next to no signal, so its error is set against its range instead."""
        limits = self.limits
        allowed = [] if limits.min_sqnr is None else [10 ** (-max(limits.min_sqnr, 0) / 20)]
        allowed += [] if limits.min_cosine is None else [_error_at_cosine(limits.min_cosine)]
        error = self.metrics.max_abs_error or 0
        return self.is_saturated and bool(allowed) and error <= min(allowed) * SATURATED_SHARE_OF_RANGE

    def _missed(self, cosine: float | None, sqnr_db: float | None) -> Iterator[Message]:
        for name, value, limit, flag in (
            ("cosine", cosine, self.limits.min_cosine, "--min-cosine"),
            ("SQNR", sqnr_db, self.limits.min_sqnr, "--min-sqnr"),
        ):
            if limit is not None and value is not None and not value >= limit:
                yield Violation.METRIC(metric=name, value=value, flag=flag, limit=limit)

    def _channel_objections(self) -> Iterator[Message]:
        for group in sorted(self._living, key=lambda group: group.sqnr_db):
            missed = list(self._missed(group.cosine, group.sqnr_db))
            # The default atol follows the tensor's magnitude, which may be that of its large channels.
            allowed = self.scaled_atol * max(1, group.peak) + (self.metrics.rtol or 0) * group.peak
            if self._checks_values and self.limits.atol is None and group.max_error > allowed:
                missed.append(Violation.CHANNEL_VALUES(peak=group.peak, error=group.max_error))
            yield from (Violation.CHANNELS(channels=str(group), violation=reason) for reason in missed)


def _error_at_cosine(cosine: float) -> float:
    """Return the relative error that turns a tensor by this much."""
    return math.sqrt(2 * (1 - cosine))
