"""The precisions that `--precision` names, and the quantiser of one tensor."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from onnx_seam.graph.tensors import Array

W8A8, W8A16, FP16, FP32 = "w8a8", "w8a16", "fp16", "fp32"
PRECISIONS = (W8A8, W8A16, FP16, FP32)  # the cheapest first
# The dtype of the activations in each integer precision.
INTEGER_TYPES: dict[str, type[np.unsignedinteger[Any]]] = {W8A8: np.uint8, W8A16: np.uint16}
PER_CHANNEL_OPSET = 13  # the first in which a weight can have a scale for each channel
_MIN_RANGE = 1e-4  # Qualcomm's compiler refuses a narrower one


class Range(NamedTuple):
    """The least and the greatest value of a tensor."""

    low: float
    high: float

    @classmethod
    def of(cls, values: Array) -> Range:
        return cls(float(values.min()), float(values.max())) if values.size else cls(0, 0)

    @property
    def width(self) -> float:
        """What a quantiser has to cover, which includes 0."""
        return max(self.high, 0) - min(self.low, 0)


class Quantizer(NamedTuple):
    """The scale and the zero point of a tensor in an integer precision."""

    precision: str
    scale: float
    zero_point: int

    @classmethod
    def covering(cls, values: Range, precision: str) -> Quantizer:
        """Return the quantiser that onnxruntime's own tools would give this range."""
        from onnxruntime.quantization.quant_utils import compute_scale_zp  # a plain split needs no runtime

        dtype = INTEGER_TYPES[precision]
        ends = (np.array(end, np.float32) for end in values)
        steps = (np.array(end, dtype) for end in (0, np.iinfo(dtype).max))
        zero_point, scale = compute_scale_zp(*ends, *steps, min_real_range=_MIN_RANGE)
        return cls(precision, float(scale), int(zero_point))

    @property
    def dtype(self) -> type[np.unsignedinteger[Any]]:
        return INTEGER_TYPES[self.precision]

    def quantized(self, values: Array) -> Array:
        steps = np.rint(values / np.float32(self.scale)) + self.zero_point
        return np.asarray(np.clip(steps, 0, np.iinfo(self.dtype).max), self.dtype)

    def rounded(self, values: Array) -> Array:
        """Return the values as a QuantizeLinear and a DequantizeLinear would leave them."""
        steps = self.quantized(values).astype(np.float32) - self.zero_point
        return np.asarray(steps * np.float32(self.scale), np.float32)


def is_wider(precision: str | None, than: str) -> bool:
    return precision is not None and PRECISIONS.index(precision) > PRECISIONS.index(than)
