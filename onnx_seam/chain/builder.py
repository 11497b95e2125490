"""Build typed parts from the nodes and boundaries that a plan gives each."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from onnx_seam.chain.parts import Part
from onnx_seam.graph import protos
from onnx_seam.graph.editing import constants_to_weights, make_node_names_unique
from onnx_seam.graph.index import Graph
from onnx_seam.graph.slicing import Slicer
from onnx_seam.graph.storage.model import Model
from onnx_seam.graph.tensors import TensorSpec
from onnx_seam.shapes.typed_graph import TypedGraph
from onnx_seam.util.errors import SeamError
from onnx_seam.util.messages import Kind, Message, quoted


class PartSpec(NamedTuple):
    """What a part will hold, and what crosses its boundary."""

    file: str
    device: str
    nodes: tuple[int, ...]
    inputs: list[str]
    outputs: list[str]
    denies_constants: bool = False  # its device takes no Constant nodes, so they become initializers
    is_compiled: bool = False
    lower: Callable[[Model], Model] | None = None  # takes it to its device's opset and precisions


class BuildWarning(Kind):
    """What a part cannot keep of the source, or cannot declare."""

    UNKNOWN_RANK = (
        "the rank of {tensors} is unknown, so it is declared without a shape; "
        "onnxruntime accepts that, and onnx.checker does not"
    )
    RENAMED_NODES = "nodes that shared a name were renamed, as onnxruntime refuses them: {nodes}"
    TRAINING_INFO = "the model's training_info is not kept in the parts"


def build_parts(
    typed: TypedGraph, specs: list[PartSpec], weights: str | None = None
) -> tuple[list[Part], list[Message]]:
    """Slice a model for each spec out of the graph. Return the parts, and warnings about them."""
    graph, slicer = typed.graph, Slicer(typed.graph, typed.types)
    parts, renamed = [], []
    crossing: dict[str, TensorSpec] = {}
    for spec in specs:
        inputs = {name: typed.types[name] for name in spec.inputs}
        outputs = {name: typed.output_type(name) for name in spec.outputs}
        _require_dtypes(graph, inputs | outputs)
        crossing |= outputs | inputs
        model = slicer.slice(spec.file, spec.nodes, spec.inputs, outputs, spec.is_compiled)
        if spec.lower:
            model = spec.lower(model)
        if spec.denies_constants:
            constants_to_weights(model.proto)
        renamed += make_node_names_unique(model.proto)
        parts.append(Part(spec.file, spec.device, model, weights=weights))
    warnings = list(unknown_rank_warnings(crossing))
    if renamed:
        warnings.append(BuildWarning.RENAMED_NODES(nodes=quoted(renamed)))
    if graph.model.proto.training_info:
        warnings.append(BuildWarning.TRAINING_INFO())
    return parts, warnings


def unknown_rank_warnings(specs: Mapping[str, TensorSpec]) -> Iterator[Message]:
    if unranked := [name for name, spec in specs.items() if spec.kind == "tensor" and spec.shape is None]:
        yield BuildWarning.UNKNOWN_RANK(tensors=quoted(unranked))


def _require_dtypes(graph: Graph, specs: Mapping[str, TensorSpec]) -> None:
    """Refuse a boundary tensor of unknown dtype, naming the custom op that hides it."""
    for name, spec in specs.items():
        if not spec.is_typed:
            custom_ops = (i for i in graph.ancestors([name]) if not protos.is_standard(graph.nodes[i]))
            origin = next(custom_ops, None)
            cause, remedy = "", "Check that the source model loads in onnxruntime."
            if origin is not None:
                cause = f", because of the op {graph.nodes[origin].op_type!r}"
                remedy = (
                    "Give the op's library with --custom-ops, "
                    "declare the tensor in value_info, or cut elsewhere."
                )
            raise SeamError(f"the dtype of {name!r}, which a part gives out, is unknown{cause}", remedy)
