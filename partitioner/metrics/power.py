"""Signal and noise alone, which is far quicker than a full comparison, and adds up over samples."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from partitioner.metrics.chunking import chunks, decibels, dot, widened
from partitioner.metrics.closeness import is_identical
from partitioner.metrics.leaves import Unlike, leaves
from partitioner.metrics.magnitude import LEAST_FILLER, scale_of, with_filler_restored
from partitioner.metrics.precision import adapted, dtype_of
from partitioner.model.tensors import Array, Value, is_float


class Power(NamedTuple):
    """Sums of squares. The noise is infinite where values differ in shape, or in being finite."""

    signal: float = 0.0
    noise: float = 0.0

    def plus(self, other: Power) -> Power:
        return Power(self.signal + other.signal, self.noise + other.noise)

    @property
    def db(self) -> float:
        return decibels(self.signal, self.noise) if math.isfinite(self.noise) else -math.inf


UNLIKE = Power(0, math.inf)


def power_of(got: Value, ref: Value) -> Power:
    """A mask's filler counts only where it is wrong, as its size would drown any error in the rest."""
    total = Power()
    try:
        for _, ours, theirs in leaves(adapted(got, dtype_of(ref)), ref):
            total = total.plus(_of_arrays(ours, theirs))
    except Unlike:
        return UNLIKE
    return total


def _of_arrays(got: Array, ref: Array) -> Power:
    if ref.dtype.kind in "OUS":
        return Power(1, 0) if is_identical(got, ref) else UNLIKE
    signal = noise = 0.0
    with np.errstate(all="ignore"):
        has_floats = ref.size and is_float(dtype_of(ref))
        is_plain = not has_floats or max(abs(ref.min()), abs(ref.max())) < LEAST_FILLER  # no filler or NaN
        masked_from = math.inf if is_plain else scale_of(ref).masked_from
        for ours, theirs in chunks(got if is_plain else with_filler_restored(got, ref), ref):
            ours, theirs = widened(ours), widened(theirs)
            if not is_plain:
                is_same = (ours == theirs) | (np.isnan(ours) & np.isnan(theirs))
                is_near = np.abs(ours - theirs) <= 0.01 * np.abs(theirs)
                counts = (np.abs(theirs) < masked_from) | ~(is_same | is_near)
                ours, theirs = ours[counts], theirs[counts]
            error = ours - theirs
            signal, noise = signal + dot(theirs, theirs), noise + dot(error, error)
    return Power(signal, noise) if math.isfinite(signal + noise) else UNLIKE
