"""Work out what each input of a decoder or a streaming model is fed from one step to the next."""

from __future__ import annotations

import re
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from onnx import TensorProto

from onnx_seam.backends.base import BackendChoice
from onnx_seam.data.caches import (
    COUNTS,
    ENCODER_NAME,
    TOKENS_NAME,
    Cache,
    TokenCount,
    Update,
    count_by_name,
    may_be_positions,
)
from onnx_seam.data.dimensions import Dimensions, find_sequence
from onnx_seam.data.roles import InputRole, find_roles
from onnx_seam.graph.index import Graph
from onnx_seam.graph.tensors import TensorSpec, is_float, is_integer
from onnx_seam.loop.state import find_pairs, looks_like_state, new_rows_axis, pair_by_type
from onnx_seam.util.messages import Kind, Message, command_line, quoted
from onnx_seam.util.notation import Settings


class LoopWarning(Kind):
    """Signs that some state is not carried from step to step."""

    UNPAIRED_STATE = (
        "no output was paired with {listed}, so that is the same at every step; "
        "if it is state, add --carry OUTPUT=INPUT"
    )
    POSSIBLE_PAIR = (
        "nothing is fed back to {listed}, though an output has the same type; if it is state, add {flag}"
    )


class Decoding(NamedTuple):
    """Where a decoder takes its tokens, and where it gives the scores for the next one."""

    tokens: str  # the input that takes token ids
    scores: str  # the output that says which token comes next
    axis: int | None  # of `tokens`, along which a prompt runs; None if it takes one token for each row


@dataclass(frozen=True, kw_only=True)
class Loop:
    """A model's inputs, sorted by how they change from one step of a loop to the next.

    An input that is named nowhere here keeps its value. It holds no model, so it can be sent to another
    process.
    """

    steps: int
    carried: dict[str, str]  # the input for each state output
    cross_caches: frozenset[str]  # cross-attention caches, which only the first step fills
    caches: dict[str, Cache]  # the other state that has a row for each token
    decoding: Decoding | None  # None for a streaming model
    chunks: list[str]  # that a streaming model gets anew at each step
    sequence: tuple[str, int] | None  # an input that holds the new tokens or frames, and their axis
    takes_single_rows: bool  # after a prompt, each chunk is one token's hidden state
    masks: dict[str, InputRole]
    counts: dict[str, TokenCount]  # positions too
    unknown: list[str]  # integers that may have to advance, but whose role nothing shows
    cache_flags: list[str]  # that tell a merged decoder whether it has a past
    unpaired_state: list[str]  # that look like state, but that no output is paired with
    possible_pairs: dict[str, str]  # other unpaired inputs, each with an unpaired output of its type

    @property
    def required_inputs(self) -> list[str]:
        """The inputs that a given sample has to hold: the prompt, or the chunks."""
        return [self.decoding.tokens] if self.decoding else self.chunks

    @property
    def derived(self) -> set[str]:
        """The inputs whose first values follow from the prompt or the chunks."""
        return {*self.carried.values(), *self.masks, *self.counts, *self.cache_flags}

    def warnings(self) -> Iterator[Message]:
        """Warn of the inputs that may be state, but that no output is fed back to."""
        if names := self.unpaired_state:
            yield LoopWarning.UNPAIRED_STATE(listed=quoted(names), names=names)
        if pairs := self.possible_pairs:
            name, output = next(iter(pairs.items()))
            flag = command_line("--carry", f"{output}={name}")
            yield LoopWarning.POSSIBLE_PAIR(listed=quoted(pairs), names=list(pairs), flag=flag)


def find_loop(
    source: Graph,
    steps: int,
    carry: Settings,
    values: Mapping[str, object],
    typing: BackendChoice | None = None,
) -> Loop:
    """Pair the model's state, with `--carry` applied, and sort its other inputs by their roles in a loop.

    `values` are those of `--value`, which may name a count.
    """
    roles = find_roles(source, typing)
    return loop_with(source, roles, steps, find_pairs(source, roles, carry), values)


def described_counts(values: Mapping[str, object]) -> dict[str, TokenCount]:
    """Return the inputs for which `--value` gives a word such as `past`, and not a number."""
    return {name: COUNTS[word] for name, word in values.items() if isinstance(word, str) and word in COUNTS}


def loop_with(
    source: Graph,
    roles: dict[str, InputRole],
    steps: int,
    carried: dict[str, str],
    values: Mapping[str, object],
) -> Loop:
    """Sort the inputs of a model whose state is `carried`. With none, each step has the whole text."""
    state, dimensions = set(carried.values()), Dimensions(source.inputs, source.inputs, roles)
    described = {name: count for name, count in described_counts(values).items() if name in source.inputs}
    others = {
        name: spec for name, spec in source.inputs.items() if name not in state and spec.kind == "tensor"
    }
    decoding = _find_decoding(source, _without(others, described), carried, roles, dimensions)
    caches = _find_caches(source, roles, carried, dimensions, is_decoder=decoding is not None)
    has_attention = not carried or any(roles[name].cache for name in caches)
    # In a streaming model, "encoder" names the model itself.
    is_decoder = decoding is not None or any("past" in name.lower() for name in state & dimensions.caches)
    encoder_inputs = {name for name in source.inputs if is_decoder and ENCODER_NAME.search(name)}
    caches = {name: cache for name, cache in caches.items() if name not in encoder_inputs}
    # Each role in turn takes its inputs out of `rest`.
    tokens = decoding.tokens if decoding else None
    rest = {name: spec for name, spec in others.items() if name not in encoder_inputs and name != tokens}
    cache_flags = [name for name, spec in rest.items() if _is_cache_flag(name, spec)]
    rest = _without(rest, cache_flags)
    counting = rest if decoding or caches or has_attention else {}
    named = {name: count_by_name(name) for name, spec in counting.items() if is_integer(spec.dtype)}
    indices = (name for name in rest if decoding and roles[name].kind == "index")
    named |= {name: COUNTS["positions"] for name in indices if may_be_positions(name, roles[name].limit)}
    counts = {
        name: _fitted(count, name, spec, dimensions)
        for name, spec in rest.items()
        if (count := described.get(name) or roles[name].count or named.get(name))
    }
    masks = {
        name: roles[name]
        for name, spec in _without(counting, counts).items()
        if spec.shape and (roles[name].kind == "mask" or (roles[name].mask_values and has_attention))
    }
    rest = _without(rest, {*counts, *masks})
    unpaired_state = [name for name, spec in rest.items() if looks_like_state(name) and is_float(spec.dtype)]
    unknown = _unknown_integers(source, rest, roles, is_decoder=bool(decoding or caches))
    chunks = [] if decoding else _chunk_inputs(_without(rest, {*unpaired_state, *unknown}) or rest, roles)
    unpaired_state = [name for name in unpaired_state if name not in chunks]
    sequence = _find_sequence(source, decoding, chunks, state)
    return Loop(
        steps=steps,
        carried=carried,
        cross_caches=frozenset(state & encoder_inputs),
        caches=caches,
        decoding=decoding,
        chunks=chunks,
        sequence=sequence,
        takes_single_rows=bool(caches and sequence and _is_token_wise(source, sequence, has_attention)),
        masks=masks,
        counts=counts,
        unknown=[name for name in unknown if name not in chunks and name not in values],
        cache_flags=cache_flags,
        unpaired_state=unpaired_state,
        possible_pairs=_possible_pairs(source, list(_without(rest, unpaired_state)), carried, decoding),
    )


def _find_caches(
    source: Graph,
    roles: dict[str, InputRole],
    carried: dict[str, str],
    dimensions: Dimensions,
    *,
    is_decoder: bool,
) -> dict[str, Cache]:
    """Return the state that has a row for each token: by its use, its output's size, or an open axis."""
    caches = {}
    for output, name in carried.items():
        spec = source.inputs.get(name)
        if spec is None or spec.kind != "tensor":
            continue
        used, axis = roles[name].cache, new_rows_axis(source.outputs[output], spec)
        if used and (used.output == output or axis is None):
            is_the_same_output = used.output == output or used.update is not Update.NEW_ROWS
            caches[name] = used if is_the_same_output else used._replace(update=Update.WHOLE)
        elif axis is not None:
            caches[name] = Cache(output, axis, Update.NEW_ROWS)
        elif (is_decoder or name in dimensions.caches) and (axes := dimensions.free_axes(name)):
            caches[name] = Cache(output, axes[0], Update.WHOLE)
    return caches


def _fitted(count: TokenCount, name: str, spec: TensorSpec, dimensions: Dimensions) -> TokenCount:
    """Make one number for each row of positions that have no axis for the tokens."""
    last = len(spec.shape or ()) - 1
    has_axis = last > 0 or (last == 0 and not dimensions.is_batch(name, 0))
    return count._replace(is_per_token=count.is_per_token and has_axis)


def _unknown_integers(
    source: Graph, inputs: dict[str, TensorSpec], roles: dict[str, InputRole], *, is_decoder: bool
) -> list[str]:
    """Return the integer inputs that are read, and that are neither data nor plainly a setting."""

    def is_data(spec: TensorSpec) -> bool:
        return spec.shape is None or (len(spec.shape) > 1 and spec.shape[-1] != 1 and not is_decoder)

    # Beside a cache, a length or a count may as well be the cache's.
    vague = ("", "length", "count", "positive") if is_decoder else ("",)
    return [
        name
        for name, spec in inputs.items()
        if is_integer(spec.dtype) and name in source.readers and not is_data(spec)
        if roles[name].kind in vague or (is_decoder and roles[name].kind == "index" and not roles[name].limit)
    ]


def _find_sequence(
    source: Graph, decoding: Decoding | None, chunks: list[str], state: Container[str]
) -> tuple[str, int] | None:
    """Return an input that holds a step's new tokens or frames, and the axis along which they run."""
    if decoding is not None:
        return None if decoding.axis is None else (decoding.tokens, decoding.axis)
    # A model that picks its own token has its ids among the state.
    ids = [name for name, spec in source.inputs.items() if name in state and is_integer(spec.dtype)]
    return find_sequence({name: source.inputs[name] for name in (*chunks, *ids)})


def _is_token_wise(source: Graph, sequence: tuple[str, int], has_attention: bool) -> bool:
    """Tell whether a model takes any number of hidden states, and gives a result for each."""
    name, axis = sequence
    length = (source.inputs[name].shape or ())[axis]
    is_repeated = any(length in (spec.shape or ()) for spec in source.outputs.values())
    return not isinstance(length, int) and ("embed" in name or (has_attention and is_repeated))


def _without(specs: dict[str, TensorSpec], names: Container[str]) -> dict[str, TensorSpec]:
    return {name: spec for name, spec in specs.items() if name not in names}


def _is_cache_flag(name: str, spec: TensorSpec) -> bool:
    """Tell whether an input is like a merged decoder's `use_cache_branch`."""
    return (
        spec.dtype == TensorProto.BOOL and bool(re.search("cache|past", name)) and len(spec.shape or ()) < 2
    )


def _possible_pairs(
    source: Graph, inputs: list[str], carried: dict[str, str], decoding: Decoding | None
) -> dict[str, str]:
    """Return the unpaired inputs that may be state, each with an unpaired output of its type.

    Some input is the data, and some output the answer. Those may be alike too, as in a denoiser, and are left
    out.
    """
    outputs = [name for name in source.outputs if name not in carried]
    if decoding is not None:
        return pair_by_type(source, inputs, [name for name in outputs if name != decoding.scores])
    found = pair_by_type(source, inputs, outputs)
    return dict(list(found.items())[1:]) if len(found) in (len(inputs), len(outputs)) else found


def _find_decoding(
    source: Graph,
    inputs: dict[str, TensorSpec],
    carried: dict[str, str],
    roles: dict[str, InputRole],
    dimensions: Dimensions,
) -> Decoding | None:
    """Find a decoder's token input and score output, or return None if the model is no decoder.

    A decoder takes ids, and gives a score for each row of the table that they index.
    """
    ids = [
        name
        for name, spec in inputs.items()
        if is_integer(spec.dtype) and roles[name].kind in ("index", "") and "type" not in name
    ]
    widths = {
        name: (spec.shape or (None,))[-1]
        for name, spec in source.outputs.items()
        if name not in carried and is_float(spec.dtype)
    }
    candidates: dict[tuple[str, str], int] = {}  # with how many clues point to each
    for tokens in ids:
        is_named = bool(TOKENS_NAME.search(tokens))
        for scores, width in widths.items():
            are_logits = "logit" in scores.lower()
            fits_the_table = width is not None and width == roles[tokens].limit
            if fits_the_table or (is_named and are_logits):
                candidates[tokens, scores] = is_named + are_logits + fits_the_table
    if not candidates:
        return None
    tokens, scores = max(candidates, key=candidates.__getitem__)
    rank = len(inputs[tokens].shape or ()) if inputs[tokens].shape is not None else 2
    axis = next(iter(dimensions.free_axes(tokens)), rank - 1 if rank > 1 else None)
    length = (inputs[tokens].shape or (None,) * rank)[axis] if axis is not None else 1
    # One that always takes several tokens only reads a prompt, piece by piece.
    return None if isinstance(length, int) and length > 1 else Decoding(tokens, scores, axis)


def _chunk_inputs(inputs: dict[str, TensorSpec], roles: dict[str, InputRole]) -> list[str]:
    """Return the inputs that hold data, and not a setting such as a rate or a speaker's number."""
    data = [name for name in inputs if roles[name].kind in ("", "index", "embedding")]
    ranks = {name: len(spec.shape) if spec.shape is not None else 2 for name, spec in inputs.items()}
    return [name for name in data if ranks[name] > (0 if is_float(inputs[name].dtype) else 1)] or data
