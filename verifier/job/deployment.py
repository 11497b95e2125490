"""Work out, with no flag, how the parts will be deployed: on which runtimes, and in which precision."""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

from onnx import TensorProto

from onnx_seam.backends.base import ONNXRUNTIME, BackendChoice
from onnx_seam.backends.precision import Precision, precision_of
from onnx_seam.backends.registry import (
    EVERY_DEVICE,
    Backends,
    by_device,
    choose_backends,
    create_backend,
    is_built_in,
)
from onnx_seam.chain.compiled import CompiledNote, compiled_files
from onnx_seam.chain.loader import PartSet
from onnx_seam.chain.manifest import EXACT_RULES
from onnx_seam.chain.parts import Finding, Part
from onnx_seam.compare.half_precision import HALF_PRESETS, HalfPrecision, preset_for_runtimes
from onnx_seam.graph import protos
from onnx_seam.graph.index import Graph
from onnx_seam.graph.ops import DEQUANTIZE, EXACT_OPS, QUANTIZE
from onnx_seam.graph.qdq import newly_quantized
from onnx_seam.graph.quantization import QUANTIZING_OPS
from onnx_seam.graph.storage.contexts import context_nodes
from onnx_seam.shapes.inference import mentions_half_precision
from onnx_seam.toolchains.host import Description
from onnx_seam.toolchains.vendors import is_known_provider, vendor_of
from onnx_seam.util.errors import SeamError
from onnx_seam.util.messages import Kind, Message, command_line
from onnx_seam.util.option_groups import BackendOptions

_DEVICE_NAMES = re.compile(r"[A-Za-z]\w*(\.\d+)?([:,][A-Za-z]+(\.\d+)?)*")  # as rk3588 or HETERO:GPU.1,CPU
_RUNTIME_FLAGS = "--backend", "--provider", "--python"
_SAME_IN_EVERY_OPSET = EXACT_OPS | {QUANTIZE, DEQUANTIZE}
_HALF_TYPES = {Precision.BFLOAT16: TensorProto.BFLOAT16, Precision.FLOAT16: TensorProto.FLOAT16}
_QUANTIZER_MARK = "onnx.infer", "onnxruntime.quant"  # in a model's metadata, which a compiled context keeps
_HIDDEN_PRECISION = "compiled, and taken to have their device's precision (if quantised, give --config int8)"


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
    recorded = {flag: by_device([v for k, v in pairs if k == flag]) for flag in _RUNTIME_FLAGS}
    choices, shortfalls = dict(backends.choices), []
    for device in dict.fromkeys(part.device for part in found.parts if part.device not in chosen):
        name, provider, python = (each.get(device, each.get(EVERY_DEVICE)) for each in recorded.values())
        if not (name or provider):
            continue
        own_python = backends.of(device).python
        given = zip(_RUNTIME_FLAGS, (name, provider, None if own_python else python), strict=True)
        flags = command_line(
            *(word for flag, value in given if value for word in (flag, f"{device}={value}"))
        )
        planned = replace(options, backend=name and {device: name}, provider=provider and {device: provider})
        try:
            wanted = choose_backends(planned).of(device)
            choice = _trusted(replace(wanted, packing=backends.baseline.packing))
            if choice and must_run:
                create_backend(choice)
        except SeamError as error:
            if own_python:
                raise
            cause = error.cause.rstrip(".")
            unavailable = NotAsPlanned.UNAVAILABLE(device=device, cause=cause, remedy=error.remedy)
            shortfalls.append(NotAsPlanned.NEEDS_FLAGS(device=device, flags=flags) if python else unavailable)
            continue
        choices |= {device: choice} if choice else {}
        if choice is None or choice.options != wanted.options:
            shortfalls.append(NotAsPlanned.NEEDS_FLAGS(device=device, flags=flags))
    return PlannedRuntimes(replace(backends, choices=choices), shortfalls)


class CompiledParts(NamedTuple):
    """The parts, each set to run from its compiled files wherever its backend can load those."""

    parts: list[Part]
    problems: list[Finding]  # of files that are missing, damaged or stale
    notes: list[Message]
    shortfalls: list[Message]  # why a match would not show the files to be right


def with_compiled_files(found: PartSet, backends: Backends | None) -> CompiledParts:
    """Check the compiled files that the manifest lists, and choose which to run. With no backends, none."""
    parts, problems, messages = {part.file: part for part in found.parts}, [], []

    @cache
    def description(choice: BackendChoice) -> Description:
        return create_backend(choice).description

    for files in compiled_files(found):
        if problem := files.problem():
            problems.append(problem)
        elif backends:
            choice = backends.of(files.part.device)
            messages.append(files.use_on(choice, partial(description, choice)))
            if messages[-1].kind is CompiledNote.RAN:
                parts[files.part.file] = files.attached()
    messages = list(dict.fromkeys(messages))
    notes = [each for each in messages if each.kind in (CompiledNote.RAN, CompiledNote.CANNOT_LOAD)]
    return CompiledParts(
        list(parts.values()), problems, notes, [each for each in messages if each not in notes]
    )


def _trusted(choice: BackendChoice) -> BackendChoice | None:
    """Return a choice with no option but its chip, or None if it names a module or a library."""
    provider = choice.provider
    is_known = is_known_provider if choice.name == ONNXRUNTIME else _DEVICE_NAMES.fullmatch
    if not is_built_in(choice.name) or (provider and not is_known(provider)):
        return None
    chips = vendor_of(provider).chip_options
    options = tuple((key, value) for key, value in choice.options if key in chips and value.isalnum())
    return replace(choice, options=options)


def preset_for(source: Graph, found: PartSet, backends: Backends) -> Preset | None:
    """Return the preset for the coarsest arithmetic that the parts or their devices add to the source's."""
    baseline, parts = backends.baseline, found.parts
    elsewhere = [part for part in parts if backends.of(part.device) != baseline]
    for_runtimes = preset_for_runtimes(elsewhere, lambda part: _precision(part, backends.of(part.device)))
    if for_runtimes == "int8" or any(
        newly_quantized(source, part.graph) or _has_quantized_context(source, part) for part in parts
    ):
        return Preset("int8", "quantised")
    if _is_rewritten_before_quantizers(source, found):
        return Preset("int8", "rewritten or lowered before a quantiser, which a last bit can move by a step")
    half_precision, dtypes = HalfPrecision(source, baseline), set[int]()
    for graph in (part.graph for part in parts if mentions_half_precision(part.model.proto)):
        dtypes.update(half_precision.lowered(graph).values())
        if not mentions_half_precision(source.model.proto):  # weights alone may be stored so
            dtypes.update(getattr(weight, "data_type", 0) for weight in graph.weights.values())
    for precision, preset in HALF_PRESETS.items():
        if _HALF_TYPES[precision] in dtypes:
            return Preset(preset, f"in {precision}")
        if preset == for_runtimes:
            is_hidden = any(context_nodes(part.model.proto) for part in elsewhere)
            return Preset(preset, _HIDDEN_PRECISION if is_hidden else f"computed in {precision}")
    return None


def _precision(part: Part, choice: BackendChoice) -> Precision | None:
    """Compiled files run even where no chip is named, and nothing could be compiled to measure it."""
    usual = vendor_of(choice.provider).usual_precision if part.compiled else None
    return precision_of(choice) or (Precision(usual) if usual else None)


def _is_rewritten_before_quantizers(source: Graph, found: PartSet) -> bool:
    """Tell whether a rule of `partition`, or another opset's kernel, may change what a quantiser is fed."""
    if found.manifest is None or QUANTIZE not in source.op_types:
        return False
    records = (each for each in found.manifest.rewrites if each.applied and each.rule not in EXACT_RULES)
    changed = {name for record in records for name in record.outputs}
    own = protos.opset_of(source.model.proto)
    for part in found.parts:
        if (opset := protos.opsets_of(part.model.proto).get("", own)) != own:
            floats = (node for node in part.graph.nodes if node.op_type not in _SAME_IN_EVERY_OPSET)
            changed.update(
                node.output[0]
                for node in floats
                if protos.op_version(node.op_type, opset) != protos.op_version(node.op_type, own)
            )
    feeding = source.ancestors(node.input[0] for node in source.nodes if node.op_type == QUANTIZE)
    return any(not changed.isdisjoint(source.writes[index]) for index in feeding)


def _has_quantized_context(source: Graph, part: Part) -> bool:
    """Tell whether a part was compiled from quantised nodes: the source's, or those of a marked model."""
    proto = part.model.proto
    if not context_nodes(proto) or context_nodes(source.model.proto):
        return False
    made = [name for name in part.outputs if name in source.producer]
    return _QUANTIZER_MARK in ((entry.key, entry.value) for entry in proto.metadata_props) or any(
        source.op_types[index] in QUANTIZING_OPS for index in source.ancestors(made, part.inputs)
    )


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
