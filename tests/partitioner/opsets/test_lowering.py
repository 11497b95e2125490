"""`max_opset` in a split, with plain onnxruntime as the judge of the parts."""

from pathlib import Path

import numpy as np
import onnx
import pytest

from partitioner import SeamError, merge, partition
from partitioner.api.lowering_report import LoweringMessage
from tests.support.judge import float_feeds, part_files, run_chain, run_plain, views
from tests.support.messages import facts
from tests.support.models import DYNAMIC, branch, build, change_weight, editing, noise, save
from tests.support.rewriting import assert_close, plan_of
from verifier import Chain, verify

BLOCK = "a = MatMul(x, w1)  n = LayerNormalization(a, gain, gain)  g = Gelu(n)  y = MatMul(g, w2)"


def npu(opset, ops="*", more=""):
    return f"[devices.npu]\nops = {ops.split()}\nmax_opset = {opset}\n{more}\n"


def split(model, profile, feeds=None, **options):
    """Split into ./parts, which must be valid and give the source's values."""
    Path("npu.toml").write_text(profile)
    manifest = partition(save(model), devices="npu.toml", force=True, **options)
    for file in part_files("parts"):
        onnx.checker.check_model(file)
    feeds = feeds or float_feeds(model)
    found = run_chain(feeds)
    for name, expected in run_plain(model, feeds).items():
        assert_close(found[name], expected, 1e-5, name)
    return manifest


def block(body=BLOCK, **weights):
    return build(body, DYNAMIC, opset=20, ir=10, gain=(4,), **weights)


def versions():
    return [(view.proto.opset_import[0].version, view.proto.ir_version) for view in views()]


def reasons(manifest):
    return [fallback.reason for fallback in manifest.fallbacks]


def test_each_device_has_its_own_opset_and_the_chain_verifies_runs_and_merges():
    dsp = "[devices.dsp]\nops = ['LayerNormalization']\nmax_opset = 17"
    manifest = split(
        model := block(BLOCK.replace("y = ", "m = ") + "  y = Sin(m)"), npu(11, "MatMul Erf Div Add Mul", dsp)
    )
    assert plan_of(manifest) == [
        "npu: MatMul",
        "dsp: LayerNormalization",
        "npu: Div Erf Add Mul Mul MatMul",
        "cpu: Sin",
    ]
    assert versions() == [(11, 6), (17, 8), (11, 6), (20, 10)]
    assert [(each.rule, each.replaced) for each in manifest.rewrites] == [("lower_opset", ["Gelu_g"])]
    assert [note.facts["ops"] for note in manifest.notes if note.kind is LoweringMessage.LOWERED] == [
        {"Gelu": 1},
        {},
    ]
    assert "npu: with LayerNormalization lowered to opset 11, ReduceMean is not among its ops" in reasons(
        manifest
    )
    result, feeds = verify("model.onnx", "parts"), float_feeds(model)
    assert result.passed and result.warnings == []
    merge("parts", "merged.onnx")
    for found in (Chain("parts").run(None, feeds)[0], run_plain("merged.onnx", feeds)["y"]):
        assert_close(found, run_plain(model, feeds)["y"], 1e-5, "y")


def test_a_fault_in_a_decomposition_is_still_found():
    split(block(), npu(13, more="deny = ['Constant']"))
    (epsilon,) = (
        t.name for t in views()[0].proto.graph.initializer if t.raw_data == np.float32(1e-5).tobytes()
    )
    change_weight(part_files("parts")[0], epsilon, lambda value: value * 1000)
    result = verify("model.onnx", "parts")
    assert (result.verdict, result.blame.node) == ("fail", "LayerNormalization_n")


def test_a_node_that_only_its_opset_changes_is_probed():
    """At a width of 1, the two meanings of Softmax agree."""
    body = "c = Slice(x, zero, count, last)  y = Softmax<axis=1>(c)"
    io = "(float[1,4,w] x) => (float[1,4,?] y)"
    split(build(body, io, opset=13, zero=[0], count=[2], last=[2]), npu(13))
    with editing(part_files("parts")[0]) as part:
        part.opset_import[0].version = 12
    assert verify("model.onnx", "parts", inputs=[{"x": noise("x", (1, 4, 1))}]).verdict == "fail"


@pytest.mark.parametrize(
    ("body", "opset", "why"),
    [
        ('g = Einsum<equation="ij->ij">(x)', 11, "it is new in opset 12, and has no decomposition"),
        ('g = ScatterND<reduction="add">(x, row, ones)', 15, "its attribute reduction needs opset 16"),
        ('g = ScatterND<reduction="max">(x, row, ones)', 17, "its reduction max needs opset 18"),
        ('p = Pad<mode="wrap">(x, shift)  g = Neg(p)', 18, "its mode wrap needs opset 19"),
        ("i = ArgMax<select_last_index=1>(x)  g = Cast<to=1>(i)", 11, "select_last_index needs opset 12"),
        ("h = Cast<to=16>(x)  g = Cast<to=1>(h)", 12, "Cast does not take bfloat16"),
        (
            "q = QuantizeLinear(x, step, wide)  g = DequantizeLinear(q, step, wide)",
            19,
            "does not take uint16",
        ),
        ("d, m = Dropout(x)  g = Where(m, d, x)", 11, "its mask would get other values"),
        ("g = Softmax(x)", 10, "nothing is lowered beyond opset 11"),
    ],
)
def test_a_node_that_cannot_be_lowered_goes_to_the_next_device(body, opset, why):
    weights = {
        "row": [[0]],
        "ones": (1, 4),
        "shift": [0, 1, 0, 1],
        "step": 0.01,
        "wide": np.uint16(9),
    }
    model = build(f"{body}  y = Tanh(g)", "(float[2,4] x) => (float[?,?] y)", opset=21, ir=10, **weights)
    manifest = split(model, npu(opset), feeds={"x": noise("x", (2, 4))})
    assert any(f"cannot be lowered to opset {opset}: " in each and why in each for each in reasons(manifest))
    assert versions()[-1][0] == opset


def test_a_limit_for_the_whole_profile_holds_for_the_cpu_too():
    split(block(), "max_opset = 13\n" + npu(17, "MatMul"))
    assert {opset for opset, _ in versions()} == {13}
    with pytest.raises(SeamError, match=r"can run on no device.*cpu: Einsum cannot be lowered"):
        split(block('y = Einsum<equation="ij->ij">(x)'), "max_opset = 11\n" + npu(17))


def test_the_rules_of_a_device_hold_for_the_steps_of_a_decomposition():
    model = build(
        "y = LayerNormalization(x, gain)", "(float16[2,4] x) => (float16[2,4] y)", gain=np.ones(4, "f2")
    )
    feeds = {"x": np.float16([[1, -1, 1, -1]] * 2)}
    assert reasons(split(model, npu(17, more="dtypes = ['float16']"), feeds)) == []
    assert (
        "float32 is not among its dtypes"
        in reasons(split(model, npu(16, more="dtypes = ['float16']"), feeds))[0]
    )
    assert reasons(split(block(), npu(19, more="deny = ['Gelu']"))) == ["npu: Gelu is denied"]


def test_an_axis_that_a_caller_may_override_is_no_constant():
    model = build("y = ReduceSum(x, axes)", "(float[2,4] x, int64[1] axes) => (float[?,?] y)", axes=[0])
    manifest = split(model, npu(12), {"x": noise("x", (2, 4)), "axes": np.array([1])})
    assert reasons(manifest) == [
        "npu: ReduceSum cannot be lowered to opset 12: its input axes is not a constant"
    ]


def test_what_became_an_attribute_and_unused_domains_are_left_out():
    body = "a = Constant<value_ints=[1]>()  s = ReduceSum(x, a)  m = ReduceMax(x, first)  y = Add(s, m)"
    split(build(body, domains={"ai.onnx.ml": 5}, first=[0]), npu(11))
    (part,) = views()
    assert (part.ops, part.weights, len(part.proto.opset_import)) == (
        ["ReduceSum", "ReduceMax", "Add"],
        set(),
        1,
    )


FUNCTIONS = """
<domain: "my", opset_import: ["": 20]> Plain(a) => (b) { t = Tanh(a)  b = Add(t, a) }
<domain: "my", opset_import: ["": 20]> Spread<over>(a) => (b)
    { t = Gelu(a)  b = Softmax<axis: int = @over>(t) }
<domain: "my", opset_import: ["": 20, "my": 1]> Both(a, on) => (b, c) {
    t = my.Spread<over=0>(a)  c = my.Plain(t)
    b = If(on) <then_branch = p () => (float[] x) { x = Mish(t) },
        else_branch = q () => (float[] x) { x = Neg(a) }>
}"""


def test_a_function_is_inlined_only_where_it_must_change():
    body = "t = my.Spread<over=1>(x)  b, c = my.Both(t, on)  y = Sub(b, c)"
    split(build(body, opset=20, ir=10, domains={"my": 1}, functions=FUNCTIONS, on=True), npu(11))
    (part,) = views()
    assert part.functions == {"Plain"} and part.ops.count("Softmax") == 2 and versions() == [(11, 8)]
    assert verify("model.onnx", "parts").passed


def test_a_node_in_a_body_keeps_its_if_off_the_device():
    body = "y = If(on) " + branch("out = Gelu(x)", "out = Neg(x)")
    (reason,) = reasons(split(build(body, opset=20, on=True), npu(19, "If Gelu Neg Div Add Mul")))
    assert reason == "npu: in a body of If, Erf is not among its ops"


def test_rounding_before_a_jump_gets_a_warning():
    found = facts(split(block("g = Gelu(x)  y = Floor(g)"), npu(19)).warnings, LoweringMessage.MAY_JUMP)
    assert (found["op"], found["jump"]) == ("Gelu", "Floor")


def test_a_lowered_pool_before_a_quantiser_passes_and_a_wrong_weight_there_does_not():
    """A mean of quantised values often lies halfway between two steps, where a kernel's last bit decides."""
    body = """q = QuantizeLinear(x, step)  d = DequantizeLinear(q, step)  m = Mul(d, gain)
        p = AveragePool<kernel_shape=[2,3]>(m)  r = QuantizeLinear(p, step)  y = DequantizeLinear(r, step)"""
    model = build(body, "(float[1,4,32,32] x) => (float[1,4,31,30] y)", opset=19, step=0.013, gain=1.0)
    Path("npu.toml").write_text(npu(17))
    partition(save(model), devices="npu.toml")
    result = verify("model.onnx", "parts")
    assert result.verdict == "pass" and any("before a quantiser" in note for note in result.notes)
    change_weight("parts/part_0_npu.onnx", "gain", lambda gain: gain * 1.03)
    assert verify("model.onnx", "parts").verdict == "fail"


@pytest.mark.parametrize(("pads", "is_lowered"), [("0,0", True), ("3,3", True), ("1,1", False)])
def test_a_lowered_pool_divides_as_the_source_does_when_its_input_is_short(pads, is_lowered):
    body = f"y = AveragePool<kernel_shape=[7], strides=[7], pads=[{pads}], count_include_pad=1>(x)"
    Path("npu.toml").write_text(npu(17))
    manifest = partition(
        save(build(body, "(float[1,1,n] x) => (float[1,1,m] y)", opset=19)), devices="npu.toml"
    )
    assert manifest.parts[0].device == ("npu" if is_lowered else "cpu")
    for length in (4, 6, 7, 15):
        feed, part = {"x": np.ones((1, 1, length), np.float32)}, f"parts/{manifest.parts[0].file}"
        np.testing.assert_allclose(run_plain(part, feed)["y"], run_plain("model.onnx", feed)["y"], rtol=1e-6)


def test_a_rewrite_may_raise_the_opset_for_one_device_while_another_keeps_its_own():
    body = "a = MatMul(x, w1)  s = HardSigmoid<alpha=0.16666667>(a)  y = Mul(a, s)"
    manifest = split(
        build(body, opset=11), npu(12, "MatMul", "[devices.dsp]\nops = ['HardSwish']"), rewrite=True
    )
    assert plan_of(manifest) == ["npu: MatMul", "dsp: HardSwish"]
    assert [opset for opset, _ in versions()] == [12, 14]
