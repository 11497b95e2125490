"""verify() and assert_equivalent(): read the options and the models, run a Verification, write the report."""

from __future__ import annotations

import contextlib
import logging
import os
import platform
import sys
from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

from onnx_seam import __version__
from onnx_seam.backends.hosts import holding_connections
from onnx_seam.backends.registry import has_onnxruntime
from onnx_seam.chain.manifest import rules_by_node
from onnx_seam.compare.tasks.reader import TaskRequest, read_requests, read_tasks
from onnx_seam.compare.tolerances import Tolerances, has_own_limits, presets, read_tolerances
from onnx_seam.graph.storage.reader import ModelSource
from onnx_seam.util.messages import Diagnostics, Kind, command_line
from onnx_seam.util.notation import Settings, whole_number
from onnx_seam.util.option_groups import (
    MAX_JOBS,
    MAX_SAMPLES,
    MAX_STEPS,
    BackendOptions,
    ImageOptions,
    InputOptions,
    Inputs,
    Libraries,
    Numbers,
    SizeOptions,
    TaskNames,
    TaskOptions,
    ToleranceOptions,
    ValueOptions,
)
from onnx_seam.util.options import arguments_of_groups, path_argument, path_arguments
from onnx_seam.util.paths import StrPath
from verifier.api.input_plan import InputPlan
from verifier.api.models import Models, load_models
from verifier.api.verification import Verification
from verifier.job.board import export_folder
from verifier.job.deployment import as_default_sessions
from verifier.job.job import Job, Setup
from verifier.options import (
    BoardOptions,
    FileOptions,
    LoopOptions,
    PairingOptions,
    VerifyOptions,
    WorkOptions,
)
from verifier.report.files import report_folder, write_report
from verifier.report.plan import describe_plan
from verifier.report.summary import summary
from verifier.results import Result
from verifier.samples.sampler import Sampler

logger = logging.getLogger(__name__)


class SetupNote(Kind):
    """What was chosen for the user."""

    PRESET = "the parts are {reason}, so the limits are those of the preset {preset}"
    TASK_NOT_JUDGED = (
        "the task's agreement is only reported; for it to decide the verdict, add --min-agreement"
    )
    ONLY_PARTS_CACHED = "only the parts have a cache, so the source took the whole text at each step"
    ONLY_SOURCE_CACHED = "only the source has a cache, so the parts took the whole text at each step"


class SetupWarning(Kind):
    """The inputs or the backends are not those that the user may expect."""

    LIMITS_UNUSED = (
        "the task decides every output, so {flags} holds none; to hold one too, use a rule in --config"
    )
    VALUES_UNUSED = "--range and --value apply to generated inputs, and these were given"
    NO_ONNXRUNTIME = "onnxruntime is not installed, so onnx's slow ReferenceEvaluator stands in for it"
    CALIBRATED_RANGE = (
        "{name!r} was drawn from {low:.3g} to {high:.3g}, inside the range that the parts were "
        "quantised for; only real data, with --inputs, can show whether that range is right"
    )


def verify(
    source: ModelSource,
    parts: ModelSource,
    *,
    inputs: Inputs | None = None,
    samples: int | None = None,
    seed: int = InputOptions.seed,
    image_mean: Numbers = None,
    image_std: Numbers = None,
    image_order: str = ImageOptions.image_order,
    shape: Settings = None,
    dim: Settings = None,
    range: Settings = None,
    value: Settings = None,
    steps: int | None = None,
    carry: Settings = None,
    atol: float | None = None,
    rtol: float | None = None,
    min_cosine: float | None = None,
    min_sqnr: float | None = None,
    max_mse: float | None = None,
    min_top1: float | None = None,
    exact: bool = False,
    config: StrPath | None = None,
    task: TaskNames = None,
    min_agreement: float | None = None,
    rename: Settings = None,
    partial: bool = False,
    backend: Settings = None,
    provider: Settings = None,
    graph_optimization: str | None = None,
    threads: int = BackendOptions.threads,
    custom_ops: Libraries = None,
    python: Settings = None,
    layers: bool = False,
    profile: bool = False,
    jobs: int = WorkOptions.jobs,
    scheduler: str | None = None,
    subgraphs: StrPath | None = None,
    export: StrPath | None = None,
    recorded: StrPath | None = None,
    report: StrPath | None = None,
) -> Result:
    """Run `source` and the chain of `parts` on the same samples, and compare every boundary and output.

    Keywords are the flags of the `verify` command. Faulty parts give a failing Result, and a run that
    cannot tell gives an inconclusive one. SeamError means that the run could not be made.
    Files are written only with `report` or `export`.
    """
    options = VerifyOptions(
        InputOptions(inputs, samples, seed),
        ImageOptions(image_mean, image_std, image_order),
        SizeOptions(shape, dim),
        ValueOptions(range, value),
        LoopOptions(steps, carry),
        ToleranceOptions(
            atol=atol,
            rtol=rtol,
            min_cosine=min_cosine,
            min_sqnr=min_sqnr,
            max_mse=max_mse,
            min_top1=min_top1,
            exact=exact,
            config=config,
        ),
        TaskOptions(task, min_agreement),
        PairingOptions(rename, partial),
        BackendOptions(backend, provider, graph_optimization, threads, custom_ops, python),
        WorkOptions(layers, profile, jobs, scheduler),
        FileOptions(subgraphs, report),
        BoardOptions(export, recorded),
    )
    with holding_connections():
        return _verify(source, parts, options)


def assert_equivalent(source: ModelSource, parts: ModelSource, **options: Any) -> Result:
    """Raise AssertionError, with the culprit and the worst tensors, unless `verify` passes."""
    __tracebackhide__ = True
    result = verify(source, parts, **options)
    if not result.passed:
        raise AssertionError(summary(result, with_warnings=True))
    return result


def _verify(source: ModelSource, parts: ModelSource, options: VerifyOptions) -> Result:
    """Load both sides, compare them, and write the report and the export."""
    options = _with_counts_checked(options)
    tolerances, requests = read_tolerances(options.limits), read_requests(options.tasks)
    models = load_models(source, parts, options)
    if models.preset:
        tolerances = read_tolerances(ToleranceOptions(config=presets()[models.preset.name]))
    inputs = InputPlan(
        models.source,
        models.original,
        models.renamed.found,
        models.fixed_inputs,
        options._replace(values=models.value_options),
    )
    report = options.files.report
    with _output_folders(report, options.board.export) as folders:
        job = _make_job(models, inputs, tolerances, options, folders.export)
        if requests and job.parts and job.outputs:
            job = _with_tasks(job, inputs, requests, options)
        verification = Verification(
            job, models.renamed, inputs.tasks, options.work, folders.report, models.compiled.problems
        )
        description = _describe_run(source, parts, options, job)
        verification.compare()
        diagnostics = _setup_diagnostics(job, models, inputs, options)
        result = verification.conclude(description, diagnostics, models.shortfalls)
        if report is not None and folders.report is not None:
            logger.info("Writing the report to %s", report)
            plan = describe_plan(result, models.original, models.renamed.found)
            result = replace(result, report=Path(report), plan=plan)
            write_report(result, folders.report)
    return result


def _with_counts_checked(options: VerifyOptions) -> VerifyOptions:
    """Read the counts as integers, so that one past its limit is refused before anything is loaded."""

    def count(value: int | None, flag: str, most: int) -> int | None:
        return None if value is None else whole_number(value, flag, 1, most)

    return options._replace(
        inputs=replace(options.inputs, samples=count(options.inputs.samples, "--samples", MAX_SAMPLES)),
        loop=replace(options.loop, steps=count(options.loop.steps, "--steps", MAX_STEPS)),
        work=replace(options.work, jobs=whole_number(options.work.jobs, "--jobs", 1, MAX_JOBS)),
    )


def _make_job(
    models: Models, inputs: InputPlan, tolerances: Tolerances, options: VerifyOptions, export: Path | None
) -> Job:
    """Gather all that a process needs to compare one sample."""
    found = models.renamed.found
    is_left_open = options.backends.graph_optimization is None and not inputs.recordings
    setup = Setup(
        backends=models.backends,
        default_session=as_default_sessions(models.source, found.parts, models.backends)
        if is_left_open
        else None,
        tolerances=tolerances,
        seed=whole_number(options.inputs.seed, "--seed"),
        specs=inputs.specs,
        ranges=inputs.calibrated | inputs.ranges,
        values=inputs.values,
        export=export,
        recorded=inputs.recordings,
        is_partial=options.pairing.partial,
        fixed_inputs=models.fixed_inputs,
        rewritten=rules_by_node(found.manifest),
        loop=inputs.loop,
        uncached=inputs.uncached,
        is_loop_requested=options.loop.steps is not None,
        has_own_limits=has_own_limits(options.limits),
        has_given_inputs=inputs.tasks.are_given,
    )
    return Job(models.source, found.parts, setup)


def _with_tasks(job: Job, inputs: InputPlan, requests: list[TaskRequest], options: VerifyOptions) -> Job:
    """Work out the tasks' layouts here, from the first sample, so that all workers read outputs alike."""
    first = inputs.first_task()
    sample = Sampler(job).sample(first._replace(step=None if first.step is None else 0))
    tasks = read_tasks(
        requests, job.reference.example(sample)._replace(is_bgr=options.images.image_order == "bgr")
    )
    tolerances = replace(job.setup.tolerances, tasks=tasks, min_agreement=options.tasks.min_agreement)
    has_own = job.setup.has_own_limits or tolerances.are_all_on_tasks(job.reference.predictions)
    return replace(job, setup=replace(job.setup, tolerances=tolerances, has_own_limits=has_own))


def _setup_diagnostics(job: Job, models: Models, inputs: InputPlan, options: VerifyOptions) -> Diagnostics:
    """Collect the notes and warnings about inputs and backends, once the samples have all been read."""
    diagnostics = Diagnostics()
    diagnostics.note(*models.fixed_inputs.notes, *models.compiled.notes)
    tolerances = job.setup.tolerances
    is_all_on_task = bool(job.parts) and tolerances.are_all_on_tasks(job.reference.predictions)
    if is_all_on_task and options.limits.given() and not tolerances.rules:
        diagnostics.warn(
            SetupWarning.LIMITS_UNUSED(flags=" and ".join(each.flag for each, _ in options.limits.given()))
        )
    if tolerances.tasks and tolerances.min_agreement is None:
        diagnostics.note(SetupNote.TASK_NOT_JUDGED())
    if (preset := models.preset) and not is_all_on_task:
        diagnostics.note(SetupNote.PRESET(preset=preset.name, reason=preset.reason))
    if uncached := inputs.uncached:
        diagnostics.note(
            SetupNote.ONLY_PARTS_CACHED() if uncached.is_source else SetupNote.ONLY_SOURCE_CACHED()
        )
    if inputs.has_unused_values:
        diagnostics.warn(SetupWarning.VALUES_UNUSED())
    diagnostics.merge(inputs.adapter.diagnostics)
    diagnostics.warn(*inputs.sizes.warnings, *inputs.size_warnings)
    if inputs.loop:
        diagnostics.warn(*inputs.loop.warnings())
    if not has_onnxruntime():
        diagnostics.warn(SetupWarning.NO_ONNXRUNTIME())
    for name, (low, high) in inputs.calibrated.items():
        if name not in inputs.ranges | inputs.values:
            diagnostics.warn(SetupWarning.CALIBRATED_RANGE(name=name, low=low, high=high))
    return diagnostics


class _Folders(NamedTuple):
    report: Path | None
    export: Path | None


@contextlib.contextmanager
def _output_folders(report: StrPath | None, export: StrPath | None) -> Iterator[_Folders]:
    """Yield temporary folders for the report and the export, to be renamed if the block ends well."""
    with contextlib.ExitStack() as stack:
        inside = None if report is None or export is None else _path_within(report, export)
        for_report = for_export = None
        if report is not None and inside is None:
            for_report = stack.enter_context(report_folder(Path(report)))
        if export is not None:
            for_export = stack.enter_context(export_folder(Path(export)))
            if inside is not None:
                # The export replaces its whole folder, so the report has to arrive with it.
                for_report = for_export / inside
                for_report.mkdir(parents=True, exist_ok=True)
        yield _Folders(for_report, for_export)


def _path_within(inner: StrPath, outer: StrPath) -> Path | None:
    """Return the relative path of `inner` if it lies inside `outer`."""
    real_inner, real_outer = Path(os.path.realpath(inner)), Path(os.path.realpath(outer))
    return real_inner.relative_to(real_outer) if real_inner.is_relative_to(real_outer) else None


def _describe_run(
    source: ModelSource, parts: ModelSource, options: VerifyOptions, job: Job
) -> dict[str, Any]:
    """Return what report.json needs in order to repeat the run: its command, seed, limits and versions."""
    given = options.board.recorded if options.inputs.inputs is None else options.inputs.inputs
    setup = job.setup
    elsewhere = {
        part.device: job.backends[job.choice(part)].description
        for part in job.parts
        if job.choice(part).python
    }
    libraries = (sys.modules.get(name) for name in ("onnx", "onnxruntime", "openvino", "numpy"))
    return {
        "source": path_argument(source),
        "parts_path": path_argument(parts),
        "command": command_line(
            "verify", path_argument(source), path_argument(parts), *arguments_of_groups(options)
        ),
        "folder": _working_folder(),
        "date": datetime.now().astimezone().isoformat(timespec="seconds"),
        "seed": setup.seed,
        "inputs": "generated" if given is None else ", ".join(path_arguments(given)),
        "limits": setup.tolerances.general.given(),
        "versions": {
            "onnx-seam": __version__,
            **{library.__name__: library.__version__ for library in libraries if library},
            "python": platform.python_version(),
            "platform": f"{platform.system()} {platform.machine()}",
            **{
                f"for {device}": ", ".join(filter(None, (each.version, each.machine)))
                for device, each in elsewhere.items()
            },
        },
    }


def _working_folder() -> str:
    try:
        return path_argument(os.getcwd())
    except OSError:  # it has been deleted, so every path was absolute
        return os.sep
