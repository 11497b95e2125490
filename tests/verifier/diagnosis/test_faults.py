"""Broken parts must exit 1, with the right part and node named."""

import json
import os
import shlex
import shutil
from pathlib import Path

import numpy as np
import onnx
import onnx.utils
import pytest
from onnx import TensorProto, helper, numpy_helper

from onnx_seam.compare.engine import RunMessage
from partitioner import SeamError, partition
from tests.support.models import DYNAMIC, THREE_LAYERS, build, change_weight, editing, node_making, save
from verifier import assert_equivalent, verify
from verifier.verdict.hashes import HashWarning
from verifier.verdict.structure import Change

pytestmark = pytest.mark.usefixtures("three_parts")
MIDDLE = "parts/part_1.onnx"


def blamed(**options):
    result = verify("model.onnx", "parts", **options)
    assert (result.passed, bool(result), result.verdict, result.structure) == (
        False,
        False,
        "fail",
        "modified",
    )
    return result.blame.part, result.blame.node, result.blame.tensor


def test_a_scaled_weight_exits_1_and_names_its_reader(run):
    change_weight(MIDDLE, "w2", lambda w: w * 1.1)
    status, out, err = run("verify", "model.onnx", "parts")
    assert status == 1 and "Culprit: part_1.onnx, node 'MatMul_c'" in out
    assert "the weight 'w2' has other values" in out and "would be within" in out and "hash differs" in err
    blame = json.loads(Path("reports/model/report.json").read_text())["blame"]
    assert (blame["part"], blame["node"], blame["tensor"]) == ("part_1.onnx", "MatMul_c", "c")


def test_the_stated_tolerance_does_pass(run):
    change_weight(MIDDLE, "w2", lambda w: w * 1.1)
    atol = run("verify", "model.onnx", "parts").out.partition("would be within --atol ")[2].split()[0]
    assert run("verify", "model.onnx", "parts", "--atol", atol).status == 0
    assert run("verify", "model.onnx", "parts", "--atol", float(atol) * 0.8).status == 1


def test_own_error_is_told_from_inherited_error():
    change_weight(MIDDLE, "w2", lambda w: w * 1.1)
    result = verify("model.onnx", "parts")
    assert [part.status for part in result.parts] == ["exact", "fail", "inherited"]
    last = result.to_frame().query("tensor == 'y'").groupby("mode").max_abs_error.max()
    assert last["isolated"] == 0 < last["chained"]


def test_the_reproducer_fails_alone_and_its_expected_output_is_the_sources(run):
    change_weight(MIDDLE, "w2", lambda w: w * 1.1)
    command = run("verify", "model.onnx", "parts").out.rpartition("alone: ")[2]
    assert run(*shlex.split(command)).status == 1
    folder = Path("reports/model/reproducer")
    assert [node.op_type for node in onnx.load(folder / "model.onnx").graph.node] == ["MatMul"]
    given, expected = (
        numpy_helper.to_array(onnx.load_tensor(folder / f"test_data_set_0/{side}_0.pb"))
        for side in ("input", "output")
    )
    np.testing.assert_allclose(
        given @ numpy_helper.to_array(onnx.load("model.onnx").graph.initializer[1]), expected, atol=1e-6
    )


@pytest.mark.parametrize("reads", [["a", "c"], ["c", "b"]], ids=["swapped", "crossed"])
def test_a_wrong_operand(reads):
    with editing(MIDDLE) as part:
        node_making(part, "d").input[:] = reads
    assert blamed() == ("part_1.onnx", "Sub_d", "d")


def test_a_changed_attribute():
    with editing("parts/part_2.onnx") as part:
        node_making(part, "e").attribute[0].f = 0.2
    assert blamed() == ("part_2.onnx", "LeakyRelu_e", "e")


def test_a_dropped_node():
    with editing("parts/part_2.onnx") as part:
        del part.graph.node[0]
        part.graph.node[0].input[0] = "d"
    assert blamed() == ("part_2.onnx", "MatMul_y", "y")
    change = verify("model.onnx", "parts").changes[-1].message
    assert (change.kind, change.facts["label"]) == (Change.NODE_LOST, "LeakyRelu_e")


@pytest.mark.parametrize("gone", [["part_1.onnx"], ["part_1.onnx", "manifest.json"]])
def test_the_nodes_of_a_missing_part_are_no_change_to_another(gone):
    for file in gone:
        Path("parts", file).unlink()
    result = verify("model.onnx", "parts")
    assert (result.verdict, result.structure, result.changes) == ("fail", "modified", [])


def test_a_node_whose_output_was_renamed_is_still_found():
    change_weight(MIDDLE, "w2", lambda w: w * 1.1)
    with editing(MIDDLE) as part:
        part.graph.node[0].output[0] = part.graph.node[1].input[0] = "tmp_17"
    assert blamed() == ("part_1.onnx", "MatMul_c", "c")


@pytest.mark.parametrize(
    ("middle", "last", "culprit"),
    [(1.1, 5, ("part_2.onnx", "MatMul_y")), (5, 1.1, ("part_1.onnx", "MatMul_c"))],
)
def test_of_two_faults_the_one_that_explains_most_is_blamed_and_harmless_noise_is_not(middle, last, culprit):
    change_weight("parts/part_0.onnx", "w1", lambda w: w * 1.000001)
    change_weight(MIDDLE, "w2", lambda w: w * middle)
    change_weight("parts/part_2.onnx", "w3", lambda w: w * last)
    assert blamed()[:2] == culprit


def test_a_small_error_that_grows_later_is_blamed_where_it_starts():
    partition(
        save(build("a = MatMul(x, w1)  cut = Neg(a)  fast = Mul(cut, big)  y = Sin(fast)", big=1e5)),
        cuts="cut",
        force=True,
    )
    change_weight("parts/part_0.onnx", "w1", lambda w: w * 1.00001)
    assert blamed() == ("part_0.onnx", "MatMul_a", "a")


def test_a_fault_at_a_boundary_fails_even_if_the_output_hides_it():
    partition(save(build("cut = Mul(x, k)  y = Sign(cut)", k=2.0)), cuts="cut", force=True)
    change_weight("parts/part_0.onnx", "k", lambda k: k * 2)
    assert blamed() == ("part_0.onnx", "Mul_cut", "cut")


def test_a_fault_beyond_the_first_window_and_behind_noise_is_found():
    links = " ".join(f"t{i + 1} = Add(t{i}, k{i})" for i in range(100))
    model = build(
        f"cut = Neg(x)  n = RandomNormalLike(cut)  t0 = Add(cut, n) {links} y = Mul(t100, t0)",
        **{f"k{i}": (4,) for i in range(100)},
    )
    partition(save(model), cuts="cut", force=True)
    change_weight(MIDDLE, "k80", lambda k: k + 1)
    assert blamed() == ("part_1.onnx", "Add_t81", "t81")


@pytest.mark.parametrize("branch", [0, 1])
def test_a_fault_in_either_branch_is_reached(branch):
    body = """cut = Tanh(x)  total = ReduceSum<keepdims=0>(cut)  flag = Greater(total, zero)
        y = If(flag) <then_branch = t () => (float[2,4] p) { p = Sin(cut) }, else_branch = e ()
            => (float[2,4] q) { q = Cos(cut) }>"""
    partition(save(build(body, zero=0.0)), cuts="cut", force=True)
    with editing(MIDDLE) as part:
        node_making(part, "y").attribute[branch].g.node[0].op_type = "Exp"
    assert blamed() == ("part_1.onnx", "If_y", "y")


def test_a_changed_function():
    functions = '<domain: "local", opset_import: ["": 18]> F (p) => (q) { q = Sin(p) }'
    partition(
        save(build("cut = Neg(x)  y = local.F(cut)", domains={"local": 1}, functions=functions)),
        cuts="cut",
        force=True,
    )
    with editing(MIDDLE) as part:
        part.functions[0].node[0].op_type = "Cos"
    assert blamed() == ("part_1.onnx", "F_y", "y")


def test_a_part_that_will_not_run_names_the_node():
    with editing(MIDDLE) as part:
        part.graph.initializer.append(numpy_helper.from_array(np.array([99]), "far"))
        node_making(part, "d").CopyFrom(helper.make_node("Gather", ["c", "far"], ["d"]))
    assert blamed() == ("part_1.onnx", "Sub_d", "d")


@pytest.mark.parametrize(
    "damage",
    [os.remove, lambda path: os.truncate(path, 50), lambda path: shutil.copy("parts/part_0.onnx", path)],
)
def test_a_missing_or_unreadable_part_exits_1_and_names_a_tensor(run, damage):
    damage(MIDDLE)
    status, out, _ = run("verify", "model.onnx", "parts")
    assert status == 1 and "'d'" in out


def test_a_part_with_an_unknown_op_exits_1(run):
    with editing(MIDDLE) as part:
        part.graph.node.append(helper.make_node("Nonsense", ["c"], ["unused"]))
    status, out, _ = run("verify", "model.onnx", "parts")
    assert status == 1 and "part_1.onnx" in out and "will not load" in out


def test_a_manifest_that_leaves_out_the_last_part_does_not_pass():
    record = json.loads(Path("parts/manifest.json").read_text())
    del record["parts"][-1], record["outputs"][0]
    Path("parts/manifest.json").write_text(json.dumps(record))
    assert blamed()[2] == "y"


def test_a_boundary_frozen_at_one_size_fails():
    with editing(MIDDLE) as part:
        part.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 2
    assert verify("model.onnx", "parts").blame.part == "part_1.onnx"


def test_a_harmless_change_passes_as_modified_unless_exact_is_asked(run):
    with editing(MIDDLE) as part:
        node_making(part, "d").output[0] = "inner"
        part.graph.node.append(helper.make_node("Identity", ["inner"], ["d"]))
    result = verify("model.onnx", "parts")
    assert (result.verdict, result.structure, result.blame) == ("exact", "modified", None)
    assert {change.part for change in result.changes} == {"part_1.onnx"}
    assert blamed(exact=True)[0] == "part_1.onnx"


def test_one_changed_bit_passes_unless_exact_is_asked():
    change_weight(MIDDLE, "w2", lambda w: np.nextafter(w, 9))
    assert verify("model.onnx", "parts").verdict == "pass"
    assert blamed(exact=True) == ("part_1.onnx", "MatMul_c", "c")


def test_another_encoding_of_the_same_weights_is_identical():
    with editing(MIDDLE) as part:
        weight = numpy_helper.to_array(part.graph.initializer.pop())
        typed = helper.make_tensor("", TensorProto.FLOAT, weight.shape, weight.ravel())
        part.graph.node.insert(0, helper.make_node("Constant", [], ["w2"], value=typed))
    result = verify("model.onnx", "parts", exact=True)
    assert (result.verdict, result.structure) == ("exact", "identical")
    assert result.warnings[0].kind is HashWarning.PARTS_EDITED


def test_another_opset_is_a_change():
    with editing(MIDDLE) as part:
        part.opset_import[0].version = 17
    (change,) = (change.message for change in verify("model.onnx", "parts").changes)
    assert (change.kind, change.facts) == (Change.OPSET, {"domain": "ONNX", "candidate": 17, "reference": 18})


def test_assert_equivalent_gives_the_commands_message(run):
    assert assert_equivalent("model.onnx", "parts").verdict == "exact"
    change_weight(MIDDLE, "w2", lambda w: w * 0)
    with pytest.raises(AssertionError) as failure:
        assert_equivalent("model.onnx", "parts")
    assert str(failure.value).startswith(run("verify", "model.onnx", "parts").out.partition("Report:")[0])


def to_float16(path):
    with editing(path) as part:
        for value in (*part.graph.input, *part.graph.output):
            value.type.tensor_type.elem_type = TensorProto.FLOAT16
        for tensor in part.graph.initializer:
            tensor.CopyFrom(
                numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float16), tensor.name)
            )


def test_a_float16_part_is_adapted_and_can_still_be_blamed():
    to_float16(MIDDLE)
    result = verify("model.onnx", "parts")
    assert result.verdict == "pass" and {"part": "part_1.onnx", "dtype": "float16"} in [
        warning.facts for warning in result.warnings if warning.kind is RunMessage.HALF_BOUNDARY
    ]
    change_weight(MIDDLE, "w2", lambda w: w * 1.1)
    assert blamed() == ("part_1.onnx", "MatMul_c", "c")


def test_a_float16_part_does_not_cover_for_a_later_one():
    to_float16("parts/part_0.onnx")
    change_weight("parts/part_2.onnx", "w3", lambda w: w * 1.004)
    assert blamed() == ("part_2.onnx", "MatMul_y", "y")


def test_a_boundary_narrower_than_what_it_is_given_is_a_change():
    with editing(MIDDLE) as part:
        part.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 2
    result = verify("model.onnx", "parts", inputs=[{"x": np.ones((2, 4), "f")}])
    assert (result.verdict, result.structure) == ("fail", "modified")
    assert result.blame.sample in result.edge_case_samples
    assert verify("model.onnx", "parts", shape="x=2,4").verdict == "exact"


def test_an_op_that_will_not_load_is_blamed_and_not_the_nodes_after_it():
    with editing(MIDDLE) as part:
        node_making(part, "c").op_type = "Nonsense"
    assert blamed() == ("part_1.onnx", "MatMul_c", "c")


def test_a_fault_before_a_renamed_boundary_is_traced_back():
    change_weight(MIDDLE, "w2", lambda w: w * 2)
    with editing(MIDDLE) as part:
        part.graph.node[-1].output[0] = part.graph.output[0].name = "renamed"
    with editing("parts/part_2.onnx") as part:
        part.graph.node[0].input[0] = part.graph.input[0].name = "renamed"
    assert blamed() == ("part_1.onnx", "MatMul_c", "c")


def test_noise_under_another_name_cannot_be_decided():
    source, other = (build(f"{name} = RandomNormalLike(x)  y = Add(x, {name})") for name in ("n", "m"))
    with pytest.raises(SeamError, match="cannot decide"):
        verify(source, other)


class TestOtherToolsParts:
    @pytest.fixture(autouse=True)
    def extracted(self, three_parts):
        """Cut by onnx's own extractor, under names that sort against the run order."""
        shutil.rmtree("parts")
        os.mkdir("parts")
        ends = {
            "NPUsubgraph1": (["x"], ["a", "b"]),
            "NPUsubgraph0": (["a", "b"], ["d"]),
            "CPUsubgraph0": (["d"], ["y"]),
        }
        for name, (inputs, outputs) in ends.items():
            onnx.utils.extract_model("model.onnx", f"parts/{name}.onnx", inputs, outputs)

    def test_the_order_comes_from_the_names(self):
        result = verify("model.onnx", "parts")
        assert (result.verdict, result.structure) == ("exact", "identical")
        assert [part.file for part in result.parts] == [
            "NPUsubgraph1.onnx",
            "NPUsubgraph0.onnx",
            "CPUsubgraph0.onnx",
        ]

    @pytest.mark.parametrize("where", ["parts/subgraphs_ios.txt", "elsewhere.txt"])
    def test_samsungs_list_gives_order_and_devices(self, where):
        Path(where).write_text(
            "NPUsubgraph0: order1--input-name a;b;--output-name d;\nNPUsubgraph1: "
            "order0--input-name x;--output-name a;b;\n"
            "CPUsubgraph0: order2--input-name d;--output-name y;\n"
        )
        result = verify("model.onnx", "parts", subgraphs=where if "else" in where else None)
        assert (result.verdict, [part.device for part in result.parts]) == ("exact", ["npu", "npu", "cpu"])

    def test_a_missing_part_fails_even_with_the_source_in_the_folder(self):
        os.remove("parts/NPUsubgraph0.onnx")
        shutil.copy("model.onnx", "parts/model.onnx")
        assert (
            verify("parts/model.onnx", "parts").blame.tensor
            == verify("model.onnx", "parts").blame.tensor
            == "d"
        )

    @pytest.mark.parametrize("copy", ["parts/A.onnx", "parts/Z.onnx"])
    def test_two_producers_must_agree(self, copy):
        shutil.copy("parts/NPUsubgraph0.onnx", copy)
        assert verify("model.onnx", "parts").passed
        change_weight(copy, "w2", lambda w: -w)
        assert blamed()[0] == Path(copy).name

    def test_two_producers_of_a_name_that_the_source_lacks_must_agree(self):
        for name, factor in (("A", 1.0), ("B", 2.0)):
            save(
                build("extra = Mul(x, k)", "(float[n,4] x) => (float[n,4] extra)", k=factor),
                f"parts/{name}.onnx",
            )
        assert blamed()[::2] == ("B.onnx", "extra")

    def test_one_file_is_a_chain_of_one(self):
        other = save(build(THREE_LAYERS, DYNAMIC), "other.onnx")
        assert verify("model.onnx", other).verdict == "exact"
        change_weight(other, "w3", lambda w: w.round(1))
        assert verify(onnx.load("model.onnx"), onnx.load(other)).blame.node == "MatMul_y"
        assert verify("model.onnx", other, min_cosine=0.98).verdict == "pass"

    def test_no_parts_at_all_cannot_be_decided(self):
        os.mkdir("empty")
        for place in ("empty", "nowhere"):
            with pytest.raises(SeamError, match=place):
                verify("model.onnx", place)
