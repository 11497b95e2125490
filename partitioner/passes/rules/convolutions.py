"""Compute a Conv or a ConvTranspose with another kernel, stride or dilation, or as a MatMul."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from onnx_seam.graph.tensors import Array, Shape
from partitioner.passes.builder import (
    TO_THE_END,
    GraphBuilder,
    Node,
    Replacements,
    Rule,
    Value,
    attribute,
    is_op,
    known_size,
    operand,
    require,
)
from partitioner.passes.rules.permutation import Shaped, permute
from partitioner.passes.rules.window import (
    CONVS,
    POOLS,
    Axis,
    Window,
    crop,
    read_fitting_window,
    read_window,
    slide,
)
from partitioner.passes.shapes import product

_MAX_WASTE = 16  # how many times the work may grow, by outputs that are dropped or by zeros in a kernel
_MAX_TILES = 32
_TILE_SIZES = (7, 5, 3, 1)


def _zero_padded(weight: Array, margins: Sequence[tuple[int, int]]) -> Array:
    return np.pad(weight, [(0, 0), (0, 0), *margins])


def _dilated(weight: Array, dilations: Sequence[int]) -> Array:
    """Return a kernel with zeros between its taps."""
    extents = [(size - 1) * step + 1 for size, step in zip(weight.shape[2:], dilations, strict=True)]
    dense = np.zeros((*weight.shape[:2], *extents), weight.dtype)
    dense[(slice(None), slice(None), *(slice(None, None, step) for step in dilations))] = weight
    return dense


def _interleaved(outer: Shape, inner: Shape) -> Shape:
    return tuple(size for pair in zip(outer, inner, strict=True) for size in pair)


def _blocks_and_phases(rank: int) -> tuple[range, range]:
    """Return where the blocks, and the phases in a block, are in [batch, channels, blocks, phases, ...]."""
    return range(2, 2 + 2 * rank, 2), range(3, 2 + 2 * rank, 2)


def _in_phases(weight: Array, strides: Sequence[int], leads: Sequence[int]) -> Array:
    """Divide a kernel, after some leading zeros, into blocks of one stride: [out, in, *phases, *blocks]."""
    sizes = zip(weight.shape[2:], strides, leads, strict=True)
    weight = _zero_padded(weight, [(lead, -(size + lead) % stride) for size, stride, lead in sizes])
    pairs = [
        each
        for size, stride in zip(weight.shape[2:], strides, strict=True)
        for each in (size // stride, stride)
    ]
    blocks, phases = _blocks_and_phases(len(strides))
    return weight.reshape(*weight.shape[:2], *pairs).transpose(0, 1, *phases, *blocks)


def _in_blocks(builder: GraphBuilder, x: Value, window: Window) -> tuple[Shaped, Shape, list[Axis]]:
    """Make an image a whole number of strides long.

    Return it, its sizes as [batch, channels, blocks, phases, ...], and the window that slides over blocks.
    """
    batch, channels, *sizes = builder.shape(x)
    counts, spare, new = [], [], []
    for size, axis in zip(map(known_size, sizes), window, strict=True):
        require(axis.stride == 1 or axis.dilation == 1)
        kernel = -(-(axis.kernel + -axis.before % axis.stride) // axis.stride)
        blockwise = Axis(kernel, 1, axis.dilation, -(-axis.before // axis.stride))
        needed = axis.output_size(size) + blockwise.extent - 1 - blockwise.before
        counts.append(known_size(min(needed, -(-size // axis.stride))))
        spare.append(size - counts[-1] * axis.stride)
        new.append(blockwise._replace(after=needed - counts[-1]))
    x = crop(builder, x, [(0, max(count, 0)) for count in spare])
    x = builder.pad(x, [0] * (2 + len(sizes)), [0, 0, *(max(-count, 0) for count in spare)])
    strides = tuple(axis.stride for axis in window)
    shape = (batch, channels, *(count * stride for count, stride in zip(counts, strides, strict=True)))
    return Shaped(x, shape), (batch, channels, *_interleaved(tuple(counts), strides)), new


def _weight_in_phases(weight: Array, window: Window) -> Array:
    return _in_phases(
        weight, [axis.stride for axis in window], [-axis.before % axis.stride for axis in window]
    )


def stride_as_channels(builder: GraphBuilder, node: Node) -> Replacements:
    """Move each block of one stride into the channels, so that a smaller kernel slides in steps of 1."""
    window, weight = read_window(builder, node), builder.array(node.inputs[1])
    require(any(axis.stride > 1 for axis in window))
    x, sizes, new = _in_blocks(builder, node.inputs[0], window)
    blocks, phases = _blocks_and_phases(len(window))
    channels = known_size(product((sizes[1], *sizes[3::2])))
    deep = permute(builder, x, sizes, [0, 1, *phases, *blocks]).reshaped(
        builder, (sizes[0], channels, *sizes[2::2])
    )
    kernel = builder.weight(
        lambda: _weight_in_phases(weight, window).reshape(len(weight), -1, *(axis.kernel for axis in new)),
        builder.spec(node.inputs[0]).dtype,
    )
    return {node.outputs[0]: slide(builder, node, [deep, kernel, operand(node, 2)], new)}


def conv_as_matmul(builder: GraphBuilder, node: Node) -> Replacements:
    """Replace a Conv whose windows do not overlap, such as a patch embedding, by a MatMul of its patches."""
    window, weight = read_window(builder, node), builder.array(node.inputs[1])
    x, sizes, new = _in_blocks(builder, node.inputs[0], window)
    require(attribute(node, "group", 1) == 1 and all(axis.kernel == 1 and not axis.is_padded for axis in new))
    blocks, phases = _blocks_and_phases(len(window))
    batch, count, width = sizes[0], product(sizes[2::2]), known_size(product((sizes[1], *sizes[3::2])))
    patches = permute(builder, x, sizes, [0, *blocks, 1, *phases]).reshaped(builder, (batch, count, width))
    matrix = builder.weight(
        lambda: _weight_in_phases(weight, window).reshape(len(weight), -1).T,
        builder.spec(node.inputs[0]).dtype,
    )
    shape = (batch, count, len(weight))
    rows = Shaped(builder.total(builder.add("MatMul", patches, matrix), operand(node, 2)), shape)
    planes = permute(builder, rows, shape, [0, 2, 1])
    return {node.outputs[0]: planes.reshaped(builder, (batch, len(weight), *sizes[2::2]))}


def stride_as_slice(builder: GraphBuilder, node: Node, *, largest: int) -> Replacements:
    """Slide a Conv or a pool in steps of `largest` or of 1, and keep only the positions that it had."""
    window = read_fitting_window(builder, node)
    steps = [axis.stride // math.gcd(axis.stride, largest) for axis in window]
    require(1 < math.prod(steps) <= _MAX_WASTE)
    finer = [axis._replace(stride=axis.stride // step) for axis, step in zip(window, steps, strict=True)]
    require(max(axis.stride for axis in finer) == largest)
    result = slide(builder, node, node.inputs, finer)
    for at, step in enumerate(steps):
        result = result if step == 1 else builder.slice(result, 2 + at, 0, TO_THE_END, step)
    return {node.outputs[0]: result}


def dilation_as_zeros(builder: GraphBuilder, node: Node) -> Replacements:
    """Replace a dilated kernel by a larger one that has zeros between its taps."""
    window, weight = read_window(builder, node), builder.array(node.inputs[1])
    require(any(axis.dilation > 1 for axis in window))
    require(math.prod(axis.extent / axis.kernel for axis in window) <= _MAX_WASTE)
    dilations, dtype = [axis.dilation for axis in window], builder.spec(node.inputs[0]).dtype
    inputs = [node.inputs[0], builder.weight(lambda: _dilated(weight, dilations), dtype), operand(node, 2)]
    dense = [axis._replace(kernel=axis.extent, dilation=1) for axis in window]
    return {node.outputs[0]: slide(builder, node, inputs, dense)}


def split_kernel(builder: GraphBuilder, node: Node, *, largest: int) -> Replacements:
    """Replace a Conv by a sum of Convs, each with one tile of the kernel, on the input shifted to match."""
    x, window, weight = node.inputs[0], read_window(builder, node), builder.array(node.inputs[1])
    sizes, dtype = builder.shape(x)[2:], builder.spec(x).dtype
    tiles = [min(axis.kernel, largest) for axis in window]
    offsets = [range(0, axis.kernel, tile) for axis, tile in zip(window, tiles, strict=True)]
    require(1 < math.prod(map(len, offsets)) <= _MAX_TILES)
    if product(sizes) is None:  # a short input may lie wholly outside a tile's view
        x = builder.pad(
            x, [0, 0, *(axis.before for axis in window)], [0, 0, *(axis.after for axis in window)]
        )
        window = [axis._replace(before=0, after=0) for axis in window]

    def tile_of(corner: Sequence[int]) -> Array:
        taps = (slice(at, at + tile) for at, tile in zip(corner, tiles, strict=True))
        piece = weight[(slice(None), slice(None), *taps)]
        return _zero_padded(
            piece, [(0, tile - size) for tile, size in zip(tiles, piece.shape[2:], strict=True)]
        )

    terms: list[Value] = []
    for corner in itertools.product(*offsets):
        shifted = list(map(_tile_axis, window, corner, tiles))
        seen = (
            size + min(axis.before, 0) + min(axis.after, 0)
            for size, axis in zip(sizes, shifted, strict=True)
            if isinstance(size, int)
        )
        if product(sizes) is None or min(seen) > 0:  # any other tile sees only padding
            inputs = [x, builder.weight(partial(tile_of, corner), dtype), None if terms else operand(node, 2)]
            terms.append(slide(builder, node, inputs, shifted))
    require(terms)
    return {node.outputs[0]: builder.total(*terms)}


def _tile_axis(axis: Axis, offset: int, tile: int) -> Axis:
    """Return the window of the taps from `offset` on, which makes as many outputs as the whole kernel."""
    before = axis.before - offset * axis.dilation
    after = axis.after + (offset + tile - axis.kernel) * axis.dilation
    return Axis(tile, axis.stride, axis.dilation if tile > 1 else 1, before, after)


def _phase_axis(axis: Axis) -> tuple[Axis, tuple[int, int]]:
    """Return the window of the Conv that makes a ConvTranspose's phases, and what to crop from their join."""
    new = Axis(axis.kernel, 1, axis.dilation) if axis.stride == 1 else Axis(-(-axis.extent // axis.stride))
    blocks_before, start = divmod(axis.before, axis.stride)
    blocks_after, end = divmod(new.extent * axis.stride - axis.extent + axis.after, axis.stride)
    padded = new._replace(before=new.extent - 1 - blocks_before, after=new.extent - 1 - blocks_after)
    return padded, (start, end)


def conv_transpose_as_conv(builder: GraphBuilder, node: Node, *, by_depth_to_space: bool) -> Replacements:
    """Replace a ConvTranspose by a Conv with channels for each phase of the stride, and interleave those."""
    x, window, weight = node.inputs[0], read_window(builder, node), builder.array(node.inputs[1])
    strides, rank, group = [axis.stride for axis in window], len(window), attribute(node, "group", 1)
    new, margins = zip(*map(_phase_axis, window), strict=True)
    (batch, _, *sizes), dtype, phases = builder.shape(x), builder.spec(x).dtype, math.prod(strides)
    for size, axis in zip(sizes, new, strict=True):  # no input may be cropped away altogether
        cropped = -min(axis.before, 0) - min(axis.after, 0)
        require(not cropped or known_size(size) > cropped)
    # DepthToSpace has the phases outermost by default, which would mix groups.
    has_phases_first = by_depth_to_space and group == 1

    def make_kernel() -> Array:
        dense = _dilated(weight, [1 if axis.stride == 1 else axis.dilation for axis in window])
        flipped = np.flip(_in_phases(dense, strides, [0] * rank), tuple(range(-rank, 0)))
        grouped = flipped.reshape(group, len(weight) // group, weight.shape[1], phases, -1)
        ordered = grouped.transpose((0, 3, 2, 1, 4) if has_phases_first else (0, 2, 3, 1, 4))
        return ordered.reshape(-1, len(weight) // group, *flipped.shape[-rank:])

    bias = operand(node, 2)
    if bias is not None and phases > 1:
        bias = builder.constant(
            (np.tile if has_phases_first else np.repeat)(builder.array(bias), phases), dtype
        )
    result = slide(builder, node, [x, builder.weight(make_kernel, dtype), bias], new, "Conv")
    if by_depth_to_space:
        require(rank == 2 and strides[0] == strides[1] > 1 and (group == 1 or builder.context.opset >= 11))
        result = builder.add("DepthToSpace", result, blocksize=strides[0], mode=None if group == 1 else "CRD")
    elif phases > 1:
        counts = tuple(
            axis.output_size(size) if isinstance(size, int) else None
            for size, axis in zip(sizes, new, strict=True)
        )
        result = _phases_to_space(builder, result, (batch, group * weight.shape[1], *counts), tuple(strides))
    return {node.outputs[0]: crop(builder, result, margins)}


def _phases_to_space(
    builder: GraphBuilder, x: Value, shape: Shape, strides: Shape, has_phases_first: bool = False
) -> Value:
    """Interleave the phases that `x` has in its channels. `shape` is that of one phase."""
    (batch, channels, *counts), rank = shape, len(strides)
    depth = (*strides, channels) if has_phases_first else (channels, *strides)
    channel_axis, first_phase = (1 + rank, 1) if has_phases_first else (1, 2)
    order = [0, channel_axis, *(axis for at in range(rank) for axis in (2 + rank + at, first_phase + at))]
    joined = permute(builder, Shaped(x, (batch, product(depth), *counts)), (batch, *depth, *counts), order)
    return joined.reshaped(builder, (batch, channels, *map(product, zip(counts, strides, strict=True))))


def depth_to_space_as_transpose(builder: GraphBuilder, node: Node) -> Replacements:
    """Replace a DepthToSpace or a SpaceToDepth by Reshapes and Transposes."""
    x, result, block = node.inputs[0], node.outputs[0], attribute(node, "blocksize")
    has_phases_first = attribute(node, "mode", b"DCR") == b"DCR"
    require(len(builder.shape(x)) == len(builder.shape(result)) == 4)
    if is_op(node, "DepthToSpace"):
        shape = (builder.shape(x)[0], builder.shape(result)[1], *builder.shape(x)[2:])
        return {result: _phases_to_space(builder, x, shape, (block, block), has_phases_first)}
    sizes = (*builder.shape(x)[:2], *_interleaved(builder.shape(result)[2:], (block, block)))
    order = [0, 3, 5, 1, 2, 4] if has_phases_first else [0, 1, 3, 5, 2, 4]
    return {
        result: permute(builder, Shaped(x, builder.shape(x)), sizes, order).reshaped(
            builder, builder.shape(result)
        )
    }


def window_as_2d(builder: GraphBuilder, node: Node) -> Replacements:
    """Replace a Conv, a ConvTranspose or a pool along one axis by one over an image that is a line."""
    (x, *weights), window = node.inputs, read_window(builder, node)
    require(len(window) == 1)
    old, new = builder.shape(x), builder.shape(node.outputs[0])
    at = 2 if isinstance(old[2], int) else 3  # a Reshape copies a dynamic length only where it is

    def with_unit(shape: Shape) -> Shape:
        return (*shape[:at], 1, *shape[at:])

    if weights:
        array = builder.array(weights[0])
        weights[0] = builder.weight(lambda: np.expand_dims(array, at), builder.spec(x).dtype)
    window.insert(at - 2, Axis())
    result = slide(builder, node, [builder.reshape(x, old, with_unit(old)), *weights], window)
    # The length needs a name to be copied by, whether or not inference found one.
    new = (old[0], new[1], new[2] or "length")
    return {node.outputs[0]: builder.reshape(result, with_unit(new), new)}


RULES = (
    Rule("window_as_2d", (*CONVS, *POOLS), window_as_2d),
    Rule("conv_as_matmul", ("Conv",), conv_as_matmul, is_first_step=True),
    Rule("stride_as_channels", ("Conv",), stride_as_channels, is_first_step=True),
    *(
        Rule("stride_as_slice", ("Conv", *POOLS), partial(stride_as_slice, largest=size), is_first_step=True)
        for size in (2, 1)
    ),
    Rule("dilation_as_zeros", ("Conv",), dilation_as_zeros, is_first_step=True),
    *(Rule("split_kernel", ("Conv",), partial(split_kernel, largest=size)) for size in _TILE_SIZES),
    *(
        Rule(
            "conv_transpose_as_conv",
            ("ConvTranspose",),
            partial(conv_transpose_as_conv, by_depth_to_space=by_depth_to_space),
            is_first_step=True,
        )
        for by_depth_to_space in (True, False)
    ),
    Rule(
        "depth_to_space_as_transpose",
        ("DepthToSpace", "SpaceToDepth"),
        depth_to_space_as_transpose,
        is_exact=True,
    ),
)
