"""extract(): one subgraph as a model of its own."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from onnx import ModelProto

from onnx_seam.backends.registry import default_choice
from onnx_seam.chain import manifest
from onnx_seam.chain.builder import unknown_rank_warnings
from onnx_seam.chain.specialization import fix_values, specialization_notes, value_records
from onnx_seam.chain.writer import build_manifest, load_warnings, write_parts
from onnx_seam.graph import protos
from onnx_seam.graph.index import Graph
from onnx_seam.graph.storage.reader import ModelSource, load_model
from onnx_seam.graph.storage.writer import data_name
from onnx_seam.shapes.typed_graph import TypedGraph
from onnx_seam.util.atomic import staged_files
from onnx_seam.util.errors import SeamError
from onnx_seam.util.messages import Diagnostics, Kind, command_line, counted, quoted
from onnx_seam.util.notation import Settings, as_list, require_outputs
from onnx_seam.util.option_groups import Inputs, Libraries, SizeOptions, ValueOptions
from onnx_seam.util.options import arguments_of_groups
from onnx_seam.util.paths import StrPath, to_utf8
from partitioner.api.subgraph import GivenType, SubgraphBuilder, parse_boundary
from partitioner.options import Names, OptimizeOptions
from partitioner.passes.optimize.apply import optimize_parts
from partitioner.passes.optimize.optimizer import Optimizer
from partitioner.planning.request import Request


class ExtractWarning(Kind):
    """Something odd about the subgraph that was asked for."""

    UNUSED_INPUTS = "no output depends on {names}, which must still be fed"


def extract(
    model: ModelSource,
    output: StrPath,
    *,
    inputs: Names = None,
    outputs: Names = None,
    add_missing_inputs: bool = False,
    model_inputs: Inputs | Settings = None,
    shape: Settings = None,
    dim: Settings = None,
    value: Settings = None,
    optimize: str | None = None,
    optimize_iterations: int | None = None,
    optimize_skip: Names = None,
    optimize_timeout: float | None = None,
    custom_ops: Libraries = None,
) -> manifest.Manifest:
    """Write the subgraph between `inputs` and `outputs` to the file `output`, and describe it as one part.

    Keywords are the flags of `partition extract`. A tensor is `name`, `name:shape:dtype` or `name:dtype`.
    """
    optimizer = Optimizer.choose(
        OptimizeOptions(optimize, optimize_iterations, optimize_skip, optimize_timeout)
    )
    target, choice = Path(output), default_choice(custom_ops)
    graph = Graph(load_model(model))
    _refuse_to_overwrite_source(graph, target, [target.name, data_name(target.name)])
    sizes = SizeOptions(shape, dim)
    typed, starts = _fix_values(TypedGraph.of(graph, sizes, choice), value, inputs or ())
    ends = dict.fromkeys(graph.outputs, GivenType()) if outputs is None else parse_boundary(outputs, typed)
    missing = _missing_inputs(typed.graph, starts, ends)
    if missing and inputs is not None and not add_missing_inputs:
        source = "MODEL" if isinstance(model, ModelProto) else str(model)
        # The names in the command may exist only with the sizes and values that were fixed.
        rest = [*arguments_of_groups([sizes, ValueOptions(value=value)]), "-o", str(target)]
        raise _missing_inputs_error(source, missing, starts, ends if outputs is not None else {}, rest)
    starts |= dict.fromkeys(missing, GivenType())
    builder = SubgraphBuilder(typed, model_inputs)
    part = builder.build(to_utf8(target.name), starts, ends)
    if optimizer:
        alone = TypedGraph.of(part.graph, SizeOptions(), choice)
        (part,) = optimize_parts(alone, [part], optimizer, builder.samples(part), Request())
    with staged_files(target) as folder:
        written = write_parts([part], folder, typed)
        _refuse_to_overwrite_source(graph, target, os.listdir(folder))
    result = build_manifest(graph, written, part.inputs, part.outputs)
    diagnostics = Diagnostics()
    diagnostics.note(*specialization_notes(typed), *builder.notes, *builder.adapter.notes)
    diagnostics.warn(*unknown_rank_warnings(part.inputs | part.outputs))
    used = {name for node in part.model.proto.graph.node for name in protos.reads(node)} | ends.keys()
    if unused := [name for name in starts if name not in used]:
        diagnostics.warn(ExtractWarning.UNUSED_INPUTS(names=quoted(unused)))
    diagnostics.warn(*builder.adapter.warnings, *load_warnings(written))
    return replace(
        result,
        strategy="extract",
        values=value_records(typed.fixed),
        inlined=list(typed.inlined),
        notes=[*diagnostics.notes],
        warnings=[*diagnostics.warnings],
    )


def _fix_values(
    source: TypedGraph, values: Settings, inputs: str | Iterable[str]
) -> tuple[TypedGraph, dict[str, GivenType]]:
    """Apply `--value`, and return the graph and the subgraph's inputs. An If that those decide stays."""
    items = as_list(inputs)
    typed = fix_values(source, values)
    starts = parse_boundary(items, typed)
    if not typed.inlined:
        return typed, starts
    types = typed.types
    reshaped = {name for name, wanted in starts.items() if wanted.reshapes(types[name])}

    def may_inline(now: Graph, index: int) -> bool:
        condition = now.nodes[index].input[0]
        return reshaped.isdisjoint(now.upstream_tensors(condition)) and starts.keys().isdisjoint(
            now.upstream_tensors(condition, values_only=True)
        )

    typed = fix_values(source, values, may_inline)
    return typed, parse_boundary(items, typed)


def _refuse_to_overwrite_source(graph: Graph, target: Path, names: list[str]) -> None:
    """Refuse to write files of these names beside the target, if the source is stored in any."""
    if any(graph.model.is_stored_in(target.parent / name) for name in names):
        raise SeamError(f"writing {target} would overwrite the source model", "Choose another file with -o.")


def _missing_inputs(graph: Graph, starts: dict[str, GivenType], ends: dict[str, GivenType]) -> list[str]:
    """Return the model's inputs that the subgraph needs, but was not given."""
    require_outputs(ends)
    needed = {name for index in graph.ancestors(ends, starts) for name in graph.reads[index]} | ends.keys()
    return [name for name in graph.inputs if name in needed and name not in starts]


def _missing_inputs_error(
    source: str, missing: list[str], starts: dict[str, GivenType], ends: dict[str, GivenType], rest: list[str]
) -> SeamError:
    """Return the error for missing inputs, with the command that adds them."""
    command = ["partition", "extract", source, "--inputs"]
    command += [*(wanted.text or name for name, wanted in starts.items()), *missing]
    command += ["--outputs", *(wanted.text or name for name, wanted in ends.items())] if ends else []
    return SeamError(
        f"the subgraph needs {counted(len(missing), 'more input')}: {quoted(missing, len(missing))}",
        f"Add --add-missing-inputs, or run:\n{command_line(*command, *rest)}",
    )
