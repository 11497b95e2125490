"""Advice on a plan: what a limit has cost, and which flag or op would give a better one."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import replace

from onnx import TensorProto

from onnx_seam.data.overrides import format_value
from onnx_seam.graph import protos
from onnx_seam.graph.index import Graph
from onnx_seam.graph.ops import DEQUANTIZE, ORDER_PRESERVING, PRODUCTS, SHAPE_OPS
from onnx_seam.graph.tensors import Dim, min_bytes
from onnx_seam.shapes.costs import Costs
from onnx_seam.shapes.input_sizes import shape_flag
from onnx_seam.shapes.typed_graph import TypedGraph
from onnx_seam.util.errors import SeamError, SetupError
from onnx_seam.util.messages import Kind, Message, command_line, counted, quoted
from onnx_seam.util.notation import format_size
from partitioner.planning.compilers.query import CapabilityQuery
from partitioner.planning.compilers.reasons import float_nodes_refused
from partitioner.planning.constraints import Constraints, Measure
from partitioner.planning.cost_model import CostModel
from partitioner.planning.devices.profile import Rejection
from partitioner.planning.devices.support import OperatorSupport
from partitioner.planning.plan import Plan, counts_as_work
from partitioner.planning.strategies.islands import count_islands, count_islands_on
from partitioner.planning.strategies.units import Units
from partitioner.precision.formats import INTEGER_TYPES

_LARGEST_SWITCH = 64  # bytes; a larger input is data
_MAX_FLAGS = 4
_QUOTA_COST = (
    "The {key} of {owner} ({most}) moves {moved} to another device, with {share:.0%} of the model's compute."
)
_MAIN_IF = "{label!r} is an If that holds most of the model, and stays whole"


class Advice(Kind):
    """What a plan's limits have cost, and what the user could change."""

    QUOTA_COST = _QUOTA_COST
    SAMSUNG_QUOTA_COST = _QUOTA_COST + " Samsung's own tool ignores that key; delete it to do the same."
    OVERSIZED_NODE = (
        "{node!r} needs {size} alone, over the max_subgraph_size of {cap}, "
        "so it has a {device} part of its own"
    )
    MAIN_IF = _MAIN_IF + "."
    MAIN_IF_ON_DATA = _MAIN_IF + ", as the data in {listed} decide it."
    MAIN_IF_FLAGS = _MAIN_IF + ". To open it, fix what decides it: try {command}"
    MISSING_OP = "supporting {op}: {parts} parts to {fewer}"
    FIX_SHAPES = (
        "The shapes are not fixed in {nodes} that {device} does not take. "
        "Give {command}, with a number for each N. --rewrite can then fold the sizes in."
    )
    QUANTIZE = (
        "{compiler} takes only integers on this chip, which leaves out {nodes} in floats. "
        "Quantise the model into the QDQ form, and split that."
    )
    FOLD_NORMS = "{nodes} stayed in floats, after a product in integers. Add --rewrite to fold those into it."
    NO_NODE_TAKEN = "{compiler} takes no node at all. Check its options, such as the chip's number.{words}"
    FOLD_CONSTANTS = (
        "{nodes} that {device} does not take make or read values that are known in advance, "
        "such as shapes. Add --rewrite to fold those into constants."
    )


def with_limit_notes(plan: Plan, constraints: Constraints, costs: Costs, measure: Measure) -> Plan:
    """Add to the plan what its quotas have cost, and which nodes are over Samsung's size limit."""
    notes, warnings = list(plan.notes), list(plan.warnings)
    for message in _quota_costs(plan, constraints, costs):
        (notes if message.kind is Advice.QUOTA_COST else warnings).append(message)
    if constraints.support.profile.is_samsung:
        warnings += _oversized_nodes(plan, constraints, measure)
    return replace(plan, notes=notes, warnings=warnings)


def unfolded_norms(graph: Graph, plan: Plan) -> Iterator[Message]:
    """Suggest --rewrite for the BatchNormalizations that interrupt a run of integer nodes."""
    precisions = {index: own for placement in plan.placements for index, own in placement.precisions}
    norms = (graph.nodes[index] for index in graph.live if graph.op_types[index] == "BatchNormalization")
    before = [graph.producer.get(node.input[0], -1) for node in norms]
    if count := sum(precisions.get(at) in INTEGER_TYPES and graph.op_types[at] in PRODUCTS for at in before):
        yield Advice.FOLD_NORMS(nodes=counted(count, "BatchNormalization"))


def _quota_costs(plan: Plan, constraints: Constraints, costs: Costs) -> Iterator[Message]:
    """Say, for each quota that made nodes fall back, how much compute that moved."""
    graph, profile = constraints.support.graph, constraints.support.profile
    by_quota: dict[tuple[str, str, int], list[int]] = {}
    for index, fallback in plan.fallbacks.items():
        if over := [why for why in fallback.rejections.values() if why.kind is Rejection.OVER_QUOTA]:
            facts = over[0].facts
            by_quota.setdefault((facts["key"], facts["owner"], facts["most"]), []).append(index)
    for (key, owner, most), nodes in by_quota.items():
        is_samsung = profile.is_samsung and key == profile.quota_key
        kind = Advice.SAMSUNG_QUOTA_COST if is_samsung else Advice.QUOTA_COST
        share, moved = CostModel(graph, costs).share(nodes), counted(len(nodes), "node")
        yield kind(key=key, owner=owner, most=most, count=len(nodes), moved=moved, share=share)


def _oversized_nodes(plan: Plan, constraints: Constraints, measure: Measure) -> Iterator[Message]:
    """Name the node in each part that was allowed to be over its cap."""
    support = constraints.support
    for placement, size in zip(plan.placements, measure(plan), strict=True) if constraints.caps else ():
        if size > (cap := constraints.caps[placement.device]):
            node = max(placement.nodes, key=lambda index: (counts_as_work(support, index), index))
            yield Advice.OVERSIZED_NODE(
                node=support.graph.label(node),
                size=format_size(size),
                cap=format_size(cap),
                device=placement.device,
            )


@contextlib.contextmanager
def advising_on_main_if(typed: TypedGraph) -> Iterator[list[Message]]:
    """Add `main_if_advice` to any error in the block. Yield it as a warning if it names a flag."""
    advice = main_if_advice(typed)
    try:
        yield [advice] if advice and advice.kind is Advice.MAIN_IF_FLAGS else []
    except SeamError as error:
        if advice is None or isinstance(error, SetupError):
            raise
        raise SeamError(error.cause, f"{advice}\n{error.remedy}") from error


def main_if_advice(typed: TypedGraph) -> Message | None:
    """If one If holds over half of the working nodes or of the weights, say what would open it."""
    graph = typed.graph
    if "If" not in graph.op_types:
        return None
    ifs = [
        index for index in graph.live if protos.is_op(graph.nodes[index], "If") and graph.nodes[index].input
    ]
    for measure in (_nodes_within, _bytes_within) if ifs else ():
        largest = max(ifs, key=lambda index: measure(graph, index))
        if 2 * measure(graph, largest) > sum(measure(graph, index) for index in graph.live):
            return _if_advice(typed, largest)
    return None


def _nodes_within(graph: Graph, index: int) -> int:
    return sum(node.op_type != "Constant" for node in protos.nested_nodes([graph.nodes[index]]))


def _bytes_within(graph: Graph, index: int) -> int:
    return graph.bytes_needed_by([index])


def _if_advice(typed: TypedGraph, index: int) -> Message:
    """Name the flags that would fix an If's condition, or else the inputs whose data decide it."""
    graph, inputs = typed.graph, typed.input_types
    condition = graph.nodes[index].input[0]
    values, behind = graph.upstream_tensors(condition, values_only=True), graph.upstream_tensors(condition)
    by_value = [name for name in inputs if name in values]
    by_size = [name for name in inputs if name in behind - values]
    data = [
        name for name in by_value if not inputs[name].is_static or min_bytes(inputs[name]) > _LARGEST_SWITCH
    ]
    flags = [word for name in by_value for word in ("--value", f"{name}={_likely_value(graph, name)}")]
    open_sizes = [name for name in by_size if not inputs[name].is_static]
    # Sizes that the model fixes itself open an If too, once the user repeats them.
    for name in open_sizes or ([] if flags or typed.has_given_sizes else by_size[:1]):
        flags += shape_flag(name, inputs[name])
    label = graph.label(index)
    if data:
        return Advice.MAIN_IF_ON_DATA(label=label, inputs=data, listed=quoted(data))
    if flags:
        return Advice.MAIN_IF_FLAGS(label=label, flags=flags, command=command_line(*flags))
    return Advice.MAIN_IF(label=label)


def _likely_value(graph: Graph, name: str) -> str:
    """Return what the input is compared with, if anything."""
    for node in (graph.nodes[index] for index in graph.live if protos.is_op(graph.nodes[index], "Equal")):
        for own, other in (node.input, node.input[::-1]):
            is_compared = graph.origin(own, ORDER_PRESERVING) == name
            if is_compared and (value := graph.array(other)) is not None and value.size == 1:
                return format_value(value)
    return "1" if graph.all_inputs[name].dtype == TensorProto.BOOL else "V"


def missing_ops(support: OperatorSupport, most: int) -> list[Message]:
    """Name up to `most` ops that would save the most parts if the first device supported them.

    Size caps and times are left aside.
    """
    graph, profile = support.graph, support.profile
    first, pins = profile.devices[0], support.pins()
    if first.ops is None or not profile.accelerators:
        return []
    units = Units(support, pins, {})
    unlisted: dict[tuple[str, str], list[int]] = {}
    for at, unit in enumerate(units.items):
        node = graph.nodes[unit.nodes[0]]
        reason = None if unit.pinned else support.rejection(first.name, unit.nodes[0], in_group=False)
        if reason is not None and reason.kind is Rejection.NOT_LISTED:
            unlisted.setdefault((protos.domain_of(node), node.op_type), []).append(at)

    def estimate_parts(op: tuple[str, str]) -> int:
        devices = units.devices
        for at in unlisted[op]:
            devices[at] = first.name
        return count_islands_on(devices, units.predecessors)

    def exact_parts(op: tuple[str, str]) -> int:
        wider = replace(profile, devices=(replace(first, ops=first.ops | {op}), *profile.devices[1:]))  # type: ignore[operator]
        return count_islands(Units(support.with_profile(wider), pins, {}))

    # The rough count ignores the device's other limits, so it only decides which ops to try first.
    now = count_islands(units)
    found: list[tuple[int, str]] = []
    for rough, op in sorted((estimate_parts(op), op) for op in unlisted):
        if rough >= now or (len(found) >= most and rough >= sorted(found)[most - 1][0]):
            break
        if (count := exact_parts(op)) < now:
            found.append((count, op[1]))
    return [Advice.MISSING_OP(op=name, parts=now, fewer=count) for count, name in sorted(found)[:most]]


def compiler_hints(typed: TypedGraph, support: OperatorSupport) -> Iterator[Message]:
    """Suggest, for each compiler, a flag that would make it take more nodes."""
    if not support.profile.compilers:
        return
    graph, foldable = typed.graph, _foldable_nodes(typed)
    for device, compiler in support.profile.compilers.items():
        refused = support.refused[device]
        if floats := float_nodes_refused(CapabilityQuery(support, device)):
            yield Advice.QUANTIZE(compiler=compiler.name, nodes=counted(len(floats), "node"))
        dynamic = [index for index, why in refused.items() if why.kind is Rejection.UNSUPPORTED_DYNAMIC]
        if compiler.description.static_shapes:  # it was never asked about those
            reasons = ((index, support.rejection(device, index)) for index in graph.live)
            dynamic += (index for index, why in reasons if why and why.kind is Rejection.DYNAMIC)
        flags = list(_flags_that_fix_sizes(typed))
        if dynamic and flags:
            flags = flags[: 2 * _MAX_FLAGS]
            yield Advice.FIX_SHAPES(
                nodes=counted(len(dynamic), "node"), device=device, flags=flags, command=command_line(*flags)
            )
            continue
        unsupported = {index for index, why in refused.items() if why.kind is Rejection.UNSUPPORTED}
        if unsupported and not floats and unsupported >= set(graph.live) - graph.constant:
            words = "".join(f" {warning}" for warning in compiler.warnings)
            yield Advice.NO_NODE_TAKEN(compiler=compiler.name, words=words)
        elif blocked := [
            at for at in unsupported if at in foldable or foldable.intersection(graph.predecessors(at))
        ]:
            yield Advice.FOLD_CONSTANTS(nodes=counted(len(blocked), "node"), device=device)


def _flags_that_fix_sizes(typed: TypedGraph) -> Iterator[str]:
    """Yield the words of the --shape and --dim flags that would make every input static."""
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


def _foldable_nodes(typed: TypedGraph) -> set[int]:
    """Return the nodes whose results follow from weights and fixed shapes alone."""
    graph = typed.graph
    found = {index for index in graph.constant if graph.reads[index]}
    for index in graph.live:
        reads = graph.reads[index]
        if graph.nodes[index].op_type in SHAPE_OPS:
            is_known = typed.types[reads[0]].is_static
        else:
            is_known = all(graph.is_constant(name) or graph.producer.get(name) in found for name in reads)
        if is_known and reads and not graph.is_random(index):
            found.add(index)
    # These stay, or the weights would grow fourfold.
    return {index for index in found if graph.nodes[index].op_type != DEQUANTIZE}
