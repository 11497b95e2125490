"""Tell whether rounding explains how a layer's result differs from the source's.

A preset's limit is too loose to see a small fault beside the rounding. So the rounding is predicted, and
whatever is left over is a change that needs another explanation.
"""

from __future__ import annotations

import logging
import math
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import NamedTuple

import numpy as np
from onnx import NodeProto

from onnx_seam.backends.base import Backend
from onnx_seam.backends.runner import Runner
from onnx_seam.compare.numerics import decibels, magnitude_of, power_of, to_float64
from onnx_seam.compare.thresholds import (
    CHANNEL_ROUNDING_MARGIN,
    GROSS_ERROR_DB,
    MASKING_GAP,
    MIN_FILLER,
    OFFSET_SHARE,
    PROBE_CHANNEL_DB,
    PROBE_FLOAT_DB,
    ROUNDING_MARGIN,
)
from onnx_seam.graph.clipping import KeptRange, clip_bounds
from onnx_seam.graph.index import Graph
from onnx_seam.graph.qdq import has_quantizer, quantizes_in_a_body
from onnx_seam.graph.quantization import tensor_quantized_by
from onnx_seam.graph.tensors import (
    Array,
    TensorSpec,
    Value,
    Values,
    dtype_of,
    float_limits,
    is_float,
    numpy_dtype,
)
from onnx_seam.graph.unrounded import UnroundedModel
from onnx_seam.sensitivity.layers import Layer
from onnx_seam.sensitivity.pairing import Pairing
from onnx_seam.util.errors import LoadError, RunError

logger = logging.getLogger(__name__)

_HALF_STEP_RMS = 12**-0.5  # of rounding to the nearest
_FEWEST_STEPS = 127  # of a quantised activation, whose range may overshoot a bound by one


class Residual(NamedTuple):
    """The error of a result beside the rounding that was predicted. A ratio over 1 is more than rounding."""

    error: Array
    sqnr_db: float
    ratio: float  # of the whole tensor
    channel_ratio: float  # of its worst channel, along any axis
    has_rounding: bool = False  # its nodes are in a lower precision

    @property
    def worst_ratio(self) -> float:
        return max(self.ratio, self.channel_ratio)


class RoundingCheck:
    """Runs a part from some of its tensors to a layer's result, to find what rounding does not explain."""

    def __init__(
        self, pairing: Pairing, backend: Backend, layer: Layer, starts: Mapping[str, str], weights: Values
    ) -> None:
        """`starts` are tensors of the part, each with the source's name. `weights` replace its own."""
        self._pairing, self._backend, self._layer, self._weights = pairing, backend, layer, weights
        self._nodes, self._read = pairing.part.nodes_making([layer.end.op_output, layer.end.result], starts)
        self._source_nodes, self._source_read = pairing.source.subgraphs.nodes_making(
            [layer.tensor], set(starts.values())
        )

    def residual(self, other_values: Values | None = None) -> Residual | None:
        """Measure on the sample, or on other values of the source's tensors. None is for no prediction."""
        pairing, layer, name = self._pairing, self._layer, self._layer.end.result
        is_source_quantized = has_quantizer(pairing.source.subgraphs.graph, self._source_nodes)
        if is_source_quantized or not _holds_reals(layer.source_value):
            return None
        if any(each not in pairing for each in self._read) or quantizes_in_a_body(
            pairing.part.graph, self._nodes
        ):
            return None
        try:
            feeds = pairing.feeds(self._read, other_values)
            values = other_values or pairing.source.get(self._source_read)
            rounded = dict(_rounded_inputs(pairing, feeds, values))
            is_known = not (rounded or other_values)
            ref = pairing.source[layer.tensor] if is_known else self._run_source(values | rounded)
            if has_quantizer(pairing.part.graph, self._nodes):
                return self._unrounded_residual(feeds, ref)
            made = pairing.part.run(self._nodes, feeds | self._weights, [name], pairing.source.seed)[name]
            got = pairing.decoded(name, made, dtype_of(ref))
            if integers := pairing.quantization(name, dtype_of(made)):  # as from a table, which was rounded
                return _residual(got, ref, integers.real(made + _HALF_STEP_RMS) - integers.real(made))
            if not layer.half_dtype:
                return _residual(got, ref, 0)
            moved = {key: _in_last_place(value, layer.half_dtype) for key, value in values.items()}
            return _residual(got, ref, _in_last_place(self._run_source(moved), layer.half_dtype) - ref)
        except (LoadError, RunError) as error:
            logger.info("Cannot predict the rounding of %r: %s", layer.tensor, error.cause)
            return None

    def _run_source(self, values: Values) -> Array:
        source, name = self._pairing.source, self._layer.tensor
        return np.asarray(source.subgraphs.run(self._source_nodes, values, [name], source.seed)[name])

    @cached_property
    def _unrounded(self) -> tuple[UnroundedModel, Runner]:
        pairing, nodes = self._pairing, self._nodes
        model = pairing.part.model(
            nodes, pairing.feeds(self._read), {self._layer.end.result: TensorSpec()}, with_open_sizes=True
        )
        unrounded = UnroundedModel(model, dict(_fused_activations(pairing, nodes)))
        return unrounded, Runner(Graph(unrounded.model), self._backend)

    def _unrounded_residual(self, feeds: Values, ref: Array) -> Residual | None:
        """Run quantised nodes without rounding activations, and again with their weights rounded anew."""
        pairing, name, (unrounded, runner) = self._pairing, self._layer.end.result, self._unrounded
        integers = pairing.quantization(name, pairing.part.types[name].dtype)
        low, high = _range_of_result(pairing, self._layer)

        def run(*, are_rounded_again: bool) -> Array:
            weights = unrounded.weights(are_rounded_again=are_rounded_again) | self._weights
            made = runner.run(feeds | weights, pairing.source.seed)[name]
            real = (integers.real(made) if integers else made).astype(ref.dtype)
            return np.asarray(np.clip(pairing.decoded(name, real, dtype_of(ref)), low, high))

        got = run(are_rounded_again=False)
        # Filler that was made smaller, and not clipped, is judged by whether it still masks.
        is_shrunk = (np.abs(ref) >= magnitude_of(ref).masked_from) & (got > low) & (got < high)
        ref = np.where(is_shrunk, ref, np.clip(ref, low, high))
        residual = _residual(got, ref, 0)
        if residual is None or residual.worst_ratio <= 1:
            return residual and residual._replace(has_rounding=True)
        return _residual(got, ref, run(are_rounded_again=True) - got)


def _rounded_inputs(pairing: Pairing, feeds: Values, values: Values) -> Iterator[tuple[str, Array]]:
    """Yield the source's `values` as the part gets them, where an earlier quantiser has rounded them."""
    for own, fed in feeds.items():
        name = pairing.pairs.get(own, "")
        if not _holds_reals(values.get(name)) or fed is values[name]:
            continue
        # Integers are rounded with the part's own scale, so that one which is not their maker's still shows.
        fed = fed if is_float(dtype_of(fed)) else pairing.feeds([own], values)[own]
        real = pairing.decoded(own, fed, dtype_of(values[name]))
        is_real = is_float(dtype_of(feeds[own]))
        if not is_real or GROSS_ERROR_DB <= power_of(real, values[name]).db < math.inf:
            yield name, real


def _range_of_result(pairing: Pairing, layer: Layer) -> KeptRange:
    """Return the range to which a layer's own quantiser clips its result. It may stand for a Relu."""
    nodes = filter(None, map(pairing.part.graph.producer_node, layer.end.names))
    return next(filter(None, (_range_of(pairing, node) for node in nodes)), KeptRange())


def _fused_activations(pairing: Pairing, nodes: list[int]) -> Iterator[tuple[str, KeptRange]]:
    """Yield the output of each quantiser whose range does the work of a Relu or a Clip, with that one's."""
    source = pairing.source.subgraphs.graph
    for node in (pairing.part.graph.nodes[at] for at in nodes):
        activation = source.producer_node(pairing.pairs.get(tensor_quantized_by(node) or "", ""))
        bounds = KeptRange() if activation is None else clip_bounds(source, activation)
        own = _range_of(pairing, node) if bounds != KeptRange() else None
        if own and np.allclose(bounds.clipped(np.array(own)), own, atol=(own.high - own.low) / _FEWEST_STEPS):
            yield node.output[0], bounds


def _range_of(pairing: Pairing, node: NodeProto) -> KeptRange | None:
    """Return the real values that a node can give, if it quantises with one fixed scale."""
    dtype = pairing.part.types[node.output[0]].dtype if tensor_quantized_by(node) else 0
    params = pairing.quantization(node.output[0], dtype) if dtype else None
    return KeptRange(*params.real_range(dtype)) if params and params.axis is None else None


def _in_last_place(value: Array, half_dtype: int) -> Array:
    """Move each value by up to one last place of a half type, and round it to that type."""
    if not _holds_reals(value):
        return value
    half = numpy_dtype(half_dtype)
    info = float_limits(half_dtype)
    moved = perturbed(value, float(info.eps))
    return np.asarray(np.clip(moved, float(info.min), float(info.max))).astype(half).astype(value.dtype)


def perturbed(value: Array, share: float) -> Array:
    """Move each value by up to this share of itself, the same way on every call. The result is in float64."""
    return np.asarray(to_float64(value) * (1 + share * np.cos(np.arange(value.size))).reshape(value.shape))


def _holds_reals(value: object) -> bool:
    return (
        isinstance(value, np.ndarray)
        and is_float(dtype_of(value))
        and value.dtype.kind != "c"
        and value.size > 0
    )


def _residual(got: Array, ref: Array, rounding: Array | float) -> Residual | None:
    """Compare an error with one draw of the error that rounding would make."""
    if not ref.size or np.shape(got) != ref.shape or np.shape(rounding) not in ((), ref.shape):
        return None
    with np.errstate(all="ignore"):
        is_real = _is_not_filler(ref)
        is_right = (got == ref) | np.isnan(ref) | _still_masks(got, ref, is_real)
        error = np.where(is_real | ~is_right, to_float64(got) - to_float64(ref), 0)
        signal, noise = (
            np.where(is_real, each, 0).astype(np.float64) for each in (ref, np.nan_to_num(rounding))
        )
        powers = [np.square(each) for each in (error, signal, noise)]
        wrong, wanted, predicted = (float(each.mean()) for each in powers)
        if not math.isfinite(wrong):
            return Residual(error, -math.inf, math.inf, math.inf)
        ratio = wrong and np.divide(wrong, ROUNDING_MARGIN * predicted + wanted / 10 ** (PROBE_FLOAT_DB / 10))
        channel_ratio = 0.0
        for axis in range(ref.ndim if wrong else 0):
            others = tuple(other for other in range(ref.ndim) if other != axis)
            errors, signals, noises = (each.mean(others) for each in powers)
            allowed = CHANNEL_ROUNDING_MARGIN * np.maximum(noises, predicted)
            allowed += np.maximum(signals, wanted) / 10 ** (PROBE_CHANNEL_DB / 10)
            channel_ratio = max(channel_ratio, float(np.nanmax(errors / allowed)))
    return Residual(error, decibels(wanted, wrong), float(ratio), channel_ratio, predicted > 0)


def with_masking_filler_restored(got: Value, ref: Value) -> Value:
    """Put the source's filler back wherever a smaller one still masks."""
    if not (_holds_reals(ref) and np.shape(got) == ref.shape):
        return got
    is_real = _is_not_filler(ref)
    return got if is_real.all() else np.where(~is_real & _still_masks(got, ref, is_real), ref, got)


def _is_not_filler(ref: Array) -> Array:
    return np.asarray(np.abs(to_float64(ref)) < magnitude_of(ref).masked_from)


def _still_masks(got: Array, ref: Array, is_real: Array) -> Array:
    """Filler is no signal, and may become any value that still masks. One that does not is all error."""
    least = np.min(ref, where=is_real, initial=0)
    return np.asarray(np.where(ref < 0, got <= least - MASKING_GAP, got >= MIN_FILLER))


def is_an_offset(error: Array) -> bool:
    """Tell whether an error is nearly one value for each channel, wherever it has not been clipped away."""
    total = float(np.square(error).sum())
    for axis in range(error.ndim):
        others = tuple(other for other in range(error.ndim) if other != axis)
        counts = np.maximum(np.count_nonzero(error, axis=others), 1) if others else 1
        if float((np.square(error.sum(others)) / counts).sum()) >= OFFSET_SHARE * total:
            return True
    return not error.ndim
