"""Where a tensor stands against the limits that it was held to."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from partitioner.metrics.figures import Metrics

STATUS_RANK = {"exact": 0, "pass": 1, "fail": 2}


class _Reading(NamedTuple):
    used: float  # of the error that one limit allows, so over 1 is a miss
    error: float  # by that limit's own figure; larger is worse


def worst_status(*statuses: str) -> str:
    return max(statuses, key=STATUS_RANK.__getitem__, default="exact")


def limit_used(metrics: Metrics) -> float:
    """Return the largest share of any of its limits that the error takes up."""
    if metrics.status == "exact":
        return 0.0
    if metrics.is_beyond_figures or metrics.limits.exact:
        return math.inf
    used = max((reading.used for reading in _readings(metrics)), default=0.0)
    # The verdict also knows of what no figure shows, such as an error that was excused.
    return max(used, 1.0) if metrics.status == "fail" else min(used, 1.0)


def severity(metrics: Metrics) -> tuple[Any, ...]:
    """Order the samples of one tensor: by result, then by the limits that they miss, then by the rest."""
    if metrics.status == "exact":
        return (0,)
    readings = list(_readings(metrics))
    return (
        STATUS_RANK[metrics.status],
        metrics.is_beyond_figures,
        [reading.error if reading.used > 1 else -math.inf for reading in readings],
        [reading.error for reading in readings],
        metrics.tolerance_used,
    )


def _readings(metrics: Metrics) -> Iterator[_Reading]:
    """Go through the limits that apply, the most telling first."""
    limits = metrics.limits
    if limits.min_sqnr is not None:
        for db in (metrics.sqnr_db, metrics.channel_sqnr_db):
            db = math.inf if db is None else db
            yield _Reading(10 ** (min(limits.min_sqnr - db, 6000) / 20), -db)
    if limits.min_cosine is not None:
        turn = 0.0 if metrics.cosine is None else 1 - metrics.cosine
        yield _Reading(math.sqrt(_share(turn, 1 - limits.min_cosine)), turn)
    if limits.max_mse is not None:
        yield _Reading(math.sqrt(_share(metrics.mse or 0, limits.max_mse)), metrics.mse or 0)
    if limits.rtol is not None:
        yield _Reading(metrics.tolerance_used, metrics.tolerance_used)
    if limits.min_top1 is not None and metrics.top1_agreement is not None:
        # The limit is on the rate over all samples, so one sample cannot use it up.
        yield _Reading(0.0, 1 - metrics.top1_agreement)


def _share(error: float, allowed: float) -> float:
    return error / allowed if allowed else math.inf if error else 0.0


def limit_terms(metrics: Metrics, *, scaled: bool = False) -> list[str]:
    """Spell each limit that applied. With `scaled`, an atol that follows the tensor's magnitude says so."""
    limits = metrics.limits
    if limits.exact:
        return ["bit-identical"]
    forms = {
        "SQNR \u2265 {:g} dB": limits.min_sqnr,
        "cosine \u2265 {:.10g}": limits.min_cosine,
        "MSE \u2264 {:g}": limits.max_mse,
    }
    terms = [form.format(limit) for form, limit in forms.items() if limit is not None]
    if limits.rtol is not None:
        terms.append(_each_value(metrics, scaled))
    if limits.min_top1 is not None and metrics.top1_agreement is not None:
        terms.append(f"top-1 \u2265 {limits.min_top1:g}")
    return terms or ["left to the outputs' top-1"]


def _each_value(metrics: Metrics, scaled: bool) -> str:
    limits = metrics.limits
    if limits.atol == limits.rtol == 0:
        return "equal values"
    # The magnitude of a tensor that is identical is never worked out.
    if limits.atol is None and (scaled or metrics.atol is None):
        return f"atol {limits.scaled_atol:g} \u00d7 magnitude, rtol {limits.rtol:g}"
    atol = f"{metrics.atol:.2g}" if limits.atol is None else f"{limits.atol:g}"
    return f"atol {atol}, rtol {limits.rtol:g}"
