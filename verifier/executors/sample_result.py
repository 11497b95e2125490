"""Evaluate one sample for `verify`, with the noise floor and the facts that its warnings need."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import numpy as np

from onnx_seam.backends.base import BackendChoice
from onnx_seam.chain.parts import Part
from onnx_seam.compare.engine import evaluate
from onnx_seam.compare.evaluation import Evaluation
from onnx_seam.compare.numerics import describe_shape
from onnx_seam.compare.results import CHAINED, RECORDED, TensorResult
from onnx_seam.compare.runs import Sample
from onnx_seam.graph.tensors import Value, spec_of_array
from onnx_seam.util.errors import SeamError
from onnx_seam.util.messages import Kind
from verifier.executors.noise_floor import NoiseFloor
from verifier.job.board import Recordings, export_sample
from verifier.job.job import Job
from verifier.results import StepPoint
from verifier.samples.output_stats import OutputStats, SampleStats, dims_at_one, empty_inputs


class BackendAtFault(SeamError):
    """A backend fails on a part, but on the unsplit source as well."""


class SourceWarning(Kind):
    """A backend that cannot run the unsplit source."""

    NO_NOISE_FLOOR = "there is no noise floor for {backend}, which cannot run the whole source: {cause}"
    OTHER_BACKEND = "{usual} cannot load the source, so {used} ran it"


@dataclass
class SampleResult:
    """What one sample showed, or one step of a loop: numbers and words, no tensors."""

    sample: int
    step: int
    input_types: dict[str, str]
    stats: SampleStats
    evaluation: Evaluation = field(default_factory=Evaluation)
    recordings: set[tuple[str, int, int]] = field(default_factory=set)  # the part, sample and step of each
    # Only in the result of a whole loop:
    points: list[StepPoint] = field(default_factory=list)
    worst_step: SampleResult | None = None
    uses_state: bool | None = None  # the source's outputs depend on it; None if no step had any
    unknown_inputs: list[str] = field(default_factory=list)  # integers that stayed the same, with no role


class SampleEvaluator:
    """Evaluates a job's parts on one sample after another, and keeps their sessions in between."""

    def __init__(self, job: Job) -> None:
        self._job, self._candidate = job, job.new_candidate()
        others = set(map(job.choice, job.parts)) - {job.setup.backends.baseline}
        self._noise_floors = {
            choice: NoiseFloor(job, choice) for choice in sorted(others, key=str) if not job.setup.uncached
        }

    def compare(self, sample: Sample, *, is_generated: bool, is_last: bool = False) -> SampleResult:
        """Evaluate the parts on one sample, which may be emptied on the way.

        On the last one, each session is let go as soon as it has run.
        """
        job, setup = self._job, self._job.setup
        result = SampleResult(
            sample=sample.number,
            step=sample.step or 0,
            input_types={name: _type_of(value) for name, value in sample.feeds.items()},
            stats=SampleStats(
                outputs={name: OutputStats.of(sample.ref[name]) for name in job.outputs},
                dims_at_one=dims_at_one(setup.specs, sample.feeds)
                if is_generated and not setup.uncached
                else set(),
                empty_inputs=empty_inputs(job.source, sample.feeds) if not setup.uncached else set(),
            ),
        )
        evaluation, diagnostics = result.evaluation, result.evaluation.diagnostics
        if sample.baseline != setup.backends.baseline:
            diagnostics.warn(SourceWarning.OTHER_BACKEND(usual=setup.backends.baseline, used=sample.baseline))
        if setup.export:
            export_sample(
                setup.export, job.source, job.parts, sample, setup.loop.steps if setup.loop else None
            )
        self._evaluate(sample, evaluation, is_last)
        result.recordings = (
            {(row.part, sample.number, row.step) for row in evaluation.rows if row.mode == RECORDED}
            if setup.recorded
            else set()
        )
        if evaluation.status == "fail":
            self._add_noise_floors(evaluation, sample)
        return result

    def _add_noise_floors(self, evaluation: Evaluation, sample: Sample) -> None:
        """Show beside each error of a failing sample what the backend does to the unsplit source."""
        backends = self._job.setup.backends
        others = {choice: each for choice, each in self._noise_floors.items() if choice != sample.baseline}
        floors = {choice: each.errors(sample) for choice, each in others.items()}
        failures = {choice: each.failure for choice, each in others.items() if each.failure}
        for choice, cause in failures.items():
            evaluation.diagnostics.warn(SourceWarning.NO_NOISE_FLOOR(backend=choice, cause=cause))
        self._require_capable_backend(evaluation, sample, failures)

        def with_floor(row: TensorResult) -> TensorResult:
            """A part that runs as the source does has no floor of its own, but inherits the others'."""
            choice = backends.of(row.device)
            inherits = choice not in floors and row.mode == CHAINED and row.metrics.status != "exact"
            errors = (each.get(row.tensor) for own, each in floors.items() if inherits or own == choice)
            row.noise_floor = max((error for error in errors if error is not None), default=None)
            return row

        evaluation.rows.amend(with_floor)

    def _evaluate(self, sample: Sample, evaluation: Evaluation, is_last: bool) -> None:
        """Add the sample's results to `evaluation`, with a board's recordings in place of those parts."""
        job, setup = self._job, self._job.setup
        if setup.recorded:
            recordings = Recordings(
                setup.recorded[sample.number][sample.step or 0], job.parts, evaluation.diagnostics
            )
            sample = replace(sample, recorded=recordings.read)
        reference = job.reference_on(sample.baseline)
        sample = replace(sample, is_single_use=not self._noise_floors)
        evaluation.merge(evaluate(reference, self._candidate, [sample], setup.tolerances, release=is_last))

    def _require_capable_backend(
        self, evaluation: Evaluation, sample: Sample, failures: dict[BackendChoice, str]
    ) -> None:
        """Refuse to blame a part for what its backend cannot do with the source either."""
        if (problem := evaluation.backend_problem) is None:
            return
        part = self._job.parts_by_file[problem.part]
        if (choice := self._job.choice(part)) in failures:
            raise BackendAtFault(
                f"cannot decide: {choice} fails on the unsplit source as well as on {problem.part}, "
                f"which {sample.baseline.name} runs. On that part, {problem.reason}",
                _backend_failure_remedy(part),
            )


def _backend_failure_remedy(part: Part) -> str:
    """Say what may help a sound part that its backend cannot run. Sizes may only if it leaves some open."""
    remedy = "Give partition that backend or provider, and it moves the nodes that fail there."
    is_static = all(spec.is_static for spec in part.inputs.values())
    return remedy if is_static else f"{remedy} Or give sizes that the backend takes, with --shape or --dim."


def _type_of(value: Value) -> str:
    return str(spec_of_array(value)) if isinstance(value, np.ndarray) else describe_shape(value)
