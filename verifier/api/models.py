"""Load the source and the parts of a verification, and match them with each other."""

from __future__ import annotations

import logging
import os
from dataclasses import replace
from typing import NamedTuple

from onnx_seam.backends.registry import Backends, choose_backends
from onnx_seam.chain.loader import find_parts
from onnx_seam.compare.runs import packing_for
from onnx_seam.graph.index import Graph
from onnx_seam.graph.storage.reader import ModelSource
from onnx_seam.util.errors import SeamError
from onnx_seam.util.messages import Message, command_line
from onnx_seam.util.option_groups import ValueOptions
from onnx_seam.util.options import path_argument
from verifier.job.deployment import (
    CompiledParts,
    Preset,
    preset_for,
    with_compiled_files,
    with_planned_runtimes,
)
from verifier.job.fixed_values import FixedInputs, find_fixed_inputs, load_source
from verifier.job.input_sizes import sizes_fixed_by_parts
from verifier.job.tensor_names import RenamedParts, with_source_names
from verifier.options import VerifyOptions

logger = logging.getLogger(__name__)


class Models(NamedTuple):
    """The source and the parts, loaded and matched with each other."""

    original: Graph  # the source as its file has it
    source: Graph  # with `fixed_inputs` applied
    renamed: RenamedParts
    backends: Backends
    shortfalls: list[Message]  # why some parts will not run as they were compiled
    compiled: CompiledParts
    preset: Preset | None  # if the user gave no limit, and the defaults do not suit
    fixed_inputs: FixedInputs
    value_options: ValueOptions  # for the inputs that are not fixed


def load_models(source: ModelSource, parts: ModelSource, options: VerifyOptions) -> Models:
    """Load the source and the parts, fix the source's inputs as the parts' were, and pair the names."""
    backends = choose_backends(options.backends)
    backends.check_here()  # a backend that is not available is refused before anything large is read
    _check_argument_order(source, parts)
    logger.info("Loading the source and the parts")
    original = load_source(source)
    backends = backends.with_packing(packing_for(original))
    found = find_parts(parts, options.files.subgraphs, original)
    part_sizes, _ = sizes_fixed_by_parts(original.all_inputs, found)
    fixed_inputs = find_fixed_inputs(original, found, options.values, part_sizes)
    graph = fixed_inputs.applied_to(original, backends.baseline)
    value_options = fixed_inputs.other_values(options.values, part_sizes)
    renamed = with_source_names(graph, found, options.pairing.rename)
    if not renamed.found.unreadable:
        backends.check_devices({part.device for part in renamed.found.parts})
    # A recording stands for its device, which then only decides the preset.
    is_recorded = options.board.recorded is not None
    planned, shortfalls = with_planned_runtimes(backends, options.backends, found, must_run=not is_recorded)
    backends, shortfalls = (backends, []) if is_recorded else (planned, shortfalls)
    compiled = with_compiled_files(renamed.found, None if is_recorded else backends)
    renamed = renamed._replace(found=replace(renamed.found, parts=compiled.parts))
    preset = None if options.limits.given() else preset_for(graph, renamed.found, planned)
    for part in renamed.found.parts:
        logger.debug("%s runs on %s", part.file, backends.of(part.device))
    return Models(
        original=original,
        source=graph,
        renamed=renamed,
        backends=backends,
        shortfalls=[*shortfalls, *compiled.shortfalls],
        compiled=compiled,
        preset=preset,
        fixed_inputs=fixed_inputs,
        value_options=value_options,
    )


def _check_argument_order(source: ModelSource, parts: ModelSource) -> None:
    """Refuse a folder of parts that was given before the source."""
    first, second = path_argument(source), path_argument(parts)
    if os.path.isdir(first) and os.path.isfile(second):
        remedy = f"The source comes first: {command_line('verify', second, first)}"
        raise SeamError(f"{first} is a folder", remedy)
