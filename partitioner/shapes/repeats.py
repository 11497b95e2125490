"""Remember what was inferred for a node, since a deep model repeats the same few on the same types."""

from __future__ import annotations

from collections.abc import Hashable, Mapping

from onnx import AttributeProto, NodeProto

from partitioner.shapes.site import Fact


class Repeats:
    """Equal facts become one object, so that a node's operands can be told by their identity."""

    def __init__(self) -> None:
        self._results: dict[Hashable, dict[Hashable, list[Fact]]] = {}
        self._facts: dict[Hashable, Fact] = {}

    def shared(self, fact: Fact) -> Fact:
        spec, value, is_weight = fact
        if value is None:
            return self._facts.setdefault((spec, is_weight), fact)
        content = tuple(value.flat) if value.dtype == object else value.tobytes()
        return self._facts.setdefault((spec, is_weight, content), fact)

    def results_under(self, opsets: Mapping[str, int]) -> dict[Hashable, list[Fact]]:
        """Return the table of each node's outputs, by its `signature`. A function may have other opsets."""
        return self._results.setdefault(frozenset(opsets.items()), {})


def signature(node: NodeProto, outputs: list[str], facts: Mapping[str, Fact]) -> Hashable:
    """Return all that the outputs of a node with no body depend on. The facts must be `shared` ones."""
    wanted = len(outputs) if all(outputs) else tuple(map(bool, outputs))
    attributes = map(AttributeProto.SerializeToString, node.attribute[:])
    return node.op_type, node.domain, wanted, *attributes, *map(id, map(facts.get, node.input[:]))
