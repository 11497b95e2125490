"""Fuse and decompose Gelu, HardSwish and HardSigmoid."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from partitioner.passes.builder import (
    FLOATS,
    GraphBuilder,
    Node,
    NoMatch,
    Replacements,
    Rule,
    Value,
    attribute,
    contrib,
    is_op,
    operand,
    require,
)
from partitioner.passes.rules.algebra import (
    ONE,
    Polynomial,
    Term,
    downstream,
    equals,
    expansions,
    is_near,
    term,
    uniform,
    upstream,
)

_ERF_SCALE, _TANH_SCALE, _CUBIC = math.sqrt(0.5), math.sqrt(2 / math.pi), 0.044715
_SWISH_SLOPE, _SWISH_OFFSET = 1 / 6, 0.5
_LARGEST_OFFSET = 4  # slope * x + offset is rounded at the size of the offset, and the result is at most 1
_CLAMPS = ("Clip", "Min", "Max")
_CONTRIB_GELUS = contrib("Gelu", "BiasGelu", "FastGelu")
UNFUSE = "as_standard_ops"  # the rule for each of onnxruntime's own ops


def _candidate_inputs(builder: GraphBuilder, inner: Value) -> Iterator[tuple[Value, Polynomial]]:
    """Yield each tensor that may be the activation's input, and `inner` in terms of it."""
    require(builder.spec(inner).dtype in FLOATS)
    for x in upstream(builder, inner):
        if builder.spec(x) == builder.spec(inner) and builder.spec(x).shape is not None:
            yield from ((x, found) for _, found in expansions(builder, [inner], [x]))


def _find_result(builder: GraphBuilder, x: Value, gate: Value, wanted: dict[Term, float]) -> Value | None:
    """Find where the graph has computed `wanted` from x and the gate."""
    nonzero = {key: value for key, value in wanted.items() if value}
    for value, found in expansions(builder, [gate, *downstream(gate)], [x, gate]):
        if builder.spec(value) == builder.spec(x) and equals(found, nonzero, builder.spec(x).dtype):
            return value
    return None


def fuse_gelu(builder: GraphBuilder, node: Node) -> Replacements:
    """Replace the formula around an Erf or a Tanh by a Gelu of the same form."""
    gate, is_tanh = node.outputs[0], node.op_type == "Tanh"
    for x, inner in _candidate_inputs(builder, node.inputs[0]):
        for sign in (1, -1):  # both functions are odd, and TensorFlow's erfc(-x) comes out as 1 - erf(-x)
            cubic = {term(x): sign * _TANH_SCALE, term(x, x, x): sign * _TANH_SCALE * _CUBIC}
            if equals(inner, cubic if is_tanh else {term(x): sign * _ERF_SCALE}, builder.spec(x).dtype):
                result = _find_result(builder, x, gate, {term(x): 0.5, term(x, gate): sign * 0.5})
                if result is not None:
                    return {result: builder.add("Gelu", x, approximate="tanh" if is_tanh else "none")}
    raise NoMatch


def _read_gelu(builder: GraphBuilder, node: Node) -> tuple[Value, bytes]:
    """Return a Gelu's input, after the Add of any bias, and its form."""
    form = attribute(node, "approximate", b"tanh" if node.op_type == "FastGelu" else b"none")
    require(form in (b"none", b"tanh"))
    return builder.total(*node.inputs), form


def unfuse_gelu(builder: GraphBuilder, node: Node) -> Replacements:
    x, form = _read_gelu(builder, node)
    return {node.outputs[0]: builder.add("Gelu", x, approximate=form)}


def decompose_gelu(builder: GraphBuilder, node: Node) -> Replacements:
    """Replace a Gelu by its Erf or Tanh formula."""
    x, form = _read_gelu(builder, node)
    number = partial(builder.constant, dtype=builder.spec(node.inputs[0]).dtype)
    if form == b"tanh":
        cube = builder.add("Mul", builder.add("Mul", x, x), x)
        inner = builder.add("Add", x, builder.add("Mul", cube, number(_CUBIC)))
        gate = builder.add("Tanh", builder.add("Mul", inner, number(_TANH_SCALE)))
    else:
        gate = builder.add("Erf", builder.add("Mul", x, number(_ERF_SCALE)))
    half = builder.add("Mul", x, number(0.5))
    return {node.outputs[0]: builder.add("Mul", half, builder.add("Add", gate, number(1)))}


class _Ramp(NamedTuple):
    """`result` is clip(slope * x + offset, 0, 1), or for a HardSwish that times x."""

    x: Value
    slope: float
    offset: float
    result: Value


_EmitRamp = Callable[[GraphBuilder, _Ramp], Value]


def _read_clamp(builder: GraphBuilder, node: Node) -> tuple[Value, float, float]:
    """Return what a node holds between two bounds, and the bounds. Min, Max and Relu each give one."""
    if is_op(node, "Relu"):
        return node.inputs[0], 0, math.inf
    if is_op(node, "Clip"):
        low, high = (
            attribute(node, name, default) if operand(node, at) is None else builder.number(node.inputs[at])
            for at, name, default in ((1, "min", -math.inf), (2, "max", math.inf))
        )
        return node.inputs[0], low, high
    require(is_op(node, "Min", "Max") and len(node.inputs) == 2)
    inner, bound = builder.weights_last(node)
    number = builder.number(bound)
    return (inner, number, math.inf) if node.op_type == "Max" else (inner, -math.inf, number)


def _match_ramps(builder: GraphBuilder, node: Node, *, is_swish: bool) -> Iterator[_Ramp]:
    """Yield each way to read the nodes around `node` as a HardSigmoid, or with `is_swish` a HardSwish."""
    gate = node.outputs[0]
    if node.op_type == "HardSwish":
        yield _Ramp(node.inputs[0], _SWISH_SLOPE, _SWISH_OFFSET, gate)
        return
    if node.op_type == "HardSigmoid":
        inner, low, high = node.inputs[0], 0.0, 1.0
        scale, shift = attribute(node, "alpha", 0.2), attribute(node, "beta", 0.5)
    else:
        (inner, low, high), scale, shift = _read_clamp(builder, node), 1, 0
        if math.isinf(high - low):
            inner, lower, higher = _read_clamp(builder, inner.producer())
            low, high = max(low, lower), min(high, higher)
        require(0 < high - low < math.inf)
    span = high - low
    for x, found in _candidate_inputs(builder, inner):
        if found.keys() - {ONE} == {term(x)}:
            slope = scale * uniform(found[term(x)]) / span
            offset = (scale * uniform(found.get(ONE, np.zeros(()))) + shift - low) / span
            factor = [x] if is_swish else []
            result = _find_result(
                builder, x, gate, {term(gate, *factor): 1 / span, term(*factor): -low / span}
            )
            if result is not None:
                yield _Ramp(x, slope, offset, result)


def _emit_hard_sigmoid(builder: GraphBuilder, ramp: _Ramp) -> Value:
    return builder.add("HardSigmoid", ramp.x, alpha=float(ramp.slope), beta=float(ramp.offset))


def _emit_clipped_line(builder: GraphBuilder, ramp: _Ramp, *, by_clip: bool = True) -> Value:
    """Add the ramp as Mul, Add and Clip, or without `by_clip` with Max and Min."""
    number = partial(builder.constant, dtype=builder.spec(ramp.x).dtype)
    line = builder.add("Add", builder.add("Mul", ramp.x, number(ramp.slope)), number(ramp.offset))
    if not by_clip:
        return builder.add("Min", builder.add("Max", line, number(0)), number(1))
    return builder.clip(line, 0.0, 1.0, builder.spec(ramp.x).dtype)


def rewrite_hard_swish(gate: _EmitRamp | None, builder: GraphBuilder, node: Node) -> Replacements:
    """Replace a HardSwish, as an op or in pieces, by x times `gate`, or with no gate by the op."""
    for ramp in _match_ramps(builder, node, is_swish=True):
        found, wanted = np.array([ramp.slope, ramp.offset]), np.array([_SWISH_SLOPE, _SWISH_OFFSET])
        if is_near(found, wanted, builder.spec(ramp.x).dtype):
            if gate is None:
                return {ramp.result: builder.add("HardSwish", ramp.x)}
            return {ramp.result: builder.add("Mul", ramp.x, gate(builder, ramp))}
    raise NoMatch


def rewrite_hard_sigmoid(emit: _EmitRamp, builder: GraphBuilder, node: Node) -> Replacements:
    """Replace a HardSigmoid, as an op or in pieces, by the form that `emit` emits."""
    ramps = list(_match_ramps(builder, node, is_swish=False))
    # The op is rewritten as it stands. From pieces, the ramp that starts earliest takes in the most of them.
    if node.op_type == "HardSigmoid":
        ramps = ramps[:1]
    else:
        ramps = [ramp for ramp in ramps if abs(ramp.offset) <= _LARGEST_OFFSET]
    require(ramps)
    ramp = ramps[-1]
    return {ramp.result: emit(builder, ramp)}


_emit_min_max = partial(_emit_clipped_line, by_clip=False)
RULES = (
    Rule("fuse_gelu", ("Erf", "Tanh"), fuse_gelu),
    Rule(UNFUSE, _CONTRIB_GELUS, unfuse_gelu),
    Rule("decompose_gelu", ("Gelu", *_CONTRIB_GELUS), decompose_gelu),
    Rule("fuse_hard_swish", (*_CLAMPS, "HardSigmoid"), partial(rewrite_hard_swish, None)),
    Rule("fuse_hard_sigmoid", _CLAMPS, partial(rewrite_hard_swish, _emit_hard_sigmoid)),
    Rule("fuse_hard_sigmoid", _CLAMPS, partial(rewrite_hard_sigmoid, _emit_hard_sigmoid)),
    *(
        Rule("decompose_hard_swish", ("HardSwish",), partial(rewrite_hard_swish, gate))
        for gate in (_emit_hard_sigmoid, _emit_clipped_line, _emit_min_max)
    ),
    *(
        Rule("decompose_hard_sigmoid", ("HardSigmoid",), partial(rewrite_hard_sigmoid, emit))
        for emit in (_emit_clipped_line, _emit_min_max)
    ),
)
