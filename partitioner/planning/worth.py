"""Say what a plan is worth: how much of the work each device gets, and how long that should take."""

from __future__ import annotations

from collections.abc import Iterator

from partitioner.common.errors import counted, quoted
from partitioner.model import protos
from partitioner.model.graph import Graph
from partitioner.parts.part import FALLBACK_DEVICE
from partitioner.planning.devices.quantised import DEQUANTIZE, QUANTIZE
from partitioner.planning.devices.support import Support
from partitioner.planning.plan import Plan, counts_as_work, file_name
from partitioner.shapes.costs import Costs

_MOVERS = frozenset(
    "Identity Reshape Flatten Squeeze Unsqueeze Transpose Slice Split Concat Expand Tile Cast Dropout".split()
) | {QUANTIZE, DEQUANTIZE}


def work_by_device(graph: Graph, plan: Plan) -> dict[str, set[int]]:
    """Return the nodes that each device runs, less those that only prepare weights."""
    work: dict[str, set[int]] = {}
    for placement in plan.placements:
        work.setdefault(placement.device, set()).update(set(placement.nodes) - graph.constant)
    return work


def compute_shares(graph: Graph, plan: Plan, costs: Costs) -> dict[str, float]:
    """Return each device's share of the compute, from 0 to 1, even if it got no part."""
    compute = {device.name: 0 for device in plan.support.profile.devices} if plan.support else {}
    for device, nodes in work_by_device(graph, plan).items():
        compute[device] = sum(map(costs.compute, nodes))
    return {device: own / max(1, sum(compute.values())) for device, own in compute.items()}


def time_notes(plan: Plan, costs: Costs) -> list[str]:
    """Price the plan as `strategies/offload.py` does. A node counts only if both sides have a time for it."""
    support = plan.support
    if support is None or not any(device.times for device in support.profile.devices):
        return []
    graph, profile = support.graph, support.profile
    running, alone, untimed = 0.0, 0.0, []
    for device, nodes in work_by_device(graph, plan).items():
        for op_type in (graph.nodes[i].op_type for i in sorted(nodes) if counts_as_work(support, i)):
            there, here = profile[device].time(op_type), profile.fallback.time(op_type)
            if there is None or here is None:
                untimed.append(op_type)
            else:
                running, alone = running + there, alone + here
    moving = sum(profile.transfer_time(costs.crossing(name)) for name in _transferred(support, plan))
    note = (
        f"Predicted time, in the profile's unit: {running + moving:.4g}, of which {moving:.4g} in transfers, "
        f"against {alone:.4g} on {profile.fallback.name} alone."
    )
    if untimed:
        ops = quoted(dict.fromkeys(untimed))
        note += f" Both leave out {counted(len(untimed), 'node')} with no time: {ops}."
    return [note]


def _transferred(support: Support, plan: Plan) -> Iterator[str]:
    """Yield, once each, the tensors that are needed on another device than their own."""
    graph, host = support.graph, support.profile.fallback.name
    home = dict.fromkeys(graph.inputs, host)
    needed = {name: {host} for name in graph.outputs}
    for placement in plan.placements:
        made = {name for index in placement.nodes for name in graph.writes[index]}
        for name in (name for index in placement.nodes for name in graph.reads[index] if name not in made):
            needed.setdefault(name, set()).add(placement.device)
        home |= dict.fromkeys(made - home.keys(), placement.device)
    return (name for name, devices in needed.items() if name in home and devices != {home[name]})


def idle_parts(graph: Graph, plan: Plan) -> list[int]:
    """Return the accelerators' parts that cost a launch and transfers, and compute nothing for it."""
    pins = plan.support.pins() if plan.support else {}
    data = _made_from_data(graph) if plan.is_by_device else set()
    return [
        at
        for at, placement in enumerate(plan.placements)
        if placement.device != FALLBACK_DEVICE
        and not any(index in pins or _computes(graph, index, data) for index in placement.nodes)
    ]


def idle_warnings(graph: Graph, plan: Plan) -> list[str]:
    warnings, all_idle = [], set(idle_parts(graph, plan))
    for device in dict.fromkeys(placement.device for placement in plan.placements):
        own = [at for at, placement in enumerate(plan.placements) if placement.device == device]
        if idle := [file_name(plan, at) for at in own if at in all_idle]:
            which = f"{len(idle)} of the {len(own)} {device} parts" if len(own) > 1 else f"the {device} part"
            warnings.append(
                f"no real work is done in {which}, "
                f"only moving data or working out sizes: {quoted(idle, 3)}; "
                f"min_island or times in a profile keep such nodes on {FALLBACK_DEVICE}"
            )
    return warnings


def _made_from_data(graph: Graph) -> set[str]:
    """Return the tensors that depend on an input's values or on chance, and not just on sizes."""
    data = {*graph.inputs, *graph.defaults}
    for index, node in enumerate(graph.nodes):
        reads_data = not data.isdisjoint(graph.reads[index]) and not protos.is_op(node, "Shape", "Size")
        if reads_data or not graph.is_deterministic(index):
            data.update(graph.writes[index])
    return data


def _computes(graph: Graph, index: int, data: set[str]) -> bool:
    node = graph.nodes[index]
    is_a_slice = node.op_type == "Gather" and data.isdisjoint(node.input[1:])
    return not (data.isdisjoint(graph.writes[index]) or node.op_type in _MOVERS or is_a_slice)
