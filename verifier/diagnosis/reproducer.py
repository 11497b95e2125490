"""Write one layer from both sides, with one set of inputs, as ONNX's test data is laid out."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from onnx_seam.backends.base import BackendChoice
from onnx_seam.backends.runner import pin_seeds
from onnx_seam.chain.parts import Part
from onnx_seam.compare.tolerances import Limits
from onnx_seam.data.arrays import write_pb
from onnx_seam.graph.storage.writer import lay_out
from onnx_seam.graph.tensors import TensorSpec, Value, Values, spec_of_array
from onnx_seam.sensitivity.pairing import Layer, Pairing
from onnx_seam.util.options import flag_name

REPRODUCER = "reproducer"
DATA = "test_data_set_0"


def write_reproducer(pairing: Pairing, layer: Layer, folder: Path) -> bool:
    """Return False if the layer reads something that the source has no value for."""
    source, part = pairing.source, pairing.part
    ours, our_reads = part.nodes_making([layer.end.last], layer.reads)
    if any(name not in layer.reads for name in our_reads):
        return False
    _, their_reads = source.subgraphs.nodes_making([layer.tensor], layer.starts)
    values = source.get([*their_reads, *layer.reads.values()])
    theirs = source.subgraphs.model(
        layer.theirs, values, {layer.tensor: _open(layer.ref, source.subgraphs.types[layer.tensor])}
    )
    result = part.types[layer.end.last]
    result = result.map_dims(lambda _: None) if result.is_typed else _open(layer.ref, result)
    if result.shape is None and result.inner is None:
        result = result._replace(shape=_open(layer.ref, result).shape)
    model = part.model(ours, pairing.feeds(our_reads), {layer.end.last: result})
    for proto in (model.proto, theirs.proto):
        pin_seeds(proto, source.seed)
    model = Part("model.onnx", "", model).with_names({**layer.reads, layer.end.last: layer.tensor}).model
    (folder / DATA).mkdir(parents=True)
    for file, each in (("model.onnx", model), ("source.onnx", theirs)):
        lay_out(each, file, external=False).write(folder)
    _write_values(folder / DATA, "input", values, source.subgraphs.types)
    _write_values(folder / DATA, "output", {layer.tensor: layer.ref}, source.subgraphs.types)
    return True


def _open(value: Value, inferred: TensorSpec) -> TensorSpec:
    """Type a result by its dtype and rank, so that a layer which gives other sizes still loads."""
    return (spec_of_array(value) if hasattr(value, "dtype") else inferred).map_dims(lambda _: None)


def _write_values(folder: Path, stem: str, values: Values, types: dict[str, TensorSpec]) -> None:
    for position, (name, value) in enumerate(values.items()):
        write_pb(folder / f"{stem}_{position}.pb", name, value, types[name])


def options_to_repeat(choice: BackendChoice, baseline: BackendChoice, limits: Limits) -> Iterator[str]:
    """Spell the backend and the limits that applied to one tensor, whatever device or rule they came from."""
    if choice.name != baseline.name:
        yield from ("--backend", choice.name)
    if choice.provider:
        listed = ",".join(f"{key}={value}" for key, value in choice.options)
        yield from ("--provider", f"{choice.provider}:{listed}" if listed else choice.provider)
    if choice.optimization != baseline.optimization:
        yield from ("--graph-optimization", choice.optimization)
    if choice.threads > 1:
        yield from ("--threads", str(choice.threads))
    for library in baseline.custom_ops:
        yield from ("--custom-ops", library)
    for key, limit in replace(limits, min_top1=None).given().items():
        flag = flag_name(key)
        yield from [flag] if key == "exact" else (flag, f"{limit:.10g}")
