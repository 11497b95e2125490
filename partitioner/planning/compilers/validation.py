"""Compile each part of a plan for its device, and plan again without whatever is refused."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable
from functools import cached_property

from onnx_seam.backends.compiler import CompileResult
from onnx_seam.chain.builder import build_parts
from onnx_seam.chain.parts import Part
from onnx_seam.shapes.typed_graph import TypedGraph
from onnx_seam.util.errors import SeamError
from onnx_seam.util.messages import counted
from onnx_seam.util.progress import with_progress
from partitioner.planning.compilers.failures import FailureReducer, find_fusion_group
from partitioner.planning.compilers.query import CapabilityQuery
from partitioner.planning.cost_model import CostModel
from partitioner.planning.devices.profile import Profile, Rejection
from partitioner.planning.devices.support import OperatorSupport
from partitioner.planning.plan import Placement, Plan, is_copyable
from partitioner.planning.plan_summary import idle_parts
from partitioner.planning.strategies.islands import fewest_islands
from partitioner.planning.strategies.units import Units
from partitioner.planning.wiring import wire_parts
from partitioner.precision.recipe import Recipe

logger = logging.getLogger(__name__)


def query_support(typed: TypedGraph, profile: Profile, recipe: Recipe | None = None) -> OperatorSupport:
    """Find which nodes each device supports. For a device with a compiler, that takes a few compiles.

    Without a `recipe`, any precisions are asked about with nominal ranges.
    """
    recipe = recipe or (Recipe(typed) if profile.precisions else None)
    support = OperatorSupport(typed.graph, typed.types, profile, recipe)
    if profile.compilers:
        PlanValidator(typed, support).query_whole_graph()
    return support


class PlanValidator:
    """Checks plans with the devices' compilers, and records what they refuse in `support`.

    Refusals only accumulate, so planning again comes to an end. With `will_run`, sessions are kept for reuse.
    """

    def __init__(self, typed: TypedGraph, support: OperatorSupport, will_run: bool = False) -> None:
        self._typed, self._support, self._compilers = typed, support, support.profile.compilers
        self._will_run = will_run

    @cached_property
    def _cost_model(self) -> CostModel:
        return CostModel(self._typed.graph, self._typed.costs)

    def query_whole_graph(self) -> None:
        """Compile the whole graph for each device, since support depends on a node's context.

        Where that fails, or raises a node's precision, go on with the islands until each of them compiles.
        """
        has_failed = False
        for name in with_progress(self._compilers, "Asking the compilers", len(self._compilers)):
            query = CapabilityQuery(self._support, name)
            nodes, result = self._compile_all(query)
            for index in query.unsupported_nodes(result):
                query.reject(index)
                has_failed |= query.may_run(index)
            if result.failure:
                has_failed = True
                FailureReducer(query, self._cost_model).reduce(nodes, result)
        while has_failed:
            has_failed = not self._compiles(self._island_plan(), is_final=False)

    def _compile_all(self, query: CapabilityQuery) -> tuple[list[int], CompileResult]:
        """Compile all that the device may run, and again without its control flow if that took nothing."""
        while nodes := [index for index in self._typed.graph.live if query.may_run(index)]:
            result = query.compile(nodes, keep=True)
            if not (query.took_nothing(nodes, result) and query.reject_control_flow(nodes)):
                return nodes, result
        return [], CompileResult()

    def drop_idle_parts(self, replan: Callable[[], Plan]) -> None:
        """Keep parts that compute nothing, such as a lone Cast, off a device if that saves parts."""
        if not self._compilers:
            return
        graph, refused, plan = self._typed.graph, self._support.refused, replan()
        idle = [plan.placements[at] for at in idle_parts(graph, plan)]
        rejected = {
            (placement.device, index)
            for placement in idle
            for index in placement.nodes
            if placement.device in self._compilers and not is_copyable(graph, index)
        }
        for device, index in rejected:
            refused[device][index] = Rejection.IDLE()
        with contextlib.suppress(SeamError):  # a limit may forbid it
            if not rejected or len(replan().placements) < len(plan.placements):
                return
        for device, index in rejected:
            del refused[device][index]

    def plan_until_compiled(self, replan: Callable[[], Plan], is_final: bool = True) -> Plan:
        """Plan until every part compiles whole. A final plan is also loaded as an application would."""
        if not self._compilers:
            return replan()
        while True:
            plan = replan()
            logger.debug("compiling a plan of %s", counted(len(plan.placements), "part"))
            if self._compiles(plan, is_final):
                return plan

    def _island_plan(self) -> Plan:
        """Return a plan with a part for each island, whatever the limits on parts."""
        units = Units(self._support, self._support.pins(), {})
        islands = fewest_islands(units, self._typed.costs.transfer_cost)
        return Plan("", list(map(units.placement, islands)), support=self._support)

    def _compiles(self, plan: Plan, is_final: bool) -> bool:
        """Compile the plan's parts, record what is refused, and tell whether nothing was."""
        parts, _ = build_parts(self._typed, wire_parts(self._typed.graph, plan))
        for compiler in self._compilers.values():
            compiler.keep_only(part.model for part in parts)
        pairs = [
            pair for pair in zip(plan.placements, parts, strict=True) if pair[0].device in self._compilers
        ]
        checks = {"Compiling parts": self._compiles_whole}
        if is_final:
            checks["Loading parts with fallback forbidden"] = self._loads_without_fallback
        for label, check in checks.items():
            fusion_groups = list(self._support.fusion_groups)
            passed = [
                self._is_current(placement, fusion_groups) and check(placement, part)
                for placement, part in with_progress(pairs, label, len(pairs))
            ]
            if not all(passed):
                return False
        return True

    def _is_current(self, placement: Placement, fusion_groups: list[list[int]]) -> bool:
        """Tell whether no earlier part's result has ruled this one out, which would save a compile."""
        support, device = self._support, placement.device
        return (
            fusion_groups == support.fusion_groups
            and support.refused[device].keys().isdisjoint(placement.nodes)
            and support.assignment(device, placement.nodes) == placement.precisions
        )

    def _compiles_whole(self, placement: Placement, part: Part) -> bool:
        """Tell whether the compiler takes every node of the part, and record why if it does not."""
        logger.debug("%s: compiling %s, %s", part.device, part.file, counted(len(placement.nodes), "node"))
        result = self._compilers[part.device].compile(part.model, keep=True)
        if result != CompileResult():
            self._record_refusal(CapabilityQuery(self._support, part.device), placement, result)
        return result == CompileResult()

    def _loads_without_fallback(self, placement: Placement, part: Part) -> bool:
        """Tell whether the part loads as an application would load it: optimised, with fallback forbidden."""
        compiler = self._compilers[part.device]
        logger.debug("%s: loading %s with fallback forbidden", part.device, part.file)
        if (refusal := compiler.strict_compile_error(part.model, keep=self._will_run)) is None:
            return True
        result = compiler.compile(part.model, is_optimized=True)
        if result == CompileResult():
            raise SeamError(
                f"{compiler.name} takes all of {part.file}, but not with fallback forbidden: {refusal}",
                "Check the provider's options.",
            )
        self._record_refusal(
            CapabilityQuery(self._support, part.device, is_optimized=True), placement, result
        )
        return False

    def _record_refusal(self, query: CapabilityQuery, placement: Placement, result: CompileResult) -> None:
        """Record why a part was refused: a compile failure, a split fusion group, or unsupported nodes."""
        query.log_refused_ops(result)
        if query.took_nothing(placement.nodes, result) and query.reject_control_flow(placement.nodes):
            return
        unsupported, inside = query.unsupported_nodes(result), set(placement.nodes)
        if not unsupported:
            FailureReducer(query, self._cost_model).reduce(placement.nodes, result)
        elif not any(find_fusion_group(query, index, inside) for index in self._one_node_per_op(unsupported)):
            for index in unsupported:
                query.reject(index)

    def _one_node_per_op(self, nodes: list[int]) -> list[int]:
        graph = self._typed.graph
        return list(
            {graph.nodes[index].op_type: index for index in nodes if index not in graph.constant}.values()
        )
