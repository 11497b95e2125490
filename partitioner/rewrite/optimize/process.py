"""Talk to the optimiser's process, within a time limit."""

from __future__ import annotations

import contextlib
import json
import tempfile
import threading
from dataclasses import replace
from pathlib import Path

from partitioner.common.errors import SeamError
from partitioner.common.temporary import using_temporary_space
from partitioner.model.storage.reading import load_model
from partitioner.model.storage.scratch import Scratch
from partitioner.model.storage.stored import Model
from partitioner.model.storage.writing import lay_out
from partitioner.options.splitting import OPTIMIZE_SECONDS
from partitioner.rewrite.optimize.options import Optimizer
from partitioner.runtime.workers import Worker


class Refused(Exception):
    """The optimised model cannot be used; the message says why."""


class OptimizerProcess:
    """One process serves every part, as importing a tool takes longer than optimising most parts."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._scratch = Scratch()
        self._worker: Worker | None = None

    def optimise(self, model: Model) -> Model:
        with using_temporary_space():
            folder = Path(tempfile.mkdtemp(dir=self._scratch.folder))
            files = lay_out(model, "before.onnx", external=True).write(folder)
        try:
            if self._worker is None:
                self._start()
            self._ask([str(folder / "before.onnx"), str(folder / "after.onnx")], self._optimizer.timeout)
        except Refused:
            self._scratch.check_room()
            raise
        finally:
            for name in files:
                with contextlib.suppress(OSError):
                    (folder / name).unlink()
        result = load_model(folder / "after.onnx")
        return replace(result, scratch=(*result.scratch, self._scratch))

    def _start(self) -> None:
        folder = self._scratch.folder  # also the current one, in which some tools leave files
        self._worker = Worker("partitioner.rewrite.optimize.worker", folder, cwd=folder)
        optimizer = self._optimizer
        try:
            self._ask([optimizer.tool, optimizer.iterations, optimizer.skip], OPTIMIZE_SECONDS)
        except Refused as error:
            raise SeamError(
                f"cannot start {optimizer.tool}: {error}", "Check --optimize-skip, and the install."
            ) from error

    def _ask(self, request: list[object], timeout: float) -> None:
        worker = self._worker
        assert worker is not None
        timer = threading.Timer(timeout, worker.expire)
        timer.start()
        try:
            worker.requests.write(f"{json.dumps(request)}\n".encode())
            worker.requests.flush()
            answer = worker.answers.readline()
        except BrokenPipeError:
            answer = b""
        finally:
            timer.cancel()
        if worker.has_expired or not answer:
            self.stop()
            raise Refused(
                f"it overran the time limit of {timeout:g} s" if worker.has_expired else "it crashed"
            )
        if failure := json.loads(answer):
            raise Refused(f"it failed: {failure}")

    def stop(self) -> None:
        if self._worker is not None:
            self._worker.stop()
            self._worker = None
