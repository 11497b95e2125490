"""`--weights`: where the parts' weights go."""

import hashlib
import os
from pathlib import Path

import numpy as np
import pytest

from onnx_seam.chain.manifest import read_manifest
from onnx_seam.chain.writer import SizeNote
from onnx_seam.graph.storage import writer
from partitioner import SeamError, partition
from tests.support.judge import float_feeds, run_plain, split
from tests.support.messages import facts
from tests.support.models import build, move_out, noise, save, snapshot
from verifier import Chain, verify

IO = "(float[2,32] x) => (float[2,32] y)"
TIED = "a = MatMul(x, tied)  b = MatMul(a, u)  c = MatMul(b, v)  y = MatMul(c, tied)"
WEIGHT = 32 * 32 * 4


def tied(external=False):
    model = build(TIED, IO, tied=(32, 32), u=(32, 32), v=(32, 32))
    for tensor in model.graph.initializer if external else ():
        move_out(tensor, "weights.bin")
    return save(model)


def data_sizes():
    return {path.name: path.stat().st_size for path in Path("parts").glob("*.data")}


@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize(
    ("weights", "files"),
    [
        ("inside", {}),
        ("beside", {"part_0.onnx.data": 2 * WEIGHT, "part_1.onnx.data": 2 * WEIGHT}),
        ("shared", {"part_0.onnx.data": WEIGHT, "part_1.onnx.data": WEIGHT, "shared_0.data": WEIGHT}),
    ],
)
def test_weights_go_where_they_are_asked_to_whatever_the_source_did(external, weights, files):
    split(tied(external), ["b"], weights=weights)
    assert data_sizes() == files


@pytest.mark.parametrize("weights", ["inside", "beside", "shared"])
def test_the_manifest_gives_the_size_of_every_file(weights):
    result = partition(tied(), cuts="b", weights=weights)
    sizes = {path.name: path.stat().st_size for path in Path("parts").glob("*_*")}
    assert result.file_bytes == read_manifest(Path("parts")).file_bytes == sizes
    assert partition("model.onnx", cuts="b", weights=weights, dry_run=True).file_bytes == sizes


def test_the_manifest_lists_a_shared_file_for_each_reader_and_a_dry_run_agrees():
    result = partition(tied(), cuts="b", weights="shared")
    for part in result.parts:
        files = {data.file: data.sha256 for data in part.data}
        assert files == {name: hashlib.sha256(Path("parts", name).read_bytes()).hexdigest() for name in files}
        assert "shared_0.data" in files and part.duplicated_bytes == 0
        assert part.bytes == sum(Path("parts", name).stat().st_size for name in (part.file, *files))
    assert facts(result.notes[-1:], SizeNote.SHARING)["saved"] == "4.1 kB"
    dry = partition("model.onnx", cuts="b", weights="shared", dry_run=True)
    assert [part.bytes for part in dry.parts] == [part.bytes for part in result.parts]


def test_equal_weights_are_stored_once_and_those_that_differ_in_one_value_are_not():
    same = noise("w", (32, 32))
    near = same.copy()
    near[0, 0] += 1
    body = "a = MatMul(x, p)  b = MatMul(a, q)  c = MatMul(b, r)  y = MatMul(c, s)"
    split(build(body, IO, p=same, q=near, r=same, s=near), ["a", "b", "c"], weights="shared")
    assert data_sizes() == {"shared_0.data": WEIGHT, "shared_1.data": WEIGHT}


@pytest.mark.parametrize("weights", ["inside", "beside", "shared"])
@pytest.mark.parametrize("cap", [4500, 8550, 8700, 13_000])
def test_a_part_with_every_file_that_it_reads_is_within_the_cap(weights, cap):
    names = np.random.default_rng(cap).choice(list("pqrs"), 10)
    body = " ".join(f"t{at + 1} = MatMul(t{at}, {name})" for at, name in enumerate(names))
    model = build(body, "(float[2,32] t0) => (float[2,32] t10)", **dict.fromkeys("pqrs", (32, 32)))
    result = partition(model, max_size=cap, weights=weights)
    for part in result.parts:
        assert sum(Path("parts", file.file).stat().st_size for file in (part, *part.data)) <= cap
    assert weights != "shared" or sum(data_sizes().values()) == len(set(names)) * WEIGHT


def test_a_shared_folder_moves_runs_and_is_replaced_whole():
    partition(tied(), "first", cuts="a,b", weights="shared")
    partition("model.onnx", "second", cuts="a,b", weights="shared")
    assert snapshot("first") == snapshot("second")
    os.rename("first", "parts")
    feeds = float_feeds("model.onnx")
    (got,) = Chain("parts", low_memory=True).run(None, feeds)
    np.testing.assert_array_equal(got, run_plain("model.onnx", feeds)["y"])
    partition("model.onnx", cuts="b", force=True)
    assert sorted(snapshot("parts")) == ["manifest.json", "part_0.onnx", "part_1.onnx"]


def test_a_fault_in_a_shared_file_is_attributed_to_all_its_readers():
    partition(tied(), cuts="a,c", weights="shared")
    Path("parts/shared_0.data").write_bytes(noise("other", (32, 32)).tobytes())
    result = verify("model.onnx", "parts")
    assert (result.verdict, result.blame.node) == ("fail", "MatMul_a")
    assert any(warning.endswith("'part_0.onnx', 'part_2.onnx'") for warning in result.warnings)
    Path("parts/shared_0.data").unlink()
    assert {problem.part for problem in verify("model.onnx", "parts").problems} == {
        "part_0.onnx",
        "part_2.onnx",
    }


@pytest.mark.slow
def test_optimized_parts_still_share():
    result = partition(tied(), cuts="b", weights="shared", optimize="onnxslim")
    assert all(part.optimization.applied for part in result.parts)
    assert sum(data_sizes().values()) == 3 * WEIGHT


def test_inside_is_refused_where_protobuf_cannot_hold_the_part(monkeypatch):
    monkeypatch.setattr(writer, "PROTOBUF_LIMIT", WEIGHT)
    with pytest.raises(SeamError, match="cannot hold more than 2 GiB"):
        partition(tied(), cuts="b", weights="inside")
    with pytest.raises(SeamError, match="Choose from inside, beside, shared"):
        partition("model.onnx", cuts="b", weights="outside")
    assert not Path("parts").exists()
