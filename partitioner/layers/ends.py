"""Where a part's layers end. A layer is an op with its weights and its own quantisation or casts."""

from __future__ import annotations

from collections.abc import Container, Iterator
from typing import NamedTuple

from onnx import NodeProto

from partitioner.model.graph import Graph
from partitioner.model.quantisation import QUANTISING_OPS, plain_op

CONVERTERS = ("QuantizeLinear", "DequantizeLinear", "Cast", "Identity")
_INTEGER_STEPS = ("DynamicQuantizeLinear", "MatMulInteger", "ConvInteger")


class End(NamedTuple):
    """One value under all its names: first as its op makes it, and last as the layer leaves it."""

    names: list[str]

    @property
    def made(self) -> str:
        return self.names[0]

    @property
    def last(self) -> str:
        return self.names[-1]


def layer_ends(part: Graph, source: Graph, halves: Container[str]) -> Iterator[End]:
    """Yield, in run order, each tensor of the part that may have a counterpart in the source."""
    taken, live = set[str](), set(part.live)
    for index in part.live:
        node = part.nodes[index]
        for name in part.writes[index]:
            is_used = name in part.outputs or (name in part.readers and index not in part.constant)
            is_step = node.op_type in (*CONVERTERS, *_INTEGER_STEPS) and not _is_the_sources(
                node, name, source
            )
            if is_used and name not in taken and (name in part.outputs or not is_step):
                end = End(_followed(part, source, halves, live, name))
                taken.update(end.names)
                yield end


def _is_the_sources(node: NodeProto, name: str, source: Graph) -> bool:
    theirs = source.maker(name)
    return theirs is not None and theirs.op_type == node.op_type


def _followed(part: Graph, source: Graph, halves: Container[str], live: set[int], name: str) -> list[str]:
    """Follow a tensor through the converters that belong to its op, or that lead to a name of the source."""
    node = part.nodes[part.producer[name]]
    makers = (part.maker(read) for read in node.input)
    is_quantised = node.op_type in QUANTISING_OPS or any(
        m and m.op_type == "DequantizeLinear" for m in makers
    )
    names, own = [name], 1
    while names[-1] not in part.outputs:
        readers = [part.nodes[at] for at in part.readers.get(names[-1], ()) if at in live]
        readers = [reader for reader in readers if reader.op_type != "Shape"]
        step = next((reader for reader in readers if reader.op_type in CONVERTERS), None)
        if step is None or step.input[0] != names[-1] or _is_the_sources(step, step.output[0], source):
            break
        is_alone = all(reader.op_type in CONVERTERS for reader in readers)
        belongs = names[-1] in halves if step.op_type == "Cast" else is_quantised and is_alone
        is_named = source.has_tensor(step.output[0]) and not any(map(source.has_tensor, names))
        names.append(step.output[0])
        own = len(names) if is_named or (belongs and own == len(names) - 1) else own
    return names[:own]


def main_node(source: Graph, theirs: list[int], part: Graph, ours: list[int]) -> int:
    """Of the source's nodes in a layer, return the one that the part's op stands for, or else the last."""
    working = [at for at in theirs if at not in source.constant] or theirs
    ops = [plain_op(part.nodes[at].op_type) for at in ours if at not in part.constant]
    is_rescaled = any(part.nodes[at].op_type in _INTEGER_STEPS for at in ours)
    wanted = [op for op in ops if op in ("Conv", "MatMul", "Gemm")] if is_rescaled else ops
    op = next((op for op in reversed(wanted) if op not in CONVERTERS), None)
    family = ("MatMul", "Gemm") if op in ("MatMul", "Gemm") else (op,)
    return next((at for at in reversed(working) if source.nodes[at].op_type in family), working[-1])
