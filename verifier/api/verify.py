"""verify() and assert_equivalent()."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from partitioner.common.errors import SeamError
from partitioner.common.notation import Settings, parse_settings, whole_number
from partitioner.common.paths import StrPath
from partitioner.common.quoting import command_line
from partitioner.metrics.limits import read_tolerances
from partitioner.model.graph import Graph
from partitioner.model.storage.reading import ModelSource
from partitioner.options.shared import (
    BackendOptions,
    ImageOptions,
    InputOptions,
    Inputs,
    Libraries,
    LimitOptions,
    Numbers,
    SizeOptions,
    ValueOptions,
)
from partitioner.options.spelling import spelt_path
from partitioner.parts.loading import find_parts
from partitioner.parts.manifest import Manifest, rules_by_node
from partitioner.runtime.backend import Packing
from partitioner.runtime.choosing import Backends, choose_backends
from partitioner.runtime.packing import depends_on_packing
from partitioner.runtime.registry import has_onnxruntime
from verifier.api.folders import output_folders
from verifier.api.options import (
    BoardOptions,
    FileOptions,
    LoopOptions,
    PairingOptions,
    VerifyOptions,
    WorkOptions,
)
from verifier.api.provenance import describe_run
from verifier.api.verification import Verification
from verifier.report.folder import write_report
from verifier.report.plan import describe_plan
from verifier.report.summary import summary
from verifier.results.records import Result
from verifier.running.calibrated import calibrated_ranges
from verifier.running.choosing import choose_tasks
from verifier.running.fixing import find_fixing
from verifier.running.job import Job, Setup
from verifier.running.made_for import sizes_fixed_by_parts
from verifier.running.naming import with_source_names
from verifier.running.recordings import sample_folders
from verifier.running.sizes import InputSizes
from verifier.running.source import load_source

if TYPE_CHECKING:
    from verifier.running.loop.roles import Loop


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
    rename: Settings = None,
    partial: bool = False,
    backend: Settings = None,
    provider: Settings = None,
    graph_optimization: str = BackendOptions.graph_optimization,
    threads: int = BackendOptions.threads,
    custom_ops: Libraries = None,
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

    Keywords are the flags of the `verify` command. Faulty parts give a failing Result; SeamError means
    that nothing could be decided. Files are written only with `report` or `export`.
    """
    options = VerifyOptions(
        InputOptions(inputs, samples, seed),
        ImageOptions(image_mean, image_std, image_order),
        SizeOptions(shape, dim),
        ValueOptions(range, value),
        LoopOptions(steps, carry),
        LimitOptions(atol, rtol, min_cosine, min_sqnr, max_mse, min_top1, exact, config),
        PairingOptions(rename, partial),
        BackendOptions(backend, provider, graph_optimization, threads, custom_ops),
        WorkOptions(layers, profile, jobs, scheduler),
        FileOptions(subgraphs, report),
        BoardOptions(export, recorded),
    )
    return _verify(source, parts, options)


def assert_equivalent(source: ModelSource, parts: ModelSource, **options: Any) -> Result:
    """Raise AssertionError, with the culprit and the worst tensors, unless `verify` passes."""
    __tracebackhide__ = True
    result = verify(source, parts, **options)
    if not result.passed:
        raise AssertionError(summary(result, with_warnings=True))
    return result


def _verify(source: ModelSource, parts: ModelSource, options: VerifyOptions) -> Result:
    tolerances, backends = read_tolerances(options.limits), choose_backends(options.backends)
    backends.create()
    _check_order(source, parts)
    whole = load_source(source)
    # Packing moves a float product's last bits too, so if the source is packed, every part has to be.
    backends = backends.with_packing(
        Packing.ALL if depends_on_packing(whole.model.proto) else Packing.QUANTISED
    )
    found = find_parts(parts, options.files.subgraphs, whole)
    part_sizes, _ = sizes_fixed_by_parts(whole.inputs | whole.defaults, found)
    fixing = find_fixing(whole, found, options.values, part_sizes)
    graph = fixing.applied_to(whole, backends.baseline)
    steering = fixing.other_values(options.values, part_sizes)
    named = with_source_names(graph, found, options.pairing.rename)
    found = named.found
    if not found.unreadable:
        backends.check_devices({part.device for part in found.parts})
    sizes = InputSizes(whole, found.parts, options.sizes, fixing)
    specs, warnings = sizes_fixed_by_parts(sizes.chosen, found)
    loop = _find_loop(graph, options)
    warnings += loop.warnings() if loop else ()
    intake = sizes.intake(graph, specs, options.images)
    ranges, values = (parse_settings(steering.range, "--range"), parse_settings(steering.value, "--value"))
    if loop is None:
        intake.spare = values
    else:
        intake.require_only(loop.leading, are_chunks=bool(loop.chunks))
    warnings += [] if options.board.given() else _unused_runtimes(found.manifest, backends)
    if not has_onnxruntime():
        warnings.append("onnxruntime is not installed, so onnx's slow ReferenceEvaluator stands in for it")
    report, export, recorded = options.files.report, options.board.export, options.board.recorded
    recordings = [] if recorded is None else sample_folders(Path(recorded).absolute())
    tasks = choose_tasks(graph, options.inputs, recordings, sizes, intake, loop)
    calibrated = {} if tasks.are_given else calibrated_ranges(graph, found.parts)
    warnings += (
        f"{name!r} was drawn from {low:.3g} to {high:.3g}, inside the range that the parts were "
        "quantised for; only real data, with --inputs, can show whether that range is right"
        for name, (low, high) in calibrated.items()
        if name not in ranges | values
    )
    with output_folders(report, export) as (folder, export_folder):
        setup = Setup(
            backends,
            tolerances,
            whole_number(options.inputs.seed, "--seed"),
            specs,
            calibrated | ranges,
            values,
            export_folder,
            recordings,
            options.pairing.partial,
            fixing,
            rules_by_node(found.manifest),
            loop,
        )
        verification = Verification(Job(graph, found.parts, setup), named, options.work, folder)
        result = verification.run(tasks, describe_run(source, parts, options, setup), warnings)
        warnings = [*intake.warnings, *sizes.warnings, *result.warnings]
        if tasks.are_given and loop is None and (ranges or values.keys() - intake.spare_used):
            warnings.insert(0, "--range and --value steer generated inputs, and these were given")
        result = replace(result, notes=[*fixing.notes, *intake.notes, *result.notes], warnings=warnings)
        if report is not None and folder is not None:
            result = replace(result, report=Path(report), plan=describe_plan(result, whole, found))
            write_report(result, folder)
    return result


def _check_order(source: ModelSource, parts: ModelSource) -> None:
    first, second = spelt_path(source), spelt_path(parts)
    if os.path.isdir(first) and os.path.isfile(second):
        remedy = f"The source comes first: {command_line('verify', second, first)}"
        raise SeamError(f"{first} is a folder", remedy)


def _unused_runtimes(manifest: Manifest | None, backends: Backends) -> Iterator[str]:
    for flag, setting in itertools.pairwise(manifest.verify_flags if manifest else ()):
        device, _, runtime = setting.partition("=")
        choice = backends.of(device)
        if flag in ("--backend", "--provider") and not choice.provider and choice.name != runtime:
            yield (
                f"the {device} parts ran on {choice.name}, and not where they were compiled; "
                f"to check them there, add {command_line(flag, setting)}"
            )


def _find_loop(source: Graph, options: VerifyOptions) -> Loop | None:
    if options.loop.steps is None:
        if options.loop.carry:
            raise SeamError("--carry pairs the state of a loop, and no loop was asked for", "Add --steps N.")
        return None
    steps = whole_number(options.loop.steps, "--steps", 1)
    for option, _ in options.board.given():
        raise SeamError(
            f"{option.flag} is for parts that run alone, and with --steps they run on their own state",
            "Leave out --steps, and give the state to test with --inputs.",
        )
    from verifier.running.loop.roles import find_loop

    return find_loop(source, steps, options.loop.carry)
