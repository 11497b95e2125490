import numpy as np
import pytest

from tests.support.models import build, noise
from tests.support.rewriting import forms

IMAGES = "(float[1,2,5,5] x) => (float[1,2,5,5] y)"
STATISTICS = {"g": (2,), "b": (2,), "m": (2,), "v": np.abs(noise("v", (2,)))}


@pytest.mark.parametrize(
    ("gemm", "weight", "ops"),
    [
        ("Gemm(x, w)", (3, 5), "MatMul"),
        ("Gemm<transB=1>(x, w, c)", (5, 3), "MatMul Add"),
        ("Gemm<transA=1, alpha=0.5, beta=2.0>(x, w, c)", (3, 5), "Transpose MatMul Mul Mul Add"),
        ("Gemm<beta=0.0>(x, w, c)", (3, 5), "MatMul"),
    ],
)
def test_gemm_becomes_matmul(gemm, weight, ops):
    model = build(f"y = {gemm}", "(float[3,3] x) => (float[3,5] y)", w=weight, c=(5,))
    assert forms("gemm_as_matmul", model) == [ops]


def test_a_tied_weight_is_not_stored_a_second_time():
    model = build("a = MatMul(x, w1)  y = Gemm<transB=1>(a, w1)")
    assert forms("gemm_as_matmul", model) == ["MatMul Transpose MatMul"]


@pytest.mark.parametrize("total", ["Add(p, c)", "Add(c, p)"])
@pytest.mark.parametrize(
    ("rows", "bias", "ops"),
    [("n", (5,), "Gemm"), ("2", (2, 5), "Gemm"), ("2,3", (1, 1, 5), "Reshape Reshape Gemm Reshape")],
)
def test_matmul_takes_its_bias_into_gemm(total, rows, bias, ops):
    io = f"(float[{rows},4] x) => (float[{rows},5] y)"
    assert forms("matmul_as_gemm", build(f"p = MatMul(x, w)  y = {total}", io, w=(4, 5), c=bias))[0] == ops


def test_gemm_before_opset_11_gets_the_bias_that_it_requires():
    assert forms("matmul_as_gemm", build("y = MatMul(x, w1)", opset=9)) == ["Gemm"]


@pytest.mark.parametrize(("rows", "bias", "result"), [("2,3", (3, 5), "2,3,5"), ("3", (2, 1, 5), "2,3,5")])
def test_a_bias_that_gemm_cannot_hold_stays_an_add(rows, bias, result):
    io = f"(float[{rows},4] x) => (float[{result}] y)"
    found = forms("matmul_as_gemm", build("p = MatMul(x, w)  y = Add(p, c)", io, w=(4, 5), c=bias))
    assert found and all(ops.endswith("Add") for ops in found)


@pytest.mark.parametrize(("rows", "other_rows"), [("?", "?"), ("n", "m"), ("n", "3")])
def test_a_bias_that_may_have_more_rows_than_the_product_stays_an_add(rows, other_rows):
    io = f"(float[{rows},4] x, float[{other_rows},5] c) => (float[?,5] y)"
    feeds = {"x": noise("x", (1, 4)), "c": noise("c", (3, 5))}
    found = forms("matmul_as_gemm", build("p = MatMul(x, w)  y = Add(p, c)", io, w=(4, 5)), feeds)
    assert found and all(ops.endswith("Add") for ops in found)


def test_a_batch_of_matrices_is_no_gemm():
    model = build("y = MatMul(x, w)", "(float[2,3,4] x) => (float[2,3,5] y)", w=(2, 4, 5))
    assert forms("matmul_as_gemm", model) == []


@pytest.mark.parametrize(
    ("conv", "weight"),
    [("Conv<pads=[1,1,1,1]>(x, w)", (2, 2, 3, 3)), ("Conv<group=2>(x, w, c)", (2, 1, 1, 1))],
)
def test_batch_norm_goes_into_the_conv_before_it(conv, weight):
    body = f"a = {conv}  y = BatchNormalization<epsilon=0.1>(a, g, b, m, v)"
    assert forms("batch_norm_into_conv", build(body, IMAGES, w=weight, c=(2,), **STATISTICS)) == ["Conv"]


@pytest.mark.parametrize(
    "body",
    [
        "a = Conv(x, w)  n = BatchNormalization(a, g, b, m, v)  y = Add(a, n)",
        "a = ConvTranspose(x, w)  y = BatchNormalization(a, g, b, m, v)",
        "a = Conv(x, w)  y, rm, rv = BatchNormalization<training_mode=1>(a, g, b, m, v)",
    ],
)
def test_batch_norm_stays_out_of_a_conv_that_cannot_take_it(body):
    assert forms("batch_norm_into_conv", build(body, IMAGES, w=(2, 2, 1, 1), **STATISTICS)) == []


@pytest.mark.parametrize("shape", ["3,2", "1,2,5", "1,2,5,5"])
def test_batch_norm_alone_becomes_a_product_and_a_sum(shape):
    io = f"(float[{shape}] x) => (float[{shape}] y)"
    model = build("y = BatchNormalization(x, g, b, m, v)", io, **STATISTICS)
    assert forms("batch_norm_as_mul", model) == ["Mul Add"]
