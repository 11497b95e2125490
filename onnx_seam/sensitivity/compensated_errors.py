"""Tell a layer that is wrong from one whose change a later layer undoes.

A converter may scale one layer up and a later one down, and keep every name. Both then look wrong on the
source's values. The later one is right in the chain, though, which shows that neither is at fault.
"""

from __future__ import annotations

from collections.abc import Callable

from onnx_seam.compare.numerics import Power
from onnx_seam.compare.thresholds import BEYOND_ROUNDING_DB, COMPENSATED_BY_DB
from onnx_seam.graph.index import Graph
from onnx_seam.sensitivity.layers import Layer


class CompensatedErrors:
    """Takes the layers that differ, in run order, and finds those whose errors cancel in the chain."""

    def __init__(self, source: Graph, accumulated_error: Callable[[Layer], Power | None]) -> None:
        """`accumulated_error` runs the chain up to a layer, so it is called as seldom as possible."""
        self.layers: set[str] = set()  # the results of the layers whose errors cancel
        self.rescaled: set[str] = set()  # the tensors from the first of such layers to just before the last
        self._source, self._accumulated_error = source, accumulated_error
        self._own_db: dict[str, float] = {}  # of each layer added so far

    def add_if_beyond_rounding(self, layer: Layer) -> None:
        if layer.own_error.db < BEYOND_ROUNDING_DB and layer.failure is None:
            self.add(layer)

    def add(self, layer: Layer) -> None:
        """Take the next layer that differs, and see whether it undoes the errors of earlier ones."""
        source, own_db = self._source, self._own_db
        ancestors = set(source.ancestors([layer.tensor])) if own_db else set()
        earlier = [name for name in own_db if source.producer[name] in ancestors and name not in self.layers]
        own_db[layer.tensor] = layer.own_error.db
        in_chain = self._accumulated_error(layer) if earlier else None
        if in_chain is not None and in_chain.db >= max(layer.own_error.db, 0) + COMPENSATED_BY_DB:
            undone = {name for name in earlier if in_chain.db >= own_db[name] + COMPENSATED_BY_DB}
            self.layers |= undone and {layer.tensor, *undone}
            for index in sorted(ancestors - {source.producer[layer.tensor]}):
                if not undone.isdisjoint(source.reads[index]):
                    undone.update(source.writes[index])
            self.rescaled |= undone
