"""Measure what each layer of a chain costs the outputs, and what restoring the costliest would gain.

To restore a layer is to run the source's nodes in its place.
"""

from __future__ import annotations

import math
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import NamedTuple

import numpy as np

from onnx_seam.chain.parts import Part
from onnx_seam.chain.subgraphs import CACHE_BYTES, ActivationCache
from onnx_seam.compare.numerics import INCOMPARABLE, Power, power_of
from onnx_seam.compare.runs import Reference, Sample
from onnx_seam.compare.tasks.base import ModelTask, Score
from onnx_seam.compare.thresholds import ALWAYS_FILLER
from onnx_seam.graph.qdq import integer_product
from onnx_seam.graph.tensors import Value, Values, bytes_of, dtype_of, is_float
from onnx_seam.sensitivity.effects import UNREADABLE, OutputScorer
from onnx_seam.sensitivity.layer_runner import LayeredChain, LayerPlan, LayerRunner
from onnx_seam.sensitivity.layers import Layer
from onnx_seam.sensitivity.pairing import Pairing
from onnx_seam.util.errors import LoadError, RunError
from onnx_seam.util.progress import with_progress
from onnx_seam.util.threads import in_threads

SMALL_SAMPLE_BYTES = 1 << 21  # of inputs whose tensors may be held several times over


class OutputErrors(NamedTuple):
    """The error in the model's outputs, over some samples."""

    powers: dict[str, Power]  # by the name of each output that no task reads
    scores: list[Score]  # on each task

    def plus(self, other: OutputErrors) -> OutputErrors:
        names = self.powers | other.powers
        powers = {
            name: self.powers.get(name, Power()).plus(other.powers.get(name, Power())) for name in names
        }
        return OutputErrors(powers, [a.plus(b) for a, b in zip(self.scores, other.scores, strict=True)])

    @property
    def db(self) -> float:
        """The SQNR of the worst task; or, if there is none, of the worst output."""
        return min(
            [each.db for each in self.scores] or [each.db for each in self.powers.values()], default=math.inf
        )

    def agreement(self, tasks: Sequence[ModelTask]) -> float | None:
        """Return the lowest agreement on any task."""
        values = (task.agreement(score.counts) for task, score in zip(tasks, self.scores, strict=True))
        return min((value for value in values if value is not None), default=None)

    def unmeasurable(self) -> OutputErrors:
        return OutputErrors(dict.fromkeys(self.powers, INCOMPARABLE), [UNREADABLE] * len(self.scores))


@dataclass(kw_only=True)
class LayerCost:
    """One layer's errors and range of values, summed over some samples. It holds no tensors."""

    part: str
    tensor: str
    main_node: int
    source_nodes: list[int]
    depth: int  # its place in run order
    is_float: bool
    is_quantized: bool
    is_dynamic: bool  # its inputs are quantised as it runs
    own_error: Power  # on the source's inputs
    accumulated_error: Power | None  # in the chain; None if that does not run so far
    effects: OutputErrors  # if this layer alone were the part's
    failure: str | None  # why it would not run alone
    fell_back: bool  # alone, its provider left it to the CPU
    low: float = math.inf  # the range of the source's values
    high: float = -math.inf
    clipped_shares: list[float] = field(default_factory=list)  # one for each sample

    def add(self, other: LayerCost) -> None:
        """Add the same layer's figures on other samples."""
        self.own_error = self.own_error.plus(other.own_error)
        self.effects = self.effects.plus(other.effects)
        first, second = self.accumulated_error, other.accumulated_error
        self.accumulated_error = None if first is None or second is None else first.plus(second)
        self.low, self.high = min(self.low, other.low), max(self.high, other.high)
        self.clipped_shares += other.clipped_shares
        self.failure, self.fell_back = self.failure or other.failure, self.fell_back or other.fell_back


def measure_layers(
    chain: LayeredChain, plan: LayerPlan, samples: Sequence[Sample], depths: Container[int]
) -> list[LayerCost]:
    """Measure the layers at these depths. All the samples take each layer in turn, to share its sessions."""
    runners = [LayerRunner(chain, sample, CACHE_BYTES // len(samples)) for sample in samples]
    # Each sample's outputs are signal, also for a layer that is exact on that sample.
    scorers = [
        OutputScorer(runner.source, sample.feeds, chain.tasks)
        for runner, sample in zip(runners, samples, strict=True)
    ]
    signals = [_without_error(chain.reference, *each) for each in zip(samples, scorers, strict=True)]
    in_step = zip(*(runner.planned_layers(plan) for runner in runners), strict=True)
    measured = (
        (_measure_layer(runner, part, layer, depth, signal), layer, scorer)
        for depth, step in enumerate(with_progress(in_step, "Measuring the layers", plan.size))
        if depth in depths
        for runner, (part, layer), scorer, signal in zip(runners, step, scorers, signals, strict=True)
    )
    # The effects take longest, and need only the source. Layers that wait for a thread hold their tensors.
    is_small = bytes_of(samples[0].feeds.values()) <= SMALL_SAMPLE_BYTES
    threads = chain.reference.subgraphs.concurrent_runs if is_small else 1
    return merged_by_layer(in_threads(lambda each: _with_effects(*each), measured, threads))


def merged_by_layer(costs: Iterable[LayerCost]) -> list[LayerCost]:
    """Add up each layer's figures on several samples."""
    by_depth: dict[int, LayerCost] = {}
    for cost in costs:
        if by_depth.setdefault(cost.depth, cost) is not cost:
            by_depth[cost.depth].add(cost)
    return list(by_depth.values())


def _measure_layer(
    runner: LayerRunner, part: Part, layer: Layer, depth: int, signal: OutputErrors
) -> LayerCost:
    """Measure one layer on one sample, but for its effect on the outputs, which have this `signal`."""
    ref = runner.source[layer.tensor]
    cost = LayerCost(
        part=part.file,
        tensor=layer.tensor,
        main_node=layer.main_node,
        source_nodes=layer.source_nodes,
        depth=depth,
        is_float=is_float(dtype_of(ref)),
        is_quantized=layer.is_quantized,
        is_dynamic=integer_product(part.graph, layer.part_nodes) is not None,
        own_error=layer.own_error,
        accumulated_error=runner.accumulated_error(layer),
        effects=signal,
        failure=layer.failure,
        fell_back=layer.fell_back,
    )
    if cost.is_float and ref.dtype.kind != "c":
        values = ref[np.abs(ref.astype(np.float32, copy=False)) < ALWAYS_FILLER]  # without a mask's filler
        cost.low, cost.high = float(values.min(initial=np.inf)), float(values.max(initial=-np.inf))
        if (share := runner.pairing.clipped_share(layer)) is not None:
            cost.clipped_shares.append(share)
    return cost


def _with_effects(cost: LayerCost, layer: Layer, scorer: OutputScorer) -> LayerCost:
    """Add the layer's error to the signal in `cost.effects`. It runs in threads, so it may use no part."""
    if layer.own_error.noise and layer.failure is None:
        signal = cost.effects
        targets = [*signal.powers, *scorer.task_outputs]
        found = scorer.effects(layer.changed_values, targets, lambda _, got, ref: power_of(got, ref))
        cost.effects = (
            signal.unmeasurable() if found is None else OutputErrors(signal.powers | found[0], found[1])
        )
    return cost


def errors_with_layers_restored(
    chain: LayeredChain, plan: LayerPlan, samples: Sequence[Sample], ranked: list[str], counts: Sequence[int]
) -> list[OutputErrors] | None:
    """Return the outputs' errors with the first `count` of the `ranked` layers restored, for each count.

    All those mixed models take each layer in turn, on all the samples, to share its sessions.
    Return None if the layers do not add up to the model.
    """
    runner, rank = LayerRunner(chain, samples[0]), {name: at for at, name in enumerate(ranked)}
    sources = (ActivationCache(chain.reference.subgraphs, each.ref, each.seed) for each in samples)
    scorers = [OutputScorer(own, each.feeds, chain.tasks) for own, each in zip(sources, samples, strict=True)]
    by_count = [
        [_MixedRun(chain.reference, *each) for each in zip(samples, scorers, strict=True)] for _ in counts
    ]
    unmade = {name for name in by_count[0][0].outputs if name in chain.reference.graph.producer}
    for part in chain.candidate.parts:
        pairs = plan.pairs[part.file]
        layers = runner.layers(part, known_pairs=pairs)
        for layer in with_progress(layers, f"Restoring layers in {part.file}", len(pairs)):
            read = {name for at in layer.part_nodes for name in part.graph.reads[at] if name in part.inputs}
            if not read <= layer.part_inputs.keys():
                return None  # it starts from a boundary for which the source has no value
            unmade.discard(layer.tensor)
            dead = plan.dead_after(layer)
            for count, runs in zip(counts, by_count, strict=True):
                is_restored = rank.get(layer.tensor, count) < count or layer.failure is not None
                try:
                    for run in runs:
                        run.advance(runner.pairing, layer, dead, is_restored=is_restored)
                except KeyError:  # no layer makes one of its inputs
                    return None
    return (
        None if unmade else [reduce(OutputErrors.plus, (run.errors() for run in runs)) for runs in by_count]
    )


class _MixedRun:
    """One sample on its way through layers of which some are the parts', and some the source's."""

    def __init__(self, reference: Reference, sample: Sample, scorer: OutputScorer) -> None:
        self._sample, self._scorer = sample, scorer
        self._signal = _without_error(reference, sample, self._scorer)
        self.outputs = {*self._signal.powers, *self._scorer.task_outputs}
        self._values: Values | None = sample.feeds | {
            name: sample.ref[name] for name in reference.inner_inputs
        }
        self._powers, self._for_tasks = dict(self._signal.powers), dict[str, Value]()

    def advance(self, pairing: Pairing, layer: Layer, dead: list[str], *, is_restored: bool) -> None:
        """Run the next layer, unless an earlier one would not, and then drop the `dead` tensors."""
        if (values := self._values) is None:
            return
        try:
            values |= (_run_source_nodes if is_restored else _run_part_nodes)(
                pairing, layer, values, self._sample.seed
            )
        except (LoadError, RunError):
            self._values = None
            return
        if (tensor := layer.tensor) in self._powers:
            self._powers[tensor] = power_of(values[tensor], self._sample.ref[tensor])
        elif tensor in self.outputs:
            self._for_tasks[tensor] = values[tensor]
        for name in dead:
            values.pop(name, None)

    def errors(self) -> OutputErrors:
        if self._values is None:
            return self._signal.unmeasurable()
        return OutputErrors(self._powers, self._scorer.scores(self._for_tasks))


def _run_source_nodes(pairing: Pairing, layer: Layer, values: Values, seed: int) -> Values:
    feeds = {name: values[name] for name in layer.source_inputs}
    return pairing.source.subgraphs.run(layer.source_nodes, feeds, [layer.tensor], seed)


def _run_part_nodes(pairing: Pairing, layer: Layer, values: Values, seed: int) -> Values:
    """Run the part's side of a layer. `values` and the results have the source's names and encodings."""
    feeds, result = pairing.feeds(list(layer.part_inputs), values), layer.end.result
    outputs = [layer.end.op_output, result, *layer.shared_inputs]
    made = pairing.part.run(layer.part_nodes, feeds, outputs, seed)
    shared = {name: made[own] for own, name in layer.shared_inputs.items()}
    return shared | {layer.tensor: pairing.decoded(result, made[result], dtype_of(layer.source_value))}


def _without_error(reference: Reference, sample: Sample, scorer: OutputScorer) -> OutputErrors:
    """Return the signal of each output to measure. SQNR says little of labels, so floats are preferred."""
    ref, outputs = sample.ref, [] if scorer.tasks else reference.outputs
    measured = [name for name in outputs if is_float(dtype_of(ref[name]))] or outputs
    return OutputErrors({name: power_of(ref[name], ref[name]) for name in measured}, scorer.scores({}))
