"""Work out, with no flag, how the parts will be deployed: on which runtimes, and in which precision."""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from onnx import TensorProto

from onnx_seam.backends.base import BackendChoice
from onnx_seam.backends.registry import (
    EVERY_DEVICE,
    ONNXRUNTIME,
    Backends,
    by_device,
    choose_backends,
    create_backend,
    is_built_in,
)
from onnx_seam.backends.vendors import is_known_provider, vendor_of
from onnx_seam.chain.loader import PartSet
from onnx_seam.chain.parts import Part
from onnx_seam.compare.half_precision import HalfPrecision, preset_for_runtimes
from onnx_seam.graph.index import Graph
from onnx_seam.graph.qdq import newly_quantized
from onnx_seam.shapes.inference import mentions_half_precision
from onnx_seam.util.errors import SeamError
from onnx_seam.util.messages import Kind, Message, command_line
from onnx_seam.util.option_groups import BackendOptions

_DEVICE_NAMES = re.compile(r"[A-Za-z]+(\.\d+)?([:,][A-Za-z]+(\.\d+)?)*")  # such as GPU.1 or HETERO:NPU,CPU
_HALF_PRESETS = {TensorProto.BFLOAT16: ("bf16", "in bfloat16"), TensorProto.FLOAT16: ("fp16", "in float16")}


class NotAsPlanned(Kind):
    """Why some parts did not run as they were compiled, and what would let them."""

    NEEDS_FLAGS = (
        "The {device} parts were compiled with settings that are never taken from a manifest, and ran "
        "without them. If you trust those, add {flags}"
    )
    UNAVAILABLE = (
        "The {device} parts ran on the CPU, as the runtime that they were compiled for cannot be used: "
        "{cause}. {remedy} Or ask for the CPU, with --provider {device}=CPU"
    )


class Preset(NamedTuple):
    """The preset that suits some parts, and why."""

    name: str
    reason: str  # completes "the parts are"


class PlannedRuntimes(NamedTuple):
    """The user's choices of backend, with those that the manifest adds for the other devices."""

    backends: Backends
    shortfalls: list[Message]


def with_planned_runtimes(
    backends: Backends, options: BackendOptions, found: PartSet, *, must_run: bool = True
) -> PlannedRuntimes:
    """Give each device for which the user chose nothing the toolchain that its parts were compiled for.

    A manifest may come from a stranger, so only the name and the chip of a built-in toolchain are taken.
    """
    chosen = {*by_device(options.backend), *by_device(options.provider)}
    if found.manifest is None or EVERY_DEVICE in chosen:
        return PlannedRuntimes(backends, [])
    pairs = list(itertools.pairwise(found.manifest.verify_flags))
    names, providers = (by_device([v for k, v in pairs if k == flag]) for flag in ("--backend", "--provider"))
    choices, shortfalls = dict(backends.choices), []
    for device in dict.fromkeys(part.device for part in found.parts if part.device not in chosen):
        name, provider = (each.get(device, each.get(EVERY_DEVICE)) for each in (names, providers))
        if not (name or provider):
            continue
        planned = replace(options, backend=name and {device: name}, provider=provider and {device: provider})
        try:
            wanted = choose_backends(planned).of(device)
            choice = _trusted(replace(wanted, packing=backends.baseline.packing))
            if choice and must_run:
                create_backend(choice)
        except SeamError as error:
            cause = error.cause.rstrip(".")
            shortfalls.append(NotAsPlanned.UNAVAILABLE(device=device, cause=cause, remedy=error.remedy))
            continue
        choices |= {device: choice} if choice else {}
        if choice is None or choice.options != wanted.options:
            given = (("--backend", name), ("--provider", provider))
            words = (word for flag, value in given if value for word in (flag, f"{device}={value}"))
            shortfalls.append(NotAsPlanned.NEEDS_FLAGS(device=device, flags=command_line(*words)))
    return PlannedRuntimes(replace(backends, choices=choices), shortfalls)


def _trusted(choice: BackendChoice) -> BackendChoice | None:
    """Return a choice with no option but its chip, or None if it names a module or a library."""
    provider = choice.provider
    is_known = is_known_provider if choice.name == ONNXRUNTIME else _DEVICE_NAMES.fullmatch
    if not is_built_in(choice.name) or (provider and not is_known(provider)):
        return None
    chips = vendor_of(provider).chip_options
    options = tuple((key, value) for key, value in choice.options if key in chips and value.isalnum())
    return replace(choice, options=options)


def preset_for(source: Graph, parts: Sequence[Part], backends: Backends) -> Preset | None:
    """Return the preset for the coarsest arithmetic that the parts or their devices add to the source's."""
    baseline = backends.baseline
    runs = [(part, backends.of(part.device)) for part in parts]
    for_runtimes = preset_for_runtimes(run for run in runs if run[1] != baseline)
    if for_runtimes == "int8" or any(newly_quantized(source, part.graph) for part in parts):
        return Preset("int8", "quantised")
    half_precision, dtypes = HalfPrecision(source, baseline), set[int]()
    for graph in (part.graph for part in parts if mentions_half_precision(part.model.proto)):
        dtypes.update(half_precision.lowered(graph).values())
        if not mentions_half_precision(source.model.proto):  # weights alone may be stored so
            dtypes.update(getattr(weight, "data_type", 0) for weight in graph.weights.values())
    for dtype, preset in _HALF_PRESETS.items():
        if dtype in dtypes:
            return Preset(*preset)
    return Preset(for_runtimes, "computed in float16") if for_runtimes else None


def as_default_sessions(source: Graph, parts: Sequence[Part], backends: Backends) -> Backends | None:
    """Return the backends with onnxruntime's own default for newly quantised parts on the CPU, if any.

    By default it fuses them into integer kernels, whose arithmetic depends on the processor.
    """
    optimized = {
        part.device: replace(backends.baseline, optimization="all")
        for part in parts
        if backends.of(part.device) == backends.baseline and newly_quantized(source, part.graph)
    }
    if not optimized or backends.baseline.name != ONNXRUNTIME:
        return None
    return replace(backends, choices={**backends.choices, **optimized})
