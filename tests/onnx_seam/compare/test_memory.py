"""Long runs pack their rows, and large boundaries wait on disk. Neither changes a result."""

import mmap
import os
import pickle
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnxruntime as ort
import pytest

from onnx_seam.backends import arena
from onnx_seam.backends.base import BackendChoice
from onnx_seam.backends.ort import OrtBackend, OrtSession
from onnx_seam.compare import memory, results
from onnx_seam.compare.runs import Reference, Runtime
from onnx_seam.graph.index import Graph
from onnx_seam.graph.storage.reader import load_model
from onnx_seam.graph.tensors import TensorSpec
from partitioner import partition
from tests.support.models import build, change_weight, normal, save
from verifier import verify


def verified(**options):
    result = verify("model.onnx", "parts", report="report", **options)
    summaries = [(part.status, part.own_error, part.chained_error) for part in result.parts]
    table = Path("report/tensors.csv").read_bytes()
    return result.verdict, result.blame, result.warnings, result.advice, summaries, table, result.worst_rows


@pytest.mark.parametrize(
    ("change", "limits", "verdict"),
    [
        (lambda w: w, {}, "exact"),
        (lambda w: w * 1.000001, {}, "pass"),
        (lambda w: w * 1.01, {}, "fail"),
        (lambda w: w * 1.5, {"min_top1": 1}, "fail"),
    ],
)
def test_packed_rows_give_the_same_result(three_parts, monkeypatch, change, limits, verdict):
    change_weight("parts/part_1.onnx", "w2", change)
    plain = verified(samples=30, **limits)
    monkeypatch.setattr(results, "_MAX_UNPACKED", 1)
    monkeypatch.setattr(results, "_PACK_ROWS", 3)
    assert plain[0] == verdict and verified(samples=30, **limits) == plain


def test_a_further_exact_sample_takes_only_a_few_bytes(three_parts, monkeypatch):
    monkeypatch.setattr(results, "_MAX_UNPACKED", 1)
    few, many = (verify("model.onnx", "parts", samples=count, dim={"batch": 2}) for count in (10, 110))
    assert len(many.to_frame()) == 110 * 4
    assert len(pickle.dumps(many.rows)) - len(pickle.dumps(few.rows)) < 100 * 20


@pytest.fixture
def buffers(monkeypatch):
    """Split a model whose boundaries count as large, and list the buffers that each of its runs is given."""
    body = """a = Conv<strides=[2,2]>(x, k)  found = NonZero(a)  b = Tanh(a)  count = Size(found)
              scale = Cast<to=1>(count)  c = Mul(b, w)  y = Div(c, scale)"""
    io = "(float[1,2,height,width] x) => (float[1,8,?,?] y)"
    partition(save(build(body, io, k=(8, 2, 1, 1), w=(8, 1, 1))), cuts=[["a", "found"], "c"])
    given, run_into = [], OrtSession.run_into
    monkeypatch.setattr(memory, "MAX_IN_MEMORY", 1 << 16)
    monkeypatch.setattr(
        OrtSession, "run_into", lambda self, feeds, out: given.append(out) or run_into(self, feeds, out)
    )
    return given


LARGE = {"shape": {"x": [1, 2, 128, 128]}}


def test_large_boundaries_of_known_size_are_written_to_disk(buffers):
    assert verify("model.onnx", "parts", shape={"x": [1, 2, 8, 8]}).verdict == "exact" and not buffers
    assert verify("model.onnx", "parts", **LARGE).verdict == "exact"
    assert {name: type(array.base.base) for name, array in buffers[0].items()} == {
        "a": mmap.mmap,
        "c": mmap.mmap,
    }
    assert np.all(buffers[0]["a"] != 0)


def test_a_file_is_used_again_only_once_nothing_looks_into_it():
    spill, specs = memory.Spill(None, {}, None), {"a": TensorSpec(1, (4, 4))}
    row = spill._mapped(specs)["a"][1].reshape(2, 2)
    row[:] = 7
    assert not spill._mapped(specs)["a"].any()
    del row
    assert spill._mapped(specs)["a"][1, 0] == 7


def test_a_fault_is_blamed_as_it_is_in_memory(buffers, monkeypatch):
    change_weight("parts/part_1.onnx", "w", lambda w: -w)
    on_disk = verified(**LARGE)
    monkeypatch.setattr(memory, "MAX_IN_MEMORY", 1 << 40)
    assert buffers and on_disk[1].node == "Mul_c" and verified(**LARGE) == on_disk


def test_with_a_full_disk_the_boundaries_stay_in_memory(buffers, monkeypatch):
    def refuse(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "posix_fallocate", refuse)
    assert verify("model.onnx", "parts", **LARGE).verdict == "exact" and not buffers


def test_no_file_is_made_for_a_backend_that_cannot_write_into_it(buffers, monkeypatch):
    monkeypatch.setattr(memory, "_temporary_mapping", pytest.fail)
    graph, choice = Graph(load_model("model.onnx")), BackendChoice("reference")
    parts = [SimpleNamespace(inputs={}, outputs={"a": TensorSpec(1, (1, 8, 64, 64))})]
    sample = Reference(graph, Runtime.for_comparing(graph, choice), parts).run(
        0, {"x": normal(1, 2, 128, 128)}
    )
    assert sample.ref["a"].nbytes > memory.MAX_IN_MEMORY


def test_a_buffer_of_the_wrong_shape_is_not_used(buffers, monkeypatch):
    monkeypatch.setattr(memory.Spill, "_mapped", lambda *_: {"a": np.zeros((1, 8, 64, 65), np.float32)})
    assert verify("model.onnx", "parts", **LARGE).verdict == "exact" and buffers


def private_mib():
    return int(Path("/proc/self/status").read_text().split("RssAnon:")[1].split()[0]) >> 10


def test_the_shared_arena_keeps_a_large_tensors_memory_only_until_it_is_left():
    body = "wide = Expand(x, size)  y = ReduceSum<keepdims=0>(wide)"
    model = load_model(save(build(body, "(float[1] x, int64[1] size) => (float y)")))
    feeds = {"x": np.zeros(1, np.float32), "size": np.array([50 << 20])}  # 200 MiB
    with arena.shared_arena(is_wanted=True):
        session, before = OrtBackend(BackendChoice()).load(model), private_mib()
        session.run(feeds)
        session.run(feeds)
        assert 150 < private_mib() - before < 250
    assert private_mib() - before < 50


def test_an_application_may_have_registered_an_arena_of_its_own(buffers):
    kind = ort.OrtMemoryInfo("Cpu", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT)
    ort.create_and_register_allocator(kind, ort.OrtArenaCfg(0, -1, -1, -1))
    arena._registered.cache_clear()
    assert verify("model.onnx", "parts", **LARGE).verdict == "exact" and buffers
