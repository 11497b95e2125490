"""One verification, from loaded models to a Result."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from onnx_seam.chain.parts import Finding, wiring_problems
from onnx_seam.graph.storage.model import FileHasher
from onnx_seam.util.errors import LoadError, RunError, SeamError
from onnx_seam.util.notation import whole_number
from onnx_seam.util.progress import with_progress
from verifier.diagnosis.blame import SuspectTracker, blame_suspect, blame_without_a_suspect
from verifier.diagnosis.probes import probe_changes
from verifier.diagnosis.profiles import profile_parts, unprofiled
from verifier.diagnosis.ranking import SampleReservoir, rank_layers
from verifier.executors.sample_result import BackendAtFault, SampleEvaluator
from verifier.executors.spread import open_executor
from verifier.job.job import Job
from verifier.job.tensor_names import RenamedParts
from verifier.options import WorkOptions
from verifier.results import Blame, Layers, ReportedFinding, Result
from verifier.samples.edge_case_inputs import choose_edge_cases
from verifier.samples.lookup_tables import ChangedRows, changed_rows, changed_shard_rows
from verifier.samples.sampler import Sampler
from verifier.samples.tasks import Task, Tasks
from verifier.verdict.advice import atol_advice, data_advice, preset_advice, rule_advice, wiring_advice
from verifier.verdict.conversions import Conversions
from verifier.verdict.files import (
    as_written,
    files_with_hashes,
    frozen_boundaries,
    hash_warnings,
    reordered_interfaces,
)
from verifier.verdict.structure import Change, find_changes
from verifier.verdict.tally import Tally, decide, token_warnings
from verifier.verdict.warnings import run_warnings, unexplained_by_layers


class Verification:
    """`folder` is the report's, while it is being written."""

    def __init__(self, job: Job, named: RenamedParts, work: WorkOptions, folder: Path | None) -> None:
        self._job, self._named, self._found, self._work, self._folder = job, named, named.found, work, folder
        self._processes = whole_number(work.jobs, "--jobs", 1)
        at_hand = {*job.source.inputs, *job.reference.inner_inputs}
        self._broken = self._found.unreadable or wiring_problems(job.parts, at_hand, job.outputs)
        self._sampler, self._tally, self._suspicion = (
            Sampler(job),
            Tally(job.parts),
            SuspectTracker(job.parts),
        )
        self._first_task: Task | None = None
        self._shortlist = SampleReservoir()

    def run(self, tasks: Tasks, run: dict[str, Any], warnings: list[str]) -> Result:
        job, tally = self._job, self._tally
        if job.parts and not job.outputs:
            raise SeamError(
                "the parts give out nothing that the source has, so there is nothing to compare",
                "Pair the names with --rename SOURCE_NAME=PART_NAME.",
            )
        tally.add_problems(self._broken)
        changes, found_warnings = self._compare(tasks)
        conversions = Conversions(job, changes)
        preset = preset_advice(job, tally, conversions)
        tables = changed_rows(job.source, job.parts, {change.tensor for change in changes}) if changes else []
        tables += changed_shard_rows(job) if changes and tally.samples and tally.status != "fail" else []
        # An --atol is advised only if it holds for the aimed samples too.
        is_open = tally.status != "fail" or (not preset and atol_advice(job, tally))
        if job.setup.loop:  # by themselves, since one long edge case could outweigh all its steps
            tally.fail_rows_of_missed_metrics(over="steps")
        if changes and tally.samples and is_open and not tasks.are_given:
            self._run_aimed(tables)
        verdict = decide(job, tally, changes)
        warnings = [*warnings, *self._named.warnings, *found_warnings]
        if tally.samples:
            warnings += run_warnings(job, tally, verdict)
        steps = tally.steps.record(job, tally.usual_rows)
        if verdict != "fail":
            warnings += token_warnings(job, steps)
        if changes and verdict != "fail" and self._first_task:
            warnings += probe_changes(job, self._sampler.sample(self._first_task), changes, tables)
        blame, blamed_problem = self._blame(changes) if verdict == "fail" else (None, None)
        advice = [*wiring_advice(job, self._broken, self._found.manifest is not None)]
        advice += filter(None, [preset or preset_advice(job, tally, conversions) or atol_advice(job, tally)])
        advice += filter(None, [rule_advice(job, tally)])
        advice += filter(None, [None if tasks.are_given else data_advice(tally, conversions)])
        run = run | {"samples": tally.samples, "input_types": tally.inputs}
        if tally.aimed:
            run["aimed"] = {str(number): words for number, words in tally.aimed.items()}
        if self._work.profile and self._first_task:
            run["profile"] = profile_parts(job, self._sampler.sample(self._first_task), self._folder)
            warnings += unprofiled(job)
        layers = self._rank_layers(warnings) if self._work.layers else None
        suspect = self._suspicion.best
        return Result(
            verdict=verdict,
            structure="modified" if changes or self._broken else "identical",
            blame=blame,
            warnings=warnings,
            notes=[
                *tally.diagnostics.notes,
                *tally.recording_notes(),
                *tally.aim_notes(),
                *self._failure_notes(blame),
            ],
            problems=list(map(ReportedFinding.of, tally.problems.values())),
            changes=list(map(ReportedFinding.of, changes)),
            parts=tally.summaries(job.setup.backends, suspect.part if suspect else None, self._found),
            report=None,
            run=run,
            rows=tally.rows.for_a_result(),
            advice=advice,
            layers=layers,
            change_summary=conversions.summary(),
            conversion_changes=list(map(ReportedFinding.of, filter(conversions.explains, changes))),
            blamed_problem=ReportedFinding.of(blamed_problem) if blamed_problem else None,
            steps=steps,
        )

    def _compare(self, tasks: Tasks) -> tuple[list[Finding], list[str]]:
        """Run the usual samples. Return the changes in structure, and warnings about the files."""
        job, found = self._job, self._found
        if not job.parts:
            return [], []
        # The nodes of a part that is missing or unreadable are no change to the parts that are there.
        needed = [] if self._broken else job.source.ancestors(job.outputs, job.reference.inner_inputs)
        # Reading and hashing weights leaves the interpreter free, as running a model does, so they overlap.
        with (
            ThreadPoolExecutor(1) as background,
            FileHasher(file.path for file in files_with_hashes(found)) as hashes,
        ):
            structure = background.submit(find_changes, job.source, job.parts, needed)
            if not self._broken:
                self._run_samples(tasks)
            changes = structure.result()
            # `partition` declares only sizes that it has proved, so its own files need no second look.
            ours = as_written(found, hashes) | {change.part for change in changes}
            changes += frozen_boundaries(job, [part for part in job.parts if part.file not in ours])
            changes += reordered_interfaces(job.source, found)
            changes += (
                Finding(file, name, Change.RENAMED(own=own, name=name))
                for file, own, name in self._named.guessed
            )
            return changes, list(hash_warnings(job.source, found, hashes, changes))

    def _run_samples(self, tasks: Tasks) -> None:
        with open_executor(self._job, self._sampler, self._processes, self._work.scheduler) as executor:
            for task, outcome in with_progress(executor.run(tasks.items), "Samples", tasks.total):
                self._tally.add(outcome)
                if outcome.worst_step is not None:  # all that follows looks at one step of the loop
                    task, outcome = task._replace(step=outcome.worst_step.step), outcome.worst_step
                self._first_task = self._first_task or task
                if self._work.layers:
                    self._shortlist.offer(task)
                self._suspicion.add(task, outcome.evaluation)

    def _run_aimed(self, tables: list[ChangedRows]) -> None:
        tally, comparer = self._tally, SampleEvaluator(self._job)
        elements = sum(row.metrics.elements for row in tally.deciding_rows if row.sample == row.step == 0)
        aims = list(choose_edge_cases(self._job.source, tables, elements, tally.evidence.has_idle_output))
        for aim in with_progress(aims, "Samples aimed at the changes", len(aims)):
            sample = self._sampler.edge_case(tally.samples, aim)
            if sample is None:
                continue
            with contextlib.suppress(BackendAtFault):
                outcome = comparer.compare(sample, is_generated=True)
                tally.add(outcome, aim.description)
                self._suspicion.add(Task(sample.number, sample.feeds), outcome.evaluation)

    def _rank_layers(self, warnings: list[str]) -> Layers:
        """Where that cannot be done, the table is empty and a warning says why."""
        job, tasks, cause = self._job, self._shortlist.tasks, "the chain is broken"
        if tasks:
            try:
                with open_executor(job, self._sampler, self._processes, self._work.scheduler) as executor:
                    layers = rank_layers(job, self._sampler, executor, tasks, self._tally.samples)
                warnings += unexplained_by_layers(layers, self._tally)
                return layers
            except (LoadError, RunError) as error:
                cause = f"the source does not run in pieces: {error.cause}"
        warnings.append(f"the layers were not ranked, as {cause}")
        return Layers([], [], [], [])

    def _failure_notes(self, blame: Blame | None) -> Iterator[str]:
        job, suspect = self._job, self._suspicion.best
        if blame is None or suspect is None:
            return
        if suspect.task.file:
            yield f"sample {suspect.task.number}, which shows the fault best, is {suspect.task.file}"
        if any(job.candidate.forced_to_round(part, job.choice(part)) for part in job.parts):
            yield "half precision was rounded after every node, as on a device and unlike plain onnxruntime"

    def _blame(self, changes: list[Finding]) -> tuple[Blame, Finding | None]:
        """Return the blame, and the problem that it tells if it could not be narrowed to a node."""
        suspect = self._suspicion.best
        if suspect is None or self._tally.verdict != "fail":
            blame = blame_without_a_suspect([*self._broken, *changes], self._tally.failing_rows)
            return blame, next(iter(self._broken), None)
        blame = blame_suspect(
            suspect, self._job, self._sampler, changes, self._folder, self._tally.missed_rate
        )
        return blame, suspect.evidence if isinstance(suspect.evidence, Finding) and not blame.op else None
