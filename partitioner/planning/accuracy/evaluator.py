"""Measure a plan's accuracy: evaluate its parts on their own devices, in each way that they will be run."""

from __future__ import annotations

import hashlib
import logging
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from onnx_seam.backends.base import Backend, Session
from onnx_seam.chain.parts import Part
from onnx_seam.compare.engine import evaluate
from onnx_seam.compare.evaluation import Evaluation
from onnx_seam.compare.metrics import MAX_ERROR_RATIO, Violation, error_ratio
from onnx_seam.compare.results import CHAINED, TensorResult
from onnx_seam.compare.runs import Candidate, Reference, Runtime, as_reference
from onnx_seam.compare.thresholds import MOST_HEADROOM, NEAR_LIMIT_RATIO
from onnx_seam.compare.tolerances import Limits, Tolerances
from onnx_seam.graph.storage.model import Model
from onnx_seam.graph.tensors import Value, Values
from onnx_seam.shapes.typed_graph import TypedGraph
from onnx_seam.util.messages import Message
from onnx_seam.util.progress import with_progress
from partitioner.planning.devices.profile import Profile

logger = logging.getLogger(__name__)
_CACHED_BYTES = 1 << 28
_PERTURBED_SAMPLES, _PERTURBATIONS = 2, 4
_PERTURBATION = 5e-7  # a few of float32's last places


@dataclass
class Accuracy:
    """A plan's evaluations on some samples, by number, out of `total`."""

    evaluations: dict[int, Evaluation]
    total: int
    is_optimized: bool = False  # the devices' parts were loaded as an application does by default
    boundaries: list[TensorResult] = field(default_factory=list)  # of every run, once all have passed
    too_close: dict[int, float] = field(default_factory=dict)  # an error ratio that another CPU may well get

    @property
    def failing(self) -> list[int]:
        """The samples that miss a limit, the worst first."""
        merged = self._merged()
        for metric in merged.metrics.values():
            metric.assume_agreement(self.total / len(self.evaluations))
        missing = merged.failing_samples.union(self.too_close)
        return sorted(filter(missing.__contains__, self.evaluations), key=lambda at: -self.error_ratio_on(at))

    @property
    def error_ratio(self) -> float:
        return max(map(self.error_ratio_on, self.evaluations))

    def error_ratio_on(self, number: int) -> float:
        """Return the worst error ratio of any output on one sample."""
        evaluation = self.evaluations[number]
        if evaluation.problems:
            return MAX_ERROR_RATIO
        ratios = (error_ratio(row.metrics) for row in evaluation.rows if row.role == "output")
        return max([self.too_close.get(number, 0), *ratios])

    @property
    def explanation(self) -> str:
        """Why the worst sample misses its limit."""
        number = self.failing[0]
        if number in self.too_close:
            return "that is too close, since it varies with the last bits of the CPU's results"
        evaluation = self.evaluations[number]
        for problem in evaluation.problems.values():
            return f"in {problem.part}, {problem.reason}"
        failed = (f"in {row.tensor!r}, {row.metrics.explanation}" for row in evaluation.failing_rows)
        return next(failed, "another class wins more often than --min-top1 allows")

    def __str__(self) -> str:
        """The worst figures of any output."""
        merged = self._merged()
        if merged.problems:
            return "a failed run"
        outputs = [row.metrics for row in merged.deciding_rows if row.role == "output"]
        if all(metrics.status == "exact" for metrics in outputs):
            return "exact"
        violated = {violation.kind for metrics in outputs for violation in metrics.violations}
        figures = ["NaN or Inf"] if Violation.NOT_FINITE in violated else []
        figures += ["unequal integers"] if Violation.UNEQUAL in violated else []
        figures += ["another shape"] if Violation.UNLIKE in violated else []
        if (sqnr := min(metrics.least_sqnr_db for metrics in outputs)) < math.inf:
            figures.append(f"{sqnr:z.1f} dB")
        cosines = [m.cosine for m in outputs if m.limits.min_cosine is not None and m.cosine is not None]
        figures += [f"cosine {min(cosines):.6f}"] if cosines else []
        rates = [metric.value for key, metric in merged.metrics.items() if key.mode == CHAINED]
        figures += [f"top-1 agreement {min(rates):.3g}"] if rates else []
        return ", ".join(figures) or ("not comparable" if violated else "within its limits")

    def _merged(self) -> Evaluation:
        merged = Evaluation()
        for evaluation in self.evaluations.values():
            merged.merge(evaluation)
        return merged


class PlanEvaluator:
    """Evaluates plans against the source on fixed samples. Only the outputs are held to the limits."""

    def __init__(
        self, typed: TypedGraph, profile: Profile, tolerances: Tolerances, samples: list[Values]
    ) -> None:
        self.samples, self.cpu = samples, Runtime.for_comparing(typed.source, typed.choice)
        self._source, self._fixed, self._compilers = (
            as_reference(typed.source),
            typed.fixed,
            profile.compilers,
        )
        self._tolerances = tolerances.for_outputs_only()
        self._device_results: dict[bytes, Values] = {}

    def limits_of_outputs(self, parts: Sequence[Part]) -> dict[str, Limits]:
        return {
            name: self._tolerances.of(name, part.file, part.device)
            for part in parts
            for name in part.outputs
            if name in self._source.outputs
        }

    def estimate(self, parts: Sequence[Part], numbers: Iterable[int], is_optimized: bool = False) -> Accuracy:
        """Run the chain once on some samples, which is enough to steer the search."""
        return self._evaluated(parts, numbers, is_optimized=is_optimized)

    def confirm(self, parts: Sequence[Part]) -> Accuracy:
        """Evaluate every sample in each way that the parts will be run, and return the worst.

        `verify` runs the chain, and each part on the source's own values. An application optimises them.
        """
        numbers = range(len(self.samples))
        worst = self._evaluated(parts, numbers)
        compilers = (self._compilers[part.device] for part in parts if part.device in self._compilers)
        if not worst.failing and any(compiler.optimizes for compiler in compilers):
            optimized = self._evaluated(parts, numbers, is_optimized=True)
            worst = max(worst, optimized, key=lambda each: (bool(each.failing), each.error_ratio))
        if worst.failing:
            return worst
        as_verify = self._evaluated(parts, numbers, isolate=True)
        if as_verify.failing:
            return as_verify
        rows = (row for evaluation in as_verify.evaluations.values() for row in evaluation.rows)
        worst.boundaries = [row for row in rows if row.role != "output"]
        return self._on_other_cpus(parts, worst)

    def _on_other_cpus(self, parts: Sequence[Part], accuracy: Accuracy) -> Accuracy:
        """Evaluate the closest samples again with the CPU's last bits changed, as on another CPU.

        Those bits decide how the device rounds, and some models amplify that by many dB.
        """
        compiled = self._compilers
        if not any(a.device not in compiled and b.device in compiled for a, b in pairwise(parts)):
            return accuracy
        closest = sorted(accuracy.evaluations, key=lambda number: -accuracy.error_ratio_on(number))
        for number in closest[:_PERTURBED_SAMPLES]:
            least = most = accuracy.error_ratio_on(number)
            for seed in range(_PERTURBATIONS if most > NEAR_LIMIT_RATIO else 0):
                perturbed = self._evaluated(parts, [number], is_optimized=accuracy.is_optimized, seed=seed)
                if perturbed.failing:
                    return perturbed
                if perturbed.error_ratio > most:
                    accuracy.evaluations[number] = perturbed.evaluations[number]
                least, most = min(least, perturbed.error_ratio), max(most, perturbed.error_ratio)
                # A few runs do not show the worst, so leave as much room again as they spread over.
                if (feared := most * min(most / max(least, 1e-9), MOST_HEADROOM)) > 1:
                    accuracy.too_close[number] = feared
                    return accuracy
                if most**3 < least**2:  # twice the spread that was seen, in dB, is still safe
                    break
        return accuracy

    def _evaluated(
        self,
        parts: Sequence[Part],
        numbers: Iterable[int],
        *,
        is_optimized: bool = False,
        isolate: bool = False,
        seed: int | None = None,
    ) -> Accuracy:
        """Evaluate each of these samples. With a `seed`, the last bits of the CPU's results are changed."""
        cpu = (
            self.cpu if seed is None else self.cpu._replace(backend=_PerturbedBackend(self.cpu.backend, seed))
        )
        runtimes = {part.device: cpu for part in parts}
        for device, compiler in self._compilers.items():
            cached = _CachedBackend(
                compiler.backend(is_optimized), f"{device} {is_optimized}", self._device_results
            )
            runtimes[device] = Runtime(compiler.choice, cached)
        reference = Reference(self._source, self.cpu, parts, compares_boundaries=isolate)
        candidate, chosen, evaluations = Candidate(reference, parts, runtimes), list(numbers), {}
        for number in with_progress(chosen, "Running parts on their devices", len(chosen)):
            sample = reference.run(number, self.samples[number] | dict(self._fixed))
            evaluations[number] = evaluate(reference, candidate, [sample], self._tolerances, isolate=isolate)
        accuracy = Accuracy(evaluations, len(self.samples), is_optimized)
        logger.info("%d parts on %d of %d samples: %s", len(parts), len(chosen), len(self.samples), accuracy)
        return accuracy


class _CachedBackend(NamedTuple):
    """Runs a device's part only if the part or its inputs have changed, since such runs are slow."""

    backend: Backend
    name: str
    results: dict[bytes, Values]  # shared by all, with the one that was used longest ago first

    def load(self, model: Model) -> _CachedSession:
        return _CachedSession(self, model)


class _CachedSession:
    def __init__(self, cache: _CachedBackend, model: Model) -> None:
        self.notes: list[Message] = []
        self._cache, self._model = cache, model
        self._digest = hashlib.sha256(cache.name.encode() + model.proto.SerializeToString())

    @cached_property
    def _session(self) -> Session:
        return self._cache.backend.load(self._model)

    def run(self, feeds: Values) -> Values:
        if not all(isinstance(value, np.ndarray) and value.dtype != object for value in feeds.values()):
            return self._session.run(feeds)
        digest, results = self._digest.copy(), self._cache.results
        for value in feeds.values():
            digest.update(str(value.shape).encode() + value.tobytes())
        key = digest.digest()
        results[key] = result = results.pop(key, None) or self._session.run(feeds)
        while (
            sum(getattr(v, "nbytes", 0) for made in results.values() for v in made.values()) > _CACHED_BYTES
        ):
            del results[next(iter(results))]
        return result


class _PerturbedBackend(NamedTuple):
    """Gives float32 results whose last bits differ, as another CPU's would."""

    backend: Backend
    seed: int

    def load(self, model: Model) -> _PerturbedSession:
        return _PerturbedSession(self.backend.load(model), self.seed)


@dataclass
class _PerturbedSession:
    session: Session
    seed: int
    notes: list[Message] = field(default_factory=list)

    def run(self, feeds: Values) -> Values:
        return {name: self._perturbed(value) for name, value in self.session.run(feeds).items()}

    def _perturbed(self, value: Value) -> Value:
        """Whole numbers stay, as they may be counts or a mask, on which every CPU agrees."""
        if not isinstance(value, np.ndarray) or value.dtype != np.float32:
            return value
        factors = 1 - _PERTURBATION * np.random.default_rng(self.seed).random(value.shape)
        return np.where(value == np.round(value), value, value * factors).astype(np.float32)
