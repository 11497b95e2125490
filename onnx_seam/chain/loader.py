"""Find the parts and their order. Wiring comes from the part files, never from a manifest's word."""

from __future__ import annotations

import filecmp
import os
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from onnx import ModelProto

from onnx_seam.chain import manifest
from onnx_seam.chain.manifest import FALLBACK_DEVICE
from onnx_seam.chain.parts import Finding, Part, Problem, in_run_order, made_by, wiring_problems
from onnx_seam.graph.index import Graph, Interface
from onnx_seam.graph.storage.reader import ModelSource, load_model
from onnx_seam.graph.tensors import (
    Shape,
    Specs,
    TensorSpec,
    is_float,
    is_integer,
    may_be_same_shape,
    raw_bytes,
)
from onnx_seam.util.errors import SeamError, SetupError
from onnx_seam.util.messages import did_you_mean, quoted
from onnx_seam.util.notation import Settings, natural_key, parse_settings
from onnx_seam.util.paths import StrPath, beside, to_utf8
from onnx_seam.util.progress import with_progress
from onnx_seam.util.textfiles import read_text

SUBGRAPHS_FILE_NAME = "subgraphs_ios.txt"
_LINE = re.compile(
    r"(?P<stem>(?P<device>[a-z]+?)subgraph\d+)\s*:\s*order\s*(?P<order>\d{1,9})\s*"
    r"--input-name(?P<inputs>.*?)--output-name(?P<outputs>.*)",
    re.IGNORECASE,
)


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
    files += [file for file in files_by_device(path) if file.name.lower() not in names]
    if subgraphs is not None or (path / SUBGRAPHS_FILE_NAME).exists():
        by_name = {file.name.lower(): file for file in files}
        items = read_subgraphs(Path(subgraphs or path / SUBGRAPHS_FILE_NAME))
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
    for file, device, where, tensor in with_progress(entries, "Reading parts", len(entries)):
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


class Subgraph(NamedTuple):
    file: str
    device: str
    inputs: list[str]
    outputs: list[str]
    where: str


def read_subgraphs(path: Path) -> list[Subgraph]:
    """Return the subgraphs in run order. An `order` is a level, which independent subgraphs share."""
    by_level: dict[int, list[Subgraph]] = {}
    files = set()
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if not line.strip() or line.lstrip().startswith("#"):
            continue
        where, match = f"{path}, line {number}", _LINE.fullmatch(line.strip())
        if match is None:
            raise SeamError(
                f"{where}: not a subgraph",
                "Lines look like: NPUsubgraph0: order2--input-name a;b;--output-name c;",
            )
        file = f"{match['stem']}.onnx"
        if file.lower() in files:
            raise SeamError(f"{where}: {match['stem']} is listed twice", "Give each subgraph its own name.")
        files.add(file.lower())
        inputs, outputs = (
            [n.strip() for n in match[side].split(";") if n.strip()] for side in ("inputs", "outputs")
        )
        if outputs:  # onnx-subgraph writes no file for one that makes nothing
            subgraph = Subgraph(file, match["device"].lower(), inputs, outputs, where)
            by_level.setdefault(int(match["order"]), []).append(subgraph)
    if not by_level:
        raise SeamError(f"{path} lists no subgraph", "Give the file that onnx-subgraph wrote.")
    return [subgraph for level in sorted(by_level) for subgraph in by_level[level]]


def files_by_device(folder: Path) -> list[Path]:
    """Return the subgraphs that lie in a folder for each device, such as `NPU/NPUsubgraph0.onnx`."""
    return [
        file
        for file in sorted(folder.glob("*/*"))
        if re.fullmatch(rf"{re.escape(file.parent.name)}subgraph\d+\.onnx", file.name, re.IGNORECASE)
    ]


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
    is_quantized = is_integer(ours.dtype) and raw_bytes(ours.dtype, 1) <= 2
    same_kind = is_float(ours.dtype) == is_float(theirs.dtype) or (is_quantized and is_float(theirs.dtype))
    return same_kind and (
        _may_match(ours, theirs, lambda shape: shape)
        or _may_match(ours, theirs, lambda shape: (*shape[:1], *shape[2:], *shape[1:2]))
    )


def _may_match(ours: TensorSpec, theirs: TensorSpec, moved: Callable[[Shape], Shape]) -> bool:
    return theirs.shape is None or may_be_same_shape(ours.shape, moved(theirs.shape))
