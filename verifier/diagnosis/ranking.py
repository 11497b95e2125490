"""`--layers`: rank the layers by what each costs the outputs."""

from __future__ import annotations

import math
import random
from collections.abc import Iterator
from functools import partial, reduce

import numpy as np
from onnx import NodeProto

from partitioner.model.graph import Graph
from partitioner.model.quantisation import CONVERTERS
from verifier.diagnosis.curve import counts_to_try, restore
from verifier.diagnosis.survey import Survey, survey
from verifier.diagnosis.weighing import Weighed, added, least_db, weigh
from verifier.results.layers import CurvePoint, LayerRow, Layers
from verifier.running.job import Job
from verifier.running.samples import Sampler
from verifier.running.spreading import Executor
from verifier.running.tasks import Task

_MOST_SAMPLES = 16
_TOGETHER = 4
_ENOUGH_TO_HOLD_OUT, _MOST_HELD_OUT, _GENERATED_FOR_CURVE = 6, 4, 2


class Shortlist:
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
    if each.is_quantised and not node.name:
        yield "nodes_to_exclude needs a node's name, and the source gives none, so this is the output's"
    elif each.is_dynamic and node.op_type == "Gemm":
        yield "quantize_dynamic renames a Gemm, so in nodes_to_exclude add _MatMul to its name"


def _unpaired(job: Job, covered: set[int]) -> Iterator[LayerRow]:
    source = job.source
    for index in source.ancestors(job.outputs, job.borrowed):
        node = source.nodes[index]
        if index not in covered and index not in source.constant and node.op_type not in CONVERTERS:
            note = "nothing in the parts could be paired with it"
            yield LayerRow("", _name(source, index), node.op_type, source.writes[index][0], note=note)
