"""Measure on the CPU what each rounding alone does to the outputs.

Each measurement runs the rest of the model. So a region's roundings are first made together, on several
samples. Only if that costs something are they made one by one, on the samples that showed it best.
"""

from __future__ import annotations

import contextlib
import logging
import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial, reduce
from itertools import islice, repeat
from typing import NamedTuple

import numpy as np

from onnx_seam.backends.runner import Runner
from onnx_seam.chain.subgraphs import ActivationCache, SubgraphRunner
from onnx_seam.compare.comparator import TensorComparator, index_op_of
from onnx_seam.compare.metrics import MAX_ERROR_RATIO, noise_ratio, task_noise_ratio
from onnx_seam.compare.numerics import Power
from onnx_seam.compare.thresholds import TOP1_NOMINAL_DB
from onnx_seam.compare.tolerances import Limits
from onnx_seam.graph.index import Graph
from onnx_seam.graph.quantization import QUANTIZING_OPS
from onnx_seam.graph.slicing import Slicer
from onnx_seam.graph.tensors import Array, Value, Values
from onnx_seam.sensitivity.effects import OutputScorer
from onnx_seam.shapes.inference import half_tensors
from onnx_seam.util.errors import LoadError, RunError
from onnx_seam.util.progress import with_progress
from onnx_seam.util.threads import in_threads
from partitioner.planning.accuracy.evaluator import PlanEvaluator
from partitioner.planning.devices.precisions import Precisions
from partitioner.precision.formats import FP32, INTEGER_TYPES, W8A8
from partitioner.precision.lowering import PrecisionOf, lower_precision

logger = logging.getLogger(__name__)

REGION_NODES = 12
_REGION_SAMPLES, _ROUNDING_SAMPLES = 4, 2  # for a region, and of those, for each of its roundings
_MAX_SAMPLES, _MAJOR_SHARE = 8, 0.03  # for a rounding that has this much of the error
_MAX_SCREENING_WORK = 5e11  # multiply-adds of measuring every region on every sample
_MAX_COPIED_BYTES = 1 << 28
_MAX_RUNS_WITHOUT_PROGRESS = 16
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


@dataclass(eq=False)
class _Screened:
    """What a region's roundings do together."""

    error_ratio: float
    samples: list[int]  # the places of those on which they do most
    roundings: list[Rounding] = field(default_factory=list)  # of one between two regions, the worse has it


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
        self._precisions, self._recipe = precisions, precisions.recipe
        typed = self._recipe.typed
        # One rounding seldom changes a label, so the scores that it is picked from are measured too.
        pickers = filter(None, (index_op_of(typed.graph, name) for name in limits))
        self._limits = {node.input[0]: Limits(min_sqnr=TOP1_NOMINAL_DB) for node in pickers} | dict(limits)
        self._graph, self._slicer = typed.graph, Slicer(typed.graph, typed.types)
        # Fusing floats changes only last bits, and is a third quicker, but copies the weights.
        may_fuse = QUANTIZING_OPS.isdisjoint(typed.graph.op_types) and (
            sum(map(typed.graph.weight_bytes, typed.graph.weights)) <= _MAX_COPIED_BYTES
        )
        choice, backend = evaluator.default_session if may_fuse else evaluator.cpu
        subgraphs = SubgraphRunner(typed.graph, backend, choice, typed.choice)
        self._backend, self._threads = evaluator.cpu.backend, choice.concurrent_runs
        nodes = self._recipe.operators.nodes
        work = len(nodes) / REGION_NODES * sum(map(typed.costs.compute, nodes))
        count = min(max(int(_MAX_SCREENING_WORK / max(work, 1)), _ROUNDING_SAMPLES), _MAX_SAMPLES)
        self._min_agreement = evaluator.min_agreement or 0

        def scorer(number: int) -> OutputScorer:
            sample = evaluator.samples[number]
            return OutputScorer(ActivationCache(subgraphs, sample, number), sample, evaluator.limited_tasks)

        # An image with nothing to detect shows nothing of any rounding.
        useful = (each for each in map(scorer, numbers) if all(own.power.signal for own in each.scores({})))
        self._scorers = list(islice(useful, count)) or list(map(scorer, numbers[:count]))
        self._measured: dict[Rounding, float] = {}
        self._regions: dict[Rounding, _Screened] = {}
        self._refined: set[Rounding] = set()  # measured on every sample

    @property
    def is_screened(self) -> bool:
        return bool(self._regions)

    def screen(self, regions: Sequence[Region]) -> None:
        """Measure each of a plan's regions as a whole."""
        every = range(len(self._scorers))[:_REGION_SAMPLES]
        trials = [(partial(self._with_region_lowered, region), every) for region in regions]
        screened = [
            _Screened(self._error_ratio(errors), self._worst_samples(errors))
            for errors in self._errors(trials, "Measuring each region's error")
        ]
        for region, own in sorted(zip(regions, screened, strict=True), key=lambda each: each[1].error_ratio):
            self._regions |= dict.fromkeys(region.roundings, own)
        for rounding, own in self._regions.items():
            own.roundings.append(rounding)

    def measure_worst(self, roundings: Iterable[Rounding], left_out: float) -> None:
        """Measure roundings, but not those of the regions that together have `left_out` of their error."""
        by_region: dict[_Screened | None, list[Rounding]] = {}
        for each in sorted(roundings):
            by_region.setdefault(self._regions.get(each), []).append(each)
        self.measure(by_region.get(None, ()))
        errors = {region: math.fsum(map(self.expected, own)) for region, own in by_region.items()}
        room, worst = left_out * math.fsum(errors.values()), list[Rounding]()
        for region in sorted(errors, key=errors.__getitem__):
            room -= errors[region]
            worst += by_region[region] if room < 0 else ()
        self.measure(worst)
        least = _MAJOR_SHARE * math.fsum(self.expected(each) for own in by_region.values() for each in own)
        major = {each for each in worst if self.expected(each) > least} - self._refined
        self._refined |= major
        self._measure_on(dict.fromkeys(major, range(len(self._scorers))))

    def measure(self, roundings: Iterable[Rounding]) -> None:
        """Measure those that are new, with the rest of their regions."""
        new = {each for each in roundings if each not in self._measured and self._from_8_bits(each) is None}
        regions = {self._regions[each] for each in new if each in self._regions}
        samples: dict[Rounding, Sequence[int]] = dict.fromkeys(new, range(len(self._scorers)))
        samples |= {each: region.samples for region in regions for each in region.roundings}
        self._refined |= new - self._regions.keys()
        self._measure_on(samples)
        for region in regions:  # their samples are the worst, so they give only each one's share
            total = math.fsum(self._measured[each] for each in region.roundings)
            for each in region.roundings if total > region.error_ratio else ():
                self._measured[each] *= region.error_ratio / total

    def _measure_on(self, samples: Mapping[Rounding, Sequence[int]]) -> None:
        # In the graph's order, each activation is computed once.
        ordered = sorted(samples, key=lambda each: (self._graph.producer.get(each.tensor, -1), each))
        trials = [(partial(self._with_rounding, each), samples[each]) for each in ordered]
        found = self._errors(trials, "Measuring each rounding's error")
        self._measured |= zip(ordered, map(self._error_ratio, found), strict=True)
        for each in ordered:
            logger.debug("%s: %.3g of the allowed error", each, self._measured[each])

    def expected(self, rounding: Rounding) -> float:
        """Return a rounding's error ratio as far as it is known: at worst as its region's mean, or as 0."""
        if rounding in self._measured:
            return self._measured[rounding]
        if region := self._regions.get(rounding):
            return region.error_ratio / len(region.roundings)
        return self._from_8_bits(rounding) or 0

    def _from_8_bits(self, rounding: Rounding) -> float | None:
        """Return the error ratio of a finer rounding, if it follows from that in 8 bits."""
        coarse = rounding._replace(precision=W8A8)
        is_known = coarse in self._measured or coarse in self._regions
        if rounding.device or rounding == coarse or rounding in self._regions or not is_known:
            return None
        return ratio * _FINER_SHARE if (ratio := self.expected(coarse)) < _GROSS_RATIO else None

    def _errors(
        self, trials: Sequence[tuple[Callable[[], _Change], Sequence[int]]], label: str
    ) -> list[list[_Error]]:
        """Return each change's error on its samples. The recipe is read here, and not in the threads."""
        runs = (run for make, samples in trials for run in zip(repeat(make()), samples))
        errors = in_threads(lambda run: self._error(*run), runs, self._threads)
        count = sum(len(samples) for _, samples in trials)
        if count > _MAX_RUNS_WITHOUT_PROGRESS:
            errors = with_progress(errors, label, count)
        found = iter(list(errors))
        return [list(islice(found, len(samples))) for _, samples in trials]

    def _worst_samples(self, errors: list[_Error]) -> list[int]:
        """Return the places of the samples without which the error would be least."""

        def without(at: int) -> float:
            return self._error_ratio([*errors[:at], *errors[at + 1 :]] or errors)

        return sorted(range(len(errors)), key=without)[:_ROUNDING_SAMPLES]

    def _error(self, change: _Change, sample: int) -> _Error:
        scorer, effects = self._scorers[sample], None
        with contextlib.suppress(LoadError, RunError):
            effects = scorer.effects(
                change(scorer.source), self._limits, partial(self._ratio_of, scorer.source)
            )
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
        lowered = Graph(lower_precision(model, recipe, precision_of, target, only_weights=only_weights))
        # Left alone, the CPU keeps float32 between float16 nodes, and so rounds only their weights.
        rounded = half_tensors(lowered, recipe.typed.choice) if target.casts and not only_weights else {}
        runner = Runner(lowered, self._backend, rounded=rounded)
        return lambda cache: runner.run(cache.get(inputs), cache.seed)


def _in_float16(values: Array) -> Array:
    with np.errstate(over="ignore"):
        return values.astype(np.float16).astype(np.float32)
