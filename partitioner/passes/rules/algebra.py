"""Multiply arithmetic out, so that a rule matches what nodes compute and not how they are arranged.

`(0.5 * x) * (1 + e)` and `(x * e + x) / 2` both become {x: 0.5, x·e: 0.5}.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Mapping
from contextlib import suppress

import numpy as np

from onnx_seam.graph.ops import COPIES
from onnx_seam.graph.tensors import Array, Shape, float_limits
from partitioner.passes.builder import GraphBuilder, NoMatch, Value, is_op, known_size, require
from partitioner.passes.rules.means import Mean, read_mean
from partitioner.passes.shapes import permuted, product

Term = frozenset[tuple[Hashable, float]]  # each factor, with its power
Polynomial = dict[Term, Array]  # the coefficient of each term

ONE: Term = frozenset()
_ARITHMETIC = ("Add", "Sub", "Mul", "Div", "Neg", "Pow", "Sqrt", "Reciprocal", *COPIES)
_BROADCASTS = ("Reshape", "Unsqueeze", "Expand")  # with which exporters give a mean its axes back
_MAX_NEAR = 24  # values that are searched around a node, and terms in one product
_MAX_STEPS, _HIGHEST_POWER = 200, 4
_MAX_CANCELLATION = 16  # how many times larger than their sum two coefficients may be
_LARGEST_COEFFICIENT = 1 << 20  # elements


def term(*factors: Hashable) -> Term:
    """Return the product of the factors, so that term(x, x) is x²."""
    return frozenset((factor, factors.count(factor)) for factor in factors)


def times(first: Term, second: Term) -> Term:
    """Multiply two terms."""
    powers: defaultdict[Hashable, float] = defaultdict(float, first)
    for factor, power in second:
        powers[factor] += power
    return frozenset(powers.items())


def is_near(found: Array | float, wanted: Array | float, dtype: int) -> bool:
    """Tell whether two coefficients are equal, but for the rounding of a constant or two in this dtype."""
    kind = float_limits(dtype)
    return bool(np.allclose(found, wanted, float(kind.eps) * (1 if kind.bits < 32 else 4), 0))


def equals(found: Polynomial, wanted: Mapping[Term, float], dtype: int) -> bool:
    """Tell whether two polynomials have the same terms, with coefficients that are near."""
    return found.keys() == wanted.keys() and all(is_near(found[key], wanted[key], dtype) for key in wanted)


def uniform(coefficient: Array) -> float:
    """Return the one number that fills a coefficient."""
    require(coefficient.size and coefficient.min() == coefficient.max())
    return float(coefficient.flat[0])


def skip_copies(builder: GraphBuilder, value: Value) -> Value:
    """Return the value behind any nodes that change nothing."""
    spec = builder.spec(value)
    copies = (*COPIES, *(_BROADCASTS if spec.is_static else ()))
    while is_op(node := value.producer(), *copies) and builder.spec(node.inputs[0]) == spec:
        value = node.inputs[0]
    return value


def upstream(builder: GraphBuilder, value: Value) -> list[Value]:
    """Return a value and those that arithmetic makes it from, the nearest first."""
    found = [skip_copies(builder, value)]
    for each in found:
        if is_op(each.producer(), *_ARITHMETIC) and len(found) < _MAX_NEAR:
            inputs = dict.fromkeys(skip_copies(builder, read) for read in each.producer().inputs)
            found += [read for read in inputs if read not in found and builder.stored(read) is None]
    return found


def downstream(value: Value, *, broadcasts: bool = True) -> list[Value]:
    """Return what arithmetic makes from a value, the nearest first. With `broadcasts`, Reshapes count too."""
    found, ops = [value], (*_ARITHMETIC, *(_BROADCASTS if broadcasts else ()))
    for each in found:
        if len(found) < _MAX_NEAR:
            made = (node.outputs[0] for node in each.consumers() if is_op(node, *ops))
            found += [new for new in made if new not in found]
    return found[1:]


def expansions(
    builder: GraphBuilder, values: list[Value], leaves: Collection[Value], positive: Value | None = None
) -> Iterator[tuple[Value, Polynomial]]:
    """Yield each of the values that can be expanded, with its polynomial."""
    for value in values:
        try:
            yield value, expand(builder, value, leaves, positive)
        except NoMatch:
            continue


def expand(
    builder: GraphBuilder, value: Value, leaves: Collection[Value], positive: Value | None = None
) -> Polynomial:
    """Write a value in terms of `leaves`, means, and whatever else is not arithmetic.

    Only constants and `positive` may be divided by, or have a root taken: x * x / x is not x.
    """
    steps = iter(range(_MAX_STEPS))

    def visit(each: Value) -> Polynomial:
        require(next(steps, None) is not None)
        each = skip_copies(builder, each)
        node, stored = each.producer(), builder.stored(each)
        if each in leaves or each is positive:
            return {term(each): np.ones(())}
        if stored is not None and math.prod(stored.dims) <= _LARGEST_COEFFICIENT:
            return {ONE: builder.array(each).astype(np.float64)}
        if is_op(node, "ReduceMean", "ReduceSum", "GlobalAveragePool", "AveragePool"):
            mean = read_mean(builder, node)
            count = (
                known_size(product(permuted(builder.shape(mean.x), mean.axes)))
                if is_op(node, "ReduceSum")
                else 1
            )
            factor = mean._replace(x=skip_copies(builder, mean.x))
            return {term(factor): np.array(count, float)}
        with suppress(NoMatch):
            if is_op(node, "Reshape", "Unsqueeze"):
                return _with_axes_back(builder, visit(node.inputs[0]), builder.shape(each))
            if is_op(node, "Max", "Relu"):  # which only keeps rounding from making a variance negative
                inner, *bounds = builder.weights_last(node)
                require(all(builder.number(bound) == 0 for bound in bounds))
                require(builder.spec(inner) == builder.spec(each))
                one_pass_variance(builder, found := visit(inner))
                return found
        if not is_op(node, *_ARITHMETIC) or is_op(node, *COPIES):
            return {term(each): np.ones(())}
        first = visit(node.inputs[0])
        match node.op_type:
            case "Add" | "Sub":
                return _sum(first, visit(node.inputs[1]), 1 if node.op_type == "Add" else -1)
            case "Neg":
                return _sum({}, first, -1)
            case "Mul":
                return _product(first, visit(node.inputs[1]))
            case "Div":
                return _product(first, _power(visit(node.inputs[1]), -1, positive))
            case "Pow":
                return _power(first, builder.number(node.inputs[1]), positive)
        return _power(first, 0.5 if node.op_type == "Sqrt" else -1, positive)

    try:
        return visit(value)
    except ValueError as error:  # constants that do not broadcast: the model will not run either
        raise NoMatch from error


def one_pass_variance(builder: GraphBuilder, found: Polynomial) -> Mean:
    """Match mean(x·x) - mean(x)², and return the mean of x."""
    means = {power: factor for key in found for factor, power in key if isinstance(factor, Mean)}
    require(means.keys() == {1, 2})
    squares, mean = means[1], means[2]
    dtype = builder.spec(mean.x).dtype
    require(equals(found, {term(squares): 1, term(mean, mean): -1}, dtype))
    require(squares._replace(x=mean.x) == mean and builder.spec(squares.x) == builder.spec(mean.x))
    require(equals(expand(builder, squares.x, [mean.x]), {term(mean.x, mean.x): 1}, dtype))
    return mean


def _with_axes_back(builder: GraphBuilder, found: Polynomial, shape: Shape) -> Polynomial:
    """Rewrite a polynomial of means that drop their axes as one of means that keep them.

    TensorFlow and JAX drop a mean's axes, work on the result, and then reshape it to have them again.
    """

    def kept(factor: Hashable) -> Mean:
        if not isinstance(factor, Mean) or factor.keeps_axes:
            raise NoMatch
        sizes = enumerate(builder.shape(factor.x))
        require(None not in shape and shape == tuple(1 if at in factor.axes else size for at, size in sizes))
        return factor._replace(keeps_axes=True)

    means = {factor for key in found for factor, _ in key}
    require(len({kept(mean).axes for mean in means}) == 1)
    require(all(value.size == 1 for value in found.values()))
    return {
        frozenset((kept(factor), power) for factor, power in key): value.reshape(())
        for key, value in found.items()
    }


def _sum(first: Polynomial, second: Polynomial, sign: int) -> Polynomial:
    """Add or subtract two polynomials.

    Large terms may not cancel. In float32, (x + 1e7) - 1e7 is not x, but x rounded to a whole number.
    """
    sums = {key: np.asarray(first.get(key, 0) + sign * value) for key, value in second.items()}
    for key in first.keys() & second.keys():
        require(not np.any(np.abs(first[key]) > _MAX_CANCELLATION * np.maximum(np.abs(sums[key]), 1)))
    return first | sums


def _product(first: Polynomial, second: Polynomial) -> Polynomial:
    """Multiply two polynomials."""
    require(len(first) * len(second) <= _MAX_NEAR)
    result: Polynomial = {}
    for left, a in first.items():
        for right, b in second.items():
            require(math.prod(np.broadcast_shapes(a.shape, b.shape)) <= _LARGEST_COEFFICIENT)
            result = _sum(result, {times(left, right): a * b}, 1)
    return result


def _power(base: Polynomial, exponent: float, positive: Value | None) -> Polynomial:
    """Raise a polynomial to a small whole power, or a term of `positive` alone to any power."""
    if exponent in range(1, _HIGHEST_POWER + 1):
        return base if exponent == 1 else _product(base, _power(base, exponent - 1, positive))
    require(len(base) == 1)
    ((key, coefficient),) = base.items()
    require(all(factor is positive for factor, _ in key))
    return {frozenset((factor, power * exponent) for factor, power in key): np.asarray(coefficient**exponent)}
