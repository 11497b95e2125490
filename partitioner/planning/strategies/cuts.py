"""Split where the user says: each cut ends a part, which holds the cut's not-yet-placed ancestors."""

from __future__ import annotations

from collections.abc import Sequence

from partitioner.common.errors import SeamError, quoted
from partitioner.model.graph import Graph
from partitioner.parts.manifest import FALLBACK_DEVICE
from partitioner.parts.samsung import Subgraph
from partitioner.planning.cut_names import Cut
from partitioner.planning.devices.quantised import DEQUANTIZE, QUANTIZE, find_groups, quantised_form
from partitioner.planning.plan import Placement, Plan


def plan_cuts(graph: Graph, cuts: list[Cut]) -> Plan:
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
    return Plan("cuts", placements, warnings=_torn_groups(graph, placements))


def plan_listed(graph: Graph, subgraphs: list[Subgraph]) -> Plan:
    """Follow another tool's list of parts. What crosses is still found, as such lists leave tensors out."""
    for subgraph in subgraphs:
        for name in (*subgraph.inputs, *subgraph.outputs):
            if not graph.has_tensor(name):
                error = graph.no_such_name(name)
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
        notes.append("The list leaves some outputs unmade, so a last part makes them.")
    return Plan("listed", placements, notes=notes, is_by_device=True)


def _torn_groups(graph: Graph, placements: list[Placement]) -> list[str]:
    """Warn where a float tensor crosses between the nodes that a device would run as one integer op."""
    groups = find_groups(graph)
    inside = {index for members in groups.values() for index in members}
    torn: dict[str, None] = {}
    for placement in placements if groups else ():
        held = set(placement.nodes)
        for name in (name for index in placement.nodes if index in inside for name in graph.reads[index]):
            if (maker := graph.producer.get(name)) is not None and maker not in held:
                op_type = graph.nodes[maker].op_type
                if op_type == DEQUANTIZE or (maker in inside and op_type != QUANTIZE):
                    torn[name] = None
    if not torn:
        return []
    named = {name for placement in placements for name in placement.exports}
    better = [each for name in torn if name in named for each in quantised_form(graph, groups, name)]
    better = [name for name in better if name not in torn]
    remedy = f"cut at {quoted(better)} instead" if better else "with --ops or --devices, groups stay whole"
    return [
        f"a cut tears a quantised group: {quoted(torn)} will cross as float, "
        f"and a device can no longer run the group as one integer op; {remedy}"
    ]


def _run_order(graph: Graph, boundaries: list[tuple[str, ...]]) -> list[int]:
    """Keep the user's order, except that a cut goes before any cut that it leads to."""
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
    def __init__(self, graph: Graph, boundaries: list[tuple[str, ...]]) -> None:
        self._graph = graph
        cut = {graph.producer[name] for boundary in boundaries for name in boundary}
        self._copied = graph.constant - cut
        self._placed: set[int] = set()

    def has_made(self, name: str) -> bool:
        return self._graph.producer[name] in self._placed

    def place(self, device: str, boundary: tuple[str, ...]) -> Placement:
        exports = tuple(name for name in boundary if not self.has_made(name))
        return Placement(device, self._take(exports), exports)

    def place_rest(self) -> Placement:
        graph = self._graph
        return Placement(
            FALLBACK_DEVICE,
            self._take([n for n in graph.outputs if n in graph.producer and not self.has_made(n)]),
        )

    def _take(self, tensors: Sequence[str]) -> tuple[int, ...]:
        graph = self._graph
        nodes: set[int] = set()
        pending = list(tensors)
        while pending:
            index = graph.producer.get(pending.pop())
            if (
                index is not None
                and index not in nodes
                and (index in self._copied or index not in self._placed)
            ):
                nodes.add(index)
                pending += graph.reads[index]
        self._placed |= nodes
        return tuple(sorted(nodes))
