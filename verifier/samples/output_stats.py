"""Statistics of the samples' inputs and outputs, which tell whether a pass proves anything."""

from __future__ import annotations

import zlib
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from onnx_seam.compare.numerics import chunks_of, tensors_in, to_float64
from onnx_seam.compare.thresholds import IDLE_OUTPUT_BELOW, NEAR_ZERO
from onnx_seam.graph.index import Graph
from onnx_seam.graph.tensors import TensorSpec, Value, Values
from onnx_seam.util.messages import Kind, Message, quoted
from onnx_seam.util.notation import natural_key

_PROVES_LITTLE = " on these inputs, so a match there proves little; try real data with --inputs"


class CoverageWarning(Kind):
    """The samples leave so much untested that a pass proves little."""

    DIMS_AT_ONE = (
        "the model ran only with {listed} at 1, so a match proves little; "
        "give real sizes with --dim or --shape"
    )
    EMPTY_INPUTS = (
        "every sample left {listed} empty, so what reads that was not tested; "
        "if it is a cache, fill it with --steps, or give one with --inputs"
    )
    NEVER_FINITE = "{subject} empty or never finite" + _PROVES_LITTLE
    CONSTANT = "{subject} constant" + _PROVES_LITTLE
    NEAR_ZERO = "{subject} near zero (below {threshold:g})" + _PROVES_LITTLE
    SAME_FOR_EVERY_SAMPLE = "{subject} the same for every sample" + _PROVES_LITTLE


class OutputStats(NamedTuple):
    """The range and a checksum of one output of the source."""

    size: int  # finite values
    low: float
    high: float
    digest: int  # differs between samples if the output does

    @classmethod
    def of(cls, value: Value) -> OutputStats:
        size, low, high, digest = 0, np.inf, -np.inf, 0
        for array in tensors_in(value):
            for chunk in chunks_of(array):
                if chunk.dtype.kind in "OUS":
                    chunk = np.array([zlib.crc32(str(text).encode(errors="replace")) for text in chunk])
                digest = zlib.crc32(chunk.tobytes(), digest)
                is_plain = chunk.dtype.kind in "iu" or chunk.dtype == np.float32
                numbers = chunk if is_plain else to_float64(chunk).real
                numbers = numbers[np.isfinite(numbers)]
                if numbers.size:
                    size += numbers.size
                    low, high = min(low, numbers.min().item()), max(high, numbers.max().item())
        return cls(size, low, high, digest)

    @property
    def magnitude(self) -> float:
        return max(-self.low, self.high)

    @property
    def is_idle(self) -> bool:
        """Whether it is empty, constant or near zero, as the results of many wrong models would be too."""
        return not self.size or (self.low == self.high and self.size > 1) or self.magnitude < NEAR_ZERO

    def merged(self, later: OutputStats) -> OutputStats:
        """Return the statistics of this output over both runs."""
        return OutputStats(
            size=max(self.size, later.size),
            low=min(self.low, later.low),
            high=max(self.high, later.high),
            digest=zlib.crc32(later.digest.to_bytes(4), self.digest),
        )


class SampleStats(NamedTuple):
    """What one sample exercised of the source."""

    outputs: dict[str, OutputStats]
    dims_at_one: set[str]  # dynamic sizes that the generator had to leave at 1
    empty_inputs: set[str]

    def merged(self, later: SampleStats) -> SampleStats:
        """Return what two samples, or two steps of a loop, exercised between them."""
        return SampleStats(
            {name: stats.merged(later.outputs[name]) for name, stats in self.outputs.items()},
            self.dims_at_one & later.dims_at_one,
            self.empty_inputs & later.empty_inputs,
        )


def dims_at_one(specs: Mapping[str, TensorSpec], feeds: Values) -> set[str]:
    """Name the dynamic sizes that are 1 in this sample."""
    return {
        size or f"{name}[{axis}]"
        for name, value in feeds.items()
        for axis, size in enumerate(specs[name].shape or ())
        if not isinstance(size, int) and value.shape[axis] == 1
    }


def empty_inputs(source: Graph, feeds: Values) -> set[str]:
    """Name the inputs that hold nothing, except those that the source declares to be empty."""
    arrays = ((name, value) for name, value in feeds.items() if isinstance(value, np.ndarray))
    empty = (name for name, array in arrays if not array.size)
    return {name for name in empty if 0 not in (source.inputs.get(name, TensorSpec()).shape or ())}


class Coverage:
    """What all the samples exercised of the source. Its size does not grow with their number."""

    def __init__(self) -> None:
        self._samples = 0
        self._first = self._total = SampleStats({}, set(), set())
        self._varied: set[str] = set()  # the outputs that differ between samples

    def add(self, stats: SampleStats) -> None:
        if self._samples:
            first = self._first.outputs
            self._varied.update(name for name in first if first[name].digest != stats.outputs[name].digest)
            self._total = self._total.merged(stats)
        else:
            self._first = self._total = stats
        self._samples += 1

    @property
    def has_finite_output(self) -> bool:
        return any(stats.size for stats in self._total.outputs.values())

    @property
    def has_idle_output(self) -> bool:
        """Whether an output is constant or tiny, as a detector's is where it finds nothing."""
        outputs = self._total.outputs.values()
        return any(stats.low == stats.high or stats.magnitude < IDLE_OUTPUT_BELOW for stats in outputs)

    @property
    def constant_outputs(self) -> list[str]:
        """The outputs that were empty or one value throughout, as a dead device's might be too."""
        return [
            name
            for name, stats in self._total.outputs.items()
            if stats.low >= stats.high and (stats.size != 1 or self._samples > 1)
        ]

    @property
    def idle_outputs(self) -> list[str]:
        """The outputs on which a match proves little."""
        return list(filter(self._warning_about, self._total.outputs))

    def warnings(self) -> Iterator[Message]:
        if names := sorted(self._total.dims_at_one):
            yield CoverageWarning.DIMS_AT_ONE(listed=quoted(names), names=names)
        if names := sorted(self._total.empty_inputs, key=natural_key):
            yield CoverageWarning.EMPTY_INPUTS(listed=quoted(names, 2), names=names)
        by_kind: dict[CoverageWarning, list[str]] = {}
        for name in self._total.outputs:
            if kind := self._warning_about(name):
                by_kind.setdefault(kind, []).append(name)
        for kind, names in by_kind.items():
            subject = ("the output {} is" if len(names) == 1 else "the outputs {} are").format(quoted(names))
            yield kind(subject=subject, names=names, threshold=NEAR_ZERO)

    def _warning_about(self, output: str) -> CoverageWarning | None:
        """Say why a match on this output proves little, if it does."""
        stats = self._total.outputs[output]
        if not stats.size:
            return CoverageWarning.NEVER_FINITE
        if stats.low == stats.high and stats.size > 1:
            return CoverageWarning.CONSTANT
        if 0 < stats.magnitude < NEAR_ZERO:
            return CoverageWarning.NEAR_ZERO
        if self._samples > 1 and output not in self._varied:
            return CoverageWarning.SAME_FOR_EVERY_SAMPLE
        return None
