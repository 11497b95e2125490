import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from onnx_seam.util.temporary import remove_abandoned
from tests.support.processes import command, eventually, group_of, linux_only, started

pytestmark = [pytest.mark.slow, linux_only]

STUCK = """
import os, pathlib, time
class Backend:
    def load(self, path):
        pathlib.Path(f"busy_{os.getpid()}").touch()
        time.sleep(600)
"""
SLOW_START = """
import pathlib, sys, time
if "--multiprocessing-fork" in sys.orig_argv:
    pathlib.Path("starting").touch()
    while not pathlib.Path("go").exists():
        time.sleep(0.01)
"""


@pytest.fixture
def process(three_parts):
    """Its workers wait, as they start, for a file named `go`. Then they never finish a sample."""
    Path("sitecustomize.py").write_text(SLOW_START)
    Path("stuck.py").write_text(STUCK)
    os.mkdir("temporary")
    words = command("verifier", "model.onnx", "parts", "--jobs", 2, "--backend", "stuck:Backend")
    search_path = os.pathsep.join(filter(None, [os.getcwd(), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"TMPDIR": os.path.abspath("temporary"), "PYTHONPATH": search_path}
    with started(words, env=environment, stdout=subprocess.DEVNULL) as running:
        yield running


def test_busy_workers_end_with_a_killed_command_and_their_folders_can_be_cleared(process, monkeypatch):
    Path("go").touch()
    eventually(lambda: len(list(Path().glob("busy_*"))) == 2)
    process.kill()
    eventually(lambda: not group_of(process))
    monkeypatch.setattr(tempfile, "tempdir", os.path.abspath("temporary"))
    eventually(lambda: remove_abandoned() or not os.listdir("temporary"))


@pytest.mark.parametrize(
    ("moment", "number"), [("starting", signal.SIGINT), ("busy", signal.SIGINT), ("busy", signal.SIGTERM)]
)
def test_an_interrupt_ends_the_workers_with_one_word(process, moment, number):
    if moment == "starting":
        eventually(Path("starting").exists)
    else:
        Path("go").touch()
        eventually(lambda: list(Path().glob("busy_*")))
    os.killpg(process.pid, number)
    Path("go").touch()
    assert (process.wait(60), process.stderr.read()) == (130, "interrupted\n")
    eventually(lambda: not group_of(process))
    assert os.listdir("temporary") == [] and not Path("reports").exists()


INTERRUPTED_START = """
import signal, sys
from concurrent.futures import ProcessPoolExecutor
from verifier.executors.pool import Pool

def submit(*_):
    signal.raise_signal(number)
    print("started")

number = int(sys.argv[1])
ProcessPoolExecutor.submit = submit
signal.signal(number, lambda *_: print("interrupted"))
with Pool(1) as pool:
    pool.submit(print)
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_waits_until_a_worker_has_been_started(number):
    """It has a process of its own, so that no signal can reach pytest."""
    words = [sys.executable, "-B", "-c", INTERRUPTED_START, str(number.value)]
    ended = subprocess.run(words, capture_output=True, text=True, timeout=60)
    assert (ended.returncode, ended.stdout.split()) == (0, ["started", "interrupted"]), ended.stderr
