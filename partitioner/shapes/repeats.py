"""Remember what was inferred for a node, since a deep model repeats the same few on the same types."""

from __future__ import annotations

from collections.abc import Hashable, Mapping

from onnx import NodeProto

from partitioner.shapes.site import Fact


class Repeats:
    """Equal facts become one object, so that a node's operands can be told by their identity."""

    def __init__(self) -> None:
        self.results: dict[Hashable, list[Fact]] = {}
        self._facts: dict[Hashable, Fact] = {}

    def shared(self, fact: Fact) -> Fact:
        spec, value, is_weight = fact
        if value is None:
            return self._facts.setdefault((spec, is_weight), fact)
        content = tuple(value.flat) if value.dtype == object else value.tobytes()
        return self._facts.setdefault((spec, is_weight, content), fact)

    @staticmethod
    def key(node: NodeProto, outputs: list[str], facts: Mapping[str, Fact]) -> Hashable:
        """It holds for as long as `facts` keeps the operands alive."""
        attributes = [item.SerializeToString() for item in node.attribute[:]]
        operands = map(id, map(facts.get, node.input[:]))
        return node.op_type, node.domain, len(outputs), "" in outputs, *attributes, *operands
