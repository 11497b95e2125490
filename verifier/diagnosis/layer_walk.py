"""Set up the layers of a job's parts for one sample."""

from __future__ import annotations

import contextlib
from collections.abc import Container, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from onnx_seam.backends.base import BackendChoice
from onnx_seam.chain.parts import Finding, Part
from onnx_seam.chain.subgraphs import KEPT_BYTES, ActivationCache, SubgraphRunner
from onnx_seam.compare.boundaries import BoundaryEncodings
from onnx_seam.compare.numerics import Power, power_of
from onnx_seam.compare.runs import Sample
from onnx_seam.graph.encoding import Permutation, order_on_entering, order_on_leaving
from onnx_seam.graph.qdq import quantized_ops
from onnx_seam.graph.quantization import QuantParams
from onnx_seam.graph.tensors import Values, cast_feeds, dtype_of
from onnx_seam.sensitivity.compensated_errors import CompensatedErrors
from onnx_seam.sensitivity.pairing import Layer, Pairing
from onnx_seam.util.errors import LoadError, RunError
from onnx_seam.util.progress import with_progress
from verifier.job.job import Job
from verifier.samples.sampler import error_free_steps
from verifier.verdict.structure import Change


def changed_names(part: Part, changes: list[Finding]) -> Container[str] | None:
    """Return the part's tensors and weights that differ, or None if any of its nodes may."""
    own = [change for change in changes if change.part == part.file]
    if any(change.reason.kind in (Change.OPSET, Change.FUNCTION, Change.BOUNDARY) for change in own):
        return None
    return {change.tensor for change in own}


class Sides:
    """The source and the parts, ready to be run in stretches. Walks of several samples can share one."""

    def __init__(self, job: Job, baseline: BackendChoice) -> None:
        self.job, self.baseline = job, baseline
        self.source = SubgraphRunner(job.source, job.backends[baseline], baseline, baseline)
        self.quantized = quantized_ops(part.graph for part in job.parts)
        self._latest: tuple[str, BackendChoice, SubgraphRunner] | None = None

    def part(self, part: Part, choice: BackendChoice) -> SubgraphRunner:
        if self._latest is None or self._latest[:2] != (part.file, choice):
            subgraphs = SubgraphRunner(
                part.graph, self.job.backends[choice], choice, self.baseline, tests_a_part=True
            )
            self._latest = part.file, choice, subgraphs
        return self._latest[2]


class LayerWalk:
    """Walk parts in run order. A tensor that the source lacks needs its maker to be walked first."""

    def __init__(self, sides: Sides, sample: Sample, most_bytes: int = KEPT_BYTES) -> None:
        job = self._job = sides.job
        self._sides, self._ref, self._most_bytes = sides, sample.ref, most_bytes
        self.source = ActivationCache(sides.source, sample.ref, sample.seed, most_bytes)
        self._crossings = BoundaryEncodings(job.source, job.parts, sample.fetch)
        self._ideal = {part.file: ends for part, *ends in error_free_steps(job, sample, self._crossings)}
        self._hidden: Values = {}  # boundary tensors that the source lacks by name
        self._pairs: dict[str, str] = {}
        self._scales: dict[str, QuantParams] = {}
        self._flowing: Values = {}  # what the parts so far really gave out, where that was asked for
        self.compensated = CompensatedErrors(job.source, lambda layer: self.accumulated(layer).db)
        self.pairing: Pairing
        self._chain: ActivationCache

    def layers(
        self,
        part: Part,
        choice: BackendChoice,
        changed: Container[str] | None = None,
        plan: Mapping[str, str] | None = None,
    ) -> Iterator[Layer]:
        specs, subgraphs = part.inputs | part.defaults, self._sides.part(part, choice)
        inputs = cast_feeds(self._hidden | self._ideal[part.file][0], specs)
        orders, rewritten = self._orders(part), self._job.setup.rewritten
        self.pairing = pairing = Pairing(
            self.source,
            subgraphs,
            inputs,
            self._pairs,
            orders,
            rewritten,
            self._sides.quantized,
            self._scales,
        )
        fed = cast_feeds(self._crossings.converted_inputs(part, self._flowing), specs)
        self._chain = ActivationCache(subgraphs, inputs | fed, self.source.seed, self._most_bytes)
        yield from pairing.layers(changed, plan)
        for name in [name for name in part.outputs if not self._job.source.has_tensor(name)]:
            with contextlib.suppress(LoadError, RunError, KeyError):
                if handed := pairing.handed_on(name):
                    self._pairs[name], self._hidden[name] = handed
                    scale = pairing.quantization(name, part.outputs[name].dtype)
                    self._scales.update({name: scale} if scale and scale.axis is None else {})
                else:
                    self._hidden[name] = pairing.from_clean_values(name)

    def carry_on(self, part: Part) -> None:
        """Let the next parts inherit the error of the one that was just walked."""
        with contextlib.suppress(LoadError, RunError, KeyError):
            self._flowing |= self._chain.get(part.outputs)

    def _orders(self, part: Part) -> dict[str, Permutation]:
        """Return the order of the axes in each input and output that has another than the source's."""
        orders = {}
        for values, find in zip(self._ideal[part.file], (order_on_entering, order_on_leaving), strict=True):
            for name, value in values.items():
                order, ref = find(part.graph, name), self._ref[name]
                is_moved = order is not None and value is not ref and order != find(self._job.source, name)
                if (
                    is_moved
                    and order
                    and len(order) == np.ndim(ref)
                    and np.shape(value) == tuple(np.shape(ref)[axis] for axis in order)
                ):
                    orders[name] = order
        return orders

    def accumulated(self, layer: Layer) -> Power:
        """Return the error in a layer of the part in hand, when the layers before it are the part's too."""
        value = self._chain[layer.end.last]
        return power_of(self.pairing.real(layer.end.last, value, dtype_of(layer.ref)), layer.ref)


class Survey(NamedTuple):
    plans: dict[str, dict[str, str]]  # by part: the source's name for each tensor that ends a layer
    last_readers: dict[str, str]  # for a tensor of the source, the last layer that starts from it

    @property
    def size(self) -> int:
        return sum(map(len, self.plans.values()))

    def spent_after(self, layer: Layer) -> list[str]:
        """Return the tensors that a layer reads or makes, and that no later one reads."""
        names = (*_read_by(layer), layer.tensor)
        return [name for name in names if self.last_readers.get(name, layer.tensor) == layer.tensor]


def survey(job: Job, sample: Sample) -> Survey:
    walk = LayerWalk(Sides(job, sample.baseline), sample)
    plans: dict[str, dict[str, str]] = {}
    last_readers: dict[str, str] = {}
    for part in job.parts:
        plans[part.file] = {}
        for layer in with_progress(
            walk.layers(part, job.choice(part)), f"Pairing the layers of {part.file}", 0
        ):
            plans[part.file][layer.end.made] = layer.tensor
            last_readers.update(dict.fromkeys(_read_by(layer), layer.tensor))
            walk.compensated.hear_if_far_off(layer)
    if misnamed := walk.compensated.misnamed:
        plans = {
            file: {own: n for own, n in plan.items() if n not in misnamed} for file, plan in plans.items()
        }
        # Layers that have been merged start further back.
        merged = planned_layers(job, LayerWalk(Sides(job, sample.baseline), sample), Survey(plans, {}))
        last_readers = {name: layer.tensor for _, layer in merged for name in _read_by(layer)}
    return Survey(plans, last_readers)


def _read_by(layer: Layer) -> tuple[str, ...]:
    return *layer.starts, *layer.reads.values()


def planned_layers(job: Job, walk: LayerWalk, found: Survey) -> Iterator[tuple[str, Layer]]:
    """Yield each layer of the whole chain, with its part's file."""
    for part in job.parts:
        for layer in walk.layers(part, job.choice(part), plan=found.plans[part.file]):
            yield part.file, layer
        walk.carry_on(part)
