"""One verification, from loaded models to a Result."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from pathlib import Path
from typing import Any

from partitioner.common.notation import whole_number
from partitioner.common.progress import tracked
from partitioner.model.storage.hashing import Hashes
from partitioner.parts.findings import Finding
from partitioner.parts.loading import PartSet, wiring_problems
from verifier.api.options import WorkOptions
from verifier.diagnosis.blame import Suspicion, blame_suspect, blame_without_a_suspect
from verifier.judging.structure import find_changes
from verifier.judging.tally import Tally
from verifier.judging.verdict import decide
from verifier.judging.warnings import files_with_hashes, hash_warnings, run_warnings
from verifier.results.records import Blame, Remark, Result
from verifier.running.job import Job
from verifier.running.profiling import profile_parts
from verifier.running.samples import Sampler, Task, Tasks
from verifier.running.spreading import open_executor


class Verification:
    """`folder` is the report's, while it is being written."""

    def __init__(self, job: Job, found: PartSet, work: WorkOptions, folder: Path | None) -> None:
        self._job, self._found, self._work, self._folder = job, found, work, folder
        self._processes = whole_number(work.jobs, "--jobs", 1)
        self._broken = found.unreadable or wiring_problems(job.parts, job.source.inputs, job.source.outputs)
        self._sampler, self._tally, self._suspicion = Sampler(job), Tally(job.parts), Suspicion(job.parts)
        self._first_task: Task | None = None

    def run(self, tasks: Tasks, run: dict[str, Any], warnings: list[str]) -> Result:
        job, tally = self._job, self._tally
        tally.add_problems(self._broken)
        # Reading and hashing weights leaves the interpreter free, as running a model does, so they overlap.
        with ThreadPoolExecutor(1) as background, Hashes(files_with_hashes(self._found)) as hashes:
            structure = background.submit(find_changes, job.source, job.parts) if job.parts else None
            if self._folder:
                background.submit(import_module, "pandas")
            if not self._broken:
                self._run_samples(tasks)
            changes = structure.result() if structure else []
            warnings = [*warnings, *hash_warnings(job.source, self._found, hashes, changes)]
        verdict = decide(job, tally, changes)
        if tally.samples:
            warnings += run_warnings(job, tally, verdict, changes)
        blame, blamed_problem = self._blame(changes) if verdict == "fail" else (None, None)
        run = run | {"samples": tally.samples, "input_types": tally.inputs}
        if self._work.profile and self._first_task:
            run["profile"] = profile_parts(job, self._sampler.sample(self._first_task), self._folder)
        suspect = self._suspicion.best
        return Result(
            verdict=verdict,
            structure="modified" if changes or self._broken else "identical",
            blame=blame,
            warnings=warnings,
            notes=[*tally.notes, *tally.recording_notes()],
            problems=list(map(Remark.of, tally.problems.values())),
            changes=list(map(Remark.of, changes)),
            parts=list(tally.summaries(job.setup.backends, suspect.part if suspect else None)),
            report=None,
            run=run,
            rows=tally.rows,
            blamed_problem=Remark.of(blamed_problem) if blamed_problem else None,
        )

    def _run_samples(self, tasks: Tasks) -> None:
        with open_executor(self._job, self._sampler, self._processes, self._work.scheduler) as executor:
            for task, outcome in tracked(executor.run(tasks.items), "Samples", tasks.total):
                self._first_task = self._first_task or task
                self._tally.add(outcome)
                self._suspicion.add(task, outcome)

    def _blame(self, changes: list[Finding]) -> tuple[Blame, Finding | None]:
        """Return the blame, and the problem that it tells if it could not be narrowed to a node."""
        suspect = self._suspicion.best
        if suspect is None or self._tally.verdict != "fail":
            blame = blame_without_a_suspect([*self._broken, *changes], self._tally.rows)
            return blame, next(iter(self._broken), None)
        blame = blame_suspect(suspect, self._job, self._sampler, self._folder)
        return blame, suspect.evidence if isinstance(suspect.evidence, Finding) and not blame.op else None
