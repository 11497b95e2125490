"""Find the op that would save the most parts, if the first device could run it."""

from __future__ import annotations

from dataclasses import replace

from partitioner.model import protos
from partitioner.planning.devices.rejections import Rejection
from partitioner.planning.devices.support import Support
from partitioner.planning.strategies.fewest import count_parts, least_parts
from partitioner.planning.strategies.units import Units


def missing_ops(support: Support, most: int) -> list[str]:
    """Return lines such as "supporting Softmax: 102 parts to 90". Size caps and times are left aside."""
    graph, profile = support.graph, support.profile
    first, pins = profile.devices[0], support.pins()
    if first.ops is None or not profile.accelerators:
        return []
    units = Units(support, pins, {})
    lacking: dict[tuple[str, str], list[int]] = {}
    for at, unit in enumerate(units.items):
        node = graph.nodes[unit.own[0]]
        reason = None if unit.pinned else support.rejection(first.name, unit.own[0], in_group=False)
        if reason is not None and reason.kind is Rejection.NOT_LISTED:
            lacking.setdefault((protos.domain_of(node), node.op_type), []).append(at)

    def roughly(op: tuple[str, str]) -> int:
        devices = units.devices
        for at in lacking[op]:
            devices[at] = first.name
        return count_parts(devices, units.before)

    def exactly(op: tuple[str, str]) -> int:
        wider = replace(profile, devices=(replace(first, ops=first.ops | {op}), *profile.devices[1:]))  # type: ignore[operator]
        return least_parts(Units(support.with_profile(wider), pins, {}))

    # The rough count ignores the device's other limits, so it only decides which ops to try first.
    now = least_parts(units)
    found: list[tuple[int, str]] = []
    for rough, op in sorted((roughly(op), op) for op in lacking):
        if rough >= now or (len(found) >= most and rough >= sorted(found)[most - 1][0]):
            break
        if (count := exactly(op)) < now:
            found.append((count, op[1]))
    return [f"supporting {name}: {now} parts to {count}" for count, name in sorted(found)[:most]]
