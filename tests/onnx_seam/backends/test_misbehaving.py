"""No backend can end, hang or pollute a command, or have its own mistakes put down to a part."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from partitioner import SeamError, partition
from tests.support.messages import kinds
from tests.support.models import build, save
from verifier import verify
from verifier.executors.sample_result import SourceWarning

pytestmark = pytest.mark.slow
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="only there is a command supervised")

BACKEND = """
import atexit, os, subprocess, sys, threading, time
import onnx, onnxruntime

class Device:
    def load(self, path):
        self.is_whole = "Sinh" in [node.op_type for node in onnx.load(path).graph.node]
        session = onnxruntime.InferenceSession(path)
        {on_load}
        return Session(session)

class Session:
    def __init__(self, session):
        self.session = session

    def run(self, names, feeds):
        made = self.session.run(names, feeds)
        {on_run}
        return made
"""
WRONG = "made = [value * 2 for value in made]"
COMPILER = "child = subprocess.Popen(['sleep', '99'], start_new_session=@)"
COMPILER += "; print(child.pid, file=open('pids', 'a'), flush=True)"


@pytest.fixture(autouse=True)
def parts(monkeypatch):
    monkeypatch.setenv("ONNX_SEAM_COMPILE_SECONDS", "2")
    partition(save(build("a = MatMul(x, w1)  y = Sinh(a)")), ops={"npu": "MatMul"})
    yield
    sys.modules.pop("odd", None)


def backend(on_load="pass", on_run="pass"):
    Path("odd.py").write_text(BACKEND.format(on_load=on_load, on_run=on_run))
    return "npu=odd:Device"


def command(module, *words):
    return subprocess.run([sys.executable, "-m", module, *words], capture_output=True, text=True, timeout=90)


def verified(**lines):
    return command("verifier", "model.onnx", "parts", "--json", "--backend", backend(**lines))


def still_running():
    def is_running(pid):
        stat = Path(f"/proc/{pid}/stat")
        return stat.exists() and " (sleep) Z" not in stat.read_text() and "(sleep)" in stat.read_text()

    pids = Path("pids").read_text().split()
    for _ in range(50):
        time.sleep(0.1 * any(map(is_running, pids)))
    return list(filter(is_running, pids))


@pytest.mark.parametrize("when", ["on_load", "on_run"])
@pytest.mark.parametrize("ending", ["sys.exit(0)", pytest.param("os._exit(0)", marks=on_linux)])
def test_a_backend_that_exits_gives_no_verdict(when, ending):
    done = verified(**{when: ending})
    assert (done.returncode, done.stdout) == (2, "") and "exit" in done.stderr


@on_linux
@pytest.mark.parametrize(
    "at_the_end",
    ["atexit.register(os._exit, 0)", "atexit.register(os.abort)", "atexit.register(print, 'bye')"],
)
def test_nothing_changes_the_verdict_or_the_json_as_the_process_ends(at_the_end):
    done = verified(on_load=at_the_end, on_run=WRONG)
    assert (done.returncode, json.loads(done.stdout)["verdict"]) == (1, "fail")


def test_what_a_backend_prints_goes_to_standard_error():
    done = verified(on_load="print('python'); os.write(1, b'native')")
    assert json.loads(done.stdout)["verdict"] == "exact"
    assert "python" in done.stderr and "native" in done.stderr


@on_linux
def test_a_part_that_hangs_ends_the_command_and_its_compiler():
    done = verified(on_load=f"{COMPILER}; child.wait()".replace("@", "True"))
    assert done.returncode == 2 and "part_0_npu.onnx in 2 s" in done.stderr and not still_running()


@on_linux
@pytest.mark.parametrize(("then", "is_detached"), [("child.wait()", "True"), ("os.abort()", "False")])
def test_planning_leaves_no_compiler_running(then, is_detached):
    flags = (
        "--backend",
        backend(on_load=f"if self.is_whole: {COMPILER}; {then}".replace("@", is_detached)),
        "--dry-run",
    )
    assert command("partitioner", "model.onnx", *flags).returncode == 0 and not still_running()


@pytest.mark.parametrize("trouble", ["time.sleep(99)", "os.abort()"])
def test_the_unsplit_source_costs_no_verdict(trouble):
    on_load = f"if self.is_whole: open('tried', 'w'); {trouble}"
    assert verify("model.onnx", "parts", backend=backend(on_load)).verdict == "exact"
    assert not os.path.exists("tried")
    sys.modules.pop("odd")
    on_load = on_load.replace("self.is_whole", f"self.is_whole and os.getpid() != {os.getpid()}")
    result = verify("model.onnx", "parts", backend=backend(on_load, WRONG))
    assert (result.verdict, result.blame.tensor) == ("fail", "a")
    assert kinds(result.warnings) == [SourceWarning.NO_NOISE_FLOOR]


def test_results_may_come_by_name():
    assert verify("model.onnx", "parts", backend=backend(on_run="made = dict(zip(names, made))")).passed


@pytest.mark.parametrize(
    "made", ["made[1:]", "made * 2", "made[0]", "None", "[None]", "[made[0].tolist()]", "{'other': made[0]}"]
)
def test_results_that_cannot_be_named_are_the_backends_mistake(made):
    with pytest.raises(SeamError, match=r"the backend's run\(\)"):
        verify("model.onnx", "parts", backend=backend(on_run=f"made = {made}"))


@pytest.mark.parametrize("oddity", ["sys.stdout.close()", "os.wait() if os.fork() else sys.exit()"])
def test_a_backend_that_closes_a_stream_or_forks_leaves_one_verdict(oddity):
    done = verified(on_run=oddity)
    assert (done.returncode, json.loads(done.stdout)["verdict"]) == (0, "exact")
