"""Set up the layers of a job's parts for one sample."""

from __future__ import annotations

import contextlib
from collections.abc import Container, Iterator, Mapping

import numpy as np

from partitioner.common.errors import LoadError, RunError
from partitioner.layers.acquittal import Acquittals
from partitioner.layers.pairing import Layer, Pairing
from partitioner.layers.quantised import quantised_ops
from partitioner.layers.stretches import KEPT_BYTES, Stretches, Trace
from partitioner.metrics.forms import Order, order_on_entering, order_on_leaving
from partitioner.metrics.power import Power, power_of
from partitioner.metrics.precision import adapted_feeds, dtype_of
from partitioner.model.quantisation import Quantisation
from partitioner.model.tensors import Values
from partitioner.parts.findings import Finding
from partitioner.parts.part import Part
from partitioner.runtime.backend import BackendChoice
from verifier.judging.structure import Change
from verifier.running.crossings import Crossings
from verifier.running.ideal import ideal_steps
from verifier.running.job import Job
from verifier.running.samples import Sample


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
        self.source = Stretches(job.source, job.backends[baseline], baseline, baseline)
        self.quantised = quantised_ops(part.graph for part in job.parts)
        self._latest: tuple[str, BackendChoice, Stretches] | None = None

    def part(self, part: Part, choice: BackendChoice) -> Stretches:
        if self._latest is None or self._latest[:2] != (part.file, choice):
            stretches = Stretches(
                part.graph, self.job.backends[choice], choice, self.baseline, tests_a_part=True
            )
            self._latest = part.file, choice, stretches
        return self._latest[2]


class LayerWalk:
    """Walk parts in run order. A tensor that the source lacks needs its maker to be walked first."""

    def __init__(self, sides: Sides, sample: Sample, most_bytes: int = KEPT_BYTES) -> None:
        job = self._job = sides.job
        self._sides, self._ref, self._most_bytes = sides, sample.ref, most_bytes
        self.source = Trace(sides.source, sample.ref, sample.seed, most_bytes)
        self._crossings = Crossings(job.source, job.parts, sample.fetch, [])
        self._ideal = {part.file: ends for part, *ends in ideal_steps(job, sample, self._crossings)}
        self._hidden: Values = {}  # boundary tensors that the source lacks by name
        self._pairs: dict[str, str] = {}
        self._scales: dict[str, Quantisation] = {}
        self._flowing: Values = {}  # what the parts so far really gave out, where that was asked for
        self.acquittals = Acquittals(job.source, lambda layer: self.accumulated(layer).db)
        self.pairing: Pairing
        self._chain: Trace

    def layers(
        self,
        part: Part,
        choice: BackendChoice,
        changed: Container[str] | None = None,
        plan: Mapping[str, str] | None = None,
    ) -> Iterator[Layer]:
        specs, stretches = part.inputs | part.defaults, self._sides.part(part, choice)
        inputs = adapted_feeds(self._hidden | self._ideal[part.file][0], specs)
        orders, rewritten = self._orders(part), self._job.setup.rewritten
        self.pairing = pairing = Pairing(
            self.source,
            stretches,
            inputs,
            self._pairs,
            orders,
            rewritten,
            self._sides.quantised,
            self._scales,
        )
        fed = adapted_feeds(self._crossings.fitted(part, self._flowing), specs)
        self._chain = Trace(stretches, inputs | fed, self.source.seed, self._most_bytes)
        yield from pairing.layers(changed, plan)
        for name in [name for name in part.outputs if not self._job.source.has_tensor(name)]:
            with contextlib.suppress(LoadError, RunError, KeyError):
                if handed := pairing.handed_on(name):
                    self._pairs[name], self._hidden[name] = handed
                    scale = pairing.quantisation(name, part.outputs[name].dtype)
                    self._scales.update({name: scale} if scale and scale.axis is None else {})
                else:
                    self._hidden[name] = pairing.from_clean_values(name)

    def carry_on(self, part: Part) -> None:
        """Let the next parts inherit the error of the one that was just walked."""
        with contextlib.suppress(LoadError, RunError, KeyError):
            self._flowing |= self._chain.get(part.outputs)

    def _orders(self, part: Part) -> dict[str, Order]:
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
