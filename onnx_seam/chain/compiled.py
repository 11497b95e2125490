"""Compiled files beside the parts: what they were made for, whether they are intact, and when to run them."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, cast

from onnx_seam.backends.base import ONNXRUNTIME, Backend, BackendChoice, Session, Toolchain
from onnx_seam.backends.registry import is_built_in
from onnx_seam.chain import manifest
from onnx_seam.chain.parts import Finding, Part
from onnx_seam.graph.storage.hashing import FileHasher
from onnx_seam.graph.storage.model import Model
from onnx_seam.toolchains.host import Description
from onnx_seam.toolchains.vendors import provider_stem, vendor_of
from onnx_seam.util.messages import Kind, Message
from onnx_seam.util.paths import resolve_beside

if TYPE_CHECKING:
    from onnx_seam.chain.loader import PartSet

_AGAIN = "Copy the folder again, or run partition with --compile again."


class CompiledProblem(Kind):
    """Why a part's compiled files must not be shipped."""

    MISSING = f"its compiled file {{file}} is missing. {_AGAIN}"
    DAMAGED = f"its compiled file {{file}} is not the one that was written. {_AGAIN}"
    STALE = f"it has changed since {{file}} was compiled from it. {_AGAIN}"
    OTHER_ORIGIN = f"{{file}} was not compiled from it, or not for the chip that the manifest names. {_AGAIN}"


class CompiledNote(Kind):
    """Which form of a device's parts runs."""

    RAN = "the {device} parts ran from their compiled files"
    CANNOT_LOAD = (
        "{runtime} cannot load the compiled {device} files here, so the plain parts ran, "
        "and the files were only checked against their hashes"
    )
    RENAMED = "The {device} parts ran plain, since compiled files cannot be renamed. Leave out --rename."
    OTHER_CHIP = (
        "The {device} parts were compiled for {compiled}, and their files are of no use on {chosen}. "
        "Choose that chip, or run partition with --compile for this one."
    )


def target_of(choice: BackendChoice) -> manifest.CompiledFor:
    """Name the backend and the chip that a choice compiles for. Of a user's own, any option may be a chip."""
    chips = vendor_of(choice.provider).chip_options
    options = {key: value for key, value in choice.options if key in chips or not is_built_in(choice.name)}
    return manifest.CompiledFor(choice.name, provider_stem(choice.provider or "cpu"), options)


def seal(entry: manifest.PartEntry) -> str:
    """Hash together a part's hashes, its compiled files' and their target, so that none is swapped alone."""
    target = entry.compiled_for or manifest.CompiledFor("", "", {})
    words = [entry.sha256, *(each.sha256 for each in (*entry.data, *entry.compiled))]
    words += [target.backend, target.provider, *(f"{k}={v}" for k, v in sorted(target.options.items()))]
    return hashlib.sha256("\n".join(map(str, words)).encode(errors="replace")).hexdigest()


class CompiledFiles(NamedTuple):
    """The compiled files that a manifest lists for one part."""

    part: Part
    entry: manifest.PartEntry
    paths: tuple[Path, ...]

    def problem(self) -> Finding | None:
        """Say why they must not be used, if they are missing, damaged or stale."""
        tensor = next(iter(self.part.outputs), "")
        return next((Finding(self.part.file, tensor, reason) for reason in self._faults()), None)

    def _faults(self) -> Iterator[Message]:
        entry, model, first = self.entry, self.part.model, self.entry.compiled[0].file
        listed = dict(zip(self.paths, entry.compiled, strict=True))
        yield from (
            CompiledProblem.MISSING(file=each.file) for path, each in listed.items() if not path.is_file()
        )
        with FileHasher([*self.paths, *model.files]) as hashes:
            changed = (each for path, each in listed.items() if hashes.get(path) != each.sha256)
            yield from (CompiledProblem.DAMAGED(file=each.file) for each in changed)
            now = {name: hashes.get(path) for name, path in model.named_files.items()}
            if hashes.get(model.path) != entry.sha256 or now != {e.file: e.sha256 for e in entry.data}:
                yield CompiledProblem.STALE(file=first)
        if entry.compiled_for and entry.compiled_for.seal != seal(entry):
            yield CompiledProblem.OTHER_ORIGIN(file=first)

    def use_on(self, choice: BackendChoice, describe: Callable[[], Description]) -> Message:
        """Say whether a backend runs these files, and if not, why."""
        device, chosen = self.part.device, target_of(choice)
        made = self.entry.compiled_for or chosen
        is_onnxruntime = made.backend == ONNXRUNTIME
        # A user's backend has many names: its entry point's, its class's, or that of a subclass.
        is_same = made.backend == chosen.backend or not any(map(is_built_in, (made.backend, chosen.backend)))
        if is_same and (made.provider == chosen.provider or not is_onnxruntime):
            # A real device knows its own chip, which then need not be named.
            fits = chosen.options == made.options or (is_onnxruntime and not chosen.options)
            if made.provider != chosen.provider or not fits:
                return CompiledNote.OTHER_CHIP(device=device, compiled=_chip(made), chosen=_chip(chosen))
            if describe().loads_compiled and (choice.provider or not is_onnxruntime):
                return (CompiledNote.RENAMED if self.part.renamed else CompiledNote.RAN)(device=device)
        return CompiledNote.CANNOT_LOAD(device=device, runtime=choice.label)

    def attached(self) -> Part:
        """Return the part, set to run from these files."""
        return replace(self.part, compiled=self.paths)


def compiled_files(found: PartSet) -> list[CompiledFiles]:
    """List the compiled files of each part that has any."""
    if found.manifest is None or found.folder is None:
        return []
    entries, anchor = {entry.file: entry for entry in found.manifest.parts}, found.folder / manifest.FILE_NAME
    return [
        CompiledFiles(
            part, entry, tuple(resolve_beside(anchor, each.file).absolute() for each in entry.compiled)
        )
        for part in found.parts
        if (entry := entries[part.file]).compiled
    ]


class _FromFiles(NamedTuple):
    """Loads compiled files in a model's place."""

    backend: Toolchain
    files: tuple[Path, ...]

    def load(self, model: Model) -> Session:
        return self.backend.load_compiled(model, self.files)


def backend_for(part: Part, backend: Backend) -> Backend:
    """Return what loads a part on its device's backend: from its compiled files, if it is set to."""
    return _FromFiles(cast(Toolchain, backend), part.compiled) if part.compiled else backend


def _chip(target: manifest.CompiledFor) -> str:
    options = ",".join(f"{key}={value}" for key, value in target.options.items())
    return f"{target.provider}:{options}" if options else target.provider
