"""One tensor's figures for one sample."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, fields
from operator import attrgetter
from typing import Any

from partitioner.metrics.figures import Metrics
from verifier.results.standing import STATUS_RANK, limit_terms, limit_used, severity

CHAINED, ISOLATED, RECORDED = "chained", "isolated", "recorded"

_KEYS = ["sample", "part", "device", "tensor", "role", "mode"]
# The fields of Metrics that are no column of tensors.csv.
_NOT_STORED = (
    "least_atol",
    "gain",
    "objections",
    "unseen",
    "is_own_fault",
    "top1_rows",
    "top1_only",
    "histogram",
    "limits",
)
_ADDED = ["channel_sqnr_db", "limit", "limit_used"]  # these go last, so that no earlier column moves
_MEASURES = [item.name for item in fields(Metrics) if item.name not in (*_NOT_STORED, *_ADDED)]
COLUMNS = [*_KEYS, *_MEASURES, "noise_floor", "reason", *_ADDED, "step"]


@dataclass(slots=True)
class Row:
    """One tensor of one sample. `chained` error builds up along the chain; `isolated` is the part's own."""

    sample: int
    part: str
    device: str
    tensor: str
    role: str  # output, or boundary
    mode: str
    metrics: Metrics
    noise_floor: float | None = None  # the unsplit source's largest error on the same backend
    step: int = 0

    def as_record(self) -> dict[str, Any]:
        return dict(zip(COLUMNS, cells_of(self), strict=True))

    def as_isolated(self) -> Row:
        """For a part that was fed the source's own values, the one run serves in both modes."""
        return self._copy(self.sample, ISOLATED)

    def in_sample(self, sample: int) -> Row:
        return self if sample == self.sample else self._copy(sample, self.mode)

    def _copy(self, sample: int, mode: str) -> Row:
        """This is several times as quick as dataclasses.replace."""
        return Row(
            sample,
            self.part,
            self.device,
            self.tensor,
            self.role,
            mode,
            self.metrics,
            self.noise_floor,
            self.step,
        )

    @property
    def limit(self) -> str:
        return "; ".join(limit_terms(self.metrics))

    @property
    def limit_used(self) -> float:
        return limit_used(self.metrics)

    @property
    def badness(self) -> tuple[int, float, float]:
        """For ordering the rows of different tensors."""
        return STATUS_RANK[self.metrics.status], self.limit_used, self.metrics.tolerance_used


# A row's values, in the order of COLUMNS.
cells_of = attrgetter(*(name if hasattr(Row, name) else f"metrics.{name}" for name in COLUMNS))


def worst_rows(rows: Iterable[Row]) -> list[Row]:
    """Keep the worst sample and step of each part, tensor and mode, in run order."""
    worst: dict[tuple[str, str, str], tuple[tuple[Any, ...], Row]] = {}
    for row in rows:
        key, own = (row.part, row.tensor, row.mode), severity(row.metrics)
        if key not in worst or own > worst[key][0]:
            worst[key] = own, row
    return [row for _, row in worst.values()]
