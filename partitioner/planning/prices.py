"""What it costs to take nodes off their device: their share of the compute, and the parts that adds."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable

from partitioner.model.graph import Graph
from partitioner.shapes.costs import Costs

PART = 2e-4  # of the model's compute. So parts only settle it between moves that are about as costly.


class Prices:
    def __init__(self, graph: Graph, costs: Costs) -> None:
        self._graph, self._costs = graph, costs
        self._total = max(1, self._compute(graph.live))

    def share(self, nodes: Iterable[int]) -> float:
        return self._compute(nodes) / self._total

    def of_moving(self, nodes: Collection[int], is_elsewhere: Callable[[int], bool]) -> float:
        """Next to a node that is elsewhere already, they can join its part."""
        graph = self._graph
        is_joined = any(
            other not in graph.constant and is_elsewhere(other) for other in graph.neighbours(*nodes)
        )
        return self.share(nodes) + (0 if is_joined else 2 * PART)

    def is_too_little(self, nodes: Collection[int]) -> bool:
        """For a part of their own. To pass an element in or out is at least as much work as one op on it."""
        graph = self._graph
        reads = {name for at in nodes for name in graph.reads[at] if graph.producer.get(name) not in nodes}
        made = (name for at in nodes for name in graph.writes[at])
        leaving = [
            n for n in made if n in graph.outputs or any(at not in nodes for at in graph.readers.get(n, ()))
        ]
        passed = sum(self._costs.elements(name) for name in (*reads, *leaving) if not graph.is_constant(name))
        return self.share(nodes) < 2 * PART or self._compute(nodes) <= passed

    def _compute(self, nodes: Iterable[int]) -> int:
        return sum(self._costs.compute(index) for index in nodes if index not in self._graph.constant)
