"""Describe a few connected nodes by their ops and wiring, and find their repeats in any graph."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from onnx import NodeProto

from partitioner.model.graph import Graph

_Kind = tuple[str, str, tuple[bytes, ...]]
_Wire = tuple[int, int, int]  # the maker and the reader, by position in the pattern, and the reader's operand


class Pattern(NamedTuple):
    kinds: tuple[_Kind, ...]
    wires: tuple[_Wire, ...]

    @classmethod
    def of(cls, graph: Graph, nodes: Sequence[int]) -> Pattern:
        position = {index: at for at, index in enumerate(nodes)}
        wires = (
            (position[graph.producer[name]], at, operand)
            for at, index in enumerate(nodes)
            for operand, name in enumerate(graph.nodes[index].input)
            if graph.producer.get(name) in position
        )
        return cls(tuple(_kind(graph.nodes[index]) for index in nodes), tuple(wires))

    def repeats(self, graph: Graph) -> Iterator[list[int]]:
        """Yield the nodes of each, in the pattern's order. One that is not connected has none."""
        for index in graph.live:
            if self._fits(graph, 0, index) and (found := self._completed(graph, {0: index})):
                yield [found[at] for at in range(len(self.kinds))]

    def _fits(self, graph: Graph, at: int, index: int) -> bool:
        node = graph.nodes[index]
        return node.op_type == self.kinds[at][1] and _kind(node) == self.kinds[at]

    def _completed(self, graph: Graph, found: dict[int, int]) -> dict[int, int] | None:
        for maker, reader, operand in self.wires:
            if maker in found and reader in found:
                if _maker_of(graph, found[reader], operand) != found[maker]:
                    return None
            elif maker in found or reader in found:
                at = reader if maker in found else maker
                near = graph.successors(found[maker]) if maker in found else graph.predecessors(found[reader])
                free = (
                    index for index in near if index not in found.values() and self._fits(graph, at, index)
                )
                return next(
                    filter(None, (self._completed(graph, found | {at: index}) for index in free)), None
                )
        return found if len(found) == len(self.kinds) else None


def _maker_of(graph: Graph, index: int, operand: int) -> int | None:
    names = graph.nodes[index].input
    return graph.producer.get(names[operand]) if operand < len(names) else None


def _kind(node: NodeProto) -> _Kind:
    return node.domain, node.op_type, tuple(sorted(item.SerializeToString() for item in node.attribute))
