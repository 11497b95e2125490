"""A quantiser's range may leave out what a Relu drops, and may be ruined by a mask's filler."""

import numpy as np
import pytest
from onnxruntime import quantization

from tests.support.calibration import Feeds
from tests.support.judge import run_plain, sqnr
from tests.support.models import build, normal, pair, save
from verifier import verify
from verifier.report.text import curve_misses_the_error

IO = "(float[1,3,8,8] x) => (float[1,8,?,?] y)"
SAMPLES = [{"x": normal(1, 3, 8, 8, seed=seed) * 3} for seed in range(2)]
KERNEL = np.round(normal(8, 3, 1, 1) * 32).astype(np.int8)
SUMS = np.einsum("oi,nihw->nohw", KERNEL[..., 0, 0] / 32, np.concatenate([each["x"] for each in SAMPLES]))
STEP = 6 / 255
QUANTIZED = """k = DequantizeLinear(stored, unit)  a = Conv(x, k)
    q = QuantizeLinear(a, step, z)  d = DequantizeLinear(q, step, z)"""


def conv_row(tail):
    """Quantise a Conv's result to the range 0 to 6, and return the verdict and that layer's figures."""
    bounds = {"zero": 0.0, "six": 6.0}
    source = build(f"a = Conv(x, k)  {tail.replace('@', 'a')}", IO, k=KERNEL / np.float32(32), **bounds)
    scales = {"stored": KERNEL, "unit": 1 / 32, "step": STEP, "z": np.uint8(0)}
    part = build(f"{QUANTIZED}  {tail.replace('@', 'd')}", IO, **scales, **bounds)
    result = verify(source, part, inputs=SAMPLES, min_sqnr=25, layers=True)
    return result, next(row for row in result.layers.rows if row.node == "Conv_a")


@pytest.mark.parametrize(
    ("tail", "low", "high"),
    [
        ("y = Clip(@, zero, six)", 0, 6),
        (
            "p = MaxPool<kernel_shape=[2,2]>(@)  t = Transpose<perm=[0,1,3,2]>(p)  y = Clip(t, zero, six)",
            0,
            6,
        ),
        ("y = Relu(@)", 0, np.inf),
        ("y = Clip(@, , six)", -np.inf, 6),
        ("r = Clip(@, zero, six)  y = Add(r, @)", -np.inf, np.inf),
        ("y = LeakyRelu(@)", -np.inf, np.inf),
    ],
)
def test_only_the_clipping_that_a_reader_can_see_counts(tail, low, high):
    result, row = conv_row(tail)
    seen = np.clip(SUMS, low, high)
    expected = sqnr(np.clip(np.round(SUMS / STEP), 0, 255) * STEP, seen)
    assert [row.own_sqnr_db, row.sqnr_db] == [pytest.approx(expected, abs=0.1)] * 2
    assert row.clipped_share == pytest.approx(np.mean((seen < -STEP) | (seen > 6 + STEP)), abs=1e-3)
    assert (row.min, row.max) == pytest.approx((SUMS.min(), SUMS.max()), rel=1e-5)
    assert result.passed == ((low, high) == (0, 6))


MASKS = {
    "added": "hidden = Sub(one, mask)  bias = Mul(hidden, filler)  t = Add(s, bias)",
    "selected": "is_seen = Cast<to=9>(mask)  t = Where(is_seen, s, filler)",
}


@pytest.mark.parametrize("filler", [np.finfo(np.float32).min, -1e9, -1e4])
@pytest.mark.parametrize("form", MASKS)
def test_a_quantised_filler_is_ranked_first_and_named(form, filler):
    body = f"s = MatMul(x, u)  {MASKS[form]}  p = Softmax(t)  y = MatMul(p, v)"
    io = "(float[1,8,8] x, float[1,8] mask) => (float[1,8,8] y)"
    save(build(body, io, u=normal(8, 8), v=normal(8, 8, seed=1), one=1.0, filler=np.float32(filler)))
    masks = (np.float32([np.arange(8) < 3 + seed % 5]) for seed in range(8))
    samples = [{"x": normal(1, 8, 8, seed=seed), "mask": mask} for seed, mask in enumerate(masks)]
    quantization.quantize_static("model.onnx", "int8.onnx", Feeds(samples))
    assert sqnr(*(run_plain(each, samples[0])["y"] for each in ("int8.onnx", "model.onnx"))) < 5
    result = verify("model.onnx", "int8.onnx", inputs=samples, config="int8", layers=True)
    assert {result.blame.tensor, result.layers.rows[0].tensor} <= {"bias", "t", "p"}
    assert "filler" in result.blame.reason
    assert not curve_misses_the_error(result.layers)


@pytest.mark.parametrize(("largest", "verdict"), [(60, "pass"), (45, "inconclusive")])
def test_a_range_that_clips_one_large_value_of_the_last_sample_is_in_doubt(largest, verdict):
    io, rounding = (
        "(float[1,512] x) => (float[1,512] y)",
        "q = QuantizeLinear(a, s, z)  b = DequantizeLinear(q, s, z)",
    )
    constants = {"s": largest / 127, "z": np.int8(0)}
    source, other = pair("a = Neg(x)  @  y = Neg(b)", "b = Identity(a)", rounding, io, **constants)
    usual = [normal(1, 512, seed=seed) * 3 for seed in range(3)]
    usual[2][0, 7] = 60
    assert verify(source, other, inputs=[{"x": each} for each in usual]).verdict == verdict
