import math

import pytest

from tests.support.models import build
from tests.support.rewriting import forms

IO = "(float[n,64] x) => (float[n,64] y)"
NUMBERS = {
    "zero": 0.0,
    "half": 0.5,
    "one": 1.0,
    "two": 2.0,
    "three": 3.0,
    "six": 6.0,
    "sixth": 1 / 6,
    "root": math.sqrt(2),
    "inverse": math.sqrt(0.5),
    "minus": -math.sqrt(0.5),
    "scale": math.sqrt(2 / math.pi),
    "cubic": 0.044715,
}
ERF = "a = Div(x, root)  e = Erf(a)  s = Add(e, one)  p = Mul(x, s)  y = Mul(p, half)"
TANH = (
    "h = Mul(x, half)  c = Pow(x, three)  d = Mul(c, cubic)  s = Add(x, d)  i = Mul(s, scale)  "
    "t = Tanh(i)  g = Add(t, one)  y = Mul(h, g)"
)
PADDLE = "a = Add(x, three)  c = Clip(a, zero, six)  p = Mul(x, c)  y = Div(p, six)"


def model(body, opset=18, **changed):
    return build(body, IO, opset=opset, **NUMBERS | changed)


@pytest.mark.parametrize(
    "body",
    [
        ERF,
        "a = Mul(inverse, x)  e = Erf(a)  s = Add(one, e)  h = Mul(half, x)  y = Mul(s, h)",
        "a = Div(x, root)  e = Erf(a)  s = Add(e, one)  h = Mul(half, s)  y = Mul(x, h)",
        "a = Mul(x, minus)  e = Erf(a)  s = Sub(one, e)  h = Mul(x, half)  y = Mul(h, s)",
        "a = Div(x, root)  e = Erf(a)  p = Mul(x, e)  s = Add(p, x)  y = Div(s, two)",
        TANH,
        "q = Mul(x, x)  d = Mul(cubic, q)  s = Add(one, d)  k = Mul(x, scale)  i = Mul(k, s)  "
        "t = Tanh(i)  g = Add(one, t)  p = Mul(g, x)  y = Mul(half, p)",
    ],
)
def test_gelu_is_found_however_it_is_arranged(body):
    assert forms("fuse_gelu", model(body)) == ["Gelu"]


def test_the_bias_before_a_gelu_stays_outside():
    body = "z = Add(x, bias)  " + ERF.replace("(x,", "(z,")
    assert forms("fuse_gelu", model(body, bias=(64,))) == ["Add Gelu"]


@pytest.mark.parametrize(
    ("body", "changed"),
    [
        (ERF, {"root": 1.4142}),
        (ERF, {"one": 1.001}),
        (ERF, {"half": 0.51}),
        (ERF, {"half": [0.5] * 63 + [0.4]}),
        (ERF.replace("Add(e, one)", "Sub(one, e)"), {}),
        ("z = Relu(x)  " + ERF.replace("Mul(x, s)", "Mul(z, s)"), {}),
        (ERF.replace("Erf", "Tanh"), {}),
        (TANH, {"cubic": 0.0447}),
        (TANH, {"three": 2.0}),
        (TANH, {"scale": 0.8}),
    ],
)
def test_what_is_nearly_a_gelu_is_left(body, changed):
    assert forms("fuse_gelu", model(body, **changed)) == []


@pytest.mark.parametrize(
    ("form", "ops"), [("none", "Mul Erf Mul Add Mul"), ("tanh", "Mul Mul Mul Add Mul Tanh Mul Add Mul")]
)
def test_gelu_is_decomposed_in_its_own_form(form, ops):
    assert forms("decompose_gelu", model(f'y = Gelu<approximate="{form}">(x)', 20)) == [ops]


@pytest.mark.parametrize(
    "body",
    [
        PADDLE,
        "a = Add(three, x)  c = Clip(a, zero, six)  g = Mul(c, sixth)  y = Mul(g, x)",
        "a = Add(x, three)  r = Relu(a)  c = Min(six, r)  p = Mul(x, sixth)  y = Mul(p, c)",
        "a = Div(x, six)  b = Add(a, half)  l = Min(b, one)  c = Max(l, zero)  y = Mul(x, c)",
        "g = HardSigmoid<alpha=0.16666667>(x)  y = Mul(x, g)",
    ],
)
def test_hard_swish_is_found_however_it_is_arranged(body):
    assert forms("fuse_hard_swish", model(body, 13)) == ["HardSwish"]


@pytest.mark.parametrize(
    "body",
    [
        PADDLE.replace("zero, six", "zero, five"),
        PADDLE.replace("six", "five"),
        PADDLE.replace("zero, six", "one, six"),
        PADDLE.replace("zero, six", "zero"),
        PADDLE.replace("three", "two"),
        PADDLE.replace("Mul(x, c)", "Mul(a, c)"),
        "g = HardSigmoid(x)  y = Mul(x, g)",  # whose slope is 0.2
    ],
)
def test_what_is_nearly_a_hard_swish_is_left(body):
    assert forms("fuse_hard_swish", model(body, five=5.0)) == []


@pytest.mark.parametrize(
    ("body", "opset", "ops"),
    [
        ("a = Add(x, three)  c = Clip(a, zero, six)  y = Div(c, six)", 18, "HardSigmoid"),
        ("a = Mul(x, half)  b = Add(a, sixth)  y = Clip<min=0.0, max=1.0>(b)", 10, "HardSigmoid"),
        (PADDLE, 18, "HardSigmoid Mul"),
    ],
)
def test_a_ramp_becomes_a_hard_sigmoid(body, opset, ops):
    assert forms("fuse_hard_sigmoid", model(body, opset)) == [ops]


@pytest.mark.parametrize(
    "body",
    [
        "a = Add(x, three)  c = Clip(a, zero, five)  y = Div(c, six)",
        "a = Add(x, three)  c = Clip(a, six, zero)  y = Div(c, six)",
    ],
)
def test_a_ramp_that_does_not_end_at_one_is_no_hard_sigmoid(body):
    assert forms("fuse_hard_sigmoid", model(body, five=5.0)) == []


def test_hard_swish_has_three_decompositions():
    assert forms("decompose_hard_swish", model("y = HardSwish(x)")) == [
        "HardSigmoid Mul",
        "Mul Add Clip Mul",
        "Mul Add Max Min Mul",
    ]


@pytest.mark.parametrize("opset", [10, 18])
def test_hard_sigmoid_keeps_its_slope_and_offset(opset):
    found = forms("decompose_hard_sigmoid", model("y = HardSigmoid<alpha=0.3, beta=0.4>(x)", opset))
    assert found == ["Mul Add Clip", "Mul Add Max Min"]
