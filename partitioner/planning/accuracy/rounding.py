"""Measure on the CPU what each rounding alone does to the outputs."""

from __future__ import annotations

import contextlib
import logging
import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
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
from partitioner.planning.devices.precisions import Precisions
from partitioner.precision.formats import FP32, INTEGER_TYPES, W8A8
from partitioner.precision.lowering import PrecisionOf, lower_precision

logger = logging.getLogger(__name__)

_LEAST_SAMPLES = 2
_WORK = 2e12  # multiply-adds that measuring every rounding on every sample would take, at most
_MAX_COPIED_BYTES = 1 << 28
_FEW = 8  # roundings or regions, which are measured with no screening and show no progress
_FINER_SHARE = 1e-4  # of a rounding's error that is left in 16 bits, unless it was so gross as to saturate
_GROSS_RATIO = 10


class Rounding(NamedTuple):
    """One source of error: a tensor in a precision, or else the weights of the node that makes it."""

    tensor: str
    precision: str
    device: str = ""  # given for the weights


class Region(NamedTuple):
    """A few neighbouring nodes of a plan, and the roundings in and around them."""

    device: str
    precisions: Mapping[int, str]
    roundings: Sequence[Rounding]


class _Stage(NamedTuple):
    """Which roundings go on to be measured on so many samples. A few make most of the error."""

    samples: int
    share: float  # of all the roundings, at most
    left_out: float  # the share of the error that the least of them may have together, and not go on


_STAGES = _Stage(1, 1, 0.05), _Stage(3, 1 / 3, 0.05), _Stage(8, 1 / 9, 0.15)


class _Error(NamedTuple):
    """What one rounding does on one sample."""

    ratio: float  # of the worst output that no task reads; infinite if the model no longer runs
    powers: list[Power]  # on each task


_Change = Callable[[ActivationCache], Values]  # gives the tensors of a sample that it changes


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
        self._measured: dict[Rounding, float] = {}
        self._estimated: dict[Rounding, float] = {}  # as a share of their region's error

    def screen(self, regions: Sequence[Region]) -> None:
        """Measure a plan's roundings, but only estimate those of regions that cost next to nothing.

        Each region is first run as a whole. Once worse ones have been raised, it may be measured after all.
        """
        if len(regions) > _FEW and not self._measured:
            errors = self._errors(map(self._with_region_lowered, regions), len(regions), range(1))
            for region, error in zip(regions, errors, strict=True):
                for each in region.roundings:  # one between two regions goes by the worse
                    share = self._error_ratio([error]) / len(region.roundings)
                    self._estimated[each] = max(share, self._estimated.get(each, 0))
        ratios = [math.fsum(map(self.expected, region.roundings)) for region in regions]
        least = _least_to_go_on(ratios, _STAGES[0]) if regions else 0
        self.measure(
            each
            for region, ratio in zip(regions, ratios, strict=True)
            for each in region.roundings
            if ratio >= least or each not in self._estimated
        )

    def measure(self, roundings: Iterable[Rounding]) -> None:
        """Measure those that are new, in the graph's order, in which each activation is computed once."""
        new = sorted({each for each in roundings if self._known(each) is None}, key=self._position)
        errors: dict[Rounding, list[_Error]] = {each: [] for each in new}
        done = 0
        for stage in _STAGES if new else ():
            least = _least_to_go_on(self._measured.values(), stage) if done else 0
            new = [each for each in new if self._measured.get(each, least) >= least]
            samples = range(len(self._caches))[done : stage.samples]
            found = self._errors(map(self._with_rounding, new), len(new), samples)
            for each, error in zip((each for each in new for _ in samples), found, strict=True):
                errors[each].append(error)
                self._measured[each] = self._error_ratio(errors[each])
            done = stage.samples
        for each in errors:
            logger.debug("%s: %.3g of the allowed error", each, self._measured[each])

    def expected(self, rounding: Rounding) -> float:
        """Return a rounding's error ratio without a run. One that nothing is known of counts as none."""
        known = self._known(rounding)
        return self._estimated.get(rounding, 0) if known is None else known

    def _known(self, rounding: Rounding) -> float | None:
        """Return a rounding's error ratio if it was measured, or follows from that in 8 bits."""
        if rounding not in self._measured and not rounding.device:
            coarse = self._measured.get(rounding._replace(precision=W8A8), math.inf)
            return coarse * _FINER_SHARE if coarse < _GROSS_RATIO else None
        return self._measured.get(rounding)

    def _position(self, rounding: Rounding) -> tuple[int, Rounding]:
        return self._graph.producer.get(rounding.tensor, -1), rounding

    def _errors(self, changes: Iterable[_Change], count: int, samples: range) -> Iterator[_Error]:
        """Yield each change's error on each sample. The recipe is read here, and not in the threads."""
        trials = ((change, at) for change in changes for at in samples) if samples else ()
        errors = in_threads(lambda trial: self._error(*trial), trials, self._threads)
        if count > _FEW and samples:
            return with_progress(errors, "Measuring each rounding's error", count * len(samples))
        return errors

    def _error(self, change: _Change, sample: int) -> _Error:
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

    def _with_rounding(self, rounding: Rounding) -> _Change:
        """For a node's weights, its channels are also scaled if they can be."""
        name, precision, device = rounding
        if device:
            index = self._graph.producer[name]
            around = FP32 if self._precisions.wider(device, index) else None
            return self._with_lowered(
                [index], lambda at: precision if at == index else around, device, only_weights=True
            )
        rounded = (
            self._recipe.quantizer(name, precision).rounded if precision in INTEGER_TYPES else _in_float16
        )
        return lambda cache: {name: rounded(cache[name])}

    def _with_region_lowered(self, region: Region) -> _Change:
        graph, first, last = self._graph, min(region.precisions), max(region.precisions)
        nodes = graph.live[bisect_left(graph.live, first) : bisect_right(graph.live, last)]
        nodes = [index for index in nodes if index not in graph.constant]
        return self._with_lowered(nodes, region.precisions.get, region.device)

    def _with_lowered(
        self, nodes: list[int], precision_of: PrecisionOf, device: str, *, only_weights: bool = False
    ) -> _Change:
        """Return what runs some nodes in their precisions."""
        graph, recipe = self._graph, self._recipe
        outputs = {name: recipe.typed.types[name] for index in nodes for name in graph.writes[index]}
        read = dict.fromkeys(name for index in nodes for name in graph.reads[index])
        inputs = [name for name in read if name not in outputs and not recipe.operators.is_weight(name)]
        model = self._slicer.slice(graph.model.name, graph.ancestors(outputs, inputs), inputs, outputs)
        target = self._precisions.targets[device]
        lowered = lower_precision(model, recipe, precision_of, target, only_weights=only_weights)
        runner = Runner(Graph(lowered), self._backend)
        return lambda cache: runner.run(cache.get(inputs), cache.seed)


def _least_to_go_on(error_ratios: Iterable[float], stage: _Stage) -> float:
    """Return the least error ratio that is measured on a stage's samples."""
    ordered = np.sort(list(error_ratios))
    sums = ordered.cumsum()
    # Gross errors will be removed, so the others are weighed against what the limit allows.
    negligible = np.count_nonzero(sums < stage.left_out * min(sums[-1], 1))
    return float(max(ordered[negligible], np.quantile(ordered, 1 - stage.share)))


def _in_float16(values: Array) -> Array:
    with np.errstate(over="ignore"):
        return values.astype(np.float16).astype(np.float32)
