"""ReduceMean, GlobalAveragePool and an AveragePool over the whole image, each as the others."""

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
    merged,
    product,
    require,
)


class Mean(NamedTuple):
    x: Value
    axes: tuple[int, ...]  # in order, and counted from 0
    keeps_axes: bool = True


Averaging = Callable[[GraphBuilder, Mean, Shape], Value]  # also takes the shape of x


def read_mean(builder: GraphBuilder, node: Node) -> Mean:
    """Say what a reduction or a pool covers."""
    x = node.inputs[0]
    shape = builder.shape(x)
    require(shape and builder.spec(x).dtype in FLOATS)
    if node.op_type.startswith("Reduce"):
        axes = builder.setting(node, 1, "axes")
        require(axes or not attribute(node, "noop_with_empty_axes"))
        axes = sorted({axis % len(shape) for axis in axes or range(len(shape))})
        return Mean(x, tuple(axes), bool(attribute(node, "keepdims", 1)))
    if node.op_type == "AveragePool":
        require(tuple(attribute(node, "kernel_shape", ())) == shape[2:])
        require(attribute(node, "auto_pad", b"VALID") in (b"VALID", b"NOTSET"))
        require(not any(attribute(node, "pads", ())) and set(attribute(node, "dilations", ())) <= {1})
    return Mean(x, tuple(range(2, len(shape))))


def by_reducing(builder: GraphBuilder, mean: Mean, _: Shape) -> Value:
    return builder.along("ReduceMean", mean.x, mean.axes, keepdims=int(mean.keeps_axes))


def by_pooling(builder: GraphBuilder, mean: Mean, shape: Shape, *, is_global: bool = True) -> Value:
    """A pool covers the axes after the first two, so any others are moved there."""
    others = [axis for axis in range(len(shape)) if axis not in mean.axes]
    x = builder.transpose(mean.x, [*others, *mean.axes])
    outer, inner = (tuple(shape[axis] for axis in axes) for axes in (others, mean.axes))
    front = outer if len(outer) == 2 else merged(outer[:-1], outer[-1:])
    back = inner if len(inner) == 2 else merged(inner[:-1], inner[-1:])
    if (front, back) != (outer, inner):
        x = builder.reshape(x, outer + inner, front + back)
    if is_global:
        pooled = builder.add("GlobalAveragePool", x)
    else:
        require(product(back))
        pooled = builder.add("AveragePool", x, kernel_shape=list(back))
    kept = tuple(1 if axis in mean.axes else size for axis, size in enumerate(shape))
    return builder.reshape(pooled, (*front, 1, 1), kept if mean.keeps_axes else outer)


def _respell(averaging: Averaging, builder: GraphBuilder, node: Node) -> Replacements:
    mean = read_mean(builder, node)
    return {node.outputs[0]: averaging(builder, mean, builder.shape(mean.x))}


RULES = (
    Rule("mean_as_pool", ("ReduceMean", "AveragePool"), partial(_respell, by_pooling)),
    Rule(
        "mean_as_pool",
        ("ReduceMean", "GlobalAveragePool"),
        partial(_respell, partial(by_pooling, is_global=False)),
    ),
    Rule("pool_as_mean", ("GlobalAveragePool", "AveragePool"), partial(_respell, by_reducing)),
)
