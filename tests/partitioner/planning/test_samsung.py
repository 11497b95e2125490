"""Samsung ONE's config.json, and its list of subgraphs."""

import json
from pathlib import Path

import onnx
import pytest

from partitioner import partition
from partitioner.planning.advice import Advice
from partitioner.planning.devices.reader import ProfileWarning
from tests.support.device_files import FILES, SUBGRAPHS
from tests.support.judge import part_files, split
from tests.support.messages import facts
from tests.support.models import THREE_LAYERS, build, save
from verifier import verify


def test_samsungs_config_is_taken_as_it_is():
    Path("config.json").write_text(FILES["config.json"])
    plan = partition(build(THREE_LAYERS), devices="config.json", dry_run=True)
    assert [part.device for part in plan.parts].count("npu") == 2
    assert any(item.nodes == ["Tanh_b"] and "slower" in item.reason for item in plan.fallbacks)
    assert facts(plan.warnings[:1], ProfileWarning.UNKNOWN_OP)["op"] == "Vendor"


def samsungs_config(npu_ops, **limits):
    config = {"NPU_supported_ops": npu_ops, "CPU_supported_ops": ["MatMul"], "performance_data": []}
    Path("config.json").write_text(json.dumps(config | {"hardware_limits": limits}))
    return "config.json"


def test_samsungs_size_limit_holds_for_cpu_parts_too_and_the_npu_may_have_no_ops():
    weights = dict.fromkeys(("w1", "w2", "w3"), (64, 64))
    model = build(THREE_LAYERS, "(float[2,64] x) => (float[2,64] y)", **weights)
    assert len(split(model, devices=samsungs_config([], max_subgraph_size=40.0, max_subgraphs=1))) == 2
    assert all("cpu" in file.name and file.stat().st_size <= 40 * 1024 for file in part_files("parts"))


def test_a_node_over_samsungs_size_limit_has_a_cpu_part_of_its_own_unless_the_user_caps_it(refused):
    save(
        build(
            "a = Neg(x)  b = MatMul(a, big)  y = Neg(b)", "(float[2,4] x) => (float[2,999] y)", big=(4, 999)
        )
    )
    config = samsungs_config(["MatMul"], max_subgraph_size=10)
    result = partition("model.onnx", devices=config, dry_run=True)
    assert [(part.device, part.nodes) for part in result.parts] == [("cpu", 1)] * 3
    found = facts(result.warnings[:1], Advice.OVERSIZED_NODE)
    assert (found["node"], found["size"]) == ("MatMul_b", "16.1 kB")
    assert "the weight 'big'" in refused("partition", "model.onnx", "--devices", config, "--max-size", "12kB")


def test_the_cost_of_max_subgraphs_is_said():
    model = build("a = Sin(x)  b = Sin(a)  c = Neg(b)  y = Sin(c)")
    (warning,) = partition(model, devices=samsungs_config(["Sin"], max_subgraphs=1), dry_run=True).warnings
    found = facts([warning], Advice.SAMSUNG_QUOTA_COST)
    assert (found["key"], found["owner"], found["most"]) == ("max_subgraphs", "npu", 1)
    assert (found["count"], found["share"]) == (1, 0.25)
    assert not partition(model, devices=samsungs_config(["Sin"], max_subgraphs=2), dry_run=True).warnings


@pytest.mark.parametrize("folder", ["subgraphs", "subgraphs/{device}"])
def test_samsungs_order_is_a_level_and_its_parts_may_lie_in_a_folder_for_each_device(folder):
    levels = [
        ("NPU", 0, 1, "a", "b"),
        ("NPU", 1, 2, "b;c", "y"),
        ("CPU", 0, 0, "x", "a"),
        ("CPU", 1, 1, "a", "c"),
    ]
    save(onnx.shape_inference.infer_shapes(build("a = Relu(x)  b = Sigmoid(a)  c = Tanh(a)  y = Add(b, c)")))
    lines = ["CPUsubgraph2: order2--input-name c;--output-name \n"]
    for device, number, level, reads, makes in levels:
        lines.append(f"{device}subgraph{number}: order{level}--input-name {reads};--output-name {makes};\n")
        file = Path(folder.format(device=device), f"{device}subgraph{number}.onnx")
        file.parent.mkdir(parents=True, exist_ok=True)
        onnx.utils.extract_model("model.onnx", file, reads.split(";"), [makes])
    Path("list.txt").write_text("".join(lines))
    assert [part.ops for part in split("model.onnx", devices="list.txt")] == [
        ["Relu"],
        ["Sigmoid"],
        ["Tanh"],
        ["Add"],
    ]
    result = verify("model.onnx", "subgraphs", subgraphs="list.txt")
    assert (result.verdict, [part.device for part in result.parts]) == ("exact", ["cpu", "npu", "cpu", "npu"])
    assert verify("model.onnx", "subgraphs").verdict == "exact"


def test_a_missing_time_in_samsungs_config_is_warned_of():
    Path("config.json").write_text(FILES["config.json"].replace("0.5", "null"))
    warnings = partition(build(THREE_LAYERS), devices="config.json", dry_run=True).warnings
    assert facts(warnings, ProfileWarning.MISSING_TIME) == {
        "path": "config.json",
        "key": "NPU_time",
        "op": "Tanh",
    }


def test_samsungs_list_is_a_plan_whose_missing_tensors_are_found():
    Path("subgraphs_ios.txt").write_text(SUBGRAPHS)
    parts = split(build(THREE_LAYERS), devices="subgraphs_ios.txt")
    assert [file.name for file in part_files("parts")] == [
        "part_0_npu.onnx",
        "part_1_cpu.onnx",
        "part_2_npu.onnx",
    ]
    assert set(parts[1].inputs) == {"a", "b"}


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("NPUsubgraph1", "NPUsubgraph0", "line 2: NPUsubgraph0 is listed twice"),
        ("name d;--", "name dd;--", "line 2: no tensor"),
        ("order1--", "", "line 3: not a subgraph"),
        ("order1", "order3", "line 2: no earlier subgraph makes 'd'"),
    ],
)
def test_a_bad_list_is_refused_by_line(refused, old, new, message):
    save(build(THREE_LAYERS))
    Path("list.txt").write_text(SUBGRAPHS.replace(old, new))
    assert message in refused("partition", "model.onnx", "--devices", "list.txt")
