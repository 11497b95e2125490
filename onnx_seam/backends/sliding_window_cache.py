"""GroupQueryAttention's cache that holds only a sliding window, and so never grows."""

from __future__ import annotations

from onnx import ModelProto, NodeProto, TensorProto

from onnx_seam.graph import protos
from onnx_seam.graph.editing import NodeList, claim_name, replace_nodes

_SEQLENS_INPUT = 5  # seqlens_k: the index of each sequence's last token
_CACHE_OUTPUTS, _ROW_AXIS = (1, 2), 2


def window_of(node: NodeProto) -> int | None:
    """Return the window, which is the least length of the cache, if the node has such a cache."""
    if node.op_type != "GroupQueryAttention" or not protos.attribute(node, "sliding_window_cache", 0):
        return None
    window = protos.attribute(node, "local_window_size", -1)
    return int(window) if window > 0 else None


def fill_unused_rows(model: ModelProto) -> None:
    """Make such caches repeatable, by copying the last row that the op has written over the unused ones.

    The op leaves whatever was in memory in those rows.
    """
    for graph in list(protos.all_graphs(model))[::-1]:  # a body before the node that holds it is copied
        if any(map(window_of, graph.node)):
            taken = protos.all_names(model)
            replace_nodes(graph, [each for node in graph.node for each in (node, *_row_fillers(node, taken))])


def _row_fillers(attention: NodeProto, taken: set[str]) -> list[NodeProto]:
    """Rename a node's cache outputs, and return the nodes that make the filled caches from them."""
    if (window := window_of(attention)) is None:
        return []
    fillers = NodeList(f"{attention.output[0]}/rows", taken)
    op = fillers.add

    def number(value: int) -> str:
        return op("Constant", value_int=value)

    def along(axis: int, values: str) -> str:
        return op("Reshape", values, op("Constant", value_ints=[-1, *[1] * (3 - axis)]))

    for position, name in enumerate(attention.output):
        if position not in _CACHE_OUTPUTS or not name:
            continue
        raw = attention.output[position] = claim_name(f"{name}/unfilled", taken)
        shape, one = op("Shape", raw), number(1)
        capacity = op("Gather", shape, number(_ROW_AXIS))
        last = along(0, op("Cast", attention.input[_SEQLENS_INPUT], to=TensorProto.INT64))
        # Each time that the cache overflows, it drops all the rows that have left the window.
        dropped = op("Sub", capacity, number(window - 1))
        after_dropping = op("Add", op("Mod", op("Sub", last, capacity), dropped), number(window - 1))
        last_filled = op("Max", op("Min", last, after_dropping), number(0))
        rows = op("Min", along(_ROW_AXIS, op("Range", number(0), capacity, one)), last_filled)
        op("GatherElements", raw, op("Expand", rows, shape), output=name, axis=_ROW_AXIS)
    return fillers.nodes
