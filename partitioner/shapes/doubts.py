"""Sizes that onnx's inference states and runtimes do not compute. A part would refuse the real tensor."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import numpy as np

from partitioner.model.tensors import Dim, Shape, TensorSpec, is_float
from partitioner.shapes.site import CANNOT_TELL, TO_THE_END, Site


def without_doubts(site: Site, spec: TensorSpec) -> TensorSpec:
    """Open up every size of an output that cannot be relied on."""
    if site.node.op_type == "Squeeze" and site.has(1) and site.operands[1].spec.shape == (0,):
        return spec.without_shape()  # an empty list of axes means "none" to onnx and "all" to onnxruntime
    doubt = _DOUBTS.get(site.node.op_type)
    if doubt is None or spec.shape is None:
        return spec
    try:
        axes = {axis % len(spec.shape) for axis in doubt(site, spec.shape)}
    except CANNOT_TELL:
        return spec
    return spec._replace(shape=tuple(None if axis in axes else size for axis, size in enumerate(spec.shape)))


def _scaled(site: Site, shape: Shape) -> Iterable[int]:
    """onnx multiplies in float64 and runtimes in float32, so 640 * 0.7 is 447 or 448."""
    if site.has(3):
        return ()
    before, scales = site.shape(0), site.setting(2 if site.has(2) else 1, "scales")
    pairs = zip(site.attribute("axes", range(len(shape))), scales, strict=True)
    sized = ((axis, before[axis], scale) for axis, scale in pairs)
    return [
        a
        for a, size, scale in sized
        if isinstance(size, int) and int(np.float32(size) * np.float32(scale)) != shape[a]
    ]


def _same_padding(site: Site, shape: Shape) -> Iterable[int]:
    is_same = site.attribute("auto_pad", b"").startswith(b"SAME")
    unusual = any(site.attribute("output_padding", ())) or max(site.attribute("dilations", [1])) > 1
    return range(2, len(shape)) if is_same and unusual else ()


def _broadcast_labels(site: Site, shape: Shape) -> Iterable[int]:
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


_DOUBTS: dict[str, Callable[[Site, Shape], Iterable[int]]] = {
    **dict.fromkeys(("Resize", "Upsample"), _scaled),
    **dict.fromkeys(("ConvTranspose", "MaxPool", "AveragePool", "LpPool"), _same_padding),
    "Einsum": _broadcast_labels,
    "Attention": lambda _, shape: [axis for axis, size in enumerate(shape) if size == 0],
    "Range": lambda site, _: (
        [0] if is_float(site.operands[0].spec.dtype) and np.any(site.value(2) % 1) else []
    ),
    "Slice": lambda site, _: [axis for axis, _, end, step in site.slices() if step < 0 and end >= TO_THE_END],
}
