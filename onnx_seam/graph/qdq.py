"""Analysis of QuantizeLinear and DequantizeLinear nodes: which ops they make integer ops of."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from onnx import NodeProto

from onnx_seam.graph.index import Graph
from onnx_seam.graph.ops import CONVERTERS, DEQUANTIZE, QUANTIZE, SCALE_PRESERVING
from onnx_seam.graph.quantization import QUANTIZING_OPS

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
        if not _dequantizers(graph, index):
            continue
        members, after = [index], readers(index)
        if len(after) == 1 and follows(graph, after[0], _FUSED_ACTIVATIONS):
            members, after = [index, after[0]], readers(after[0])
        if quantizers := [reader for reader in after if follows(graph, reader, (QUANTIZE,))]:
            groups[index] = members + quantizers
    return groups


def absorbed_nodes(graph: Graph, groups: Mapping[int, list[int]]) -> set[int]:
    """Return the DequantizeLinear nodes that feed groups, which a device runs as part of those."""
    found = {index for leader in groups for index in _dequantizers(graph, leader)}
    # Some exporters keep a float weight and quantise it in the graph.
    before = [index for dequantizer in found for index in graph.predecessors(dequantizer)]
    return found.union(i for i in before if i in graph.constant and graph.nodes[i].op_type == QUANTIZE)


def stand_ins(graph: Graph, groups: Mapping[int, list[int]]) -> dict[str, str]:
    """Map each float tensor in a group to the quantised one at the group's edge, which the device sees."""
    found: dict[str, str] = {}
    for leader, group in groups.items():
        for index in _dequantizers(graph, leader):
            found[graph.writes[index][0]] = graph.reads[index][0]
        for index in reversed(group[1:]):
            made = graph.writes[index][0]
            found[graph.reads[index][0]] = found.get(made, made)
    return found


def _dequantizers(graph: Graph, reader: int) -> list[int]:
    return [index for index in graph.predecessors(reader) if graph.nodes[index].op_type == DEQUANTIZE]


def quantized_form(graph: Graph, groups: Mapping[int, list[int]], name: str) -> list[str]:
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


def quantized_ops(parts: Iterable[Graph]) -> set[str]:
    """Return the outputs of the ops that the quantisers around them are there for."""
    nodes = [(part, part.nodes[at]) for part in parts for at in part.live if at not in part.constant]
    found = {name for part, node in nodes if _has_quantized_weight(part, node) for name in node.output}
    if _has_unexplained_quantizer([node for _, node in nodes], found):
        found.update(name for part, node in nodes if _is_wrapped(part, node) for name in node.output)
    return found


def readers_of(part: Graph, name: str) -> list[NodeProto]:
    return [part.nodes[at] for at in part.readers.get(name, ()) if part.nodes[at].output]


def is_made_by(part: Graph, op_type: str, name: str) -> bool:
    return getattr(part.producer_node(name), "op_type", None) == op_type


def _has_quantized_weight(part: Graph, node: NodeProto) -> bool:
    weights = filter(part.is_constant, node.input)
    return node.op_type in QUANTIZING_OPS or any(is_made_by(part, "DequantizeLinear", n) for n in weights)


def _has_unexplained_quantizer(nodes: list[NodeProto], weighted: set[str]) -> bool:
    """One with no quantised weight on either side shows that ops without weights were chosen too."""
    made, following = set[str](), dict[str, list[str]]()
    for node in nodes:
        made.update(node.output)
        for name in node.input:
            following.setdefault(name, []).extend(node.output[:1])
    for node in (node for node in nodes if node.op_type == "QuantizeLinear" and node.input[0] in made):
        after = [
            name for restored in following.get(node.output[0], ()) for name in following.get(restored, ())
        ]
        if after and weighted.isdisjoint([node.input[0], *after]):
            return True
    return False


def _is_wrapped(part: Graph, node: NodeProto) -> bool:
    """An op that only moves values is left out: it is quantised only if the op before it is."""
    if node.op_type in CONVERTERS or node.op_type in SCALE_PRESERVING:
        return False
    flowing = [name for name in node.input if name and not part.is_constant(name)]
    readers = [each for name in node.output for each in readers_of(part, name) if each.op_type != "Shape"]
    return (
        bool(flowing and readers)
        and all(is_made_by(part, "DequantizeLinear", name) for name in flowing)
        and all(each.op_type == "QuantizeLinear" for each in readers)
    )
