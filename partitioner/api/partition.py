"""partition(): from a model to a checked folder of parts."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from partitioner.common.atomic import staged_folder
from partitioner.common.errors import SeamError
from partitioner.common.notation import Settings, parse_size, whole_number
from partitioner.common.paths import StrPath
from partitioner.inputs.drawing import draw_samples
from partitioner.model.graph import Graph
from partitioner.model.sizes import fix_sizes
from partitioner.model.storage.hashing import Hashes
from partitioner.model.storage.reading import ModelSource, load_model
from partitioner.options.shared import Inputs, SizeOptions
from partitioner.options.splitting import Cuts, OptimizeOptions
from partitioner.parts import manifest
from partitioner.parts.building import assemble, output_type
from partitioner.parts.describing import describe, group_fallbacks
from partitioner.parts.writing import replaceable, write_pieces
from partitioner.planning.planner import Request, make_plan
from partitioner.planning.strategies.automatic import Goal
from partitioner.rewrite.optimize.options import Optimizer
from partitioner.rewrite.optimize.tidying import Tidier
from partitioner.rewrite.optimize.whole import optimise_whole
from partitioner.runtime.registry import create_backend, default_choice
from partitioner.shapes.inference import infer_types


def partition(
    model: ModelSource,
    output: StrPath = "parts",
    *,
    cuts: Cuts | None = None,
    devices: StrPath | None = None,
    ops: Settings = None,
    parts: int | None = None,
    max_size: int | str | None = None,
    balance: str = "weights",
    shape: Settings = None,
    dim: Settings = None,
    optimize: str | None = None,
    optimize_when: str = "after",
    optimize_iterations: int | None = None,
    optimize_skip: str | Iterable[str] | None = None,
    optimize_timeout: float | None = None,
    inputs: Inputs | None = None,
    custom_ops: StrPath | Iterable[StrPath] | None = None,
    dry_run: bool = False,
    force: bool = False,
) -> manifest.Manifest:
    """Split `model` into the folder `output`, and return its manifest.

    Keywords are the flags of the `partition` command. In `cuts`, a name ends one part, and a list of
    names is one boundary. Raises SeamError, leaving nothing behind, if the work cannot be done.
    """
    goal = Goal(
        None if parts is None else whole_number(parts, "--parts", 1),
        None if max_size is None else parse_size(max_size),
        balance,
    )
    request = Request(cuts, devices, ops, goal)
    optimizer = Optimizer.choose(
        OptimizeOptions(optimize, optimize_iterations, optimize_skip, optimize_timeout, optimize_when)
    )
    if inputs is not None and optimizer is None:
        raise SeamError(
            "--inputs serves only to check optimised parts", "Add --optimize, or give it to verify."
        )
    choice = default_choice(custom_ops)
    source = load_model(model)
    with contextlib.ExitStack() as stack:
        folder = None
        if not dry_run:
            folder = stack.enter_context(
                staged_folder(Path(output), manifest.FILE_NAME, replaceable(source, force))
            )
        hashes = stack.enter_context(Hashes([] if dry_run else source.files))
        graph = original = Graph(source)
        specs = fix_sizes(graph.inputs | graph.defaults, SizeOptions(shape, dim))
        types = infer_types(graph, specs, choice)
        before = None
        if optimizer:
            named = request.named_plan(graph)
            profile = None if named else request.profile(graph)
            samples = draw_samples(graph, create_backend(choice), specs, inputs)
        if optimizer and optimizer.when != "after":
            avoids_gemm = profile is not None and not all(device.lists("Gemm") for device in profile.devices)
            tidier = stack.enter_context(
                Tidier(optimizer.without_gemm() if avoids_gemm else optimizer, choice)
            )
            keep = [name for stage in named.stages for name in stage.exports] if named else []
            request = request.with_tensor_names(graph)
            graph, before = optimise_whole(graph, types, keep, tidier, samples)
            types = infer_types(graph, specs, choice)
        plan, support = make_plan(graph, types, request, choice)
        pieces, warnings = assemble(graph, types, plan, support)
        if optimizer and optimizer.when != "before":
            tidier = stack.enter_context(Tidier(optimizer, choice))
            pieces = tidier.tidy(pieces, samples, profile, goal.max_size)
        written = write_pieces(pieces, folder, choice)
        interface = (
            {n: specs[n] for n in original.inputs},
            {n: output_type(graph, types, n) for n in graph.outputs},
        )
        result = describe(original, pieces, written, *interface, hashes.get)
        result = replace(
            result,
            strategy=plan.strategy,
            parts_lower_bound=plan.fewest_parts,
            optimization=before,
            fallbacks=group_fallbacks(graph, plan),
            notes=plan.notes,
            warnings=[*(support.profile.warnings if support else ()), *warnings, *result.warnings],
        )
        if folder:
            (folder / manifest.FILE_NAME).write_bytes(manifest.to_json(result.to_dict()).encode())
    return result
