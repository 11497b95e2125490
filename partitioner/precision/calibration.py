"""Calibration: one pass over real samples, from which every method takes its ranges."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from onnx import NodeProto

from onnx_seam.backends.base import Backend
from onnx_seam.backends.runner import Runner
from onnx_seam.graph.tensors import Array, Values
from onnx_seam.shapes.costs import Costs
from onnx_seam.util.progress import with_progress
from partitioner.precision.formats import Range
from partitioner.precision.operators import Operators

MIN_MAX = "min-max"
_CLIPPED_SHARES = {"percentile 99.999": 1e-5, "percentile 99.99": 1e-4}  # at each end of each sample
METHODS = (MIN_MAX, *_CLIPPED_SHARES)
_BYTES_AT_ONCE = 1 << 29


class Channels(NamedTuple):
    """A tensor's statistics, with a value for each channel."""

    low: Array
    high: Array
    mean: Array
    power: Array  # the mean of the squares

    def range_over(self, divisors: Array) -> Range:
        """Return the tensor's range once each channel has been divided."""
        return Range(float((self.low / divisors).min()), float((self.high / divisors).max()))


def channel_axis(product: NodeProto) -> int:
    """Return the axis of the channels in a product's input and its result."""
    return 1 if "Conv" in product.op_type else -1


class Calibration:
    """The range of each activation, and the statistics of each channel that a weight multiplies or makes."""

    def __init__(
        self, operators: Operators, costs: Costs, backend: Backend, samples: Sequence[Values]
    ) -> None:
        graph = operators.graph
        names = operators.activations(operators.nodes)
        axes: dict[str, set[int]] = {}
        for node in filter(operators.has_weight, map(graph.nodes.__getitem__, operators.nodes)):
            for name in (node.input[0], node.output[0]):
                axes.setdefault(name, set()).add(channel_axis(node))
        ends: dict[str, list[Array]] = {}
        channels: dict[tuple[str, int], list[Channels]] = {}
        for batch in _in_batches(names, costs):
            runner = Runner(graph, backend, [name for name in batch if name in graph.producer], prune=True)
            for number, sample in with_progress(enumerate(samples), "Calibrating", len(samples)):
                values = sample | runner.run(sample, number)
                for name in (name for name in batch if values[name].size):
                    ends.setdefault(name, []).append(_ends(values[name]))
                    for axis in axes.get(name, ()):
                        channels.setdefault((name, axis), []).append(_channels(values[name], axis))
        self._ends = {name: np.array(each) for name, each in ends.items() if np.isfinite(each).all()}
        self.channels = {key: _joined(each) for key, each in channels.items() if key[0] in self._ends}

    def __contains__(self, name: object) -> bool:
        """Tell whether a tensor has a range. One that was always empty, or ever infinite, has none."""
        return name in self._ends

    def range(self, name: str, method: str = MIN_MAX) -> Range:
        lows, highs = self._ends[name][:, METHODS.index(method)].T
        return Range(float(lows.min()), float(highs.max()))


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


def _ends(values: Array) -> Array:
    """Return one sample's low and high end by each method."""
    flat = values.ravel()
    counts = [0, *(math.floor(share * flat.size) for share in _CLIPPED_SHARES.values())]
    ordered = np.sort(flat)
    return np.array([(ordered[count], ordered[-1 - count]) for count in counts], np.float64)


def _channels(values: Array, axis: int) -> Channels:
    rows = np.moveaxis(values, axis, 0).reshape(values.shape[axis], -1)
    with np.errstate(all="ignore"):
        return Channels(rows.min(1), rows.max(1), rows.mean(1), np.square(rows).mean(1))


def _joined(samples: list[Channels]) -> Channels:
    low, high, mean, power = map(np.array, zip(*samples, strict=True))
    return Channels(low.min(0), high.max(0), mean.mean(0), power.mean(0))
