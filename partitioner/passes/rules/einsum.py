"""Einsum as MatMul, with the Transposes, Reshapes and sums that it needs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from onnx_seam.graph.tensors import Shape
from partitioner.passes.builder import (
    FLOATS,
    GraphBuilder,
    Node,
    Replacements,
    Rule,
    Value,
    attribute,
    require,
)
from partitioner.passes.shapes import merge_axes

_ELLIPSIS = "..."
_Labels = Sequence[str]


class _Operand(NamedTuple):
    """A tensor, and the size of each of its labels in order. Axes of size 1 broadcast, so they have none."""

    value: Value
    shape: Shape
    sizes: dict[str, int | str | None]
    labels: _Labels = ()  # as the equation has them

    def size_of(self, labels: _Labels) -> int | str | None:
        """Return the size of one axis that holds those of the labels that it has."""
        return merge_axes(tuple(self.sizes[label] for label in labels if label in self.sizes))[0]


def _labels(term: str, rank: int) -> list[str]:
    """Name each axis. Those of an ellipsis are numbered from its end, which is how they broadcast."""
    head, ellipsis, tail = term.partition(_ELLIPSIS)
    hidden = range(rank - len(head + tail)) if ellipsis else ()
    labels = [*head, *(f".{number}" for number in reversed(hidden)), *tail]
    require(len(set(labels)) == len(labels) == rank)  # a repeated label takes a diagonal
    return labels


def _parse(builder: GraphBuilder, node: Node) -> tuple[list[list[str]], list[str]]:
    """Return the labels of each operand, and those of the result."""
    left, arrow, right = "".join(attribute(node, "equation").decode().split()).partition("->")
    require(len(terms := left.split(",")) == len(node.inputs))
    inputs = [_labels(term, len(builder.shape(x))) for term, x in zip(terms, node.inputs, strict=True)]
    counts = Counter(label for labels in inputs for label in labels)
    hidden = sum(label.startswith(".") for label in counts)
    if not arrow:
        letters = "".join(sorted(label for label, count in counts.items() if count == 1 and label.isalpha()))
        require(letters in (letters.lower(), letters.upper()))  # runtimes differ on which case sorts first
        right = _ELLIPSIS + letters
    output = _labels(right, len(right.replace(_ELLIPSIS, "")) + hidden)
    require(counts.keys() >= set(output))
    return inputs, output


def _summed(builder: GraphBuilder, x: Value, labels: _Labels, wanted: set[str]) -> _Operand:
    """Read an operand, and sum it over the labels that nothing else has."""
    shape = builder.shape(x)
    axes = [axis for axis, label in enumerate(labels) if label not in wanted and shape[axis] != 1]
    if axes:
        x = builder.add_with_axes("ReduceSum", x, axes, keepdims=0)
    rest = {label: shape[axis] for axis, label in enumerate(labels) if axis not in axes}
    return _Operand(
        x, tuple(rest.values()), {label: size for label, size in rest.items() if size != 1}, labels
    )


def _arranged(builder: GraphBuilder, x: _Operand, groups: Sequence[_Labels]) -> Value:
    """Give an operand one axis for each group of labels. It has size 1 if the operand has none of them."""
    labels = [label for group in groups for label in group if label in x.sizes]
    order, old = [list(x.sizes).index(label) for label in labels], tuple(x.sizes.values())
    new = tuple(map(x.size_of, groups))
    if order == sorted(order) and x.shape == new:
        return x.value
    if builder.stored(x.value) is not None and builder.has_one_reader(x.value):
        array = builder.array(x.value)
        lengths = [[size for size in shape if isinstance(size, int)] for shape in (old, new)]
        return builder.weight(
            lambda: np.reshape(array.reshape(lengths[0]).transpose(order), lengths[1]),
            builder.spec(x.value).dtype,
        )
    if order == sorted(order):
        return builder.reshape(x.value, x.shape, new)
    long = [axis for axis, size in enumerate(x.shape) if size != 1]
    if len(x.shape) == len(new) and len(long) == len(old) == len(new) - new.count(1):
        # No axis holds several labels, so one Transpose will do, which moves those of size 1 too.
        units, moved = iter(sorted(set(range(len(new))) - set(long))), (long[axis] for axis in order)
        return builder.transpose(x.value, [next(units if size == 1 else moved) for size in new])
    value = builder.transpose(x.value if x.shape == old else builder.reshape(x.value, x.shape, old), order)
    moved_shape = tuple(old[axis] for axis in order)
    return value if moved_shape == new else builder.reshape(value, moved_shape, new)


def _broadcast(a: _Operand, b: _Operand, labels: _Labels) -> dict[str, int | str | None]:
    """Return the size of each label in a product. A dynamic size may prove to be 1, and be broadcast."""
    sizes = {}
    for label in (label for label in labels if label in a.sizes or label in b.sizes):
        both = {x.sizes[label] for x in (a, b) if label in x.sizes}
        fixed = [size for size in both if isinstance(size, int)]
        sizes[label] = fixed[0] if fixed else both.pop() if len(both) == 1 else None
    return sizes


def _product(builder: GraphBuilder, a: _Operand, b: _Operand, output: _Labels, merges: bool) -> _Operand:
    """Multiply two operands, and sum over the labels that the output lacks.

    MatMul broadcasts its leading axes, so those stay apart, and may be dynamic. With `merges` they are one.
    """
    first, second = (a.sizes, b.sizes) if merges else (a.labels, b.labels)
    batch = [label for label in output if label in first and label in second]
    kept = [label for label in output if label in a.sizes or label in b.sizes or label in batch]
    inner = [label for label in a.sizes if label not in output]
    for label in (*inner, *(batch if merges else ())):
        require(a.sizes[label] is not None and a.sizes[label] == b.sizes[label])
    if not inner:
        groups: list[_Labels] = [[label] for label in kept]
        value = builder.add("Mul", _arranged(builder, a, groups), _arranged(builder, b, groups))
    else:
        rows, columns = ([label for label in kept if label not in (*other.sizes, *batch)] for other in (b, a))
        if merges:
            shared: list[_Labels] = [batch] if batch else []
            leading = shared
        else:
            # The first operand's other rows count as a batch too, along which the second is broadcast.
            leading = [[label] for label in kept if label in batch or label in rows[:-1]]
            start = next((at for at, (label,) in enumerate(leading) if label in batch), len(leading))
            shared, rows = leading[start:], rows[-1:]
        groups = [*leading, rows, columns]
        left = _arranged(builder, a, [*leading, rows, inner])
        right = _arranged(builder, b, [*shared, inner, columns])
        value = builder.add("MatMul", left, right)
    result = _Operand(value, (), _broadcast(a, b, [label for group in groups for label in group]))
    return result._replace(shape=tuple(map(result.size_of, groups)))


def einsum_as_matmul(builder: GraphBuilder, node: Node, *, swaps: bool, merges: bool) -> Replacements:
    """Replace an Einsum of one operand or two. With `swaps`, the second is on the left of the MatMul."""
    require(len(node.inputs) <= 2 and builder.spec(node.inputs[0]).dtype in FLOATS)
    inputs, output = _parse(builder, node)
    pairs = list(zip(node.inputs, inputs, strict=True))
    long = Counter(
        label
        for x, labels in pairs
        for label, size in zip(labels, builder.shape(x), strict=True)
        if size != 1
    )
    wanted = {*output, *(label for label, count in long.items() if count > 1)}
    result, *others = (_summed(builder, x, labels, wanted) for x, labels in pairs[:: -1 if swaps else 1])
    if others:
        result = _product(builder, result, others[0], output, merges)
    return {node.outputs[0]: _arranged(builder, result, [[label] for label in output])}


RULES = tuple(
    Rule(
        "einsum_as_matmul",
        ("Einsum",),
        partial(einsum_as_matmul, swaps=swaps, merges=merges),
        is_first_step=True,
    )
    for swaps, merges in ((False, False), (False, True), (True, False))
)
