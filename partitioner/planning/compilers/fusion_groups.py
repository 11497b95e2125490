"""Find the groups that a compiler takes only whole, such as the Erf in a Gelu, once a cut has torn one."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from onnx_seam.sensitivity.delta_debug import minimized
from partitioner.planning.compilers.query import CapabilityQuery, Pattern
from partitioner.planning.devices.support import Support
from partitioner.planning.plan import counts_as_work, is_copyable

_REACH = 4  # how many working nodes away a group's members are looked for
_MOST_NODES = 24


def find_fusion_group(device: CapabilityQuery, index: int, part: Collection[int]) -> bool:
    """A node was left out of a part. If it is taken beside others, bond it to them, and return True."""
    support, graph = device.support, device.support.graph
    near = _neighborhood(device, index)

    def is_taken(nodes: Sequence[int]) -> bool:
        answer = device.ask(device.excerpts.prepared(nodes))
        return not answer.failure and index not in device.left_in(answer)

    if all(other in part for other in near) or not is_taken(near):
        return False
    group = device.excerpts.prepared(minimized(near, is_taken, reversed(near[1:])))
    group = [member for member in group if member not in graph.constant]
    if all(member in part for member in group) or not _add_fusion_group(support, group):
        return False
    for repeat in Pattern.of(graph, group).repeats(graph):
        if all(map(device.may_run, repeat)):
            _add_fusion_group(support, repeat)
    return True


def _neighborhood(device: CapabilityQuery, start: int) -> list[int]:
    """Return the node, and then the working nodes around it that the device may run, the nearest first."""
    support, graph = device.support, device.support.graph
    live, distance, pending = set(graph.live), {start: 0}, [start]
    for index in pending:
        for other in graph.neighbors(index):
            if (
                other in live
                and other not in distance
                and other not in graph.constant
                and device.may_run(other)
            ):
                distance[other] = distance[index] + counts_as_work(support, other)
                if distance[other] < _REACH:
                    pending.append(other)
    working = [index for index in distance if index == start or counts_as_work(support, index)]
    return sorted(working, key=distance.__getitem__)[:_MOST_NODES]


def _add_fusion_group(support: Support, group: list[int]) -> bool:
    """Return whether that is news, and possible: the group must be able to run as one step."""
    graph = support.graph
    # A DequantizeLinear in front is copied for each reader anyway.
    members = {i for i in group if not is_copyable(graph, i) or set(graph.predecessors(i)) & set(group)}
    touched = [fusion_group for fusion_group in support.fusion_groups if members.intersection(fusion_group)]
    members = members.union(*touched, *(own for own in support.groups.values() if members.intersection(own)))
    readers = {after for index in members for after in graph.successors(index)}.intersection(graph.live)
    if sorted(members) in touched or any(after < max(members) for after in readers - members):
        return False
    support.fusion_groups[:] = [
        *(fusion_group for fusion_group in support.fusion_groups if fusion_group not in touched),
        sorted(members),
    ]
    return True
