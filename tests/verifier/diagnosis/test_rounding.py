"""A wrong 8-bit weight whose error the int8 preset lets through."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnxruntime import quantization

from tests.support.calibration import Feeds
from tests.support.models import build, normal, save
from verifier import verify
from verifier.diagnosis.layer_probe import SampleError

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
def test_a_weight_that_is_a_little_wrong_fails_and_a_rounded_one_passes(op, form, per_channel):
    model = quantized(op, form, per_channel)
    right = verify("model.onnx", model, config="int8")
    assert (right.verdict, right.warnings) == ("pass", [])
    weight = next(tensor for tensor in model.graph.initializer if len(tensor.dims) > 1)
    steps = numpy_helper.to_array(weight)
    weight.CopyFrom(numpy_helper.from_array(steps // 16 * 16 + 8, weight.name))
    result = verify("model.onnx", model, config="int8")
    explanation = result.blame.reason.facts["where"].facts["explanation"]
    assert result.verdict == "fail" and explanation.kind is SampleError.WRONG_WEIGHT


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
