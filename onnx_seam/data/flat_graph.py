"""A view of a model in which an input's values can be followed, through bodies and functions too."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Container, Iterable, Iterator
from functools import cached_property

import numpy as np
from onnx import NodeProto, TensorProto, inliner, numpy_helper

from onnx_seam.backends.base import BackendChoice
from onnx_seam.graph import protos
from onnx_seam.graph.index import Graph
from onnx_seam.graph.ops import CONVERTERS, ORDER_PRESERVING, SHAPE_OPS
from onnx_seam.graph.storage.model import is_on_disk
from onnx_seam.graph.tensors import is_integer
from onnx_seam.shapes.inference import Types, infer_types

_MAX_STEPS_BACK = 8


class FlatGraph:
    """All of a model's nodes, those in functions and subgraphs too, with each tensor's producer and readers.

    Scopes are ignored, since a wrong guess about an input costs only another attempt.
    """

    def __init__(self, graph: Graph, typing: BackendChoice | None = None) -> None:
        """`typing` is the backend that infers the sizes behind custom ops."""
        self._typing = typing
        self._graph, self.inputs, self.outputs = graph, graph.inputs, graph.outputs
        proto = graph.model.proto
        if proto.functions:
            with contextlib.suppress(Exception):
                proto = inliner.inline_local_functions(proto)
        self.nodes = list(protos.nested_nodes(proto.graph.node))
        self.producers = {name: node for node in self.nodes for name in node.output if name}
        self.readers: dict[str, list[tuple[NodeProto, int]]] = {}  # each with the operand's position
        for node in self.nodes:
            for position, name in enumerate(node.input):
                if name:
                    self.readers.setdefault(name, []).append((node, position))
        self._weights = {t.name: t for body in protos.all_graphs(proto) for t in body.initializer}

    @cached_property
    def types(self) -> Types:
        return infer_types(self._graph, choice=self._typing)

    def constant(self, name: str) -> TensorProto | None:
        return (
            protos.constant_tensor(self.producers[name])
            if name in self.producers
            else self._weights.get(name)
        )

    def uses(self, names: Iterable[str]) -> Iterator[tuple[NodeProto, int]]:
        """Yield the readers of all these tensors, each with the operand's position."""
        return (use for name in names for use in self.readers.get(name, ()))

    def downstream(self, name: str, through: Container[str]) -> list[str]:
        """Return a tensor, and all that these ops make of it, the nearest first."""
        found = [name]
        for current in found:
            for node, _ in self.readers.get(current, ()):
                found += (each for each in node.output if node.op_type in through and each not in found)
        return found

    def upstream(self, name: str, stop_at: Container[str] = ()) -> set[str]:
        """Return a tensor, and all that it is made from, without going back through the ops in `stop_at`."""
        found, pending = set(), [name]
        for current in pending:
            node = self.producers.get(current)
            if current not in found and node is not None and node.op_type not in stop_at:
                pending += node.input
            found.add(current)
        return found

    def is_made_of_integers(self, name: str) -> bool:
        """Tell whether a tensor follows from the values of integer inputs, and from no sum over a mask."""
        reached = self.upstream(name, SHAPE_OPS | {"ReduceSum", "CumSum"})
        return any(is_integer(spec.dtype) for each, spec in self.inputs.items() if each in reached)

    def origin(self, name: str, through: Container[str]) -> str:
        """Follow a tensor back along the first operand of these ops."""
        for _ in range(_MAX_STEPS_BACK):
            node = self.producers.get(name)
            if node is None or node.op_type not in through or not node.input:
                break
            name = node.input[0]
        return name

    def stored_shape(self, name: str) -> tuple[int, ...]:
        """Return the shape of a weight, even if it is quantised; or () for any other tensor."""
        tensor = self.constant(self.origin(name, CONVERTERS))
        return () if tensor is None else tuple(tensor.dims)

    def scalar(self, name: str) -> float | None:
        """Return a tensor's value, if it is a constant with one number."""
        tensor = self.constant(self.origin(name, ("Cast", "CastLike", "Identity", "Unsqueeze", "Reshape")))
        if tensor is None or is_on_disk(tensor) or set(tensor.dims) - {1}:
            return None
        value = numpy_helper.to_array(tensor).item()
        return max(-(2**62), min(value, 2**62)) if isinstance(value, int | float) and value == value else None

    def range_length(self, name: str) -> int | None:
        """Return N if a tensor holds 0 to N - 1, or 0 if it is a Range of unknown length."""
        name = self.origin(name, ORDER_PRESERVING | {"Expand"})
        maker, tensor = self.producers.get(name), self.constant(name)
        if maker is not None and maker.op_type == "Range":
            return max(int(self.scalar(maker.input[1]) or 0), 0)
        if tensor is None or (count := math.prod(tensor.dims)) != max(tensor.dims, default=0):
            return None
        # One that is large enough to stay on disk is no list of special tokens.
        is_range = is_on_disk(tensor) or np.array_equal(numpy_helper.to_array(tensor).ravel(), range(count))
        return count if is_range else None
