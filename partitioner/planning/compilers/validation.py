"""Show each part of a plan to its device's compiler, and learn from whatever is refused."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from functools import cached_property

from onnx_seam.backends.compiler import CompileResult
from onnx_seam.chain.builder import build_parts
from onnx_seam.chain.parts import Part
from onnx_seam.shapes.typed_graph import TypedGraph
from onnx_seam.util.errors import SeamError
from onnx_seam.util.progress import with_progress
from partitioner.planning.compilers.failures import FailureReducer
from partitioner.planning.compilers.fusion_groups import find_fusion_group
from partitioner.planning.compilers.query import CapabilityQuery
from partitioner.planning.cost_model import CostModel
from partitioner.planning.devices.profile import Profile, Rejection
from partitioner.planning.devices.support import Support
from partitioner.planning.plan import Placement, Plan, idle_parts, is_copyable, wire
from partitioner.planning.strategies.islands import fewest_parts
from partitioner.planning.strategies.units import Units


def support_for(typed: TypedGraph, profile: Profile) -> Support:
    """Find what the devices make of a whole graph. For one with a compiler, that takes a few compiles."""
    support = Support(typed.graph, typed.types, profile)
    if profile.compilers:
        PlanValidator(typed, support).survey()
    return support


class PlanValidator:
    """What it learns goes into `support`, which only ever refuses more. So planning again comes to an end."""

    def __init__(self, typed: TypedGraph, support: Support, will_run: bool = False) -> None:
        self._typed, self._support, self._compilers = typed, support, support.profile.compilers
        self._will_run = will_run

    @cached_property
    def _prices(self) -> CostModel:
        return CostModel(self._typed.graph, self._typed.costs)

    def survey(self) -> None:
        """Support depends on context, so ask about the real graph. Go by islands where that fails."""
        has_failed = False
        for name, compiler in with_progress(
            self._compilers.items(), "Asking the compilers", len(self._compilers)
        ):
            device = CapabilityQuery(self._support, name)
            nodes = [index for index in self._typed.graph.live if device.may_run(index)]
            if not nodes:
                continue
            answer = compiler.ask(device.excerpts.model(nodes), keep=True)
            for index in device.left_in(answer):
                device.refuse(index)
            if answer.failure:
                has_failed = True
                FailureReducer(device, self._prices).cure(nodes, answer)
        while has_failed:
            has_failed = not self._accepts(self._islands(), is_final=False)

    def spare_idle_parts(self, draft: Callable[[], Plan]) -> None:
        """A compiler takes a lone Cast too. Keep such parts off its device, if that shortens the plan."""
        if not self._compilers:
            return
        graph, refused, plan = self._typed.graph, self._support.refused, draft()
        idle = [plan.placements[at] for at in idle_parts(graph, plan)]
        spared = {
            (placement.device, index)
            for placement in idle
            for index in placement.nodes
            if placement.device in self._compilers and not is_copyable(graph, index)
        }
        for device, index in spared:
            refused[device][index] = Rejection.IDLE()
        with contextlib.suppress(SeamError):  # a limit may forbid it
            if not spared or len(draft().placements) < len(plan.placements):
                return
        for device, index in spared:
            del refused[device][index]

    def compiled(self, draft: Callable[[], Plan], is_final: bool = True) -> Plan:
        """Plan until every part compiles whole. A final plan is also loaded as an application would."""
        while True:
            plan = draft()
            if not self._compilers or self._accepts(plan, is_final):
                return plan

    def _islands(self) -> Plan:
        units = Units(self._support, self._support.pins(), {})
        islands = fewest_parts(units, self._typed.costs.crossing)
        return Plan("", list(map(units.placement, islands)), support=self._support)

    def _accepts(self, plan: Plan, is_final: bool) -> bool:
        parts, _ = build_parts(self._typed, wire(self._typed.graph, plan))
        for compiler in self._compilers.values():
            compiler.keep_only(part.model for part in parts)
        pairs = [
            pair for pair in zip(plan.placements, parts, strict=True) if pair[0].device in self._compilers
        ]
        checks = {"Compiling parts": self._is_taken_whole}
        if is_final:
            checks["Loading parts with fallback forbidden"] = self._loads_strictly
        for label, check in checks.items():
            fusion_groups = list(self._support.fusion_groups)
            verdicts = [
                self._is_current(placement, fusion_groups) and check(placement, part)
                for placement, part in with_progress(pairs, label, len(pairs))
            ]
            if not all(verdicts):
                return False
        return True

    def _is_current(self, placement: Placement, fusion_groups: list[list[int]]) -> bool:
        """What an earlier part taught may already rule this one out, which saves a compile."""
        refused = self._support.refused[placement.device]
        return fusion_groups == self._support.fusion_groups and refused.keys().isdisjoint(placement.nodes)

    def _is_taken_whole(self, placement: Placement, part: Part) -> bool:
        answer = self._compilers[part.device].ask(part.model, keep=True)
        if answer != CompileResult():
            self._learn(CapabilityQuery(self._support, part.device), placement, answer)
        return answer == CompileResult()

    def _loads_strictly(self, placement: Placement, part: Part) -> bool:
        compiler = self._compilers[part.device]
        if (refusal := compiler.refusal(part.model, keep=self._will_run)) is None:
            return True
        answer = compiler.ask(part.model, is_optimized=True)
        if answer == CompileResult():
            raise SeamError(
                f"{compiler.name} takes all of {part.file}, but not with fallback forbidden: {refusal}",
                "Check the provider's options.",
            )
        self._learn(CapabilityQuery(self._support, part.device, is_optimized=True), placement, answer)
        return False

    def _learn(self, device: CapabilityQuery, placement: Placement, answer: CompileResult) -> None:
        left, inside = device.left_in(answer), set(placement.nodes)
        if not left:
            FailureReducer(device, self._prices).cure(placement.nodes, answer)
        elif not any(find_fusion_group(device, index, inside) for index in self._one_of_each_op(left)):
            for index in left:
                device.refuse(index)

    def _one_of_each_op(self, nodes: list[int]) -> list[int]:
        graph = self._typed.graph
        return list(
            {graph.nodes[index].op_type: index for index in nodes if index not in graph.constant}.values()
        )
