"""Describe written parts in a manifest."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path

from partitioner import __version__
from partitioner.common.notation import format_size
from partitioner.model import protos
from partitioner.model.graph import Graph, weights_of
from partitioner.model.storage.stored import Model, is_on_disk
from partitioner.model.tensors import TensorSpec, least_bytes, stored_bytes
from partitioner.options.splitting import SHARED
from partitioner.parts import manifest
from partitioner.parts.writing import Written


def describe(
    source: Graph,
    written: list[Written],
    inputs: Mapping[str, TensorSpec],
    outputs: Mapping[str, TensorSpec],
    hash_of: Callable[[Path], str | None],
) -> manifest.Manifest:
    """Fill in all of a manifest that does not depend on the strategy."""
    model = source.model
    data = [manifest.DataFile(name, hash_of(path)) for name, path in model.named_files.items()]
    held: set[str] = set()
    files = {file: size for each in written for file, size in each.sizes.items()}
    return manifest.Manifest(
        producer=f"onnx-seam {__version__}",
        source=manifest.Source(model.name, hash_of(model.path), data),
        strategy="",
        inputs=_tensors(inputs),
        outputs=_tensors(outputs),
        parts=[_entry(each, source, held) for each in written],
        notes=_sharing_notes(written, files),
        warnings=[warning for each in written for warning in each.warnings],
        file_bytes=files,
        overridable=_tensors({name: spec for each in written for name, spec in each.part.defaults.items()}),
    )


def _sharing_notes(written: list[Written], files: Mapping[str, int]) -> list[str]:
    saved = sum(size for each in written for size in each.sizes.values()) - sum(files.values())
    if not saved:
        return []
    return [
        f"The files take {format_size(sum(files.values()))} in all. "
        f"Sharing saves {format_size(saved)}; a part's size counts every file that it reads."
    ]


def _entry(written: Written, source: Graph, held: set[str]) -> manifest.PartEntry:
    """`held` names the weights of earlier parts, and gains this one's."""
    part, weights = written.part, _weight_sizes(written.part.model)
    shared = _bytes_on_disk(part.model) if part.weights == SHARED else Counter()
    duplicated = sum(size - shared[name] for name, size in weights.items() if name in held)
    held.update(weights)
    return manifest.PartEntry(
        file=part.file,
        device=part.device,
        sha256=written.hashes[part.file],
        data=[
            manifest.DataFile(name, digest) for name, digest in written.hashes.items() if name != part.file
        ],
        nodes=len(part.model.proto.graph.node),
        bytes=sum(written.sizes.values()),
        weight_bytes=sum(weights.values()),
        duplicated_bytes=duplicated,
        crossing_bytes=sum(
            least_bytes(spec) for name, spec in part.inputs.items() if name not in source.inputs
        ),
        inputs=_tensors(part.inputs),
        outputs=_tensors(part.outputs),
        optimization=part.optimization,
    )


def _tensors(specs: Mapping[str, TensorSpec]) -> list[manifest.Tensor]:
    return [
        manifest.Tensor(name, spec.type_name(), None if spec.leaf.shape is None else list(spec.leaf.shape))
        for name, spec in specs.items()
    ]


def _weight_sizes(model: Model) -> dict[str, int]:
    graph = model.proto.graph
    sizes = {name: protos.weight_bytes(weight) for name, weight in weights_of(graph).items()}
    sizes.update(
        (node.output[0], protos.held_bytes(node)) for node in graph.node if node.attribute and node.output
    )
    return sizes


def _bytes_on_disk(model: Model) -> Counter[str]:
    """Return how much of each weight, named as in `_weight_sizes`, goes to a data file."""
    graph = model.proto.graph
    tensors = [(tensor.name, tensor) for tensor in graph.initializer]
    tensors += [(node.output[0], t) for node in graph.node if node.output for t in protos.node_tensors(node)]
    sizes = Counter[str]()
    for name, tensor in tensors:
        sizes[name] += stored_bytes(tensor) if is_on_disk(tensor) else 0
    return sizes
