"""What is said about a plan's compute, time and idle parts. The figures are worked out by hand."""

import json
from pathlib import Path

import pytest

from partitioner import partition
from partitioner.planning.plan import PlanWarning
from tests.support.messages import facts, kinds
from tests.support.models import build, save

# Each MatMul is 2*4*4 = 32 multiply-adds, and the Tanh writes 8 elements.
LAYERS = "t = Transpose(w1)  a = MatMul(x, t)  b = Tanh(a)  y = MatMul(b, w2)"
TIMES = """
transfer.per_tensor = 0.5
[devices.npu]
ops = ["MatMul", "Transpose"]
times = {MatMul = 2}
[devices.cpu]
times = {MatMul = 10, %s}
"""


@pytest.mark.parametrize(
    ("ops", "shares"), [("MatMul,Transpose", "npu 88.9%, cpu 11.1%"), ("Conv", "npu 0.0%, cpu 100.0%")]
)
def test_each_devices_share_of_the_compute_is_printed(run, ops, shares):
    status, out, err = run("partition", save(build(LAYERS)), "--ops", f"npu={ops}")
    assert f"Share of the compute: {shares}." in out and "Predicted" not in out and (status, err) == (0, "")


def test_a_share_is_never_rounded_to_all_or_nothing(run):
    model = build("a = MatMul(x, w)  y = Tanh(a)", "(float[1,2000] x) => (float[1,1] y)", w=(2000, 1))
    assert "npu >99.9%, cpu <0.1%" in run("partition", save(model), "--ops", "npu=MatMul").out
    shares = json.loads(Path("parts/manifest.json").read_text())["compute_shares"]
    assert shares == {"npu": 2000 / 2001, "cpu": 1 / 2001}


def test_a_split_on_one_device_has_no_shares():
    assert partition(build(LAYERS), cuts="a").compute_shares == {}


@pytest.mark.parametrize(
    ("tanh", "expected"),
    [
        ("Tanh = 3", "9, of which 2 in transfers, against 23 on cpu alone.\n"),
        (
            "Sin = 3",
            "6, of which 2 in transfers, against 20 on cpu alone. Both leave out 1 node with no time",
        ),
    ],
)
def test_times_in_the_profile_give_a_predicted_time(run, tanh, expected):
    Path("timed.toml").write_text(TIMES % tanh)
    for command in ([], ["inspect"]):
        assert expected in run("partition", *command, save(build(LAYERS)), "--devices", "timed.toml").out


@pytest.mark.parametrize(
    ("middle", "is_idle"),
    [
        ("b = Transpose(a)", True),
        ("s = Shape(a)  n = Mul(s, one)  b = Reshape(a, n)", True),
        ("b = Mul(a, a)", False),
    ],
)
def test_an_accelerator_part_that_computes_nothing_gets_a_warning(middle, is_idle):
    model = build(
        f"m = Mul(x, x)  a = Sin(m)  {middle}  y = Sin(b)", "(float[4,4] x) => (float[4,4] y)", one=1
    )
    warnings = partition(model, ops="npu=Mul,Shape,Reshape,Transpose").warnings
    assert kinds(warnings) == ([PlanWarning.IDLE_PARTS] if is_idle else [])
    if is_idle:
        found = facts(warnings, PlanWarning.IDLE_PARTS)
        assert (found["device"], found["files"], found["parts"]) == ("npu", ["part_2_npu.onnx"], 2)
