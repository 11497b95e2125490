"""Measure a plan's accuracy: evaluate its parts on their own devices, in each way that they will be run."""

from __future__ import annotations

import logging
import math
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import islice, pairwise, starmap
from typing import NamedTuple

import numpy as np

from onnx_seam.backends.registry import create_backend
from onnx_seam.chain.parts import Part, Stepper
from onnx_seam.compare.engine import evaluate
from onnx_seam.compare.evaluation import Evaluation
from onnx_seam.compare.half_precision import preset_for_runtimes
from onnx_seam.compare.runs import Candidate, ChainState, Reference, Runtime, Sample, without_inner_shapes
from onnx_seam.compare.tasks.base import ModelTask
from onnx_seam.compare.tasks.reader import TaskRequest, read_tasks
from onnx_seam.compare.thresholds import (
    MAX_HEADROOM,
    NEAR_LIMIT_RATIO,
    POOR_INT8_DB,
    PROBE_WORSE_DB,
)
from onnx_seam.compare.tolerances import Limits, Tolerances, read_tolerances
from onnx_seam.graph.quantization import QUANTIZING_OPS
from onnx_seam.graph.tensors import Values
from onnx_seam.loop.feeds import LoopInputs
from onnx_seam.loop.samples import default_loop, later_chunks
from onnx_seam.shapes.inference import mentions_half_precision
from onnx_seam.shapes.typed_graph import TypedGraph
from onnx_seam.util.errors import RunError
from onnx_seam.util.option_groups import ToleranceOptions
from onnx_seam.util.progress import with_progress
from onnx_seam.util.threads import in_threads
from partitioner.planning.accuracy.accuracy import Accuracy
from partitioner.planning.accuracy.backends import CachingBackend, PerturbedBackend, ResultCache
from partitioner.planning.devices.profile import Profile
from partitioner.precision.formats import FP16

logger = logging.getLogger(__name__)
_PERTURBED_SAMPLES, _PERTURBATIONS = 2, 4


class Goal(NamedTuple):
    """The accuracy that the user asked for. Without `tolerances`, a plan is held to its preset."""

    tolerances: Tolerances | None = None
    tasks: Sequence[TaskRequest] = ()
    min_agreement: float | None = None


class PlanEvaluator:
    """Evaluates plans against the source on fixed samples, and judges them as `verify` does."""

    def __init__(
        self,
        typed: TypedGraph,
        profile: Profile,
        goal: Goal,
        samples: list[Values],
        edge_cases: Container[int] = (),
        held_out: Sequence[int] = (),
    ) -> None:
        """The samples whose numbers are in `edge_cases` get the looser limits that `verify` gives those.

        Those that are `held_out` have no say in calibration or the search, and must leave a margin.
        """
        self.edge_cases, self.held_out, self._profile = edge_cases, list(held_out), profile
        self.searched = [number for number in range(len(samples)) if number not in held_out]
        self.samples, self.cpu = samples, Runtime.for_comparing(typed.source, typed.choice)
        self._source, self._fixed = without_inner_shapes(typed.source.model), dict(typed.fixed)
        self.compilers = profile.compilers
        self._tolerances, self.min_agreement = goal.tolerances, goal.min_agreement
        self._whole = Reference(self._source, self.cpu, [], compares_boundaries=False)
        self.tasks = self._read_tasks(goal.tasks)
        self.limited_tasks = () if goal.min_agreement is None else self.tasks
        self._results = ResultCache()
        self._outputs_reference: Reference | None = None
        self._source_outputs = ResultCache()

    def preset(self, parts: Sequence[Part]) -> str | None:
        """Return the preset that suits these parts on their devices, or None for the default tolerances."""
        if self._profile.quantizes and any(
            not QUANTIZING_OPS.isdisjoint(part.graph.op_types) for part in parts
        ):
            return "int8"
        if FP16 in self._profile.precisions and any(
            mentions_half_precision(part.model.proto) for part in parts
        ):
            return "fp16"
        return preset_for_runtimes(
            [part for part in parts if part.device in self.compilers],
            lambda part: self.compilers[part.device].precision,
        )

    def _read_tasks(self, requests: Sequence[TaskRequest]) -> tuple[ModelTask, ...]:
        """Work out the tasks' layouts from the first sample, as `verify` does."""
        if not requests:
            return ()
        loop = default_loop(self._source, self.cpu.choice)
        reference = replace(self._whole, state=set(loop.carried if loop else ()))
        return read_tasks(requests, reference.example(reference.run(0, self.samples[0] | self._fixed)))

    @property
    def has_own_limits(self) -> bool:
        """Whether the limits are the user's."""
        return self._tolerances is not None or self.min_agreement is not None

    def _tolerances_for(self, parts: Sequence[Part]) -> Tolerances:
        limits = self._tolerances or self._preset_tolerances(parts)
        return replace(limits, tasks=self.tasks, min_agreement=self.min_agreement)

    def _preset_tolerances(self, parts: Sequence[Part]) -> Tolerances:
        preset = read_tolerances(ToleranceOptions(config=self.preset(parts)))
        if self._profile.quantizes or (preset.general.min_sqnr or math.inf) >= POOR_INT8_DB:
            return preset
        # `verify` asks of a poor output that the source's own rounding account for it.
        least = max(preset.general.min_sqnr or 0, min(POOR_INT8_DB, self._own_rounding_db - PROBE_WORSE_DB))
        return replace(preset, general=replace(preset.general, min_sqnr=least))

    @cached_property
    def _own_rounding_db(self) -> float:
        feeds = (sample | self._fixed for sample in self.samples)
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

    def _limited_boundaries(self, parts: Sequence[Part], tolerances: Tolerances) -> set[str]:
        """Return the boundaries that can fail a plan whose outputs pass."""
        made = ((name, part.file, part.device) for part in parts for name in part.outputs)
        limited = (
            each for each in made if not (tolerances.excuses(*each) or tolerances.leaves_to_outputs(*each))
        )
        return {name for name, _, _ in limited if name not in self._source.outputs}

    def confirm(self, parts: Sequence[Part]) -> Accuracy:
        """Evaluate every sample in each way that the parts will be run, and return the worst.

        `verify` runs the chain, and each part on the source's own values. Either may be optimised.
        """
        numbers = range(len(self.samples))
        worst = self.evaluate(parts, numbers)
        if not worst.failing and self.has_optimizing_compiler(parts):
            optimized = self.evaluate(parts, numbers, is_optimized=True)
            worst = max(worst, optimized, key=lambda each: (bool(each.failing), each.error_ratio))
        if worst.failing:
            return worst
        return self.further_failure(parts, numbers) or self._on_other_cpus(parts, worst)

    def has_optimizing_compiler(self, parts: Sequence[Part]) -> bool:
        return any(self.compilers[part.device].optimizes for part in parts if part.device in self.compilers)

    def further_failure(self, parts: Sequence[Part], numbers: Sequence[int]) -> Accuracy | None:
        """Return how parts fail that pass as a chain: each on the source's own values, or in a loop."""
        if len(parts) > 1 and (as_verify := self.evaluate(parts, numbers, isolate=True)).failing:
            return as_verify
        looped = self._in_a_loop(parts)
        return looped if looped and looped.failing else None

    def _in_a_loop(self, parts: Sequence[Part]) -> Accuracy | None:
        """Feed the state of the first sample back, as `verify` does. Return None if the model cannot loop."""
        if (loop := default_loop(self._source, self.cpu.choice)) is None:
            return None
        tolerances, declared = self._tolerances_for(parts), self._source.all_inputs
        specs = declared | {name: spec for part in parts for name, spec in part.inputs.items()}
        reference = self._reference(parts, compares_boundaries=True)
        reference = replace(reference, state=set(loop.carried))
        candidate = Candidate(reference, parts, self._runtimes(parts, False, None))
        inputs, state, evaluation = LoopInputs(loop, specs, declared), ChainState(), Evaluation()
        samples = [sample | self._fixed for sample in self.samples]
        chunks = [each | self._fixed for each in later_chunks(loop, samples)]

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
        return Accuracy({0: evaluation}, 1, limited_boundaries=self._limited_boundaries(parts, tolerances))

    def _on_other_cpus(self, parts: Sequence[Part], accuracy: Accuracy) -> Accuracy:
        """Evaluate the closest samples again with the CPU's last bits changed, as on another CPU.

        Those bits decide how the device rounds, and some models amplify that by many dB.
        """
        if not any(a.device not in self.compilers and b.device in self.compilers for a, b in pairwise(parts)):
            return accuracy
        closest = sorted(accuracy.evaluations, key=lambda number: -accuracy.error_ratio_on(number))
        for number in closest[:_PERTURBED_SAMPLES]:
            least = most = accuracy.error_ratio_on(number)
            for seed in range(_PERTURBATIONS if most > NEAR_LIMIT_RATIO else 0):
                perturbed = self.evaluate(parts, [number], is_optimized=accuracy.is_optimized, seed=seed)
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

    def evaluate(
        self,
        parts: Sequence[Part],
        numbers: Iterable[int],
        *,
        is_optimized: bool = False,
        isolate: bool = False,
        seed: int | None = None,
        on_devices: bool = True,
    ) -> Accuracy:
        """Evaluate each of these samples. With a `seed`, the last bits of the CPU's results are changed."""
        tolerances = self._tolerances_for(parts)
        limited = self._limited_boundaries(parts, tolerances)
        reference = self._reference(parts, compares_boundaries=isolate or bool(limited))
        runtimes = (
            self._runtimes(parts, is_optimized, seed)
            if on_devices
            else self._on_cpu_only(parts, is_optimized)
        )
        candidate = Candidate(reference, parts, runtimes)
        chosen, runners = list(numbers), candidate.runners  # made here, so that all threads share them
        samples = (replace(self._sample(reference, at), is_edge_case=at in self.edge_cases) for at in chosen)

        def evaluated(sample: Sample) -> Evaluation:
            return evaluate(reference, candidate, [sample], tolerances, isolate=isolate)

        results = (
            map(evaluated, samples)
            if on_devices
            else in_threads(evaluated, samples, self.cpu.choice.concurrent_runs)
        )
        evaluations = dict(
            zip(chosen, with_progress(results, "Running parts on their devices", len(chosen)), strict=True)
        )
        accuracy = Accuracy(evaluations, len(self.samples), is_optimized, limited)
        logger.debug(
            "%d parts on samples %s (optimised: %s, isolated: %s, perturbation: %s): %s",
            *(len(runners), chosen, is_optimized, isolate, seed, accuracy),
        )
        return accuracy

    def outputs(
        self, parts: Sequence[Part], numbers: Iterable[int], is_optimized: bool
    ) -> Iterator[tuple[int, Values, Values]]:
        """Yield each sample's number, with the source's outputs and those of the parts on the CPU."""
        reference = self._reference(parts, compares_boundaries=False)
        candidate = Candidate(reference, parts, self._on_cpu_only(parts, is_optimized))
        for number in numbers:
            sample = self._sample(reference, number)
            chain = Stepper(parts, sample.feeds, keep=self._source.outputs)
            for runner in candidate.runners:
                chain.advance(chain.run(runner, number))
            yield number, sample.ref, chain.values

    def _on_cpu_only(self, parts: Sequence[Part], is_optimized: bool) -> dict[str, Runtime]:
        """Return the CPU for every device. Only parts that will be deployed on it are optimised there."""
        runtimes = {}
        for device in {part.device for part in parts}:
            is_default = is_optimized and device not in self.compilers
            choice, backend = self.default_session if is_default else self.cpu
            runtimes[device] = Runtime(
                choice, CachingBackend(backend, f"on the CPU {is_default}", self._results)
            )
        return runtimes

    def _sample(self, reference: Reference, number: int) -> Sample:
        """Run the source on a sample. Its outputs are kept for the next round, as far as they fit."""
        feeds = self.samples[number] | self._fixed
        if reference is not self._outputs_reference:
            return reference.run(number, feeds)
        outputs = self._source_outputs.get(number, lambda: reference.runner.run(feeds, number))
        return reference.sample(number, number, feeds, outputs)

    @cached_property
    def default_session(self) -> Runtime:
        """The CPU as an application has it, which fuses nodes, and quantised ones into integer kernels."""
        choice = replace(self.cpu.choice, optimization="all")
        return Runtime(choice, create_backend(choice))

    def _reference(self, parts: Sequence[Part], *, compares_boundaries: bool) -> Reference:
        """Set the source up for these parts. While only its outputs are wanted, its session is reused."""
        reference = Reference(self._source, self.cpu, parts, compares_boundaries=compares_boundaries)
        if compares_boundaries:
            return reference
        if self._outputs_reference is None or self._outputs_reference.rounded != reference.rounded:
            self._outputs_reference, self._source_outputs = reference, ResultCache()
        return self._outputs_reference

    def _runtimes(self, parts: Sequence[Part], is_optimized: bool, seed: int | None) -> dict[str, Runtime]:
        """Return each device's runtime: its compiler's, or else the CPU's, which a `seed` perturbs."""
        cpu = self.cpu
        if seed is not None:
            boundaries = {name for part in parts for name in part.inputs}
            cpu = cpu._replace(backend=PerturbedBackend(cpu.backend, seed, boundaries))
        runtimes = {part.device: cpu for part in parts}
        for device, compiler in self.compilers.items():
            backend, name = compiler.backend(is_optimized), f"{device} {is_optimized}"
            runtimes[device] = Runtime(compiler.choice, CachingBackend(backend, name, self._results))
        return runtimes
