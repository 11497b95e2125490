"""verify() and assert_equivalent()."""

from __future__ import annotations

import contextlib
import itertools
import os
import platform
import sys
from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from onnx_seam import __version__
from onnx_seam.backends.registry import Backends, choose_backends, has_onnxruntime
from onnx_seam.chain.loader import find_parts
from onnx_seam.chain.manifest import Manifest, rules_by_node
from onnx_seam.compare.runs import packing_for
from onnx_seam.compare.tolerances import read_tolerances
from onnx_seam.graph.index import Graph
from onnx_seam.graph.storage.reader import ModelSource
from onnx_seam.util.errors import SeamError
from onnx_seam.util.messages import command_line
from onnx_seam.util.notation import Settings, parse_settings, whole_number
from onnx_seam.util.option_groups import (
    BackendOptions,
    ImageOptions,
    InputOptions,
    Inputs,
    Libraries,
    Numbers,
    SizeOptions,
    ToleranceOptions,
    ValueOptions,
)
from onnx_seam.util.options import arguments_of_groups, path_argument, path_arguments
from onnx_seam.util.paths import StrPath
from verifier.api.verification import Verification
from verifier.job.board import export_folder, sample_folders
from verifier.job.fixed_values import find_fixed_inputs, load_source
from verifier.job.input_sizes import InputSizes, sizes_fixed_by_parts
from verifier.job.job import Job, Setup
from verifier.job.tensor_names import with_source_names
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
from verifier.samples.edge_case_inputs import calibrated_ranges
from verifier.samples.tasks import choose_tasks

if TYPE_CHECKING:
    from onnx_seam.loop.roles import Loop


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
        ToleranceOptions(atol, rtol, min_cosine, min_sqnr, max_mse, min_top1, exact, config),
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
    backends = backends.with_packing(packing_for(whole))
    found = find_parts(parts, options.files.subgraphs, whole)
    part_sizes, _ = sizes_fixed_by_parts(whole.inputs | whole.defaults, found)
    fixing = find_fixed_inputs(whole, found, options.values, part_sizes)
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
    adapter = sizes.adapter(graph, specs, options.images)
    ranges, values = (parse_settings(steering.range, "--range"), parse_settings(steering.value, "--value"))
    if loop is None:
        adapter.fill_values = values
    else:
        adapter.require_only(loop.required_inputs, are_chunks=bool(loop.chunks))
    warnings += [] if options.board.given() else _unused_runtimes(found.manifest, backends)
    if not has_onnxruntime():
        warnings.append("onnxruntime is not installed, so onnx's slow ReferenceEvaluator stands in for it")
    report, export, recorded = options.files.report, options.board.export, options.board.recorded
    recordings = [] if recorded is None else sample_folders(Path(recorded).absolute())
    tasks = choose_tasks(graph, options.inputs, recordings, sizes, adapter, loop)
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
        warnings = [*adapter.warnings, *sizes.warnings, *result.warnings]
        if tasks.are_given and loop is None and (ranges or values.keys() - adapter.filled_inputs):
            warnings.insert(0, "--range and --value steer generated inputs, and these were given")
        result = replace(result, notes=[*fixing.notes, *adapter.notes, *result.notes], warnings=warnings)
        if report is not None and folder is not None:
            result = replace(result, report=Path(report), plan=describe_plan(result, whole, found))
            write_report(result, folder)
    return result


def _check_order(source: ModelSource, parts: ModelSource) -> None:
    first, second = path_argument(source), path_argument(parts)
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
    from onnx_seam.loop.roles import find_loop

    return find_loop(source, steps, options.loop.carry)


class Folders(NamedTuple):
    report: Path | None = None
    export: Path | None = None


@contextlib.contextmanager
def output_folders(report: StrPath | None, export: StrPath | None) -> Iterator[Folders]:
    """Yield where to write each. They take their names if the block ends well."""
    with contextlib.ExitStack() as stack:
        inside = None if report is None or export is None else _place_within(report, export)
        for_report = for_export = None
        if report is not None and inside is None:
            for_report = stack.enter_context(report_folder(Path(report)))
        if export is not None:
            for_export = stack.enter_context(export_folder(Path(export)))
            if inside is not None:
                # The export replaces its whole folder, so the report has to arrive with it.
                for_report = for_export / inside
                for_report.mkdir(parents=True, exist_ok=True)
        yield Folders(for_report, for_export)


def _place_within(inner: StrPath, outer: StrPath) -> Path | None:
    real_inner, real_outer = Path(os.path.realpath(inner)), Path(os.path.realpath(outer))
    return real_inner.relative_to(real_outer) if real_inner.is_relative_to(real_outer) else None


def describe_run(
    source: ModelSource, parts: ModelSource, options: VerifyOptions, setup: Setup
) -> dict[str, Any]:
    given = options.board.recorded if options.inputs.inputs is None else options.inputs.inputs
    libraries = (sys.modules.get(name) for name in ("onnx", "onnxruntime", "openvino", "numpy"))
    return {
        "source": path_argument(source),
        "parts_path": path_argument(parts),
        "command": command_line(
            "verify", path_argument(source), path_argument(parts), *arguments_of_groups(options)
        ),
        "folder": _folder(),
        "date": datetime.now().astimezone().isoformat(timespec="seconds"),
        "seed": setup.seed,
        "inputs": "generated" if given is None else ", ".join(path_arguments(given)),
        "limits": setup.tolerances.general.given(),
        "versions": {
            "onnx-seam": __version__,
            **{library.__name__: library.__version__ for library in libraries if library},
            "python": platform.python_version(),
            "platform": f"{platform.system()} {platform.machine()}",
        },
    }


def _folder() -> str:
    try:
        return path_argument(os.getcwd())
    except OSError:  # it has been deleted, so every path was absolute
        return os.sep
