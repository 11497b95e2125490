"""Inputs that noise never gives, and on which a lost epsilon shows: zeros, and rows of one value."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from onnx_seam.graph.tensors import Array, Value, Values, array_dtype, is_float

_LEVELS = np.array([1, -2, 0.5, 4])  # exact in every float type, and so is a sum of copies of one
_LONGEST_SETTING = 8


class Probe(NamedTuple):
    name: str
    feeds: Values


def probes_like(feeds: Values) -> list[Probe]:
    """Replace the float data of real inputs. Indices and sizes stay, or the part might not run."""
    if not any(map(_is_data, feeds.values())):
        return []
    fillers: dict[str, Callable[[Array], Array]] = {"zeros": np.zeros_like, "constant rows": _constant_rows}
    return [
        Probe(kind, {name: fill(value) if _is_data(value) else value for name, value in feeds.items()})
        for kind, fill in fillers.items()
    ]


def _is_data(value: Value) -> bool:
    """A scalar or a short vector is more likely a setting, such as the scales of a Resize."""
    if not isinstance(value, np.ndarray) or not is_float(array_dtype(value)):
        return False
    return value.ndim > 1 or value.size > _LONGEST_SETTING


def _constant_rows(like: Array) -> Array:
    rows = like.shape[:-1]
    levels = np.resize(_LEVELS, math.prod(rows)).reshape(*rows, 1)
    return np.broadcast_to(levels, like.shape).astype(like.dtype, order="C")
