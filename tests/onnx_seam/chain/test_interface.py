from pathlib import Path

import numpy as np
import pytest
from onnx import helper

from onnx_seam.chain.builder import BuildWarning
from onnx_seam.chain.manifest import Tensor, read_manifest
from partitioner import partition
from tests.support.judge import session, split
from tests.support.models import TWO_LAYERS, build, noise, save
from verifier import Chain, verify


def test_an_output_that_is_the_cut_is_listed_once():
    first, last = split(build(TWO_LAYERS, "(float[2,4] x) => (float[2,4] y, float[2,4] cut)"), ["cut"])
    assert [value.name for value in first.proto.graph.output] == ["cut"] == list(last.inputs)
    assert set(verify("model.onnx", "parts").to_frame().query("role == 'output'").tensor) == {"y", "cut"}


def test_outputs_are_gathered_from_all_parts_in_the_sources_order():
    first, _ = split(build(TWO_LAYERS, "(float[2,4] x) => (float[2,4] y, float[2,4] a)"), ["cut"])
    assert set(first.outputs) == {"a", "cut"}
    assert [output.name for output in Chain("parts").get_outputs()] == ["y", "a"]


def test_an_input_or_a_weight_can_be_an_output():
    io = "(float[2,4] x, float[3] state) => (float[2,4] y, float[3] state, float[4,4] w1, float[4,4] t)"
    _, last = split(build(f"{TWO_LAYERS}  t = Transpose(w1)", io), ["cut"])
    assert set(last.outputs) == {"y", "state", "w1", "t"}


def test_a_prepared_weight_that_is_an_output_and_is_read_gets_no_part_of_its_own():
    model = build(
        "t = Transpose(w1)  a = MatMul(x, t)  y = Neg(a)", "(float[2,4] x) => (float[2,4] y, float[4,4] t)"
    )
    assert [set(part.outputs) for part in split(model, parts=2)] == [{"t", "a"}, {"y"}]


def test_an_unused_input_is_in_no_part_but_the_chain_accepts_it():
    feeds = {"ignored": np.array([1]), "x": noise("x", (2, 4))}
    parts = split(
        build(TWO_LAYERS, "(int64[1] ignored, float[2,4] x) => (float[2,4] y)"), ["cut"], feeds=feeds
    )
    assert [set(part.inputs) for part in parts] == [{"x"}, {"cut"}]
    assert Chain("parts").run(None, feeds)[0].shape == (2, 4)


def test_a_part_may_have_no_inputs():
    first, _ = split(build("a = MatMul(w1, w2)  cut = Tanh(a)  y = MatMul(x, cut)"), ["cut"])
    assert not first.inputs


def test_omitted_operands_keep_their_places():
    def gru(source, result):
        return f'"", {result} = GRU<hidden_size=4>({source}, w, r, "", "", h)'

    body = f'a = Clip(x, "", high)  {gru("a", "cut")}  {gru("cut", "b")}  y = Clip(b, "", high)'
    model = build(
        body, "(float[3,2,4] x) => (float[1,2,4] y)", high=0.75, w=(1, 12, 4), r=(1, 12, 4), h=(1, 2, 4)
    )
    _, last = split(model, ["cut"])
    assert set(last.inputs) == {"cut"}
    assert list(last.proto.graph.node[0].input) == ["cut", "w", "r", "", "", "h"]


def test_unnamed_nodes_are_told_apart():
    model = build(TWO_LAYERS)
    for node in model.graph.node:
        node.ClearField("name")
    assert [part.ops for part in split(model, ["cut"])] == [["MatMul", "Tanh"], ["MatMul"]]


def test_a_name_that_constants_share_is_kept_and_is_ambiguous_as_a_cut(refused):
    model = build(
        "j = Constant<value_float=2.0>()  k = Constant<value_float=3.0>()  cut = Mul(x, j)  y = Add(cut, k)"
    )
    for node in model.graph.node[:3]:
        node.name = "dense"
    assert [node.name for node in split(model, ["cut"])[0].proto.graph.node] == ["dense", "dense"]
    assert "'dense' is ambiguous: 3 nodes" in refused(
        "partition", "model.onnx", "--cuts", "dense", "-o", "other"
    )


def test_compute_nodes_that_share_a_name_split_verify_and_load():
    model = build(TWO_LAYERS)
    for node in model.graph.node:
        node.name = "dense"
    split(model, ["cut"], plain=False)
    assert [output.name for output in session("parts/part_0.onnx").get_outputs()] == ["cut"]
    manifest = partition(model, cuts="cut", dry_run=True)
    assert manifest.warnings[0].kind is BuildWarning.RENAMED_NODES
    assert [type(warning) for warning in manifest.to_dict()["warnings"]] == [str]


def named_chain(names):
    model = build(
        "".join(f"t{i + 1} = MatMul(t{i}, w1) " for i in range(len(names) + 1)),
        f"(float[2,4] t0) => (float[2,4] t{len(names) + 1})",
    )
    for position, name in enumerate(names):
        model.graph.node[position].output[0] = model.graph.node[position + 1].input[0] = name
    return model


@pytest.mark.parametrize(
    "names",
    [
        ["a,b", "a", "b", "scope/dense:0", "/block.0/Add_output_0", "two words ", "onnx::MatMul_7"],
        ["=1+1", "<script>x</script>", "-flag", "[/bold]{0}%s", 'say "hi" | &', "../up", "\u00e9\u4e2d"],
    ],
)
def test_any_name_can_be_a_cut_and_survives(names, run, tmp_path):
    parts = split(named_chain(names), names)
    assert [next(iter(part.outputs)) for part in parts[:-1]] == names
    status, out, _ = run(
        "partition", "model.onnx", *(word for name in names for word in ("--cut", name)), "--force"
    )
    assert status == 0 and all(name.strip() in out for name in names)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.onnx", "parts"]


def test_cuts_and_cut_mix_on_the_command_line(run):
    save(named_chain(["a,b", "a", "b"]))
    status, out, _ = run("partition", "model.onnx", "--cuts", "a,b", "--cut", "a,b", "--dry-run")
    assert status == 0 and "4 parts" in out


def test_every_part_keeps_the_metadata():
    model = build(TWO_LAYERS, ir=10)
    model.doc_string, model.domain, model.model_version, model.graph.doc_string = (
        "Notes.",
        "org.example",
        7,
        "Graph.",
    )
    helper.set_model_props(model, {"labels": "cat,dog"})
    model.graph.metadata_props.add(key="stage", value="final")
    model.graph.node[2].metadata_props.add(key="layer", value="head")
    model.graph.input[0].type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"
    model.graph.value_info.append(helper.make_tensor_value_info("a", 1, [2, 4], doc_string="Inner."))
    first, last = split(model, ["cut"])
    for proto in (first.proto, last.proto):
        assert (proto.ir_version, proto.doc_string, proto.domain, proto.model_version) == (
            10,
            "Notes.",
            "org.example",
            7,
        )
        assert (proto.metadata_props, proto.graph.metadata_props) == (
            model.metadata_props,
            model.graph.metadata_props,
        )
        assert proto.graph.doc_string == "Graph."
    assert (first.inputs["x"], first.proto.graph.value_info) == (model.graph.input[0], model.graph.value_info)
    assert last.proto.graph.node[0] == model.graph.node[2]


def test_an_old_opset_and_ir_version_are_kept():
    body = (
        "a = Slice<starts=[1], ends=[3], axes=[1]>(x)  cut = Clip<min=-0.5, "
        "max=0.75>(a)  y = Unsqueeze<axes=[0]>(cut)"
    )
    for part in split(build(body, "(float[2,4] x) => (float[1,2,2] y)", opset=7, ir=3), ["cut"]):
        assert (part.proto.ir_version, part.proto.opset_import[0].version) == (3, 7)


@pytest.mark.parametrize(("ir", "expected"), [(9, [Tensor("w2", "float32", [4, 4])]), (3, [])])
def test_the_manifest_lists_the_inputs_that_can_be_overridden(ir, expected):
    io = "(float[2,4] x, float[4,4] w2) => (float[2,4] y)"
    partition(save(build(TWO_LAYERS, io, ir=ir, opset=8)), cuts="cut")
    stored = read_manifest(Path("parts"))
    assert ([tensor.name for tensor in stored.inputs], stored.overridable) == (["x"], expected)
