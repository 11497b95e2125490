"""What a sample leaves behind of its tensors, for judging whether a pass proves anything."""

from __future__ import annotations

import zlib
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from onnx_seam.compare.numerics import chunks_of, tensors_in, to_float64
from onnx_seam.compare.thresholds import IDLE_OUTPUT_BELOW, NEAR_ZERO
from onnx_seam.graph.index import Graph
from onnx_seam.graph.tensors import TensorSpec, Value, Values
from onnx_seam.util.messages import quoted
from onnx_seam.util.notation import natural_key


class OutputStats(NamedTuple):
    """Enough of one output of one sample to judge it by."""

    size: int  # finite values
    low: float
    high: float
    digest: int  # differs between samples if the output does


def output_stats_of(value: Value) -> OutputStats:
    size, low, high, digest = 0, np.inf, -np.inf, 0
    for array in tensors_in(value):
        for chunk in chunks_of(array):
            if chunk.dtype.kind in "OUS":
                chunk = np.array([zlib.crc32(str(text).encode(errors="replace")) for text in chunk])
            digest = zlib.crc32(chunk.tobytes(), digest)
            numbers = (
                chunk if chunk.dtype.kind in "iu" or chunk.dtype == np.float32 else to_float64(chunk).real
            )
            numbers = numbers[np.isfinite(numbers)]
            if numbers.size:
                size += numbers.size
                low, high = min(low, numbers.min().item()), max(high, numbers.max().item())
    return OutputStats(size, low, high, digest)


def joined(first: OutputStats, second: OutputStats) -> OutputStats:
    """Return a glimpse of one output over two steps."""
    digest = zlib.crc32(second.digest.to_bytes(4), first.digest)
    return OutputStats(
        max(first.size, second.size), min(first.low, second.low), max(first.high, second.high), digest
    )


def empty_inputs(source: Graph, feeds: Values) -> set[str]:
    """Leave out those that the source declares to be empty."""
    arrays = ((name, value) for name, value in feeds.items() if isinstance(value, np.ndarray))
    empty = (name for name, array in arrays if not array.size)
    return {name for name in empty if 0 not in (source.inputs.get(name, TensorSpec()).shape or ())}


def sizes_at_one(specs: Mapping[str, TensorSpec], feeds: Values) -> set[str]:
    """Name the dynamic sizes that are 1 in this sample."""
    return {
        size or f"{name}[{axis}]"
        for name, value in feeds.items()
        for axis, size in enumerate(specs[name].shape or ())
        if not isinstance(size, int) and value.shape[axis] == 1
    }


class Evidence:
    """Keeps a fixed amount for each output, however many samples there are."""

    def __init__(self) -> None:
        self._samples = 0
        self._seen: dict[str, OutputStats] = {}
        self._stuck: set[str] = set()
        self._empty: set[str] = set()
        self._varied: set[str] = set()

    def add(self, output_stats: dict[str, OutputStats], stuck: set[str], empty: set[str]) -> None:
        self._empty = self._empty & empty if self._samples else empty
        self._stuck = self._stuck & stuck if self._samples else stuck
        self._samples += 1
        for name, new in output_stats.items():
            old = self._seen.get(name, new)
            if old.digest != new.digest:
                self._varied.add(name)
            self._seen[name] = joined(old, new)._replace(digest=old.digest)

    @property
    def has_finite_output(self) -> bool:
        return any(seen.size for seen in self._seen.values())

    @property
    def has_idle_output(self) -> bool:
        """As a detector's is, where it finds nothing."""
        return any(
            seen.low == seen.high or max(-seen.low, seen.high) < IDLE_OUTPUT_BELOW
            for seen in self._seen.values()
        )

    def warnings(self) -> Iterator[str]:
        if self._stuck:
            yield (
                f"the model ran only with {quoted(sorted(self._stuck))} at 1, so a match proves little; "
                "give real sizes with --dim or --shape"
            )
        if self._empty:
            yield (
                f"every sample left {quoted(sorted(self._empty, key=natural_key), 2)} empty, so what reads "
                "that was not tested; if it is a cache, fill it with --steps, or give one with --inputs"
            )
        weak: dict[str, list[str]] = {}
        for name, seen in self._seen.items():
            if not seen.size:
                weak.setdefault("empty or never finite", []).append(name)
            elif seen.low == seen.high and seen.size > 1:
                weak.setdefault("constant", []).append(name)
            elif 0 < max(-seen.low, seen.high) < NEAR_ZERO:
                weak.setdefault(f"near zero (below {NEAR_ZERO:g})", []).append(name)
            elif self._samples > 1 and name not in self._varied:
                weak.setdefault("the same for every sample", []).append(name)
        for fault, names in weak.items():
            subject = (
                f"the output {quoted(names)} is" if len(names) == 1 else f"the outputs {quoted(names)} are"
            )
            yield (
                f"{subject} {fault} on these inputs, so a match there proves little; "
                "try real data with --inputs"
            )
