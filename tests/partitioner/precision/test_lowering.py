"""Nodes in a given precision, judged by plain onnxruntime and against its own quantiser."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper
from onnxruntime import quantization

from partitioner import partition
from tests.support.calibration import Feeds
from tests.support.judge import least_sqnr_with, part_files, run_chain, run_plain, session, sqnr
from tests.support.models import branch, build, change_weight, noise, normal, save
from tests.support.networks import (
    IMAGES,
    OTHER_IMAGES,
    OTHER_ROWS,
    ROWS,
    WIDE,
    cnn,
    ops_in,
    precisions_in,
    samples,
    with_outliers,
)
from verifier import verify

ALL = ["w8a8", "w8a16", "fp16", "fp32"]
LEAST_DB = {"w8a8": 20, "w8a16": 36, "fp16": 55, "fp32": 120}


def pinned(model, pins, inputs, precisions=ALL, **options):
    """Split with these nodes' precisions pinned, and no limit that would raise any other."""
    lists = {each: [name for name, own in pins.items() if own == each] for each in set(pins.values())}
    lines = ["[devices.npu]", 'ops = ["*"]', f"precision = {precisions}", "[devices.npu.pin_precision]"]
    Path("npu.toml").write_text("\n".join([*lines, *(f"{key} = {names}" for key, names in lists.items())]))
    return partition(save(model), devices="npu.toml", inputs=inputs, min_sqnr=-100, force=True, **options)


def stored(path=None):
    return {
        each.name: numpy_helper.to_array(each)
        for each in onnx.load(path or part_files("parts")[0]).graph.initializer
    }


@pytest.mark.parametrize("opset", [11, 18, 21])
@pytest.mark.parametrize("precision", ALL)
def test_a_whole_model_in_one_precision_is_valid_and_keeps_its_names(precision, opset):
    model = cnn(opset=opset, ir=10 if opset > 20 else 7)
    manifest = partition(save(model), ops="npu=*", precision=f"npu={precision}", inputs=IMAGES)
    onnx.checker.check_model(part_files("parts")[0], full_check=True)
    assert {precisions_in()[node.name] for node in model.graph.node} == {precision}
    assert manifest.precision_shares == {"npu": {precision: 1}}
    assert least_sqnr_with(session, OTHER_IMAGES) >= LEAST_DB[precision]
    assert verify("model.onnx", "parts", inputs=IMAGES[:2]).passed


@pytest.mark.parametrize("seed", range(8))
def test_any_mix_of_precisions_is_valid_and_no_worse_than_8_bits(seed):
    model, draw = cnn(), np.random.default_rng(seed)
    pins = {node.name: str(draw.choice(ALL)) for node in model.graph.node}
    pins["Mul_m"] = pins["Sigmoid_s"]
    pinned(model, pins, IMAGES)
    onnx.checker.check_model(part_files("parts")[0], full_check=True)
    # With no weight, a float32 node between two integer ones cannot be told from them.
    assert {name: own for name, own in pins.items() if own != "fp32"}.items() <= precisions_in().items()
    assert least_sqnr_with(session, OTHER_IMAGES) >= LEAST_DB["w8a8"]
    result = verify("model.onnx", "parts", inputs=IMAGES[:2])
    assert result.passed and not result.warnings


def test_ranges_and_weights_are_those_of_onnxruntimes_quantiser():
    model = build("a = MatMul(x, u)  t = Abs(a)  y = MatMul(t, v)", WIDE, u=(32, 32), v=(32, 32))
    partition(save(model), ops="npu=*", precision="npu=w8a8", inputs=ROWS[:1] * 4)  # which needs no headroom
    unsigned = quantization.QuantType.QUInt8
    quantization.quantize_static(
        "model.onnx", "own.onnx", Feeds(ROWS[:1]), per_channel=True, activation_type=unsigned
    )
    got, expected = stored(), stored("own.onnx")
    for name in ("x_scale", "x_zero_point", "a_scale", "a_zero_point", "y_scale", "u_scale", "v_quantized"):
        np.testing.assert_allclose(got[name], expected[name], rtol=1e-6, err_msg=name)


def test_outliers_move_into_the_weights_where_a_neighbour_is_wider():
    products = {"MatMul_a": "w8a8", "MatMul_y": "w8a8"}
    pinned(with_outliers(), products | {"LeakyRelu_g": "w8a8"}, ROWS)
    plain = least_sqnr_with(session, OTHER_ROWS)
    assert "Mul" not in ops_in()
    pinned(with_outliers(), products | {"LeakyRelu_g": "w8a16"}, ROWS)
    assert ops_in()["Mul"] == 2 and products.items() <= precisions_in().items()
    assert least_sqnr_with(session, ROWS[::2]) > max(plain + 15, 30)
    assert verify("model.onnx", "parts", inputs=ROWS[:2]).passed


def test_a_device_with_no_mul_gets_none():
    manifest = partition(
        save(with_outliers()), ops="npu=MatMul,LeakyRelu", precision="npu=w8a8,w8a16", inputs=ROWS, min_sqnr=5
    )
    assert "Mul" not in ops_in() and len(manifest.parts) == 1


def test_the_offset_that_rounding_a_weight_gives_is_taken_out_of_the_bias():
    # Every weight but the largest is a third of a step above a whole one, and every input is near 5.
    weight = np.full((4, 64, 1, 1), 1 / 127 / 3, np.float32)
    weight[:, 0] = 1
    model = build("y = Conv(x, k)", "(float[1,64,4,4] x) => (float[1,4,4,4] y)", k=weight)
    inputs = [{"x": 5 + each["x"] / 10} for each in samples(1, 64, 4, 4)]
    partition(save(model), ops="npu=*", precision="npu=w8a16", inputs=inputs)
    error = run_chain(inputs[1])["y"] - run_plain("model.onnx", inputs[1])["y"]
    assert abs(error.mean()) < 0.01 * (5 * 63 / 127 / 3)


def test_a_large_bias_beside_tiny_weights_does_not_overflow():
    model = build(
        "y = Gemm(x, u, b)", "(float[8,32] x) => (float[8,4] y)", u=noise("u", (32, 4)) / 1e7, b=(4,)
    )
    partition(save(model), ops="npu=*", precision="npu=w8a16", inputs=samples(8, 32))
    assert least_sqnr_with(session, samples(8, 32)) > 70


@pytest.mark.parametrize("precision", ["w8a8", "fp16"])
def test_sizes_settings_and_bodies_keep_their_floats(precision):
    body = f"""a = Conv(x, k)  shape = Shape(a)  sizes = Cast<to=1>(shape)  more = Mul(sizes, factors)
        whole = Cast<to=7>(more)  big = Resize(a, "", "", whole)  up = Resize(big, "", factors)
        rows = Reshape(up, flat)  y = If(yes) {branch("out = Neg(rows)", "out = Abs(rows)")}"""
    factors = np.float32([1, 1, 33, 1])
    model = build(
        body, "(float[1,2,n,4] x) => (float[?,4] y)", k=(2, 2, 1, 1), factors=factors, flat=[-1, 4], yes=True
    )
    inputs = [{"x": normal(1, 2, 1 + seed % 3, 4, seed=seed)} for seed in range(12)]
    partition(save(model), precision=f"cpu={precision},fp32", inputs=inputs)
    assert precisions_in()["Resize_up"] == precision and precisions_in()["Mul_more"] == "fp32"
    assert least_sqnr_with(session, inputs[::2]) > 30


@pytest.mark.parametrize("ir", [3, 8])
def test_weights_that_are_listed_as_inputs_shared_or_computed_are_quantised(ir):
    body = "t = Transpose(u)  a = MatMul(x, u)  b = MatMul(a, t)  y = MatMul(b, u)"
    model = build(body, WIDE, u=(32, 32), ir=ir, opset=8 if ir == 3 else 17)
    model.graph.input.append(onnx.helper.make_tensor_value_info("u", 1, [32, 32]))
    manifest = partition(save(model), precision="cpu=w8a8", inputs=ROWS)
    assert manifest.precision_shares == {"cpu": {"w8a8": 1}}
    assert all(each.dtype != np.float32 for each in stored().values() if each.ndim > 1)
    assert least_sqnr_with(session, OTHER_ROWS) > 20
    assert verify("model.onnx", "parts", inputs=ROWS[:2]).passed


def test_on_the_cpu_no_sum_of_two_products_can_saturate_16_bits():
    partition(save(cnn()), precision="cpu=w8a8,fp32", inputs=IMAGES)
    weights = [each for each in stored().values() if each.dtype == np.int8 and each.ndim > 1]
    assert len(weights) == 3 and all(2 * 255 * np.abs(each.astype(int)).max() < 2**15 for each in weights)


def test_an_output_that_is_also_read_keeps_its_value():
    model = build(
        "a = MatMul(x, u)  y = Relu(a)", "(float[1,8,32] x) => (float[1,8,32] a, float[1,8,32] y)", u=(32, 32)
    )
    for precision in ("w8a8", "fp16"):
        partition(save(model), precision=f"cpu={precision}", inputs=ROWS, force=True)
        got, expected = run_chain(ROWS[0]), run_plain("model.onnx", ROWS[0])
        assert min(sqnr(got[name], expected[name]) for name in "ay") > 25


@pytest.mark.parametrize("weight", ["u_quantized", "v_quantized"])
def test_verify_still_finds_a_lost_row_of_a_weight_whose_channels_are_scaled(weight):
    pinned(with_outliers(), {"MatMul_a": "w8a8", "LeakyRelu_g": "w8a16", "MatMul_y": "w8a8"}, ROWS)
    change_weight(
        "parts/part_0_npu.onnx", weight, lambda values: values * np.int8(np.arange(32) != 9)[:, None]
    )
    result = verify("model.onnx", "parts", inputs=ROWS[:2])
    assert result.verdict == "fail" and result.blame.op == "MatMul"


def test_a_float_product_between_integer_ones_stays_so_in_a_default_session():
    model = build(
        "a = Conv(x, k)  b = Conv(a, j)  y = Conv(b, k)",
        "(float[1,4,8,8] x) => (float[1,4,8,8] y)",
        k=(4, 4, 1, 1),
        j=(4, 4, 1, 1),
    )
    pinned(model, {"Conv_b": "fp32"}, IMAGES)
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = "optimised.onnx"
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    onnxruntime.InferenceSession(part_files("parts")[0], options)
    ops = [node.op_type for node in onnx.load("optimised.onnx").graph.node]
    assert (ops.count("QLinearConv"), ops.count("Conv")) == (2, 1)


@pytest.mark.parametrize(
    "activation",
    ["Relu(a)", "HardSwish(a)", "HardSigmoid(a)", "Gelu(a)", "Tanh(a)", "Sigmoid(a)", "Mul(a, s)"],
)
def test_no_steps_are_spent_on_what_an_activation_flattens(activation):
    offsets = np.float32([-400, *[0] * 31])
    body = f"a = Gemm(x, u, b)  {'s = Sigmoid(a)' * ('s)' in activation)}  y = {activation}"
    model = build(body, "(float[8,32] x) => (float[8,32] y)", opset=20, u=noise("u", (32, 32)) / 3, b=offsets)
    inputs = samples(8, 32)
    partition(save(model), ops="npu=*", precision="npu=w8a8", inputs=inputs)
    assert least_sqnr_with(session, inputs[::2]) > 30
    assert verify("model.onnx", "parts", inputs=inputs[:2]).passed


def test_a_matmuls_weight_has_8_bits_on_either_side_and_at_any_rank():
    model = build("a = MatMul(left, x)  y = MatMul(a, stack)", WIDE, left=(8, 8), stack=(1, 32, 32))
    partition(save(model), ops="npu=*", precision="npu=w8a16", inputs=ROWS)
    assert {each.itemsize for each in stored().values() if each.size > 1} == {1}
    assert least_sqnr_with(session, OTHER_ROWS) > 35
