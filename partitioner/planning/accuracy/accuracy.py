"""A plan's accuracy: its evaluations on some samples, as the search reads them and the user is told."""

from __future__ import annotations

import math
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import NamedTuple

from onnx_seam.chain.manifest import SQNR_METRIC
from onnx_seam.chain.parts import Finding
from onnx_seam.compare.evaluation import Evaluation
from onnx_seam.compare.metrics import (
    MAX_ERROR_RATIO,
    TensorMetrics,
    UncheckedDifference,
    Violation,
    error_ratio,
    noise_ratio,
)
from onnx_seam.compare.results import CHAINED, ResultTable, TensorResult
from onnx_seam.compare.tasks.agreement import Agreement
from onnx_seam.graph.tensors import Values
from onnx_seam.util.messages import Message


class Shortfall(NamedTuple):
    """By how much a plan that meets its limits misses the margin."""

    error_ratio: float
    reason: Message


class Figure(NamedTuple):
    """One measure of accuracy, and its limit."""

    value: float
    metric: str
    limit: float | None


def task_error_ratio(metric: Agreement, value: float) -> float:
    """Return the excess of noise that an agreement shows. Decisions flip with its size, not its power."""
    return ((1 - value) / max(1 - (metric.limit or 0), 1e-6)) ** (2 if metric.task.is_discrete else 1)


@dataclass
class Accuracy:
    """A plan's evaluations on some samples, by number, out of `total`."""

    evaluations: dict[int, Evaluation]
    total: int
    is_optimized: bool = False  # the devices' parts were loaded as an application does by default
    limited_boundaries: Container[str] = ()  # those that have a limit of their own
    too_close: dict[int, float] = field(default_factory=dict)  # an error ratio that another CPU may well get
    step_feeds: Values | None = None  # the source's inputs at the step of a loop at which a part did not run
    shortfall: Shortfall | None = None  # of a plan that meets the limits, but not by enough
    is_rounding: bool = False  # the parts' own precisions account for the error, and no device's fault
    on_cpu: Accuracy | None = None  # of the same parts and samples, if they ran on devices in precisions

    def only(self, numbers: Iterable[int]) -> Accuracy:
        """Return the accuracy on some of its samples, judged alone."""
        evaluations = {number: self.evaluations[number] for number in numbers}
        return Accuracy(evaluations, len(evaluations), self.is_optimized, self.limited_boundaries)

    @property
    def failing(self) -> list[int]:
        """The samples that miss a limit, the worst first."""
        merged = self._merged()
        for metric in merged.metrics.values():
            metric.assume_agreement(len(self.evaluations), self.total)
        missing = merged.failing_samples.union(self.too_close, self.evaluations if self.shortfall else ())
        missing.update(self.overflows)
        return sorted(filter(missing.__contains__, self.evaluations), key=lambda at: -self.error_ratio_on(at))

    @property
    def error_ratio(self) -> float:
        return max(map(self.error_ratio_on, self.evaluations))

    @property
    def excess(self) -> float:
        """How many times too much noise the samples show together."""
        missed = (each for each in self.agreements if each.is_missed)
        on_tasks = (task_error_ratio(each, each.value or 0) for each in missed)
        least = self.shortfall.error_ratio if self.shortfall else 1
        return max([*self.noise_ratios(of_tasks=False), *on_tasks, least])

    def noise_ratios(self, *, of_tasks: bool = True) -> list[float]:
        """Return each sample's error ratio by its figures alone, with or without those that a rate judges."""

        def counts(row: TensorResult) -> bool:
            metrics = row.metrics
            is_on_task = metrics.min_agreement is not None and not metrics.violations
            is_on_rate = is_on_task or metrics.limits.given().keys() == {"min_top1"}
            return self._decides(row) and (of_tasks or not is_on_rate)

        return [
            max((noise_ratio(row.metrics) for row in each.deciding_rows if counts(row)), default=0)
            for each in self.evaluations.values()
        ]

    @property
    def least_db(self) -> float:
        """The worst SQNR of any output."""
        outputs = (metrics for each in self.evaluations.values() for metrics in self._metrics(each))
        return min((metrics.min_group_sqnr_db for metrics in outputs), default=math.inf)

    @property
    def headline(self) -> Figure:
        """The one figure that says most: the lowest agreement that has a limit, or else the worst SQNR."""
        rates = (each for each in self.agreements if each.limit is not None)
        figures = [
            Figure(each.value, f"{each.task.kind} agreement", each.limit)
            for each in rates
            if each.value is not None
        ]
        limits = (
            metrics.limits.min_sqnr for each in self.evaluations.values() for metrics in self._metrics(each)
        )
        return min(figures, default=Figure(self.least_db, SQNR_METRIC, next(limits, None)))

    def error_ratio_on(self, number: int) -> float:
        """Return the worst error ratio of any output, or any boundary that fails, on one sample."""
        evaluation = self.evaluations[number]
        if evaluation.problems:
            return MAX_ERROR_RATIO
        return max([self.too_close.get(number, 0), *map(error_ratio, self._metrics(evaluation))])

    @property
    def failing_boundaries(self) -> set[str]:
        """The boundaries that miss a limit of their own."""
        rows = (row for evaluation in self.evaluations.values() for row in evaluation.failing_rows)
        return {row.tensor for row in rows if row.tensor in self.limited_boundaries}

    @property
    def unchecked(self) -> dict[str, Message]:
        """The outputs that, wherever they differ at all, do so in a way that their limits do not see."""
        found: dict[str, list[Message | None]] = {}
        for row in (row for evaluation in self.evaluations.values() for row in evaluation.deciding_rows):
            if row.role == "output" and row.metrics.status != "exact":
                found.setdefault(row.tensor, []).append(row.metrics.unchecked)
        return {name: each[0] for name, each in found.items() if each[0] and all(each)}

    @property
    def problems(self) -> list[tuple[int, Finding]]:
        """Why parts did not run, each with the number of its sample."""
        return [(at, each) for at, one in self.evaluations.items() for each in one.problems.values()]

    @property
    def overflows(self) -> dict[int, Finding]:
        """By sample, the first node that overflows float16, which fails even if the outputs hide it."""
        return {number: each.overflow for number, each in self.evaluations.items() if each.overflow}

    @property
    def explanation(self) -> str:
        """Why the worst sample misses its limit."""
        if self.shortfall:
            return self.shortfall.reason
        number = self.failing[0]
        if number in self.too_close:
            return "that is too close, since it varies with the last bits of the CPU's results"
        evaluation = self.evaluations[number]
        for problem in filter(None, (*evaluation.problems.values(), evaluation.overflow)):
            return f"in {problem.part}, {problem.reason}"
        rows = sorted(
            filter(self._decides, evaluation.failing_rows), key=lambda row: -error_ratio(row.metrics)
        )
        failed = (f"in {row.tensor!r}, {row.metrics.explanation}" for row in rows)
        missed = (metric for metric in self.agreements if metric.is_missed and not metric.is_top1_limit)
        on_task = (f"its {each.task.kind} agreement is under {each.limit:g}" for each in missed)
        return next(chain(failed, on_task), "another class wins more often than --min-top1 allows")

    @property
    def agreements(self) -> list[Agreement]:
        """The figures over all its samples."""
        return [metric for key, metric in self._merged().metrics.items() if key.mode == CHAINED]

    def __str__(self) -> str:
        """The worst figures of any output, or any boundary that fails."""
        merged = self._merged()
        if merged.problems:
            return "a failed run"
        outputs = [metrics for each in self.evaluations.values() for metrics in self._metrics(each)]
        if all(metrics.status == "exact" for metrics in outputs):
            return "exact"
        outputs = [metrics for metrics in outputs if not _is_saturated(metrics)] or outputs
        violated = {violation.kind for metrics in outputs for violation in metrics.violations}
        figures = ["NaN or Inf"] if Violation.NOT_FINITE in violated else []
        figures += ["unequal integers"] if Violation.UNEQUAL in violated else []
        figures += ["another shape"] if Violation.TYPE_MISMATCH in violated else []
        own = (each.min_group_sqnr_db for each in outputs if each.min_agreement is None or each.violations)
        if (sqnr := min(own, default=math.inf)) < math.inf:  # it says little of an output that a task judges
            figures.append(f"{sqnr:z.1f} dB")
        cosines = [m.cosine for m in outputs if m.limits.min_cosine is not None and m.cosine is not None]
        figures += [f"cosine {min(cosines):.6f}"] if cosines else []
        rates = [
            ("top-1 agreement" if metric.is_top1_limit else f"overall {key.kind} agreement", metric.value)
            for key, metric in merged.metrics.items()
            if key.mode == CHAINED and metric.value is not None
        ]
        lowest = dict(sorted(rates, reverse=True))
        figures += [f"{name} {value:.4g}" for name, value in lowest.items()]
        return ", ".join(figures) or ("not comparable" if violated else "within its limits")

    def _merged(self) -> Evaluation:
        """Return the verdict over all its samples, without the rows, which are slow to copy."""
        merged = Evaluation()
        for evaluation in self.evaluations.values():
            merged.merge(replace(evaluation, rows=ResultTable()))
        return merged

    def _metrics(self, evaluation: Evaluation) -> Iterator[TensorMetrics]:
        """Yield the figures that decide. Where only a part's isolated run fails, that run has the error."""
        return (row.metrics for row in evaluation.rows if self._decides(row) and not row.metrics.is_own_fault)

    def _decides(self, row: TensorResult) -> bool:
        return row.role == "output" or (
            row.tensor in self.limited_boundaries and row.metrics.status == "fail"
        )


def _is_saturated(metrics: TensorMetrics) -> bool:
    """Tell whether a result passes because it has lost its signal, so that its figures mean nothing."""
    return metrics.unchecked is not None and metrics.unchecked.kind is UncheckedDifference.SATURATED
