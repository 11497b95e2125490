"""A backend in a child process, so that a compiler which crashes or hangs costs only the one request."""

from __future__ import annotations

import itertools
import os
import pickle
import signal
import sys
import weakref
from typing import Any

from onnx_seam.backends.base import Assigned, BackendChoice
from onnx_seam.backends.vendors import vendor_of
from onnx_seam.backends.worker import Worker
from onnx_seam.graph import protos
from onnx_seam.graph.storage.model import Model
from onnx_seam.graph.storage.scratch import Scratch
from onnx_seam.graph.tensors import Values, stored_bytes
from onnx_seam.util.errors import LoadError, RunError, SeamError
from onnx_seam.util.messages import Message
from onnx_seam.util.processes import time_limited

TIME_LIMIT_VARIABLE = "ONNX_SEAM_COMPILE_SECONDS"
_BASE_SECONDS, _SECONDS_PER_MB, _SECONDS_PER_NODE = 20, 2, 0.1
_START_SECONDS, _RUN_PATIENCE = 120, 10
_LAST_WORDS = 300


class CompileTimeout(LoadError):
    """A load ran out of time."""


class Remote:
    """The process starts on first use, and again after it has died."""

    def __init__(self, choice: BackendChoice) -> None:
        self.choice = choice
        self.generation = 0  # sessions of an earlier one are gone
        self._worker: Worker | None = None
        self._scratch, self._numbers = Scratch(), itertools.count()
        self._dropped: list[int] = []

    def seconds_for(self, model: Model) -> float:
        given = os.environ.get(TIME_LIMIT_VARIABLE, "")
        if given.replace(".", "", 1).isdecimal() and float(given) > 0:
            return float(given)
        if given:
            raise SeamError(f"{TIME_LIMIT_VARIABLE} is {given!r}", "Give a number of seconds above 0.")
        size = sum(stored_bytes(tensor) for tensor, _ in protos.all_tensors(model.proto))
        seconds = (
            _BASE_SECONDS + size / 1e6 * _SECONDS_PER_MB + len(model.proto.graph.node) * _SECONDS_PER_NODE
        )
        return round(seconds * vendor_of(self.choice.provider).patience)

    def open(self, model: Model, choice: BackendChoice, owner: object) -> tuple[int, list[Assigned]]:
        """Load a model, and keep its session for as long as `owner` lives."""
        number, proto = next(self._numbers), model.proto.SerializeToString()
        arguments = number, proto, model.name, model.path.absolute(), model.root, choice
        assigned = self.call("load", arguments, self.seconds_for(model), LoadError)
        weakref.finalize(owner, self._dropped.append, number)
        return number, assigned

    def start(self) -> None:
        """Raise if the backend cannot be used at all."""
        if self._worker is not None:
            return
        with self._scratch.path("log").open("wb") as log:
            self._worker = Worker("onnx_seam.backends.remote_worker", self._scratch.folder, log=log)
        self.generation += 1
        try:
            self.call("start", (self.choice, sys.path), _START_SECONDS, SeamError)
        except SeamError as error:
            self.stop()
            raise SeamError(error.cause, error.remedy or f"Check that {self.choice} is installed.") from error

    def call(
        self, method: str, arguments: tuple[object, ...], seconds: float, failure: type[SeamError]
    ) -> Any:
        self.start()
        worker = self._worker
        assert worker is not None
        said = self._scratch.path("log").stat().st_size
        dropped = [self._dropped.pop() for _ in range(len(self._dropped))]
        try:
            with time_limited(worker.process.pid, seconds, worker.expire):
                pickle.dump((dropped, method, arguments), worker.requests)
                worker.requests.flush()
                answer = pickle.load(worker.answers)
        except (OSError, EOFError, pickle.UnpicklingError):
            status = worker.process.wait()
            self.stop()
            if worker.has_expired:
                kind = CompileTimeout if failure is LoadError else failure
                raise kind(f"it did not finish in {seconds:g} s") from None
            raise failure(self._crash(status, said)) from None
        if worker.has_expired:
            self.stop()
        if isinstance(answer, SeamError):
            raise answer
        return answer

    def _crash(self, status: int, said_before: int) -> str:
        how = f"signal {signal.Signals(-status).name}" if status < 0 else f"exit status {status}"
        words = self._scratch.path("log").read_bytes()[said_before:].decode(errors="replace").strip()
        last = words.splitlines()[-1].strip()[-_LAST_WORDS:] if words else ""
        return f"it crashed ({how}){': ' if last else ''}{last}"

    def stop(self) -> None:
        if self._worker is not None:
            self._worker.stop()
            self._worker = None
            self.generation += 1


class RemoteSession:
    def __init__(self, remote: Remote, model: Model, choice: BackendChoice) -> None:
        """`choice` is the remote's own, or differs from it only in settings."""
        self.notes: list[Message] = []
        self._remote, self._model, self._choice = remote, model, choice
        self._load()

    def _load(self) -> None:
        self._number, self.assigned = self._remote.open(self._model, self._choice, self)
        self._generation = self._remote.generation

    def run(self, feeds: Values) -> Values:
        remote = self._remote
        if self._generation != remote.generation:
            self._load()
        seconds = remote.seconds_for(self._model) * _RUN_PATIENCE
        outputs: Values = remote.call("run", (self._number, feeds), seconds, RunError)
        return outputs
