"""On x86 without VNNI, onnxruntime adds pairs of uint8 x int8 products in 16 bits, which can saturate."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from onnx import NodeProto, parser

from partitioner.model.graph import Graph
from partitioner.model.protos import attribute
from partitioner.model.quantisation import quantised_by
from partitioner.parts.part import Part
from partitioner.runtime.backend import BackendChoice
from partitioner.runtime.registry import habits_of
from partitioner.runtime.runner import Runner
from verifier.judging.tally import Tally
from verifier.running.job import Job

_POOR_DB = 20
_SAFE_WEIGHT = 64  # 2 x 255 x 64 still fits 16 bits
_PRODUCTS = frozenset(
    "MatMulInteger MatMulIntegerToFloat DynamicQuantizeMatMul QLinearMatMul QGemm QLinearConv QAttention "
    "DynamicQuantizeLSTM".split()
)  # ConvInteger has an exact kernel
_PROBE = """<ir_version: 8, opset_import: ["": 13]>
    probe (uint8[1,16] a, int8[16,16] b) => (int32[1,16] y) { y = MatMulInteger(a, b) }"""


def saturation_warnings(job: Job, tally: Tally, verdict: str) -> Iterator[str]:
    """A source that has such products too is as wrong as its parts, so they do not explain a difference."""
    quantised = [part for part in job.parts if not _PRODUCTS.isdisjoint(part.graph.op_types)]
    if not quantised or (verdict != "fail" and not _has_a_poor_tensor(tally)):
        return
    exposed = next((part for part in quantised if _is_at_risk(part, job.choice(part))), None)
    if exposed and not _can_saturate(job.source) and _saturates(job, job.choice(exposed)):
        yield (
            f"{exposed.file} multiplies uint8 values by int8 weights, and this CPU can saturate such sums, "
            "which may be some of the error, and more of it on real data; "
            "quantise with reduce_range=True, or verify on the CPU that you deploy to"
        )


def _has_a_poor_tensor(tally: Tally) -> bool:
    sqnrs = (row.metrics.sqnr_db for row in tally.deciding_rows)
    return any(sqnr is not None and sqnr < _POOR_DB for sqnr in sqnrs)


def _is_at_risk(part: Part, choice: BackendChoice) -> bool:
    return habits_of(choice).may_saturate and _can_saturate(part.graph)


def _can_saturate(graph: Graph) -> bool:
    products = (node for node in graph.nodes if node.op_type in _PRODUCTS)
    return any(_reads_uint8(graph, node) and _has_wide_int8_weight(graph, node) for node in products)


def _reads_uint8(graph: Graph, node: NodeProto) -> bool:
    """A zero point that is computed, or left out, is uint8."""
    operands = quantised_by(graph, node.input[0]) if node.input else None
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
