"""The sliding window of a Conv, a ConvTranspose or a pool: read a node's, and add nodes with another."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from partitioner.passes.builder import (
    FLOATS,
    TO_THE_END,
    GraphBuilder,
    Node,
    Value,
    attribute,
    is_op,
    known_size,
    require,
)

CONVS = ("Conv", "ConvTranspose")
POOLS = ("MaxPool", "AveragePool")
GLOBAL_POOLS = ("GlobalMaxPool", "GlobalAveragePool")


class Axis(NamedTuple):
    """A window along one axis. A negative pad crops the input, or lengthens a ConvTranspose's result."""

    kernel: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0

    @property
    def extent(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    @property
    def is_padded(self) -> bool:
        return bool(self.before or self.after)

    def output_size(self, size: int) -> int:
        return (size + self.before + self.after - self.extent) // self.stride + 1


Window = Sequence[Axis]


def read_window(builder: GraphBuilder, node: Node) -> list[Axis]:
    """Return a node's window, with whatever decides its padding turned into explicit pads."""
    require(builder.spec(node.inputs[0]).dtype in FLOATS)
    sizes = builder.shape(node.inputs[0])[2:]
    if is_op(node, *GLOBAL_POOLS):
        return [Axis(known_size(size)) for size in sizes]
    kernel = builder.shape(node.inputs[1])[2:] if is_op(node, *CONVS) else attribute(node, "kernel_shape")
    rank = len(kernel)
    strides, dilations = (attribute(node, name) or [1] * rank for name in ("strides", "dilations"))
    is_explicit = attribute(node, "auto_pad", b"NOTSET") in (b"NOTSET", b"")
    pads = (is_explicit and attribute(node, "pads")) or [0] * 2 * rank
    require(len(sizes) == len(strides) == len(dilations) == rank and len(pads) == 2 * rank)
    window = map(Axis, map(known_size, kernel), strides, dilations, pads[:rank], pads[rank:])
    resolve = _transposed_pads if is_op(node, "ConvTranspose") else _pads
    return [resolve(builder, node, at, axis) for at, axis in enumerate(window)]


def read_fitting_window(builder: GraphBuilder, node: Node) -> list[Axis]:
    """Return a node's window, unless it is a pool's that may be larger than its input.

    onnxruntime pools such an input too if it is short by less than a stride, which no other window repeats.
    """
    window = read_window(builder, node)
    for size, axis in zip(builder.shape(node.inputs[0])[2:], window, strict=True):
        is_fixed = isinstance(size, int)
        fits = axis.output_size(known_size(size) if is_fixed else 1) > 0
        require(fits or (not is_fixed and (axis.stride == 1 or is_op(node, *CONVS))))
    return window


def _with_total_pad(node: Node, axis: Axis, total: int) -> Axis:
    require(total >= 0)
    before = total // 2 if attribute(node, "auto_pad") == b"SAME_UPPER" else total - total // 2
    return axis._replace(before=before, after=total - before)


def _is_same(node: Node) -> bool:
    return attribute(node, "auto_pad") in (b"SAME_UPPER", b"SAME_LOWER")


def _pads(builder: GraphBuilder, node: Node, at: int, axis: Axis) -> Axis:
    """Resolve auto_pad and ceil_mode."""
    size = builder.shape(node.inputs[0])[2 + at]
    if _is_same(node):
        require(axis.dilation == 1)
        last = 1 if axis.stride == 1 else (known_size(size) - 1) % axis.stride + 1
        axis = _with_total_pad(node, axis, axis.kernel - last)
    if attribute(node, "ceil_mode") and axis.stride > 1:
        reach = (known_size(builder.shape(node.outputs[0])[2 + at]) - 1) * axis.stride + axis.extent
        after = max(axis.after, reach - axis.before - known_size(size))
        require(after < axis.kernel and (after == axis.after or not attribute(node, "count_include_pad")))
        axis = axis._replace(after=after)
    return axis


def _transposed_pads(builder: GraphBuilder, node: Node, at: int, axis: Axis) -> Axis:
    """Resolve auto_pad, output_shape and output_padding."""
    sizes = builder.shape(node.inputs[0])[2:]
    extra = (attribute(node, "output_padding") or [0] * len(sizes))[at]
    if wanted := attribute(node, "output_shape"):
        full = (known_size(sizes[at]) - 1) * axis.stride + axis.extent + extra
        axis = _with_total_pad(node, axis, full - wanted[at - len(sizes)])
    elif _is_same(node):
        axis = _with_total_pad(node, axis, axis.extent + extra - axis.stride)
    return axis._replace(after=axis.after - extra)


def crop(builder: GraphBuilder, x: Value, margins: Sequence[tuple[int, int]]) -> Value:
    """Cut so many positions from the start and from the end of each spatial axis."""
    for at, (start, end) in enumerate(margins):
        if start or end:
            x = builder.slice(x, 2 + at, start, -end or TO_THE_END)
    return x


def slide(
    builder: GraphBuilder,
    node: Node,
    inputs: Sequence[Value | None],
    window: Window,
    op_type: str = "",
    **settings: Any,
) -> Value:
    """Add a node like this one, or of `op_type`, with other inputs and another window."""
    op_type, (x, *weights) = op_type or node.op_type.removeprefix("Global"), inputs
    before, after = (
        [max(pad, 0) for pad in pads] for pads in zip(*(axis[3:] for axis in window), strict=True)
    )
    overhangs = [(max(-axis.before, 0), max(-axis.after, 0)) for axis in window]
    settings |= {"kernel_shape": [axis.kernel for axis in window], **dict(_steps(window))}
    if any(before + after):
        settings["pads"] = before + after
    if op_type != "ConvTranspose":
        x = crop(builder, x, overhangs)
    elif any(end for _, end in overhangs):
        settings["output_padding"] = [end for _, end in overhangs]
    inherited = "group" if op_type in CONVS else "count_include_pad"
    if inherited in node.attributes:
        settings[inherited] = attribute(node, inherited)
    return builder.add(op_type, x, *(weight for weight in weights if weight is not None), **settings)


def _steps(window: Window) -> Iterator[tuple[str, list[int]]]:
    """Yield the strides and the dilations, unless they are the default."""
    for name, steps in (
        ("strides", [axis.stride for axis in window]),
        ("dilations", [axis.dilation for axis in window]),
    ):
        if set(steps) != {1}:
            yield name, steps
