"""The structure of a quantised graph: which ops its QuantizeLinear (Q) and DequantizeLinear (DQ) nodes serve.

In the QDQ form an op stays a float op, between DQ and Q nodes that a device fuses with it into a *group*.
The QOperator form has integer ops such as QLinearConv. Dynamic quantisation spells one op as several nodes.
Scales and zero points are in `quantization.py`.
"""

from __future__ import annotations

import re
from collections.abc import Container, Iterable, Iterator, Mapping

from onnx import NodeProto

from onnx_seam.graph import protos
from onnx_seam.graph.index import Graph
from onnx_seam.graph.ops import CONVERTERS, DEQUANTIZE, QUANTIZE, SCALE_PRESERVING
from onnx_seam.graph.quantization import DYNAMIC_QUANTIZE, INTEGER_PRODUCTS, QUANTIZING_OPS, float_op

_FUSED_ACTIVATIONS = ("Relu", "Clip")
_QUANTIZER_SUFFIX = re.compile("(_output)?_quantized$|_QuantizeLinear_Input$")  # as onnxruntime names results
DYNAMIC_STEPS = (DYNAMIC_QUANTIZE, *INTEGER_PRODUCTS)
_TYPE_CONVERSIONS = (QUANTIZE, DEQUANTIZE, DYNAMIC_QUANTIZE, "Cast")


# QDQ groups, which a split must keep whole


def find_groups(graph: Graph) -> dict[int, list[int]]:
    """Map each quantised op to its group: itself, any activation fused into it, and its Q nodes."""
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
        if len(after) == 1 and can_fuse(graph, after[0], _FUSED_ACTIVATIONS):
            members, after = [index, after[0]], readers(after[0])
        if quantizers := [reader for reader in after if can_fuse(graph, reader, (QUANTIZE,))]:
            groups[index] = members + quantizers
    return groups


def absorbed_nodes(graph: Graph, groups: Mapping[int, list[int]]) -> set[int]:
    """Return the DQ nodes that feed groups, which a device runs as part of those."""
    found = {index for op in groups for index in _dequantizers(graph, op)}
    # Some exporters keep a float weight and quantise it in the graph.
    before = [index for dequantizer in found for index in graph.predecessors(dequantizer)]
    return found.union(i for i in before if i in graph.constant and graph.nodes[i].op_type == QUANTIZE)


def quantized_edges(graph: Graph, groups: Mapping[int, list[int]]) -> dict[str, str]:
    """Map each float tensor in a group to the quantised one at the group's edge, which the device sees."""
    found: dict[str, str] = {}
    for op, group in groups.items():
        for index in _dequantizers(graph, op):
            found[graph.writes[index][0]] = graph.reads[index][0]
        for index in reversed(group[1:]):
            made = graph.writes[index][0]
            found[graph.reads[index][0]] = found.get(made, made)
    return found


def quantized_cut_points(graph: Graph, groups: Mapping[int, list[int]], name: str) -> list[str]:
    """Return the quantised tensors to cut at in place of a float one in a group; for any other, itself."""
    index = graph.producer[name]
    node = graph.nodes[index]
    if node.op_type == DEQUANTIZE:
        return [node.input[0]] if node.input[0] in graph.producer else [name]
    members = next((each for each in groups.values() if index in each and node.op_type != QUANTIZE), [])
    return [graph.writes[at][0] for at in members if graph.nodes[at].op_type == QUANTIZE] or [name]


def can_fuse(graph: Graph, index: int, op_types: tuple[str, ...]) -> bool:
    """Tell whether a node can fuse into the one before: it is one of these ops, with stored parameters."""
    node = graph.nodes[index]
    return node.op_type in op_types and all(
        name in graph.weights or is_made_by(graph, "Constant", name) for name in node.input[1:] if name
    )


def _dequantizers(graph: Graph, reader: int) -> list[int]:
    return [index for index in graph.predecessors(reader) if graph.nodes[index].op_type == DEQUANTIZE]


# Which ops were chosen to be quantised, and which merely lie between such ops


def quantized_op_outputs(graphs: Iterable[Graph]) -> set[str]:
    """Return the outputs of the ops that were chosen to be quantised, in the parts of one model.

    An op without weights looks the same whether it was chosen or its neighbours were. It counts only if
    there is a Q node that no op with a quantised weight accounts for. The Q and DQ nodes count too.
    """
    nodes = [(graph, graph.nodes[at]) for graph in graphs for at in graph.live if at not in graph.constant]
    found = {name for graph, node in nodes if _has_quantized_weight(graph, node) for name in node.output}
    if _has_quantizer_away_from([node for _, node in nodes], found):
        found.update(
            name for graph, node in nodes if _is_between_dq_and_q(graph, node) for name in node.output
        )
    return found


def quantized_op_types(graph: Graph) -> dict[str, str]:
    """Return the float op of each node with a quantised weight, by its first output, for a summary.

    If there is no such node, return those that read quantised activations.
    """
    with_weights: dict[str, str] = {}
    without_weights: dict[str, str] = {}
    for node, made in zip(graph.nodes, graph.writes, strict=True):
        op = node.op_type
        if op in _TYPE_CONVERSIONS or not made:
            continue
        if _has_quantized_weight(graph, node) or _gathers_quantized_rows(graph, node):
            with_weights[made[0]] = float_op(op) if op in QUANTIZING_OPS else op
        elif dequantized_inputs(graph, node):
            without_weights[made[0]] = op
    return with_weights or without_weights


def newly_quantized(source: Graph, part: Graph) -> list[str]:
    """Return the ops that are quantised in a part, and that its source computes in floats."""
    with_bodies = _with_quantized_bodies(part)
    if with_bodies and _with_quantized_bodies(source):
        with_bodies = []
    if QUANTIZING_OPS.isdisjoint(part.op_types):
        return with_bodies
    found = quantized_op_types(part)
    if QUANTIZING_OPS.isdisjoint(source.op_types):
        return [*found.values(), *with_bodies] or [op for op in part.op_types if op == QUANTIZE]

    def is_float_in_source(name: str) -> bool:
        """A name that the source lacks may be a shard's or a rewrite's, so a quantiser's suffix is needed."""
        node = source.producer_node(name) or source.producer_node(_QUANTIZER_SUFFIX.sub("", name))
        if node is None or node.op_type in (*QUANTIZING_OPS, "Gather"):
            return False
        return not dequantized_inputs(source, node)

    return [op for name, op in found.items() if is_float_in_source(name)] + with_bodies


def _with_quantized_bodies(graph: Graph) -> list[str]:
    """Return each If, Loop or Scan whose bodies quantise, or read a weight that was quantised outside."""
    return [
        op
        for index, op in enumerate(graph.op_types)
        if op in ("If", "Loop", "Scan")
        and (quantizes_in_a_body(graph, [index]) or graph.constant.intersection(_dequantizers(graph, index)))
    ]


def quantizes_in_a_body(graph: Graph, nodes: Iterable[int]) -> bool:
    """Tell whether any of these nodes has a body in which values are quantised."""
    inner = (node for at in nodes for body in protos.bodies(graph.nodes[at]) for node in body.node)
    return any(node.op_type in QUANTIZING_OPS for node in protos.nested_nodes(inner))


def has_quantizer(graph: Graph, nodes: list[int]) -> bool:
    """Tell whether any of these nodes makes or reads quantised values."""
    return any(graph.op_types[at] in QUANTIZING_OPS for at in nodes) or quantizes_in_a_body(graph, nodes)


def is_added_by_conversion(graph: Graph, node: NodeProto) -> bool:
    """Tell whether a node is of a kind that quantising a model, or casting it, puts in."""
    if node.op_type == "Mul":  # dynamic quantisation returns to floats with these
        makers = (graph.producer_node(graph.origin(name, ("Cast",))) for name in node.input)
        return any(maker is not None and maker.op_type in QUANTIZING_OPS for maker in makers)
    return node.op_type in _TYPE_CONVERSIONS or node.op_type in QUANTIZING_OPS


def round_trips(graph: Graph, name: str, quantized_outputs: Container[str]) -> Iterator[str]:
    """Yield the inner tensors that `name` becomes through a Q and a DQ, on its way into a quantised op."""
    for quantizer in readers_of(graph, name, QUANTIZE):
        for dequantizer in readers_of(graph, quantizer.output[0], DEQUANTIZE):
            result = dequantizer.output[0]
            is_needed = any(node.output[0] in quantized_outputs for node in readers_of(graph, result))
            if is_needed and result not in graph.outputs:
                yield result


def _has_quantized_weight(graph: Graph, node: NodeProto) -> bool:
    return node.op_type in QUANTIZING_OPS or any(map(graph.is_constant, dequantized_inputs(graph, node)))


def _gathers_quantized_rows(graph: Graph, node: NodeProto) -> bool:
    """Tell whether a node looks up rows of an integer table, which a DQ then turns into floats."""
    return (
        node.op_type == "Gather"
        and bool(readers_of(graph, node.output[0], DEQUANTIZE))
        and graph.is_constant(node.input[0])
    )


def _has_quantizer_away_from(nodes: list[NodeProto], op_outputs: set[str]) -> bool:
    """Tell whether some inner Q and DQ pair has none of these ops on either side."""
    made, following = set[str](), dict[str, list[str]]()
    for node in nodes:
        made.update(node.output)
        for name in node.input:
            following.setdefault(name, []).extend(node.output[:1])
    for node in (node for node in nodes if node.op_type == QUANTIZE and node.input[0] in made):
        dequantized = following.get(node.output[0], ())
        after = [name for each in dequantized for name in following.get(each, ())]
        if after and op_outputs.isdisjoint([node.input[0], *after]):
            return True
    return False


def _is_between_dq_and_q(graph: Graph, node: NodeProto) -> bool:
    """Tell whether an op computes only on the outputs of DQ nodes, and only for Q nodes.

    An op that only moves values is left out: it is quantised only if the op before it is.
    """
    if node.op_type in CONVERTERS or node.op_type in SCALE_PRESERVING:
        return False
    activations = [name for name in node.input if name and not graph.is_constant(name)]
    readers = [each for name in node.output for each in readers_of(graph, name) if each.op_type != "Shape"]
    return (
        bool(activations and readers)
        and all(is_made_by(graph, DEQUANTIZE, name) for name in activations)
        and all(each.op_type == QUANTIZE for each in readers)
    )


# Dynamic quantisation: DynamicQuantizeLinear, an integer product, a Cast, and a Mul by the two scales


def is_intermediate_step(graph: Graph, node: NodeProto) -> bool:
    """Tell whether a node only converts a value, or is an inner step of a dynamically quantised op."""
    multiplies_scales = node.op_type == "Mul" and is_made_by(graph, DYNAMIC_QUANTIZE, *node.input)
    return multiplies_scales or node.op_type in CONVERTERS or node.op_type in DYNAMIC_STEPS


def integer_product(graph: Graph, nodes: list[int]) -> NodeProto | None:
    """Return the last MatMulInteger or ConvInteger among the nodes, if there is one."""
    return next((graph.nodes[at] for at in nodes[::-1] if graph.nodes[at].op_type in INTEGER_PRODUCTS), None)


def is_accumulator(graph: Graph, name: str) -> bool:
    """Tell whether a tensor holds an integer product's sums, which have yet to be scaled."""
    maker = graph.producer_node(graph.origin(name, ("Cast",)))
    return maker is not None and maker.op_type in INTEGER_PRODUCTS


# A node's neighbours


def dequantized_inputs(graph: Graph, node: NodeProto) -> list[str]:
    """Return those of a node's inputs that DQ nodes make."""
    return [name for name in node.input if is_made_by(graph, DEQUANTIZE, name)]


def is_made_by(graph: Graph, op_type: str, *names: str) -> bool:
    """Tell whether this op makes any of the tensors."""
    return any(getattr(graph.producer_node(name), "op_type", None) == op_type for name in names)


def readers_of(graph: Graph, name: str, op_type: str | None = None) -> list[NodeProto]:
    """Return the nodes that read a tensor and have an output, or only those of one op."""
    return [node for node in graph.reader_nodes(name) if node.output and op_type in (None, node.op_type)]
