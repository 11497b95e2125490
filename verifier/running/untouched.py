"""The outputs of the source as its file has it, where the job's source has had values fixed."""

from __future__ import annotations

from functools import cached_property

from partitioner.metrics.gates import GROSS_SQNR
from partitioner.metrics.power import power_of
from partitioner.model.graph import Graph
from partitioner.model.tensors import Values
from partitioner.parts.halves import mentions_halves
from partitioner.runtime.backend import Backend
from partitioner.runtime.runner import Runner
from verifier.running.fixing import Fixing
from verifier.running.source import load_source


class Untouched:
    """It sees to it that no verdict rests on our own inlining of a branch."""

    def __init__(self, fixed: Graph, fixing: Fixing) -> None:
        self._fixed, self._fixing = fixed, fixing
        self._runner: Runner | None = None

    @cached_property
    def _repeatable(self) -> list[str]:
        """A random node is seeded by the name of its output, which inlining may change."""
        graph, random = self._fixed, set[str]()
        for index in graph.live:
            if graph.is_random(index) or not random.isdisjoint(graph.reads[index]):
                random.update(graph.writes[index])
        return [name for name in graph.outputs if name not in random]

    def outputs(self, backend: Backend, feeds: Values, inlined: Values, seed: int) -> Values:
        """Return the outputs that the parts must give, in place of those of the `inlined` source."""
        if not (self._fixing.values or self._fixing.ifs):
            return {}
        self._runner = self._runner or Runner(load_source(self._fixed.model.path), backend, prune=True)
        own = self._runner.run({**feeds, **self._fixing.values}, seed)
        # A runtime rounds halves at the edge of an If, and need not once that has gone.
        may_round = mentions_halves(self._fixed.model.proto)
        return {
            name: own[name]
            for name in self._repeatable
            if not (may_round and power_of(inlined[name], own[name]).db >= GROSS_SQNR)
        }

    def release(self) -> None:
        self._runner = None
