"""Optimise a model before it is split."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from onnx import helper

from partitioner.metrics.closeness import is_close
from partitioner.model import protos
from partitioner.model.graph import Graph
from partitioner.model.slicing import Slicer
from partitioner.model.tensors import Values
from partitioner.parts.building import Piece, output_type
from partitioner.parts.manifest import Optimization
from partitioner.planning.costs import Costs
from partitioner.rewrite.optimize.tidying import Tidier, differing
from partitioner.runtime.runner import Runner
from partitioner.shapes.inference import Types

_BATCH_BYTES = 1 << 28


def optimise_whole(
    graph: Graph, types: Types, keep: Sequence[str], tidier: Tidier, samples: list[Values]
) -> tuple[Graph, Optimization | None]:
    """Return the graph to split. Tensors in `keep` survive, as they are outputs for the while."""
    outputs = {name: output_type(graph, types, name) for name in (*graph.outputs, *keep)}
    inputs = {name: types[name] for name in graph.inputs}
    model = Slicer(graph, types).slice(graph.model.name, graph.ancestors(outputs), list(inputs), outputs)
    (piece,) = tidier.tidy([Piece(model, "", inputs, outputs)], samples)
    if piece.optimization is None or not piece.optimization.applied:
        return graph, piece.optimization
    result = Graph(piece.model)
    taken = {*result.producer, *result.weights, *graph.producer}
    changed = [
        name for name in _changed_meaning(graph, types, result, tidier, samples) if name not in outputs
    ]
    renamed = {name: protos.unused_name(f"{name}/optimized", taken) for name in changed}
    proto = piece.model.proto.graph
    protos.rename_reads(proto.node, renamed)
    for node in proto.node:
        node.output[:] = [renamed.get(name, name) for name in node.output]
    del proto.output[len(graph.outputs) :]
    for position, tensor in reversed(list(enumerate(proto.initializer))):
        if tensor.name in keep:  # folded away, but a cut needs a node
            proto.node.insert(0, helper.make_node("Constant", [], [tensor.name], value=tensor))
            del proto.initializer[position]
    return Graph(piece.model), piece.optimization


def _changed_meaning(
    before: Graph, types: Types, after: Graph, tidier: Tidier, samples: list[Values]
) -> Iterator[str]:
    """Find tensors that kept a name but not a value, as when a Conv absorbs the BatchNormalization after it.

    `verify` compares boundaries by name, so they must not go on under the old one.
    """
    costs = Costs(before, types, tidier.choice)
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
        expected, got = (Runner(graph, tidier.backend, batch).run(samples[0]) for graph in (before, after))
        yield from differing([got], [{name: expected[name] for name in batch}], is_close)
