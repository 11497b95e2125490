import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from partitioner import partition
from tests.support.judge import run_plain
from tests.support.models import THREE_LAYERS, build, save
from verifier import verify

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
    assert (result.verdict, result.notes) == (
        "exact",
        ["part_1.onnx: judged by its recordings for 2 of 2 samples"],
    )
    record(form, gain=1.1)
    blame = verify("model.onnx", "parts", recorded="board").blame
    assert (blame.part, blame.node, blame.tensor) == ("part_1.onnx", None, "d")


def test_no_recording_or_a_short_one_is_no_pass_and_an_export_is_never_overwritten(refused):
    save(build(THREE_LAYERS))
    verify("model.onnx", "parts", export="board")
    assert "no recorded outputs" in refused("verify", "model.onnx", "parts", "--recorded", "board")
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
