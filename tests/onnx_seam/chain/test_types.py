"""Values of every type cross a cut unchanged."""

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto, helper

from tests.support.judge import split
from tests.support.models import DYNAMIC, build, noise
from verifier import Chain, verify

HALVES = "(float16[2,4] x) => (float16[2,4] y)"


def rows(tensor):
    return verify("model.onnx", "parts").to_frame().query("tensor == @tensor")


def test_a_sequence_crosses():
    body = "cut = SplitToSequence<axis=1>(x, sizes)  b = ConcatFromSequence<axis=1>(cut)  y = Tanh(b)"
    _, last = split(build(body, sizes=[1, 3]), ["cut"])
    assert last.inputs["cut"].type.sequence_type.elem_type.tensor_type.elem_type == TensorProto.FLOAT
    assert set(rows("cut").elements) == {8}


def test_an_optional_crosses():
    _, last = split(build("a = Tanh(x)  cut = Optional(a)  b = OptionalGetElement(cut)  y = Exp(b)"), ["cut"])
    assert last.inputs["cut"].type.optional_type.elem_type.tensor_type.elem_type == TensorProto.FLOAT


def test_an_empty_optional_and_an_empty_sequence_cross():
    body = """none = Optional<type = float[2,4]>()  nothing = SequenceEmpty()  has = OptionalHasElement(none)
        one = SequenceInsert(nothing, x)  joined = ConcatFromSequence<axis=0>(one)
            y = Where(has, x, joined)"""
    split(build(body), [["none", "nothing"]])
    assert set(rows("none")["shape"]) == {"empty"}


def test_strings_cross():
    model = build(
        "cut = StringConcat(x, tail)  y = StringConcat(tail, cut)",
        "(string[3] x) => (string[3] y)",
        opset=20,
        tail=np.array(["-\u00e9-"], object),
    )
    split(model, ["cut"], feeds={"x": np.array(["a", "", "c"], object)})
    assert set(rows("cut").dtype) == {"string"}


def test_booleans_cross():
    io = "(float[2,4] x) => (float[2,4] y, bool[2,4] inverse)"
    split(
        build("cut = Greater(x, half)  inverse = Not(cut)  y = Where(inverse, x, half)", io, half=0.5),
        ["cut"],
    )
    assert set(rows("cut").dtype) == {"bool"}


@pytest.mark.parametrize("opset", [9, 18])
def test_a_float16_cut_rounds_in_the_source_too(opset):
    split(
        build("cut = Add(x, big)  y = Sub(cut, big)", HALVES, opset=opset, big=np.float16(1000)),
        ["cut"],
        plain=False,
    )


@pytest.mark.parametrize("cuts", [["a"], ["b"], ["c"], ["d"], ["e"], ["a", "c", "e"]])
def test_a_float16_network_can_be_cut_anywhere(cuts):
    body = "a = MatMul(x, w)  b = Transpose(a)  c = Exp(b)  d = Transpose(c)  e = Max(d, a)  y = Sum(e, a, x)"
    split(build(body, HALVES, w=noise("w", (4, 4), np.float16)), cuts, plain=False)


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2])
def test_floats_that_numpy_lacks_cross_bit_for_bit(dtype):
    number = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    split(build(f"cut = Cast<to={number}>(x)  y = Cast<to=1>(cut)", opset=21, ir=10), ["cut"], plain=False)
    x = noise("x", (2, 4))
    cut, y = Chain("parts").run(["cut", "y"], {"x": x})
    assert cut.dtype == dtype
    np.testing.assert_array_equal(y, x.astype(dtype).astype(np.float32))


def test_bfloat16_crosses_beside_a_sequence():
    body = (
        "cut = Cast<to=16>(x)  s = SplitToSequence(x)  a = Cast<to=1>(cut)  "
        "b = ConcatFromSequence<axis=0>(s)  y = Sub(a, b)"
    )
    split(build(body), [["cut", "s"]], plain=False)
    assert set(rows("cut").dtype) == {"bfloat16"}


def test_an_odd_number_of_int4_values_crosses():
    body = "cut = QuantizeLinear(x, scale, zero)  y = DequantizeLinear(cut, scale, zero)"
    model = build(
        body,
        "(float[3,5] x) => (float[3,5] y)",
        opset=21,
        ir=10,
        scale=0.25,
        zero=np.array(-1, ml_dtypes.int4),
    )
    split(model, ["cut"], plain=False)
    x = noise("x", (3, 5))
    (cut,) = Chain("parts").run(["cut"], {"x": x})
    np.testing.assert_array_equal(cut.astype(int), np.round(x * 4) - 1)


def test_a_sequence_of_maps_is_an_output():
    body = (
        'cut = MatMul(x, w1)  p = Softmax(cut)  y = ai.onnx.ml.ZipMap<classlabels_strings=["r", "g", "b"]>(p)'
    )
    split(
        build(body, "(float[2,4] x) => (seq(map(string, float)) y)", domains={"ai.onnx.ml": 3}, w1=(4, 3)),
        ["cut"],
    )
    assert set(rows("y").elements) == {6}


def test_matching_nan_and_inf_are_equal_and_counted():
    split(build("cut = Add(x, special)  y = Neg(cut)", special=[np.nan, np.inf, -np.inf, 1]), ["cut"])
    assert set(zip(rows("y").nan_count, rows("y").inf_count, strict=True)) == {(2, 4)}


def test_integers_beyond_float64_cross():
    model = build(
        "cut = Add(x, base)  y = Add(cut, one)", "(int64[4] x) => (int64[4] y)", base=2**60 + 1, one=1
    )
    split(model, ["cut"], feeds={"x": np.arange(4)})


def test_unseeded_noise_crosses_and_is_pinned():
    body = """noise = RandomNormal<shape=[2,4]>()  cut = Add(x, noise)  jitter = RandomUniformLike(cut)
        b = Sub(cut, noise)  kept = Dropout(b, half, training)  y = Add(kept, jitter)"""
    _, last = split(build(body, half=0.5, training=True), ["cut"], plain=False)
    assert set(last.inputs) == {"cut", "noise"}


def test_each_side_of_a_qdq_cut_holds_its_scales():
    body = """xq = QuantizeLinear(x, scale, zero)  a = DequantizeLinear(xq, scale, zero)
        w = DequantizeLinear(wq, fine)
        cut = MatMul(a, w)  q = QuantizeLinear(cut, scale, zero)  y = DequantizeLinear(q, scale, zero)"""
    model = build(
        body, scale=0.02, zero=np.uint8(128), fine=0.01, wq=(noise("w", (4, 4)) * 127).astype(np.int8)
    )
    assert [part.weights for part in split(model, ["cut"])] == [
        {"scale", "zero", "fine", "wq"},
        {"scale", "zero"},
    ]


def test_token_ids_stay_inside_their_tables():
    body = "cut = Gather(words, ids)  b = Gather(kinds, segments)  y = Add(cut, b)"
    model = build(
        body, "(int64[b,n] ids, int64[b,n] segments) => (float[b,n,4] y)", words=(11, 4), kinds=(2, 4)
    )
    split(model, ["cut"], feeds={"ids": np.array([[10, 0]]), "segments": np.array([[1, 0]])})


def test_a_cut_before_batchnorm_is_exact_unoptimized_and_close_optimized():
    body = "cut = Conv<pads=[1,1,1,1]>(x, k)  b = BatchNormalization(cut, g, s, m, v)  y = Relu(b)"
    io = "(float[1,3,8,8] x) => (float[1,8,8,8] y)"
    split(build(body, io, k=(8, 3, 3, 3), g=(8,), s=(8,), m=(8,), v=[1.5] * 8), ["cut"])
    assert verify("model.onnx", "parts", graph_optimization="all").passed


def test_float64_crosses():
    model = build("cut = Mul(x, k)  y = Sqrt(cut)", DYNAMIC.replace("float", "double"), k=np.array(2.0))
    _, last = split(model, ["cut"], feeds={"x": np.ones((1, 4))})
    assert last.inputs["cut"].type.tensor_type.elem_type == TensorProto.DOUBLE
