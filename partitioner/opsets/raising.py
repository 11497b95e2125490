"""Raise a model's opset, and convert only the nodes that the new one defines differently."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from onnx_seam.graph import protos
from onnx_seam.graph.editing import replace_nodes
from onnx_seam.graph.index import interface_of, weights_of
from onnx_seam.graph.protos import first_output, op_version
from onnx_seam.graph.storage.model import is_on_disk
from onnx_seam.graph.tensors import Array, TensorSpec, numpy_dtype
from partitioner.opsets.steps import (
    AXES_AS_INPUT,
    SOFTMAXES,
    OpsetError,
    Step,
    constants_of,
    constants_of_body,
    declare_opset,
    first_opset,
    is_checked,
    used_tensors,
)

_FIRST_WITH_ALLOWZERO, _FIRST_WITH_CAST_LIKE = 14, 15


def raise_opset(proto: ModelProto, opset: int, types: Mapping[str, TensorSpec]) -> dict[str, list[NodeProto]]:
    """Raise the opset of `proto` in place. Return what replaced each converted node, by its first output."""
    scope = _Scope(opset, protos.all_names(proto), used_tensors(proto), {}, {})
    for function in proto.functions:
        if scope.convert(function.node, protos.opsets_of(function).get("", opset)):
            raise OpsetError(f"the function {function.name!r} would have to change")
    defaults = interface_of(proto, weights_of(proto.graph)).defaults
    constants = {name: tensor for name, tensor in constants_of(proto.graph) if name not in defaults}
    scope = replace(scope, types=types, constants=constants)
    replaced = scope.convert_graph(proto.graph, protos.opsets_of(proto)[""])
    declare_opset(proto, opset)
    proto.ir_version = max(proto.ir_version, helper.find_min_ir_version_for([helper.make_opsetid("", opset)]))
    return replaced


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
        return replace(self, types=types, constants=outer | constants_of_body(body))

    def _raised(self, node: NodeProto, old: int) -> list[NodeProto]:
        """Take a node through every version of its op after `old`. One that need not change is not copied."""
        for opset in () if protos.domain_of(node) else range(old + 1, self.opset + 1):
            if op_version(node.op_type, opset) != opset:
                continue
            step = _Step(self, node, opset)
            step.require(is_checked(node.op_type, opset), "no conversion is tested")
            convert = _CONVERSIONS.get((node.op_type, opset))
            if convert and (new := step.result_of(convert)) != [node]:
                return [each for made in new for each in self._raised(made, opset)]
        return [node]


class _Step(Step):
    """One node that is being raised to the next version of its op."""

    def __init__(self, scope: _Scope, node: NodeProto, version: int) -> None:
        super().__init__(node, version, scope.taken)
        self.scope = scope

    def result_of(self, convert: Callable[[_Step], None]) -> list[NodeProto]:
        """Let `convert` change the node, and return that after the nodes that it added."""
        self.require(
            not any(item.ref_attr_name for item in self.node.attribute), "a caller sets its attributes"
        )
        convert(self)
        return [*self.added, self.node]

    def require(self, condition: object, why_not: str) -> None:
        if not condition:
            op_type, label = self.node.op_type, protos.label(self.node)
            raise OpsetError(f"{op_type} changes in opset {self.version}, and {why_not} (at {label!r})")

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
    """Flatten the axes from `axis` on, as the newer op spans only that one."""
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


_CONVERSIONS: dict[tuple[str, int], Callable[[_Step], None]] = {
    **dict.fromkeys(AXES_AS_INPUT, _lists_as_inputs("axes")),
    **{(op_type, 13): _softmax for op_type in SOFTMAXES},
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
