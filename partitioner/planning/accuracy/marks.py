"""How far a chain's tensors are from their limits.

A Mark is for one tensor, a Sheet for one sample, and a Grade for several samples. Each has a *burden*: the
error as a multiple of what the limit allows. At 37 dB, under a limit of 40 dB, it is 2.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from partitioner.metrics.figures import Metrics, Objection
from partitioner.metrics.limits import Limits

RUINED = 1e12  # the burden of a result that is not finite, or that cannot be had
_TOP1_NOISE = 0.1  # a top-1 limit allows no definite noise, so burdens are counted in this much
_LEAST_ALLOWED = 1e-15


class Mark(NamedTuple):
    metrics: Metrics
    limits: Limits

    @property
    def has_failed(self) -> bool:
        return self.metrics.status == "fail"

    @property
    def misses(self) -> int:
        """The rows in which another class wins."""
        agreement = self.metrics.top1_agreement
        return 0 if agreement is None else round((1 - agreement) * self.metrics.top1_rows)

    @property
    def burden(self) -> float:
        """The error's power over what the limits allow. It is over 1 for a failure, and roughly adds up."""
        metrics = self.metrics
        if metrics.status == "exact":
            return 0
        if any(why.kind in (Objection.NOT_FINITE, Objection.UNLIKE) for why in metrics.objections):
            return RUINED
        ratio = min(max(self._ratios(), default=0), RUINED)
        if self.has_failed or (self.misses and (metrics.top1_agreement or 0) < (self.limits.min_top1 or 0)):
            return ratio if ratio > 1 else 2
        return min(ratio, 1)

    def _ratios(self) -> Iterator[float]:
        metrics, limits = self.metrics, self.limits
        noise = 10 ** min(-metrics.least_sqnr_db / 10, 30)
        pairs = [
            (noise, None if limits.min_sqnr is None else 10 ** min(-limits.min_sqnr / 10, 30)),
            (
                1 - (1 if metrics.cosine is None else metrics.cosine),
                None if limits.min_cosine is None else 1 - limits.min_cosine,
            ),
            (metrics.mse or 0, limits.max_mse),
            (noise, None if limits.min_top1 is None else _TOP1_NOISE),
        ]
        yield from (error / max(allowed, _LEAST_ALLOWED) for error, allowed in pairs if allowed is not None)
        if limits.has_value_limit or not (limits.has_metric or limits.min_top1 is not None):
            yield min(metrics.tolerance_used, RUINED) ** 2


@dataclass
class Sheet:
    """One sample's marks, by tensor."""

    outputs: dict[str, Mark] = field(default_factory=dict)
    boundaries: list[tuple[str, Mark]] = field(default_factory=list)
    accident: str | None = None  # why the chain did not run
    feared: float = 0  # a burden over 1 that another run may well have, although this one passed

    @property
    def burden(self) -> float:
        return (
            RUINED if self.accident else max([self.feared, *(mark.burden for mark in self.outputs.values())])
        )


@dataclass(frozen=True)
class Grade:
    """The sheets of some samples, by number, out of `total`. The others are taken to pick the right class."""

    sheets: dict[int, Sheet]
    total: int
    is_optimised: bool = False  # the devices' parts were loaded as an application does by default

    @property
    def failing(self) -> list[int]:
        """The samples that miss a limit, the worst first."""
        poor = {
            name
            for name, rate in self._top1_rates(self.total)
            if rate < (self._marks(name)[0].limits.min_top1 or 0)
        }
        numbers = (
            number
            for number, sheet in self.sheets.items()
            if sheet.accident
            or sheet.feared
            or any(mark.has_failed or (name in poor and mark.misses) for name, mark in sheet.outputs.items())
        )
        return sorted(numbers, key=lambda number: -self.sheets[number].burden)

    @property
    def burden(self) -> float:
        return max(sheet.burden for sheet in self.sheets.values())

    @property
    def complaint(self) -> str:
        sheet = self.sheets[self.failing[0]]
        if sheet.feared:
            return "that is too close, since it varies with the last bits of the CPU's results"
        failed = (
            f"in {name!r}, {mark.metrics.complaint}"
            for name, mark in sheet.outputs.items()
            if mark.has_failed
        )
        return sheet.accident or next(failed, "another class wins more often than --min-top1 allows")

    def __str__(self) -> str:
        """The worst figures of any output."""
        if any(sheet.accident for sheet in self.sheets.values()):
            return "a failed run"
        marks = [mark for sheet in self.sheets.values() for mark in sheet.outputs.values()]
        if all(mark.metrics.status == "exact" for mark in marks):
            return "exact"
        objections = {why.kind for mark in marks for why in mark.metrics.objections}
        figures = ["NaN or Inf"] if Objection.NOT_FINITE in objections else []
        figures += ["unequal integers"] if Objection.UNEQUAL in objections else []
        figures += ["another shape"] if Objection.UNLIKE in objections else []
        if (sqnr := min(mark.metrics.least_sqnr_db for mark in marks)) < math.inf:
            figures.append(f"{sqnr:z.1f} dB")
        cosines = [
            m.metrics.cosine
            for m in marks
            if m.limits.min_cosine is not None and m.metrics.cosine is not None
        ]
        figures += [f"cosine {min(cosines):.6f}"] if cosines else []
        rates = [rate for _, rate in self._top1_rates(len(self.sheets))]
        figures += [f"top-1 agreement {min(rates):.3g}"] if rates else []
        return ", ".join(figures) or ("not comparable" if objections else "within its limits")

    def _marks(self, name: str) -> list[Mark]:
        return [sheet.outputs[name] for sheet in self.sheets.values() if name in sheet.outputs]

    def _top1_rates(self, samples: int) -> Iterator[tuple[str, float]]:
        for name in dict.fromkeys(name for sheet in self.sheets.values() for name in sheet.outputs):
            marks = self._marks(name)
            rows = sum(mark.metrics.top1_rows for mark in marks) * samples / len(marks)
            if rows and marks[0].limits.min_top1 is not None:
                yield name, (rows - sum(mark.misses for mark in marks)) / rows
