"""Named cuts: resolve the user's names to tensors, and plan the parts that end at them."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from onnx_seam.chain.loader import Subgraph
from onnx_seam.chain.manifest import FALLBACK_DEVICE
from onnx_seam.graph.index import Graph
from onnx_seam.graph.ops import DEQUANTIZE, QUANTIZE
from onnx_seam.graph.protos import nested_nodes
from onnx_seam.graph.qdq import find_groups, quantized_cut_points
from onnx_seam.shapes.typed_graph import TypedGraph
from onnx_seam.util.errors import SeamError
from onnx_seam.util.messages import Kind, Message, quoted
from onnx_seam.util.notation import CommaList
from partitioner.options import Cuts
from partitioner.planning.constraints import Boundary
from partitioner.planning.devices.support import OperatorSupport
from partitioner.planning.plan import Placement, Plan


class CutMessage(Kind):
    """The notes and warnings about named cuts and listed subgraphs."""

    SPLITS_GROUP = (
        "a cut splits a quantised group: {listed} will cross as float, "
        "and a device can no longer run the group as one integer op; {remedy}"
    )
    MOVED = "the cut at {cut!r} was moved to {listed}, to keep a quantised group whole"
    LAST_PART_ADDED = "The list leaves some outputs unmade, so a last part makes them."


class Cut(NamedTuple):
    """One boundary that the user named."""

    names: list[str]  # as the user gave them
    tensors: tuple[str, ...]


class CutResolver:
    """Resolves the names in cuts to tensors of the current graph.

    A name means what it meant in the source. Failing that, it is one that a rewrite has exposed, or the
    output of a live branch, which now has the name of its If's output.
    """

    def __init__(self, typed: TypedGraph) -> None:
        self._typed = typed
        self._source = _Namespace(typed.source)
        self._current = self._source if typed.graph is typed.source else _Namespace(typed.graph)

    def resolve(self, cuts: Cuts) -> list[Cut]:
        boundaries = self._grouped(cuts)
        if not boundaries or not all(boundaries):
            raise SeamError("a cut names nothing", "Name a tensor or a node: --cuts a,b")
        return [Cut(names, self._tensors(names)) for names in boundaries]

    def present(self, cuts: Cuts) -> list[str]:
        """Return the tensors of those names that exist so far."""
        names = [name for boundary in self._grouped(cuts) for name in boundary]
        return list(self._tensors([name for name in names if name in self]))

    def __contains__(self, name: str) -> bool:
        return name in self._source or name in self._current or name in self._typed.branch_outputs

    def _grouped(self, cuts: Cuts) -> list[list[str]]:
        """Return the names of each boundary.

        A string is a comma-separated list; in a list, an item is one name or one boundary of several.
        """
        boundaries: list[list[str]] = []
        for item in [CommaList(cuts)] if isinstance(cuts, str) else cuts:
            if isinstance(item, CommaList):
                boundaries += [[name] for name in self._split(item)]
            else:
                boundaries.append(list(map(str, item)) if isinstance(item, list | tuple) else [str(item)])
        return boundaries

    def _split(self, text: str) -> list[str]:
        """Split a comma-separated list, unless the whole text is one name."""
        names = [name if name in self else name.strip() for name in text.split(",") if name.strip()]
        is_one_name = not all(name in self for name in names) and text in self
        return [text] if is_one_name else names

    def _tensors(self, names: list[str]) -> tuple[str, ...]:
        return tuple(dict.fromkeys(tensor for name in names for tensor in self.made_at(name)))

    def made_at(self, name: str) -> Sequence[str]:
        """Return the current names of the tensors that a tensor's or a node's name stands for."""
        if name in self._source:
            before = self._source.made_at(name)
        elif name in self._current:
            return self._current.made_at(name)
        elif len(before := self._typed.branch_outputs.get(name, ())) > 1:
            raise SeamError(
                f"the name {name!r} is ambiguous: the live branches of {len(before)} Ifs give it out",
                f"Name an If's output instead: {quoted(before)}.",
            )
        elif not before:
            raise self.unknown_name_error(name)
        current = map(self._typed.current_name, before)
        tensors = [now for now in current if now and self._typed.graph.has_tensor(now)]
        if not tensors:
            raise SeamError(f"a rewrite removed {name!r}, so it cannot be cut at", "Cut before or after it.")
        return tensors

    def unknown_name_error(self, name: str) -> SeamError:
        """Return the error for a name that stands for nothing, though the source may have it in a body."""
        typed = self._typed
        if typed.inlined and name in _inner_names(typed.source) - _inner_names(typed.graph):
            return SeamError(
                f"{name!r} is in a branch that the fixed values and sizes rule out, or a rewrite removed it",
                "Name a tensor of the live branch. `partition inspect` lists them, given the same flags.",
            )
        return typed.graph.unknown_name_error(name)


def _inner_names(graph: Graph) -> set[str]:
    """Return the name of every node and of what it makes, in bodies too."""
    return {name for node in nested_nodes(graph.nodes) for name in (node.name, *node.output)}


class _Namespace:
    """The names of one graph's tensors and nodes."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph

    @cached_property
    def _nodes(self) -> dict[str, list[int]]:
        nodes: dict[str, list[int]] = {}
        for index, node in enumerate(self._graph.nodes):
            nodes.setdefault(node.name, []).append(index)
        return nodes

    def __contains__(self, name: str) -> bool:
        return bool(name) and (self._graph.has_tensor(name) or name in self._nodes)

    def made_at(self, name: str) -> Sequence[str]:
        """Return the tensor of that name, or else the outputs of the node of that name."""
        graph = self._graph
        if name in graph.producer:
            return [name]
        if graph.has_tensor(name):
            raise SeamError(
                f"the cut at {name!r} leaves its part empty: "
                f"it is {'an input' if name in graph.inputs else 'a weight'}",
                "Cut at a tensor that a node makes.",
            )
        first, *others = self._nodes[name]
        if others:
            outputs = (tensor for index in self._nodes[name] for tensor in graph.writes[index])
            raise SeamError(
                f"the name {name!r} is ambiguous: {len(others) + 1} nodes have it",
                f"Name an output instead: {quoted(outputs)}.",
            )
        used = [
            tensor for tensor in graph.writes[first] if tensor in graph.readers or tensor in graph.outputs
        ]
        return used or graph.writes[first][:1]


def plan_cuts(graph: Graph, cuts: list[Cut]) -> Plan:
    """Plan a part for each cut, of the nodes that it needs and no earlier part has, and a last part."""
    boundaries = [cut.tensors for cut in cuts]
    order = _run_order(graph, boundaries)
    placer = _Placer(graph, boundaries)
    placements = []
    for position in order:
        placements.append(placer.place(FALLBACK_DEVICE, boundaries[position]))
        if not placements[-1].nodes:
            raise SeamError(
                f"the cut at {quoted(cuts[position].names)} leaves its part empty: "
                "other cuts already hold its nodes",
                "Drop that cut. To put several tensors in one boundary, use --cut A B.",
            )
    placements.append(placer.place_rest())
    if not placements[-1].nodes:
        raise SeamError(
            f"the cut at {quoted(cuts[order[-1]].names)} leaves the last part empty: "
            "no output needs a later node",
            "Drop that cut, or cut earlier. The model's outputs need no cut.",
        )
    return Plan("cuts", placements, warnings=_split_group_warnings(graph, placements))


def plan_listed(graph: Graph, subgraphs: list[Subgraph]) -> Plan:
    """Follow another tool's list of parts. What crosses is still found, as such lists leave tensors out."""
    for subgraph in subgraphs:
        for name in (*subgraph.inputs, *subgraph.outputs):
            if not graph.has_tensor(name):
                error = graph.unknown_name_error(name)
                raise SeamError(f"{subgraph.where}: {error.cause}", error.remedy)
    boundaries = [
        tuple(name for name in subgraph.outputs if name in graph.producer) for subgraph in subgraphs
    ]
    placer = _Placer(graph, boundaries)
    placements = []
    for subgraph, boundary in zip(subgraphs, boundaries, strict=True):
        for name in subgraph.inputs:
            if name in graph.producer and not graph.is_constant(name) and not placer.has_made(name):
                raise SeamError(f"{subgraph.where}: no earlier subgraph makes {name!r}", "Correct the order.")
        placements.append(placer.place(subgraph.device, boundary))
        if not placements[-1].nodes:
            raise SeamError(
                f"{subgraph.where}: earlier subgraphs already hold all its nodes", "Correct the order."
            )
    rest = placer.place_rest()
    notes = []
    if rest.nodes:
        placements.append(rest)
        notes.append(CutMessage.LAST_PART_ADDED())
    return Plan("listed", placements, notes=notes, is_by_device=True)


def usable_boundaries(support: OperatorSupport, cuts: list[Cut]) -> tuple[list[Boundary], list[Message]]:
    """Move each cut out of any quantised group, for a split by device. Return the boundaries and warnings."""
    graph, live = support.graph, set(support.graph.live if cuts else ())
    boundaries, warnings = [], []
    for cut in cuts:
        tensors: list[str] = []
        for name in cut.tensors:
            if graph.is_constant(name) or graph.producer[name] not in live:
                why = "it is made from weights alone" if graph.is_constant(name) else "no output needs it"
                raise SeamError(
                    f"a split by device cannot be cut at {name!r}, as {why}",
                    "Drop that cut, or name a tensor between the model's inputs and its outputs.",
                )
            moved = quantized_cut_points(graph, support.groups, name)
            if moved != [name]:
                warnings.append(CutMessage.MOVED(cut=name, tensors=moved, listed=quoted(moved)))
            tensors += moved
        boundaries.append(tuple(dict.fromkeys(tensors)))
    return boundaries, warnings


def _split_group_warnings(graph: Graph, placements: list[Placement]) -> list[Message]:
    """Warn where a float tensor crosses between the nodes that a device would run as one integer op."""
    groups = find_groups(graph)
    inside = {index for members in groups.values() for index in members}
    float_crossings: dict[str, None] = {}
    for placement in placements if groups else ():
        held = set(placement.nodes)
        for name in (name for index in placement.nodes if index in inside for name in graph.reads[index]):
            if (producer := graph.producer.get(name)) is not None and producer not in held:
                op_type = graph.nodes[producer].op_type
                if op_type == DEQUANTIZE or (producer in inside and op_type != QUANTIZE):
                    float_crossings[name] = None
    if not float_crossings:
        return []
    named = {name for placement in placements for name in placement.exports}
    better = [
        each
        for name in float_crossings
        if name in named
        for each in quantized_cut_points(graph, groups, name)
    ]
    better = [name for name in better if name not in float_crossings]
    remedy = f"cut at {quoted(better)} instead" if better else "with --ops or --devices, groups stay whole"
    return [
        CutMessage.SPLITS_GROUP(
            tensors=list(float_crossings), listed=quoted(float_crossings), better=better, remedy=remedy
        )
    ]


def _run_order(graph: Graph, boundaries: list[Boundary]) -> list[int]:
    """Order the cuts as the user did, except that a cut goes before any cut that it leads to."""
    leads_to = [0] * len(graph.nodes)  # a bit for each cut
    for position, boundary in enumerate(boundaries):
        for name in boundary:
            leads_to[graph.producer[name]] |= 1 << position
    for index in reversed(range(len(graph.nodes))):
        for name in graph.reads[index] if leads_to[index] else ():
            if name in graph.producer:
                leads_to[graph.producer[name]] |= leads_to[index]
    inside = []  # for each cut, the cuts whose ancestors include all of it
    for boundary in boundaries:
        inside.append(-1)
        for name in boundary:
            inside[-1] &= leads_to[graph.producer[name]]
    # Each cut joins the earliest-named cut that contains it, and the more deeply contained goes first.
    return sorted(
        range(len(boundaries)), key=lambda cut: (inside[cut] & -inside[cut], -inside[cut].bit_count())
    )


class _Placer:
    """Hands out a graph's nodes to consecutive parts. Nodes that prepare weights are copied into each."""

    def __init__(self, graph: Graph, boundaries: list[Boundary]) -> None:
        self._graph = graph
        cut = {graph.producer[name] for boundary in boundaries for name in boundary}
        self._copied = graph.constant - cut
        self._placed: set[int] = set()
        self._given: set[str] = set()  # what earlier parts make, and later ones do not copy

    def has_made(self, name: str) -> bool:
        return self._graph.producer[name] in self._placed

    def place(self, device: str, boundary: Boundary) -> Placement:
        """Return the next part, which ends at the boundary."""
        exports = tuple(name for name in boundary if not self.has_made(name))
        return Placement(device, self._take(exports), exports)

    def place_rest(self) -> Placement:
        """Return the last part, with whatever the model's outputs still need."""
        graph = self._graph
        return Placement(
            FALLBACK_DEVICE,
            self._take([n for n in graph.outputs if n in graph.producer and not self.has_made(n)]),
        )

    def _take(self, tensors: Sequence[str]) -> tuple[int, ...]:
        """Claim the nodes that the tensors need and that no earlier part has."""
        graph = self._graph
        nodes = graph.ancestors(tensors, self._given)
        self._placed.update(nodes)
        self._given.update(name for at in nodes if at not in self._copied for name in graph.writes[at])
        return tuple(nodes)
