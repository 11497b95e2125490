"""Variants of a model of one node, in which one thing that a compiler may object to is changed.

A variant need not compute the same, nor even be valid: one that does not load merely shows nothing.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from onnx import ModelProto, helper, numpy_helper

from onnx_seam.graph import protos
from onnx_seam.graph.editing import constants_to_weights
from onnx_seam.graph.storage.model import is_on_disk
from onnx_seam.graph.tensors import Array, TensorSpec, numpy_dtype
from onnx_seam.shapes.op_schemas import schema_of, with_parameters

_TRIAL_SIZE = 32  # for a size that is not fixed, other than the first: most kernels and strides fit into it


def input_specs(proto: ModelProto) -> list[TensorSpec]:
    return [TensorSpec.from_proto(value.type) for value in proto.graph.input]


def with_fixed_sizes(proto: ModelProto) -> ModelProto:
    sizes: dict[str, int] = {}

    def fixed(spec: TensorSpec) -> TensorSpec:
        shape = []
        for axis, size in enumerate(spec.shape or ()):
            usual = _TRIAL_SIZE if axis else 1
            shape.append(size if isinstance(size, int) else sizes.setdefault(size, usual) if size else usual)
        return spec if spec.shape is None else spec._replace(shape=tuple(shape))

    return _with_inputs(proto, fixed)


def with_dtype(proto: ModelProto, old: int, new: int) -> ModelProto:
    """Give another dtype to the inputs of one dtype, and to the weights that must have the same."""
    result = _with_inputs(proto, lambda spec: spec._replace(dtype=new) if spec.dtype == old else spec)
    inputs = {value.name for value in proto.graph.input}
    operands = [(name, parameter.type_str) for name, parameter in _operands(result)]
    variables = {variable for name, variable in operands if name in inputs}
    for tensor in result.graph.initializer:
        if tensor.data_type == old and any(n == tensor.name and v in variables for n, v in operands):
            values = np.ones(tensor.dims) if is_on_disk(tensor) else numpy_helper.to_array(tensor)
            tensor.CopyFrom(numpy_helper.from_array(values.astype(numpy_dtype(new)), tensor.name))
    return result


def with_rank(proto: ModelProto, rank: int, lower: int) -> ModelProto:
    """Merge first axes until no tensor has more than the `lower` rank, and renumber the node's axes."""
    fewer = rank - lower

    def merged(sizes: Sequence[Any], most: int = lower) -> list[Any]:
        extra = max(0, len(sizes) - most)
        return [math.prod(sizes[: extra + 1]), *sizes[extra + 1 :]] if extra else list(sizes)

    def renumbered(axes: Any) -> Array:
        axes = np.asarray(axes)
        return np.asarray(np.where(axes < 0, np.maximum(axes, -lower), np.maximum(axes - fewer, 0)))

    changes: dict[str, Callable[[Any], Any]] = {
        **dict.fromkeys(("axis", "axes"), renumbered),
        **dict.fromkeys(("shape", "repeats"), merged),
        "perm": lambda order: [axis - fewer for axis in order if axis >= fewer],
        "pads": lambda pads: np.reshape(pads, (2, -1))[:, fewer:].ravel(),
    }
    # Where the node adds axes, as a Gather may, its inputs must lose as many as its result.
    most = max(1, max(len(spec.shape or ()) for spec in input_specs(proto)) - fewer)
    result = _with_inputs(proto, lambda spec: spec._replace(shape=tuple(merged(spec.shape or (), most))))
    weights = {tensor.name: tensor for tensor in result.graph.initializer if not is_on_disk(tensor)}
    for name, parameter in _operands(result):
        if (tensor := weights.pop(name, None)) is not None:
            value = numpy_helper.to_array(tensor)
            changed = (
                changes[parameter.name](value)
                if parameter.name in changes
                else value.reshape(merged(value.shape))
            )
            tensor.CopyFrom(numpy_helper.from_array(np.asarray(changed, value.dtype), name))
    for item in (item for node in result.graph.node for item in node.attribute if item.name in changes):
        changed = np.asarray(changes[item.name](helper.get_attribute_value(item))).tolist()
        item.CopyFrom(helper.make_attribute(item.name, changed, attr_type=item.type))
    return result


def _with_inputs(proto: ModelProto, change: Callable[[TensorSpec], TensorSpec]) -> ModelProto:
    """Copy a model with other types for its inputs, and leave all that follows from them to be inferred."""
    result = protos.copied(proto)
    constants_to_weights(result)
    for value, spec in zip(result.graph.input, input_specs(result), strict=True):
        value.type.CopyFrom(change(spec).to_proto())
    del result.graph.value_info[:]
    for value in result.graph.output:
        value.ClearField("type")
    return result


def _operands(proto: ModelProto) -> Iterator[tuple[str, Any]]:
    """Yield each operand of each standard node, with its parameter in the op's schema."""
    for node in proto.graph.node:
        if (schema := schema_of(node, protos.opsets_of(proto))) is not None:
            yield from with_parameters(node.input, schema.inputs)
