"""Refuse a plan that leaves a real device with nothing to do."""

from __future__ import annotations

from collections.abc import Iterable

from onnx_seam.shapes.typed_graph import TypedGraph
from onnx_seam.util.errors import SeamError
from partitioner.planning.advice import compiler_hints
from partitioner.planning.compilers.reasons import with_reasons
from partitioner.planning.devices.support import OperatorSupport
from partitioner.planning.plan import Plan, counts_as_work
from partitioner.planning.plan_summary import idle_parts


def needed_devices(support: OperatorSupport, plan: Plan) -> list[str]:
    """Return the accelerators with a compiler or precisions that must have work, given the first plan.

    The first always must. A later one may go unused, unless its compiler takes nothing of the model.
    """
    real = [device.name for device in support.profile.accelerators if device.compiler or device.precisions]
    working = [index for index in support.graph.live if counts_as_work(support, index)]
    unused = unused_devices(support, plan, real)

    def takes_nothing(device: str) -> bool:
        return bool(support.refused[device]) and all(support.rejection(device, index) for index in working)

    return [name for name in real if name == real[0] or name not in unused or takes_nothing(name)]


def unused_devices(support: OperatorSupport, plan: Plan, devices: Iterable[str]) -> list[str]:
    """Return those of the devices that have no part, or that only move data while another computes."""
    idle = set(idle_parts(support.graph, plan))
    working = [placement for at, placement in enumerate(plan.placements) if at not in idle]
    used = {placement.device for placement in working or plan.placements}
    return [device for device in devices if device not in used]


def require_work_on(typed: TypedGraph, support: OperatorSupport, plan: Plan, devices: Iterable[str]) -> None:
    """Raise if one of the devices has no work, with the commonest reason why nodes did not go there."""
    for device in unused_devices(support, plan, devices):
        fallbacks = with_reasons(support, plan).fallbacks.values()
        reasons = [each.rejections[device] for each in fallbacks if device in each.rejections]
        why = max(dict.fromkeys(reasons), key=reasons.count, default="other devices have all the work")
        flags = f"To see what it refuses, run partition inspect with these flags. Or split without {device}."
        raise SeamError(
            f"nothing is left to compute on {device}, so nothing was written: {why}",
            "\n".join([*compiler_hints(typed, support), flags]),
        )
