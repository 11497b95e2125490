"""Make the inputs of a loop's first step, and those of each later step from the one before."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from typing import NamedTuple

import numpy as np

from onnx_seam.data.caches import ENCODER_NAME, TokenCount, Update
from onnx_seam.graph.tensors import Array, TensorSpec, Value, Values
from onnx_seam.loop.masks import Layout, first_keys, keys_of, mask_of, next_keys
from onnx_seam.loop.roles import Loop


class LoopStep(NamedTuple):
    """One step of a model's loop."""

    number: int
    feeds: Values
    results: Values
    pairs: dict[str, str]  # the input that each output goes to at the next
    renew: Callable[[str, Value, Value], Value]  # such an input's next value, from its last and that output
    past: int  # the tokens that came before it
    new: int  # and those that it adds


class LoopInputs:
    """Makes each step's inputs as an application would: state, tokens, masks, positions and counts.

    `declared` has the sizes that the source fixes, and `specs` those of the parts and the user too.
    """

    def __init__(
        self, loop: Loop, specs: Mapping[str, TensorSpec], declared: Mapping[str, TensorSpec]
    ) -> None:
        self._loop, self._specs, self._declared = loop, specs, declared
        self._sizes = {name: _static_size(specs[name], cache.axis) for name, cache in loop.caches.items()}
        self._is_written_in_place = self._has_fused_buffer() or any(
            self._sizes[name] and cache.update in (Update.IN_PLACE, Update.RING)
            for name, cache in loop.caches.items()
        )
        # A size that only the parts or the user fix is a past of that length, unless it is a buffer's.
        self._growing = {
            name: cache.axis
            for name, cache in loop.caches.items()
            if cache.update is not Update.RING and not (self._sizes[name] and self._is_written_in_place)
            if not _static_size(declared[name], cache.axis) and cache.can_grow
        }
        self._appends = any(count.addresses_cache for count in loop.counts.values()) or any(
            role.gives_cache_length for role in loop.masks.values()
        )

    def is_full_after(self, step: LoopStep) -> bool:
        """Tell whether the caches are buffers that drop no token, and have no room for another step's."""
        updates = {cache.update for cache in self._loop.caches.values()}
        if not self._is_written_in_place or Update.RING in updates:
            return False
        following = 1 if self._loop.decoding or self._loop.takes_single_rows else step.new
        return step.past + step.new + following > min(filter(None, self._sizes.values()))

    def first_inputs(self, drawn: Values, chosen: Collection[str], *, has_a_past: bool) -> Values:
        """Return the first step's inputs: the generated ones, with fresh state and all that follows from it.

        The `chosen` inputs stay as they are. With `has_a_past`, so does the generated state.
        """
        loop, feeds = self._loop, dict(drawn)
        for name in (set(loop.carried.values()) & feeds.keys()).difference(loop.cross_caches, chosen):
            if isinstance(feeds[name], np.ndarray) and not has_a_past:
                feeds[name] = self._initial_state(name, feeds[name])
        past, new = self._past_length(feeds, chosen), self.new_length(feeds)
        for name in loop.masks.keys() - chosen:
            feeds[name] = self._first_mask(name, feeds[name], past, new)
        for name in loop.counts.keys() - chosen:
            feeds[name] = self._first_count(feeds, name, past, new)
        for name in set(loop.cache_flags).difference(chosen):
            feeds[name] = np.full_like(feeds[name], past > 0)
        return feeds

    def steps(
        self,
        feeds: Values,
        made: Values,
        run: Callable[[LoopStep, Values], Values],
        chunks: Callable[[LoopStep], Values],
    ) -> Iterator[LoopStep]:
        """Yield the first step, which took `feeds` and `made` its results, and then as many as are asked for.

        `chunks` gives the new data for the step after one, and `run` its results from all its inputs.
        """
        number, past = 0, self._past_length(feeds, feeds)
        while True:
            renew, new = partial(self._renewed, past), self.new_length(feeds)
            step = LoopStep(number, feeds, made, self._pairs_after(number, made), renew, past, new)
            yield step
            feeds = self._next_inputs(step, chunks(step))
            number, past, made = number + 1, past + new, run(step, feeds)

    def next_tokens(self, feeds: Values, scores: Array) -> Array:
        """Return the most likely next token of each row. A padded prompt ends where its mask does."""
        decoding = self._loop.decoding
        assert decoding is not None
        tokens, length = feeds[decoding.tokens], self.new_length(feeds)
        if decoding.axis is not None and scores.ndim == tokens.ndim + 1:
            scores = np.moveaxis(scores, decoding.axis, -2)
        by_row = scores.reshape(tokens.size // length, -1, scores.shape[-1])
        ends, attended = np.full(len(by_row), -1), self.unpadded_tokens(feeds)
        if attended is not None and by_row.shape[1] == length and len(attended) == len(by_row):
            ends = length - 1 - attended[:, ::-1][:, :length].argmax(-1)
        return np.asarray(by_row[np.arange(len(by_row)), ends].argmax(-1))

    def new_length(self, feeds: Values) -> int:
        """Count the tokens or frames that a step adds."""
        sequence = self._loop.sequence
        return max(int(feeds[sequence[0]].shape[sequence[1]]), 1) if sequence else 1

    def _pairs_after(self, step: int, outputs: Values) -> dict[str, str]:
        """Return the input for each state output that this step renews.

        With a past, a merged decoder gives empty cross-attention caches, which must not replace the full
        ones.
        """
        loop = self._loop
        return {
            output: name
            for output, name in loop.carried.items()
            if name not in loop.cross_caches
            or (step == 0 and (output not in outputs or np.size(outputs[output])))
        }

    def _renewed(self, past: int, name: str, old: Value, made: Value) -> Value:
        """Return a state input's next value: the output itself, or the cache with those rows added."""
        cache = self._loop.caches.get(name)
        if cache is None or cache.update is not Update.NEW_ROWS:
            return made
        before, after = np.moveaxis(old, cache.axis, 0), np.moveaxis(made, cache.axis, 0)
        if before.shape[1:] != after.shape[1:]:  # the comparison will fail it
            return made
        filled = min(past, len(before)) if self._appends and name not in self._growing else len(before)
        rows = np.concatenate([before[:filled], after, before[filled + len(after) :]]).astype(made.dtype)
        kept = rows if name in self._growing else rows[-len(before) :]
        return np.ascontiguousarray(np.moveaxis(kept, 0, cache.axis))

    def _next_inputs(self, step: LoopStep, chunks: Values) -> Values:
        """Return the next step's inputs, from one step's inputs and what the model made of them."""
        loop, feeds, made = self._loop, step.feeds, step.results
        state = {
            name: step.renew(name, feeds.get(name), made[out])
            for out, name in step.pairs.items()
            if out in made
        }
        next_feeds = feeds | state | self._next_token(feeds, made) | chunks
        old, new = step.new, self.new_length(next_feeds)
        for name, role in loop.masks.items():
            keys = next_keys(self._layout(name, new), keys_of(feeds[name], role), old, new)
            next_feeds[name] = mask_of(keys, feeds[name], role, self._mask_rows(name, feeds[name], old, new))
        for name, count in loop.counts.items():
            if count.is_per_token:
                values = feeds[name].max(-1, keepdims=True) + np.arange(1, new + 1)
            else:
                values = self._within_ring(count, feeds[name] + count.value(old, new) - count.value(0, old))
            next_feeds[name] = np.asarray(values, feeds[name].dtype)
        return next_feeds | {name: np.ones_like(feeds[name]) for name in loop.cache_flags} | chunks

    def _within_ring(self, count: TokenCount, values: Array) -> Array:
        """Keep a count of valid keys to the size of a buffer that is written in a circle."""
        rings = (
            self._sizes[name]
            for name, cache in self._loop.caches.items()
            if cache.update is Update.RING and not cache.can_grow
        )
        size = min(filter(None, rings), default=None) if count.includes_new else None
        return values if size is None else np.minimum(values, size + count.offset)

    def _next_token(self, feeds: Values, outputs: Values) -> Values:
        """Return a decoder's next token, with the next value of each input that has one for every token."""
        decoding = self._loop.decoding
        if decoding is None:
            return {}
        prompt = feeds[decoding.tokens]
        next_feeds = {decoding.tokens: prompt}
        if decoding.axis is not None:
            # An input with a value for each token, such as their types, goes on with its last.
            per_token = (n for n, v in feeds.items() if np.shape(v) == prompt.shape and self.is_per_token(n))
            next_feeds = {
                name: feeds[name].take([-1], decoding.axis) for name in (decoding.tokens, *per_token)
            }
        picked = self.next_tokens(feeds, outputs[decoding.scores]).astype(prompt.dtype)
        return next_feeds | {decoding.tokens: picked.reshape(next_feeds[decoding.tokens].shape)}

    def is_per_token(self, name: str) -> bool:
        """Tell whether an input has a value for each token, and no other role."""
        decoding = self._loop.decoding
        has_their_shape = (
            decoding is not None and self._declared[name].shape == self._declared[decoding.tokens].shape
        )
        return has_their_shape and name not in self._loop.derived and not ENCODER_NAME.search(name)

    def _initial_state(self, name: str, drawn: Array) -> Array:
        """Return the state before anything has happened: an empty cache, or zeros."""
        shape, axis = list(drawn.shape), self._growing.get(name)
        if axis is not None and not self._sizes[name]:
            shape[axis] = 0
        elif axis is not None or drawn.dtype == object:
            return drawn  # a past whose length was chosen
        return np.zeros(shape, drawn.dtype)

    def _past_length(self, feeds: Values, chosen: Collection[str]) -> int:
        """Count the tokens that are already in the cache: by its length, or else by the `chosen` counts."""
        new = self.new_length(feeds)
        lengths = (feeds[name].shape[axis] for name, axis in self._growing.items())
        counted = (
            feeds[name].max() - count.value(0, new) - (feeds[name].shape[-1] - 1 if count.is_per_token else 0)
            for name, count in self._loop.counts.items()
            if name in chosen and feeds[name].size
        )
        masks = self._loop.masks.items()
        attended = (
            keys_of(feeds[n], role).sum(-1).max() - new for n, role in masks if n in chosen and feeds[n].size
        )
        return max(int(next(iter([*lengths, *counted, *attended]), 0)), 0)

    def unpadded_tokens(self, feeds: Values) -> Array | None:
        """Return true for each token that is not padding, if there is a plain mask that grows."""
        for name, role in self._loop.masks.items():
            if feeds[name].ndim == 2 and self._layout(name, 1) is Layout.GROWING:
                return keys_of(feeds[name], role)
        return None

    def _layout(self, name: str, new: int) -> Layout:
        """Tell where a mask has its tokens, which follows from how the caches are filled."""
        is_counted = self._loop.masks[name].gives_cache_length
        if self._is_written_in_place:
            grows = is_counted and not _static_size(self._specs[name], -1)
            return Layout.GROWING if grows else Layout.FROM_START
        total = _static_size(self._declared[name], -1)
        fixed = [size for cache, size in self._sizes.items() if size and cache not in self._growing]
        if not fixed:
            return Layout.FROM_START if total else Layout.GROWING
        if not self._appends:
            return Layout.FROM_END
        return Layout.SPLIT if total == min(fixed) + new and not is_counted else Layout.FROM_START

    def _mask_rows(self, name: str, last: Array, old: int, new: int) -> int:
        """Return how many rows a mask has: one for each new token, unless they all share one."""
        return (
            new if last.ndim > 2 and last.shape[-2] == old and _static_size(self._specs[name], -2) != 1 else 1
        )

    def _first_mask(self, name: str, drawn: Array, past: int, new: int) -> Array:
        """Return a mask over the past and the new tokens."""
        role, layout = self._loop.masks[name], self._layout(name, new)
        is_open = layout is Layout.GROWING and not _static_size(self._specs[name], -1)
        keys = first_keys(layout, past + new if is_open else drawn.shape[-1], past, new)
        mask = mask_of(keys, np.zeros_like(drawn), role, self._mask_rows(name, drawn, new, new))
        return np.array(np.broadcast_to(mask, (*drawn.shape[:-1], len(keys))), order="C")

    def _first_count(self, feeds: Values, name: str, past: int, new: int) -> Array:
        """Count the tokens; or number the new ones from the end of the past, without counting padding."""
        count, drawn, attended = self._loop.counts[name], feeds[name], self.unpadded_tokens(feeds)
        if not count.is_per_token:
            return np.full(drawn.shape, count.value(past, new), drawn.dtype)
        values = past + np.arange(new)
        if attended is not None and drawn.shape[-2:-1] == attended.shape[:1] and attended.shape[-1] >= new:
            values = np.maximum(attended.cumsum(-1) - 1, 0)[:, -new:]
        return np.array(
            np.broadcast_to(values + count.offset, (*drawn.shape[:-1], new)), drawn.dtype, order="C"
        )

    def _has_fused_buffer(self) -> bool:
        """Tell whether a fused attention that counts a mask writes into its cache, and does not grow it.

        It does so if the cache is fixed at least as long as the mask, or the mask is left open.
        """
        masks = (name for name, role in self._loop.masks.items() if role.gives_cache_length)
        totals = [_static_size(self._specs[name], -1) for name in masks]
        declared = [
            _static_size(self._declared[name], cache.axis) for name, cache in self._loop.caches.items()
        ]
        return bool(totals and self._sizes) and all(
            size and (size >= total if total else all(declared))
            for size in self._sizes.values()
            for total in totals
        )


def _static_size(spec: TensorSpec, axis: int) -> int | None:
    size = spec.shape[axis] if spec.shape and -len(spec.shape) <= axis < len(spec.shape) else None
    return size if isinstance(size, int) else None
