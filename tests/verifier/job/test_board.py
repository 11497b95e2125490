import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from partitioner import partition
from tests.support.judge import run_plain
from tests.support.messages import facts, kinds
from tests.support.models import THREE_LAYERS, build, change_weight, save
from verifier import verify
from verifier.job.board import RecordingWarning
from verifier.verdict.decision import Inconclusive
from verifier.verdict.run_results import SampleNote

pytestmark = pytest.mark.usefixtures("three_parts")


def record(form, gain=1):
    """Play the board: run the middle part on the exported raw inputs."""
    for folder in Path("board").glob("sample_*/part_1"):
        listed = json.loads((folder / "tensors.json").read_text())["inputs"]
        feeds = {
            t["name"]: np.fromfile(folder / t["files"][1], t["dtype"]).reshape(t["shape"]) for t in listed
        }
        result = run_plain("parts/part_1.onnx", feeds)["d"] * np.float32(gain)
        np.testing.assert_array_equal(result, np.load(folder / "expected_0.npy") * np.float32(gain))
        savers = {
            "output_0.npy": np.save,
            "output_0.bin": lambda path, a: a.tofile(path),
            "outputs.npz": lambda path, a: np.savez(path, d=a),
        }
        savers[form](folder / form, result)


@pytest.mark.parametrize("form", ["output_0.npy", "output_0.bin", "outputs.npz"])
def test_outputs_recorded_on_a_board_are_judged(form):
    verify("model.onnx", "parts", export="board", seed=5, samples=2)
    record(form)
    result = verify("model.onnx", "parts", recorded="board")
    assert (result.verdict, kinds(result.notes)) == ("exact", [SampleNote.RECORDED])
    assert result.notes[0].facts == {"part": "part_1.onnx", "recorded": 2, "total": "2 samples"}
    record(form, gain=1.1)
    blame = verify("model.onnx", "parts", recorded="board").blame
    assert (blame.part, blame.node, blame.tensor) == ("part_1.onnx", None, "d")


def test_no_recording_or_a_short_one_is_no_pass_and_an_export_is_never_overwritten(refused):
    save(build(THREE_LAYERS))
    verify("model.onnx", "parts", export="board")
    assert kinds(verify("model.onnx", "parts", recorded="board").advice) == [Inconclusive.NOT_RECORDED]
    Path("board/sample_0/part_1/output_0.bin").write_bytes(bytes(5))
    assert "has 5 bytes" in refused("verify", "model.onnx", "parts", "--recorded", "board")
    assert "may hold recordings" in refused("verify", "model.onnx", "parts", "--export", "board")


def test_a_recording_of_a_random_model_is_judged_with_the_exports_seed():
    partition(save(build("n = RandomNormalLike(x)  y = Add(x, n)")), cuts="n", force=True)
    verify("model.onnx", "parts", export="board", seed=5)
    shutil.rmtree("board/sample_0")
    for folder in Path("board").glob("*/part_1"):
        shutil.copy(folder / "expected_0.npy", folder / "output_0.npy")
    assert verify("model.onnx", "parts", recorded="board").verdict == "exact"


def record_first_part(change=lambda value: value, samples="*"):
    for folder in Path("board").glob(f"sample_{samples}/part_0"):
        for position in range(2):
            np.save(folder / f"output_{position}.npy", change(np.load(folder / f"expected_{position}.npy")))


@pytest.fixture
def exported(three_parts):
    verify("model.onnx", "parts", export="board")


@pytest.mark.parametrize(("gain", "passes"), [(0, False), (-1, False), (1.02, True)])
def test_a_recorded_boundary_is_judged_under_a_top1_limit_too(exported, gain, passes):
    record_first_part(lambda value: value * np.float32(gain))
    result = verify("model.onnx", "parts", recorded="board", min_top1=1.0)
    assert result.passed == passes


EXCUSE = "min_sqnr = 30\n[[rule]]\nexcuse = true"


@pytest.mark.parametrize(("gain", "passes"), [(np.nan, False), (-1, False), (1.1, False), (1.01, True)])
def test_a_rule_does_not_excuse_a_ruined_recording(exported, gain, passes):
    record_first_part(lambda value: value * np.float32(gain))
    Path("limits.toml").write_text(EXCUSE)
    assert verify("model.onnx", "parts", recorded="board", config="limits.toml").passed == passes


@pytest.mark.parametrize("limits", ["min_top1 = 1", EXCUSE])
def test_a_recording_does_not_hide_a_fault_in_the_part_before_it(exported, limits):
    record("output_0.npy")
    change_weight("parts/part_0.onnx", "w1", lambda w: -w)
    Path("limits.toml").write_text(limits)
    result = verify("model.onnx", "parts", recorded="board", config="limits.toml")
    assert (result.verdict, result.blame.part) == ("fail", "part_0.onnx")


def test_a_broken_part_before_the_recorded_one_is_a_failure(exported):
    record("output_0.npy")
    change_weight("parts/part_0.onnx", "w1", lambda w: w[:-1])
    result = verify("model.onnx", "parts", recorded="board")
    assert (result.verdict, result.blame.part) == ("fail", "part_0.onnx")


def test_two_recordings_of_a_tensor_must_agree(exported, refused):
    record_first_part()
    shutil.copy("board/sample_1/part_0/expected_0.bin", "board/sample_1/part_0/output_0.bin")
    assert verify("model.onnx", "parts", recorded="board").verdict == "exact"
    shutil.copy("board/sample_1/part_0/expected_1.bin", "board/sample_1/part_0/output_0.bin")
    assert "output_0.npy and output_0.bin" in refused("verify", "model.onnx", "parts", "--recorded", "board")


def test_gaps_and_strange_files_are_named(exported):
    record_first_part(samples="0")
    Path("board/sample_1/part_0/result.raw").touch()
    Path("board/sample_2/part0").mkdir()
    result = verify("model.onnx", "parts", recorded="board")
    gaps, warnings = facts(result.advice, Inconclusive.NOT_RECORDED), result.warnings
    assert result.verdict == "inconclusive"
    assert (gaps["part"], gaps["folders"]) == ("part_0.onnx", ["sample_1", "sample_2"])
    assert all(name in "\n".join(warnings) for name in ("'result.raw'", "'part0'"))


@pytest.mark.parametrize(
    ("file", "cause"), [("parts/part_0.onnx", "has changed since"), ("model.onnx", "now gives")]
)
def test_a_recording_does_not_vouch_for_what_has_changed_since(exported, refused, file, cause):
    record_first_part()
    change_weight(file, "w1", lambda w: -w)
    assert cause in refused("verify", "model.onnx", "parts", "--recorded", "board")


def test_an_export_without_hashes_is_still_read(exported):
    record_first_part()
    for path in Path("board").glob("*/*/tensors.json"):
        path.write_text(json.dumps({k: v for k, v in json.loads(path.read_text()).items() if k != "sha256"}))
    result = verify("model.onnx", "parts", recorded="board")
    assert result.verdict == "exact"
    assert (result.warnings[0].kind, result.warnings[0].facts) == (
        RecordingWarning.NO_HASH,
        {"part": "part_0.onnx"},
    )


def test_an_export_without_a_seed_is_still_read(exported):
    record_first_part()
    for path in Path("board").glob("*/seed.json"):
        path.unlink()
    assert verify("model.onnx", "parts", recorded="board").verdict == "exact"
