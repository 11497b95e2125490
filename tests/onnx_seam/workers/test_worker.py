"""An object in a child process, which may raise, crash or hang."""

import logging
import os
import sys
import time

import numpy as np
import pytest

from onnx_seam.backends.base import BackendChoice
from onnx_seam.backends.compiler import Compiler, CompileResult
from onnx_seam.graph.storage.reader import load_model
from onnx_seam.graph.storage.scratch import Scratch
from onnx_seam.util.errors import LoadError, WorkerCrash, WorkerError, WorkerTimeout
from onnx_seam.workers.worker import Worker
from tests.support.models import build, save
from tests.support.stand_ins import FAILING

pytestmark = pytest.mark.slow

AMPLE = 120  # seconds


class Counter:
    def __init__(self, start):
        self._count = int(start)

    def add(self, step):
        print("not a reply", flush=True)
        self._count += step
        return self._count

    def refuse(self):
        raise LoadError("a cause", "A remedy.")

    def crash(self):
        print("an earlier line\nthe last line", file=sys.stderr, flush=True)
        os._exit(3)

    def hang(self):
        time.sleep(1000)


@pytest.fixture
def worker():
    worker = Worker("a counter", f"{__name__}:Counter", 10, start_seconds=AMPLE, scratch=Scratch())
    yield worker
    worker.stop()


def test_the_object_keeps_its_state_through_errors(worker):
    assert worker.call("add", 1, seconds=AMPLE) == 11
    with pytest.raises(LoadError) as raised:
        worker.call("refuse", seconds=AMPLE)
    assert (raised.value.cause, raised.value.remedy) == ("a cause", "A remedy.")
    with pytest.raises(WorkerError, match="unsupported operand") as raised:
        worker.call("add", None, seconds=AMPLE)
    assert raised.type is WorkerError
    assert worker.call("add", 1, seconds=AMPLE) == 12 and worker.generation == 0


@pytest.mark.parametrize(
    ("method", "seconds", "error", "cause"),
    [
        ("crash", AMPLE, WorkerCrash, "it crashed (exit status 3): the last line"),
        ("hang", 0.2, WorkerTimeout, "it did not finish in 0.2 s"),
    ],
)
def test_a_death_is_reported_and_the_next_call_gets_a_new_object(
    worker, method, seconds, error, cause, caplog
):
    caplog.set_level(logging.INFO, "onnx_seam.workers.worker")
    worker.call("add", 1, seconds=AMPLE)
    with pytest.raises(error) as raised:
        worker.call(method, seconds=seconds)
    assert raised.value.cause == cause and worker.generation == 1
    assert worker.call("add", 1, seconds=AMPLE) == 11
    logged = [record.args for record in caplog.records]
    assert logged == [("a counter",), ("a counter", method, cause), ("a counter",)]


def test_an_object_that_cannot_be_created_leaves_no_process():
    worker = Worker("a counter", f"{__name__}:Counter", "ten", start_seconds=AMPLE, scratch=Scratch())
    with pytest.raises(WorkerError, match="'ten'"):
        worker.start()
    assert worker.generation == 1


def test_a_model_is_compiled_once_and_again_only_if_its_session_died_with_the_worker(caplog):
    caplog.set_level(logging.INFO, "onnx_seam.backends.compiler")
    interface = "(float[2] x) => (float[2] y)"
    good = load_model(save(build("y = Neg(x)", interface), "good.onnx"))
    bad = load_model(save(build("p = Pow(x, x)  y = Tanh(p)", interface), "bad.onnx"))
    compiler = Compiler(BackendChoice(FAILING.removeprefix("npu="), "crashes"))
    try:
        assert compiler.compile(good, keep=True) == compiler.compile(good) == CompileResult()
        session = compiler.backend().load(good)
        assert "SIGKILL" in compiler.compile(bad).failure
        assert session.run({"x": np.float32([1, 2])})["y"].tolist() == [-1, -2]
    finally:
        compiler.stop()
    with open("loads.log") as log:
        assert log.read().split() == ["1", "2", "1"]  # the nodes of each model that was compiled
    compiles = [record for record in caplog.records if record.name == "onnx_seam.backends.compiler"]
    assert [record.args[1:3] for record in compiles] == [("good.onnx", "1 node"), ("bad.onnx", "2 nodes")]
