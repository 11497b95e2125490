"""Show each part of a plan to its device's compiler, and learn from whatever is refused."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from functools import cached_property

from partitioner.common.errors import SeamError
from partitioner.common.progress import tracked
from partitioner.parts.building import build_parts
from partitioner.parts.part import Part
from partitioner.planning.compilers.bonds import mend_tear
from partitioner.planning.compilers.chokes import Chokes
from partitioner.planning.compilers.questioning import Questioner
from partitioner.planning.devices.profile import Profile
from partitioner.planning.devices.rejections import Rejection
from partitioner.planning.devices.support import Support
from partitioner.planning.idle import idle_parts
from partitioner.planning.plan import Placement, Plan, is_copyable, wire
from partitioner.planning.prices import Prices
from partitioner.planning.strategies.fewest import fewest_parts
from partitioner.planning.strategies.units import Units
from partitioner.runtime.compiler import Answer
from partitioner.shapes.typed import TypedGraph


def support_for(typed: TypedGraph, profile: Profile) -> Support:
    """Find what the devices make of a whole graph. For one with a compiler, that takes a few compiles."""
    support = Support(typed.graph, typed.types, profile)
    if profile.compilers:
        Review(typed, support).survey()
    return support


class Review:
    """What it learns goes into `support`, which only ever refuses more. So planning again comes to an end."""

    def __init__(self, typed: TypedGraph, support: Support, will_run: bool = False) -> None:
        self._typed, self._support, self._compilers = typed, support, support.profile.compilers
        self._will_run = will_run

    @cached_property
    def _prices(self) -> Prices:
        return Prices(self._typed.graph, self._typed.costs)

    def survey(self) -> None:
        """Support depends on context, so ask about the real graph. Go by islands where that fails."""
        has_failed = False
        for name, compiler in tracked(self._compilers.items(), "Asking the compilers", len(self._compilers)):
            device = Questioner(self._support, name)
            nodes = [index for index in self._typed.graph.live if device.may_run(index)]
            if not nodes:
                continue
            answer = compiler.ask(device.excerpts.model(nodes), keep=True)
            for index in device.left_in(answer):
                device.refuse(index)
            if answer.failure:
                has_failed = True
                Chokes(device, self._prices).cure(nodes, answer)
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
            bonds = list(self._support.bonds)
            verdicts = [
                self._is_current(placement, bonds) and check(placement, part)
                for placement, part in tracked(pairs, label, len(pairs))
            ]
            if not all(verdicts):
                return False
        return True

    def _is_current(self, placement: Placement, bonds: list[list[int]]) -> bool:
        """What an earlier part taught may already rule this one out, which saves a compile."""
        refused = self._support.refused[placement.device]
        return bonds == self._support.bonds and refused.keys().isdisjoint(placement.nodes)

    def _is_taken_whole(self, placement: Placement, part: Part) -> bool:
        answer = self._compilers[part.device].ask(part.model, keep=True)
        if answer != Answer():
            self._learn(Questioner(self._support, part.device), placement, answer)
        return answer == Answer()

    def _loads_strictly(self, placement: Placement, part: Part) -> bool:
        compiler = self._compilers[part.device]
        if (refusal := compiler.refusal(part.model, keep=self._will_run)) is None:
            return True
        answer = compiler.ask(part.model, is_optimised=True)
        if answer == Answer():
            raise SeamError(
                f"{compiler.name} takes all of {part.file}, but not with fallback forbidden: {refusal}",
                "Check the provider's options.",
            )
        self._learn(Questioner(self._support, part.device, is_optimised=True), placement, answer)
        return False

    def _learn(self, device: Questioner, placement: Placement, answer: Answer) -> None:
        left, inside = device.left_in(answer), set(placement.nodes)
        if not left:
            Chokes(device, self._prices).cure(placement.nodes, answer)
        elif not any(mend_tear(device, index, inside) for index in self._one_of_each_op(left)):
            for index in left:
                device.refuse(index)

    def _one_of_each_op(self, nodes: list[int]) -> list[int]:
        graph = self._typed.graph
        return list(
            {graph.nodes[index].op_type: index for index in nodes if index not in graph.constant}.values()
        )
