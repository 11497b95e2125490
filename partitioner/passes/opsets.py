"""Raise a model's opset, and convert only the nodes that the new one defines differently.

A node is taken through each version of its op in turn. Only the steps that are listed here are made, and
the tests run every one of them in onnxruntime. onnx's own converter is not used, as it changes results.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, defs, helper, numpy_helper

from onnx_seam.graph import protos
from onnx_seam.graph.editing import claim_name, replace_nodes
from onnx_seam.graph.index import interface_of, weights_of
from onnx_seam.graph.protos import first_output
from onnx_seam.graph.storage.model import is_on_disk
from onnx_seam.graph.tensors import Array, TensorSpec, numpy_dtype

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
"""The ops that may be raised. At a step that is not in `_CONVERSIONS`, the node stays as it is."""


class OpsetError(Exception):
    """The opset cannot be raised. The message says why."""


@cache
def _first_opsets() -> dict[str, int]:
    schemas = sorted(defs.get_all_schemas_with_history(), key=lambda schema: -schema.since_version)
    return {schema.name: schema.since_version for schema in schemas if not schema.domain}


def first_opset(node: NodeProto) -> int:
    """Return the opset that introduced a node's op; 1 for an op of another domain."""
    return 1 if protos.domain_of(node) else _first_opsets().get(node.op_type, 1)


@cache
def op_version(op_type: str, opset: int, domain: str = "") -> int:
    """Return the opset in which an op last changed, up to this one. It is 0 for an op that onnx lacks."""
    is_known = defs.has(op_type, opset, domain)
    return int(defs.get_schema(op_type, opset, domain).since_version) if is_known else 0


def raise_opset(proto: ModelProto, opset: int, types: Mapping[str, TensorSpec]) -> dict[str, list[NodeProto]]:
    """Raise the opset of `proto` in place. Return what replaced each converted node, by its first output."""
    read = {name for node in protos.all_nodes(proto) for name in node.input if name}
    read.update(value.name for graph in protos.all_graphs(proto) for value in graph.output)
    read.update(name for function in proto.functions for name in function.output)
    scope = _Scope(opset, protos.all_names(proto), read, {}, {})
    for function in proto.functions:
        if scope.convert(function.node, protos.opsets_of(function).get("", opset)):
            raise OpsetError(f"the function {function.name!r} would have to change")
    defaults = interface_of(proto, weights_of(proto.graph)).defaults
    constants = {name: tensor for name, tensor in _constants(proto.graph) if name not in defaults}
    scope = replace(scope, types=types, constants=constants)
    replaced = scope.convert_graph(proto.graph, protos.opsets_of(proto)[""])
    for entry in (*proto.opset_import, *(each for f in proto.functions for each in f.opset_import)):
        entry.version = entry.version if protos.domain_of(entry) else opset
    proto.ir_version = max(proto.ir_version, helper.find_min_ir_version_for([helper.make_opsetid("", opset)]))
    return replaced


def _constants(graph: GraphProto) -> Iterator[tuple[str, TensorProto]]:
    yield from ((tensor.name, tensor) for tensor in graph.initializer)
    yield from ((node.output[0], t) for node in graph.node if (t := protos.constant_tensor(node)) is not None)


@dataclass(frozen=True)
class _Scope:
    """A graph, a body or a function that is being raised to `opset`, and what is known of its tensors."""

    opset: int
    taken: set[str]
    read: set[str]  # the tensors that a node reads, or a graph gives out
    types: Mapping[str, TensorSpec]
    constants: Mapping[str, TensorProto]

    def convert_graph(self, graph: GraphProto, old: int) -> dict[str, list[NodeProto]]:
        """Convert a graph's nodes in place, and return what `convert` does."""
        if replaced := self.convert(graph.node, old):
            replace_nodes(
                graph, [new for node in graph.node for new in replaced.get(first_output(node), [node])]
            )
        return replaced

    def convert(self, nodes: Sequence[NodeProto], old: int) -> dict[str, list[NodeProto]]:
        """Return the new nodes for each node that must change, by its first output."""
        replaced = {}
        for source in nodes:
            node = protos.copied(source) if any(protos.bodies(source)) else source
            changed = [self._inside(body).convert_graph(body, old) for body in protos.bodies(node)]
            raised = self._raised(node, max(old, first_opset(node)))
            if any(changed) or len(raised) > 1 or raised[0] is not node:
                replaced[first_output(source)] = raised
        return replaced

    def _inside(self, body: GraphProto) -> _Scope:
        local = protos.defined_names(body)
        types = {name: spec for name, spec in self.types.items() if name not in local}
        outer = {name: tensor for name, tensor in self.constants.items() if name not in local}
        inputs = {value.name for value in body.input}
        own = {name: tensor for name, tensor in _constants(body) if name not in inputs}
        return replace(self, types=types, constants=outer | own)

    def _raised(self, node: NodeProto, old: int) -> list[NodeProto]:
        """Take a node through every version of its op after `old`. One that need not change is not copied."""
        for opset in () if protos.domain_of(node) else range(old + 1, self.opset + 1):
            if op_version(node.op_type, opset) != opset:
                continue
            step = _Step(self, node, opset)
            step.require(node.op_type in CHECKED_OPS and opset in CHECKED_OPSETS, "no conversion is tested")
            if (convert := _CONVERSIONS.get((node.op_type, opset))) and (new := step.result_of(convert)) != [
                node
            ]:
                return [each for made in new for each in self._raised(made, opset)]
        return [node]


class _Step:
    """One node on its way to the version of its op that came with `opset`."""

    def __init__(self, scope: _Scope, node: NodeProto, opset: int) -> None:
        self.scope, self.node, self._opset = scope, node, opset
        self._before: list[NodeProto] = []

    def result_of(self, convert: Callable[[_Step], None]) -> list[NodeProto]:
        """Let `convert` change a copy of the node, and return that after the nodes that it added."""
        self.require(
            not any(item.ref_attr_name for item in self.node.attribute), "a caller sets its attributes"
        )
        self.node = protos.copied(self.node)
        convert(self)
        return [*self._before, self.node]

    def require(self, condition: object, why_not: str) -> None:
        if not condition:
            label = protos.label(self.node)
            raise OpsetError(
                f"{self.node.op_type} changes in opset {self._opset}, and {why_not} (at {label!r})"
            )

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
        output = claim_name(f"{first_output(self.node)}/{op_type}", self.scope.taken)
        self._before.append(helper.make_node(op_type, inputs, [output], output, **attributes))
        return output

    def constant(self, values: Any, dtype: Any = np.int64) -> str:
        return self.add("Constant", value=numpy_helper.from_array(np.array(values, dtype)))

    def constant_like_data(self, value: float) -> str:
        """Add a scalar in the dtype of the node's first operand."""
        if dtype := self.data.dtype:
            with np.errstate(over="ignore"):
                return self.constant(value, numpy_dtype(dtype))
        self.require(self.scope.opset >= _FIRST_WITH_CAST_LIKE, "the dtype of its input is not known")
        return self.add("CastLike", self.constant(value, np.float32), self.node.input[0])

    def array(self, position: int) -> Array | None:
        """Return the value of an operand that is a small constant."""
        tensor = self.scope.constants.get(self.node.input[position])
        return None if tensor is None or is_on_disk(tensor) else numpy_helper.to_array(tensor)

    @property
    def data(self) -> TensorSpec:
        """The type of the node's first operand."""
        return self.scope.types.get(self.node.input[0], TensorSpec())


_FIRST_WITH_ALLOWZERO, _FIRST_WITH_CAST_LIKE = 14, 15


def _lists_as_inputs(*names: str) -> Callable[[_Step], None]:
    """Return a conversion that makes operands of these attributes, in this order after the first operand."""

    def convert(step: _Step) -> None:
        for position, name in enumerate(names, 1):
            if values := step.pop(name):
                step.set_input(position, step.constant(values))

    return convert


def _scalars_as_inputs(step: _Step, **positions: int) -> None:
    for name, position in positions.items():
        if (value := step.pop(name)) is not None:
            step.set_input(position, step.constant_like_data(value))


def _pad(step: _Step) -> None:
    step.set_input(1, step.constant(step.pop("pads")))
    if not step.get("value"):
        step.pop("value")
    _scalars_as_inputs(step, value=2)


def _top_k(step: _Step) -> None:
    step.set_input(1, step.constant([step.pop("k")]))


def _dft(step: _Step) -> None:
    step.set_input(2, step.constant(step.pop("axis", 1)))


def _dropout(step: _Step) -> None:
    step.require(step.scope.read.isdisjoint(step.node.output[1:]), "its mask gets other values")
    step.pop("ratio")  # which has no effect outside training


def _split(step: _Step) -> None:
    if not any(step.node.input[1:]):
        del step.node.input[1:]
        step.set(num_outputs=len(step.node.output))


def _batch_norm(step: _Step) -> None:
    step.require(step.pop("spatial", 1), "it has statistics for each pixel")
    step.require(not any(step.node.output[1:]), "it is in training mode")
    del step.node.output[1:]


def _softmax(step: _Step) -> None:
    """It used to span all the axes from `axis` on, and now spans only that one."""
    axis, shape, x = step.get("axis", 1), step.data.shape, step.node.input[0]
    if axis == -1 or (shape and all(size == 1 for size in shape[axis % len(shape) + 1 :])):
        step.set(axis=axis)
        return
    # Without allowzero, a size of 0 in a Reshape's shape stands for another.
    has_allowzero = step.scope.opset >= _FIRST_WITH_ALLOWZERO
    step.require(has_allowzero or (step.data.is_static and all(shape or ())), "its sizes are not fixed")
    rows = step.add(step.node.op_type, step.add("Flatten", x, axis=step.pop("axis", 1)), axis=-1)
    step.node.op_type, step.node.input[:] = "Reshape", [rows, step.add("Shape", x)]
    if has_allowzero:
        step.set(allowzero=1)


def _upsample_scales(step: _Step) -> None:
    step.set_input(1, step.constant(step.pop("scales"), np.float32))


def _resize(step: _Step) -> None:
    """Spell out how it picks pixels. onnxruntime rounds up along an axis that shrinks, and else down."""
    (x, scales), values, roi = step.node.input, step.array(1), step.constant([], np.float32)
    step.set(coordinate_transformation_mode="asymmetric")
    if step.get("mode", b"nearest") == b"nearest":
        if values is None or values.min() < 1 < values.max():
            one, settings = step.constant(1, np.float32), {"coordinate_transformation_mode": "asymmetric"}
            x = step.add("Resize", x, roi, step.add("Min", scales, one), nearest_mode="ceil", **settings)
            scales = step.add("Max", scales, one)
        step.set(nearest_mode="ceil" if values is not None and values.max() <= 1 else "floor")
    step.node.input[:] = [x, roi, scales]


def _upsample(step: _Step) -> None:
    """Make it a Resize, which is the same op for scales of 1 and more."""
    step.node.op_type = "Resize"
    if step.get("mode") == b"bilinear":
        step.set(mode="linear")


def _resize_modes(step: _Step) -> None:
    step.require(step.get("coordinate_transformation_mode") != b"tf_half_pixel_for_nn", "its mode is gone")


def _grid_sample(step: _Step) -> None:
    if (mode := step.get("mode")) in (b"bilinear", b"bicubic"):
        step.set(mode=mode.removeprefix(b"bi"))


def _scatter(step: _Step) -> None:
    step.node.op_type = "ScatterElements"


def _refuse(step: _Step) -> None:
    step.require(False, "no conversion is tested")


_REDUCTIONS = "L1 L2 LogSum LogSumExp Max Mean Min Prod SumSquare".split()
_CONVERSIONS: dict[tuple[str, int], Callable[[_Step], None]] = {
    **{(f"Reduce{kind}", 18): _lists_as_inputs("axes") for kind in _REDUCTIONS},
    **{(op_type, 13): _lists_as_inputs("axes") for op_type in ("ReduceSum", "Squeeze", "Unsqueeze")},
    **{(op_type, 13): _softmax for op_type in ("Softmax", "LogSoftmax", "Hardmax")},
    # Scan loses its batch axis. onnxruntime lacks the later version of the others, so none can be tested.
    **dict.fromkeys(
        [("Scan", 9), ("RoiAlign", 22), ("QuantizeLinear", 28), ("DequantizeLinear", 28)], _refuse
    ),
    **dict.fromkeys([("OptionalGetElement", 28), ("OptionalHasElement", 28)], _refuse),
    ("BatchNormalization", 9): _batch_norm,
    ("BatchNormalization", 14): _batch_norm,
    ("Clip", 11): partial(_scalars_as_inputs, min=1, max=2),
    ("DFT", 20): _dft,
    ("Dropout", 10): _dropout,
    ("Dropout", 12): _dropout,
    ("GridSample", 20): _grid_sample,
    ("Pad", 11): _pad,
    ("Resize", 11): _resize,
    ("Resize", 13): _resize_modes,
    ("RoiAlign", 16): lambda step: step.set(coordinate_transformation_mode="output_half_pixel"),
    ("Scatter", 11): _scatter,
    ("Slice", 10): _lists_as_inputs("starts", "ends", "axes"),
    ("Split", 13): _lists_as_inputs("split"),
    ("Split", 18): _split,
    ("TopK", 10): _top_k,
    ("Upsample", 9): _upsample_scales,
    ("Upsample", 10): _upsample,
}
