"""What raising and lowering an opset share: the steps that may be made, and the editing of one node.

A node is taken through each version of its op in turn. Only the steps that are listed here are made, and
the tests run every one of them in onnxruntime. onnx's own converter is not used, as it changes results.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, defs, helper, numpy_helper

from onnx_seam.graph import protos
from onnx_seam.graph.editing import claim_name

CHECKED_OPSETS = range(8, 29)  # the steps to these
CHECKED_OPS = frozenset(
    """Abs Acos Acosh Add ArgMax ArgMin Asin Asinh Atan Atanh Attention AveragePool BatchNormalization
    BitShift Cast CastLike Ceil Celu Clip Compress Concat Constant ConstantOfShape Conv ConvTranspose Cos
    Cosh CumSum DFT DeformConv DepthToSpace DequantizeLinear Det Div Dropout Einsum Elu Equal Erf Exp Expand
    EyeLike Flatten Floor GRU Gather GatherElements GatherND Gemm GlobalAveragePool GlobalMaxPool Greater
    GreaterOrEqual GridSample HardSigmoid HardSwish Hardmax Identity If InstanceNormalization IsInf IsNaN
    LRN LSTM LeakyRelu Less LessOrEqual Log LogSoftmax Loop LpNormalization LpPool MatMul Max MaxPool
    MaxUnpool Mean MeanVarianceNormalization Min Mish Mod Mul Neg NonMaxSuppression NonZero OneHot
    OptionalGetElement OptionalHasElement PRelu Pad Pow QLinearMatMul QuantizeLinear RNN Range Reciprocal
    ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum
    ReduceSumSquare Relu Reshape Resize ReverseSequence RoiAlign Round Scan Scatter ScatterElements
    ScatterND Selu Shape Sigmoid Sign Sin Sinh Size Slice Softmax Softplus Softsign SpaceToDepth Split
    SplitToSequence Sqrt Squeeze Sub Sum Tan Tanh ThresholdedRelu Tile TopK Transpose Unique Unsqueeze
    Upsample Where""".split()
)
"""The ops that may be converted. At a step that has no conversion of its own, they compute the same."""
_UNCHECKED_STEPS = {
    ("Scan", 9),  # it loses its batch axis
    # onnxruntime lacks the later version of these, so none can be tested.
    ("RoiAlign", 22),
    *((op, 28) for op in ("QuantizeLinear", "DequantizeLinear", "OptionalGetElement", "OptionalHasElement")),
}
_REDUCTIONS = "L1 L2 LogSum LogSumExp Max Mean Min Prod SumSquare".split()
AXES_AS_INPUT = [
    *((f"Reduce{kind}", 18) for kind in _REDUCTIONS),
    *((op_type, 13) for op_type in ("ReduceSum", "Squeeze", "Unsqueeze")),
]
"""The steps at which `axes` turns from an attribute into an operand."""
SOFTMAXES = ("Softmax", "LogSoftmax", "Hardmax")


class OpsetError(Exception):
    """The opset cannot be changed. The message says why."""


@cache
def _first_opsets() -> dict[str, int]:
    schemas = sorted(defs.get_all_schemas_with_history(), key=lambda schema: -schema.since_version)
    return {schema.name: schema.since_version for schema in schemas if not schema.domain}


def first_opset(node: NodeProto) -> int:
    """Return the opset that introduced a node's op; 1 for an op of another domain."""
    return 1 if protos.domain_of(node) else _first_opsets().get(node.op_type, 1)


def is_checked(op_type: str, version: int) -> bool:
    """Tell whether the tests cover the step between this version of an op and the one before."""
    return op_type in CHECKED_OPS and version in CHECKED_OPSETS and (op_type, version) not in _UNCHECKED_STEPS


def constants_of(graph: GraphProto) -> Iterator[tuple[str, TensorProto]]:
    """Yield a graph's initializers and the values of its Constant nodes, by name."""
    yield from ((tensor.name, tensor) for tensor in graph.initializer)
    yield from ((node.output[0], t) for node in graph.node if (t := protos.constant_tensor(node)) is not None)


def constants_of_body(body: GraphProto) -> dict[str, TensorProto]:
    """Return a body's constants, less the initializers that its inputs override."""
    inputs = {value.name for value in body.input}
    return {name: tensor for name, tensor in constants_of(body) if name not in inputs}


def used_tensors(proto: ModelProto) -> set[str]:
    """Return the tensors that a node reads, or that a graph or a function gives out."""
    used = {name for node in protos.all_nodes(proto) for name in node.input if name}
    used.update(value.name for graph in protos.all_graphs(proto) for value in graph.output)
    used.update(name for function in proto.functions for name in function.output)
    return used


def declare_opset(proto: ModelProto, opset: int) -> None:
    """Set the version of the default domain, in a model and in its functions."""
    for entry in (*proto.opset_import, *(each for f in proto.functions for each in f.opset_import)):
        if not protos.domain_of(entry):
            entry.version = opset


class Step:
    """A copy of one node, on its way to or from the version of its op that came with opset `version`."""

    def __init__(self, node: NodeProto, version: int, taken: set[str]) -> None:
        self.node, self.version, self._taken = protos.copied(node), version, taken
        self.added: list[NodeProto] = []

    def require(self, condition: object, why_not: str) -> None:
        if not condition:
            raise OpsetError(why_not)

    def get(self, name: str, default: Any = None) -> Any:
        return protos.attribute(self.node, name, default)

    def pop(self, name: str, default: Any = None) -> Any:
        """Remove an attribute, and return its value."""
        value = self.get(name, default)
        kept = [protos.copied(item) for item in self.node.attribute if item.name != name]
        del self.node.attribute[:]
        self.node.attribute.extend(kept)
        return value

    def set(self, **attributes: Any) -> None:
        for name, value in attributes.items():
            if self.get(name) != value:
                self.pop(name)
                self.node.attribute.append(helper.make_attribute(name, value))

    def set_input(self, position: int, name: str) -> None:
        self.node.input.extend([""] * (position + 1 - len(self.node.input)))
        self.node.input[position] = name

    def add(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        """Add a node before this one, and return its output."""
        output = claim_name(f"{protos.first_output(self.node)}/{op_type}", self._taken)
        self.added.append(helper.make_node(op_type, inputs, [output], output, **attributes))
        return output

    def constant(self, values: Any, dtype: Any = np.int64) -> str:
        return self.add("Constant", value=numpy_helper.from_array(np.array(values, dtype)))
