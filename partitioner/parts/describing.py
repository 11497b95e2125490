"""Describe written parts in a manifest."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from partitioner import __version__
from partitioner.model import protos
from partitioner.model.graph import Graph
from partitioner.model.storage.stored import Model
from partitioner.model.tensors import TensorSpec
from partitioner.parts import manifest
from partitioner.parts.building import Piece
from partitioner.parts.writing import Written
from partitioner.planning.costs import least_bytes
from partitioner.planning.plan import Plan


def describe(
    source: Graph,
    pieces: list[Piece],
    written: list[Written],
    inputs: Mapping[str, TensorSpec],
    outputs: Mapping[str, TensorSpec],
    hash_of: Callable[[Path], str | None],
) -> manifest.Manifest:
    """Fill in all that does not depend on the strategy."""
    model = source.model
    data = [manifest.DataFile(name, hash_of(path)) for name, path in model.data_files.items()]
    return manifest.Manifest(
        producer=f"onnx-seam {__version__}",
        source=manifest.Source(model.name, hash_of(model.path), data),
        strategy="",
        inputs=_tensors(inputs),
        outputs=_tensors(outputs),
        parts=list(_parts(source, pieces, written)),
        warnings=[warning for each in written for warning in each.warnings],
    )


def _tensors(specs: Mapping[str, TensorSpec]) -> list[manifest.Tensor]:
    return [
        manifest.Tensor(name, spec.type_name(), None if spec.leaf.shape is None else list(spec.leaf.shape))
        for name, spec in specs.items()
    ]


def _parts(source: Graph, pieces: list[Piece], written: list[Written]) -> Iterator[manifest.Part]:
    seen: set[str] = set()
    for piece, (size, files, _) in zip(pieces, written, strict=True):
        weights = _weights(piece.model)
        yield manifest.Part(
            file=piece.model.name,
            device=piece.device,
            sha256=files[piece.model.name],
            data=[
                manifest.DataFile(name, digest) for name, digest in files.items() if name != piece.model.name
            ],
            nodes=len(piece.model.proto.graph.node),
            bytes=size,
            weight_bytes=sum(weights.values()),
            duplicated_bytes=sum(count for name, count in weights.items() if name in seen),
            crossing_bytes=sum(
                least_bytes(spec) for name, spec in piece.inputs.items() if name not in source.inputs
            ),
            inputs=_tensors(piece.inputs),
            outputs=_tensors(piece.outputs),
            optimization=piece.optimization,
        )
        seen.update(weights)


def _weights(model: Model) -> dict[str, int]:
    graph = model.proto.graph
    sizes = {tensor.name: protos.weight_bytes(tensor) for tensor in graph.initializer}
    sizes.update((sparse.values.name, protos.weight_bytes(sparse)) for sparse in graph.sparse_initializer)
    sizes.update(
        (node.output[0], protos.held_bytes(node)) for node in graph.node if node.attribute and node.output
    )
    return sizes


def group_fallbacks(graph: Graph, plan: Plan) -> list[manifest.Fallback]:
    """List the nodes that fell back by reason, the commonest first."""
    nodes: dict[str, list[str]] = {}
    for index in sorted(plan.fallbacks):
        nodes.setdefault(str(plan.fallbacks[index]), []).append(graph.label(index))
    return [manifest.Fallback(*item) for item in sorted(nodes.items(), key=lambda item: -len(item[1]))]
