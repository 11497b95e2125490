"""The verdict: whether a run shows the parts to be right, shows them to be wrong, or cannot tell."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Iterator

import numpy as np
from onnx import parser

from onnx_seam.backends.base import ONNXRUNTIME, BackendChoice, BackendNote
from onnx_seam.backends.registry import quirks_of
from onnx_seam.backends.runner import Runner
from onnx_seam.chain.manifest import FALLBACK_DEVICE
from onnx_seam.chain.parts import Finding, Part
from onnx_seam.compare.metrics import UncheckedDifference
from onnx_seam.compare.results import CHAINED, ISOLATED, TensorResult
from onnx_seam.compare.thresholds import GROSS_ERROR_DB, POOR_INT8_DB, PROBE_HALF_DB, PROBE_SAME_DB
from onnx_seam.graph.index import Graph
from onnx_seam.graph.ops import EXACT_OPS, QUANTIZE
from onnx_seam.graph.quantization import SATURATING_OPS, can_saturate
from onnx_seam.graph.tensors import TensorSpec, is_float, is_integer
from onnx_seam.util.messages import Kind, Message, command_line, counted, quoted
from verifier.job.job import Job
from verifier.verdict.conversions import Conversions
from verifier.verdict.run_results import RunResults, least_output_db

_CPU = "the CPU"
_INTEGER_PRODUCT = """<ir_version: 8, opset_import: ["": 13]>
    probe (uint8[1,16] a, int8[16,16] b) => (int32[1,16] y) { y = MatMulInteger(a, b) }"""


class Inconclusive(Kind):
    """Why a run that found nothing wrong does not show the parts to be right, and what would settle it."""

    NOT_ON_DEVICE = (
        "{provider} took no node of {listed}, so the CPU ran them, which shows nothing of the device. "
        "Split with --provider to get parts that it takes."
    )
    PLACEMENT_UNKNOWN = (
        "Every result may be the CPU's, and this onnxruntime cannot say whether the provider took any node. "
        "Use a newer onnxruntime."
    )
    NOT_RECORDED = (
        "{part} has no recording in {listed}, so there it was run here instead. "
        "Beside its expected_N files, save the board's output_N.npy, output_N.bin or outputs.npz."
    )
    NOTHING_FINITE = (
        "On these inputs, {source} gives only NaN, Inf or empty outputs. "
        "Give values that suit it, with --range NAME=LO,HI, --value NAME=V or --inputs FILE."
    )
    ONE_CLASS = (
        "Only --min-top1 checks {tensor!r}, and on generated inputs the source picks class {picked} "
        "in all of {rows}. Give real data with --inputs."
    )
    ON_NOISE = (
        "The limits are missed on generated inputs, but each layer has only been rounded and clipped, "
        "and the parts were not made for noise. Give real data with --inputs."
    )
    ON_EDGE_CASES = (
        "The limits are met on your samples. They are missed at other sizes, but each layer has only been "
        "rounded and clipped. Fix the sizes that you will use, with --shape or --dim."
    )
    IDLE = (
        "On these inputs, {listed} stayed empty, constant or near zero, so nothing shows that the parts "
        "would respond as the source does. Give inputs that the model responds to, with --inputs."
    )
    HIDDEN_ERROR = (
        "{tensor!r} is outside the limits, with an SQNR of {sqnr:.3g} dB, and on these inputs no output "
        "shows that. Give real inputs that the model responds to, with --inputs."
    )
    NOT_FOLLOWED = (
        "{tensor!r} is outside the limits, and its error cannot be followed to the outputs, as the next part "
        "runs only on the board. Give it a limit of its own, in a rule that does not excuse it."
    )
    WORSE_ON_DEVICE = (
        "An output has only {sqnr:.3g} dB, and the parts' own rounding, on the CPU, costs far less. "
        "Say how much error is acceptable, with a limit such as --min-sqnr."
    )
    PRESET_IN_OTHER_FORM = (
        "Only one side has a cache, so its layers cannot be checked one by one, and a preset alone is too "
        "loose to vouch for them. Say how much error is acceptable, with a limit such as --min-sqnr."
    )
    IDLE_TASK = (
        "On these inputs the source {cause}, so its agreement on {kind} shows nothing. "
        "Give inputs that it responds to, with --inputs."
    )
    UNKNOWN_INTEGER = (
        "Nothing shows what {listed} holds, so it was the same at every step. "
        "If it counts tokens, say how, as in {flag}; or give total, last or positions. "
        "If it is a constant, give its value."
    )
    STATE_UNUSED = (
        "The source's outputs did not depend on the state that was fed back ({listed}), so the loop tested "
        "no more than one step does. {remedy}"
    )
    CHECK_INPUTS = "Say what {listed} holds, as in {flag}; or give total, last or positions."
    CHECK_PAIRS = "Pair all its state with --carry OUTPUT=INPUT, or give inputs that it responds to."
    SATURATION = (
        "An output has only {sqnr:.3g} dB, and this CPU can saturate the uint8 x int8 sums in {part}. "
        "Quantise with reduce_range=True, or say how much error is acceptable, as --min-sqnr does."
    )


def has_failed(job: Job, results: RunResults, changes: list[Finding]) -> bool:
    """Tell whether the samples, or under --exact the structure, show the parts to be wrong."""
    results.fail_rows_of_missed_metrics()
    return results.verdict == "fail" or bool(changes and job.setup.tolerances.general.exact)


def may_fail_only_on_noise(job: Job, results: RunResults, conversions: Conversions) -> bool:
    """Tell whether converted parts miss a limit only by the size of their error, on made-up inputs.

    Only a calibrated scale is made for certain inputs, so for other parts a limit of the user's own is final.
    """
    setup, parts = job.setup, [part for part in job.parts if part.file in conversions.quantized]
    is_near_in_half = conversions.half_tensor_counts and least_output_db(results.rows) >= PROBE_HALF_DB
    if (
        results.problems
        or results.overflow
        or setup.recorded
        or setup.uncached
        or setup.tolerances.general.exact
    ):
        return False
    limits = setup.tolerances.general
    is_finer = (limits.min_sqnr or 0) > GROSS_ERROR_DB if parts else limits.has_value_limit
    if is_finer and not setup.has_own_limits:
        return False  # the preset is for a finer precision than theirs, so no inputs would help
    is_calibrated = any(QUANTIZE in part.graph.op_types for part in parts)
    if not (is_calibrated or ((parts or is_near_in_half) and not setup.has_own_limits)):
        return False
    is_by_size = not any(row.metrics.is_incomparable for row in results.failing_rows)
    return is_by_size and (not setup.has_given_inputs or results.fails_only_on_edge_cases)


def failure_on_noise(job: Job) -> Message:
    return Inconclusive.ON_EDGE_CASES() if job.setup.has_given_inputs else Inconclusive.ON_NOISE()


def missing_evidence(job: Job, results: RunResults, changes: list[Finding]) -> Iterator[Message]:
    """Yield each reason why samples that all match still do not show the parts to be right."""
    yield from _missing_recordings(job, results)
    yield from _parts_left_to_the_cpu(job, results)
    # The source's own nodes, on the source's own backend, are right for every input.
    if not changes and results.verdict == "exact" and places_of(job, results) == [_CPU]:
        return
    yield from idle_loop(job, results)
    if job.setup.uncached and not job.setup.has_own_limits and job.setup.tolerances.general.has_metric:
        yield Inconclusive.PRESET_IN_OTHER_FORM()
    has_finite = any(row.metrics.finite_count for row in results.deciding_rows)
    # A changed part is known to be right only by its numbers, so then the outputs must have some.
    if not has_finite or (changes and not results.coverage.has_finite_output):
        yield Inconclusive.NOTHING_FINITE(source=job.source.model.name)
    yield from _idle_outputs(job, results)
    yield from idle_tasks(job, results)
    yield from _hidden_errors(job, results)
    sqnr = least_output_db(results.typical_rows)
    if not job.setup.has_own_limits and sqnr < POOR_INT8_DB and (part := saturating_part(job)):
        yield Inconclusive.SATURATION(part=part.file, sqnr=sqnr)
    for name, rows in () if job.setup.has_given_inputs else checked_only_by_top1(job, results).items():
        if (picked := only_class(rows)) is not None:
            count = counted(sum(row.metrics.top1_rows for row in rows), "row")
            yield Inconclusive.ONE_CLASS(tensor=name, picked=picked, rows=count)


def idle_tasks(job: Job, results: RunResults) -> Iterator[Message]:
    """Name the tasks that decide the verdict, and that the samples gave nothing to decide on."""
    for metric in (each for each in results.agreements if each.limit is not None and not each.is_top1_limit):
        if cause := metric.lack_of_evidence(has_real_inputs=job.setup.has_given_inputs):
            yield Inconclusive.IDLE_TASK(kind=metric.task.kind, cause=cause)


def idle_loop(job: Job, results: RunResults) -> Iterator[Message]:
    """Say why a loop may not have advanced as an application's would."""
    if (loop := job.setup.loop) is None:
        return

    def facts(names: Collection[str]) -> dict[str, object]:
        flag = command_line("--value", f"{next(iter(names))}=past")
        return {"listed": quoted(names, 3), "names": list(names), "flag": flag}

    if results.unknown_inputs:
        yield Inconclusive.UNKNOWN_INTEGER(**facts(results.unknown_inputs))
    elif results.uses_state is False:
        integers = [name for name, spec in job.source.inputs.items() if is_integer(spec.dtype)]
        suspects = [name for name in integers if name not in (*loop.required_inputs, *loop.carried.values())]
        remedy = Inconclusive.CHECK_INPUTS(**facts(suspects)) if suspects else Inconclusive.CHECK_PAIRS()
        yield Inconclusive.STATE_UNUSED(listed=quoted(loop.carried.values(), 2), remedy=remedy)


def places_of(job: Job, results: RunResults) -> list[str]:
    """Name where the parts really ran, in the order of the chain."""
    return list(dict.fromkeys(_place_of(job, results, part) for part in job.parts))


def _place_of(job: Job, results: RunResults, part: Part) -> str:
    choice = job.choice(part)
    if part.file in results.recordings:
        return "a board"
    if choice.python and choice.name == ONNXRUNTIME and choice.provider is None:
        return "another Python's CPU"
    if choice.name != job.setup.backends.baseline.name:
        return choice.name if choice.provider is None else f"{choice.name}'s {choice.provider}"
    return _CPU if choice.provider is None or part.file in results.left_to_the_cpu else choice.provider


def checked_only_by_top1(job: Job, results: RunResults) -> dict[str, list[TensorResult]]:
    """Return the results of each output that differs from the source's, and has no limit but on top-1."""
    by_tensor: dict[str, list[TensorResult]] = {}
    for row in results.deciding_rows:
        if row.metrics.top1_rows and row.metrics.min_agreement is None:
            by_tensor.setdefault(row.tensor, []).append(row)

    def is_unchecked(rows: list[TensorResult]) -> bool:
        limits = job.setup.tolerances.of(rows[0].tensor, rows[0].part, rows[0].device)
        differs = any(row.metrics.status == "pass" and row.metrics.mismatches for row in rows)
        return differs and limits.min_top1 is not None and not (limits.has_metric or limits.has_value_limit)

    return {name: rows for name, rows in by_tensor.items() if is_unchecked(rows)}


def only_class(rows: list[TensorResult]) -> int | None:
    """Return the class that the source picks in every row of these results, if it picks no other."""
    classes = {row.metrics.top1_only for row in rows}
    return classes.pop() if len(classes) == 1 else None


def saturating_part(job: Job) -> Part | None:
    """Return a part whose uint8 x int8 products this CPU saturates, unless the source has such ones too."""
    quantized = (part for part in job.parts if not SATURATING_OPS.isdisjoint(part.graph.op_types))
    on_cpu = (part for part in quantized if quirks_of(job.choice(part)).may_saturate)
    at_risk = next((part for part in on_cpu if can_saturate(part.graph)), None)
    is_cause = at_risk and not can_saturate(job.source) and _backend_saturates(job, job.choice(at_risk))
    return at_risk if is_cause else None


def _backend_saturates(job: Job, choice: BackendChoice) -> bool:
    """Run the largest such product on a backend, and tell whether its sums come out wrong."""
    a, b = np.full((1, 16), 255, np.uint8), np.full((16, 16), 127, np.int8)
    probe = Graph(
        job.source.model.with_proto(parser.parse_model(_INTEGER_PRODUCT), "a probe of integer products")
    )
    found = Runner(probe, job.backends[choice]).run({"a": a, "b": b})["y"]
    return not np.array_equal(found, a.astype(np.int32) @ b)


def _idle_outputs(job: Job, results: RunResults) -> Iterator[Message]:
    """Name the outputs whose scores were lost, or too small to check, in every sample.

    Probes judge what feeds an idle output in a changed part. Nothing does that for a device.
    """
    is_on_cpu, kinds = places_of(job, results) == [_CPU], [UncheckedDifference.FLATTENED]
    kinds += [] if is_on_cpu else [UncheckedDifference.SATURATED]
    counts = Counter(row.tensor for row in results.excused(*kinds) if row.mode != ISOLATED)
    totals = Counter(row.tensor for row in results.deciding_rows) if counts else counts
    names = [name for name, count in counts.items() if count == totals[name]]
    names += [] if is_on_cpu else [name for name in _untested_on_devices(job, results) if name not in names]
    if names:
        yield Inconclusive.IDLE(listed=quoted(names), names=names)


def _untested_on_devices(job: Job, results: RunResults) -> list[str]:
    """Return the constant outputs, if all are; or on noise, those that alone show what a device computes.

    Sizes and masks are often constant whatever the inputs are, so there only floats made from data count.
    """
    source, constant = job.source, results.coverage.constant_outputs
    if len(constant) == len(job.outputs):
        return constant
    if job.setup.has_given_inputs or not constant:
        return []
    shown = job.nodes_feeding_outputs(other_than=constant)
    on_devices = (part for part in job.parts if _place_of(job, results, part) != _CPU)
    made = {name for part in on_devices for name in part.graph.producer}

    def is_untested(name: str) -> bool:
        own = (index for index in source.ancestors([name]) if index not in shown)
        return (
            is_float(source.outputs.get(name, TensorSpec()).dtype)
            and not source.upstream_tensors(name, values_only=True).isdisjoint(source.inputs)
            and any(
                source.op_types[at] not in EXACT_OPS and made.intersection(source.writes[at]) for at in own
            )
        )

    return list(filter(is_untested, constant))


def _hidden_errors(job: Job, results: RunResults) -> Iterator[Message]:
    """Name a boundary that is outside the limits, where the outputs' passing says little about it."""
    for row in results.excused(*UncheckedDifference) if results.unfollowed else ():
        if row.tensor in results.unfollowed:
            yield Inconclusive.NOT_FOLLOWED(tensor=row.tensor)
    source, idle = job.source, results.coverage.idle_outputs
    active = job.nodes_feeding_outputs(other_than=idle) if idle else None
    for row in results.excused(UncheckedDifference.LEFT_TO_OUTPUTS):
        sqnr = row.metrics.unchecked.facts["sqnr"] if row.metrics.unchecked else math.inf
        is_gross = row.mode != CHAINED and sqnr < GROSS_ERROR_DB and not job.setup.has_given_inputs
        if is_gross or (active is not None and source.producer.get(row.tensor) not in active):
            yield Inconclusive.HIDDEN_ERROR(tensor=row.tensor, sqnr=sqnr)


def _parts_left_to_the_cpu(job: Job, results: RunResults) -> Iterator[Message]:
    """Name the parts of which their provider took no node.

    A provider that is set for every device has nothing to show of the parts that were made for the CPU,
    as long as it took some other.
    """
    meant = [
        part for part in job.parts if (choice := job.choice(part)).provider or choice.name != ONNXRUNTIME
    ]
    on_devices = [
        part for part in meant if part.device != FALLBACK_DEVICE or part.device in job.setup.backends.choices
    ]
    left = [part for part in on_devices if part.file in results.left_to_the_cpu]
    if all(part.file in results.left_to_the_cpu for part in meant):
        left = meant
    if left:
        files = [part.file for part in left]
        provider = job.choice(left[0]).label
        yield Inconclusive.NOT_ON_DEVICE(provider=provider, listed=quoted(files), parts=files)
    notes = (note.facts.get("note", note) for note in results.diagnostics.notes)
    if BackendNote.FALLBACKS_UNKNOWN() in notes and least_output_db(results.rows) >= PROBE_SAME_DB:
        yield Inconclusive.PLACEMENT_UNKNOWN()


def _missing_recordings(job: Job, results: RunResults) -> Iterator[Message]:
    """Name the samples that a board did not record, of each part that it was to run.

    Those are the parts of every device for which it recorded something, and the CPU's that it began on.
    """
    if not job.setup.recorded:
        return
    recordings = results.recordings
    begun = [part for part in job.parts if part.file in recordings]
    devices = {part.device for part in begun or job.parts} - {FALLBACK_DEVICE}
    expected = [part for part in job.parts if part.file in recordings or part.device in devices]
    for part in expected or job.parts:
        loops = enumerate(job.setup.recorded[: results.samples])
        folders = ((folder, number, step) for number, loop in loops for step, folder in enumerate(loop))
        recorded = recordings.get(part.file, ())
        if gaps := [folder.name for folder, number, step in folders if (number, step) not in recorded]:
            yield Inconclusive.NOT_RECORDED(part=part.file, listed=quoted(gaps), folders=gaps)
