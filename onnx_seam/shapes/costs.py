"""The cost model that guides planning: each tensor's bytes and each node's compute.

These are estimates. Nothing that is written to a part depends on their being right.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import cache, cached_property, lru_cache

from onnx import TensorProto

from onnx_seam.backends.base import BackendChoice
from onnx_seam.graph.index import Graph
from onnx_seam.graph.protos import attribute
from onnx_seam.graph.tensors import TensorSpec, is_float, raw_bytes
from onnx_seam.shapes.inference import Types, infer_types
from onnx_seam.util.notation import evaluate_formula

NOMINAL_SIZE = 128
_TENSOR_OVERHEAD = 64  # so that of two boundaries with equal bytes, the one with fewer tensors wins
_UNTYPED_CUT_COST = 2**60


class Costs:
    """Estimates sizes and compute for a batch of 1, with other dynamic input dimensions at NOMINAL_SIZE."""

    def __init__(self, graph: Graph, types: Types, choice: BackendChoice) -> None:
        self._graph, self._types, self._choice = graph, types, choice

    @cached_property
    def _nominal_types(self) -> Types:
        """Every tensor's type when the inputs have their nominal sizes."""
        inputs = {name: self._types[name] for name in self._graph.inputs}
        nominal = {name: _at_nominal_size(spec) for name, spec in inputs.items()}
        # The size of an image or a signal changes with every stride, which only inferring again can follow.
        if any(
            is_float(spec.dtype) and not spec._replace(shape=(spec.shape or ())[1:]).is_static
            for spec in inputs.values()
        ):
            return infer_types(self._graph, nominal, self._choice)
        sizes = {
            symbol: size
            for name, spec in inputs.items()
            for symbol, size in zip(spec.shape or (), nominal[name].shape or (), strict=True)
            if isinstance(symbol, str) and isinstance(size, int)
        }

        @cache
        def resolved(spec: TensorSpec) -> TensorSpec:
            return spec.map_dims(
                lambda size: (
                    sizes.get(size) or evaluate_formula(size, sizes) if isinstance(size, str) else size
                )
            )

        return dict(zip(self._types, map(resolved, self._types.values()), strict=True))

    @cached_property
    def _elements(self) -> Mapping[str, int]:
        """Every tensor's number of elements."""
        graph = self._graph
        counts = dict(
            zip(self._nominal_types, map(_element_count, self._nominal_types.values()), strict=True)
        )
        unranked = [
            name
            for name, spec in self._nominal_types.items()
            if spec.shape is None and name in graph.producer
        ]
        # With no rank to go by, take a tensor to be as large as what it was made from.
        for name in sorted(unranked, key=graph.producer.__getitem__):
            operands = (read for read in graph.reads[graph.producer[name]] if not graph.is_constant(read))
            counts[name] = max(map(counts.__getitem__, operands), default=1)
        return counts

    @cached_property
    def _untyped(self) -> set[str]:
        """The tensors whose dtype is unknown."""
        specs = {spec for spec in set(self._types.values()) if not spec.is_typed}
        return {name for name, spec in self._types.items() if spec in specs} if specs else set()

    def elements(self, name: str) -> int:
        return self._elements[name]

    def transfer_cost(self, name: str) -> int:
        """Return the cost in bytes of passing a tensor between parts."""
        return _crossing_cost(self._nominal_types[name], self._elements[name])

    def cut_cost(self, name: str) -> int:
        """Return the cost of cutting at a tensor: its `transfer_cost`, or huge if it has no dtype."""
        return _UNTYPED_CUT_COST if name in self._untyped else self.transfer_cost(name)

    def compute(self, index: int) -> int:
        """Return a node's multiply-adds if it is built on them, and otherwise the elements that it writes."""
        graph = self._graph
        node, reads = graph.nodes[index], graph.reads[index]
        written = sum(self._elements[name] for name in graph.writes[index])
        if len(node.input) < 2 or not all(node.input[:2]):
            return written + graph.held_bytes(index)
        data, op_type = node.input[0], node.op_type
        if "Conv" in op_type:
            weight = node.input[3 if op_type.startswith("QLinear") and len(node.input) > 3 else 1]
            per_element = math.prod(_nominal_sizes(self._nominal_types.get(weight, TensorSpec()))[1:])
            return (self._elements[data] if "Transpose" in op_type else written) * per_element
        if "MatMul" in op_type or "Gemm" in op_type:
            data_shape = _nominal_sizes(self._nominal_types[data]) or (1,)
            return written * data_shape[0 if attribute(node, "transA") else -1]
        if op_type in ("LSTM", "GRU", "RNN", "Attention"):
            *rows, width = _nominal_sizes(self._nominal_types[data]) or (1,)
            weights = sum(self._elements[name] for name in reads if graph.is_constant(name))
            return math.prod(rows) * max(weights, width * NOMINAL_SIZE)
        return written + graph.held_bytes(index)


def _at_nominal_size(spec: TensorSpec) -> TensorSpec:
    """Fix an input's dynamic dimensions: 1 for the batch, and NOMINAL_SIZE for the rest."""
    if not spec.shape:
        return spec
    first, *rest = spec.shape
    is_batch = rest and not isinstance(first, int)
    sizes = [1 if is_batch else first, *rest]
    return spec._replace(
        shape=tuple(s if isinstance(s, int) else 1 if "batch" in str(s) else NOMINAL_SIZE for s in sizes)
    )


@lru_cache(4096)
def _nominal_sizes(spec: TensorSpec) -> tuple[int, ...]:
    """Guess a shape: the last two unknown sizes are nominal, and any before them are 1."""
    unknown = [axis for axis, size in enumerate(spec.shape or ()) if not isinstance(size, int)]
    long = [axis for axis in unknown if axis or len(spec.shape or ()) == 1][-2:]
    return tuple(
        size if isinstance(size, int) else NOMINAL_SIZE if axis in long else 1
        for axis, size in enumerate(spec.shape or ())
    )


@lru_cache(4096)
def _crossing_cost(spec: TensorSpec, count: int) -> int:
    return _TENSOR_OVERHEAD + raw_bytes(spec.leaf.dtype or TensorProto.FLOAT, count)


@lru_cache(4096)
def _element_count(spec: TensorSpec) -> int:
    return math.prod(_nominal_sizes(spec))
