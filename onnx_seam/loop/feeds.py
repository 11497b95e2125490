"""Make the inputs of a loop's first step, and those of each later step from the one before."""

from __future__ import annotations

from collections.abc import Collection, Mapping

import numpy as np

from onnx_seam.data.roles import InputRole
from onnx_seam.graph.tensors import Array, TensorSpec, Values, array_dtype, is_float, is_integer
from onnx_seam.loop.roles import Loop, TokenCount

_MASKED_OUT = -1e4  # which float16 can hold


class LoopInputs:
    """Makes each step's inputs as an application would: state, tokens, masks, positions and counts.

    `declared` has the sizes that the source fixes, and `specs` those of the parts and the user too.
    """

    def __init__(
        self, loop: Loop, specs: Mapping[str, TensorSpec], declared: Mapping[str, TensorSpec]
    ) -> None:
        self._loop, self._specs, self._declared = loop, specs, declared
        has_static_cache = _has_static_cache(loop, specs)
        self._past_axes = {} if has_static_cache else loop.past_axes
        self._fixed_masks = {
            n for n in loop.masks if self._is_static(specs if has_static_cache else declared, n)
        }

    def first_inputs(self, drawn: Values, chosen: Collection[str], has_a_past: bool) -> Values:
        """Return the first step's inputs: the generated ones, with fresh state and all that follows from it.

        The `chosen` inputs stay as they are. With `has_a_past`, so does the generated state.
        """
        loop, feeds = self._loop, dict(drawn)
        for name in (set(loop.carried.values()) & feeds.keys()).difference(loop.cross_caches, chosen):
            if isinstance(feeds[name], np.ndarray) and not has_a_past:
                feeds[name] = self._initial_state(name, feeds[name])
        past, new = self._past_length(feeds), self._new_length(feeds)
        for name in loop.masks.keys() - chosen:
            feeds[name] = self._first_mask(name, feeds[name], past, new)
        for name in set(loop.positions).difference(chosen):
            feeds[name] = self._first_positions(feeds, feeds[name], past, new)
        for name in loop.counts.keys() - chosen:
            feeds[name] = np.full_like(feeds[name], _count_value(loop.counts[name], past, new))
        for name in set(loop.cache_flags).difference(chosen):
            feeds[name] = np.full_like(feeds[name], past > 0)
        return feeds

    def pairs_after(self, step: int, outputs: Values) -> dict[str, str]:
        """Return the input for each state output that this step renews.

        With a past, a merged decoder gives empty cross-attention caches, which must not replace the full
        ones.
        """
        loop = self._loop
        return {
            output: name
            for output, name in loop.carried.items()
            if name not in loop.cross_caches or (step == 0 and np.size(outputs[output]))
        }

    def next_inputs(self, feeds: Values, outputs: Values, pairs: dict[str, str], chunks: Values) -> Values:
        """Return the next step's inputs, from one step's inputs and what the source made of them."""
        loop = self._loop
        next_feeds = (
            feeds
            | {name: outputs[output] for output, name in pairs.items()}
            | self._next_token(feeds, outputs)
        )
        next_feeds |= chunks
        old, new = self._new_length(feeds), self._new_length(next_feeds)
        for name, role in loop.masks.items():
            next_feeds[name] = _next_mask(feeds[name], role, new, name in self._fixed_masks)
        for name in loop.positions:
            last = feeds[name].max(-1, keepdims=True)
            next_feeds[name] = (last + np.arange(1, new + 1)).astype(last.dtype)
        for name, count in loop.counts.items():
            next_feeds[name] = np.asarray(
                feeds[name] + _count_value(count, old, new) - _count_value(count, 0, old)
            )
        return next_feeds | {name: np.ones_like(feeds[name]) for name in loop.cache_flags} | chunks

    def next_tokens(self, feeds: Values, scores: Array) -> Array:
        """Return the most likely next token of each row. A padded prompt ends where its mask does."""
        decoding = self._loop.decoding
        assert decoding is not None
        tokens, length = feeds[decoding.tokens], self._new_length(feeds)
        if decoding.axis is not None and scores.ndim == tokens.ndim + 1:
            scores = np.moveaxis(scores, decoding.axis, -2)
        by_row = scores.reshape(tokens.size // length, -1, scores.shape[-1])
        ends, attended = np.full(len(by_row), -1), self._unpadded_tokens(feeds)
        if attended is not None and by_row.shape[1] == length and len(attended) == len(by_row):
            ends = length - 1 - attended[:, ::-1][:, :length].argmax(-1)
        return np.asarray(by_row[np.arange(len(by_row)), ends].argmax(-1))

    def _next_token(self, feeds: Values, outputs: Values) -> Values:
        """Return a decoder's next token, with the next value of each input that has one for every token."""
        decoding = self._loop.decoding
        if decoding is None:
            return {}
        prompt = feeds[decoding.tokens]
        next_feeds = {decoding.tokens: prompt}
        if decoding.axis is not None:
            # An input with a value for each token, such as their types, goes on with its last.
            per_token = (n for n, v in feeds.items() if np.shape(v) == prompt.shape and self._is_per_token(n))
            next_feeds = {
                name: feeds[name].take([-1], decoding.axis) for name in (decoding.tokens, *per_token)
            }
        picked = self.next_tokens(feeds, outputs[decoding.scores]).astype(prompt.dtype)
        return next_feeds | {decoding.tokens: picked.reshape(next_feeds[decoding.tokens].shape)}

    def _is_per_token(self, name: str) -> bool:
        """Tell whether an input has a value for each token, and no other role."""
        decoding = self._loop.decoding
        has_their_shape = (
            decoding is not None and self._declared[name].shape == self._declared[decoding.tokens].shape
        )
        return has_their_shape and name not in self._loop.derived and "encoder" not in name

    def _initial_state(self, name: str, drawn: Array) -> Array:
        """Return the state before anything has happened: an empty cache, or zeros."""
        shape, axis = list(drawn.shape), self._past_axes.get(name)
        if axis is not None and not self._is_static(self._specs, name, axis):
            shape[axis] = 0
        elif axis is not None or drawn.dtype == object:
            return drawn  # a past whose length was chosen
        return np.zeros(shape, drawn.dtype)

    def _past_length(self, feeds: Values) -> int:
        """Count the tokens that are already in the cache."""
        return next((int(feeds[name].shape[axis]) for name, axis in self._past_axes.items()), 0)

    def _new_length(self, feeds: Values) -> int:
        """Count the tokens or frames that a step adds."""
        loop = self._loop
        if loop.decoding is not None:
            axis = loop.decoding.axis
            return 1 if axis is None else max(int(feeds[loop.decoding.tokens].shape[axis]), 1)
        # A model that picks its own token has its ids among the state.
        ids = [
            name for name in loop.carried.values() if name in feeds and is_integer(self._declared[name].dtype)
        ]
        sequences = [name for name in loop.chunks if np.ndim(feeds[name]) > 1]
        sequences += [name for name in ids if np.ndim(feeds[name]) == 2]
        return int(feeds[sequences[0]].shape[1]) if sequences else 1

    def _unpadded_tokens(self, feeds: Values) -> Array | None:
        """Return true for each token that is not padding, if there is a plain mask that grows."""
        for name, role in self._loop.masks.items():
            if feeds[name].ndim == 2 and name not in self._fixed_masks:
                return np.asarray((feeds[name] != 0) != role.is_inverted)
        return None

    def _first_mask(self, name: str, drawn: Array, past: int, new: int) -> Array:
        """Return a mask over the past and the new tokens, which is causal if it has a row for each token."""
        role = self._loop.masks[name]
        total = drawn.shape[-1] if self._is_static(self._specs, name) else past + new
        attends = np.arange(total) < (past + new if role.gives_cache_length else total)
        if drawn.ndim > 2 and drawn.shape[-2] == new > 1:  # a row for each new token
            attends = np.tri(new, total, total - new, dtype=bool)
        values = attends != role.is_inverted
        if _is_additive_mask(drawn):
            values = np.where(attends, 0, _MASKED_OUT)
        return np.broadcast_to(values, (*drawn.shape[:-1], total)).astype(drawn.dtype, order="C")

    def _first_positions(self, feeds: Values, drawn: Array, past: int, new: int) -> Array:
        """Number the new tokens from the end of the past, without counting padding."""
        attended, values = self._unpadded_tokens(feeds), past + np.arange(new)
        if attended is not None and drawn.shape[-2:-1] == attended.shape[:1] and attended.shape[-1] >= new:
            values = np.maximum(attended.cumsum(-1) - 1, 0)[:, -new:]
        return np.broadcast_to(values, (*drawn.shape[:-1], new)).astype(drawn.dtype, order="C")

    @staticmethod
    def _is_static(specs: Mapping[str, TensorSpec], name: str, axis: int = -1) -> bool:
        shape = specs[name].shape
        return bool(shape and isinstance(shape[axis], int))


def _has_static_cache(loop: Loop, specs: Mapping[str, TensorSpec]) -> bool:
    """Tell whether a fused attention writes into its cache and does not grow it.

    It does so if the cache is fixed at least as long as the mask.
    """
    totals = [
        (specs[name].shape or (None,))[-1] for name, role in loop.masks.items() if role.gives_cache_length
    ]
    capacities = [(specs[name].shape or ())[axis] for name, axis in loop.past_axes.items()]
    return bool(totals) and all(
        isinstance(capacity, int) and isinstance(total, int) and capacity >= total
        for capacity in capacities
        for total in totals
    )


def _count_value(count: TokenCount, past: int, new: int) -> int:
    return {TokenCount.PAST: past, TokenCount.TOTAL: past + new, TokenCount.LAST_INDEX: past + new - 1}[count]


def _is_additive_mask(mask: Array) -> bool:
    """Tell whether a mask is added to the attention scores, so that 0 means "attend"."""
    return mask.ndim > 2 and is_float(array_dtype(mask))


def _next_mask(mask: Array, role: InputRole, new: int, is_fixed: bool) -> Array:
    """Extend a mask by `new` tokens.

    A mask of fixed length fills up from the left, and slides once it is full.
    """
    attend = 0 if _is_additive_mask(mask) else not role.is_inverted
    rows = mask[..., -1:, :] if mask.ndim > 2 and new == 1 else mask
    if not is_fixed:
        return np.concatenate([rows, np.full((*rows.shape[:-1], new), attend, mask.dtype)], -1)
    rows = rows.copy()
    for row in rows.reshape(-1, rows.shape[-1]):
        end = 1 + max(np.flatnonzero(row == attend), default=-1)
        if excess := min(max(end + new - len(row), 0), end):
            row[:-excess] = row[excess:].copy()
        row[end - excess : end - excess + new] = attend
    return rows
