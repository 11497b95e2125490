"""Attention masks in a loop: which keys each step may attend to, for each way of filling a cache."""

from __future__ import annotations

from enum import Enum, auto

import numpy as np

from onnx_seam.data.mask_values import MASKED_OUT
from onnx_seam.data.roles import InputRole
from onnx_seam.graph.tensors import Array, array_dtype, is_float


class Layout(Enum):
    """Where the tokens lie along a mask's last axis."""

    GROWING = auto()  # it is as long as the text
    FROM_START = auto()  # it fills up from the left, and slides once it is full
    FROM_END = auto()  # the latest token is the last, and the earlier ones slide left
    SPLIT = auto()  # the cache fills up from the left, and the new tokens come after its end


def first_keys(layout: Layout, total: int, past: int, new: int) -> Array:
    """Return true for each of `total` keys that holds a token, at a loop's first step."""
    keys = np.arange(total)
    if layout is Layout.SPLIT:
        return np.asarray((keys < past) | (keys >= total - new))
    return np.asarray((keys[::-1] if layout is Layout.FROM_END else keys) < past + new)


def next_keys(layout: Layout, keys: Array, old: int, new: int) -> Array:
    """Add `new` tokens to those of a step that had `old` new ones."""
    if layout is Layout.GROWING:
        return np.concatenate([keys, np.ones((*keys.shape[:-1], new), bool)], -1)
    keys = keys.copy()
    rows = keys.reshape(-1, keys.shape[-1])
    filled, count = (rows[:, :-new], old) if layout is Layout.SPLIT else (rows, new)
    for row in filled:
        end = 1 + max(np.flatnonzero(row), default=-1)
        if excess := min(max(end + count - len(row), 0), end):
            row[:-excess] = row[excess:].copy()
        row[end - excess : end - excess + count] = True
    return keys


def keys_of(mask: Array, role: InputRole) -> Array:
    """Return true for each key that a mask's last token attends to."""
    last = mask[..., -1:, :] if mask.ndim > 2 else mask
    attended, hidden = _values(mask, role)
    return np.asarray(last == attended if attended == 0 else last != hidden)


def mask_of(keys: Array, like: Array, role: InputRole, rows: int) -> Array:
    """Return a mask in the form of another. With several `rows`, one for each new token, it is causal."""
    if like.ndim > 2:
        later_keys = np.flip(np.flip(keys, -1).cumsum(-1), -1) - 1
        keys = keys & (later_keys >= np.arange(rows)[::-1, None])
    shape = (*like.shape[:-2], rows) if like.ndim > 2 else like.shape[:-1]
    return as_mask(np.broadcast_to(keys, (*shape, keys.shape[-1])), like, role)


def as_mask(attends: Array, like: Array, role: InputRole) -> Array:
    """Spell where attention is allowed as another mask does."""
    attended, hidden = _values(like, role)
    if hidden == MASKED_OUT:
        hidden = like.min(initial=0) or hidden  # the user's own, if it has one
    return np.where(attends, attended, hidden).astype(like.dtype, order="C")


def _values(mask: Array, role: InputRole) -> tuple[float, float]:
    """Return a mask's values for "attend" and "ignore". If the graph does not show them, its type does."""
    return role.attend_and_ignore(is_added=mask.ndim > 2 and is_float(array_dtype(mask)))
