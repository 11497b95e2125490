"""The warnings that go with a verdict: what a pass leaves untested, and what else may explain a failure."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator

from onnx_seam.compare.metrics import UncheckedDifference
from onnx_seam.compare.results import CHAINED, ISOLATED, TensorResult, worst_rows
from onnx_seam.compare.thresholds import NOISE_FLOOR_MARGIN, TOP1_ALONE_DB, UNEXPLAINED_BY_LAYERS_DB
from onnx_seam.util.messages import Kind, Message, counted, quoted
from verifier.job.job import Job
from verifier.results import Layers, Steps
from verifier.verdict.decision import checked_only_by_top1, idle_loop, idle_tasks, only_class, saturating_part
from verifier.verdict.run_results import RunResults

_MAX_NAMED = 3


class CauseWarning(Kind):
    """Something other than the split that may be the cause of an error."""

    OVERFLOW = "in {part}, {reason}"
    NOISE_FLOOR = (
        "every failing error is within {margin} times the unsplit source's own on the same backend, "
        "so the backend or its optimisation is the likelier cause than the split"
    )
    SATURATION = (
        "{part} multiplies uint8 values by int8 weights, and this CPU can saturate such sums, "
        "which may be some of the error, and more of it on real data; "
        "quantise with reduce_range=True, or verify on the CPU that you deploy to"
    )


class ComparisonWarning(Kind):
    """Something that was not compared, or not as it will be deployed."""

    NOT_IN_SOURCE = "the source has no tensor named {listed}, so only what is made from that was compared"


class ToleranceWarning(Kind):
    """A limit that checks less than the user may think."""

    UNUSED_RULE = "{rule} matches no compared tensor"
    UNCHECKED = "{tensor!r} passes, but {reason}"
    MORE_UNCHECKED = "the limits see as little of {listed}"
    TOP1_UNUSED = "--min-top1 applies to no output: none holds float scores along its last axis"
    TOP1_ONE_CLASS = (
        "in {tensor!r} the source picks class {picked} in all of {rows}, "
        "so --min-top1 proves little; give varied data with --inputs, or add --min-sqnr"
    )
    TOP1_LOW_SQNR = (
        "--min-top1 sees only which value of {tensor!r} is the largest, "
        "and its SQNR is {sqnr:.3g} dB; if it does not hold scores, add --min-sqnr"
    )
    OTHER_TOKENS = (
        "the limits are met, but the parts would write other text than the source from step "
        "{step} on: {matching:,} of {tokens:,} tokens match{remedy}"
    )


class LayersWarning(Kind):
    """Why the table of --layers is empty, or says little."""

    CHAIN_BROKEN = "the layers were not ranked, as the chain is broken"
    SOURCE_NOT_DIVISIBLE = "the layers were not ranked, as the source does not run in pieces: {cause}"
    ERROR_UNEXPLAINED = (
        "run one at a time, the layers show little of the outputs' error, so their ranking says little; "
        "the error may come from how the backend fuses them, or build up over a loop's steps"
    )


def run_warnings(job: Job, results: RunResults, steps: Steps | None, verdict: str) -> Iterator[Message]:
    """Yield every warning that follows from the samples' results."""
    if not results.samples:
        return
    tolerances = job.setup.tolerances
    if results.overflow and not results.fails_only_by_overflow:
        yield CauseWarning.OVERFLOW(part=results.overflow.part, reason=results.overflow.reason)
    yield from results.diagnostics.warnings
    yield from _unknown_tensor_warnings(job)
    yield from _noise_floor_warnings(results.failing_rows)
    if results.verdict == "fail" and (part := saturating_part(job)):
        yield CauseWarning.SATURATION(part=part.file)
    compared = [(name, part.file, part.device) for part in job.parts for name in part.outputs]
    compared += [
        (name, part.file, part.device)
        for part in job.parts
        for name in part.graph.producer
        if tolerances.excuses(name, part.file, part.device)
    ]
    yield from (ToleranceWarning.UNUSED_RULE(rule=rule) for rule in tolerances.unused_rules(compared))
    if verdict != "fail":
        yield from _unchecked_warnings(job, results)
        yield from results.coverage.warnings()
    if verdict == "exact":  # the source's own nodes are right whatever the loop did
        yield from (*idle_loop(job, results), *idle_tasks(job, results))
    if tolerances.general.min_top1 is not None and not any(row.metrics.top1_rows for row in results.rows):
        yield ToleranceWarning.TOP1_UNUSED()
    if verdict != "fail" and steps and steps.first_miss:
        yield ToleranceWarning.OTHER_TOKENS(
            step=steps.first_miss.step,
            matching=steps.matching_tokens,
            tokens=steps.tokens,
            remedy="; to fail on that, add --min-top1" if tolerances.general.min_top1 is None else "",
        )


def unexplained_by_layers(layers: Layers, results: RunResults) -> Iterator[Message]:
    """Warn if all the layers, each run alone, add up to much less error than the chain has."""
    worst: dict[int, float] = {}
    for row in results.typical_rows:
        if row.mode == CHAINED and row.role == "output" and row.metrics.sqnr_db is not None:
            worst[row.sample] = min(row.metrics.sqnr_db, worst.get(row.sample, math.inf))
    chain_sqnr = max(worst.values(), default=math.inf)
    if layers.curve and layers.curve[0].sqnr_db > chain_sqnr + UNEXPLAINED_BY_LAYERS_DB:
        yield LayersWarning.ERROR_UNEXPLAINED()


def _unknown_tensor_warnings(job: Job) -> Iterator[Message]:
    """Warn of the parts' outputs that the source lacks.

    A boundary inside a recorded rewrite, such as one shard's result, is meant to be one.
    """
    made = (name for part in job.parts for name in part.outputs if not job.setup.uncached)
    if names := [
        name for name in made if not job.source.has_tensor(name) and name not in job.setup.rewritten
    ]:
        yield ComparisonWarning.NOT_IN_SOURCE(listed=quoted(names), names=names)


def _noise_floor_warnings(failing: Iterable[TensorResult]) -> Iterator[Message]:
    """Warn if the unsplit source is about as far off, on the same backend, as every failing tensor."""
    are_noise = {
        bool(row.noise_floor and (row.metrics.max_abs_error or 0) <= NOISE_FLOOR_MARGIN * row.noise_floor)
        for row in failing
        if row.mode == CHAINED or row.noise_floor is None  # an own error that no backend can explain
    }
    if are_noise == {True}:
        yield CauseWarning.NOISE_FLOOR(margin=NOISE_FLOOR_MARGIN)


def _unchecked_warnings(job: Job, results: RunResults) -> Iterator[Message]:
    """Warn of the tensors that pass with an error which their limits cannot see, outputs first."""
    kinds = set(UncheckedDifference) - {UncheckedDifference.LEFT_TO_OUTPUTS}
    rows = worst_rows(row for row in results.excused(*kinds) if row.mode != ISOLATED)
    unchecked: dict[str, TensorResult] = {}
    for row in sorted(rows, key=lambda row: row.role != "output"):
        unchecked.setdefault(row.tensor, row)
    for row in list(unchecked.values())[:_MAX_NAMED]:
        yield ToleranceWarning.UNCHECKED(tensor=row.tensor, reason=row.metrics.unchecked)
    if others := list(unchecked)[_MAX_NAMED:]:
        yield ToleranceWarning.MORE_UNCHECKED(listed=quoted(others), names=others)
    yield from _top1_warnings(job, results, already_warned=set(unchecked))


def _top1_warnings(job: Job, results: RunResults, already_warned: set[str]) -> Iterator[Message]:
    """Warn of each output that --min-top1 alone checks, where that proves little."""
    has_several = len({row.tensor for row in results.deciding_rows if row.metrics.top1_rows}) > 1
    for name, rows in checked_only_by_top1(job, results).items():
        sqnr = min(row.metrics.min_group_sqnr_db for row in rows)
        if (picked := only_class(rows)) is not None:
            if job.setup.has_given_inputs:  # real data may well be of one class; noise is inconclusive
                count = counted(sum(row.metrics.top1_rows for row in rows), "row")
                yield ToleranceWarning.TOP1_ONE_CLASS(tensor=name, picked=picked, rows=count)
        elif has_several and sqnr < TOP1_ALONE_DB and name not in already_warned:
            yield ToleranceWarning.TOP1_LOW_SQNR(tensor=name, sqnr=sqnr)
