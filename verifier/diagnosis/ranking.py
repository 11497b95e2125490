"""`--layers`: rank the layers by what each costs the outputs, and measure the gain from restoring them."""

from __future__ import annotations

import contextlib
import math
import random
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial, reduce

import numpy as np
from onnx import NodeProto

from onnx_seam.chain.subgraphs import KEPT_BYTES
from onnx_seam.compare.numerics import INCOMPARABLE, Power, power_of
from onnx_seam.compare.thresholds import ALWAYS_FILLER
from onnx_seam.graph.encoding import quant_params_of
from onnx_seam.graph.index import Graph
from onnx_seam.graph.ops import CONVERTERS
from onnx_seam.graph.tensors import Values, dtype_of, is_float
from onnx_seam.sensitivity.effects import effect_on
from onnx_seam.sensitivity.layer_ends import integer_product
from onnx_seam.sensitivity.pairing import Layer, Pairing
from onnx_seam.util.errors import LoadError, RunError
from onnx_seam.util.progress import with_progress
from verifier.diagnosis.layer_walk import LayerWalk, Sides, Survey, planned_layers, survey
from verifier.executors.spread import Executor
from verifier.job.job import Job
from verifier.results import CurvePoint, LayerRow, Layers
from verifier.samples.sampler import Sampler
from verifier.samples.tasks import Task

ByOutput = dict[str, Power]
_MOST_SAMPLES = 16
_TOGETHER = 4
_ENOUGH_TO_HOLD_OUT, _MOST_HELD_OUT, _GENERATED_FOR_CURVE = 6, 4, 2
_COUNTS = (0, 1, 2, 3, 5, 10, 20, 50, 100, 200, 500, 1000)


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
    is_quantized: bool = False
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
    for depth, step in enumerate(with_progress(together, "Measuring the layers", found.size)):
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
    found.is_quantized = layer.is_quantized
    found.is_dynamic = integer_product(walk.pairing.part.graph, layer.ours) is not None
    with contextlib.suppress(LoadError, RunError, KeyError):
        found.accumulated = walk.accumulated(layer)
    if found.is_float and ref.dtype.kind != "c":
        values = ref[np.abs(ref.astype(np.float32, copy=False)) < ALWAYS_FILLER]  # without a mask's filler
        found.low, found.high = float(values.min(initial=np.inf)), float(values.max(initial=-np.inf))
        found.clipped = [share] if (share := clipped_share(walk.pairing, layer)) is not None else []
    found.effects = dict(clean)
    if layer.own.noise and layer.failure is None:
        effects = effect_on(walk.source, layer.results, clean, lambda _, got, ref: power_of(got, ref))
        found.effects |= dict.fromkeys(clean, INCOMPARABLE) if effects is None else effects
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
        quantization = quant_params_of(graph, node.output[0], dtype, lambda _: None)
        if quantization is not None and stands_for in known:
            shares.append(quantization.clipped_share(pairing.source[known[stands_for]], dtype))
    return max(shares, default=None)


class SampleReservoir:
    """The samples to rank on, drawn evenly from all: a folder's first files are often of one kind."""

    def __init__(self) -> None:
        self.tasks: list[Task] = []
        self._seen, self._rng = 0, random.Random(0)

    def offer(self, task: Task) -> None:
        self._seen += 1
        if len(self.tasks) == _MOST_SAMPLES:
            place = self._rng.randrange(self._seen)
            if place >= _MOST_SAMPLES:
                return
            del self.tasks[place]
        self.tasks.append(task)


def rank_layers(
    job: Job, sampler: Sampler, executor: Executor, tasks: list[Task], next_number: int
) -> Layers:
    """`next_number` is that of the first sample which the run has not used."""
    ranking, held_out = _divided(tasks, next_number)
    found = survey(job, sampler.sample(ranking[0]))
    batches = [ranking[at : at + _TOGETHER] for at in range(0, len(ranking), _TOGETHER)]
    ways = math.ceil(executor.workers / len(batches))
    shares = [range(way, found.size, ways) for way in range(ways)]
    weighed: dict[int, Weighed] = {}
    for results in executor.each(
        [partial(weigh, found, batch, share) for batch in batches for share in shares]
    ):
        for each in results:
            if weighed.setdefault(each.depth, each) is not each:
                weighed[each.depth].add(each)
    rows = [_row(job.source, each) for each in weighed.values() if each.is_float or each.own.noise]
    rows.sort(key=lambda row: (row.effect_db is None, row.effect_db, row.own_sqnr_db, row.depth))
    rows += _unpaired(job, {index for each in weighed.values() for index in each.nodes})
    numbers = [[task.number for task in each] for each in (ranking, held_out)]
    costly = [row.tensor for row in Layers(rows, [], [], []).costly]
    return Layers(rows, _curve(found, costly, held_out, executor), *numbers)


def _divided(tasks: list[Task], next_number: int) -> tuple[list[Task], list[Task]]:
    """A curve on the ranking's own samples would flatter it, so it gets others where it can."""
    if tasks[0].feeds is None:
        return tasks, [tasks[0]._replace(number=next_number + at) for at in range(_GENERATED_FOR_CURVE)]
    if len(tasks) < _ENOUGH_TO_HOLD_OUT:
        return tasks, tasks
    count = min(_MOST_HELD_OUT, len(tasks) // 3)
    places = [len(tasks) * (at + 1) // count - 1 for at in range(count)]
    return [task for at, task in enumerate(tasks) if at not in places], [tasks[at] for at in places]


def _curve(found: Survey, ranked: list[str], tasks: list[Task], executor: Executor) -> list[CurvePoint]:
    results = list(executor.each([partial(restore, found, ranked, task) for task in tasks])) if ranked else []
    whole = [each for each in results if each is not None]
    if not whole or len(whole) < len(results):
        return []
    return [
        CurvePoint(count, least_db(reduce(added, (each[at] for each in whole))))
        for at, count in enumerate(counts_to_try(len(ranked)))
    ]


def _name(source: Graph, index: int) -> str:
    """A profile's `pin` takes either."""
    return source.nodes[index].name or source.writes[index][0]


def _row(source: Graph, each: Weighed) -> LayerRow:
    has_range, peak = each.low <= each.high, max(-each.low, each.high)
    others = (at for at in each.nodes if at != each.node and at not in source.constant)
    return LayerRow(
        each.part,
        _name(source, each.node),
        source.nodes[each.node].op_type,
        each.tensor,
        sqnr_db=None if each.accumulated is None else each.accumulated.db,
        own_sqnr_db=None if each.failure else each.own.db,
        effect_db=None if each.failure else least_db(each.effects),
        min=each.low if has_range else None,
        max=each.high if has_range else None,
        float16_headroom=(float(np.finfo(np.float16).max) / peak if peak else math.inf)
        if has_range
        else None,
        clipped_share=float(np.mean(each.clipped)) if each.clipped else None,
        depth=each.depth,
        includes=" ".join(_name(source, at) for at in others),
        note="; ".join(_notes(source.nodes[each.node], each)),
    )


def _notes(node: NodeProto, each: Weighed) -> Iterator[str]:
    if each.failure:
        yield f"it will not run alone: {each.failure}"
    elif each.fell_back:
        yield "alone, it fell back to the CPU"
    if each.is_quantized and not node.name:
        yield "nodes_to_exclude needs a node's name, and the source gives none, so this is the output's"
    elif each.is_dynamic and node.op_type == "Gemm":
        yield "quantize_dynamic renames a Gemm, so in nodes_to_exclude add _MatMul to its name"


def _unpaired(job: Job, covered: set[int]) -> Iterator[LayerRow]:
    source = job.source
    for index in source.ancestors(job.outputs, job.reference.inner_inputs):
        node = source.nodes[index]
        if index not in covered and index not in source.constant and node.op_type not in CONVERTERS:
            note = "nothing in the parts could be paired with it"
            yield LayerRow("", _name(source, index), node.op_type, source.writes[index][0], note=note)


def counts_to_try(costly: int) -> list[int]:
    return [count for count in _COUNTS if count < costly]


def restore(
    found: Survey, ranked: list[str], task: Task, job: Job, sampler: Sampler
) -> list[ByOutput] | None:
    """Run a mixed model for each count, all in step. Return None if the layers do not add up to the model."""
    sample = sampler.sample(task)
    walk, rank = LayerWalk(Sides(job, sample.baseline), sample), {name: at for at, name in enumerate(ranked)}
    start = sample.feeds | {name: sample.ref[name] for name in job.reference.inner_inputs}
    mixes: dict[int, Values] = {count: dict(start) for count in counts_to_try(len(ranked))}
    outputs = measured_outputs(job, sample.ref)
    unmade = {name for name in outputs if name in job.source.producer}
    clean = {name: power_of(sample.ref[name], sample.ref[name]) for name in outputs}
    powers = {count: dict(clean) for count in mixes}
    for part in job.parts:
        layers = walk.layers(part, job.choice(part), plan=found.plans[part.file])
        for layer in with_progress(layers, f"Restoring layers in {part.file}", len(found.plans[part.file])):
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
                    powers[count] = dict.fromkeys(outputs, INCOMPARABLE)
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
        return trace.subgraphs.runner(layer.theirs, feeds, [layer.tensor]).run(feeds, trace.seed)
    feeds, name = pairing.feeds(list(layer.reads), values), layer.end.last
    made = pairing.part.runner(layer.ours, feeds, [layer.end.made, name, *layer.shared]).run(
        feeds, trace.seed
    )
    shared = {tensor: made[own] for own, tensor in layer.shared.items()}
    return shared | {layer.tensor: pairing.real(name, made[name], dtype_of(layer.ref))}
