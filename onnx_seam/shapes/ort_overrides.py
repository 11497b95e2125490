"""Remove the sizes that onnx's inference states but runtimes compute differently.

A part that declared such a size would refuse the real tensor. Each `_..._axes` function returns the axes of
one op's output that cannot be relied on.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable

import numpy as np

from onnx_seam.graph.tensors import Dim, Shape, TensorSpec, is_float
from onnx_seam.shapes.context import MIN_OPEN_END, UNKNOWN_OPERAND_ERRORS, InferenceContext


def with_ort_overrides(ctx: InferenceContext, spec: TensorSpec) -> TensorSpec:
    """Make every unreliable size of an output unknown. A rule may then fill some in again."""
    if (is_unreliable := _UNRELIABLE_SHAPE.get(ctx.op)) and is_unreliable(ctx):
        return spec.without_shape()
    unreliable_axes = _UNRELIABLE_AXES.get(ctx.op)
    if unreliable_axes is None or spec.shape is None:
        return spec
    try:
        axes = {axis % len(spec.shape) for axis in unreliable_axes(ctx, spec.shape)}
    except UNKNOWN_OPERAND_ERRORS:
        return spec
    return spec._replace(shape=tuple(None if axis in axes else size for axis, size in enumerate(spec.shape)))


def _has_empty_axes(ctx: InferenceContext) -> bool:
    """Tell whether a Squeeze has an empty list of axes: "none" to onnx, and "all" to onnxruntime."""
    return bool(ctx.operands[1].spec.shape == (0,) if ctx.has(1) else ctx.attribute("axes") == [])


def _lacks_a_rank(ctx: InferenceContext) -> bool:
    """Tell whether an operand has no rank, which onnx mistakes for a scalar or for one left out."""
    return any(ctx.has(at) and info.spec.shape is None for at, info in enumerate(ctx.operands))


def _resize_axes(ctx: InferenceContext, shape: Shape) -> Iterable[int]:
    """Return the axes of a Resize whose size depends on who computes it."""
    axes = ctx.attribute("axes", range(len(shape)))
    if ctx.has(3):
        # To keep an aspect ratio, onnxruntime leaves out the axes that are counted from the end.
        keeps_ratio = ctx.attribute("keep_aspect_ratio_policy", b"stretch") != b"stretch"
        return axes if keeps_ratio and min(axes) < 0 else ()
    # onnx multiplies in float64 and runtimes in float32, so 640 * 0.7 is 447 or 448.
    before, scales = ctx.shape(0), ctx.setting(2 if ctx.has(2) else 1, "scales")
    sized = ((axis, before[axis], scale) for axis, scale in zip(axes, scales, strict=True))
    return [
        a
        for a, size, scale in sized
        if isinstance(size, int) and int(np.float32(size) * np.float32(scale)) != shape[a]
    ]


def _auto_pad_axes(ctx: InferenceContext, shape: Shape) -> Iterable[int]:
    """Return the spatial axes, if `auto_pad` comes with pads, dilations or output padding."""
    padding = ctx.attribute("auto_pad") or b"NOTSET"
    is_padded_twice = padding != b"NOTSET" and ctx.attribute("pads") is not None
    is_dilated_or_extended = (
        any(ctx.attribute("output_padding", ())) or max(ctx.attribute("dilations", [1])) > 1
    )
    return (
        _spatial_axes(ctx, shape)
        if is_padded_twice or (padding.startswith(b"SAME") and is_dilated_or_extended)
        else ()
    )


def _pool_axes(ctx: InferenceContext, shape: Shape) -> Iterable[int]:
    """Return the axes of a pooling op whose size depends on who computes it.

    A window that is larger than its padded input fits once, or not at all, depending on who rounds.
    """
    kernel, before = ctx.attribute("kernel_shape"), ctx.shape(0)
    pads, dilations = ctx.attribute("pads", [0] * 2 * len(kernel)), ctx.attribute("dilations")
    yield from _auto_pad_axes(ctx, shape)
    if ctx.attribute("auto_pad", b"").startswith(b"SAME"):
        return
    for at, axis in enumerate(_spatial_axes(ctx, shape)):
        window, side = (kernel[at] - 1) * (dilations[at] if dilations else 1) + 1, before[axis]
        if isinstance(side, int) and side + pads[at] + pads[at + len(kernel)] < window:
            yield axis


def _spatial_axes(ctx: InferenceContext, shape: Shape) -> range:
    is_channels_last = ctx.attribute("channels_last") or ctx.node.op_type.startswith("Nhwc")
    return range(1, len(shape) - 1) if is_channels_last else range(2, len(shape))


def _range_axes(ctx: InferenceContext, shape: Shape) -> Iterable[int]:
    """Return a float Range's axis, if its length depends on the precision.

    From 0.3 to 12.3 there are 12 steps of 1 in float32, and 13 in float64.
    """
    if not is_float(ctx.operands[0].spec.dtype):
        return ()
    start, limit, step = (ctx.value(at).ravel()[0] if ctx.has(at) else 1 for at in range(3))
    with np.errstate(all="raise"):
        counts = (limit - start) / step, float(limit - start) / float(step)
    exact = (float(limit) - float(start)) / float(step)
    return () if all(max(math.ceil(count), 0) == shape[0] for count in (*counts, exact)) else [0]


def _einsum_axes(ctx: InferenceContext, shape: Shape) -> Iterable[int]:
    """Return the axes of an Einsum whose operands differ in size.

    onnx takes each label's size from its first operand, where it may be a 1 that broadcasts.
    """
    terms, _, result = ctx.attribute("equation").decode().replace(" ", "").partition("->")
    sizes: dict[str | int, set[Dim]] = {}
    for position, term in enumerate(terms.split(",")):
        operand = ctx.operands[position].spec.shape or ()
        for label, size in zip(_einsum_labels(term, len(operand)), operand, strict=False):
            sizes.setdefault(label, set()).add(size)
    labels = _einsum_labels(result, len(shape)) if result else [""] * len(shape)
    return [
        axis
        for axis, label in enumerate(labels)
        if len(sizes.get(label, {0, 1})) > 1 and (shape[axis] == 1 or isinstance(shape[axis], str))
    ]


def _einsum_labels(term: str, rank: int) -> list[str | int]:
    """Return the label of each axis in a term. The axes of an ellipsis are numbered from the right."""
    head, _, tail = term.partition("...")
    return [*head, *range(len(head) + len(tail) - rank, 0), *tail]


def _slice_axes(ctx: InferenceContext, _: Shape) -> Iterable[int]:
    """Return the axes that a Slice cuts backwards with a huge end.

    Going backwards, an end of INT64_MAX gives nothing in onnx and everything in onnxruntime.
    """
    return [
        axis
        for axis, _, end, step in ctx.slices()
        if isinstance(end, int) and isinstance(step, int) and step < 0 and end >= MIN_OPEN_END
    ]


def _attention_axes(ctx: InferenceContext, shape: Shape) -> Iterable[int]:
    """Return the axes of an Attention's output that depend on a dynamic size.

    onnx takes a size that it does not know for 0, and so leaves an open cache out of the scores.
    """
    yield from (axis for axis, size in enumerate(shape) if size == 0)
    if ctx.output == 3 and ctx.has(4) and not all(ctx.operands[at].spec.is_static for at in (1, 4)):
        yield -1


def _norm_statistics_axes(ctx: InferenceContext, shape: Shape) -> Iterable[int]:
    """Return the trailing axes of a norm's statistics, which runtimes reduce and inference does not."""
    return range(ctx.attribute("axis", -1) % len(shape) + 1, len(shape)) if ctx.output else ()


_POOLS = "MaxPool AveragePool LpPool com.microsoft.QLinearAveragePool com.microsoft.NhwcMaxPool"
_UNRELIABLE_SHAPE: dict[str, Callable[[InferenceContext], bool]] = {
    "Squeeze": _has_empty_axes,
    "ConvTranspose": lambda ctx: bool(ctx.attribute("output_shape")),
    "SplitToSequence": lambda ctx: ctx.has(1) and not ctx.attribute("keepdims", 1),
    **dict.fromkeys(("Attention", "com.microsoft.GroupQueryAttention"), _lacks_a_rank),
    # onnxruntime broadcasts both ways, and lets an empty operand have any other sizes.
    **dict.fromkeys(("PRelu", "Concat"), lambda _: True),
}
_UNRELIABLE_AXES: dict[str, Callable[[InferenceContext, Shape], Iterable[int]]] = {
    **dict.fromkeys(("Resize", "Upsample"), _resize_axes),
    **dict.fromkeys(_POOLS.split(), _pool_axes),
    **dict.fromkeys(("Range", "com.microsoft.Range"), _range_axes),
    "ConvTranspose": _auto_pad_axes,
    "Einsum": _einsum_axes,
    "Attention": _attention_axes,
    "NonZero": lambda _, shape: [0] if shape[0] == 0 else [],  # of a scalar
    "Slice": _slice_axes,
    "SimplifiedLayerNormalization": _norm_statistics_axes,
}
