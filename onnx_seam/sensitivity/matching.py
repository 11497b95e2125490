"""Match a layer's result with the source's tensor that holds the same thing.

Names are only a hint: converters shift them, and reuse them for other values. So a layer's result is compared
with the source's tensors that follow from the same inputs, and is matched with the most similar one.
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
from onnx_seam.graph.ops import CONVERTERS, PRODUCTS, SHAPE_OPS
from onnx_seam.graph.qdq import DYNAMIC_STEPS, integer_product, is_made_by, readers_of
from onnx_seam.graph.quantization import float_op
from onnx_seam.graph.tensors import Value
from onnx_seam.sensitivity.layers import LayerEnd

_LOOKAHEAD, _LOOKAHEAD_FUSED = 12, 64  # how many of the source's next tensors are tried


class TensorMatcher:
    """Finds the source's tensor for the result of each layer of one part, on one sample."""

    def __init__(self, activations: ActivationCache, part: Graph, matched: Container[str]) -> None:
        """`activations` are the source's. `matched` holds those that have a match, and may grow."""
        self._activations, self._matched = activations, matched
        self._source, self._part = activations.subgraphs.graph, part
        self._live = set(self._source.live)

    def find(
        self,
        end: LayerEnd,
        *,
        nodes: list[int],
        inputs: dict[str, str],
        value: Value,
        similarity: Callable[[str], Power],
        is_low_precision: bool,
    ) -> str | None:
        """Return the source's tensor that matches a layer's result, if there is one.

        `nodes` are the part's, and `inputs` has the source's name for each tensor that they start from.
        `value` is their result, or None if they would not run. `similarity` compares it with a tensor.
        """
        source = self._source
        same_name = next((n for n in end.names if n in source.producer and n not in self._matched), None)
        if same_name in self._part.outputs or value is None:  # an output's name is a promise
            return same_name or next(iter(self._made_the_same_way(end, nodes, inputs)), None)

        same_name_db = -math.inf if same_name is None else similarity(same_name).db
        if same_name_db >= (SAME_NAME_LOW_PRECISION_DB if is_low_precision else SAME_NAME_DB):
            return same_name
        same_op = self._made_the_same_way(end, nodes, inputs)
        if same_name in same_op and self._has_same_weights(nodes, same_name):
            return same_name  # it may equal its sibling, but only because their weights were swapped
        is_integer_product = same_op and integer_product(self._part, nodes)
        if is_integer_product and all(self._lacks_bias(end.result, name) for name in same_op):
            return None
        is_distinctive = isinstance(value, np.ndarray) and value.size > 1 and value.min() != value.max()
        nearby = self._activations.get(self._next_tensors(end, inputs) if is_distinctive else same_op)
        same_shape = [name for name, ref in nearby.items() if np.shape(ref) == np.shape(value)]
        del nearby  # so that the cache can let them go
        # A small bias hides in the rounding, so a near tie goes to the stem of the name, as in `y_quantized`.
        stem = max((n for n in same_shape if end.op_output.startswith(f"{n}_")), key=len, default=None)
        scores = {n: similarity(n).db + (n in same_op) + NAME_STEM_BONUS_DB * (n == stem) for n in same_shape}
        best = max(scores, key=scores.__getitem__, default=None)
        if best is not None:
            required = max(self._required_db(best, same_name, same_op), same_name_db + BETTER_MATCH_DB)
            if scores[best] >= required:
                return best
        best_of_same_op = max((n for n in same_op if n in scores), key=scores.__getitem__, default=None)
        return same_name or stem or best_of_same_op

    def _made_the_same_way(self, end: LayerEnd, nodes: list[int], inputs: dict[str, str]) -> list[str]:
        """Return the unmatched tensors that the source makes with the layer's op from the layer's inputs.

        That of a node with the same name comes first.
        """
        source, op = self._source, self._part.nodes[self._part.producer[end.op_output]]
        position, wanted = list(op.output).index(end.op_output), set(inputs.values())
        op_types: tuple[str, ...] = (float_op(op.op_type),)
        if product := integer_product(self._part, nodes):
            op, op_types = product, _interchangeable_ops(float_op(product.op_type))
        readers = {index for name in wanted for index in source.readers.get(name, ()) if index in self._live}
        found = [
            source.nodes[index]
            for index in sorted(readers)
            if source.nodes[index].op_type in op_types
            if {name for name in source.reads[index] if not source.is_constant(name)} == wanted
        ]
        found.sort(key=lambda node: not (node.name and op.name.startswith(node.name)))
        names = ("".join(node.output[position : position + 1]) for node in found)
        return [name for name in names if name and name not in self._matched]

    def _next_tensors(self, end: LayerEnd, inputs: dict[str, str]) -> list[str]:
        """Return the nearest unmatched tensors that the source makes from the layer's inputs."""
        source, op = self._source, self._part.nodes[self._part.producer[end.op_output]]
        most = _LOOKAHEAD_FUSED if protos.domain_of(op) or "Attention" in op.op_type else _LOOKAHEAD
        found: dict[str, None] = {}
        pending = list(inputs.values())
        for current in pending:
            for index in source.readers.get(current, ()):
                reads_only_sizes = source.nodes[index].op_type in SHAPE_OPS and op.op_type not in SHAPE_OPS
                for name in () if reads_only_sizes or index not in self._live else source.writes[index]:
                    if name not in self._matched and name not in found and len(found) < most:
                        found[name] = None
                        pending.append(name)
        return list(found)

    def _required_db(self, tensor: str, same_name: str | None, same_op: list[str]) -> float:
        """Return how similar `tensor` must be to match.

        Overruling a name takes more, since a faulty layer too can resemble its neighbour.
        """
        if same_name is None:
            return RESEMBLES_DB
        ops = {getattr(graph.producer_node(tensor), "op_type", None) for graph in (self._part, self._source)}
        if len(ops) > 1:  # the part has folded it away, or given its name to something else
            return SAME_NAME_LOW_PRECISION_DB
        return math.inf if same_name in same_op else SAME_NAME_DB

    def _has_same_weights(self, nodes: list[int], tensor: str) -> bool:
        """Tell whether the part's nodes read, by name, the weights from which the source makes a tensor."""
        source = self._source
        weights = set(filter(source.is_constant, source.reads[source.producer[tensor]]))
        return bool(weights) and weights <= {name for at in nodes for name in self._part.reads[at]}

    def _lacks_bias(self, name: str, tensor: str) -> bool:
        """Tell whether the part has yet to add to `name` a bias that the source's `tensor` includes.

        That is one which the source's op has built in, or which a fold made.
        """
        source, part = self._source, self._part
        has_bias = any(source.nodes[source.producer[tensor]].input[2:])
        if has_bias and any(tensor in node.output for node in readers_of(part, name)):
            return True  # whatever that node does in place of adding it
        is_added_next = _is_followed_by_bias(part, name) and not is_made_by(part, "Add", name)
        return is_added_next and (has_bias or not _is_followed_by_bias(source, tensor))


def main_node(source: Graph, source_nodes: list[int], part: Graph, part_nodes: list[int]) -> int:
    """Choose the source's node to name a layer after: the one with the part's op, or else the last."""
    computing = [at for at in source_nodes if at not in source.constant] or source_nodes
    ops = [float_op(part.nodes[at].op_type) for at in part_nodes if at not in part.constant]
    # The last op of a dynamically quantised layer only applies the scales or the bias.
    is_dynamic = any(part.nodes[at].op_type in DYNAMIC_STEPS for at in part_nodes)
    last = [] if is_dynamic else [op for op in ops if op not in CONVERTERS][-1:]
    wanted = map(_interchangeable_ops, [*last, *(op for op in reversed(ops) if op in PRODUCTS)])
    found = (at for op_types in wanted for at in reversed(computing) if source.nodes[at].op_type in op_types)
    return next(found, computing[-1])


def _interchangeable_ops(op_type: str) -> tuple[str, ...]:
    """Return an op and any that converters put in its place."""
    return ("MatMul", "Gemm") if op_type in ("MatMul", "Gemm") else (op_type,)


def _is_followed_by_bias(graph: Graph, name: str) -> bool:
    return any(
        graph.is_constant(operand) for node in readers_of(graph, name, "Add") for operand in node.input
    )
