"""The plan that every strategy returns, its wiring into parts, and the search for parts that do no work."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from onnx_seam.chain.builder import PartSpec
from onnx_seam.chain.manifest import FALLBACK_DEVICE, Fallback
from onnx_seam.graph.index import Graph, data_dependent_tensors
from onnx_seam.graph.ops import CONVERTERS, DATA_MOVEMENT, DEQUANTIZE, QUANTIZE
from onnx_seam.util.errors import SeamError
from onnx_seam.util.messages import Kind, Message, quoted
from partitioner.planning.devices.profile import CPU, FallbackReason
from partitioner.planning.devices.support import OperatorSupport

_NO_WORK = (DATA_MOVEMENT - {"Gather"}) | CONVERTERS | {"Dropout"}


class PlanWarning(Kind):
    """What is wasteful in a valid plan."""

    IDLE_PARTS = (
        "no real work is done in {which}, only moving data or working out sizes: {listed}; "
        "min_island or times in a profile keep such nodes on {fallback}"
    )


class Placement(NamedTuple):
    """One part: its nodes in order, copies of shared ones included."""

    device: str
    nodes: tuple[int, ...]
    exports: tuple[str, ...] = ()  # outputs that the user asked for, whether or not anything reads them
    precisions: tuple[tuple[int, str], ...] = ()  # of the nodes that --precision gives one


@dataclass(frozen=True)
class Plan:
    """The parts of a split in run order, with why nodes fell back and what to tell the user."""

    strategy: str  # as the manifest names it
    placements: list[Placement]
    fewest_parts: int | None = None  # no plan that meets the same demands has fewer
    notes: list[Message] = field(default_factory=list)
    fallbacks: dict[int, FallbackReason] = field(default_factory=dict)  # nodes not on the first device
    is_by_device: bool = False  # then each file is named after its device too
    support: OperatorSupport | None = None  # the devices' rules, if it was made to meet any
    warnings: list[Message] = field(default_factory=list)


def is_copyable(graph: Graph, index: int) -> bool:
    """Tell whether a node may be in several parts: it prepares a weight, or is a DequantizeLinear."""
    return index in graph.constant or graph.nodes[index].op_type == DEQUANTIZE


def counts_as_work(support: OperatorSupport, index: int) -> bool:
    """Tell whether a node counts towards min_island.

    A quantised group counts as one node, and what prepares or converts an operand does not count.
    """
    is_quantizer = support.graph.nodes[index].op_type == QUANTIZE
    is_fused = index in support.grouped and index not in support.groups
    return not (is_copyable(support.graph, index) or is_quantizer or is_fused)


def wire_parts(graph: Graph, plan: Plan) -> list[PartSpec]:
    """Check a plan's order, and work out each part's inputs and outputs."""
    made_in: dict[str, int] = {}  # the first part that makes each tensor
    held_in: dict[str, int] = {}  # the last part that holds each weight
    inputs: list[list[str]] = []
    outputs = [dict.fromkeys(placement.exports) for placement in plan.placements]
    for position, placement in enumerate(plan.placements):
        if not placement.nodes:
            raise invalid_plan_error(f"part {position} is empty")
        local: set[str] = set()
        needed: dict[str, None] = {}
        for index in placement.nodes:
            if not made_in.keys().isdisjoint(graph.writes[index]) and not is_copyable(graph, index):
                raise invalid_plan_error(f"{graph.label(index)!r} is in two parts")
            for name in graph.reads[index]:
                if name not in local:
                    needed[name] = None
            local.update(graph.writes[index])
        for name in needed:
            if name in graph.producer and (name in local or name not in made_in):
                raise invalid_plan_error(f"part {position} reads {name!r} before it is made")
            if name in made_in:
                outputs[made_in[name]][name] = None
        made_in.update((name, position) for name in local if name not in made_in)
        held_in.update((name, position) for name in needed if name in graph.weights)
        inputs.append([name for name in needed if name not in graph.weights])
    for name in graph.outputs:
        if name in graph.producer and name not in made_in:
            raise invalid_plan_error(f"no part makes the output {name!r}")
        outputs[made_in.get(name, held_in.get(name, -1))][name] = None
        if name in graph.inputs and name not in inputs[-1]:
            inputs[-1].append(name)
    for placement, names in zip(plan.placements, outputs, strict=True):
        if not names:  # copies elsewhere serve all its readers, but a model needs an output
            names[graph.writes[placement.nodes[-1]][0]] = None
    input_order, output_order = _interface_order(graph.inputs), _interface_order(graph.outputs)
    specs = []
    for position, placement in enumerate(plan.placements):
        device = plan.support.profile[placement.device] if plan.support else CPU
        lower = partial(plan.support.lower, device.name, placement.precisions) if plan.support else None
        specs.append(
            PartSpec(
                file_name(plan, position),
                placement.device,
                placement.nodes,
                inputs=sorted(inputs[position], key=input_order),
                outputs=sorted(outputs[position], key=output_order),
                denies_constants=device.denies_constants,
                is_compiled=device.compiler is not None,
                lower=lower,
            )
        )
    return specs


def _interface_order(own: Iterable[str]) -> Callable[[str], int]:
    """Return a sort key that puts the model's own inputs or outputs first, in the model's order."""
    ranks = {name: rank for rank, name in enumerate(own)}
    return lambda name: ranks.get(name, len(ranks))


def file_name(plan: Plan, position: int) -> str:
    digits = len(str(len(plan.placements) - 1))
    suffix = f"_{plan.placements[position].device}" if plan.is_by_device else ""
    return f"part_{position:0{digits}}{suffix}.onnx"


def group_fallbacks(graph: Graph, plan: Plan) -> list[Fallback]:
    """List the nodes that fell back by reason, the commonest first."""
    nodes: dict[str, list[str]] = {}
    for index in sorted(plan.fallbacks):
        nodes.setdefault(str(plan.fallbacks[index]), []).append(graph.label(index))
    return [Fallback(*item) for item in sorted(nodes.items(), key=lambda item: -len(item[1]))]


def invalid_plan_error(cause: str) -> SeamError:
    return SeamError(f"the plan is not valid: {cause}", "This is a fault in onnx-seam. Please report it.")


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
