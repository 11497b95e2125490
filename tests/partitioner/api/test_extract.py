import shlex
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from onnx_seam.chain.builder import BuildWarning
from partitioner import SeamError, extract
from partitioner.api.subgraph import ExtractNote
from tests.support.judge import PartView, run_plain, shape_of
from tests.support.messages import facts
from tests.support.models import DYNAMIC, TWO_LAYERS, build, move_out, noise, save, snapshot

IMAGE = "float[1,3,224,224]"


@pytest.fixture(autouse=True)
def source():
    """Y = x0 + (a * x1 + b)"""
    io = f"({IMAGE} x0, {IMAGE} x1) => ({IMAGE} Y)"
    return save(
        onnx.shape_inference.infer_shapes(
            build("mul_out = Mul(a, x1)  add_out = Add(mul_out, b)  Y = Add(x0, add_out)", io, a=2.0, b=3.0)
        )
    )


def written(path="sub.onnx"):
    return PartView(onnx.load(path))


@pytest.mark.parametrize(
    "ends",
    [("x1:auto:auto", "add_out:auto"), ("x1:[1,3,224,224]:float32", "add_out:float32"), ("x1", "add_out")],
)
def test_polygraphys_forms_work(run, ends):
    assert (
        run(
            "partition", "extract", "model.onnx", "--inputs", ends[0], "--outputs", ends[1], "-o", "sub.onnx"
        ).status
        == 0
    )
    sub = written()
    assert (list(sub.inputs), list(sub.outputs)) == (["x1"], ["add_out"])
    assert shape_of(sub.inputs["x1"]) == shape_of(sub.outputs["add_out"]) == [1, 3, 224, 224]
    x1 = noise("x1", (1, 3, 224, 224))
    np.testing.assert_array_equal(run_plain("sub.onnx", {"x1": x1})["add_out"], 2 * x1 + 3)


@pytest.mark.parametrize(
    ("shape", "expected"), [("[-1,3,-1,-1]", [None, 3, None, None]), ("[n,3,h,w]", ["n", 3, "h", "w"])]
)
def test_an_input_made_dynamic_leaves_no_stale_shape(run, shape, expected):
    extract("model.onnx", "sub.onnx", inputs="x1", outputs="add_out")
    assert (
        run("partition", "extract", "sub.onnx", "--inputs", f"x1:{shape}:auto", "-o", "dynamic.onnx").status
        == 0
    )
    graph = onnx.load("dynamic.onnx").graph
    assert [shape_of(value) for value in (*graph.input, *graph.value_info, *graph.output)] == [expected] * 3
    assert run_plain("dynamic.onnx", {"x1": noise("x", (2, 3, 5, 7))})["add_out"].shape == (2, 3, 5, 7)


def test_shapes_inside_bodies_do_not_contradict_a_new_input():
    body = (
        "y = If(flag) <then_branch = t () => (float[2,4] p) { p = Sin(x) }, "
        "else_branch = e () => (float[2,4] q) { q = Cos(x) }>"
    )
    extract(build(body, flag=True), "sub.onnx", inputs="x:[5,4]")
    onnx.checker.check_model("sub.onnx", full_check=True)
    assert shape_of(written().outputs["y"]) == [5, 4]


def test_a_node_stands_for_its_outputs_as_in_a_cut(refused):
    extract("model.onnx", "sub.onnx", inputs="Mul_mul_out:[n,3,2,2]", outputs="Add_add_out:float32")
    assert (list(written().inputs), written().ops, list(written().outputs)) == (
        ["mul_out"],
        ["Add"],
        ["add_out"],
    )
    assert shape_of(written().outputs["add_out"]) == ["n", 3, 2, 2]
    save(build("l, r = Split<num_outputs=2>(x)  y = Concat<axis=0>(r, l)"))
    extract("model.onnx", "sub.onnx", inputs="Split_l")
    assert (list(written().inputs), written().ops) == (["l", "r"], ["Concat"])
    assert "makes 'l', 'r'" in refused(
        "partition", "extract", "model.onnx", "--inputs", "Split_l:[1,4]", "-o", "s"
    )


def test_a_bare_inputs_flag_means_none_as_in_polygraphy(run):
    save(build("t = Transpose(k)  y = MatMul(x, t)", k=(4, 4)))
    assert (
        run("partition", "extract", "model.onnx", "--inputs", "--outputs", "t:auto", "-o", "sub.onnx").status
        == 0
    )
    np.testing.assert_array_equal(run_plain("sub.onnx", {})["t"], noise("k", (4, 4)).T)


def test_leaving_out_inputs_keeps_those_that_are_needed():
    extract("model.onnx", "sub.onnx", outputs=["mul_out"])
    assert (list(written().inputs), written().ops) == (["x1"], ["Mul"])


@pytest.mark.parametrize(
    "given", ["input:0", "input:0:auto:auto", "input:0:[2,4]:float32", "input:0:float32"]
)
def test_names_may_have_colons(given):
    extract(
        build('"input:0" = Sin(x)  "out:0" = Cos("input:0")  y = Neg("out:0")'),
        "sub.onnx",
        inputs=given,
        outputs="out:0:auto",
    )
    assert (list(written().inputs), list(written().outputs)) == (["input:0"], ["out:0"])


def test_an_incomplete_boundary_lists_every_missing_input_and_a_command_that_works(refused, run):
    save(build("a = Sin(x)  y = Sum(a, p, q)", "(float[2] x, float[2] p, float[2] q) => (float[2] y)"))
    words = ["partition", "extract", "model.onnx", "--inputs", "a:auto:auto", "-o", "my sub.onnx"]
    message = refused(*words)
    assert "2 more inputs: 'p', 'q'" in message
    assert run(*shlex.split(message.splitlines()[-1])).status == 0
    corrected = Path("my sub.onnx").read_bytes()
    assert run(*words, "--add-missing-inputs").status == 0
    assert Path("my sub.onnx").read_bytes() == corrected


def test_the_command_that_is_offered_spells_a_set_of_sizes(run):
    model = save(build("a = Sin(x)  y = Add(a, p)", "(float[N] x, float[N] p) => (float[N] y)"))
    with pytest.raises(SeamError) as refusal:
        extract(model, "sub.onnx", inputs="a", dim={"N=3"})
    assert run(*shlex.split(str(refusal.value).splitlines()[-1])).status == 0
    assert shape_of(written().inputs["p"]) == [3]


def test_a_weight_or_one_output_of_a_node_can_become_an_input():
    model = build("l, r = Split<num_outputs=2>(x)  m = MatMul(l, w1)  y = Concat<axis=0>(m, r)")
    extract(model, "sub.onnx", inputs=["x", "l", "w1"])
    feeds = {"x": noise("x", (2, 4)), "l": noise("l", (1, 4)), "w1": np.eye(4, dtype="f")}
    np.testing.assert_array_equal(
        run_plain("sub.onnx", feeds)["y"], np.concatenate([feeds["l"], feeds["x"][1:]])
    )


def test_behind_a_contrib_op_the_model_is_run_and_what_varies_stays_dynamic():
    body = "axis = Abs(axes)  a = com.microsoft.ExpandDims(x, axis)  b = Tanh(a)  y = Neg(b)"
    model = build(
        body, "(float[batch,4] x) => (float[?,?,?] y)", domains={"com.microsoft": 1}, axes=np.int32(1)
    )
    (note,) = extract(model, "sub.onnx", inputs="a").notes
    assert shape_of(written().inputs["a"]) == [None, 1, 4]
    assert facts([note], ExtractNote.OBSERVED_TYPE)["tensor"] == "a"


@pytest.mark.parametrize("model_inputs", [None, ["x:[9,4]"], "sample.npz"])
def test_behind_a_data_dependent_shape_the_model_is_run(model_inputs):
    np.savez("sample.npz", x=noise("x", (5, 4)))
    body = "m = Greater(x, zero)  at = NonZero(m)  u = Unsqueeze(at, front)  s = Squeeze(u)  y = Neg(s)"
    model = build(body, "(float[n,4] x) => (int64[?,?] y)", zero=-0.9, front=[0])
    extract(model, "sub.onnx", inputs="s", model_inputs=model_inputs)
    assert shape_of(written().inputs["s"]) == [2, None]
    assert written().inputs["s"].type.tensor_type.elem_type == TensorProto.INT64


def test_a_rank_that_varies_between_runs_is_left_unknown():
    model = build("s = Squeeze(x)  y = Reshape(s, rows)", DYNAMIC, rows=[-1, 4])
    warnings = extract(model, "sub.onnx", inputs="s").warnings
    assert facts(warnings, BuildWarning.UNKNOWN_RANK) == {"tensors": "'s'"}


def test_a_spelled_out_type_needs_no_runtime_for_a_custom_op():
    model = build("a = acme.Fancy(x)  y = Tanh(a)", domains={"acme": 1})
    extract(model, "sub.onnx", inputs="a:[2,4]:float32")
    assert written().inputs["a"] == helper.make_tensor_value_info("a", TensorProto.FLOAT, [2, 4])


def test_external_weights_go_beside_the_subgraph():
    model = build(TWO_LAYERS, w1=(4, 128), w2=(128, 4))
    move_out(model.graph.initializer[0], "weights.bin")
    extract(save(model), "out/sub.onnx", outputs="cut")
    assert {name: len(data) for name, data in snapshot("out").items()}["sub.onnx.data"] == 2048
    assert run_plain("out/sub.onnx", {"x": noise("x", (2, 4))})["cut"].shape == (2, 128)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--outputs", "add_ot:auto"], "Did you mean 'add_out'?"),
        (["--inputs"], "2 more inputs: 'x0', 'x1'"),
        (["--outputs", "add_out:int64"], "is float32, not int64"),
        (["--outputs", "add_out:float99"], "unknown dtype 'float99'"),
        (["--inputs", "x1:[1,a b]:auto"], "is not a shape"),
        (["--inputs", "x0", "x1:[1,2,224,224]:auto"], "would not load"),
        (["-o", "model.onnx"], "overwrite the source"),
    ],
)
def test_bad_boundaries_are_refused(refused, words, message):
    assert message in refused("partition", "extract", "model.onnx", "-o", "sub.onnx", *words)


def test_a_size_that_depends_on_data_stays_dynamic_even_if_it_never_varied():
    model = build("at = NonZero(x)  s = Squeeze(at)  y = Neg(s)", "(float[3,4] x) => (int64[?,?] y)")
    extract(model, "sub.onnx", inputs="s")
    assert shape_of(written().inputs["s"]) == [2, None]


def test_a_loop_still_runs_after_its_input_is_made_dynamic():
    body = """y = Loop(n, , x) <body = b (int64[1] i, bool[1] go, float[2,4] v)
        => (bool[1] again, float[2,4] next)
        { again = Identity(go)  next = Neg(v) }>"""
    extract(build(body, n=3), "sub.onnx", inputs="x:['rows',4]:auto")
    np.testing.assert_array_equal(run_plain("sub.onnx", {"x": np.ones((5, 4), "f")})["y"], -np.ones((5, 4)))


@pytest.mark.parametrize(
    ("item", "message"),
    [
        ("smaple.npz", "the inputs smaple.npz do not exist"),
        ("data/samples", "do not exist"),
        (r"C:\data\1.npz", "do not exist"),
        ("xx:[9,4]", "no tensor or node named 'xx'"),
        ("x:[9,a b]", "is not a shape"),
    ],
)
def test_a_mistyped_model_input_is_named_as_a_path_or_as_a_tensor(refused, item, message):
    save(build("y = Neg(x)"))
    assert message in refused("partition", "extract", "model.onnx", "--model-inputs", item, "-o", "sub.onnx")
