"""Which third-party optimiser to run, and running it in a worker process."""

from __future__ import annotations

import contextlib
import json
import tempfile
import threading
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path

from onnx_seam.backends.worker import Worker
from onnx_seam.graph.storage.model import Model
from onnx_seam.graph.storage.reader import load_model
from onnx_seam.graph.storage.scratch import Scratch
from onnx_seam.graph.storage.writer import lay_out
from onnx_seam.util.errors import SeamError
from onnx_seam.util.imports import missing_extra
from onnx_seam.util.messages import did_you_mean
from onnx_seam.util.notation import as_list, split_list, whole_number
from onnx_seam.util.temporary import using_temporary_space
from partitioner.options import OPTIMIZE_SECONDS, OPTIMIZE_TIMES, OPTIMIZERS, OptimizeOptions

_GEMM_FUSIONS = {
    "onnxslim": ("FusionGemm",),
    "onnxsim": ("fuse_matmul_add_bias_into_gemm", "fuse_matmul_add_bias_into_gemm_batched"),
}


@dataclass(frozen=True)
class Optimizer:
    tool: str
    when: str
    iterations: int | None
    skip: tuple[str, ...]
    timeout: float

    @classmethod
    def choose(cls, options: OptimizeOptions) -> Optimizer | None:
        tool, when, timeout = options.optimize, options.optimize_when, options.optimize_timeout
        iterations, skip = options.optimize_iterations, options.optimize_skip
        if tool is None:
            if replace(options, optimize_skip=skip or None).given():
                raise SeamError("an --optimize-... option is given, but no optimiser", "Add --optimize TOOL.")
            return None
        for given, choices in ((tool, OPTIMIZERS), (when, OPTIMIZE_TIMES)):
            if given not in choices:
                raise SeamError(
                    f"cannot optimise {given!r}",
                    f"{did_you_mean(given, choices)}Choose from {', '.join(choices)}.",
                )
        if find_spec(tool) is None:
            raise missing_extra(tool, "optimize")
        if timeout is not None and not 0 < timeout < 10**6:
            raise SeamError(f"--optimize-timeout is {timeout}", "Give a number of seconds above 0.")
        skipped = [name for item in as_list(skip) for name in split_list(item)]
        rounds = None if iterations is None else whole_number(iterations, "--optimize-iterations", 1)
        return cls(tool, when, rounds, tuple(skipped), timeout or OPTIMIZE_SECONDS)

    def without_gemm(self) -> Optimizer:
        """Skip the fusions of MatMul and Add, for a device that runs those and not their Gemm."""
        return replace(self, skip=(*self.skip, *_GEMM_FUSIONS.get(self.tool, ())))


class Refused(Exception):
    """The optimised model cannot be used; the message says why."""


class OptimizerProcess:
    """One process serves every part, as importing a tool takes longer than optimising most parts."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._scratch = Scratch()
        self._worker: Worker | None = None

    def optimize(self, model: Model) -> Model:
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
        self._worker = Worker("partitioner.passes.optimize.tools", folder, cwd=folder)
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
