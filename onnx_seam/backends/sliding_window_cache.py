"""GroupQueryAttention's cache that holds only a sliding window, and so never grows."""

from __future__ import annotations

from typing import Any

from onnx import ModelProto, NodeProto, TensorProto, helper

from onnx_seam.graph import protos
from onnx_seam.graph.editing import unused_name

_LAST_INDEX, _CACHE_OUTPUTS, _ROW_AXIS = 5, (1, 2), 2


def window_of(node: NodeProto) -> int | None:
    """Return the window, which is the least length of the cache, if the node has such a cache."""
    if node.op_type != "GroupQueryAttention" or not protos.attribute(node, "sliding_window_cache", 0):
        return None
    window = protos.attribute(node, "local_window_size", -1)
    return int(window) if window > 0 else None


def settle_unused_rows(model: ModelProto) -> None:
    """The op leaves whatever was in memory in the rows that it has not filled. Repeat the last filled one."""
    for graph in list(protos.all_graphs(model))[::-1]:  # a body before the node that holds it is copied
        if any(map(window_of, graph.node)):
            taken = protos.all_names(model)
            nodes = [each for node in graph.node for each in _settled(protos.copied(node), taken)]
            del graph.node[:]
            graph.node.extend(nodes)


def _settled(attention: NodeProto, taken: set[str]) -> list[NodeProto]:
    nodes, window = [attention], window_of(attention)

    def op(op_type: str, *inputs: str, **attributes: Any) -> str:
        made = unused_name(f"{attention.output[0]}/rows", taken)
        taken.add(made)
        nodes.append(helper.make_node(op_type, inputs, [made], **attributes))
        return made

    def number(value: int) -> str:
        return op("Constant", value_int=value)

    def along(axis: int, values: str) -> str:
        return op("Reshape", values, op("Constant", value_ints=[-1, *[1] * (3 - axis)]))

    for position, name in enumerate(attention.output):
        if window is None or position not in _CACHE_OUTPUTS or not name:
            continue
        raw = attention.output[position] = unused_name(f"{name}/unsettled", taken)
        shape, one = op("Shape", raw), number(1)
        capacity = op("Gather", shape, number(_ROW_AXIS))
        last = along(0, op("Cast", attention.input[_LAST_INDEX], to=TensorProto.INT64))
        # Each time that the cache overflows, it drops all the rows that have left the window.
        dropped = op("Sub", capacity, number(window - 1))
        after_dropping = op("Add", op("Mod", op("Sub", last, capacity), dropped), number(window - 1))
        last_filled = op("Max", op("Min", last, after_dropping), number(0))
        rows = op("Min", along(_ROW_AXIS, op("Range", number(0), capacity, one)), last_filled)
        nodes.append(
            helper.make_node("GatherElements", [raw, op("Expand", rows, shape)], [name], axis=_ROW_AXIS)
        )
    return nodes
