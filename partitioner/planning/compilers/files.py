"""`--compile`: have each device's compiler make the files that will ship, and check those."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from onnx_seam.backends.compiler import Compiler
from onnx_seam.backends.runner import Runner
from onnx_seam.chain.compiled import target_of
from onnx_seam.chain.manifest import COMPILED_SUFFIX
from onnx_seam.chain.parts import Part, Stepper
from onnx_seam.graph.tensors import Values
from onnx_seam.util.errors import LoadError, SeamError
from onnx_seam.util.notation import format_size
from onnx_seam.util.progress import with_progress
from partitioner.planning.constraints import size_caps
from partitioner.planning.devices.profile import Profile
from partitioner.planning.request import Request

if TYPE_CHECKING:
    from partitioner.planning.accuracy.target import AccuracyTarget


def require_compilers(request: Request, *, has_inputs: bool, has_limit: bool) -> None:
    """Raise, before any work, unless every real device can compile its parts to files."""
    if request.profile is None or not request.has_real_device:
        raise SeamError(
            "--compile needs a device's own compiler",
            "Add --provider or --backend, as in --provider npu=QNN:soc_model=43.",
        )
    for device, compiler in request.profile.compilers.items():
        facts, name = compiler.description, f"{compiler.name}, the backend of {device},"
        if not facts.compiles:
            raise SeamError(f"{name} does not compile models to files", "Leave out --compile.")
        if facts.calibrates and not facts.loads_compiled:
            raise SeamError(
                f"{name} quantises what it compiles, and could never show that to be right",
                "Give it a method load_compiled(path).",
            )
        if facts.calibrates and not (has_inputs and has_limit):
            raise SeamError(
                f"{name} quantises what it compiles, so it needs real samples and a limit",
                "Add --inputs, and a limit such as --min-sqnr 20.",
            )


def size_when_compiled(part: Part, profile: Profile) -> int:
    """Return a part's bytes with those of its compiled files, as far as planning can know them."""
    compiler = profile.compilers.get(part.device)
    with contextlib.suppress(LoadError):  # validation will find out why
        if compiler and not compiler.description.calibrates:
            return _compiled(part, compiler).size
    return part.size


def compile_parts(parts: Sequence[Part], request: Request, target: AccuracyTarget) -> list[Part]:
    """Return the parts with their compiled files, once those are seen to meet the limits and size caps."""
    assert request.profile is not None
    compilers, caps, done = request.profile.compilers, size_caps(request.profile, request.goal), []
    calibrating = {device for device, compiler in compilers.items() if compiler.description.calibrates}
    samples = _samples_by_part(parts, calibrating, target) if calibrating else {}
    for part in with_progress(parts, "Compiling parts to files", len(parts)):
        if compiler := compilers.get(part.device):
            try:
                part = _compiled(part, compiler, samples.get(part.file))
            except LoadError as error:
                raise SeamError(
                    f"{compiler.name} loads {part.file}, but cannot compile it to files: {error.cause}",
                    "Check its options, or leave out --compile.",
                ) from error
            if part.size > caps.get(part.device, part.size):
                raise SeamError(
                    f"with its compiled files {part.file} is {format_size(part.size)}, which is over its cap",
                    "Give a larger cap, or ask for more parts.",
                )
        done.append(part)
    loadable = {device for device, compiler in compilers.items() if compiler.description.loads_compiled}
    if any(part.device in loadable for part in done):
        running = [part if part.device in loadable else replace(part, compiled=()) for part in done]
        target.require_met_when_compiled(running, are_quantized=bool(calibrating))
    return done


def _compiled(part: Part, compiler: Compiler, samples: list[Values] | None = None) -> Part:
    files = compiler.compiled_files(part.model, part.file.removesuffix(".onnx") + COMPILED_SUFFIX, samples)
    return replace(part, compiled=tuple(files), compiled_for=target_of(compiler.choice))


def _samples_by_part(
    parts: Sequence[Part], devices: set[str], target: AccuracyTarget
) -> dict[str, list[Values]]:
    """Return what each part of these devices is fed on each sample, when the chain runs on the CPU."""
    samples, cpu = target.samples_and_cpu()
    runners = [Runner(part.graph, cpu) for part in parts]
    found: dict[str, list[Values]] = {part.file: [] for part in parts if part.device in devices}
    for sample in samples:
        chain = Stepper(parts, sample)
        for part, runner in zip(parts, runners, strict=True):
            found.get(part.file, []).append({name: chain.values[name] for name in part.inputs})
            chain.advance(chain.run(runner))
    return found
