"""Find channels that are far smaller than the rest, such as scores beside boxes in pixels.

A figure for the whole tensor does not see them, so each such group gets figures of its own.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from onnx_seam.compare.numerics import CHUNK_ELEMENTS, cosine, decibels, dot
from onnx_seam.compare.thresholds import (
    CHANNEL_GAP,
    CHANNEL_GAP_IF_FEW,
    COLLAPSED_NOISE_SHARE,
    FEW_CHANNEL_VALUES,
    MIN_CHANNEL_DENSITY,
    NEGLIGIBLE_CHANNEL_BELOW,
    SHORT_AXIS,
    SHORT_AXIS_SPAN,
)
from onnx_seam.graph.tensors import Array


class ChannelGroup(NamedTuple):
    """Channels of about one scale along an axis, with the figures of their values alone."""

    axis: int
    channels: list[int]
    peak: float  # of the source's values
    max_error: float
    sqnr_db: float
    cosine: float
    is_negligible: bool  # so small, or so seldom active, that rounding may wipe it out
    are_scores: bool  # between 0 and 1
    is_flattened: bool  # scores between 0 and 1, which have all become one value

    def __str__(self) -> str:
        first, last = self.channels[0], self.channels[-1]
        if last - first + 1 == len(self.channels):
            which = str(first) if first == last else f"{first} to {last}"
            return f"the values at {which} on axis {self.axis}"
        return f"the values at {len(self.channels)} places on axis {self.axis}"


def small_groups(
    got: Array, ref: Array, masked_from: float, *, has_probabilities: bool
) -> list[ChannelGroup]:
    """Return, for every axis, each group of channels but the largest. A mask's filler is left out.

    Probabilities make one group, since those of an unlikely class have no scale of their own.
    """
    groups: list[ChannelGroup] = []
    for axis, length in enumerate(ref.shape):
        if length > 1 and ref.size:
            shape = (math.prod(ref.shape[:axis]), length, -1)
            channels = _Axis(axis, got.reshape(shape), ref.reshape(shape), masked_from)
            found = list(channels.small_groups())
            groups += channels.with_scores_joined(found) if has_probabilities else found
    return groups


class _Axis:
    """Groups the channels of one axis by scale. Both tensors are viewed as [before, channel, after]."""

    def __init__(self, axis: int, got: Array, ref: Array, masked_from: float) -> None:
        self._axis, self._got, self._ref, self._masked_from = axis, got, ref, masked_from
        self._energy, self._active = np.zeros((2, ref.shape[1]))
        for rows, channels in _blocks(ref.shape):
            block = ref[rows, channels].astype(np.float64)
            block[~(np.abs(block) < masked_from)] = 0
            self._energy[channels] += np.einsum("ijk,ijk->j", block, block)
            self._active[channels] += np.count_nonzero(block, axis=(0, 2))

    def small_groups(self) -> Iterator[ChannelGroup]:
        """Sort the channels by scale, and yield a group after each wide gap."""
        nonzero = np.flatnonzero(self._energy)
        scales = np.sqrt(self._energy[nonzero] / self._active[nonzero])
        order = np.argsort(-scales)
        nonzero, scales = nonzero[order], scales[order]
        is_few = np.minimum(self._active[nonzero[1:]], self._active[nonzero[:-1]]) < FEW_CHANNEL_VALUES
        starts = (
            np.flatnonzero(scales[:-1] >= scales[1:] * np.where(is_few, CHANNEL_GAP_IF_FEW, CHANNEL_GAP)) + 1
        )
        if 0 < len(nonzero) <= self._ref.shape[1] <= SHORT_AXIS and not is_few.any():
            starts = np.array(list(_starts_on_short_axis(scales, starts)), int)
        for start, end in itertools.pairwise([*starts, len(nonzero)]):
            yield self._measure_group(np.sort(nonzero[start:end]), self._active[nonzero[:start]].mean())

    def with_scores_joined(self, groups: list[ChannelGroup]) -> list[ChannelGroup]:
        scores = sorted(channel for group in groups if group.are_scores for channel in group.channels)
        joined = [self._measure_group(np.array(scores), 0)] if scores else []
        return [group for group in groups if not group.are_scores] + joined

    def _measure_group(self, members: Array, usual_activity: float) -> ChannelGroup:
        """Measure these channels. `usual_activity` is the larger ones' mean count of non-zero values."""
        sums, peak, max_error = np.zeros(4), 0.0, 0.0
        are_scores, seen = True, set[float]()
        for rows, channels in _blocks((self._ref.shape[0], len(members), self._ref.shape[2])):
            got, ref = (side[rows, members[channels]].astype(np.float64) for side in (self._got, self._ref))
            kept = (np.abs(ref) < self._masked_from) & np.isfinite(got)
            got, ref = got[kept], ref[kept]
            if ref.size:
                error = np.abs(got - ref)
                sums += [dot(error, error), dot(ref, ref), dot(got, got), dot(got, ref)]
                peak, max_error = max(peak, np.abs(ref).max()), max(max_error, error.max())
                are_scores = are_scores and ref.min() >= 0 and peak <= 1
                seen.update((got.min(), got.max()))
        noise, signal, energy, overlap = sums
        overall = math.sqrt(self._energy.sum() / self._ref.size)
        is_sparse = self._active[members].mean() < MIN_CHANNEL_DENSITY * usual_activity
        return ChannelGroup(
            self._axis,
            members.tolist(),
            float(peak),
            float(max_error),
            decibels(signal, noise),
            cosine(overlap, signal, energy) if noise else 1.0,
            is_negligible=bool(is_sparse or peak < NEGLIGIBLE_CHANNEL_BELOW * min(1, overall)),
            are_scores=bool(are_scores),
            is_flattened=bool(
                are_scores
                and len(seen) == 1
                and overall > CHANNEL_GAP
                and noise > signal * COLLAPSED_NOISE_SHARE
            ),
        )


def _starts_on_short_axis(scales: Array, starts: Array) -> Iterator[int]:
    """Yield where groups start on a short axis: at `starts`, and wherever the scale has fallen far.

    Each of a few channels may be a quantity of its own, with no wide gap between any two of them.
    """
    top = scales[0]
    for at, scale in enumerate(scales):
        if at in starts or scale <= min(top / CHANNEL_GAP, scales[0] / SHORT_AXIS_SPAN):
            top = scale
            yield at


def _blocks(shape: tuple[int, ...]) -> Iterator[tuple[slice, slice]]:
    """Cover the first two axes in pieces, so that no large copy is made."""
    rows, channels, inner = shape
    width = max(1, min(channels, CHUNK_ELEMENTS // inner))
    height = max(1, CHUNK_ELEMENTS // (width * inner))
    for row, channel in itertools.product(range(0, rows, height), range(0, channels, width)):
        yield slice(row, row + height), slice(channel, channel + width)
