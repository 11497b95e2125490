"""Find the parts that an accelerator would launch to do no real work."""

from __future__ import annotations

from partitioner.common.errors import quoted
from partitioner.model import protos
from partitioner.model.graph import Graph
from partitioner.parts.manifest import FALLBACK_DEVICE
from partitioner.planning.devices.quantised import DEQUANTIZE, QUANTIZE
from partitioner.planning.plan import Plan, file_name

_MOVERS = frozenset(
    "Identity Reshape Flatten Squeeze Unsqueeze Transpose Slice Split Concat Expand Tile Cast Dropout".split()
) | {QUANTIZE, DEQUANTIZE}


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
