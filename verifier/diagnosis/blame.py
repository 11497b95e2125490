"""Decide which part is at fault, from the error that each makes on the source's own values."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import IntEnum
from pathlib import Path

from onnx_seam.backends.base import BackendChoice
from onnx_seam.chain.parts import Finding, Part
from onnx_seam.compare.evaluation import Evaluation
from onnx_seam.compare.results import CHAINED, ISOLATED, RECORDED, TensorResult
from onnx_seam.graph import protos
from onnx_seam.graph.index import Graph
from onnx_seam.util.errors import LoadError, RunError, SeamError
from onnx_seam.util.messages import quoted
from verifier.diagnosis.faulty_layer import Tracer, figure
from verifier.job.job import Job
from verifier.results import Blame
from verifier.samples.sampler import Sampler
from verifier.samples.tasks import Task


class _Grounds(IntEnum):
    """Why a part is suspected, the strongest first."""

    BREAKS = 0
    FAILS = 1
    MISPICKS = 2
    STRAYS = 3


@dataclass(frozen=True)
class Suspect:
    """A part, with the sample that shows its fault, and either the problem or the row that does."""

    rank: tuple[_Grounds, float]  # the lowest is the best explanation
    task: Task
    evidence: Finding | TensorResult
    rows: list[TensorResult]  # the sample's, apart from the exact ones

    @property
    def part(self) -> str:
        return self.evidence.part

    def blame(self, missed_rate: str | None) -> Blame:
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


class SuspectTracker:
    """Keeps the best suspect of all samples so far, and with it one sample's inputs."""

    def __init__(self, parts: list[Part]) -> None:
        self.best: Suspect | None = None
        self._positions = {part.file: position for position, part in enumerate(parts)}

    def add(self, task: Task, outcome: Evaluation) -> None:
        suspect = self._suspect(task, outcome)
        if suspect and (self.best is None or suspect.rank < self.best.rank):
            self.best = suspect

    def _suspect(self, task: Task, outcome: Evaluation) -> Suspect | None:
        """Take the first part that fails by itself; failing that, the one that strays most."""
        positions = self._positions
        rows = [row for row in outcome.rows if row.metrics.status != "exact"]
        failed = [row for row in rows if row.mode != ISOLATED and row.metrics.status == "fail"]
        strays = [row for row in rows if row.mode != CHAINED]
        if not failed and not outcome.problems:
            worst = _worst(strays)
            mispicks = any(
                row.mode != ISOLATED and row.metrics.top1_agreement not in (None, 1) for row in rows
            )
            grounds = _Grounds.MISPICKS if mispicks else _Grounds.STRAYS
            return Suspect((grounds, _severity([worst])), task, worst, rows) if worst else None
        at_fault = [row.part for row in failed] + [part for part, _ in outcome.problems]
        first_failure = min(positions[part] for part in at_fault)
        strays = [row for row in strays if positions[row.part] <= first_failure]
        failing = [row for row in strays if row.metrics.status == "fail"]
        problem = outcome.own_problem or next(iter(outcome.problems.values() if not strays else ()), None)
        if problem is not None:
            return Suspect((_Grounds.BREAKS, positions[problem.part]), task, problem, rows)
        worst = _worst([row for row in failing if row.part == failing[0].part] or strays)
        return Suspect((_Grounds.FAILS, _severity(failed)), task, worst, rows) if worst else None


def _worst(rows: list[TensorResult]) -> TensorResult | None:
    return max(rows, key=lambda row: row.severity_key, default=None)


def _severity(rows: list[TensorResult]) -> float:
    """Lower is worse. The sample that fails worst shows best which layer is at fault."""
    return min((figure(row.metrics) for row in rows), default=-math.inf)


def blame_without_a_suspect(findings: list[Finding], failing: Iterator[TensorResult]) -> Blame:
    """The chain is broken or changed, or is inexact only by way of tensors that the source lacks."""
    if findings:
        return Blame(findings[0].part, findings[0].node, findings[0].tensor, reason=str(findings[0].reason))
    row = next(failing)
    return Blame(row.part, None, row.tensor, sample=row.sample, reason=row.metrics.explanation)


def blame_suspect(
    suspect: Suspect,
    job: Job,
    sampler: Sampler,
    changes: list[Finding],
    folder: Path | None,
    missed_rate: str | None,
) -> Blame:
    """Narrow the blame to a node where that is possible, and write a reproducer into `folder`.

    `missed_rate` is the complaint about top-1 agreement, if nothing else fails.
    """
    blame, evidence = suspect.blame(missed_rate), suspect.evidence
    parts = {part.file: part for part in job.parts}
    if (
        isinstance(evidence, TensorResult) and evidence.mode == RECORDED
    ):  # what a board did cannot be run again here
        _require_same_noise(job, job.setup.backends.baseline, parts[blame.part], blame)
        return blame
    sample = sampler.sample(suspect.task)
    tracer = Tracer(job, sample, changes, folder, missed_rate)
    try:
        if isinstance(evidence, Finding):
            return tracer.breaking(_with_suppliers(job, {blame.part}), blame)
        straying = {row.part for row in suspect.rows if row.mode == ISOLATED}
        blame = tracer.costliest(_with_suppliers(job, straying), _to_explain(suspect.rows), blame)
    except (LoadError, RunError):
        pass  # the source cannot be run in pieces, and the part stands blamed all the same
    _require_same_noise(job, sample.baseline, parts[blame.part], blame)
    doubts = [] if blame.op else [part.file for part in _with_suppliers(job, {blame.part})[:-1]]
    return (
        replace(blame, reason=f"{blame.reason}; the fault may lie in {quoted(doubts)}") if doubts else blame
    )


def _to_explain(rows: list[TensorResult]) -> list[TensorResult]:
    """Take the outputs that fail; or else the boundaries that do; or else whatever differs."""
    chained = [row for row in rows if row.mode == CHAINED]
    failing = [row for row in chained if row.metrics.status == "fail"]
    return [row for row in failing if row.role == "output"] or failing or chained or rows


def _with_suppliers(job: Job, files: set[str]) -> list[Part]:
    """Add the parts that feed these under names that the source lacks, and so went unjudged."""
    hidden: set[str] = set()
    found = []
    for part in reversed(job.parts):
        if part.file in files or hidden.intersection(part.outputs):
            found.append(part)
            hidden.update(name for name in part.inputs if not job.source.has_tensor(name))
    return found[::-1]


def _require_same_noise(job: Job, baseline: BackendChoice, part: Part, blame: Blame) -> None:
    """A mismatch says nothing where the part could not have drawn the source's random numbers."""
    theirs = _random_outputs(job.source)
    if _random_outputs(part.graph) - theirs:
        lost = theirs.difference(*(_random_outputs(other.graph) for other in job.parts))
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
    """Those of unseeded nodes, which are seeded by these names."""
    nodes = filter(protos.is_random, protos.all_nodes(graph.model.proto))
    return {node.output[0] for node in nodes if protos.attribute(node, "seed") is None}
