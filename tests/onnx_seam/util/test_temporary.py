"""Temporary folders go with their owner or with the next run, and a full one is never a verdict."""

import errno
import gc
import os
import platform
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from onnx import TensorProto, helper

from onnx_seam.graph.storage import scratch
from onnx_seam.graph.storage.reader import load_model
from onnx_seam.graph.storage.scratch import Scratch
from onnx_seam.util.temporary import remove_abandoned
from partitioner import SeamError, partition
from tests.support.judge import run_plain, split
from tests.support.models import TWO_LAYERS, build, noise, save
from tests.support.processes import command, eventually, group_of, linux_only, started
from verifier import verify


@pytest.fixture(autouse=True)
def temporary(monkeypatch):
    folder = Path("temporary").absolute()
    folder.mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


def with_varints():
    """Its table is unpacked into a temporary file, and `w1` stays in the model's."""
    body = "a = MatMul(x, w1)  f = Cast<to=1>(table)  y = MatMul(a, f)"
    model = build(body, "(float[2,4] x) => (float[2,128] y)", w1=(4, 128))
    values = -np.arange(128 * 128) % 7 - 9
    model.graph.initializer.append(helper.make_tensor("table", TensorProto.INT32, (128, 128), values))
    return model


def test_scratch_folders_share_one_root_which_goes_with_the_last(temporary):
    first, second = Scratch(), Scratch()
    assert first.folder.parent == second.folder.parent
    del first
    assert second.write("kept", b"data").read_bytes() == b"data"
    del second
    gc.collect()
    assert os.listdir(temporary) == []


def test_the_next_run_clears_a_killed_ones_folder_and_no_other(temporary):
    script = "from onnx_seam.graph.storage.scratch import *\ns = Scratch(); print(s.folder); input()"
    words, pipes = [sys.executable, "-uc", script], {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    (temporary / "onnx-seam-checkout").mkdir()
    with subprocess.Popen(words, text=True, **pipes) as process:
        folder = Path(process.stdout.readline().strip())
        Scratch().write("first", b"")
        assert folder.exists()
        process.kill()
    assert folder.exists()
    Scratch().write("second", b"")
    assert os.listdir(temporary) == ["onnx-seam-checkout"]


@pytest.mark.slow
@linux_only
@pytest.mark.parametrize("kill", [os.kill, os.killpg])
def test_a_killed_optimize_leaves_no_process_and_the_next_run_clears_its_folder(temporary, kill):
    Path("onnxslim.py").write_text("import pathlib, time\npathlib.Path('busy').touch()\ntime.sleep(600)")
    words = command("partitioner", save(build(TWO_LAYERS)), "--cuts", "cut", "--optimize", "onnxslim")
    search_path = os.pathsep.join(filter(None, [os.getcwd(), os.environ.get("PYTHONPATH")]))
    with started(words, env=os.environ | {"PYTHONPATH": search_path}) as process:
        eventually(lambda: list(temporary.rglob("busy")))
        kill(process.pid, signal.SIGKILL)
        eventually(lambda: not group_of(process))
    eventually(lambda: Scratch().write("next", b"") and not os.listdir(temporary))


@linux_only
@pytest.mark.parametrize("step", ["filelock.lock_descriptor", "os.mkdir", "os.unlink", "os.rmdir"])
def test_a_kill_as_the_folder_is_made_or_deleted_leaves_nothing_that_cannot_be_cleared(temporary, step):
    script = f"""import filelock, os, signal, tempfile
from onnx_seam.util.temporary import TemporaryRoot
tempfile.gettempdir()
real = {step}
{step} = lambda *arguments, **options: (real(*arguments, **options), signal.raise_signal(signal.SIGKILL))
root = TemporaryRoot()
(root.path / "file").touch()"""
    assert subprocess.run([sys.executable, "-B", "-c", script]).returncode == -signal.SIGKILL
    assert os.listdir(temporary)
    remove_abandoned()
    assert os.listdir(temporary) == []


def test_another_machines_folder_is_left_alone(temporary, monkeypatch):
    folder = Scratch().folder.parent
    folder.mkdir()  # as a kill would have left them
    folder.with_suffix(".lock").touch()
    with monkeypatch.context() as patch:
        patch.setattr(platform, "node", lambda: "another machine")
        remove_abandoned()
    assert folder.exists()
    remove_abandoned()
    assert os.listdir(temporary) == []


@pytest.fixture
def fill(monkeypatch, temporary):
    """From the call on, no file whose name ends so can be written in the temporary folder."""

    def start(ending):
        real = Path.open

        def opened(path, mode="r", *arguments, **options):
            if mode[0] in "wa" and path.is_relative_to(temporary) and path.name.endswith(ending):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return real(path, mode, *arguments, **options)

        monkeypatch.setattr(Path, "open", opened)

    return start


@pytest.mark.parametrize(
    ("ending", "words"),
    [
        (".lock", ["partition", "varints.onnx", "--cuts", "a", "-o", "new"]),
        (".data", ["verify", "model.onnx", "varints.onnx"]),
        (".onnx", ["verify", "model.onnx", "model.onnx", "--backend", "openvino"]),
        (".onnx", ["verify", "model.onnx", "model.onnx", "--backend", "unused:Backend"]),
        (".onnx", ["partition", "model.onnx", "--cuts", "cut", "--optimize", "onnxslim"]),
    ],
)
def test_a_full_temporary_folder_is_named_and_is_no_verdict(
    refused, monkeypatch, fill, temporary, ending, words
):
    monkeypatch.setitem(sys.modules, "unused", SimpleNamespace(Backend=lambda: SimpleNamespace(load=None)))
    save(build(TWO_LAYERS))
    save(with_varints(), "varints.onnx")
    fill(ending)
    message = refused(*words)
    assert f"the temporary folder {temporary} is full" in message and "TMPDIR" in message


def test_a_model_in_memory_needs_temporary_room_too(fill):
    fill(".onnx")
    with pytest.raises(SeamError, match=r"temporary folder .* is full"):
        verify(save(build(TWO_LAYERS)), build(TWO_LAYERS))


@pytest.mark.slow
def test_what_other_code_wrote_on_a_full_disk_is_not_trusted(monkeypatch):
    source = save(build(TWO_LAYERS))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=0))
    with pytest.raises(SeamError, match=r"temporary folder .* is full"):
        verify(source, source, profile=True)
    with pytest.raises(SeamError, match=r"temporary folder .* is full"):
        partition(source, cuts="cut", optimize="onnxslim", optimize_timeout=1e-4)


def test_the_temporary_folder_may_be_on_another_drive(monkeypatch, temporary):
    def commonpath(paths):
        if len({Path(path).is_relative_to(temporary) for path in paths}) > 1:
            raise ValueError("Paths don't have the same drive")
        return os.path.commonpath(paths)

    monkeypatch.setattr(scratch, "os", SimpleNamespace(path=SimpleNamespace(commonpath=commonpath)))
    split(with_varints(), ["a"])
    assert load_model("model.onnx").root.is_relative_to(temporary)

    added, x = noise("added", (4, 128)), noise("x", (2, 4))
    source = save(build("y = MatMul(x, w1)", "(float[2,4] x) => (float[2,128] y)", w1=(4, 128)))
    model = load_model(source).with_weights([("added", added)])
    old, new = (b"".join(model.chunks(tensor)) for tensor in model.proto.graph.initializer)
    assert model.root.is_relative_to(temporary) and new == added.tobytes()
    np.testing.assert_allclose(
        x @ np.frombuffer(old, "f").reshape(4, 128), run_plain(source, {"x": x})["y"], atol=1e-6
    )
