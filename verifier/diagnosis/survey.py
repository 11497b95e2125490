"""Settle, on one sample, which layers there are. Every later walk then keeps to the same pairs."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from partitioner.common.progress import tracked
from partitioner.layers.pairing import Layer
from verifier.diagnosis.walking import LayerWalk, Sides
from verifier.running.job import Job
from verifier.running.samples import Sample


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
        for layer in tracked(walk.layers(part, job.choice(part)), f"Pairing the layers of {part.file}", 0):
            plans[part.file][layer.end.made] = layer.tensor
            last_readers.update(dict.fromkeys(_read_by(layer), layer.tensor))
            walk.acquittals.hear_if_far_off(layer)
    if misnamed := walk.acquittals.misnamed:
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
