"""Every tensor is checked by some limit, float16 is real, and a failure comes with advice that works."""

import re
from pathlib import Path

import numpy as np
import onnx
import pytest

from onnx_seam.compare.metrics import UncheckedDifference
from partitioner import SeamError, partition
from tests.support.messages import facts, kinds
from tests.support.models import (
    THREE_LAYERS,
    build,
    change_weight,
    folder_of,
    int8_rounded,
    normal,
    pair,
    save,
)
from verifier import verify
from verifier.verdict.advice import NextStep
from verifier.verdict.warnings import CauseWarning, ToleranceWarning

WIDE = "(float[N,16] x) => (float[N,16] y)"
W = normal(16, 16) / 4


def unchecked(result):
    """Return, by tensor, why a pass there proves little."""
    found = (each.facts for each in result.warnings if each.kind is ToleranceWarning.UNCHECKED)
    return {each["tensor"]: each["reason"].kind for each in found}


@pytest.mark.parametrize(("gain", "is_warned_of"), [(256, True), (0.9, True), (1.001, False)])
def test_a_cosine_decides_but_a_wrong_scale_is_warned_of(gain, is_warned_of):
    source, scaled = (build("y = MatMul(x, w)", WIDE, w=w) for w in (W, W * np.float32(gain)))
    result = verify(source, scaled, min_cosine=0.9999)
    assert result.passed and (unchecked(result).get("y") is UncheckedDifference.GAIN) == is_warned_of


@pytest.mark.parametrize("limit", [{"atol": 1}, {"max_mse": 1}])
def test_an_absolute_limit_that_dwarfs_the_tensor_holds_only_on_given_inputs_and_is_warned_of(limit):
    source, wrong = (build("y = MatMul(x, w)", WIDE, w=w / 100) for w in (W, W.T))
    assert verify(source, wrong, **limit).blame.node == "MatMul_y"
    assert (
        unchecked(verify(source, wrong, inputs={"x": normal(8, 16)}, **limit))["y"]
        is UncheckedDifference.ERROR
    )


def test_top1_says_when_the_source_always_picks_one_class():
    body, bias = "h = MatMul(x, w)  a = Add(h, b)  y = Softmax(a)", np.float32([8] + [0] * 15)
    source, shuffled = (build(body, WIDE, w=w, b=bias) for w in (W, W[::-1]))
    found = facts(
        verify(source, shuffled, min_top1=1.0, inputs={"x": normal(8, 16)}).warnings,
        ToleranceWarning.TOP1_ONE_CLASS,
    )
    assert (found["tensor"], found["picked"]) == ("y", 0)


def test_no_atol_is_advised_where_the_top1_rate_would_still_fail():
    source, other = (build("y = MatMul(x, w)", WIDE, w=w) for w in (W, W[::-1]))
    result = verify(source, other, min_top1=1.0, atol=1e-6)
    reasons = [row.metrics.reason for row in result.rows if row.mode == "chained"]
    assert all("top-1 agreement" in reason and "would pass" not in reason for reason in reasons) and reasons


def test_top1_names_a_box_head_and_leaves_a_good_classifier_alone():
    body = "y = MatMul(x, w)  h = MatMul(x, v)  boxes = Add(h, k)"
    io = "(float[N,16] x) => (float[N,16] y, float[N,4] boxes)"
    source, shifted = (build(body, io, w=W, v=W[:, :4] * 100, k=k) for k in (0.0, 10.0))
    assert verify(source, shifted, min_top1=1.0).blame.tensor == "boxes"
    scaled = build(body, io, w=W, v=W[:, :4] * 110, k=0.0)
    assert any(each.facts.get("tensor") == "boxes" for each in verify(source, scaled, min_top1=1.0).warnings)
    assert not verify(
        source, build(body, io, w=int8_rounded(W), v=W[:, :4] * 100, k=0.0), min_top1=0.5
    ).warnings


NORM = "s = Mul(h, h)  t = ReduceSum(s, axis)  r = Sqrt(t)  o = Div(h, r)"
ROWS = "(float[2,1024] x) => (float[2,1024] y)"


def norm_in_both_precisions(gain):
    axis = np.array([1])
    return (
        build(f"h = Mul(x, g)  {NORM}  y = Identity(o)", ROWS, g=np.float32(gain), axis=axis),
        build(
            f"c = Cast<to=10>(x)  h = Mul(c, g)  {NORM}  y = Cast<to=1>(o)",
            ROWS,
            g=np.float16(gain),
            axis=axis,
        ),
    )


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"graph_optimization": "all"}, {"jobs": 2}], ids=str)
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_an_overflow_in_float16_fails_and_is_named(options):
    result = verify(*norm_in_both_precisions(12), config="fp16", **options)
    assert (result.verdict, result.blame.tensor) == ("fail", "t")
    reason = facts(result.warnings, CauseWarning.OVERFLOW)["reason"]
    assert reason.facts["label"] == "ReduceSum_t" and 1e5 <= reason.facts["peak"] < 2e5


@pytest.mark.parametrize("config", ["fp16", None])
def test_float16_that_does_not_overflow_passes_its_preset(config):
    result = verify(*norm_in_both_precisions(1), config=config)
    assert (result.verdict, result.warnings, result.run["limits"]["min_sqnr"]) == ("pass", [], 34)


def test_an_overflow_inside_a_body_fails():
    body = """c = Cast<to=@>(x)  o = If(yes) <then_branch = t () => (p) { a = Exp(c) e = Exp(a) p = Log(e) },
        else_branch = f () => (q) { q = Identity(c) }>  y = Cast<to=1>(o)"""
    source, half = pair(body, "1", "10", yes=True)
    for top, passes in ((2, True), (3, False)):
        assert verify(source, half, config="fp16", range={"x": (1, top)}).passed == passes


def test_a_float16_source_with_pools_is_still_exact():
    body = """a = Sin(x)  b = MaxPool<kernel_shape=[2]>(a)  c = Exp(b)
        d = AveragePool<kernel_shape=[2]>(c)  y = Cos(d)"""
    partition(save(build(body, "(float16[N,2,L] x) => (float16[N,2,?] y)")), cuts="b")
    result = verify("model.onnx", "parts")
    assert (result.verdict, result.run["samples"]) == ("exact", 3)


def test_a_mask_that_a_float16_part_clips_needs_no_rule():
    head, tail = "f = Cast<to=1>(mask)  o = Sub(one, f)  m = Mul(o, fill)", "a = Add(x, m)  y = Softmax(a)"
    source = build(
        f"{head} {tail}", "(float[N,L] x, int64[N,L] mask) => (float[N,L] y)", one=1.0, fill=-3.4e38
    )
    for fill, passes in ((-65504.0, True), (-1.0, False)):
        parts = folder_of(
            a=build(head, "(int64[N,L] mask) => (float[N,L] m)", one=1.0, fill=fill),
            b=build(tail, "(float[N,L] x, float[N,L] m) => (float[N,L] y)"),
        )
        result = verify(source, parts, config="fp16")
        assert result.passed == passes and not (passes and result.warnings)
    assert NextStep.ATOL not in kinds(verify(source, parts).advice)


def test_a_rule_can_replace_the_general_check():
    source, other = (build("y = MatMul(x, w)", WIDE, w=w) for w in (W, int8_rounded(W)))
    for key, passes in (("", False), ("replace = true", True)):
        Path("limits.toml").write_text(f'rtol = 1e-3\n[[rule]]\ntensor = "y"\nmin_sqnr = 30\n{key}')
        assert verify(source, other, config="limits.toml").passed == passes


@pytest.mark.parametrize("config", ["", "min_sqnr = 60\nrtol = 1e-3", '[[rule]]\ntensor = "y"\natol = 1e-6'])
def test_every_atol_that_is_printed_passes(run, three_parts, config):
    change_weight("parts/part_1.onnx", "w2", lambda w: w * 1.05)
    Path("limits.toml").write_text(config)
    command = ["verify", "model.onnx", "parts", "--config", "limits.toml"]
    advised = re.findall(r"--atol (\S+)", run(*command).out)
    assert len(advised) == (not config)
    assert all(run(*command, "--atol", atol).status == 0 for atol in advised)


def test_a_quantized_model_is_summed_up_in_a_line(run):
    from onnxruntime.quantization import quantize_dynamic

    quantize_dynamic(save(build(THREE_LAYERS)), "int8.onnx")
    status, out, _ = run("verify", "model.onnx", "int8.onnx")
    assert status == 0 and "\n  quantised: 3 MatMul\n\n" in out and "the preset int8" in out
    assert len(onnx.load("int8.onnx").graph.node) > 15


class Refusing:
    def load(self, path):
        raise RuntimeError("no such kernel")


def test_a_backend_that_cannot_run_the_source_either_decides_nothing(three_parts):
    with pytest.raises(SeamError, match="fails on the unsplit source as well"):
        verify("model.onnx", "parts", backend=f"{__name__}:Refusing")


def test_a_backend_that_cannot_run_a_random_source_either_exits_2(run):
    partition(save(build("n = RandomNormalLike(x)  a = Add(x, n)  y = Neg(a)")), ops="npu=Neg")
    assert run("verify", "model.onnx", "parts").status == 0
    status, _, err = run("verify", "model.onnx", "parts", "--backend", f"npu={__name__}:Refusing")
    assert status == 2 and "fails on the unsplit source as well" in err


def test_generated_sizes_are_no_smaller_than_a_kernel():
    body = """a = MaxPool<kernel_shape=[1,1], strides=[32,32]>(x)
        y = AveragePool<kernel_shape=[3,2], strides=[3,2]>(a)"""
    source = build(body, "(float[N,3,H,W] x) => (float[N,3,?,?] y)")
    result = verify(source, source, backend="openvino")
    assert result.passed and all(int(each["x"].split(",")[2]) > 64 for each in result.run["input_types"])


@pytest.mark.parametrize(
    ("scores", "passes"), [("c = Cast<to=10>(x)  r = Cast<to=1>(c)", True), ("r = Neg(x)", False)]
)
def test_indices_that_were_cast_to_floats_are_judged_by_the_scores_that_they_pick(scores, passes):
    body, io = "@  i = ArgMax<axis=1>(r)  y = Cast<to=1>(i)", "(float[3000,21] x) => (float[3000,1] y)"
    assert verify(*pair(body, "r = Identity(x)", scores, io), config="fp16").passed is passes


@pytest.mark.parametrize(("covered", "passes"), [("a*", False), ("*", True)])
def test_a_rule_that_leaves_out_the_parts_which_inherit_its_error_is_pointed_out(covered, passes):
    parts = folder_of(
        a=build("h = Mul(x, k)", "(float[4,4] x) => (float[4,4] h)", k=1.01),
        b=build("y = Neg(h)", "(float[4,4] h) => (float[4,4] y)"),
    )
    Path("limits.toml").write_text(f'[[rule]]\npart = "{covered}"\nreplace = true\nmin_sqnr = 30')
    source = build("h = Mul(x, k)  y = Neg(h)", "(float[4,4] x) => (float[4,4] y)", k=1.0)
    result = verify(source, parts, config="limits.toml")
    assert result.passed is passes
    widened = [each.facts["parts"] for each in result.advice if each.kind is NextStep.WIDER_RULE]
    assert widened == ([] if passes else [["b.onnx"]])
