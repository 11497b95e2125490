"""Find where a part computes in half precision and its source does not."""

from __future__ import annotations

from functools import cached_property

from onnx import ModelProto

from partitioner.metrics.closeness import HALF_TYPES
from partitioner.model import protos
from partitioner.model.graph import Graph
from partitioner.model.tensors import TensorSpec
from partitioner.runtime.backend import BackendChoice
from partitioner.shapes.inference import infer_types


class Halves:
    def __init__(self, source: Graph, choice: BackendChoice) -> None:
        self._source, self._choice = source, choice

    @cached_property
    def _in_source(self) -> dict[str, int]:
        return half_tensors(self._source, self._choice)

    @cached_property
    def _source_has_any(self) -> bool:
        return mentions_halves(self._source.model.proto)

    def lowered(self, part: Graph) -> dict[str, int]:
        """Return the dtype of each half tensor that the part's nodes make, unless the source has it too.

        A name that the source lacks goes with what it is made from.
        """
        if not mentions_halves(part.model.proto) or (self._source_has_any and self._is_copied(part)):
            return {}
        halves, lowered = half_tensors(part, self._choice), {}
        shared = {name for name, dtype in halves.items() if self._in_source.get(name) == dtype}
        for node in protos.all_nodes(part.model.proto):
            follows_source = not shared.isdisjoint(node.input)
            for name in node.output:
                if name in halves and name not in shared and node.op_type != "Constant":
                    if follows_source and not self._source.has_tensor(name):
                        shared.add(name)
                    else:
                        lowered[name] = halves[name]
        return lowered

    def _is_copied(self, part: Graph) -> bool:
        """Tell whether its nodes and the types of its weights are the source's."""

        def outline(graph: Graph, name: str) -> object:
            stored, node = graph.stored(name), graph.maker(name)
            if stored is not None or node is None:
                return getattr(stored, "data_type", None)
            return [(inner.op_type, protos.attribute(inner, "to")) for inner in protos.nested([node])]

        return all(
            outline(part, name) == outline(self._source, name) for name in (*part.producer, *part.weights)
        )


def half_tensors(graph: Graph, choice: BackendChoice) -> dict[str, int]:
    """Return the dtype of each tensor in half precision, those in bodies and functions included."""
    if not mentions_halves(graph.model.proto):
        return {}
    types = infer_types(graph, choice=choice)
    inside = (inner for nodes in types.inside.values() for inner in nodes)
    specs = {name: fact.spec for inner in inside for name, fact in inner.facts.items()} | types
    return {
        name: spec.dtype for name, spec in specs.items() if spec.inner is None and spec.dtype in HALF_TYPES
    }


def mentions_halves(model: ModelProto) -> bool:
    """A quick look, so that other models are spared the inference."""
    if any(TensorSpec.from_proto(value.type).leaf.dtype in HALF_TYPES for value in model.graph.input):
        return True
    if any(tensor.data_type in HALF_TYPES for tensor in model.graph.initializer):
        return True
    for node in protos.all_nodes(model):
        for item in node.attribute:
            named = item.i if item.name in ("to", "dtype", "output_dtype") else item.t.data_type
            if named in HALF_TYPES or any(tensor.data_type in HALF_TYPES for tensor in item.g.initializer):
                return True
    return False
