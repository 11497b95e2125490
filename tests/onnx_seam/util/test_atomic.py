"""Whatever interrupts a write, the old files or the new ones remain, whole."""

import contextlib
import errno
import itertools
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from onnx_seam.util import atomic
from partitioner import SeamError, extract, partition
from tests.support.judge import run_plain
from tests.support.models import THREE_LAYERS, TWO_LAYERS, build, move_out, noise, save, snapshot
from tests.support.processes import linux_only
from verifier import verify
from verifier.suites import baseline

AGAIN = ["model.onnx", "--cuts", "b,d", "--force"]
KILL = "os.kill(os.getpid(), signal.SIGKILL)"


@pytest.fixture(autouse=True)
def old():
    partition(save(build(THREE_LAYERS, w2=(4, 4))), cuts="c")
    return snapshot("parts")


def command(prelude, module="partitioner", words=AGAIN):
    """The real command, in a process that runs `prelude` first."""
    return [
        sys.executable,
        "-B",  # a limit on file sizes would leave truncated bytecode behind
        "-c",
        f"import os, signal, sys, time\n{prelude}\nfrom {module}.cli import main\nsys.exit(main())",
        *words,
    ]


def before_publishing(action):
    """Return a prelude that evaluates `action` once a folder's new files are written."""
    return f"""import onnx_seam.util.atomic as atomic
publish = atomic._publish_folder
atomic._publish_folder = lambda *arguments: ({action}, publish(*arguments))"""


def test_an_occupied_folder_needs_force_and_force_removes_stale_parts(refused, run):
    assert "--force" in refused("partition", "model.onnx", "--cuts", "b")
    assert run("partition", *AGAIN).status == 0
    assert run("partition", "model.onnx", "--cuts", "b", "--force").status == 0
    assert sorted(os.listdir("parts")) == ["manifest.json", "part_0.onnx", "part_1.onnx"]


def test_force_keeps_other_files_and_refuses_other_folders(refused, run):
    Path("parts/notes.txt").write_text("mine")
    assert run("partition", *AGAIN).status == 0
    assert Path("parts/notes.txt").read_text() == "mine" and verify("model.onnx", "parts").passed
    Path("web").mkdir()
    Path("web/manifest.json").write_text('{"name": "an app"}')
    assert "not a parts folder" in refused("partition", *AGAIN, "-o", "web")
    assert snapshot("web") == {"manifest.json": b'{"name": "an app"}'}


def test_force_never_deletes_the_source(refused, old):
    assert "delete the source" in refused("partition", "parts/part_0.onnx", "--cuts", "a", "--force")
    assert snapshot("parts") == old


def test_an_empty_folder_is_fine_even_as_the_current_one(monkeypatch):
    Path("empty").mkdir()
    monkeypatch.chdir("empty")
    partition("../model.onnx", ".", cuts="b")
    assert sorted(os.listdir()) == ["manifest.json", "part_0.onnx", "part_1.onnx"]


@pytest.mark.parametrize("junk", [".gitkeep", ".DS_Store", "._notes", "Thumbs.db"])
def test_junk_does_not_occupy_a_folder_and_stays(junk):
    for folder in ("kept", "board"):
        os.mkdir(folder)
        Path(folder, junk).touch()
    assert len(partition("model.onnx", "kept", cuts="b").parts) == 2
    partition("model.onnx", "kept", cuts="d", force=True)
    assert verify("model.onnx", "kept", export="board", samples=1).verdict == "exact"
    assert set(os.listdir("kept")) == {junk, "manifest.json", "part_0.onnx", "part_1.onnx"}
    assert set(os.listdir("board")) == {junk, "sample_0"}


def test_another_files_error_is_not_put_down_to_the_target():
    with pytest.raises(SeamError, match=r"cannot use gone\.txt: No such"), atomic.staged_files(Path("out")):
        Path("gone.txt").read_text()


@pytest.mark.slow
@linux_only
def test_a_kill_leaves_the_old_parts_and_the_next_run_clears_up(old):
    killed = subprocess.run(command(before_publishing(KILL)), capture_output=True, text=True)
    assert killed.returncode == 2 and "killed" in killed.stderr
    assert snapshot("parts") == old and len(os.listdir()) > 2
    partition("model.onnx", cuts="b", force=True)
    assert sorted(os.listdir()) == ["model.onnx", "parts"]


@pytest.mark.slow
@linux_only
@pytest.mark.parametrize(("how", "status"), [("SIGKILL", 2), ("SIGINT", 130)])
def test_the_old_parts_survive_a_signal_between_the_two_renames(run, old, how, status):
    fault = f"""rename = os.rename
def rename_then_signal(*paths):
    os.rename = rename
    rename(*paths)
    signal.raise_signal(signal.{how})
os.rename = rename_then_signal"""
    assert subprocess.run(command(fault), capture_output=True).returncode == status
    if how == "SIGKILL":
        assert snapshot(".parts.seam-old") == old and not Path("parts").exists()
        assert "--force" in run("partition", "model.onnx", "--cuts", "b").err
    assert snapshot("parts") == old and sorted(os.listdir()) == ["model.onnx", "parts"]


@pytest.mark.parametrize("force", [[], ["--force"]])
def test_parts_that_were_put_in_place_after_a_kill_are_not_overwritten_by_the_recovery(refused, old, force):
    os.rename("parts", ".parts.seam-old")  # as a kill between the two renames leaves it
    os.mkdir(".parts.seam-new")
    partition("model.onnx", "other", parts=3)
    os.rename("other", "parts")
    newer = snapshot("parts")
    assert ".parts.seam-old" in refused("partition", "model.onnx", "--cuts", "b", *force)
    assert snapshot("parts") == newer != old == snapshot(".parts.seam-old")


@pytest.mark.slow
@linux_only
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_leaves_the_old_parts_and_nothing_else(old, number):
    waiting = before_publishing("print(flush=True), time.sleep(60)")
    with subprocess.Popen(
        command(waiting), stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as process:
        process.stdout.readline()
        time.sleep(0.1)
        process.send_signal(number)
        assert (process.wait(30), process.stderr.read()) == (130, "interrupted\n")
    assert snapshot("parts") == old and sorted(os.listdir()) == ["model.onnx", "parts"]


@pytest.mark.slow
@linux_only
@pytest.mark.parametrize(
    ("module", "words", "folder"),
    [("partitioner", AGAIN, "parts"), ("verifier", ["model.onnx", "parts"], "reports")],
)
def test_a_full_disk_leaves_the_old_files(run, module, words, folder):
    run("verify", "model.onnx", "parts", "--seed", "1")
    before, limit = snapshot(folder), "import resource\nresource.setrlimit(resource.RLIMIT_FSIZE, (600, 600))"
    done = subprocess.run(command(limit, module, words), capture_output=True, text=True)
    assert done.returncode == 2 and "Free some space" in done.stderr
    assert snapshot(folder) == before and sorted(os.listdir()) == ["model.onnx", "parts", "reports"]


def test_a_read_only_place_is_refused(refused, monkeypatch, old):
    def deny(*_, **__):
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr(os, "mkdir", deny)  # permissions would not stop root
    assert "cannot write parts: Read-only file system" in refused("partition", *AGAIN)
    assert snapshot("parts") == old


@pytest.mark.slow
@linux_only
def test_two_runs_on_one_folder_take_turns():
    slow = before_publishing("time.sleep(0.2)")
    runs = [
        subprocess.Popen(
            command(slow, words=["model.onnx", "--cuts", cuts, "--force"]), stdout=subprocess.DEVNULL
        )
        for cuts in ("a,b,d", "d", "a,e")
    ]
    assert [process.wait(60) for process in runs] == [0, 0, 0]
    result = verify("model.onnx", "parts")
    assert (result.verdict, result.warnings) == ("exact", [])
    assert len(os.listdir("parts")) == len(result.parts) + 1 and sorted(os.listdir()) == [
        "model.onnx",
        "parts",
    ]


@pytest.mark.slow
@linux_only
@pytest.mark.parametrize(
    "fault",
    [
        "os.replace = lambda *_: os.kill(os.getpid(), signal.SIGKILL)",
        "os.replace = lambda *_: os.kill(os.getpid(), signal.SIGINT) or time.sleep(9)",
        "resource.setrlimit(resource.RLIMIT_FSIZE, (50, 50))",
    ],
)
def test_a_fault_leaves_the_old_baseline_and_the_next_run_clears_up(fault):
    path = Path("baselines/case.json")
    baseline.store(path, verify("model.onnx", "model.onnx"))
    before = path.read_bytes()
    script = f"""import os, pathlib, resource, signal, time, verifier
from verifier.suites import baseline
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
result = verifier.verify("model.onnx", "parts")
{fault}
baseline.store(pathlib.Path("{path}"), result)"""
    assert subprocess.run([sys.executable, "-B", "-c", script], capture_output=True).returncode != 0
    assert path.read_bytes() == before
    baseline.store(path, verify("model.onnx", "parts"))
    assert path.read_bytes() != before and os.listdir("baselines") == ["case.json"]


@pytest.mark.slow
@linux_only
def test_a_kill_while_reporting_leaves_the_old_report_and_the_next_run_clears_up(run):
    run("verify", "model.onnx", "parts", "--seed", "1")
    before = snapshot("reports/model")
    dying = command(before_publishing(KILL), "verifier", ["model.onnx", "parts"])
    killed = subprocess.run(dying, capture_output=True, text=True)
    assert killed.returncode == 2 and "killed" in killed.stderr
    assert snapshot("reports/model") == before
    assert run("verify", "model.onnx", "parts").status == 0 and os.listdir("reports") == ["model"]


class Killed(BaseException):
    pass


def die_after(patch, survived):
    """Let so many steps happen. Every later one fails too, as a dead process cleans nothing up."""
    steps = itertools.count()

    def dying(real):
        def step(*arguments, **options):
            if next(steps) >= survived:
                raise Killed
            return real(*arguments, **options)

        return step

    for owner, name in ((os, "rename"), (os, "replace")):
        patch.setattr(owner, name, dying(getattr(owner, name)))
    patch.setattr(atomic, "shutil", SimpleNamespace(rmtree=dying(shutil.rmtree), copymode=shutil.copymode))


def test_an_interrupted_extract_never_pairs_a_model_with_anothers_data(monkeypatch):
    feeds, right = {"x": noise("x", (2, 4))}, []
    for name, body in (("old", TWO_LAYERS), ("new", TWO_LAYERS.replace("Tanh", "Relu"))):
        model = build(body, w1=noise(name, (4, 128)), w2=(128, 4))
        move_out(model.graph.initializer[0], f"{name}.bin")
        right.append(run_plain(save(model, f"{name}.onnx"), feeds)["y"])

    def is_old_or_new():
        return any(np.array_equal(run_plain("out/sub.onnx", feeds)["y"], each) for each in right)

    for survived in itertools.count():
        extract("old.onnx", "out/sub.onnx")
        with monkeypatch.context() as patch, contextlib.suppress(Killed):
            die_after(patch, survived)
            extract("new.onnx", "out/sub.onnx")
            break
        assert not Path("out/sub.onnx").exists() or is_old_or_new()
        with pytest.raises(Killed), atomic.staged_files(Path("out/sub.onnx")):
            raise Killed
        assert is_old_or_new() and sorted(os.listdir("out")) == ["sub.onnx", "sub.onnx.data"]
    assert survived > 4


def test_a_folder_in_the_place_of_a_data_file_is_left_alone(refused):
    model = build(TWO_LAYERS, w1=(4, 128), w2=(128, 4))
    move_out(model.graph.initializer[0], "weights.bin")
    save(build("y = Neg(x)"), "sub.onnx.data/mine")
    assert "in the way" in refused("partition", "extract", save(model), "-o", "sub.onnx")
    assert os.listdir("sub.onnx.data") == ["mine"]


@pytest.mark.parametrize("in_place", [False, True])
def test_the_next_run_finishes_or_undoes_each_step(monkeypatch, in_place):
    def publish(version):
        with atomic.staged_folder(Path("out"), "index", lambda _: ["index", "a", "b"]) as folder:
            if version is None:
                raise Killed
            for name in ("index", "a", "b"):
                (folder / name).write_text(version)

    publish("old")
    if in_place:
        Path("out/mine").write_text("kept")
    for survived in itertools.count():
        publish("old")
        with monkeypatch.context() as patch:
            die_after(patch, survived)
            try:
                publish("new")
                break
            except Killed:
                pass
        if Path("out/index").exists():
            assert len({Path("out", name).read_text() for name in ("index", "a", "b")}) == 1
        with pytest.raises(Killed):
            publish(None)
        assert len({Path("out", name).read_text() for name in ("index", "a", "b")}) == 1
        assert (
            sorted(os.listdir()) == ["model.onnx", "out", "parts"] and Path("out/mine").exists() == in_place
        )
    assert survived > 4


@pytest.mark.slow
@linux_only
@pytest.mark.parametrize(("how", "said"), [("SIGSEGV", "crashed (SIGSEGV)"), ("SIGKILL", "lack of memory")])
def test_a_part_that_takes_the_runtime_down_is_named(how, said):
    Path("fragile.py").write_text(f"""
import os, signal, onnxruntime
class Backend:
    def load(self, path):
        session = onnxruntime.InferenceSession(path)
        if [item.name for item in session.get_outputs()] == ["y"] and session.get_inputs()[0].name != "x":
            os.kill(os.getpid(), signal.{how})
        return session
""")
    words = ["model.onnx", "parts", "--backend", "fragile:Backend"]
    done = subprocess.run(command("", "verifier", words), capture_output=True, text=True)
    assert done.returncode == 1 and said in done.stderr and "part_1.onnx" in done.stderr
