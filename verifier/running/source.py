"""Read the source model in the form in which it is run as the judge."""

from __future__ import annotations

from partitioner.model.graph import Graph
from partitioner.model.protos import forget_shapes
from partitioner.model.storage.contexts import context_nodes
from partitioner.model.storage.reading import ModelSource, load_model
from partitioner.model.storage.stored import Model


def load_source(where: ModelSource) -> Graph:
    return without_inner_shapes(load_model(where))


def without_inner_shapes(model: Model) -> Graph:
    """Stale ones can stop a runtime at sizes that the model handles. Only compiled pieces need theirs."""
    needed = {name for node in context_nodes(model.proto) for name in (*node.input, *node.output)}
    forget_shapes(value for value in model.proto.graph.value_info if value.name not in needed)
    return Graph(model)
