"""One layout for the weights of Conv, ConvTranspose, Gemm and MatMul, so that one formula serves them all."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from onnx import NodeProto

from onnx_seam.graph import protos
from onnx_seam.graph.tensors import Array


class Kernel(NamedTuple):
    """A product's weight as [groups, outputs, inputs, taps], whatever its op."""

    values: Array
    as_stored: Callable[[Array], Array]
    axis: int  # of the outputs, as stored

    @classmethod
    def of(cls, node: NodeProto, weight: Array) -> Kernel:
        axis = 0 if node.op_type == "Conv" or protos.attribute(node, "transB") else 1
        groups, by_output = protos.attribute(node, "group", 1), weight.swapaxes(0, axis)
        values = by_output.reshape(groups, len(by_output) // groups, by_output.shape[1], -1)
        return cls(values, lambda new: new.reshape(by_output.shape).swapaxes(0, axis), axis)

    def by_input(self, vector: Array) -> Array:
        return vector.reshape(len(self.values), 1, -1, 1)

    def by_output(self, vector: Array) -> Array:
        return vector.reshape(len(self.values), -1, 1, 1)
