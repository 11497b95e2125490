"""Replace chains of views of rank 5 or more by ones of rank 4, as where Q, K and V are split."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from onnx_seam.graph.ops import RESHAPES
from onnx_seam.graph.tensors import Shape
from partitioner.passes.builder import (
    GraphBuilder,
    Node,
    Replacements,
    Rule,
    Value,
    attribute,
    is_op,
    known_size,
    require,
    transpose_order,
)
from partitioner.passes.rules.permutation import MAX_RANK, Shaped, permute
from partitioner.passes.shapes import merge_axes, product


class _View(NamedTuple):
    """A tensor, as the axes of the chain's first shape. An axis of size 1 is None, and may come and go."""

    axes: tuple[int | None, ...]
    pick: tuple[int, int] | None = None  # an axis, and the one index that is taken from it


def lower_rank(builder: GraphBuilder, node: Node) -> Replacements:
    """Replace the views that follow a reshape to a high rank, up to where the rank is low again."""
    x, first = node.inputs[0], node.outputs[0]
    sizes = builder.shape(first)
    require(len(builder.shape(x)) <= MAX_RANK < len(sizes))
    whole = _View(tuple(None if size == 1 else axis for axis, size in enumerate(sizes)))
    return {
        end: _emit_view(builder, x, sizes, view, builder.shape(end))
        for end, view in _low_rank_ends(builder, first, whole)
    }


def _low_rank_ends(builder: GraphBuilder, value: Value, view: _View) -> Iterator[tuple[Value, _View]]:
    """Follow every reader of a tensor until the rank is low again."""
    if len(builder.shape(value)) <= MAX_RANK:
        yield value, view
        return
    require(value.name not in builder.context.kept)
    for node in value.consumers():
        require(node.inputs[0] is value and not node.domain)
        if not is_op(node, "Shape"):  # which needs no values, and which fixed sizes fold away
            for position, made in enumerate(node.outputs):
                if builder.is_needed(made):
                    yield from _low_rank_ends(builder, made, _next_view(builder, node, position, view))


def _next_view(builder: GraphBuilder, node: Node, position: int, view: _View) -> _View:
    """Return the view that a node makes of `view`, at its output of this position."""
    old, new = builder.shape(node.inputs[0]), builder.shape(node.outputs[position])
    if node.op_type == "Transpose":
        order = transpose_order(node, len(old))
        return view._replace(axes=tuple(view.axes[axis] for axis in order))
    if node.op_type in RESHAPES:
        if len(new) <= MAX_RANK:
            return view
        long = [size for size in old if size != 1]
        require(None not in long and long == [size for size in new if size != 1])
        remaining = (axis for axis in view.axes if axis is not None)
        return view._replace(axes=tuple(None if size == 1 else next(remaining) for size in new))
    node_axis, index = _picked_index(builder, node, position)
    node_axis, axis, size = node_axis % len(old), view.axes[node_axis], known_size(old[node_axis])
    require(axis is not None and view.pick is None and -size <= index < size)
    is_kept = len(new) == len(old)
    require(not is_kept or new[node_axis] == 1)
    axes = (*view.axes[:node_axis], *[None] * is_kept, *view.axes[node_axis + 1 :])
    return _View(axes, (axis or 0, index % size))


def _picked_index(builder: GraphBuilder, node: Node, position: int) -> tuple[int, int]:
    """Return the axis that a node takes one index from, and that index."""
    if node.op_type == "Gather":
        require(len(builder.shape(node.inputs[1])) <= 1)
        return attribute(node, "axis", 0), int(builder.number(node.inputs[1]))
    if node.op_type == "Split":
        axis = attribute(node, "axis", 0)
        require(all(builder.shape(made)[axis] == 1 for made in node.outputs))
        return axis, position
    require(node.op_type == "Slice")
    starts = builder.input_or_attribute(node, 1, "starts")
    axes = builder.input_or_attribute(node, 3, "axes", [0])
    require(len(starts) == 1)
    return axes[0], starts[0]


def _emit_view(builder: GraphBuilder, x: Value, sizes: Shape, view: _View, wanted: Shape) -> Value:
    """Compute a view of `x` with Slice, Transpose and Reshape, none of which has a high rank."""
    shape = builder.shape(x)
    if view.pick is not None:
        axis, index = view.pick
        width = known_size(product(sizes[axis + 1 :]))
        outer = sizes[:axis] if axis < MAX_RANK else merge_axes(sizes[:axis])
        rows = builder.reshape(x, shape, (*outer, product(sizes[axis:])))
        x, shape = builder.slice(rows, len(outer), index * width, (index + 1) * width), (*outer, width)
    order = [axis for axis in view.axes if axis is not None]
    return permute(builder, Shaped(x, shape), sizes, order).reshaped(builder, wanted)


def _repeat_pattern(op: Any, spread: Any) -> Any:
    return op.Reshape(
        op.Expand(spread, _allow_other_inputs=True, _outputs=["wide"]), _allow_other_inputs=True
    )


def repeat_as_concat(builder: GraphBuilder, node: Node) -> Replacements:
    """Replace the repetition of heads by a Concat of copies.

    Grouped attention repeats each head with Unsqueeze, Expand and Reshape.
    """
    found = builder.match(_repeat_pattern, node, after="Expand")
    require(is_op(found["spread"].producer(), *RESHAPES))
    x = found["spread"].producer().inputs[0]
    shape, spread, wide = (builder.shape(value) for value in (x, found["spread"], found["wide"]))
    require(None not in wide and len(spread) == len(wide))
    grown = [axis for axis, size in enumerate(wide) if size != spread[axis]]
    require(len(grown) == 1)
    axis, count = grown[0], known_size(wide[grown[0]])
    require(axis < len(shape) and spread == (*shape[:axis], 1, *shape[axis:]))
    joined = builder.add("Concat", *[x] * count, axis=axis)
    longer = (*shape[:axis], product(wide[axis : axis + 2]), *shape[axis + 1 :])
    return {node.outputs[0]: builder.reshape(joined, longer, builder.shape(node.outputs[0]))}


RULES = (
    Rule("lower_rank", ("Reshape", "Unsqueeze"), lower_rank, is_exact=True),
    Rule("repeat_as_concat", ("Reshape",), repeat_as_concat, is_exact=True),
)
