"""What `evaluate()` returns: the results of any number of samples, and the verdict on them."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from onnx_seam.chain.parts import Finding
from onnx_seam.compare.metrics import Violation, worst_status
from onnx_seam.compare.numerics import Power
from onnx_seam.compare.results import CHAINED, ISOLATED, ResultTable, TensorResult
from onnx_seam.compare.tasks.agreement import Agreement
from onnx_seam.compare.tasks.base import Score
from onnx_seam.compare.tasks.labels import Classification
from onnx_seam.compare.tolerances import Tolerances
from onnx_seam.util.messages import Diagnostics, Message


class MetricKey(NamedTuple):
    """Which figure over all samples is meant: a task's, or that of --min-top1 on one output."""

    kind: str
    outputs: tuple[str, ...]
    mode: str  # of the rows that it is about
    number: int | None = None  # among the tasks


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
    metrics: dict[MetricKey, Agreement] = field(default_factory=dict)
    problems: dict[tuple[str, str], Finding] = field(default_factory=dict)  # by part and tensor
    own_problem: Finding | None = None  # one that a part has even on the reference's values
    backend_problem: Finding | None = None  # one that a part does not have on the reference's backend
    overflow: Finding | None = None  # the first in the chain
    first_miss: TokenMiss | None = None
    seconds: Counter[str] = field(default_factory=Counter)  # by part, over all its `runs`
    transfer_seconds: Counter[str] = field(default_factory=Counter)  # likewise, to another Python and back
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
        for row in (row for row in rows if row.metrics.top1_agreement is not None):
            limit, own = tolerances.of(row.tensor, row.part, row.device).min_top1, row.metrics
            if limit is not None and own.min_agreement is None:
                task = Classification(kind="classification", outputs=(row.tensor,), axis=-1)
                agreeing = round((own.top1_agreement or 0) * own.top1_rows)
                score = Score({"total": agreeing, "count": own.top1_rows}, Power())
                key = MetricKey(task.kind, task.outputs, row.mode)
                self.metrics.setdefault(key, Agreement(task, limit, is_top1_limit=True)).update(
                    number, row.step, score
                )

    def add_scores(
        self, sample: int, step: int | None, scores: dict[int, Score], tolerances: Tolerances
    ) -> None:
        """Take one sample's score on each task, by the task's number."""
        for number, score in scores.items():
            task = tolerances.tasks[number]
            key = MetricKey(task.kind, task.outputs, CHAINED, number)
            self.metrics.setdefault(key, Agreement(task, tolerances.min_agreement)).update(
                sample, step, score
            )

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
        self.transfer_seconds.update(other.transfer_seconds)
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

        def with_violation(row: TensorResult) -> TensorResult:
            for key, metric in missed.items():
                is_its_run = row.mode == key.mode or (key.number is not None and row.mode != ISOLATED)
                own = row.metrics
                violation = (
                    _violation(metric, row, over) if is_its_run and row.tensor in key.outputs else None
                )
                if violation and all(shown.kind is not violation.kind for shown in own.violations):
                    row = replace(row, metrics=own.failed(*own.violations, violation))
            return row

        if missed:
            self.rows.amend(with_violation)
            self._status = worst_status(*(row.metrics.status for row in self.deciding_rows))

    def _missed_metrics(self) -> Iterator[Agreement]:
        return (metric for key, metric in self.metrics.items() if key.mode != ISOLATED and metric.is_missed)


def _violation(metric: Agreement, row: TensorResult, over: str) -> Message | None:
    """Return what to show in a sample's row once a limit is missed, if that sample contributed."""
    own, facts = row.metrics, {"over": over, "rate": metric.value, "limit": metric.limit}
    if metric.is_top1_limit:
        return None if own.top1_agreement in (None, 1) else Violation.TOP1(**facts)
    has_contributed = (
        own.status != "exact" and own.picks_otherwise and row.sample in metric.disagreeing_samples
    )
    return Violation.AGREEMENT(kind=metric.task.kind, **facts) if has_contributed else None
