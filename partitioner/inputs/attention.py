"""What a fused attention node says about its cache."""

from __future__ import annotations

from collections.abc import Callable

from onnx import NodeProto

from partitioner.model import protos

# By domain and op: the operands that hold the past keys and the past values.
CACHE_OPERANDS = {
    ("com.microsoft", "GroupQueryAttention"): (3, 4),
    ("com.microsoft", "SparseAttention"): (3, 4),
    ("com.microsoft", "MultiHeadAttention"): (6, 7),
    ("", "Attention"): (4, 5),
}
_QUERY, _KEY, _VALUE = range(3)

LastAxis = Callable[[str], tuple[int, bool] | None]  # its size, and whether that is one head's alone


def head_size(attention: NodeProto, cache_operand: int, last_axis: LastAxis) -> int | None:
    """Return the last size of a cache: the width of what is appended to it, over the number of heads."""
    is_values = CACHE_OPERANDS[protos.domain_of(attention), attention.op_type].index(cache_operand)
    query_heads = protos.attribute(attention, "num_heads", 0) or protos.attribute(attention, "q_num_heads", 0)
    heads = protos.attribute(attention, "kv_num_heads", query_heads)
    if attention.input[_KEY]:
        # Keys are as wide as queries. Values mostly are too, so they serve where neither is known.
        order = (_VALUE, _KEY, _QUERY) if is_values else (_KEY, _QUERY, _VALUE)
        operands = [(at, query_heads if at == _QUERY else heads) for at in order]
    else:  # all three are packed into the query
        operands = [(_QUERY, query_heads + 2 * heads)]
    for position, count in operands:
        width, is_one_head = last_axis(attention.input[position]) or (0, False)
        if width and (is_one_head or count > 0):
            return width if is_one_head else width // count
    return None
