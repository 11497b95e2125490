"""The weights of products in 8 bits: a scale for each channel, smoothing, and bias correction."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from onnx_seam.graph.kernels import Kernel
from onnx_seam.graph.tensors import Array
from partitioner.precision.calibration import Channels

MAX_WEIGHT = 127
# Two products of a uint8 and such a weight fit in 16 bits, which is all that x86 without VNNI adds them in.
MAX_WEIGHT_ON_CPU = 63
_MAX_BIAS = 2**30  # half of int32, which leaves room for the sum and for bias correction
_STEPS = 255
_SCALE_OF_ZEROS = 1e-6  # a fused kernel's own rounding is multiplied by it
_STRENGTHS = (0.25, 0.5, 0.75, 1)  # how much of a channel's excess moves into the weights
_MIN_SEEN = 64  # values of a channel; fewer say too little of its size
_MIN_GAIN = 1.5  # in the power of the rounding error; less is not worth a Mul


class QuantizedWeight(NamedTuple):
    """A product's weight in integers, and the offset that rounding it gives each output channel."""

    integers: Array
    scales: Array
    offsets: Array


def quantize_weight(kernel: Kernel, most: int, least_scales: Array, input_means: Array) -> QuantizedWeight:
    """Quantise each output channel symmetrically, with integers up to `most`."""
    scales = np.maximum(np.abs(kernel.values).max((2, 3)).ravel() / most, least_scales)
    scales = np.where(scales > np.finfo(np.float32).tiny, scales, _SCALE_OF_ZEROS).astype(np.float32)
    integers = np.rint(kernel.values / kernel.by_output(scales))
    errors = integers * kernel.by_output(scales) - kernel.values
    offsets = (errors * kernel.by_input(input_means)).sum((2, 3)).ravel()
    return QuantizedWeight(kernel.as_stored(integers.astype(np.int8)), scales, offsets)


def least_scales(bias: Array, input_scale: float) -> Array:
    """Return the scales under which a weight's bias would overflow int32."""
    return np.asarray(np.abs(bias) / input_scale / _MAX_BIAS, np.float32)


def input_divisors(channels: Channels, kernels: Sequence[Kernel], most: int) -> Array | None:
    """Return what to divide an input's channels by, and multiply the weights by, as SmoothQuant does.

    The strength is the one with the least rounding error in the results. None if it gains little.
    """
    excess, ones = _excess(channels), np.ones_like(channels.low)
    # Of each kernel, the weights' largest size by output and input, and their power by input.
    peaks = [np.abs(kernel.values).max(3) for kernel in kernels]
    powers = sum(np.square(kernel.values).sum((1, 3)).ravel() for kernel in kernels)

    def error(divisors: Array) -> float:
        found = (channels.width_over(divisors) / _STEPS) ** 2 * (powers * divisors**2).sum()
        for kernel, peak in zip(kernels, peaks, strict=True):
            steps = (peak * kernel.by_input(divisors)[..., 0]).max(2) / most
            fed = kernel.by_input(channels.power / divisors**2).sum((1, 2, 3)) * kernel.values.shape[3]
            found += (np.square(steps).sum(1) * fed).sum()
        return float(found)

    best = min((excess**strength for strength in _STRENGTHS), key=error)
    return best if error(best) * _MIN_GAIN < error(ones) else None


def output_divisors(channels: Channels) -> Array | None:
    """Return what to divide a result's channels by, so that a few large ones do not set the step of all.

    It costs the weights nothing, as each output channel has its own scale. None if it gains little.
    """
    divisors = _excess(channels)
    error = channels.width_over(divisors) ** 2 * np.square(divisors).mean()
    return divisors if error * _MIN_GAIN < channels.width_over(np.ones(1)) ** 2 else None


def _excess(channels: Channels) -> Array:
    """Return how many times larger than the usual one each channel is, and at least 1."""
    sizes = np.maximum(channels.high, -channels.low)
    if channels.seen < _MIN_SEEN:
        return np.ones_like(sizes)
    # A channel that calibration saw quiet may yet be as large as the median one.
    usual = max(float(np.median(sizes)), float(sizes.max()) / _STEPS)
    return np.asarray(np.maximum(sizes / (usual or 1), 1), np.float32)
