"""Compare the weight of a changed layer with the source's, row by row and column by column.

No sample need reach a row for a fault in it to show.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from onnx import NodeProto

from onnx_seam.compare.numerics import dot
from onnx_seam.compare.thresholds import (
    CHANCE_GAIN_POWER,
    COARSEST_FLOAT_STEP,
    MISROUNDED_STEPS,
    ROUNDED_STEPS,
    SHIFTED_WEIGHT,
    SMALL_WEIGHT_ERROR,
    WRONG_GAIN,
)
from onnx_seam.graph import protos
from onnx_seam.graph.index import Graph
from onnx_seam.graph.kernels import Kernel
from onnx_seam.graph.ops import CONVERTERS, COPIES, PRODUCTS
from onnx_seam.graph.quantization import DYNAMIC_QUANTIZE, float_op, quant_operands, quantized_weight
from onnx_seam.graph.tensors import Array, Values, dtype_of, is_float
from onnx_seam.graph.unrounded import UnpackedWeight, unpacked_weights
from onnx_seam.sensitivity.layers import Layer

_RECURRENT = frozenset({"LSTM", "GRU", "RNN"})
_LEAST_VALUES = 64  # fewer errors may lean one way by chance
_WITH_WEIGHTS = PRODUCTS | _RECURRENT | {"ConvTranspose"}
_NEVER_FOLDED_INTO_WEIGHTS = _WITH_WEIGHTS | CONVERTERS | {"Add", "Relu", "Clip"}


class WeightError(NamedTuple):
    """How a weight differs from the source's, and the row or column that is furthest beyond rounding."""

    weight: str
    axis: int
    position: int
    share: float  # that one's error over its size; 0 if none is beyond rounding
    steps: float  # the RMS error in steps of its quantiser, or 0 if it has none
    is_misrounded: bool  # as a whole it is further off than rounding puts it
    unrounded: Values  # if it has only been rounded: the source's weight, in the part's name and units


def weight_error(source: Graph, part: Graph, layer: Layer) -> WeightError | None:
    """Measure the weight of a layer's product, unless it need not be the source's, as after a fold."""
    source_op, part_op = _only_product(source, layer.source_nodes), _only_product(part, layer.part_nodes)
    if source_op is None or part_op is None:
        return None
    if (source_op.op_type == "ConvTranspose") != (part_op.op_type == "ConvTranspose"):
        return None  # the one's kernel is the other's, flipped
    computing = (source.nodes[at] for at in layer.source_nodes if at not in source.constant)
    is_folded = any(node.op_type not in _NEVER_FOLDED_INTO_WEIGHTS for node in computing)
    data, factors = _channel_factors(part, part_op, layer)
    if is_folded or data not in layer.part_inputs:
        return None
    is_transposed = protos.attribute(part_op, "transB", 0) != protos.attribute(source_op, "transB", 0)
    errors, unrounded = [], {}
    unpacked = unpacked_weights(part, part_op)
    for at in (1, 2) if source_op.op_type in _RECURRENT else (1,):
        weight = source.array(source_op.input[at])
        if weight is None or not is_float(dtype_of(weight)) or weight.ndim < 2 or not weight.size:
            return None
        weight = np.asarray(weight.T if is_transposed else weight, np.float32)
        if (rescaled := _rescaled(part_op, weight, *factors)) is None:
            return None
        weight = rescaled
        with np.errstate(all="ignore"):
            found = (
                _of_unpacked(unpacked[at - 1], weight)
                if unpacked
                else _of_stored(part, part_op, at, layer, weight)
            )
        if found is None:
            return None
        axes = (1, 2) if source_op.op_type in _RECURRENT else (0, 1)
        share, axis, position = max(_worst_along(axis, weight, found.error, found.step) for axis in axes)
        is_misrounded = (
            _is_unlike_rounding(weight, found.error) if found.step is None else found.unrounded is None
        )
        if not share and found.unrounded is not None:
            unrounded[found.name] = np.ascontiguousarray(found.unrounded)
        errors.append(
            WeightError(
                source_op.input[at],
                axis ^ is_transposed,
                position,
                share,
                found.steps,
                is_misrounded,
                unrounded,
            )
        )
    return max(errors, key=lambda each: (each.share, each.is_misrounded))


def _channel_factors(part: Graph, product: NodeProto, layer: Layer) -> tuple[str, list[Array | None]]:
    """Return a product's input before smoothing, and the constants that multiply its input and its result."""

    def factor(node: NodeProto | None) -> Array | None:
        if node is None or node.op_type != "Mul" or product.op_type not in (*PRODUCTS, "ConvTranspose"):
            return None
        name = part.origin(node.input[1], CONVERTERS)
        stored, operands = part.array(name), quant_operands(part, name)
        if stored is None or not is_a_vector(stored):
            return None
        return np.ravel(operands.read(part).real(stored) if operands else stored).astype(np.float32)

    def is_a_vector(values: Array) -> bool:
        return values.size > 1 and values.shape == (values.size, *(1,) * (values.ndim - 1))

    data = part.origin(product.input[0], CONVERTERS | {DYNAMIC_QUANTIZE})
    before = None if data in layer.part_inputs else part.producer_node(data)
    nodes = (part.nodes[at] for at in layer.part_nodes)
    following = (
        n for n in nodes if n.op_type == "Mul" and part.origin(n.input[0], CONVERTERS) == product.output[0]
    )
    factors = [factor(before), factor(next(following, None))]
    return (
        data if before is None or factors[0] is None else part.origin(before.input[0], CONVERTERS)
    ), factors


def _rescaled(product: NodeProto, weight: Array, before: Array | None, after: Array | None) -> Array | None:
    """Return the weight that makes up for such factors, or None if they are not one for each channel."""
    if before is None and after is None:
        return weight
    kernel = Kernel.of(product, weight)
    groups, outputs, inputs, _ = kernel.values.shape
    before, after = (
        np.ones(groups * n, np.float32) if each is None else each
        for each, n in ((before, inputs), (after, outputs))
    )
    if (before.size, after.size) != (groups * inputs, groups * outputs):
        return None
    with np.errstate(all="ignore"):
        return kernel.as_stored(kernel.values / kernel.by_input(before) / kernel.by_output(after))


class _Errors(NamedTuple):
    name: str  # the part's
    error: Array
    step: Array | None  # of each value, if it is quantised
    steps: float
    unrounded: Array | None


def _of_stored(part: Graph, product: NodeProto, at: int, layer: Layer, weight: Array) -> _Errors | None:
    """Measure an operand that is stored value by value, as floats or as integers."""
    quantized = (
        quantized_weight(part, product, layer.part_nodes) if product.op_type not in _RECURRENT else None
    )
    name, params = quantized or (part.origin(product.input[at], COPIES), None)
    stored = part.array(name)
    if stored is None or stored.shape != weight.shape:
        return None
    if params is None:
        return _of_floats(name, stored, weight) if is_float(dtype_of(stored)) else None
    try:
        real, (step, zero) = params.real(stored), params.broadcast(stored.shape)
    except ValueError:  # the constant that was taken for a scale has another shape
        return None
    # A quantiser may clip the largest values on purpose.
    is_clipped = ((stored == stored.min()) | (stored == stored.max())) & (weight * real > real * real)
    return _in_steps(
        name, weight, np.where(is_clipped, 0, real - weight), step, np.nan_to_num(weight / step) + zero
    )


def _of_unpacked(own: UnpackedWeight, weight: Array) -> _Errors | None:
    return (
        _in_steps(own.name, weight, own.real - weight, own.step, weight)
        if own.real.shape == weight.shape
        else None
    )


def _in_steps(name: str, weight: Array, error: Array, step: Array, unrounded: Array) -> _Errors:
    steps = float(np.sqrt(np.mean(np.square(np.nan_to_num(error / step)), dtype=np.float64)))
    # With few bits, a wrong scale is less than a step, but unlike rounding it goes with the weight.
    errors, weights = error.ravel(), weight.ravel()
    along, power = dot(errors, weights), dot(weights, weights)
    is_chance = along**2 * errors.size <= CHANCE_GAIN_POWER * dot(errors, errors) * power
    is_rounded = steps <= ROUNDED_STEPS and (is_chance or abs(along) <= WRONG_GAIN * power)
    return _Errors(name, error, np.broadcast_to(step, error.shape), steps, unrounded if is_rounded else None)


def _of_floats(name: str, stored: Array, weight: Array) -> _Errors:
    """Measure a float weight. In float32, an error that is small and no mere gain is simulated rounding."""
    error = stored.astype(np.float32) - weight
    errors, weights = error.ravel(), weight.ravel()
    is_small = 0 < np.abs(errors).max() <= np.abs(weights).max() * COARSEST_FLOAT_STEP / 2
    is_rounded = is_small and dot(errors, weights) ** 2 < dot(errors, errors) * dot(weights, weights) / 2
    return _Errors(name, error, None, 0, weight if is_rounded and stored.dtype == weight.dtype else None)


def _is_unlike_rounding(weight: Array, error: Array) -> bool:
    """Tell whether a float weight is off in a way that rounding to no grid leaves it.

    That is mostly in one direction, or in a minority of its values, as after pruning.
    """
    errors, weights = error.ravel(), weight.ravel()
    power = dot(errors, errors)
    is_notable = power > dot(weights, weights) * SHIFTED_WEIGHT**2 and errors.size >= _LEAST_VALUES
    is_shifted = float(errors.sum(dtype=np.float64)) ** 2 > power * errors.size / 2
    return is_notable and bool(is_shifted or 2 * np.count_nonzero(errors) < np.count_nonzero(weights))


def _worst_along(axis: int, weight: Array, error: Array, step: Array | None) -> tuple[float, int, int]:
    """Return the largest relative error that is more than rounding along an axis, and where it is."""

    def sizes(values: Array) -> Array:
        rows = np.moveaxis(values, axis, 0).reshape(values.shape[axis], -1)
        return np.asarray(np.sqrt(np.einsum("ij,ij->i", rows, rows, dtype=np.float64)))

    with np.errstate(all="ignore"):
        errors, wanted = sizes(error), sizes(weight)
        # Floats may have been rounded to any grid, which the typical row then shows.
        steps = (
            2 * np.median(errors) + SMALL_WEIGHT_ERROR * np.median(wanted) if step is None else sizes(step)
        )
        shares = np.where(errors <= MISROUNDED_STEPS * steps, 0, np.nan_to_num(errors / wanted, nan=np.inf))
    return float(shares.max()), axis, int(shares.argmax())


def _only_product(graph: Graph, nodes: list[int]) -> NodeProto | None:
    """Return the nodes' one product or recurrent op, in any form, unless it has a factor of its own."""
    found = [graph.nodes[at] for at in nodes if float_op(graph.nodes[at].op_type) in _WITH_WEIGHTS]
    return found[0] if len(found) == 1 and protos.attribute(found[0], "alpha", 1) == 1 else None
