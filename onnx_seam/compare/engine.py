"""`evaluate()`: the only code that decides whether a chain of parts agrees with a model.

`verify`, the accuracy search, and the checks of `--rewrite` and `--optimize` all call it.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import TypeVar

import numpy as np

from onnx_seam.backends.arena import shared_arena
from onnx_seam.backends.base import BackendNote
from onnx_seam.backends.runner import Runner
from onnx_seam.chain.parts import Finding, Part, Problem, Stepper
from onnx_seam.compare.boundaries import BoundaryEncodings
from onnx_seam.compare.comparator import TensorComparator
from onnx_seam.compare.evaluation import Evaluation, TokenMiss
from onnx_seam.compare.half_precision import first_overflow
from onnx_seam.compare.measurement import measure_converted, set_agreement
from onnx_seam.compare.memory import is_large
from onnx_seam.compare.metrics import TensorMetrics, UncheckedDifference
from onnx_seam.compare.numerics import is_identical, to_float64
from onnx_seam.compare.results import CHAINED, ISOLATED, RECORDED, TensorResult
from onnx_seam.compare.runs import Candidate, ChainState, Reference, Sample
from onnx_seam.compare.tasks.scoring import (
    left_to_task,
    real_values,
    skipped_violations,
    task_scores,
    with_score,
)
from onnx_seam.compare.tolerances import Limits, Tolerances
from onnx_seam.graph.tensors import Value, Values, dtype_name, dtype_of, half_type_in_cast, is_float
from onnx_seam.util.errors import LoadError, RunError
from onnx_seam.util.messages import Kind
from onnx_seam.util.progress import with_progress

T = TypeVar("T")
_SAID_ONCE = BackendNote.PRECISION, BackendNote.OF_BACKEND, BackendNote.ELSEWHERE  # for all parts


class RunMessage(Kind):
    """What the user should know about how a part ran."""

    FROM_BACKEND = "{part}: {note}"
    HALF_BOUNDARY = (
        "{part} has {dtype} at its boundary where the source does not, or the reverse: "
        "its inputs and outputs were cast, and {dtype} tolerances apply from there on"
    )


def evaluate(
    reference: Reference,
    candidate: Candidate,
    samples: Iterable[Sample],
    tolerances: Tolerances,
    *,
    isolate: bool = True,
    release: bool = False,
) -> Evaluation:
    """Run the candidate on each sample, and compare every output of every part with the reference's.

    A part whose inputs already differ runs a second time on the reference's values, so that an earlier
    error can neither hide its own nor be blamed on it. A search may save that run by turning off `isolate`.
    With `release`, each part's session is let go once it has run, which saves memory on a last sample.
    """
    evaluation = Evaluation()
    for sample in samples:
        run = _ChainRun(reference, candidate, sample, tolerances, evaluation, isolate=isolate)
        chain: Iterable[tuple[Part, Runner]] = zip(candidate.parts, candidate.runners, strict=True)
        if sample.step is None and len(candidate.parts) > 1:
            chain = with_progress(chain, f"Sample {sample.number}: parts", len(candidate.parts))
        with shared_arena(is_large(sample.ref)):
            for part, runner in chain:
                if not run.run_part(part, runner):
                    break
                if release:
                    runner.release()
        run.finish()
    return evaluation


def next_state_inputs(made: Mapping[str, T], pairs: Mapping[str, str]) -> dict[str, T]:
    """Return a step's state outputs under the names of the inputs that take them at the next."""
    return {name: made[output] for output, name in pairs.items() if output in made}


class _ChainRun:
    """Takes one sample along the chain, part by part, and adds what it finds to an evaluation."""

    def __init__(
        self,
        reference: Reference,
        candidate: Candidate,
        sample: Sample,
        tolerances: Tolerances,
        evaluation: Evaluation,
        *,
        isolate: bool,
    ) -> None:
        self._reference, self._candidate, self._sample = reference, candidate, sample
        self._tolerances, self._evaluation, self._isolate = tolerances, evaluation, isolate
        state = self._state = sample.state or ChainState()
        self._ref = sample.ref if sample.is_single_use else dict(sample.ref)
        self._comparator = TensorComparator(reference.graph, sample.fetch, sample.baseline.custom_ops)
        self._encodings = BoundaryEncodings(
            reference.graph,
            candidate.parts,
            sample.fetch,
            state.encodings,
            may_differ=candidate.is_user_supplied,
        )
        # What the parts would be fed if none of them made any error.
        inner_inputs = {name: sample.ref[name] for name in reference.inner_inputs}
        self._error_free = sample.feeds | inner_inputs | state.error_free
        self._chain = Stepper(candidate.parts, self._error_free | state.values, keep=state.pairs)
        compared = state.values.items() if reference.compares_state else ()
        self._inexact = {name for name, value in compared if not is_identical(value, sample.feeds.get(name))}
        self._half_dtypes = dict(state.half_dtypes)  # the half type that a tensor has been through
        self._rows: list[TensorResult] = []
        self._problems: list[Finding] = []
        self._task_outputs = {name for task in tolerances.tasks for name in task.outputs}
        self._real_ref: Values = {}  # of those outputs
        self._real_got: Values = {}

    def run_part(self, part: Part, runner: Runner) -> bool:
        """Run and compare one part. Return whether the chain can go on."""
        made = self._compare_recording(part, runner) or self._run_and_compare(part, runner)
        if made is None:
            return False
        for name in self._chain.advance(made):
            self._ref.pop(name, None)
            self._error_free.pop(name, None)
        return True

    def finish(self) -> None:
        """Record the sample's results, and leave the state for whatever is evaluated next."""
        state, rows = self._state, self._rows
        state.half_dtypes |= next_state_inputs(self._half_dtypes, state.pairs)
        state.encodings |= next_state_inputs(self._encodings.encodings, state.pairs)
        for kept, made in ((state.values, self._chain.values), (state.error_free, self._error_free)):
            for name, value in next_state_inputs(made, state.pairs).items():
                old = kept[name] if name in kept else self._as_stored(name, value)
                kept[name] = state.renew(name, old, value)
        self._score_tasks()
        self._excuse_boundaries()
        if all(row.metrics.status == "exact" for row in rows):
            rows = [row for row in rows if row.mode != ISOLATED]
        self._evaluation.diagnostics.merge(self._encodings.diagnostics)
        self._evaluation.add_sample(self._sample.number, rows, self._problems, self._tolerances)

    def _score_tasks(self) -> None:
        """Score each task, and leave the verdict on its outputs to its figure over all samples."""
        tolerances, sample = self._tolerances, self._sample
        scores = dict(task_scores(tolerances.tasks, self._real_ref, self._real_got, sample.feeds))
        self._evaluation.add_scores(sample.number, sample.step, scores, tolerances)
        for task, score in ((tolerances.tasks[number], score) for number, score in scores.items()):
            if not sample.is_edge_case:
                task.require_fit(self._real_ref)
            for row in (row for row in self._rows if row.tensor in task.outputs):
                row.metrics = row.metrics if row.mode == ISOLATED else with_score(row.metrics, task, score)
                if tolerances.leaves_to_task(row.tensor, row.part, row.device):
                    limits = row.metrics.limits if row.mode != ISOLATED else None
                    others = (
                        skipped_violations(task, self._real_ref, self._real_got, limits) if limits else ()
                    )
                    row.metrics = left_to_task(row.metrics, tolerances.min_agreement, others)

    def _as_stored(self, name: str, made: Value) -> Value:
        """Return the first value of a state input, quantised as the output that renews it is."""
        first: Value = self._sample.feeds.get(name)
        encoding = self._state.encodings.get(name)
        return encoding.encoded(first, dtype_of(made)) if encoding and is_float(dtype_of(first)) else first

    def _excuse_boundaries(self) -> None:
        """Pass the boundaries that a rule excuses, and those whose limit is only the outputs'.

        The second kind stay failed in a sample that fails anyway, as they show where the error began.
        """
        tolerances, failing = self._tolerances, [row for row in self._rows if row.metrics.violations]
        left = []
        for row in (row for row in failing if row.role == "boundary"):
            if tolerances.excuses(row.tensor, row.part, row.device):
                row.metrics = row.metrics.excused(UncheckedDifference.EXCUSED)
            elif tolerances.leaves_to_outputs(row.tensor, row.part, row.device):
                left.append(row)
        deciding = (row for row in failing if row.metrics.violations and row.mode != ISOLATED)
        if not self._problems and {id(row) for row in deciding} <= set(map(id, left)):
            for row in left:
                row.metrics = row.metrics.excused(UncheckedDifference.LEFT_TO_OUTPUTS)

    def _compare_recording(self, part: Part, runner: Runner) -> Values | None:
        """Compare a board's recording of the part, if there is one, and go on with the board's error."""
        if self._sample.recorded is None:
            return None
        expected = self._encodings.error_free_outputs(part, self._ref, {})
        recording = self._sample.recorded(part, expected)
        if recording is None:
            return None
        rows, made = self._compare(part, recording, RECORDED, 0), recording
        # The board was fed the source's values, so the errors of earlier parts have to be added here.
        if inherited := self._inexact.intersection(part.inputs):
            chained, clean = self._run(part, runner, {}), self._run(part, runner, self._error_free)
            if isinstance(chained, Finding) or isinstance(clean, Finding):
                self._evaluation.unfollowed |= inherited
            else:
                made = {name: _with_change(recording[name], clean[name], chained[name]) for name in recording}
                rows = self._compare(part, made, CHAINED, 0)
        exact = {row.tensor for row in rows if row.metrics.status == "exact"}
        self._inexact.update((made.keys() if inherited else made.keys() & self._ref.keys()) - exact)
        self._error_free |= expected
        return made

    def _run_and_compare(self, part: Part, runner: Runner) -> Values | None:
        """Return the part's outputs in the chain, or None if it will not run."""
        read = part.all_inputs
        inherits_error = not self._inexact.isdisjoint(read)  # from an earlier part or step
        chained = self._run(part, runner, {})
        self._record_run(part, runner)
        isolated = self._run(part, runner, self._error_free) if inherits_error and self._isolate else None
        if isinstance(chained, Finding):
            self._record_failure(part, chained, isolated if inherits_error else chained)
            return None
        chained = self._outputs_of(part, chained)
        own_half = self._half_at_boundary(part, chained)
        half = max([own_half, *(self._half_dtypes.get(name, 0) for name in read)])
        rows = self._compare(part, chained, CHAINED, half)
        if not inherits_error:
            self._rows += map(TensorResult.as_isolated, rows)
        elif isinstance(isolated, dict):
            _add_own_faults(rows, self._compare(part, isolated, ISOLATED, own_half))
        statuses = {row.tensor: row.metrics.status for row in rows}
        for name, value in chained.items():
            if name not in statuses and name in self._chain.values:
                self._compare_with_earlier_part(part, name, value, half)
            if statuses.get(name, "pass" if inherits_error else "exact") != "exact":
                self._inexact.add(name)
            self._half_dtypes[name] = half
        self._error_free |= self._encodings.error_free_outputs(part, self._ref, chained)
        return chained

    def _run(self, part: Part, runner: Runner, instead: Values) -> Values | Finding:
        """Run a part on the chain's values, but on those of `instead` wherever it has them."""
        held, sample = self._chain.values, self._sample
        feeds = self._encodings.converted_inputs(part, ChainMap(instead, held) if instead else held)
        try:
            return self._chain.run(runner, sample.seed, feeds)
        except LoadError as error:
            problem = Problem.WILL_NOT_LOAD(cause=error.cause)
        except RunError as error:
            place = str(sample.number) if sample.step is None else f"{sample.number} at step {sample.step}"
            problem = Problem.WILL_NOT_RUN(sample=place, cause=error.cause)
        return Finding(part.file, next(iter(part.outputs)), problem)

    def _record_failure(self, part: Part, problem: Finding, isolated: Values | Finding | None) -> None:
        """Record that a part will not run, and whether its inputs or its backend may be the cause."""
        evaluation, runtime = self._evaluation, self._reference.runtime
        self._problems.append(problem)
        evaluation.own_problem = isolated if isinstance(isolated, Finding) else None
        if self._isolate and self._candidate.runtime(part).choice != runtime.choice:
            elsewhere = self._run(part, self._candidate.new_runner(part, runtime), self._error_free)
            evaluation.backend_problem = None if isinstance(elsewhere, Finding) else problem

    def _record_run(self, part: Part, runner: Runner) -> None:
        """Record how long a part took, and what its backend had to say."""
        evaluation, diagnostics = self._evaluation, self._evaluation.diagnostics
        evaluation.seconds.update({part.file: runner.seconds})
        evaluation.transfer_seconds.update({part.file: runner.transfer_seconds})
        evaluation.runs[part.file] += 1
        longest = evaluation.load_seconds.get(part.file, 0)
        evaluation.load_seconds[part.file] = max(runner.load_seconds, longest)
        for note in runner.notes:
            if note.kind is BackendNote.TOOK_NOTHING:
                evaluation.left_to_the_cpu.add(part.file)
            elif note.kind in _SAID_ONCE:
                diagnostics.note(note)
            elif note.kind is BackendNote.PROVIDER_WARNING:
                diagnostics.warn(note)
            else:
                diagnostics.note(RunMessage.FROM_BACKEND(part=part.file, note=note))

    def _outputs_of(self, part: Part, made: Values) -> Values:
        """Separate a part's outputs from those of its monitors, which may show an overflow."""
        if len(made) > len(part.outputs) and self._evaluation.overflow is None:
            monitors = self._candidate.overflow_monitors(part, self._candidate.runtime(part).choice)
            source, fetch = self._reference.graph, self._sample.fetch
            self._evaluation.overflow = first_overflow(source, part, monitors, made, fetch)
        # An identical value is swapped for the reference's own, which makes every later look at it free.
        ref = self._ref
        return {
            name: ref[name] if name in ref and is_identical(made[name], ref[name]) else made[name]
            for name in part.outputs
        }

    def _half_at_boundary(self, part: Part, made: Values) -> int:
        """Return the half type that the part's boundary has where the reference does not, or the reverse."""
        held, specs = self._chain.values, part.all_inputs
        fed = [
            half_type_in_cast(self._ref.get(n, held[n]), spec.dtype) for n, spec in specs.items() if n in held
        ]
        given = [half_type_in_cast(value, dtype_of(self._ref.get(name))) for name, value in made.items()]
        if half := max([*fed, *given]):
            self._evaluation.diagnostics.warn(
                RunMessage.HALF_BOUNDARY(part=part.file, dtype=dtype_name(half))
            )
        return half

    def _compare(self, part: Part, outputs: Values, mode: str, half: int) -> list[TensorResult]:
        """Measure each of a part's outputs that the reference has, and record the results."""
        reference, sample, rows = self._reference, self._sample, []
        for name in filter(self._ref.__contains__, outputs):
            got, ref = outputs[name], self._ref[name]
            got, ref = sample.align(got, ref) if sample.align else (got, ref)
            encoding = self._encodings.of_output(part, name, ref, outputs)
            if name in self._task_outputs and mode != ISOLATED:
                self._real_ref[name] = real_values(self._comparator, name, ref)
                self._real_got[name] = real_values(self._comparator, name, got, encoding)
            metrics = self._comparator.measure(
                name,
                got,
                ref,
                self._limits(name, part),
                encoding=encoding,
                precision=half,
                is_output=name in reference.predictions,
            )
            self._compare_tokens(name, metrics, got, ref, mode)
            role = "output" if name in reference.outputs else "boundary"
            rows.append(
                TensorResult(
                    sample.number, part.file, part.device, name, role, mode, metrics, step=sample.step or 0
                )
            )
        self._rows += rows
        return rows

    def _compare_tokens(self, name: str, metrics: TensorMetrics, got: Value, ref: Value, mode: str) -> None:
        """Count only a decoder's next token in top-1 agreement, or a long prompt would outweigh the steps."""
        sample, evaluation = self._sample, self._evaluation
        if sample.tokens is None or name != sample.tokens.scores or np.shape(got) != ref.shape:
            return
        picked, wanted = sample.tokens.pick(got), sample.tokens.pick(ref)
        set_agreement(metrics, picked, wanted)
        for row in np.flatnonzero(picked != wanted)[:1] if mode != ISOLATED else ():
            miss = TokenMiss(sample.step or 0, sample.number, int(wanted[row]), int(picked[row]))
            evaluation.first_miss = min(evaluation.first_miss or miss, miss)

    def _compare_with_earlier_part(self, part: Part, name: str, value: Value, half: int) -> None:
        """Compare a tensor that the reference lacks, and that two parts make, with the earlier part's."""
        limits = self._tolerances.of(name, part.file, part.device)
        metrics = measure_converted(value, self._chain.values[name], limits, precision=half)
        if metrics.violations:
            problem = Finding(
                part.file, name, Problem.DISAGREEMENT(tensor=name, difference=metrics.explanation)
            )
            self._problems.append(problem)
            self._evaluation.own_problem = self._evaluation.own_problem or problem

    def _limits(self, name: str, part: Part) -> Limits:
        """Return a tensor's limits on this sample, which an edge case loosens."""
        if name in self._sample.noise_atols:
            return Limits(atol=self._sample.noise_atols[name])
        limits = self._tolerances.of(name, part.file, part.device)
        return limits.for_an_edge_case() if self._sample.is_edge_case else limits


def _add_own_faults(chained: list[TensorResult], isolated: list[TensorResult]) -> None:
    """Fail each chained result whose isolated one fails.

    A looser tolerance, or an opposite error, from an earlier part must not cover for this one.
    """
    for row, own in zip(chained, isolated, strict=True):
        if own.metrics.status == "fail" and row.metrics.status != "fail":
            failed = row.metrics.failed(*own.metrics.violations)
            row.metrics = replace(failed, is_own_fault=True, passing_atol=own.metrics.passing_atol)


def _with_change(value: Value, before: Value, after: Value) -> Value:
    """Change a value as `before` changed into `after`: by as much if it holds floats, or else alike."""
    arrays = (value, before, after)
    if not all(isinstance(each, np.ndarray) and each.shape == np.shape(value) for each in arrays):
        return value if is_identical(before, after) else after
    if not is_float(dtype_of(value)):
        return np.where(after == before, value, after)
    with np.errstate(all="ignore"):
        change = np.where(after == before, 0, to_float64(after) - to_float64(before))
        return np.asarray(to_float64(value) + change).astype(value.dtype)
