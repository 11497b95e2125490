"""Judge a choice of precisions: on the CPU with samples that had no say in it, and then on the devices."""

from __future__ import annotations

import itertools
import logging
import math
import statistics
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from onnx_seam.chain.parts import Part
from onnx_seam.compare.tasks.agreement import Agreement
from onnx_seam.compare.tasks.base import ModelTask, are_probabilities
from onnx_seam.compare.tasks.scoring import task_scores
from onnx_seam.compare.thresholds import (
    HARMLESS_DB,
    LEAST_PROBABILITY,
    MAGNIFIED_EVENTS,
    MARGIN_DEVIATIONS,
    MARGIN_EVENTS,
    MARGIN_STANDARD_ERRORS,
    MAX_GAIN,
    MAX_MAGNIFIED_SHARE,
    OWN_ROUNDING_FACTOR,
    PROBE_WORSE_DB,
    WORSE_ON_DEVICE_FACTOR,
)
from onnx_seam.graph.quantization import QUANTIZING_OPS
from onnx_seam.graph.tensors import Array
from onnx_seam.util.messages import Kind
from partitioner.planning.accuracy.accuracy import Accuracy, Shortfall, task_error_ratio
from partitioner.planning.accuracy.evaluator import PlanEvaluator

logger = logging.getLogger(__name__)

MAX_ON_DEVICE = 32  # samples; a simulator takes seconds for each
_AT_A_TIME = 4


class ShortfallReason(Kind):
    """Why a plan that meets its limit on some samples is not yet accepted."""

    SPREAD = "that leaves too little margin for how much the samples differ"
    FEW = "that leaves too little margin, as on other samples the {kind} agreement may be {least:.4g}"
    WORSE_ON_DEVICE = "the same parts reach {db:.1f} dB on the CPU"


class HeldOutEvaluator(PlanEvaluator):
    """Evaluates plans that have precisions.

    The held-out samples say whether a plan misses, and by how much. One helps to find what to raise only
    if it has an error that none of the others shows.
    """

    judged: Accuracy  # of the last plan that passed on the CPU, on the held-out samples
    _latest_parts: Sequence[Part] = ()
    _latest: dict[Hashable, Accuracy]  # of those parts, on the CPU

    def on_cpu(self, parts: Sequence[Part], numbers: Sequence[int], is_optimized: bool = False) -> Accuracy:
        """Run every part on the CPU, which shows what its precisions cost. The samples are judged alone."""
        run = partial(self.evaluate, parts, numbers, is_optimized=is_optimized, on_devices=False)
        accuracy = self._once(parts, (tuple(numbers), is_optimized), run)
        return replace(accuracy, total=len(numbers), is_rounding=True)

    def _once(self, parts: Sequence[Part], key: Hashable, measure: Callable[[], Accuracy]) -> Accuracy:
        """Measure only once for the latest parts: a round, its check and its record ask the same things."""
        if parts is not self._latest_parts:
            self._latest_parts, self._latest = parts, {}
        if key not in self._latest:
            self._latest[key] = measure()
        return self._latest[key]

    def failure_on_cpu(self, parts: Sequence[Part]) -> Accuracy | None:
        return next((each for each in self._on_cpu_in_every_way(parts) if each.failing), None)

    def _on_cpu_in_every_way(self, parts: Sequence[Part]) -> Iterator[Accuracy]:
        """The held-out samples come first. Parts that stay on the CPU also run in a default session."""
        fuses = any(
            part.device not in self.compilers and not QUANTIZING_OPS.isdisjoint(part.graph.op_types)
            for part in parts
        )
        for is_optimized in (False, True) if fuses else (False,):
            if self.held_out:
                held_out = self.on_cpu(parts, self.held_out, is_optimized)
                yield self._once(parts, ("margin", is_optimized), partial(self._with_margin, held_out, parts))
            yield self.on_cpu(parts, self.searched, is_optimized)

    def confirm(self, parts: Sequence[Part]) -> Accuracy:
        """Require the limit of all samples and a margin of the held-out ones, and then ask the devices."""
        results = list(self._on_cpu_in_every_way(parts))
        for result in (result for result in results if result.failing):
            return result
        self.judged = accuracy = results[0]
        numbers = list(range(len(self.samples)))
        if any(part.device in self.compilers for part in parts):
            numbers = numbers[:MAX_ON_DEVICE]
            on_cpu = {at: each for result in results[::-1] for at, each in result.evaluations.items()}
            accuracy = self._on_devices(parts, numbers, Accuracy(on_cpu, len(on_cpu)))
        failure = accuracy if accuracy.failing else self.further_failure(parts, numbers)
        if failure is None:
            return accuracy
        return failure if failure is accuracy else replace(failure, is_rounding=True)

    def _on_devices(self, parts: Sequence[Part], numbers: list[int], on_cpu: Accuracy) -> Accuracy:
        """Run the parts as they are, and as an application does unless that gives the same results."""
        accuracy = self._until_failing(parts, numbers, on_cpu, is_optimized=False)
        if accuracy.failing or not self.has_optimizing_compiler(parts):
            return accuracy
        first = self.evaluate(parts, numbers[:2], is_optimized=True)
        if first.noise_ratios() == accuracy.only(numbers[:2]).noise_ratios():
            return accuracy
        optimized = self._until_failing(parts, numbers, on_cpu, is_optimized=True)
        return optimized if optimized.failing else accuracy

    def _until_failing(
        self, parts: Sequence[Part], numbers: list[int], on_cpu: Accuracy, *, is_optimized: bool
    ) -> Accuracy:
        """Stop as soon as the other samples could no longer make up for a miss."""
        accuracy = Accuracy({}, len(numbers), is_optimized)
        for start in range(0, len(numbers), _AT_A_TIME):
            more = self.evaluate(parts, numbers[start : start + _AT_A_TIME], is_optimized=is_optimized)
            accuracy = replace(more, evaluations=accuracy.evaluations | more.evaluations, total=len(numbers))
            same = on_cpu.only(accuracy.evaluations)
            if not self.has_own_limits and accuracy.least_db < min(
                HARMLESS_DB, same.least_db - PROBE_WORSE_DB
            ):
                accuracy.shortfall = Shortfall(
                    10 ** (PROBE_WORSE_DB / 10), ShortfallReason.WORSE_ON_DEVICE(db=same.least_db)
                )
            if accuracy.failing:
                break
        is_alike = _is_alike(accuracy.noise_ratios(), same.noise_ratios()) and not accuracy.problems
        return replace(self._with_margin(accuracy, is_as_on_cpu=is_alike), is_rounding=is_alike, on_cpu=same)

    def _with_margin(
        self, accuracy: Accuracy, parts: Sequence[Part] = (), *, is_as_on_cpu: bool = False
    ) -> Accuracy:
        """Give an accuracy the worst miss of its margin, if it has any. A preset needs none.

        With the `parts`, which ran on the CPU, a rate of few decisions is estimated more closely. A device
        whose noise `is_as_on_cpu` inherits that estimate, and the CPU's margin for the spread.
        """
        if self.held_out and self.has_own_limits and not accuracy.failing:
            spread = 0 if is_as_on_cpu else likely_worst(accuracy.noise_ratios(of_tasks=False))
            found = [Shortfall(spread, ShortfallReason.SPREAD())]
            for metric in (each for each in accuracy.agreements if None not in (each.limit, each.value)):
                decisions = metric.task.decisions(metric.counts) or math.inf
                if is_as_on_cpu and decisions * max(1 - (metric.limit or 0), 1e-9) < MAGNIFIED_EVENTS:
                    continue
                least = self._least_agreement(metric, parts, accuracy)
                found.append(
                    Shortfall(
                        task_error_ratio(metric, least),
                        ShortfallReason.FEW(kind=metric.task.kind, least=least),
                    )
                )
            accuracy.shortfall = max((each for each in found if each.error_ratio > 1), default=None)
        return accuracy

    def _least_agreement(self, metric: Agreement, parts: Sequence[Part], accuracy: Accuracy) -> float:
        """Return a figure that other samples are unlikely to fall below.

        Sixteen images may all agree by luck, and cannot show a rate of 0.99. But an error ten times as large,
        in either direction, changes ten times as many decisions, and those can be counted.
        """
        task, allowed = metric.task, max(1 - (metric.limit or 0), 1e-9)
        decisions = task.decisions(metric.counts) or math.inf
        gain = min(MAGNIFIED_EVENTS / (decisions * allowed), MAX_MAGNIFIED_SHARE / allowed, MAX_GAIN)
        are_enough = gain <= 1 or decisions * allowed >= MARGIN_EVENTS
        if are_enough or not parts:
            return _lower_bound(metric, allowed, decisions if are_enough else math.inf)
        (magnified,) = self._magnified(task, parts, accuracy.evaluations, [gain], accuracy.is_optimized)
        # A larger gain steadies the figure, but the samples are as few as they were.
        counted = min(2 * decisions, MAGNIFIED_EVENTS / (allowed * gain))
        least = 1 - (1 - _lower_bound(magnified, allowed * gain, counted)) / gain
        # A decision changes only once, and saturated scores show no error to magnify. So where few are in
        # doubt, a large gain understates the rate. Smaller ones are noisier, and so take every sample.
        smaller = [gain / 2**step for step in range(1, int(math.log2(gain)))]
        if least < 1 - allowed or not smaller:
            return least
        every = self._magnified(task, parts, range(len(self.samples)), smaller, accuracy.is_optimized)
        rates = (
            (1 - _lower_bound(each, 0, math.inf)) / own for each, own in zip(every, smaller, strict=True)
        )
        return min(least, 1 - max(rates))

    def _magnified(
        self,
        task: ModelTask,
        parts: Sequence[Part],
        numbers: Iterable[int],
        gains: list[float],
        is_optimized: bool,
    ) -> list[Agreement]:
        """Return the agreement with the parts' error so many times as large, in either direction."""
        found = [Agreement(task, None) for _ in gains]
        for number, ref, got in self.outputs(parts, numbers, is_optimized):
            for (gain, agreement), sign in itertools.product(zip(gains, found, strict=True), (1, -1)):
                changed = {name: with_error_times(sign * gain, got[name], ref[name]) for name in task.outputs}
                for _, score in task_scores([task], ref, changed, self.samples[number]):
                    agreement.update(number, None, score)
        for gain, agreement in zip(gains, found, strict=True):
            logger.info(
                "with its error %.3g times as large, the agreement is %.4g", gain, agreement.value or 0
            )
        return found


def with_error_times(factor: float, got: Array, ref: Array) -> Array:
    """Return scores whose error is so many times as large. That of probabilities is in their logits."""
    got, ref = got.astype(np.float32), ref.astype(np.float32)
    if not are_probabilities(ref):
        return np.asarray(ref + factor * (got - ref))
    clipped = (np.clip(each, LEAST_PROBABILITY, 1 - LEAST_PROBABILITY) for each in (got, ref))
    after, before = (each / (1 - each) for each in clipped)
    with np.errstate(over="ignore", divide="ignore"):
        odds = np.maximum(ref, 0) / np.maximum(1 - ref, 1e-9) * (after / before).astype(float) ** factor
    return np.asarray(odds / (1 + odds))


def _is_alike(on_device: Sequence[float], on_cpu: Sequence[float]) -> bool:
    """Tell whether a device's noise is about the CPU's, in the usual sample and in all together."""
    if sum(on_device) > WORSE_ON_DEVICE_FACTOR * sum(on_cpu):
        return False
    ratios = [own / usual for own, usual in zip(on_device, on_cpu, strict=True) if own and usual]
    return not ratios or statistics.geometric_mean(ratios) <= OWN_ROUNDING_FACTOR


def _lower_bound(metric: Agreement, allowed: float, decisions: float) -> float:
    """Lucky samples also vary little, so the error is at least that of so many decisions at the limit."""
    error = max(metric.standard_error or 0, math.sqrt(allowed * (1 - allowed) / decisions))
    return (1 if metric.value is None else metric.value) - MARGIN_STANDARD_ERRORS * error


def likely_worst(ratios: Sequence[float]) -> float:
    """Return the error ratio that another sample is unlikely to exceed. Few samples give a wider bound."""
    logs = [math.log(ratio) for ratio in ratios if ratio > 0]
    if not logs:
        return 0
    # Only the worse half counts, as a sample with hardly any error says nothing of the worst.
    middle = statistics.median(logs)
    spread = math.sqrt(2 * statistics.fmean(max(each - middle, 0) ** 2 for each in logs))
    return math.exp(min(middle + MARGIN_DEVIATIONS * (1 + 2 / math.sqrt(len(logs))) * spread, 30))
