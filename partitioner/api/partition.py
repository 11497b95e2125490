"""partition(): from a model to a checked folder of parts."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from partitioner.api.repeating import Checked
from partitioner.common.errors import SeamError
from partitioner.common.notation import Settings
from partitioner.common.paths import StrPath
from partitioner.inputs.intake import Intake
from partitioner.metrics.limits import Tolerances, read_tolerances
from partitioner.model.graph import Graph
from partitioner.model.storage.hashing import Hashes
from partitioner.model.storage.reading import ModelSource, load_model
from partitioner.options.shared import (
    BackendOptions,
    ImageOptions,
    InputOptions,
    Inputs,
    Libraries,
    LimitOptions,
    Numbers,
    SizeOptions,
)
from partitioner.options.splitting import Cuts, FolderOptions, Names, OptimizeOptions, SplitOptions
from partitioner.parts.building import build_parts
from partitioner.parts.describing import describe
from partitioner.parts.folder import parts_folder
from partitioner.parts.manifest import Manifest, write_manifest
from partitioner.parts.values import value_records
from partitioner.parts.writing import Written, write_parts
from partitioner.planning.idle import idle_warnings
from partitioner.planning.plan import Plan, group_fallbacks, wire
from partitioner.planning.planner import make_plan
from partitioner.planning.request import Request, read_request
from partitioner.planning.worth import compute_shares, time_notes
from partitioner.rewrite.fixing import fix_values, fixing_notes
from partitioner.rewrite.optimize.options import Optimizer
from partitioner.rewrite.optimize.stages import OptimizeStages
from partitioner.rewrite.outcome import Rewrites
from partitioner.rewrite.stage import advised_of_shards, rewrite_advice, rewrite_to_fit
from partitioner.runtime.registry import default_choice
from partitioner.shapes.typed import TypedGraph

if TYPE_CHECKING:
    from partitioner.inputs.given import GivenSamples
    from partitioner.planning.accuracy.target import Target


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
    min_cosine: float | None = None,
    min_sqnr: float | None = None,
    min_top1: float | None = None,
    config: StrPath | None = None,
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
    split = SplitOptions(cuts, ops, devices, parts, balance, max_size, weights)
    optimizer = Optimizer.choose(
        OptimizeOptions(optimize, optimize_iterations, optimize_skip, optimize_timeout, optimize_when)
    )
    running = BackendOptions(backend, provider, custom_ops=custom_ops)
    limits = LimitOptions(min_cosine=min_cosine, min_sqnr=min_sqnr, min_top1=min_top1, config=config)
    images = ImageOptions(image_mean, image_std, image_order)
    tolerances = read_tolerances(limits) if limits.given() else None
    if inputs is not None and not (optimizer or rewrite or tolerances):
        raise SeamError(
            "--inputs serves only to check accuracy, or optimised or rewritten parts",
            "Add a limit such as --min-sqnr, or --optimize or --rewrite; or give it to verify.",
        )
    source = load_model(model)
    with Hashes([] if dry_run else source.files) as hashes:
        graph = Graph(source)
        request = read_request(split, graph, running)
        with (
            request.compilers_running(),
            parts_folder(Path(output), source, FolderOptions(force, dry_run), config) as folder,
        ):
            typed = TypedGraph.of(graph, SizeOptions(shape, dim), default_choice(custom_ops))
            typed = fix_values(typed, value, is_rewriting=rewrite)
            intake = Intake(typed.graph, typed.given_types, images=images, fixed=typed.fixed)
            given, target = _samples_and_target(inputs, intake, request, tolerances)
            optimizing = OptimizeStages(optimizer, typed, request, given)
            typed, optimization = optimizing.before_split(typed)
            typed, rewrites = rewrite_to_fit(typed, request, given) if rewrite else (typed, Rewrites())
            with advised_of_shards(typed, request, is_rewritten=rewrite):
                plan = make_plan(typed, request, target=target)
            rewrites = rewrites if rewrite else rewrite_advice(typed, request, plan)
            built, warnings = build_parts(typed, wire(typed.graph, plan), request.weights)
            written = write_parts(optimizing.after_split(built, target), folder, typed)
            result = replace(_manifest(typed, plan, written, warnings, hashes), optimization=optimization)
            result = replace(
                result, notes=result.notes + intake.notes, warnings=result.warnings + intake.warnings
            )
            result = rewrites.added_to(result)
            checked = Checked(built, request.profile, running, limits, InputOptions(inputs), images, target)
            result = checked.added_to(result, Path(output), folder)
            if folder:
                write_manifest(result, folder)
    return result


def _samples_and_target(
    inputs: Inputs | None, intake: Intake, request: Request, tolerances: Tolerances | None
) -> tuple[GivenSamples | None, Target | None]:
    if inputs is None and tolerances is None:
        return None, None  # and a plain split need not import what runs and compares models
    from partitioner.inputs.given import GivenSamples
    from partitioner.planning.accuracy.target import Target

    given = None if inputs is None else GivenSamples(inputs, intake)
    return given, None if tolerances is None else Target(request, tolerances, given)


def _manifest(
    typed: TypedGraph, plan: Plan, written: list[Written], warnings: list[str], hashes: Hashes
) -> Manifest:
    inputs = {name: typed.input_types[name] for name in typed.source.inputs if name not in typed.fixed}
    outputs = {name: typed.output_type(name) for name in typed.graph.outputs}
    described = describe(typed.source, written, inputs, outputs, hashes.get)
    profile_warnings = plan.support.profile.warnings if plan.support else ()
    graph, costs = typed.graph, typed.costs
    warnings = [*plan.warnings, *idle_warnings(graph, plan), *warnings]
    return replace(
        described,
        strategy=plan.strategy,
        parts_lower_bound=plan.fewest_parts,
        fallbacks=group_fallbacks(typed.graph, plan),
        compute_shares=compute_shares(graph, plan, costs) if plan.is_by_device else {},
        values=value_records(typed.fixed),
        inlined=list(typed.inlined),
        notes=[*fixing_notes(typed), *time_notes(plan, costs), *plan.notes, *described.notes],
        warnings=[*profile_warnings, *warnings, *described.warnings],
    )
