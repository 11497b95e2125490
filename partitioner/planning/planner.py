"""Choose a strategy from what the user asked for."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from onnx_seam.chain.builder import build_parts
from onnx_seam.shapes.typed_graph import TypedGraph
from partitioner.planning.advice import advised_of_main_if, compiler_hints, missing_ops, with_remarks
from partitioner.planning.compilers.validation import PlanValidator, support_for
from partitioner.planning.constraints import Constraints
from partitioner.planning.cuts import CutNames, plan_cuts, plan_listed
from partitioner.planning.devices.profile import Profile
from partitioner.planning.plan import Placement, Plan, wire
from partitioner.planning.request import Request
from partitioner.planning.strategies.automatic import plan_automatically
from partitioner.planning.strategies.division import usable_boundaries

if TYPE_CHECKING:
    from partitioner.planning.accuracy.target import AccuracyTarget


def make_plan(
    typed: TypedGraph, request: Request, advice: int = 1, target: AccuracyTarget | None = None
) -> Plan:
    """`advice` is how many ops to name that would save parts."""
    graph = typed.graph
    cuts = [] if request.cuts is None else CutNames(typed).resolve(request.cuts)
    if cuts and request.profile is None:
        return plan_cuts(graph, cuts)
    if request.subgraphs is not None:
        return plan_listed(graph, request.subgraphs)
    support = support_for(typed, request.profile or Profile())
    boundaries, moved = usable_boundaries(support, cuts)
    limits, costs = Constraints(support, request.goal, boundaries), typed.costs
    sizes: dict[tuple[Placement, ...], list[int]] = {}

    def measure(plan: Plan) -> list[int]:
        if (key := tuple(plan.placements)) not in sizes:
            parts, _ = build_parts(typed, wire(graph, plan), request.weights)
            sizes[key] = [part.size for part in parts]
        return sizes[key]

    def draft() -> Plan:
        return plan_automatically(limits, costs, measure)

    with advised_of_main_if(typed) as warnings:
        review = PlanValidator(typed, support)
        review.spare_idle_parts(draft)
        if target and support.profile.compilers:  # each move for accuracy may add parts
            limits.make_parts_a_quota()
        plan = target.meet(typed, support, draft) if target else review.compiled(draft)
    plan = replace(plan, warnings=warnings + moved)
    limits.require(plan, measure)
    plan = with_remarks(plan, limits, costs, measure)
    wishes = [] if cuts else missing_ops(support, advice)
    return replace(plan, notes=[*plan.notes, *wishes, *compiler_hints(typed, support)])


def named_tensors(typed: TypedGraph, request: Request) -> list[str]:
    """Return the tensors that the user cuts at, which a rewrite must keep."""
    if request.cuts is not None:
        return CutNames(typed).present(request.cuts)
    listed = (name for subgraph in request.subgraphs or () for name in subgraph.outputs)
    return [name for name in dict.fromkeys(listed) if name in typed.graph.producer]
