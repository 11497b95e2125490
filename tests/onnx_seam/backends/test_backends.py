"""Parts on each built-in backend, and on a user's own."""

import json
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import onnxruntime_extensions
import pytest

from onnx_seam.backends.adapter import FileBackend
from onnx_seam.backends.base import BackendChoice, BackendNote
from onnx_seam.graph.storage.reader import load_model
from partitioner import partition
from tests.support.messages import kinds
from tests.support.models import build, change_weight, normal, save
from verifier import Chain, verify

pytestmark = pytest.mark.usefixtures("three_parts")


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{"backend": "reference"}, {"backend": "openvino"}, {"graph_optimization": "all"}]
)
def test_another_backend_passes_and_has_a_noise_floor_beside_a_fault(options):
    result = verify("model.onnx", "parts", **options)
    assert result.passed and result.to_frame().noise_floor.isna().all()
    change_weight("parts/part_1.onnx", "w2", lambda w: w * 1.1)
    result = verify("model.onnx", "parts", **options)
    assert result.blame.node == "MatMul_c" and (result.to_frame().noise_floor < 1e-5).all()


@pytest.mark.slow
def test_backends_are_chosen_by_device_and_openvino_says_its_precision():
    partition("model.onnx", ops="npu=MatMul", force=True)
    result = verify("model.onnx", "parts", backend=["reference", "npu=openvino"])
    assert {(part.device, part.backend) for part in result.parts} == {
        ("npu", "openvino"),
        ("cpu", "reference"),
    }
    assert result.passed
    assert result.notes == ["OpenVINO ran on CPU in f32"]


def test_openvino_takes_a_shape_tensor_at_the_boundary():
    source = save(
        build(
            "a = Tanh(x)  s = Shape(a)  f = Reshape(a, flat)  y = Reshape(f, s)",
            "(float[n,4] x) => (float[n,4] y)",
            flat=[-1],
        )
    )
    partition(source, cuts=[["s", "f"]], force=True)
    assert verify(source, "parts", backend="openvino").passed


def test_random_ops_on_another_backend_cannot_be_compared(refused):
    save(build("n = RandomNormalLike(x)  y = Add(x, n)"))
    assert "cannot decide" in refused("verify", "model.onnx", "model.onnx", "--backend", "reference")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--provider", "CUDAExecutionProvider"], "not available"),
        (["--backend", "reference", "--provider", "CUDA"], "cannot use the provider"),
        (["--backend", "reference", "--custom-ops", "lib.so"], "cannot load custom ops"),
        (["--backend", "openvino", "--provider", "TPU"], "no device 'TPU'"),
        (["--backend", "openvino", "--provider", "HETERO:TPU,CPU"], "no device 'TPU'"),
        (["--backend", "openvino", "--provider", "HETERO"], "needs a list of devices"),
        (["--backend", "openvino", "--provider", "CPU:FAST"], "has no value"),
        (["--backend", "openvino", "--provider", "CPU:FAST=1"], "refused its options"),
        (["--backend", "openvno"], "Did you mean 'openvino'?"),
        (["--backend", "npu=reference"], "no part is on that device"),
        (["--backend", "nowhere:Backend"], "cannot create the backend"),
        (["--custom-ops", "missing.so"], "cannot load the custom ops"),
    ],
)
def test_a_backend_that_cannot_be_used_is_refused(refused, words, message):
    assert message in refused("verify", "model.onnx", "parts", *words)


def test_nodes_that_fall_back_to_the_cpu_are_listed():
    # The stock wheel's one other provider runs no op itself, so every node falls back.
    first = verify("model.onnx", "parts", provider="Azure").notes[0].facts
    assert (first["part"], first["note"].kind) == ("part_0.onnx", BackendNote.FELL_BACK)
    assert len(nodes := first["note"].facts["nodes"]) == 2 and "MatMul_a" in nodes


def test_a_provider_gets_the_optimised_graph_that_an_application_would_give_it():
    """onnxruntime then scales after the product, which has overflowed by then."""
    model = build("s = Mul(x, tiny)  y = MatMul(s, u)", tiny=1e-30, u=np.full((4, 4), 1e10, np.float32))
    inputs = {"x": np.full((2, 4), 1e30, np.float32)}
    assert verify(model, model, inputs=inputs, provider="Azure").verdict == "fail"
    assert verify(model, model, inputs=inputs, provider="Azure", graph_optimization="off").verdict != "fail"
    assert verify(model, model, inputs=inputs, provider="CPU").verdict == "exact"


def test_other_random_numbers_are_no_noise_floor():
    body = "r = RandomNormalLike(x)  a = Add(x, r)  y = Mul(a, k)"
    partition(save(build(body, k=2.0), "random.onnx"), "random", ops="npu=Mul")
    source = build(body, k=2.1)
    result = verify(source, "random", backend="npu=reference")
    assert result.verdict == "fail" and all(row.noise_floor is None for row in result.rows)


def test_frames_are_counted_behind_a_custom_op():
    body = """n, p = ai.onnx.contrib.NegPos(x)  c = Unsqueeze(x, one)  s = Shape(c)  m = Reshape(p, s)
              y = Conv<strides=[200]>(m, k)"""
    constants = {"one": np.array([1]), "k": normal(4, 1, 400)}
    model = build(
        body, "(float[N,samples] x) => (float[N,4,T] y)", domains={"ai.onnx.contrib": 1}, **constants
    )
    rows = verify(model, model, custom_ops=onnxruntime_extensions.get_library_path()).rows
    assert all(json.loads(row.metrics.shape)[2] > 1 for row in rows)


def test_custom_ops_come_from_a_real_library(refused):
    body = "cut = ai.onnx.contrib.StringUpper(x)  y = ai.onnx.contrib.StringLength(cut)"
    source, library = (
        save(build(body, "(string[5] x) => (int64[5] y)", domains={"ai.onnx.contrib": 1})),
        onnxruntime_extensions.get_library_path(),
    )
    assert partition(source, cuts="cut", custom_ops=library, force=True).parts[0].outputs[0].dtype == "string"
    assert verify(source, "parts", custom_ops=library).verdict == "exact"
    assert "--custom-ops" in refused("verify", source, "parts")


def test_profiling_leaves_a_trace_for_each_part(run):
    assert "Slowest ops" in run("verify", "model.onnx", "parts", "--profile").out
    assert any(
        event["name"].startswith("Sub_d")
        for event in json.loads(Path("reports/model/profile/part_1.json").read_text())
    )
    assert run("verify", "model.onnx", "parts").status == 0 and not Path("reports/model/profile").exists()


@pytest.mark.slow
def test_without_onnxruntime_the_reference_backend_is_used_and_says_so():
    script = """import sys; sys.modules["onnxruntime"] = None
import partitioner.cli, verifier.cli
assert partitioner.cli.main(["model.onnx", "--parts", "2", "--force"]) == 0
sys.exit(verifier.cli.main(["model.onnx", "parts"]))"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0 and "EXACT" in done.stdout and "ReferenceEvaluator" in done.stderr


def test_a_users_backend_plugs_in_with_its_options():
    Path("my_board.py").write_text("""
import onnxruntime
class Board:
    def __init__(self, provider, gain):
        self.gain = float(gain)
    def load(self, path):
        return Session(onnxruntime.InferenceSession(path), self.gain)
class Session:
    def __init__(self, inner, gain):
        self.inner, self.gain = inner, gain
    def run(self, names, feeds):
        return [array * self.gain for array in self.inner.run(names, feeds)]
""")
    assert verify("model.onnx", "parts", backend="my_board:Board", provider="sim:gain=1").passed
    assert (
        verify("model.onnx", "parts", backend="my_board:Board", provider="sim:gain=2").blame.part
        == "part_0.onnx"
    )


@pytest.mark.parametrize(
    ("backend", "body"),
    [
        ("reference", "cut = Optional(x)  a = OptionalGetElement(cut)  y = Neg(a)"),
        ("openvino", "cut = Cast<to=16>(x)  y = Cast<to=1>(cut)"),
        ("openvino", "cut = QuantizeLinear(x, scale, zero)  y = DequantizeLinear(cut, scale, zero)"),
    ],
)
def test_unusual_types_cross_on_other_backends(backend, body):
    source = save(build(body, opset=21, ir=10, scale=0.25, zero=np.array(-1, ml_dtypes.int4)))
    partition(source, cuts="cut", force=True)
    # Values that each type holds exactly, as backends round to bfloat16 in different ways.
    assert verify(source, "parts", backend=backend, value={"x": [0.5, -1, 2, 0.25]}).verdict == "exact"


def test_openvino_runs_a_part_that_starts_with_dropout():
    io = "(float[2,4] x, float[1] unused, float[2,4] z) => (float[2,4] y)"
    source = save(build("a = MatMul(x, w1)  b = Dropout(a)  c = Dropout(z)  y = Sub(b, c)", io))
    partition(source, cuts="a", force=True)
    assert verify(source, "parts", backend="openvino").passed
    assert verify(source, source, backend="openvino").passed


def test_openvino_uses_a_value_given_for_a_default_and_the_default_otherwise():
    io = "(float[3] k, float[3] x) => (float[3] y)"
    partition(build("y = Sub(x, k)", io, k=[1.0, 1.0, 1.0]), parts=1, force=True)
    chain, x, k = Chain("parts", backend="openvino"), np.float32([5, 6, 7]), np.float32([1, 2, 4])
    results = [chain.run(None, feeds)[0].tolist() for feeds in ({"x": x}, {"x": x, "k": k}, {"x": x})]
    assert results == [[4, 5, 6], [4, 4, 3], [4, 5, 6]]


@pytest.mark.slow
@pytest.mark.parametrize(
    "provider",
    ["AUTO", "auto:CPU", "HETERO:CPU", "HETERO:CPU:NUM_STREAMS=1", "AUTO:CPU,-GPU,PERFORMANCE_HINT=LATENCY"],
)
def test_openvino_may_choose_among_devices_and_still_runs_in_float32(provider):
    result = verify("model.onnx", "parts", backend="openvino", provider=provider)
    assert result.passed
    assert result.notes == ["OpenVINO ran on CPU in f32"]


@pytest.mark.parametrize(("name", "notes"), [("onnxruntime", [BackendNote.FALLBACKS_UNKNOWN]), ("own", [])])
def test_a_hosted_onnxruntime_that_cannot_name_its_fallbacks_says_so(name, notes):
    backend = FileBackend(BackendChoice(name, provider="Board"), "tests.support.plugged:Plain", {})
    session = backend.load(load_model(save(build("y = Relu(x)"), "relu.onnx")))
    session.run({"x": normal(2, 4)})
    assert kinds(session.notes) == notes
