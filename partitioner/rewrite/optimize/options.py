"""Which optimiser to run, and how."""

from __future__ import annotations

from dataclasses import dataclass, replace
from importlib.util import find_spec

from partitioner.common.errors import SeamError, did_you_mean, missing_extra
from partitioner.common.notation import as_list, split_list, whole_number
from partitioner.options.splitting import OPTIMIZE_SECONDS, OPTIMIZE_TIMES, OPTIMIZERS, OptimizeOptions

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
