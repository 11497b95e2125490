"""Talk to the optimiser's process, within a time limit."""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import threading
from dataclasses import replace
from pathlib import Path

import partitioner
from partitioner.common.errors import SeamError
from partitioner.common.temporary import using_temporary_space
from partitioner.model.storage.reading import load_model
from partitioner.model.storage.scratch import Scratch
from partitioner.model.storage.stored import Model
from partitioner.model.storage.writing import lay_out
from partitioner.options.splitting import OPTIMIZE_SECONDS
from partitioner.rewrite.optimize.options import Optimizer


class Refused(Exception):
    """The optimised model cannot be used; the message says why."""


class OptimizerProcess:
    """One process serves every part, as importing a tool takes longer than optimising most parts."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._scratch = Scratch()
        self._process: subprocess.Popen[str] | None = None

    def optimise(self, model: Model) -> Model:
        with using_temporary_space():
            folder = Path(tempfile.mkdtemp(dir=self._scratch.folder))
            files = lay_out(model, "before.onnx", external=True).write(folder)
        try:
            if self._process is None:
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
        search_path = [
            str(Path(partitioner.__file__).parents[1]),
            *filter(None, [os.environ.get("PYTHONPATH")]),
        ]
        self._process = subprocess.Popen(
            [sys.executable, "-m", "partitioner.rewrite.optimize.worker"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
            cwd=self._scratch.folder,  # some tools leave files in the current folder
            env=os.environ
            | {"PYTHONPATH": os.pathsep.join(search_path), "TMPDIR": str(self._scratch.folder)},
        )
        optimizer = self._optimizer
        try:
            self._ask([optimizer.tool, optimizer.iterations, optimizer.skip], OPTIMIZE_SECONDS)
        except Refused as error:
            raise SeamError(
                f"cannot start {optimizer.tool}: {error}", "Check --optimize-skip, and the install."
            ) from error

    def _ask(self, request: list[object], timeout: float) -> None:
        process, expired = self._process, threading.Event()
        assert process is not None and process.stdin is not None and process.stdout is not None

        def expire() -> None:
            expired.set()
            process.kill()

        timer = threading.Timer(timeout, expire)
        timer.start()
        try:
            print(json.dumps(request), file=process.stdin, flush=True)
            answer = process.stdout.readline()
        except BrokenPipeError:
            answer = ""
        finally:
            timer.cancel()
        if expired.is_set() or not answer:
            self.stop()
            raise Refused(f"it overran the time limit of {timeout:g} s" if expired.is_set() else "it crashed")
        if failure := json.loads(answer):
            raise Refused(f"it failed: {failure}")

    def stop(self) -> None:
        if self._process is not None:
            with contextlib.suppress(BrokenPipeError), self._process:
                self._process.kill()
            self._process = None
