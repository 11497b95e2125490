"""Under a preset, rounding must explain every change."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnxruntime import quantization
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from onnxruntime.transformers.float16 import convert_float_to_float16

from tests.support.calibration import Feeds
from tests.support.judge import run_plain
from tests.support.messages import facts, kinds
from tests.support.models import build, normal, pair, save
from verifier import verify
from verifier.diagnosis.layer_check import SampleError
from verifier.diagnosis.probes import Differs, ProbeWarning, Unproven

MODELS = {
    "MatMul": ("y = MatMul(x, w)", (8, 32), (32, 32)),
    "Gemm": ("y = Gemm<transB=1>(x, w)", (8, 32), (32, 32)),
    "plain Gemm": ("y = Gemm(x, w)", (8, 32), (32, 32)),
    "Conv": ("y = Conv<pads=[1,1,1,1]>(x, w)", (1, 8, 6, 6), (8, 8, 3, 3)),
}


def quantized(op, form, per_channel):
    body, shape, weight = MODELS[op]
    sizes = ",".join(map(str, shape))
    save(build(body, f"(float[{sizes}] x) => (float[{sizes}] y)", w=normal(*weight)))
    if form == "dynamic":
        kind = quantization.QuantType.QUInt8
        quantization.quantize_dynamic("model.onnx", "int8.onnx", per_channel=per_channel, weight_type=kind)
    else:
        options = {"quant_format": quantization.QuantFormat[form], "per_channel": per_channel}
        feeds = Feeds({"x": np.random.default_rng(n).normal(size=shape).astype("f")} for n in range(9))
        quantization.quantize_static("model.onnx", "int8.onnx", feeds, **options)
    return onnx.load("int8.onnx")


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("form", ["dynamic", "QDQ", "QOperator"])
@pytest.mark.parametrize("op", MODELS)
def test_a_weight_that_is_a_little_wrong_does_not_pass_and_a_rounded_one_does(op, form, per_channel):
    model = quantized(op, form, per_channel)
    right = verify("model.onnx", model, config="int8")
    assert (right.verdict, right.warnings) == ("pass", [])
    weight = next(tensor for tensor in model.graph.initializer if len(tensor.dims) > 1)
    steps = numpy_helper.to_array(weight)
    weight.CopyFrom(numpy_helper.from_array(steps // 16 * 16 + 8, weight.name))
    result = verify("model.onnx", model, config="int8")
    assert not result.passed and not any(row.metrics.status == "fail" for row in result.rows)


@pytest.mark.parametrize(
    ("source", "other"),
    [
        ("a = MatMul(x, w)  y = Mul(a, two)", "d = DequantizeLinear(q, s)  y = MatMul(x, d)"),
        ("y = MatMul(x, w)", "h = Div(x, two)  d = DequantizeLinear(q, s)  y = MatMul(h, d)"),
    ],
    ids=["folded", "smoothed"],
)
def test_a_weight_that_took_in_a_factor_is_not_named(source, other):
    w, io = normal(32, 32), "(float[8,32] x) => (float[8,32] y)"
    weights = {"w": w, "two": 2.0, "q": np.rint(w * 2 / 0.4).astype(np.int8), "s": 0.4}
    result = verify(build(source, io, **weights), build(other, io, **weights), config="int8")
    assert (result.verdict, result.warnings) == ("pass", [])


def in_form(source, form, samples=(), **options):
    """Seven-bit weights, so that no CPU saturates."""
    save(source, "float.onnx")
    if form == "float":
        return onnx.load("float.onnx")
    if form == "float16":
        return convert_float_to_float16(onnx.load("float.onnx"), keep_io_types=True)
    if form == "4 bits":
        quantizer = MatMulNBitsQuantizer("float.onnx", block_size=16, is_symmetric=False)
        quantizer.process()
        return quantizer.model.model
    if form == "dynamic":
        quantization.quantize_dynamic("float.onnx", "int8.onnx", reduce_range=True, **options)
    else:
        options |= {"quant_format": quantization.QuantFormat[form], "reduce_range": True}
        quantization.quantize_static("float.onnx", "int8.onnx", Feeds(samples), **options)
    return onnx.load("int8.onnx")


def noise(*shape, count=8, offset=0):
    return [{"x": np.random.default_rng(n).normal(offset, 1, shape).astype("f")} for n in range(count)]


def explanation(result):
    return result.blame.reason.facts["where"].facts["explanation"]


LOWER = ["float16", "dynamic", "QDQ", "QOperator"]
TWO_LAYERS = "a = MatMul(x, w)  r = Relu(a)  y = MatMul(r, v)", "(float[8,32] x) => (float[8,32] y)"
W, V = normal(2, 32, 32) / 6


@pytest.mark.parametrize("form", LOWER)
@pytest.mark.parametrize("axis", [0, 1])
def test_one_lost_row_or_column_among_thousands_fails_though_the_outputs_meet_the_preset(form, axis):
    shape = (8000, 16) if axis == 0 else (16, 8000)
    weight, samples = normal(*shape), noise(8, shape[0])
    damaged = np.where((np.indices(shape)[axis] == 1234), 0, weight).astype("f")
    io = f"(float[8,{shape[0]}] x) => (float[8,{shape[1]}] y)"
    source, other = (build("y = MatMul(x, w)", io, w=w) for w in (weight, damaged))
    assert verify(source, in_form(source, form, samples), inputs=samples).verdict == "pass"
    result = verify(source, in_form(other, form, samples), inputs=samples)
    assert not any(row.metrics.status == "fail" for row in result.rows)
    assert explanation(result).kind is SampleError.WRONG_WEIGHT
    assert (explanation(result).facts["axis"], explanation(result).facts["position"]) == (axis, 1234)


@pytest.mark.parametrize("form", [*LOWER, "4 bits"])
def test_a_weight_that_is_too_large_does_not_pass_with_no_flag(form):
    samples, source = noise(8, 32), build(*TWO_LAYERS, w=W, v=V)
    assert verify(source, in_form(source, form, samples)).verdict == "pass"
    result = verify(source, in_form(build(*TWO_LAYERS, w=W, v=V * 1.15), form, samples))
    if form == "4 bits":  # it is less than a step, so that might be retraining
        assert facts(result.advice, Unproven.CHANGED_LAYER)["tensor"] == "y"
    else:
        assert (result.verdict, result.blame.tensor) == ("fail", "y")


@pytest.mark.parametrize("form", ["dynamic", "QDQ", "QOperator"])
@pytest.mark.parametrize("scale", ["w_scale", "v_scale"])
def test_a_scale_that_is_off_by_little_more_than_the_rounding_does_not_pass(form, scale):
    samples, source = noise(8, 32), build(*TWO_LAYERS, w=W, v=V)
    other = in_form(source, form, samples)
    tensor = next(each for each in other.graph.initializer if each.name == scale)
    tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor) * np.float32(1.05), scale))
    assert not verify(source, other, inputs=samples).passed


@pytest.mark.parametrize("form", ["float", *LOWER])
@pytest.mark.parametrize("spread", [1.1, 1.5, 10])
@pytest.mark.parametrize("channels", [1, 32])
def test_equalisation_passes(form, spread, channels):
    gains = np.ones(32, "f")
    gains[:channels] = spread ** np.linspace(1, -1, channels)
    samples, source = noise(8, 32), build(*TWO_LAYERS, w=W * gains, v=V / gains[:, None])
    result = verify(source, in_form(build(*TWO_LAYERS, w=W, v=V), form, samples), inputs=samples)
    assert (result.verdict, result.warnings) == ("pass", [])


SMOOTHED = (
    """n = LayerNormalization(x, g)  q = MatMul(n, w)  k = MatMul(n, v)  p = Add(q, k)  y = Add(p, @)"""
)


@pytest.mark.parametrize("form", ["dynamic", "QDQ"])
@pytest.mark.parametrize("spread", [1.3, 3])
@pytest.mark.parametrize(("skipped", "passes"), [("x", True), ("n", False)])
def test_smoothing_passes_unless_a_skip_connection_gets_the_factor_too(form, spread, skipped, passes):
    gains, samples = np.float32(spread ** np.linspace(1, -1, 32)), noise(8, 32)
    body, io = SMOOTHED.replace("@", skipped), TWO_LAYERS[1]
    source = build(body, io, g=gains, w=W / gains[:, None], v=V / gains[:, None])
    smoothed = build(body, io, g=np.ones(32, "f"), w=W, v=V)
    other = in_form(smoothed, form, samples)
    assert {verify(source, other, inputs=each).passed for each in (samples, *samples)} == {passes}


@pytest.mark.parametrize("form", ["dynamic", "QDQ"])
@pytest.mark.parametrize("is_given", [True, False])
def test_bias_correction_passes_and_a_lost_bias_does_not(form, is_given):
    samples, bias = noise(8, 32, offset=1), normal(32) / 2
    body, io = "h = MatMul(x, w)  y = Add(h, b)", TWO_LAYERS[1]
    source = build(body, io, w=W, b=bias)
    plain = in_form(source, form, samples)
    shift = np.mean([run_plain(source, each)["y"] - run_plain(plain, each)["y"] for each in samples], (0, 1))
    for new, passes in ((bias + shift, True), (bias * 0.5, False)):
        other = in_form(build(body, io, w=W, b=np.float32(new)), form, samples)
        assert verify(source, other, inputs=samples if is_given else None).passed == passes


def test_retrained_weights_need_real_inputs_and_a_limit():
    samples, source = noise(8, 32), build(*TWO_LAYERS, w=W, v=V)
    retrained = in_form(build(*TWO_LAYERS, w=W + V.T * 0.08, v=V), "dynamic", per_channel=True)
    for options in ({}, {"inputs": samples}, {"min_sqnr": 15}):
        assert kinds(verify(source, retrained, **options).advice) == [Unproven.CHANGED_LAYER]
    assert verify(source, retrained, inputs=samples, min_sqnr=15).passed


def test_a_changed_layer_is_named_beside_an_idle_output_that_is_also_in_doubt():
    body = "y = MatMul(x, w)  a = Sub(x, b)  r = Relu(a)  z = MatMul(r, v)"
    io, weights = "(float[8,32] x) => (float[8,32] y, float[8,32] z)", {"v": normal(32, 32), "b": 15.0}
    w = normal(32, 32, seed=1)
    source, retrained = (
        build(body, io, w=each, **weights) for each in (w, w + normal(32, 32, seed=2) * 0.08)
    )
    result = verify(source, in_form(retrained, "dynamic", per_channel=True))
    assert result.verdict == "inconclusive" and Unproven.IDLE_OUTPUT in kinds(result.advice)
    assert facts(result.warnings, ProbeWarning.LAYER)["tensor"] == "y"


def test_a_layer_that_stayed_in_float32_has_no_rounding_to_hide_behind():
    source, other = pair(
        "a = MatMul(x, w)  @", "s = Sigmoid(a)  y = Mul(a, s)", "y = Relu(a)", TWO_LAYERS[1], w=W * 3
    )
    result = verify(source, in_form(other, "dynamic"))
    assert (result.verdict, result.blame.tensor) == ("fail", "y")


def test_a_float_weight_that_lost_its_small_values_does_not_pass_for_a_rounded_one():
    weight = W.copy()
    weight[0, 0] = 30 * np.abs(W).max()  # which makes a step of 8 bits larger than what is pruned
    pruned = np.where(np.abs(weight) < np.percentile(np.abs(weight), 25), 0, weight)
    source, other = (build("y = MatMul(x, w)", TWO_LAYERS[1], w=each) for each in (weight, pruned))
    assert kinds(verify(source, other, config="int8").advice) == [Unproven.CHANGED_LAYER]


def test_weights_that_were_rounded_but_are_stored_as_floats_pass_the_preset():
    step = np.abs(W).max() / 63
    source, other = (build(*TWO_LAYERS, w=w, v=V) for w in (W, np.rint(W / step) * step))
    assert verify(source, other, config="int8").verdict == "pass"


ONE_HOT = {
    "OneHot": "h = OneHot(ids, depth, pair)",
    "Equal": "u = Unsqueeze(ids, last)  e = Equal(u, classes)  h = Cast<to=1>(e)",
    "Range": "r = Range(zero, depth, one)  u = Unsqueeze(ids, last)  e = Equal(r, u)  h = Cast<to=1>(e)",
}


@pytest.mark.parametrize("way", ONE_HOT)
@pytest.mark.parametrize("gain", [0, 1.1])
def test_a_changed_row_of_a_table_that_a_one_hot_product_reads_fails(way, gain):
    numbers = {"depth": 3000, "last": [-1], "classes": range(3000), "zero": 0, "one": 1}
    weights = {name: np.array(value, np.int64) for name, value in numbers.items()} | {
        "pair": np.float32([0, 1])
    }
    table, io = normal(3000, 4), "(int64[1,L] ids) => (float[1,L,4] y)"
    source, other = (
        build(f"{ONE_HOT[way]}  y = MatMul(h, table)", io, table=each, **weights)
        for each in (table, table * np.where(np.arange(3000) == 1234, gain, 1).astype("f")[:, None])
    )
    assert verify(source, other).verdict == "fail"


ATTENTION = """t = Transpose<perm=[0,2,1]>(x)  s = MatMul(x, t)  f = Cast<to=1>(mask)  h = Sub(one, f)
    m = Mul(h, filler)  a = Add(s, m)  p = Softmax(a)  c = MatMul(p, x)  y = MatMul(c, w)"""


@pytest.mark.parametrize("form", ["float16", "dynamic"])
@pytest.mark.parametrize(("filler", "passes"), [(-40.0, True), (-4.0, False), (0.0, False)])
def test_a_masks_filler_may_shrink_only_while_it_still_masks(form, filler, passes):
    io = "(float[1,6,32] x, int64[1,6] mask) => (float[1,6,32] y)"
    source, other = (build(ATTENTION, io, w=W, one=1.0, filler=each) for each in (-1e4, filler))
    sample = {"x": normal(1, 6, 32) / 4, "mask": np.array([[1, 1, 1, 1, 1, 0]])}
    assert verify(source, in_form(other, form), inputs=[sample]).passed == passes


@pytest.mark.parametrize(("bound", "passes"), [(6.0, True), (3.0, False)])
def test_a_clip_whose_wrong_bound_went_into_a_quantizer_does_not_pass(bound, passes):
    body, samples = "a = MatMul(x, w)  r = Clip(a, low, high)  y = MatMul(r, v)", noise(8, 32)
    source, other = (build(body, TWO_LAYERS[1], w=W * 2, v=V, low=0.0, high=each) for each in (6.0, bound))
    assert verify(source, in_form(other, "QDQ", samples), inputs=samples).passed == passes


@pytest.mark.parametrize("form", ["float16", "dynamic"])
@pytest.mark.parametrize("lost", [None, "w", "r"])
def test_a_lost_row_of_an_lstm_fails(form, lost):
    weights = dict(zip("wr", normal(2, 1, 256, 64) / 8, strict=True))
    body, io = "y = LSTM<hidden_size=64>(x, w, r)", "(float[3,1,64] x) => (float[3,1,1,64] y)"
    source = build(body, io, **weights)
    if lost:
        weights[lost][0, 100] = 0
    result = verify(source, in_form(build(body, io, **weights), form), inputs=noise(3, 1, 64))
    assert (result.verdict, result.blame and result.blame.op) == (
        ("fail", "LSTM") if lost else ("pass", None)
    )


@pytest.mark.parametrize("is_source_quantized", [False, True])
def test_an_lstms_clip_that_no_sample_reaches_fails(is_source_quantized):
    weights = dict(zip("wr", normal(2, 1, 256, 64) / 8, strict=True))
    body, io = "y = LSTM<hidden_size=64{}>(x, w, r)", "(float[3,1,64] x) => (float[3,1,1,64] y)"
    source, other = (build(body.format(clip), io, **weights) for clip in ("", ", clip=2.0"))
    source = in_form(source, "dynamic") if is_source_quantized else source
    quiet = [{"x": each["x"] / 8} for each in noise(3, 1, 64)]
    result = verify(source, in_form(other, "dynamic"), inputs=quiet)
    assert (result.verdict, result.blame.reason.facts["where"].kind) == ("fail", Differs.ON_OTHER_VALUES)


@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
@pytest.mark.parametrize(("op", "passes"), [("LeakyRelu<alpha=0.1>", True), ("LeakyRelu<alpha=0.3>", False)])
def test_a_quantized_activation_is_probed_beyond_the_samples_values(op, passes, form):
    io = "(float[8,32] x) => (float[8,32] y)"
    source, other = (build(f"y = {each}(x)", io) for each in ("LeakyRelu<alpha=0.1>", op))
    positive = [{"x": np.abs(each["x"])} for each in noise(8, 32)]
    other = in_form(other, form, noise(8, 32), activation_type=quantization.QuantType.QUInt8)
    assert verify(source, other, inputs=positive).passed == passes


def test_ops_that_only_move_quantized_integers_pass():
    body = """a = Conv(x, k)  p = MaxPool<kernel_shape=[2,2]>(a)  s = Reshape(p, shape)  y = MatMul(s, w)"""
    io = "(float[1,4,3,3] x) => (float[1,32] y)"
    source, samples = build(body, io, k=normal(8, 4, 1, 1), shape=np.array([1, 32]), w=W), noise(1, 4, 3, 3)
    other = in_form(source, "QOperator", samples, activation_type=quantization.QuantType.QUInt8)
    assert "DequantizeLinear" not in [node.op_type for node in other.graph.node[:-1]]
    assert verify(source, other, inputs=samples).verdict == "pass"


def test_a_bias_within_the_rounding_is_in_doubt_if_it_makes_the_outputs_error():
    """The second layer adds up 32 channels, so a common offset grows 32 times and the noise only 6."""
    body, io = "a = Gemm(x, w, b)  y = MatMul(a, v)", "(float[8,32] x) => (float[8,4] y)"
    samples, weights = noise(8, 32), {"w": W, "v": np.ones((32, 4), "f")}
    source, other = (build(body, io, b=np.full(32, b, "f"), **weights) for b in (0.0, 0.03))
    assert verify(source, in_form(source, "QDQ", samples), inputs=samples).passed
    result = verify(source, in_form(other, "QDQ", samples), inputs=samples)
    assert facts(result.advice, Unproven.CHANGED_LAYER)["reason"].kind is SampleError.COSTLY_BIAS


@pytest.mark.parametrize(("shift", "verdict"), [(0, "pass"), (1 / 127, "inconclusive")])
def test_a_float16_weight_that_is_shifted_as_by_a_wrong_zero_point_does_not_pass(shift, verdict):
    """A large bias hides it on noise, which has no mean. Real activations have one."""

    def layer(weight):
        body, io = "y = Gemm(x, w, b)", "(float[8,32] x) => (float[8,32] y)"
        return build(body, io, w=weight, b=np.full(32, -300, np.float32))

    weight = normal(32, 32)
    half = convert_float_to_float16(
        layer(weight + np.float32(shift * np.abs(weight).max())), keep_io_types=True
    )
    assert verify(layer(weight), half).verdict == verdict


def test_equal_weights_may_all_round_the_same_way():
    source = build(
        "y = MatMul(x, w)", "(float[8,9] x) => (float[8,9] y)", w=np.full((9, 9), 1 / 9, np.float32)
    )
    save(source)
    assert verify("model.onnx", convert_float_to_float16(source, keep_io_types=True)).passed


BODIES = {
    "If": """y = If(go) <then_branch = t () => (float[8,32] a) { a = MatMul(x, w) },
                         else_branch = e () => (float[8,32] b) { b = MatMul(x, v) }>""",
    "Loop": """y = Loop(n, go, x) <body = g (int64 i, bool c, float[8,32] s) => (bool d, float[8,32] h)
                                   { d = Identity(c)  m = MatMul(x, v)  h = Add(m, s) }>""",
}


@pytest.mark.parametrize("op", BODIES)
def test_a_model_that_is_quantized_inside_its_bodies_needs_a_limit_to_pass_and_none_to_fail(op):
    io, inputs = "(float[8,32] x, bool go) => (float[8,32] y)", {"x": normal(8, 32), "go": np.array(True)}
    source, wrong, off = (
        build(BODIES[op], io, w=W, v=v, n=np.array(2)) for v in (V, -V, V * np.float32(1.1))
    )
    for model, verdict in ((wrong, "fail"), (off, "inconclusive"), (source, "inconclusive")):
        other = in_form(model, "dynamic", extra_options={"EnableSubgraph": True})
        assert b"MatMulInteger" in other.SerializeToString()
        assert verify(source, other, inputs=inputs).verdict == verdict
    assert verify(source, other, inputs=inputs, min_sqnr=25).passed


def test_a_quantized_layer_that_drops_small_inputs_fails_though_the_sample_hardly_shows_it():
    dropping = "a = Abs(x)  g = Greater(a, least)  k = Cast<to=1>(g)  r = Mul(x, k)"
    source, other = pair(
        "@", "y = MatMul(x, w)", f"{dropping}  y = MatMul(r, w)", TWO_LAYERS[1], w=W, least=0.01
    )
    assert verify(source, in_form(other, "dynamic")).verdict == "fail"


def test_a_layer_that_is_only_rounded_coarsely_does_not_undo_an_earlier_fault():
    body = "a = MatMul(x, w)  h = MatMul(a, v)  y = MatMul(h, u)"
    lost, last = W.copy(), normal(32, 32, seed=7) / 4
    lost[:, 0] = 0
    last[0, 0] = 6  # which coarsens every step
    source, other = (build(body, TWO_LAYERS[1], w=w, v=V, u=last) for w in (W, lost))
    other = in_form(other, "dynamic", nodes_to_quantize=["MatMul_y"])
    stored = next(each for each in other.graph.initializer if each.name == "u_quantized")
    steps = numpy_helper.to_array(stored) + (normal(32, 32, seed=8) > 0.7).astype(np.int8)  # as AdaRound may
    stored.CopyFrom(numpy_helper.from_array(steps, stored.name))
    assert verify(source, other).blame.tensor == "a"


def test_added_ops_that_are_noisier_than_the_weights_rounding_leave_a_layer_in_doubt():
    coarse = "s = Sin(x)  a = Mul(s, step)  e = Mul(a, x)  r = Add(x, e)  y = MatMul(r, w)"
    source, other = pair("@", "y = MatMul(x, w)", coarse, TWO_LAYERS[1], w=W, step=0.05)
    assert not verify(source, in_form(other, "dynamic"), inputs=noise(8, 32)).passed
