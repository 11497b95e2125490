"""Advice on what to try after a failure. Each function returns its message, or None if it has none."""

from __future__ import annotations

import math

from onnx_seam.chain.parts import Finding, Problem
from onnx_seam.compare.metrics import Violation
from onnx_seam.compare.results import CHAINED, worst_rows
from onnx_seam.compare.thresholds import GROSS_ERROR_DB
from onnx_seam.util.messages import Kind, Message, quoted
from verifier.job.job import Job
from verifier.verdict.run_results import RunResults


class NextStep(Kind):
    """A flag or a setting that may turn a failure into a pass."""

    RENAME = (
        "The source has no {listed}. If a converter changed the names, "
        "pair them with --rename SOURCE_NAME=PART_NAME."
    )
    PARTIAL = "If the parts are meant to be only a piece of the source, add {flags}."
    ATOL = "Every tensor would be within {flags} if that error is acceptable."
    WIDER_RULE = (
        "The tensors that fail only inherit an error that other limits allow in {listed_looser}. "
        "Let that rule cover {listed} as well."
    )


def wiring_advice(job: Job, problems: list[Finding], *, has_manifest: bool) -> Message | None:
    """Advise --rename or --partial for a chain with an input that nothing feeds, or an output missing."""
    loose = [each.tensor for each in problems if each.reason.kind in (Problem.UNFED, Problem.UNMADE)]
    if not loose:
        return None
    read = {name for part in job.parts for name in part.inputs}
    unread = [name for part in job.parts for name in part.outputs if name not in read]
    if unknown := [name for name in dict.fromkeys([*loose, *unread]) if not job.source.has_tensor(name)]:
        return NextStep.RENAME(listed=quoted(unknown), names=unknown)
    return None if has_manifest or job.setup.is_partial else NextStep.PARTIAL(flags="--partial")


def rule_advice(job: Job, results: RunResults) -> Message | None:
    """Advise widening a rule that allows one part an error which the next ones may not inherit."""
    if results.verdict != "fail":
        return None
    parts = job.parts_by_file
    failing = worst_rows(row for row in results.rows if row.metrics.status == "fail")
    if not failing or results.problems or any(row.mode != CHAINED for row in failing):
        return None
    failed_limits = [job.limits(row.tensor, parts[row.part]) for row in failing]
    inexact = worst_rows(row for row in results.rows if row.mode != CHAINED and row.metrics.status == "pass")
    looser = [row.part for row in inexact if job.limits(row.tensor, parts[row.part]) not in failed_limits]
    if not looser:
        return None
    files = list(dict.fromkeys(row.part for row in failing))
    return NextStep.WIDER_RULE(listed_looser=quoted(dict.fromkeys(looser)), listed=quoted(files), parts=files)


def atol_advice(job: Job, results: RunResults) -> Message | None:
    """Give an --atol only if every tensor would pass with it, and if it would still mean something."""
    if results.verdict != "fail" or results.problems or results.overflow:
        return None
    needed = 0.0
    for row in results.rows:
        metrics = row.metrics
        needed = max(needed, metrics.least_atol)
        if metrics.status == "fail" and (
            not metrics.fails_only_by(Violation.VALUES)
            or not metrics.min_group_sqnr_db >= GROSS_ERROR_DB
            or job.setup.tolerances.overrules_atol(row.tensor, row.part, row.device)
        ):
            return None
    return NextStep.ATOL(atol=needed, flags=f"--atol {needed:g}") if math.isfinite(needed) else None
