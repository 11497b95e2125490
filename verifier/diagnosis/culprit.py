"""Turn the best suspect into the blame that the user sees."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path

from partitioner.common.errors import LoadError, RunError, SeamError, quoted
from partitioner.model import protos
from partitioner.model.graph import Graph
from partitioner.parts.loading import Part
from verifier.diagnosis.blame import Suspect
from verifier.diagnosis.nodes import Tracer
from verifier.judging.tally import Collected
from verifier.results.records import Blame, Finding
from verifier.running.comparing import Comparer


def _random_outputs(graph: Graph) -> set[str]:
    """Those of unseeded nodes, which are seeded by these names."""
    nodes = filter(protos.is_random, protos.all_nodes(graph.model.proto))
    return {node.output[0] for node in nodes if protos.attribute(node, "seed") is None}


@dataclass(frozen=True)
class Culprit:
    source: Graph
    parts: list[Part]
    folder: Path | None  # where a reproducer goes

    def name(self, comparer: Comparer | None, collected: Collected, findings: list[Finding]) -> Blame:
        suspect = collected.suspect
        if comparer is None or suspect is None or collected.verdict != "fail":
            if not findings:  # inexact only by way of tensors that the source lacks
                row = next(row for row in collected.deciding_rows if row.metrics.status == "fail")
                return Blame(row.part, None, row.tensor, sample=row.sample, reason=row.metrics.reason)
            return Blame(findings[0].part, findings[0].node, findings[0].tensor, reason=findings[0].message)
        blame = suspect.blame
        part = next(part for part in self.parts if part.file == blame.part)
        will_not_run = any(problem.message == blame.reason for problem in collected.problems.values())
        for earlier in self._hidden_suppliers(part) if suspect.can_rerun and not will_not_run else ():
            made = next(name for name in earlier.graph.outputs if not self.source.has_tensor(name))
            found = self._traced(
                comparer, earlier, replace(blame, part=earlier.file, tensor=made), suspect, False
            )
            if found.op:
                return found
            blame = replace(
                blame, reason=f"{blame.reason}; the fault may lie in {earlier.file}, before {made!r}"
            )
        if suspect.can_rerun:
            traced = self._traced(comparer, part, blame, suspect, will_not_run)
            blame = (
                replace(traced, reason=traced.reason + blame.reason.removeprefix(suspect.blame.reason))
                if traced.op
                else blame
            )
        if not will_not_run:
            self._require_same_noise(comparer, part, blame)
        return blame

    def _traced(
        self, comparer: Comparer, part: Part, blame: Blame, suspect: Suspect, will_not_run: bool
    ) -> Blame:
        try:
            return Tracer(comparer, part, blame.sample or 0, suspect.feeds).trace(
                blame, will_not_run, self.folder
            )
        except (LoadError, RunError):
            return blame  # the part stands blamed all the same

    def _hidden_suppliers(self, part: Part) -> list[Part]:
        """Return the parts that feed this one under names that the source lacks, and so went unjudged."""
        hidden = {name for name in part.graph.inputs if not self.source.has_tensor(name)}
        suppliers = []
        for other in reversed(self.parts):
            if other is not part and hidden.intersection(other.graph.outputs):
                suppliers.append(other)
                hidden.update(name for name in other.graph.inputs if not self.source.has_tensor(name))
        return suppliers[::-1]

    def _require_same_noise(self, comparer: Comparer, part: Part, blame: Blame) -> None:
        """A mismatch says nothing where the part could not have drawn the source's random numbers."""
        ours, theirs = (_random_outputs(graph) for graph in (part.graph, self.source))
        lost = theirs.difference(*(_random_outputs(other.graph) for other in self.parts)) if ours else set()
        if lost and ours - theirs:
            raise SeamError(
                f"cannot decide: {blame.part} draws random numbers under other "
                f"names than the source ({quoted(sorted(lost))})",
                "Keep the names of random nodes' outputs, "
                "give both the same seed attribute, or switch the noise off.",
            )
        is_foreign = comparer.choice(part).name != comparer.baseline.name or comparer.choice(part).provider
        maker = part.graph.producer.get(blame.tensor)
        if is_foreign and maker is not None and part.graph.is_random(maker):
            raise SeamError(
                f"cannot decide: {blame.part} draws random numbers at {blame.tensor!r}, and "
                f"{comparer.choice(part)} draws other ones than {comparer.baseline.name}",
                "Run that part's device on the default backend, or switch the noise off with --value.",
            )
