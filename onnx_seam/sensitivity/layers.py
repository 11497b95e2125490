"""What a layer is, and where a part's layers end.

A layer is an op together with its weights, and with the Q, DQ and Cast nodes that are there for its sake.
"""

from __future__ import annotations

from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from onnx import NodeProto

from onnx_seam.compare.numerics import Power
from onnx_seam.graph.clipping import KeptRange
from onnx_seam.graph.index import Graph
from onnx_seam.graph.ops import CONVERTERS, QUANTIZE
from onnx_seam.graph.qdq import dequantized_inputs, is_intermediate_step, is_made_by
from onnx_seam.graph.tensors import Value, Values


class LayerEnd(NamedTuple):
    """Where a layer of a part ends: its op's output, and what the layer's own converters make of that."""

    names: list[str]  # one value, under its name after each of those nodes
    is_quantized: bool  # its op has a quantised weight or result

    @property
    def op_output(self) -> str:
        return self.names[0]

    @property
    def result(self) -> str:
        return self.names[-1]


@dataclass(kw_only=True)
class Layer:
    """A layer of a part, paired with the source's nodes that do the same, and run on one sample.

    Both were run on the source's values, so the error is the layer's own and none of it is inherited.
    """

    end: LayerEnd
    tensor: str  # the source's name for its result
    part_nodes: list[int]
    source_nodes: list[int]
    main_node: int  # the one of `source_nodes` that it is named after
    part_inputs: dict[str, str]  # the tensors that the part's nodes start from, each with the source's name
    source_inputs: list[str]  # the tensors that the source's nodes start from
    is_quantized: bool
    half_dtype: int  # the half type that it computes in, or 0
    kept: KeptRange  # both values are clipped to it: a quantiser loses nothing by what a Relu drops next
    source_value: Value = field(repr=False)
    part_value: Value = field(repr=False)  # real values, in the source's dtype; None if it would not run
    own_error: Power
    failure: str | None  # why it would not run alone
    fell_back: bool  # alone, its provider left it to the CPU
    # Other layers may also read its inputs after its Q and DQ nodes, and so get their rounding too.
    shared_inputs: dict[str, str]  # those tensors of the part, each with the source's name
    shared_values: Values = field(repr=False)  # their values, by the source's names

    @property
    def changed_values(self) -> Values:
        """Every tensor that it changes, by the source's names."""
        return self.shared_values | {self.tensor: self.part_value}


def layer_ends(
    part: Graph, source: Graph, half_tensors: Container[str], quantized_outputs: Container[str]
) -> Iterator[LayerEnd]:
    """Yield, in run order, each place in the part where a layer may end.

    `half_tensors` are the part's tensors in half precision, and `quantized_outputs` those of quantised ops.
    """
    taken, live = set[str](), set(part.live)

    def readers(tensor: str) -> list[NodeProto]:
        nodes = (part.nodes[at] for at in part.readers.get(tensor, ()) if at in live)
        return [node for node in nodes if node.op_type != "Shape"]

    def converters_after(name: str) -> list[NodeProto]:
        """Return the run of converters that a tensor goes through."""
        names, converters = [name], []
        while names[-1] not in part.outputs:
            node = next((node for node in readers(names[-1]) if node.op_type in CONVERTERS), None)
            if node is None or node.input[0] != names[-1]:
                break
            if source.has_tensor(node.output[0]) and any(map(source.has_tensor, names)):
                break  # each name of the source ends a layer
            names.append(node.output[0])
            converters.append(node)
        return converters

    def names_within_layer(node: NodeProto, name: str) -> list[str]:
        """Follow an op's output through the converters that serve it, or lead to a name of the source."""
        converters = converters_after(name)
        names = [name, *(each.output[0] for each in converters)]
        is_quantized = name in quantized_outputs
        if not is_quantized and dequantized_inputs(part, node):
            # An op that merely lies between quantised ones leaves the next quantiser to the op that needs it.
            is_same_op = getattr(source.producer_node(name), "op_type", node.op_type) == node.op_type
            feeds_quantized = any(
                each.output[0] in quantized_outputs for each in readers(names[-1]) if converters
            )
            is_quantized = not (is_same_op and feeds_quantized)
        count = 1
        for at, converter in enumerate(converters):
            is_only_converted = all(each.op_type in CONVERTERS for each in readers(names[at]))
            serves_op = (
                names[at] in half_tensors
                if converter.op_type == "Cast"
                else is_quantized and is_only_converted
            )
            if source.has_tensor(names[at + 1]) or (
                serves_op and converter.op_type != "Identity" and count == at + 1
            ):
                count = at + 2
        return names[:count]

    for index in part.live:
        node = part.nodes[index]
        for name in part.writes[index]:
            is_used = name in part.outputs or (name in part.readers and index not in part.constant)
            is_intermediate = is_intermediate_step(part, node) and name not in source.producer
            if is_used and name not in taken and (name in part.outputs or not is_intermediate):
                names = names_within_layer(node, name)
                taken.update(names)
                yield LayerEnd(names, name in quantized_outputs or is_made_by(part, QUANTIZE, *names[1:]))
