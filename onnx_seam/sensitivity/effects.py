"""Measure what one wrong tensor does to others, when every node after it is the source's."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from itertools import groupby
from typing import TypeVar

from onnx_seam.chain.subgraphs import ActivationCache
from onnx_seam.compare.comparator import TensorComparator
from onnx_seam.compare.numerics import INCOMPARABLE
from onnx_seam.compare.tasks.base import ModelTask, Score
from onnx_seam.compare.tasks.scoring import real_values, task_scores
from onnx_seam.graph.tensors import Value, Values
from onnx_seam.util.errors import LoadError, RunError

T = TypeVar("T")
UNREADABLE = Score({}, INCOMPARABLE)
_BLOCKS, _LEAST_IN_BLOCK = 12, 16  # of a graph, and the nodes in each


def effect_on(
    source: ActivationCache,
    results: Values,
    targets: Collection[str],
    score: Callable[[str, Value, Value], T],
) -> dict[str, T] | None:
    """Score the effect of a layer's wrong `results` on each target that follows from them.

    `score` takes a target's name, its value with those results, and its value without them.
    Return None if the rest of the source cannot run on those results.
    """
    try:
        got, ref = _run_with_replaced(source, results, targets)
        return {name: score(name, got[name], ref[name]) for name in got}
    except (LoadError, RunError):
        return None


class OutputScorer:
    """Measures some of a sample's tensors once a layer has changed them. A task's outputs count as one."""

    def __init__(self, source: ActivationCache, inputs: Values, tasks: Sequence[ModelTask]) -> None:
        self.source, self.tasks = source, tasks
        self._comparator = TensorComparator.over(source)
        self.task_outputs = list(dict.fromkeys(name for task in tasks for name in task.outputs))
        self._inputs, self._ref = inputs, self._real(source.get(self.task_outputs))

    def effects(
        self, results: Values, targets: Collection[str], score: Callable[[str, Value, Value], T]
    ) -> tuple[dict[str, T], list[Score]] | None:
        """Return what `effect_on` does for the targets that no task reads, and each task's score."""
        wanted = [*targets, *(() if set(targets).isdisjoint(self.task_outputs) else self.task_outputs)]
        pairs = effect_on(self.source, results, dict.fromkeys(wanted), lambda _, got, ref: (got, ref))
        if pairs is None:
            return None
        others = {name: score(name, *pair) for name, pair in pairs.items() if name not in self.task_outputs}
        return others, self.scores({name: got for name, (got, _) in pairs.items()})

    def scores(self, changed: Values) -> list[Score]:
        """Return each task's score, with the source's values for the outputs that are not `changed`."""
        got = self._ref | self._real({name: changed[name] for name in self.task_outputs if name in changed})
        found = dict(task_scores(self.tasks, self._ref, got, self._inputs))
        scores = (found.get(number, UNREADABLE) for number in range(len(self.tasks)))
        return [each._replace(view=None) if math.isfinite(sum(each.power)) else UNREADABLE for each in scores]

    def _real(self, values: Values) -> Values:
        return {name: real_values(self._comparator, name, value) for name, value in values.items()}


def _run_with_replaced(
    source: ActivationCache, replaced: Values, targets: Collection[str]
) -> tuple[Values, Values]:
    """Return those targets that follow from the replaced tensors: with them, and with the source's own.

    Only the nodes after them are run.
    """
    subgraphs = source.subgraphs
    graph = subgraphs.graph
    first = min((index for name in replaced for index in graph.readers.get(name, ())), default=0)
    affected = graph.downstream_tensors(replaced, range(first, len(graph.nodes)))
    wanted = [name for name in targets if name in affected and name not in replaced]
    got = {name: replaced[name] for name in targets if name in replaced}
    ref = source.get([*got, *wanted])
    if wanted:
        nodes, read = subgraphs.nodes_making(wanted, _SubgraphInputs(source, affected, replaced))
        feeds = source.get(read)
        changed = [index for index in nodes if not affected.isdisjoint(graph.writes[index])]
        mixed = feeds | {name: value for name, value in replaced.items() if name in feeds}
        got |= _run_in_blocks(source, changed, mixed, wanted)
        if subgraphs.half_tensors:  # a subgraph rounds at every node, which the whole source does not
            ref |= _run_in_blocks(source, changed, feeds, wanted)
    return got, ref


def _run_in_blocks(source: ActivationCache, nodes: list[int], feeds: Values, wanted: list[str]) -> Values:
    """Run nodes in blocks that end at fixed places, so that all but the first have been loaded before."""
    subgraphs, values = source.subgraphs, dict(feeds)
    graph = subgraphs.graph
    size = max(len(graph.nodes) // _BLOCKS, _LEAST_IN_BLOCK)
    last_read = {name: index for index in nodes for name in graph.reads[index]}
    last_read |= dict.fromkeys(wanted, len(graph.nodes))
    for block in (list(each) for _, each in groupby(nodes, lambda index: index // size)):
        made = (name for index in block for name in graph.writes[index] if name not in feeds)
        outputs = [name for name in made if last_read.get(name, 0) > block[-1]]
        with_constants, read = subgraphs.nodes_making(outputs, values)
        values |= subgraphs.run(with_constants, {name: values[name] for name in read}, outputs, source.seed)
        values = {name: value for name, value in values.items() if last_read.get(name, math.inf) > block[-1]}
    return {name: values[name] for name in wanted}


class _SubgraphInputs:
    """Where the rerun may start: the replaced tensors, and all that they do not affect but constants."""

    def __init__(self, source: ActivationCache, affected: set[str], replaced: Values) -> None:
        self._source, self._affected, self._replaced = source, affected, replaced

    def __contains__(self, name: object) -> bool:
        graph = self._source.subgraphs.graph
        if name in self._affected or not isinstance(name, str):
            return name in self._replaced
        return name in self._source if name in graph.defaults else not graph.is_constant(name)
