"""A change to a graph as plain data, so that any set of changes can be tried on the same graph."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from onnx import ModelProto, NodeProto

from onnx_seam.chain.manifest import RAISE_OPSET, Manifest, Rewrite
from onnx_seam.graph import protos
from onnx_seam.graph.editing import rename_reads
from onnx_seam.graph.index import Graph
from onnx_seam.graph.storage.model import Stored
from onnx_seam.graph.storage.scratch import Scratch
from onnx_seam.shapes.typed_graph import TypedGraph
from onnx_seam.util.messages import Kind
from partitioner.passes.opsets import first_opset, raised


@dataclass(frozen=True, eq=False)
class Edit:
    """Another way to make some tensors. They keep their names, and so they must keep their values."""

    rule: str
    outputs: tuple[str, ...]
    nodes: tuple[NodeProto, ...] = ()
    weights: Mapping[str, Callable[[], Stored]] = field(default_factory=dict)  # made only if they are used
    renamed: Mapping[str, str] = field(default_factory=dict)  # outputs that another tensor holds already
    asides: frozenset[str] = frozenset()  # made by new nodes that any device may run

    @property
    def opset(self) -> int:
        """The first that has all of its ops."""
        return max(map(first_opset, self.nodes), default=1)

    def replaced(self, graph: Graph) -> list[int]:
        """Return the nodes that nothing needs once it is made, apart from weights."""
        read = {*self.renamed.values(), *(name for node in self.nodes for name in node.input)}
        gone = {graph.producer[name] for name in self.outputs}
        for index in reversed(graph.ancestors(self.outputs, read)):
            is_wanted = any(name in read or name in graph.outputs for name in graph.writes[index])
            if not is_wanted and gone.issuperset(graph.successors(index)):
                gone.add(index)
        return [index for index in sorted(gone) if graph.nodes[index].op_type != "Constant"]


class AppliedEdits(NamedTuple):
    """A graph before and after some edits."""

    before: TypedGraph
    edits: Sequence[Edit]
    after: TypedGraph
    records: list[Rewrite]


def apply_edits(typed: TypedGraph, edits: Sequence[Edit], scratch: Scratch) -> AppliedEdits:
    """Make the edits, and raise the opset as far as they need. Raises CannotRaise if that fails."""
    if not edits:
        return AppliedEdits(typed, edits, typed, [])
    graph = typed.graph
    renamed = _followed({old: new for edit in edits for old, new in edit.renamed.items()})
    nodes = _needed(_spliced(graph, edits, renamed), graph.outputs)
    read = {*graph.outputs, *(name for node in nodes for name in protos.reads(node))}
    weights = {name: make for edit in edits for name, make in edit.weights.items() if name in read}
    proto = _with_nodes(graph, nodes, read)
    model = graph.model.with_proto(proto).with_stored((make() for make in weights.values()), scratch)
    records = [_record(edit, graph, renamed) for edit in edits]
    opset = max(edit.opset for edit in edits)
    if opset > protos.opsets_of(proto).get("", opset):
        respelled = raised(model.proto, opset, typed.types)
        labels = [graph.label(graph.producer[name]) for name in respelled if name in graph.producer]
        added = [protos.label(node) for nodes in respelled.values() for node in nodes]
        records.append(Rewrite(RAISE_OPSET, labels, added, list(filter(graph.has_tensor, respelled)), {}))
    return AppliedEdits(typed, edits, typed.rewritten(model, renamed), records)


def _record(edit: Edit, graph: Graph, renamed: Mapping[str, str]) -> Rewrite:
    return Rewrite(
        edit.rule,
        [graph.label(index) for index in edit.replaced(graph)],
        [protos.label(node) for node in edit.nodes],
        [name for name in edit.outputs if name not in edit.renamed],
        {name: renamed[name] for name in edit.renamed},
    )


def _followed(renamed: dict[str, str]) -> dict[str, str]:
    """Where a becomes b and b becomes c, a becomes c."""
    for old in renamed:
        while renamed[old] in renamed:
            renamed[old] = renamed[renamed[old]]
    return renamed


def _spliced(graph: Graph, edits: Sequence[Edit], renamed: dict[str, str]) -> list[NodeProto]:
    """Put each edit's nodes where the first of its outputs was made."""
    instead: dict[int, Sequence[NodeProto]] = {}
    for edit in edits:
        makers = [graph.producer[name] for name in edit.outputs]
        instead |= dict.fromkeys(makers, ()) | {min(makers): edit.nodes}
    nodes = [node for index, old in enumerate(graph.nodes) for node in instead.get(index, [old])]
    for position, node in enumerate(nodes if renamed else ()):
        if not renamed.keys().isdisjoint(protos.reads(node)):
            nodes[position] = protos.copied(node)
            rename_reads([nodes[position]], renamed)
    return nodes


def _needed(nodes: list[NodeProto], outputs: Iterable[str]) -> list[NodeProto]:
    wanted, kept = set(outputs), []
    for node in reversed(nodes):
        if not wanted.isdisjoint(node.output):
            kept.append(node)
            wanted.update(protos.reads(node))
    return kept[::-1]


def _with_nodes(graph: Graph, nodes: list[NodeProto], read: set[str]) -> ModelProto:
    source = graph.model.proto
    proto = protos.copied_without_in_graph(source, "node", "initializer", "input", "value_info")
    proto.graph.node.extend(nodes)
    proto.graph.initializer.extend(
        tensor
        for tensor in source.graph.initializer
        if tensor.name in read or tensor.name in graph.defaults or tensor.name not in graph.readers
    )
    # Before IR 4 every weight is listed as an input. From then on, that would let a caller override it.
    proto.ir_version = max(proto.ir_version, 4)
    proto.graph.input.extend(
        v for v in source.graph.input if v.name in graph.inputs or v.name in graph.defaults
    )
    made = {name for node in nodes for name in node.output}
    proto.graph.value_info.extend(value for value in source.graph.value_info if value.name in made)
    return proto


class Dropped(Kind):
    """Why a rule that fits was not used."""

    OPSET_LIMIT = "it needs opset {needed}, over the max_opset of {limit}"
    CANNOT_RAISE = "it needs opset {needed}, which the model cannot be raised to: {cause}"
    MORE_PARTS = "the plan would have {more} parts, not {fewer}{aside}"
    WORSE_PLAN = "the plan would be worse under the profile's limits"
    CHANGED = "it changed the values of {names} on {inputs}"
    WILL_NOT_RUN = "the result will not run: {cause}"


@dataclass(frozen=True)
class Rewrites:
    records: list[Rewrite] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def added_to(self, manifest: Manifest) -> Manifest:
        return replace(
            manifest,
            rewrites=self.records,
            notes=[*self.notes, *manifest.notes],
            warnings=[*manifest.warnings, *self.warnings],
        )
