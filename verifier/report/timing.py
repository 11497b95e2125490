"""Where the time went: by device, by part and by op."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from verifier.results.records import Result

_MOST_SHOWN = 6


class Share(NamedTuple):
    name: str
    seconds: float
    share: float


class Timing(NamedTuple):
    running: float  # one sample through every part
    loading: float
    breakdowns: dict[str, list[Share]]


def seconds_by_op(result: Result) -> Counter[str]:
    return _added(pair for by_op in result.run.get("profile", {}).values() for pair in by_op.items())


def timing(result: Result) -> Timing | None:
    parts = [part for part in result.parts if part.seconds is not None]
    by_part = _added((part.file, part.seconds) for part in parts)
    by_device = _added((part.device, part.seconds) for part in parts)
    loading = _added((part.file, part.load_seconds) for part in parts)
    breakdowns = {
        "Running, by device": _shares(by_device, "devices") if len(by_device) > 1 else [],
        "Running, by part": _shares(by_part, "parts") if len(parts) > 1 else [],
        "Running, by op": _shares(seconds_by_op(result), "ops"),
        "Loading, by part": _shares(loading, "parts") if len(parts) > 1 else [],
    }
    shown = {heading: shares for heading, shares in breakdowns.items() if shares}
    return Timing(sum(by_part.values()), sum(loading.values()), shown) if parts else None


def _added(pairs: Iterable[tuple[str, float | None]]) -> Counter[str]:
    totals: Counter[str] = Counter()
    for name, seconds in pairs:
        totals.update({name: seconds or 0})
    return totals


def _shares(seconds: Counter[str], noun: str) -> list[Share]:
    """List the slowest, and the rest as one, so that the shares add up."""
    ranked: list[tuple[str, float]] = list(seconds.most_common())
    if len(rest := ranked[_MOST_SHOWN - 1 :]) > 1:
        ranked[_MOST_SHOWN - 1 :] = [(f"{len(rest):,} other {noun}", sum(time for _, time in rest))]
    total = sum(seconds.values())
    return [Share(name, time, time / total) for name, time in ranked if total]
