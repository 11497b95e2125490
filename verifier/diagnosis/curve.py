"""The outputs' error when the costliest layers are the source's again, for several numbers of them."""

from __future__ import annotations

from partitioner.common.errors import LoadError, RunError
from partitioner.common.progress import tracked
from partitioner.layers.pairing import Layer, Pairing
from partitioner.metrics.power import UNLIKE, power_of
from partitioner.metrics.precision import dtype_of
from partitioner.model.tensors import Values
from verifier.diagnosis.survey import Survey
from verifier.diagnosis.walking import LayerWalk, Sides
from verifier.diagnosis.weighing import ByOutput, measured_outputs
from verifier.running.job import Job
from verifier.running.samples import Sampler
from verifier.running.tasks import Task

_COUNTS = (0, 1, 2, 3, 5, 10, 20, 50, 100, 200, 500, 1000)


def counts_to_try(costly: int) -> list[int]:
    return [count for count in _COUNTS if count < costly]


def restore(
    found: Survey, ranked: list[str], task: Task, job: Job, sampler: Sampler
) -> list[ByOutput] | None:
    """Run a mixed model for each count, all in step. Return None if the layers do not add up to the model."""
    sample = sampler.sample(task)
    walk, rank = LayerWalk(Sides(job, sample.baseline), sample), {name: at for at, name in enumerate(ranked)}
    start = sample.feeds | {name: sample.ref[name] for name in job.borrowed}
    mixes: dict[int, Values] = {count: dict(start) for count in counts_to_try(len(ranked))}
    outputs = measured_outputs(job, sample.ref)
    unmade = {name for name in outputs if name in job.source.producer}
    clean = {name: power_of(sample.ref[name], sample.ref[name]) for name in outputs}
    powers = {count: dict(clean) for count in mixes}
    for part in job.parts:
        layers = walk.layers(part, job.choice(part), plan=found.plans[part.file])
        for layer in tracked(layers, f"Restoring layers in {part.file}", len(found.plans[part.file])):
            read = {name for at in layer.ours for name in part.graph.reads[at] if name in part.inputs}
            if not read <= layer.reads.keys():
                return None  # it starts from a boundary for which the source has no value
            unmade.discard(layer.tensor)
            spent = found.spent_after(layer)
            for count, values in list(mixes.items()):
                try:
                    is_restored = rank.get(layer.tensor, count) < count or layer.failure is not None
                    values |= _run(walk.pairing, layer, values, is_restored)
                except KeyError:
                    return None
                except (LoadError, RunError):
                    del mixes[count]
                    powers[count] = dict.fromkeys(outputs, UNLIKE)
                    continue
                if layer.tensor in clean:
                    powers[count][layer.tensor] = power_of(values[layer.tensor], layer.ref)
                for name in spent:
                    values.pop(name, None)
    return None if unmade else list(powers.values())


def _run(pairing: Pairing, layer: Layer, values: Values, is_restored: bool) -> Values:
    trace = pairing.source
    if is_restored:
        feeds = {name: values[name] for name in layer.starts}
        return trace.stretches.runner(layer.theirs, feeds, [layer.tensor]).run(feeds, trace.seed)
    feeds, name = pairing.feeds(list(layer.reads), values), layer.end.last
    made = pairing.part.runner(layer.ours, feeds, [layer.end.made, name, *layer.shared]).run(
        feeds, trace.seed
    )
    shared = {tensor: made[own] for own, tensor in layer.shared.items()}
    return shared | {layer.tensor: pairing.real(name, made[name], dtype_of(layer.ref))}
