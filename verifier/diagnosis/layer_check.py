"""Judge one changed layer on a sample's own values, by what its precision can explain."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from functools import cached_property
from typing import NamedTuple

import numpy as np
from onnx import NodeProto

from onnx_seam.chain.parts import Part
from onnx_seam.compare.comparator import TensorComparator
from onnx_seam.compare.numerics import cosine, dot, to_float64
from onnx_seam.compare.thresholds import (
    CLIPPED_LAYER_DB,
    FLOAT_OVER_PRESET_DB,
    GROSS_ERROR_DB,
    NOTABLY_CLIPPED,
    PROBE_FLOAT_DB,
    PROBE_HALF_DB,
    PROBE_SAME_DB,
    RETRAINED_DB,
    ROUNDED_STEPS,
    SLIGHT_CHANGE_DB,
    UNDOING_COSINE,
    UNPREDICTED_LAYER_DB,
    UNRELATED_DB,
    WRONG_CHANNEL_RATIO,
    WRONG_ROW_SHARE,
)
from onnx_seam.compare.tolerances import Limits
from onnx_seam.graph import protos
from onnx_seam.graph.index import Graph
from onnx_seam.graph.ops import CONVERTERS, DATA_MOVEMENT, PRODUCTS
from onnx_seam.graph.quantization import DYNAMIC_QUANTIZE, float_op
from onnx_seam.graph.tensors import Value, dtype_of, is_float
from onnx_seam.sensitivity.layer_runner import LayerRunner
from onnx_seam.sensitivity.layers import Layer
from onnx_seam.util.errors import RunError
from onnx_seam.util.messages import Kind
from verifier.diagnosis.rounding import Residual, RoundingCheck, is_an_offset, with_masking_filler_restored
from verifier.diagnosis.weights import WeightError, weight_error
from verifier.job.job import Job

_CLEARLY_LESS = 4  # by this factor, one error's power is under another's by more than chance
_SMALL_CONSTANT = 8  # elements; one this small is a parameter of its op, and not a weight
# Two polynomials that agree on a sample agree everywhere, and a sample has values on both sides of a Relu.
_SHOWN_BY_A_SAMPLE = (
    PRODUCTS | DATA_MOVEMENT | {"ConvTranspose", "Add", "Sub", "Mul", "Relu", DYNAMIC_QUANTIZE}
)


class SampleError(Kind):
    """How a layer differs on a sample's own values."""

    LOW_SQNR = "its SQNR is {sqnr:.3g} dB"
    NOT_ROUNDING = "its SQNR is {sqnr:.3g} dB, and rounding does not explain that"
    CLIPPED = "its SQNR is {sqnr:.3g} dB, and one of its quantisers clips {share:.0%} of the values"
    COSTLY_CLIPPING = "its SQNR is {sqnr:.3g} dB, and that alone leaves an output {effect:.3g} dB"
    COSTLY_BIAS = "its bias is not the source's, and that alone leaves an output {sqnr:.3g} dB"
    WRONG_CHANNEL = "some of its channels are off by far more than rounding"
    MISROUNDED = "its weight {weight!r} is off by {steps:.2g} steps, and not as rounding would leave it"
    SHIFTED = (
        "its weight {weight!r} is off mostly one way or in few places, and not as rounding would leave it"
    )
    WRONG_WEIGHT = "at {position} on axis {axis}, its weight {weight!r} is not the source's, rounded"


class Mismatch(NamedTuple):
    """How a layer differs, and whether that shows it to be wrong."""

    reason: str
    is_certain: bool = True
    is_rounding: bool = False  # it is very noisy, but has only been rounded and clipped


def limits_for_a_layer(limits: Limits) -> Limits:
    """Turn a run's limits into ones for an inner layer, which an output's units or top-1 say little about."""
    if limits.min_sqnr is not None or limits.min_cosine is not None:
        return Limits(min_sqnr=limits.min_sqnr, min_cosine=limits.min_cosine)
    return Limits(min_sqnr=GROSS_ERROR_DB) if limits.given() else Limits(min_sqnr=PROBE_FLOAT_DB)


class LayerCheck:
    """Tells whether one changed layer is right, wrong or in doubt on the sample that it was paired on."""

    def __init__(self, job: Job, part: Part, runner: LayerRunner, layer: Layer) -> None:
        self._job, self._part, self._runner, self._layer = job, part, runner, layer
        self._is_float = not (layer.is_quantized or layer.half_dtype)
        limits = limits_for_a_layer(job.limits(layer.tensor, part))
        # A preset allows for the rounding of other layers, and this one has none to hide behind.
        is_loose = not job.setup.has_own_limits and (limits.min_sqnr or 0) < PROBE_FLOAT_DB
        self._is_held_to_float = self._is_float and is_loose
        if self._is_held_to_float:
            limits = Limits(min_sqnr=max(PROBE_FLOAT_DB, (limits.min_sqnr or 0) + FLOAT_OVER_PRESET_DB))
        self.limits, self.least_db = limits, limits.min_sqnr
        if not self._is_float:
            self.least_db = GROSS_ERROR_DB if layer.is_quantized else PROBE_HALF_DB

    @property
    def has_same_ops(self) -> bool:
        """Whether only its weights or its precision have changed."""
        in_source, in_part = (_signature(graph, nodes) for graph, nodes in self._sides)
        return in_source == in_part and set(self._layer.part_inputs.values()) == set(
            self._layer.source_inputs
        )

    @property
    def has_same_nonlinear_ops(self) -> bool:
        """Whether any change of its ops is one that shows on nearly all values, and so on the sample's."""
        in_source, in_part = (
            _signature(
                graph, [at for at in nodes if float_op(graph.nodes[at].op_type) not in _SHOWN_BY_A_SAMPLE]
            )
            for graph, nodes in self._sides
        )
        return in_source == in_part

    @property
    def _sides(self) -> tuple[tuple[Graph, list[int]], ...]:
        return (self._job.source, self._layer.source_nodes), (self._part.graph, self._layer.part_nodes)

    def mismatch_on_the_sample(self) -> Mismatch | None:
        """Say how the layer is off in its weight, or on the sample's values, if its precision is no excuse.

        Raises RunError if it will not run alone. The part ran as a whole, so that is no fault of the layer's.
        """
        layer, own_db = self._layer, self._layer.own_error.db
        if layer.failure is not None:
            raise RunError(layer.failure)
        if (weight := self._weight_error) and weight.share > WRONG_ROW_SHARE:
            return Mismatch(
                SampleError.WRONG_WEIGHT(weight=weight.weight, axis=weight.axis, position=weight.position)
            )
        if own_db >= PROBE_SAME_DB:
            return None
        missed = self.missed_limit()
        # Its inputs or its weight may have been rounded, or a mask's filler made smaller.
        if missed and not layer.is_quantized and self._residual:
            missed = None if self._residual.sqnr_db >= (self.least_db or math.inf) else missed
        if missed and (own_db == -math.inf or not layer.is_quantized):
            is_beside_int8 = self._is_held_to_float and self.least_db == PROBE_FLOAT_DB
            may_be_retrained = is_beside_int8 and self.has_same_ops and own_db >= RETRAINED_DB
            return Mismatch(missed, is_certain=not may_be_retrained)
        residual = self._residual
        if residual is None:
            is_in_doubt = layer.is_quantized and (missed or own_db < UNPREDICTED_LAYER_DB)
            is_in_doubt = is_in_doubt and (missed or is_float(dtype_of(layer.source_value)))
            return Mismatch(SampleError.LOW_SQNR(sqnr=own_db), own_db < UNRELATED_DB) if is_in_doubt else None
        if residual.sqnr_db < RETRAINED_DB and residual.ratio > 1 and not self._is_float:
            return Mismatch(SampleError.NOT_ROUNDING(sqnr=own_db))
        is_allowed = self._is_float and self._job.setup.has_own_limits and residual.ratio > 1
        if residual.channel_ratio > WRONG_CHANNEL_RATIO and not is_allowed:
            return Mismatch(SampleError.WRONG_CHANNEL())
        if weight and weight.is_misrounded:
            kind = SampleError.MISROUNDED if weight.steps else SampleError.SHIFTED
            return Mismatch(kind(weight=weight.weight, steps=weight.steps), is_certain=False)
        if residual.worst_ratio > 1 and not self._is_float:
            return Mismatch(SampleError.NOT_ROUNDING(sqnr=own_db), is_certain=self._has_another_activation)
        if residual.ratio * _CLEARLY_LESS > 1 and layer.is_quantized and self._has_gained_nonlinear_ops:
            return Mismatch(SampleError.NOT_ROUNDING(sqnr=own_db), is_certain=False)
        if (
            self.is_too_noisy_for_preset
            and (clipped := self._runner.pairing.clipped_share(layer) or 0) >= NOTABLY_CLIPPED
        ):
            missed = missed or SampleError.CLIPPED(sqnr=own_db, share=clipped)
        return Mismatch(missed, is_certain=False, is_rounding=True) if missed else None

    @property
    def is_too_noisy_for_preset(self) -> bool:
        """Whether it is quantised, and loses so much that a preset cannot vouch for any clipping in it."""
        layer = self._layer
        is_noisy = layer.is_quantized and layer.own_error.db < CLIPPED_LAYER_DB
        return is_noisy and not self._job.setup.has_own_limits

    @cached_property
    def _computing_ops(self) -> list[set[str]]:
        """The source's ops and the part's, as they would be in floats."""
        return [
            {float_op(graph.nodes[at].op_type) for at in nodes if at not in graph.constant} - CONVERTERS
            for graph, nodes in self._sides
        ]

    @property
    def _has_another_activation(self) -> bool:
        """Whether one op without weights has become another, which no retraining does."""
        in_source, in_part = self._computing_ops
        return bool(in_part - in_source and in_source - in_part) and not self.has_large_weight

    @property
    def _has_gained_nonlinear_ops(self) -> bool:
        """Whether it has ops that no quantiser adds, for which the margin of clever rounding is not meant."""
        in_source, in_part = self._computing_ops
        return in_source <= in_part and bool(in_part - in_source - _SHOWN_BY_A_SAMPLE)

    def undoes(self, tensors: Collection[str], *, is_in_doubt: bool) -> bool:
        """Tell whether the layer makes up for changes to these earlier tensors, as after equalisation.

        It must then be right when it is run together with their layers, and not when it is run alone.
        """
        weight = self._weight_error
        is_changed = is_in_doubt or bool(weight and (weight.share or weight.steps > ROUNDED_STEPS / 2))
        if not (is_changed or (self._residual and self._residual.worst_ratio > 1 / _CLEARLY_LESS)):
            return False
        joint = self._residual_with(tensors)
        if joint is None or joint.worst_ratio > 1 or not self._opposes_earlier_errors(joint):
            return False
        return is_changed or joint.worst_ratio * _CLEARLY_LESS < getattr(self._residual, "worst_ratio", 0)

    def _opposes_earlier_errors(self, joint: Residual) -> bool:
        """Tell whether its own error takes back what reaches it. Many layers' rounding could hide a fault."""
        own = self.rounding_from(self._layer.part_inputs, restores_weight=False).residual()
        if own is None:
            return True
        added, reaching = own.error.ravel(), (joint.error - own.error).ravel()
        return cosine(dot(added, reaching), dot(added, added), dot(reaching, reaching)) <= -UNDOING_COSINE

    def corrects_earlier_errors(self) -> bool:
        """Tell whether a slight change is a corrected bias, and no error in its own right.

        It is then within the rounding of this layer and those just before, or it takes the chain nearer to
        the source.
        """
        layer, own, weight = self._layer, self._residual, self._weight_error
        if own is None or not (self.has_same_ops or layer.is_quantized):
            return False
        if (weight and weight.is_misrounded) or not is_an_offset(own.error):
            return False
        joint = self._residual_with(layer.source_inputs)
        if joint is not None and joint.worst_ratio <= 1 and joint.has_rounding:
            return True
        return self._is_an_improvement(own)

    def slight_change(self) -> Value:
        """Return the source's result with only what rounding leaves unexplained, if that is a mere offset.

        However small, it may matter to the outputs. It is None if it corrects the chain's errors.
        """
        is_restored = self._layer.is_quantized and self._weight_error and self._weight_error.unrounded
        own = self._residual if is_restored else None
        if own is None or own.sqnr_db >= SLIGHT_CHANGE_DB or not is_an_offset(own.error):
            return None
        ref = self._runner.source[self._layer.tensor]
        return None if self._is_an_improvement(own) else np.asarray(ref + own.error, ref.dtype)

    def _is_an_improvement(self, own: Residual) -> bool:
        """Tell whether the result is nearer to the source's for what rounding leaves unexplained.

        A bias may correct the layer's own rounding, which shows when it runs alone, or the chain's.
        """
        layer = self._layer

        def is_nearer(result: Value) -> bool:
            if np.shape(result) != own.error.shape:
                return False
            with np.errstate(all="ignore"):
                total = to_float64(result) - layer.source_value
                changed = (total != 0) & (own.error != 0)  # elsewhere a Relu has dropped both
                after, before = total[changed], (total - own.error)[changed]
            return dot(after, after) < dot(before, before)

        return is_nearer(layer.part_value) or is_nearer(self._runner.chained_value(layer))

    @cached_property
    def _weight_error(self) -> WeightError | None:
        return weight_error(self._job.source, self._part.graph, self._layer)

    @cached_property
    def _residual(self) -> Residual | None:
        """What rounding leaves unexplained. A float layer has none, and only its weight hides a channel."""
        is_plain = (
            self._is_float and not self.has_large_weight and self._layer.own_error.db >= (self.least_db or 0)
        )
        return None if is_plain else self.rounding_from(self._layer.part_inputs).residual()

    def rounding_from(self, starts: Mapping[str, str], *, restores_weight: bool = True) -> RoundingCheck:
        """Return the check of the part's nodes from these tensors to the layer's result.

        A weight that has only been rounded is put back, so that no other change can hide behind it.
        """
        restores = restores_weight and (self._is_held_to_float or self._layer.is_quantized)
        weights = self._weight_error.unrounded if restores and self._weight_error else {}
        backend = self._job.backends[self._job.setup.backends.baseline]
        return RoundingCheck(self._runner.pairing, backend, self._layer, starts, weights)

    def _residual_with(self, tensors: Collection[str]) -> Residual | None:
        """Measure the layer together with those that make these tensors of the source, and all between."""
        source, tensor = self._job.source, self._layer.tensor
        made = (name for name in tensors if name in source.producer)
        inside = source.downstream_tensors(made, source.ancestors([tensor])) | {tensor}
        pairs, inputs = self._runner.pairing.pairs, self._part.inputs
        starts = {own: name for own, name in pairs.items() if name not in inside or own in inputs}
        return self.rounding_from(starts, restores_weight=False).residual()

    def missed_limit(self) -> str | None:
        """Say how the layer's result misses the least that is asked of its precision, if it does."""
        layer, least, own_db = self._layer, self.least_db, self._layer.own_error.db
        if least is not None and own_db >= least:
            return None
        source = self._runner.source
        comparator = TensorComparator.over(source)
        limits = self.limits if least is None else Limits(min_sqnr=least)
        got = with_masking_filler_restored(layer.part_value, layer.source_value)
        metrics = comparator.measure(layer.tensor, got, layer.source_value, limits)
        if metrics.status != "fail":
            return None
        return (
            metrics.explanation
            if own_db == -math.inf or metrics.min_group_sqnr_db == math.inf
            else SampleError.LOW_SQNR(sqnr=metrics.min_group_sqnr_db)
        )

    @cached_property
    def has_large_weight(self) -> bool:
        graph = self._part.graph
        weights = (graph.stored_weight(name) for at in self._layer.part_nodes for name in graph.reads[at])
        return any(math.prod(getattr(weight, "dims", ())) > _SMALL_CONSTANT for weight in weights)


def _signature(graph: Graph, nodes: list[int]) -> list[object]:
    """List some nodes' ops, attributes and small constants: all but their weights and their precision.

    A custom op, or one with a body, equals nothing else.
    """

    def operand(name: str) -> object:
        value = graph.array(name) if name else None
        if value is None or value.size > _SMALL_CONSTANT or value.dtype == object:
            return bool(name), value is None
        return [
            to_half_digits(item) if is_float(dtype_of(value)) else item for item in value.ravel().tolist()
        ]

    def entry(node: NodeProto) -> object:
        if protos.domain_of(node) or next(protos.bodies(node), None) is not None:
            return object()
        attributes = sorted(item.SerializeToString() for item in node.attribute)
        return node.op_type, attributes, list(map(operand, node.input))

    computing = (graph.nodes[at] for at in nodes if at not in graph.constant)
    return [entry(node) for node in computing if node.op_type not in CONVERTERS or _casts_to_non_float(node)]


def to_half_digits(number: float) -> float:
    """Round to float16's digits, but not to its range."""
    fraction, exponent = math.frexp(number)
    return math.ldexp(float(np.float16(fraction)), exponent)


def _casts_to_non_float(node: NodeProto) -> bool:
    return node.op_type == "Cast" and not is_float(protos.attribute(node, "to", 0))
