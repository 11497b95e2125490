"""Work out what each input of a decoder or a streaming model is fed from one step to the next."""

from __future__ import annotations

import re
from collections.abc import Container, Iterator
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from onnx import TensorProto

from onnx_seam.data.dimensions import Dimensions
from onnx_seam.data.roles import InputRole, find_roles
from onnx_seam.graph.index import Graph
from onnx_seam.graph.tensors import TensorSpec, is_float, is_integer
from onnx_seam.loop.state import find_pairs, looks_like_state, pair_by_type
from onnx_seam.util.messages import Kind, Message, command_line, quoted
from onnx_seam.util.notation import Settings

_ENCODER_NAME = re.compile("encoder|cross", re.IGNORECASE)


class LoopWarning(Kind):
    """Signs that some state is not carried from step to step."""

    UNPAIRED_STATE = (
        "no output was paired with {listed}, so that is the same at every step; "
        "if it is state, add --carry OUTPUT=INPUT"
    )
    POSSIBLE_PAIR = (
        "nothing is fed back to {listed}, though an output has the same type; if it is state, add {flag}"
    )


class TokenCount(Enum):
    """What an input that counts tokens holds."""

    PAST = auto()
    TOTAL = auto()
    LAST_INDEX = auto()


_COUNT_NAMES = {
    TokenCount.TOTAL: r"total.*len",
    TokenCount.LAST_INDEX: r"seqlens_k",
    TokenCount.PAST: r"past.*len|start_pos|^offset$|^pos$|^position$|cache_index",
}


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
    past_axes: dict[str, int]  # of the caches that grow
    decoding: Decoding | None  # None for a streaming model
    chunks: list[str]  # that a streaming model gets anew at each step
    masks: dict[str, InputRole]
    positions: list[str]
    counts: dict[str, TokenCount]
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
        return {*self.carried.values(), *self.masks, *self.positions, *self.counts, *self.cache_flags}

    def warnings(self) -> Iterator[Message]:
        """Warn of the inputs that may be state, but that no output is fed back to."""
        if names := self.unpaired_state:
            yield LoopWarning.UNPAIRED_STATE(listed=quoted(names), names=names)
        if pairs := self.possible_pairs:
            name, output = next(iter(pairs.items()))
            flag = command_line("--carry", f"{output}={name}")
            yield LoopWarning.POSSIBLE_PAIR(listed=quoted(pairs), names=list(pairs), flag=flag)


def find_loop(source: Graph, steps: int, carry: Settings) -> Loop:
    """Pair the model's state, with `--carry` applied, and sort its other inputs by their roles in a loop."""
    carried, roles = find_pairs(source, carry), find_roles(source)
    state, dimensions = set(carried.values()), Dimensions(source.inputs, source.inputs, roles)
    others = {
        name: spec for name, spec in source.inputs.items() if name not in state and spec.kind == "tensor"
    }
    decoding = _find_decoding(source, others, carried, roles, dimensions)
    caches = state & (source.inputs.keys() if decoding else dimensions.caches)
    # In a streaming model, "encoder" names the model itself.
    is_decoder = decoding is not None or any("past" in name.lower() for name in caches)
    encoder_inputs = {name for name in source.inputs if is_decoder and _ENCODER_NAME.search(name)}
    past_axes = {
        name: axes[0]
        for name in source.inputs
        if name in caches - encoder_inputs and source.inputs[name].kind == "tensor"
        if (axes := dimensions.free_axes(name))
    }
    # Each role in turn takes its inputs out of `rest`.
    tokens = decoding.tokens if decoding else None
    rest = {name: spec for name, spec in others.items() if name not in encoder_inputs and name != tokens}
    cache_flags = [name for name, spec in rest.items() if _is_cache_flag(name, spec)]
    rest = _without(rest, cache_flags)
    growing = rest if decoding or past_axes else {}
    counts = {name: count for name, spec in growing.items() if (count := _token_count(name, spec))}
    kinds = {name: roles[name].kind for name, spec in _without(growing, counts).items() if spec.shape}
    masks = {name: roles[name] for name, kind in kinds.items() if kind == "mask"}
    positions = [name for name, kind in kinds.items() if kind == "position"]
    rest = _without(rest, {*counts, *masks, *positions})
    unpaired_state = [name for name, spec in rest.items() if looks_like_state(name) and is_float(spec.dtype)]
    chunks = [] if decoding else _chunk_inputs(_without(rest, unpaired_state) or rest, roles)
    unpaired_state = [name for name in unpaired_state if name not in chunks]
    return Loop(
        steps=steps,
        carried=carried,
        cross_caches=frozenset(state & encoder_inputs),
        past_axes=past_axes,
        decoding=decoding,
        chunks=chunks,
        masks=masks,
        positions=positions,
        counts=counts,
        cache_flags=cache_flags,
        unpaired_state=unpaired_state,
        possible_pairs=_possible_pairs(source, list(_without(rest, unpaired_state)), carried, decoding),
    )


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
        is_named = bool(re.search(r"input_ids|token|^ids$|^idx$", tokens.lower()))
        for scores, width in widths.items():
            are_logits = "logit" in scores.lower()
            fits_the_table = width is not None and width == roles[tokens].limit
            if fits_the_table or (is_named and are_logits):
                candidates[tokens, scores] = is_named + are_logits + fits_the_table
    if not candidates:
        return None
    tokens, scores = max(candidates, key=candidates.__getitem__)
    rank = len(inputs[tokens].shape or ()) if inputs[tokens].shape is not None else 2
    return Decoding(tokens, scores, next(iter(dimensions.free_axes(tokens)), rank - 1 if rank > 1 else None))


def _token_count(name: str, spec: TensorSpec) -> TokenCount | None:
    """Tell from an integer input's name which tokens it counts, if any."""
    found = (count for count, pattern in _COUNT_NAMES.items() if re.search(pattern, name.lower()))
    return next(found, None) if is_integer(spec.dtype) else None


def _chunk_inputs(inputs: dict[str, TensorSpec], roles: dict[str, InputRole]) -> list[str]:
    """Return the inputs that hold data, and not a setting such as a rate or a speaker's number."""
    data = [name for name in inputs if roles[name].kind in ("", "index", "embedding")]
    ranks = {name: len(spec.shape) if spec.shape is not None else 2 for name, spec in inputs.items()}
    return [name for name in data if ranks[name] > (0 if is_float(inputs[name].dtype) else 1)] or data
