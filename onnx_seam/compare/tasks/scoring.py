"""Score the tasks on one sample, from outputs as the source or the parts store them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from onnx_seam.compare.comparator import TensorComparator
from onnx_seam.compare.measurement import measure_converted
from onnx_seam.compare.metrics import TensorMetrics, Violation
from onnx_seam.compare.tasks.base import ModelTask, Score
from onnx_seam.compare.tolerances import Limits
from onnx_seam.graph.encoding import Encoding
from onnx_seam.graph.tensors import Value, Values, dtype_of, is_float
from onnx_seam.util.messages import Message


def real_values(
    comparator: TensorComparator, name: str, value: Value, encoding: Encoding | None = None
) -> Value:
    """Dequantise an output, as the source would unless it has an `encoding`. Halves are widened."""
    if not isinstance(value, np.ndarray):
        return value
    value = (encoding or comparator.source_encoding(name, value)).decoded(value)
    return value.astype(np.float32) if is_float(dtype_of(value)) and value.itemsize < 4 else value


def task_scores(
    tasks: Sequence[ModelTask], ref: Values, got: Values, inputs: Values
) -> Iterator[tuple[int, Score]]:
    """Yield the number and the score of each task whose outputs `got` has, in a form that it can read."""
    for number, task in enumerate(tasks):
        if all(name in got and task.can_compare(ref[name], got[name]) for name in task.outputs):
            wanted, made = ({name: side[name] for name in task.outputs} for side in (ref, got))
            with np.errstate(all="ignore"):
                yield number, task.score(wanted, made, inputs)


def with_score(metrics: TensorMetrics, task: ModelTask, score: Score) -> TensorMetrics:
    """Add a task's figures to those of one of its outputs, unless another task's are worse."""
    agreement = task.agreement(score.counts)
    if metrics.task_db is not None and (metrics.agreement or 0) <= (1 if agreement is None else agreement):
        return metrics
    return replace(metrics, agreement=agreement, task_db=score.db)


def skipped_violations(task: ModelTask, ref: Values, got: Values, limits: Limits) -> tuple[Message, ...]:
    """Hold what a task does not look at, such as a detector's masks or keypoints, to the usual limits."""
    if task.reads_all:
        return ()
    made, wanted = (task.skipped(side[task.outputs[0]]) for side in (got, ref))
    found = measure_converted(made, wanted, limits)
    return (Violation.BESIDE_THE_TASK(explanation=found.explanation),) if found.violations else ()


def left_to_task(metrics: TensorMetrics, limit: float | None, others: Sequence[Message]) -> TensorMetrics:
    """Drop an output's own limits. A NaN that the source does not have still fails it, as do `others`."""
    kept = (*(each for each in metrics.violations if each.kind is Violation.NOT_FINITE), *others)
    status = "fail" if kept else "exact" if metrics.status == "exact" else "pass"
    return replace(
        metrics,
        status=status,
        violations=kept,
        unchecked=None,
        is_own_fault=False,
        passing_atol=None,
        limits=Limits(),
        min_agreement=limit,
    )
