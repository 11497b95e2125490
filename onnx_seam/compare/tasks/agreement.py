"""A task's figure over all samples: updated sample by sample, merged across workers, and only then read."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from functools import reduce
from typing import NamedTuple

from onnx_seam.compare.tasks.base import Counts, ModelTask, Score, View, added
from onnx_seam.compare.tasks.labels import Classification

_GROUPS = 64  # of samples, between which the figure's spread is measured; it keeps memory flat
_MAX_WORST = 6


class WorstSample(NamedTuple):
    """A sample on which the two sides disagree."""

    agreement: float
    sample: int
    step: int | None
    counts: Counts
    view: View | None
    file: str | None = None


@dataclass
class Agreement:
    """How far the parts agree with the source on one task."""

    task: ModelTask
    limit: float | None  # with none it is only reported
    is_top1_limit: bool = False  # it was asked for by --min-top1
    worst: list[WorstSample] = field(default_factory=list)
    _groups: dict[int, Counts] = field(default_factory=dict)
    _disagreeing: set[int] = field(default_factory=set)
    _share_seen: float = 1

    def update(self, sample: int, step: int | None, score: Score) -> None:
        """Count one sample, or one step of it."""
        own, counts = self.task.agreement(score.counts), score.counts
        self._groups[sample % _GROUPS] = added(self._groups.get(sample % _GROUPS, {}), counts)
        if own is not None and own < 1:
            self._keep_worst([WorstSample(own, sample, step, counts, score.view)])
            self._disagreeing.update([sample] if self.counts_against(own) else ())

    def merge(self, other: Agreement) -> None:
        """Count the samples that another worker saw."""
        for key, counts in other._groups.items():
            self._groups[key] = added(self._groups.get(key, {}), counts)
        self._keep_worst(other.worst)
        self._disagreeing |= other._disagreeing

    def assume_agreement(self, seen: int, total: int) -> None:
        """Extend it from the samples that were `seen` to a `total`, as if all the others agreed."""
        self._share_seen = seen / total

    def counts_against(self, own: float) -> bool:
        """Tell whether a sample with this figure of its own is one that a missed limit is due to."""
        return own < (1 if self.task.is_discrete else self.limit or 0)

    @property
    def disagreeing_samples(self) -> set[int]:
        # A mean over classes can miss its limit though no sample's own does.
        return self._disagreeing or {each.sample for each in self.worst[:1]}

    @property
    def counts(self) -> Counts:
        return reduce(added, (self._groups[key] for key in sorted(self._groups)), {})

    @property
    def value(self) -> float | None:
        """The figure so far, or None if nothing has been counted."""
        value = self.task.agreement(self.counts)
        return value if value is None or self._share_seen == 1 else 1 - (1 - value) * self._share_seen

    @property
    def is_missed(self) -> bool:
        return self.limit is not None and (value := self.value) is not None and value < self.limit

    @property
    def standard_error(self) -> float | None:
        """How much the figure would vary between sets of as many samples, by the jackknife."""
        total = self.counts
        left_out = (self.task.agreement(added(total, each, -1)) for _, each in sorted(self._groups.items()))
        values = [value for value in left_out if value is not None]
        if len(values) < 2:
            return None
        mean = math.fsum(values) / len(values)
        return math.sqrt((len(values) - 1) / len(values) * math.fsum((value - mean) ** 2 for value in values))

    def lack_of_evidence(self, *, has_real_inputs: bool) -> str | None:
        """Say what the source did, if that leaves agreement with it meaningless."""
        task, counts = self.task, self.counts
        # Real data may well be of one class.
        picked = task.only_class(counts) if isinstance(task, Classification) and not has_real_inputs else None
        return task.lack_of_evidence(counts) if picked is None else f"picks class {picked} every time"

    def _keep_worst(self, more: list[WorstSample]) -> None:
        self.worst = sorted(
            [*self.worst, *more], key=lambda each: (each.agreement, each.sample, each.step or 0)
        )[:_MAX_WORST]
