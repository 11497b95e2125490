"""With no flag, the parts run as deployed: on their toolchain, in their precision, and with state."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnxruntime import quantization
from onnxruntime.transformers.float16 import convert_float_to_float16

from onnx_seam.backends import ort
from partitioner import partition
from tests.support.calibration import Feeds
from tests.support.judge import run_plain, sqnr
from tests.support.messages import facts, kinds
from tests.support.models import build, normal, save
from tests.support.stand_ins import SLOPPY
from verifier import verify
from verifier.api.runs import RunNote
from verifier.api.verify import SetupNote
from verifier.job.deployment import NotAsPlanned
from verifier.verdict.decision import Inconclusive

IO = "(float[8,16] x) => (float[8,16] y)"
BODY, W = "h = MatMul(x, w)  r = Sinh(h)  y = MatMul(r, w)", normal(16, 16) / 8
SAMPLES = [{"x": np.random.default_rng(n).normal(size=(8, 16)).astype("f")} for n in range(4)]


def planned_with(*flags):
    partition(save(build(BODY, IO, w=W)), ops={"npu": "MatMul"})
    manifest = Path("parts/manifest.json")
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"verify_flags": flags}))


def test_parts_run_on_the_built_in_toolchain_that_they_were_planned_for():
    planned_with("--backend", "npu=reference", "--min-sqnr", "-50", "--inputs", "elsewhere")
    result = verify("model.onnx", "parts")
    assert result.passed and [part.backend for part in result.parts] == [
        "reference",
        "onnxruntime",
        "reference",
    ]
    assert (result.run["limits"], result.run["inputs"]) == ({}, "generated")
    assert verify("model.onnx", "parts", provider={"npu": "CPU"}).places == ["the CPU"]


def test_a_toolchain_that_is_not_installed_is_inconclusive():
    planned_with("--provider", "npu=CANN")
    result = verify("model.onnx", "parts")
    assert (result.verdict, kinds(result.advice)) == ("inconclusive", [NotAsPlanned.UNAVAILABLE])
    assert verify("model.onnx", "parts", provider={"npu": "CPU"}).verdict == "exact"


@pytest.mark.parametrize(
    "flags",
    [
        ("--backend", "npu=marker:Backend"),
        ("--backend", "marker:Backend"),
        ("--provider", "npu=marker"),
        ("--provider", "npu=./marker.so"),
        ("--provider", "npu=CPU:library=marker.so"),
    ],
)
def test_no_module_or_library_is_taken_from_a_manifest(flags, monkeypatch):
    for module in ("marker", "onnxruntime_ep_marker"):
        Path(f"{module}.py").write_text("open('imported', 'w').close()")
    monkeypatch.syspath_prepend(".")
    planned_with(*flags)
    result = verify("model.onnx", "parts")
    assert (result.verdict, kinds(result.advice)) == ("inconclusive", [NotAsPlanned.NEEDS_FLAGS])
    assert not Path("imported").exists()


def calibrated(source, samples=SAMPLES, **options):
    quantization.quantize_static(save(source), "int8.onnx", Feeds(samples), reduce_range=True, **options)
    return "int8.onnx"


def test_the_preset_follows_from_the_parts_and_a_limit_of_the_users_overrules_it():
    source = build(BODY, IO, w=W)
    half = convert_float_to_float16(build(BODY, IO, w=W), keep_io_types=True)
    for other, preset in ((calibrated(source), "int8"), (half, "fp16")):
        result = verify(source, other, inputs=SAMPLES)
        assert result.passed and facts(result.notes, SetupNote.PRESET)["preset"] == preset
        assert verify(source, other, inputs=SAMPLES, min_sqnr=90).verdict == "fail"


def test_a_quantized_source_gives_its_own_parts_no_preset():
    partition(calibrated(build(BODY, IO, w=W)), parts=3)
    result = verify("int8.onnx", "parts")
    assert (result.verdict, result.run["limits"], result.notes) == ("exact", {}, [])


@pytest.mark.parametrize("limit", [{}, {"min_sqnr": 25}])
def test_quantized_parts_must_also_be_right_in_a_default_session(monkeypatch, limit):
    """A gain stands in for saturation, which only some processors have."""

    class Saturating(ort.OrtSession):
        def __init__(self, backend, model):
            super().__init__(backend, model)
            is_fused = backend.choice.optimization == "all" and "DequantizeLinear" in str(model.proto)
            self.gain = np.float32(0.8 if is_fused else 1)

        def run(self, feeds):
            return {name: value * self.gain for name, value in super().run(feeds).items()}

    source = build("y = MatMul(x, w)", IO, w=W)
    options = {"source": source, "parts": calibrated(source), "inputs": SAMPLES} | limit
    assert RunNote.DEFAULT_SESSION in kinds(verify(**options).notes)
    monkeypatch.setattr(ort, "OrtSession", Saturating)
    result = verify(**options)
    assert result.verdict == "fail" and RunNote.FAILS_IN_DEFAULT_SESSION in kinds(result.notes)
    assert verify(**options, graph_optimization="off").passed


def test_workers_run_the_default_session_too():
    result = verify("model.onnx", calibrated(build(BODY, IO, w=W)), inputs=SAMPLES, jobs=2)
    assert result.passed and RunNote.DEFAULT_SESSION in kinds(result.notes)
    assert {row.sample for row in result.rows} == {0, 1, 2, 3}


def test_a_calibrated_model_that_only_noise_fails_is_inconclusive_and_a_wrong_one_fails():
    steps = np.eye(16, dtype="f") - np.eye(16, k=-1, dtype="f")
    steps[:, -1] = 0
    smooth = [{"x": np.cumsum(each["x"], 1) / 10 + 3 * (-1) ** n} for n, each in enumerate(SAMPLES)]
    source, wrong = (build("d = MatMul(x, s)  y = MatMul(d, w)", IO, s=steps, w=w) for w in (W, W.T.copy()))
    assert verify(source, calibrated(source, smooth), inputs=smooth).passed
    result = verify(source, "int8.onnx")
    assert (result.verdict, kinds(result.advice)) == ("inconclusive", [Inconclusive.ON_NOISE])
    assert verify(source, calibrated(wrong, smooth)).verdict == "fail"


STATE = "a = Mul(state, k)  new_state = Add(a, x)  y = Neg(new_state)"
STATE_IO = "(float[8,16] x, float[8,16] state) => (float[8,16] y, float[8,16] new_state)"


@pytest.mark.parametrize("is_given", [False, True])
def test_state_is_fed_back_with_no_flag(is_given):
    inputs = [{"x": each["x"], "state": np.zeros((8, 16), "f")} for each in SAMPLES] if is_given else None
    source, leaky, right = (build(STATE, STATE_IO, k=k) for k in (1.0, 0.995, 0.99999))
    assert RunNote.LOOPED in kinds(verify(source, right, min_sqnr=40, inputs=inputs).notes)
    result = verify(source, leaky, min_sqnr=40, inputs=inputs)
    assert (result.verdict, result.blame.tensor) == ("fail", "a") and result.steps.first_failure > 1
    assert verify(source, source, inputs=inputs).notes == []


def recorded(body, change, **weights):
    partition(save(build(body, IO, w=W, **weights)), ops={"npu": "MatMul"})
    verify("model.onnx", "parts", export="board")
    for place in Path("board").glob("sample_*/part_*_npu"):
        np.save(place / "output_0.npy", change(place.name, np.load(place / "expected_0.npy")))


@pytest.mark.parametrize("end", ["y = Sin(s)", "t = Sin(s)  y = MatMul(t, w)"], ids=["the CPU", "the board"])
def test_a_recorded_error_is_followed_to_the_outputs_through(end):
    gain = np.float32(1.005)
    body = f"h = MatMul(x, w)  s = Mul(h, k)  {end}"
    recorded(body, lambda part, value: value * gain if part == "part_0_npu" else value, k=40.0)
    feeds = {"x": np.load("board/sample_0/part_0_npu/input_0.npy")}
    other = build(body.replace("h, k", "h, g"), IO, w=W, g=40 * gain)
    expected = sqnr(run_plain(other, feeds)["y"], run_plain(onnx.load("model.onnx"), feeds)["y"])
    result = verify("model.onnx", "parts", recorded="board", min_sqnr=40)
    row = next(row for row in result.rows if (row.tensor, row.mode, row.sample) == ("y", "chained", 0))
    assert row.metrics.sqnr_db == pytest.approx(expected, abs=0.1) and expected < 30
    assert (result.verdict, result.blame.part) == ("fail", "part_0_npu.onnx")


def test_a_general_limit_is_for_the_outputs_and_a_rule_holds_a_boundary_too():
    body = "h = MatMul(x, w)  s = Mul(h, k)  y = Add(x, s)"
    recorded(body, lambda _, value: value * np.float32(1.1), k=0.01)
    assert verify("model.onnx", "parts", recorded="board", min_sqnr=40).verdict == "pass"
    Path("limits.toml").write_text("[[rule]]\nmin_sqnr = 40")
    assert verify("model.onnx", "parts", recorded="board", config="limits.toml").verdict == "fail"


def test_a_wrong_boundary_that_only_an_idle_output_follows_is_inconclusive():
    recorded("h = MatMul(x, w)  s = Sub(h, k)  y = Relu(s)", lambda _, value: value * np.float32(0.9), k=20.0)
    assert verify("model.onnx", "parts", recorded="board", min_sqnr=40).verdict == "inconclusive"


@pytest.mark.parametrize(("gain", "verdict"), [(1.01, "pass"), (1.25, "inconclusive")])
def test_a_board_that_is_far_worse_than_the_rounding_does_not_pass_the_int8_preset(gain, verdict):
    calibrated(build("y = MatMul(x, w)", IO, w=W))
    verify("model.onnx", "int8.onnx", inputs=SAMPLES, export="board")
    for place in Path("board").glob("sample_*/int8"):
        np.save(place / "output_0.npy", np.load(place / "expected_0.npy") * np.float32(gain))
    assert verify("model.onnx", "int8.onnx", recorded="board").verdict == verdict


def test_a_wrong_layer_among_noisy_ones_is_blamed_and_its_report_can_be_written_again():
    source = build(BODY, IO, w=W)
    wrong = calibrated(build(BODY.replace("r, w", "r, v"), IO, w=W, v=W.T.copy()))
    for _ in range(2):
        blame = verify(source, wrong, report="report").blame
        assert (blame.tensor, blame.reproducer) == ("y", "reproducer")


@pytest.mark.slow
@pytest.mark.parametrize(("range_factor", "is_explained"), [(1, False), (25, True)])
def test_a_device_may_lose_only_what_a_quantized_sources_own_rounding_explains(range_factor, is_explained):
    """A range that is 25 times too wide leaves about 10 steps, and rounding as bad as the device's error."""
    options = {"backend": SLOPPY, "provider": "npu=sim:y=0.2"}
    samples = [{"x": each["x"] * range_factor} for each in SAMPLES]
    source = calibrated(build("h = MatMul(x, w)  y = MatMul(h, w)", IO, w=W), samples)
    partition(source, "unchecked", min_sqnr=5, **options)
    result = verify(source, "unchecked", config="int8", **options)
    assert min(row.metrics.sqnr_db for row in result.rows) < 20
    assert result.verdict == ("pass" if is_explained else "inconclusive")
    partition(source, **options)
    result = verify(source, "parts", **options)
    assert result.passed and (min(row.metrics.sqnr_db for row in result.rows) < 20) == is_explained
