"""The manifest's hashes: each byte is hashed once, and a changed file or record is still noticed."""

import hashlib
import json
import zlib
from pathlib import Path

import pytest

from onnx_seam.chain import writer
from partitioner import partition
from tests.support.messages import kinds
from tests.support.models import build, editing, noise, save
from tests.support.schemas import validate
from verifier import verify
from verifier.verdict.hashes import HashWarning

MANIFEST = Path("parts/manifest.json")


def source(seed="w"):
    return save(
        build("a = MatMul(x, w)  y = Relu(a)", "(float[2,32] x) => (float[2,32] y)", w=noise(seed, (32, 32)))
    )


def edit_manifest(change):
    record = json.loads(MANIFEST.read_text())
    change(record)
    MANIFEST.write_text(json.dumps(record))


def test_a_checksum_covers_the_file_and_its_sha256():
    manifest = partition(source(), cuts="a")
    data = Path("parts/part_0.onnx").read_bytes()
    expected = zlib.crc32(data + hashlib.sha256(data).hexdigest().encode())
    assert int(manifest.file_checksums["part_0.onnx"], 16) == expected
    assert verify("model.onnx", "parts").warnings == []


@pytest.mark.parametrize("has_checksums", [True, False])
def test_an_edited_part_is_noticed_until_its_new_sha256_is_recorded(has_checksums):
    partition(source(), cuts="a")
    if not has_checksums:
        edit_manifest(lambda record: record.pop("file_checksums"))
    with editing("parts/part_0.onnx") as part:
        part.doc_string = "edited"
    assert kinds(verify("model.onnx", "parts").warnings) == [HashWarning.PARTS_EDITED]
    new = hashlib.sha256(Path("parts/part_0.onnx").read_bytes()).hexdigest()
    edit_manifest(lambda record: record["parts"][0].update(sha256=new))
    assert verify("model.onnx", "parts").warnings == []


def test_a_wrong_sha256_is_noticed_though_the_file_is_unchanged():
    partition(source(), cuts="a")
    edit_manifest(lambda record: record["parts"][0].update(sha256="0" * 64))
    assert kinds(verify("model.onnx", "parts").warnings) == [HashWarning.PARTS_EDITED]


@pytest.mark.parametrize("is_large", [False, True])
def test_another_source_is_noticed_by_its_sha256_or_if_large_its_crc32(is_large, monkeypatch):
    if is_large:
        monkeypatch.setattr(writer, "_MAX_SOURCE_WITH_SHA256", 1000)
    record, data = partition(source(), cuts="a"), Path("model.onnx").read_bytes()
    expected = (None, [f"{zlib.crc32(data):08x}"]) if is_large else (hashlib.sha256(data).hexdigest(), [])
    assert (record.source.sha256, record.source_crc32) == expected
    validate(MANIFEST, "manifest")
    with editing("parts/part_1.onnx") as part:
        part.graph.node[0].op_type = "Abs"
    assert HashWarning.OTHER_SOURCE not in kinds(verify("model.onnx", "parts").warnings)
    assert HashWarning.OTHER_SOURCE in kinds(verify(source("other"), "parts").warnings)
