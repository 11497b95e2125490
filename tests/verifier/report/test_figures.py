"""What a report says of limits, samples, times and parts is what happened."""

import json
import shlex
import time
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

from onnx_seam.toolchains.openvino import OpenVinoSession
from partitioner import partition
from tests.support.messages import facts, kinds
from tests.support.models import build, change_weight, normal, save, snapshot
from verifier import verify
from verifier.diagnosis.profiles import ProfilerWarning
from verifier.report.summary import summary
from verifier.verdict.warnings import CauseWarning


def stored_rows():
    return json.loads(Path("report/report.json").read_text())["tensors"]


def test_each_row_has_the_limit_that_applied_to_it(three_parts):
    Path("limits.toml").write_text(
        '[[rule]]\ntensor = "d"\nmin_sqnr = 20\nmin_cosine = 0.9999999\n'
        '[[rule]]\ntensor = "y"\natol = 0.5\nrtol = 0.25\n'
    )
    change_weight("parts/part_1.onnx", "w2", lambda w: w * 1.01)
    frame = verify("model.onnx", "parts", config="limits.toml").to_frame()
    assert {name: set(rows.limit) for name, rows in frame.groupby("tensor")} == {
        "a": {"atol 0.0001 \u00d7 magnitude, rtol 0.001"},
        "b": {"atol 0.0001 \u00d7 magnitude, rtol 0.001"},
        "d": {"SQNR \u2265 20 dB; cosine \u2265 0.9999999"},
        "y": {"atol 0.5, rtol 0.25"},
    }
    assert set(verify("model.onnx", "parts", exact=True).to_frame().limit) == {"bit-identical"}


def test_the_share_of_a_limit_that_is_used_follows_that_limit():
    source, scaled = (build("y = Mul(x, k)", k=k) for k in (1.0, 1.01))
    # An error of 1% is 40 dB, a tenth of the error that 20 dB allows.
    assert verify(source, scaled, min_sqnr=20).rows[0].limit_used == pytest.approx(0.1, rel=1e-3)
    assert verify(source, scaled, atol=0, rtol=0.005).rows[0].limit_used == pytest.approx(2, rel=1e-3)


@pytest.mark.parametrize(("limits", "worst"), [({"min_sqnr": 1}, 1), ({"atol": 1, "rtol": 0}, 0)])
def test_the_worst_sample_is_the_worst_by_the_limit_that_decides(limits, worst):
    source, squared = build("y = Identity(x)"), build("s = Mul(x, x)  t = Mul(s, k)  y = Add(x, t)", k=0.01)
    # One large value has the largest error. Beside it, many that are nearly as large have the worse SQNR.
    peak = np.float32([[5, 2, 2, 2], [2, 2, 2, 2]])
    samples = [{"x": peak}, {"x": np.full((2, 4), 4.9, np.float32)}]
    verify(source, squared, inputs=samples, report="report", **limits)
    assert {row["sample"] for row in stored_rows()} == {worst}


def test_a_nan_is_the_worst_of_errors_and_never_an_error_of_zero():
    model = build("a = Abs(x)  b = Mul(a, k)  y = Sqrt(b)", k=np.ones((2, 4), np.float32))
    partition(save(model), cuts="a")
    change_weight("parts/part_1.onnx", "k", lambda k: np.where(np.eye(2, 4), -k, k))
    result = verify("model.onnx", "parts")
    assert [part.chained_error for part in result.parts] == [0, np.inf]
    assert ["y", "part_1.onnx", "fail", "NaN", "NaN", "-"] in map(str.split, summary(result).splitlines())


def test_compiling_for_each_shape_counts_as_loading(three_parts, monkeypatch):
    clock, compile_for = [0.0], OpenVinoSession._compile

    def slowly(session, shapes):
        clock[0] += 7
        compile_for(session, shapes)

    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    monkeypatch.setattr(OpenVinoSession, "_compile", slowly)
    samples = [{"x": normal(batch, 4)} for batch in (1, 2)]
    result = verify("model.onnx", "parts", backend="openvino", inputs=samples)
    assert [(part.seconds, part.load_seconds) for part in result.parts] == [(0, 7)] * 3


def test_profile_warns_of_the_parts_that_it_cannot_time():
    partition(save(build("a = Sin(x)  y = Cos(a)")), ops="npu=Sin")
    result = verify("model.onnx", "parts", backend="npu=reference", profile=True)
    assert list(result.run["profile"]) == ["part_1_cpu.onnx"]
    left_out = facts(result.warnings, ProfilerWarning.NOT_PROFILED)
    assert left_out == {"backend": "reference", "files": "'part_0_npu.onnx'"}
    assert verify("model.onnx", "parts", profile=True).warnings == []


def test_a_list_of_input_paths_is_repeated(three_parts, run):
    for batch in (1, 3):
        np.savez(f"{batch}.npz", x=normal(batch, 4))
    first = verify("model.onnx", "parts", inputs=["1.npz", Path("3.npz")], report="first").run
    assert (first["inputs"], first["folder"]) == ("1.npz, 3.npz", str(Path.cwd()))
    assert run(*shlex.split(first["command"]), "--report", "second").status == 0
    assert snapshot("first")["tensors.csv"] == snapshot("second")["tensors.csv"]


@pytest.mark.parametrize("has_manifest", [True, False])
def test_an_unreadable_part_keeps_its_place(three_parts, has_manifest):
    Path("parts/part_1.onnx").write_text("not a model")
    if not has_manifest:
        Path("parts/manifest.json").unlink()
    parts = verify("model.onnx", "parts").parts
    assert [(part.file, part.device, part.status) for part in parts] == [
        ("part_0.onnx", "cpu", "not run"),
        ("part_1.onnx", "cpu", "fail"),
        ("part_2.onnx", "cpu", "not run"),
    ]


def test_a_missed_top1_rate_is_explained_as_that():
    body, io = "a = Add(x, k)  y = Relu(a)", "(float[1,2] x) => (float[1,2] y)"
    partition(save(build(body, io, k=np.zeros(2, np.float32))), cuts="a")
    change_weight("parts/part_0.onnx", "k", lambda k: k + np.float32([0, 0.02]))
    samples = [{"x": np.float32([[1, second]])} for second in (0.1, 0.2, 0.3, 0.99)]
    picked = onnxruntime.InferenceSession("parts/part_0.onnx").run(None, samples[-1])[0].argmax()
    assert picked != samples[-1]["x"].argmax()
    blame = verify("model.onnx", "parts", inputs=samples, min_top1=0.9).blame
    assert blame.node == "Add_a" and "within" not in blame.reason
    assert blame.reason.endswith("top-1 agreement over all samples is 0.75, and --min-top1 is 0.9")


def test_a_boundary_that_is_excused_keeps_its_true_share_of_the_limit():
    body = "a = Mul(x, k)  b = Mul(a, small)  y = Add(x, b)"
    partition(save(build(body, k=np.float32([1]), small=1e-4)), cuts="a")
    change_weight("parts/part_0.onnx", "k", lambda k: k * 1.02)
    result = verify("model.onnx", "parts", inputs={"x": normal(2, 4)}, min_sqnr=40)
    row = next(row for row in result.rows if row.tensor == "a")
    assert (row.metrics.status, row.limit_used) == ("pass", pytest.approx(2, rel=1e-3))  # 2%, of 1%
    assert "for the outputs" in row.as_record()["reason"] and row.metrics.histogram is None


def test_a_part_on_the_cpu_inherits_the_noise_floor_of_the_backend_before_it():
    model = build("a = MatMul(x, w)  y = Neg(a)", "(float[8,256] x) => (float[8,64] y)", w=normal(256, 64))
    partition(save(model), ops="npu=MatMul")
    result = verify("model.onnx", "parts", backend="npu=reference", exact=True)
    floors = {(row.tensor, row.mode): row.noise_floor for row in result.rows if row.sample == 0}
    assert floors["y", "chained"] == floors["a", "chained"] > 0 and floors["y", "isolated"] is None
    assert CauseWarning.NOISE_FLOOR in kinds(result.warnings)


def test_an_image_model_gets_no_edge_case_for_a_length_that_it_lacks():
    io = "(float[batch,3,height,width] x) => (float[batch,4,?,?] y)"
    body = "a = Conv(x, k)  y = Softmax<axis=1>(a)"
    source, other = (build(body, io, k=normal(4, 3, 3, 3) * scale) for scale in (1, 1.000001))
    assert set(verify(source, other).run["aimed"].values()) == {"odd sizes", "a batch of 1"}
