"""Notice a model that is mostly one If, and work out the flag that would open it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from onnx import TensorProto

from partitioner.common.errors import SeamError, SetupError, quoted
from partitioner.common.quoting import command_line
from partitioner.inputs.fixed import shown
from partitioner.model import protos
from partitioner.model.graph import Graph
from partitioner.model.sizes import shape_flag
from partitioner.model.tensors import least_bytes
from partitioner.shapes.typed import TypedGraph

_LARGEST_SWITCH = 64  # bytes; a larger input is data


class MainIf(NamedTuple):
    label: str
    flags: list[str]  # none if the data decide it
    deciders: list[str]

    def __str__(self) -> str:
        start = f"{self.label!r} is an If that holds most of the model, and stays whole"
        if self.flags:
            return f"{start}. To open it, fix what decides it: try {command_line(*self.flags)}"
        return f"{start}, as the data in {quoted(self.deciders)} decide it." if self.deciders else f"{start}."


@contextlib.contextmanager
def advised_of_main_if(typed: TypedGraph) -> Iterator[list[str]]:
    """Add the advice to any refusal in the block. Yield it as a warning, if there is a flag to try."""
    found = main_if(typed)
    try:
        yield [str(found)] if found and found.flags else []
    except SeamError as error:
        if found is None or isinstance(error, SetupError):
            raise
        raise SeamError(error.cause, f"{found}\n{error.remedy}") from error


def main_if(typed: TypedGraph) -> MainIf | None:
    """Find an If that holds over half of the nodes that do work, or of the weights."""
    graph = typed.graph
    if "If" not in graph.op_types:
        return None
    ifs = [
        index for index in graph.live if protos.is_op(graph.nodes[index], "If") and graph.nodes[index].input
    ]
    for measure in (_nodes_within, _bytes_within) if ifs else ():
        largest = max(ifs, key=lambda index: measure(graph, index))
        if 2 * measure(graph, largest) > sum(measure(graph, index) for index in graph.live):
            return _described(typed, largest)
    return None


def _nodes_within(graph: Graph, index: int) -> int:
    return sum(node.op_type != "Constant" for node in protos.nested([graph.nodes[index]]))


def _bytes_within(graph: Graph, index: int) -> int:
    return graph.bytes_needed_by([index])


def _described(typed: TypedGraph, index: int) -> MainIf:
    graph, inputs = typed.graph, typed.input_types
    condition = graph.nodes[index].input[0]
    values, behind = graph.behind(condition, values_only=True), graph.behind(condition)
    by_value = [name for name in inputs if name in values]
    by_size = [name for name in inputs if name in behind - values]
    data = [
        name for name in by_value if not inputs[name].is_static or least_bytes(inputs[name]) > _LARGEST_SWITCH
    ]
    flags = [word for name in by_value for word in ("--value", f"{name}={_likely_value(graph, name)}")]
    open_sizes = [name for name in by_size if not inputs[name].is_static]
    # Sizes that the model fixes itself open an If too, once the user repeats them.
    for name in open_sizes or ([] if flags or typed.has_given_sizes else by_size[:1]):
        flags += shape_flag(name, inputs[name])
    return MainIf(graph.label(index), [] if data else flags, data)


def _likely_value(graph: Graph, name: str) -> str:
    """Return what the input is compared with, if anything."""
    for node in (graph.nodes[index] for index in graph.live if protos.is_op(graph.nodes[index], "Equal")):
        for own, other in (node.input, node.input[::-1]):
            is_compared = graph.origin(own, ("Identity", "Cast", "Squeeze", "Unsqueeze", "Reshape")) == name
            if is_compared and (value := graph.array(other)) is not None and value.size == 1:
                return shown(value)
    return "1" if (graph.inputs | graph.defaults)[name].dtype == TensorProto.BOOL else "V"
