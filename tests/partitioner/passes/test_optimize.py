"""`--optimize` keeps a tool's result only if it fits its device and computes the same."""

import importlib.metadata
import itertools
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from onnx_seam.graph import protos
from onnx_seam.graph.storage.reader import load_model
from onnx_seam.graph.storage.writer import lay_out
from partitioner import extract, partition
from partitioner.passes.edits import Dropped
from partitioner.passes.optimize.optimizer import OptimizerProcess
from tests.support.judge import assert_chain_equals_source, float_feeds, run_plain, shape_of, views
from tests.support.models import DYNAMIC, THREE_LAYERS, build, save
from verifier import verify

pytestmark = pytest.mark.slow

TOOLS = ["onnxscript", "onnxslim", "onnxsim"]
FUNCTION = '<domain: "local", opset_import: ["": 18]> Square (p) => (q) { q = Mul(p, p) }'
UNTIDY = """k = Add(w1, w2)  a = MatMul(x, k)  s1 = Sin(a)  s2 = Sin(a)  cut = Add(s1, s2)
    sq = local.Square(cut)
    total = ReduceSum<keepdims=0>(x)  flag = Greater(total, zero)
    y = If(flag) <then_branch = t () => (float[batch,4] p) { one = Constant<value = float {1}>()
        two = Add(one, one)  dead = Exp(sq)  p = Mul(sq, two) },
                  else_branch = e () => (float[batch,4] q) { q = Neg(sq) }>"""
SHAPED = """a = Tanh(x)  s = Shape(a)  n = Gather(s, first)  target = Concat<axis=0>(n, tail)
    b = Reshape(a, target)  same = Identity(b)  y = Tanh(same)"""


def untidy():
    model = build(UNTIDY, DYNAMIC, domains={"local": 1}, functions=FUNCTION, zero=0.0)
    model.metadata_props.add(key="labels", value="cat")
    return save(model)


@pytest.fixture
def tool_that(monkeypatch):
    """Stand in for the optimiser with a function that edits a model."""

    def install(edit):
        numbers = itertools.count()

        def optimize(_, model):
            name = f"fake{next(numbers)}.onnx"
            lay_out(model, name, external=False).write(Path())
            proto = onnx.load(name)
            edit(proto)
            return load_model(save(proto, name))

        monkeypatch.setattr(OptimizerProcess, "optimize", optimize)

    return install


def scale(name, factor):
    def edit(model):
        for tensor in (tensor for tensor in model.graph.initializer if tensor.name == name):
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor) * np.float32(factor), name))

    return edit


@pytest.mark.parametrize("tool", TOOLS)
def test_each_tool_folds_merges_and_inlines(tool):
    source = untidy()
    plain = partition(source, "plain", cuts="cut")
    tidied = partition(source, cuts="cut", optimize=tool, optimize_iterations=5)
    first, last = views()
    assert first.ops == ["MatMul", "Sin", "Add"]
    assert not last.functions
    left_in_bodies = {"Add", "Exp"} & {node.op_type for node in protos.all_nodes(last.proto)}
    assert bool(left_in_bodies) == (tool == "onnxsim")  # a limit of that tool, which the docs state
    for before, after, part in zip(views("plain"), views(), tidied.parts, strict=True):
        assert (before.inputs, before.outputs) == (after.inputs, after.outputs)
        assert after.proto.metadata_props == before.proto.metadata_props
        assert (part.optimization.tool, part.optimization.version) == (tool, importlib.metadata.version(tool))
        assert part.optimization.nodes_after < part.optimization.nodes_before
    assert [part.optimization.bytes_before for part in tidied.parts] == [part.bytes for part in plain.parts]
    result = verify(source, "parts")
    assert result.passed and result.structure == "modified"


@pytest.mark.parametrize("tool", TOOLS)
def test_optimizing_first_at_fixed_sizes_folds_shape_arithmetic_and_keeps_cut_names(tool):
    source = save(build(SHAPED, "(float[batch,4] x) => (float[batch,2,2] y)", first=[0], tail=[2, 2]))
    options = {"optimize": tool, "optimize_when": "before", "dim": {"batch": 3}, "force": True}
    assert len(partition(source, ops="npu=Tanh,Reshape,Identity").parts) == 3
    assert len(partition(source, ops="npu=Tanh,Reshape,Identity", **options).parts) == 1
    partition(source, cuts=["target", "Identity_same"], **options)
    assert {"target", "same"} <= {name for part in views() for name in part.outputs}
    assert shape_of(views()[-1].outputs["y"]) == [3, 2, 2]
    assert_chain_equals_source(source, "parts", float_feeds(source))


def test_a_name_whose_value_the_optimizer_changed_is_not_reused(tool_that):
    def move_the_factor_earlier(model):
        scale("j", 2)(model)
        scale("k", 0.5)(model)

    tool_that(move_the_factor_earlier)
    source = save(build("a = Mul(x, j)  b = Neg(a)  y = Mul(b, k)", j=3.0, k=5.0))
    partition(source, ops="npu=Mul", optimize="onnxsim", optimize_when="before")
    assert verify(source, "parts").passed and "a" not in views()[0].outputs


@pytest.mark.parametrize("dtype", [onnx.TensorProto.FLOAT16, onnx.TensorProto.INT32])
def test_a_name_whose_dtype_the_optimizer_changed_is_not_reused_and_hides_no_other(tool_that, dtype):
    def narrow_and_move_a_small_factor(model):
        model.graph.ClearField("value_info")
        next(node for node in model.graph.node if node.output == ["sign"]).attribute[0].i = dtype
        scale("j", 1.005)(model)
        scale("k", 1 / 1.005)(model)

    tool_that(narrow_and_move_a_small_factor)
    wide = onnx.TensorProto.FLOAT if dtype == onnx.TensorProto.FLOAT16 else onnx.TensorProto.INT64
    body = f"""a = Mul(x, j)  s = Sign(x)  sign = Cast<to={wide}>(s)  back = Cast<to=1>(sign)
        b = Mul(a, back)  y = Mul(b, k)"""
    source = save(build(body, j=3.0, k=5.0))
    manifest = partition(source, parts=1, optimize="onnxsim", optimize_when="before")
    made = {name for node in views()[0].proto.graph.node for name in node.output}
    assert manifest.optimization.applied
    assert made == {"a/optimized", "s", "sign/optimized", "back", "b/optimized", "y"}


def test_an_op_that_the_device_rejects_keeps_the_part_as_it_was_unless_skipped(run):
    save(build("a = MatMul(x, w1)  y = Add(a, bias)", bias=(4,)))
    words = ["partition", "model.onnx", "--ops", "npu=MatMul,Add", "--optimize", "onnxslim", "--force"]
    assert "kept as it was: npu rejects the result: Gemm" in run(*words).out
    assert views()[0].ops == ["MatMul", "Add"]
    assert "kept" not in run(*words, "--optimize-skip", "FusionGemm").out
    assert "kept" not in run(*words, "--optimize-when", "before").out
    assert views()[0].ops == ["MatMul", "Add"]


def test_a_result_over_the_cap_is_not_kept():
    model = build(
        "big = Tile(row, times)  y = MatMul(x, big)",
        "(float[2,4] x) => (float[2,400] y)",
        row=(4, 4),
        times=[1, 100],
    )
    (part,) = partition(model, max_size=1000, optimize="onnxslim").parts
    assert "over the cap" in part.optimization.reason and part.bytes <= 1000


def test_a_tool_that_overruns_costs_only_the_optimization():
    plan = partition(untidy(), cuts="cut", optimize="onnxslim", optimize_timeout=1e-4)
    assert all("time limit" in part.optimization.reason for part in plan.parts)
    assert verify("model.onnx", "parts").structure == "identical"


@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        (scale("w1", 1.1), "changed the values of"),
        (lambda model: model.graph.node[0].input.append("x"), "will not run"),
        (lambda model: setattr(model.graph.input[0], "name", "renamed"), "broken"),
    ],
)
def test_a_wrong_result_is_not_kept(tool_that, edit, reason):
    tool_that(edit)
    first, _ = partition(save(build(THREE_LAYERS)), cuts="b", optimize="onnxsim").parts
    assert not first.optimization.applied and reason in first.optimization.reason
    assert verify("model.onnx", "parts").structure == "identical"


def test_rounding_that_a_later_part_amplifies_is_not_kept(tool_that):
    tool_that(scale("w1", 1.00001))
    source = save(build("cut = MatMul(x, w1)  fast = Mul(cut, big)  y = Sin(fast)", big=1e5))
    first, _ = partition(source, cuts="cut", optimize="onnxsim").parts
    assert "rounding grows" in first.optimization.reason
    assert verify(source, "parts").verdict == "exact"


NORM = """m = ReduceMean<axes=[-1]>(x)  d = Sub(x, m)  p = Mul(d, d)  v = ReduceMean<axes=[-1]>(p)
    e = Add(v, epsilon)  s = Sqrt(e)  y = Div(d, s)"""


@pytest.mark.parametrize("tool", TOOLS)
def test_no_tool_takes_an_epsilon_for_zero_or_nearly_one_for_one(tool):
    body = f"{NORM.replace('y =', 'n =')}  scaled = Mul(n, nearly)  same = Identity(scaled)  y = Neg(same)"
    (part,) = extract(build(body, opset=17, epsilon=1e-12, nearly=1.000001), "sub.onnx", optimize=tool).parts
    ops = [node.op_type for node in onnx.load("sub.onnx").graph.node]
    assert part.optimization.applied and (ops.count("Add"), ops.count("Mul"), ops.count("Identity")) == (
        1,
        2,
        0,
    )
    assert not run_plain("sub.onnx", {"x": np.zeros((2, 4), "f")})["y"].any()


SPAN = """top = ReduceMax<axes=[-1]>(x)  low = ReduceMin<axes=[-1]>(x)  span = Sub(top, low)
    apart = Add(span, epsilon)  blank = Equal(top, none)  safe = Where(blank, one, apart)  y = Div(x, safe)"""


@pytest.mark.parametrize(("body", "kind"), [(NORM, "zeros"), (SPAN, "constant rows")], ids=["norm", "span"])
def test_a_change_that_noise_does_not_show_is_not_kept(tool_that, body, kind):
    tool_that(scale("epsilon", 0))
    model = build(body, opset=17, epsilon=1e-12, one=1.0, none=0.0)
    (part,) = partition(model, parts=1, optimize="onnxsim").parts
    assert part.optimization.reason == Dropped.CHANGED(names="'y'", inputs=kind)


def test_an_optimized_part_has_no_constant_node_that_its_device_denies(tool_that):
    def to_node(model):
        weight = model.graph.initializer.pop()
        model.graph.node.insert(0, onnx.helper.make_node("Constant", [], [weight.name], value=weight))

    tool_that(to_node)
    Path("p.toml").write_text('[devices.npu]\nops = ["*"]\ndeny = ["Constant"]')
    (part,) = partition(build("y = MatMul(x, w1)"), devices="p.toml", optimize="onnxsim").parts
    assert part.optimization.applied and views()[0].ops == ["MatMul"]


def test_extract_optimizes_too():
    (part,) = extract(untidy(), "sub.onnx", outputs="cut", optimize="onnxslim").parts
    assert (part.optimization.nodes_before, len(onnx.load("sub.onnx").graph.node)) == (5, 3)


def test_bad_options_and_a_missing_tool_are_refused(refused, monkeypatch):
    words = ["partition", untidy(), "--cuts", "cut"]
    assert "Did you mean 'FusionGemm'" in refused(
        *words, "--optimize", "onnxslim", "--optimize-skip", "FusionGem"
    )
    assert "no optimiser" in refused(*words, "--optimize-when", "before")
    monkeypatch.setattr("partitioner.passes.optimize.optimizer.find_spec", lambda _: None)
    assert "pip install '.[optimize]'" in refused(*words, "--optimize", "onnxsim")


@pytest.mark.parametrize("inputs", [None, {"x": np.arange(128, dtype="f").reshape(1, 2, 8, 8)}])
def test_a_change_that_shows_only_at_odd_sizes_is_not_kept(tool_that, inputs):
    def lose_ceil_mode(model):
        next(each for each in model.graph.node[-1].attribute if each.name == "ceil_mode").i = 0

    tool_that(lose_ceil_mode)
    body = "y = MaxPool<kernel_shape=[2,2], strides=[2,2], ceil_mode=1>(x)"
    model = build(body, "(float[N,2,H,W] x) => (float[N,2,?,?] y)")
    (part,) = partition(model, parts=1, optimize="onnxsim", inputs=inputs).parts
    assert not part.optimization.applied


def test_the_advised_command_has_the_inputs_that_the_parts_were_checked_on(tool_that):
    tool_that(lambda model: None)
    np.savez("sample.npz", x=np.ones((2, 4), "f"))
    manifest = partition(build("y = Relu(x)"), parts=1, optimize="onnxsim", inputs="sample.npz")
    assert manifest.verify_flags == ["--inputs", "sample.npz"]


def test_a_step_at_zero_is_not_taken_for_noise(tool_that):
    def include_zero(model):
        next(node for node in model.graph.node if node.op_type == "Greater").op_type = "GreaterOrEqual"

    tool_that(include_zero)
    (part,) = partition(
        build("g = Greater(x, none)  y = Cast<to=1>(g)", none=0.0), parts=1, optimize="onnxsim"
    ).parts
    assert part.optimization.reason == Dropped.CHANGED(names="'y'", inputs="zeros")
