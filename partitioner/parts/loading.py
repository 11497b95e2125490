"""Find the parts and their order. Wiring comes from the part files, never from a manifest's word."""

from __future__ import annotations

import filecmp
import os
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from pathlib import Path

from onnx import ModelProto

from partitioner.common.errors import SeamError, SetupError
from partitioner.common.notation import natural_key
from partitioner.common.paths import StrPath, beside, to_utf8
from partitioner.common.progress import tracked
from partitioner.model.graph import Graph, Interface
from partitioner.model.storage.reading import ModelSource, load_model
from partitioner.model.tensors import TensorSpec
from partitioner.parts import manifest, samsung
from partitioner.parts.findings import Finding, Problem
from partitioner.parts.manifest import FALLBACK_DEVICE
from partitioner.parts.part import Part
from partitioner.parts.wiring import in_run_order, made_by, wiring_problems


@dataclass(frozen=True)
class PartSet:
    """`parts` holds those that could be read, in run order; `unreadable` explains the others."""

    parts: list[Part]
    unreadable: list[Finding]
    manifest: manifest.Manifest | None = None
    is_listed: bool = True  # a file gave the order, which was not worked out from the names
    listed: dict[str, str] = field(default_factory=dict)  # each file's device, even if it is unreadable


def find_parts(place: ModelSource, subgraphs: StrPath | None = None, source: Graph | None = None) -> PartSet:
    if isinstance(place, ModelProto):
        return _load([("model.onnx", FALLBACK_DEVICE, place, "")])
    if not isinstance(place, str | os.PathLike) or place == "":
        raise SeamError(
            f"the parts are given as {place!r:.60}, which is neither a path nor a model",
            "Give a folder of parts, one .onnx file or an onnx.ModelProto.",
        )
    path = Path(place)
    if path.name == manifest.FILE_NAME and path.is_file():
        path = path.parent
    if not path.exists():
        raise SeamError(f"{path} does not exist", "Give a folder of parts, or one .onnx file.")
    if not path.is_dir():
        return _load([(to_utf8(path.name), FALLBACK_DEVICE, path, "")])
    if subgraphs is None and (path / manifest.FILE_NAME).exists():
        record = manifest.read_manifest(path)
        anchor = path / manifest.FILE_NAME
        first_outputs = [part.outputs[0].name if part.outputs else "" for part in record.parts]
        listed = zip(record.parts, first_outputs, strict=True)
        return _load([(p.file, p.device, beside(anchor, p.file), made) for p, made in listed], record)
    files = sorted(
        (p for p in path.iterdir() if p.suffix.lower() == ".onnx"), key=lambda p: natural_key(p.name)
    )
    names = {file.name.lower() for file in files}
    files += [file for file in samsung.files_by_device(path) if file.name.lower() not in names]
    if subgraphs is not None or (path / samsung.FILE_NAME).exists():
        by_name = {file.name.lower(): file for file in files}
        items = samsung.read_subgraphs(Path(subgraphs or path / samsung.FILE_NAME))
        paths = [by_name.get(item.file.lower(), path / item.file) for item in items]
        return _load(
            [(p.name, s.device, p, "".join(s.outputs[:1])) for s, p in zip(items, paths, strict=True)]
        )
    # The source or a copy of it, lying among the parts, would stand in for any that is missing.
    files = [f for f in files if not f.name.startswith(".") and not (source and source.model.is_stored_in(f))]
    files = [f for f in files if not (source and filecmp.cmp(f, source.model.path, shallow=False))] or files
    if not files:
        raise SeamError(
            f"{path} holds no parts", "Give the folder that `partition` wrote, or one with .onnx files."
        )
    found = _load([(to_utf8(file.name), FALLBACK_DEVICE, file, "") for file in files])
    return replace(found, parts=in_run_order(found.parts, source.inputs if source else ()), is_listed=False)


def specs_of(tensors: list[manifest.Tensor]) -> dict[str, TensorSpec]:
    specs = {tensor.name: TensorSpec.from_text(tensor.dtype) for tensor in tensors}
    shaped = (t for t in tensors if t.shape is not None and specs[t.name].inner is None)
    return specs | {
        tensor.name: specs[tensor.name]._replace(shape=tuple(tensor.shape or ())) for tensor in shaped
    }


def load_part(file: str, device: str, where: ModelSource) -> Part:
    model = load_model(where)
    part = Part(file, device, model.with_proto(model.proto, f"part {file}"))
    _ = part.graph  # indexing finds a broken graph
    return part


def _load(
    entries: list[tuple[str, str, ModelSource, str]], record: manifest.Manifest | None = None
) -> PartSet:
    """An entry is a file name, a device, where to read it, and a tensor that it should make."""
    parts, unreadable = [], []
    for file, device, where, tensor in tracked(entries, "Reading parts", len(entries)):
        try:
            parts.append(load_part(file, device, where))
        except SetupError:
            raise
        except SeamError as error:
            kind = Problem.UNREADABLE_MAKER if tensor else Problem.UNREADABLE
            unreadable.append(Finding(file, tensor, kind(cause=error.cause, tensor=tensor)))
    return PartSet(parts, unreadable, record, listed={file: device for file, device, *_ in entries})


def interface_of_chain(found: PartSet) -> Interface:
    """Go by the manifest. Without one, the inputs are what no part makes, and the outputs what none reads."""
    parts = found.parts
    defaults = {name: spec for part in parts for name, spec in part.defaults.items()}
    if found.manifest and found.manifest.outputs:
        return Interface(specs_of(found.manifest.inputs), defaults, specs_of(found.manifest.outputs))
    made = made_by(parts)
    read = {name: spec for part in parts for name, spec in part.inputs.items()}
    outputs = {
        name: spec
        for part in parts
        for name, spec in part.outputs.items()
        if name not in read or name in part.inputs
    }
    return Interface({name: spec for name, spec in read.items() if name not in made}, defaults, outputs)


def require_readable(found: PartSet) -> None:
    _refuse(found.unreadable)


def require_whole(found: PartSet, inputs: Collection[str], outputs: Collection[str]) -> None:
    _refuse(found.unreadable or wiring_problems(found.parts, inputs, outputs))


def _refuse(problems: list[Finding]) -> None:
    if problems:
        raise SeamError(f"{problems[0].part}: {problems[0].reason}", "Partition the model again.")
