"""Load a chain: find its parts and their order, and check its wiring.

The order may come from a manifest or from Samsung ONE's subgraphs_ios.txt. The wiring always comes from the
part files, never from what such a list says.
"""

from __future__ import annotations

import filecmp
import logging
import os
import re
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from onnx import ModelProto

from onnx_seam.chain import manifest
from onnx_seam.chain.manifest import FALLBACK_DEVICE
from onnx_seam.chain.parts import Finding, Part, Problem, in_run_order, made_by, wiring_problems
from onnx_seam.graph.index import Graph, Interface
from onnx_seam.graph.storage.reader import ModelSource, load_model
from onnx_seam.graph.tensors import TensorSpec
from onnx_seam.util.errors import SeamError, SetupError
from onnx_seam.util.notation import natural_key
from onnx_seam.util.paths import StrPath, resolve_beside, to_utf8
from onnx_seam.util.progress import with_progress
from onnx_seam.util.textfiles import read_text

logger = logging.getLogger(__name__)

SUBGRAPHS_FILE_NAME = "subgraphs_ios.txt"
_SUBGRAPH_LINE = re.compile(
    r"(?P<stem>(?P<device>[a-z]+?)subgraph\d+)\s*:\s*order\s*(?P<order>\d{1,9})\s*"
    r"--input-name(?P<inputs>.*?)--output-name(?P<outputs>.*)",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class PartSet:
    """The parts that were found in one place, with the manifest if there is one."""

    parts: list[Part]  # those that could be read, in run order
    unreadable: list[Finding]  # why each of the others could not
    manifest: manifest.Manifest | None = None
    has_listed_order: bool = True  # a file gave the order, which was not worked out from the names
    device_by_file: dict[str, str] = field(default_factory=dict)  # of the unreadable ones too
    folder: Path | None = None  # of the manifest


class _PartFile(NamedTuple):
    """A part that is still to be read."""

    file: str
    device: str
    where: ModelSource
    first_output: str = ""  # as listed; it is named if the part cannot be read


def find_parts(place: ModelSource, subgraphs: StrPath | None = None, source: Graph | None = None) -> PartSet:
    """Read the parts in a folder, or one model as a chain of one part.

    A folder's order comes from its manifest, or else from Samsung ONE's list, or else from the parts' wiring.
    """
    if isinstance(place, ModelProto):
        return _load([_PartFile("model.onnx", FALLBACK_DEVICE, place)])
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
        return _load([_PartFile(to_utf8(path.name), FALLBACK_DEVICE, path)])
    if subgraphs is None and (path / manifest.FILE_NAME).exists():
        return _load_by_manifest(path)
    if subgraphs is not None or (path / SUBGRAPHS_FILE_NAME).exists():
        return _load_by_subgraph_list(path, Path(subgraphs or path / SUBGRAPHS_FILE_NAME))
    return _load_unlisted(path, source)


def load_part(file: str, device: str, where: ModelSource) -> Part:
    model = load_model(where)
    part = Part(file, device, model.with_proto(model.proto, f"part {file}"))
    _ = part.graph  # indexing finds a broken graph
    return part


def _load_by_manifest(folder: Path) -> PartSet:
    record, anchor = manifest.read_manifest(folder), folder / manifest.FILE_NAME
    files = [
        _PartFile(
            part.file,
            part.device,
            resolve_beside(anchor, part.file),
            part.outputs[0].name if part.outputs else "",
        )
        for part in record.parts
    ]
    return replace(_load(files), manifest=record, folder=folder)


def _load_by_subgraph_list(folder: Path, listing: Path) -> PartSet:
    by_name = {path.name.lower(): path for path in _model_files(folder)}
    files = []
    for subgraph in read_subgraphs(listing):
        path = by_name.get(subgraph.file.lower(), folder / subgraph.file)
        files.append(_PartFile(path.name, subgraph.device, path, subgraph.outputs[0]))
    return _load(files)


def _load_unlisted(folder: Path, source: Graph | None) -> PartSet:
    """Take every model in the folder as a part, and order them by the tensors that they pass on."""
    files = [file for file in _model_files(folder) if not file.name.startswith(".")]
    compiled = {f"{file.stem}{manifest.COMPILED_SUFFIX}.onnx" for file in files}  # each is a part over again
    files = [file for file in files if file.name not in compiled]
    if source:
        # The source or a copy of it, lying among the parts, would stand in for any that is missing.
        files = [file for file in files if not source.model.is_stored_in(file)]
        files = [file for file in files if not filecmp.cmp(file, source.model.path, shallow=False)] or files
    if not files:
        raise SeamError(
            f"{folder} holds no parts", "Give the folder that `partition` wrote, or one with .onnx files."
        )
    found = _load([_PartFile(to_utf8(file.name), FALLBACK_DEVICE, file) for file in files])
    return replace(
        found, parts=in_run_order(found.parts, source.inputs if source else ()), has_listed_order=False
    )


def _model_files(folder: Path) -> list[Path]:
    """Return a folder's .onnx files, and then any by device, such as `NPU/NPUsubgraph0.onnx`."""
    files = [path for path in folder.iterdir() if path.suffix.lower() == ".onnx"]
    names = {file.name.lower() for file in files}
    return sorted(files, key=lambda file: natural_key(file.name)) + [
        file
        for file in sorted(folder.glob("*/*"))
        if re.fullmatch(rf"{re.escape(file.parent.name)}subgraph\d+\.onnx", file.name, re.IGNORECASE)
        and file.name.lower() not in names
    ]


def _load(files: list[_PartFile]) -> PartSet:
    """Read each part. One that cannot be read is a finding, and does not stop the rest."""
    parts, unreadable = [], []
    for file, device, where, tensor in with_progress(files, "Reading parts", len(files)):
        try:
            parts.append(load_part(file, device, where))
        except SetupError:
            raise
        except SeamError as error:
            kind = Problem.UNREADABLE_MAKER if tensor else Problem.UNREADABLE
            unreadable.append(Finding(file, tensor, kind(cause=error.cause, tensor=tensor)))
    logger.info("read %d of %d parts", len(parts), len(files))
    return PartSet(parts, unreadable, device_by_file={each.file: each.device for each in files})


def interface_of_chain(found: PartSet) -> Interface:
    """Return the chain's inputs and outputs, as its manifest gives them.

    Without one, the inputs are what no part makes, and the outputs what none reads.
    """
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


def specs_of(tensors: list[manifest.Tensor]) -> dict[str, TensorSpec]:
    """Turn a manifest's tensors into specs, by name."""
    specs = {tensor.name: TensorSpec.from_text(tensor.dtype) for tensor in tensors}
    shaped = (t for t in tensors if t.shape is not None and specs[t.name].inner is None)
    return specs | {
        tensor.name: specs[tensor.name]._replace(shape=tuple(tensor.shape or ())) for tensor in shaped
    }


def require_readable(found: PartSet) -> None:
    _raise_first(found.unreadable)


def require_complete(found: PartSet, inputs: Collection[str], outputs: Collection[str]) -> None:
    """Raise unless every part can be read, and every tensor that is needed is an input or is made."""
    _raise_first(found.unreadable or wiring_problems(found.parts, inputs, outputs))


def _raise_first(problems: list[Finding]) -> None:
    if problems:
        raise SeamError(f"{problems[0].part}: {problems[0].reason}", "Partition the model again.")


class Subgraph(NamedTuple):
    """One line of Samsung ONE's subgraphs_ios.txt."""

    file: str
    device: str
    inputs: list[str]
    outputs: list[str]
    where: str  # its file and line, for messages


def read_subgraphs(path: Path) -> list[Subgraph]:
    """Read a subgraphs_ios.txt, and return its subgraphs in run order.

    An `order` is a level, which independent subgraphs share.
    """
    by_level: dict[int, list[Subgraph]] = {}
    files = set()
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if not line.strip() or line.lstrip().startswith("#"):
            continue
        where, match = f"{path}, line {number}", _SUBGRAPH_LINE.fullmatch(line.strip())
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
