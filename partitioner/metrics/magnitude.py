"""How large a tensor's values are, apart from filler: the huge numbers, such as -1e9, that a mask holds."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from partitioner.metrics.chunking import widened
from partitioner.model.tensors import Array

LEAST_FILLER = 9e3  # just under the -1e4 of masks that are made for float16
NO_ACTIVATION = 1e8  # no real activation is this large
ALWAYS_FILLER = 1e30  # whatever the other values are
_FILLER_GAP = 100  # how many times larger filler is than every other value
_MOST_SAMPLED = 1 << 16


class Scale(NamedTuple):
    magnitude: float  # what a default atol follows
    masked_from: float  # values of this size or more are a mask's filler, not signal


def scale_of(array: Array) -> Scale:
    """The magnitude is the root mean square, capped at 1 or the median non-zero size, whichever is larger.

    Filler such as -1e9 is left out, or it would excuse any error in the rest.
    """
    flat = array.reshape(-1)
    # An odd stride does not keep to one column of an even-sized tensor.
    values = widened(flat[:: flat.size // _MOST_SAMPLED | 1])
    values = values[np.isfinite(values)]
    masked_from = _filler_size(values)
    sizes = np.abs(values[np.abs(values) < masked_from])
    peak = float(sizes.max(initial=0))
    if not peak:
        return Scale(0.0, masked_from)
    rms = peak * float(np.sqrt(np.mean(np.square(sizes / peak))))
    return Scale(rms if rms <= 1 else min(rms, max(1.0, float(np.median(sizes[sizes > 0])))), masked_from)


def _filler_size(values: Array) -> float:
    """Filler is huge, lies far above every other value, and is all negative or all alike."""
    sizes = np.abs(values)
    if sizes.max(initial=0) < LEAST_FILLER:
        return math.inf
    ladder = np.unique(sizes)
    for least in ladder[1:][(ladder[1:] >= LEAST_FILLER) & (ladder[1:] / _FILLER_GAP > ladder[:-1])]:
        if (values[sizes >= least].real < 0).all() or ladder[-1] / 1.1 < least:
            return float(least) / 2
    return math.inf


def with_filler_restored(got: Array, ref: Array) -> Array:
    """Put the source's filler back where `got` has clipped it, as -3.4e38 is to -65504, and still masks.

    A large activation that saturates looks much the same, so the filler must be plainly artificial.
    """
    if got.shape != ref.shape or not ref.size or ref.dtype.kind == "c":
        return got
    if not (float(ref.min()) <= -LEAST_FILLER or float(ref.max()) >= ALWAYS_FILLER):
        return got
    theirs, ours = widened(ref), widened(got)
    is_masked = np.abs(theirs) >= min(scale_of(ref).masked_from, ALWAYS_FILLER)
    is_filler = is_masked & ((theirs < 0) | (np.isfinite(theirs) & (theirs >= ALWAYS_FILLER)))
    sizes = np.abs(theirs[is_filler])
    are_alike = sizes.size > 1 and sizes.max() < 1.01 * sizes.min()
    if not sizes.size or not (are_alike or sizes.min() >= NO_ACTIVATION):
        return got
    least = max(LEAST_FILLER, 10 * np.nanmax(np.abs(theirs[~is_masked]), initial=0))
    with np.errstate(invalid="ignore"):
        is_clipped = is_filler & (ours != theirs) & (ours * np.sign(theirs) >= least)
    return np.where(is_clipped, ref, got) if is_clipped.any() else got
