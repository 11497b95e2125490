import numpy as np
import pytest

from tests.support.models import build, noise
from tests.support.rewriting import forms

IO = "(float[n,8,8] x) => (float[n,8,8] y)"
MEAN = "ReduceMean<axes=[-1]>"
VARIANCE = f"m = {MEAN}(x)  d = Sub(x, m)  q = Pow(d, two)  v = {MEAN}(q)  e = Add(v, eps)  r = Sqrt(e)  "
PYTORCH = VARIANCE + "u = Div(d, r)  s = Mul(u, g)  y = Add(s, b)"
TENSORFLOW = (
    f"m = {MEAN}(x)  d = Sub(x, m)  q = Mul(d, d)  v = {MEAN}(q)  e = Add(eps, v)  r = Sqrt(e)  "
    "i = Reciprocal(r)  k = Mul(i, g)  p = Mul(x, k)  o = Mul(m, k)  t = Sub(b, o)  y = Add(p, t)"
)
FLAX = (
    "q = Mul(x, x)  s1 = ReduceSum<keepdims=0>(x, last)  s2 = ReduceSum<keepdims=0>(q, last)  "
    "m = Mul(s1, eighth)  m2 = Mul(s2, eighth)  mm = Mul(m, m)  raw = Sub(m2, mm)  v = Max(zero, raw)  "
    "vk = Reshape(v, kept)  mk = Unsqueeze(m, last)  e = Add(vk, eps)  r = Sqrt(e)  i = Reciprocal(r)  "
    "k = Mul(i, g)  d = Sub(x, mk)  p = Mul(d, k)  y = Add(p, b)"
)
FLAX_NUMBERS = {"last": [-1], "eighth": 0.125, "zero": 0.0, "kept": [0, 8, 1]}
RMS = (
    f"q = Pow(x, two)  v = {MEAN}(q)  e = Add(v, eps)  r = Sqrt(e)  "
    "i = Div(one, r)  u = Mul(x, i)  y = Mul(g, u)"
)


def model(body, opset=13, io=IO, **changed):
    """The epsilon is large, so that a wrong one shows."""
    numbers = {"one": 1.0, "two": 2.0, "eps": 0.25, "minus": -0.5, "g": (8,), "b": (8,)}
    return build(body, io, opset=opset, ir=10, **numbers | changed)


@pytest.mark.parametrize(
    "body",
    [
        PYTORCH,
        TENSORFLOW,
        VARIANCE + "y = Div(d, r)",
        VARIANCE + "u = Div(d, r)  s = Mul(g, u)  y = Add(b, s)",
        VARIANCE + "again = Sub(x, m)  s = Mul(again, g)  y = Div(s, r)",
        PYTORCH.replace("r = Sqrt(e)", "r = Pow(e, minus)").replace("Div(d, r)", "Mul(r, d)"),
        PYTORCH.replace("[-1]", "[2]"),
        PYTORCH.replace("[-1]", "[1,2]"),
    ],
)
def test_layer_norm_is_found_however_it_is_arranged(body):
    assert forms("fuse_layer_norm", model(body)) == ["LayerNormalization"]


@pytest.mark.parametrize("body", [FLAX, FLAX.replace("Max(zero, raw)", "Identity(raw)")])
def test_layer_norm_is_found_with_a_variance_in_one_pass_and_means_that_drop_their_axes(body):
    assert forms("fuse_layer_norm", model(body, **FLAX_NUMBERS)) == ["LayerNormalization"]


@pytest.mark.parametrize(
    ("body", "changed"),
    [
        (FLAX, {"zero": 0.5}),
        (FLAX, {"eighth": 0.1}),
        (FLAX, {"kept": [0, 1, 8]}),
        (FLAX.replace("Sub(m2, mm)", "Add(m2, mm)"), {}),
        (FLAX.replace("Max(", "Min("), {}),
        (FLAX.replace("Mul(x, x)", "Abs(x)"), {}),
        (FLAX.replace("(q, last)", "(q, rows)"), {"rows": [1]}),
        (FLAX.replace("Unsqueeze(m, last)", "Unsqueeze(m, rows)"), {"rows": [1]}),
    ],
)
def test_what_is_nearly_a_norm_in_one_pass_is_left(body, changed):
    assert forms("fuse_layer_norm", model(body, **FLAX_NUMBERS | changed)) == []


def test_a_norm_over_channels_is_done_between_transposes():
    channels = model(PYTORCH.replace("[-1]", "[1]"), g=(8, 1), b=(8, 1))
    assert forms("fuse_layer_norm", channels) == ["Transpose LayerNormalization Transpose"]


def test_a_scale_along_another_axis_stays_outside():
    assert forms("fuse_layer_norm", model(PYTORCH, g=(8, 1))) == ["LayerNormalization Mul Add"]


def test_a_result_that_another_node_reads_ends_the_norm():
    body = VARIANCE + "u = Div(d, r)  s = Mul(u, g)  y = Max(s, u)"
    assert forms("fuse_layer_norm", model(body)) == ["LayerNormalization Mul Max"]


@pytest.mark.parametrize(
    ("body", "changed"),
    [
        (PYTORCH.replace("[-1]", "[1]", 1), {}),
        (PYTORCH.replace("[-1]>(q)", "[1]>(q)"), {}),
        (PYTORCH.replace("Pow(d,", "Pow(x,"), {}),
        (PYTORCH.replace("Div(d,", "Div(x,"), {}),
        (PYTORCH.replace("Sub(x, m)", "Add(x, m)"), {}),
        (PYTORCH.replace("Div(d, r)", "Mul(d, r)"), {}),
        (PYTORCH.replace("e = Add(v, eps)  r = Sqrt(e)", "e = Sqrt(v)  r = Add(e, eps)"), {}),
        (PYTORCH.replace("e = Add(v, eps)", "z = Mul(v, more)  e = Add(z, eps)"), {"more": 8 / 7}),
        (PYTORCH, {"two": 4.0}),
        (PYTORCH, {"eps": [0.25] * 7 + [0.5]}),
    ],
)
def test_what_is_nearly_a_layer_norm_is_left(body, changed):
    assert forms("fuse_layer_norm", model(body, **changed)) == []


def test_a_mean_that_drops_its_axis_is_taken_from_other_rows():
    square = "(float[8,8] x) => (float[8,8] y)"
    assert forms("fuse_layer_norm", model(PYTORCH.replace("[-1]", "[-1], keepdims=0"), io=square)) == []


@pytest.mark.parametrize(
    "body",
    [
        RMS,
        RMS.replace("Div(one, r)", "Reciprocal(r)").replace("Pow(x, two)", "Mul(x, x)"),
        RMS.replace("i = Div(one, r)  u = Mul(x, i)", "u = Div(x, r)"),
        "c = Cast<to=1>(x)  " + RMS.replace("Pow(x,", "Pow(c,"),
    ],
)
def test_rms_norm_is_found_however_it_is_arranged(body):
    assert forms("fuse_rms_norm", model(body)) == ["RMSNormalization"]


@pytest.mark.parametrize(
    ("body", "changed"),
    [
        (RMS, {"two": 4.0}),
        (RMS.replace("ReduceMean", "ReduceMax"), {}),
        ("z = Relu(x)  " + RMS.replace("Mul(x, i)", "Mul(z, i)"), {}),
    ],
)
def test_what_is_nearly_an_rms_norm_is_left(body, changed):
    assert forms("fuse_rms_norm", model(body, **changed)) == []


def test_an_rms_norm_is_no_layer_norm_but_can_be_made_from_one():
    assert forms("fuse_layer_norm", model(RMS)) == []
    assert forms("rms_norm_as_layer_norm", model(RMS)) == ["Mul Concat LayerNormalization Slice Mul"]


@pytest.mark.parametrize(
    ("rule", "node", "opset", "shape"),
    [
        ("decompose_layer_norm", "LayerNormalization<epsilon=0.25>(x, g, b)", 17, (8,)),
        ("decompose_layer_norm", "LayerNormalization<axis=1>(x, g)", 18, (8, 8)),
        ("decompose_rms_norm", "RMSNormalization<epsilon=0.25>(x, g)", 23, (8,)),
    ],
)
def test_a_norm_is_decomposed_with_either_mean_and_any_of_three_divisions(rule, node, opset, shape):
    found = forms(rule, model(f"y = {node}", opset, "(float[2,8,8] x) => (float[2,8,8] y)", g=shape))
    assert len(found) == 6 and not any("Normalization" in ops for ops in found)


def test_a_decomposed_half_norm_does_not_overflow():
    io, scale = "(float16[2,8] x) => (float16[2,8] y)", np.ones(8, np.float16)
    feeds = {"x": noise("x", (2, 8), np.float16) * 1000}
    found = forms("decompose_layer_norm", model("y = LayerNormalization(x, g)", 18, io, g=scale), feeds, 2e-3)
    assert found[0].startswith("Cast ReduceMean")


def test_a_norm_whose_mean_is_read_stays_whole():
    assert forms("decompose_layer_norm", model("z, m = LayerNormalization(x, g)  y = Add(z, m)", 17)) == []


@pytest.mark.parametrize(
    ("body", "shape", "found"),
    [
        (PYTORCH, "2,3,width", ["LayerNormalization Mul Add"]),  # the gain shows that the width is not 0
        (VARIANCE.replace("[-1]", "[2,3]") + "y = Div(d, r)", "2,3,h,w", ["LayerNormalization"]),
        (VARIANCE + "y = Div(d, r)", "2,length", []),  # LayerNormalization fails on no values
    ],
)
def test_a_norm_over_a_dynamic_size_is_fused_unless_that_may_be_empty(body, shape, found):
    feeds = {"x": noise("x", [int(size) if size.isdigit() else 8 for size in shape.split(",")])}
    assert forms("fuse_layer_norm", model(body, io=f"(float[{shape}] x) => (float[] y)"), feeds) == found


def test_an_instance_norm_of_an_image_of_any_size_is_a_layer_norm_or_two_pools():
    source = model("y = InstanceNormalization<epsilon=0.25>(x, g, b)", io="(float[n,8,h,w] x) => (float[] y)")
    assert forms("instance_norm_as_layer_norm", source) == ["LayerNormalization Mul Add"]
    assert any(ops.count("GlobalAveragePool") == 2 for ops in forms("decompose_instance_norm", source))
