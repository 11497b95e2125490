"""Put questions about one graph to one device's compiler, and note what it refuses."""

from __future__ import annotations

from collections.abc import Iterable

from partitioner.common.reasons import Reason
from partitioner.planning.compilers.excerpts import Excerpts
from partitioner.planning.devices.rejections import Rejection
from partitioner.planning.devices.support import Support
from partitioner.runtime.compiler import Answer


class Questioner:
    def __init__(self, support: Support, device: str, is_optimised: bool = False) -> None:
        self.support, self.device, self._is_optimised = support, device, is_optimised
        self.compiler, self.excerpts = support.profile.compilers[device], Excerpts(support, device)
        self._pins = support.pins()

    def ask(self, nodes: Iterable[int]) -> Answer:
        return self.compiler.ask(self.excerpts.model(nodes), is_optimised=self._is_optimised)

    def may_run(self, index: int) -> bool:
        """As far as is known yet."""
        return self._pins.get(index, self.device) == self.device and not self.support.rejection(
            self.device, index
        )

    def left_in(self, answer: Answer) -> list[int]:
        producer = self.support.graph.producer
        return sorted(producer[name] for name in answer.left if name in producer)

    def refuse(self, index: int, reason: Reason | None = None) -> None:
        self.support.refused[self.device][index] = reason or self._not_taken(index)

    def _not_taken(self, index: int) -> Reason:
        graph, types = self.support.graph, self.support.types
        if all(types[name].is_static for name in (*graph.reads[index], *graph.writes[index])):
            return Rejection.NOT_TAKEN(compiler=self.compiler.name, op=graph.nodes[index].op_type)
        return Rejection.NOT_TAKEN_DYNAMIC(compiler=self.compiler.name, op=graph.nodes[index].op_type)
