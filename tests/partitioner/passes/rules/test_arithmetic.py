import numpy as np
import pytest

from tests.support.models import DYNAMIC, build
from tests.support.rewriting import forms


@pytest.mark.parametrize("divisor", [8.0, 3.0, [1.5, -2.0, 7.0, 0.1]])
def test_a_division_by_a_constant_becomes_a_product(divisor):
    assert forms("div_as_mul", build("y = Div(x, c)", DYNAMIC, c=divisor)) == ["Mul"]


@pytest.mark.parametrize(
    ("body", "divisor"),
    [
        ("y = Div(c, x)", 3.0),
        ("y = Div(x, c)", 0.0),
        ("y = Div(x, c)", 1e-40),  # whose inverse overflows
        ("y = Div(x, c)", 2e38),  # whose inverse loses digits
        ("q = Div(x, c)  y = Floor(q)", 41.0),
        ("q = Div(x, c)  r = Abs(q)  i = Cast<to=7>(r)  y = Cast<to=1>(i)", 41.0),
    ],
)
def test_a_division_stays_where_a_product_could_differ(body, divisor):
    assert forms("div_as_mul", build(body, c=divisor)) == []


def test_a_power_of_two_is_exact_even_before_a_floor():
    assert forms("div_as_mul", build("q = Div(x, c)  y = Floor(q)", c=4.0), tolerance=0) == ["Mul Floor"]


def test_integer_division_stays():
    model = build("y = Div(x, c)", "(int64[4] x) => (int64[4] y)", c=2)
    assert forms("div_as_mul", model, {"x": np.arange(4)}) == []


def test_a_divisor_that_a_caller_may_override_is_no_constant():
    assert forms("div_as_mul", build("y = Div(x, c)", "(float[4] x, float c) => (float[4] y)", c=2.0)) == []


@pytest.mark.parametrize(("exponent", "products"), [(2.0, 1), (3.0, 2), (3, 2), (4.0, 2), (7.0, 4)])
def test_a_small_whole_power_becomes_products(exponent, products):
    assert forms("pow_as_mul", build("y = Pow(x, c)", c=exponent)) == [" ".join(["Mul"] * products)]


@pytest.mark.parametrize("exponent", [2.5, 0.0, -2.0, 9.0, [2.0, 2.0, 3.0, 2.0]])
def test_other_powers_stay(exponent):
    assert forms("pow_as_mul", build("y = Pow(x, c)", c=exponent)) == []


def test_an_exponent_that_adds_an_axis_stays():
    model = build("y = Pow(x, c)", "(float[4] x) => (float[1,4] y)", c=[[2.0]])
    assert forms("pow_as_mul", model) == []


def test_a_negation_becomes_a_product():
    assert forms("neg_as_mul", build("y = Neg(x)"), tolerance=0) == ["Mul"]


def test_an_expansion_becomes_one_product_for_each_axis_that_grows():
    model = build("y = Expand(x, s)", "(float[1,4] x) => (float[3,2,4] y)", s=[3, 2, 1])
    assert forms("expand_as_mul", model, tolerance=0) == ["Mul Mul"]


def test_a_filled_constant_becomes_products():
    model = build("c = ConstantOfShape<value=float[1] {1.5}>(s)  y = Add(x, c)", s=[2, 4])
    assert forms("expand_as_mul", model, tolerance=0) == ["Mul Mul Add"]


def test_an_expansion_to_sizes_that_are_not_known_stays():
    assert forms("expand_as_mul", build("s = Shape(x)  y = Expand(c, s)", DYNAMIC, c=1.0)) == []
