"""Edits: changes to a graph as plain data, so that any set of them can be tried on the same graph."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from onnx import ModelProto, NodeProto

from onnx_seam.chain.manifest import RAISE_OPSET, Rewrite
from onnx_seam.graph import protos
from onnx_seam.graph.editing import remove_named, rename_reads, without_dead_nodes
from onnx_seam.graph.index import Graph
from onnx_seam.graph.storage.model import StoredWeight
from onnx_seam.graph.storage.scratch import Scratch
from onnx_seam.shapes.typed_graph import TypedGraph
from onnx_seam.util.messages import Kind, Message
from partitioner.opsets.raising import raise_opset
from partitioner.opsets.steps import first_opset


@dataclass(frozen=True, eq=False)
class Edit:
    """A replacement subgraph for some tensors. They keep their names, so they must keep their values."""

    rule: str
    outputs: tuple[str, ...]
    nodes: tuple[NodeProto, ...] = ()
    weights: Mapping[str, Callable[[], StoredWeight]] = field(default_factory=dict)  # made only if used
    renamed: Mapping[str, str] = field(default_factory=dict)  # outputs that another tensor holds already
    auxiliary: frozenset[str] = frozenset()  # made by new nodes that any device may run
    is_exact: bool = True  # the outputs keep even their last bits

    @property
    def opset(self) -> int:
        """The first opset that has all of the new nodes' ops."""
        return max(map(first_opset, self.nodes), default=1)

    def added(self, after: Graph) -> list[int]:
        """Return the nodes that compute the outputs once the edit, and any on its own nodes, is applied."""
        made = {name for node in self.nodes for name in node.output}
        return after.ancestors(self.outputs, {name for node in self.nodes for name in node.input} - made)

    def replaced(self, graph: Graph) -> list[int]:
        """Return the nodes, other than Constants, that nothing needs once the edit is applied."""
        read = {*self.renamed.values(), *(name for node in self.nodes for name in protos.reads(node))}
        dead = {graph.producer[name] for name in self.outputs}
        for index in reversed(graph.ancestors(self.outputs, read)):
            is_wanted = any(name in read or name in graph.outputs for name in graph.writes[index])
            if not is_wanted and dead.issuperset(graph.successors(index)):
                dead.add(index)
        return [index for index in sorted(dead) if graph.nodes[index].op_type != "Constant"]


class AppliedEdits(NamedTuple):
    """A graph before and after some edits."""

    before: TypedGraph
    edits: Sequence[Edit]
    after: TypedGraph
    records: list[Rewrite]


def apply_edits(typed: TypedGraph, edits: Sequence[Edit], scratch: Scratch) -> AppliedEdits:
    """Make the edits, and raise the opset as far as they need. Raises OpsetError if that fails."""
    if not edits:
        return AppliedEdits(typed, edits, typed, [])
    graph = typed.graph
    renamed = _resolve_renames({old: new for edit in edits for old, new in edit.renamed.items()})
    nodes = without_dead_nodes(_splice(graph, edits, renamed), graph.outputs)
    read = {*graph.outputs, *(name for node in nodes for name in protos.reads(node))}
    weights = {name: make for edit in edits for name, make in edit.weights.items() if name in read}
    proto = _with_nodes(graph, nodes, read)
    model = graph.model.with_proto(proto).with_stored((make() for make in weights.values()), scratch)
    records = [_record(edit, graph, renamed) for edit in edits]
    opset = max(edit.opset for edit in edits)
    if opset > protos.opsets_of(proto).get("", opset):
        records.append(record_of_raising(graph, raise_opset(model.proto, opset, typed.types)))
    return AppliedEdits(typed, edits, typed.rewritten(model, renamed), records)


def record_of_raising(graph: Graph, replaced: Mapping[str, Sequence[NodeProto]]) -> Rewrite:
    """Describe for the manifest what `raise_opset` replaced in a graph."""
    labels = [graph.label(graph.producer[name]) for name in replaced if name in graph.producer]
    added = [protos.label(node) for nodes in replaced.values() for node in nodes]
    return Rewrite(RAISE_OPSET, labels, added, list(filter(graph.has_tensor, replaced)), {})


def _record(edit: Edit, graph: Graph, renamed: Mapping[str, str]) -> Rewrite:
    """Describe an edit for the manifest."""
    return Rewrite(
        edit.rule,
        [graph.label(index) for index in edit.replaced(graph)],
        [protos.label(node) for node in edit.nodes],
        [name for name in edit.outputs if name not in edit.renamed],
        {name: renamed[name] for name in edit.renamed},
    )


def _resolve_renames(renamed: dict[str, str]) -> dict[str, str]:
    """Follow chains of renames: where a becomes b and b becomes c, a becomes c."""
    for old in renamed:
        while renamed[old] in renamed:
            renamed[old] = renamed[renamed[old]]
    return renamed


def _in_order(nodes: list[NodeProto]) -> list[NodeProto]:
    """Move each node before its first reader. An edit may read what is made between two of its outputs."""
    waiting = {name: node for node in nodes for name in node.output if name}
    ordered, stack = [], nodes[::-1]
    while stack:
        if protos.first_output(stack[-1]) not in waiting:
            stack.pop()
        elif before := [waiting[name] for name in protos.reads(stack[-1]) if name in waiting]:
            stack += before
        else:
            ordered.append(node := stack.pop())
            for name in filter(None, node.output):
                del waiting[name]
    return ordered


def _splice(graph: Graph, edits: Sequence[Edit], renamed: dict[str, str]) -> list[NodeProto]:
    """Return the graph's nodes, with each edit's nodes where the first of its outputs was made."""
    replacements: dict[int, Sequence[NodeProto]] = {}
    for edit in edits:
        producers = [graph.producer[name] for name in edit.outputs]
        replacements |= dict.fromkeys(producers, ()) | {min(producers): edit.nodes}
    nodes = [node for index, old in enumerate(graph.nodes) for node in replacements.get(index, [old])]
    for position, node in enumerate(nodes if renamed else ()):
        if not renamed.keys().isdisjoint(protos.reads(node)):
            nodes[position] = protos.copied(node)
            rename_reads([nodes[position]], renamed)
    return _in_order(nodes) if any(edit.nodes and len(edit.outputs) > 1 for edit in edits) else nodes


def _with_nodes(graph: Graph, nodes: list[NodeProto], read: set[str]) -> ModelProto:
    """Copy the model with other nodes, dropping the weights and declarations that those no longer use."""
    source = graph.model.proto
    proto = protos.copied_without_in_graph(source, "node", "initializer", "value_info")
    proto.graph.node.extend(nodes)
    proto.graph.initializer.extend(
        tensor
        for tensor in source.graph.initializer
        if tensor.name in read or tensor.name in graph.defaults or tensor.name not in graph.readers
    )
    # Before IR 4 every weight is listed as an input. From then on, that would let a caller override it.
    proto.ir_version = max(proto.ir_version, 4)
    remove_named(proto.graph.input, graph.weights.keys() - graph.defaults.keys())
    made = {name for node in nodes for name in node.output}
    proto.graph.value_info.extend(value for value in source.graph.value_info if value.name in made)
    return proto


class Dropped(Kind):
    """Why a rule that matches was not used."""

    OPSET_LIMIT = "it needs opset {needed}, over the max_opset of {limit}"
    CANNOT_RAISE = "it needs opset {needed}, which the model cannot be raised to: {cause}"
    MAY_JUMP = "it changes last bits, and a later {op} is not known to be continuous"
    MORE_PARTS = "the plan would have {more} parts, not {fewer}{caveat}"
    WORSE_PLAN = "the plan would be worse under the profile's limits"
    CHANGED = "it changed the values of {names} on {inputs}"
    WILL_NOT_RUN = "the result will not run: {cause}"


@dataclass(frozen=True)
class RewriteReport:
    """What a pass did, for the manifest."""

    records: list[Rewrite] = field(default_factory=list)
    notes: list[Message] = field(default_factory=list)
    warnings: list[Message] = field(default_factory=list)
