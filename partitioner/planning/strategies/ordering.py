"""Order an island's units so that few bytes are live at any point, and find a transformer's layers in it."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from partitioner.planning.strategies.units import Units

_REDUCTION_FACTOR = 8  # a reader whose outputs are this much smaller than its input runs at once


def crossing_widths(units: Units, members: Sequence[int], bytes_of: Callable[[str], int]) -> list[int]:
    """Return the bytes that would cross before each member, and after the last."""
    position_of = {at: position for position, at in enumerate(members)}
    last_read = {name: position for position, at in enumerate(members) for name in units.items[at].reads}
    changes = [0] * (len(members) + 1)
    for name, position in last_read.items():
        if (made := position_of.get(units.producer.get(name, -1))) is not None:
            size = bytes_of(name)
            changes[made + 1] += size
            changes[position + 1] -= size
    return list(itertools.accumulate(changes))


def narrow_order(units: Units, members: list[int], bytes_of: Callable[[str], int]) -> list[int]:
    """Keep the file's order, unless making each tensor just before it is needed is clearly narrower."""
    if len(members) < 3 or all(a in units.predecessors[b] for a, b in itertools.pairwise(members)):
        return members  # there is no other
    other = _depth_first_order(units, members, bytes_of)
    new, old = (sum(crossing_widths(units, order, bytes_of)) for order in (other, members))
    return other if new < 0.95 * old else members


def _depth_first_order(units: Units, members: list[int], bytes_of: Callable[[str], int]) -> list[int]:
    """Order the units depth first from the ends, along the longest path first."""
    depth: dict[int, int] = {}
    for at in members:
        depth[at] = 1 + max((depth.get(before, 0) for before in units.predecessors[at]), default=0)
    pending = sorted(members, key=depth.__getitem__)
    order: dict[int, None] = {}
    opened = set()
    while pending:
        at = pending.pop()
        if at in order:
            continue
        missing = [] if at in opened else [b for b in units.predecessors[at] if b in depth and b not in order]
        if missing:
            opened.add(at)
            pending += [at, *sorted(missing, key=depth.__getitem__)]
            continue
        order[at] = None
        # A reader that reduces one tensor, as Shape does, goes at once so as not to keep it alive.
        for name in units.outputs[at]:
            for reader in units.readers[name]:
                is_alone = reader in depth and len(units.items[reader].reads) == 1
                if is_alone and sum(map(bytes_of, units.outputs[reader])) * _REDUCTION_FACTOR <= bytes_of(
                    name
                ):
                    pending.append(reader)
    return list(order)


class _ResidualBlock(NamedTuple):
    """A branch off the residual stream, by its positions in the order."""

    start: int
    end: int  # of the Add that joins it to the stream again


def inside_layers(units: Units, order: Sequence[int]) -> list[bool]:
    """Tell, for the position before each member and after the last, whether a cut there divides a layer."""
    ops = [units.graph.op_types[units.items[at].nodes[0]] for at in order]
    if not any(map(_is_attention, set(ops))):
        return [False] * (len(order) + 1)
    joins = [
        position
        for position, at in enumerate(order)
        if _is_a_sum(ops[position]) and len(units.items[at].reads) > 1
    ]
    starts: list[int] = []
    end = 0
    for block in _attention_blocks(units, order, ops, set(joins)):
        # With no feed-forward block since the last attention, it is the same layer's cross-attention.
        if not starts or any(map(_is_a_product, ops[end : block.start])):
            starts.append(block.start)
        end = block.end
    inside = [False] * (len(order) + 1)
    if starts:
        products = (position for position in range(end, len(order)) if _is_a_product(ops[position]))
        feed_forward = next(products, len(order))
        last = next((position for position in joins if position > feed_forward), end)
        inside[starts[0] : last + 1] = [True] * (last + 1 - starts[0])
    for start in starts:
        inside[start] = False
    return inside


def _attention_blocks(
    units: Units, order: Sequence[int], ops: list[str], joins: set[int]
) -> Iterator[_ResidualBlock]:
    """Yield the attention blocks among the ordered units.

    A block ends at the first sum after an attention op that also reads something from before that op.
    """
    position_of = {at: position for position, at in enumerate(order)}
    attention = None
    for position, at in enumerate(order):
        if attention is None and _is_attention(ops[position]):
            attention = position
        elif attention is not None and position in joins:
            made = {name: position_of.get(units.producer.get(name, -1), -1) for name in units.items[at].reads}
            stream = min(made, key=made.__getitem__)
            if made[stream] < attention:
                # A fused Add and norm gives the stream as a later output, and opens the layer itself.
                producer = units.graph.producer_node(stream)
                opens = producer is not None and _is_a_sum(producer.op_type) and producer.output[0] != stream
                yield _ResidualBlock(max(0, made[stream] + (0 if opens else 1)), position)
                attention = None


def _is_attention(op_type: str) -> bool:
    return op_type == "Softmax" or op_type.endswith("Attention")


def _is_a_sum(op_type: str) -> bool:
    return op_type in ("Add", "Sum", "QLinearAdd") or op_type.startswith("Skip")


def _is_a_product(op_type: str) -> bool:
    return any(stem in op_type for stem in ("MatMul", "Gemm", "Conv", "Einsum", "MoE"))
