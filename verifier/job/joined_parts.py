"""A chain's parts as one graph, in which the roles of its inputs can be found."""

from __future__ import annotations

from onnx_seam.chain.parts import Part, made_by
from onnx_seam.graph import protos
from onnx_seam.graph.editing import claim_name, rename_tensors
from onnx_seam.graph.index import Graph


def joined(parts: list[Part]) -> Graph:
    """Put the parts' nodes together. The graph is only to be read: its weights lie in several places."""
    if len(parts) == 1:
        return parts[0].graph
    proto, made = protos.copied(parts[0].model.proto), made_by(parts)
    proto.graph.Clear()
    shared = {name for part in parts for name in (*part.inputs, *part.outputs)}
    taken, listed = set(shared), set[str]()
    for part in parts:
        graph = protos.copied(part.model.proto.graph)
        inner = sorted({*part.graph.producer, *part.graph.weights} - shared)
        rename_tensors(graph, {name: claim_name(name, taken) for name in inner})
        proto.graph.node.extend(node for node in graph.node if listed.isdisjoint(node.output))
        proto.graph.initializer.extend(graph.initializer)
        proto.graph.input.extend(v for v in graph.input if v.name in part.inputs.keys() - made - listed)
        proto.graph.output.extend(value for value in graph.output if value.name not in listed)
        listed |= {*part.inputs, *part.outputs}
    return Graph(parts[0].model.with_proto(proto, "the parts"))
