"""Inputs for parts that were converted: edge-case samples, and the range that a quantised input was made for.

A few samples of noise miss a fault in one row of a table, at one size, or in a detector that finds nothing.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from onnx_seam.chain.parts import Part
from onnx_seam.data.dimensions import SizeChoice
from onnx_seam.data.generator import EdgeCase, size_edge_cases
from onnx_seam.graph.index import Graph
from onnx_seam.graph.quantization import calibrated_range
from onnx_seam.graph.tensors import is_float, is_integer
from verifier.samples.lookup_tables import ChangedRows, lookups, position_tables

_DEFAULT_LONG_LENGTH = 257  # where the model shows no limit
_MAX_LENGTH = 2048
# In steps, and times the first sample's. None is round, or the frames would fill a kernel's tiles exactly.
_MAX_SIGNAL, _SIGNAL_FACTORS = 67_000, (33.5, 8.5)
_MAX_ELEMENTS = 1 << 26  # in the tensors that are compared
_MIN_LIMIT = 16  # a shorter table is not one of positions
# The operand that has the cosines, or the sines, which are of the same size.
_COSINES_AT = {"GroupQueryAttention": 7, "RotaryEmbedding": 2}
_NOISE_AMPLITUDE = 2  # most of the usual noise lies within this
_SHARE_USED = 0.5  # real data seldom comes near the ends


def choose_edge_cases(
    source: Graph, parts: list[Part], tables: list[ChangedRows], elements: int
) -> Iterator[EdgeCase]:
    """Yield the edge cases that suit this model and its changed `tables`.

    `elements` is the size of the first sample's compared tensors.
    """
    for rows in tables:
        lookup = rows.lookup
        if lookup.ids in source.inputs and rows.failure is None:
            yield EdgeCase(f"the changed rows of {lookup.table!r}", ids=rows.ids)
    yield from size_edge_cases(source)
    has_ids = any(is_integer(spec.dtype) and spec.shape for spec in source.inputs.values())
    if (source_limits := _position_limits(source)) or has_ids:
        # A source that computes its rotary angles has no limit, but parts that store them have.
        stored = sorted(size for part in parts for size in _rotary_rows(part.graph))[:1]

        def sizes(first: SizeChoice) -> list[SizeChoice]:
            limits = source_limits or [size - first.past for size in stored]
            return _longest_sizes(first, limits, elements)

        yield EdgeCase("the longest length", sizes)
    if not has_ids and any(op == "Softmax" or op.endswith("Attention") for op in source.op_types):
        yield EdgeCase("a long signal", lambda first: _longer_signals(first, elements))


def _longer_signals(first: SizeChoice, elements: int) -> list[SizeChoice]:
    """Return long sizes for a model that makes its own frames, the longest first."""
    most = min(_MAX_SIGNAL, _affordable_length(first, elements))
    lengths = (min(int(first.length * factor), most) for factor in _SIGNAL_FACTORS)
    return [first._replace(batch=1, length=each, spread=False) for each in lengths if each > first.length]


def _longest_sizes(first: SizeChoice, limits: list[int], elements: int) -> list[SizeChoice]:
    """Return the longest sequences that the model's `limits` and the memory allow, the longest first."""
    affordable = min(_MAX_LENGTH, _affordable_length(first, elements))
    # Some models keep their first two positions for padding.
    lengths = [limit - spare for limit in limits for spare in (0, 2, first.past)] or [_DEFAULT_LONG_LENGTH]
    lengths = sorted({min(length, affordable) for length in lengths}, reverse=True)
    return [
        first._replace(batch=1, length=length, spread=False) for length in lengths if length > first.length
    ]


def _affordable_length(first: SizeChoice, elements: int) -> int:
    """Return the length, in a batch of 1, up to which the compared tensors fit in memory."""
    return _MAX_ELEMENTS * first.batch * first.length // max(elements, 1)


def _position_limits(source: Graph) -> list[int]:
    """Return the lengths of the constants from which the model takes something for each position."""
    tables = [
        lookup.table for lookup in lookups(source) if lookup.ids not in source.inputs or "pos" in lookup.ids
    ]
    sizes = [dims[0] for table in tables if (dims := source.weight_shape(table))]
    for lookup in position_tables(source):
        dims = source.weight_shape(lookup.table)
        sizes += dims if lookup.node.op_type == "Slice" else dims[:1]
    return sorted({size for size in sizes if size >= _MIN_LIMIT})


def _rotary_rows(graph: Graph) -> Iterator[int]:
    """Yield how many positions each stored table of cosines has, in the fused ops that take one."""
    for node in graph.nodes:
        for name in node.input[_COSINES_AT.get(node.op_type, len(node.input)) :][:1]:
            yield from graph.weight_shape(name)[:1]


def calibrated_ranges(source: Graph, parts: list[Part]) -> dict[str, tuple[float, float]]:
    """Return the range to draw from, for each float input whose usual noise a quantised part would clip."""
    ranges = {}
    for part in parts:
        for name in part.inputs.keys() & source.inputs.keys():
            if not is_float(source.inputs[name].dtype) or calibrated_range(source, name) is not None:
                continue
            low, high = calibrated_range(part.graph, name) or (-np.inf, np.inf)
            if low > -_NOISE_AMPLITUDE or high < _NOISE_AMPLITUDE:
                middle, half_width = (low + high) / 2, (high - low) / 2 * _SHARE_USED
                ranges[name] = middle - half_width, middle + half_width
    return ranges
