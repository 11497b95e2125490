"""Line units up so that little is alive at any point, since size strategies cut that line."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from partitioner.planning.strategies.units import Units

_SHRINKS = 8


def widths(units: Units, members: Sequence[int], crossing: Callable[[str], int]) -> list[int]:
    """Return the bytes that would cross before each member, and after the last."""
    position = {at: place for place, at in enumerate(members)}
    last_read = {name: place for place, at in enumerate(members) for name in units.items[at].reads}
    changes = [0] * (len(members) + 1)
    for name, place in last_read.items():
        if (made := position.get(units.maker.get(name, -1))) is not None:
            size = crossing(name)
            changes[made + 1] += size
            changes[place + 1] -= size
    return list(itertools.accumulate(changes))


def narrow_order(units: Units, members: list[int], crossing: Callable[[str], int]) -> list[int]:
    """Keep the file's order, unless making each tensor just before it is needed is clearly narrower."""
    if len(members) < 3 or all(a in units.before[b] for a, b in itertools.pairwise(members)):
        return members  # there is no other
    other = _on_demand(units, members, crossing)
    return (
        other
        if sum(widths(units, other, crossing)) < 0.95 * sum(widths(units, members, crossing))
        else members
    )


def _on_demand(units: Units, members: list[int], crossing: Callable[[str], int]) -> list[int]:
    """Go depth first from the ends, along the longest path first."""
    depth: dict[int, int] = {}
    for at in members:
        depth[at] = 1 + max((depth.get(before, 0) for before in units.before[at]), default=0)
    pending = sorted(members, key=depth.__getitem__)
    order: dict[int, None] = {}
    opened = set()
    while pending:
        at = pending.pop()
        if at in order:
            continue
        missing = [] if at in opened else [b for b in units.before[at] if b in depth and b not in order]
        if missing:
            opened.add(at)
            pending += [at, *sorted(missing, key=depth.__getitem__)]
            continue
        order[at] = None
        # A reader that boils one tensor down, as Shape does, goes at once so as not to keep it alive.
        for name in units.made[at]:
            for reader in units.readers[name]:
                is_alone = reader in depth and len(units.items[reader].reads) == 1
                if is_alone and sum(map(crossing, units.made[reader])) * _SHRINKS <= crossing(name):
                    pending.append(reader)
    return list(order)


class _Block(NamedTuple):
    """A branch off the residual stream, by its places in the line."""

    start: int
    end: int  # of the Add that joins it to the stream again


def inside_layers(units: Units, line: Sequence[int]) -> list[bool]:
    """Tell, for the place before each member and after the last, whether a cut there divides a layer."""
    ops = [units.graph.op_types[units.items[at].own[0]] for at in line]
    if not any(map(_is_attention, set(ops))):
        return [False] * (len(line) + 1)
    joins = [
        place for place, at in enumerate(line) if _is_a_sum(ops[place]) and len(units.items[at].reads) > 1
    ]
    starts: list[int] = []
    end = 0
    for block in _attention_blocks(units, line, ops, set(joins)):
        # With no feed-forward block since the last attention, it is the same layer's cross-attention.
        if not starts or any(map(_is_a_product, ops[end : block.start])):
            starts.append(block.start)
        end = block.end
    inside = [False] * (len(line) + 1)
    if starts:
        products = (place for place in range(end, len(line)) if _is_a_product(ops[place]))
        feed_forward = next(products, len(line))
        last = next((place for place in joins if place > feed_forward), end)
        inside[starts[0] : last + 1] = [True] * (last + 1 - starts[0])
    for start in starts:
        inside[start] = False
    return inside


def _attention_blocks(units: Units, line: Sequence[int], ops: list[str], joins: set[int]) -> Iterator[_Block]:
    """A block ends at the first sum after an attention op that also reads something from before that op."""
    position = {at: place for place, at in enumerate(line)}
    attention = None
    for place, at in enumerate(line):
        if attention is None and _is_attention(ops[place]):
            attention = place
        elif attention is not None and place in joins:
            made = {name: position.get(units.maker.get(name, -1), -1) for name in units.items[at].reads}
            stream = min(made, key=made.__getitem__)
            if made[stream] < attention:
                # A fused Add and norm gives the stream as a later output, and opens the layer itself.
                maker = units.graph.maker(stream)
                opens = maker is not None and _is_a_sum(maker.op_type) and maker.output[0] != stream
                yield _Block(max(0, made[stream] + (0 if opens else 1)), place)
                attention = None


def _is_attention(op_type: str) -> bool:
    return op_type == "Softmax" or op_type.endswith("Attention")


def _is_a_sum(op_type: str) -> bool:
    return op_type in ("Add", "Sum", "QLinearAdd") or op_type.startswith("Skip")


def _is_a_product(op_type: str) -> bool:
    return any(stem in op_type for stem in ("MatMul", "Gemm", "Conv", "Einsum", "MoE"))
