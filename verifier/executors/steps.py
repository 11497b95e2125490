"""Gather the steps of one sample into one outcome, whose size hardly grows with their number."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace

from onnx_seam.compare.metrics import Violation, worst_status
from onnx_seam.compare.results import CHAINED, ISOLATED, TensorResult
from onnx_seam.util.progress import with_progress
from verifier.executors.comparing import Carried, Comparer, SampleResult
from verifier.job.job import Job
from verifier.results import StepPoint
from verifier.samples.output_stats import joined
from verifier.samples.sampler import Sampler
from verifier.samples.tasks import Task

MOST_ROWS = 10_000  # of one sample; after those, state and boundaries keep only their worst steps
# Every figure of which a verdict, a baseline or some advice takes the worst.
_EXTREMES: tuple[Callable[[TensorResult], tuple[float, ...]], ...] = (
    lambda row: row.badness,
    lambda row: (row.metrics.max_abs_error or 0,),
    lambda row: (row.metrics.mean_abs_error or 0,),
    lambda row: (row.metrics.least_atol,),
    lambda row: (-row.metrics.least_sqnr_db,),
    lambda row: (-(math.inf if row.metrics.channel_sqnr_db is None else row.metrics.channel_sqnr_db),),
    lambda row: (row.noise_floor or 0,),
)


def run_loop(job: Job, sampler: Sampler, comparer: Comparer, task: Task) -> SampleResult:
    course, carried = _Course(job), Carried()
    for sample in with_progress(sampler.steps(task), f"Sample {task.number}: steps", (task.step or 0) + 1):
        outcome = comparer.compare(sample, carried=carried)
        course.add(outcome)
        if outcome.problems or any(row.tensor in job.state and _is_unlike(row) for row in outcome.rows):
            break  # the chain has no state to go on with
    return course.whole()


class _Course:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._whole: SampleResult | None = None
        self._worst: dict[tuple[str, str, str, int], TensorResult] = {}
        self._seconds: Counter[str] = Counter()

    def add(self, step: SampleResult) -> None:
        whole = self._whole = self._whole or replace(step, rows=[], points=[], telling=step)
        whole.points.append(self._point(step))
        is_full = len(whole.rows) >= MOST_ROWS
        for row in step.rows:
            if is_full and row.tensor not in self._job.answers:
                self._keep_if_worst(row)
            else:
                whole.rows.append(row)
        assert whole.telling is not None
        whole.telling = max(step, whole.telling, key=self._how_telling)
        whole.output_stats = {
            name: joined(seen, step.output_stats[name]) for name, seen in whole.output_stats.items()
        }
        whole.stuck, whole.empty = whole.stuck & step.stuck, whole.empty & step.empty
        whole.notes = list(dict.fromkeys(whole.notes + step.notes))
        whole.warnings = list(dict.fromkeys(whole.warnings + step.warnings))
        whole.problems, whole.own_problem = step.problems, step.own_problem
        whole.overflow, whole.miss = whole.overflow or step.overflow, whole.miss or step.miss
        self._seconds.update(step.seconds)
        whole.load_seconds = dict(Counter(whole.load_seconds) | Counter(step.load_seconds))  # the longest

    def whole(self) -> SampleResult:
        whole = self._whole
        assert whole is not None
        whole.rows += {id(row): row for row in self._worst.values()}.values()  # each only once
        whole.rows.sort(key=lambda row: row.step)
        whole.seconds = {file: total / len(whole.points) for file, total in self._seconds.items()}
        return whole

    def _keep_if_worst(self, row: TensorResult) -> None:
        for number, figure in enumerate(_EXTREMES):
            key = row.part, row.tensor, row.mode, number
            if key not in self._worst or figure(row) > figure(self._worst[key]):
                self._worst[key] = row

    def _point(self, step: SampleResult) -> StepPoint:
        job, chained = self._job, [row for row in step.rows if row.mode == CHAINED]
        answers = [row for row in chained if row.tensor in job.answers]
        own = [row for row in step.rows if row.mode == ISOLATED]
        state = [row for row in chained if row.tensor in job.state]
        scores = next((row.metrics for row in answers if row.tensor == job.scores), None)
        statuses = [row.metrics.status for row in chained] + (["fail"] if step.problems else [])
        return StepPoint(
            step.step,
            worst_status(*statuses),
            _largest_error(answers),
            _least_sqnr(answers),
            _least_sqnr(own or [row for row in chained if row.metrics.status == "exact"]),
            _largest_error(state),
            _least_sqnr(state),
            scores.top1_rows if scores else 0,
            round(scores.top1_rows * (scores.top1_agreement or 0)) if scores else 0,
        )

    def _how_telling(self, step: SampleResult) -> tuple[bool, bool, bool, tuple[float, ...], bool]:
        """Blame needs the step at which a part is furthest off by itself, whatever state it had inherited.

        If no part fails by itself and the tokens are judged, it needs a step that picked another token.
        """
        own = [row for row in step.rows if row.mode == ISOLATED]
        fails = any(row.metrics.status == "fail" for row in own)
        mispicks = step.miss is not None and self._job.setup.tolerances.general.min_top1 is not None
        worst = max((row.badness for row in own), default=())
        return step.own_problem is not None, fails, mispicks and not fails, worst, bool(step.problems)


def _is_unlike(row: TensorResult) -> bool:
    return row.mode == CHAINED and row.metrics.fails_only_by(Violation.UNLIKE)


def _largest_error(rows: Iterable[TensorResult]) -> float | None:
    errors = (row.metrics.worst_error for row in rows)
    return max((error for error in errors if error is not None), default=None)


def _least_sqnr(rows: Iterable[TensorResult]) -> float | None:
    figures = (-math.inf if row.metrics.is_beyond_figures else row.metrics.sqnr_db for row in rows)
    return min((figure for figure in figures if figure is not None), default=None)
