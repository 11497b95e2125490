"""partition(): from a model to a checked folder of parts."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from onnx_seam.backends.compiler import Compiler
from onnx_seam.backends.registry import default_choice
from onnx_seam.chain.builder import build_parts
from onnx_seam.chain.manifest import Manifest, write_manifest
from onnx_seam.chain.parts import Part
from onnx_seam.chain.specialization import fix_values, specialization_notes, value_records
from onnx_seam.chain.writer import (
    WrittenPart,
    build_manifest,
    load_warnings,
    sharing_notes,
    source_hasher,
    write_parts,
)
from onnx_seam.compare.tolerances import read_tolerances
from onnx_seam.data.adapter import Adjustment, InputAdapter
from onnx_seam.graph.index import Graph
from onnx_seam.graph.storage.hashing import FileHasher
from onnx_seam.graph.storage.reader import ModelSource, load_model
from onnx_seam.shapes.typed_graph import TypedGraph
from onnx_seam.util.errors import SeamError
from onnx_seam.util.messages import Diagnostics, Kind, Message
from onnx_seam.util.notation import Settings
from onnx_seam.util.option_groups import (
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
)
from onnx_seam.util.options import OptionGroup, arguments_of_groups
from onnx_seam.util.paths import StrPath
from partitioner.api.lowering_report import lowering_report
from partitioner.api.parts_folder import parts_folder
from partitioner.options import Cuts, FolderOptions, Names, OptimizeOptions, SplitOptions
from partitioner.passes.edits import RewriteReport
from partitioner.passes.optimize.optimizer import Optimizer
from partitioner.passes.optimize.stages import OptimizeStages
from partitioner.passes.rewrite import advising_on_shards, rewrite_to_fit
from partitioner.planning.advice import unfolded_norms
from partitioner.planning.compilers.files import compile_parts, require_compilers
from partitioner.planning.devices.profile import Profile
from partitioner.planning.devices.runtimes import runtime_options
from partitioner.planning.plan import Plan
from partitioner.planning.plan_summary import (
    compute_shares,
    group_fallbacks,
    idle_warnings,
    precision_shares,
    time_notes,
)
from partitioner.planning.planner import make_plan
from partitioner.planning.request import Request, read_request
from partitioner.planning.wiring import wire_parts

if TYPE_CHECKING:
    from onnx_seam.data.loader import DataLoader
    from partitioner.planning.accuracy.evaluator import Goal
    from partitioner.planning.accuracy.target import AccuracyTarget


class PartitionNote(Kind):
    """What became of each real device."""

    COMPILED = "{compiler} loaded every {device} part with fallback forbidden."
    TAKEN = "{compiler} takes every node of the {device} parts."
    LOADED = "{compiler} loaded every {device} part, but does not say if it left any node to a CPU."
    ON_A_PART = "{part}: {words}."
    OF_BACKEND = "{words}."
    FILES = "The {device} parts were compiled to files, such as {file}."
    FILES_NOT_RUN = "The {device} parts were compiled to files, such as {file}, which cannot be run here."
    NOT_NEEDED = "{device} was not needed, so nothing runs on {compiler}."


def partition(
    model: ModelSource,
    output: StrPath = "parts",
    *,
    cuts: Cuts | None = None,
    devices: StrPath | None = None,
    ops: Settings = None,
    parts: int | None = None,
    max_size: int | str | None = None,
    balance: str = SplitOptions.balance,
    weights: str | None = None,
    provider: Settings = None,
    backend: Settings = None,
    python: Settings = None,
    precision: Settings = None,
    compile: bool = False,
    min_cosine: float | None = None,
    min_sqnr: float | None = None,
    min_top1: float | None = None,
    config: StrPath | None = None,
    task: TaskNames = None,
    min_agreement: float | None = None,
    shape: Settings = None,
    dim: Settings = None,
    value: Settings = None,
    rewrite: bool = False,
    optimize: str | None = None,
    optimize_when: str = OptimizeOptions.optimize_when,
    optimize_iterations: int | None = None,
    optimize_skip: Names = None,
    optimize_timeout: float | None = None,
    inputs: Inputs | None = None,
    image_mean: Numbers = None,
    image_std: Numbers = None,
    image_order: str = ImageOptions.image_order,
    custom_ops: Libraries = None,
    dry_run: bool = False,
    force: bool = False,
) -> Manifest:
    """Split `model` into the folder `output`, and return its manifest.

    Keywords are the flags of the `partition` command. In `cuts`, a name ends one part, and a list of
    names is one boundary. Raises SeamError, leaving nothing behind, if the work cannot be done.
    """
    split = SplitOptions(
        cuts=cuts, ops=ops, devices=devices, parts=parts, balance=balance, max_size=max_size, weights=weights
    )
    optimizer = Optimizer.choose(
        OptimizeOptions(optimize, optimize_iterations, optimize_skip, optimize_timeout, optimize_when)
    )
    running = BackendOptions(backend, provider, custom_ops=custom_ops, python=python)
    limits = ToleranceOptions(min_cosine=min_cosine, min_sqnr=min_sqnr, min_top1=min_top1, config=config)
    images = ImageOptions(image_mean, image_std, image_order)
    tasks = TaskOptions(task, min_agreement)
    goal = _read_goal(limits, tasks)
    source = load_model(model)
    with FileHasher([]) if dry_run else source_hasher(source) as hashes:
        graph = Graph(source)
        request = read_request(split, graph, running, precision)
        _require_use_for(request, goal, inputs, changes_graph=bool(optimizer or rewrite))
        request = replace(request, goal=replace(request.goal, counts_compiled=compile))
        with (
            request.compilers_running() as request,
            parts_folder(Path(output), source, FolderOptions(force, dry_run), config) as folder,
        ):
            if compile:
                require_compilers(request, has_inputs=inputs is not None, has_limit=goal is not None)
            typed = TypedGraph.of(graph, SizeOptions(shape, dim), default_choice(custom_ops))
            typed = fix_values(typed, value, is_rewriting=rewrite)
            adapter = InputAdapter(typed.graph, typed.given_types, images=images, fixed=typed.fixed)
            given, target = _samples_and_target(typed, inputs, adapter, request, goal)
            optimizing = OptimizeStages(optimizer, typed, request, given)
            typed, optimization = optimizing.before_split(typed)
            typed, preparation = _prepared(typed, request, target)
            typed, plan, rewrites = _rewrite_and_plan(typed, request, given, target, rewrite=rewrite)
            built, build_warnings = build_parts(typed, wire_parts(typed.graph, plan), request.weights)
            final = optimizing.after_split(typed, built, target)
            if compile and target:
                final = compile_parts(final, request, target)
            written = write_parts(final, folder, typed)
            result = _manifest(typed, plan, written, hashes)

            diagnostics, lowering = Diagnostics(), lowering_report(typed, plan)
            profile = request.profile or Profile()
            diagnostics.note(*preparation.notes, *rewrites.notes, *lowering.notes)
            diagnostics.note(*_plan_notes(typed, plan), *sharing_notes(written), *adapter.notes)
            diagnostics.note(*() if rewrite else unfolded_norms(typed.graph, plan))
            diagnostics.warn(*_plan_warnings(typed, plan), *build_warnings, *load_warnings(written))
            diagnostics.warn(*adapter.warnings, *preparation.warnings, *rewrites.warnings, *lowering.warnings)
            for device, compiler in profile.compilers.items():
                diagnostics.note(*_compiler_notes(device, compiler, final))
            flags: list[OptionGroup] = [_device_options(final, profile, running)]
            if target:
                target.add_notes(diagnostics)
                target.add_warnings(diagnostics)
            if given or target:
                flags += [
                    limits,
                    tasks,
                    InputOptions(inputs, target.samples_if_not_all if target else None),
                    images,
                ]
            if any(note.kind is Adjustment.STACK for note in adapter.notes):  # only these sizes make it one
                flags.append(SizeOptions(shape, dim))
            result = replace(
                result,
                optimization=optimization,
                precision_search=target.precision_search if target else None,
                rewrites=[*preparation.records, *rewrites.records, *lowering.records],
                notes=[*diagnostics.notes],
                warnings=[*diagnostics.warnings],
                verify_flags=arguments_of_groups(flags),
            )
            if folder:
                write_manifest(result, folder)
    return result


def _read_goal(limits: ToleranceOptions, tasks: TaskOptions) -> Goal | None:
    """Return the accuracy that the user asked for, if any."""
    if not (limits.given() or tasks.given()):
        return None  # and a plain split need not import what runs and compares models
    from onnx_seam.compare.tasks.reader import read_requests
    from partitioner.planning.accuracy.evaluator import Goal

    return Goal(
        read_tolerances(limits) if limits.given() else None, read_requests(tasks), tasks.min_agreement
    )


def _require_use_for(
    request: Request, goal: Goal | None, inputs: Inputs | None, *, changes_graph: bool
) -> None:
    """Refuse a limit or samples that would check nothing."""
    if goal is not None and request.profile is None:
        raise SeamError(
            "a limit is met by moving nodes between devices, but here the split is spelt out",
            "Add --provider or --backend, or give the limit to verify instead.",
        )
    if inputs is None and request.profile and request.profile.quantizes:
        raise SeamError(
            "an integer precision is calibrated on real samples, and none were given",
            "Add --inputs, with about 32 samples or more. Half of them are kept back to judge the result.",
        )
    if inputs is not None and not (changes_graph or goal or request.changes_values):
        raise SeamError(
            "--inputs serves only to check parts on a real device, or optimised or rewritten ones",
            "Add --provider, --backend, --optimize or --rewrite; or give it to verify.",
        )


def _samples_and_target(
    typed: TypedGraph, inputs: Inputs | None, adapter: InputAdapter, request: Request, goal: Goal | None
) -> tuple[DataLoader | None, AccuracyTarget | None]:
    """Return the user's samples, if any, and the accuracy to meet, if there is a real device or a limit."""
    has_target = request.changes_values or goal is not None
    if inputs is None and not has_target:
        return None, None
    from onnx_seam.data.loader import DataLoader
    from partitioner.planning.accuracy.target import AccuracyTarget

    given = None if inputs is None else DataLoader(inputs, adapter)
    return given, AccuracyTarget(typed, goal, given, request.profile or Profile()) if has_target else None


def _prepared(
    typed: TypedGraph, request: Request, target: AccuracyTarget | None
) -> tuple[TypedGraph, RewriteReport]:
    """Return the graph that the devices' precisions call for, if they have any."""
    if not (target and request.profile and request.profile.precisions):
        return typed, RewriteReport()
    from partitioner.passes.preparation import prepare

    return prepare(typed, request.profile, target.calibration_samples)


def _rewrite_and_plan(
    typed: TypedGraph,
    request: Request,
    given: DataLoader | None,
    target: AccuracyTarget | None,
    *,
    rewrite: bool,
) -> tuple[TypedGraph, Plan, RewriteReport]:
    """Return the graph to split, its plan, and what `--rewrite` did."""
    typed, rewrites = rewrite_to_fit(typed, request, given) if rewrite else (typed, RewriteReport())
    with advising_on_shards(typed, request, is_rewritten=rewrite):
        plan = make_plan(typed, request, target=target)
    return typed, plan, rewrites


def _manifest(typed: TypedGraph, plan: Plan, written: list[WrittenPart], hashes: FileHasher) -> Manifest:
    """Describe the written parts and their plan."""
    graph = typed.graph
    inputs = {name: typed.input_types[name] for name in typed.source.inputs if name not in typed.fixed}
    outputs = {name: typed.output_type(name) for name in graph.outputs}
    taken = {*typed.fixed, *(name for each in written for name in each.part.defaults)}
    unused = {name: spec for name, spec in typed.source.defaults.items() if name not in taken}
    return replace(
        build_manifest(typed.source, written, inputs, outputs, hashes, unused),
        strategy=plan.strategy,
        parts_lower_bound=plan.fewest_parts,
        fallbacks=group_fallbacks(graph, plan),
        compute_shares=compute_shares(graph, plan, typed.costs) if plan.is_by_device else {},
        precision_shares=precision_shares(plan, typed.costs),
        values=value_records(typed.fixed),
        inlined=list(typed.inlined),
    )


def _plan_notes(typed: TypedGraph, plan: Plan) -> list[Message]:
    return [*specialization_notes(typed), *time_notes(plan, typed.costs), *plan.notes]


def _plan_warnings(typed: TypedGraph, plan: Plan) -> list[Message]:
    of_profile = plan.support.profile.warnings if plan.support else ()
    return [*of_profile, *plan.warnings, *idle_warnings(typed.graph, plan)]


def _device_options(parts: list[Part], profile: Profile, running: BackendOptions) -> BackendOptions:
    """Return the options with which `verify` runs each part on its device."""
    used = {part.device for part in parts}
    return runtime_options(Profile(tuple(each for each in profile.devices if each.name in used)), running)


def _compiler_notes(device: str, compiler: Compiler, chain: list[Part]) -> Iterator[Message]:
    """Say what a device's compiler made of its parts."""
    parts = [part for part in chain if part.device == device]
    if not parts:
        yield PartitionNote.NOT_NEEDED(compiler=compiler.name, device=device)
        return
    kind = PartitionNote.TAKEN if compiler.reports_placements else PartitionNote.LOADED
    kind = PartitionNote.COMPILED if compiler.optimizes else kind
    yield kind(compiler=compiler.name, device=device)
    for part in parts:
        yield from (
            PartitionNote.ON_A_PART(part=part.file, words=each) for each in compiler.notes_on(part.model)
        )
    if parts[0].compiled:
        kind = PartitionNote.FILES if compiler.description.loads_compiled else PartitionNote.FILES_NOT_RUN
        yield kind(device=device, file=parts[0].compiled[0].name)
    yield from (PartitionNote.OF_BACKEND(words=words.rstrip(".")) for words in compiler.description.notes)
