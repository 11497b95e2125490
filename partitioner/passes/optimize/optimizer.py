"""Which third-party optimiser to run, and running it in a worker process."""

from __future__ import annotations

import contextlib
import tempfile
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path

from onnx_seam.graph.storage.model import Model
from onnx_seam.graph.storage.reader import load_model
from onnx_seam.graph.storage.scratch import Scratch
from onnx_seam.graph.storage.writer import lay_out
from onnx_seam.util.errors import SeamError, WorkerCrash, WorkerError, WorkerTimeout
from onnx_seam.util.imports import missing_extra
from onnx_seam.util.messages import did_you_mean
from onnx_seam.util.notation import as_list, split_list, whole_number
from onnx_seam.util.temporary import using_temporary_space
from onnx_seam.workers.worker import Worker
from partitioner.options import OPTIMIZE_SECONDS, OPTIMIZE_TIMES, OPTIMIZERS, OptimizeOptions

_GEMM_FUSIONS = {
    "onnxslim": ("FusionGemm",),
    "onnxsim": ("fuse_matmul_add_bias_into_gemm", "fuse_matmul_add_bias_into_gemm_batched"),
}


@dataclass(frozen=True)
class Optimizer:
    """The `--optimize` options, once they are checked."""

    tool: str
    when: str
    iterations: int | None
    skip: tuple[str, ...]
    timeout: float

    @classmethod
    def choose(cls, options: OptimizeOptions) -> Optimizer | None:
        """Check the options, and return None if they name no optimiser."""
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
    """Runs an optimiser in a worker process.

    One process serves every part, as importing a tool takes longer than optimising most parts.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._scratch = Scratch()
        self._worker = Worker(
            optimizer.tool,
            f"{__package__}.tools:ToolHost",
            optimizer.tool,
            optimizer.iterations,
            list(optimizer.skip),
            start_seconds=OPTIMIZE_SECONDS,
            scratch=Scratch(),
            in_scratch_folder=True,
        )

    def optimize(self, model: Model) -> Model:
        """Return what the tool makes of the model, unchecked. Raise Refused if it fails, crashes or hangs."""
        with using_temporary_space():
            folder = Path(tempfile.mkdtemp(dir=self._scratch.folder))
            files = lay_out(model, "before.onnx", external=True).write(folder)
        source, target, seconds = folder / "before.onnx", folder / "after.onnx", self._optimizer.timeout
        try:
            self._start()
            self._worker.call("optimize", source, target, seconds=seconds)
        except WorkerError as error:
            self._scratch.check_free_space()
            raise Refused(_describe_failure(error, seconds)) from error
        finally:
            for name in files:
                with contextlib.suppress(OSError):
                    (folder / name).unlink()
        result = load_model(target)
        return replace(result, scratch=(*result.scratch, self._scratch))

    def stop(self) -> None:
        self._worker.stop()

    def _start(self) -> None:
        try:
            self._worker.start()
        except WorkerError as error:
            raise SeamError(
                f"cannot start {self._optimizer.tool}: {_describe_failure(error, OPTIMIZE_SECONDS)}",
                "Check --optimize-skip, and the install.",
            ) from error


def _describe_failure(error: WorkerError, seconds: float) -> str:
    if isinstance(error, WorkerTimeout):
        return f"it overran the time limit of {seconds:g} s"
    return error.cause if isinstance(error, WorkerCrash) else f"it failed: {error.cause}"
