"""More samples for parts that were changed: at the changed rows, at telling sizes, and to wake a model."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from onnx_seam.chain.parts import Part
from onnx_seam.data.dimensions import SizeChoice
from onnx_seam.data.generator import EdgeCase
from onnx_seam.graph.index import Graph
from onnx_seam.graph.quantization import QuantParams, quant_operands
from onnx_seam.graph.tensors import array_dtype, is_float, is_integer
from verifier.samples.lookup_tables import ChangedRows, lookups, position_tables

_LONG = 257  # where the model shows no limit
_LONGEST = 2048
_MOST_ELEMENTS = 1 << 26  # in the tensors that are compared
_LEAST_LIMIT = 16
_NOISE_REACH = 2  # most of the usual noise lies within this
_SHARE_USED = 0.5  # real data seldom comes near the ends


def choose_edge_cases(
    source: Graph, tables: list[ChangedRows], elements: int, has_idle_output: bool
) -> Iterator[EdgeCase]:
    """`elements` is the size of the first sample's compared tensors."""
    for rows in tables:
        lookup = rows.lookup
        if lookup.ids in source.inputs:
            ids = {lookup.ids: rows.numbers - lookup.offset}
            yield EdgeCase(f"the changed rows of {lookup.table!r}", ids=ids)
    if has_idle_output:
        yield EdgeCase("a picture of marks", has_text_like_images=True)
    yield EdgeCase("odd sizes", lambda first: _resized(first, +1))
    yield EdgeCase("odd sizes", lambda first: _resized(first, -1) if _has_images(source) else [])
    yield EdgeCase("a batch of 1", lambda first: [first._replace(batch=1)])
    yield EdgeCase(
        "sizes of 1", lambda first: [SizeChoice(1, 1, 1, 1, False), first._replace(length=1, spread=False)]
    )
    if any(is_integer(spec.dtype) and spec.shape for spec in source.inputs.values()) or _limits(source):
        yield EdgeCase("the longest length", lambda first: _longest(first, _limits(source), elements))


def _has_images(source: Graph) -> bool:
    return any(len(spec.shape or ()) > 2 and not is_integer(spec.dtype) for spec in source.inputs.values())


def _resized(first: SizeChoice, step: int) -> list[SizeChoice]:
    """Halving 65 and rounding up keeps it odd at every depth, and so does halving 63 and rounding down."""
    side, length = (size + step * (1 + size % 2) for size in (first.side, first.length))
    return [
        first._replace(side=side, length=length),
        first._replace(side=side),
        first._replace(length=length),
    ]


def _longest(first: SizeChoice, limits: list[int], elements: int) -> list[SizeChoice]:
    affordable = min(_LONGEST, _MOST_ELEMENTS * first.batch * first.length // max(elements, 1))
    # Some models keep their first two positions for padding.
    lengths = [limit - spare for limit in limits for spare in (0, 2, first.past)] or [_LONG]
    lengths = sorted({min(length, affordable) for length in lengths}, reverse=True)
    return [
        first._replace(batch=1, length=length, spread=False) for length in lengths if length > first.length
    ]


def _limits(source: Graph) -> list[int]:
    """Return the lengths of the constants from which the model takes something for each position."""
    tables = [
        lookup.table for lookup in lookups(source) if lookup.ids not in source.inputs or "pos" in lookup.ids
    ]
    sizes = [dims[0] for table in tables if (dims := getattr(source.stored_weight(table), "dims", ()))]
    for lookup in position_tables(source):
        dims = getattr(source.stored_weight(lookup.table), "dims", ())
        sizes += dims if lookup.node.op_type == "Slice" else dims[:1]
    return sorted({size for size in sizes if size >= _LEAST_LIMIT})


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
    operands = quant_operands(graph, name) if name else None
    if operands is None or not graph.is_constant(operands.scale):
        return None
    found: QuantParams = operands.read(graph, lambda _: None)
    dtype = graph.inputs[name].dtype if name in graph.inputs else array_dtype(found.zero)
    if found.axis is not None or not (operands.zero or name in graph.inputs):
        return None
    low, high = found.real(found.stored(np.array([-3e38, 3e38]), dtype)).tolist()
    return (low, high) if low < high else None
