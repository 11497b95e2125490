"""The verdict, where the evidence allows one."""

from __future__ import annotations

from partitioner.common.errors import SeamError
from partitioner.parts.findings import Finding
from verifier.judging.tally import Tally
from verifier.results.rows import RECORDED
from verifier.running.job import Job


def decide(job: Job, tally: Tally, changes: list[Finding]) -> str:
    """Return exact, pass or fail. Raise SeamError if what was run supports none of them."""
    setup = job.setup
    tally.apply_top1(setup.tolerances, is_loop=setup.loop is not None)
    has_run_through = tally.samples and not tally.problems
    if has_run_through and setup.recorded and not any(row.mode == RECORDED for row in tally.rows):
        raise SeamError(
            f"{setup.recorded[0].parent} holds no recorded outputs",
            "Beside a part's expected_N files, save output_N.npy, output_N.bin or outputs.npz.",
        )
    if tally.verdict == "fail" or (changes and setup.tolerances.general.exact):
        return "fail"
    has_finite = any(row.metrics.finite for row in tally.deciding_rows)
    # A changed part is known to be right only by its numbers, so then the outputs must have some.
    if not has_finite or (changes and not tally.evidence.has_finite_output):
        raise SeamError(
            "nothing finite was compared: on these inputs, "
            f"{job.source.model.name} gives only NaN, Inf or empty outputs",
            "Give values that suit it, with --range NAME=LO,HI, --value NAME=V or --inputs FILE.",
        )
    return tally.verdict
