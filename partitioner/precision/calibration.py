"""Calibration: one pass over real samples, from which every method takes its ranges."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np
from onnx import NodeProto

from onnx_seam.backends.base import Backend
from onnx_seam.backends.runner import Runner
from onnx_seam.data.flat_graph import FlatGraph
from onnx_seam.data.mask_values import mask_values
from onnx_seam.graph.index import Graph
from onnx_seam.graph.tensors import Array, Values
from onnx_seam.shapes.costs import Costs
from onnx_seam.util.progress import with_progress
from onnx_seam.util.threads import in_threads
from partitioner.precision.formats import Range
from partitioner.precision.operators import Operators

MIN_MAX = "min-max"
_CLIPPED_SHARES = {MIN_MAX: 0, "percentile 99.999": 1e-5, "percentile 99.99": 1e-4}  # at each end of a sample
METHODS = tuple(_CLIPPED_SHARES)
_HEADROOM_DEVIATIONS = 2  # of the samples' own ends; another sample then seldom goes beyond
_BYTES_AT_ONCE = 1 << 29
_ROW = 512  # values
T = TypeVar("T")


class Channels(NamedTuple):
    """A tensor's statistics, with a value for each channel."""

    low: Array
    high: Array
    mean: Array
    power: Array  # the mean of the squares
    seen: int  # values of each channel

    def width_over(self, divisors: Array) -> float:
        """Return the width of the tensor's range once each channel has been divided."""
        return Range(float((self.low / divisors).min()), float((self.high / divisors).max())).width


def channel_axis(product: NodeProto) -> int:
    """Return the axis of the channels in a product's input and its result."""
    return 1 if "Conv" in product.op_type else -1


class Calibration:
    """The range of each activation, and the statistics of each channel that a weight multiplies or makes."""

    def __init__(
        self, operators: Operators, costs: Costs, backend: Backend, samples: Sequence[Values], threads: int
    ) -> None:
        graph = operators.graph
        samples = [*samples, *_padded(graph, samples)]
        names = operators.activations(operators.nodes)
        axes: dict[str, set[int]] = {}
        for node in filter(operators.has_weight, map(graph.nodes.__getitem__, operators.nodes)):
            for name in (node.input[0], node.output[0]):
                axes.setdefault(name, set()).add(channel_axis(node))
        # Each is by sample. One in which a tensor is empty has none.
        self._ends: dict[str, dict[int, Array]] = {}
        self._channels: dict[tuple[str, int], dict[int, Channels]] = {}
        for batch in _in_batches(names, costs):
            runner = Runner(graph, backend, [name for name in batch if name in graph.producer], prune=True)
            measure = partial(_statistics, runner, {name: axes.get(name, ()) for name in batch})
            fitting = _BYTES_AT_ONCE // max(sum(map(costs.transfer_cost, batch)), 1)
            by_sample = in_threads(measure, enumerate(samples), max(min(fitting, threads), 1))
            for number, found in enumerate(with_progress(by_sample, "Calibrating", len(samples))):
                for name, ends, by_axis in found:
                    self._ends.setdefault(name, {})[number] = ends
                    for axis, channels in by_axis.items():
                        self._channels.setdefault((name, axis), {})[number] = channels
        self._finite = {name for name, ends in self._ends.items() if np.isfinite(list(ends.values())).all()}
        self.method = MIN_MAX
        self.left_out = range(0)
        """The samples, by their places, that have no say in any range for the time being."""

    def __contains__(self, name: object) -> bool:
        """Tell whether a tensor has a range. One that was always empty, or ever infinite, has none."""
        return name in self._finite

    def range_of(self, name: str, method: str | None = None) -> Range:
        column = METHODS.index(method or self.method)
        return _spanning(np.array([ends[column] for ends in self._kept(self._ends[name])]))

    def divided_range(self, name: str, axis: int, divisors: Array, within: Range) -> Range:
        """Return a tensor's range once it has been clipped, and each channel divided."""
        ends = [
            ((each.low.clip(*within) / divisors).min(), (each.high.clip(*within) / divisors).max())
            for each in self._kept(self._channels[name, axis])
        ]
        return _spanning(np.array(ends))

    def channels(self, name: str, axis: int, within: Range) -> Channels:
        """Return the statistics of a tensor's channels, once it has been clipped."""
        by_sample = self._channels[name, axis]
        low, high, mean, power, _ = map(np.array, zip(*self._kept(by_sample), strict=True))
        ends = low.min(0).clip(*within), high.max(0).clip(*within)
        return Channels(*ends, mean.mean(0), power.mean(0), sum(each.seen for each in by_sample.values()))

    def _kept(self, by_sample: dict[int, T]) -> list[T]:
        return [each for number, each in by_sample.items() if number not in self.left_out] or [
            *by_sample.values()
        ]


def _padded(graph: Graph, samples: Sequence[Values]) -> Iterator[Values]:
    """Yield a sample whose second half is masked if no sample's is, or no range would hold the filler."""
    flat = FlatGraph(graph)
    for name in graph.inputs:
        given = [sample for sample in samples if np.ndim(sample.get(name, 0))]
        pair = mask_values(flat, name) if given else None
        if pair and all(np.all(sample[name] == pair[0]) for sample in given):
            sample = max(given, key=lambda each: each[name].shape[-1])
            mask = sample[name].copy()
            mask[..., (mask.shape[-1] + 1) // 2 :] = pair[1]
            yield sample | {name: mask}


def _spanning(ends: Array) -> Range:
    """Return the range that spans each sample's low and high end, with room for other samples."""
    room = _HEADROOM_DEVIATIONS * ends.std(0, ddof=len(ends) > 1)
    low, high = ends[:, 0].min(), ends[:, 1].max()
    # A tensor that was never negative is taken to be so by nature.
    return Range(float(low - room[0] if low < 0 else low), float(high + room[1] if high > 0 else high))


def _in_batches(names: list[str], costs: Costs) -> Iterator[list[str]]:
    """Divide the tensors so that those of one run fit in memory."""
    batch: list[str] = []
    held = 0
    for name in names:
        if batch and held + costs.transfer_cost(name) > _BYTES_AT_ONCE:
            yield batch
            batch, held = [], 0
        batch.append(name)
        held += costs.transfer_cost(name)
    yield batch


def _statistics(
    runner: Runner, axes: Mapping[str, Iterable[int]], numbered: tuple[int, Values]
) -> list[tuple[str, Array, dict[int, Channels]]]:
    """Run a sample. Return the ends of each tensor in `axes`, unless it is empty, and its channels."""
    number, sample = numbered
    values = sample | runner.run(sample, number)
    return [
        (name, _ends(values[name]), {axis: _channels(values[name], axis) for axis in axes[name]})
        for name in axes
        if values[name].size
    ]


def _ends(values: Array) -> Array:
    """Return one sample's low and high end by each method."""
    flat = values.ravel()
    counts = [math.floor(share * flat.size) for share in _CLIPPED_SHARES.values()]
    # The k greatest values lie in the k rows with the greatest peaks, so only those need sorting.
    whole, most = flat.size - flat.size % _ROW, max(counts) + 1
    rows = flat[:whole].reshape(-1, _ROW)
    outer = np.union1d(rows.min(1).argsort()[:most], rows.max(1).argsort()[-most:])
    ordered = np.sort(np.append(rows[outer], flat[whole:]))
    return np.array([(ordered[count], ordered[-1 - count]) for count in counts], np.float64)


def _channels(values: Array, axis: int) -> Channels:
    rows = np.moveaxis(values, axis, 0).reshape(values.shape[axis], -1)
    with np.errstate(all="ignore"):
        return Channels(rows.min(1), rows.max(1), rows.mean(1), np.square(rows).mean(1), rows.shape[1])
