"""Pair tensors that a converter renamed with the names that they had."""

from __future__ import annotations

from collections.abc import Callable

from partitioner.common.errors import SeamError, did_you_mean, quoted
from partitioner.common.notation import Settings, parse_settings
from partitioner.model.tensors import (
    Shape,
    Specs,
    TensorSpec,
    is_float,
    is_integer,
    may_be_same_shape,
    raw_bytes,
)
from partitioner.parts.part import Part


def given_pairs(parts: list[Part], rename: Settings) -> dict[str, str]:
    """Read `--rename`, and return the source's name for each of the parts' own."""
    pairs: dict[str, str] = {}
    for theirs, own in parse_settings(rename, "--rename").items():
        if not any(part.graph.has_tensor(str(own)) for part in parts):
            known = dict.fromkeys(name for part in parts for name in (*part.inputs, *part.outputs))
            raise SeamError(
                f"--rename names {own!r}, which no part has",
                f"{did_you_mean(str(own), known)}The parts take and give {quoted(known, 20)}.",
            )
        if pairs.setdefault(str(own), theirs) != theirs:
            raise SeamError(f"--rename pairs {own!r} with both {pairs[own]!r} and {theirs!r}", "Keep one.")
    return pairs


def only_pairing(ours: Specs, theirs: Specs) -> dict[str, str]:
    """Pair the names whose types fit together in only one way."""
    pairs: dict[str, str] = {}
    for fits in (_is_alike, _is_convertible):
        while forced := _forced(ours, theirs, pairs, fits):
            pairs |= forced
    return pairs


def _forced(
    ours: Specs, theirs: Specs, taken: dict[str, str], fits: Callable[[TensorSpec, TensorSpec], bool]
) -> dict[str, str]:
    """Return the names that have just one candidate, where no other name has that one alone too."""
    options = {
        own: [name for name in theirs if name not in taken.values() and fits(ours[own], theirs[name])]
        for own in ours
        if own not in taken
    }
    alone = {own: names[0] for own, names in options.items() if len(names) == 1}
    return {own: name for own, name in alone.items() if list(alone.values()).count(name) == 1}


def _is_alike(ours: TensorSpec, theirs: TensorSpec) -> bool:
    return ours.type_name() == theirs.type_name() and _may_match(ours, theirs, lambda shape: shape)


def _is_convertible(ours: TensorSpec, theirs: TensorSpec) -> bool:
    if ours.inner or theirs.inner or not (ours.dtype and theirs.dtype):
        return False
    is_quantised = is_integer(ours.dtype) and raw_bytes(ours.dtype, 1) <= 2
    same_kind = is_float(ours.dtype) == is_float(theirs.dtype) or (is_quantised and is_float(theirs.dtype))
    return same_kind and (
        _may_match(ours, theirs, lambda shape: shape)
        or _may_match(ours, theirs, lambda shape: (*shape[:1], *shape[2:], *shape[1:2]))
    )


def _may_match(ours: TensorSpec, theirs: TensorSpec, moved: Callable[[Shape], Shape]) -> bool:
    return theirs.shape is None or may_be_same_shape(ours.shape, moved(theirs.shape))
