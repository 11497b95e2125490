"""Facts about a model that help to decide where to split it, as plain data."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from onnx import TensorProto

from onnx_seam.chain.specialization import specialization_notes
from onnx_seam.graph.index import Graph
from onnx_seam.graph.protos import opsets_of
from onnx_seam.graph.tensors import TensorSpec, min_bytes
from onnx_seam.shapes.typed_graph import TypedGraph
from onnx_seam.util.errors import SeamError
from onnx_seam.util.notation import matches, short_formula
from partitioner.passes.rewrite import rewrite_advice
from partitioner.planning.advice import main_if_advice
from partitioner.planning.cuts import Cut, plan_cuts
from partitioner.planning.devices.profile import Profile
from partitioner.planning.devices.support import OperatorSupport
from partitioner.planning.plan import Plan
from partitioner.planning.plan_summary import group_fallbacks, idle_warnings, time_notes, work_by_device
from partitioner.planning.planner import make_plan
from partitioner.planning.request import Request
from partitioner.planning.strategies import loads
from partitioner.planning.strategies.ordering import crossing_widths, inside_layers, narrow_order
from partitioner.planning.strategies.units import Units
from partitioner.planning.wiring import wire_parts

Record = dict[str, Any]
TypeFormatter = Callable[[TensorSpec], str]
_CUT_POINTS = 10
_MAX_SUGGESTED_OPS = 5


def format_type_briefly(spec: TensorSpec) -> str:
    """Format a tensor's type with any long size formula shortened."""
    return str(spec.map_dims(short_formula))


def overview(typed: TypedGraph, format_type: TypeFormatter) -> Record:
    """Describe a model: its size, inputs and outputs, ops by count, and best cut points."""
    graph, types = typed.graph, typed.types
    counts = Counter(graph.op_types)
    sizes: Counter[str] = Counter()
    for op_type, size in _weights_by_first_reader(graph):
        sizes[op_type] += size
    return {
        "model": graph.model.name,
        "ir_version": graph.model.proto.ir_version,
        "opsets": opsets_of(graph.model.proto),
        "nodes": len(graph.nodes),
        "weight_bytes": graph.bytes_needed_by(range(len(graph.nodes))),
        "inputs": {name: format_type(types[name]) for name in graph.inputs},
        "outputs": {name: format_type(types[name]) for name in graph.outputs},
        "ops": [{"op": op, "count": count, "weight_bytes": sizes[op]} for op, count in counts.most_common()],
        "cut_points": _cut_points(typed, format_type) if graph.live else [],
    }


def find(typed: TypedGraph, pattern: str, format_type: TypeFormatter) -> Record:
    """List the tensors whose name, or whose node's name, matches a pattern.

    Case is ignored, and a pattern with no wildcard may be anywhere in a name.
    """
    graph, types, wanted = typed.graph, typed.types, pattern.lower()

    def is_match(name: str) -> bool:
        return matches(name.lower(), wanted) or (not set("*?") & set(wanted) and wanted in name.lower())

    rows = [
        (name, "", "input" if name in graph.inputs else "weight") for name in (*graph.inputs, *graph.weights)
    ]
    rows += [
        (name, node.name, node.op_type)
        for node, made in zip(graph.nodes, graph.writes, strict=True)
        for name in made
    ]
    found = [row for row in rows if is_match(row[0]) or (row[1] and is_match(row[1]))]
    return {
        "matches": [
            {"tensor": name, "type": format_type(types[name]), "node": node, "op": op}
            for name, node, op in found
        ]
    }


def advice(typed: TypedGraph) -> list[str]:
    """Say what --value has fixed, and whether most of the model lies inside an If."""
    found = main_if_advice(typed)
    return [*specialization_notes(typed), *([found] if found else [])]


def coverage(typed: TypedGraph, request: Request) -> Record:
    """Plan a split, and describe each device's share of it and why nodes fell back."""
    graph, plan, costs = typed.graph, make_plan(typed, request, _MAX_SUGGESTED_OPS), typed.costs
    devices = []
    for device, work in work_by_device(graph, plan).items():
        placements = [placement for placement in plan.placements if placement.device == device]
        nodes = {index for placement in placements for index in placement.nodes}
        record = {
            "device": device,
            "parts": len(placements),
            "nodes": len(work),
            "compute": sum(map(costs.compute, work)),
        }
        devices.append(record | {"weight_bytes": graph.bytes_needed_by(nodes)})
    return {
        "devices": devices,
        "fallbacks": list(map(asdict, group_fallbacks(graph, plan))),
        "notes": [*time_notes(plan, costs), *plan.notes, *rewrite_advice(typed, request, plan)],
        "warnings": idle_warnings(graph, plan),
    }


def _weights_by_first_reader(graph: Graph) -> list[tuple[str, int]]:
    """List the bytes of each weight with the type of the op that holds it or first reads it."""

    def reader(name: str) -> str:
        return graph.nodes[graph.readers[name][0]].op_type if name in graph.readers else ""

    embedded = [
        (
            reader(graph.writes[index][0]) if node.op_type == "Constant" else node.op_type,
            graph.held_bytes(index),
        )
        for index, node in enumerate(graph.nodes)
    ]
    return embedded + [(reader(name), graph.weight_bytes(name)) for name in graph.weights]


def _cut_points(typed: TypedGraph, format_type: TypeFormatter) -> list[Record]:
    """Suggest cuts: the narrowest place in each segment of the model, with what cutting there gives."""
    graph, types = typed.graph, typed.types
    units, costs = Units(OperatorSupport(graph, types, Profile()), {}, {}), typed.costs
    order = narrow_order(units, list(range(len(units.items))), costs.transfer_cost)
    width, inside = crossing_widths(units, order, costs.transfer_cost), inside_layers(units, order)
    sizes = loads.each(loads.disk_loads(units))
    best: dict[int, tuple[tuple[bool, int], str]] = {}
    done, total = 0, sum(sizes)
    for at, unit in enumerate(order[:-1]):
        done += sizes[unit]
        # Progress counts nodes as well as bytes, so that one huge table does not take most segments.
        segment = int((done / total + at / len(sizes)) / 2 * _CUT_POINTS)
        name = max(units.outputs[unit], key=costs.transfer_cost, default=None)
        # A cut at a small side tensor, such as a shape, would not divide the model where the width says.
        if name and costs.transfer_cost(name) * 8 >= width[at + 1] and not _is_a_shape(types[name]):
            rank = inside[at + 1], width[at + 1]
            if segment not in best or rank < best[segment][0]:
                best[segment] = rank, name
    points = []
    for _, name in best.values():
        try:
            points.append(_describe_cut(typed, format_type, name, plan_cuts(graph, [Cut([name], (name,))])))
        except SeamError:
            continue  # nothing but outputs follows it
    return points


def _is_a_shape(spec: TensorSpec) -> bool:
    return spec.dtype == TensorProto.INT64 and spec.is_static and len(spec.shape or ()) <= 1


def _describe_cut(typed: TypedGraph, format_type: TypeFormatter, name: str, plan: Plan) -> Record:
    """Give the tensors that cross a cut into two parts, and the weights on each side of it."""
    graph, types = typed.graph, typed.types
    crossing = [tensor for tensor in wire_parts(graph, plan)[1].inputs if tensor not in graph.inputs]
    before, after = (graph.bytes_needed_by(placement.nodes) for placement in plan.placements)
    return {
        "cut": name,
        "crossing": {tensor: format_type(types[tensor]) for tensor in crossing},
        "crossing_bytes": sum(min_bytes(types[tensor]) for tensor in crossing),
        "weight_bytes_before": before,
        "weight_bytes_after": after,
    }
