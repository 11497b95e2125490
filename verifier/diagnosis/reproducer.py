"""Write a reproducer: the blamed layers and the source's, with inputs, in the layout of ONNX's test data."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from onnx_seam.backends.base import BackendChoice
from onnx_seam.backends.runner import pin_seeds
from onnx_seam.chain.manifest import FALLBACK_DEVICE
from onnx_seam.chain.parts import Part
from onnx_seam.compare.metrics import TensorMetrics
from onnx_seam.compare.tolerances import Limits
from onnx_seam.data.arrays import write_pb
from onnx_seam.graph.storage.writer import lay_out
from onnx_seam.graph.tensors import TensorSpec, Value, Values, spec_of_array
from onnx_seam.sensitivity.fusion import LayerGroup
from onnx_seam.sensitivity.pairing import Pairing
from onnx_seam.util.options import flag_name

REPRODUCER = "reproducer"
TEST_DATA_FOLDER = "test_data_set_0"


def write_reproducer(pairing: Pairing, group: LayerGroup, folder: Path) -> bool:
    """Write both sides of some layers, and their values. Return False if the source lacks an input."""
    source, part, types = pairing.source, pairing.part, pairing.source.subgraphs.types
    part_nodes, part_reads = part.nodes_making(group.results, group.part_inputs)
    if any(name not in group.part_inputs for name in part_reads):
        return False
    source_nodes, source_reads = source.subgraphs.nodes_making(group.results.values(), group.source_inputs)
    values = source.get([*source_reads, *group.part_inputs.values()])
    expected = source.get(group.results.values())
    source_model = source.subgraphs.model(
        source_nodes, values, {name: _with_open_sizes(value, types[name]) for name, value in expected.items()}
    )
    results = {own: _result_type(expected[name], part.types[own]) for own, name in group.results.items()}
    model = part.model(part_nodes, pairing.feeds(part_reads), results)
    for proto in (model.proto, source_model.proto):
        pin_seeds(proto, source.seed)
    model = Part("model.onnx", "", model).with_names(group.part_inputs | group.results).model
    (folder / TEST_DATA_FOLDER).mkdir(parents=True)
    for file, each in (("model.onnx", model), ("source.onnx", source_model)):
        lay_out(each, file, external=False).write(folder)
    _write_values(folder / TEST_DATA_FOLDER, "input", values, types)
    _write_values(folder / TEST_DATA_FOLDER, "output", expected, types)
    return True


def _result_type(expected: Value, inferred: TensorSpec) -> TensorSpec:
    """Type a result of the part as it was inferred, or else as the source's value."""
    result = inferred.map_dims(lambda _: None) if inferred.is_typed else _with_open_sizes(expected, inferred)
    if result.shape is None and result.inner is None:
        return result._replace(shape=_with_open_sizes(expected, result).shape)
    return result


def _with_open_sizes(value: Value, inferred: TensorSpec) -> TensorSpec:
    """Type a result by its dtype and rank, so that a layer which gives other sizes still loads."""
    return (spec_of_array(value) if hasattr(value, "dtype") else inferred).map_dims(lambda _: None)


def _write_values(folder: Path, stem: str, values: Values, types: dict[str, TensorSpec]) -> None:
    for position, (name, value) in enumerate(values.items()):
        write_pb(folder / f"{stem}_{position}.pb", name, value, types[name])


def reproducer_limits(limits: Limits, metrics: TensorMetrics | None) -> Limits:
    """Return limits that flags can spell. A layer that meets them is held to no difference at all."""
    if metrics is not None and metrics.status != "fail":
        return Limits(exact=True)
    if limits.scaled_atol is None or limits.atol is not None:
        return replace(limits, scaled_atol=None)
    return replace(limits, scaled_atol=None, atol=metrics.atol if metrics else None)


def options_to_repeat(choice: BackendChoice, baseline: BackendChoice, limits: Limits) -> Iterator[str]:
    """Yield the flags that give the reproducer the backend and the limits that applied to its tensor."""
    if choice.name != baseline.name:
        yield from ("--backend", choice.name)
    if choice.provider:
        listed = ",".join(f"{key}={value}" for key, value in choice.options)
        yield from ("--provider", f"{choice.provider}:{listed}" if listed else choice.provider)
    if choice.python:
        yield from ("--python", f"{FALLBACK_DEVICE}={choice.python}")
    if choice.optimization != baseline.optimization or (choice.provider and choice.name == baseline.name):
        yield from ("--graph-optimization", choice.optimization)
    if choice.threads > 1:
        yield from ("--threads", str(choice.threads))
    for library in baseline.custom_ops:
        yield from ("--custom-ops", library)
    for key, limit in replace(limits, min_top1=None).given().items():
        flag = flag_name(key)
        yield from [flag] if key == "exact" else (flag, f"{limit:.10g}")
