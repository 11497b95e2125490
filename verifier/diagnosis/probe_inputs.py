"""Make inputs for probing one layer: values far from any sample's, flipped conditions and larger sizes."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping

import numpy as np
from onnx import NodeProto

from onnx_seam.compare.thresholds import MIN_FILLER
from onnx_seam.graph import protos
from onnx_seam.graph.index import Graph
from onnx_seam.graph.ops import SHAPE_OPS
from onnx_seam.graph.tensors import Shape, Value, Values, dtype_of, is_float, is_integer
from onnx_seam.util.messages import Kind, Message, quoted
from onnx_seam.util.notation import format_shape

_RANGES = ((-10, 10), (-1, 1), (0, 10), (-10, 0), (-100, 100), (-1e-3, 1e-3), (0, 0))
_FLOAT32_RANGES = ((0, 1e3), (-1e5, 1e5))
_LARGE_SIZE, _MAX_ENLARGED = 331, 1 << 22  # on one axis, and the elements of one tensor
_AROUND = (0.5, 0.01)  # of a threshold, to either side
_COMPARING = ("Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Clip", "Min", "Max")
# The first operand of each that sets the size of its result, where a wide value would exhaust the memory.
_SIZING = dict.fromkeys(("Resize", "Upsample", "Expand", "Tile", "Pad", "OneHot"), 1)
_SIZING |= dict.fromkeys(("Range", "ConstantOfShape", "Loop"), 0)


class Condition(Kind):
    """What sets a probe's inputs apart from the sample's."""

    STATE = "when {tensor!r} is {state}"
    RANGE = "for values of {listed} from {low:g} to {high:g}"
    ZEROS = "for values of {listed} of 0"
    BOTH = "{values}, {state}"


def probe_inputs(
    values: Values,
    nodes: list[NodeProto],
    *,
    thresholds: list[float],
    bounds: list[int],
    is_half: bool,
    shapes: dict[str, Shape | None],
) -> Iterator[tuple[Message, Values]]:
    """Yield other inputs for the nodes, each with its description. `values` are the sample's.

    Floats are also drawn around each of `thresholds`, and integers around `bounds`. A tensor in `shapes` is
    also made larger, on those axes that its shape leaves open.
    """
    flags = [name for name, value in values.items() if isinstance(value, np.ndarray) and value.dtype == bool]
    floats = [
        name for name, value in values.items() if _is_float_activation(value) and not _sets_sizes(name, nodes)
    ]
    flips: list[tuple[Message, Values]] = []
    for name in flags:
        state = "the other way round" if values[name].size != 1 else "false" if values[name].all() else "true"
        flip, flipped = Condition.STATE(tensor=name, state=state), {name: np.asarray(~values[name])}
        flips.append((flip, flipped))
        yield flip, values | flipped
    for name, value in values.items():
        is_index = is_integer(dtype_of(value)) and not _sets_sizes(name, nodes)
        for number in (bound + step for bound in bounds for step in (-1, 0, 1)) if is_index else ():
            if (filled := np.full(value.shape, number).astype(value.dtype)).size and filled.flat[0] == number:
                yield Condition.STATE(tensor=name, state=number), values | {name: filled}
    rng = np.random.default_rng(0)
    around = (sorted((each * (1 - share), each * (1 + share))) for each in thresholds for share in _AROUND)
    for low, high in (*_RANGES, *(() if is_half else _FLOAT32_RANGES), *around) if floats else ():
        drawn = {
            n: np.asarray(rng.uniform(low, high, values[n].shape)).astype(values[n].dtype) for n in floats
        }
        span = (Condition.RANGE if low < high else Condition.ZEROS)(
            tensors=floats, listed=quoted(floats), low=low, high=high
        )
        yield span, values | drawn
        for flip, flipped in flips:
            yield Condition.BOTH(values=span, state=flip), values | flipped | drawn
    if len(values) == len(floats) == 1 and floats[0] in shapes:
        ((name, value),) = values.items()
        sizes = shapes[name] or (None,) * value.ndim
        are_open = [axis >= 2 and not isinstance(size, int) for axis, size in enumerate(sizes)]
        for extra in (1, 2) if any(are_open) else ():
            grown = np.pad(value, [(0, extra * is_open) for is_open in are_open], "wrap")
            yield Condition.STATE(tensor=name, state=format_shape(grown.shape)), {name: grown}


def enlarged(values: Values, shapes: Mapping[str, Shape | None]) -> Values:
    """Repeat the values along each axis but the batch's that their `shapes` leave open, to one large size."""
    open_axes = {
        name: [axis for axis, size in enumerate(shapes[name] or ()) if axis and not isinstance(size, int)]
        for name, value in values.items()
        if isinstance(value, np.ndarray) and value.size
    }
    affordable = (
        (_MAX_ENLARGED * math.prod(values[name].shape[axis] for axis in axes) / values[name].size)
        ** (1 / len(axes))
        for name, axes in open_axes.items()
        if axes
    )
    size, grown = int(min([_LARGE_SIZE, *affordable])) | 1, dict(values)
    for name, axes in open_axes.items():
        for axis in axes:
            grown[name] = grown[name].take(range(size), axis, mode="wrap")
    return grown


def mask_inputs(values: Values) -> Iterator[tuple[Message, Values]]:
    """Yield inputs that hide some keys, for a layer that turns zeros and ones into an attention mask."""
    for name, value in values.items():
        if np.isin(value, (0, 1)).all():
            mask = (np.arange(1, value.size + 1) % 2).reshape(value.shape).astype(value.dtype)
            yield Condition.STATE(tensor=name, state="1 in places"), values | {name: mask}


def is_strided(nodes: list[NodeProto]) -> bool:
    return any(protos.attribute(node, "strides") for node in nodes)


def thresholds_of(graph: Graph, nodes: list[int], is_kind: Callable[[int], bool] = is_float) -> set[float]:
    """Return the numbers of a kind that the nodes compare with, apart from 0 and a mask's filler."""
    comparing = (
        node for node in protos.nested_nodes(graph.nodes[at] for at in nodes) if node.op_type in _COMPARING
    )
    operands = (graph.array(name) for node in comparing for name in node.input if name)
    numbers = (
        float(each.item())
        for each in operands
        if each is not None and each.size == 1 and is_kind(dtype_of(each))
    )
    return {number for number in numbers if 0 < abs(number) < MIN_FILLER}


def _is_float_activation(value: Value) -> bool:
    """Tell whether any floats may replace a value. Not so for a mask, which a rewrite can rely on."""
    if not is_float(dtype_of(value)) or value.dtype.kind == "c" or not value.size:
        return False
    is_mask = value.min() <= -MIN_FILLER or (value.size > 1 and np.isin(value, (0, 1)).all() and value.any())
    return not is_mask


def _sets_sizes(name: str, nodes: list[NodeProto]) -> bool:
    """Tell whether a tensor's values decide the size of some node's result."""
    reached = {name}
    for node in protos.nested_nodes(nodes):
        if node.op_type in _SIZING and not reached.isdisjoint(node.input[_SIZING[node.op_type] :][:3]):
            return True
        if node.op_type not in SHAPE_OPS and not reached.isdisjoint(protos.reads(node)):
            reached.update(node.output)
    return False
