"""Find the nodes that cause a plan's error, and the cheapest of them to move.

`DeviceSensitivity` measures the outputs' error when only some nodes run on their device. `Ranking` uses it
to divide the parts into ever smaller segments, until it knows which to move.
"""

from __future__ import annotations

import itertools
import logging
import math
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from onnx_seam.backends.runner import Monitor, Runner
from onnx_seam.chain.subgraphs import ActivationCache, SubgraphRunner
from onnx_seam.compare.comparator import TensorComparator
from onnx_seam.compare.metrics import (
    MAX_ERROR_RATIO,
    TensorMetrics,
    agreement_ratio,
    error_ratio,
    noise_ratio,
    task_noise_ratio,
)
from onnx_seam.compare.numerics import is_identical, power_of
from onnx_seam.compare.tasks.base import ModelTask, Score
from onnx_seam.compare.thresholds import FUSION_ERROR_FACTOR, OWN_ROUNDING_FACTOR
from onnx_seam.compare.tolerances import Limits
from onnx_seam.graph.index import Graph
from onnx_seam.graph.tensors import FLOAT16_MAX, Value, Values
from onnx_seam.sensitivity.delta_debug import MAX_MINIMIZED, delta_debug
from onnx_seam.sensitivity.effects import OutputScorer
from onnx_seam.shapes.typed_graph import TypedGraph
from onnx_seam.util.errors import LoadError, RunError
from onnx_seam.util.messages import quoted
from onnx_seam.util.progress import step_counter
from partitioner.planning.accuracy.evaluator import PlanEvaluator
from partitioner.planning.compilers.query import DeviceSubgraphs, Pattern
from partitioner.planning.devices.profile import Rejection
from partitioner.planning.devices.support import OperatorSupport

logger = logging.getLogger(__name__)

# What accelerators commonly compute in, in place of these types.
_RANGES: dict[int, tuple[float, Rejection]] = {
    TensorProto.FLOAT: (FLOAT16_MAX, Rejection.FLOAT16_OVERFLOW),
    TensorProto.DOUBLE: (FLOAT16_MAX, Rejection.FLOAT16_OVERFLOW),
    TensorProto.INT64: (float(np.iinfo(np.int32).max), Rejection.INT32_OVERFLOW),
    TensorProto.UINT64: (float(np.iinfo(np.int32).max), Rejection.INT32_OVERFLOW),
}
_LARGEST_MONITORED_WEIGHT = 1 << 20
_WAYS = 4  # the pieces that a segment is divided into
_MAX_TRIALS = 500  # after that, segments are moved whole

NodeGroup = tuple[int, ...]  # nodes that move as one
MoveCost = Callable[[NodeGroup], float]  # infinite for a group that cannot move


class DeviceSensitivity:
    """Measures the outputs' error on one sample when only some nodes run on their device."""

    def __init__(
        self,
        typed: TypedGraph,
        support: OperatorSupport,
        evaluator: PlanEvaluator,
        *,
        number: int,
        limits: Mapping[str, Limits],
        is_optimized: bool,
    ) -> None:
        """`limits` are those of the outputs, and of any boundaries that are to count as outputs do."""
        self.number, self.is_optimized, self.trials = number, is_optimized, 0
        if number in evaluator.edge_cases:
            limits = {name: own.for_an_edge_case() for name, own in limits.items()}
        self.graph, self._support, self._limits = typed.graph, support, limits
        self._feeds, self._backend = evaluator.samples[number], evaluator.cpu.backend
        self._activations = ActivationCache(
            SubgraphRunner(typed.graph, self._backend, typed.choice, typed.choice), self._feeds, number
        )
        self._comparator = TensorComparator.over(self._activations)
        self._min_agreement = evaluator.min_agreement or 0
        self._scorer = OutputScorer(self._activations, self._feeds, evaluator.limited_tasks)
        self._device_subgraphs = {
            device: DeviceSubgraphs(support, device) for device in support.profile.compilers
        }
        self._error_ratios: dict[tuple[str, tuple[int, ...]], float] = {}

    def error_ratio(self, device: str, nodes: Iterable[int]) -> float:
        """Return the outputs' worst error ratio when only these nodes run on the device."""
        key = device, tuple(self._device_subgraphs[device].with_qdq_and_constants(nodes))
        if key not in self._error_ratios:
            self.trials += 1
            try:
                self._error_ratios[key] = self._measured(*key)
            except (LoadError, RunError):
                self._error_ratios[key] = 0  # they work only among others, and will be blamed with those
        return self._error_ratios[key]

    def _measured(self, device: str, nodes: tuple[int, ...]) -> float:
        """Run these nodes on the device, fed with the CPU's values, and return their error ratio."""
        subgraph = Graph(self._device_subgraphs[device].model(nodes))
        feeds = self._feeds | self._activations.get(subgraph.inputs)
        backend = self._support.profile.compilers[device].backend(self.is_optimized)
        return self._error_ratio_of(Runner(subgraph, backend).run(feeds, self.number), subgraph, feeds)

    def _error_ratio_of(self, made: Values, subgraph: Graph, feeds: Values) -> float:
        """Return the outputs' worst error ratio, given what a device has made of a subgraph."""
        return self._effect(
            made,
            error_ratio,
            lambda task, score: agreement_ratio(task.agreement(score.counts), score.db, self._min_agreement),
        )

    def _effect(
        self,
        made: Values,
        of_tensor: Callable[[TensorMetrics], float],
        of_task: Callable[[ModelTask, Score], float],
    ) -> float:
        """Carry a device's results on to the outputs on the CPU, and return the worst of their ratios."""
        reference = self._activations.get(made)
        changed = {name: value for name, value in made.items() if not is_identical(value, reference[name])}

        def ratio(name: str, got: Value, ref: Value) -> float:
            limits, is_output = self._limits[name], name in self.graph.outputs
            return of_tensor(self._comparator.measure(name, got, ref, limits, is_output=is_output))

        if (effects := self._scorer.effects(changed, self._limits, ratio)) is None:
            return MAX_ERROR_RATIO
        ratios, scores = effects
        return max([*ratios.values(), *map(of_task, self._scorer.tasks, scores)], default=0)

    def overflow_risks(self, nodes: Iterable[int]) -> dict[int, Rejection]:
        """Return the nodes whose values exceed float16 or int32, as one run on the CPU shows."""
        graph, types = self.graph, self._support.types
        watched = {
            index: [
                name
                for name in self._monitored_tensors(index)
                if types[name].inner is None and types[name].dtype in _RANGES
            ]
            for index in nodes
        }
        names = dict.fromkeys(name for listed in watched.values() for name in listed)
        monitors = {name: (Monitor(name, "ReduceMax"), Monitor(name, "ReduceMin")) for name in names}
        runner = Runner(
            graph, self._backend, monitors=[monitor for pair in monitors.values() for monitor in pair]
        )
        read = runner.run(self._feeds, self.number)
        found = {}
        for index, listed in watched.items():
            for name in listed:
                (most, reason), (high, low) = _RANGES[types[name].dtype], monitors[name]
                # To a Softmax, one hugely negative mask is as good as another.
                is_mask = graph.nodes[index].op_type == "Softmax"
                if read[high.name].item() > most or (-read[low.name].item() > most and not is_mask):
                    found[index] = reason
        return found

    def _monitored_tensors(self, index: int) -> list[str]:
        """Return the tensors that a node reads or makes, and whose range is worth monitoring."""
        graph = self.graph
        # A Slice's ends are often the largest integer, which every runtime takes to mean "all".
        read = graph.reads[index][:1] if graph.nodes[index].op_type == "Slice" else graph.reads[index]
        small = (
            name
            for name in read
            if name not in graph.weights or graph.weight_bytes(name) <= _LARGEST_MONITORED_WEIGHT
        )
        return [*small, *graph.writes[index]]


class AddedNoiseSensitivity(DeviceSensitivity):
    """For nodes with precisions, whose rounding the CPU has too: only the noise that a device adds counts."""

    allowed_noise = 1.0  # the noise ratio that counts as an error ratio of 1

    def _error_ratio_of(self, made: Values, subgraph: Graph, feeds: Values) -> float:
        on_cpu = Runner(subgraph, self._backend).run(feeds, self.number)
        # Two roundings' effects on a few decisions differ widely by chance. Their own errors do not.
        worse = {
            name: made[name]
            for name, ref in self._activations.get(made).items()
            if power_of(made[name], ref).noise > OWN_ROUNDING_FACTOR * power_of(on_cpu[name], ref).noise
        }
        if not worse:
            return 0
        noise = self._effect(
            worse, noise_ratio, lambda _, score: task_noise_ratio(score.db, self._min_agreement)
        )
        return noise / self.allowed_noise


class Segment(NamedTuple):
    """Neighbouring groups of nodes, and the error ratio when they alone are on the device."""

    device: str
    groups: tuple[NodeGroup, ...]
    error_ratio: float
    is_fusion_error: bool = False  # its one group errs only beside others, as in a faulty fusion


class FusionError(NamedTuple):
    """Nodes that are accurate on a device one by one, but not together."""

    device: str
    pattern: Pattern


class Ranking:
    """Divides what is on the devices into segments, each with the error ratio that it causes alone."""

    def __init__(
        self,
        sensitivity: DeviceSensitivity,
        parts: Sequence[tuple[str, Sequence[NodeGroup]]],
        move_cost: MoveCost,
        fusion_errors: list[FusionError],
    ) -> None:
        """`fusion_errors` are those found so far, on any sample. New ones are added to it."""
        self.sensitivity, self._move_cost, self._fusion_errors = sensitivity, move_cost, fusion_errors
        with step_counter("Measuring each part's error", len(parts)) as self._count:
            self._segments = [self._measured(device, groups) for device, groups in parts]
            for fusion_error in fusion_errors:
                self._single_out_repeats(fusion_error)

    @property
    def total(self) -> float:
        """The error ratio that its segments account for."""
        return sum(segment.error_ratio for segment in self._segments)

    def narrow_to(self, nodes: Container[int]) -> None:
        """Forget the groups that have left the devices."""
        kept = (
            each._replace(groups=tuple(s for s in each.groups if s[0] in nodes)) for each in self._segments
        )
        self._segments = [segment for segment in kept if segment.groups]

    def to_move(self, share: float) -> list[Segment]:
        """Return the segments that miss the limit alone, or the cheapest that leave `share` of the error."""
        with step_counter("Finding the nodes that cause the error") as self._count:
            while True:
                chosen = self._chosen(share)
                coarse = [segment for segment in chosen if len(segment.groups) > 1]
                if not coarse or self.sensitivity.trials >= _MAX_TRIALS:
                    return chosen
                for segment in sorted(
                    coarse, key=lambda each: -sum(filter(math.isfinite, map(self._move_cost, each.groups)))
                ):
                    if self.sensitivity.trials < _MAX_TRIALS and segment in self._segments:
                        self._divide(segment)

    def _chosen(self, share: float) -> list[Segment]:
        """Choose what to move from among the segments as they now are."""
        # Any one group of a segment may be what is at fault, so the segment costs as much as its cheapest.
        costs = {segment: min(map(self._move_cost, segment.groups)) for segment in self._segments}
        movable = [segment for segment, move_cost in costs.items() if move_cost < math.inf]
        if over_limit := [segment for segment in movable if segment.error_ratio > 1]:
            return over_limit
        error_ratios, excess = [segment.error_ratio for segment in movable], self.total * (1 - share)
        return [
            movable[at]
            for at in cheapest_cover(error_ratios, [costs[segment] for segment in movable], excess)
        ]

    def _divide(self, whole: Segment) -> None:
        """Replace a segment with its pieces. If its error is in none of them, look for a faulty fusion."""
        groups = whole.groups
        size = 1 if len(groups) <= 2 * _WAYS else math.ceil(len(groups) / _WAYS)
        pieces = [self._measured(whole.device, groups[at : at + size]) for at in range(0, len(groups), size)]
        self._segments.remove(whole)
        self._segments += pieces
        found = sum(piece.error_ratio for piece in pieces)
        if whole.error_ratio > 1 and found <= min(whole.error_ratio / FUSION_ERROR_FACTOR, 1):
            needed = self._erring_together(whole)
            single, nodes = min(needed, key=self._move_cost), [index for group in needed for index in group]
            self._single_out(whole._replace(groups=(single,), is_fusion_error=True))
            pattern = Pattern.of(self.sensitivity.graph, nodes)
            self._fusion_errors.append(FusionError(whole.device, pattern))
            self._single_out_repeats(self._fusion_errors[-1])

    def _single_out_repeats(self, fusion_error: FusionError) -> None:
        """Test each repeat of a faulty fusion with two trials, which spares a search for each."""
        device = fusion_error.device
        for nodes in fusion_error.pattern.occurrences(self.sensitivity.graph):
            held = (each for each in self._segments if each.device == device and not each.is_fusion_error)
            group_of = {index: group for each in held for group in each.groups for index in group}
            if not all(index in group_of for index in nodes) or self.sensitivity.trials >= _MAX_TRIALS:
                continue
            groups = list(dict.fromkeys(group_of[index] for index in nodes))
            single, whole = min(groups, key=self._move_cost), self._measured(device, groups)
            if whole.error_ratio > 2 * self._measured(device, [s for s in groups if s != single]).error_ratio:
                self._single_out(whole._replace(groups=(single,), is_fusion_error=True))

    def _single_out(self, single: Segment) -> None:
        """Take one group out of the segment that holds it, and measure the rest again."""
        (group,) = single.groups
        holder = next(each for each in self._segments if group in each.groups)
        self._segments.remove(holder)
        self._segments.append(single)
        if rest := [other for other in holder.groups if other != group]:
            self._segments.append(self._measured(holder.device, rest))

    def _erring_together(self, whole: Segment) -> list[NodeGroup]:
        """Return few groups that together still cause the segment's error."""

        def errs(groups: Sequence[NodeGroup]) -> bool:
            return self._measured(whole.device, groups).error_ratio > min(whole.error_ratio / 2, 1)

        run = delta_debug(whole.groups, errs)
        return run if len(run) <= MAX_MINIMIZED else [run[0], run[-1]]

    def _measured(self, device: str, groups: Sequence[NodeGroup]) -> Segment:
        self._count()
        nodes = list(itertools.chain(*groups))
        ratio = self.sensitivity.error_ratio(device, nodes)
        labels = quoted(map(self.sensitivity.graph.label, nodes), 2)
        logger.info("on %s alone, %s: %.3g of the allowed error", device, labels, ratio)
        return Segment(device, tuple(groups), ratio)


def cheapest_cover(error_ratios: Sequence[float], costs: Sequence[float], excess: float) -> list[int]:
    """Return cheap items whose error ratios add up to `excess`; or all that have any, if that is too much.

    They are taken greedily by error per cost. Each time, the cheapest that would finish alone is tried too.
    """
    order = sorted(
        (at for at, error_ratio in enumerate(error_ratios) if error_ratio > 0),
        key=lambda at: costs[at] / error_ratios[at],
    )
    options, left = [], excess
    for count, at in enumerate(order):
        if left <= 0:
            break
        if enough := [other for other in order[count:] if error_ratios[other] >= left]:
            options.append(
                _without_redundant(
                    [*order[:count], min(enough, key=costs.__getitem__)], error_ratios, costs, excess
                )
            )
        left -= error_ratios[at]
    return min(
        options, key=lambda option: sum(costs[at] for at in option), default=order if excess > 0 else []
    )


def _without_redundant(
    chosen: list[int], error_ratios: Sequence[float], costs: Sequence[float], excess: float
) -> list[int]:
    """Drop the chosen items that are not needed to reach `excess`, the costliest first."""
    surplus, kept = sum(error_ratios[at] for at in chosen) - excess, []
    for at in sorted(chosen, key=lambda at: -costs[at]):
        if error_ratios[at] <= surplus:
            surplus -= error_ratios[at]
        else:
            kept.append(at)
    return kept
