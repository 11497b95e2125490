"""Where a part's layers end. A layer is an op with its weights and its own quantisation or casts."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator
from typing import NamedTuple

from onnx import NodeProto

from onnx_seam.graph.index import Graph
from onnx_seam.graph.ops import CONVERTERS
from onnx_seam.graph.qdq import is_made_by, readers_of
from onnx_seam.graph.quantization import INTEGER_PRODUCTS, plain_op

_INTEGER_STEPS = ("DynamicQuantizeLinear", *INTEGER_PRODUCTS)


class LayerEnd(NamedTuple):
    """One value under all its names: first as its op makes it, and last as the layer leaves it."""

    names: list[str]
    is_quantized: bool  # its op has a quantised weight or result

    @property
    def made(self) -> str:
        return self.names[0]

    @property
    def last(self) -> str:
        return self.names[-1]


def layer_ends(
    part: Graph, source: Graph, halves: Container[str], quantized: Container[str]
) -> Iterator[LayerEnd]:
    """Yield, in run order, each tensor of the part that may have a counterpart in the source.

    `quantized` has the outputs of its quantised ops.
    """
    taken, live = set[str](), set(part.live)
    for index in part.live:
        node = part.nodes[index]
        for name in part.writes[index]:
            is_used = name in part.outputs or (name in part.readers and index not in part.constant)
            is_step = _is_step(part, node) and name not in source.producer
            if is_used and name not in taken and (name in part.outputs or not is_step):
                names = _followed(part, source, halves, quantized, live, name)
                end = LayerEnd(names, name in quantized or _any_made_by(part, "QuantizeLinear", names[1:]))
                taken.update(end.names)
                yield end


def _is_step(part: Graph, node: NodeProto) -> bool:
    """Tell whether a node only converts, or is on the way through a dynamically quantised op."""
    joins_scales = node.op_type == "Mul" and _any_made_by(part, "DynamicQuantizeLinear", node.input)
    return joins_scales or node.op_type in (*CONVERTERS, *_INTEGER_STEPS)


def _any_made_by(part: Graph, op_type: str, tensors: Iterable[str]) -> bool:
    return any(is_made_by(part, op_type, name) for name in tensors)


def _followed(
    part: Graph, source: Graph, halves: Container[str], quantized: Container[str], live: set[int], name: str
) -> list[str]:
    """Follow a tensor through the converters that belong to its op, or that lead to a name of the source."""

    def readers(tensor: str) -> list[NodeProto]:
        nodes = (part.nodes[at] for at in part.readers.get(tensor, ()) if at in live)
        return [node for node in nodes if node.op_type != "Shape"]

    names, steps = [name], []
    while names[-1] not in part.outputs:
        step = next((node for node in readers(names[-1]) if node.op_type in CONVERTERS), None)
        if step is None or step.input[0] != names[-1]:
            break
        if source.has_tensor(step.output[0]) and any(map(source.has_tensor, names)):
            break  # each name of the source ends a layer
        names.append(step.output[0])
        steps.append(step)
    node = part.nodes[part.producer[name]]
    is_quantized = name in quantized
    if not is_quantized and _any_made_by(part, "DequantizeLinear", node.input):
        # An op that merely lies between quantised ones leaves the next quantiser to the op that needs it.
        is_plain = getattr(source.producer_node(name), "op_type", node.op_type) == node.op_type
        after = [each.output[0] in quantized for each in readers(names[-1]) if steps]
        is_quantized = not (is_plain and any(after))
    own = 1
    for at, step in enumerate(steps):
        is_alone = all(each.op_type in CONVERTERS for each in readers(names[at]))
        belongs = names[at] in halves if step.op_type == "Cast" else is_quantized and is_alone
        if source.has_tensor(names[at + 1]) or (belongs and step.op_type != "Identity" and own == at + 1):
            own = at + 2
    return names[:own]


def requantized(part: Graph, name: str, quantized: Container[str]) -> Iterator[str]:
    """Yield what a tensor becomes through a quantiser and back, where a quantised op needs that."""
    for quantizer in readers_of(part, name):
        for node in readers_of(part, quantizer.output[0]) if quantizer.op_type == "QuantizeLinear" else ():
            is_needed = any(each.output[0] in quantized for each in readers_of(part, node.output[0]))
            if node.op_type == "DequantizeLinear" and is_needed and node.output[0] not in part.outputs:
                yield node.output[0]


def main_node(source: Graph, theirs: list[int], part: Graph, ours: list[int]) -> int:
    """Of the source's nodes in a layer, return the one that the part's op stands for, or else the last."""
    working = [at for at in theirs if at not in source.constant] or theirs
    ops = [plain_op(part.nodes[at].op_type) for at in ours if at not in part.constant]
    is_rescaled = any(part.nodes[at].op_type in _INTEGER_STEPS for at in ours)
    products = [op for op in ops if op in ("Conv", "MatMul", "Gemm")]
    last = [op for op in ops if op not in CONVERTERS][-1:]
    wanted = [*([] if is_rescaled else last), *reversed(products)]
    found = (at for op in wanted for at in reversed(working) if source.nodes[at].op_type in family(op))
    return next(found, working[-1])


def family(op_type: str | None) -> tuple[str | None, ...]:
    """Return the ops that converters put in each other's place."""
    return ("MatMul", "Gemm") if op_type in ("MatMul", "Gemm") else (op_type,)


def integer_product(part: Graph, nodes: list[int]) -> NodeProto | None:
    """Return the op for which a dynamically quantised layer stands. A Mul or an Add ends such a layer."""
    return next((part.nodes[at] for at in nodes[::-1] if part.nodes[at].op_type in INTEGER_PRODUCTS), None)


def is_accumulator(part: Graph, name: str) -> bool:
    """Tell whether a tensor holds an integer product's sums, which have yet to be scaled."""
    maker = part.producer_node(part.origin(name, ("Cast",)))
    return maker is not None and maker.op_type in INTEGER_PRODUCTS


def awaits_bias(part: Graph, name: str, source: Graph, tensor: str) -> bool:
    """Tell whether the part has yet to add a bias that the source's op has built in, or that a fold made."""
    has_bias = any(source.nodes[source.producer[tensor]].input[2:])
    if has_bias and any(tensor in node.output for node in readers_of(part, name)):
        return True  # whatever that node does in place of adding it
    is_due = _gets_bias(part, name) and not _any_made_by(part, "Add", [name])
    return is_due and (has_bias or not _gets_bias(source, tensor))


def _gets_bias(graph: Graph, name: str) -> bool:
    adding = (node for node in readers_of(graph, name) if node.op_type == "Add")
    return any(graph.is_constant(operand) for node in adding for operand in node.input)
