"""What is said about a plan's compute, time and idle parts. The figures are worked out by hand."""

import json
from pathlib import Path

import numpy as np
import pytest

from partitioner import partition
from partitioner.planning.plan_summary import ComputeWarning, PlanWarning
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


STEP = """<body = step (int64 i, bool on, float[6,1,8] h) => (bool more, float[6,1,8] next) {
              more = Identity(on)  %s }>"""
INT8 = {"zero": np.zeros(1, np.int8), "scale": np.ones(1, "f")}
# Each reads `a`, of 6 rows of 8, with its weights and its multiply-adds.
HEAVY_NODES = {
    "a quantised LSTM": (
        "y = com.microsoft.DynamicQuantizeLSTM<hidden_size=5>(a, k, r, , , , , , scale, zero, scale, zero)",
        INT8 | {"k": np.ones((1, 8, 20), np.int8), "r": np.ones((1, 5, 20), np.int8)},
        6 * (8 + 5) * 20,
    ),
    "an attention with no weights": (
        "y = com.microsoft.MultiHeadAttention<num_heads=2>(a, a, a)",
        {},
        6 * 2 * 8,
    ),
    "an Einsum": ('y = Einsum<equation="...i,ij->...j">(a, k)', {"k": (8, 30)}, 6 * 8 * 30),
    "a Loop": (
        "y = Loop(ten, yes, a) " + STEP % "next = MatMul(h, k)",
        {"ten": 10, "yes": True, "k": (8, 8)},
        10 * (6 * 8 * 8 + 1),
    ),
    "a Scan": (
        """y = Scan(a) <num_scan_inputs=1,
               body = step (float[1,8] row) => (float[1,30] z) { z = MatMul(row, k) }>""",
        {"k": (8, 30)},
        6 * 8 * 30,
    ),
    "a function": ("y = local.Dense(a, k)", {"k": (8, 30)}, 6 * 8 * 30),
}


@pytest.mark.parametrize(("node", "weights", "products"), HEAVY_NODES.values(), ids=HEAVY_NODES)
def test_products_count_whichever_op_holds_them(node, weights, products):
    dense = '<domain: "local", opset_import: ["": 18]> Dense (p, q) => (z) { z = MatMul(p, q) }'
    options = {"domains": {"com.microsoft": 1, "local": 1}, "functions": dense} | weights
    model = build(f"a = Tanh(x)  {node}", "(float[6,1,8] x) => (float[] y)", **options)
    manifest = partition(model, ops="npu=Tanh")
    assert manifest.compute_shares["npu"] == 48 / (48 + products) and manifest.warnings == []


def test_an_op_that_nothing_describes_counts_by_its_weights_and_is_named():
    io, options = "(float[6,8] x) => (float[6,30] y)", {"domains": {"acme": 1}, "k": (8, 30)}
    manifest = partition(build("a = Tanh(x)  y = acme.Project(a, k)", io, **options), ops="npu=Tanh")
    assert manifest.compute_shares["npu"] == 48 / (48 + 6 * 8 * 30)
    assert facts(manifest.warnings, ComputeWarning.UNKNOWN_OPS)["ops"] == ["Project"]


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
