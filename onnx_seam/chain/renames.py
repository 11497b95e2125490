"""Pair the tensor names that a converter changed with the source's: by `--rename`, or by their types."""

from __future__ import annotations

from collections.abc import Callable

from onnx_seam.chain.parts import Part
from onnx_seam.graph.tensors import (
    Specs,
    TensorSpec,
    is_float,
    is_integer,
    may_be_same_shape,
    raw_bytes,
)
from onnx_seam.util.errors import SeamError
from onnx_seam.util.messages import did_you_mean, quoted
from onnx_seam.util.notation import Settings, parse_settings


def parse_renames(parts: list[Part], rename: Settings) -> dict[str, str]:
    """Read `--rename`, and return the source's name for each of the parts' own."""
    pairs: dict[str, str] = {}
    for source_name, part_name in parse_settings(rename, "--rename").items():
        if not any(part.graph.has_tensor(str(part_name)) for part in parts):
            known = dict.fromkeys(name for part in parts for name in (*part.inputs, *part.outputs))
            raise SeamError(
                f"--rename names {part_name!r}, which no part has",
                f"{did_you_mean(str(part_name), known)}The parts take and give {quoted(known, 20)}.",
            )
        if pairs.setdefault(str(part_name), source_name) != source_name:
            raise SeamError(
                f"--rename pairs {part_name!r} with both {pairs[part_name]!r} and {source_name!r}",
                "Keep one.",
            )
    return pairs


def pair_by_type(part_specs: Specs, source_specs: Specs) -> dict[str, str]:
    """Return the source's name for each of the parts' tensors whose type fits just one of them."""
    pairs: dict[str, str] = {}
    for fits in (_has_same_type, _is_convertible):
        while forced := _forced_pairs(part_specs, source_specs, pairs, fits):
            pairs |= forced
    return pairs


def _forced_pairs(
    part_specs: Specs,
    source_specs: Specs,
    taken: dict[str, str],
    fits: Callable[[TensorSpec, TensorSpec], bool],
) -> dict[str, str]:
    """Pair each name that fits just one free tensor, unless another name fits only that one too."""
    options = {
        part_name: [
            name
            for name in source_specs
            if name not in taken.values() and fits(part_specs[part_name], source_specs[name])
        ]
        for part_name in part_specs
        if part_name not in taken
    }
    alone = {part_name: names[0] for part_name, names in options.items() if len(names) == 1}
    return {part_name: name for part_name, name in alone.items() if list(alone.values()).count(name) == 1}


def _has_same_type(part: TensorSpec, source: TensorSpec) -> bool:
    return part.type_name() == source.type_name() and may_be_same_shape(part.shape, source.shape)


def _is_convertible(part: TensorSpec, source: TensorSpec) -> bool:
    """Tell whether a converter could have made the part's tensor of the source's.

    It may have changed the precision, quantised it, or moved the channels last.
    """
    if part.inner or source.inner or not (part.dtype and source.dtype):
        return False
    is_quantized = is_integer(part.dtype) and raw_bytes(part.dtype, 1) <= 2
    same_kind = is_float(part.dtype) == is_float(source.dtype) or (is_quantized and is_float(source.dtype))
    shape = source.shape
    channels_last = None if shape is None else (*shape[:1], *shape[2:], *shape[1:2])
    return same_kind and any(may_be_same_shape(part.shape, each) for each in (shape, channels_last))
