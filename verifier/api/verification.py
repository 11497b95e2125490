"""The steps of one verification, from a loaded job to a Result."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from onnx_seam.chain.parts import Finding, wiring_problems
from onnx_seam.compare.engine import evaluate
from onnx_seam.compare.metrics import worst_status
from onnx_seam.compare.runs import Candidate, Sample
from onnx_seam.compare.thresholds import POOR_INT8_DB, PROBE_WORSE_DB
from onnx_seam.data.generator import TEXT_LIKE_IMAGE
from onnx_seam.graph.tensors import Values
from onnx_seam.util.errors import LoadError, RunError, SeamError
from onnx_seam.util.messages import Diagnostics, Kind, Message
from onnx_seam.util.progress import with_progress
from verifier.api.runs import Run, StateLoop, default_session_run
from verifier.diagnosis.blame import blame_fault, blame_from_findings
from verifier.diagnosis.other_form import blame_in_other_form
from verifier.diagnosis.probes import ProbeResults, probe_changes
from verifier.diagnosis.profiles import profile_parts, profile_warnings
from verifier.diagnosis.ranking import SampleReservoir, rank_layers
from verifier.executors.executor import Executor, open_executor
from verifier.executors.sample_result import BackendAtFault, SampleEvaluator
from verifier.job.branches import deciding_values, sample_for, with_live_branches
from verifier.job.job import Job
from verifier.job.tensor_names import RenamedParts
from verifier.options import WorkOptions
from verifier.results import Blame, Layers, ReportedFinding, Result, TaskResult
from verifier.samples.edge_case_inputs import choose_edge_cases
from verifier.samples.lookup_tables import ChangedRows, changed_rows, changed_shard_rows
from verifier.samples.tasks import Task, Tasks
from verifier.verdict.advice import atol_advice, rule_advice, wiring_advice
from verifier.verdict.conversions import Conversions
from verifier.verdict.decision import (
    Inconclusive,
    failure_on_noise,
    has_failed,
    may_fail_only_on_noise,
    missing_evidence,
    places_of,
)
from verifier.verdict.hashes import hash_warnings, parts_hasher
from verifier.verdict.interfaces import interface_changes
from verifier.verdict.run_results import RunResults, least_output_db
from verifier.verdict.structure import find_changes
from verifier.verdict.warnings import LayersWarning, run_warnings, unexplained_by_layers

logger = logging.getLogger(__name__)


class FailureNote(Kind):
    """What helps to reproduce a failure."""

    SAMPLE_FILE = "sample {sample}, which shows the fault best, is {file}"
    HALF_ROUNDED = "half precision was rounded after every node, as on a device and unlike plain onnxruntime"


class Verification:
    """Verifies one job: call `compare`, and then `conclude`."""

    def __init__(
        self,
        job: Job,
        renamed: RenamedParts,
        tasks: Tasks,
        work: WorkOptions,
        report_folder: Path | None,
        problems: list[Finding],
    ) -> None:
        """`problems` are those that were found on loading, beside parts that cannot be read."""
        self._renamed, self._tasks = renamed, tasks
        self._work, self._report_folder = work, report_folder
        available = {
            *job.fed_graph.inputs,
            *getattr(job.setup.uncached, "specs", ()),
            *job.reference.inner_inputs,
        }
        self._chain_problems = (
            renamed.found.unreadable or wiring_problems(job.parts, available, job.outputs) or problems
        )

        # What `compare` finds:
        self._run = Run(job)  # the one that the result describes
        self._further_runs = list(filter(None, [default_session_run(job)]))
        self._state_loop = StateLoop(job)
        self._notes: list[Message] = []
        self._changes: list[Finding] = []
        self._changed_rows: list[ChangedRows] = []
        self._hash_warnings: list[Message] = []

        # The samples that it keeps, for `conclude` to run again:
        self._first_task: Task | None = None
        self._probed_task: Task | None = None
        self._edge_cases: list[Values] = []
        self._ranking_samples = SampleReservoir()

    @property
    def _job(self) -> Job:
        return self._run.job

    @property
    def _results(self) -> RunResults:
        return self._run.results

    def compare(self) -> None:
        """Compare the structure and run the samples. If the parts may differ, look for more evidence."""
        job, results = self._job, self._results
        if job.parts and not job.outputs:
            raise SeamError(
                "the parts give out nothing that the source has, so there is nothing to compare",
                "Pair the names with --rename SOURCE_NAME=PART_NAME.",
            )
        if not self._chain_problems:  # a rule for a part that is missing is no typo
            made = [name for part in job.parts for name in part.outputs]
            job.setup.tolerances.require_matches(made, job.source.producer, [part.file for part in job.parts])
        results.add_problems(self._chain_problems)
        if job.parts:
            self._compare_structure_and_samples()
        # Of real samples, the worst shows most. Of noise, the worst is only the furthest from real data.
        worst = self._run.faults.best if self._tasks.are_given else None
        self._probed_task = worst.task if worst else self._first_task
        self._find_changed_rows()
        needs_edge_cases = self._needs_edge_cases()
        if job.setup.loop:  # by themselves, since one long edge case could outweigh all its steps
            results.fail_rows_of_missed_metrics(over="steps")
        if needs_edge_cases:
            self._run_edge_cases()
        if results.samples and not has_failed(job, results, self._changes):
            self._check_further_runs()

    def conclude(
        self, description: dict[str, Any], diagnostics: Diagnostics, untested: list[Message]
    ) -> Result:
        """Decide the verdict, probe a pass or blame a failure, and add what --profile and --layers ask for.

        `description` starts the result's `run`, and `diagnostics` its notes and warnings. `untested` says
        what the setup leaves out, so that a match is inconclusive.
        """
        job, results, changes = self._job, self._results, self._changes
        is_wrong = has_failed(job, results, changes)
        may_be_rounding = is_wrong and may_fail_only_on_noise(job, results, self._conversions)
        probes = self._probe_changed_layers() if may_be_rounding or not is_wrong else ProbeResults()
        if may_be_rounding and probes.is_all_rounding and not self._is_better_on_the_cpu():
            is_wrong, verdict, missing = False, "inconclusive", [failure_on_noise(job)]
        elif is_wrong or probes.blame:
            verdict, missing = "fail", []
        else:
            missing = [*untested, *missing_evidence(job, results, changes), *probes.unproven]
            missing += self._losses_on_a_device() if not missing else ()
            statuses = (run.results.verdict for run in (self._run, *self._further_runs))
            verdict = "inconclusive" if missing else worst_status(*statuses)
        logger.info("Verdict: %s", verdict)
        steps = results.steps()
        diagnostics.warn(*self._renamed.warnings, *self._hash_warnings)
        diagnostics.warn(*run_warnings(job, results, steps, verdict), *probes.warnings_beside(missing[:1]))
        diagnostics.note(*self._notes, *results.notes())

        blame, blamed_problem = self._blame(probes.blame) if is_wrong else (probes.blame, None)
        diagnostics.note(*self._failure_notes() if is_wrong else ())
        wrong_parts = probes.wrong_parts | ({results.overflow.part} if results.overflow else set())

        run = description | results.sample_record() | self._profile(diagnostics)
        layers = self._rank_layers(diagnostics) if self._work.layers else None
        fault = self._run.faults.best
        return Result(
            verdict=verdict,
            structure="modified" if changes or self._chain_problems else "identical",
            blame=blame,
            warnings=diagnostics.warnings,
            notes=diagnostics.notes,
            problems=list(map(ReportedFinding.of, results.problems.values())),
            changes=list(map(ReportedFinding.of, changes)),
            parts=results.part_summaries(self._renamed.found, fault.part if fault else None, wrong_parts),
            report=None,
            run=run,
            rows=results.rows.as_list_if_small(),
            advice=missing[:1] or list(self._advice()),
            tasks=list(map(TaskResult.of, results.agreements)),
            places=places_of(job, results),
            layers=layers,
            change_summary=list(self._conversions.summary()),
            conversion_changes=list(map(ReportedFinding.of, filter(self._conversions.explains, changes))),
            blamed_problem=ReportedFinding.of(blamed_problem) if blamed_problem else None,
            steps=steps,
        )

    def _compare_structure_and_samples(self) -> None:
        """Do both at once: reading weights leaves the interpreter free, as running a model does."""
        job, found, is_broken = self._job, self._renamed.found, bool(self._chain_problems)
        # The nodes of a part that is missing or unreadable are no change to the parts that are there.
        needed = [] if is_broken else job.needed_nodes
        logger.info("Comparing the parts' nodes and weights with the source's")
        with (
            ThreadPoolExecutor(1) as background,
            parts_hasher(found) as hashes,
        ):
            structure = background.submit(find_changes, job.source, job.parts, needed)
            if is_broken:
                logger.info("Running no sample, as the chain is broken")
            else:
                self._run_samples()
            self._changes = structure.result()
            self._changes += interface_changes(job, self._renamed, hashes, self._changes)
            self._hash_warnings = list(hash_warnings(job.source, found, hashes, self._changes))
        logger.info("Changes in structure: %d", len(self._changes))

    def _run_samples(self) -> None:
        logger.info("Running the %s samples", "given" if self._tasks.are_given else "generated")
        ways = (False, True) if self._job.in_default_session else (False,)
        tasks = (task._replace(is_in_default_session=way) for task in self._tasks.items for way in ways)
        with self._open_executor() as executor:
            for task, result in with_progress(executor.run(tasks), "Samples", self._tasks.total * len(ways)):
                status = result.evaluation.status
                logger.log(
                    logging.INFO if status == "fail" else logging.DEBUG, "Sample %d: %s", task.number, status
                )
                if task.is_in_default_session:
                    self._further_runs[0].add(task._replace(is_in_default_session=False), result)
                    continue
                self._state_loop.offer(task)
                task = self._run.add(task, result)
                self._first_task = self._first_task or task
                if self._work.layers:
                    self._ranking_samples.offer(task)

    def _check_further_runs(self) -> None:
        """Add a loop if the parts may differ. If any further run fails, that is the one to report."""
        for run in () if self._job.setup.has_own_limits else self._further_runs:
            run.results.fail_outputs_far_worse_than(self._results)
        looped = self._state_loop.run() if self._may_differ else None
        if isinstance(looped, Run):
            self._further_runs.append(looped)
        elif looped:
            self._notes.append(looped)
        for run in self._further_runs:
            has_run_failed = has_failed(run.job, run.results, [])
            self._notes.append(run.notes[has_run_failed])
            if has_run_failed:
                self._run = run
                return

    @property
    def _may_differ(self) -> bool:
        """Whether the parts are anything but the source's own nodes, run as the source is."""
        return bool(self._changes) or not self._job.is_all_on_baseline

    def _losses_on_a_device(self) -> Iterator[Message]:
        """Under a preset, ask of a poor output that the parts' own rounding account for it."""
        setup, sqnr = self._job.setup, least_output_db(self._results.typical_rows)
        if not setup.has_own_limits and sqnr < POOR_INT8_DB and self._is_better_on_the_cpu():
            yield Inconclusive.WORSE_ON_DEVICE(sqnr=sqnr)

    def _is_better_on_the_cpu(self) -> bool:
        """Tell whether the worst sample is far better where only the parts' own nodes can cause an error."""
        job, fault = self._job, self._run.faults.best
        if fault is None or job.setup.uncached or (job.is_all_on_baseline and not job.setup.recorded):
            return False
        on_cpu = Candidate(job.reference, job.parts, is_user_supplied=True)
        sample = self._run.sampler.sample(fault.task)
        evaluation = evaluate(job.reference, on_cpu, [sample], job.setup.tolerances, isolate=False)
        # On the CPU, the parts of a quantised source round just as it does, which hides that rounding.
        sqnr = min(least_output_db(evaluation.rows), job.reference.own_rounding_db([sample]))
        is_better = sqnr > least_output_db(fault.rows) + PROBE_WORSE_DB
        return is_better and not evaluation.problems  # a compiled part runs only on its device

    def _open_executor(self) -> AbstractContextManager[Executor]:
        return open_executor(self._job, self._run.sampler, self._work.jobs, self._work.scheduler)

    @cached_property
    def _conversions(self) -> Conversions:
        return Conversions(self._job, self._changes)

    def _find_changed_rows(self) -> None:
        """Find the rows of lookup tables that differ from the source's, which random indices would miss."""
        job, results = self._job, self._results
        if self._changes:
            tensors = {change.tensor for change in self._changes}
            self._changed_rows = changed_rows(job.source, job.parts, tensors)
            if results.samples and results.status != "fail":
                self._changed_rows += changed_shard_rows(job)

    def _needs_edge_cases(self) -> bool:
        """Tell whether edge-case samples could change the verdict, or the --atol that is advised."""
        results = self._results
        if not results.samples or self._job.setup.recorded or self._job.setup.uncached:
            return False
        if results.status == "fail":
            return bool(self._changes) and atol_advice(self._job, results) is not None
        return bool(self._changes) or (self._may_differ and self._has_idle_output)

    @property
    def _has_idle_output(self) -> bool:
        return self._results.coverage.has_idle_output and not self._tasks.are_given

    def _run_edge_cases(self) -> None:
        """Compare on generated extremes, which may show a change that ordinary samples never reach."""
        results, evaluator = self._results, SampleEvaluator(self._job)
        elements = sum(row.metrics.elements for row in results.deciding_rows if row.sample == row.step == 0)
        real = self._real_sample()
        cases = [TEXT_LIKE_IMAGE] if self._has_idle_output else []
        cases += (
            choose_edge_cases(self._job.source, self._job.parts, self._changed_rows, elements)
            if self._changes
            else ()
        )
        for case in with_progress(cases, "Edge-case samples", len(cases)):
            sample = self._run.sampler.edge_case(results.samples, case._replace(real=real))
            if sample is None:
                logger.info(
                    "Skipping an edge case that is nothing new, or that the source refuses: %s",
                    case.description,
                )
                continue
            with contextlib.suppress(BackendAtFault):
                result = evaluator.compare(sample, is_generated=True)
                logger.info("Sample %d, at %s: %s", sample.number, case.description, result.evaluation.status)
                if real:  # a rate, such as top-1 agreement, is then the user's figure for their own data
                    result.evaluation.metrics.clear()
                results.add(result, edge_case=case.description)
                self._edge_cases.append(sample.feeds)
                if not real or result.evaluation.status == "fail":
                    self._run.faults.add(Task(sample.number, sample.feeds), result.evaluation)

    def _real_sample(self) -> Values:
        """Return the user's first sample, if any. Noise could fail parts that are right for real data."""
        return (self._first_task and self._first_task.feeds) or {}

    def _probe_changed_layers(self) -> ProbeResults:
        """Try each changed layer alone, on values that no sample gave it."""
        if not (self._changes and self._probed_task):
            return ProbeResults()
        logger.info("Probing the changed layers")
        fault = self._run.faults.best if self._results.verdict == "fail" else None
        sample = self._run.sampler.sample(fault.task if fault else self._probed_task)
        job, changes = self._job, [] if self._job.setup.uncached else self._changes
        # An If that the samples may take either way is probed as one layer, with its condition flipped.
        if changes and job.source.inputs.keys() & deciding_values(job, sample) <= job.setup.values.keys():
            job, sample, changes = self._inside_branches(sample)
        return probe_changes(job, sample, changes, self._changed_rows, self._results, self._edge_cases)

    def _inside_branches(self, sample: Sample) -> tuple[Job, Sample, list[Finding]]:
        """Return the job, the sample and the changes, with the Ifs that the sample decides opened up."""
        job = with_live_branches(self._job, deciding_values(self._job, sample))
        if job is self._job:
            return job, sample, self._changes
        return job, sample_for(job, sample), find_changes(job.source, job.parts, job.needed_nodes)

    def _blame(self, probed: Blame | None) -> tuple[Blame, Finding | None]:
        """Find where the failure starts. Also return the problem that is blamed, if no node is."""
        results, fault, problems = self._results, self._run.faults.best, self._chain_problems
        if results.overflow and results.fails_only_by_overflow:
            blame = blame_from_findings([results.overflow], results.failing_rows)
            return replace(blame, op=results.overflow.reason.facts["op"]), None
        if fault is None or results.verdict != "fail":
            blame = blame_from_findings([*problems, *self._changes], results.failing_rows)
            return blame, next(iter(problems), None)
        logger.info("Looking for the node at fault in %s, on sample %d", fault.part, fault.task.number)
        blame = fault.blame(results.missed_rate)
        if self._job.setup.uncached:
            blame = blame_in_other_form(self._job, self._run.sampler, fault.task, blame)
        else:
            blame = blame_fault(
                fault,
                *self._inside_branches(self._run.sampler.sample(fault.task)),
                folder=self._report_folder,
                missed_rate=results.missed_rate,
                wrong_layer=probed.tensor if probed else None,
            )
        return blame, fault.evidence if isinstance(fault.evidence, Finding) and not blame.op else None

    def _failure_notes(self) -> Iterator[Message]:
        job, fault = self._job, self._run.faults.best
        if fault is None:
            return
        if fault.task.file and not self._results.fails_only_by_overflow:
            yield FailureNote.SAMPLE_FILE(sample=fault.task.number, file=fault.task.file)
        if any(job.candidate.forced_to_round(part, job.choice(part)) for part in job.parts):
            yield FailureNote.HALF_ROUNDED()

    def _advice(self) -> Iterator[Message]:
        """Yield what to try next."""
        job, results = self._job, self._results
        advice = [
            wiring_advice(job, self._chain_problems, has_manifest=self._renamed.found.manifest is not None),
            atol_advice(job, results),
            rule_advice(job, results),
        ]
        return filter(None, advice)

    def _profile(self, diagnostics: Diagnostics) -> dict[str, Any]:
        """With --profile, time the parts' ops, and return that entry of the result's `run`."""
        if not (self._work.profile and self._first_task):
            return {}
        logger.info("Profiling the parts")
        profile = profile_parts(self._job, self._run.sampler.sample(self._first_task), self._report_folder)
        diagnostics.warn(*profile_warnings(self._job))
        return {"profile": profile}

    def _rank_layers(self, diagnostics: Diagnostics) -> Layers:
        """Rank the layers by their effect on the outputs; or return an empty table, and warn why."""
        tasks, warning = self._ranking_samples.tasks, LayersWarning.CHAIN_BROKEN()
        if tasks:
            logger.info("Ranking the layers")
            try:
                with self._open_executor() as executor:
                    layers = rank_layers(self._job, self._run.sampler, executor, tasks, self._results.samples)
                diagnostics.warn(*unexplained_by_layers(layers, self._results))
                return layers
            except (LoadError, RunError) as error:
                warning = LayersWarning.SOURCE_NOT_DIVISIBLE(cause=error.cause)
        diagnostics.warn(warning)
        return Layers(rows=[], curve=[], ranking_samples=[], curve_samples=[])
