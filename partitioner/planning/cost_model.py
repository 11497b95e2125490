"""The cost model: what it costs to move nodes off an accelerator, as the searches for a plan do."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable

from onnx_seam.graph.index import Graph
from onnx_seam.shapes.costs import Costs

PART_COST = 2e-4  # as a share of the model's compute; so small that it only breaks near ties between moves


class CostModel:
    """Estimates what it costs to take nodes off an accelerator, as a share of the model's compute."""

    def __init__(self, graph: Graph, costs: Costs) -> None:
        self._graph, self._costs = graph, costs
        self._total = max(1, self._compute(graph.live))

    def share(self, nodes: Iterable[int]) -> float:
        """Return the nodes' share of the model's compute, from 0 to 1."""
        return self._compute(nodes) / self._total

    def move_cost(self, nodes: Collection[int], is_elsewhere: Callable[[int], bool]) -> float:
        """Return the cost of moving nodes off their device: their compute, and any parts that it adds.

        Next to a node that is elsewhere already they can join its part. Otherwise one part becomes three.
        """
        graph = self._graph
        is_joined = any(
            other not in graph.constant and is_elsewhere(other) for other in graph.neighbors(*nodes)
        )
        return self.share(nodes) + (0 if is_joined else 2 * PART_COST)

    def is_too_small_for_part(self, nodes: Collection[int]) -> bool:
        """Tell whether the nodes do too little work to justify a part of their own.

        To pass an element in or out is at least as much work as one op on it.
        """
        graph = self._graph
        reads = {name for at in nodes for name in graph.reads[at] if graph.producer.get(name) not in nodes}
        made = (name for at in nodes for name in graph.writes[at])
        leaving = [
            n for n in made if n in graph.outputs or any(at not in nodes for at in graph.readers.get(n, ()))
        ]
        passed = sum(self._costs.elements(name) for name in (*reads, *leaving) if not graph.is_constant(name))
        return self.share(nodes) < 2 * PART_COST or self._compute(nodes) <= passed

    def _compute(self, nodes: Iterable[int]) -> int:
        return sum(self._costs.compute(index) for index in nodes if index not in self._graph.constant)
