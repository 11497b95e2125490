"""`--layers`: choose the samples, spread the measuring of layers over the workers, and make the table."""

from __future__ import annotations

import logging
import math
import random
from collections.abc import Iterator
from functools import partial, reduce

import numpy as np
from onnx import NodeProto

from onnx_seam.compare.numerics import is_identical
from onnx_seam.compare.runs import Sample
from onnx_seam.data.overrides import FixedValues
from onnx_seam.graph.index import Graph
from onnx_seam.graph.ops import CONVERTERS
from onnx_seam.graph.tensors import FLOAT16_MAX, bytes_of
from onnx_seam.sensitivity.layer_costs import (
    SMALL_SAMPLE_BYTES,
    LayerCost,
    OutputErrors,
    errors_with_layers_restored,
    measure_layers,
    merged_by_layer,
)
from onnx_seam.sensitivity.layer_runner import LayeredChain, LayerPlan, plan_layers
from verifier.executors.executor import Executor
from verifier.job.branches import deciding_values, sample_for, with_live_branches
from verifier.job.job import Job, layered_chain
from verifier.results import CurvePoint, LayerRow, Layers
from verifier.samples.sampler import Sampler
from verifier.samples.tasks import Task

logger = logging.getLogger(__name__)

_MAX_SAMPLES = 16
_SAMPLES_PER_BATCH = 4
_ENOUGH_TO_HOLD_OUT, _MAX_HELD_OUT, _GENERATED_FOR_CURVE = 6, 4, 2
_RESTORED_COUNTS = (0, 1, 2, 3, 5, 10, 20, 50, 100, 200, 500, 1000)


class SampleReservoir:
    """The samples to rank on, drawn evenly from all: a folder's first files are often of one kind."""

    def __init__(self) -> None:
        self.tasks: list[Task] = []
        self._seen, self._rng = 0, random.Random(0)

    def offer(self, task: Task) -> None:
        """Take the next sample, which once the reservoir is full may replace one at random."""
        self._seen += 1
        if len(self.tasks) == _MAX_SAMPLES:
            place = self._rng.randrange(self._seen)
            if place >= _MAX_SAMPLES:
                return
            del self.tasks[place]
        self.tasks.append(task)


def rank_layers(
    job: Job, sampler: Sampler, executor: Executor, tasks: list[Task], next_number: int
) -> Layers:
    """Rank the layers by their effect on the outputs, and measure the gain from restoring the costliest.

    `next_number` is that of the first sample which the run has not used.
    """
    ranking, held_out = _ranking_and_held_out(tasks, next_number)
    first = sampler.sample(ranking[0])
    if values := deciding_values(job, first):  # layers are paired inside the branches that it takes
        ranking, held_out = (
            [task for task in each if _takes_branches(job, sampler, task, values)]
            for each in (ranking, held_out)
        )
        held_out = held_out or ranking
    numbers = [[task.number for task in each] for each in (ranking, held_out)]
    job = with_live_branches(job, values)
    plan = plan_layers(layered_chain(job, first), sample_for(job, first))
    # Each of the curve's points holds its own tensors, so only small samples go together.
    together = max(SMALL_SAMPLE_BYTES // max(bytes_of(first.feeds.values()), 1), 1)
    del first
    logger.info("Measuring %d layers on samples %s", plan.size, numbers[0])
    costs = _layer_costs(plan, ranking, executor)
    rows = [_row(job, cost) for cost in costs if cost.is_float or cost.own_error.noise]
    rows.sort(key=lambda row: (row.effect_db is None, row.effect_db, row.own_sqnr_db, row.depth))
    rows += _unpaired_rows(job, {index for cost in costs for index in cost.source_nodes})
    costly = [row.tensor for row in Layers(rows, [], [], []).costly]
    logger.info("%d layers cost the outputs something; restoring them on samples %s", len(costly), numbers[1])
    batches = _in_batches(held_out, min(together, math.ceil(len(held_out) / executor.workers)))
    return Layers(rows, _restoration_curve(job, plan, costly, batches, executor), *numbers)


def _ranking_and_held_out(tasks: list[Task], next_number: int) -> tuple[list[Task], list[Task]]:
    """Choose the samples to rank on and, where possible, others for the curve, which those would flatter."""
    if tasks[0].feeds is None:
        return tasks, [tasks[0]._replace(number=next_number + at) for at in range(_GENERATED_FOR_CURVE)]
    if len(tasks) < _ENOUGH_TO_HOLD_OUT:
        return tasks, tasks
    count = min(_MAX_HELD_OUT, len(tasks) // 3)
    places = [len(tasks) * (at + 1) // count - 1 for at in range(count)]
    return [task for at, task in enumerate(tasks) if at not in places], [tasks[at] for at in places]


def _takes_branches(job: Job, sampler: Sampler, task: Task, values: FixedValues) -> bool:
    return is_identical(deciding_values(job, sampler.sample(task)), values)


def _samples_inside(job: Job, sampler: Sampler, tasks: list[Task]) -> tuple[LayeredChain, list[Sample]]:
    """Return the tasks' samples, and the chain with the Ifs that they all decide alike opened up."""
    samples = [sampler.sample(task) for task in tasks]
    job = with_live_branches(job, deciding_values(job, samples[0]))
    return layered_chain(job, samples[0]), [sample_for(job, sample) for sample in samples]


def _in_batches(tasks: list[Task], size: int) -> list[list[Task]]:
    return [tasks[at : at + size] for at in range(0, len(tasks), size)]


def _layer_costs(plan: LayerPlan, tasks: list[Task], executor: Executor) -> list[LayerCost]:
    """Measure every layer. The work is divided by samples, and by layers too if workers are left over."""
    batches = _in_batches(tasks, _SAMPLES_PER_BATCH)
    ways = math.ceil(executor.workers / len(batches))
    shares = [range(way, plan.size, ways) for way in range(ways)]
    works = [partial(_measure_in_worker, plan, batch, depths) for batch in batches for depths in shares]
    return merged_by_layer(cost for costs in executor.map(works) for cost in costs)


def _measure_in_worker(
    plan: LayerPlan, tasks: list[Task], depths: range, job: Job, sampler: Sampler
) -> list[LayerCost]:
    chain, samples = _samples_inside(job, sampler, tasks)
    return measure_layers(chain, plan, samples, depths)


def _restoration_curve(
    job: Job, plan: LayerPlan, ranked: list[str], batches: list[list[Task]], executor: Executor
) -> list[CurvePoint]:
    """Measure the outputs with more and more layers restored. It is empty if any sample cannot be run so."""
    works = [partial(_restore_in_worker, plan, ranked, batch) for batch in batches]
    results = list(executor.map(works)) if ranked else []
    measured = [errors for errors in results if errors is not None]
    if not measured or len(measured) < len(results):
        return []
    totals = (reduce(OutputErrors.plus, errors) for errors in zip(*measured, strict=True))
    return [
        CurvePoint(count, total.db, total.agreement(job.setup.tolerances.tasks))
        for count, total in zip(_counts_to_restore(ranked), totals, strict=True)
    ]


def _restore_in_worker(
    plan: LayerPlan, ranked: list[str], tasks: list[Task], job: Job, sampler: Sampler
) -> list[OutputErrors] | None:
    chain, samples = _samples_inside(job, sampler, tasks)
    return errors_with_layers_restored(chain, plan, samples, ranked, _counts_to_restore(ranked))


def _counts_to_restore(ranked: list[str]) -> list[int]:
    return [count for count in _RESTORED_COUNTS if count < len(ranked)]


def _row(job: Job, cost: LayerCost) -> LayerRow:
    """Return a measured layer's row of the table."""
    source = job.source
    node = source.nodes[cost.main_node]
    has_range, peak = cost.low <= cost.high, max(-cost.low, cost.high)
    headroom = FLOAT16_MAX / peak if peak else math.inf
    others = (at for at in cost.source_nodes if at != cost.main_node and at not in source.constant)
    return LayerRow(
        cost.part,
        _node_name(source, cost.main_node),
        node.op_type,
        cost.tensor,
        sqnr_db=None if cost.accumulated_error is None else cost.accumulated_error.db,
        own_sqnr_db=None if cost.failure else cost.own_error.db,
        effect_db=None if cost.failure else cost.effects.db,
        agreement=None if cost.failure else cost.effects.agreement(job.setup.tolerances.tasks),
        min=cost.low if has_range else None,
        max=cost.high if has_range else None,
        float16_headroom=headroom if has_range else None,
        clipped_share=float(np.mean(cost.clipped_shares)) if cost.clipped_shares else None,
        depth=cost.depth,
        includes=" ".join(_node_name(source, at) for at in others),
        note="; ".join(_notes(node, cost)),
    )


def _notes(node: NodeProto, cost: LayerCost) -> Iterator[str]:
    """Say why a figure is missing or misleading, and whether the quantiser knows the node by this name."""
    if cost.failure:
        yield f"it will not run alone: {cost.failure}"
    elif cost.fell_back:
        yield "alone, it fell back to the CPU"
    if cost.accumulated_error is None and not cost.failure:
        yield "the chain does not run this far, so it has no accumulated figure"
    if cost.is_quantized and not node.name:
        yield "nodes_to_exclude needs a node's name, and the source gives none, so this is the output's"
    elif cost.is_dynamic and node.op_type == "Gemm":
        yield "quantize_dynamic renames a Gemm, so in nodes_to_exclude add _MatMul to its name"


def _unpaired_rows(job: Job, covered: set[int]) -> Iterator[LayerRow]:
    """Yield a row without figures for each node of the source that is in no layer."""
    source = job.source
    for index in source.ancestors(job.outputs, job.reference.inner_inputs):
        node = source.nodes[index]
        if index not in covered and index not in source.constant and node.op_type not in CONVERTERS:
            note = "nothing in the parts could be paired with it"
            yield LayerRow("", _node_name(source, index), node.op_type, source.writes[index][0], note=note)


def _node_name(source: Graph, index: int) -> str:
    """Return a node's name, or else its output's. A profile's `pin` takes either."""
    return source.nodes[index].name or source.writes[index][0]
