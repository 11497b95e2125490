"""A decoder beside its form without a cache, which takes the whole text again at every step."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from onnx_seam.backends.base import BackendChoice
from onnx_seam.data.overrides import whole_value
from onnx_seam.data.roles import find_roles
from onnx_seam.graph.index import Graph
from onnx_seam.graph.tensors import Array, TensorSpec, Value, Values, is_float, numpy_dtype
from onnx_seam.loop.feeds import LoopInputs
from onnx_seam.loop.masks import as_mask
from onnx_seam.loop.roles import Loop, loop_with
from onnx_seam.loop.state import given_pairs, known_pairs, looks_like_state
from onnx_seam.util.errors import SeamError
from onnx_seam.util.messages import command_line, quoted
from onnx_seam.util.notation import Settings, parse_settings


@dataclass(frozen=True, kw_only=True)
class UncachedForm:
    """The side that has no cache. It holds no model, so it can be sent to another process."""

    name: str
    is_source: bool
    specs: dict[str, TensorSpec]  # of its inputs
    roles: Loop  # one with no state
    constants: Values  # for the inputs that only it has, from --value


def find_forms(
    source: Graph,
    chain: Graph,
    steps: int,
    carry: Settings,
    values: Mapping[str, object],
    typing: BackendChoice | None = None,
) -> tuple[Loop, UncachedForm] | None:
    """If only one side has a cache, and both take the same text, return its loop and the other side."""
    for cached, other in ((source, chain), (chain, source)):
        if cached.inputs.keys() <= other.inputs.keys():
            continue
        roles, other_roles = find_roles(cached, typing), find_roles(other, typing)
        # A --carry that is not for this side is left to the usual loop, which explains it.
        is_for_it = parse_settings(carry, "--carry").keys() <= cached.outputs.keys()
        pairs = known_pairs(cached, roles, given_pairs(cached, carry) if is_for_it else {})
        if not pairs or known_pairs(other, other_roles) or not other.inputs.keys().isdisjoint(pairs.values()):
            continue
        loop = loop_with(cached, roles, steps, pairs, values)
        is_decoder = (
            loop.caches or loop.decoding or any(each.addresses_cache for each in loop.counts.values())
        )
        if not (is_decoder and loop.sequence and loop.sequence[0] in other.inputs):
            continue
        if all(name in pairs or name in chain.outputs or looks_like_state(name) for name in source.outputs):
            own = loop_with(other, other_roles, steps, {}, values)
            _require_same_inputs(cached, loop, other, values)
            _require_same_inputs(other, own, cached, values)
            names = other.inputs.keys() & values.keys() - cached.inputs.keys() - own.counts.keys()
            constants = {name: whole_value(name, values[name], other.inputs[name]) for name in names}
            form = UncachedForm(
                name=other.model.name,
                is_source=other is source,
                specs=other.inputs,
                roles=own,
                constants=constants,
            )
            return loop, form
    return None


def _require_same_inputs(graph: Graph, loop: Loop, other: Graph, values: Mapping[str, object]) -> None:
    """Refuse an input that only one side reads and that nothing describes, as noise in it would fail both."""
    known = {*loop.derived, *other.inputs, *values}
    names = [name for name in graph.inputs if name in graph.readers and name not in known]
    if caches := [name for name in names if looks_like_state(name) and is_float(graph.inputs[name].dtype)]:
        raise SeamError(
            f"{graph.model.name} takes the caches {quoted(caches, 2)}, which it does not make, "
            "so it cannot start a loop",
            "Compare the merged decoder, which also takes the first step.",
        )
    if names:
        raise SeamError(
            f"only one side has a cache, and nothing shows what {graph.model.name} takes as {quoted(names)}",
            f"If it counts tokens, say how, as in {command_line('--value', f'{names[0]}=past')}; "
            "or give total, last or positions. If it is a constant, give its value.",
        )


class TextSizes(NamedTuple):
    """The numbers of tokens at one step."""

    length: int  # of the whole text
    new: int
    padded: int  # that the form without a cache takes


class WholeText:
    """Gathers what the cached form is fed, step by step, into the inputs of the form without a cache."""

    def __init__(self, loop: Loop, inputs: LoopInputs, form: UncachedForm) -> None:
        assert loop.sequence is not None
        self._loop, self._inputs, self._form = loop, inputs, form
        self._name, self._axis = loop.sequence
        self._steps: list[Values] = []
        self.sizes = TextSizes(0, 0, 0)  # at the latest step

    def feeds(self, step: int, cached: Values) -> Values:
        """Return the inputs at this step, at which the cached form gets these. A step may be tried again."""
        form, axis = self._form, self._axis
        shared = {name: value for name, value in cached.items() if name in form.specs}
        sequences = [name for name in shared if name in self._loop.chunks or self._inputs.is_per_token(name)]
        self._steps[step:] = [{name: shared[name] for name in (self._name, *sequences)}]
        text = {name: np.concatenate([each[name] for each in self._steps], axis) for name in self._steps[0]}
        length = text[self._name].shape[axis]
        self.sizes = TextSizes(length, shared[self._name].shape[axis], self._padded_length(step, length))
        feeds = (
            shared
            | form.constants
            | {name: _padded(value, axis, self.sizes.padded) for name, value in text.items()}
        )
        attended = self._inputs.unpadded_tokens(cached)
        keys = np.ones((len(text[self._name]), self.sizes.length), bool) if attended is None else attended
        positions, keys = np.maximum(keys.cumsum(-1) - 1, 0), _padded(keys, 1, self.sizes.padded)
        for name, role in form.roles.masks.items():
            like = self._zeros(name, len(keys))
            rows = like.shape[-2] if like.ndim > 2 else 1
            is_causal = np.tri(rows, self.sizes.padded, dtype=bool) | (rows == 1)
            per_row = keys.reshape(len(keys), *[1] * (like.ndim - 2), -1)
            attends = per_row & is_causal if like.ndim > 2 else keys
            feeds[name] = as_mask(np.broadcast_to(attends, like.shape), like, role)
        for name, count in form.roles.counts.items():
            like = self._zeros(name, len(keys))
            values = (
                _padded(positions, 1, self.sizes.padded) + count.offset
                if count.is_per_token
                else count.value(0, self.sizes.length)
            )
            like[...] = values if like.ndim > 1 or not count.is_per_token else np.asarray(values)[0]
            feeds[name] = like
        return {name: feeds[name] if name in feeds else self._zeros(name, len(keys)) for name in form.specs}

    def new_rows(self, value: Value) -> Value:
        """Return the rows of an uncached result that are for the latest step's new tokens."""
        has_rows = np.ndim(value) > self._axis + 1 and value.shape[self._axis] == self.sizes.padded
        return (
            value.take(range(self.sizes.length - self.sizes.new, self.sizes.length), self._axis)
            if has_rows
            else value
        )

    def aligned(self, got: Value, ref: Value) -> tuple[Value, Value]:
        """Return the rows to compare of the parts' output and the source's. One may give only the last."""
        got = got if self._form.is_source else self.new_rows(got)
        if np.shape(got) == np.shape(ref) or not all(isinstance(each, np.ndarray) for each in (got, ref)):
            return got, ref
        shorter, longer = sorted((got, ref), key=lambda each: (each.size, each.ndim))
        last = longer.take([-1], self._axis) if longer.ndim > self._axis + 1 else longer
        if shorter.shape not in (last.shape, last.shape[: self._axis] + last.shape[self._axis + 1 :]):
            return got, ref
        return (got.reshape(last.shape), last) if shorter is got else (last, ref.reshape(last.shape))

    def _padded_length(self, step: int, length: int) -> int:
        size = (self._form.specs[self._name].shape or (None,) * 4)[self._axis]
        if isinstance(size, int) and size < length:
            raise SeamError(
                f"at step {step} the text has {length} tokens, but {self._form.name} takes only {size}",
                f"Give {f'--steps {step}, or ' if step else ''}a shorter prompt.",
            )
        return size if isinstance(size, int) else length

    def _zeros(self, name: str, batch: int) -> Array:
        """Return zeros for an input, whose open sizes are the batch and then the text's length."""
        spec = self._form.specs[name]
        shape = spec.shape if spec.shape is not None else (None, None)
        sizes = [
            size if isinstance(size, int) else batch if not axis and len(shape) > 1 else self.sizes.padded
            for axis, size in enumerate(shape)
        ]
        return np.zeros(sizes, numpy_dtype(spec.dtype))


def _padded(value: Array, axis: int, length: int) -> Array:
    return np.pad(value, [(0, length - size if at == axis else 0) for at, size in enumerate(value.shape)])
