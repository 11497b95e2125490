"""The entry to planning: choose a strategy from what the user asked for, and validate its plan."""

from __future__ import annotations

import logging
from dataclasses import replace
from typing import TYPE_CHECKING

from onnx_seam.chain.builder import build_parts
from onnx_seam.shapes.typed_graph import TypedGraph
from onnx_seam.util.messages import counted
from partitioner.planning.advice import advising_on_main_if, compiler_hints, missing_ops, with_limit_notes
from partitioner.planning.compilers.files import size_when_compiled
from partitioner.planning.compilers.reasons import with_reasons
from partitioner.planning.compilers.validation import PlanValidator, query_support
from partitioner.planning.constraints import Constraints
from partitioner.planning.cuts import CutResolver, plan_cuts, plan_listed, usable_boundaries
from partitioner.planning.devices.profile import Profile
from partitioner.planning.plan import Placement, Plan
from partitioner.planning.plan_summary import unknown_compute
from partitioner.planning.request import Request
from partitioner.planning.strategies.automatic import plan_automatically
from partitioner.planning.wiring import wire_parts

if TYPE_CHECKING:
    from partitioner.planning.accuracy.target import AccuracyTarget


logger = logging.getLogger(__name__)


def make_plan(
    typed: TypedGraph, request: Request, ops_to_advise: int = 1, target: AccuracyTarget | None = None
) -> Plan:
    """Plan the split that `request` asks for, moving nodes to the CPU until any accuracy `target` is met.

    The notes name up to `ops_to_advise` ops that would save parts if the first device supported them.
    """
    graph = typed.graph
    cuts = [] if request.cuts is None else CutResolver(typed).resolve(request.cuts)
    if cuts and request.profile is None:
        return plan_cuts(graph, cuts)
    if request.subgraphs is not None:
        return plan_listed(graph, request.subgraphs)
    support = query_support(typed, request.profile or Profile(), target.calibrate(typed) if target else None)
    boundaries, cut_warnings = usable_boundaries(support, cuts)
    constraints, costs = Constraints(support, request.goal, boundaries), typed.costs
    sizes: dict[tuple[Placement, ...], list[int]] = {}

    def measure(plan: Plan) -> list[int]:
        if (key := tuple(plan.placements)) not in sizes:
            parts, _ = build_parts(typed, wire_parts(graph, plan), request.weights)
            sizes[key] = [
                size_when_compiled(part, support.profile)
                if request.goal.counts_compiled and part.device in constraints.caps
                else part.size
                for part in parts
            ]
        return sizes[key]

    def replan() -> Plan:
        plan = plan_automatically(constraints, costs, measure)
        parts, fallbacks = counted(len(plan.placements), "part"), counted(len(plan.fallbacks), "node")
        logger.info("planned %s, with %s off the first device", parts, fallbacks)
        return plan

    with advising_on_main_if(typed) as warnings:
        validator = PlanValidator(typed, support)
        validator.drop_idle_parts(replan)
        if target:  # each move for accuracy may add parts
            constraints.make_parts_a_quota()
        plan = target.meet(typed, support, replan) if target else validator.plan_until_compiled(replan)
    of_compilers = [warning for each in support.profile.compilers.values() for warning in each.warnings]
    plan = replace(plan, warnings=[*warnings, *cut_warnings, *of_compilers, *unknown_compute(support, costs)])
    constraints.validate(plan, measure)
    plan = with_limit_notes(with_reasons(support, plan), constraints, costs, measure)
    op_advice = [] if cuts else missing_ops(support, ops_to_advise)
    return replace(plan, notes=[*plan.notes, *op_advice, *compiler_hints(typed, support)])


def named_tensors(typed: TypedGraph, request: Request) -> list[str]:
    """Return the tensors that the user cuts at, which a rewrite must keep."""
    if request.cuts is not None:
        return CutResolver(typed).present(request.cuts)
    listed = (name for subgraph in request.subgraphs or () for name in subgraph.outputs)
    return [name for name in dict.fromkeys(listed) if name in typed.graph.producer]
