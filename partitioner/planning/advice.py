"""Advice on a plan: what a limit has cost, and which flag or op would give a better one."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from onnx import TensorProto

from onnx_seam.data.overrides import shown
from onnx_seam.graph import protos
from onnx_seam.graph.index import Graph
from onnx_seam.graph.ops import (
    ORDER_PRESERVING,
)
from onnx_seam.graph.tensors import Dim, least_bytes
from onnx_seam.shapes.costs import Costs
from onnx_seam.shapes.input_sizes import shape_flag
from onnx_seam.shapes.typed_graph import TypedGraph
from onnx_seam.util.errors import SeamError, SetupError
from onnx_seam.util.messages import command_line, counted, quoted
from onnx_seam.util.notation import format_size
from partitioner.planning.constraints import Constraints, Measure
from partitioner.planning.cost_model import CostModel
from partitioner.planning.devices.profile import Rejection
from partitioner.planning.devices.support import Support
from partitioner.planning.plan import Plan, counts_as_work
from partitioner.planning.strategies.islands import count_parts, least_parts
from partitioner.planning.strategies.units import Units

_LARGEST_SWITCH = 64  # bytes; a larger input is data
_MOST_FLAGS = 4


def with_remarks(plan: Plan, limits: Constraints, costs: Costs, measure: Measure) -> Plan:
    profile, notes, warnings = limits.support.profile, list(plan.notes), list(plan.warnings)
    for key, line in _cost_of_quotas(plan, limits, costs):
        if profile.is_samsungs and key == profile.quota_key:
            warnings.append(f"{line} Samsung's own tool ignores that key; delete it to do the same.")
        else:
            notes.append(line)
    if profile.is_samsungs:
        warnings += _spared_nodes(plan, limits, measure)
    return replace(plan, notes=notes, warnings=warnings)


def _cost_of_quotas(plan: Plan, limits: Constraints, costs: Costs) -> Iterator[tuple[str, str]]:
    """Yield the key of each quota that moved nodes, and a sentence on what that cost."""
    graph = limits.support.graph
    moved: dict[tuple[str, str, int], list[int]] = {}
    for index, detour in plan.fallbacks.items():
        if surplus := [why for why in detour.rejections.values() if why.kind is Rejection.SURPLUS]:
            facts = surplus[0].facts
            moved.setdefault((facts["key"], facts["owner"], facts["most"]), []).append(index)
    for (key, owner, most), nodes in moved.items():
        share = CostModel(graph, costs).share(nodes)
        moves = f"The {key} of {owner} ({most}) moves {counted(len(nodes), 'node')} to another device"
        yield key, f"{moves}, with {share:.0%} of the model's compute."


def _spared_nodes(plan: Plan, limits: Constraints, measure: Measure) -> list[str]:
    support, warnings = limits.support, []
    for placement, size in zip(plan.placements, measure(plan), strict=True) if limits.caps else ():
        if size > (cap := limits.caps[placement.device]):
            node = max(placement.nodes, key=lambda index: (counts_as_work(support, index), index))
            warnings.append(
                f"{support.graph.label(node)!r} needs {format_size(size)} alone, over the max_subgraph_size "
                f"of {format_size(cap)}, so it has a {placement.device} part of its own"
            )
    return warnings


class MainIf(NamedTuple):
    label: str
    flags: list[str]  # none if the data decide it
    deciders: list[str]

    def __str__(self) -> str:
        start = f"{self.label!r} is an If that holds most of the model, and stays whole"
        if self.flags:
            return f"{start}. To open it, fix what decides it: try {command_line(*self.flags)}"
        return f"{start}, as the data in {quoted(self.deciders)} decide it." if self.deciders else f"{start}."


@contextlib.contextmanager
def advised_of_main_if(typed: TypedGraph) -> Iterator[list[str]]:
    """Add the advice to any refusal in the block. Yield it as a warning, if there is a flag to try."""
    found = main_if(typed)
    try:
        yield [str(found)] if found and found.flags else []
    except SeamError as error:
        if found is None or isinstance(error, SetupError):
            raise
        raise SeamError(error.cause, f"{found}\n{error.remedy}") from error


def main_if(typed: TypedGraph) -> MainIf | None:
    """Find an If that holds over half of the nodes that do work, or of the weights."""
    graph = typed.graph
    if "If" not in graph.op_types:
        return None
    ifs = [
        index for index in graph.live if protos.is_op(graph.nodes[index], "If") and graph.nodes[index].input
    ]
    for measure in (_nodes_within, _bytes_within) if ifs else ():
        largest = max(ifs, key=lambda index: measure(graph, index))
        if 2 * measure(graph, largest) > sum(measure(graph, index) for index in graph.live):
            return _described(typed, largest)
    return None


def _nodes_within(graph: Graph, index: int) -> int:
    return sum(node.op_type != "Constant" for node in protos.nested([graph.nodes[index]]))


def _bytes_within(graph: Graph, index: int) -> int:
    return graph.bytes_needed_by([index])


def _described(typed: TypedGraph, index: int) -> MainIf:
    graph, inputs = typed.graph, typed.input_types
    condition = graph.nodes[index].input[0]
    values, behind = graph.behind(condition, values_only=True), graph.behind(condition)
    by_value = [name for name in inputs if name in values]
    by_size = [name for name in inputs if name in behind - values]
    data = [
        name for name in by_value if not inputs[name].is_static or least_bytes(inputs[name]) > _LARGEST_SWITCH
    ]
    flags = [word for name in by_value for word in ("--value", f"{name}={_likely_value(graph, name)}")]
    open_sizes = [name for name in by_size if not inputs[name].is_static]
    # Sizes that the model fixes itself open an If too, once the user repeats them.
    for name in open_sizes or ([] if flags or typed.has_given_sizes else by_size[:1]):
        flags += shape_flag(name, inputs[name])
    return MainIf(graph.label(index), [] if data else flags, data)


def _likely_value(graph: Graph, name: str) -> str:
    """Return what the input is compared with, if anything."""
    for node in (graph.nodes[index] for index in graph.live if protos.is_op(graph.nodes[index], "Equal")):
        for own, other in (node.input, node.input[::-1]):
            is_compared = graph.origin(own, ORDER_PRESERVING) == name
            if is_compared and (value := graph.array(other)) is not None and value.size == 1:
                return shown(value)
    return "1" if (graph.inputs | graph.defaults)[name].dtype == TensorProto.BOOL else "V"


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


def compiler_hints(typed: TypedGraph, support: Support) -> Iterator[str]:
    if not support.profile.compilers:
        return
    graph, foldable = typed.graph, _foldable(typed)
    for device, refused in support.refused.items():
        dynamic = [index for index, why in refused.items() if why.kind is Rejection.NOT_TAKEN_DYNAMIC]
        flags = list(_flags_that_fix_sizes(typed))
        if dynamic and flags:
            yield (
                f"{counted(len(dynamic), 'node')} that {device} does not take have shapes that are not "
                f"fixed. Give {command_line(*flags[: 2 * _MOST_FLAGS])}, with a number for each N. "
                "--rewrite can then fold the sizes in."
            )
            continue
        untaken = {index for index, why in refused.items() if why.kind is Rejection.NOT_TAKEN}
        if untaken and untaken >= set(graph.live) - graph.constant:
            name = support.profile.compilers[device].name
            yield f"{name} takes no node at all. Check its options, such as the chip's number."
        elif blocked := [
            at for at in untaken if at in foldable or foldable.intersection(graph.predecessors(at))
        ]:
            yield (
                f"{counted(len(blocked), 'node')} that {device} does not take make or read values that are "
                "known in advance, such as shapes. Add --rewrite to fold those into constants."
            )


def _flags_that_fix_sizes(typed: TypedGraph) -> Iterator[str]:
    symbols: dict[Dim, None] = {}
    for name in typed.graph.inputs:
        spec = typed.input_types[name]
        if spec.kind == "tensor" and not spec.is_static:
            sizes = [size for size in spec.shape or [None] if not isinstance(size, int)]
            if all(size and size.isidentifier() for size in sizes):
                symbols |= dict.fromkeys(sizes)
            else:
                yield from shape_flag(name, spec)
    yield from (word for symbol in symbols for word in ("--dim", f"{symbol}=N"))


def _foldable(typed: TypedGraph) -> set[int]:
    """Return the nodes whose results follow from weights and fixed shapes alone."""
    graph = typed.graph
    found = {index for index in graph.constant if graph.reads[index]}
    for index in graph.live:
        reads = graph.reads[index]
        if graph.nodes[index].op_type in ("Shape", "Size"):
            is_known = typed.types[reads[0]].is_static
        else:
            is_known = all(graph.is_constant(name) or graph.producer.get(name) in found for name in reads)
        if is_known and reads and not graph.is_random(index):
            found.add(index)
    # These stay, or the weights would grow fourfold.
    return {index for index in found if graph.nodes[index].op_type != "DequantizeLinear"}
