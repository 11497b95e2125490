"""What every strategy returns, and the one check that every plan must pass."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from partitioner.common.errors import SeamError
from partitioner.common.reasons import Reason
from partitioner.model.graph import Graph
from partitioner.planning.devices.rejections import Detour

FALLBACK_DEVICE = "cpu"


class Stage(NamedTuple):
    """One part: its nodes in order, copies of shared ones included."""

    device: str
    nodes: tuple[int, ...]
    exports: tuple[str, ...] = ()  # outputs that the user asked for, whether or not anything reads them


@dataclass(frozen=True)
class Plan:
    strategy: str  # as the manifest names it
    stages: list[Stage]
    fewest_parts: int | None = None  # no plan that meets the same demands has fewer
    notes: list[str] = field(default_factory=list)
    fallbacks: dict[int, Detour] = field(default_factory=dict)  # the nodes that are not on the first device
    is_by_device: bool = False  # then each file is named after its device too


class Wiring(NamedTuple):
    inputs: list[str]
    outputs: list[str]


def is_copyable(graph: Graph, index: int) -> bool:
    """Only nodes that prepare a weight, or that read a quantised tensor, may be in several parts."""
    return index in graph.constant or graph.nodes[index].op_type == "DequantizeLinear"


def wire(
    graph: Graph, plan: Plan, rejection: Callable[[str, int], Reason | None] | None = None
) -> list[Wiring]:
    """Check a plan, and find what crosses between its stages."""
    maker: dict[str, int] = {}
    holder: dict[str, int] = {}  # of a weight
    inputs: list[list[str]] = []
    outputs = [dict.fromkeys(stage.exports) for stage in plan.stages]
    for position, stage in enumerate(plan.stages):
        if not stage.nodes:
            raise _broken(f"part {position} is empty")
        local: set[str] = set()
        needed: dict[str, None] = {}
        for index in stage.nodes:
            if reason := rejection and rejection(stage.device, index):
                raise _broken(f"{stage.device} rejects {graph.label(index)!r}: {reason}")
            if not maker.keys().isdisjoint(graph.writes[index]) and not is_copyable(graph, index):
                raise _broken(f"{graph.label(index)!r} is in two parts")
            needed.update((name, None) for name in graph.reads[index] if name not in local)
            local.update(graph.writes[index])
        for name in needed:
            if name in graph.producer and (name in local or name not in maker):
                raise _broken(f"part {position} reads {name!r} before it is made")
            if name in maker:
                outputs[maker[name]][name] = None
        maker.update((name, position) for name in local if name not in maker)
        holder.update((name, position) for name in needed if name in graph.weights)
        inputs.append([name for name in needed if name not in graph.weights])
    for name in graph.outputs:
        if name in graph.producer and name not in maker:
            raise _broken(f"no part makes the output {name!r}")
        outputs[maker.get(name, holder.get(name, -1))][name] = None
        if name in graph.inputs and name not in inputs[-1]:
            inputs[-1].append(name)
    for stage, names in zip(plan.stages, outputs, strict=True):
        if not names:  # copies elsewhere serve all its readers, but a model needs an output
            names[graph.writes[stage.nodes[-1]][0]] = None
    # The model's own inputs and outputs come first, in the model's order.
    input_rank, output_rank = (
        {name: rank for rank, name in enumerate(names)} for names in (graph.inputs, graph.outputs)
    )
    return [
        Wiring(
            sorted(ins, key=lambda name: input_rank.get(name, len(input_rank))),
            sorted(outs, key=lambda name: output_rank.get(name, len(output_rank))),
        )
        for ins, outs in zip(inputs, outputs, strict=True)
    ]


def _broken(cause: str) -> SeamError:
    return SeamError(f"the plan is not valid: {cause}", "This is a fault in onnx-seam. Please report it.")
