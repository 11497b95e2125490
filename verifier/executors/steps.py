"""Evaluate one sample's loop step by step, for --steps, and merge the steps into one result."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import replace

from onnx_seam.compare.evaluation import Evaluation
from onnx_seam.compare.metrics import Violation, worst_status
from onnx_seam.compare.results import CHAINED, ISOLATED, ResultTable, TensorResult
from onnx_seam.graph.tensors import Values
from onnx_seam.util.messages import Kind, Message, quoted
from onnx_seam.util.progress import with_progress
from verifier.executors.sample_result import SampleEvaluator, SampleResult
from verifier.job.job import Job
from verifier.results import StepPoint
from verifier.samples.sampler import Sampler
from verifier.samples.tasks import Task

MAX_ROWS = 10_000  # of one sample; after those, state and boundaries keep only their worst steps
# Every figure of which a verdict, a baseline or some advice takes the worst.
_EXTREMES: tuple[Callable[[TensorResult], tuple[float, ...]], ...] = (
    lambda row: row.severity_key,
    lambda row: (row.metrics.max_abs_error or 0,),
    lambda row: (row.metrics.mean_abs_error or 0,),
    lambda row: (row.metrics.least_atol,),
    lambda row: (-row.metrics.min_group_sqnr_db,),
    lambda row: (-(math.inf if row.metrics.channel_sqnr_db is None else row.metrics.channel_sqnr_db),),
    lambda row: (row.noise_floor or 0,),
)


class LoopNote(Kind):
    """How a loop was started."""

    GENERATED = "not among the inputs, and so generated: {listed}"


def run_loop(job: Job, sampler: Sampler, evaluator: SampleEvaluator, task: Task) -> SampleResult:
    """Evaluate each step of one sample's loop, until the chain has no state to go on with."""
    steps, state, notes, loop = _StepResults(job), job.reference.state, [], job.setup.loop
    assert loop is not None
    uses_state: bool | None = None
    for sample in with_progress(sampler.steps(task), f"Sample {task.number}: steps", (task.step or 0) + 1):
        notes += [] if sample.step else _generated_inputs(job, task, sample.feeds)
        # The first step's state is no step's result. A delay line shows only at a later one than the next.
        uses_state = uses_state or (sampler.depends_on_state(sample) if sample.step else None)
        result = evaluator.compare(sample, is_generated=task.feeds is None)
        steps.add(result)
        evaluation = result.evaluation
        if evaluation.problems or any(
            row.tensor in state and _has_other_type_or_shape(row) for row in evaluation.rows
        ):
            break
    merged = steps.merged()
    merged.evaluation.diagnostics.note(*notes)
    merged.uses_state = uses_state
    # A stream's own chunks may hold an input for every step.
    given = next(iter(task.chunks), {})
    merged.unknown_inputs = [name for name in loop.unknown if name not in given]
    return merged


def _generated_inputs(job: Job, task: Task, feeds: Values) -> list[Message]:
    """Name the inputs that the user's sample lacked, and that do not follow from it."""
    assert job.setup.loop is not None
    known = job.setup.loop.derived.union(task.feeds or (), job.setup.values)
    missing = [name for name in feeds if name not in known]
    return (
        [LoopNote.GENERATED(listed=quoted(missing), names=missing)]
        if task.feeds is not None and missing
        else []
    )


class _StepResults:
    """Gathers the steps of one sample into one result, whose size hardly grows with their number."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._merged: SampleResult | None = None
        self._rows: list[TensorResult] = []
        self._worst: dict[tuple[str, str, str, int], TensorResult] = {}

    def add(self, step: SampleResult) -> None:
        """Merge a step into the sample's result. Past MAX_ROWS, keep only each tensor's worst row."""
        merged = self._merged = self._merged or replace(
            step, evaluation=Evaluation(), points=[], recordings=set(), worst_step=step
        )
        merged.points.append(self._point(step))
        is_full = len(self._rows) >= MAX_ROWS
        for row in step.evaluation.rows:
            if is_full and row.tensor not in self._job.reference.predictions:
                self._keep_if_worst(row)
            else:
                self._rows.append(row)
        merged.evaluation.merge(replace(step.evaluation, rows=ResultTable()))
        assert merged.worst_step is not None
        merged.worst_step = max(step, merged.worst_step, key=self._blame_priority)
        merged.stats = merged.stats.merged(step.stats)
        merged.recordings |= step.recordings

    def merged(self) -> SampleResult:
        merged = self._merged
        assert merged is not None
        rows = [*self._rows, *{id(row): row for row in self._worst.values()}.values()]  # each only once
        merged.evaluation.rows.add(sorted(rows, key=lambda row: row.step))
        merged.evaluation.samples = 1
        return merged

    def _keep_if_worst(self, row: TensorResult) -> None:
        for number, figure in enumerate(_EXTREMES):
            key = row.part, row.tensor, row.mode, number
            if key not in self._worst or figure(row) > figure(self._worst[key]):
                self._worst[key] = row

    def _point(self, step: SampleResult) -> StepPoint:
        """Sum up one step for the chart of errors over steps."""
        # A recording that inherits no error is the chain's result too.
        latest = {(row.part, row.tensor): row for row in step.evaluation.rows if row.mode != ISOLATED}
        job, chained = self._job, list(latest.values())
        predictions = [row for row in chained if row.tensor in job.reference.predictions]
        own = [row for row in step.evaluation.rows if row.mode != CHAINED]
        state = [row for row in chained if row.tensor in job.reference.state]
        decoding = job.setup.loop.decoding if job.setup.loop else None
        scores = next(
            (row.metrics for row in predictions if decoding and row.tensor == decoding.scores), None
        )
        statuses = [row.metrics.status for row in chained] + (["fail"] if step.evaluation.problems else [])
        return StepPoint(
            step=step.step,
            status=worst_status(*statuses),
            max_abs_error=_largest_error(predictions),
            sqnr_db=_least_sqnr(predictions),
            own_sqnr_db=_least_sqnr(own or [row for row in chained if row.metrics.status == "exact"]),
            state_max_abs_error=_largest_error(state),
            state_sqnr_db=_least_sqnr(state),
            tokens=scores.top1_rows if scores else 0,
            matching_tokens=round(scores.top1_rows * (scores.top1_agreement or 0)) if scores else 0,
        )

    def _blame_priority(self, step: SampleResult) -> tuple[bool, bool, bool, tuple[float, ...], bool]:
        """Rank a step by how well it shows the fault.

        Blame needs the step at which a part is furthest off by itself, whatever state it had inherited.
        If no part fails by itself and the tokens are judged, it needs a step that picked another token.
        """
        own = [row for row in step.evaluation.rows if row.mode != CHAINED]
        fails = any(row.metrics.status == "fail" for row in own)
        picks_other_token = (
            step.evaluation.first_miss is not None and self._job.setup.tolerances.general.min_top1 is not None
        )
        worst = max((row.severity_key for row in own), default=())
        return (
            step.evaluation.own_problem is not None,
            fails,
            picks_other_token and not fails,
            worst,
            bool(step.evaluation.problems),
        )


def _has_other_type_or_shape(row: TensorResult) -> bool:
    return row.mode == CHAINED and row.metrics.fails_only_by(Violation.TYPE_MISMATCH)


def _largest_error(rows: Iterable[TensorResult]) -> float | None:
    errors = (row.metrics.worst_error for row in rows)
    return max((error for error in errors if error is not None), default=None)


def _least_sqnr(rows: Iterable[TensorResult]) -> float | None:
    figures = (-math.inf if row.metrics.is_incomparable else row.metrics.sqnr_db for row in rows)
    return min((figure for figure in figures if figure is not None), default=None)
