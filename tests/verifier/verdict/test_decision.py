"""A run that cannot show the parts to be right is inconclusive, and one that can is not."""

import json
from pathlib import Path

import jsonschema
import numpy as np
import onnxruntime
import pytest

from partitioner import partition
from tests.support.judge import run_plain
from tests.support.messages import facts, kinds
from tests.support.models import build, normal, pair, save
from verifier import assert_equivalent, verify
from verifier.diagnosis.probes import Unproven
from verifier.verdict.decision import Inconclusive

SCHEMA = Path(__file__).parents[3] / "docs/schemas/report.schema.json"
WIDE = "(float[N,16] x) => (float[N,16] y)"
W = normal(16, 16) / 4
# Noise never gets past the bias.
IDLE = {
    "near zero": ("h = MatMul(x, w)  a = Sub(h, b)  y = Sigmoid(a)", WIDE),
    "constant": ("h = MatMul(x, w)  a = Sub(h, b)  y = Relu(a)", WIDE),
    "empty": (
        "h = MatMul(x, w)  a = Greater(h, b)  y = NonZero(a)  z = Neg(x)",
        "(float[N,16] x) => (int64[2,K] y, float[N,16] z)",
    ),
}


def never_finite():
    return pair("y = @(x, bad)", "Add", "Sub", WIDE, bad=np.nan)


def test_an_inconclusive_run_exits_3_says_what_would_settle_it_and_writes_its_report(run):
    source, other = never_finite()
    status, out, _ = run("verify", save(source), save(other, "other.onnx"))
    assert status == 3 and out.startswith("INCONCLUSIVE: ") and "--inputs" in out.split("\n")[2]
    report = json.loads(Path("reports/model/report.json").read_text())
    jsonschema.validate(report, json.loads(SCHEMA.read_text()))
    assert (report["verdict"], report["blame"], len(report["advice"])) == ("inconclusive", None, 1)
    assert '<span class="verdict">inconclusive</span>' in Path("reports/model/report.html").read_text("utf-8")


def test_an_inconclusive_result_is_no_pass_in_python():
    result = verify(*never_finite())
    assert not result.passed and not result and kinds(result.advice) == [Inconclusive.NOTHING_FINITE]
    with pytest.raises(AssertionError, match="INCONCLUSIVE"):
        assert_equivalent(*never_finite())


@pytest.mark.parametrize(("body", "io"), [*IDLE.values(), ("h = MatMul(x, w)  y = Div(h, b)", WIDE)])
@pytest.mark.parametrize("bias", [15.0, np.nan])
def test_an_identical_split_on_the_cpu_is_exact_whatever_the_samples_show(body, io, bias):
    partition(save(build(body, io, w=W, b=bias)), cuts="h")
    assert verify("model.onnx", "parts").verdict == verify("model.onnx", "model.onnx").verdict == "exact"


def test_nothing_finite_on_another_backend_is_inconclusive():
    source, _ = never_finite()
    assert verify(source, source, backend="reference").verdict == "inconclusive"


@pytest.mark.parametrize("kind", IDLE)
def test_an_idle_output_is_judged_by_the_tensor_before_it(kind):
    rounded = W.astype(np.float16).astype(np.float32)
    source, right, blind = (build(*IDLE[kind], w=w, b=15.0) for w in (W, rounded, W * 0))
    real = {"x": W.T * 60}
    assert run_plain(source, real)["y"].sum() > 5 and run_plain(blind, real)["y"].sum() < 1e-3
    assert verify(source, right, config="fp16").passed
    assert verify(source, blind, config="fp16").blame.node == "MatMul_h"


def test_a_quantized_layer_that_only_ever_gets_zeros_is_inconclusive_until_real_inputs_reach_it():
    body, steps = "a = Sub(x, b)  r = Relu(a)  @  y = MatMul(r, v)", np.rint(W / 0.01).astype(np.int8)
    source, other = pair(
        body, "v = Identity(w)", "v = DequantizeLinear(q, s)", WIDE, w=W, q=steps, s=0.01, b=15.0
    )
    result = verify(source, other, config="int8")
    assert result.verdict == "inconclusive" and facts(result.advice, Unproven.IDLE_OUTPUT)["tensors"] == ["y"]
    assert verify(source, other, config="int8", inputs={"x": normal(8, 16) + 16}).verdict == "pass"


def test_a_layer_that_its_quantizer_wipes_out_is_inconclusive_until_the_user_gives_a_limit():
    body = "a = MatMul(x, w)  @  y = Add(x, b)"
    coarse = "q = QuantizeLinear(a, s, z)  b = DequantizeLinear(q, s, z)"
    source, other = pair(body, "b = Identity(a)", coarse, WIDE, w=W / 100, s=1.0, z=np.int8(0))
    real = {"x": normal(8, 16)}
    for inputs, remedy in ((None, Unproven.GIVE_INPUTS), (real, Unproven.GIVE_LIMIT)):
        result = verify(source, other, config="int8", inputs=inputs)
        assert facts(result.advice, Unproven.NOISY_LAYER)["remedy"].kind is remedy
    assert verify(source, other, min_sqnr=30, inputs=real).verdict == "pass"


def test_top1_on_noise_that_always_gets_one_class_is_inconclusive():
    body, bias = "h = MatMul(x, w)  a = Add(h, b)  y = Softmax(a)", np.float32([8] + [0] * 15)
    source, other = (build(body, WIDE, w=w, b=bias) for w in (W, W * np.float32(1.2)))
    result = verify(source, other, min_top1=1.0)
    assert result.verdict == "inconclusive" and facts(result.advice, Inconclusive.ONE_CLASS)["picked"] == 0


def test_a_provider_that_takes_no_node_is_inconclusive():
    # The stock wheel's one other provider runs no op itself.
    model = build("y = MatMul(x, w)", WIDE, w=W)
    result = verify(model, model, provider="Azure")
    assert (result.verdict, kinds(result.advice)) == ("inconclusive", [Inconclusive.NOT_ON_DEVICE])


def test_a_provider_that_may_have_taken_no_node_is_inconclusive(monkeypatch):
    monkeypatch.delattr(onnxruntime.InferenceSession.__base__, "get_provider_graph_assignment_info")
    model = build("y = MatMul(x, w)", WIDE, w=W)
    result = verify(model, model, provider="Azure")
    assert (result.verdict, kinds(result.advice)) == ("inconclusive", [Inconclusive.PLACEMENT_UNKNOWN])


def test_a_live_output_does_not_vouch_for_a_constant_one_on_a_device():
    io = "(float[N,16] x) => (float[N,16] y, float[N,16] z)"
    partition(save(build("y = Tanh(x)  a = Sub(x, b)  z = Relu(a)", io, b=50.0)), ops="npu=Sub,Relu")
    result = verify("model.onnx", "parts", backend="npu=reference")
    assert result.verdict == "inconclusive" and facts(result.advice, Inconclusive.IDLE)["names"] == ["z"]
    assert verify("model.onnx", "parts", backend="npu=reference", inputs={"x": normal(4, 16) + 50}).passed
    assert verify("model.onnx", "parts", backend="cpu=reference").passed


@pytest.mark.parametrize(
    "body", ["n = Shape(x)  z = ConstantOfShape(n)", "i = IsNaN(y)  m = Not(i)  z = Cast<to=7>(m)"]
)
def test_an_output_that_no_inputs_would_change_leaves_a_device_conclusive(body):
    io = f"(float[N,16] x) => (float[N,16] y, {'int64' if 'Cast' in body else 'float'}[N,16] z)"
    model = build(f"y = Tanh(x)  {body}", io)
    assert verify(model, model, backend="reference").passed


def test_one_row_that_overflows_float16_fails_though_the_whole_tensor_is_within_its_limit():
    norm = "s = Mul(c, c)  t = ReduceMean(s, axis)  r = Sqrt(t)  o = Div(c, r)"
    source = build(f"c = Identity(x)  {norm}  y = Identity(o)", WIDE, axis=np.array([1]))
    half = build(f"c = Cast<to=10>(x)  {norm}  y = Cast<to=1>(o)", WIDE, axis=np.array([1]))
    x = normal(8192, 16)
    assert verify(source, half, config="fp16", inputs={"x": x}).verdict == "pass"
    x[-1, 0] = 400  # whose square is over 65504
    result = verify(source, half, config="fp16", inputs={"x": x})
    assert all(row.metrics.status != "fail" for row in result.rows)
    assert (result.verdict, result.blame.node, result.parts[0].status) == ("fail", "Mul_s", "fail")


@pytest.mark.usefixtures("three_parts")
@pytest.mark.parametrize(
    ("selector", "meant"), [('tensor = "Y"', "'y'"), ('part = "part_1"', "'part_1.onnx'")]
)
def test_a_rule_whose_tensor_or_part_matches_nothing_is_refused(refused, selector, meant):
    Path("limits.toml").write_text(f"[[rule]]\n{selector}\nmin_sqnr = 60")
    assert f"Did you mean {meant}?" in refused("verify", "model.onnx", "parts", "--config", "limits.toml")


@pytest.mark.usefixtures("three_parts")
def test_a_rule_for_a_part_that_is_missing_leaves_that_a_failure():
    Path("limits.toml").write_text('[[rule]]\npart = "part_1.onnx"\nmin_sqnr = 60')
    Path("parts/part_1.onnx").unlink()
    assert verify("model.onnx", "parts", config="limits.toml").verdict == "fail"


@pytest.mark.usefixtures("three_parts")
def test_the_verdict_line_says_where_the_parts_ran_and_on_whose_inputs(run):
    assert "(3 parts on the CPU, 3 generated samples)" in run("verify", "model.onnx", "parts").out
    np.savez("one.npz", x=normal(2, 4))
    out = run("verify", "model.onnx", "parts", "--inputs", "one.npz", "--backend", "reference").out
    assert "(3 parts on reference, 1 given sample)" in out
