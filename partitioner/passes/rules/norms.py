"""Fuse and decompose layer, RMS and instance norms, and compute the others with LayerNormalization."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from onnx_seam.graph.encoding import inverse
from onnx_seam.graph.tensors import HALF_TYPES, Array
from partitioner.passes.builder import (
    GraphBuilder,
    Node,
    NoMatch,
    Replacements,
    Rule,
    Value,
    attribute,
    contrib,
    known_size,
    operand,
    require,
)
from partitioner.passes.rules.activations import UNFUSE
from partitioner.passes.rules.algebra import (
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
from partitioner.passes.rules.means import EmitMean, Mean, emit_pool, emit_product, emit_reduce_mean
from partitioner.passes.shapes import product

_ROOTS = ("Sqrt", "Pow")
_SKIP_LAYER_NORM, _SKIP_RMS_NORM = contrib("SkipLayerNormalization", "SkipSimplifiedLayerNormalization")
_RMS_OPS = ("RMSNormalization", "SimplifiedLayerNormalization", _SKIP_RMS_NORM)  # the first is the standard's
_FUSED_TYPES = (TensorProto.FLOAT, *HALF_TYPES)  # the ops work in float32, which would spoil float64


class _Norm(NamedTuple):
    """A layer norm or, if it is not centred, an RMS norm, whichever nodes compute it.

    The scale and the bias are shaped for x with its normalised axes last.
    """

    x: Value
    axes: tuple[int, ...]
    is_centered: bool
    epsilon: float
    scale: Value
    bias: Value | None
    result: Value
    total: Value | None = None  # an output that holds x, in an op that adds a skip connection first

    def replaced_by(self, new: Value) -> Replacements:
        return {self.result: new} if self.total is None else {self.result: new, self.total: self.x}


def _read_norm_op(builder: GraphBuilder, node: Node) -> _Norm:
    """Read a norm that is one node."""
    x, rank = node.inputs[0], len(builder.shape(node.inputs[0]))
    require(
        rank
        and all(builder.spec(x).dtype == builder.spec(each).dtype for each in node.inputs if each is not None)
    )
    if node.domain:
        return _read_skip_norm(builder, node)
    if node.op_type == "InstanceNormalization":
        scale, bias = (
            builder.constant(builder.array(each).reshape(-1, *[1] * (rank - 2)), builder.spec(x).dtype)
            for each in node.inputs[1:]
        )
        return _Norm(
            x, tuple(range(2, rank)), True, attribute(node, "epsilon", 1e-5), scale, bias, node.outputs[0]
        )
    axes = tuple(range(attribute(node, "axis", -1) % rank, rank))
    is_centered, epsilon = node.op_type == "LayerNormalization", attribute(node, "epsilon", 1e-5)
    return _Norm(x, axes, is_centered, epsilon, node.inputs[1], operand(node, 2), node.outputs[0])


def _read_skip_norm(builder: GraphBuilder, node: Node) -> _Norm:
    """Read one of onnxruntime's norms of a sum, and add the nodes of that sum."""
    (x, skip, scale), is_centered = node.inputs[:3], node.op_type == "SkipLayerNormalization"
    shift, bias = (operand(node, 3), operand(node, 4)) if is_centered else (None, operand(node, 3))
    summed, axes = builder.shaped_like(builder.total(x, skip, bias), x), (len(builder.shape(x)) - 1,)
    total = next(filter(builder.is_needed, node.outputs[3:]), None)
    epsilon = attribute(node, "epsilon", 1e-12)
    return _Norm(summed, axes, is_centered, epsilon, scale, shift, node.outputs[0], total)


def _match_norm(builder: GraphBuilder, node: Node, *, is_centered: bool) -> _Norm:
    """Match a norm that is one op, or is written out in simple ops.

    Start at the root of the variance. Go back to find x, and forward to find the result.
    """
    if node.op_type not in _ROOTS:
        return _read_norm_op(builder, node)
    require(node.op_type == "Sqrt" or abs(builder.number(node.inputs[1])) == 0.5)
    variance, dtype = node.inputs[0], builder.spec(node.inputs[0]).dtype
    require(dtype in _FUSED_TYPES)
    found = expand(builder, variance, ())
    epsilon = uniform(found.pop(ONE, np.zeros(())))
    require(epsilon >= 0 and is_near(float(np.float32(epsilon)), epsilon, TensorProto.FLOAT))  # an attribute
    is_one_pass = is_centered and len(found) == 2
    mean = (
        one_pass_variance(builder, found)
        if is_one_pass
        else _match_mean_square(builder, found, dtype, is_centered)
    )
    require(mean.keeps_axes)
    result, scale, bias = _furthest_result(builder, mean, variance, is_centered)
    shift = None if bias is None else builder.constant(bias, dtype)
    return _Norm(mean.x, mean.axes, is_centered, epsilon, builder.constant(scale, dtype), shift, result)


def _match_mean_square(builder: GraphBuilder, variance: Polynomial, dtype: int, is_centered: bool) -> Mean:
    """Match mean((x - mean(x))²), or mean(x²), and return the mean of x."""
    means = [factor for key in variance for factor, _ in key if isinstance(factor, Mean)]
    require(means and equals(variance, {term(means[0]): 1}, dtype))
    squares = means[0]
    for x in upstream(builder, squares.x):
        mean = squares._replace(x=x)
        wanted = {term(x, x): 1.0} | ({term(x, mean): -2.0, term(mean, mean): 1.0} if is_centered else {})
        is_found = any(equals(found, wanted, dtype) for _, found in expansions(builder, [squares.x], [x]))
        if is_found and builder.spec(x) == builder.spec(squares.x):
            return mean
    raise NoMatch


def _furthest_result(
    builder: GraphBuilder, mean: Mean, variance: Value, is_centered: bool
) -> tuple[Value, Array, Array | None]:
    """Find the last value that is still the norm, and return it with its scale and bias.

    Take in the Mul and the Add that follow, as long as nothing else reads what lies between.
    """
    x, root = mean.x, frozenset([(variance, -0.5)])
    scaled, centering = times(term(x), root), times(term(mean), root)
    wanted = {scaled, centering} if is_centered else {scaled}
    best: tuple[Value, Array, Array | None] | None = None
    for value, found in expansions(builder, downstream(variance), [x], variance):
        if best is not None and not (builder.has_one_reader(best[0]) and best[0] in value.producer().inputs):
            continue
        bias = found.pop(ONE, None) if is_centered else None
        if found.keys() != wanted or builder.spec(value) != builder.spec(x):
            continue
        if is_centered and np.any(found[centering] + found[scaled]):
            continue
        scale = _broadcast_to_axes(builder, mean, found[scaled])
        shift = None if bias is None else _broadcast_to_axes(builder, mean, bias)
        if scale is not None and (bias is None or shift is not None):
            best = value, scale, shift
    if best is None:
        raise NoMatch
    return best


def _broadcast_to_axes(builder: GraphBuilder, mean: Mean, coefficient: Array) -> Array | None:
    """Give a coefficient the shape of the normalised axes, unless it varies along another."""
    shape = builder.shape(mean.x)
    whole = [size if axis in mean.axes and isinstance(size, int) else 1 for axis, size in enumerate(shape)]
    try:
        return np.broadcast_to(coefficient, whole).reshape([whole[axis] for axis in mean.axes])
    except ValueError:
        return None


def _with_axes_last(builder: GraphBuilder, norm: _Norm, normalize: Callable[[Value], Value]) -> Replacements:
    """Replace the norm by `normalize`, between transposes that put its axes last and back."""
    others = [axis for axis in range(len(builder.shape(norm.x))) if axis not in norm.axes]
    order = [*others, *norm.axes]
    result = normalize(builder.transpose(norm.x, order))
    return norm.replaced_by(builder.transpose(result, inverse(tuple(order))))


def _may_be_empty(builder: GraphBuilder, norm: _Norm) -> bool:
    """Tell whether the norm may be of no values, which a ReduceMean allows and a LayerNormalization does not.

    A size that a later op broadcasts to a fixed one, as a gain does, is not 0.
    """
    shape = builder.shape(norm.x)
    later = [builder.spec(value).shape or () for value in downstream(norm.result, broadcasts=False)]
    fixed = {
        axis
        for each in later
        if len(each) == len(shape)
        for axis in norm.axes
        if product(each[axis : axis + 1])
    }
    return builder.may_be_empty(norm.x, shape, set(norm.axes) - fixed)


def fuse_norm(builder: GraphBuilder, node: Node, *, is_centered: bool) -> Replacements:
    """Replace a norm by one LayerNormalization or RMSNormalization."""
    norm = _match_norm(builder, node, is_centered=is_centered)
    require(node.op_type not in _ROOTS or not _may_be_empty(builder, norm))
    op_type = "LayerNormalization" if is_centered else "RMSNormalization"
    weights = [norm.scale] if norm.bias is None else [norm.scale, norm.bias]
    settings = {"axis": -len(norm.axes), "epsilon": float(norm.epsilon)}
    return _with_axes_last(builder, norm, lambda x: builder.add(op_type, x, *weights, **settings))


def rms_as_layer_norm(builder: GraphBuilder, node: Node) -> Replacements:
    """Compute an RMS norm with a LayerNormalization.

    x beside -x has a mean of 0, and the mean square of x as its variance.
    """
    norm = _match_norm(builder, node, is_centered=False)
    dtype, sizes = builder.spec(norm.x).dtype, [known_size(builder.shape(norm.x)[axis]) for axis in norm.axes]
    width, last = sizes[-1], len(builder.shape(norm.x)) - 1
    require(dtype in _FUSED_TYPES)

    def normalize(x: Value) -> Value:
        both = builder.add("Concat", x, builder.add("Mul", x, builder.constant(-1, dtype)), axis=last)
        ones = builder.constant(np.ones([*sizes[:-1], 2 * width]), dtype)
        normal = builder.add("LayerNormalization", both, ones, axis=-len(sizes), epsilon=float(norm.epsilon))
        return builder.add("Mul", builder.slice(normal, last, 0, width), norm.scale)

    return _with_axes_last(builder, norm, normalize)


def instance_norm_as_layer_norm(builder: GraphBuilder, node: Node) -> Replacements:
    """Replace an InstanceNormalization by a LayerNormalization, and then each channel's scale and bias."""
    norm = _read_norm_op(builder, node)
    dtype = builder.spec(norm.x).dtype
    require(dtype in _FUSED_TYPES)  # onnxruntime can run neither op over an empty axis
    ones = builder.constant(_broadcast_to_axes(builder, Mean(norm.x, norm.axes), np.ones(())), dtype)
    normal = builder.add(
        "LayerNormalization", norm.x, ones, axis=-len(norm.axes), epsilon=float(norm.epsilon)
    )
    return norm.replaced_by(builder.total(builder.add("Mul", normal, norm.scale), norm.bias))


def decompose_norm(emit_mean: EmitMean, division: str, builder: GraphBuilder, node: Node) -> Replacements:
    """Replace a norm op by simple ops. `division` is the op that divides: Div, Reciprocal or Pow."""
    norm = _read_norm_op(builder, node)
    x, shape, dtype = norm.x, builder.shape(norm.x), builder.spec(norm.x).dtype
    is_widened = dtype in HALF_TYPES  # as the op does inside, since the squares would overflow
    if is_widened:
        x = builder.add("Cast", x, to=TensorProto.FLOAT)
    inner_dtype = TensorProto.FLOAT if is_widened else dtype
    number = partial(builder.constant, dtype=inner_dtype)

    def mean_of(value: Value) -> Value:
        return emit_mean(builder, Mean(builder.shaped_like(value, norm.x), norm.axes), shape, inner_dtype)

    if norm.is_centered:
        x = builder.add("Sub", x, mean_of(x))
    mean_square = mean_of(builder.add("Mul", x, x))
    variance = builder.add("Add", mean_square, number(norm.epsilon))
    if division == "Div":
        x = builder.add("Div", x, builder.add("Sqrt", variance))
    elif division == "Reciprocal":
        x = builder.add("Mul", x, builder.add("Reciprocal", builder.add("Sqrt", variance)))
    else:
        x = builder.add("Mul", x, builder.add("Pow", variance, number(-0.5)))
    x = builder.add("Mul", builder.add("Cast", x, to=dtype) if is_widened else x, norm.scale)
    return norm.replaced_by(builder.total(x, norm.bias))


_FORMS = list(itertools.product((emit_reduce_mean, emit_pool, emit_product), ("Div", "Reciprocal", "Pow")))
RULES = (
    Rule("fuse_layer_norm", _ROOTS, partial(fuse_norm, is_centered=True)),
    Rule("fuse_rms_norm", (*_ROOTS, "SimplifiedLayerNormalization"), partial(fuse_norm, is_centered=False)),
    Rule(UNFUSE, (_SKIP_LAYER_NORM,), partial(fuse_norm, is_centered=True)),
    Rule(UNFUSE, (_SKIP_RMS_NORM,), partial(fuse_norm, is_centered=False)),
    *(
        Rule("decompose_layer_norm", ("LayerNormalization", _SKIP_LAYER_NORM), partial(decompose_norm, *form))
        for form in _FORMS
    ),
    *(Rule("decompose_rms_norm", _RMS_OPS, partial(decompose_norm, *form)) for form in _FORMS),
    Rule("rms_norm_as_layer_norm", (*_ROOTS, *_RMS_OPS), rms_as_layer_norm),
    Rule("instance_norm_as_layer_norm", ("InstanceNormalization",), instance_norm_as_layer_norm),
    *(
        Rule("decompose_instance_norm", ("InstanceNormalization",), partial(decompose_norm, *form))
        for form in _FORMS
    ),
)
