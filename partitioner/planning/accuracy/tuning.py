"""What the accuracy search adds for `--precision`: the calibration method, the roundings, and its record."""

from __future__ import annotations

import logging
import math
import statistics
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from onnx_seam.chain.manifest import CurvePoint, PrecisionSearch
from onnx_seam.chain.parts import Part
from onnx_seam.compare.thresholds import CLIPPING_GAIN, OUTLIER_FACTOR, SEARCH_MARGIN
from onnx_seam.compare.tolerances import Limits
from onnx_seam.util.messages import Kind, Message, counted
from onnx_seam.util.notation import format_share
from partitioner.planning.accuracy.accuracy import Accuracy
from partitioner.planning.accuracy.held_out import HeldOutEvaluator
from partitioner.planning.accuracy.rounding import RoundingSensitivity
from partitioner.planning.accuracy.steps import RoundingRanking, Step
from partitioner.planning.devices.precisions import Precisions
from partitioner.planning.plan import Plan
from partitioner.planning.plan_summary import raised_nodes, share_in
from partitioner.precision.calibration import METHODS, MIN_MAX
from partitioner.precision.formats import PRECISIONS, W8A8

logger = logging.getLogger(__name__)

# A round leaves at most and at least about this much of the roundings' error, as a rate is a noisy guide.
_MOST_LEFT, _LEAST_LEFT = 0.8, 0.5
_GROSS_EXCESS = 8  # any more is taken away at once
# Near the limit, a round raises only so much compute, or half of what has been, as a forecast may be far off.
_SLIGHT_EXCESS, _LEAST_COMPUTE = 2, 0.03
_NEGLIGIBLE_SHARE = 0.01  # of a plan's error; the rest has another cause, such as values beyond the ranges
_ROUGH_SAMPLES = 4
_NOTABLE_SHARE = 0.01  # of the multiply-accumulates


class PrecisionNote(Kind):
    """How the precisions were chosen, and what they cost."""

    CALIBRATED = "Calibrated on {samples}, by {method}."
    ON_CPU = "Accuracy on {samples}: {after}."
    RAISED = "Accuracy on {samples}: {before} before, and {after} after."
    LOOSER = "A looser limit could keep {percent} in {precision}, where the {metric} was {value:.4g}."
    NO_MARGIN = (
        "With {percent} in {precision}, the {metric} was {value:.4g}, which other samples may take past "
        "the limit. More samples, or a looser limit, could keep that share."
    )
    ON_DEVICE = "Accuracy with {compilers}, on {samples}: {after}."


class PrecisionTuner:
    """Measures on the search's own samples what rounding costs, and keeps the record of each round."""

    def __init__(
        self, precisions: Precisions, evaluator: HeldOutEvaluator, parts_of: Callable[[Plan], list[Part]]
    ) -> None:
        self._precisions, self._recipe = precisions, precisions.recipe
        self._evaluator, self._parts_of = evaluator, parts_of
        # A range never clips the samples that it came from, so these are measured with the others' ranges.
        self._tuning = evaluator.searched[1::2] or evaluator.searched
        self._left_out = range(1, len(evaluator.searched), 2)
        self._roundings: tuple[Mapping[str, Limits], RoundingSensitivity] | None = None
        self._outliers: list[int] = []  # samples, the latest first
        self._rounds: list[tuple[Plan, Accuracy]] = []
        self._rejections: dict[int, float] = {}  # by round, the figure that failed its plan
        self._is_method_final = False
        self._cheapest = min(
            (own for each in precisions.asked.values() for own in each), key=PRECISIONS.index
        )

    def start_round(self, plan: Plan) -> None:
        """Record a plan's accuracy.

        The calibration method is chosen roughly at first, and again once no rounding hides its effect.
        """
        if not self._rounds or not (self._is_method_final or self._rounds[-1][1].excess > _GROSS_EXCESS):
            self._is_method_final = bool(self._rounds)
            self._choose_method(plan, self._tuning[: None if self._rounds else _ROUGH_SAMPLES])
        evaluator, parts = self._evaluator, self._parts_of(plan)
        self._rounds.append((plan, evaluator.on_cpu(parts, evaluator.held_out or evaluator.searched)))

    def reject(self, accuracy: Accuracy) -> None:
        """Record what failed the latest plan, which may be a device, a loop or other samples."""
        self._rejections[len(self._rounds) - 1] = accuracy.headline.value

    def steps(
        self, plan: Plan, accuracy: Accuracy, limits: Mapping[str, Limits], may_leave: Container[int]
    ) -> list[Step]:
        """Return the cheapest moves that take away about as much error as a failing plan has too much.

        The nodes in `may_leave` can also go to the CPU.
        """
        if (outlier := self._outlier(plan, accuracy)) is not None and outlier not in self._outliers:
            logger.info("sample %d is far worse than most, so the roundings are measured on it too", outlier)
            self._outliers, self._roundings = [outlier, *self._outliers], None
        if self._roundings is None or self._roundings[0] != limits:
            numbers = list(dict.fromkeys([*self._outliers, *self._in_doubt(plan), *self._tuning]))
            self._roundings = limits, RoundingSensitivity(self._precisions, self._evaluator, limits, numbers)
        devices = {index: each.device for each in plan.placements for index in each.nodes}
        least = _LEAST_LEFT * min(1, _GROSS_EXCESS / accuracy.excess)
        share = min(max(SEARCH_MARGIN / accuracy.excess, least), _MOST_LEFT)
        raised = 1 - share_in(self._cheapest, plan, self._recipe.typed.costs)
        most_compute = max(_LEAST_COMPUTE, raised / 2) if accuracy.excess < _SLIGHT_EXCESS else math.inf
        with self._recipe.calibrated_without(self._left_out):
            ranking = RoundingRanking(self._roundings[1], self._precisions, devices, share)
            logger.info("the roundings add up to %.3g of the allowed error", ranking.error)
            # Then nothing shows that the wider precisions would fail too.
            tries_wider = ranking.error < _NEGLIGIBLE_SHARE * accuracy.excess and ranking.has_wider_precision
            return ranking.to_raise(most_compute, () if tries_wider else may_leave)

    def _in_doubt(self, plan: Plan) -> list[int]:
        """Return the search's own samples on which a task is far more sensitive than usual, the most first.

        A confident classifier's scores are saturated on most samples, which then show nothing of a rounding.
        """
        evaluator = self._evaluator
        if not evaluator.limited_tasks:
            return []
        ratios = _noise_by_sample(evaluator.on_cpu(self._parts_of(plan), evaluator.searched), of_tasks=True)
        least = OUTLIER_FACTOR**2 * statistics.median_low(ratios.values())
        return sorted((at for at in ratios if ratios[at] > least), key=ratios.__getitem__, reverse=True)

    def _outlier(self, plan: Plan, accuracy: Accuracy) -> int | None:
        """Return a sample that is far worse than most, under limits that each has to meet.

        It is a held-out one only if none of the search's own comes near to it.
        """
        ratios = _noise_by_sample(accuracy)
        worst = max(ratios, key=ratios.__getitem__)
        if ratios[worst] <= OUTLIER_FACTOR * statistics.median_low(ratios.values()):
            return None
        evaluator = self._evaluator
        own = _noise_by_sample(
            evaluator.on_cpu(self._parts_of(plan), evaluator.searched, accuracy.is_optimized)
        )
        nearest = max(own, key=own.__getitem__)
        return nearest if OUTLIER_FACTOR**2 * own[nearest] >= ratios[worst] else worst

    def record(self, plan: Plan) -> PrecisionSearch:
        """Describe the search for the manifest, given the plan that it ended on."""
        evaluator, after = self._evaluator, self._evaluator.judged
        curve = (
            CurvePoint(
                share_in(self._cheapest, each, self._recipe.typed.costs),
                min(accuracy.headline.value, self._rejections.get(at, math.inf)),
            )
            for at, (each, accuracy) in enumerate([*self._rounds[:-1], (plan, after)])
        )
        return PrecisionSearch(
            calibration=self._recipe.calibration.method if self._recipe.calibration else None,
            searched=len(evaluator.searched),
            held_out=len(evaluator.held_out),
            before=str(self._rounds[0][1] if len(self._rounds) > 1 else after),
            after=str(after),
            raised=raised_nodes(plan),
            precision=self._cheapest,
            metric=after.headline.metric,
            limit=after.headline.limit,
            curve=[point for point in curve if math.isfinite(point.value)],
        )

    def _choose_method(self, plan: Plan, numbers: Sequence[int]) -> None:
        """Take the calibration method that leaves the least noise, on samples that did not calibrate."""
        calibration, noise = self._recipe.calibration, {}
        if not (calibration and any(own == W8A8 for each in plan.placements for _, own in each.precisions)):
            return

        def parts_by(method: str) -> list[Part]:
            calibration.method = method
            with self._recipe.calibrated_without(self._left_out):
                return self._parts_of(plan)

        # One method's parts run while the next one's are lowered.
        run = partial(self._evaluator.evaluate, numbers=numbers, on_devices=False)
        with ThreadPoolExecutor(1) as pool:
            accuracies = list(pool.map(run, map(parts_by, METHODS)))
        for method, accuracy in zip(METHODS, accuracies, strict=True):
            noise[method] = sum(accuracy.noise_ratios()) * (1 if method == MIN_MAX else CLIPPING_GAIN)
            logger.info("calibrated by %s: %s, and a noise of %.3g", method, accuracy, noise[method])
        calibration.method = min(noise, key=noise.__getitem__)


def _noise_by_sample(accuracy: Accuracy, *, of_tasks: bool = False) -> dict[int, float]:
    return dict(zip(accuracy.evaluations, accuracy.noise_ratios(of_tasks=of_tasks), strict=True))


def precision_notes(
    record: PrecisionSearch, share: float, on_devices: Accuracy | None, compilers: Sequence[str], noun: str
) -> Iterator[Message]:
    """Say how a plan was calibrated, and its accuracy. It has `share` in the cheapest precision."""
    if record.calibration:
        yield PrecisionNote.CALIBRATED(method=record.calibration, samples=counted(record.searched, noun))
    samples = (
        counted(record.held_out, f"held-out {noun}") if record.held_out else counted(record.searched, noun)
    )
    if record.before == record.after:
        yield PrecisionNote.ON_CPU(samples=samples, after=record.after)
    else:
        after = record.after.removeprefix(record.before.rstrip("0123456789."))  # name the metric once
        yield PrecisionNote.RAISED(samples=samples, before=record.before, after=after)
    if cheaper := [each for each in record.curve if each.share > share + _NOTABLE_SHARE]:
        least = -math.inf if record.limit is None else record.limit
        met = [each for each in cheaper if each.value >= least]
        best = (
            max(met, key=lambda each: (each.share, each.value))
            if met
            else max(cheaper, key=lambda each: each.value)
        )
        yield (PrecisionNote.NO_MARGIN if met else PrecisionNote.LOOSER)(
            share=best.share,
            percent=format_share(best.share),
            precision=record.precision,
            metric=record.metric,
            value=best.value,
        )
    if on_devices:
        samples = counted(len(on_devices.evaluations), noun)
        yield PrecisionNote.ON_DEVICE(
            compilers=" and ".join(compilers), samples=samples, after=str(on_devices)
        )
