"""Choose the limits that suit parts which another runtime than the source's computes."""

from __future__ import annotations

from collections.abc import Iterable

from partitioner.model.quantisation import QUANTISING_OPS
from partitioner.parts.part import Part
from partitioner.runtime.backend import BackendChoice


def preset_elsewhere(runs: Iterable[tuple[Part, BackendChoice]]) -> str | None:
    """Even the source's own quantised nodes round otherwise there. None means that the defaults suit."""
    preset = None
    for part, choice in runs:
        if not QUANTISING_OPS.isdisjoint(part.graph.op_types):
            return "int8"
        preset = "fp16" if choice.computes_in_float16 else preset
    return preset
