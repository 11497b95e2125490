"""What is reported of a plan: its shares of the compute, what fell back or is idle, and its time."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from onnx import TensorProto

from onnx_seam.chain.manifest import FALLBACK_DEVICE, Fallback, Raised
from onnx_seam.graph.index import Graph, data_dependent_tensors
from onnx_seam.graph.ops import CONVERTERS, DATA_MOVEMENT, DEQUANTIZE
from onnx_seam.shapes.costs import Costs
from onnx_seam.util.messages import Kind, Message, counted, quoted
from partitioner.planning.devices.support import OperatorSupport
from partitioner.planning.plan import Plan, counts_as_work
from partitioner.planning.wiring import file_name
from partitioner.precision.formats import FP16, FP32, PRECISIONS, W8A8, W8A16

_NO_WORK = (DATA_MOVEMENT - {"Gather"}) | CONVERTERS | {"Dropout"}
_PRECISION_OF: dict[int, str] = {
    **dict.fromkeys((TensorProto.UINT8, TensorProto.INT8), W8A8),
    **dict.fromkeys((TensorProto.UINT16, TensorProto.INT16), W8A16),
    TensorProto.FLOAT16: FP16,
}


class TimeNote(Kind):
    """A plan's predicted time."""

    PREDICTED = (
        "Predicted time, in the profile's unit: {total:.4g}, of which {transfers:.4g} in transfers, "
        "against {on_fallback:.4g} on {fallback} alone.{caveat}"
    )


class PlanWarning(Kind):
    """What is wasteful in a valid plan."""

    IDLE_PARTS = (
        "no real work is done in {which}, only moving data or working out sizes: {listed}; "
        "min_island or times in a profile keep such nodes on {fallback}"
    )


class ComputeWarning(Kind):
    """Why the shares of the compute may be far off."""

    UNKNOWN_OPS = "the share of the compute is only a guess, as the work of {listed} is not known"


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


def precision_shares(plan: Plan, costs: Costs) -> dict[str, dict[str, float]]:
    """Return each precision's share of the multiply-accumulates, on each device that was given precisions."""
    work, shares = _work_by_precision(plan, costs), {}
    for device in (each for each in plan.support.profile.devices if each.precisions) if plan.support else ():
        own = dict.fromkeys(device.precisions, 0) | work.get(device.name, {})
        total = max(1, sum(own.values()))
        shares[device.name] = {each: own[each] / total for each in PRECISIONS if each in own}
    return shares


def share_in(precision: str, plan: Plan, costs: Costs) -> float:
    """Return one precision's share of the multiply-accumulates of all devices together."""
    work = sum(_work_by_precision(plan, costs).values(), Counter[str]())
    return work[precision] / max(1, work.total())


def _work_by_precision(plan: Plan, costs: Costs) -> dict[str, Counter[str]]:
    """Count multiply-accumulates by device and precision; or all compute, in a model that has none."""
    if plan.support is None or plan.support.precisions is None:
        return {}
    support, work = plan.support, dict[str, Counter[str]]()
    graph = support.graph
    measure = costs.multiply_adds if any(map(costs.multiply_adds, graph.live)) else costs.compute
    for placement in plan.placements:
        assigned = dict(placement.precisions)
        for index in (index for index in placement.nodes if index not in graph.constant):
            if count := measure(index):
                precision = assigned.get(index) or _own_precision(support, index)
                work.setdefault(placement.device, Counter())[precision] += count
    return work


def _own_precision(support: OperatorSupport, index: int) -> str:
    """Return the precision that a node has in the source, going by its first input."""
    graph = support.graph
    name = graph.origin(graph.reads[index][0], (DEQUANTIZE,) if index in support.grouped else ())
    return _PRECISION_OF.get(support.types[name].dtype, FP32)


def raised_nodes(plan: Plan) -> list[Raised]:
    """List the nodes that are not in their device's first precision, by reason, the commonest first."""
    support, found = plan.support, dict[tuple[str, str, str], list[str]]()
    for placement in plan.placements:
        for index, precision in placement.precisions:
            if (
                support
                and support.precisions
                and (reason := support.precisions.reason(placement.device, index))
            ):
                found.setdefault((placement.device, precision, str(reason)), []).append(
                    support.graph.label(index)
                )
    return [Raised(*key, nodes) for key, nodes in sorted(found.items(), key=lambda item: -len(item[1]))]


def group_fallbacks(graph: Graph, plan: Plan) -> list[Fallback]:
    """List the nodes that fell back by reason, the commonest first."""
    nodes: dict[str, list[str]] = {}
    for index in sorted(plan.fallbacks):
        nodes.setdefault(str(plan.fallbacks[index]), []).append(graph.label(index))
    return [Fallback(*item) for item in sorted(nodes.items(), key=lambda item: -len(item[1]))]


def idle_parts(graph: Graph, plan: Plan) -> list[int]:
    """Return the accelerators' parts that cost a launch and transfers, and compute nothing for it."""
    pins = plan.support.pins() if plan.support else {}
    data = data_dependent_tensors(graph) if plan.is_by_device else set()
    return [
        at
        for at, placement in enumerate(plan.placements)
        if placement.device != FALLBACK_DEVICE
        and not any(index in pins or _computes(graph, index, data) for index in placement.nodes)
    ]


def idle_warnings(graph: Graph, plan: Plan) -> list[Message]:
    """Return a warning for each accelerator that has parts which compute nothing."""
    warnings, all_idle = [], set(idle_parts(graph, plan))
    for device in dict.fromkeys(placement.device for placement in plan.placements):
        own = [at for at, placement in enumerate(plan.placements) if placement.device == device]
        if idle := [file_name(plan, at) for at in own if at in all_idle]:
            which = f"{len(idle)} of the {len(own)} {device} parts" if len(own) > 1 else f"the {device} part"
            facts = {"device": device, "files": idle, "parts": len(own), "fallback": FALLBACK_DEVICE}
            warnings.append(PlanWarning.IDLE_PARTS(which=which, listed=quoted(idle, 3), **facts))
    return warnings


def _computes(graph: Graph, index: int, data: set[str]) -> bool:
    """Tell whether a node does arithmetic on the `data` tensors, rather than moving or converting them."""
    node = graph.nodes[index]
    is_a_slice = node.op_type == "Gather" and data.isdisjoint(node.input[1:])
    return not (data.isdisjoint(graph.writes[index]) or node.op_type in _NO_WORK or is_a_slice)


def unknown_compute(support: OperatorSupport, costs: Costs) -> list[Message]:
    """Name the ops whose work cannot be estimated, if there are devices to share it."""
    ops = costs.unknown_ops() if support.profile.accelerators else []
    return [ComputeWarning.UNKNOWN_OPS(ops=ops, listed=quoted(ops))] if ops else []


def time_notes(plan: Plan, costs: Costs) -> list[Message]:
    """Predict the plan's time from the profile's `times`, as the minimum cut that offloads work does.

    A node counts only if both its device and the fallback device have a time for it.
    """
    support = plan.support
    if support is None or not any(device.times for device in support.profile.devices):
        return []
    graph, profile = support.graph, support.profile
    compute_time, all_on_fallback, untimed = 0.0, 0.0, []
    for device, nodes in work_by_device(graph, plan).items():
        for op_type in (graph.nodes[i].op_type for i in sorted(nodes) if counts_as_work(support, i)):
            device_time, fallback_time = profile[device].time(op_type), profile.fallback.time(op_type)
            if device_time is None or fallback_time is None:
                untimed.append(op_type)
            else:
                compute_time, all_on_fallback = compute_time + device_time, all_on_fallback + fallback_time
    transfer_time = sum(
        profile.transfer_time(costs.transfer_cost(name)) for name in _transferred_tensors(support, plan)
    )
    ops = quoted(dict.fromkeys(untimed))
    caveat = f" Both leave out {counted(len(untimed), 'node')} with no time: {ops}."
    return [
        TimeNote.PREDICTED(
            total=compute_time + transfer_time,
            transfers=transfer_time,
            on_fallback=all_on_fallback,
            fallback=profile.fallback.name,
            untimed=untimed,
            caveat=caveat if untimed else "",
        )
    ]


def _transferred_tensors(support: OperatorSupport, plan: Plan) -> Iterator[str]:
    """Yield, once each, the tensors that are needed on another device than their own."""
    graph, host = support.graph, support.profile.fallback.name
    made_on = dict.fromkeys(graph.inputs, host)
    needed_on = {name: {host} for name in graph.outputs}
    for placement in plan.placements:
        made = {name for index in placement.nodes for name in graph.writes[index]}
        for name in (name for index in placement.nodes for name in graph.reads[index] if name not in made):
            needed_on.setdefault(name, set()).add(placement.device)
        made_on |= dict.fromkeys(made - made_on.keys(), placement.device)
    return (name for name, devices in needed_on.items() if name in made_on and devices != {made_on[name]})
