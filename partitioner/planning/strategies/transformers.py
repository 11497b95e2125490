"""Find a transformer's layers in a line of units, by their wiring and not by their names.

The residual stream is as narrow after a layer's attention as after the whole layer, so width cannot tell.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from partitioner.planning.strategies.units import Units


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
