"""Build typed parts from their outlines."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from onnx_seam.chain.parts import Part
from onnx_seam.graph import protos
from onnx_seam.graph.editing import constants_to_weights, make_node_names_unique
from onnx_seam.graph.index import Graph
from onnx_seam.graph.slicing import Slicer
from onnx_seam.graph.tensors import TensorSpec
from onnx_seam.shapes.typed_graph import TypedGraph
from onnx_seam.util.errors import SeamError
from onnx_seam.util.messages import quoted


class PartSpec(NamedTuple):
    """What a part will hold, and what crosses its boundary."""

    file: str
    device: str
    nodes: tuple[int, ...]
    inputs: list[str]
    outputs: list[str]
    denies_constants: bool = False
    is_compiled: bool = False


def build_parts(
    typed: TypedGraph, outlines: list[PartSpec], weights: str | None = None
) -> tuple[list[Part], list[str]]:
    """Return the parts, and warnings about them."""
    graph, slicer = typed.graph, Slicer(typed.graph, typed.types)
    parts, renamed = [], []
    crossing: dict[str, TensorSpec] = {}
    for outline in outlines:
        inputs = {name: typed.types[name] for name in outline.inputs}
        outputs = {name: typed.output_type(name) for name in outline.outputs}
        _require_dtypes(graph, inputs | outputs)
        crossing |= outputs | inputs
        model = slicer.slice(outline.file, outline.nodes, outline.inputs, outputs, outline.is_compiled)
        if outline.denies_constants:
            constants_to_weights(model.proto)
        renamed += make_node_names_unique(model.proto)
        parts.append(Part(outline.file, outline.device, model, weights=weights))
    warnings = list(unknown_rank_warnings(crossing))
    if renamed:
        warnings.append(
            f"nodes that shared a name were renamed, as onnxruntime refuses them: {quoted(renamed)}"
        )
    if graph.model.proto.training_info:
        warnings.append("the model's training_info is not kept in the parts")
    return parts, warnings


def unknown_rank_warnings(specs: Mapping[str, TensorSpec]) -> Iterator[str]:
    if unranked := [name for name, spec in specs.items() if spec.kind == "tensor" and spec.shape is None]:
        yield (
            f"the rank of {quoted(unranked)} is unknown, so it is declared without a shape; "
            "onnxruntime accepts that, and onnx.checker does not"
        )


def _require_dtypes(graph: Graph, specs: Mapping[str, TensorSpec]) -> None:
    for name, spec in specs.items():
        if not spec.is_typed:
            foreign = (i for i in graph.ancestors([name]) if not protos.is_standard(graph.nodes[i]))
            origin = next(foreign, None)
            cause, remedy = "", "Check that the source model loads in onnxruntime."
            if origin is not None:
                cause = f", because of the op {graph.nodes[origin].op_type!r}"
                remedy = (
                    "Give the op's library with --custom-ops, "
                    "declare the tensor in value_info, or cut elsewhere."
                )
            raise SeamError(f"the dtype of {name!r}, which a part gives out, is unknown{cause}", remedy)
