"""What it does to the model's outputs, on one sample, if only some nodes run on their device."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from onnx_seam.backends.runner import Monitor, Runner
from onnx_seam.chain.subgraphs import ActivationCache, SubgraphRunner
from onnx_seam.compare.comparator import TensorComparator
from onnx_seam.compare.metrics import MAX_ERROR_RATIO, error_ratio
from onnx_seam.compare.numerics import is_identical
from onnx_seam.compare.tolerances import Limits
from onnx_seam.graph.index import Graph
from onnx_seam.graph.tensors import Value, Values
from onnx_seam.sensitivity.delta_debug import MOST_MINIMIZED, delta_debug
from onnx_seam.sensitivity.effects import effect_on
from onnx_seam.shapes.typed_graph import TypedGraph
from onnx_seam.util.errors import LoadError, RunError
from onnx_seam.util.progress import step_counter
from partitioner.planning.accuracy.evaluator import PlanEvaluator
from partitioner.planning.compilers.query import DeviceSubgraphs, Pattern
from partitioner.planning.devices.profile import Rejection
from partitioner.planning.devices.support import OperatorSupport

# What accelerators commonly compute in, in place of these types.
_RANGES: dict[int, tuple[float, Rejection]] = {
    TensorProto.FLOAT: (float(np.finfo(np.float16).max), Rejection.FLOAT16_OVERFLOW),
    TensorProto.DOUBLE: (float(np.finfo(np.float16).max), Rejection.FLOAT16_OVERFLOW),
    TensorProto.INT64: (float(np.iinfo(np.int32).max), Rejection.INT32_OVERFLOW),
    TensorProto.UINT64: (float(np.iinfo(np.int32).max), Rejection.INT32_OVERFLOW),
}
_LARGEST_GAUGED_WEIGHT = 1 << 20
Step = tuple[int, ...]  # nodes that move as one
Price = Callable[[Step], float]  # infinite for a step that cannot move
_WAYS = 4  # the pieces that a stretch is divided into
_MOST_TRIALS = 500  # after that, stretches are moved whole
_LOST_IN_DIVIDING = 10  # if the pieces do this many times less harm than the whole, it takes several at once


class DeviceSensitivity:
    def __init__(
        self,
        typed: TypedGraph,
        support: OperatorSupport,
        evaluator: PlanEvaluator,
        number: int,
        limits: Mapping[str, Limits],
        is_optimized: bool,
    ) -> None:
        """`limits` are those of the outputs."""
        self.number, self.is_optimized, self.trials = number, is_optimized, 0
        self.graph, self._support, self._limits = typed.graph, support, limits
        self._feeds, self._backend = evaluator.samples[number], evaluator.cpu.backend
        self._trace = ActivationCache(
            SubgraphRunner(typed.graph, self._backend, typed.choice, typed.choice), self._feeds, number
        )
        self._judge = TensorComparator(typed.graph, self._trace.__getitem__)
        self._excerpts = {device: DeviceSubgraphs(support, device) for device in support.profile.compilers}
        self._known: dict[tuple[str, tuple[int, ...]], float] = {}

    def error_ratio(self, device: str, nodes: Iterable[int]) -> float:
        """Return the outputs' worst burden when these nodes run on the device, and all others on the CPU."""
        key = device, tuple(self._excerpts[device].with_qdq_and_constants(nodes))
        if key not in self._known:
            self.trials += 1
            try:
                self._known[key] = self._error_ratio_of(self._on_device(*key))
            except LoadError:
                self._known[key] = 0  # they compile only among others, and will be blamed with those
            except RunError:
                self._known[key] = MAX_ERROR_RATIO
        return self._known[key]

    def _on_device(self, device: str, nodes: tuple[int, ...]) -> Values:
        excerpt = Graph(self._excerpts[device].model(nodes))
        feeds = self._feeds | self._trace.get(excerpt.inputs)
        backend = self._support.profile.compilers[device].backend(self.is_optimized)
        return Runner(excerpt, backend).run(feeds, self.number)

    def _error_ratio_of(self, made: Values) -> float:
        right = self._trace.get(made)
        wrong = {name: value for name, value in made.items() if not is_identical(value, right[name])}

        def ratio(name: str, got: Value, ref: Value) -> float:
            return error_ratio(self._judge.measure(name, got, ref, self._limits[name], is_output=True))

        ratios = effect_on(self._trace, wrong, self._limits, ratio)
        return MAX_ERROR_RATIO if ratios is None else max(ratios.values(), default=0)

    def suspects(self, nodes: Iterable[int]) -> dict[int, Rejection]:
        """Return those that read or make values beyond float16 or int32, as one run on the CPU shows."""
        graph, types = self.graph, self._support.types
        watched = {
            index: [
                name
                for name in self._values_of(index)
                if types[name].inner is None and types[name].dtype in _RANGES
            ]
            for index in nodes
        }
        names = dict.fromkeys(name for listed in watched.values() for name in listed)
        monitors = {name: (Monitor(name, "ReduceMax"), Monitor(name, "ReduceMin")) for name in names}
        runner = Runner(
            graph, self._backend, monitors=[gauge for pair in monitors.values() for gauge in pair]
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

    def _values_of(self, index: int) -> list[str]:
        graph = self.graph
        # A Slice's ends are often the largest integer, which every runtime takes to mean "all".
        read = graph.reads[index][:1] if graph.nodes[index].op_type == "Slice" else graph.reads[index]
        small = (
            name
            for name in read
            if name not in graph.weights or graph.weight_bytes(name) <= _LARGEST_GAUGED_WEIGHT
        )
        return [*small, *graph.writes[index]]


class Segment(NamedTuple):
    """Neighbouring steps, and the burden when they alone are on the device."""

    device: str
    steps: tuple[Step, ...]
    error_ratio: float
    is_in_concert: bool = False  # its one step does the damage only beside others, as in a faulty fusion


class FusionError(NamedTuple):
    """Nodes that are accurate on a device one by one, but not together."""

    device: str
    pattern: Pattern


class Ranking:
    """Holds stretches that cover what is on the devices, each with the burden that it causes alone."""

    def __init__(
        self,
        damage: DeviceSensitivity,
        parts: Sequence[tuple[str, Sequence[Step]]],
        price: Price,
        concerts: list[FusionError],
    ) -> None:
        """`concerts` are those found so far, on any sample. New ones are added to it."""
        self.damage, self._price, self._concerts = damage, price, concerts
        with step_counter("Measuring each part's error", len(parts)) as self._count:
            self._subgraphs = [self._measured(device, steps) for device, steps in parts]
            for concert in concerts:
                self._single_out_repeats(concert)

    @property
    def total(self) -> float:
        return sum(stretch.error_ratio for stretch in self._subgraphs)

    def narrow_to(self, nodes: Container[int]) -> None:
        """Forget the steps that have left the devices."""
        kept = (
            each._replace(steps=tuple(s for s in each.steps if s[0] in nodes)) for each in self._subgraphs
        )
        self._subgraphs = [stretch for stretch in kept if stretch.steps]

    def to_move(self, share: float) -> list[Segment]:
        """Return those that miss the limit alone, or else the cheapest that leave `share` of the error."""
        with step_counter("Finding the nodes that do the damage") as self._count:
            while True:
                chosen = self._chosen(share)
                coarse = [stretch for stretch in chosen if len(stretch.steps) > 1]
                if not coarse or self.damage.trials >= _MOST_TRIALS:
                    return chosen
                for stretch in sorted(
                    coarse, key=lambda each: -sum(filter(math.isfinite, map(self._price, each.steps)))
                ):
                    if self.damage.trials < _MOST_TRIALS and stretch in self._subgraphs:
                        self._divide(stretch)

    def _chosen(self, share: float) -> list[Segment]:
        # Any one step of a stretch may be what is at fault, so it is priced as its cheapest.
        prices = {stretch: min(map(self._price, stretch.steps)) for stretch in self._subgraphs}
        free = [stretch for stretch, price in prices.items() if price < math.inf]
        if ruinous := [stretch for stretch in free if stretch.error_ratio > 1]:
            return ruinous
        error_ratios, excess = [stretch.error_ratio for stretch in free], self.total * (1 - share)
        return [
            free[at] for at in cheapest_cover(error_ratios, [prices[stretch] for stretch in free], excess)
        ]

    def _divide(self, whole: Segment) -> None:
        steps = whole.steps
        size = 1 if len(steps) <= 2 * _WAYS else math.ceil(len(steps) / _WAYS)
        pieces = [self._measured(whole.device, steps[at : at + size]) for at in range(0, len(steps), size)]
        self._subgraphs.remove(whole)
        self._subgraphs += pieces
        found = sum(piece.error_ratio for piece in pieces)
        if whole.error_ratio > 1 and found <= min(whole.error_ratio / _LOST_IN_DIVIDING, 1):
            needed = self._in_concert(whole)
            self._single_out(whole._replace(steps=(min(needed, key=self._price),), is_in_concert=True))
            pattern = Pattern.of(self.damage.graph, [index for step in needed for index in step])
            self._concerts.append(FusionError(whole.device, pattern))
            self._single_out_repeats(self._concerts[-1])

    def _single_out_repeats(self, concert: FusionError) -> None:
        """Two trials show whether a repeat has the same fault, which spares a search for each."""
        device = concert.device
        for nodes in concert.pattern.occurrences(self.damage.graph):
            held = (each for each in self._subgraphs if each.device == device and not each.is_in_concert)
            step_of = {index: step for each in held for step in each.steps for index in step}
            if not all(index in step_of for index in nodes) or self.damage.trials >= _MOST_TRIALS:
                continue
            steps = list(dict.fromkeys(step_of[index] for index in nodes))
            culprit, whole = min(steps, key=self._price), self._measured(device, steps)
            if whole.error_ratio > 2 * self._measured(device, [s for s in steps if s != culprit]).error_ratio:
                self._single_out(whole._replace(steps=(culprit,), is_in_concert=True))

    def _single_out(self, culprit: Segment) -> None:
        (step,) = culprit.steps
        holder = next(each for each in self._subgraphs if step in each.steps)
        self._subgraphs.remove(holder)
        self._subgraphs.append(culprit)
        if rest := [other for other in holder.steps if other != step]:
            self._subgraphs.append(self._measured(holder.device, rest))

    def _in_concert(self, whole: Segment) -> list[Step]:
        """Return the steps that the damage takes together."""

        def shows(steps: Sequence[Step]) -> bool:
            return self._measured(whole.device, steps).error_ratio > min(whole.error_ratio / 2, 1)

        run = delta_debug(whole.steps, shows)
        return run if len(run) <= MOST_MINIMIZED else [run[0], run[-1]]

    def _measured(self, device: str, steps: Sequence[Step]) -> Segment:
        self._count()
        return Segment(device, tuple(steps), self.damage.error_ratio(device, itertools.chain(*steps)))


def cheapest_cover(error_ratios: Sequence[float], prices: Sequence[float], excess: float) -> list[int]:
    """Return items whose burdens add up to `excess`, or all that have any, if that is not enough.

    They are taken by burden for price. At each step, the cheapest item that would finish alone is tried too.
    """
    order = sorted(
        (at for at, error_ratio in enumerate(error_ratios) if error_ratio > 0),
        key=lambda at: prices[at] / error_ratios[at],
    )
    options, left = [], excess
    for count, at in enumerate(order):
        if left <= 0:
            break
        if enough := [other for other in order[count:] if error_ratios[other] >= left]:
            options.append(
                _without_spares(
                    [*order[:count], min(enough, key=prices.__getitem__)], error_ratios, prices, excess
                )
            )
        left -= error_ratios[at]
    return min(
        options, key=lambda option: sum(prices[at] for at in option), default=order if excess > 0 else []
    )


def _without_spares(
    chosen: list[int], error_ratios: Sequence[float], prices: Sequence[float], excess: float
) -> list[int]:
    spare, kept = sum(error_ratios[at] for at in chosen) - excess, []
    for at in sorted(chosen, key=lambda at: -prices[at]):
        if error_ratios[at] <= spare:
            spare -= error_ratios[at]
        else:
            kept.append(at)
    return kept
