"""The words that say why a layer, or a group of fused ones, is blamed."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from onnx_seam.backends.precision import Precision, precision_of
from onnx_seam.chain.manifest import RAISE_OPSET
from onnx_seam.chain.parts import Part
from onnx_seam.compare.metrics import TensorMetrics, Violation
from onnx_seam.compare.thresholds import NOTABLY_CLIPPED
from onnx_seam.compare.tolerances import Limits
from onnx_seam.graph.tensors import FLOAT16_MAX, dtype_name, dtype_of, float_limits, is_float
from onnx_seam.sensitivity.fusion import LayerGroup
from onnx_seam.sensitivity.layers import Layer
from onnx_seam.sensitivity.pairing import Pairing
from onnx_seam.util.messages import counted, quoted
from verifier.job.job import Job


def layer_reason(
    layer: Layer, metrics: TensorMetrics | None, limits: Limits, missed_rate: str | None, *, is_output: bool
) -> str:
    """Say how a layer is off, and why that matters if it is within its own limits.

    One that will not run has no `metrics`.
    """
    if metrics is None:
        return f"it will not run: {layer.failure}"
    if layer.half_dtype and metrics.inf_count > metrics.ref_inf_count:
        peak = _peak(layer)
        overflows = f"it overflows {dtype_name(layer.half_dtype)}"
        if peak <= float(float_limits(layer.half_dtype).max):
            return f"{overflows} on the way to its result, on the source's own inputs"
        return f"{overflows}: on the source's own inputs, its values reach {peak:.3g}"
    off_by = f"on the source's own inputs, it is off by up to {metrics.max_abs_error or 0:.3g}"
    is_of_channels = metrics.sqnr_db is not None and metrics.min_group_sqnr_db < metrics.sqnr_db
    measured = "the SQNR of its small channels" if is_of_channels else "its SQNR"
    sqnr = f"on the source's own inputs, {measured} is {metrics.min_group_sqnr_db:.3g} dB"
    if missed_rate and not metrics.is_incomparable and (metrics.status != "fail" or not limits.given()):
        return f"{sqnr}, which changes what the model picks: {missed_rate}"
    if metrics.fails_only_by(Violation.VALUES):
        return f"{off_by}, at {metrics.mismatches:,} of {metrics.elements:,} places"
    if metrics.status == "fail":
        return f"on the source's own inputs, {metrics.explanation}"
    if is_output:
        error = sqnr if limits.has_metric else off_by
        return f"{error}: within tolerance alone, but not with the other errors"
    if limits.has_metric or limits.min_top1 is not None:
        return f"{sqnr}: within its own limits, but later tensors fail theirs"
    return f"{off_by}: within tolerance, but that grows later"


def fusion_reason(job: Job, part: Part, group: LayerGroup, metrics: TensorMetrics) -> str:
    """Name the nodes that a part's backend gets wrong only together, and say how far off they are."""
    source, nodes = job.source, [layer.main_node for layer in group.layers]
    names = ", ".join(f"{source.label(at)!r} ({source.nodes[at].op_type})" for at in nodes)
    error = (
        metrics.explanation if metrics.is_incomparable else f"the SQNR is {metrics.ranking_sqnr_db:.3g} dB"
    )
    return (
        f"{job.choice(part)} gets these {len(nodes)} nodes wrong only together, as in a faulty "
        f"fusion: {names}. On the source's own inputs, {error}"
    )


def spread_reason(layer_count: int, reason_of_costliest: str) -> str:
    return (
        f"the error is spread over {counted(layer_count, 'layer')}, and no one of them explains it. "
        f"This one costs the most: {reason_of_costliest}"
    )


def whole_part_reason(reason_of_part: str) -> str:
    return f"{reason_of_part}; none of its layers shows that when it runs alone"


def likely_causes(job: Job, part: Part, pairing: Pairing, layer: Layer) -> Iterator[str]:
    """Name values that do not fit, the rule that made the layer, and earlier parts that hold some."""
    if (clipped := pairing.clipped_share(layer) or 0) >= NOTABLY_CLIPPED:
        yield f"one of its quantisers clips {clipped:.0%} of the values"
    if masked := pairing.quantized_filler(layer):
        yield (
            f"its quantiser's range takes in the mask's filler of {masked!r}, which leaves no steps "
            "for the other values. Keep that tensor in float, or use a filler such as -100"
        )
    choice = job.choice(part)
    if precision_of(choice) is Precision.FLOAT16 and (peak := _peak(layer)) > FLOAT16_MAX:
        yield (
            f"its values reach {peak:.3g}, and {choice.provider} computes in float16, "
            "which ends at 65504. Given --min-sqnr, partition moves such nodes to the CPU"
        )
    rule = job.setup.rewritten.get(part.graph.label(part.graph.producer[layer.end.op_output]))
    if rule not in (None, RAISE_OPSET):
        yield f"{rule} rewrote it"
    if unpaired := _unpaired_inputs(job, part, pairing, layer):
        names = quoted((name for given in unpaired.values() for name in given), 2)
        yield f"the fault may lie in {quoted(unpaired)}, as nothing in the source is like {names}"


def _unpaired_inputs(job: Job, part: Part, pairing: Pairing, layer: Layer) -> dict[str, list[str]]:
    """Return, by the earlier part that makes them, the unpaired boundary tensors that lead into a layer.

    The nodes that make those are in no layer, so this one includes their error.
    """
    wanted = {name for at in layer.part_nodes for name in part.graph.reads[at] if name in part.inputs}
    wanted -= pairing.pairs.keys()
    unpaired: dict[str, list[str]] = {}
    for earlier in reversed(job.parts[: job.parts.index(part)]):
        if given := [name for name in earlier.outputs if name in wanted]:
            unpaired = {earlier.file: given} | unpaired
            reads = {name for at in earlier.graph.ancestors(given) for name in earlier.graph.reads[at]}
            wanted.update(name for name in reads & earlier.inputs.keys() if not job.source.has_tensor(name))
    return unpaired


def _peak(layer: Layer) -> float:
    """Return the largest finite magnitude in the source's result."""
    value = layer.source_value
    return float(np.abs(value[np.isfinite(value)]).max(initial=0)) if is_float(dtype_of(value)) else 0
