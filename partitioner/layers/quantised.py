"""Which of the parts' ops were quantised, and which merely lie between others that were.

In the QDQ form both look alike, unless the op has a quantised weight. So the chain as a whole has to tell.
"""

from __future__ import annotations

from collections.abc import Iterable

from onnx import NodeProto

from partitioner.model.graph import Graph
from partitioner.model.quantisation import CONVERTERS, MOVERS, QUANTISING_OPS


def quantised_ops(parts: Iterable[Graph]) -> set[str]:
    """Return the outputs of the ops that the quantisers around them are there for."""
    nodes = [(part, part.nodes[at]) for part in parts for at in part.live if at not in part.constant]
    found = {name for part, node in nodes if _has_quantised_weight(part, node) for name in node.output}
    if _has_unexplained_quantiser([node for _, node in nodes], found):
        found.update(name for part, node in nodes if _is_wrapped(part, node) for name in node.output)
    return found


def readers_of(part: Graph, name: str) -> list[NodeProto]:
    return [part.nodes[at] for at in part.readers.get(name, ()) if part.nodes[at].output]


def is_made_by(part: Graph, op_type: str, name: str) -> bool:
    return getattr(part.maker(name), "op_type", None) == op_type


def _has_quantised_weight(part: Graph, node: NodeProto) -> bool:
    weights = filter(part.is_constant, node.input)
    return node.op_type in QUANTISING_OPS or any(is_made_by(part, "DequantizeLinear", n) for n in weights)


def _has_unexplained_quantiser(nodes: list[NodeProto], weighted: set[str]) -> bool:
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
    if node.op_type in CONVERTERS or node.op_type in MOVERS:
        return False
    flowing = [name for name in node.input if name and not part.is_constant(name)]
    readers = [each for name in node.output for each in readers_of(part, name) if each.op_type != "Shape"]
    return (
        bool(flowing and readers)
        and all(is_made_by(part, "DequantizeLinear", name) for name in flowing)
        and all(each.op_type == "QuantizeLinear" for each in readers)
    )
