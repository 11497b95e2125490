"""Rearrange weights once, where a session without graph optimisation would do so at every run.

A tied embedding is a Transpose of the largest weight, which takes as long as all the rest of a token.
The results are fed as inputs. As weights they would be prepacked, and give other last bits than before.
"""

from __future__ import annotations

from collections.abc import Callable

from onnx import TensorProto

from partitioner.model import protos
from partitioner.model.graph import Graph
from partitioner.model.slicing import Slicer
from partitioner.model.storage.stored import Model, is_on_disk
from partitioner.model.tensors import TensorSpec, Values, spec_of_array
from partitioner.runtime.backend import Session

_MOVERS = "Transpose Reshape Flatten Squeeze Unsqueeze Identity Slice Split Concat".split()


def hoisted(model: Model, load: Callable[[Model], Session]) -> tuple[Model, Values]:
    """Return the model without the nodes that only move large weights, and the inputs in their place."""
    graph = Graph(model)
    moved, made = set[int](), set[str]()
    for index in sorted(graph.constant):
        reads, writes = graph.reads[index], graph.writes[index]
        is_large = any(name in made or _is_large(graph, name) for name in reads)
        is_at_hand = all(name in made or graph.stored(name) is not None for name in reads)
        if (
            protos.is_op(graph.nodes[index], *_MOVERS)
            and is_large
            and is_at_hand
            and graph.outputs.keys().isdisjoint(writes)
        ):
            moved.add(index)
            made.update(writes)
    wanted = [name for name in sorted(made) if not moved.issuperset(graph.readers.get(name, ()))]
    if not wanted:
        return model, {}
    alone = Slicer(graph, {}).slice(
        model.name, graph.ancestors(wanted), [], dict.fromkeys(wanted, TensorSpec())
    )
    values, proto = load(alone).run({}), protos.copied(model.proto)
    del proto.graph.node[:]
    proto.graph.node.extend(node for index, node in enumerate(graph.nodes) if index not in moved)
    for name, value in values.items():
        proto.graph.input.add(name=name, type=spec_of_array(value).to_proto())
    return model.with_proto(proto), values


def _is_large(graph: Graph, name: str) -> bool:
    tensor = graph.stored(name)
    return isinstance(tensor, TensorProto) and is_on_disk(tensor)
