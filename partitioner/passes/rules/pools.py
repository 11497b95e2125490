"""Replace a large pool by a chain of small ones, or an average by a depthwise Conv."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from functools import partial

import numpy as np

from partitioner.passes.builder import GraphBuilder, Node, Replacements, Rule, attribute, known_size, require
from partitioner.passes.rules.window import GLOBAL_POOLS, POOLS, Axis, read_fitting_window, slide

_KERNEL_SIZES = (7, 5, 3, 2)
_MAX_POOLS = 16
_MAX_TAPS = 1 << 10  # of a Conv's kernel


def _stages(axis: Axis, size: int | str | None, largest: int, is_max: bool) -> Iterator[Axis]:
    """Yield small windows that do the work of a large one, in turn."""
    require(axis.dilation == 1)
    if not axis.is_padded:  # blocks that do not overlap are pooled first, which an average allows too
        axis = axis._replace(stride=size) if size == axis.kernel else axis
        while max(axis.kernel, axis.stride) > largest:
            common = math.gcd(axis.kernel, axis.stride)
            block = max(factor for factor in range(1, largest + 1) if common % factor == 0)
            if block == 1:
                break
            yield Axis(block, block)
            axis = Axis(axis.kernel // block, axis.stride // block)
            size = size // block if isinstance(size, int) else size
        axis = axis._replace(stride=1) if size == axis.kernel else axis
    require(is_max or axis.kernel <= largest)
    # A maximum may see a value twice. Each stage has its share of the padding, so that none is empty.
    while axis.kernel > largest:
        before, after = (-(-pad * (largest - 1) // (axis.kernel - 1)) for pad in (axis.before, axis.after))
        yield Axis(largest, 1, 1, before, after)
        axis = Axis(axis.kernel - largest + 1, axis.stride, 1, axis.before - before, axis.after - after)
    if axis != Axis():
        yield axis


def pool_as_chain(builder: GraphBuilder, node: Node, *, largest: int) -> Replacements:
    """Replace a pool by several whose kernels are `largest` at most."""
    x, is_max = node.inputs[0], node.op_type.endswith("MaxPool")
    pairs = zip(read_fitting_window(builder, node), builder.shape(x)[2:], strict=True)
    stages = list(
        itertools.zip_longest(*(_stages(*pair, largest, is_max) for pair in pairs), fillvalue=Axis())
    )
    require((1 if node.op_type == "GlobalMaxPool" else 2) <= len(stages) <= _MAX_POOLS)
    builder.is_exact = is_max
    for window in stages:
        x = slide(builder, node, [x], window)
    return {node.outputs[0]: x}


def pool_as_conv(builder: GraphBuilder, node: Node) -> Replacements:
    """Replace an average by a depthwise Conv, which other rules can divide whatever its size."""
    x, window = node.inputs[0], read_fitting_window(builder, node)
    require(attribute(node, "count_include_pad") or not any(axis.is_padded for axis in window))
    channels, kernel = known_size(builder.shape(x)[1]), [axis.kernel for axis in window]
    require(window and math.prod(kernel) <= _MAX_TAPS)
    weight = builder.weight(
        lambda: np.full((channels, 1, *kernel), 1 / math.prod(kernel)), builder.spec(x).dtype
    )
    return {node.outputs[0]: slide(builder, node, [x, weight], window, "Conv", group=channels)}


RULES = (
    *(
        Rule("pool_as_chain", (*POOLS, *GLOBAL_POOLS), partial(pool_as_chain, largest=size))
        for size in _KERNEL_SIZES
    ),
    Rule("pool_as_conv", ("AveragePool", "GlobalAveragePool"), pool_as_conv, is_first_step=True),
)
