"""Take a sample along the chain, judging each part on what it is fed and on the source's own values."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeVar

import numpy as np

from onnx_seam.backends.base import BackendChoice, BackendNote
from onnx_seam.backends.runner import Runner
from onnx_seam.chain.parts import Finding, Part, Problem, Stepper
from onnx_seam.compare.boundaries import BoundaryEncodings
from onnx_seam.compare.comparator import Fetch, TensorComparator
from onnx_seam.compare.measurement import measure_converted, set_agreement
from onnx_seam.compare.metrics import TensorMetrics, Unchecked, Violation
from onnx_seam.compare.numerics import describe_shape, is_identical
from onnx_seam.compare.results import CHAINED, ISOLATED, RECORDED, TensorResult
from onnx_seam.compare.thresholds import GROSS_ERROR_DB
from onnx_seam.compare.tolerances import Limits
from onnx_seam.graph.encoding import Encoding
from onnx_seam.graph.tensors import Value, Values, dtype_name, dtype_of, half_between, spec_of_array
from onnx_seam.util.errors import LoadError, RunError, SeamError
from onnx_seam.util.messages import Kind
from onnx_seam.util.progress import with_progress
from verifier.job.board import Recordings
from verifier.job.job import Job
from verifier.job.memory import Trimmer
from verifier.results import StepPoint, TokenMiss
from verifier.samples.output_stats import OutputStats, empty_inputs, output_stats_of, sizes_at_one
from verifier.samples.sampler import Sample

T = TypeVar("T")


class BackendAtFault(SeamError):
    """A backend fails on a part, but on the unsplit source as well."""


class Comparer:
    """Keeps the parts' sessions from one sample to the next."""

    def __init__(self, job: Job) -> None:
        self._job, self._noise = job, NoiseMeter(job)
        self._runners = [job.part_runner(part, job.choice(part)) for part in job.parts]
        self._start = Stepper(job.parts, {}, keep=job.state)

    def compare(self, sample: Sample, is_last: bool = False, carried: Carried | None = None) -> SampleResult:
        """This uses the sample's tensors up. For the last one, each session is let go once it has run.

        In a loop, `carried` has the parts' own state, and is brought up to the next step.
        """
        job, outcome, carried = self._job, self._blank_outcome(sample), carried or Carried()
        noise = self._noise.measure(sample, is_last, carried)
        outcome.warnings += (
            f"there is no noise floor for {choice}, which cannot run the whole source: {cause}"
            for choice, cause in noise.failures.items()
        )
        walk = _Walk(job, sample, noise, outcome, carried, self._start.fork())
        steps = zip(job.parts, self._runners, strict=True)
        label = f"Sample {sample.number}: parts"
        for part, runner in steps if sample.turn else with_progress(steps, label, len(job.parts)):
            if not walk.step(part, runner):
                break
            if is_last:
                runner.release()
        walk.hand_on(carried)
        if all(row.metrics.status == "exact" for row in outcome.rows):
            outcome.rows = [row for row in outcome.rows if row.mode != ISOLATED]
        return outcome

    def _blank_outcome(self, sample: Sample) -> SampleResult:
        setup = self._job.setup
        outcome = SampleResult(
            sample.number,
            {name: _type_of(value) for name, value in sample.feeds.items()},
            {name: output_stats_of(sample.ref[name]) for name in self._job.outputs},
            sizes_at_one(setup.specs, sample.feeds) if sample.is_generated else set(),
            notes=list(sample.turn.notes if sample.turn else ()),
            empty=empty_inputs(self._job.source, sample.feeds),
            step=sample.step,
        )
        if sample.baseline != setup.backends.baseline:
            outcome.warnings.append(
                f"{setup.backends.baseline} cannot load the source, so {sample.baseline} ran it"
            )
        return outcome


def _type_of(value: Value) -> str:
    return str(spec_of_array(value)) if isinstance(value, np.ndarray) else describe_shape(value)


class _Walk:
    """One sample's way along the chain, which fills in its outcome."""

    def __init__(
        self, job: Job, sample: Sample, noise: Noise, outcome: SampleResult, carried: Carried, chain: Stepper
    ) -> None:
        self._job, self._sample, self._noise, self._outcome = job, sample, noise, outcome
        self._ref, self._referee = sample.ref, TensorComparator(job.source, sample.fetch)
        self._crossings = BoundaryEncodings(
            job.source, job.parts, sample.fetch, outcome.warnings, carried.forms
        )
        # What the parts would be fed if none of them made any error.
        self._ideal = sample.feeds | {name: sample.ref[name] for name in job.borrowed} | carried.ideal
        self._chain = chain
        chain.values = self._ideal | carried.values
        self._inexact = {name for name, value in carried.values.items() if value is not sample.feeds[name]}
        self._precision = dict(carried.precision)  # the half type that a tensor has been through
        self._trimmer = Trimmer()
        folders = job.setup.recorded
        self._recordings = (
            Recordings(folders[sample.number], job.parts, outcome.warnings) if folders else None
        )

    def step(self, part: Part, runner: Runner) -> bool:
        """Run and judge one part. Return whether the chain can go on."""
        made = self._from_board(part) or self._run(part, runner)
        if made is None:
            return False
        for name in self._chain.advance(made):
            self._ref.pop(name, None)
            self._ideal.pop(name, None)
        self._trimmer.count(made)
        return True

    def hand_on(self, carried: Carried) -> None:
        """Pass the state on to the next step of a loop."""
        pairs = self._sample.turn.pairs if self._sample.turn else {}
        carried.values |= fed_back(self._chain.values, pairs)
        carried.ideal |= fed_back(self._ideal, pairs)
        carried.precision |= fed_back(self._precision, pairs)
        carried.forms |= fed_back(self._crossings.forms, pairs)

    def _from_board(self, part: Part) -> Values | None:
        """Judge the part's recording, if it has one. The chain then goes on from the source's values."""
        if self._recordings is None:
            return None
        expected = self._crossings.ideals(part, self._ref, {})
        recording = self._recordings.read(part, expected)
        if recording is None:
            return None
        # No output is made from a recording, nor from what the parts before it would have fed it.
        unread = [row for row in self._outcome.rows if row.tensor in part.inputs]
        for row in [*unread, *self._judge(part, recording, RECORDED, 0)]:
            limits = self._job.setup.tolerances.of(row.tensor, row.part, row.device)
            row.metrics = _failed_if_unjudged(row, limits)
        self._ideal |= expected
        return recording | expected

    def _run(self, part: Part, runner: Runner) -> Values | None:
        read = [*part.inputs, *part.defaults]
        is_tainted = not self._inexact.isdisjoint(read)  # by the error of an earlier part or step
        chained = self._attempt(part, runner, {})
        self._note_run(part, runner)
        isolated = self._attempt(part, runner, self._ideal) if is_tainted else chained
        if isinstance(chained, Finding):
            self._require_capable_backend(part, chained)
            self._outcome.problems.append(chained)
            self._outcome.own_problem = isolated if isinstance(isolated, Finding) else None
            return None
        chained = self._outputs_of(part, chained)
        own_half = self._half_at_boundary(part, chained)
        half = max([own_half, *(self._precision.get(name, 0) for name in read)])
        rows = self._judge(part, chained, CHAINED, half)
        if not is_tainted:
            self._outcome.rows += map(TensorResult.as_isolated, rows)
        elif not isinstance(isolated, Finding):
            _add_own_faults(rows, self._judge(part, isolated, ISOLATED, own_half))
        statuses = {row.tensor: row.metrics.status for row in rows}
        for name, value in chained.items():
            if name not in statuses and name in self._chain.values:
                self._check_agreement(part, name, value, half)
            if statuses.get(name, "pass" if is_tainted else "exact") != "exact":
                self._inexact.add(name)
            self._precision[name] = half
        self._ideal |= self._crossings.ideals(part, self._ref, chained)
        return chained

    def _attempt(self, part: Part, runner: Runner, instead: Values) -> Values | Finding:
        """Run on the chain's values, but on those of `instead` wherever it has them."""
        held = self._chain.values
        feeds = self._crossings.fitted(part, ChainMap(instead, held) if instead else held)
        try:
            return self._chain.run(runner, self._sample.seed, feeds)
        except LoadError as error:
            problem = Problem.WILL_NOT_LOAD(cause=error.cause)
        except RunError as error:
            problem = Problem.WILL_NOT_RUN(sample=self._sample.place, cause=error.cause)
        return Finding(part.file, next(iter(part.outputs)), problem)

    def _require_capable_backend(self, part: Part, problem: Finding) -> None:
        """A part is not at fault for what its backend cannot do with the source either."""
        choice, baseline = self._job.choice(part), self._sample.baseline
        if choice not in self._noise.failures:
            return
        if not isinstance(self._attempt(part, self._job.part_runner(part, baseline), self._ideal), Finding):
            raise BackendAtFault(
                f"cannot decide: {choice} fails on the unsplit source as well as on {part.file}, "
                f"which {baseline.name} runs. On that part, {problem.reason}",
                "Give sizes that the backend takes with --shape or --dim, or run that part on another.",
            )

    def _outputs_of(self, part: Part, made: Values) -> Values:
        if len(made) > len(part.outputs) and self._outcome.overflow is None:
            self._outcome.overflow = first_overflow(self._job, part, made, self._sample.fetch)
        # An identical value is swapped for the source's own, which makes every later look at it free.
        return {
            name: self._ref[name]
            if name in self._ref and is_identical(made[name], self._ref[name])
            else made[name]
            for name in part.outputs
        }

    def _note_run(self, part: Part, runner: Runner) -> None:
        self._outcome.seconds[part.file] = runner.seconds
        self._outcome.load_seconds[part.file] = runner.load_seconds
        for note in runner.notes:
            if note.kind is BackendNote.TOOK_NOTHING:
                self._outcome.warnings.append(
                    f"{note} of some {part.device} parts, so those ran on the CPU and show nothing of "
                    "the device; the notes name them. Split with --provider to get parts that it takes"
                )
            else:  # the precision is the backend's, so it is said once for all parts
                self._outcome.notes.append(
                    str(note) if note.kind is BackendNote.PRECISION else f"{part.file}: {note}"
                )

    def _half_at_boundary(self, part: Part, made: Values) -> int:
        """Return the half type that the part's boundary has where the source does not, or the reverse."""
        held, specs = self._chain.values, part.inputs | part.defaults
        fed = [half_between(self._ref.get(n, held[n]), spec.dtype) for n, spec in specs.items() if n in held]
        given = [half_between(value, dtype_of(self._ref.get(name))) for name, value in made.items()]
        if half := max([*fed, *given]):
            self._outcome.warnings.append(
                f"{part.file} has {dtype_name(half)} at its boundary where the source does not, "
                "or the reverse: "
                f"its inputs and outputs were cast, and {dtype_name(half)} tolerances apply from there on"
            )
        return half

    def _judge(self, part: Part, outputs: Values, mode: str, half: int) -> list[TensorResult]:
        floors = self._noise.floors.get(self._job.choice(part), {})
        rows = []
        for name in filter(self._ref.__contains__, outputs):
            ref = self._ref[name]
            metrics = self._referee.measure(
                name,
                outputs[name],
                ref,
                self._limits(name, part),
                form=self._crossings.given(part, name, ref, outputs),
                precision=half,
                is_output=name in self._job.answers,
            )
            if name == self._job.scores:
                self._judge_tokens(metrics, outputs[name], ref, mode)
            role = "output" if name in self._job.outputs else "boundary"
            tolerances = self._job.setup.tolerances
            if metrics.objections and role == "boundary" and tolerances.excuses(name, part.file, part.device):
                excuse = Unchecked.EXCUSED(complaint=metrics.complaint)
                metrics = replace(metrics, status="pass", objections=(), unseen=excuse)
            rows.append(
                TensorResult(
                    self._sample.number,
                    part.file,
                    part.device,
                    name,
                    role,
                    mode,
                    metrics,
                    floors.get(name),
                    self._sample.step,
                )
            )
        self._outcome.rows += rows
        return rows

    def _judge_tokens(self, metrics: TensorMetrics, got: Value, ref: Value, mode: str) -> None:
        """In a decoder's loop only the next token counts, or a long prompt would outweigh the steps."""
        sample = self._sample
        if sample.turn is None or sample.turn.picks is None or np.shape(got) != ref.shape:
            return
        ours, theirs = sample.turn.picks(got), sample.turn.picks(ref)
        set_agreement(metrics, ours, theirs)
        for row in np.flatnonzero(ours != theirs)[:1] if mode == CHAINED else ():
            self._outcome.miss = TokenMiss(sample.step, sample.number, int(theirs[row]), int(ours[row]))

    def _limits(self, name: str, part: Part) -> Limits:
        """An aimed sample looks for a fault at the edge of what the model is for, where rounding is worse."""
        limits = self._job.limits(name, part)
        return limits.with_twice_the_noise() if self._sample.is_aimed else limits

    def _check_agreement(self, part: Part, name: str, value: Value, half: int) -> None:
        """Two parts make a tensor that the source lacks, so they can only be held to each other."""
        metrics = measure_converted(
            value, self._chain.values[name], self._job.limits(name, part), precision=half
        )
        if metrics.objections:
            problem = Finding(
                part.file, name, Problem.DISAGREEMENT(tensor=name, difference=metrics.complaint)
            )
            self._outcome.problems.append(problem)
            self._outcome.own_problem = self._outcome.own_problem or problem


def _add_own_faults(chained: list[TensorResult], isolated: list[TensorResult]) -> None:
    """A looser tolerance, or an opposite error, from an earlier part must not cover for this one."""
    for row, own in zip(chained, isolated, strict=True):
        if own.metrics.status == "fail" and row.metrics.status != "fail":
            failed = row.metrics.failed(*own.metrics.objections)
            row.metrics = replace(failed, is_own_fault=True, passing_atol=own.metrics.passing_atol)


def _failed_if_unjudged(row: TensorResult, limits: Limits) -> TensorMetrics:
    """For a boundary that is left to the outputs, by a top-1 limit or an excuse, and never reaches them."""
    metrics, sqnr = row.metrics, row.metrics.least_sqnr_db
    if row.role == "output" or metrics.status != "pass" or metrics.unseen is None:
        return metrics
    if metrics.unseen.kind is Unchecked.EXCUSED:
        is_as_finite = (metrics.nan_count, metrics.inf_count) == (
            metrics.ref_nan_count,
            metrics.ref_inf_count,
        )
        is_near = is_as_finite and metrics.sqnr_db is not None and sqnr >= GROSS_ERROR_DB
        return metrics if is_near else metrics.failed(Violation.UNANSWERED(**metrics.unseen.facts))
    if sqnr < GROSS_ERROR_DB and not (limits.has_metric or limits.has_value_limit):
        return metrics.failed(Violation.UNJUDGED(sqnr=sqnr))
    return metrics


@dataclass
class SampleResult:
    """One sample's result: numbers and words, no tensors."""

    sample: int
    inputs: dict[str, str]
    output_stats: dict[str, OutputStats]
    stuck: set[str]  # dynamic sizes that had to be 1
    rows: list[TensorResult] = field(default_factory=list)
    problems: list[Finding] = field(default_factory=list)
    own_problem: Finding | None = None  # one that the part has even on the source's values
    seconds: dict[str, float] = field(default_factory=dict)
    load_seconds: dict[str, float] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    overflow: Finding | None = None  # the first in the chain
    empty: set[str] = field(default_factory=set)  # inputs that held nothing
    step: int = 0
    miss: TokenMiss | None = None  # the first
    # Where it gathers the steps of a loop:
    points: list[StepPoint] = field(default_factory=list)
    telling: SampleResult | None = None  # the step to look at more closely


class Overflow(Kind):
    KNOWN = (
        "the {op} node {label!r} overflows float16 at {tensor!r}: "
        "the source's values reach {peak:.3g}, and float16 ends at 65504"
    )
    UNNAMED = "the {op} node {label!r} overflows float16 at {tensor!r}"


def first_overflow(job: Job, part: Part, made: Values, fetch: Fetch) -> Finding | None:
    """`made` holds the part's gauges. Only +Inf counts, since -Inf is what a mask is meant to give."""
    for gauge in job.peak_gauges(part, job.choice(part)):
        if not np.isposinf(made[gauge.name]).any():
            continue
        index = part.graph.producer[gauge.tensor]
        node = part.graph.nodes[index]
        facts = {"op": node.op_type, "label": part.graph.label(index), "tensor": gauge.tensor}
        reason = Overflow.UNNAMED(**facts)
        if job.source.has_tensor(gauge.tensor):
            peak = float(np.max(fetch(gauge.tensor), initial=0))
            if not np.isfinite(peak):
                continue  # the source's is no better
            reason = Overflow.KNOWN(**facts, peak=peak) if peak > float(np.finfo(np.float16).max) else reason
        return Finding(part.file, gauge.tensor, reason, node.name or None)
    return None


@dataclass
class Carried:
    """All by the name of the input that takes it. It is empty at the first step."""

    values: Values = field(default_factory=dict)
    ideal: Values = field(default_factory=dict)  # the source's, in the form that the parts give theirs
    precision: dict[str, int] = field(default_factory=dict)  # the half type that a value has been through
    forms: dict[str, Encoding] = field(default_factory=dict)  # of those that a compiler converted
    unsplit: dict[BackendChoice, Values] = field(default_factory=dict)  # for each backend's noise floor


def fed_back(made: Mapping[str, T], pairs: Mapping[str, str]) -> dict[str, T]:
    return {name: made[output] for output, name in pairs.items() if output in made}


class Noise(NamedTuple):
    floors: dict[BackendChoice, dict[str, float | None]]  # the largest error in each tensor
    failures: dict[BackendChoice, str]  # why a backend cannot run the whole source


class NoiseMeter:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._choices = list(dict.fromkeys(map(job.choice, job.parts)))
        self._runners: dict[BackendChoice, Runner] = {}
        self._unloadable: dict[BackendChoice, str] = {}

    def measure(self, sample: Sample, is_last: bool, carried: Carried) -> Noise:
        noise = Noise({}, dict(self._unloadable))
        for choice in self._choices:
            if choice == sample.baseline or choice in self._unloadable:
                continue
            if choice not in self._runners:
                self._runners[choice] = self._job.source_runner(choice)
            try:
                own_state = carried.unsplit.setdefault(choice, {})
                outputs = self._runners[choice].run(sample.feeds | own_state, sample.seed)
            except (LoadError, RunError) as error:
                noise.failures[choice] = error.cause
                if isinstance(error, LoadError):
                    self._unloadable[choice] = error.cause
            else:
                own_state |= fed_back(outputs, sample.turn.pairs if sample.turn else {})
                judge = TensorComparator(self._job.source, sample.fetch)
                took_nothing = any(
                    note.kind is BackendNote.TOOK_NOTHING for note in self._runners[choice].notes
                )
                noise.floors[choice] = {
                    name: judge.measure(name, value, sample.ref[name], Limits()).max_abs_error
                    for name, value in outputs.items()
                    if not took_nothing  # it would be the CPU's floor, which is 0
                }
            if is_last:
                self._runners[choice].release()
        return noise
