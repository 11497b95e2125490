"""Find which roundings cost a plan its accuracy, and the cheapest nodes to raise.

`RoundingSensitivity` measures on the CPU what each rounding alone does to the outputs. Those errors roughly
add up, so `RoundingRanking` can tell what any change of precisions would gain without running it.
"""

from __future__ import annotations

import contextlib
import logging
import math
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping, Sequence
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from onnx_seam.backends.runner import Runner
from onnx_seam.chain.subgraphs import ActivationCache, SubgraphRunner
from onnx_seam.compare.comparator import TensorComparator
from onnx_seam.compare.metrics import MAX_ERROR_RATIO, noise_ratio, task_noise_ratio
from onnx_seam.compare.numerics import Power
from onnx_seam.compare.tolerances import Limits
from onnx_seam.graph.index import Graph
from onnx_seam.graph.quantization import QUANTIZING_OPS
from onnx_seam.graph.slicing import Slicer
from onnx_seam.graph.tensors import Array, Value, Values
from onnx_seam.sensitivity.effects import OutputScorer
from onnx_seam.util.errors import LoadError, RunError
from onnx_seam.util.progress import with_progress
from onnx_seam.util.threads import in_threads
from partitioner.planning.accuracy.evaluator import PlanEvaluator
from partitioner.planning.cost_model import PART_COST
from partitioner.planning.devices.precisions import Precisions
from partitioner.precision.formats import FP16, FP32, INTEGER_TYPES, W8A8, W8A16, is_wider
from partitioner.precision.lowering import input_scaling, lower_precision, output_scaling

logger = logging.getLogger(__name__)

_LEAST_SAMPLES = 2
_WORK = 2e12  # multiply-adds that measuring every rounding on every sample would take, at most
_MAX_COPIED_BYTES = 1 << 28
_FEW = 8  # roundings, for which no progress is shown
_ELSEWHERE = "cpu"  # the last rung, where nothing is rounded
_COSTS = {W8A8: 1, W8A16: 2, FP16: 4, FP32: 8, _ELSEWHERE: 32}  # of a multiply-add, roughly as on an NPU
_ELEMENT_COST = 4  # multiply-adds that cost as much as one op on an element, such as a conversion
_FINER_SHARE = 1e-4  # of a rounding's error that is left in 16 bits, unless it was so gross as to saturate
_GROSS_RATIO = 10


class Rounding(NamedTuple):
    """One source of error: a tensor in a precision, or else the weights of the node that makes it."""

    tensor: str
    precision: str
    device: str = ""  # given for the weights


class _Stage(NamedTuple):
    """Which roundings go on to more samples. A few make most of the error, so only the worst do."""

    samples: int
    share: float  # of all the roundings, at most
    left_out: float  # the share of the error that the least of them may have together, and not go on


_STAGES = _Stage(1, 1, 0), _Stage(3, 1 / 3, 0.02), _Stage(8, 1 / 9, 0.1)


class _Error(NamedTuple):
    """What one rounding does on one sample."""

    ratio: float  # of the worst output that no task reads; infinite if the model no longer runs
    powers: list[Power]  # on each task


class RoundingSensitivity:
    """Measures the outputs' error ratio when only one rounding is made, and all else is in float32."""

    def __init__(
        self,
        precisions: Precisions,
        evaluator: PlanEvaluator,
        limits: Mapping[str, Limits],
        numbers: Sequence[int],
    ) -> None:
        """It uses as many of the samples with these `numbers` as the model's size allows."""
        self._precisions, self._recipe, self._limits = precisions, precisions.recipe, limits
        typed = self._recipe.typed
        self._graph, self._slicer = typed.graph, Slicer(typed.graph, typed.types)
        # Fusing floats changes only last bits, and is a third quicker, but copies the weights.
        may_fuse = QUANTIZING_OPS.isdisjoint(typed.graph.op_types) and (
            sum(map(typed.graph.weight_bytes, typed.graph.weights)) <= _MAX_COPIED_BYTES
        )
        choice, backend = evaluator.default_session if may_fuse else evaluator.cpu
        subgraphs = SubgraphRunner(typed.graph, backend, choice, typed.choice)
        self._backend, self._threads = evaluator.cpu.backend, choice.concurrent_runs
        nodes = self._recipe.operators.nodes
        affordable = int(_WORK / max(len(nodes) * sum(map(typed.costs.compute, nodes)), 1))
        numbers = numbers[: min(max(affordable, _LEAST_SAMPLES), _STAGES[-1].samples)]
        self._min_agreement = evaluator.min_agreement or 0
        self._caches = [ActivationCache(subgraphs, evaluator.samples[at], at) for at in numbers]
        self._scorers = [
            OutputScorer(cache, evaluator.samples[at], evaluator.limited_tasks)
            for at, cache in zip(numbers, self._caches, strict=True)
        ]
        self.measured: dict[Rounding, float] = {}

    def measure(self, roundings: Collection[Rounding]) -> None:
        """Measure those that are new, in the graph's order, in which each activation is computed once."""
        new = sorted(set(roundings) - self.measured.keys(), key=self._position)
        errors: dict[Rounding, list[_Error]] = {each: [] for each in new}
        done = 0
        for stage in _STAGES if new else ():
            least = _least_to_go_on(self.measured.values(), stage) if done else 0
            new = [each for each in new if self.measured.get(each, least) >= least]
            for each, error in self._errors(new, range(len(self._caches))[done : stage.samples]):
                errors[each].append(error)
                self.measured[each] = self._error_ratio(errors[each])
            done = stage.samples
        for each in errors:
            logger.debug("%s: %.3g of the allowed error", each, self.measured[each])

    def known(self, rounding: Rounding) -> float | None:
        """Return a rounding's error ratio if it was measured, or follows from that in 8 bits."""
        if rounding not in self.measured and not rounding.device:
            coarse = self.measured.get(rounding._replace(precision=W8A8), math.inf)
            return coarse * _FINER_SHARE if coarse < _GROSS_RATIO else None
        return self.measured.get(rounding)

    def _position(self, rounding: Rounding) -> tuple[int, Rounding]:
        return self._graph.producer.get(rounding.tensor, -1), rounding

    def _errors(self, roundings: list[Rounding], samples: range) -> Iterator[tuple[Rounding, _Error]]:
        """Yield each rounding's error on each sample. The recipe is read here, and not in the threads."""
        changes = (
            self._with_rounded_weights(each) if each.device else self._with_rounded(each)
            for each in roundings
            if samples
        )
        trials = ((change, at) for change in changes for at in samples)
        errors = in_threads(lambda trial: self._error(*trial), trials, self._threads)
        if len(roundings) > _FEW and samples:
            errors = with_progress(errors, "Measuring each rounding's error", len(roundings) * len(samples))
        return zip((each for each in roundings for _ in samples), errors, strict=True)

    def _error(self, change: Callable[[ActivationCache], Values], sample: int) -> _Error:
        cache, scorer = self._caches[sample], self._scorers[sample]
        effects = None
        with contextlib.suppress(LoadError, RunError):
            effects = scorer.effects(change(cache), self._limits, partial(self._ratio_of, cache))
        if effects is None:
            return _Error(math.inf, [])
        return _Error(max(effects[0].values(), default=0), [score.power for score in effects[1]])

    def _error_ratio(self, errors: list[_Error]) -> float:
        """Return the error ratio over some samples."""
        powers = (reduce(Power.plus, each) for each in zip(*(error.powers for error in errors), strict=False))
        on_tasks = (task_noise_ratio(power.db, self._min_agreement) for power in powers)
        return min(max([sum(error.ratio for error in errors) / len(errors), *on_tasks]), MAX_ERROR_RATIO)

    def _ratio_of(self, cache: ActivationCache, name: str, got: Value, ref: Value) -> float:
        comparator = TensorComparator.over(cache)
        is_output = name in self._graph.outputs
        return noise_ratio(comparator.measure(name, got, ref, self._limits[name], is_output=is_output))

    def _with_rounded(self, rounding: Rounding) -> Callable[[ActivationCache], Values]:
        """Return what gives a sample's tensor, rounded."""
        name, precision, _ = rounding
        rounded = (
            self._recipe.quantizer(name, precision).rounded if precision in INTEGER_TYPES else _in_float16
        )
        return lambda cache: {name: rounded(cache[name])}

    def _with_rounded_weights(self, rounding: Rounding) -> Callable[[ActivationCache], Values]:
        """Return what runs one node with its weights rounded, and its channels scaled if they can be."""
        graph, typed, index = self._graph, self._recipe.typed, self._graph.producer[rounding.tensor]
        inputs = [name for name in graph.reads[index] if not self._recipe.operators.is_weight(name)]
        outputs = {name: typed.types[name] for name in graph.writes[index]}
        model = self._slicer.slice(graph.model.name, graph.ancestors(outputs, inputs), inputs, outputs)
        around = FP32 if self._precisions.wider(rounding.device, index) else None
        lowered = lower_precision(
            model,
            self._recipe,
            lambda at: rounding.precision if at == index else around,
            self._precisions.targets[rounding.device],
            only_weights=True,
        )
        runner = Runner(Graph(lowered), self._backend)
        return lambda cache: runner.run(cache.get(inputs), cache.seed)


def _least_to_go_on(error_ratios: Iterable[float], stage: _Stage) -> float:
    """Return the least error ratio that is measured on a stage's samples."""
    ordered = np.sort(list(error_ratios))
    sums = ordered.cumsum()
    # Gross errors will be removed, so the others are weighed against what the limit allows.
    negligible = np.count_nonzero(sums < stage.left_out * min(sums[-1], 1))
    return float(max(ordered[negligible], np.quantile(ordered, 1 - stage.share)))


class Step(NamedTuple):
    """Nodes to raise together, and where to. With no precision they go to the CPU."""

    device: str
    nodes: tuple[int, ...]
    precision: str | None


_Change = tuple[tuple[int, ...], str]  # nodes, and their new rung


class RoundingRanking:
    """Predicts a plan's error and cost, and takes the steps that remove the most error for their cost."""

    def __init__(
        self,
        sensitivity: RoundingSensitivity,
        precisions: Precisions,
        devices: Mapping[int, str],
    ) -> None:
        """`devices` has each node's in the present plan."""
        self._sensitivity, self._precisions = sensitivity, precisions
        self._recipe, self._devices = precisions.recipe, devices
        self._graph, self._operators = self._recipe.typed.graph, self._recipe.operators
        self._rungs = {
            index: precision
            for index in self._operators.nodes
            if index in devices and (precision := precisions.of(devices[index], index))
        }
        self._tensors = self._operators.activations(self._rungs)
        self._touched = {index: self._operators.activations([index]) for index in self._rungs}
        costs = self._recipe.typed.costs
        self._products = {index: count for index in self._rungs if (count := costs.multiply_adds(index))}
        self._work = {at: self._products.get(at, costs.compute(at) * _ELEMENT_COST) for at in self._rungs}
        self._part_cost = PART_COST * _COSTS[_ELSEWHERE] * sum(self._work.values())
        self.error = self._measured_error(self._rungs, self._tensors)
        self.has_wider_precision = any(precisions.wider(devices[at], at) for at in self._rungs)

    def to_raise(self, share: float, most_compute: float, may_leave: Container[int]) -> list[Step]:
        """Return the cheapest steps that leave `share` of the error; none if no step removes any.

        They end early once they have raised `most_compute` of the multiply-accumulates. Only the nodes in
        `may_leave` can go to the CPU.
        """
        room, steps = most_compute * max(sum(self._products.values()), 1), list[Step]()
        left, gains = self.error, dict[_Change, tuple[float, float]]()
        stale: set[str] = set(self._tensors)
        while True:
            self._update(gains, stale, may_leave)
            # A step that costs nothing, as it saves conversions, is always taken.
            change = max(gains, key=lambda each: _worth(*gains[each]), default=None)
            if (
                change is None
                or _worth(*gains[change]) <= 0
                or ((left <= self.error * share or room <= 0) and gains[change][1] > 0)
            ):
                return steps
            nodes, rung = change
            stale = {name for index in nodes for name in self._touched[index]}
            gain, _ = self._gain_and_cost(change, self._measured_error)
            if gain < gains[change][0] / 2:  # the wider precision has errors of its own
                continue
            self._rungs |= dict.fromkeys(nodes, rung)
            steps.append(Step(self._devices[nodes[0]], nodes, None if rung == _ELSEWHERE else rung))
            left -= gain
            room -= sum(self._products.get(index, 0) for index in nodes)

    def _update(
        self, gains: dict[_Change, tuple[float, float]], stale: set[str], may_leave: Container[int]
    ) -> None:
        """Work out again every change that involves one of these tensors."""
        near = set(stale)
        for change in list(gains):
            touched = [name for index in change[0] for name in self._touched[index]]
            if not stale.isdisjoint(touched):
                near.update(touched)
                del gains[change]
        for name in sorted(near):
            for change in self._changes_at(name, may_leave):
                if change not in gains:
                    gains[change] = self._gain_and_cost(change, self._expected_error)

    def _changes_at(self, name: str, may_leave: Container[int]) -> Iterator[_Change]:
        """Yield each way to spare a tensor a rounding: raise all its nodes, all but products, or one."""
        around = self._nodes_at(name)
        for rung in dict.fromkeys(self._rungs[index] for index in around):
            own = [index for index in around if self._rungs[index] == rung]
            every = self._with_same_quantizer(own)
            cheap = [index for index in every if index not in self._products]
            for group in filter(None, (every, cheap, *([index] for index in own))):
                nodes = tuple(sorted({member for index in group for member in self._precisions.units[index]}))
                places = {(self._rungs.get(index), self._devices.get(index)) for index in nodes}
                if len(places) == 1:
                    shared = set.intersection(
                        *(set(self._wider(index, index in may_leave)) for index in nodes)
                    )
                    yield from ((nodes, wider) for wider in _COSTS if wider in shared)

    def _with_same_quantizer(self, nodes: list[int]) -> list[int]:
        """Add the nodes that would round the same values a little later or earlier, as after a Reshape."""
        found = list(nodes)
        for index in found:
            if self._operators.keeps_scale(self._graph.nodes[index]):
                near = (other for name in self._touched[index] for other in self._nodes_at(name))
                found += (at for at in near if self._rungs[at] == self._rungs[index] and at not in found)
        return found

    def _wider(self, index: int, can_leave: bool) -> list[str]:
        if (rung := self._rungs[index]) == _ELSEWHERE:
            return []
        wider = self._precisions.wider(self._devices[index], index, rung)
        return [*wider, _ELSEWHERE] if can_leave and FP32 not in (rung, *wider) else wider

    def _nodes_at(self, name: str) -> list[int]:
        graph = self._graph
        return [
            at for at in (graph.producer.get(name, -1), *graph.readers.get(name, ())) if at in self._rungs
        ]

    def _gain_and_cost(
        self, change: _Change, error: Callable[[Iterable[int], Iterable[str]], float]
    ) -> tuple[float, float]:
        nodes, rung = change
        tensors = list(dict.fromkeys(name for index in nodes for name in self._touched[index]))
        before = {index: self._rungs[index] for index in nodes}
        old = error(nodes, tensors), self._cost(nodes, tensors)
        self._rungs |= dict.fromkeys(nodes, rung)
        new = error(nodes, tensors), self._cost(nodes, tensors)
        self._rungs |= before
        return old[0] - new[0], new[1] - old[1]

    def _cost(self, nodes: Iterable[int], tensors: Iterable[str]) -> float:
        cost = math.fsum(self._work[index] * _COSTS[self._rungs[index]] for index in nodes)
        for name in tensors:
            rungs = {self._rungs[index] for index in self._nodes_at(name)}
            cost += (len(rungs) - 1) * _ELEMENT_COST * _COSTS[W8A16] * self._recipe.typed.costs.elements(name)
            cost += self._part_cost if _ELSEWHERE in rungs and len(rungs) > 1 else 0
        return cost

    def _expected_error(self, nodes: Iterable[int], tensors: Iterable[str]) -> float:
        """A rounding that has not been measured counts as none, until a step would bring it about."""
        return math.fsum(self._sensitivity.known(each) or 0 for each in self._roundings(nodes, tensors))

    def _measured_error(self, nodes: Iterable[int], tensors: Iterable[str]) -> float:
        roundings = self._roundings(nodes, tensors)
        self._sensitivity.measure([each for each in roundings if self._sensitivity.known(each) is None])
        return self._expected_error(nodes, tensors)

    def _roundings(self, nodes: Iterable[int], tensors: Iterable[str]) -> list[Rounding]:
        graph = self._graph
        of_weights = (
            Rounding(graph.writes[index][0], self._rungs[index], self._devices[index])
            for index in nodes
            if self._rounds(index) and self._operators.has_constant_operand(index)
        )
        of_tensors = (
            Rounding(name, rung)
            for name in tensors
            for rung in {self._rungs[index] for index in self._nodes_at(name) if self._rounds_at(index, name)}
        )
        return [*of_weights, *of_tensors]

    def _rounds(self, index: int) -> bool:
        """A device's own float16 is not seen on the CPU."""
        rung, target = self._rungs[index], self._precisions.targets[self._devices[index]]
        return rung in INTEGER_TYPES or (rung == FP16 and target.casts)

    def _rounds_at(self, index: int, name: str) -> bool:
        """Tell whether a node rounds one of its tensors with that tensor's own quantiser."""
        graph, recipe, target = self._graph, self._recipe, self._precisions.targets[self._devices[index]]
        node, producer = graph.nodes[index], graph.producer.get(name, -1)

        def precision_of(at: int) -> str | None:
            is_here = self._devices.get(at) == self._devices[index] and self._rungs.get(at) != _ELSEWHERE
            return self._rungs.get(at) if is_here else None

        if not self._rounds(index):
            return False
        if index == producer:
            return not (
                self._operators.keeps_scale(node) or output_scaling(recipe, index, precision_of, target)
            )
        made_in = precision_of(producer)
        if made_in and self._rounds(producer) and not is_wider(made_in, self._rungs[index]):
            return False
        return not (name == node.input[0] and input_scaling(recipe, index, precision_of, target))


def _in_float16(values: Array) -> Array:
    with np.errstate(over="ignore"):
        return values.astype(np.float16).astype(np.float32)


def _worth(gain: float, cost: float) -> float:
    """Return the error that a step removes for its cost."""
    if cost <= 0:
        return math.inf if gain > 0 or (gain == 0 and cost < 0) else 0
    return gain / cost
