"""Find the groups DequantizeLinear -> op -> QuantizeLinear, which a device runs as one integer op."""

from __future__ import annotations

from collections.abc import Mapping

from partitioner.model.graph import Graph

QUANTIZE, DEQUANTIZE = "QuantizeLinear", "DequantizeLinear"
_FUSED_ACTIVATIONS = ("Relu", "Clip")


def find_groups(graph: Graph) -> dict[int, list[int]]:
    """Map each quantised op to itself, any activation fused into it, and its QuantizeLinear nodes."""
    if DEQUANTIZE not in graph.op_types:
        return {}
    live = set(graph.live)

    def readers(index: int) -> list[int]:
        return [reader for reader in dict.fromkeys(graph.successors(index)) if reader in live]

    groups: dict[int, list[int]] = {}
    for index in graph.live:
        op_type = graph.nodes[index].op_type
        if op_type in (QUANTIZE, DEQUANTIZE) or index in graph.constant:
            continue
        if not any(graph.nodes[before].op_type == DEQUANTIZE for before in graph.predecessors(index)):
            continue
        members, after = [index], readers(index)
        if len(after) == 1 and follows(graph, after[0], _FUSED_ACTIVATIONS):
            members, after = [index, after[0]], readers(after[0])
        if quantizers := [reader for reader in after if follows(graph, reader, (QUANTIZE,))]:
            groups[index] = members + quantizers
    return groups


def quantised_form(graph: Graph, groups: Mapping[int, list[int]], name: str) -> list[str]:
    """Return the quantised tensors that stand for a float one inside a group. Any other stands for itself."""
    index = graph.producer[name]
    node = graph.nodes[index]
    if node.op_type == DEQUANTIZE:
        return [node.input[0]] if node.input[0] in graph.producer else [name]
    members = next((each for each in groups.values() if index in each and node.op_type != QUANTIZE), [])
    return [graph.writes[at][0] for at in members if graph.nodes[at].op_type == QUANTIZE] or [name]


def follows(graph: Graph, index: int, op_types: tuple[str, ...]) -> bool:
    """Tell whether a node is one of these ops, with plain weights for all operands but the first."""
    node = graph.nodes[index]
    return node.op_type in op_types and all(
        name in graph.weights
        or (name in graph.producer and graph.nodes[graph.producer[name]].op_type == "Constant")
        for name in node.input[1:]
        if name
    )
