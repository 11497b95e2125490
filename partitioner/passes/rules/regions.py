"""Compute a region of tensors of rank 5 or more in rank 4, op by op, as in an unfold or a video's Conv.

Each tensor keeps the order of its elements, so an op may merge the axes that it treats alike.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial

import numpy as np

from onnx_seam.graph.encoding import inverse
from onnx_seam.graph.ops import DATA_MOVEMENT, VIEWS
from onnx_seam.graph.tensors import Array, Shape
from partitioner.passes.builder import (
    GraphBuilder,
    Node,
    NoMatch,
    Replacements,
    Rule,
    Value,
    attribute,
    is_op,
    known_size,
    operand,
    require,
    transpose_order,
)
from partitioner.passes.rules.permutation import MAX_RANK, Shaped, merged, permute
from partitioner.passes.rules.window import CONVS, GLOBAL_POOLS, POOLS, Axis, read_window, slide
from partitioner.passes.shapes import count_dynamic, permuted, product

_MAX_PIECES = 64  # of one Concat, that stands for a Gather or for copies
_MOVING = DATA_MOVEMENT | {"Pad"}
_EXACT = _MOVING | set("Abs Neg Relu Clip Cast Add Sub Mul Min Max Where ReduceMax ReduceMin MaxPool".split())
_UNARY = """Abs Neg Sqrt Reciprocal Exp Log Erf Sin Cos Tanh Relu LeakyRelu Elu Selu Gelu Mish Sigmoid
    HardSigmoid HardSwish Softplus Clip Cast""".split()  # any other operands are scalars
_BROADCASTING = "Add Sub Mul Div Pow Min Max Sum PRelu Where".split()
_REDUCING = "ReduceMean ReduceSum ReduceMax ReduceMin ReduceL2".split()
_Groups = list[list[int]]


def _groups(shape: Shape, kinds: Sequence[Hashable]) -> _Groups:
    """Group neighbouring axes of one kind, leaving out those of size 1 whose kind is None.

    Where several sizes are dynamic, each stays alone, since a Reshape can then only copy them.
    """
    stays_alone = [count_dynamic(shape) > 1 and not isinstance(size, int) for size in shape]
    axes = (axis for axis, size in enumerate(shape) if size != 1 or kinds[axis] is not None)
    runs = itertools.groupby(axes, lambda axis: (kinds[axis], axis if stays_alone[axis] else None))
    groups = [list(run) for _, run in runs]
    require(len(groups) <= MAX_RANK)
    return groups


def _around(shape: Shape, axis: int) -> tuple[_Groups, int]:
    """Group the axes on either side of one, and say which group that one is."""
    axis %= len(shape)
    groups = _groups(shape, [at == axis or None for at in range(len(shape))])
    return groups, groups.index([axis])


def _with_rank(shape: Shape, rank: int) -> Shape:
    return (1,) * (rank - len(shape)) + shape


def _broadcast_groups(result: Shape, shapes: Sequence[Shape]) -> _Groups:
    """Group the axes along which the same operands are broadcast."""
    columns = list(zip(*shapes, strict=True))
    for size, column in zip(result, columns, strict=True):
        require(column.count(1) == len(column) - 1 or (size is not None and set(column) <= {1, size}))
    kinds = [
        None if size == 1 else tuple(each == 1 for each in column)
        for size, column in zip(result, columns, strict=True)
    ]
    return _groups(result, kinds)


def _even_runs(indices: Array) -> Iterator[range]:
    """Divide indices into runs that rise in even steps."""
    values, start = indices.ravel().tolist(), 0
    while start < len(values):
        end, step = start + 1, max(values[start + 1] - values[start], 1) if start + 1 < len(values) else 1
        while end < len(values) and values[end] - values[end - 1] == step:
            end += 1
        yield range(values[start], values[end - 1] + 1, step)
        start = end


class _RankReducer:
    """Adds the nodes that stand for a region's, and knows what holds each of its tensors."""

    def __init__(self, builder: GraphBuilder, keeps_gathers: bool) -> None:
        self._builder, self._keeps_gathers = builder, keeps_gathers
        self._held: dict[Value, Shaped] = {}
        self.has_gathers = False

    def lower(self, node: Node) -> None:
        if node.op_type == "Split":
            self._held.update(zip(node.outputs, self._split(node), strict=True))
        else:
            require(not any(map(self._builder.is_needed, node.outputs[1:])))
            self._held[node.outputs[0]] = _HANDLERS[node.op_type](self, node)

    def restore(self, ends: Sequence[Value]) -> Replacements:
        """Give the tensors that leave the region their own shapes, each in a new value of its own."""
        builder, restored = self._builder, dict[Value, Value]()
        for end in ends:
            (value, held), shape = self._held[end], builder.shape(end)
            is_taken = value.name in builder.context.values or value in restored.values()
            with builder.auxiliary() if max(len(held), len(shape)) > MAX_RANK else nullcontext():
                restored[end] = builder.reshape(value, held, shape, always=is_taken)
        return restored

    def _holder(self, value: Value) -> Shaped:
        return self._held.get(value) or Shaped(value, self._builder.shape(value))

    def _low(self, value: Value, sizes: Shape) -> Shaped:
        """Return what holds a tensor in a low rank."""
        held = self._holder(value)
        return (
            held
            if len(held.shape) <= MAX_RANK
            else self._read(value, merged(sizes, _groups(sizes, [None] * len(sizes))))
        )

    def _read(self, value: Value, shape: Shape) -> Shaped:
        """Return a tensor in this shape. Any device may reshape one that enters with a high rank."""
        builder, held = self._builder, self._holder(value)
        if builder.stored(held.value) is not None and held.shape != shape:
            array, sizes = builder.array(held.value), list(map(known_size, shape))
            return Shaped(builder.weight(lambda: array.reshape(sizes), builder.spec(held.value).dtype), shape)
        with builder.auxiliary() if len(held.shape) > MAX_RANK else nullcontext():
            return Shaped(held.reshaped(builder, shape), shape)

    def _shapes(self, node: Node) -> tuple[Shape, Shape]:
        return self._builder.shape(node.inputs[0]), self._builder.shape(node.outputs[0])

    def _by_axis(
        self, node: Node, axes: Collection[int], emit: Callable[[Value, int, int, int], Value]
    ) -> Shaped:
        """Change some axes of the first operand. `emit` also gets each axis, its new place and the rank."""
        old, new = self._shapes(node)
        sizes, x = list(_with_rank(old, len(new))), self._holder(node.inputs[0])
        for number, axis in enumerate(axes):
            groups, at = _around(tuple(sizes), axis)
            shape = merged(tuple(sizes), groups)
            value = x.reshaped(self._builder, shape) if number else self._read(node.inputs[0], shape).value
            sizes[axis] = new[axis]
            x = Shaped(emit(value, axis, at, len(groups)), merged(tuple(sizes), groups))
        return x

    def view(self, node: Node) -> Shaped:
        return self._holder(node.inputs[0])

    def transpose(self, node: Node) -> Shaped:
        old, _ = self._shapes(node)
        return permute(self._builder, self._low(node.inputs[0], old), old, transpose_order(node, len(old)))

    def slice(self, node: Node) -> Shaped:
        builder, rank = self._builder, len(self._shapes(node)[0])
        starts, ends = (builder.input_or_attribute(node, *each) for each in ((1, "starts"), (2, "ends")))
        axes = builder.input_or_attribute(node, 3, "axes", range(len(starts)))
        steps = builder.input_or_attribute(node, 4, "steps", [1] * len(starts))
        ranges = {axis % rank: rest for axis, *rest in zip(axes, starts, ends, steps, strict=True)}
        return self._by_axis(node, ranges, lambda x, axis, at, _: builder.slice(x, at, *ranges[axis]))

    def _split(self, node: Node) -> Iterator[Shaped]:
        builder, axis, start = self._builder, attribute(node, "axis", 0), 0
        groups, at = _around(builder.shape(node.inputs[0]), axis)
        x = self._read(node.inputs[0], merged(builder.shape(node.inputs[0]), groups)).value
        for shape in map(builder.shape, node.outputs):
            end = start + known_size(shape[axis])
            yield Shaped(builder.slice(x, at, start, end), merged(shape, groups))
            start = end

    def gather(self, node: Node) -> Shaped:
        builder, (old, _), indices = self._builder, self._shapes(node), self._builder.array(node.inputs[1])
        axis = attribute(node, "axis", 0) % len(old)
        size = known_size(old[axis])
        require(indices.size and -size <= indices.min() and indices.max() < size)
        indices = indices.astype(np.int64) % size
        if np.array_equal(indices.ravel(), np.arange(size)):
            return self.view(node)
        self.has_gathers = True
        groups, at = _around(old, axis)
        x = self._read(node.inputs[0], merged(old, groups)).value
        new = merged((*old[:axis], indices.size, *old[axis + 1 :]), groups)
        if self._keeps_gathers:
            return Shaped(builder.add("Gather", x, builder.constant(indices.ravel()), axis=at), new)
        # An unfold has a run for each window, or for each place in a window.
        by_row, by_column = (
            list(itertools.islice(_even_runs(each), _MAX_PIECES + 1)) for each in (indices, indices.T)
        )
        is_by_column = indices.ndim == 2 and len(by_column) < len(by_row)
        require(len(runs := by_column if is_by_column else by_row) <= _MAX_PIECES)
        joined = Shaped(
            builder.concat([builder.slice(x, at, run.start, run.stop, run.step) for run in runs], at), new
        )
        if not is_by_column:
            return joined
        sizes = (*new[:at], *indices.T.shape, *new[at + 1 :])
        return permute(builder, joined, sizes, [*range(at), at + 1, at, *range(at + 2, len(sizes))])

    def concat(self, node: Node) -> Shaped:
        builder, (_, new), axis = self._builder, self._shapes(node), attribute(node, "axis")
        groups, at = _around(new, axis)
        pieces = [self._read(x, merged(builder.shape(x), groups)).value for x in node.inputs]
        return Shaped(builder.concat(pieces, at), merged(new, groups))

    def repeat(self, node: Node) -> Shaped:
        """Lower an Expand or a Tile."""
        old, new = self._shapes(node)
        require(None not in new)
        pairs = enumerate(zip(_with_rank(old, len(new)), new, strict=True))
        counts = {
            axis: known_size(after) // known_size(before)
            for axis, (before, after) in pairs
            if before != after
        }
        require(max(counts.values(), default=1) <= _MAX_PIECES)
        return self._by_axis(
            node, counts, lambda x, axis, at, _: self._builder.concat([x] * counts[axis], at)
        )

    def pad(self, node: Node) -> Shaped:
        builder, rank = self._builder, len(self._shapes(node)[0])
        pads = builder.input_or_attribute(node, 1, "pads")
        axes = builder.input_or_attribute(node, 3, "axes", range(rank))
        margins = {
            axis % rank: pads[at :: len(axes)] for at, axis in enumerate(axes) if any(pads[at :: len(axes)])
        }

        def emit(x: Value, axis: int, at: int, rank: int) -> Value:
            own = [pad if place == at else 0 for pad in margins[axis] for place in range(rank)]
            if operand(node, 1) is None:
                return builder.add_like(node, [x], pads=own)
            return builder.add_like(node, [x, builder.constant(own), *node.inputs[2:3]])

        return self._by_axis(node, margins, emit)

    def unary(self, node: Node) -> Shaped:
        x = self._low(node.inputs[0], self._shapes(node)[0])
        return Shaped(self._builder.add_like(node, [x.value, *node.inputs[1:]]), x.shape)

    def broadcasting(self, node: Node) -> Shaped:
        """Lower an elementwise op, or a MatMul, which broadcasts all but the last two axes."""
        builder, (_, new), own = self._builder, self._shapes(node), 2 * is_op(node, "MatMul")
        require(all(len(builder.shape(x)) >= own for x in node.inputs))
        shapes, count = [_with_rank(builder.shape(x), len(new)) for x in node.inputs], len(new) - own
        groups = _broadcast_groups(new[:count], [shape[:count] for shape in shapes])
        groups += [[axis] for axis in range(count, len(new))]
        require(len(groups) <= MAX_RANK)
        inputs = [
            self._read(x, merged(shape, groups) if len(builder.shape(x)) > own else builder.shape(x)).value
            for x, shape in zip(node.inputs, shapes, strict=True)
        ]
        return Shaped(builder.add_like(node, inputs), merged(new, groups))

    def reduce(self, node: Node) -> Shaped:
        builder, (old, _) = self._builder, self._shapes(node)
        require(axes := {axis % len(old) for axis in builder.input_or_attribute(node, 1, "axes", ())})
        groups = _groups(old, [axis in axes or None for axis in range(len(old))])
        x = self._read(node.inputs[0], merged(old, groups))
        reduced = [at for at, group in enumerate(groups) if group[0] in axes]
        shape = tuple(1 if at in reduced else size for at, size in enumerate(x.shape))
        return Shaped(builder.add_with_axes(node.op_type, x.value, reduced), shape)

    def softmax(self, node: Node) -> Shaped:
        old, _ = self._shapes(node)
        groups, at = _around(old, self._builder.softmax_axis(node))
        x = self._read(node.inputs[0], merged(old, groups))
        return Shaped(self._builder.softmax(x.value, at, len(groups), node.op_type), x.shape)

    def by_channel(self, node: Node) -> Shaped:
        """Lower an op that treats all the spatial axes alike."""
        groups = [[0], [1], [2], list(range(3, len(self._shapes(node)[0])))]
        old, new = (merged(shape, groups) for shape in self._shapes(node))
        require(attribute(node, "spatial", 1))
        return Shaped(
            self._builder.add_like(node, [self._read(node.inputs[0], old).value, *node.inputs[1:]]), new
        )

    def window(self, node: Node) -> Shaped:
        """Lower a Conv or a pool over three axes, if along one its windows do not overlap.

        The positions along that axis go into the batch, and the taps of a Conv into the channels.
        """
        builder, (old, new), window = self._builder, self._shapes(node), read_window(self._builder, node)
        require(len(window) == 3)
        for at, axis in enumerate(window):
            count, taps = new[2 + at], axis.kernel
            is_whole = axis.dilation == 1 and not axis.is_padded and (taps == axis.stride or count == 1)
            is_fitting = is_whole and is_op(node, "Conv") and old[2 + at] == product((count, taps))
            if axis == Axis() or (is_fitting and isinstance(count, int)):
                break
        else:
            raise NoMatch
        del window[at]
        sizes = (*old[:2], *old[2 : 2 + at], count, taps, *old[3 + at :])
        others = [each for each in range(3) if each != at]
        rest = [2 + each + (each > at) for each in others]
        batch = old[0] if count == 1 else product((old[0], count))
        x = permute(builder, self._low(node.inputs[0], old), sizes, [0, 2 + at, 1, 3 + at, *rest])
        inputs = [
            x.reshaped(builder, (batch, product((old[1], taps)), *permuted(sizes, rest))),
            *node.inputs[1:],
        ]
        if is_op(node, *CONVS):
            kernel = np.moveaxis(builder.array(node.inputs[1]), 2 + at, 2)
            inputs[1] = builder.weight(
                lambda: kernel.reshape(len(kernel), -1, *kernel.shape[3:]), builder.spec(node.inputs[0]).dtype
            )
        order = [0, 2 + at, 1, *(2 + each for each in others)]
        result = Shaped(slide(builder, node, inputs, window), (batch, *permuted(new, order[2:])))
        return permute(builder, result, permuted(new, order), inverse(tuple(order)))


_HANDLERS: dict[str, Callable[[_RankReducer, Node], Shaped]] = {
    **dict.fromkeys(VIEWS, _RankReducer.view),
    "Transpose": _RankReducer.transpose,
    "Slice": _RankReducer.slice,
    "Gather": _RankReducer.gather,
    "Concat": _RankReducer.concat,
    "Pad": _RankReducer.pad,
    **dict.fromkeys(("Expand", "Tile"), _RankReducer.repeat),
    **dict.fromkeys(_UNARY, _RankReducer.unary),
    **dict.fromkeys((*_BROADCASTING, "MatMul"), _RankReducer.broadcasting),
    **dict.fromkeys(_REDUCING, _RankReducer.reduce),
    **dict.fromkeys(("Softmax", "LogSoftmax"), _RankReducer.softmax),
    **dict.fromkeys(("BatchNormalization", "InstanceNormalization", *GLOBAL_POOLS), _RankReducer.by_channel),
    **dict.fromkeys((*CONVS, *POOLS), _RankReducer.window),
}
_OPS = (*_HANDLERS, "Split")


def _is_high(builder: GraphBuilder, value: Value | None) -> bool:
    return (
        value is not None
        and bool(value.name)
        and builder.stored(value) is None
        and len(builder.spec(value).shape or ()) > MAX_RANK
    )


def _region(builder: GraphBuilder, first: Node, op_types: Collection[str]) -> list[Node]:
    """Return, in order, the nodes of these ops that high-rank tensors join to `first`, if it is first."""
    producer = builder.context.typed.graph.producer

    def position(node: Node) -> int:
        return producer[node.outputs[0].name]

    found, seen = [first], {first}
    for node in found:
        for value in filter(partial(_is_high, builder), (*node.inputs, *node.outputs)):
            for other in (value.producer(), *value.consumers()):
                if is_op(other, *op_types) and other not in seen:
                    require(position(other) > position(first))
                    found.append(other)
                    seen.add(other)
    return sorted(found, key=position)


def lower_region(
    builder: GraphBuilder, node: Node, *, op_types: Collection[str], keeps_gathers: bool
) -> Replacements:
    """Replace the region that starts at a node. A Gather becomes Slices, unless it `keeps_gathers`."""
    require(any(_is_high(builder, value) for value in (*node.inputs, *node.outputs)))
    region, reducer = _region(builder, node, op_types), _RankReducer(builder, keeps_gathers)
    for member in region:
        reducer.lower(member)
    require(builder.has_work() and (reducer.has_gathers or not keeps_gathers))
    rounded = [member.outputs[0].name for member in region if member.op_type not in _EXACT]
    require(not any(name in builder.context.jumps for name in rounded))  # the jump may be inside the region
    builder.is_exact = not rounded
    inside = set(region)
    made = (value for member in region for value in member.outputs if value.name)
    kept = builder.context.kept
    return reducer.restore([v for v in made if v.name in kept or not inside.issuperset(v.consumers())])


RULES = tuple(
    Rule("merge_axes", tuple(ops), partial(lower_region, op_types=ops, keeps_gathers=keeps_gathers))
    for ops in (_OPS, sorted(_MOVING))
    for keeps_gathers in (False, True)
)
