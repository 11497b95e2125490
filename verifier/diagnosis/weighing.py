"""Measure each layer: its own error, the error that has built up to it, and its effect on the outputs."""

from __future__ import annotations

import contextlib
import math
from dataclasses import dataclass, field

import numpy as np

from partitioner.common.errors import LoadError, RunError
from partitioner.common.progress import tracked
from partitioner.layers.effects import with_replaced
from partitioner.layers.ends import integer_product
from partitioner.layers.pairing import Layer, Pairing
from partitioner.layers.stretches import KEPT_BYTES
from partitioner.metrics.forms import quantisation_of
from partitioner.metrics.magnitude import ALWAYS_FILLER
from partitioner.metrics.power import UNLIKE, Power, power_of
from partitioner.metrics.precision import dtype_of
from partitioner.model.tensors import Values, is_float
from verifier.diagnosis.survey import Survey, planned_layers
from verifier.diagnosis.walking import LayerWalk, Sides
from verifier.running.job import Job
from verifier.running.samples import Sampler
from verifier.running.tasks import Task

ByOutput = dict[str, Power]


@dataclass
class Weighed:
    """One layer's sums over some samples."""

    part: str
    tensor: str
    node: int
    nodes: list[int]  # of the source
    depth: int
    is_float: bool
    own: Power = field(default_factory=Power)
    accumulated: Power | None = field(default_factory=Power)
    effects: ByOutput = field(default_factory=dict)
    low: float = math.inf
    high: float = -math.inf
    clipped: list[float] = field(default_factory=list)  # a share for each sample
    failure: str | None = None
    fell_back: bool = False
    is_quantised: bool = False
    is_dynamic: bool = False  # its inputs are quantised as it runs

    def add(self, other: Weighed) -> None:
        self.own, self.effects = self.own.plus(other.own), added(self.effects, other.effects)
        ours, theirs = self.accumulated, other.accumulated
        self.accumulated = None if ours is None or theirs is None else ours.plus(theirs)
        self.low, self.high = min(self.low, other.low), max(self.high, other.high)
        self.clipped += other.clipped
        self.failure, self.fell_back = self.failure or other.failure, self.fell_back or other.fell_back


def added(first: ByOutput, second: ByOutput) -> ByOutput:
    return {name: first.get(name, Power()).plus(second.get(name, Power())) for name in first | second}


def least_db(powers: ByOutput) -> float:
    return min((power.db for power in powers.values()), default=math.inf)


def measured_outputs(job: Job, ref: Values) -> list[str]:
    """SQNR says little of labels, so they count only where there is nothing else."""
    return [name for name in job.outputs if is_float(dtype_of(ref[name]))] or job.outputs


def weigh(found: Survey, tasks: list[Task], share: range, job: Job, sampler: Sampler) -> list[Weighed]:
    """Measure the layers whose depth is in `share`. The samples go along together, to share sessions."""
    samples = [sampler.sample(task) for task in tasks]
    sides, outputs = Sides(job, samples[0].baseline), measured_outputs(job, samples[0].ref)
    walks = [LayerWalk(sides, sample, KEPT_BYTES // len(samples)) for sample in samples]
    # Each sample's outputs are signal, also for a layer that is exact on that sample.
    clean = [{name: power_of(s.ref[name], s.ref[name]) for name in outputs} for s in samples]
    together = zip(*(planned_layers(job, walk, found) for walk in walks), strict=True)
    results = []
    for depth, step in enumerate(tracked(together, "Measuring the layers", found.size)):
        if depth in share:
            first, *others = (
                _weighed(walk, file, layer, depth, signal)
                for walk, (file, layer), signal in zip(walks, step, clean, strict=True)
            )
            for other in others:
                first.add(other)
            results.append(first)
    return results


def _weighed(walk: LayerWalk, file: str, layer: Layer, depth: int, clean: ByOutput) -> Weighed:
    ref = layer.ref
    found = Weighed(file, layer.tensor, layer.node, layer.theirs, depth, is_float(dtype_of(ref)), layer.own)
    found.failure, found.fell_back, found.accumulated = layer.failure, layer.fell_back, None
    found.is_quantised = layer.is_quantised
    found.is_dynamic = integer_product(walk.pairing.part.graph, layer.ours) is not None
    with contextlib.suppress(LoadError, RunError, KeyError):
        found.accumulated = walk.accumulated(layer)
    if found.is_float and ref.dtype.kind != "c":
        values = ref[np.abs(ref.astype(np.float32, copy=False)) < ALWAYS_FILLER]  # without a mask's filler
        found.low, found.high = float(values.min(initial=np.inf)), float(values.max(initial=-np.inf))
        found.clipped = [share] if (share := clipped_share(walk.pairing, layer)) is not None else []
    found.effects = dict(clean)
    if layer.own.noise and layer.failure is None:
        try:
            got, expected = with_replaced(walk.source, layer.results, clean)
            found.effects |= {name: power_of(got[name], expected[name]) for name in got}
        except (LoadError, RunError):  # the rest of the source cannot take what this layer gives
            found.effects = dict.fromkeys(clean, UNLIKE)
    return found


def clipped_share(pairing: Pairing, layer: Layer) -> float | None:
    """Return the largest share of the source's values that a quantiser with a fixed range would clip."""
    part, shares = pairing.part, []
    graph, known = part.graph, layer.reads | {layer.end.made: layer.tensor}
    for index in layer.ours:
        node = graph.nodes[index]
        stands_for = node.input[0] if node.op_type == "QuantizeLinear" else node.output[0]
        dtype = (
            part.types[node.output[0]].dtype if node.op_type.startswith(("Quant", "QLinear", "QGemm")) else 0
        )
        quantisation = quantisation_of(graph, node.output[0], dtype, lambda _: None)
        if quantisation is not None and stands_for in known:
            shares.append(quantisation.clipped_share(pairing.source[known[stands_for]], dtype))
    return max(shares, default=None)
