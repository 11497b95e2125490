from pathlib import Path

import numpy as np
import pytest

from partitioner.passes.rewrite import RewriteMessage
from tests.support.judge import run_chain, views
from tests.support.messages import facts
from tests.support.models import DYNAMIC, build, noise
from tests.support.rewriting import plan_of, rewrite, rules_of

SIZES = "s = Shape(x)  n = Gather(s, first)  t = Concat<axis=0>(n, rest)  r = Reshape(x, t)  y = Relu(r)"
HALVED = "(float[batch,4] x) => (float[batch,2,2] y)"


def test_shape_arithmetic_is_folded_at_fixed_sizes():
    manifest = rewrite(build(SIZES, HALVED, first=[0], rest=[2, 2]), "Reshape Relu", dim={"batch": 3})
    assert plan_of(manifest) == ["npu: Reshape Relu"]
    (record,) = manifest.rewrites
    assert (record.rule, record.outputs) == ("fold_constants", ["t"])
    assert record.replaced == ["Shape_s", "Gather_n", "Concat_t"]


def test_an_open_size_is_not_frozen():
    manifest = rewrite(build(SIZES, HALVED, first=[0], rest=[2, 2]), "Reshape Relu")
    assert rules_of(manifest) == ["constant_reshape"]
    assert [run_chain({"x": noise("x", (batch, 4))})["y"].shape for batch in (1, 7)] == [(1, 2, 2), (7, 2, 2)]


@pytest.mark.parametrize("options", [{"ops": "*"}, {"parts": 1}, {"max_size": "1MB"}, {"cuts": "a"}])
def test_constants_are_folded_whatever_the_plan_is_made_from(options):
    manifest = rewrite(build("t = Transpose(w1)  a = MatMul(x, t)  y = Relu(a)"), **options)
    assert rules_of(manifest) == ["fold_constants"]
    assert "Transpose" not in views()[0].ops


def test_a_small_constant_is_not_blown_up():
    io = "(float[512,512] x) => (float[512,512] y)"
    rewrite(build("s = Shape(x)  c = Expand(one, s)  y = Add(x, c)", io, one=1.0), "Expand Add")
    assert views()[0].ops == ["Expand", "Add"]
    assert Path("parts/part_0_npu.onnx").stat().st_size < 1000


def test_a_folded_constant_does_not_outgrow_the_cap():
    io = "(float[64,64] x) => (float[64,64] y)"
    manifest = rewrite(build("c = Expand(one, s)  y = Add(x, c)", io, one=1.0, s=[64, 64]), max_size=4000)
    assert plan_of(manifest) == ["cpu: Expand Add"]


def test_a_tied_weight_is_not_stored_twice():
    io = "(float[2,256] x) => (float[2,256] y)"
    model = build("a = MatMul(x, w)  t = Transpose(w)  y = MatMul(a, t)", io, w=(256, 256))
    assert rules_of(rewrite(model, "MatMul Transpose")) == []


def test_a_quantized_weight_stays_quantized():
    model = build("w = DequantizeLinear(q, s)  y = MatMul(x, w)", q=np.eye(4, dtype=np.int8), s=0.5)
    assert plan_of(rewrite(model, "MatMul DequantizeLinear")) == ["npu: DequantizeLinear MatMul"]


def test_no_part_is_left_without_inputs():
    io = "(float[2,256] x) => (float[2,256] y)"
    model = build("w = Cast<to=1>(h)  y = MatMul(x, w)", io, h=noise("h", (256, 256), np.float16))
    manifest = rewrite(model, "MatMul")
    assert (plan_of(manifest), manifest.warnings) == (["npu: MatMul"], [])


def test_a_constant_that_is_too_large_to_store_gets_a_warning():
    io = "(float[1] x) => (float[1] y)"
    body = "r = Range(zero, many, one)  a = Mul(r, x)  y = ReduceMax(a)"
    manifest = rewrite(build(body, io, zero=0.0, many=1.1e6, one=1.0), "Mul ReduceMax")
    assert plan_of(manifest) == ["cpu: Range", "npu: Mul ReduceMax"]
    assert facts(manifest.warnings[:1], RewriteMessage.PART_WITHOUT_INPUTS)["nodes"] == ["Range_r"]


def test_a_weight_that_a_caller_may_override_is_not_folded():
    io = "(float[2,4] x, float[4] c, int64[2] s) => (float[2,4] y)"
    model = build("n = Neg(c)  t = Identity(s)  r = Reshape(x, t)  y = Add(r, n)", io, c=(4,), s=[2, 4])
    assert rules_of(rewrite(model, "*")) == []


def test_noise_is_not_folded():
    model = build("r = RandomNormal<shape=[4], seed=1.0>()  y = Add(x, r)")
    assert rules_of(rewrite(model, "*")) == []


def test_an_output_may_be_folded():
    model = build("y = Relu(x)  s = Shape(x)", "(float[2,4] x) => (float[2,4] y, int64[2] s)")
    assert plan_of(rewrite(model, "Relu")) == ["npu: Relu"]


def test_an_input_may_be_needed_only_for_its_size():
    io = "(float[8] x, float[batch,4] like) => (float[batch,4] y)"
    feeds = {"x": noise("x", 8), "like": noise("like", (2, 4))}
    manifest = rewrite(
        build("s = Shape(like)  y = Reshape(x, s)", io), "Reshape", dim={"batch": 2}, feeds=feeds
    )
    assert plan_of(manifest) == ["npu: Reshape"]


def test_a_named_cut_is_not_folded_away():
    model = build("n = Neg(w1)  a = MatMul(x, n)  y = Relu(a)", DYNAMIC)
    rewrite(model, cuts=[["n"]])
    assert list(views()[0].outputs) == ["n"]
