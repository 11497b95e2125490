"""A model's nodes and constants at any depth, for guessing what its inputs are for."""

from __future__ import annotations

import contextlib
from functools import cached_property

from onnx import NodeProto, TensorProto, inliner

from partitioner.model import protos
from partitioner.model.graph import Graph
from partitioner.shapes.inference import Types, infer_types


class Flattened:
    """Functions are inlined and scopes are ignored: a wrong guess costs only another attempt."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self.inputs = graph, graph.inputs
        proto = graph.model.proto
        if proto.functions:
            with contextlib.suppress(Exception):
                proto = inliner.inline_local_functions(proto)
        self.nodes = list(protos.nested(proto.graph.node))
        self.makers = {name: node for node in self.nodes for name in node.output}
        self.readers: dict[str, list[tuple[NodeProto, int]]] = {}  # each with the operand's position
        for node in self.nodes:
            for position, name in enumerate(node.input):
                self.readers.setdefault(name, []).append((node, position))
        self._weights = {t.name: t for body in protos.all_graphs(proto) for t in body.initializer}

    @cached_property
    def types(self) -> Types:
        return infer_types(self._graph)

    def constant(self, name: str) -> TensorProto | None:
        return protos.constant_tensor(self.makers[name]) if name in self.makers else self._weights.get(name)
