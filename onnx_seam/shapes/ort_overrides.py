"""Sizes that onnx's inference states and runtimes do not compute. A part would refuse the real tensor."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable

import numpy as np

from onnx_seam.graph.tensors import Dim, Shape, TensorSpec, is_float
from onnx_seam.shapes.context import CANNOT_TELL, TO_THE_END, InferenceContext


def with_ort_overrides(site: InferenceContext, spec: TensorSpec) -> TensorSpec:
    """Open up every size of an output that cannot be relied on. A rule may then fill some in again."""
    if (is_unreliable := _WHOLE_SHAPE.get(site.op)) and is_unreliable(site):
        return spec.without_shape()
    doubt = _SIZES.get(site.op)
    if doubt is None or spec.shape is None:
        return spec
    try:
        axes = {axis % len(spec.shape) for axis in doubt(site, spec.shape)}
    except CANNOT_TELL:
        return spec
    return spec._replace(shape=tuple(None if axis in axes else size for axis, size in enumerate(spec.shape)))


def _has_empty_axes(site: InferenceContext) -> bool:
    """An empty list of axes means "none" to onnx and "all" to onnxruntime."""
    return bool(site.operands[1].spec.shape == (0,) if site.has(1) else site.attribute("axes") == [])


def _lacks_a_rank(site: InferenceContext) -> bool:
    """An operand of unknown rank is mistaken for a scalar, or for one that was left out."""
    return any(site.has(at) and fact.spec.shape is None for at, fact in enumerate(site.operands))


def _resized(site: InferenceContext, shape: Shape) -> Iterable[int]:
    axes = site.attribute("axes", range(len(shape)))
    if site.has(3):
        # To keep an aspect ratio, onnxruntime leaves out the axes that are counted from the end.
        keeps_ratio = site.attribute("keep_aspect_ratio_policy", b"stretch") != b"stretch"
        return axes if keeps_ratio and min(axes) < 0 else ()
    # onnx multiplies in float64 and runtimes in float32, so 640 * 0.7 is 447 or 448.
    before, scales = site.shape(0), site.setting(2 if site.has(2) else 1, "scales")
    sized = ((axis, before[axis], scale) for axis, scale in zip(axes, scales, strict=True))
    return [
        a
        for a, size, scale in sized
        if isinstance(size, int) and int(np.float32(size) * np.float32(scale)) != shape[a]
    ]


def _oddly_padded(site: InferenceContext, shape: Shape) -> Iterable[int]:
    padding = site.attribute("auto_pad") or b"NOTSET"
    is_padded_twice = padding != b"NOTSET" and site.attribute("pads") is not None
    is_spread = any(site.attribute("output_padding", ())) or max(site.attribute("dilations", [1])) > 1
    return _sides(site, shape) if is_padded_twice or (padding.startswith(b"SAME") and is_spread) else ()


def _pooled(site: InferenceContext, shape: Shape) -> Iterable[int]:
    """A window that is larger than its padded input fits once, or not at all, depending on who rounds."""
    kernel, before = site.attribute("kernel_shape"), site.shape(0)
    pads, dilations = site.attribute("pads", [0] * 2 * len(kernel)), site.attribute("dilations")
    yield from _oddly_padded(site, shape)
    if site.attribute("auto_pad", b"").startswith(b"SAME"):
        return
    for at, axis in enumerate(_sides(site, shape)):
        window, side = (kernel[at] - 1) * (dilations[at] if dilations else 1) + 1, before[axis]
        if isinstance(side, int) and side + pads[at] + pads[at + len(kernel)] < window:
            yield axis


def _sides(site: InferenceContext, shape: Shape) -> range:
    is_channels_last = site.attribute("channels_last") or site.node.op_type.startswith("Nhwc")
    return range(1, len(shape) - 1) if is_channels_last else range(2, len(shape))


def _rounded_count(site: InferenceContext, shape: Shape) -> Iterable[int]:
    """From 0.3 to 12.3 there are 12 steps of 1 in float32, and 13 in float64."""
    if not is_float(site.operands[0].spec.dtype):
        return ()
    start, limit, step = (site.value(at).ravel()[0] if site.has(at) else 1 for at in range(3))
    with np.errstate(all="raise"):
        counts = (limit - start) / step, float(limit - start) / float(step)
    exact = (float(limit) - float(start)) / float(step)
    return () if all(max(math.ceil(count), 0) == shape[0] for count in (*counts, exact)) else [0]


def _broadcast_labels(site: InferenceContext, shape: Shape) -> Iterable[int]:
    """onnx takes each label's size from its first operand, where it may be a 1 that broadcasts."""
    terms, _, result = site.attribute("equation").decode().replace(" ", "").partition("->")
    sizes: dict[str | int, set[Dim]] = {}
    for position, term in enumerate(terms.split(",")):
        operand = site.operands[position].spec.shape or ()
        for label, size in zip(_labels(term, len(operand)), operand, strict=False):
            sizes.setdefault(label, set()).add(size)
    labels = _labels(result, len(shape)) if result else [""] * len(shape)
    return [
        axis
        for axis, label in enumerate(labels)
        if len(sizes.get(label, {0, 1})) > 1 and (shape[axis] == 1 or isinstance(shape[axis], str))
    ]


def _labels(term: str, rank: int) -> list[str | int]:
    """Number the axes of an ellipsis from the right."""
    head, _, tail = term.partition("...")
    return [*head, *range(len(head) + len(tail) - rank, 0), *tail]


def _sliced_backwards(site: InferenceContext, _: Shape) -> Iterable[int]:
    """Going backwards, an end of INT64_MAX gives nothing in onnx and everything in onnxruntime."""
    return [
        axis
        for axis, _, end, step in site.slices()
        if isinstance(end, int) and isinstance(step, int) and step < 0 and end >= TO_THE_END
    ]


def _attended(site: InferenceContext, shape: Shape) -> Iterable[int]:
    """onnx takes a size that it does not know for 0, and so leaves an open cache out of the scores."""
    yield from (axis for axis, size in enumerate(shape) if size == 0)
    if site.output == 3 and site.has(4) and not all(site.operands[at].spec.is_static for at in (1, 4)):
        yield -1


def _statistics(site: InferenceContext, shape: Shape) -> Iterable[int]:
    """The outputs after the first are said to be reduced along one axis, and are along all from there on."""
    return range(site.attribute("axis", -1) % len(shape) + 1, len(shape)) if site.output else ()


_POOLS = "MaxPool AveragePool LpPool com.microsoft.QLinearAveragePool com.microsoft.NhwcMaxPool"
_WHOLE_SHAPE: dict[str, Callable[[InferenceContext], bool]] = {
    "Squeeze": _has_empty_axes,
    "ConvTranspose": lambda site: bool(site.attribute("output_shape")),
    "SplitToSequence": lambda site: site.has(1) and not site.attribute("keepdims", 1),
    **dict.fromkeys(("Attention", "com.microsoft.GroupQueryAttention"), _lacks_a_rank),
    # onnxruntime broadcasts both ways, and lets an empty operand have any other sizes.
    **dict.fromkeys(("PRelu", "Concat"), lambda _: True),
}
_SIZES: dict[str, Callable[[InferenceContext, Shape], Iterable[int]]] = {
    **dict.fromkeys(("Resize", "Upsample"), _resized),
    **dict.fromkeys(_POOLS.split(), _pooled),
    **dict.fromkeys(("Range", "com.microsoft.Range"), _rounded_count),
    "ConvTranspose": _oddly_padded,
    "Einsum": _broadcast_labels,
    "Attention": _attended,
    "NonZero": lambda _, shape: [0] if shape[0] == 0 else [],  # of a scalar
    "Slice": _sliced_backwards,
    "SimplifiedLayerNormalization": _statistics,
}
