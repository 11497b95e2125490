"""Convert between ReduceMean, GlobalAveragePool and an AveragePool over the whole image."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from onnx_seam.graph.tensors import Shape
from partitioner.passes.builder import (
    FLOATS,
    GraphBuilder,
    Node,
    Replacements,
    Rule,
    Value,
    attribute,
    merge_axes,
    product,
    require,
)


class Mean(NamedTuple):
    """The mean of `x` over some axes, whichever op computes it."""

    x: Value
    axes: tuple[int, ...]  # in order, and counted from 0
    keeps_axes: bool = True


EmitMean = Callable[[GraphBuilder, Mean, Shape], Value]  # also takes the shape of x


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


def emit_reduce_mean(builder: GraphBuilder, mean: Mean, _: Shape) -> Value:
    return builder.add_with_axes("ReduceMean", mean.x, mean.axes, keepdims=int(mean.keeps_axes))


def emit_pool(builder: GraphBuilder, mean: Mean, shape: Shape, *, is_global: bool = True) -> Value:
    """Add a pool that computes the mean.

    A pool covers the axes after the first two, so any others are moved there.
    """
    others = [axis for axis in range(len(shape)) if axis not in mean.axes]
    x = builder.transpose(mean.x, [*others, *mean.axes])
    outer, inner = (tuple(shape[axis] for axis in axes) for axes in (others, mean.axes))
    front = outer if len(outer) == 2 else merge_axes(outer[:-1], outer[-1:])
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


def _rewrite_mean(emit_mean: EmitMean, builder: GraphBuilder, node: Node) -> Replacements:
    mean = read_mean(builder, node)
    return {node.outputs[0]: emit_mean(builder, mean, builder.shape(mean.x))}


RULES = (
    Rule("mean_as_pool", ("ReduceMean", "AveragePool"), partial(_rewrite_mean, emit_pool)),
    Rule(
        "mean_as_pool",
        ("ReduceMean", "GlobalAveragePool"),
        partial(_rewrite_mean, partial(emit_pool, is_global=False)),
    ),
    Rule("pool_as_mean", ("GlobalAveragePool", "AveragePool"), partial(_rewrite_mean, emit_reduce_mean)),
)
