"""Changes to an in-memory copy of a model, which make it round, or report on itself."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import NamedTuple

from onnx import FunctionProto, GraphProto, ModelProto, NodeProto, TensorProto, helper

from partitioner.model import protos
from partitioner.runtime.backend import KEEP


class Gauge(NamedTuple):
    """A small extra output that tells of a tensor, which can then be freed as usual."""

    tensor: str
    op: str  # Shape, ReduceMax or ReduceMin

    @property
    def name(self) -> str:
        return f"{self.tensor}/{self.op}?"


def add_gauges(graph: GraphProto, gauges: Iterable[Gauge]) -> None:
    for gauge in gauges:
        read = gauge.tensor
        if gauge.op != "Shape":
            read = f"{gauge.name}/float32"
            graph.node.append(helper.make_node("Cast", [gauge.tensor], [read], to=TensorProto.FLOAT))
        graph.node.append(helper.make_node(gauge.op, [read], [gauge.name]))
        graph.output.add(name=gauge.name)


def force_rounding(model: ModelProto, made: Collection[str], fed: Collection[str]) -> None:
    """Pass tensors through two Identity nodes, in bodies and functions too.

    On the CPU, onnxruntime keeps float32 between float16 nodes, and even across one Identity. That hides
    both rounding and overflow.
    """
    taken = protos.all_names(model)
    after = {name: protos.unused_name(f"{name}/rounded", taken) for name in fed}
    if after:
        protos.rename_reads(model.graph.node, after)
    _round_results(model.graph, made, taken)
    for function in model.functions:
        _round_results(function, made, taken)
    for name in reversed(after):
        for node in reversed(_barrier(name, after[name], taken)):
            model.graph.node.insert(0, node)


def _round_results(scope: GraphProto | FunctionProto, made: Collection[str], taken: set[str]) -> None:
    nodes = []
    for node in map(protos.copied, scope.node):
        nodes.append(node)
        for body in protos.bodies(node):
            _round_results(body, made, taken)
        for position, name in enumerate(node.output):
            if name in made:
                node.output[position] = protos.unused_name(f"{name}/unrounded", taken)
                nodes += _barrier(node.output[position], name, taken)
    del scope.node[:]
    scope.node.extend(nodes)


def _barrier(start: str, end: str, taken: set[str]) -> list[NodeProto]:
    middle = protos.unused_name(f"{start}/half", taken)
    return [
        helper.make_node("Identity", [start], [middle], doc_string=KEEP),
        helper.make_node("Identity", [middle], [end], doc_string=KEEP),
    ]
