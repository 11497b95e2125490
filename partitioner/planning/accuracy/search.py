"""Move nodes to wider precisions and to the CPU, a round at a time, until the chain meets its limits."""

from __future__ import annotations

import contextlib
import itertools
import logging
import math
from collections.abc import Callable
from typing import NamedTuple

from onnx_seam.chain.builder import build_parts
from onnx_seam.chain.manifest import PrecisionSearch
from onnx_seam.chain.parts import Part
from onnx_seam.chain.subgraphs import ActivationCache, SubgraphRunner
from onnx_seam.compare.thresholds import SEARCH_MARGIN, STALE_RANKING_FACTOR
from onnx_seam.compare.tolerances import Limits
from onnx_seam.shapes.typed_graph import TypedGraph
from onnx_seam.util.errors import SeamError
from onnx_seam.util.messages import counted
from onnx_seam.util.progress import with_progress
from partitioner.planning.accuracy.accuracy import Accuracy
from partitioner.planning.accuracy.evaluator import PlanEvaluator
from partitioner.planning.accuracy.held_out import HeldOutEvaluator
from partitioner.planning.accuracy.moves import Moves
from partitioner.planning.accuracy.sensitivity import (
    AddedNoiseSensitivity,
    DeviceSensitivity,
    FusionError,
    Ranking,
    Segment,
)
from partitioner.planning.accuracy.tuning import PrecisionTuner
from partitioner.planning.compilers.failures import FailureReducer
from partitioner.planning.compilers.runs import RunQuery
from partitioner.planning.compilers.usage import needed_devices, require_work_on, unused_devices
from partitioner.planning.compilers.validation import PlanValidator
from partitioner.planning.cost_model import CostModel
from partitioner.planning.devices.profile import Rejection
from partitioner.planning.devices.support import OperatorSupport
from partitioner.planning.plan import Plan
from partitioner.planning.wiring import wire_parts

logger = logging.getLogger(__name__)
_FIRST_SAMPLES = 2
_MAX_OVERFLOW_TRIALS = 200
_MAX_MOVES_BACK = 3


class SearchResult(NamedTuple):
    """A plan that meets the limits, and how the search reached it."""

    plan: Plan
    parts: list[Part]
    before: Accuracy  # of the first plan, on the samples that showed it to miss the limit
    after: Accuracy  # on all samples
    unused: int  # the samples that had no say in what was moved
    moves: Moves
    joined: dict[int, float]  # the samples that joined the search, with the share that had been moved by then
    precisions: PrecisionSearch | None


class AccuracySearch:
    """Searches for a plan that meets the limits with as little compute as possible moved to the CPU.

    `replan` makes a plan from what `support` refuses at the time.
    """

    def __init__(
        self,
        typed: TypedGraph,
        support: OperatorSupport,
        replan: Callable[[], Plan],
        evaluator: PlanEvaluator,
        *,
        has_real_inputs: bool,
    ) -> None:
        self._has_real_inputs = has_real_inputs
        self._typed, self._support, self._replan, self._evaluator = typed, support, replan, evaluator
        self._validator, self._moves = PlanValidator(typed, support, will_run=True), Moves(typed, support)
        # The samples that the search works on. The others only check its result.
        count = max(1, min(_FIRST_SAMPLES, len(evaluator.samples) // 2))
        self._used = evaluator.searched if support.precisions else list(range(count))
        self._tuner = (
            PrecisionTuner(support.precisions, evaluator, self._parts)
            if support.precisions and isinstance(evaluator, HeldOutEvaluator)
            else None
        )
        self._is_optimized = False  # the way of loading parts that missed the limit last
        self._limits: dict[str, Limits] = {}  # by which the sensitivities and the ranking were measured
        self._sensitivities: dict[tuple[int, bool], DeviceSensitivity] = {}
        self._ranking: Ranking | None = None
        self._fusion_errors: list[FusionError] = []
        self._built: tuple[object, list[Part]] | None = None
        self._margin = SEARCH_MARGIN  # it shrinks, ever faster, with each round that falls short

    def run(self) -> SearchResult:
        """In each round, measure the plan on a few samples, and move nodes if it misses a limit.

        A plan that passes on those is confirmed on all. The worst sample that then fails joins the few.
        """
        moves, plan = self._moves, self._plan()
        needed = needed_devices(self._support, plan)
        require_work_on(self._typed, self._support, plan, needed)
        failures: list[Accuracy] = []
        is_confirmed = True
        joined: dict[int, float] = {}
        for round_number in itertools.count(1):
            if self._tuner:  # the full check starts on the CPU, and ends at the first miss
                self._tuner.start_round(plan)
            else:
                parts = self._parts(plan)
                accuracy, count = self._estimate(parts), counted(len(parts), "part")
                logger.info(
                    "accuracy, round %d: %s on samples %s: %s", round_number, count, self._used, accuracy
                )
                is_confirmed = not accuracy.failing
            if is_confirmed:
                plan, accuracy = self._confirm()
                if not accuracy.failing:
                    break
            if self._reject_what_will_not_run(plan, accuracy):
                plan = self._plan()
                continue
            if self._tuner:
                logger.info("round %d: %s misses the limit: %s", round_number, accuracy, accuracy.explanation)
                self._is_optimized = accuracy.is_optimized
                self._tuner.reject(accuracy)
            elif is_confirmed:
                if (worst := accuracy.failing[0]) not in self._used:
                    joined[worst] = moves.share
                logger.info("sample %d misses the limit: %s", worst, accuracy.explanation)
                self._used, self._is_optimized = sorted({*self._used, worst}), accuracy.is_optimized
            failures.append(accuracy)
            earlier = set(moves.made)
            if not self._move(plan, accuracy):
                raise self._no_plan_error(failures)
            plan = self._plan_after_moves()
            moves.log_since(earlier)
        if not self._support.precisions:
            plan, accuracy = self._move_back(plan, accuracy)
        if failures and (emptied := unused_devices(self._support, plan, needed)):
            raise self._emptied_error(emptied[0], failures)
        require_work_on(self._typed, self._support, plan, needed)
        return SearchResult(
            plan=plan,
            parts=self._parts(plan),
            before=failures[0] if failures else accuracy,
            after=accuracy,
            unused=len(accuracy.evaluations) - len(self._used),
            moves=moves,
            joined=joined,
            precisions=self._tuner.record(plan) if self._tuner else None,
        )

    def _confirm(self) -> tuple[Plan, Accuracy]:
        """Make the final plan for the present moves, and evaluate it in full."""
        if isinstance(self._evaluator, HeldOutEvaluator):  # a plan that fails there need not be compiled
            plan = self._replan()
            if failure := self._evaluator.failure_on_cpu(self._parts(plan)):
                return plan, failure
        plan = self._validator.plan_until_compiled(self._replan)
        accuracy = self._evaluator.confirm(self._parts(plan))
        logger.info(
            "full check of %s, on every sample and in each way that they will be run: %s",
            counted(len(plan.placements), "part"),
            accuracy,
        )
        return plan, accuracy

    def _plan_after_moves(self) -> Plan:
        """Plan again. If that is impossible, say in the error that the moves may be why."""
        try:
            return self._plan()
        except SeamError as error:
            moved = counted(sum(map(len, self._moves.made)), "node")
            raise SeamError(f"with {moved} moved to meet the limit, {error.cause}", error.remedy) from error

    def _plan(self) -> Plan:
        """Plan for the present moves, until every part compiles and has enough work.

        A compiler may refuse the rest of a pattern that a move has broken, and so leave more small parts.
        """
        self._moves.move_small_parts(self._replan)
        while True:
            if self._support.precisions:  # the CPU steers the search, so only a full check needs a compile
                return self._replan()
            plan = self._validator.plan_until_compiled(self._replan, is_final=self._is_optimized)
            if not self._moves.move_small_parts(self._replan):
                return plan

    def _parts(self, plan: Plan) -> list[Part]:
        """Build a plan's parts, unless they are the last ones: lowering takes as long as several runs."""
        key = plan.placements, self._support.precisions and self._support.precisions.recipe.setting
        if self._built is None or self._built[0] != key:
            self._built = key, build_parts(self._typed, wire_parts(self._typed.graph, plan))[0]
        return self._built[1]

    def _estimate(self, parts: list[Part]) -> Accuracy:
        """Run the chain once on the search's own samples, which is enough to steer it."""
        return self._evaluator.evaluate(parts, self._used, is_optimized=self._is_optimized)

    def _move(self, plan: Plan, accuracy: Accuracy) -> bool:
        """Move nodes that overflow, or else the most sensitive, or else all. Return whether any could be."""
        moves, failing = self._moves, [number for number in accuracy.failing if number in self._used]
        moves.update(plan)
        if not moves.movable:
            return False
        limits = self._evaluator.limits_of(self._parts(plan), accuracy.failing_boundaries)
        if limits != self._limits:
            self._limits, self._sensitivities, self._ranking = limits, {}, None
        if self._tuner:
            self._raise(self._tuner, plan, accuracy)
            return True
        cases = [(number, self._is_optimized) for number in failing]
        number, _ = case = next((each for each in self._sensitivities if each in cases), cases[0])
        if case not in self._sensitivities:
            self._sensitivities[case] = DeviceSensitivity(
                self._typed,
                self._support,
                self._evaluator,
                number=number,
                limits=limits,
                is_optimized=self._is_optimized,
            )
            if self._move_overflowing(self._sensitivities[case]):
                return True
        if not self._move_most_sensitive(self._sensitivities[case], accuracy.error_ratio_on(number)):
            for group in moves.movable:
                moves.add(group, Rejection.INACCURATE)
        return True

    def _raise(self, tuner: PrecisionTuner, plan: Plan, accuracy: Accuracy) -> None:
        """Move what a device computes badly, or else what is rounded at most cost, or else all, one level."""
        if self._moves.raise_overflowing(each.tensor for each in accuracy.overflows.values()):
            return
        if not accuracy.is_rounding and self._move_worse_on_device(accuracy):
            return
        moves = self._moves
        steps = tuner.steps(plan, accuracy, self._limits, moves.may_leave)
        for step in steps:
            moves.take(step)
        for group in () if steps else moves.with_wider_precision or moves.movable:
            moves.add(group, Rejection.INACCURATE)

    def _move_worse_on_device(self, accuracy: Accuracy) -> bool:
        """Find where a device is less accurate than the CPU on the same nodes. Return whether any moved."""
        if accuracy.on_cpu is None:
            return False
        on_device, on_cpu = accuracy.noise_ratios(), accuracy.on_cpu.noise_ratios()
        gaps = {
            at: own - usual for at, own, usual in zip(accuracy.evaluations, on_device, on_cpu, strict=True)
        }
        # A held-out sample serves only if the fault hardly shows on the search's own.
        number = max(gaps, key=lambda at: gaps[at] * (STALE_RANKING_FACTOR if at in self._used else 1))
        sensitivity = AddedNoiseSensitivity(
            self._typed,
            self._support,
            self._evaluator,
            number=number,
            limits=self._limits,
            is_optimized=accuracy.is_optimized,
        )
        excess = max(accuracy.excess, STALE_RANKING_FACTOR)
        sensitivity.allowed_noise = gaps[number] / excess
        self._ranking, self._fusion_errors = None, []
        return self._move_overflowing(sensitivity) or self._move_most_sensitive(sensitivity, excess)

    def _reject_what_will_not_run(self, plan: Plan, accuracy: Accuracy) -> bool:
        """Have a device refuse the nodes that stop a part even on the CPU's values. Return whether it did.

        A part that fails only on the chain's values is the victim of an earlier part's error.
        """
        if not accuracy.problems:
            return False
        number, problem = accuracy.problems[0]
        placements = dict(zip((part.file for part in self._parts(plan)), plan.placements, strict=True))
        device, nodes = placements[problem.part].device, placements[problem.part].nodes
        if device not in self._support.profile.compilers:
            return False
        feeds = accuracy.step_feeds or self._evaluator.samples[number]
        on_cpu = SubgraphRunner(
            self._typed.graph, self._evaluator.cpu.backend, self._typed.choice, self._typed.choice
        )
        query = RunQuery(self._support, device, ActivationCache(on_cpu, feeds, number), accuracy.is_optimized)
        self._moves.update(plan)
        if query.runs_nothing(
            group for own, groups in self._moves.parts if own == device for group in groups
        ):
            raise SeamError(
                f"{query.compiler.name} compiles the {device} parts but runs none "
                f"of their nodes, so they cannot be checked: in {problem.part}, {problem.reason}",
                "Split where the device or its simulator is at hand. Or describe the device with --ops or a "
                "profile; partition inspect with these flags lists what its compiler refuses.",
            )
        refusals = self._support.refusals
        if (result := query.compile(nodes)).failure:
            FailureReducer(query, CostModel(self._typed.graph, self._typed.costs)).reduce(nodes, result)
        return self._support.refusals > refusals

    def _move_overflowing(self, sensitivity: DeviceSensitivity) -> bool:
        """Move each node with very large values that misses the limit alone. Return whether any did."""
        moves, has_moved = self._moves, False
        reasons = sensitivity.overflow_risks(index for group in moves.movable for index in group)
        on_devices = (group for group, device in moves.movable.items() if device in self._evaluator.compilers)
        groups = [group for group in on_devices if not reasons.keys().isdisjoint(group)]
        del groups[_MAX_OVERFLOW_TRIALS:]
        for group in with_progress(groups, "Trying nodes with very large values", len(groups)):
            if (error_ratio := sensitivity.error_ratio(moves.movable[group], group)) > 1:
                moves.add(group, next(reasons[index] for index in group if index in reasons), error_ratio)
                has_moved = True
        return has_moved

    def _move_most_sensitive(self, sensitivity: DeviceSensitivity, error_ratio: float) -> bool:
        """Move the cheapest segments that bring the error within the limit. Return whether any moved."""
        moves, ranking = self._moves, self._ranking
        if ranking is not None:
            ranking.narrow_to({group[0] for _, groups in moves.parts for group in groups})
        # Another sample's ranking serves, as long as it accounts for this one's error.
        if ranking is None or ranking.total * STALE_RANKING_FACTOR < error_ratio:
            parts = [each for each in moves.parts if each[0] in self._support.profile.compilers]
            ranking = self._ranking = Ranking(sensitivity, parts, moves.move_cost, self._fusion_errors)
        chosen = ranking.to_move(self._margin / max(error_ratio, 1))
        groups = [
            (group, segment) for segment in chosen for group in segment.groups if group in moves.movable
        ]
        for group, segment in groups:
            reason = Rejection.WORSE_ON_DEVICE if self._support.precisions else _reason_to_move(segment)
            moves.add(group, reason, segment.error_ratio)
        if all(segment.error_ratio <= 1 for segment in chosen):
            self._margin *= max(self._margin, 0.5)
        return bool(groups)

    def _move_back(self, plan: Plan, accuracy: Accuracy) -> tuple[Plan, Accuracy]:
        """Move back the nodes whose error fits in the room that is left, if a full check confirms it."""
        room = 1 - accuracy.error_ratio
        for _ in range(_MAX_MOVES_BACK):
            groups = self._moves.revertible_within(room)
            if not groups:
                break
            # The plan at hand is good, so it is no fault if a limit on parts forbids another.
            with self._moves.without(groups) as confirm, contextlib.suppress(SeamError):
                if better := self._better_than(plan):
                    confirm()
                    logger.info("moved back %s", self._moves.labels(groups))
                    plan, accuracy = better
                    room = 1 - accuracy.error_ratio
                    continue
            logger.info(
                "did not move back %s: it misses the limit, or is no better", self._moves.labels(groups)
            )
            room = math.fsum(self._moves.made[group].error_ratio for group in groups) / 2
        return plan, accuracy

    def _better_than(self, plan: Plan) -> tuple[Plan, Accuracy] | None:
        """Return the plan for the present moves, if it is better and meets the limit."""
        score = self._moves.score
        self._moves.move_small_parts(self._replan)
        if score(self._replan()) <= score(plan):
            return None
        trial = self._plan()
        if score(trial) <= score(plan) or self._estimate(self._parts(trial)).failing:
            return None
        trial, accuracy = self._confirm()
        return None if accuracy.failing or score(trial) <= score(plan) else (trial, accuracy)

    def _emptied_error(self, device: str, failures: list[Accuracy]) -> SeamError:
        """Return the error for a limit that is met only with nothing on a device."""
        first, is_own = failures[0], self._evaluator.has_own_limits
        if first.problems:
            return SeamError(
                f"the {device} parts cannot be run, so nothing was written: {first.explanation}",
                "No node is to blame, as the part runs when it is tried again alone. Check the device.",
            )
        remedies = [
            "Lower the limit." if is_own else "No limit was given; if less will do, say so with --min-sqnr.",
            ""
            if self._has_real_inputs
            else "The inputs were generated, and real ones may do better: --inputs.",
        ]
        return SeamError(
            f"nothing is left to compute on {device} once the limit is met, so nothing was written. "
            f"Before any node was moved, the parts reached {first}: {first.explanation}",
            "\n".join(remedies),
        )

    def _no_plan_error(self, failures: list[Accuracy]) -> SeamError:
        """Return the error for a limit that no plan meets, with the best that any reached."""
        best = min(failures, key=lambda each: (-len(each.evaluations), each.error_ratio))
        immovable = sum(len(group) for _, groups in self._moves.parts for group in groups)
        cause = (
            f"no plan meets the limit, so nothing was written. The best reached {best}: {best.explanation}"
        )
        if self._support.precisions:
            return SeamError(
                cause, "Add a wider precision to --precision, free any pins, or lower the limit."
            )
        return SeamError(
            cause,
            f"{counted(immovable, 'node')} cannot go to a plain CPU, because of pins, the profile or a "
            f"provider for {self._support.profile.fallback.name}. Free them, or lower the limit."
            if immovable
            else "Even with every node on the CPU it differs from the source by that much. Lower the limit.",
        )


def _reason_to_move(segment: Segment) -> Rejection:
    """Return why a segment that the ranking chose is moved."""
    if segment.is_fusion_error:
        return Rejection.FUSION_ERROR
    return (
        Rejection.OVER_LIMIT_ALONE
        if segment.error_ratio > 1 and len(segment.groups) == 1
        else Rejection.MOST_SENSITIVE
    )
