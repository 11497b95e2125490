"""One verification, from loaded models to a Result."""

from __future__ import annotations

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

from partitioner.common.errors import SeamError
from partitioner.common.progress import tracked
from partitioner.model.graph import Graph
from partitioner.model.storage.hashing import Hashes
from partitioner.parts.loading import PartSet, wiring_problems
from verifier.diagnosis.culprit import Culprit
from verifier.judging import warnings as caveats
from verifier.judging.structure import find_changes
from verifier.judging.tally import Collected
from verifier.results.records import RECORDED, Finding, Result
from verifier.running.comparing import Comparer
from verifier.running.profiling import profile_parts
from verifier.running.spreading import Task, open_executor
from verifier.running.walk import Setup


@dataclass(frozen=True)
class Verification:
    source: Graph
    found: PartSet
    setup: Setup
    jobs: int
    scheduler: str | None
    profile: bool
    folder: Path | None  # the report's, while it is being written

    def run(self, tasks: Iterable[Task], count: int, run: dict[str, Any], warnings: list[str]) -> Result:
        source, parts = self.source, self.found.parts
        collected = Collected(parts)
        broken = self.found.unreadable or wiring_problems(parts, source.inputs, source.outputs)
        collected.add_problems(broken)
        # Reading and hashing weights leaves the interpreter free, as running a model does, so they overlap.
        with ThreadPoolExecutor(1) as background, Hashes(caveats.files_with_hashes(self.found)) as hashes:
            structure = background.submit(find_changes, source, parts) if parts else None
            comparer = None if broken else Comparer(source, parts, self.setup)
            if self.folder:
                background.submit(import_module, "pandas")
            if comparer:
                with open_executor(comparer, self.jobs, self.scheduler) as executor:
                    for (_, feeds), outcome in tracked(executor.run(tasks), "Samples", count):
                        collected.add(outcome, feeds)
            changes = structure.result() if structure else []
            warnings = [*warnings, *caveats.hash_warnings(source, self.found, hashes, changes)]
        collected.apply_top1(self.setup.tolerances)
        verdict = "fail" if changes and self.setup.tolerances.general.exact else collected.verdict
        if comparer:
            self._require_evidence(collected, verdict, changes)
            warnings += self._warnings(collected, verdict, changes)
        blame = (
            Culprit(source, parts, self.folder).name(comparer, collected, [*broken, *changes])
            if verdict == "fail"
            else None
        )
        run = run | {"samples": collected.samples, "input_types": collected.inputs}
        if comparer and self.profile:
            run["profile"] = profile_parts(comparer, collected.first_feeds, self.folder)
        return Result(
            verdict=verdict,
            structure="modified" if changes or broken else "identical",
            blame=blame,
            warnings=warnings,
            notes=[*collected.notes, *collected.recording_notes()],
            problems=list(collected.problems.values()),
            changes=changes,
            parts=list(collected.summaries(self.setup.backends)),
            report=None,
            run=run,
            rows=collected.rows,
        )

    def _require_evidence(self, collected: Collected, verdict: str, changes: list[Finding]) -> None:
        if self.setup.recorded and not any(row.mode == RECORDED for row in collected.rows):
            raise SeamError(
                f"{self.setup.recorded[0].parent} holds no recorded outputs",
                "Beside a part's expected_N files, save output_N.npy, output_N.bin or outputs.npz.",
            )
        has_finite = any(row.metrics.finite for row in collected.deciding_rows)
        # A changed part is known to be right only by its numbers, so then the outputs must have some.
        if verdict != "fail" and not (has_finite and (collected.evidence.has_finite_output or not changes)):
            raise SeamError(
                "nothing finite was compared: on these inputs, "
                f"{self.source.model.name} gives only NaN, Inf or empty outputs",
                "Give values that suit it, with --range NAME=LO,HI, --value NAME=V or --inputs FILE.",
            )

    def _warnings(self, collected: Collected, verdict: str, changes: list[Finding]) -> list[str]:
        parts, tolerances = self.found.parts, self.setup.tolerances
        warnings = [*collected.warnings, *caveats.coverage_warnings(self.source, parts)]
        warnings += caveats.noise_warnings(collected.rows)
        compared = [(name, part.file, part.device) for part in parts for name in part.graph.outputs]
        warnings += [f"{where} matches no compared tensor" for where in tolerances.idle_rules(compared)]
        if verdict != "fail":
            warnings += collected.evidence.warnings()
        if verdict == "exact" and changes:
            warnings.append(
                "the parts differ from the source, though not on these samples; other inputs may show it"
            )
        if tolerances.general.min_top1 is not None and not any(
            row.metrics.top1_rows for row in collected.rows
        ):
            warnings.append("--min-top1 applies to no output: none holds float scores along its last axis")
        return warnings
