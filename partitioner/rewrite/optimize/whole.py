"""Optimise a model before it is split."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from onnx import GraphProto, helper

from partitioner.metrics.closeness import is_close
from partitioner.model import protos
from partitioner.model.graph import Graph
from partitioner.model.slicing import Slicer
from partitioner.model.tensors import Values
from partitioner.parts.manifest import FALLBACK_DEVICE, Optimization
from partitioner.parts.part import Part
from partitioner.planning.request import Request
from partitioner.rewrite.optimize.checking import differing, optimise_parts
from partitioner.rewrite.optimize.options import Optimizer
from partitioner.runtime.registry import create_backend
from partitioner.runtime.runner import Runner
from partitioner.shapes.typed import TypedGraph

_BATCH_BYTES = 1 << 28


def optimise_whole(
    typed: TypedGraph, keep: Sequence[str], optimizer: Optimizer, samples: list[Values]
) -> tuple[TypedGraph, Optimization | None]:
    """Return the graph to split. Tensors in `keep` survive, as they are made outputs for now."""
    graph = typed.graph
    outputs = {name: typed.output_type(name) for name in (*graph.outputs, *keep)}
    file, nodes = graph.model.name, graph.ancestors(outputs)
    model = Slicer(graph, typed.types).slice(file, nodes, list(graph.inputs), outputs)
    whole = Part(file, FALLBACK_DEVICE, model)
    (result,) = optimise_parts([whole], optimizer, typed.choice, samples, Request())
    if result.optimization is None or not result.optimization.applied:
        return typed, result.optimization
    changed = [name for name in _changed_meaning(typed, result.graph, samples) if name not in outputs]
    taken = {*result.graph.producer, *result.graph.weights, *graph.producer}
    proto = result.model.proto.graph
    protos.rename_tensors(proto, {name: protos.unused_name(f"{name}/optimized", taken) for name in changed})
    del proto.output[len(graph.outputs) :]
    _make_nodes_of(proto, keep)
    return typed.rewritten(result.model), result.optimization


def _make_nodes_of(proto: GraphProto, names: Sequence[str]) -> None:
    """Turn the named initializers into Constant nodes: a cut needs a node, even if it was folded away."""
    for position, tensor in reversed(list(enumerate(proto.initializer))):
        if tensor.name in names:
            proto.node.insert(0, helper.make_node("Constant", [], [tensor.name], value=tensor))
            del proto.initializer[position]


def _changed_meaning(typed: TypedGraph, after: Graph, samples: list[Values]) -> Iterator[str]:
    """Find tensors that kept a name but not a value, as when a Conv absorbs the BatchNormalization after it.

    `verify` compares boundaries by name, so they must not go on under the old one.
    """
    before, costs, backend = typed.graph, typed.costs, create_backend(typed.choice)
    batches: list[list[str]] = [[]]
    size = 0
    for name in filter(before.has_tensor, after.producer):
        if name not in before.producer:
            yield name
            continue
        if size > _BATCH_BYTES:
            batches.append([])
            size = 0
        batches[-1].append(name)
        size += costs.crossing(name)
    for batch in batches:
        expected, got = (Runner(graph, backend, batch).run(samples[0]) for graph in (before, after))
        yield from differing([got], [{name: expected[name] for name in batch}], is_close)
