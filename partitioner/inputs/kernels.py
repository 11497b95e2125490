"""Notice a pooling whose input is smaller than its kernel. onnxruntime allows that, and others do not."""

from __future__ import annotations

from onnx import NodeProto

from partitioner.model import protos
from partitioner.model.graph import Graph
from partitioner.model.tensors import Values
from partitioner.runtime.instruments import Gauge


class Kernels:
    def __init__(self, graph: Graph) -> None:
        is_dynamic = not all(spec.is_static for spec in graph.inputs.values())
        nodes = (graph.nodes[index] for index in graph.live) if is_dynamic else ()
        pools = [node for node in nodes if protos.is_op(node, "MaxPool", "AveragePool", "LpPool")]
        self._least = [(Gauge(node.input[0], "Shape"), _least_sides(node)) for node in pools]
        self.gauges = [gauge for gauge, _ in self._least]

    def fit(self, outputs: Values) -> bool:
        return all(
            side >= least
            for gauge, leasts in self._least
            for side, least in zip(outputs.get(gauge.name, ())[2:], leasts, strict=False)
        )


def _least_sides(pool: NodeProto) -> list[int]:
    kernel = protos.attribute(pool, "kernel_shape", [])
    if protos.attribute(pool, "auto_pad", b"").startswith(b"SAME"):
        return []
    dilations = protos.attribute(pool, "dilations", [1] * len(kernel))
    pads = protos.attribute(pool, "pads", [0] * 2 * len(kernel))
    return [
        dilation * (size - 1) + 1 - sum(pads[axis :: len(kernel)])
        for axis, (size, dilation) in enumerate(zip(kernel, dilations, strict=False))
    ]
