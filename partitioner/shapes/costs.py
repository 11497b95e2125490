"""Estimates that guide planning. Nothing that is written to a part depends on their being right."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import cache, cached_property, lru_cache

from onnx import TensorProto

from partitioner.common.notation import evaluate_formula
from partitioner.model.graph import Graph
from partitioner.model.protos import attribute
from partitioner.model.tensors import TensorSpec, is_float, raw_bytes
from partitioner.runtime.backend import BackendChoice
from partitioner.shapes.inference import Types, infer_types

NOMINAL_SIZE = 128
_TENSOR_OVERHEAD = 64  # so that of two boundaries with equal bytes, the one with fewer tensors wins
_LAST_RESORT = 2**60


class Costs:
    """Sizes for a batch of 1, with every other dynamic input dimension at NOMINAL_SIZE."""

    def __init__(self, graph: Graph, types: Types, choice: BackendChoice) -> None:
        self._graph, self._types, self._choice = graph, types, choice

    @cached_property
    def _nominal(self) -> Types:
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

        return {name: resolved(spec) for name, spec in self._types.items()}

    @cached_property
    def _elements(self) -> Mapping[str, int]:
        graph = self._graph
        counts = {name: _count(self._nominal[name]) for name in (*graph.inputs, *graph.weights)}
        for reads, writes in zip(graph.reads, graph.writes, strict=True):
            for name in writes:
                spec = self._nominal[name]
                if spec.shape is not None:
                    counts[name] = _count(spec)
                else:  # with no rank to go by, take it to be as large as what it was made from
                    counts[name] = max((counts[r] for r in reads if not graph.is_constant(r)), default=1)
        return counts

    def elements(self, name: str) -> int:
        return self._elements[name]

    def crossing(self, name: str) -> int:
        """Return the cost in bytes of passing a tensor between parts."""
        return _crossing_cost(self._nominal[name], self._elements[name])

    def reluctance(self, name: str) -> int:
        """Like `crossing`, for choosing among cuts. A tensor of unknown dtype cannot be declared."""
        return self.crossing(name) if self._types[name].is_typed else _LAST_RESORT

    def compute(self, index: int) -> int:
        """Return a node's multiply-adds if it is built on them, and otherwise the elements that it writes."""
        graph = self._graph
        node, reads = graph.nodes[index], graph.reads[index]
        written = sum(self._elements[name] for name in graph.writes[index])
        if len(node.input) < 2 or not all(node.input[:2]):
            return written + graph.held_bytes(index)
        data, weight = (
            node.input[0],
            node.input[3 if node.op_type.startswith("QLinear") and len(node.input) > 3 else 1],
        )
        weight_shape = _sizes(self._nominal.get(weight, TensorSpec()))
        if "Conv" in node.op_type:
            return (self._elements[data] if "Transpose" in node.op_type else written) * math.prod(
                weight_shape[1:]
            )
        data_shape = _sizes(self._nominal[data]) or [1]
        if "MatMul" in node.op_type or "Gemm" in node.op_type:
            return written * data_shape[0 if attribute(node, "transA") else -1]
        if node.op_type in ("LSTM", "GRU", "RNN", "Attention"):
            weights = sum(self._elements[name] for name in reads if graph.is_constant(name))
            return math.prod(data_shape[:-1]) * max(weights, data_shape[-1] * NOMINAL_SIZE)
        return written + graph.held_bytes(index)


def _at_nominal_size(spec: TensorSpec) -> TensorSpec:
    if not spec.shape:
        return spec
    first, *rest = spec.shape
    is_batch = rest and not isinstance(first, int)
    sizes = [1 if is_batch else first, *rest]
    return spec._replace(
        shape=tuple(s if isinstance(s, int) else 1 if "batch" in str(s) else NOMINAL_SIZE for s in sizes)
    )


def _sizes(spec: TensorSpec) -> list[int]:
    """Take the last two unknown sizes to be nominal, and any before them to be 1."""
    unknown = [axis for axis, size in enumerate(spec.shape or ()) if not isinstance(size, int)]
    long = [axis for axis in unknown if axis or len(spec.shape or ()) == 1][-2:]
    return [
        s if isinstance(s, int) else NOMINAL_SIZE if a in long else 1 for a, s in enumerate(spec.shape or ())
    ]


@lru_cache(4096)
def _crossing_cost(spec: TensorSpec, count: int) -> int:
    return _TENSOR_OVERHEAD + raw_bytes(spec.leaf.dtype or TensorProto.FLOAT, count)


@lru_cache(4096)
def _count(spec: TensorSpec) -> int:
    return math.prod(_sizes(spec))
