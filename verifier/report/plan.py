"""Describe the plan, from the parts as they are and from what the manifest says of their past."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace

from onnx_seam.chain.loader import PartSet, specs_of
from onnx_seam.chain.manifest import RAISE_OPSET, Manifest
from onnx_seam.chain.parts import Part
from onnx_seam.compare.results import TensorResult, without_repeats
from onnx_seam.graph import protos
from onnx_seam.graph.index import Graph, Interface
from onnx_seam.graph.tensors import TensorSpec, dtype_name, least_bytes, raw_bytes
from onnx_seam.util.messages import counted, quoted
from verifier.results import Contents, Link, Plan, Result

_HOLDERS = {"Constant", "If", "Loop", "Scan", "SequenceMap"}  # the standard ops that have weights inside
_FOR_A_DEVICE = "which a device rejects"
_PURPOSES = {
    "fold_constants": "as their results never change",
    "shard_weight": "to meet a size cap",
    RAISE_OPSET: "for a later opset",
}


def describe_plan(result: Result, source: Graph, found: PartSet) -> Plan:
    parts = {part.file: part for part in found.parts}
    history, unread = _History(found.manifest), Contents([], 0, [], [])
    contents = [history.contents(parts[p.file]) if p.file in parts else unread for p in result.parts]
    interfaces = [_interface(parts.get(p.file), p.file, found.manifest) for p in result.parts]
    shares = found.manifest.compute_shares if found.manifest else {}
    return Plan(
        contents,
        list(_links(interfaces, source, without_repeats(result.rows))),
        {device: share for device, share in shares.items() if isinstance(share, float) and 0 <= share <= 1},
    )


def _interface(part: Part | None, file: str, manifest: Manifest | None) -> Interface:
    """Only the manifest knows that of a part which cannot be read."""
    if part is not None:
        return Interface(part.inputs, part.defaults, part.outputs)
    entry = next((entry for entry in (manifest.parts if manifest else ()) if entry.file == file), None)
    return Interface(specs_of(entry.inputs), {}, specs_of(entry.outputs)) if entry else Interface({}, {}, {})


def _links(interfaces: list[Interface], source: Graph, rows: Iterable[TensorResult]) -> Iterator[Link]:
    largest: dict[str, TensorResult] = {}
    for row in rows:
        if row.metrics.elements > largest.setdefault(row.tensor, row).metrics.elements:
            largest[row.tensor] = row

    def link(name: str, spec: TensorSpec, maker: int | None) -> Link:
        is_input = name in source.inputs or name in source.defaults
        is_known = dtype_name(spec.leaf.dtype) != "unknown"
        size = least_bytes(spec) if is_known and spec.is_static else None
        declared = Link(name, str(spec), size, maker, is_input, name in source.outputs)
        if name not in largest or not is_known or not (metrics := largest[name].metrics).elements:
            return declared
        seen = f"{spec.type_name()}{metrics.shape}" if spec.inner is None else declared.type
        return replace(declared, type=seen, bytes=raw_bytes(spec.leaf.dtype, metrics.elements))

    latest: dict[str, Link] = {}
    for position, (inputs, defaults, outputs) in enumerate(interfaces):
        for name, spec in (inputs | defaults).items():
            if name not in latest:
                latest[name] = link(name, spec, None)
                yield latest[name]
            latest[name].readers.append(position)
        for name, spec in outputs.items():
            latest[name] = link(name, spec, position)
            yield latest[name]


class _History:
    """The manifest's reasons, which name nodes and not parts."""

    def __init__(self, manifest: Manifest | None) -> None:
        fallbacks, rewrites = (manifest.fallbacks, manifest.rewrites) if manifest else ((), ())
        applied = [record for record in rewrites if record.applied]
        self._reasons = {label: fallback.reason for fallback in fallbacks for label in fallback.nodes}
        self._added = {label: record for record in applied for label in record.added}
        # A rewrite that adds no node leaves its mark as a new weight, or as a tensor that stands in.
        self._left = {
            name: record
            for record in applied
            for name in (*record.outputs, *record.renamed.values())
            if not record.added
        }

    def contents(self, part: Part) -> Contents:
        graph = part.graph
        labels = list(map(protos.label, graph.nodes)) if self._reasons or self._added else []
        holders = (at for at, node in enumerate(graph.nodes) if node.op_type in _HOLDERS or node.domain)
        return Contents(
            Counter(node.op_type for node in graph.nodes).most_common(),
            graph.stored_bytes(holders),
            list(self._fallbacks(labels)),
            list(self._rewrites(labels, (*graph.weights, *graph.producer))),
        )

    def _fallbacks(self, labels: list[str]) -> Iterator[str]:
        by_reason: dict[str, list[str]] = {}
        for label in filter(self._reasons.__contains__, labels):
            by_reason.setdefault(self._reasons[label], []).append(label)
        return (f"{reason}: {quoted(nodes)}" for reason, nodes in by_reason.items())

    def _rewrites(self, labels: list[str], tensors: Iterable[str]) -> Iterator[str]:
        replaced: dict[str, dict[str, None]] = {}
        for record in filter(None, map(self._added.get, labels)):
            replaced.setdefault(record.rule, {}).update(dict.fromkeys(record.replaced))
        for rule, nodes in replaced.items():
            yield f"{rule} replaced {quoted(nodes)}, {_PURPOSES.get(rule, _FOR_A_DEVICE)}"
        marks: dict[str, list[str]] = {}
        for name in filter(self._left.__contains__, tensors):
            marks.setdefault(self._left[name].rule, []).append(name)
        for rule, names in marks.items():
            purpose = _PURPOSES.get(rule, "as a device rejects them")
            yield f"{rule} removed nodes at {counted(len(names), 'tensor')}, {purpose}: {quoted(names)}"
