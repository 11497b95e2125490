"""Compare the weight of a changed layer with the source's, row by row and column by column.

No sample need reach a row for a fault in it to show.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from onnx import NodeProto

from onnx_seam.compare.numerics import dot
from onnx_seam.compare.thresholds import (
    COARSEST_FLOAT_STEP,
    MISROUNDED_STEPS,
    ROUNDED_STEPS,
    SMALL_WEIGHT_ERROR,
)
from onnx_seam.graph import protos
from onnx_seam.graph.index import Graph
from onnx_seam.graph.ops import CONVERTERS, COPIES, PRODUCTS
from onnx_seam.graph.quantization import DYNAMIC_QUANTIZE, QuantParams, float_op, quantized_weight
from onnx_seam.graph.tensors import Array, Values, dtype_of, is_float
from onnx_seam.sensitivity.layers import Layer

_NEVER_FOLDED_INTO_WEIGHTS = PRODUCTS | CONVERTERS | {"Add", "Relu", "Clip"}


class WeightError(NamedTuple):
    """How a weight differs from the source's, and the row or column that is furthest beyond rounding."""

    weight: str
    axis: int
    position: int
    share: float  # that one's error over its size; 0 if none is beyond rounding
    steps: float  # the RMS error in steps of its quantiser, or 0 if it has none
    unrounded: Values  # if it has only been rounded: the source's weight, in the part's name and units


def weight_error(source: Graph, part: Graph, layer: Layer) -> WeightError | None:
    """Measure the weight of a layer's product, unless it need not be the source's, as after a fold."""
    source_op, part_op = _only_product(source, layer.source_nodes), _only_product(part, layer.part_nodes)
    if source_op is None or part_op is None:
        return None
    computing = (source.nodes[at] for at in layer.source_nodes if at not in source.constant)
    is_folded = any(node.op_type not in _NEVER_FOLDED_INTO_WEIGHTS for node in computing)
    if is_folded or part.origin(part_op.input[0], CONVERTERS | {DYNAMIC_QUANTIZE}) not in layer.part_inputs:
        return None
    name, params = quantized_weight(part, part_op, layer.part_nodes) or (
        part.origin(part_op.input[1], COPIES),
        None,
    )
    weight, stored = source.array(source_op.input[1]), part.array(name)
    if (
        weight is None
        or stored is None
        or not is_float(dtype_of(weight))
        or weight.ndim < 2
        or not weight.size
    ):
        return None
    is_transposed = protos.attribute(part_op, "transB", 0) != protos.attribute(source_op, "transB", 0)
    weight = np.asarray(weight.T if is_transposed else weight, np.float32)
    if stored.shape != weight.shape or not (params or is_float(dtype_of(stored))):
        return None
    try:
        with np.errstate(all="ignore"):
            found = _of_integers(stored, params, weight) if params else _of_floats(stored, weight)
    except ValueError:  # the constant that was taken for a scale has another shape
        return None
    share, axis, position = max(_worst_along(axis, weight, found.error, found.step) for axis in (0, 1))
    unrounded = {} if share or found.unrounded is None else {name: np.ascontiguousarray(found.unrounded)}
    return WeightError(source_op.input[1], axis ^ is_transposed, position, share, found.steps, unrounded)


class _Errors(NamedTuple):
    error: Array
    step: Array | None  # of each value, if it is quantised
    steps: float
    unrounded: Array | None


def _of_integers(stored: Array, params: QuantParams, weight: Array) -> _Errors:
    """Measure a quantised weight. A quantiser may clip the largest values on purpose."""
    real, (step, zero) = params.real(stored), params.broadcast(stored.shape)
    is_clipped = ((stored == stored.min()) | (stored == stored.max())) & (weight * real > real * real)
    error = np.where(is_clipped, 0, real - weight)
    steps = float(np.sqrt(np.mean(np.square(np.nan_to_num(error / step)), dtype=np.float64)))
    unrounded = np.nan_to_num(weight / step) + zero if steps <= ROUNDED_STEPS else None
    return _Errors(error, np.broadcast_to(step, stored.shape), steps, unrounded)


def _of_floats(stored: Array, weight: Array) -> _Errors:
    """Measure a float weight. In float32, an error that is small and no mere gain is simulated rounding."""
    error = stored.astype(np.float32) - weight
    errors, weights = error.ravel(), weight.ravel()
    is_small = 0 < np.abs(errors).max() <= np.abs(weights).max() * COARSEST_FLOAT_STEP / 2
    is_rounded = is_small and dot(errors, weights) ** 2 < dot(errors, errors) * dot(weights, weights) / 2
    return _Errors(error, None, 0, weight if is_rounded and stored.dtype == weight.dtype else None)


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
    """Return the nodes' one Conv, MatMul or Gemm in any form, unless it has a factor of its own."""
    found = [graph.nodes[at] for at in nodes if float_op(graph.nodes[at].op_type) in PRODUCTS]
    return found[0] if len(found) == 1 and protos.attribute(found[0], "alpha", 1) == 1 else None
