"""Find the source's tensor for which a layer's result stands.

Names are only a hint: converters shift them, and reuse them for other values. So a layer's result is set
beside the source's tensors that follow from the same inputs, and it is paired with the one that it resembles.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Container

import numpy as np

from onnx_seam.chain.subgraphs import ActivationCache
from onnx_seam.compare.numerics import Power
from onnx_seam.compare.thresholds import (
    BETTER_MATCH_DB,
    NAME_STEM_BONUS_DB,
    RESEMBLES_DB,
    SAME_NAME_DB,
    SAME_NAME_LOW_PRECISION_DB,
)
from onnx_seam.graph import protos
from onnx_seam.graph.index import Graph
from onnx_seam.graph.quantization import plain_op
from onnx_seam.graph.tensors import Value
from onnx_seam.sensitivity.layer_ends import LayerEnd, awaits_bias, family, integer_product

_LOOKAHEAD, _LOOKAHEAD_FUSED = 12, 64


class TensorMatcher:
    """`claimed` holds the source's tensors that have a pair so far."""

    def __init__(self, source: ActivationCache, part: Graph, claimed: Container[str]) -> None:
        self._source, self._claimed = source, claimed
        self._theirs, self._ours = source.subgraphs.graph, part
        self._live = set(self._theirs.live)

    def find(
        self,
        end: LayerEnd,
        nodes: list[int],
        value: Value,
        likeness: Callable[[str], Power],
        starts: dict[str, str],
        is_lowered: bool,
    ) -> str | None:
        """Return the source's tensor for the end of a layer, if it has one.

        `nodes` are the part's, `value` is what they made, and `starts` pairs what they read.
        """
        source = self._theirs
        named = next((n for n in end.names if n in source.producer and n not in self._claimed), None)
        is_fixed = named in self._ours.outputs
        if is_fixed or value is None:
            return named or next(iter(self._alike(end, nodes, starts)), None)

        by_name = -math.inf if named is None else likeness(named).db
        if by_name >= (SAME_NAME_LOW_PRECISION_DB if is_lowered else SAME_NAME_DB):
            return named
        alike = self._alike(end, nodes, starts)
        if named in alike and self._has_same_weights(nodes, named):
            return named  # it may equal its sibling, but only because their weights were swapped
        is_integer_product = alike and integer_product(self._ours, nodes)
        if is_integer_product and all(awaits_bias(self._ours, end.last, source, name) for name in alike):
            return None
        is_telling = isinstance(value, np.ndarray) and value.size > 1 and value.min() != value.max()
        following = self._following(end, starts) if is_telling else alike
        shaped = [n for n, ref in self._source.get(following).items() if np.shape(ref) == np.shape(value)]
        # A small bias hides in the rounding, so a near tie goes to the stem of the name, as in `y_quantized`.
        stem = max((n for n in shaped if end.made.startswith(f"{n}_")), key=len, default=None)
        scores = {n: likeness(n).db + (n in alike) + NAME_STEM_BONUS_DB * (n == stem) for n in shaped}
        best = max(scores, key=scores.__getitem__, default=None)
        if best is not None and scores[best] >= max(
            self._convincing(best, named, alike), by_name + BETTER_MATCH_DB
        ):
            return best
        return named or stem or max((n for n in alike if n in scores), key=scores.__getitem__, default=None)

    def _has_same_weights(self, nodes: list[int], tensor: str) -> bool:
        """Tell whether the nodes read, by name, the weights from which the source makes a tensor."""
        source = self._theirs
        theirs = set(filter(source.is_constant, source.reads[source.producer[tensor]]))
        return bool(theirs) and theirs <= {name for at in nodes for name in self._ours.reads[at]}

    def _convincing(self, tensor: str, named: str | None, alike: list[str]) -> float:
        """Return the likeness that it takes to pair with `tensor`. A fault too can resemble its neighbour."""
        if named is None:
            return RESEMBLES_DB
        ops = {getattr(side.producer_node(tensor), "op_type", None) for side in (self._ours, self._theirs)}
        if len(ops) > 1:  # the part has folded it away, or given its name to something else
            return SAME_NAME_LOW_PRECISION_DB
        return math.inf if named in alike else SAME_NAME_DB

    def _following(self, end: LayerEnd, starts: dict[str, str]) -> list[str]:
        """Return the source's nearest tensors that are made from these, and have no pair yet."""
        source = self._theirs
        op = self._ours.nodes[self._ours.producer[end.made]]
        most = _LOOKAHEAD_FUSED if protos.domain_of(op) or "Attention" in op.op_type else _LOOKAHEAD
        found: dict[str, None] = {}
        pending = list(starts.values())
        for current in pending:
            for index in source.readers.get(current, ()):
                is_size = source.nodes[index].op_type in ("Shape", "Size") and op.op_type not in (
                    "Shape",
                    "Size",
                )
                for name in () if is_size or index not in self._live else source.writes[index]:
                    if name not in self._claimed and name not in found and len(found) < most:
                        found[name] = None
                        pending.append(name)
        return list(found)

    def _alike(self, end: LayerEnd, nodes: list[int], starts: dict[str, str]) -> list[str]:
        """Return what the source makes with the same op from the same tensors, its namesake first."""
        source, ours = self._theirs, self._ours.nodes[self._ours.producer[end.made]]
        position, wanted = list(ours.output).index(end.made), set(starts.values())
        product = integer_product(self._ours, nodes)
        ours, ops = (
            (product, family(plain_op(product.op_type))) if product else (ours, (plain_op(ours.op_type),))
        )
        readers = {index for name in wanted for index in source.readers.get(name, ()) if index in self._live}
        found = [
            source.nodes[index]
            for index in sorted(readers)
            if source.nodes[index].op_type in ops
            if {name for name in source.reads[index] if not source.is_constant(name)} == wanted
        ]
        found.sort(key=lambda node: not (node.name and ours.name.startswith(node.name)))
        names = ("".join(node.output[position : position + 1]) for node in found)
        return [name for name in names if name and name not in self._claimed]
