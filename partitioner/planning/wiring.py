"""Turn a plan into the parts to build: each one's file, inputs and outputs."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial

from onnx_seam.chain.builder import PartSpec
from onnx_seam.graph.index import Graph
from partitioner.planning.devices.profile import CPU
from partitioner.planning.plan import Plan, invalid_plan_error, is_copyable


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
