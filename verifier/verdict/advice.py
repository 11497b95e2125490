"""What to try after a failure."""

from __future__ import annotations

import math
from collections.abc import Iterator

from onnx import TensorProto

from onnx_seam.chain.parts import Finding, Problem
from onnx_seam.compare.half_precision import preset_for_runtimes
from onnx_seam.compare.metrics import Violation
from onnx_seam.compare.results import CHAINED, RECORDED, worst_rows
from onnx_seam.compare.thresholds import GROSS_ERROR_DB
from onnx_seam.util.messages import quoted
from verifier.job.job import Job
from verifier.verdict.conversions import Conversions
from verifier.verdict.tally import Tally

_HALF_PRESETS = {TensorProto.BFLOAT16: ("bfloat16", "bf16"), TensorProto.FLOAT16: ("float16", "fp16")}


def wiring_advice(job: Job, broken: list[Finding], has_manifest: bool) -> Iterator[str]:
    source = job.source
    loose = [finding.tensor for finding in broken if finding.reason.kind in (Problem.UNFED, Problem.UNMADE)]
    read = {name for part in job.parts for name in part.inputs}
    unread = [name for part in job.parts for name in part.outputs if name not in read]
    if strange := [name for name in (*loose, *unread) if loose and not source.has_tensor(name)]:
        yield (
            f"The source has no {quoted(dict.fromkeys(strange))}. If a converter changed the names, "
            "pair them with --rename SOURCE_NAME=PART_NAME."
        )
    elif loose and not has_manifest and not job.setup.is_partial:
        yield "If the parts are meant to be only a piece of the source, add --partial."


def preset_advice(job: Job, tally: Tally, conversions: Conversions) -> str | None:
    """Name the preset for parts that are plainly in a lower precision, and were held to the defaults."""
    failing = worst_rows(tally.failing_rows)
    parts = {part.file: part for part in job.parts}
    if not failing or tally.problems or tally.overflow:
        return None
    if any(job.limits(row.tensor, parts[row.part]).given() for row in failing):
        return None
    recorded = {row.part for row in failing if row.mode == RECORDED}
    elsewhere = preset_for_runtimes(
        (part, job.choice(part))
        for part in job.parts
        if part.file in recorded or job.choice(part) != job.setup.backends.baseline
    )
    if conversions.quantized or elsewhere == "int8":
        kind, preset = "quantised", "int8"
    elif halves := [names for dtype, names in _HALF_PRESETS.items() if dtype in conversions.halves]:
        kind, preset = f"in {halves[0][0]}", halves[0][1]
    elif elsewhere:
        kind, preset = "computed in float16", elsewhere
    else:
        return None
    return f"The parts are {kind}, and the default limits are too tight for that: try --config {preset}"


def rule_advice(job: Job, tally: Tally) -> str | None:
    """A rule may allow one part an error that the limits of the next ones do not let them inherit."""
    if tally.verdict != "fail":
        return None
    parts = {part.file: part for part in job.parts}
    failing = worst_rows(row for row in tally.rows if row.metrics.status == "fail")
    if not failing or tally.problems or any(row.mode != CHAINED for row in failing):
        return None
    theirs = [job.limits(row.tensor, parts[row.part]) for row in failing]
    strays = worst_rows(row for row in tally.rows if row.mode != CHAINED and row.metrics.status == "pass")
    looser = [row.part for row in strays if job.limits(row.tensor, parts[row.part]) not in theirs]
    if not looser:
        return None
    return (
        "The tensors that fail only inherit an error "
        f"that other limits allow in {quoted(dict.fromkeys(looser))}. "
        f"Let that rule cover {quoted(dict.fromkeys(row.part for row in failing))} as well."
    )


def data_advice(tally: Tally, conversions: Conversions) -> str | None:
    """For generated inputs."""
    if tally.verdict != "fail" or tally.problems or not conversions.quantized:
        return None
    return "Quantised parts can fail on generated noise and do well on real data: give some with --inputs."


def atol_advice(job: Job, tally: Tally) -> str | None:
    """Give an --atol only if the whole run would pass with it, and if it would still mean something."""
    if tally.verdict != "fail" or tally.problems:
        return None
    needed = 0.0
    for row in tally.rows:
        metrics = row.metrics
        needed = max(needed, metrics.least_atol)
        if metrics.status == "fail" and (
            not metrics.fails_only_by(Violation.VALUES)
            or not metrics.least_sqnr_db >= GROSS_ERROR_DB
            or job.setup.tolerances.overrules_atol(row.tensor, row.part, row.device)
        ):
            return None
    if not math.isfinite(needed):
        return None
    return (
        f"Every tensor would be within --atol {needed:g} and the run would pass, if that error is acceptable."
    )
