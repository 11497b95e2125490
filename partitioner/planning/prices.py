"""What it costs to take nodes off their device: their share of the compute, and the parts that adds."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable

from partitioner.model.graph import Graph
from partitioner.planning.costs import Costs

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
        near = (other for at in nodes for other in (*graph.predecessors(at), *graph.successors(at)))
        is_joined = any(other not in graph.constant and is_elsewhere(other) for other in near)
        return self.share(nodes) + (0 if is_joined else 2 * PART)

    def _compute(self, nodes: Iterable[int]) -> int:
        return sum(self._costs.compute(index) for index in nodes if index not in self._graph.constant)
