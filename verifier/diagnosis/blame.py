"""Decide which part is at fault, from the error that each makes on the source's own values."""

from __future__ import annotations

from dataclasses import dataclass, replace
from enum import IntEnum
from pathlib import Path

from partitioner.common.errors import LoadError, RunError, SeamError, quoted
from partitioner.model import protos
from partitioner.model.graph import Graph
from partitioner.parts.findings import Finding
from partitioner.parts.part import Part
from partitioner.runtime.backend import BackendChoice
from verifier.diagnosis.nodes import Tracer
from verifier.results.records import CHAINED, ISOLATED, RECORDED, Blame, Row
from verifier.running.job import Job
from verifier.running.outcome import Outcome
from verifier.running.samples import Sample, Sampler, Task


class _Grounds(IntEnum):
    """Why a part is suspected, the strongest first."""

    FAILS_ALONE = 0
    STRAYS_BEFORE_A_FAILURE = 1
    STRAYS = 2


@dataclass(frozen=True)
class Suspect:
    """A part, with the sample that shows its fault, and either the problem or the row that does."""

    rank: tuple[_Grounds, float]  # the lowest is the best explanation
    task: Task
    evidence: Finding | Row

    @property
    def part(self) -> str:
        return self.evidence.part

    def blame(self) -> Blame:
        evidence = self.evidence
        if isinstance(evidence, Finding):
            reason = str(evidence.reason)
        else:
            reason = (
                evidence.metrics.complaint
                or "its own error is within tolerance, but grows later in the chain"
            )
        return Blame(evidence.part, None, evidence.tensor, sample=self.task.number, reason=reason)


class Suspicion:
    """Keeps the best suspect of all samples so far, and with it one sample's inputs."""

    def __init__(self, parts: list[Part]) -> None:
        self.best: Suspect | None = None
        self._positions = {part.file: position for position, part in enumerate(parts)}

    def add(self, task: Task, outcome: Outcome) -> None:
        suspect = self._suspect(task, outcome)
        if suspect and (self.best is None or suspect.rank < self.best.rank):
            self.best = suspect

    def _suspect(self, task: Task, outcome: Outcome) -> Suspect | None:
        """Take the first part that fails by itself; failing that, the one that strays most."""
        positions = self._positions
        failed = [row.part for row in outcome.rows if row.mode != ISOLATED and row.metrics.status == "fail"]
        failed += [problem.part for problem in outcome.problems]
        strays = [row for row in outcome.rows if row.mode != CHAINED and row.metrics.status != "exact"]
        if not failed:
            return _worst_stray(_Grounds.STRAYS, task, strays)
        first_failure = min(positions[part] for part in failed)
        strays = [row for row in strays if positions[row.part] <= first_failure]
        if failing := [row for row in strays if row.metrics.status == "fail"]:
            row = max((row for row in failing if row.part == failing[0].part), key=lambda row: row.badness)
            return Suspect((_Grounds.FAILS_ALONE, positions[row.part]), task, row)
        problem = outcome.own_problem
        if problem is None and outcome.problems and not strays:
            problem = outcome.problems[0]
        if problem is not None:
            return Suspect((_Grounds.FAILS_ALONE, positions[problem.part]), task, problem)
        return _worst_stray(_Grounds.STRAYS_BEFORE_A_FAILURE, task, strays)


def _worst_stray(grounds: _Grounds, task: Task, strays: list[Row]) -> Suspect | None:
    row = max(strays, key=lambda row: row.badness, default=None)
    return None if row is None else Suspect((grounds, -row.metrics.tolerance_used), task, row)


def blame_without_a_suspect(findings: list[Finding], rows: list[Row]) -> Blame:
    """The chain is broken or changed, or is inexact only by way of tensors that the source lacks."""
    if findings:
        return Blame(findings[0].part, findings[0].node, findings[0].tensor, reason=str(findings[0].reason))
    row = next(row for row in rows if row.mode != ISOLATED and row.metrics.status == "fail")
    return Blame(row.part, None, row.tensor, sample=row.sample, reason=row.metrics.complaint)


def blame_suspect(suspect: Suspect, job: Job, sampler: Sampler, folder: Path | None) -> Blame:
    """Narrow the blame to a node where that is possible, and write a reproducer into `folder`."""
    blame, evidence = suspect.blame(), suspect.evidence
    part = next(part for part in job.parts if part.file == suspect.part)
    if isinstance(evidence, Finding):
        return _traced(job, sampler.sample(suspect.task), part, blame, folder, will_not_run=True)
    if evidence.mode == RECORDED:  # what happened on a board cannot be run again here
        _require_same_noise(job, job.setup.backends.baseline, part, blame)
        return blame
    sample, doubts = sampler.sample(suspect.task), []
    for supplier in _hidden_suppliers(job, part):
        hidden = next(name for name in supplier.outputs if not job.source.has_tensor(name))
        found = _traced(job, sample, supplier, replace(blame, part=supplier.file, tensor=hidden), folder)
        if found.op:
            return found
        doubts.append(f"the fault may lie in {supplier.file}, before {hidden!r}")
    blame = _traced(job, sample, part, blame, folder)
    _require_same_noise(job, sample.baseline, part, blame)
    return replace(blame, reason="; ".join([blame.reason, *doubts]))


def _traced(
    job: Job, sample: Sample, part: Part, blame: Blame, folder: Path | None, will_not_run: bool = False
) -> Blame:
    try:
        return Tracer(job, sample, part).trace(blame, will_not_run, folder)
    except (LoadError, RunError):
        return blame  # the part stands blamed all the same


def _hidden_suppliers(job: Job, part: Part) -> list[Part]:
    """Return the parts that feed this one under names that the source lacks, and so went unjudged."""
    hidden = {name for name in part.inputs if not job.source.has_tensor(name)}
    suppliers = []
    for other in reversed(job.parts):
        if other is not part and hidden.intersection(other.outputs):
            suppliers.append(other)
            hidden.update(name for name in other.inputs if not job.source.has_tensor(name))
    return suppliers[::-1]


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
    if not choice.draws_as(baseline) and maker is not None and part.graph.is_random(maker):
        raise SeamError(
            f"cannot decide: {blame.part} draws random numbers at {blame.tensor!r}, and "
            f"{choice} draws other ones than {baseline.name}",
            "Run that part's device on the default backend, or switch the noise off with --value.",
        )


def _random_outputs(graph: Graph) -> set[str]:
    """Those of unseeded nodes, which are seeded by these names."""
    nodes = filter(protos.is_random, protos.all_nodes(graph.model.proto))
    return {node.output[0] for node in nodes if protos.attribute(node, "seed") is None}
