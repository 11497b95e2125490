import json
import os
from pathlib import Path

import pytest

from partitioner import partition
from tests.support.models import TWO_LAYERS, build, move_out, save
from verifier import verify


def external_model(folder="source", **entries):
    model = build(TWO_LAYERS, w1=(4, 128), w2=(128, 4))
    move_out(model.graph.initializer[0], "weights.bin", folder)
    for entry in model.graph.initializer[0].external_data:
        entry.value = str(entries.get(entry.key, entry.value))
    return save(model, f"{folder}/model.onnx")


@pytest.mark.parametrize(
    "location",
    [
        "../secret.bin",
        "sub/../../secret.bin",
        "{here}/secret.bin",
        "..\\secret.bin",
        "C:/secret.bin",
        "link.bin",
        "",
    ],
)
def test_external_data_cannot_leave_the_models_folder(refused, location):
    Path("secret.bin").write_bytes(bytes(4096))
    source = external_model(location=location.format(here=Path.cwd()))
    os.symlink("../secret.bin", "source/link.bin")
    assert "outside its folder" in refused("partition", source, "--cuts", "cut")


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"offset": 1}, "ends at byte 2049"),
        ({"offset": -1}, "damaged"),
        ({"length": 2**40}, "take 2048 bytes"),
        ({"offset": "x"}, "damaged"),
    ],
)
def test_offsets_and_lengths_are_checked(refused, entries, message):
    assert message in refused("partition", external_model(**entries), "--cuts", "cut")


def test_hugging_faces_linked_cache_works():
    external_model("plain")
    os.makedirs("cache/blobs")
    os.makedirs("cache/snapshots/main/onnx")
    for name, blob in (("model.onnx", "1f0a"), ("weights.bin", "77c3")):
        os.rename(f"plain/{name}", f"cache/blobs/{blob}")
        os.symlink(f"../../../blobs/{blob}", f"cache/snapshots/main/onnx/{name}")
    partition("cache/snapshots/main/onnx/model.onnx", cuts="cut")
    assert verify("cache/snapshots/main/onnx/model.onnx", "parts").verdict == "exact"


def test_hard_linked_files_work():
    source = external_model()
    os.link("source/weights.bin", "elsewhere.bin")
    os.link(source, "elsewhere.onnx")
    partition(source, cuts="cut")
    assert verify(source, "parts").verdict == "exact"


def test_a_manifest_cannot_point_outside_its_folder(refused):
    source = external_model()
    partition(source, cuts="cut")
    record = json.loads(Path("parts/manifest.json").read_text())
    record["parts"][0]["file"] = "../source/model.onnx"
    Path("parts/manifest.json").write_text(json.dumps(record))
    assert "outside its folder" in refused("verify", source, "parts")
    assert "in the way" in refused("partition", source, "--cuts", "cut", "--force")
    assert source.exists()
