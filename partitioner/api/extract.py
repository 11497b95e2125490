"""extract(): one subgraph as a model of its own."""

from __future__ import annotations

import contextlib
import shlex
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from onnx import ModelProto

from partitioner.api.boundary import Wanted, parse_boundary
from partitioner.api.subgraph import SubgraphBuilder
from partitioner.common.atomic import staged_files
from partitioner.common.errors import SeamError, counted, quoted
from partitioner.common.notation import Settings
from partitioner.common.paths import StrPath, to_utf8
from partitioner.model import protos
from partitioner.model.graph import Graph
from partitioner.model.sizes import fix_sizes
from partitioner.model.storage.reading import ModelSource, load_model
from partitioner.options.shared import Inputs, SizeOptions
from partitioner.options.splitting import OptimizeOptions
from partitioner.parts import manifest
from partitioner.parts.building import unknown_rank_warnings
from partitioner.parts.describing import describe
from partitioner.parts.writing import write_pieces
from partitioner.rewrite.optimize.options import Optimizer
from partitioner.rewrite.optimize.tidying import Tidier
from partitioner.runtime.registry import default_choice


def extract(
    model: ModelSource,
    output: StrPath,
    *,
    inputs: str | Iterable[str] | None = None,
    outputs: str | Iterable[str] | None = None,
    add_missing_inputs: bool = False,
    model_inputs: Inputs | Settings = None,
    shape: Settings = None,
    dim: Settings = None,
    optimize: str | None = None,
    optimize_iterations: int | None = None,
    optimize_skip: str | Iterable[str] | None = None,
    optimize_timeout: float | None = None,
    custom_ops: StrPath | Iterable[StrPath] | None = None,
) -> manifest.Manifest:
    """Write the subgraph between `inputs` and `outputs` to the file `output`, and describe it as one part.

    Keywords are the flags of `partition extract`. A tensor is `name`, `name:shape:dtype` or `name:dtype`.
    """
    optimizer = Optimizer.choose(
        OptimizeOptions(optimize, optimize_iterations, optimize_skip, optimize_timeout)
    )
    target, choice = Path(output), default_choice(custom_ops)
    graph = Graph(load_model(model))
    if any(graph.model.is_stored_in(path) for path in (target, Path(f"{target}.data"))):
        raise SeamError(f"writing {target} would overwrite the source model", "Choose another file with -o.")
    ends = dict.fromkeys(graph.outputs, Wanted()) if outputs is None else parse_boundary(outputs, graph)
    starts = parse_boundary(inputs or (), graph)
    missing = _missing_inputs(graph, starts, ends)
    if missing and inputs is not None and not add_missing_inputs:
        source = "MODEL" if isinstance(model, ModelProto) else str(model)
        raise _incomplete(source, missing, starts, ends if outputs is not None else {}, target)
    starts |= dict.fromkeys(missing, Wanted())
    builder = SubgraphBuilder(
        graph, fix_sizes(graph.inputs | graph.defaults, SizeOptions(shape, dim)), model_inputs, choice
    )
    piece = builder.piece(to_utf8(target.name), starts, ends)
    with contextlib.ExitStack() as stack:
        if optimizer:
            tidier = stack.enter_context(Tidier(optimizer, choice))
            (piece,) = tidier.tidy([piece], builder.samples(piece))
        written = write_pieces([piece], stack.enter_context(staged_files(target)), choice)
    used = {name for node in piece.model.proto.graph.node for name in protos.reads(node)} | ends.keys()
    warnings = list(unknown_rank_warnings(piece.inputs | piece.outputs))
    if unused := [name for name in starts if name not in used]:
        warnings.append(f"no output depends on {quoted(unused)}, which must still be fed")
    described = describe(graph, [piece], written, piece.inputs, piece.outputs, lambda _: None)
    return replace(described, strategy="extract", notes=builder.notes, warnings=warnings + described.warnings)


def _missing_inputs(graph: Graph, starts: dict[str, Wanted], ends: dict[str, Wanted]) -> list[str]:
    if not ends:
        raise SeamError("--outputs names nothing", "Name a tensor, or leave the flag out.")
    needed = {name for index in graph.ancestors(ends, starts) for name in graph.reads[index]} | ends.keys()
    return [name for name in graph.inputs if name in needed and name not in starts]


def _incomplete(
    source: str, missing: list[str], starts: dict[str, Wanted], ends: dict[str, Wanted], target: Path
) -> SeamError:
    command = ["partition", "extract", source, "--inputs"]
    command += [*(wanted.text or name for name, wanted in starts.items()), *missing]
    command += ["--outputs", *(wanted.text or name for name, wanted in ends.items())] if ends else []
    return SeamError(
        f"the subgraph needs {counted(len(missing), 'more input')}: {quoted(missing, len(missing))}",
        f"Add --add-missing-inputs, or run:\n{shlex.join([*command, '-o', str(target)])}",
    )
