"""Signal and noise alone, which is far quicker than a full comparison, and adds up over samples."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from partitioner.metrics.closeness import (
    LEAST_FILLER,
    chunks,
    decibels,
    dot,
    is_identical,
    scale_of,
    with_filler_restored,
)
from partitioner.metrics.leaves import Unlike, leaves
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
    wide = np.complex128 if ref.dtype.kind == "c" else np.float64
    signal = noise = 0.0
    with np.errstate(all="ignore"):
        is_plain = (
            not ref.size or not is_float(dtype_of(ref)) or max(abs(ref.min()), abs(ref.max())) < LEAST_FILLER
        )
        masked_from = math.inf if is_plain else scale_of(ref).masked_from
        for ours, theirs in chunks(got if is_plain else with_filler_restored(got, ref), ref):
            ours, theirs = ours.astype(wide), theirs.astype(wide)
            if not is_plain:
                is_same = (ours == theirs) | (np.isnan(ours) & np.isnan(theirs))
                is_near = np.abs(ours - theirs) <= 0.01 * np.abs(theirs)
                counts = (np.abs(theirs) < masked_from) | ~(is_same | is_near)
                ours, theirs = ours[counts], theirs[counts]
            error = ours - theirs
            signal, noise = signal + dot(theirs, theirs), noise + dot(error, error)
    return Power(signal, noise) if math.isfinite(signal + noise) else UNLIKE
