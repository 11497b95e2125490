"""What `evaluate()` returns: the results of any number of samples, and the verdict on them."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import ClassVar, NamedTuple, Protocol, Self

from onnx_seam.chain.parts import Finding
from onnx_seam.compare.metrics import Violation, worst_status
from onnx_seam.compare.results import ISOLATED, ResultTable, TensorResult
from onnx_seam.compare.tolerances import Tolerances
from onnx_seam.util.messages import Diagnostics, Message


class DatasetMetric(Protocol):
    """A figure over all samples: updated sample by sample, merged across workers, and only then read."""

    name: ClassVar[str]
    disagreeing_samples: set[int]

    def update(self, result: TensorResult) -> None:
        """Count one sample's result."""

    def merge(self, other: Self) -> None:
        """Count the samples that another worker saw."""

    def assume_agreement(self, seen: int, total: int) -> None:
        """Extend it from the samples that were `seen` to a `total`, as if all the others agreed."""

    @property
    def value(self) -> float:
        """The figure so far. Higher is better."""

    @property
    def is_missed(self) -> bool:
        """Whether the figure is under its limit."""

    def violation(self, result: TensorResult, over: str) -> Message | None:
        """Return what to show in a sample's result once the limit is missed, if that sample contributed."""


@dataclass
class Top1Agreement:
    """The share of rows in which both sides pick the same class."""

    name: ClassVar[str] = "top-1 agreement"
    limit: float
    misses: int = 0
    rows: float = 0
    disagreeing_samples: set[int] = field(default_factory=set)

    def update(self, result: TensorResult) -> None:
        rate, rows = result.metrics.top1_agreement or 0, result.metrics.top1_rows
        self.misses += rows - round(rate * rows)
        self.rows += rows
        self.disagreeing_samples.update([result.sample] if rate < 1 else ())

    def merge(self, other: Self) -> None:
        self.misses += other.misses
        self.rows += other.rows
        self.disagreeing_samples |= other.disagreeing_samples

    def assume_agreement(self, seen: int, total: int) -> None:
        self.rows = self.rows * total / seen

    @property
    def value(self) -> float:
        return (self.rows - self.misses) / self.rows

    @property
    def is_missed(self) -> bool:
        return self.value < self.limit

    def violation(self, result: TensorResult, over: str) -> Message | None:
        if result.metrics.top1_agreement in (None, 1):
            return None
        return Violation.TOP1(over=over, rate=self.value, limit=self.limit)


def _dataset_metrics(row: TensorResult, tolerances: Tolerances) -> Iterator[DatasetMetric]:
    """Yield an empty instance of each metric that has a limit on this tensor."""
    if row.metrics.top1_agreement is not None:
        limit = tolerances.of(row.tensor, row.part, row.device).min_top1
        yield from () if limit is None else [Top1Agreement(limit)]


class MetricKey(NamedTuple):
    """A dataset metric's name, the tensor that it is about, and the run that gave that tensor."""

    name: str
    part: str
    tensor: str
    mode: str


@dataclass(frozen=True, order=True)
class TokenMiss:
    """A step at which the parts' most likely token is not the source's."""

    step: int
    sample: int
    source_token: int
    parts_token: int


@dataclass
class Evaluation:
    """How a candidate compared with its reference. It holds no tensors, so a worker can send it back."""

    samples: int = 0
    rows: ResultTable = field(default_factory=ResultTable)
    metrics: dict[MetricKey, DatasetMetric] = field(default_factory=dict)
    problems: dict[tuple[str, str], Finding] = field(default_factory=dict)  # by part and tensor
    own_problem: Finding | None = None  # one that a part has even on the reference's values
    backend_problem: Finding | None = None  # one that a part does not have on the reference's backend
    overflow: Finding | None = None  # the first in the chain
    first_miss: TokenMiss | None = None
    seconds: Counter[str] = field(default_factory=Counter)  # by part, over all its `runs`
    runs: Counter[str] = field(default_factory=Counter)
    load_seconds: dict[str, float] = field(default_factory=dict)  # the longest wait for each part
    left_to_the_cpu: set[str] = field(default_factory=set)  # the parts of which their provider took no node
    unfollowed: set[str] = field(default_factory=set)  # inexact boundaries whose error could reach no output
    diagnostics: Diagnostics = field(default_factory=Diagnostics)
    _status: str = "exact"
    _failed: set[int] = field(default_factory=set)

    @property
    def verdict(self) -> str:
        """Whether the two agree: exact, pass or fail."""
        return "fail" if any(self._missed_metrics()) else self.status

    @property
    def passed(self) -> bool:
        return self.verdict != "fail"

    @property
    def status(self) -> str:
        """The verdict so far, without the metrics that more samples could still bring within their limits."""
        return "fail" if self.problems or self.overflow else self._status

    @property
    def fails_only_by_overflow(self) -> bool:
        """Whether a node overflowed float16, though every tensor is within its limits."""
        is_within = self._status != "fail" and not self.problems and not any(self._missed_metrics())
        return self.overflow is not None and is_within

    @property
    def failing_samples(self) -> set[int]:
        return self._failed.union(*(metric.disagreeing_samples for metric in self._missed_metrics()))

    @property
    def deciding_rows(self) -> Iterator[TensorResult]:
        """The rows behind the verdict. An isolated one counts only by failing its chained row."""
        return (row for row in self.rows if row.mode != ISOLATED)

    @property
    def failing_rows(self) -> Iterator[TensorResult]:
        rows = self.deciding_rows if self._status == "fail" else ()
        return (row for row in rows if row.metrics.status == "fail")

    @property
    def failing_tensors(self) -> list[str]:
        return list(dict.fromkeys(row.tensor for row in self.failing_rows))

    def add_sample(
        self, number: int, rows: list[TensorResult], problems: list[Finding], tolerances: Tolerances
    ) -> None:
        """Take the results of one sample, or of one step of a loop."""
        self.samples += 1
        self.rows.add(rows)
        self.add_problems(problems)
        status = worst_status(*(row.metrics.status for row in rows if row.mode != ISOLATED))
        self._status = worst_status(self._status, status)
        self._failed.update([number] if problems or status == "fail" else ())
        for row in rows:
            for empty in _dataset_metrics(row, tolerances):
                key = MetricKey(empty.name, row.part, row.tensor, row.mode)
                self.metrics.setdefault(key, empty).update(row)

    def add_problems(self, problems: Iterable[Finding]) -> None:
        for problem in problems:
            self.problems.setdefault((problem.part, problem.tensor), problem)

    def merge(self, other: Evaluation) -> None:
        """Add the results of later samples, which may have been evaluated anywhere."""
        self.samples += other.samples
        self.rows.extend(other.rows)
        for key, metric in other.metrics.items():
            if key in self.metrics:
                self.metrics[key].merge(metric)
            else:
                self.metrics[key] = copy.deepcopy(metric)  # or later merges would change `other` too
        self.add_problems(other.problems.values())
        self.own_problem = self.own_problem or other.own_problem
        self.backend_problem = self.backend_problem or other.backend_problem
        self.overflow = self.overflow or other.overflow
        self.first_miss = min(filter(None, (self.first_miss, other.first_miss)), default=None)
        self.seconds.update(other.seconds)
        self.runs.update(other.runs)
        for file, seconds in other.load_seconds.items():
            self.load_seconds[file] = max(seconds, self.load_seconds.get(file, 0))
        self.left_to_the_cpu |= other.left_to_the_cpu
        self.unfollowed |= other.unfollowed
        self.diagnostics.merge(other.diagnostics)
        self._status = worst_status(self._status, other._status)
        self._failed |= other._failed

    def fail_rows_of_missed_metrics(self, over: str = "samples") -> None:
        """Once all samples are in, show each missed metric in the rows that it was missed by."""
        missed = {key: metric for key, metric in self.metrics.items() if metric.is_missed}
        names = dict.fromkeys(key.name for key in missed)

        def with_violation(row: TensorResult) -> TensorResult:
            for name in names:
                metric, own = missed.get(MetricKey(name, row.part, row.tensor, row.mode)), row.metrics
                violation = metric.violation(row, over) if metric else None
                if violation and all(shown.kind is not violation.kind for shown in own.violations):
                    row = replace(row, metrics=own.failed(*own.violations, violation))
            return row

        if missed:
            self.rows.amend(with_violation)
            self._status = worst_status(*(row.metrics.status for row in self.deciding_rows))

    def _missed_metrics(self) -> Iterator[DatasetMetric]:
        return (metric for key, metric in self.metrics.items() if key.mode != ISOLATED and metric.is_missed)
