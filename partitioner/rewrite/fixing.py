"""The stage that applies `--value`, and follows the branches that fixed values and sizes decide."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from onnx import helper

from partitioner.common.errors import counted, quoted
from partitioner.common.notation import Settings
from partitioner.inputs.fixed import Fixed, read_fixed, shown
from partitioner.model import protos
from partitioner.model.graph import Graph
from partitioner.model.storage.stored import Model
from partitioner.model.tensors import array_dtype
from partitioner.rewrite.branches import MayInline, with_live_branches
from partitioner.shapes.typed import TypedGraph


def fix_values(
    typed: TypedGraph,
    values: Settings,
    may_inline: MayInline = lambda *_: True,
    *,
    is_rewriting: bool = False,
) -> TypedGraph:
    """With no value or size given, and no leave to rewrite, the graph stays just as it is."""
    fixed = read_fixed(values, typed.input_types)
    if not (fixed or typed.has_given_sizes or is_rewriting):
        return typed
    return with_fixed(typed, fixed, may_inline)


def with_fixed(typed: TypedGraph, fixed: Fixed, may_inline: MayInline) -> TypedGraph:
    if fixed:
        left = {name: spec for name, spec in typed.input_types.items() if name not in fixed}
        typed = replace(typed, input_types=left, fixed=fixed).rewritten(_as_weights(typed.graph, fixed))
    typed, inlined = with_live_branches(typed, may_inline)
    return replace(typed, inlined=inlined)


def _as_weights(graph: Graph, fixed: Fixed) -> Model:
    proto = protos.copied(graph.model.proto)
    lists: list[Any] = [proto.graph.input, proto.graph.initializer]
    for items in lists:
        for position in reversed([at for at, item in enumerate(items) if item.name in fixed]):
            del items[position]
    if proto.ir_version < 4:
        proto.graph.input.extend(
            helper.make_tensor_value_info(name, array_dtype(value), value.shape)
            for name, value in fixed.items()
        )
    return graph.model.with_proto(proto).with_weights(fixed.items())


def fixing_notes(typed: TypedGraph) -> list[str]:
    notes = [
        f"{name!r} is fixed at {shown(value)}, and is no longer an input."
        for name, value in typed.fixed.items()
    ]
    if typed.inlined:
        notes.append(
            f"{counted(len(typed.inlined), 'If')} gave way to the live branch: {quoted(typed.inlined, 3)}."
        )
    return notes
