"""LayerNormalization and RMSNormalization: from their pieces, into them, and the second as the first."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from partitioner.metrics.closeness import HALF_TYPES
from partitioner.model.tensors import Array
from partitioner.rewrite.drafting import (
    Draft,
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
)
from partitioner.rewrite.rules.algebra import (
    ONE,
    Polynomial,
    downstream,
    equals,
    expand,
    expansions,
    is_near,
    one_pass_variance,
    term,
    times,
    uniform,
    upstream,
)
from partitioner.rewrite.rules.means import Averaging, Mean, by_pooling, by_reducing

_ROOTS = ("Sqrt", "Pow")
_RMS_OPS = ("RMSNormalization", "SimplifiedLayerNormalization")  # the second is onnxruntime's
_FUSED_TYPES = (TensorProto.FLOAT, *HALF_TYPES)  # the ops work in float32, which would spoil float64


class _Norm(NamedTuple):
    """The scale and the bias are shaped for x with its normalised axes last."""

    x: Value
    axes: tuple[int, ...]
    is_centred: bool
    epsilon: float
    scale: Value
    bias: Value | None
    result: Value


def _from_op(draft: Draft, node: Node) -> _Norm:
    x, rank = node.inputs[0], len(draft.shape(node.inputs[0]))
    require(rank and draft.spec(x).dtype == draft.spec(node.inputs[1]).dtype)
    axes = tuple(range(attribute(node, "axis", -1) % rank, rank))
    is_centred, epsilon = node.op_type == "LayerNormalization", attribute(node, "epsilon", 1e-5)
    return _Norm(x, axes, is_centred, epsilon, node.inputs[1], operand(node, 2), node.outputs[0])


def _from_pieces(draft: Draft, node: Node, *, is_centred: bool) -> _Norm:
    """Start at the root of the variance. Go back to find x, and forward to find the result."""
    require(node.op_type == "Sqrt" or abs(draft.number(node.inputs[1])) == 0.5)
    variance, dtype = node.inputs[0], draft.spec(node.inputs[0]).dtype
    require(dtype in _FUSED_TYPES)
    found = expand(draft, variance, ())
    epsilon = uniform(found.pop(ONE, np.zeros(())))
    require(epsilon >= 0 and is_near(float(np.float32(epsilon)), epsilon, TensorProto.FLOAT))  # an attribute
    is_one_pass = is_centred and len(found) == 2
    mean = (
        one_pass_variance(draft, found) if is_one_pass else _behind_squares(draft, found, dtype, is_centred)
    )
    require(mean.keeps_axes)
    result, scale, bias = _furthest_result(draft, mean, variance, is_centred)
    shift = None if bias is None else draft.constant(bias, dtype)
    return _Norm(mean.x, mean.axes, is_centred, epsilon, draft.constant(scale, dtype), shift, result)


def _behind_squares(draft: Draft, variance: Polynomial, dtype: int, is_centred: bool) -> Mean:
    """Match mean((x - mean(x))²), or mean(x²), and return the mean of x."""
    means = [factor for key in variance for factor, _ in key if isinstance(factor, Mean)]
    require(means and equals(variance, {term(means[0]): 1}, dtype))
    squares = means[0]
    for x in upstream(draft, squares.x):
        mean = squares._replace(x=x)
        wanted = {term(x, x): 1.0} | ({term(x, mean): -2.0, term(mean, mean): 1.0} if is_centred else {})
        is_found = any(equals(found, wanted, dtype) for _, found in expansions(draft, [squares.x], [x]))
        if is_found and draft.spec(x) == draft.spec(squares.x):
            return mean
    raise NoMatch


def _furthest_result(
    draft: Draft, mean: Mean, variance: Value, is_centred: bool
) -> tuple[Value, Array, Array | None]:
    """Take in the Mul and the Add that follow, as long as nothing else reads what lies between."""
    x, inverse = mean.x, frozenset([(variance, -0.5)])
    scaled, centring = times(term(x), inverse), times(term(mean), inverse)
    wanted = {scaled, centring} if is_centred else {scaled}
    best: tuple[Value, Array, Array | None] | None = None
    for value, found in expansions(draft, downstream(variance), [x], variance):
        if best is not None and not (draft.is_private(best[0]) and best[0] in value.producer().inputs):
            continue
        bias = found.pop(ONE, None) if is_centred else None
        if found.keys() != wanted or draft.spec(value) != draft.spec(x):
            continue
        if is_centred and np.any(found[centring] + found[scaled]):
            continue
        scale = _over_axes(draft, mean, found[scaled])
        shift = None if bias is None else _over_axes(draft, mean, bias)
        if scale is not None and (bias is None or shift is not None):
            best = value, scale, shift
    if best is None:
        raise NoMatch
    return best


def _over_axes(draft: Draft, mean: Mean, coefficient: Array) -> Array | None:
    """Give a coefficient the shape of the normalised axes, unless it varies along another."""
    shape = draft.shape(mean.x)
    whole = [size if axis in mean.axes and isinstance(size, int) else 1 for axis, size in enumerate(shape)]
    try:
        return np.broadcast_to(coefficient, whole).reshape([whole[axis] for axis in mean.axes])
    except ValueError:
        return None


def _with_axes_last(draft: Draft, norm: _Norm, normalise: Callable[[Value], Value]) -> Replacements:
    others = [axis for axis in range(len(draft.shape(norm.x))) if axis not in norm.axes]
    order = [*others, *norm.axes]
    result = normalise(draft.transpose(norm.x, order))
    return {norm.result: draft.transpose(result, [order.index(axis) for axis in sorted(order)])}


def fuse(draft: Draft, node: Node, *, is_centred: bool) -> Replacements:
    norm = (
        _from_op(draft, node) if is_op(node, *_RMS_OPS) else _from_pieces(draft, node, is_centred=is_centred)
    )
    op_type = "LayerNormalization" if is_centred else "RMSNormalization"
    weights = [norm.scale] if norm.bias is None else [norm.scale, norm.bias]
    settings = {"axis": -len(norm.axes), "epsilon": float(norm.epsilon)}
    return _with_axes_last(draft, norm, lambda x: draft.add(op_type, x, *weights, **settings))


def rms_as_layer_norm(draft: Draft, node: Node) -> Replacements:
    """x beside -x has a mean of 0, and the mean square of x as its variance."""
    norm = _from_op(draft, node) if is_op(node, *_RMS_OPS) else _from_pieces(draft, node, is_centred=False)
    dtype, sizes = draft.spec(norm.x).dtype, [known_size(draft.shape(norm.x)[axis]) for axis in norm.axes]
    width, last = sizes[-1], len(draft.shape(norm.x)) - 1
    require(dtype in _FUSED_TYPES)

    def normalise(x: Value) -> Value:
        both = draft.add("Concat", x, draft.add("Mul", x, draft.constant(-1, dtype)), axis=last)
        ones = draft.constant(np.ones([*sizes[:-1], 2 * width]), dtype)
        normal = draft.add("LayerNormalization", both, ones, axis=-len(sizes), epsilon=float(norm.epsilon))
        return draft.add("Mul", draft.slice(normal, last, 0, width), norm.scale)

    return _with_axes_last(draft, norm, normalise)


def decompose(averaging: Averaging, division: str, draft: Draft, node: Node) -> Replacements:
    norm = _from_op(draft, node)
    x, shape, dtype = norm.x, draft.shape(norm.x), draft.spec(norm.x).dtype
    is_widened = dtype in HALF_TYPES  # as the op does inside, since the squares would overflow
    if is_widened:
        x = draft.add("Cast", x, to=TensorProto.FLOAT)
    number = partial(draft.constant, dtype=TensorProto.FLOAT if is_widened else dtype)
    if norm.is_centred:
        x = draft.add("Sub", x, averaging(draft, Mean(x, norm.axes), shape))
    mean_square = averaging(draft, Mean(draft.add("Mul", x, x), norm.axes), shape)
    variance = draft.add("Add", mean_square, number(norm.epsilon))
    if division == "Div":
        x = draft.add("Div", x, draft.add("Sqrt", variance))
    elif division == "Reciprocal":
        x = draft.add("Mul", x, draft.add("Reciprocal", draft.add("Sqrt", variance)))
    else:
        x = draft.add("Mul", x, draft.add("Pow", variance, number(-0.5)))
    x = draft.add("Mul", draft.add("Cast", x, to=dtype) if is_widened else x, norm.scale)
    return {norm.result: x if norm.bias is None else draft.add("Add", x, norm.bias)}


_FORMS = list(itertools.product((by_reducing, by_pooling), ("Div", "Reciprocal", "Pow")))
RULES = (
    Rule("fuse_layer_norm", _ROOTS, partial(fuse, is_centred=True)),
    Rule("fuse_rms_norm", (*_ROOTS, "SimplifiedLayerNormalization"), partial(fuse, is_centred=False)),
    *(Rule("decompose_layer_norm", ("LayerNormalization",), partial(decompose, *form)) for form in _FORMS),
    *(Rule("decompose_rms_norm", _RMS_OPS, partial(decompose, *form)) for form in _FORMS),
    Rule("rms_norm_as_layer_norm", (*_ROOTS, *_RMS_OPS), rms_as_layer_norm),
)
