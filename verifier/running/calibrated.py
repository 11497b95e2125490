"""A part that quantises a model input was calibrated for a range, and would only clip noise beyond it."""

from __future__ import annotations

import numpy as np

from partitioner.model.graph import Graph
from partitioner.model.quantisation import Quantisation, quantised_by
from partitioner.model.tensors import array_dtype, is_float
from partitioner.parts.part import Part

_NOISE_REACH = 2  # most of the usual noise lies within this
_SHARE_USED = 0.5  # real data seldom comes near the ends


def calibrated_ranges(source: Graph, parts: list[Part]) -> dict[str, tuple[float, float]]:
    """Return where to draw each float input whose usual noise the parts would clip."""
    ranges = {}
    for part in parts:
        for name in part.inputs.keys() & source.inputs.keys():
            is_new = is_float(source.inputs[name].dtype) and _range(source, name) is None
            low, high = (_range(part.graph, name) if is_new else None) or (-np.inf, np.inf)
            if low > -_NOISE_REACH or high < _NOISE_REACH:
                middle, reach = (low + high) / 2, (high - low) / 2 * _SHARE_USED
                ranges[name] = middle - reach, middle + reach
    return ranges


def _range(graph: Graph, name: str) -> tuple[float, float] | None:
    if is_float(graph.inputs[name].dtype):
        readers = (graph.nodes[index] for index in graph.readers.get(name, ()))
        name = next((node.output[0] for node in readers if node.op_type == "QuantizeLinear"), "")
    operands = quantised_by(graph, name) if name else None
    if operands is None or not graph.is_constant(operands.scale):
        return None
    found: Quantisation = operands.read(graph, lambda _: None)
    dtype = graph.inputs[name].dtype if name in graph.inputs else array_dtype(found.zero)
    if found.axis is not None or not (operands.zero or name in graph.inputs):
        return None
    low, high = found.real(found.stored(np.array([-3e38, 3e38]), dtype)).tolist()
    return (low, high) if low < high else None
