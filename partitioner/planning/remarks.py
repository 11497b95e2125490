"""Tell the user what a limit has cost, and where one was waived."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from partitioner.common.errors import counted
from partitioner.common.notation import format_size
from partitioner.planning.devices.rejections import Rejection
from partitioner.planning.limits import Limits, Measure
from partitioner.planning.plan import Plan, counts_as_work
from partitioner.planning.prices import Prices
from partitioner.shapes.costs import Costs


def with_remarks(plan: Plan, limits: Limits, costs: Costs, measure: Measure) -> Plan:
    profile, notes, warnings = limits.support.profile, list(plan.notes), list(plan.warnings)
    for key, line in _cost_of_quotas(plan, limits, costs):
        if profile.is_samsungs and key == profile.quota_key:
            warnings.append(f"{line} Samsung's own tool ignores that key; delete it to do the same.")
        else:
            notes.append(line)
    if profile.is_samsungs:
        warnings += _spared_nodes(plan, limits, measure)
    return replace(plan, notes=notes, warnings=warnings)


def _cost_of_quotas(plan: Plan, limits: Limits, costs: Costs) -> Iterator[tuple[str, str]]:
    """Yield the key of each quota that moved nodes, and a sentence on what that cost."""
    graph = limits.support.graph
    moved: dict[tuple[str, str, int], list[int]] = {}
    for index, detour in plan.fallbacks.items():
        if surplus := [why for why in detour.rejections.values() if why.kind is Rejection.SURPLUS]:
            facts = surplus[0].facts
            moved.setdefault((facts["key"], facts["owner"], facts["most"]), []).append(index)
    for (key, owner, most), nodes in moved.items():
        share = Prices(graph, costs).share(nodes)
        moves = f"The {key} of {owner} ({most}) moves {counted(len(nodes), 'node')} to another device"
        yield key, f"{moves}, with {share:.0%} of the model's compute."


def _spared_nodes(plan: Plan, limits: Limits, measure: Measure) -> list[str]:
    support, warnings = limits.support, []
    for placement, size in zip(plan.placements, measure(plan), strict=True) if limits.caps else ():
        if size > (cap := limits.caps[placement.device]):
            node = max(placement.nodes, key=lambda index: (counts_as_work(support, index), index))
            warnings.append(
                f"{support.graph.label(node)!r} needs {format_size(size)} alone, over the max_subgraph_size "
                f"of {format_size(cap)}, so it has a {placement.device} part of its own"
            )
    return warnings
