"""Gather what the page shows of the plan: wiring and ops from the parts, and reasons from the manifest."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace

from onnx_seam.chain.loader import PartSet, specs_of
from onnx_seam.chain.manifest import FOLD, LOWER_OPSET, RAISE_OPSET, TRIP_COUNT, Manifest
from onnx_seam.chain.parts import Part
from onnx_seam.compare.results import TensorResult, without_repeats
from onnx_seam.graph import protos
from onnx_seam.graph.index import Graph, Interface
from onnx_seam.graph.tensors import TensorSpec, dtype_name, min_bytes, raw_bytes
from onnx_seam.util.messages import counted, quoted
from verifier.results import BoundaryTensor, PartContents, PlanDiagram, Result

_OPS_WITH_WEIGHTS = {"Constant", "If", "Loop", "Scan", "SequenceMap"}  # in attributes or bodies
_FOR_A_DEVICE = "which a device rejects"
_PURPOSES = {
    LOWER_OPSET: "for a device's older opset",
    FOLD: "as their results never change",
    TRIP_COUNT: "to fix the sizes after a Loop",
    "shard_weight": "to meet a size cap",
    RAISE_OPSET: "for a later opset",
}


def describe_plan(result: Result, source: Graph, found: PartSet) -> PlanDiagram:
    """Describe each of a result's parts, and the tensors that pass between them."""
    parts = {part.file: part for part in found.parts}
    describer = _PartDescriber(found.manifest)
    unreadable = PartContents(ops=[], weight_bytes=0, fallbacks=[], rewrites=[])
    contents = [describer.contents(parts[p.file]) if p.file in parts else unreadable for p in result.parts]
    interfaces = [_interface(parts.get(p.file), p.file, found.manifest) for p in result.parts]
    shares = found.manifest.compute_shares if found.manifest else {}
    return PlanDiagram(
        contents,
        list(_boundary_tensors(interfaces, source, without_repeats(result.rows))),
        {device: share for device, share in shares.items() if isinstance(share, float) and 0 <= share <= 1},
        found.manifest.precision_shares if found.manifest else {},
        found.manifest.precision_search if found.manifest else None,
    )


def _interface(part: Part | None, file: str, manifest: Manifest | None) -> Interface:
    """Return a part's inputs and outputs. For one that cannot be read, only the manifest knows them."""
    if part is not None:
        return Interface(part.inputs, part.defaults, part.outputs)
    entry = next((entry for entry in (manifest.parts if manifest else ()) if entry.file == file), None)
    return Interface(specs_of(entry.inputs), {}, specs_of(entry.outputs)) if entry else Interface({}, {}, {})


def _boundary_tensors(
    interfaces: list[Interface], source: Graph, rows: Iterable[TensorResult]
) -> Iterator[BoundaryTensor]:
    """Yield each tensor that a part reads or makes, with its size in the sample where it was largest.

    Its list of readers is complete only once all have been yielded.
    """
    largest: dict[str, TensorResult] = {}
    for row in rows:
        if row.metrics.elements > largest.setdefault(row.tensor, row).metrics.elements:
            largest[row.tensor] = row

    def describe(name: str, spec: TensorSpec, producer: int | None) -> BoundaryTensor:
        is_input = name in source.inputs or name in source.defaults
        is_known = dtype_name(spec.leaf.dtype) != "unknown"
        size = min_bytes(spec) if is_known and spec.is_static else None
        declared = BoundaryTensor(
            name, str(spec), size, producer, is_input=is_input, is_output=name in source.outputs
        )
        if name not in largest or not is_known or not (metrics := largest[name].metrics).elements:
            return declared
        seen = f"{spec.type_name()}{metrics.shape}" if spec.inner is None else declared.type
        return replace(declared, type=seen, bytes=raw_bytes(spec.leaf.dtype, metrics.elements))

    latest: dict[str, BoundaryTensor] = {}
    for position, (inputs, defaults, outputs) in enumerate(interfaces):
        for name, spec in (inputs | defaults).items():
            if name not in latest:
                latest[name] = describe(name, spec, None)
                yield latest[name]
            latest[name].readers.append(position)
        for name, spec in outputs.items():
            latest[name] = describe(name, spec, position)
            yield latest[name]


class _PartDescriber:
    """Describes a part's contents, with the manifest's reasons, which name nodes and not parts."""

    def __init__(self, manifest: Manifest | None) -> None:
        fallbacks, rewrites = (manifest.fallbacks, manifest.rewrites) if manifest else ((), ())
        applied = [record for record in rewrites if record.applied]
        self._reasons = {label: fallback.reason for fallback in fallbacks for label in fallback.nodes}
        self._added = {label: record for record in applied for label in record.added}
        # A rewrite that adds no node is known by the weight that it made, or the tensor that stands in.
        self._removals = {
            name: record
            for record in applied
            for name in (*record.outputs, *record.renamed.values())
            if not record.added
        }

    def contents(self, part: Part) -> PartContents:
        graph = part.graph
        labels = list(map(protos.label, graph.nodes)) if self._reasons or self._added else []
        holders = (
            at for at, node in enumerate(graph.nodes) if node.op_type in _OPS_WITH_WEIGHTS or node.domain
        )
        return PartContents(
            Counter(node.op_type for node in graph.nodes).most_common(),
            graph.stored_bytes(holders),
            list(self._fallbacks(labels)),
            list(self._rewrites(labels, (*graph.weights, *graph.producer))),
        )

    def _fallbacks(self, labels: list[str]) -> Iterator[str]:
        """Say why these nodes fell back, with a line for each reason."""
        by_reason: dict[str, list[str]] = {}
        for label in filter(self._reasons.__contains__, labels):
            by_reason.setdefault(self._reasons[label], []).append(label)
        return (f"{reason}: {quoted(nodes)}" for reason, nodes in by_reason.items())

    def _rewrites(self, labels: list[str], tensors: Iterable[str]) -> Iterator[str]:
        """Say which rules added these nodes, or removed nodes at these tensors, and why."""
        replaced: dict[str, dict[str, None]] = {}
        for record in filter(None, map(self._added.get, labels)):
            replaced.setdefault(record.rule, {}).update(dict.fromkeys(record.replaced))
        for rule, nodes in replaced.items():
            yield f"{rule} replaced {quoted(nodes)}, {_PURPOSES.get(rule, _FOR_A_DEVICE)}"
        by_rule: dict[str, list[str]] = {}
        for name in filter(self._removals.__contains__, tensors):
            by_rule.setdefault(self._removals[name].rule, []).append(name)
        for rule, names in by_rule.items():
            purpose = _PURPOSES.get(rule, "as a device rejects them")
            yield f"{rule} removed nodes at {counted(len(names), 'tensor')}, {purpose}: {quoted(names)}"
