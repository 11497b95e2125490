"""`--rewrite` as a whole: which rewrites it keeps, and what it says."""

import json
import logging
import math
import sys
from pathlib import Path

import jsonschema
import numpy as np
import pytest

from onnx_seam.chain.manifest import read_manifest
from onnx_seam.graph.storage.scratch import Scratch
from partitioner import partition
from partitioner.passes import selection
from partitioner.passes.builder import Rule
from partitioner.passes.check import RewriteCheck
from partitioner.passes.context import RewriteContext
from partitioner.passes.edits import Dropped, apply_edits
from partitioner.passes.rewrite import RewriteMessage
from tests.support.judge import views
from tests.support.messages import facts, kinds
from tests.support.models import build, save
from tests.support.rewriting import plan_of, reasons_of, rewrite, rules_of, typed
from verifier import verify

NUMBERS = {"root": math.sqrt(2), "one": 1.0, "half": 0.5}
GELU = "a = MatMul(x, w1)  d = Div(a, root)  e = Erf(d)  s = Add(e, one)  p = Mul(a, s)  y = Mul(p, half)"
DIVIDED = "a = Relu(x)  d = Div(a, root)  y = Relu(d)"


def model(body, opset=18):
    return build(body, opset=opset, **NUMBERS)


def npu(ops, more=""):
    return f"[devices.npu]\nops = {json.dumps(ops.split())}\n{more}"


@pytest.mark.parametrize(
    ("ops", "plan", "opset"),
    [
        ("MatMul Gelu Add Mul", "npu: MatMul Gelu", 20),
        ("MatMul Erf Add Mul", "npu: MatMul Mul Erf Add Mul Mul", 13),
        ("Gemm Div Erf Add Mul Gelu", "npu: Gemm Div Erf Add Mul Mul", 13),
    ],
)
def test_the_profile_chooses_what_is_rewritten_and_how_far_the_opset_rises(ops, plan, opset):
    assert plan_of(rewrite(model(GELU, 13), ops)) == [plan]
    assert views()[0].proto.opset_import[0].version == opset


@pytest.mark.parametrize(
    ("ops", "made"),
    [
        ("HardSigmoid Mul", "HardSigmoid Mul"),
        ("Add Mul Clip", "Mul Add Clip Mul"),
        ("Add Mul Min Max", "Mul Add Max Min Mul"),
    ],
)
def test_the_form_that_the_device_takes_is_found(ops, made):
    assert plan_of(rewrite(model("y = HardSwish(x)"), ops)) == [f"npu: {made}"]


def test_a_rewrite_that_the_device_rejects_too_is_not_made():
    manifest = rewrite(model(DIVIDED), "Relu")
    assert manifest.rewrites == [] and RewriteMessage.NOTHING_REWRITTEN in kinds(manifest.notes)


def test_a_rewrite_that_would_add_parts_is_left_out_and_the_others_stay():
    body = "a = Relu(x)  d = Div(a, root)  e = Exp(d)  f = Div(e, root)  y = Sqrt(f)"
    manifest = rewrite(model(body), "Relu Mul")
    assert plan_of(manifest) == ["npu: Relu Mul", "cpu: Exp Div Sqrt"]
    assert reasons_of(manifest) == {"div_as_mul": Dropped.MORE_PARTS(more=4, fewer=2, caveat="")}


def test_a_rewrite_that_shrinks_an_island_below_its_minimum_is_dropped():
    body = GELU.replace("Div(a, root)", "Mul(a, inverse)")
    profile = npu("MatMul Mul Add Gelu", "min_island = 3")
    manifest = rewrite(build(body, inverse=math.sqrt(0.5), **NUMBERS), profile=profile)
    assert plan_of(manifest)[-1] == "npu: Add Mul Mul"
    assert reasons_of(manifest)["fuse_gelu"].kind is Dropped.WORSE_PLAN


@pytest.mark.parametrize(
    "profile", [npu("MatMul Gelu", "max_opset = 19"), "max_opset = 19\n" + npu("MatMul Gelu")]
)
def test_the_opset_never_passes_max_opset(profile):
    manifest = rewrite(model(GELU), profile=profile)
    assert reasons_of(manifest) == {"fuse_gelu": Dropped.OPSET_LIMIT(needed=20, limit=19)}
    assert {view.proto.opset_import[0].version for view in views()} == {18}


def test_an_opset_that_cannot_be_reached_costs_only_the_rules_that_need_it():
    function = '<domain: "my", opset_import: ["": 13]> Mean(a) => (b) { b = ReduceMean<axes=[0]>(a) }'
    body = "m = my.Mean(x)  z = Add(x, m)  " + GELU.replace("(x,", "(z,")
    source = build(body, opset=13, domains={"my": 1}, functions=function, **NUMBERS)
    manifest = rewrite(source, "MatMul Gelu Mul Add Erf")
    assert rules_of(manifest) == ["div_as_mul"]


def test_a_pinned_node_is_not_rewritten():
    manifest = rewrite(model(DIVIDED), profile=npu("Relu Mul", '[devices.cpu]\npin = ["Div_d"]'))
    assert plan_of(manifest) == ["npu: Relu", "cpu: Div", "npu: Relu"]


def test_a_quantized_group_is_not_split():
    body = "q = QuantizeLinear(x, half)  d = DequantizeLinear(q, half)  h = HardSwish(d)  "
    body += "r = QuantizeLinear(h, half)  y = DequantizeLinear(r, half)"
    assert rules_of(rewrite(model(body), "HardSigmoid Mul QuantizeLinear DequantizeLinear")) == []


def wrong_factor(builder, node):
    return {node.outputs[0]: builder.add("Mul", node.inputs[0], builder.constant(0.7, 1))}


def wrong_at_zero(builder, node):
    """It also multiplies by x / x."""
    x = node.inputs[0]
    one = builder.add("Mul", x, builder.add("Reciprocal", x))
    return {
        node.outputs[0]: builder.add("Mul", one, builder.add("Mul", x, builder.constant(math.sqrt(0.5), 1)))
    }


def unloadable(builder, node):
    return {node.outputs[0]: builder.add("Mul", node.inputs[0], builder.constant(1))}


@pytest.mark.parametrize(
    ("replace", "reason"),
    [
        (wrong_factor, "changed the values of 'y', 'd' on a sample"),
        (wrong_at_zero, "on zeros"),
        (unloadable, "will not run"),
    ],
)
def test_a_rule_that_fails_the_check_is_dropped_with_the_reason(monkeypatch, replace, reason):
    monkeypatch.setattr(selection, "RULES", (Rule("faulty", ("Div",), replace), *selection.RULES))
    manifest = rewrite(model("n = Neg(x)  d = Div(n, root)  y = Tanh(d)"), "Mul Tanh Reciprocal")
    assert sorted(rules_of(manifest)) == ["div_as_mul", "neg_as_mul"]
    assert reason in reasons_of(manifest)["faulty"]


def test_the_log_has_each_round_with_the_rules_tried_dropped_and_kept(monkeypatch, caplog):
    monkeypatch.setattr(selection, "RULES", (Rule("faulty", ("Div",), wrong_factor), *selection.RULES))
    with caplog.at_level(logging.INFO, "partitioner.passes"):
        partition(model(DIVIDED), ops="npu=Relu,Mul", rewrite=True, dry_run=True)
    steps = ["round 1", "tried faulty (1)", "dropped faulty", "round 2", "kept div_as_mul (1)"]
    positions = [caplog.text.index(step) for step in steps]
    assert positions == sorted(positions)


def test_a_fault_that_the_outputs_hide_is_still_found(monkeypatch):
    monkeypatch.setattr(selection, "RULES", (Rule("faulty", ("Div",), wrong_factor, is_exact=True),))
    manifest = rewrite(model("d = Div(x, root)  y = Sign(d)"), "Mul Sign")
    assert facts([reasons_of(manifest)["faulty"]], Dropped.CHANGED)["names"] == "'d'"


def test_rounding_in_a_saturated_sigmoid_is_no_fault():
    io = "(float[64,64] x) => (float[64,64] y)"
    source = build("d = Div(x, three)  s = Sub(d, far)  y = Sigmoid(s)", io, three=0.3, far=14.0)
    assert rules_of(rewrite(source, "Mul Sub Sigmoid")) == ["div_as_mul"]


def test_the_check_uses_the_given_inputs(monkeypatch):
    monkeypatch.setattr(
        selection, "RULES", (Rule("faulty", ("Clip",), lambda _, n: {n.outputs[0]: n.inputs[0]}),)
    )
    source = save(build("c = Clip(x, low)  y = Neg(c)", low=-1e3))
    options = {"ops": {"npu": "Neg"}, "rewrite": True, "dry_run": True}
    assert rules_of(partition(source, **options)) == ["faulty"]
    assert rules_of(partition(source, inputs=[{"x": np.full((2, 4), -2e3, np.float32)}], **options)) == []


def test_the_devices_are_asked_as_often_for_many_layers_as_for_one(monkeypatch):
    asked, ask = [], selection.query_support
    monkeypatch.setattr(selection, "query_support", lambda *args: asked.append(args) or ask(*args))
    counts = []
    for layers in (1, 12):
        body = " ".join(f"h{n} = HardSwish(t{n})  t{n + 1} = Div(h{n}, root)" for n in range(layers))
        source = model(f"t0 = Relu(x)  {body}  y = Relu(t{layers})")
        asked.clear()
        assert len(partition(source, ops="npu=Relu,Mul,Add,Clip", rewrite=True, dry_run=True).parts) == 1
        counts.append(len(asked))
    assert counts == [3, 3]


def test_the_manifest_records_each_rewrite():
    rewrite(model(GELU.replace("a = MatMul(x,", "i = Identity(x)  a = MatMul(i,")), "MatMul Gelu")
    schema = Path(__file__).parents[3] / "docs/schemas/manifest.schema.json"
    jsonschema.validate(*(json.loads(path.read_text()) for path in (Path("parts/manifest.json"), schema)))
    fused, removed, raised = read_manifest(Path("parts")).rewrites
    assert (fused.rule, fused.outputs) == ("fuse_gelu", ["y"])
    assert fused.replaced == ["Div_d", "Erf_e", "Add_s", "Mul_p", "Mul_y"]
    assert fused.added == [views()[0].proto.graph.node[-1].name]
    assert (removed.renamed, raised.rule) == ({"i": "x"}, "raise_opset")


def test_inspect_says_what_the_flag_would_gain(run):
    status, out, _ = run("partition", "inspect", save(model(DIVIDED)), "--ops", "npu=Relu,Mul")
    assert status == 0 and "with --rewrite: 3 parts to 1" in out
    assert "--rewrite" not in run("partition", "inspect", "model.onnx", "--ops", "npu=Relu").out


def test_without_the_extra_the_flag_names_it(refused, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    assert "optimize" in refused("partition", save(model(DIVIDED)), "--ops", "npu=Relu", "--rewrite")


def test_a_rule_that_is_used_in_some_places_is_said_to_be_left_out_in_the_others():
    body = "a = Relu(x)  d = Div(a, root)  b = Relu(d)  c = Sin(b)  e = Div(c, root)  y = Sin(e)"
    notes = rewrite(model(body), "Relu Mul").notes
    assert notes[:2] == [
        "Rewrote with div_as_mul (1).",
        "Did not use div_as_mul on 1 other node: the plan would have 4 parts, not 2.",
    ]


def test_counts_of_parts_that_are_not_the_plans_say_so():
    body = "a = Relu(x)  b = Relu(a)  c = Sin(b)  e = Div(c, root)  y = Sin(e)"
    manifest = rewrite(model(body), profile=npu("Relu Mul", "min_island = 2"))
    assert "before min_island" in facts([reasons_of(manifest)["div_as_mul"]], Dropped.MORE_PARTS)["caveat"]


def test_a_half_model_with_float32_outputs_is_rewritten():
    body = "h = Cast<to=10>(x)  d = Div(h, three)  y = Cast<to=1>(d)"
    source = build(body, "(float[64,64] x) => (float[64,64] y)", three=np.float16(3.3))
    assert rules_of(rewrite(source, "Cast Mul", tolerance=2e-3)) == ["div_as_mul"]


def test_a_fold_is_kept_though_a_later_norm_amplifies_its_rounding_on_zeros():
    body = """c = Conv<pads=[1,1,1,1]>(x, w)  b = BatchNormalization(c, gain, shift, mean, variance)
        r = Relu(b)  y = InstanceNormalization(r, ones, zeros)"""
    random = np.random.default_rng(0)
    weights = {name: random.uniform(0.5, 2, 8).astype("f") for name in ("gain", "shift", "mean", "variance")}
    weights |= {"ones": np.ones(8, "f"), "zeros": np.zeros(8, "f")}
    source = build(body, "(float[N,3,H,W] x) => (float[N,8,H,W] y)", w=(8, 3, 3, 3), **weights)
    assert len(rewrite(source, "Conv Relu").parts) == 2


LIMITED_CONV = "[devices.npu.attributes.Conv]\nstrides = 1\nkernel_shape = { max = 3 }"


def test_two_rules_in_a_row_meet_two_limits():
    io = "(float[1,3,12,12] x) => (float[1,4,6,6] y)"
    source = build("c = Conv<strides=[2,2], pads=[3,3,3,3]>(x, w)  y = Relu(c)", io, w=(4, 3, 7, 7))
    manifest = rewrite(source, profile=npu("Conv Relu Add Slice Reshape Transpose", LIMITED_CONV))
    assert rules_of(manifest) == ["stride_as_channels", "split_kernel"] and len(manifest.parts) == 1


def test_a_first_step_is_undone_where_no_second_rule_helps():
    body = """a = Relu(x)  p = com.microsoft.FusedMatMul(a, w1)
        y = com.microsoft.FusedGemm<activation="Tanh">(p, w2)"""
    manifest = rewrite(build(body, domains={"com.microsoft": 1}), "Relu Gemm")
    assert plan_of(manifest) == ["npu: Relu Gemm", "cpu: FusedGemm"]


def quantized_gelu():
    inner = GELU.replace("(x,", "(xd,").replace("y =", "g =")
    body = f"""xq = QuantizeLinear(x, step, zero)  xd = DequantizeLinear(xq, step, zero)  {inner}
        gq = QuantizeLinear(g, step, zero)  gd = DequantizeLinear(gq, step, zero)  y = MatMul(gd, w2)"""
    return build(body, step=0.03, zero=np.uint8(128), **NUMBERS)


def test_a_gelu_is_fused_before_a_quantizer():
    manifest = rewrite(quantized_gelu(), "MatMul Gelu QuantizeLinear DequantizeLinear")
    assert rules_of(manifest) == ["fuse_gelu", "raise_opset"] and len(manifest.parts) == 1


def scaled_by(factor):
    def replace(builder, node):
        return {node.outputs[0]: builder.add("Mul", node.inputs[0], builder.constant(factor, 1))}

    return Rule("scaled", ("Div",), replace)


@pytest.mark.parametrize(("factor", "passes"), [(0.5 + 1e-7, True), (0.51, False)])
def test_a_tie_may_move_a_quantizer_by_one_step_but_its_input_is_held_to_float32(factor, passes):
    body = """r = Sign(x)  d = Div(r, two)  q = QuantizeLinear(d, one, zero)
        s = DequantizeLinear(q, one, zero)  y = MatMul(s, w1)"""
    source, scratch = typed(build(body, two=2.0, one=1.0, zero=np.uint8(128))), Scratch()
    edit = scaled_by(factor).safe_edit_at(RewriteContext(source, (), scratch), source.graph.producer["d"])
    step = apply_edits(source, [edit], scratch)
    check = RewriteCheck(source, [step], None)
    assert (check.failure(step.after) is None) == passes


def test_a_rule_may_add_a_part_where_the_device_had_no_work_at_all():
    body = 'e = Gather(table, ids)  y = Einsum<equation="ij,jk->ik">(e, w1)'
    model = save(build(body, "(int64[2] ids) => (float[2,4] y)", table=(9, 4)))
    manifest = partition(model, ops="npu=MatMul", rewrite=True)
    assert [part.device for part in manifest.parts] == ["cpu", "npu"] and verify(model, "parts").passed


def test_norms_in_a_row_do_not_cost_a_rule_on_zeros():
    """Each is given a constant plane, and divides the last one's rounding by the root of its epsilon."""
    layer = "c{n} = Conv({x}, k, bias)  i{n} = InstanceNormalization(c{n}, gain, bias)  {y} = Relu(i{n})  "
    body = "".join(layer.format(n=n, x=x, y=y) for n, (x, y) in enumerate(["xa", "ab", "by"]))
    io = "(float[1,8,15,15] x) => (float[1,8,9,9] y)"
    model = save(build(body, io, k=(8, 8, 3, 3), gain=(8,), bias=(8,)))
    manifest = partition(model, ops="npu=Conv,Relu,LayerNormalization,Reshape,Mul,Add", rewrite=True)
    assert [part.device for part in manifest.parts] == ["npu"] and verify(model, "parts").passed
