"""Measure a plan's accuracy: evaluate its parts on their own devices, in each way that they will be run."""

from __future__ import annotations

import hashlib
import logging
import math
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, islice, pairwise, starmap
from pathlib import Path
from typing import NamedTuple

import numpy as np

from onnx_seam.backends.base import Backend, Session, Toolchain
from onnx_seam.chain.parts import Finding, Part
from onnx_seam.compare.engine import evaluate
from onnx_seam.compare.evaluation import Evaluation
from onnx_seam.compare.half_precision import preset_for_runtimes
from onnx_seam.compare.metrics import (
    MAX_ERROR_RATIO,
    TensorMetrics,
    UncheckedDifference,
    Violation,
    error_ratio,
)
from onnx_seam.compare.results import CHAINED, ResultTable, TensorResult
from onnx_seam.compare.runs import Candidate, ChainState, Reference, Runtime, without_inner_shapes
from onnx_seam.compare.tasks.agreement import Agreement
from onnx_seam.compare.tasks.base import ModelTask
from onnx_seam.compare.tasks.reader import TaskRequest, read_tasks
from onnx_seam.compare.thresholds import (
    MAX_HEADROOM,
    NEAR_LIMIT_RATIO,
    POOR_INT8_DB,
    PROBE_WORSE_DB,
    SEARCH_PERTURBATION,
)
from onnx_seam.compare.tolerances import Limits, Tolerances, read_tolerances
from onnx_seam.graph.storage.model import Model
from onnx_seam.graph.tensors import Value, Values
from onnx_seam.loop.feeds import LoopInputs
from onnx_seam.loop.samples import default_loop, later_chunks
from onnx_seam.shapes.typed_graph import TypedGraph
from onnx_seam.util.errors import RunError
from onnx_seam.util.messages import Message
from onnx_seam.util.option_groups import ToleranceOptions
from onnx_seam.util.progress import with_progress
from partitioner.planning.devices.profile import Profile

logger = logging.getLogger(__name__)
_CACHED_BYTES = 1 << 28
_PERTURBED_SAMPLES, _PERTURBATIONS = 2, 4


class Goal(NamedTuple):
    """The accuracy that the user asked for. Without `tolerances`, a plan is held to its preset."""

    tolerances: Tolerances | None = None
    tasks: Sequence[TaskRequest] = ()
    min_agreement: float | None = None


@dataclass
class Accuracy:
    """A plan's evaluations on some samples, by number, out of `total`."""

    evaluations: dict[int, Evaluation]
    total: int
    is_optimized: bool = False  # the devices' parts were loaded as an application does by default
    held: Container[str] = ()  # the boundaries that have a limit of their own
    too_close: dict[int, float] = field(default_factory=dict)  # an error ratio that another CPU may well get
    step_feeds: Values | None = None  # the source's inputs at the step of a loop at which a part did not run

    @property
    def failing(self) -> list[int]:
        """The samples that miss a limit, the worst first."""
        merged = self._merged()
        for metric in merged.metrics.values():
            metric.assume_agreement(len(self.evaluations), self.total)
        missing = merged.failing_samples.union(self.too_close)
        return sorted(filter(missing.__contains__, self.evaluations), key=lambda at: -self.error_ratio_on(at))

    @property
    def error_ratio(self) -> float:
        return max(map(self.error_ratio_on, self.evaluations))

    def error_ratio_on(self, number: int) -> float:
        """Return the worst error ratio of any output, or any boundary that fails, on one sample."""
        evaluation = self.evaluations[number]
        if evaluation.problems:
            return MAX_ERROR_RATIO
        return max([self.too_close.get(number, 0), *map(error_ratio, self._metrics(evaluation))])

    @property
    def failing_boundaries(self) -> set[str]:
        """The boundaries that miss a limit of their own."""
        rows = (row for evaluation in self.evaluations.values() for row in evaluation.failing_rows)
        return {row.tensor for row in rows if row.tensor in self.held}

    @property
    def unchecked(self) -> dict[str, Message]:
        """The outputs that, wherever they differ at all, do so in a way that their limits do not see."""
        found: dict[str, list[Message | None]] = {}
        for row in (row for evaluation in self.evaluations.values() for row in evaluation.deciding_rows):
            if row.role == "output" and row.metrics.status != "exact":
                found.setdefault(row.tensor, []).append(row.metrics.unchecked)
        return {name: each[0] for name, each in found.items() if each[0] and all(each)}

    @property
    def problems(self) -> list[tuple[int, Finding]]:
        """Why parts did not run, each with the number of its sample."""
        return [(at, each) for at, one in self.evaluations.items() for each in one.problems.values()]

    @property
    def explanation(self) -> str:
        """Why the worst sample misses its limit."""
        number = self.failing[0]
        if number in self.too_close:
            return "that is too close, since it varies with the last bits of the CPU's results"
        evaluation = self.evaluations[number]
        for problem in evaluation.problems.values():
            return f"in {problem.part}, {problem.reason}"
        rows = filter(self._decides, evaluation.failing_rows)
        failed = (f"in {row.tensor!r}, {row.metrics.explanation}" for row in rows)
        missed = (metric for metric in self.agreements if metric.is_missed and not metric.is_top1_limit)
        on_task = (f"its {each.task.kind} agreement is under {each.limit:g}" for each in missed)
        return next(chain(failed, on_task), "another class wins more often than --min-top1 allows")

    @property
    def agreements(self) -> list[Agreement]:
        """The figures over all its samples."""
        return [metric for key, metric in self._merged().metrics.items() if key.mode == CHAINED]

    def __str__(self) -> str:
        """The worst figures of any output, or any boundary that fails."""
        merged = self._merged()
        if merged.problems:
            return "a failed run"
        outputs = [metrics for each in self.evaluations.values() for metrics in self._metrics(each)]
        if all(metrics.status == "exact" for metrics in outputs):
            return "exact"
        outputs = [metrics for metrics in outputs if not _is_saturated(metrics)] or outputs
        violated = {violation.kind for metrics in outputs for violation in metrics.violations}
        figures = ["NaN or Inf"] if Violation.NOT_FINITE in violated else []
        figures += ["unequal integers"] if Violation.UNEQUAL in violated else []
        figures += ["another shape"] if Violation.TYPE_MISMATCH in violated else []
        if (sqnr := min(metrics.min_group_sqnr_db for metrics in outputs)) < math.inf:
            figures.append(f"{sqnr:z.1f} dB")
        cosines = [m.cosine for m in outputs if m.limits.min_cosine is not None and m.cosine is not None]
        figures += [f"cosine {min(cosines):.6f}"] if cosines else []
        rates = [
            ("top-1 agreement" if metric.is_top1_limit else f"overall {key.kind} agreement", metric.value)
            for key, metric in merged.metrics.items()
            if key.mode == CHAINED and metric.value is not None
        ]
        lowest = dict(sorted(rates, reverse=True))
        figures += [f"{name} {value:.4g}" for name, value in lowest.items()]
        return ", ".join(figures) or ("not comparable" if violated else "within its limits")

    def _merged(self) -> Evaluation:
        """Return the verdict over all its samples, without the rows, which are slow to copy."""
        merged = Evaluation()
        for evaluation in self.evaluations.values():
            merged.merge(replace(evaluation, rows=ResultTable()))
        return merged

    def _metrics(self, evaluation: Evaluation) -> Iterator[TensorMetrics]:
        """Yield the figures that decide. Where only a part's isolated run fails, that run has the error."""
        return (row.metrics for row in evaluation.rows if self._decides(row) and not row.metrics.is_own_fault)

    def _decides(self, row: TensorResult) -> bool:
        return row.role == "output" or (row.tensor in self.held and row.metrics.status == "fail")


def _is_saturated(metrics: TensorMetrics) -> bool:
    """Tell whether a result passes because it has lost its signal, so that its figures mean nothing."""
    return metrics.unchecked is not None and metrics.unchecked.kind is UncheckedDifference.SATURATED


class PlanEvaluator:
    """Evaluates plans against the source on fixed samples, and judges them as `verify` does."""

    def __init__(
        self,
        typed: TypedGraph,
        profile: Profile,
        goal: Goal,
        samples: list[Values],
        edge_cases: Container[int] = (),
    ) -> None:
        """The samples whose numbers are in `edge_cases` get the looser limits that `verify` gives those."""
        self.edge_cases = edge_cases
        self.samples, self.cpu = samples, Runtime.for_comparing(typed.source, typed.choice)
        self._source, self._fixed = without_inner_shapes(typed.source.model), typed.fixed
        self._compilers = profile.compilers
        self._tolerances, self.min_agreement = goal.tolerances, goal.min_agreement
        self._whole = Reference(self._source, self.cpu, [], compares_boundaries=False)
        self.tasks = self._read_tasks(goal.tasks)
        self._device_results: dict[bytes, Values] = {}
        self._outputs_reference: Reference | None = None

    def preset(self, parts: Sequence[Part]) -> str | None:
        """Return the preset that suits these parts on their devices, or None for the default tolerances."""
        compilers = self._compilers
        return preset_for_runtimes(
            [part for part in parts if part.device in compilers],
            lambda part: compilers[part.device].precision,
        )

    def _read_tasks(self, requests: Sequence[TaskRequest]) -> tuple[ModelTask, ...]:
        """Work out the tasks' layouts from the first sample, as `verify` does."""
        if not requests:
            return ()
        loop = default_loop(self._source)
        reference = replace(self._whole, state=set(loop.carried if loop else ()))
        return read_tasks(requests, reference.example(reference.run(0, self.samples[0] | dict(self._fixed))))

    @property
    def has_own_limits(self) -> bool:
        """Whether the limits are the user's."""
        return self._tolerances is not None or self.min_agreement is not None

    def _tolerances_for(self, parts: Sequence[Part]) -> Tolerances:
        limits = self._tolerances or self._preset_tolerances(parts)
        return replace(limits, tasks=self.tasks, min_agreement=self.min_agreement)

    def _preset_tolerances(self, parts: Sequence[Part]) -> Tolerances:
        preset = read_tolerances(ToleranceOptions(config=self.preset(parts)))
        if (preset.general.min_sqnr or math.inf) >= POOR_INT8_DB:
            return preset
        # `verify` asks of a poor output that the source's own rounding account for it.
        least = max(preset.general.min_sqnr or 0, min(POOR_INT8_DB, self._own_rounding_db - PROBE_WORSE_DB))
        return replace(preset, general=replace(preset.general, min_sqnr=least))

    @cached_property
    def _own_rounding_db(self) -> float:
        feeds = (sample | dict(self._fixed) for sample in self.samples)
        rounding_db = self._whole.own_rounding_db(starmap(self._whole.run, enumerate(feeds)))
        self._whole.release()
        return rounding_db

    def limits_of(self, parts: Sequence[Part], boundaries: Container[str]) -> dict[str, Limits]:
        """Return the limits of the outputs and these boundaries, which may depend on the part and device."""
        tolerances = self._tolerances_for(parts)
        return {
            name: tolerances.of(name, part.file, part.device)
            for part in parts
            for name in part.outputs
            if name in self._source.outputs or name in boundaries
        }

    def _held_boundaries(self, parts: Sequence[Part], tolerances: Tolerances) -> set[str]:
        """Return the boundaries that can fail a plan whose outputs pass."""
        made = ((name, part.file, part.device) for part in parts for name in part.outputs)
        held = (
            each for each in made if not (tolerances.excuses(*each) or tolerances.leaves_to_outputs(*each))
        )
        return {name for name, _, _ in held if name not in self._source.outputs}

    def estimate(self, parts: Sequence[Part], numbers: Iterable[int], is_optimized: bool = False) -> Accuracy:
        """Run the chain once on some samples, which is enough to steer the search."""
        return self._evaluate(parts, numbers, is_optimized=is_optimized)

    def confirm(self, parts: Sequence[Part]) -> Accuracy:
        """Evaluate every sample in each way that the parts will be run, and return the worst.

        `verify` runs the chain, and each part on the source's own values. An application optimises them.
        """
        numbers = range(len(self.samples))
        worst = self._evaluate(parts, numbers)
        compilers = (self._compilers[part.device] for part in parts if part.device in self._compilers)
        if not worst.failing and any(compiler.optimizes for compiler in compilers):
            optimized = self._evaluate(parts, numbers, is_optimized=True)
            worst = max(worst, optimized, key=lambda each: (bool(each.failing), each.error_ratio))
        if worst.failing:
            return worst
        if len(parts) > 1 and (as_verify := self._evaluate(parts, numbers, isolate=True)).failing:
            return as_verify
        if (looped := self._in_a_loop(parts)) and looped.failing:
            return looped
        return self._on_other_cpus(parts, worst)

    def _in_a_loop(self, parts: Sequence[Part]) -> Accuracy | None:
        """Feed the state of the first sample back, as `verify` does. Return None if the model cannot loop."""
        if (loop := default_loop(self._source)) is None:
            return None
        tolerances, declared = self._tolerances_for(parts), self._source.inputs | self._source.defaults
        specs = declared | {name: spec for part in parts for name, spec in part.inputs.items()}
        reference = self._reference(parts, compares_boundaries=True)
        reference = replace(reference, state=set(loop.carried))
        candidate = Candidate(reference, parts, self._runtimes(parts, False, None))
        inputs, state, evaluation = LoopInputs(loop, specs, declared), ChainState(), Evaluation()
        samples = [sample | dict(self._fixed) for sample in self.samples]
        chunks = [each | dict(self._fixed) for each in later_chunks(loop, samples)]

        def run(feeds: Values) -> Values:
            if not all(specs[n].accepts(v.shape) for n, v in feeds.items() if isinstance(v, np.ndarray)):
                raise RunError("the parts do not take the sizes of the next step")
            return reference.runner.run(feeds, 0)

        try:
            steps = inputs.steps(
                samples[0], run(samples[0]), lambda _, feeds: run(feeds), lambda step: chunks[step.number]
            )
            for step in with_progress(islice(steps, loop.steps), "Feeding the state back", loop.steps):
                state.pairs, state.renew = step.pairs, step.renew
                sample = replace(
                    reference.sample(0, 0, step.feeds, step.results), step=step.number, state=state
                )
                evaluation.merge(evaluate(reference, candidate, [sample], tolerances))
                if evaluation.problems:
                    return Accuracy({0: evaluation}, 1, step_feeds=step.feeds)
                if inputs.is_full_after(step):
                    break
        except RunError:
            return None
        return Accuracy({0: evaluation}, 1, held=self._held_boundaries(parts, tolerances))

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
                perturbed = self._evaluate(parts, [number], is_optimized=accuracy.is_optimized, seed=seed)
                if perturbed.failing:
                    return perturbed
                if perturbed.error_ratio > most:
                    accuracy.evaluations[number] = perturbed.evaluations[number]
                least, most = min(least, perturbed.error_ratio), max(most, perturbed.error_ratio)
                # A few runs do not show the worst, so leave as much room again as they spread over.
                if (projected := most * min(most / max(least, 1e-9), MAX_HEADROOM)) > 1:
                    accuracy.too_close[number] = projected
                    return accuracy
                if most**3 < least**2:  # twice the spread that was seen, in dB, is still safe
                    break
        return accuracy

    def _evaluate(
        self,
        parts: Sequence[Part],
        numbers: Iterable[int],
        *,
        is_optimized: bool = False,
        isolate: bool = False,
        seed: int | None = None,
    ) -> Accuracy:
        """Evaluate each of these samples. With a `seed`, the last bits of the CPU's results are changed."""
        tolerances = self._tolerances_for(parts)
        held = self._held_boundaries(parts, tolerances)
        reference = self._reference(parts, compares_boundaries=isolate or bool(held))
        candidate = Candidate(reference, parts, self._runtimes(parts, is_optimized, seed))
        chosen, evaluations = list(numbers), {}
        for number in with_progress(chosen, "Running parts on their devices", len(chosen)):
            sample = reference.run(number, self.samples[number] | dict(self._fixed))
            sample = replace(sample, is_edge_case=number in self.edge_cases)
            evaluations[number] = evaluate(reference, candidate, [sample], tolerances, isolate=isolate)
        accuracy = Accuracy(evaluations, len(self.samples), is_optimized, held)
        logger.debug(
            "%d parts on samples %s (optimised: %s, isolated: %s, perturbation: %s): %s",
            *(len(parts), chosen, is_optimized, isolate, seed, accuracy),
        )
        return accuracy

    def _reference(self, parts: Sequence[Part], *, compares_boundaries: bool) -> Reference:
        """Set the source up for these parts. While only its outputs are wanted, its session is reused."""
        reference = Reference(self._source, self.cpu, parts, compares_boundaries=compares_boundaries)
        if compares_boundaries:
            return reference
        if self._outputs_reference is None or self._outputs_reference.rounded != reference.rounded:
            self._outputs_reference = reference
        return self._outputs_reference

    def _runtimes(self, parts: Sequence[Part], is_optimized: bool, seed: int | None) -> dict[str, Runtime]:
        """Return each device's runtime: its compiler's, or else the CPU's, which a `seed` perturbs."""
        cpu = self.cpu
        if seed is not None:
            boundaries = {name for part in parts for name in part.inputs}
            cpu = cpu._replace(backend=_PerturbedBackend(cpu.backend, seed, boundaries))
        runtimes = {part.device: cpu for part in parts}
        for device, compiler in self._compilers.items():
            backend, name = compiler.backend(is_optimized), f"{device} {is_optimized}"
            runtimes[device] = Runtime(compiler.choice, _ResultCache(backend, name, self._device_results))
        return runtimes


class _ResultCache(NamedTuple):
    """Runs a device's part only if the part or its inputs have changed, since such runs are slow."""

    backend: Toolchain
    name: str
    results: dict[bytes, Values]  # shared by all, with the one that was used longest ago first

    def load(self, model: Model) -> _CachedSession:
        return _CachedSession(self, model)

    def load_compiled(self, model: Model, files: Sequence[Path]) -> Session:
        return self.backend.load_compiled(model, files)


class _CachedSession:
    """Looks each run up by a hash of the model and the feeds, and loads the model only on a miss."""

    def __init__(self, cache: _ResultCache, model: Model) -> None:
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
    """Gives float32 boundaries whose last bits differ, as another CPU's would."""

    backend: Backend
    seed: int
    boundaries: Container[str]

    def load(self, model: Model) -> _PerturbedSession:
        return _PerturbedSession(self.backend.load(model), self.seed, self.boundaries)


@dataclass
class _PerturbedSession:
    """A session whose boundary tensors get other last bits, as another device's rounding would give."""

    session: Session
    seed: int
    boundaries: Container[str]
    notes: list[Message] = field(default_factory=list)

    def run(self, feeds: Values) -> Values:
        made = self.session.run(feeds)
        return made | {name: self._perturbed(made[name]) for name in made if name in self.boundaries}

    def _perturbed(self, value: Value) -> Value:
        """Change the last bits, except of whole numbers, which may be counts or a mask."""
        if not isinstance(value, np.ndarray) or value.dtype != np.float32:
            return value
        factors = 1 - SEARCH_PERTURBATION * np.random.default_rng(self.seed).random(value.shape)
        return np.where(value == np.round(value), value, value * factors).astype(np.float32)
