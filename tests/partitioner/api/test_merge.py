"""`partition merge`. Plain onnxruntime, run on the source or along the parts, gives the expected values."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper

from onnx_seam.util.messages import split_command
from partitioner import SeamError, merge, partition
from partitioner.api.merge import MergeWarning
from partitioner.opsets import raising
from partitioner.passes.merge import MergeNote
from tests.onnx_seam.chain.test_vendors import binaries, changes, compiled, put
from tests.onnx_seam.compare import test_converted_parts as converted
from tests.support.judge import assert_merges_again, run_plain
from tests.support.messages import facts, kinds
from tests.support.models import DYNAMIC, branch, build, by_rate, editing, folder_of, noise, save, snapshot
from verifier import verify

X = {"x": noise("x", (2, 4))}
FIRST, SECOND = "(float[2,4] x) => (float[2,4] c)", "(float[2,4] c) => (float[2,4] y)"
WIDE = "(float[2,64] x) => (float[2,64] y)"
TABLE = noise("table", (64, 64))


def joined(first, second, feeds=X):
    """Merge two models that were made apart, and hold the result to the two run in turn."""
    result = merge(folder_of(a=first, b=second), "merged.onnx")
    onnx.checker.check_model("merged.onnx", full_check=True)
    np.testing.assert_equal(
        run_plain("merged.onnx", feeds), run_plain(second, feeds | run_plain(first, feeds))
    )
    return result


def test_the_command_gives_the_source_back(three_parts, run):
    status, out, err = run("partition", "merge", "parts", "-o", "merged.onnx")
    assert (status, err) == (0, "") and "Next: verify model.onnx merged.onnx" in out
    candidate, reference = (onnx.load(file).graph for file in ("merged.onnx", "model.onnx"))
    assert (candidate.node, candidate.initializer, candidate.input, candidate.output) == (
        (reference.node, reference.initializer, reference.input, reference.output)
    )
    assert json.loads(run("partition", "merge", "parts", "-o", "merged.onnx", "--json").out)["parts"]


def test_an_awkward_interface_comes_back():
    io = "(float[1] idle, float[2,4] x, float gain) => "
    io += "(float[2,4] y, float[2,4] a, float[2,4] x, float[4,4] w1)"
    body = "t = Transpose(w1)  m = MatMul(x, t)  a = Mul(m, gain)  n = MatMul(a, t)  y = Mul(n, gain)"
    partition(save(build(body, io, gain=2.0)), cuts="a")
    assert_merges_again(X | {"idle": np.ones(1, np.float32), "gain": np.array(3, np.float32)})
    assert len(onnx.load("merged.onnx").graph.node) == 5


@pytest.mark.parametrize("weights", ["inside", "beside", "shared"])
@pytest.mark.parametrize("second", ["table", "twin"])
def test_equal_weights_are_stored_once_whatever_their_names(weights, second):
    model = build(f"c = MatMul(x, table)  y = MatMul(c, {second})", WIDE, **{"table": TABLE, second: TABLE})
    partition(save(model), cuts="c", weights=weights)
    assert_merges_again({"x": TABLE[:2]})
    files = list(Path().glob("merged*"))
    assert len(files) == (1 if weights == "inside" else 2)
    assert sum(file.stat().st_size for file in files) < 1.1 * TABLE.nbytes
    merge("parts", "one.onnx", weights="inside")
    shutil.rmtree("parts")
    assert len(onnx.load("one.onnx", load_external_data=False).graph.initializer[0].raw_data) == TABLE.nbytes


def test_reading_another_weight_is_a_change_unless_the_two_are_always_equal():
    def model(second, twin, io=WIDE):
        return build(f"c = MatMul(x, table)  y = MatMul(c, {second})", io, table=TABLE, twin=twin)

    assert verify(model("twin", -TABLE), model("table", -TABLE)).structure == "modified"
    io = WIDE.replace(" x)", " x, float[64,64] twin)")
    assert verify(model("twin", TABLE, io), model("table", TABLE, io)).structure == "modified"


@pytest.mark.parametrize("size", [4, 400])
def test_names_that_mean_something_else_in_each_part_are_told_apart(size):
    body = "h = MatMul({}, w)  g = Tanh(h)  {} = MatMul(g, v)"
    first = build(body.format("x", "c"), FIRST, w=noise("a", (4, size)), v=(size, 4))
    second = build(body.format("c", "y"), SECOND, w=noise("b", (4, size)), v=(size, 4))
    assert facts(joined(first, second).notes[:1], MergeNote.RENAMED)["tensors"] == ["w", "h", "g"]
    assert len(onnx.load("merged.onnx").graph.initializer) == 3


def test_the_models_own_names_win_over_those_inside_a_part():
    joined(build("y = Neg(x)  c = Sin(y)", FIRST), build("x = Exp(c)  y = Neg(x)", SECOND))


def test_a_body_neither_redefines_nor_captures_a_name_of_another_part():
    body = "g = Abs(c)  y = If(yes) " + branch("h = Exp(g)  g_2 = Neg(h)  out = Add(g_2, g)", "out = Neg(g)")
    joined(build("h = Sin(x)  g = Neg(h)  c = Cos(g)", FIRST), build(body, SECOND, yes=True))


def test_functions_of_one_name_are_told_apart_even_by_what_they_call():
    def part(body, io, op):
        head = '<domain: "own", opset_import: ["": 18, "own": 1]>'
        functions = f"{head} Outer(i) => (o) {{ o = own.Inner(i) }} {head} Inner(i) => (o) {{ o = {op}(i) }}"
        return build(body, io, domains={"own": 1}, functions=functions)

    for op, count in (("Sin", 2), ("Cos", 4)):
        joined(part("c = own.Outer(x)", FIRST, "Sin"), part("y = own.Outer(c)", SECOND, op))
        assert len(onnx.load("merged.onnx").functions) == count


def test_two_draws_of_noise_stay_two():
    first = build("r = RandomNormalLike(x)  c = Add(x, r)", FIRST)
    second = build("r = RandomNormalLike(x)  y = Sub(c, r)", SECOND.replace(" c)", " c, float[2,4] x)"))
    merge(folder_of(a=first, b=second), "merged.onnx")
    assert [node.op_type for node in onnx.load("merged.onnx").graph.node].count("RandomNormalLike") == 2


def test_an_older_opset_is_raised_and_keeps_its_meaning():
    first = build(
        "u = Unsqueeze<axes=[0]>(x)  s = Softmax<axis=1>(u)  c = Squeeze<axes=[0]>(s)", FIRST, opset=11
    )
    found = facts(joined(first, build("y = Mish(c)", SECOND)).notes[:1], MergeNote.OPSET_RAISED)
    assert (found["old"], found["new"]) == (11, 18)


def test_weights_listed_as_inputs_by_an_old_ir_do_not_become_inputs():
    first = build("c = MatMul(x, w1)", FIRST.replace(" x)", " x, float[4,4] w1)"), ir=3, opset=8)
    for ir in (3, 9):
        assert [item.name for item in joined(first, build("y = Neg(c)", SECOND, ir=ir, opset=8)).inputs] == [
            "x"
        ]


@pytest.mark.parametrize(
    ("leaving", "entering"),
    [("both", "plain"), ("plain", "both"), ("int8", "channels last"), ("both", "both")],
)
def test_neighbors_of_another_type_or_layout_are_converted(leaving, entering):
    merge(converted.two_parts(converted.FORMS[leaving], converted.FORMS[entering]), "merged.onnx")
    feeds = {"x": noise("x", (1, 3, 8, 8))}
    exact = run_plain(converted.source(), feeds)["y"]
    np.testing.assert_allclose(run_plain("merged.onnx", feeds)["y"], np.rint(exact / 0.2) * 0.2, atol=1e-5)


def test_a_converted_part_gets_the_names_and_types_that_the_manifest_has():
    partition(save(build("c = Sin(x)  y = Exp(c)", DYNAMIC)), cuts="c")
    save(build("out = Exp(in)", "(float16[n,4] in) => (float16[n,4] out)"), "parts/part_1.onnx")
    warnings = merge("parts", "merged.onnx").warnings
    assert facts(warnings[:1], MergeWarning.NAMES_GUESSED)["pairs"] == {"in": "c", "out": "y"}
    got = run_plain("merged.onnx", X)["y"]
    assert got.dtype == np.float32
    np.testing.assert_allclose(got, np.exp(np.sin(X["x"])), rtol=2e-3)


def test_without_a_manifest_flags_give_the_names_and_the_outputs():
    folder = folder_of(b=build("c = Sin(x)", FIRST), a=build("y = Neg(in)", SECOND.replace(" c)", " in)")))
    assert merge(folder, "merged.onnx").warnings[1].kind is MergeWarning.UNCONNECTED
    assert merge(folder, "merged.onnx", rename="c=in", outputs=["y", "c"]).warnings == []
    got = run_plain("merged.onnx", X)
    assert list(got) == ["y", "c"]
    np.testing.assert_allclose(got["y"], -np.sin(X["x"]), atol=1e-6)


@pytest.mark.parametrize(
    ("parts", "merged", "source"),
    [
        ("models/parts", "merged.onnx", str(Path("models/sine.onnx"))),
        ("parts", "merged.onnx", "SOURCE"),
        ("parts", "sine.onnx", "SOURCE"),  # or the merged model would be compared with itself
    ],
)
def test_the_next_step_names_the_source_only_where_it_is(run, parts, merged, source):
    Path("models").mkdir()
    onnx.save(build("a = Sin(x)  y = Neg(a)"), "models/sine.onnx")
    partition("models/sine.onnx", parts, cuts="a")
    out = run("partition", "merge", parts, "-o", merged).out
    assert out.endswith(f"Next: verify {source} {merged}\n")
    assert ("the path of the original sine.onnx" in out) == (source == "SOURCE")


def test_the_next_step_repeats_the_custom_ops(three_parts, run):
    library = pytest.importorskip("onnxruntime_extensions").get_library_path()
    out = run("partition", "merge", "parts", "-o", "merged.onnx", "--custom-ops", library).out
    step = split_command(out.rpartition("Next: ")[2])
    assert step[-2:] == ["--custom-ops", library] and run(*step).status == 0


def test_the_next_step_repeats_a_fixed_value(run):
    partition(save(by_rate()), value="sr=16000", cuts="a")
    step = run("partition", "merge", "parts", "-o", "merged.onnx").out.rpartition("Next: ")[2]
    assert step.strip().endswith("--value sr=16000") and run(*step.split()).status == 0


@pytest.mark.parametrize("embed", [0, 1])
def test_a_compiled_context_is_stored_once_again(embed):
    binary = "piece_0 piece_1"
    put("context.bin", binary.encode())
    partition(compiled(binary if embed else "context.bin", None, embed=embed), cuts="t1")
    merge("parts", "whole/merged.onnx")
    assert binaries("whole/merged.onnx") == [binary.encode(), None]
    assert changes("whole/merged.onnx") == changes()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["parts", "-o", "parts/part_1.onnx"], "would overwrite"),
        (["parts", "-o", "parts/manifest.json"], "would overwrite"),
        (["parts", "-o", "parts"], "is a folder"),
        (["nowhere", "-o", "out.onnx"], "does not exist"),
        (["parts", "-o", "out.onnx", "--outputs", "e"], "no part gives out 'e'"),
    ],
)
def test_a_mistake_is_refused_and_loses_nothing(three_parts, refused, words, message):
    before = snapshot("parts")
    assert message in refused("partition", "merge", *words)
    assert snapshot("parts") == before


def test_a_broken_chain_is_refused(three_parts):
    with editing("parts/part_1.onnx") as model:
        model.graph.input[0].type.tensor_type.elem_type = onnx.TensorProto.BOOL
    with pytest.raises(SeamError, match=r"as float32.*part_1.onnx takes it as bool"):
        merge("parts", "merged.onnx")
    Path("parts/part_1.onnx").unlink()
    with pytest.raises(SeamError, match="so nothing makes"):
        merge("parts", "merged.onnx")
    assert not Path("merged.onnx").exists()


def test_a_conversion_that_changes_values_is_refused(monkeypatch):
    monkeypatch.setitem(raising._CONVERSIONS, ("Softmax", 13), lambda step: step.set(axis=0))
    first = build("c = Softmax<axis=0>(x)", FIRST, opset=11)
    with pytest.raises(SeamError, match="changed the values of 'c'"):
        merge(folder_of(a=first, b=build("y = Mish(c)", SECOND)), "merged.onnx")
    assert not Path("merged.onnx").exists()


def test_a_raised_part_that_cannot_run_is_said_to_be_unchecked():
    first = build("p = own.Plugin(x)  c = Relu(p)", FIRST, opset=11, domains={"own": 1})
    result = merge(folder_of(a=first, b=build("y = Mish(c)", SECOND)), "merged.onnx")
    assert MergeNote.NOT_CHECKED in kinds(result.warnings)


@pytest.mark.parametrize("is_leaving", [True, False])
@pytest.mark.parametrize(
    ("opset", "zero"), [(18, np.int16(-7)), (21, np.uint16(40000)), (11, np.array([120, 125, 130, 135], "B"))]
)
def test_a_boundary_that_only_onnxruntimes_own_ops_can_scale_is_converted(opset, zero, is_leaving):
    options = {
        "opset": opset,
        "domains": {"com.microsoft": 1},
        "z": zero,
        "s": np.full(zero.shape, 0.01, "f"),
    }
    stored, axis = f"{zero.dtype}[2,4] c", "<axis=1>" if zero.ndim else ""
    first, second = (
        build("c = Identity(x)", FIRST, opset=opset),
        build("y = Identity(c)", SECOND, opset=opset),
    )
    if is_leaving:
        body = f"c = com.microsoft.QuantizeLinear{axis}(x, s, z)"
        first = build(body, FIRST.replace("float[2,4] c", stored), **options)
    else:
        body = f"y = com.microsoft.DequantizeLinear{axis}(c, s, z)"
        second = build(body, SECOND.replace("float[2,4] c", stored), **options)
    merge(folder_of(a=first, b=second), "merged.onnx")
    np.testing.assert_allclose(run_plain("merged.onnx", X)["y"], np.rint(X["x"] / 0.01) * 0.01, atol=1e-6)


def test_a_merged_model_that_will_not_load_is_not_blamed_on_its_parts(monkeypatch):
    monkeypatch.setattr("partitioner.passes.merge._is_standard_scaling", lambda *_: True)
    body, io = "c = com.microsoft.QuantizeLinear(x, s, z)", "(float[2,4] x) => (int16[2,4] c)"
    first = build(body, io, domains={"com.microsoft": 1}, s=0.1, z=np.int16(0))
    with pytest.raises(SeamError, match="the parts load, but"):
        merge(folder_of(a=first, b=build("y = Neg(c)", SECOND)), "merged.onnx")
    assert not Path("merged.onnx").exists()


def test_only_qualcomms_nodes_give_up_their_file_name():
    put("blob.bin", b"piece_0 piece_1")
    partition(compiled("blob.bin", "blob.bin", compiler="OpenVINOExecutionProvider"), cuts="t1")
    merge("parts", "whole/merged.onnx")
    assert binaries("whole/merged.onnx") == [b"piece_0 piece_1"] * 2
    assert len(snapshot("whole")) == 2


def test_two_irs_with_one_graph_keep_their_own_weights():
    for stem in "ab":
        put(f"{stem}.xml", b"<net/>")
        put(f"{stem}.bin", stem.encode())
    partition(compiled("a.xml", "b.xml", compiler="OpenVINOExecutionProvider"), cuts="t1")
    merge("parts", "merged.onnx")
    named = [
        helper.get_node_attr_value(node, "ep_cache_context") for node in onnx.load("merged.onnx").graph.node
    ]
    assert named[0] == b"merged.xml"
    assert [Path(name.decode()).with_suffix(".bin").read_bytes() for name in named] == [b"a", b"b"]
    with pytest.raises(SeamError, match="would overwrite"):
        merge("parts", "parts/part_1.model")
