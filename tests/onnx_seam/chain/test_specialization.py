"""`--value`, and the Ifs that fixed values and sizes decide."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from partitioner import SeamError, extract, merge, partition
from partitioner.planning.advice import Advice
from tests.support.judge import assert_chain_equals_source, part_files, run_plain, views
from tests.support.messages import facts
from tests.support.models import BY_RATE, WITH_RATE, branch, build, by_rate, noise, save
from tests.support.rewriting import plan_of, rewrite
from verifier import verify
from verifier.job.fixed_values import FixedInputNote

X = {"x": noise("x", (2, 4))}
FLAG = "(float[2,4] x, bool[1] flag) => (float[2,4] y)"
SIZED = "(float[rows,4] x) => (float[rows,4] y)"
BY_ROWS = "s = Shape<end=1>(x)  many = Greater(s, one)  y = If(many) " + branch(
    "h = Tanh(x)  out = Neg(h)", "out = Sin(x)"
)


def split_exactly(model, feeds, **options):
    """Split, and demand an exact result from the verifier and from plain onnxruntime."""
    result = partition(save(model), force=True, **options)
    verdict = verify("model.onnx", "parts")
    assert (verdict.verdict, verdict.structure) == ("exact", "identical")
    assert_chain_equals_source("model.onnx", "parts", feeds)
    for file in part_files("parts"):
        onnx.checker.check_model(file)
    return result


def ops():
    return [op for part in views() for op in part.ops]


@pytest.mark.parametrize(("rate", "middle"), [(16000, "Tanh"), (8000, "Sin")])
def test_a_value_leaves_the_live_branch_whose_tensors_can_be_cut(rate, middle):
    result = split_exactly(by_rate(), X | {"sr": np.array(rate)}, value={"sr": rate}, cuts="a,b")
    assert [part.ops for part in views()] == [["MatMul"], [middle], ["MatMul"]]
    assert [tensor.name for tensor in result.inputs] == ["x"]
    assert [(item.name, item.value) for item in result.values] == [("sr", rate)]
    assert result.inlined == ["If_y"]


@pytest.mark.parametrize(("rows", "expected"), [(1, ["Sin"]), (2, ["Tanh", "Neg"])])
def test_a_fixed_size_decides_an_if_by_any_arithmetic(rows, expected):
    split_exactly(build(BY_ROWS, SIZED, one=[1]), {"x": noise("x", (rows, 4))}, dim={"rows": rows}, parts=1)
    assert ops() == expected


def test_an_if_stays_unless_what_was_fixed_decides_it():
    split_exactly(build(BY_ROWS, SIZED, one=[1]), X, parts=1)
    assert "If" in ops()
    body = "t = ReduceSum<keepdims=0>(x)  c = Greater(t, level)  y = If(c) " + branch(
        "out = Neg(x)", "out = Sin(x)"
    )
    model = build(body, "(float[2,4] x, float level) => (float[2,4] y)")
    result = split_exactly(model, X | {"level": np.array(0.5, np.float32)}, value="level=0.5", cuts="c")
    assert "If" in ops() and not result.inlined and "level" in views()[0].weights


@pytest.mark.parametrize("maker", ["r = RandomUniform<shape=[1]>()", "r = Identity(default)"])
def test_a_random_op_or_a_default_that_can_be_overridden_decides_nothing(maker):
    body = f"{maker}  c = Less(r, level)  y = If(c) " + branch("out = Neg(x)", "out = Sin(x)")
    model = build(body, "(float[2,4] x, float level, float[1] default) => (float[2,4] y)", default=[0.1])
    assert partition(model, value="level=0.5", parts=1).inlined == []


def test_nested_and_sibling_branches_may_use_the_same_names():
    inner = "h = Neg(x)  out = If(flag) " + branch("g = Sin(h)  y = Mul(g, h)", "y = Cos(h)", made="y")
    body = (
        f"p = If(flag) {branch('h = Tanh(x)  out = Exp(h)', 'out = Abs(x)')}"
        f"q = If(flag) {branch(inner, 'out = Abs(x)')}"
        "t = ReduceSum<keepdims=0>(p)  c = Greater(t, zero)"
        f"r = If(c) {branch('g = Neg(q)  out = Add(g, p)', 'out = Abs(q)')}"
        "h = Sub(r, q)  y = Neg(h)"
    )
    result = split_exactly(
        build(body, FLAG, zero=0.0), X | {"flag": np.array([True])}, value="flag=1", parts=3
    )
    assert len(result.inlined) == 3 and ops().count("If") == 1


@pytest.mark.parametrize("ir", [3, 9])
def test_a_branch_may_give_out_its_own_weight_or_one_tensor_twice(ir):
    body = (
        "y, z, k = If(flag) <"
        "then_branch = t() => (float[2,4] o, float[2,4] o, float[2,4] own) { o = Add(x, own) },"
        "else_branch = e() => (float[2,4] a, float[2,4] b, float[2,4] c)"
        "{ a = Neg(x) b = Sin(x) c = Abs(x) }>"
    )
    model = build(
        body, "(float[2,4] x, bool flag) => (float[2,4] y, float[2,4] z, float[2,4] k)", opset=8, ir=ir
    )
    own = noise("own", (2, 4))
    model.graph.node[0].attribute[0].g.initializer.append(numpy_helper.from_array(own, "own"))
    partition(model, value={"flag": True}, parts=1)
    got = run_plain("parts/part_0.onnx", X)
    np.testing.assert_equal(got, {"y": X["x"] + own, "z": X["x"] + own, "k": own})


def test_the_parts_of_a_branch_that_gives_out_one_tensor_twice_verify():
    body = (
        "p, q = If(flag) <then_branch = t() => (float[2,4] o, float[2,4] o) { o = Tanh(x) },"
        "else_branch = e() => (float[2,4] a, float[2,4] b) { a = Neg(x) b = Sin(x) }>  y = Add(p, q)"
    )
    partition(save(build(body, "(float[2,4] x, bool flag) => (float[2,4] y)")), value={"flag": True}, parts=1)
    np.testing.assert_allclose(run_plain("parts/part_0.onnx", X)["y"], 2 * np.tanh(X["x"]), rtol=1e-5)
    assert verify("model.onnx", "parts").verdict == "exact"


@pytest.mark.parametrize(
    ("declared", "options", "expected"),
    [
        ("float[2,4] v", {"value": "v=-inf"}, np.full((2, 4), -np.inf, np.float32)),
        ("float[4] v", {"value": "v=1,nan,0.1,-0.0"}, np.array([1, np.nan, 0.1, -0.0], np.float32)),
        ("float[n,300] v", {"value": "v=2", "dim": "n=2"}, np.full((2, 300), 2, np.float32)),
        ("float[n,2] v", {"value": "v=2", "dim": "n=0"}, np.zeros((0, 2), np.float32)),
        ("int64[n] v", {"value": {"v": np.array([2**62 + 1, 3])}}, np.array([2**62 + 1, 3])),
        ("string v", {"value": "v=left"}, np.array("left", object)),
    ],
)
def test_any_value_goes_through_the_manifest_unchanged(declared, options, expected):
    io = f"(float[2,4] x, {declared}) => (float[2,4] y, {declared.replace(' v', ' z')})"
    split_exactly(build("y = Neg(x)  z = Identity(v)", io), X | {"v": expected}, parts=1, **options)


def test_a_default_can_be_fixed():
    model = build("y = Mul(x, gain)", "(float[2,4] x, float gain) => (float[2,4] y)", gain=1.0)
    split_exactly(model, X | {"gain": np.array(3, np.float32)}, value="gain=3", parts=1)
    assert list(views()[0].inputs) == ["x"]


def test_an_if_that_has_gone_can_still_be_named():
    model = build(f"{BY_ROWS}  z = Exp(y)", SIZED.replace(" y)", " z)"), one=[1])
    split_exactly(model, X, dim="rows=2", cuts="If_y")
    assert extract("model.onnx", "sub.onnx", outputs="If_y", dim="rows=2").outputs[0].name == "y"


def test_inspect_finds_and_extract_takes_a_branchs_tensors(run, refused):
    save(by_rate())
    found = json.loads(
        run("partition", "inspect", "model.onnx", "--value", "sr=16000", "--find", "b", "--json").out
    )
    assert [(match["tensor"], match["op"]) for match in found["matches"]] == [("b", "Tanh")]
    extract("model.onnx", "sub.onnx", inputs="a", outputs="b", value="sr=16000")
    np.testing.assert_allclose(run_plain("sub.onnx", {"a": X["x"]})["b"], np.tanh(X["x"]), atol=1e-6)
    assert verify("model.onnx", "sub.onnx", value="sr=16000", partial=True).verdict == "exact"
    words = ("partition", "extract", "model.onnx", "--outputs", "b", "-o", "other.onnx")
    assert "--value" in refused(*words)
    assert "--value sr=16000 -o" in refused(*words, "--value", "sr=16000", "--inputs")


@pytest.mark.parametrize("inputs", [["x", "many"], ["x:[-1,4]"]])
def test_extract_keeps_an_if_that_its_own_inputs_decide(inputs):
    save(build(BY_ROWS, SIZED, one=[1]))
    extract("model.onnx", "sub.onnx", inputs=inputs, dim="rows=2")
    assert "If" in [node.op_type for node in onnx.load("sub.onnx").graph.node]


@pytest.mark.slow
def test_samples_for_an_optimizer_may_repeat_the_value():
    options = {"value": "sr=16000", "cuts": "a", "optimize": "onnxslim", "optimize_when": "before"}
    assert partition(save(by_rate()), inputs=X | {"sr": 16000}, **options).optimization.applied
    assert verify("model.onnx", "parts").passed


@pytest.mark.parametrize(
    ("model", "flag"),
    [
        (by_rate(), "--value sr=16000"),
        (build("y = If(flag) " + branch("out = Neg(x)", "out = Sin(x)"), FLAG), "--value flag=1"),
        (build(BY_ROWS, SIZED, one=[1]), "--shape x=N,4"),
    ],
)
def test_a_model_that_is_mostly_one_if_is_told_the_flag_to_try(run, refused, model, flag):
    save(model)
    message = refused("partition", "model.onnx", "--parts", 4)
    assert flag in message and "profile" not in message
    assert flag in refused("partition", "model.onnx", "--max-size", 100)
    assert flag in partition("model.onnx", parts=1).warnings[0]
    assert flag in run("partition", "inspect", "model.onnx").out


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("rate=1", "not an input"),
        ("sr=0.5", "not a value of int64"),
        ("sr=1,2", "the shape"),
        ("x=1", "--shape"),
    ],
)
def test_a_bad_value_is_refused(value, message):
    with pytest.raises(SeamError, match=message):
        partition(build(BY_RATE, WITH_RATE.replace("[2,4]", "[n,4]"), rate=16000), value=value, parts=1)
    assert not Path("parts").exists()


@pytest.mark.parametrize("body", ["y = Relu(x)", "y = Add(x, other)"])
def test_a_size_may_be_named_by_a_formula_in_an_input_that_is_unread_or_partly_fixed(body):
    model = build(body, "(float[batch,4] x, float[n,batch,4] other) => (float y)")
    model.graph.input[1].type.tensor_type.shape.dim[0].dim_param = "length / 2"
    model.graph.output[0].type.tensor_type.ClearField("shape")
    split_exactly(model, X | {"other": noise("other", (3, 2, 4))}, parts=1, dim="batch=2")


def test_a_size_may_be_named_by_a_formula_beside_one_that_decides_an_if():
    model = build(BY_ROWS, SIZED, one=[1])
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_param = "width / 2"
    assert split_exactly(model, X, dim="rows=2", parts=1).inlined == ["If_y"]


def test_an_if_that_the_models_own_sizes_decide_is_inlined_only_on_request():
    model = build(BY_ROWS, one=[1])
    not_inlined = split_exactly(model, X, parts=1)
    assert "If" in ops() and facts(not_inlined.warnings, Advice.MAIN_IF_FLAGS)["command"] == "--shape x=2,4"
    split_exactly(model, X, parts=1, shape="x=2,4")
    assert ops() == ["Tanh", "Neg"]
    assert plan_of(rewrite(model, "Tanh Mul")) == ["npu: Tanh Mul"]


def test_verify_asks_for_the_value_that_a_merged_model_was_made_for():
    partition(save(by_rate()), value="sr=16000", cuts="a")
    merge("parts", "whole.onnx")
    assert facts(verify("model.onnx", "whole.onnx").notes, FixedInputNote.VALUE_UNKNOWN) == {"name": "sr"}
    told = verify("model.onnx", "whole.onnx", value="sr=16000")
    assert told.verdict == "exact" and not any("--value" in note for note in told.notes)


def chosen(name, then, otherwise="out = Sin(x)"):
    return f"{name} = If(flag) {branch(then, otherwise)} "


@pytest.mark.parametrize("flags", [{}, {"rewrite": True}])
def test_the_output_of_a_live_branch_can_be_cut_at_by_its_own_name(flags):
    inner = "out = If(flag) " + branch("deep = Tanh(x)", "deep = Cos(x)", made="deep")
    model = build(chosen("c", inner) + "y = Neg(c)", FLAG)
    for name in ("out", "deep", "c"):
        split_exactly(model, X | {"flag": np.array([True])}, value={"flag": True}, cuts=name, **flags)
        assert [part.ops for part in views()] == [["Tanh"], ["Neg"]]
    extract("model.onnx", "piece.onnx", value={"flag": True}, outputs="out")
    np.testing.assert_allclose(run_plain("piece.onnx", X)["c"], np.tanh(X["x"]), atol=1e-6)


@pytest.mark.parametrize(("name", "words"), [("out", "ambiguous.*\n.*'a', 'b'"), ("dead", "rule out")])
def test_a_branchs_name_that_stands_for_no_one_tensor_is_explained(name, words):
    body = chosen("a", "out = Tanh(x)", "dead = Abs(x)  out = Neg(dead)") + chosen("b", "out = Exp(a)")
    with pytest.raises(SeamError, match=words):
        partition(build(body + "y = Neg(b)", FLAG), value={"flag": True}, cuts=name)
