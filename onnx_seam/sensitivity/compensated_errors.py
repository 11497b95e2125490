"""Tell a layer that is wrong from one whose result merely means something else.

A converter may scale one layer up and a later one down, and keep every name. Both then look wrong on the
source's values. The later one is right in the chain, though, and that clears it and those that lead to it.
"""

from __future__ import annotations

from collections.abc import Callable

from onnx_seam.compare.thresholds import BEYOND_ROUNDING_DB, COMPENSATED_BY_DB
from onnx_seam.graph.index import Graph
from onnx_seam.sensitivity.pairing import Layer
from onnx_seam.util.errors import LoadError, RunError


class CompensatedErrors:
    """`accumulated` gives a layer's SQNR in the real chain. It is asked only where a layer is in doubt."""

    def __init__(self, source: Graph, accumulated: Callable[[Layer], float]) -> None:
        self.cleared: set[str] = set()
        self.misnamed: set[str] = set()  # the tensors from the first of such layers to just before the last
        self._source, self._accumulated = source, accumulated
        self._own: dict[str, float] = {}  # of the layers in doubt

    def hear_if_far_off(self, layer: Layer) -> None:
        if layer.own.db < BEYOND_ROUNDING_DB and layer.failure is None:
            self.hear(layer)

    def hear(self, layer: Layer) -> None:
        """Take the next layer that differs on the source's values."""
        source = self._source
        leading = set(source.ancestors([layer.tensor])) if self._own else set()
        before = [name for name in self._own if source.producer[name] in leading and name not in self.cleared]
        self._own[layer.tensor] = layer.own.db
        if not before:
            return
        try:
            in_chain = self._accumulated(layer)
        except (LoadError, RunError):
            return
        if in_chain >= max(layer.own.db, 0) + COMPENSATED_BY_DB:
            partners = {name for name in before if in_chain >= self._own[name] + COMPENSATED_BY_DB}
            self.cleared |= partners and {layer.tensor, *partners}
            for index in sorted(leading - {source.producer[layer.tensor]}):
                if not partners.isdisjoint(source.reads[index]):
                    partners.update(source.writes[index])
            self.misnamed |= partners
