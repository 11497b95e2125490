"""Decide which part is at fault, from the error that each makes on the source's own values."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import IntEnum
from pathlib import Path

from onnx_seam.backends.base import BackendChoice
from onnx_seam.chain.parts import Finding, Part
from onnx_seam.compare.engine import evaluate
from onnx_seam.compare.evaluation import Evaluation
from onnx_seam.compare.results import CHAINED, ISOLATED, RECORDED, TensorResult
from onnx_seam.compare.runs import Sample
from onnx_seam.graph import protos
from onnx_seam.graph.index import Graph
from onnx_seam.util.errors import LoadError, RunError, SeamError
from onnx_seam.util.messages import quoted
from verifier.diagnosis.faulty_layer import FaultyLayerSearch
from verifier.job.job import Job
from verifier.results import Blame
from verifier.samples.tasks import Task

logger = logging.getLogger(__name__)


class _FaultKind(IntEnum):
    """How a part goes wrong on a sample, the gravest first."""

    WILL_NOT_RUN = 0
    OVER_LIMIT = 1
    OTHER_DECISION = 2
    INEXACT = 3


@dataclass(frozen=True)
class PartFault:
    """A part that may be at fault, with the sample that shows it, and the problem or the row that does."""

    rank: tuple[_FaultKind, float]  # the lowest is the best explanation
    task: Task
    evidence: Finding | TensorResult
    rows: list[TensorResult]  # the sample's, apart from the exact ones

    @property
    def part(self) -> str:
        return self.evidence.part

    def blame(self, missed_rate: str | None) -> Blame:
        """Blame the part as a whole, with no node."""
        evidence = self.evidence
        if isinstance(evidence, Finding):
            reason = str(evidence.reason)
        else:
            reason = evidence.metrics.explanation or (
                f"its own error changes what the model picks: {missed_rate}"
                if missed_rate
                else "its own error is within tolerance, but grows later in the chain"
            )
        return Blame(
            evidence.part, None, evidence.tensor, sample=self.task.number, reason=reason, step=self.task.step
        )


class FaultTracker:
    """Keeps the clearest fault of all samples so far, and with it one sample's inputs."""

    def __init__(self, parts: list[Part]) -> None:
        self.best: PartFault | None = None
        self._positions = {part.file: position for position, part in enumerate(parts)}

    def add(self, task: Task, evaluation: Evaluation) -> None:
        """Take one sample's results."""
        fault = self._fault_in(task, evaluation)
        if fault and (self.best is None or fault.rank < self.best.rank):
            self.best = fault

    def _fault_in(self, task: Task, evaluation: Evaluation) -> PartFault | None:
        """Find the first part that fails by itself; or else the one with the largest error of its own."""
        positions = self._positions
        rows = [row for row in evaluation.rows if row.metrics.status != "exact"]
        failed = [row for row in rows if row.mode != ISOLATED and row.metrics.status == "fail"]
        own_errors = [row for row in rows if row.mode != CHAINED]
        if not failed and not evaluation.problems:
            worst = _worst(own_errors)
            deciding = [row for row in rows if row.mode != ISOLATED and row.metrics.picks_otherwise]
            kind = _FaultKind.OTHER_DECISION if deciding else _FaultKind.INEXACT
            on_task = [row for row in deciding if row.metrics.task_db is not None]
            return PartFault((kind, _severity(on_task or [worst])), task, worst, rows) if worst else None
        at_fault = [row.part for row in failed] + [part for part, _ in evaluation.problems]
        first_failure = min(positions[part] for part in at_fault)
        own_errors = [row for row in own_errors if positions[row.part] <= first_failure]
        failing = [row for row in own_errors if row.metrics.status == "fail"]
        problem = evaluation.own_problem or next(
            iter(evaluation.problems.values() if not own_errors else ()), None
        )
        if problem is not None:
            return PartFault((_FaultKind.WILL_NOT_RUN, positions[problem.part]), task, problem, rows)
        worst = _worst([row for row in failing if row.part == failing[0].part] or own_errors)
        return PartFault((_FaultKind.OVER_LIMIT, _severity(failed)), task, worst, rows) if worst else None


def _worst(rows: list[TensorResult]) -> TensorResult | None:
    return max(rows, key=lambda row: row.severity_key, default=None)


def _severity(rows: list[TensorResult]) -> float:
    """Return the rows' least SQNR. The sample that fails worst shows best which layer is at fault."""
    return min((row.metrics.blame_db for row in rows), default=-math.inf)


def blame_from_findings(findings: list[Finding], failing: Iterator[TensorResult]) -> Blame:
    """Blame the first finding, or else the first failing row, where no part shows an error of its own.

    The chain is then broken or changed, or is inexact only by way of tensors that the source lacks.
    """
    if findings:
        return Blame(findings[0].part, findings[0].node, findings[0].tensor, reason=findings[0].reason)
    row = next(failing)
    return Blame(row.part, None, row.tensor, sample=row.sample, reason=row.metrics.explanation)


def blame_fault(
    fault: PartFault,
    job: Job,
    sample: Sample,
    changes: list[Finding],
    *,
    folder: Path | None,
    missed_rate: str | None,
    wrong_layer: str | None = None,
) -> Blame:
    """Narrow the blame to a node where that is possible, and write a reproducer into `folder`.

    `missed_rate` is the complaint about a task or top-1, if nothing else fails. `wrong_layer` is the
    result of a layer that a probe has shown to be wrong, among others that are only noisy.
    """
    blame, evidence = fault.blame(missed_rate), fault.evidence
    logger.info("Sample %d shows the fault best, in %s at %r", fault.task.number, blame.part, blame.tensor)
    if isinstance(evidence, TensorResult) and evidence.mode == RECORDED:
        # What a board did cannot be run again here.
        _require_same_noise(job, job.setup.backends.baseline, blame)
        return blame
    if job.parts_by_file[blame.part].compiled and _passes_plain(job, sample):
        return replace(
            blame, reason=f"the plain part is right, and its compiled files are not: {blame.reason}"
        )
    search = FaultyLayerSearch(job, sample, changes, folder=folder, missed_rate=missed_rate)
    try:
        if isinstance(evidence, Finding):
            return search.blame_run_failure(_with_uncompared_producers(job, {blame.part}), blame)
        inexact = {row.part for row in fault.rows if row.mode == ISOLATED}
        blame = search.blame_mismatch(
            _with_uncompared_producers(job, inexact), _rows_to_explain(fault.rows), blame, wrong_layer
        )
    except (LoadError, RunError) as error:
        # Going on without that layer could name a wrong node. The part is to blame all the same.
        logger.info("Cannot name a node, as the source does not run in pieces: %s", error.cause)
    _require_same_noise(job, sample.baseline, blame)
    earlier = [] if blame.op else [part.file for part in _with_uncompared_producers(job, {blame.part})[:-1]]
    return (
        replace(blame, reason=f"{blame.reason}; the fault may lie in {quoted(earlier)}") if earlier else blame
    )


def _passes_plain(job: Job, sample: Sample) -> bool:
    """Tell whether the sample passes once the devices run the plain parts, and not their compiled files."""
    plain = replace(job, parts=[replace(part, compiled=()) for part in job.parts])
    evaluation = evaluate(
        plain.reference_on(sample.baseline), plain.candidate, [sample], job.setup.tolerances
    )
    return not (evaluation.problems or evaluation.failing_samples)


def _rows_to_explain(rows: list[TensorResult]) -> list[TensorResult]:
    """Choose the tensors to measure effects on: the failing outputs; or boundaries; or whatever differs."""
    chained = [row for row in rows if row.mode == CHAINED]
    failing = [row for row in chained if row.metrics.status == "fail"]
    on_task = [row for row in chained if row.metrics.min_agreement is not None]
    return [row for row in failing if row.role == "output"] or failing or on_task or chained or rows


def _with_uncompared_producers(job: Job, files: set[str]) -> list[Part]:
    """Return these parts, and those that feed them tensors which the source lacks and nothing compared."""
    uncompared: set[str] = set()
    found = []
    for part in reversed(job.parts):
        if part.file in files or uncompared.intersection(part.outputs):
            found.append(part)
            uncompared.update(name for name in part.inputs if not job.source.has_tensor(name))
    return found[::-1]


def _require_same_noise(job: Job, baseline: BackendChoice, blame: Blame) -> None:
    """Raise if the part could not have drawn the source's random numbers, so that a mismatch says nothing."""
    part, in_source = job.parts_by_file[blame.part], _random_outputs(job.source)
    if _random_outputs(part.graph) - in_source:
        lost = in_source.difference(*(_random_outputs(other.graph) for other in job.parts))
        if lost:
            raise SeamError(
                f"cannot decide: {blame.part} draws random numbers under other "
                f"names than the source ({quoted(sorted(lost))})",
                "Keep the names of random nodes' outputs, "
                "give both the same seed attribute, or switch the noise off.",
            )
    choice, maker = job.choice(part), part.graph.producer.get(blame.tensor)
    if not choice.has_same_random_stream(baseline) and maker is not None and part.graph.is_random(maker):
        raise SeamError(
            f"cannot decide: {blame.part} draws random numbers at {blame.tensor!r}, and "
            f"{choice} draws other ones than {baseline.name}",
            "Run that part's device on the default backend, or switch the noise off with --value.",
        )


def _random_outputs(graph: Graph) -> set[str]:
    """Return the outputs of the random nodes that have no seed, and so are seeded by these names."""
    nodes = filter(protos.is_random, protos.all_nodes(graph.model.proto))
    return {node.output[0] for node in nodes if protos.attribute(node, "seed") is None}
