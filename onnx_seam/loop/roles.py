"""Work out what becomes of each input from one step to the next."""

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
from onnx_seam.loop.state import find_lookalikes, find_pairs, looks_like_state
from onnx_seam.util.messages import command_line, quoted
from onnx_seam.util.notation import Settings

_OF_THE_ENCODER = re.compile("encoder|cross", re.IGNORECASE)


class Count(Enum):
    """What an input that counts tokens holds."""

    PAST = auto()
    TOTAL = auto()
    LAST_INDEX = auto()


_COUNTS = {
    Count.TOTAL: r"total.*len",
    Count.LAST_INDEX: r"seqlens_k",
    Count.PAST: r"past.*len|start_pos|^offset$|^pos$|^position$|cache_index",
}


class Decoding(NamedTuple):
    tokens: str
    scores: str  # the output that says which token comes next
    axis: int | None  # of `tokens`, along which a prompt runs; None if it takes one token for each row


@dataclass(frozen=True)
class Loop:
    """An input that is named nowhere here keeps its value. It holds no model, so it can be sent anywhere."""

    steps: int
    carried: dict[str, str]  # the input for each state output
    crossed: frozenset[str]  # cross-attention caches, which only the first step fills
    past_axes: dict[str, int]  # of the caches that grow
    decoding: Decoding | None
    chunks: list[str]  # that a streaming model gets anew at each step
    masks: dict[str, InputRole]
    positions: list[str]
    counts: dict[str, Count]
    switches: list[str]  # that tell a merged decoder whether it has a past
    unfed: list[str]  # that look like state, but that no output is paired with
    lookalikes: dict[str, str]  # other unpaired inputs, each with an unpaired output of its type

    @property
    def leading(self) -> list[str]:
        """The inputs that a given sample has to hold."""
        return [self.decoding.tokens] if self.decoding else self.chunks

    @property
    def derived(self) -> set[str]:
        """The inputs whose first values follow from the leading ones."""
        return {*self.carried.values(), *self.masks, *self.positions, *self.counts, *self.switches}

    def warnings(self) -> Iterator[str]:
        if self.unfed:
            yield (
                f"no output was paired with {quoted(self.unfed)}, so that is the same at every step; "
                "if it is state, add --carry OUTPUT=INPUT"
            )
        if self.lookalikes:
            name, output = next(iter(self.lookalikes.items()))
            yield (
                f"nothing is fed back to {quoted(self.lookalikes)}, though an output has the same type; "
                f"if it is state, add {command_line('--carry', f'{output}={name}')}"
            )


def find_loop(source: Graph, steps: int, carry: Settings) -> Loop:
    carried, hints = find_pairs(source, carry), find_roles(source)
    state, dimensions = set(carried.values()), Dimensions(source.inputs, source.inputs, hints)
    others = {
        name: spec for name, spec in source.inputs.items() if name not in state and spec.kind == "tensor"
    }
    decoding = _decoding(source, others, carried, hints, dimensions)
    caches = state & (source.inputs.keys() if decoding else dimensions.caches)
    # In a streaming model, "encoder" names the model itself.
    is_decoder = decoding is not None or any("past" in name.lower() for name in caches)
    of_the_encoder = {name for name in source.inputs if is_decoder and _OF_THE_ENCODER.search(name)}
    past_axes = {
        name: axes[0]
        for name in source.inputs
        if name in caches - of_the_encoder and source.inputs[name].kind == "tensor"
        if (axes := dimensions.free_axes(name))
    }
    # Each role in turn takes its inputs out of `rest`.
    tokens = decoding.tokens if decoding else None
    rest = {name: spec for name, spec in others.items() if name not in of_the_encoder and name != tokens}
    switches = [name for name, spec in rest.items() if _is_switch(name, spec)]
    rest = _without(rest, switches)
    growing = rest if decoding or past_axes else {}
    counts = {name: count for name, spec in growing.items() if (count := _count(name, spec))}
    roles = {name: hints[name].role for name, spec in _without(growing, counts).items() if spec.shape}
    masks = {name: hints[name] for name, role in roles.items() if role == "mask"}
    positions = [name for name, role in roles.items() if role == "position"]
    rest = _without(rest, {*counts, *masks, *positions})
    unfed = [name for name, spec in rest.items() if looks_like_state(name) and is_float(spec.dtype)]
    chunks = [] if decoding else _chunks(_without(rest, unfed) or rest, hints)
    unfed = [name for name in unfed if name not in chunks]
    crossed = frozenset(state & of_the_encoder)
    lookalikes = _lookalikes(source, list(_without(rest, unfed)), carried, decoding)
    return Loop(
        steps,
        carried,
        crossed,
        past_axes,
        decoding,
        chunks,
        masks,
        positions,
        counts,
        switches,
        unfed,
        lookalikes,
    )


def _without(specs: dict[str, TensorSpec], names: Container[str]) -> dict[str, TensorSpec]:
    return {name: spec for name, spec in specs.items() if name not in names}


def _is_switch(name: str, spec: TensorSpec) -> bool:
    return (
        spec.dtype == TensorProto.BOOL and bool(re.search("cache|past", name)) and len(spec.shape or ()) < 2
    )


def _lookalikes(
    source: Graph, inputs: list[str], carried: dict[str, str], decoding: Decoding | None
) -> dict[str, str]:
    """Some input is the data, and some output the answer. Those may be alike too, as in a denoiser."""
    outputs = [name for name in source.outputs if name not in carried]
    if decoding is not None:
        return find_lookalikes(source, inputs, [name for name in outputs if name != decoding.scores])
    found = find_lookalikes(source, inputs, outputs)
    return dict(list(found.items())[1:]) if len(found) in (len(inputs), len(outputs)) else found


def _decoding(
    source: Graph,
    inputs: dict[str, TensorSpec],
    carried: dict[str, str],
    hints: dict[str, InputRole],
    dimensions: Dimensions,
) -> Decoding | None:
    """A decoder takes ids, and gives a score for each row of the table that they index."""
    ids = [
        name
        for name, spec in inputs.items()
        if is_integer(spec.dtype) and hints[name].role in ("index", "") and "type" not in name
    ]
    widths = {
        name: (spec.shape or (None,))[-1]
        for name, spec in source.outputs.items()
        if name not in carried and is_float(spec.dtype)
    }
    candidates: dict[tuple[str, str], int] = {}  # with the number of signs for each
    for tokens in ids:
        is_named = bool(re.search(r"input_ids|token|^ids$|^idx$", tokens.lower()))
        for scores, width in widths.items():
            are_logits = "logit" in scores.lower()
            fits_the_table = width is not None and width == hints[tokens].limit
            if fits_the_table or (is_named and are_logits):
                candidates[tokens, scores] = is_named + are_logits + fits_the_table
    if not candidates:
        return None
    tokens, scores = max(candidates, key=candidates.__getitem__)
    rank = len(inputs[tokens].shape or ()) if inputs[tokens].shape is not None else 2
    return Decoding(tokens, scores, next(iter(dimensions.free_axes(tokens)), rank - 1 if rank > 1 else None))


def _count(name: str, spec: TensorSpec) -> Count | None:
    found = (count for count, pattern in _COUNTS.items() if re.search(pattern, name.lower()))
    return next(found, None) if is_integer(spec.dtype) else None


def _chunks(inputs: dict[str, TensorSpec], hints: dict[str, InputRole]) -> list[str]:
    """Take the inputs that hold data, and not a setting such as a rate or a speaker's number."""
    data = [name for name in inputs if hints[name].role in ("", "index", "embedding")]
    ranks = {name: len(spec.shape) if spec.shape is not None else 2 for name, spec in inputs.items()}
    return [name for name in data if ranks[name] > (0 if is_float(inputs[name].dtype) else 1)] or data
