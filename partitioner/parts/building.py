"""Turn a plan into typed models, and describe them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from partitioner.common.errors import SeamError, quoted
from partitioner.model import protos
from partitioner.model.graph import Graph
from partitioner.model.slicing import Slicer
from partitioner.model.storage.stored import Model
from partitioner.model.storage.writing import Layout, lay_out
from partitioner.model.tensors import TensorSpec
from partitioner.parts import manifest
from partitioner.planning.devices.support import Support
from partitioner.planning.plan import Plan, wire
from partitioner.shapes.inference import Types, filled_from


@dataclass(frozen=True)
class Piece:
    """A part that has not been written yet."""

    model: Model
    device: str
    inputs: dict[str, TensorSpec]
    outputs: dict[str, TensorSpec]
    optimization: manifest.Optimization | None = None

    def layout(self) -> Layout:
        return lay_out(self.model, self.model.name, external=bool(self.model.data_files))


def assemble(
    graph: Graph, types: Types, plan: Plan, support: Support | None
) -> tuple[list[Piece], list[str]]:
    """Return the parts, and warnings about them."""
    slicer = Slicer(graph, types)
    digits = len(str(len(plan.stages) - 1))
    pieces, renamed = [], []
    wirings = wire(graph, plan, support.rejection if support else None)
    for position, (stage, wiring) in enumerate(zip(plan.stages, wirings, strict=True)):
        suffix = f"_{stage.device}" if plan.is_by_device else ""
        inputs = {name: types[name] for name in wiring.inputs}
        outputs = {name: output_type(graph, types, name) for name in wiring.outputs}
        _require_dtypes(graph, inputs | outputs)
        model = slicer.slice(f"part_{position:0{digits}}{suffix}.onnx", stage.nodes, wiring.inputs, outputs)
        renamed += protos.make_node_names_unique(model.proto)
        pieces.append(Piece(model, stage.device, inputs, outputs))
    warnings = list(
        unknown_rank_warnings({n: s for piece in pieces for n, s in (piece.outputs | piece.inputs).items()})
    )
    if renamed:
        warnings.append(
            f"nodes that shared a name were renamed, as onnxruntime refuses them: {quoted(renamed)}"
        )
    if graph.model.proto.training_info:
        warnings.append("the model's training_info is not kept in the parts")
    return pieces, warnings


def output_type(graph: Graph, types: Types, name: str) -> TensorSpec:
    """Type an output. For the model's own, its declaration fills any gaps, as runtimes do not enforce it."""
    spec, declared = types[name], graph.outputs.get(name)
    if declared is None:
        return spec
    return declared if spec.leaf.shape is None and declared.is_typed else filled_from(spec, declared)


def unknown_rank_warnings(specs: Mapping[str, TensorSpec]) -> Iterator[str]:
    if unranked := [name for name, spec in specs.items() if spec.kind == "tensor" and spec.shape is None]:
        yield (
            f"the rank of {quoted(unranked)} is unknown, so it is declared without a shape; "
            "onnxruntime accepts that, and onnx.checker does not"
        )


def _require_dtypes(graph: Graph, specs: Mapping[str, TensorSpec]) -> None:
    for name, spec in specs.items():
        if not spec.is_typed:
            origin = next((i for i in graph.ancestors([name]) if protos.domain_of(graph.nodes[i])), None)
            cause, remedy = "", "Check that the source model loads in onnxruntime."
            if origin is not None:
                cause = f", because of the op {graph.nodes[origin].op_type!r}"
                remedy = (
                    "Give the op's library with --custom-ops, "
                    "declare the tensor in value_info, or cut elsewhere."
                )
            raise SeamError(f"the dtype of {name!r}, which a part gives out, is unknown{cause}", remedy)
