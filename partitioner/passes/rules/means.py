"""Convert between ReduceMean, GlobalAveragePool and an AveragePool over the whole image, or to a MatMul."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from onnx_seam.graph.tensors import Shape
from partitioner.passes.builder import (
    FLOATS,
    GraphBuilder,
    Node,
    Replacements,
    Rule,
    Value,
    attribute,
    known_size,
    require,
)
from partitioner.passes.shapes import count_dynamic, merge_axes, product

_LONGEST_PRODUCT = 1 << 14  # beyond it, 1 / length is subnormal in float16


class Mean(NamedTuple):
    """The mean of `x` over some axes, whichever op computes it."""

    x: Value
    axes: tuple[int, ...]  # in order, and counted from 0
    keeps_axes: bool = True


EmitMean = Callable[[GraphBuilder, Mean, Shape, int], Value]  # also takes the shape and the dtype of x


def read_mean(builder: GraphBuilder, node: Node) -> Mean:
    """Return the mean that a reduction or a pool computes."""
    x = node.inputs[0]
    shape = builder.shape(x)
    require(shape and builder.spec(x).dtype in FLOATS)
    if node.op_type.startswith("Reduce"):
        axes = builder.input_or_attribute(node, 1, "axes")
        require(axes or not attribute(node, "noop_with_empty_axes"))
        axes = sorted({axis % len(shape) for axis in axes or range(len(shape))})
        return Mean(x, tuple(axes), bool(attribute(node, "keepdims", 1)))
    if node.op_type == "AveragePool":
        require(tuple(attribute(node, "kernel_shape", ())) == shape[2:])
        require(attribute(node, "auto_pad", b"VALID") in (b"VALID", b"NOTSET"))
        require(not any(attribute(node, "pads", ())) and set(attribute(node, "dilations", ())) <= {1})
    return Mean(x, tuple(range(2, len(shape))))


def emit_reduce_mean(builder: GraphBuilder, mean: Mean, _shape: Shape, _dtype: int) -> Value:
    return builder.add_with_axes("ReduceMean", mean.x, mean.axes, keepdims=int(mean.keeps_axes))


def emit_pool(
    builder: GraphBuilder, mean: Mean, shape: Shape, _dtype: int, *, is_global: bool = True
) -> Value:
    """Add a pool that computes the mean.

    A pool covers the axes after the first two, so any others are moved there. Only its first axis may be
    empty, so a count of boxes or tokens must go into that one.
    """
    others = [axis for axis in range(len(shape)) if axis not in mean.axes]
    x = builder.transpose(mean.x, [*others, *mean.axes])
    outer, inner = (tuple(shape[axis] for axis in axes) for axes in (others, mean.axes))
    require(not builder.may_be_empty(mean.x, shape, mean.axes))
    channels = () if builder.may_be_empty(mean.x, shape, others[-1:]) else outer[-1:]
    front = merge_axes(outer[: len(outer) - len(channels)], channels)
    back = inner if len(inner) == 2 else merge_axes(inner[:-1], inner[-1:])
    if (front, back) != (outer, inner):
        x = builder.reshape(x, outer + inner, front + back)
    if is_global:
        pooled = builder.add("GlobalAveragePool", x)
    else:
        require(product(back))
        pooled = builder.add("AveragePool", x, kernel_shape=list(back))
    kept = tuple(1 if axis in mean.axes else size for axis, size in enumerate(shape))
    return builder.reshape(pooled, (*front, 1, 1), kept if mean.keeps_axes else outer)


def emit_product(builder: GraphBuilder, mean: Mean, shape: Shape, dtype: int) -> Value:
    """Add a MatMul that computes a mean over the last axis, where the other sizes rule out a pool."""
    require(mean.axes == (len(shape) - 1,) and count_dynamic(shape) > 1)
    length = known_size(shape[-1])
    require(length <= _LONGEST_PRODUCT)
    # A power of two rounds no term, and keeps the sum from overflowing.
    divisor = 1 << (length - 1).bit_length()
    weights = np.full((length, 1) if mean.keeps_axes else length, 1 / divisor)
    total = builder.add("MatMul", mean.x, builder.constant(weights, dtype))
    return (
        total if divisor == length else builder.add("Mul", total, builder.constant(divisor / length, dtype))
    )


def _rewrite_mean(emit_mean: EmitMean, builder: GraphBuilder, node: Node) -> Replacements:
    mean = read_mean(builder, node)
    return {node.outputs[0]: emit_mean(builder, mean, builder.shape(mean.x), builder.spec(mean.x).dtype)}


RULES = (
    Rule("mean_as_pool", ("ReduceMean", "AveragePool"), partial(_rewrite_mean, emit_pool)),
    Rule(
        "mean_as_pool",
        ("ReduceMean", "GlobalAveragePool"),
        partial(_rewrite_mean, partial(emit_pool, is_global=False)),
    ),
    Rule("mean_as_matmul", ("ReduceMean",), partial(_rewrite_mean, emit_product)),
    Rule("pool_as_mean", ("GlobalAveragePool", "AveragePool"), partial(_rewrite_mean, emit_reduce_mean)),
)
