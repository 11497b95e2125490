"""The numbers of a quantised graph: each tensor's quantiser, and each weight in each precision."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from onnx import NodeProto

from onnx_seam.backends.base import Backend
from onnx_seam.chain.subgraphs import run_subgraph
from onnx_seam.graph.clipping import kept_range
from onnx_seam.graph.kernels import Kernel
from onnx_seam.graph.storage.model import StoredWeight, store
from onnx_seam.graph.storage.scratch import Scratch
from onnx_seam.graph.tensors import Array, Values
from onnx_seam.shapes.typed_graph import TypedGraph
from partitioner.precision.calibration import MIN_MAX, Calibration, Channels, channel_axis
from partitioner.precision.formats import W8A8, W8A16, Quantizer, Range
from partitioner.precision.operators import Operators
from partitioner.precision.weights import input_divisors, least_scales, output_divisors, quantize_weight

_NOMINAL_RANGE = Range(-4, 4)  # a compiler can be asked about a graph that has not been calibrated
_HEADROOM = 2  # 16 bits can spare one for values that calibration did not see
_DIVIDED_HEADROOM = 1.25  # dividing brings many channels to the range's end, and any may go beyond
_PROBABILITIES, _UNBOUNDED = Range(0, 1), Range(-np.inf, np.inf)
# Qualcomm's 16-bit kernels give exactly these.
_FIXED = {
    ("Sigmoid", W8A16): Quantizer(W8A16, 2.0**-16, 0),
    ("Tanh", W8A16): Quantizer(W8A16, 2.0**-15, 2**15),
}


class ProductWeights(NamedTuple):
    """What a quantised product stores."""

    weight: StoredWeight
    scales: Array
    axis: int
    bias: Array | None  # in int32, with the input's scale times the weight's


class Recipe:
    """Gives one graph's quantisers and weights. Each weight is converted once, and kept on disk.

    With no samples its ranges are nominal.
    """

    def __init__(
        self, typed: TypedGraph, backend: Backend | None = None, samples: Sequence[Values] = ()
    ) -> None:
        self.typed, self.operators, self.scratch = typed, Operators(typed.graph, typed.types), Scratch()
        self.calibration = (
            Calibration(self.operators, typed.costs, backend, samples, typed.choice.concurrent_runs)
            if backend and samples
            else None
        )
        self.origins: dict[str, int] = {}
        """For each result of a lowered node, or of a Mul beside it, the node that it stands for."""
        self.conversions: dict[str, int] = {}
        """The same for the results of conversions, which may also serve a neighbour."""
        self._stored: dict[Hashable, StoredWeight] = {}
        self._products: dict[Hashable, tuple[StoredWeight, Array, int, Array]] = {}
        self._weight_range = cache(lambda name: Range.of(self.array(name)))
        self._quantizers: dict[Hashable, Quantizer] = {}
        self._divisors: dict[Hashable, Array | None] = {}

    @contextlib.contextmanager
    def calibrated_without(self, samples: range) -> Iterator[None]:
        """Leave some of the samples, by their places, out of every range for the block."""
        if self.calibration:
            self.calibration.left_out = samples
        try:
            yield
        finally:
            if self.calibration:
                self.calibration.left_out = range(0)

    def array(self, name: str) -> Array:
        """Return a weight's values, even if nodes compute them."""
        graph = self.typed.graph
        stored = None if graph.stored_weight(name) is None else graph.array(name)
        return np.asarray(run_subgraph(self.typed, [name], {})[name] if stored is None else stored)

    def tied_weight(self, name: str) -> str:
        """Return a weight's first name, as exporters give each further use of it an Identity."""
        return self.typed.graph.origin(name, ("Identity",))

    def has_range(self, name: str) -> bool:
        if self.operators.is_weight(name):
            return bool(np.isfinite(self._weight_range(name)).all())
        return self.calibration is None or name in self.calibration

    def range_of(self, name: str, precision: str) -> Range:
        """Return the values that a tensor's quantiser has to cover."""
        graph = self.typed.graph
        if self.operators.is_weight(name):
            return self._weight_range(name)
        if self.calibration is None:
            return _NOMINAL_RANGE
        if getattr(graph.producer_node(name), "op_type", None) == "Softmax":
            return _PROBABILITIES
        low, high = self.calibration.range_of(name, None if precision == W8A8 else MIN_MAX)
        room, kept = 1 if precision == W8A8 else _HEADROOM, kept_range(graph, name)
        return Range(*(min(max(end * room, kept.low), kept.high) for end in (low, high)))

    def quantizer(self, name: str, precision: str) -> Quantizer:
        op_type = getattr(self.typed.graph.producer_node(name), "op_type", "")
        if (key := (name, precision, self.setting)) not in self._quantizers:
            self._quantizers[key] = _FIXED.get((op_type, precision)) or Quantizer.covering(
                self.range_of(name, precision), precision
            )
        return self._quantizers[key]

    def divided_quantizer(self, name: str, axis: int, divisors: Array, precision: str) -> Quantizer:
        """Return the quantiser of a tensor whose channels have been divided."""
        assert self.calibration is not None
        within = self.range_of(name, W8A8) if precision == W8A8 else _UNBOUNDED
        low, high = self.calibration.divided_range(name, axis, divisors, within)
        room = _DIVIDED_HEADROOM if precision == W8A8 else _HEADROOM
        return Quantizer.covering(Range(low * room, high * room), precision)

    def stored(self, key: Hashable, make: Callable[[], Array]) -> StoredWeight:
        """Return a converted weight, which is made only the first time."""
        if key not in self._stored:
            self._stored[key] = store("", make(), self.scratch)
        return self._stored[key]

    def constant(self, values: Array) -> StoredWeight:
        """Return a small weight. Equal ones share a place, so that equal parts are equal byte for byte."""
        return self.stored((values.dtype, values.shape, values.tobytes()), lambda: values)

    def product_weights(
        self, node: NodeProto, input_scale: float, before: Array | None, after: Array | None, most: int
    ) -> ProductWeights:
        """Quantise a product whose input was divided by `before`, and whose result is to be by `after`."""
        has_bias = len(node.input) > 2 and bool(node.input[2])
        bias = self.array(node.input[2]) / (1 if after is None else after) if has_bias else np.zeros(1)
        least = least_scales(bias, input_scale)
        key: Hashable = (
            node.output[0],
            most,
            self.calibration.left_out if self.calibration else None,
            *(None if each is None else each.tobytes() for each in (before, after)),
        )
        if key in self._products and (self._products[key][1] < least).any():
            key = key, input_scale
        if key not in self._products:
            self._products[key] = self._quantized(node, before, after, most, least)
        weight, scales, axis, offsets = self._products[key]
        if node.op_type in ("Conv", "Gemm") and self.calibration:
            bias, has_bias = bias - offsets, True
        integers = np.rint(bias / (scales * np.float32(input_scale))).clip(-(2**31) + 1, 2**31 - 129)
        return ProductWeights(weight, scales, axis, integers.astype(np.int32) if has_bias else None)

    def _quantized(
        self, node: NodeProto, before: Array | None, after: Array | None, most: int, least: Array
    ) -> tuple[StoredWeight, Array, int, Array]:
        kernel, channels = self._kernel(node), self._channels(node.input[0], channel_axis(node))
        values = kernel.values
        means = channels.mean if channels else np.zeros(len(values) * values.shape[2], np.float32)
        if before is not None:
            values, means = values * kernel.by_input(before), means / before
        if after is not None:
            values = values / kernel.by_output(after)
        integers, scales, offsets = quantize_weight(kernel._replace(values=values), most, least, means)
        factors = (None if each is None else each.tobytes() for each in (before, after, scales))
        key = self.tied_weight(node.input[1]), kernel.axis, kernel.values.shape, *factors
        return self.stored(key, lambda: np.ascontiguousarray(integers)), scales, kernel.axis, offsets

    def input_divisors(self, name: str, axis: int, most: int) -> Array | None:
        """Return what to divide an input's channels by. All the products that read it share them."""
        if (key := (name, axis, most, self.setting)) not in self._divisors:
            graph, channels = self.typed.graph, self._channels(name, axis)
            readers = (graph.nodes[index] for index in graph.readers[name])
            products = (node for node in readers if self.operators.has_weight(node) and node.input[0] == name)
            kernels = [self._kernel(node) for node in products if channel_axis(node) == axis]
            self._divisors[key] = input_divisors(channels, kernels, most) if channels else None
        return self._divisors[key]

    def output_divisors(self, name: str, axis: int) -> Array | None:
        if (key := (name, axis, self.setting)) not in self._divisors:
            channels = self._channels(name, axis)
            self._divisors[key] = output_divisors(channels) if channels else None
        return self._divisors[key]

    @property
    def setting(self) -> Hashable:
        """What its ranges depend on for the time being."""
        return (self.calibration.method, self.calibration.left_out) if self.calibration else None

    def _kernel(self, node: NodeProto) -> Kernel:
        return Kernel.of(node, self.array(node.input[1]))

    def _channels(self, name: str, axis: int) -> Channels | None:
        """Return the statistics of a tensor's channels, clipped as its own 8-bit quantiser would."""
        calibration = self.calibration
        return (
            calibration.channels(name, axis, self.range_of(name, W8A8))
            if calibration and name in calibration
            else None
        )
