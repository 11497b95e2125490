"""More samples for parts that were changed: at the changed rows, at telling sizes, and to wake a model."""

from __future__ import annotations

from collections.abc import Iterator

from partitioner.inputs.dimensions import Recipe
from partitioner.inputs.generated import Aim
from partitioner.model.graph import Graph
from partitioner.model.tensors import is_integer
from verifier.running.tables import ChangedRows, lookups, position_tables

_LONG = 257  # where the model shows no limit
_LONGEST = 2048
_MOST_ELEMENTS = 1 << 26  # in the tensors that are compared
_LEAST_LIMIT = 16


def choose_aims(
    source: Graph, tables: list[ChangedRows], elements: int, has_idle_output: bool
) -> Iterator[Aim]:
    """`elements` is the size of the first sample's compared tensors."""
    for rows in tables:
        lookup = rows.lookup
        if lookup.ids in source.inputs:
            ids = {lookup.ids: rows.numbers - lookup.offset}
            yield Aim(f"the changed rows of {lookup.table!r}", ids=ids)
    if has_idle_output:
        yield Aim("a picture of marks", has_marks=True)
    yield Aim("odd sizes", lambda first: _resized(first, +1))
    yield Aim("odd sizes", lambda first: _resized(first, -1) if _has_images(source) else [])
    yield Aim("a batch of 1", lambda first: [first._replace(batch=1)])
    yield Aim("sizes of 1", lambda first: [Recipe(1, 1, 1, 1, False), first._replace(length=1, spread=False)])
    if any(is_integer(spec.dtype) and spec.shape for spec in source.inputs.values()) or _limits(source):
        yield Aim("the longest length", lambda first: _longest(first, _limits(source), elements))


def _has_images(source: Graph) -> bool:
    return any(len(spec.shape or ()) > 2 and not is_integer(spec.dtype) for spec in source.inputs.values())


def _resized(first: Recipe, step: int) -> list[Recipe]:
    """Halving 65 and rounding up keeps it odd at every depth, and so does halving 63 and rounding down."""
    side, length = (size + step * (1 + size % 2) for size in (first.side, first.length))
    return [
        first._replace(side=side, length=length),
        first._replace(side=side),
        first._replace(length=length),
    ]


def _longest(first: Recipe, limits: list[int], elements: int) -> list[Recipe]:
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
    sizes = [dims[0] for table in tables if (dims := getattr(source.stored(table), "dims", ()))]
    for lookup in position_tables(source):
        dims = getattr(source.stored(lookup.table), "dims", ())
        sizes += dims if lookup.node.op_type == "Slice" else dims[:1]
    return sorted({size for size in sizes if size >= _LEAST_LIMIT})
