"""What the user should know beside the verdict."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator

import numpy as np
from onnx import NodeProto, parser

from onnx_seam.backends.base import BackendChoice
from onnx_seam.backends.registry import quirks_of
from onnx_seam.backends.runner import Runner
from onnx_seam.chain.manifest import FALLBACK_DEVICE
from onnx_seam.chain.parts import Part
from onnx_seam.compare.results import CHAINED, RECORDED, TensorResult, worst_rows
from onnx_seam.compare.thresholds import (
    NOISE_FLOOR_MARGIN,
    POOR_INT8_DB,
    TOP1_ALONE_DB,
    UNEXPLAINED_BY_LAYERS_DB,
)
from onnx_seam.graph.index import Graph
from onnx_seam.graph.protos import attribute
from onnx_seam.graph.quantization import quant_operands
from onnx_seam.util.messages import counted, quoted
from verifier.job.job import Job
from verifier.results import Layers
from verifier.verdict.tally import Tally

_MOST_NAMED = 3
_SAFE_WEIGHT = 64  # 2 x 255 x 64 still fits 16 bits
_PRODUCTS = frozenset(
    "MatMulInteger MatMulIntegerToFloat DynamicQuantizeMatMul QLinearMatMul QGemm QLinearConv QAttention "
    "DynamicQuantizeLSTM".split()
)  # ConvInteger has an exact kernel
_PROBE = """<ir_version: 8, opset_import: ["": 13]>
    probe (uint8[1,16] a, int8[16,16] b) => (int32[1,16] y) { y = MatMulInteger(a, b) }"""


def run_warnings(job: Job, tally: Tally, verdict: str) -> Iterator[str]:
    tolerances = job.setup.tolerances
    if tally.overflow:
        yield f"in {tally.overflow.part}, {tally.overflow.reason}"
    yield from tally.diagnostics.warnings
    yield from unseen_on_the_board(job, tally)
    yield from _coverage_warnings(job)
    yield from _noise_warnings(tally.failing_rows)
    yield from saturation_warnings(job, tally, verdict)
    compared = [(name, part.file, part.device) for part in job.parts for name in part.outputs]
    yield from (f"{where} matches no compared tensor" for where in tolerances.idle_rules(compared))
    if verdict != "fail":
        yield from unseen_by_limits(job, tally)
        yield from tally.evidence.warnings()
    if tolerances.general.min_top1 is not None and not any(row.metrics.top1_rows for row in tally.rows):
        yield "--min-top1 applies to no output: none holds float scores along its last axis"


def unexplained_by_layers(layers: Layers, tally: Tally) -> Iterator[str]:
    """The curve starts from all the layers, each run alone. That should be as bad as the chain is."""
    worst: dict[int, float] = {}
    for row in tally.usual_rows:
        if row.mode == CHAINED and row.role == "output" and row.metrics.sqnr_db is not None:
            worst[row.sample] = min(row.metrics.sqnr_db, worst.get(row.sample, math.inf))
    if (
        layers.curve
        and layers.curve[0].sqnr_db > max(worst.values(), default=math.inf) + UNEXPLAINED_BY_LAYERS_DB
    ):
        yield (
            "run one at a time, the layers show little of the outputs' error, so their ranking says little; "
            "the error may come from how the backend fuses them, or build up over a loop's steps"
        )


def _coverage_warnings(job: Job) -> Iterator[str]:
    """A boundary inside a recorded rewrite, such as one shard's result, is meant to have no counterpart."""
    foreign = [
        name
        for part in job.parts
        for name in part.outputs
        if not job.source.has_tensor(name) and name not in job.setup.rewritten
    ]
    if foreign:
        yield f"the source has no tensor named {quoted(foreign)}, so only what is made from that was compared"


def _noise_warnings(failing: Iterable[TensorResult]) -> Iterator[str]:
    are_noise = {
        bool(row.noise_floor and (row.metrics.max_abs_error or 0) <= NOISE_FLOOR_MARGIN * row.noise_floor)
        for row in failing
        if row.mode == CHAINED
    }
    if are_noise == {True}:
        yield (
            f"every failing error is within {NOISE_FLOOR_MARGIN} times the "
            "unsplit source's own on the same backend, "
            "so the backend or its optimisation is the likelier cause than the split"
        )


def unseen_by_limits(job: Job, tally: Tally) -> Iterator[str]:
    rows = worst_rows(
        row for row in tally.deciding_rows if row.metrics.status == "pass" and row.metrics.unchecked
    )
    unchecked: dict[str, TensorResult] = {}
    for row in sorted(rows, key=lambda row: row.role != "output"):
        unchecked.setdefault(row.tensor, row)
    for row in list(unchecked.values())[:_MOST_NAMED]:
        yield f"{row.tensor!r} passes, but {row.metrics.unchecked}"
    if others := list(unchecked)[_MOST_NAMED:]:
        yield f"the limits see as little of {quoted(others)}"
    yield from _top1_warnings(
        job, [row for row in tally.deciding_rows if row.metrics.top1_rows], set(unchecked)
    )


def _top1_warnings(job: Job, ranked: list[TensorResult], told: set[str]) -> Iterator[str]:
    by_tensor: dict[str, list[TensorResult]] = {}
    for row in ranked:
        by_tensor.setdefault(row.tensor, []).append(row)
    for name, every in by_tensor.items():
        rows = [row for row in every if row.metrics.status == "pass" and row.metrics.mismatches]
        limits = job.setup.tolerances.of(name, every[0].part, every[0].device)
        if not rows or limits.min_top1 is None or limits.has_metric or limits.has_value_limit:
            continue
        picks = {row.metrics.top1_only for row in every}
        sqnr = min(row.metrics.least_sqnr_db for row in rows)
        if len(picks) == 1 and None not in picks:
            count = counted(sum(row.metrics.top1_rows for row in every), "row")
            yield (
                f"in {name!r} the source picks class {picks.pop()} in all of {count}, "
                "so --min-top1 proves little; give varied data with --inputs, or add --min-sqnr"
            )
        elif len(by_tensor) > 1 and sqnr < TOP1_ALONE_DB and name not in told:
            yield (
                f"--min-top1 sees only which value of {name!r} is the largest, "
                f"and its SQNR is {sqnr:.3g} dB; if it does not hold scores, add --min-sqnr"
            )


def unseen_on_the_board(job: Job, tally: Tally) -> Iterator[str]:
    if not job.setup.recorded:
        return
    recorded = tally.recorded_samples()
    devices = {part.device for part in job.parts if part.file in recorded} - {FALLBACK_DEVICE}
    have = {(row.part, row.sample) for row in tally.rows if row.mode == RECORDED}
    for part in job.parts:
        if recorded[part.file] < tally.samples and (recorded[part.file] or part.device in devices):
            gaps = [
                folder.name for at, folder in enumerate(job.setup.recorded) if (part.file, at) not in have
            ]
            gaps = gaps[: tally.samples - recorded[part.file]]
            yield f"{part.file} has no recording in {quoted(gaps)}, so there it was run here instead"
    inexact = (row for row in tally.rows if row.mode == RECORDED and row.metrics.status == "pass")
    if inner := list(dict.fromkeys(row.tensor for row in inexact if row.role != "output")):
        yield (
            f"the board's errors in {quoted(inner)} were judged part by part, and not end to end: "
            "later parts ran on the source's values"
        )


def saturation_warnings(job: Job, tally: Tally, verdict: str) -> Iterator[str]:
    """A source that has such products too is as wrong as its parts, so they do not explain a difference."""
    quantized = [part for part in job.parts if not _PRODUCTS.isdisjoint(part.graph.op_types)]
    if not quantized or (verdict != "fail" and not _has_a_poor_tensor(tally)):
        return
    exposed = next((part for part in quantized if _is_at_risk(part, job.choice(part))), None)
    if exposed and not _can_saturate(job.source) and _saturates(job, job.choice(exposed)):
        yield (
            f"{exposed.file} multiplies uint8 values by int8 weights, and this CPU can saturate such sums, "
            "which may be some of the error, and more of it on real data; "
            "quantise with reduce_range=True, or verify on the CPU that you deploy to"
        )


def _has_a_poor_tensor(tally: Tally) -> bool:
    sqnrs = (row.metrics.sqnr_db for row in tally.deciding_rows)
    return any(sqnr is not None and sqnr < POOR_INT8_DB for sqnr in sqnrs)


def _is_at_risk(part: Part, choice: BackendChoice) -> bool:
    return quirks_of(choice).may_saturate and _can_saturate(part.graph)


def _can_saturate(graph: Graph) -> bool:
    products = (node for node in graph.nodes if node.op_type in _PRODUCTS)
    return any(_reads_uint8(graph, node) and _has_wide_int8_weight(graph, node) for node in products)


def _reads_uint8(graph: Graph, node: NodeProto) -> bool:
    """A zero point that is computed, or left out, is uint8."""
    operands = quant_operands(graph, node.input[0]) if node.input else None
    zero = graph.array(operands.zero) if operands and operands.zero else None
    return zero is None or zero.dtype == np.uint8


def _has_wide_int8_weight(graph: Graph, node: NodeProto) -> bool:
    """Scales, zero points and biases have at most one axis. A depthwise convolution has an exact kernel."""
    is_grouped = attribute(node, "group", 1) > 1
    return any(
        weight is not None
        and weight.dtype == np.int8
        and weight.ndim > 1
        and not (is_grouped and weight.shape[1] == 1)
        and (weight.max(initial=0) > _SAFE_WEIGHT or weight.min(initial=0) < -_SAFE_WEIGHT)
        for weight in map(graph.array, filter(None, node.input[1:]))
    )


def _saturates(job: Job, choice: BackendChoice) -> bool:
    a, b = np.full((1, 16), 255, np.uint8), np.full((16, 16), 127, np.int8)
    probe = Graph(job.source.model.with_proto(parser.parse_model(_PROBE), "a probe of integer products"))
    found = Runner(probe, job.backends[choice]).run({"a": a, "b": b})["y"]
    return not np.array_equal(found, a.astype(np.int32) @ b)
