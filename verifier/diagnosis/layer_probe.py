"""Probe one changed layer: run it alone beside the source's, on values that no sample had."""

from __future__ import annotations

import contextlib
import itertools
import logging
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from onnx_seam.chain.parts import Part
from onnx_seam.chain.subgraphs import ActivationCache
from onnx_seam.compare.numerics import magnitude_of, power_of
from onnx_seam.compare.thresholds import (
    GROSS_ERROR_DB,
    MIN_FILLER,
    PROBE_FLOAT_DB,
    PROBE_HALF_DB,
    PROBE_HALF_PERTURBATION,
    PROBE_NEGLIGIBLE,
    PROBE_PERTURBATION,
    PROBE_SAME_DB,
    PROBE_STABLE_DB,
    PROBE_WORSE_DB,
    WRONG_CHANNEL_RATIO,
)
from onnx_seam.compare.tolerances import Limits
from onnx_seam.graph.index import Graph
from onnx_seam.graph.ops import SHAPE_OPS
from onnx_seam.graph.qdq import has_quantizer, quantizes_in_a_body
from onnx_seam.graph.tensors import Value, Values, dtype_of, is_float, is_integer
from onnx_seam.sensitivity.layer_runner import LayerRunner
from onnx_seam.sensitivity.layers import Layer
from onnx_seam.sensitivity.pairing import Pairing
from onnx_seam.util.errors import LoadError, RunError
from onnx_seam.util.messages import Message
from verifier.diagnosis.layer_check import LayerCheck, to_half_digits
from verifier.diagnosis.probe_inputs import (
    Condition,
    enlarged,
    is_strided,
    mask_inputs,
    probe_inputs,
    thresholds_of,
)
from verifier.diagnosis.rounding import Residual, RoundingCheck, perturbed, with_masking_filler_restored
from verifier.job.job import Job

logger = logging.getLogger(__name__)

_MAX_WIDENINGS = 8
# A rewrite may rely on the range of these, so a probe starts before them.
_BOUNDED = frozenset("Relu Sigmoid HardSigmoid Softmax Tanh Clip Abs Exp Sqrt Softplus Erf Sign".split())


@dataclass(frozen=True, kw_only=True)
class _SubgraphPair:
    """A subgraph of the source and one of the part, which make a layer's result from the same tensors."""

    pairing: Pairing
    layer: Layer
    source_nodes: list[int]
    part_nodes: list[int]
    inputs: dict[str, str]  # the part's, each with the source's name
    rounding: RoundingCheck | None  # if only the part quantises, and so is meant to clip other values

    @cached_property
    def is_half(self) -> bool:
        """Whether any of the part's nodes is in half precision, even one before the layer's own."""
        part = self.pairing.part
        names = (name for at in self.part_nodes for name in (*part.graph.reads[at], *part.graph.writes[at]))
        return bool(self.layer.half_dtype) or any(
            name in part.half_tensors and not part.graph.is_constant(name) for name in names
        )

    def run_source(self, values: Values) -> Value:
        source, name = self.pairing.source, self.layer.tensor
        return source.subgraphs.run(self.source_nodes, values, [name], source.seed)[name]

    def run_part(self, values: Values) -> Value:
        """Run the part's nodes. Both `values` and the result are as the source names and stores them."""
        pairing, name = self.pairing, self.layer.end.result
        feeds = pairing.feeds(list(self.inputs), values)
        made = pairing.part.run(self.part_nodes, feeds, [name], pairing.source.seed)[name]
        return pairing.decoded(name, made, dtype_of(self.layer.source_value))


class LayerProbe:
    """Looks for values on which one changed layer differs from the source's."""

    def __init__(self, job: Job, part: Part, runner: LayerRunner, layer: Layer, check: LayerCheck) -> None:
        self._job, self._part, self._runner, self._layer, self._check = job, part, runner, layer, check
        self.has_tried_enough = False  # of other values, for the kind of change that it has

    def _most_inputs_to_try(self) -> int | None:
        """Return how many other inputs the change calls for; None means all of them."""
        if not self._check.has_same_ops:
            return None
        # Only a large weight can still hide a change, in a channel that the sample left idle.
        if not self._check.has_large_weight:
            return 0
        return 1 if self._layer.own_error.db < PROBE_SAME_DB else None

    def first_differing_input(self) -> Message | None:
        """Try other inputs, and describe the first on which the two sides differ.

        If none does, but the part failed on one or the source on all, raise that error.
        """
        if self._layer.is_quantized and self._check.has_same_nonlinear_ops:
            return None
        most = self._most_inputs_to_try()
        self.has_tried_enough = most == 0
        if most == 0:
            return None
        pair = self._subgraph_pair
        if pair is None:
            logger.info(
                "The two sides of %r share no inputs, so only the sample probes it", self._layer.tensor
            )
            return None
        source_errors, part_errors, has_source_run, has_had_numbers = [], [], False, False
        for condition, values in itertools.islice(self._other_inputs(pair), most):
            try:
                ref, has_source_run = pair.run_source(values), True
            except (LoadError, RunError) as error:  # it may well not be made for such values
                source_errors.append(error.cause)
                continue
            has_had_numbers |= not (is_float(dtype_of(ref)) and np.isnan(ref).any())
            try:
                if self._differs(pair, values, ref):
                    return condition
            except (LoadError, RunError) as error:
                part_errors.append(error.cause)
        if causes := part_errors if has_source_run else source_errors:
            raise RunError(causes[0])
        if self._quantizes_in_a_body:
            raise RunError("the quantised layers inside a body cannot be checked one by one")
        self.has_tried_enough = pair.rounding is None and has_had_numbers
        return None

    def differs_at_other_sizes(self, edge_cases: Iterable[ActivationCache]) -> bool:
        """Try changed ops on the edge cases, whose limits are loose, and at a large size if they read it.

        Unlike `first_differing_input`, it is also for a quantised layer that reads sizes, and a side that
        will not run leaves nothing unprobed.
        """
        check, source = self._check, self._runner.source
        reads_sizes = any(self._part.graph.op_types[at] in SHAPE_OPS for at in self._layer.part_nodes)
        if check.has_same_ops or (check.has_same_nonlinear_ops and not reads_sizes):
            return False
        if (pair := self._subgraph_pair) is None:
            return False
        names = list(pair.inputs.values())
        trials: list[Callable[[], Values]] = [partial(each.get, names) for each in edge_cases]
        if reads_sizes and self._has_open_sizes and is_float(dtype_of(self._layer.source_value)):
            shapes = {name: source.subgraphs.types[name].shape for name in names}
            trials.append(lambda: enlarged(source.get(names), shapes))
        for trial in trials:
            with contextlib.suppress(LoadError, RunError):  # neither side need be made for such sizes
                if self._differs(pair, values := trial(), pair.run_source(values)):
                    return True
        return False

    @property
    def _has_open_sizes(self) -> bool:
        sizes = (size for spec in self._job.setup.specs.values() for size in (spec.shape or ())[1:])
        return any(not isinstance(size, int) for size in sizes)

    @cached_property
    def _subgraph_pair(self) -> _SubgraphPair | None:
        """Widen the layer until both sides start from the same tensors, and those may hold any value."""
        source, pairing, layer = self._job.source, self._runner.pairing, self._layer
        part_inputs = {*self._part.all_inputs}
        stops = {own: name for own, name in pairing.pairs.items() if name != layer.tensor}
        for _ in range(_MAX_WIDENINGS):
            source_nodes, source_reads = pairing.source.subgraphs.nodes_making(
                [layer.tensor], set(stops.values())
            )
            part_nodes, part_reads = pairing.part.nodes_making([layer.end.op_output, layer.end.result], stops)
            inputs = {own: stops[own] for own in part_reads if own in stops}
            one_sided = set(source_reads).symmetric_difference(inputs.values())
            bounded = {n for n in source_reads if getattr(source.producer_node(n), "op_type", "") in _BOUNDED}
            unfit = [
                own for own, name in stops.items() if name in one_sided | bounded and own not in part_inputs
            ]
            if not unfit:
                if one_sided or len(inputs) < len(part_reads):
                    return None
                rounds = layer.is_quantized or has_quantizer(pairing.part.graph, part_nodes)
                is_predictable = not (has_quantizer(source, source_nodes) or self._quantizes_in_a_body)
                return _SubgraphPair(
                    pairing=pairing,
                    layer=layer,
                    source_nodes=source_nodes,
                    part_nodes=part_nodes,
                    inputs=inputs,
                    rounding=self._check.rounding_from(inputs) if rounds and is_predictable else None,
                )
            for own in unfit:
                del stops[own]
        return None

    @cached_property
    def _quantizes_in_a_body(self) -> bool:
        return quantizes_in_a_body(self._part.graph, self._layer.part_nodes)

    @cached_property
    def _multiplies_by_filler(self) -> bool:
        source = self._job.source
        node = source.nodes[self._layer.main_node]
        factors = map(source.array, node.input if node.op_type == "Mul" else ())
        return any(each is not None and each.size == 1 and each.item() <= -MIN_FILLER for each in factors)

    def _other_inputs(self, pair: _SubgraphPair) -> Iterator[tuple[Message, Values]]:
        """Return inputs that suit these nodes: around any threshold that moved, and at any open size."""
        source, graph, activations = self._job.source, self._part.graph, self._runner.source
        values = activations.get(pair.inputs.values())
        if self._multiplies_by_filler and (masks := list(mask_inputs(values))):
            return iter(masks)
        nodes = [
            *(source.nodes[at] for at in pair.source_nodes),
            *(graph.nodes[at] for at in pair.part_nodes),
        ]
        types = activations.subgraphs.types if self._has_open_sizes and is_strided(nodes) else {}
        before = set(map(to_half_digits, thresholds_of(source, pair.source_nodes)))
        after = set(map(to_half_digits, thresholds_of(graph, pair.part_nodes)))
        bounds = thresholds_of(source, pair.source_nodes, is_integer) ^ thresholds_of(
            graph, pair.part_nodes, is_integer
        )
        inputs = probe_inputs(
            values,
            nodes,
            thresholds=sorted(before ^ after),
            bounds=sorted(int(each) for each in bounds if each > 0),
            is_half=pair.is_half,
            shapes={name: types[name].shape for name in values if name in types},
        )
        # A body's quantisers cannot be taken out, and are meant to clip other floats than the sample's.
        return (each for each in inputs if each[0].kind is Condition.STATE or not self._quantizes_in_a_body)

    def _differs(self, pair: _SubgraphPair, values: Values, ref: Value) -> bool:
        """Tell whether the part's result on these values is further from `ref` than rounding explains."""
        if pair.rounding:
            return self._differs_unrounded(pair, pair.rounding.residual(values), values, ref)
        layer, got = self._layer, pair.run_part(values)
        got = with_masking_filler_restored(got, ref) if self._multiplies_by_filler else got
        if not is_float(dtype_of(ref)) or np.shape(got) != np.shape(ref) or dtype_of(got) != dtype_of(ref):
            sqnr = power_of(got, ref).db
            return sqnr < PROBE_FLOAT_DB and self._is_well_conditioned(pair, values, ref, sqnr)
        if np.isnan(ref).any():
            return False  # the source was not made for such values
        compared = np.isfinite(ref) & (np.isfinite(got) if pair.is_half else True)
        is_sign_lost = np.any(compared & (ref != 0)) and not np.any(np.sign(got) * np.sign(ref) > 0)
        if is_sign_lost and _must_not_be_zero(self._job.source, layer.tensor):
            return True  # an epsilon that is gone, or negative
        error = power_of(got[compared], ref[compared])
        # An error that was allowed on the sample, as a saturated Sigmoid's is, sets no standard.
        was_allowed = (
            layer.own_error.db < (self._check.least_db or -math.inf) and not self._check.missed_limit()
        )
        least = min(
            PROBE_HALF_DB if pair.is_half else PROBE_FLOAT_DB,
            self._check.limits.min_sqnr or math.inf,
            math.inf if was_allowed else layer.own_error.db - PROBE_WORSE_DB,
        )
        # A layer that misses its limit is only probed once the user has accepted that error.
        floor = self._beyond_the_sample if self._check.missed_limit() else self._negligible_error() ** 2
        is_large = error.db < least and error.noise > floor * compared.sum()
        return bool(is_large and self._is_well_conditioned(pair, values, ref, error.db))

    def _differs_unrounded(
        self, pair: _SubgraphPair, residual: Residual | None, values: Values, ref: Value
    ) -> bool:
        """Tell whether what is left without any rounding is gross, or more than the error on the sample."""
        if residual is None or residual.ratio <= 1 or not np.isfinite(ref).all():
            return False
        is_gross = residual.sqnr_db < GROSS_ERROR_DB and residual.ratio > WRONG_CHANNEL_RATIO
        floor = self._negligible_error() ** 2 if is_gross else self._beyond_the_sample
        is_large = not np.mean(np.square(residual.error)) <= floor
        return is_large and self._is_well_conditioned(pair, values, ref, residual.sqnr_db)

    @property
    def _beyond_the_sample(self) -> float:
        """The mean square error that is clearly more than the sample's, and not negligible."""
        on_the_sample = self._layer.own_error.noise / max(np.size(self._layer.source_value), 1)
        return float(max(on_the_sample * 10 ** (PROBE_WORSE_DB / 10), self._negligible_error() ** 2))

    def _negligible_error(self) -> float:
        """Return the RMS error that is no fault on any values, as the user accepts it on real ones."""
        layer, job = self._layer, self._job
        own = job.limits(layer.tensor, self._part) if job.setup.has_own_limits else Limits()
        share = (
            PROBE_NEGLIGIBLE if own.min_sqnr is None else max(PROBE_NEGLIGIBLE, 10 ** (-own.min_sqnr / 20))
        )
        return max(
            share * magnitude_of(layer.source_value).magnitude, own.atol or 0, math.sqrt(own.max_mse or 0)
        )

    def _is_well_conditioned(self, pair: _SubgraphPair, values: Values, ref: Value, error_db: float) -> bool:
        """Tell whether the inputs' last digits matter far less to the source than the part's error."""
        size = PROBE_HALF_PERTURBATION if pair.is_half else PROBE_PERTURBATION
        with np.errstate(over="ignore"):  # the lowest float, as a mask's filler
            moved = {
                name: np.asarray(perturbed(value, size), value.dtype)
                for name, value in values.items()
                if is_float(dtype_of(value))
            }
        again = pair.run_source(values | moved)
        if is_float(dtype_of(ref)) and np.shape(again) == np.shape(ref):
            again, ref = again[np.isfinite(ref)], ref[np.isfinite(ref)]
        return power_of(again, ref).db >= max(error_db, 0) + PROBE_STABLE_DB


def _must_not_be_zero(graph: Graph, name: str) -> bool:
    """Tell whether a tensor, or its root, is divided by or has its logarithm taken."""
    for node in (graph.nodes[index] for index in graph.readers.get(name, ())):
        if node.op_type in ("Reciprocal", "Log") or (node.op_type == "Div" and node.input[1] == name):
            return True
        if node.op_type in ("Sqrt", "Cast", "Expand") and _must_not_be_zero(graph, node.output[0]):
            return True
    return False
