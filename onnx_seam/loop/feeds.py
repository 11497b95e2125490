"""The inputs of a loop's first step, and of each step from the one before."""

from __future__ import annotations

from collections.abc import Collection, Mapping

import numpy as np

from onnx_seam.data.roles import InputRole
from onnx_seam.graph.tensors import Array, TensorSpec, Values, array_dtype, is_float, is_integer
from onnx_seam.loop.roles import Count, Loop

_MASKED_OUT = -1e4  # which float16 can hold


class Feeder:
    """`declared` has the sizes that the source fixes, and `specs` those of the parts and the user too."""

    def __init__(
        self, loop: Loop, specs: Mapping[str, TensorSpec], declared: Mapping[str, TensorSpec]
    ) -> None:
        self._loop, self._specs, self._declared = loop, specs, declared
        is_buffered = _has_room_for_all(loop, specs)
        self._past_axes = {} if is_buffered else loop.past_axes
        self._fixed_masks = {n for n in loop.masks if self._is_fixed(specs if is_buffered else declared, n)}

    def opening(self, drawn: Values, chosen: Collection[str], has_a_past: bool) -> Values:
        """Make generated inputs into those that an application starts with, but for the `chosen` ones."""
        loop, feeds = self._loop, dict(drawn)
        for name in (set(loop.carried.values()) & feeds.keys()).difference(loop.crossed, chosen):
            if isinstance(feeds[name], np.ndarray) and not has_a_past:
                feeds[name] = self._blank(name, feeds[name])
        past, new = self._past(feeds), self._length(feeds)
        for name in loop.masks.keys() - chosen:
            feeds[name] = self._first_mask(name, feeds[name], past, new)
        for name in set(loop.positions).difference(chosen):
            feeds[name] = self._first_positions(feeds, feeds[name], past, new)
        for name in loop.counts.keys() - chosen:
            feeds[name] = np.full_like(feeds[name], _counted(loop.counts[name], past, new))
        for name in set(loop.switches).difference(chosen):
            feeds[name] = np.full_like(feeds[name], past > 0)
        return feeds

    def pairs_after(self, step: int, made: Values) -> dict[str, str]:
        """Return the state that a step renews. With a past, a merged decoder gives empty cross caches."""
        loop = self._loop
        return {
            output: name
            for output, name in loop.carried.items()
            if name not in loop.crossed or (step == 0 and np.size(made[output]))
        }

    def following(self, feeds: Values, made: Values, pairs: dict[str, str], chunks: Values) -> Values:
        """Return the next step's inputs, from one step's inputs and what the source made of them."""
        loop = self._loop
        ahead = feeds | {name: made[output] for output, name in pairs.items()} | self._next_token(feeds, made)
        ahead |= chunks
        old, new = self._length(feeds), self._length(ahead)
        for name, hint in loop.masks.items():
            ahead[name] = _next_mask(feeds[name], hint, new, name in self._fixed_masks)
        for name in loop.positions:
            last = feeds[name].max(-1, keepdims=True)
            ahead[name] = (last + np.arange(1, new + 1)).astype(last.dtype)
        for name, count in loop.counts.items():
            ahead[name] = np.asarray(feeds[name] + _counted(count, old, new) - _counted(count, 0, old))
        return ahead | {name: np.ones_like(feeds[name]) for name in loop.switches} | chunks

    def picks(self, feeds: Values, scores: Array) -> Array:
        """Return the most likely next token of each row. A padded prompt ends where its mask does."""
        decoding = self._loop.decoding
        assert decoding is not None
        tokens, length = feeds[decoding.tokens], self._length(feeds)
        if decoding.axis is not None and scores.ndim == tokens.ndim + 1:
            scores = np.moveaxis(scores, decoding.axis, -2)
        by_row = scores.reshape(tokens.size // length, -1, scores.shape[-1])
        ends, attended = np.full(len(by_row), -1), self._attended(feeds)
        if attended is not None and by_row.shape[1] == length and len(attended) == len(by_row):
            ends = length - 1 - attended[:, ::-1][:, :length].argmax(-1)
        return np.asarray(by_row[np.arange(len(by_row)), ends].argmax(-1))

    def _next_token(self, feeds: Values, made: Values) -> Values:
        decoding = self._loop.decoding
        if decoding is None:
            return {}
        prompt = feeds[decoding.tokens]
        ahead = {decoding.tokens: prompt}
        if decoding.axis is not None:
            # An input with a value for each token, such as their types, goes on with its last.
            alike = (n for n, v in feeds.items() if np.shape(v) == prompt.shape and self._follows_tokens(n))
            ahead = {name: feeds[name].take([-1], decoding.axis) for name in (decoding.tokens, *alike)}
        picked = self.picks(feeds, made[decoding.scores]).astype(prompt.dtype)
        return ahead | {decoding.tokens: picked.reshape(ahead[decoding.tokens].shape)}

    def _follows_tokens(self, name: str) -> bool:
        decoding = self._loop.decoding
        is_alike = (
            decoding is not None and self._declared[name].shape == self._declared[decoding.tokens].shape
        )
        return is_alike and name not in self._loop.derived and "encoder" not in name

    def _blank(self, name: str, drawn: Array) -> Array:
        """Return the state before anything has happened: an empty cache, or zeros."""
        shape, axis = list(drawn.shape), self._past_axes.get(name)
        if axis is not None and not self._is_fixed(self._specs, name, axis):
            shape[axis] = 0
        elif axis is not None or drawn.dtype == object:
            return drawn  # a past whose length was chosen
        return np.zeros(shape, drawn.dtype)

    def _past(self, feeds: Values) -> int:
        return next((int(feeds[name].shape[axis]) for name, axis in self._past_axes.items()), 0)

    def _length(self, feeds: Values) -> int:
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

    def _attended(self, feeds: Values) -> Array | None:
        """Return true for each token that is not padding, if there is a plain mask that grows."""
        for name, hint in self._loop.masks.items():
            if feeds[name].ndim == 2 and name not in self._fixed_masks:
                return np.asarray((feeds[name] != 0) != hint.marks_padding)
        return None

    def _first_mask(self, name: str, drawn: Array, past: int, new: int) -> Array:
        hint = self._loop.masks[name]
        total = drawn.shape[-1] if self._is_fixed(self._specs, name) else past + new
        attends = np.arange(total) < (past + new if hint.is_counted else total)
        if drawn.ndim > 2 and drawn.shape[-2] == new > 1:  # a row for each new token
            attends = np.tri(new, total, total - new, dtype=bool)
        values = attends != hint.marks_padding
        if _is_added_to_scores(drawn):
            values = np.where(attends, 0, _MASKED_OUT)
        return np.broadcast_to(values, (*drawn.shape[:-1], total)).astype(drawn.dtype, order="C")

    def _first_positions(self, feeds: Values, drawn: Array, past: int, new: int) -> Array:
        attended, values = self._attended(feeds), past + np.arange(new)
        if attended is not None and drawn.shape[-2:-1] == attended.shape[:1] and attended.shape[-1] >= new:
            values = np.maximum(attended.cumsum(-1) - 1, 0)[:, -new:]
        return np.broadcast_to(values, (*drawn.shape[:-1], new)).astype(drawn.dtype, order="C")

    @staticmethod
    def _is_fixed(specs: Mapping[str, TensorSpec], name: str, axis: int = -1) -> bool:
        shape = specs[name].shape
        return bool(shape and isinstance(shape[axis], int))


def _has_room_for_all(loop: Loop, specs: Mapping[str, TensorSpec]) -> bool:
    """A fused attention writes into its cache, and does not grow it, if it is fixed as long as the mask."""
    totals = [(specs[name].shape or (None,))[-1] for name, hint in loop.masks.items() if hint.is_counted]
    rooms = [(specs[name].shape or ())[axis] for name, axis in loop.past_axes.items()]
    return bool(totals) and all(
        isinstance(room, int) and isinstance(total, int) and room >= total
        for room in rooms
        for total in totals
    )


def _counted(count: Count, past: int, new: int) -> int:
    return {Count.PAST: past, Count.TOTAL: past + new, Count.LAST_INDEX: past + new - 1}[count]


def _is_added_to_scores(mask: Array) -> bool:
    return mask.ndim > 2 and is_float(array_dtype(mask))


def _next_mask(mask: Array, hint: InputRole, new: int, is_fixed: bool) -> Array:
    """A mask of fixed length fills up from the left, and slides once it is full."""
    attend = 0 if _is_added_to_scores(mask) else not hint.marks_padding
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
