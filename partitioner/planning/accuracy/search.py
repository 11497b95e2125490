"""Move nodes to the CPU, a round at a time, until the chain meets its limits on the real devices."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable
from typing import NamedTuple

from onnx_seam.chain.builder import build_parts
from onnx_seam.chain.parts import Part
from onnx_seam.shapes.typed_graph import TypedGraph
from onnx_seam.util.errors import SeamError
from onnx_seam.util.messages import counted
from onnx_seam.util.progress import with_progress
from partitioner.planning.accuracy.evaluator import Accuracy, PlanEvaluator
from partitioner.planning.accuracy.moves import Moves
from partitioner.planning.accuracy.sensitivity import DeviceSensitivity, FusionError, Ranking, Segment
from partitioner.planning.compilers.validation import PlanValidator
from partitioner.planning.devices.profile import Rejection
from partitioner.planning.devices.support import OperatorSupport
from partitioner.planning.plan import Plan, wire_parts

_FIRST_SAMPLES = 2
_MARGIN = 0.9  # of the allowed error. It shrinks, ever faster, with each round that falls short.
_UNEXPLAINED = 4  # a ranking is made anew for an error this many times what it accounts for
_MOST_SUSPECTS = 200
_TAKE_BACKS = 3


class Found(NamedTuple):
    plan: Plan
    before: Accuracy  # of the first plan, on the samples that showed it to miss the limit
    after: Accuracy  # on all samples
    unused: int  # the samples that had no say in what was moved
    moves: Moves
    joined: dict[int, float]  # the samples that joined the search, with the share that had been moved by then


class Search:
    """`draft` makes a plan from what `support` refuses at the time."""

    def __init__(
        self, typed: TypedGraph, support: OperatorSupport, draft: Callable[[], Plan], evaluator: PlanEvaluator
    ) -> None:
        self._typed, self._support, self._draft, self._evaluator = typed, support, draft, evaluator
        self._review, self._moves = PlanValidator(typed, support, will_run=True), Moves(typed, support)
        # The samples that the search works on. The others only check its result.
        self._used = list(range(max(1, min(_FIRST_SAMPLES, len(evaluator.samples) // 2))))
        self._is_optimized = False  # the way of loading parts that missed the limit last
        self._damages: dict[tuple[int, bool], DeviceSensitivity] = {}
        self._ranking: Ranking | None = None
        self._concerts: list[FusionError] = []
        self._margin = _MARGIN

    def run(self) -> Found:
        plan = self._plan()
        accuracy = self._estimate(plan)
        failures: list[Accuracy] = []
        joined: dict[int, float] = {}
        while True:
            if not accuracy.failing:
                plan = self._review.plan_until_compiled(self._draft)
                accuracy = self._evaluator.confirm(self._parts(plan))
                if not accuracy.failing:
                    plan, accuracy = self._take_back(plan, accuracy)
                    unused = len(accuracy.evaluations) - len(self._used)
                    before = failures[0] if failures else accuracy
                    return Found(plan, before, accuracy, unused, self._moves, joined)
                if accuracy.failing[0] not in self._used:
                    joined[accuracy.failing[0]] = self._moves.share
                self._used = sorted({*self._used, accuracy.failing[0]})
                self._is_optimized = accuracy.is_optimized
            failures.append(accuracy)
            if not self._move(plan, accuracy):
                raise self._refusal(
                    min(failures, key=lambda each: (-len(each.evaluations), each.error_ratio))
                )
            try:
                plan = self._plan()
            except SeamError as error:
                moved = counted(sum(map(len, self._moves.made)), "node")
                raise SeamError(
                    f"with {moved} moved to meet the limit, {error.cause}", error.remedy
                ) from error
            accuracy = self._estimate(plan)

    def _plan(self) -> Plan:
        """A compiler may refuse what is left of a pattern that a move has torn, and so leave more over."""
        self._moves.absorb_leftovers(self._draft)
        while True:
            plan = self._review.plan_until_compiled(self._draft, is_final=self._is_optimized)
            if not self._moves.absorb_leftovers(self._draft):
                return plan

    def _parts(self, plan: Plan) -> list[Part]:
        return build_parts(self._typed, wire_parts(self._typed.graph, plan))[0]

    def _estimate(self, plan: Plan) -> Accuracy:
        return self._evaluator.estimate(self._parts(plan), self._used, self._is_optimized)

    def _move(self, plan: Plan, accuracy: Accuracy) -> bool:
        """Try the quick explanations first. Return whether anything could be moved."""
        moves, failing = self._moves, [number for number in accuracy.failing if number in self._used]
        moves.look_at(plan)
        if not moves.movable:
            return False
        cases = [(number, self._is_optimized) for number in failing]
        number, _ = case = next((each for each in self._damages if each in cases), cases[0])
        if case not in self._damages:
            limits = self._evaluator.limits_of_outputs(self._parts(plan))
            self._damages[case] = DeviceSensitivity(
                self._typed, self._support, self._evaluator, number, limits, self._is_optimized
            )
            if self._move_suspects(self._damages[case]):
                return True
        if not self._move_noisiest(self._damages[case], accuracy.error_ratio_on(number)):
            for step in moves.movable:
                moves.add(step, Rejection.INACCURATE)
        return True

    def _move_suspects(self, damage: DeviceSensitivity) -> bool:
        moves, has_moved = self._moves, False
        reasons = damage.suspects(index for step in moves.movable for index in step)
        steps = [step for step in moves.movable if not reasons.keys().isdisjoint(step)][:_MOST_SUSPECTS]
        for step in with_progress(steps, "Trying nodes with very large values", len(steps)):
            if (error_ratio := damage.error_ratio(moves.movable[step], step)) > 1:
                moves.add(step, next(reasons[index] for index in step if index in reasons), error_ratio)
                has_moved = True
        return has_moved

    def _move_noisiest(self, damage: DeviceSensitivity, error_ratio: float) -> bool:
        moves, ranking = self._moves, self._ranking
        if ranking is not None:
            ranking.narrow_to({step[0] for _, steps in moves.parts for step in steps})
        # Another sample's ranking serves, as long as it accounts for this one's error.
        if ranking is None or ranking.total * _UNEXPLAINED < error_ratio:
            ranking = self._ranking = Ranking(damage, moves.parts, moves.price, self._concerts)
        chosen = ranking.to_move(self._margin / max(error_ratio, 1))
        steps = [(step, stretch) for stretch in chosen for step in stretch.steps if step in moves.movable]
        for step, stretch in steps:
            moves.add(step, _fault_of(stretch), stretch.error_ratio)
        if all(stretch.error_ratio <= 1 for stretch in chosen):
            self._margin *= max(self._margin, 0.5)
        return bool(steps)

    def _take_back(self, plan: Plan, accuracy: Accuracy) -> tuple[Plan, Accuracy]:
        """Return to the device what there turns out to be room for, if a full check confirms it."""
        room = 1 - accuracy.error_ratio
        for _ in range(_TAKE_BACKS):
            steps = self._moves.dearest_within(room)
            if not steps:
                break
            # The plan at hand is good, so it is no fault if a limit on parts forbids another.
            with self._moves.without(steps) as confirm, contextlib.suppress(SeamError):
                if better := self._better_than(plan):
                    confirm()
                    plan, accuracy = better
                    room = 1 - accuracy.error_ratio
                    continue
            room = math.fsum(self._moves.error_ratio_of(step) for step in steps) / 2
        return plan, accuracy

    def _better_than(self, plan: Plan) -> tuple[Plan, Accuracy] | None:
        """Return the plan for the present moves, if it is better and meets the limit."""
        worth = self._moves.worth
        self._moves.absorb_leftovers(self._draft)
        if worth(self._draft()) <= worth(plan):
            return None
        trial = self._plan()
        if worth(trial) <= worth(plan) or self._estimate(trial).failing:
            return None
        trial = self._review.plan_until_compiled(self._draft)
        accuracy = self._evaluator.confirm(self._parts(trial))
        return None if accuracy.failing or worth(trial) <= worth(plan) else (trial, accuracy)

    def _refusal(self, best: Accuracy) -> SeamError:
        stuck = sum(len(step) for _, steps in self._moves.parts for step in steps)
        return SeamError(
            f"no plan meets the limit, so nothing was written. The best reached {best}: {best.explanation}",
            f"{counted(stuck, 'node')} cannot go to a plain CPU, because of pins, the profile or a "
            f"provider for {self._support.profile.fallback.name}. Free them, or lower the limit."
            if stuck
            else "Even with every node on the CPU it differs from the source by that much. Lower the limit.",
        )


def _fault_of(stretch: Segment) -> Rejection:
    if stretch.is_in_concert:
        return Rejection.FUSION_ERROR
    return (
        Rejection.OVER_LIMIT_ALONE
        if stretch.error_ratio > 1 and len(stretch.steps) == 1
        else Rejection.MOST_SENSITIVE
    )
