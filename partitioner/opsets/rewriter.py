"""What a conversion to an older opset works with: one node, its operands' types, and a way to add nodes."""

from __future__ import annotations

from collections.abc import MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, defs, helper, numpy_helper

from onnx_seam.graph import protos
from onnx_seam.graph.editing import rename_reads
from onnx_seam.graph.storage.model import is_on_disk
from onnx_seam.graph.tensors import Array, Shape, TensorSpec, numpy_dtype
from onnx_seam.shapes.op_schemas import infer_with_onnx
from partitioner.opsets.steps import Step

ADDED_OPSET = 23
"""Added nodes are written as this opset spells them, and are then lowered like any other."""

Size = int | str
"""A size that is fixed, or the name of an int64 vector that holds it alone."""


@dataclass(frozen=True)
class Scope:
    """What is known of the tensors that the nodes of a graph or a body can see."""

    taken: set[str]
    used: set[str]  # the tensors that a node reads, or a graph gives out
    types: MutableMapping[str, TensorSpec]
    constants: MutableMapping[str, TensorProto]

    def add_outputs(self, node: NodeProto, opset: int) -> None:
        """Record a Constant's value, and infer the types of any outputs that have none yet."""
        if (tensor := protos.constant_tensor(node)) is not None:
            self.constants[node.output[0]] = tensor
            self.types[node.output[0]] = TensorSpec(tensor.data_type, tuple(tensor.dims))
        elif untyped := [name for name in node.output if name and name not in self.types]:
            specs = {name: self.types.get(name, TensorSpec()) for name in protos.reads(node)}
            data = {name: tensor for name in specs if (tensor := self.small_constant(name)) is not None}
            found = infer_with_onnx(node, specs, data, {"": opset})
            self.types.update((name, found.get(name, TensorSpec())) for name in untyped)

    def small_constant(self, name: str) -> TensorProto | None:
        tensor = self.constants.get(name)
        return None if tensor is None or is_on_disk(tensor) else tensor


class NodeRewriter(Step):
    """One node that is being lowered. A conversion edits it, or adds other nodes and calls `replace`."""

    def __init__(self, scope: Scope, node: NodeProto, version: int) -> None:
        super().__init__(node, version, scope.taken)
        self.scope, self.is_replaced = scope, False

    def input(self, position: int) -> str:
        """Return an operand's name, which is empty if it is left out."""
        return self.node.input[position] if position < len(self.node.input) else ""

    def spec(self, name: str) -> TensorSpec:
        return self.scope.types.get(name, TensorSpec())

    def dtype(self, name: str) -> int:
        self.require(self.spec(name).dtype, "the dtype of an operand is not known")
        return self.spec(name).dtype

    def shape(self, name: str) -> Shape:
        self.require(self.spec(name).shape is not None, "the rank of an operand is not known")
        return self.spec(name).shape or ()

    def array(self, name: str) -> Array | None:
        """Return the value of a tensor that is a small constant."""
        tensor = self.scope.small_constant(name)
        return None if tensor is None else numpy_helper.to_array(tensor)

    def values(self, position: int) -> list[Any]:
        """Return the values of an operand that must be a constant. One that is left out has none."""
        if not self.input(position):
            return []
        array = self.array(self.input(position))
        role = defs.get_schema(self.node.op_type, self.version).inputs[position].name
        self.require(array is not None, f"its input {role} is not a constant")
        return list(np.ravel(np.asarray(array)).tolist())

    def add(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        output = super().add(op_type, *inputs, **attributes)
        self.scope.add_outputs(self.added[-1], ADDED_OPSET)
        return output

    def scalar(self, value: float, like: str) -> str:
        """Add a constant in the dtype of another tensor."""
        return self.constant(value, numpy_dtype(self.dtype(like)))

    def cast(self, name: str, dtype: int) -> str:
        if self.dtype(name) == dtype:
            return name
        if (array := self.array(name)) is not None and array.size == 1:
            return self.constant(array, numpy_dtype(dtype))  # a device may need it to be a constant
        return self.add("Cast", name, to=dtype)

    def size(self, name: str, axis: int) -> Size:
        shape = self.spec(name).shape
        if shape and isinstance(size := shape[axis], int):
            return size
        return self.add("Gather", self.add("Shape", name), self.constant([axis]))

    def vector(self, *sizes: Size) -> str:
        """Add the int64 vector of these sizes, which is a constant if all are fixed."""
        if all(isinstance(size, int) for size in sizes):
            return self.constant(sizes)
        items = [size if isinstance(size, str) else self.constant([size]) for size in sizes]
        return self.add("Concat", *items, axis=0) if len(items) > 1 else items[0]

    def reshape(self, name: str, sizes: Sequence[Size]) -> str:
        """Add a Reshape, in whose `sizes` a 0 keeps the size at that position."""
        return self.add("Reshape", name, self.vector(*sizes))

    def slice(self, name: str, axis: int, start: Size, end: Size, stride: int = 1) -> str:
        return self.add("Slice", name, *map(self.vector, (start, end, axis, stride)))

    def replace(self, *results: str) -> None:
        """Drop the node, and let these tensors be its outputs. The first one's node takes its name."""
        self.is_replaced, outputs, name = True, self.node.output[:], self.node.name
        renamed: dict[str, str] = {}
        for output, result in zip(outputs, results, strict=False):
            if not output:
                continue
            maker = next((node for node in self.added if result in node.output), None)
            if maker is None:
                maker = helper.make_node("Identity", [renamed.get(result, result)], [output], output)
                self.added.append(maker)
            else:
                maker.output[0] = renamed[result] = output
                rename_reads(self.added, renamed)
            if output == protos.first_output(self.node):
                maker.name = name
