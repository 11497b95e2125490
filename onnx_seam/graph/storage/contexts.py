"""EPContext nodes: pieces of a model that a vendor's compiler has replaced by a binary of its own."""

from __future__ import annotations

import contextlib
import itertools
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path, PurePath

from onnx import ModelProto, NodeProto, helper

from onnx_seam.graph import protos
from onnx_seam.graph.storage.model import Model, in_chunks, read_chunks
from onnx_seam.graph.storage.wire import Extent
from onnx_seam.util.errors import SeamError
from onnx_seam.util.paths import resolve_beside

_CONTEXT = "ep_cache_context"  # the binary itself, or the name of its file
_CONTAINER = "ep_dlc_context"  # the name of a file in Qualcomm's DLC format, whatever embed_mode says
STORAGE_ATTRIBUTES = (
    _CONTEXT,
    _CONTAINER,
    "embed_mode",
    "main_context",
)  # they say where a binary is, not what
# OpenVINO's IR is two files of one stem. Its provider looks for them under the stem of the .onnx file.
_IR_GRAPH, _IR_WEIGHTS = ".xml", ".bin"


def context_nodes(proto: ModelProto) -> list[NodeProto]:
    """Return a model's EPContext nodes, in bodies and functions too."""
    if "com.microsoft" not in protos.opsets_of(proto):
        return []
    return list(filter(is_context, protos.all_nodes(proto)))


def is_context(node: NodeProto) -> bool:
    return bool(node.op_type == "EPContext" and node.domain == "com.microsoft")


def _is_main(node: NodeProto) -> bool:
    """Tell whether an EPContext node holds or names a binary, and does not rely on another node's."""
    return bool(protos.attribute(node, "main_context", 1))


def embedded_bytes(node: NodeProto) -> int:
    """Return the size of the binary that an EPContext node holds in itself, or 0."""
    return len(protos.attribute(node, _CONTEXT, b"")) if protos.attribute(node, "embed_mode", 1) else 0


def _file_names(node: NodeProto) -> dict[str, str]:
    """Return the names of an EPContext node's files, by the attribute that has each."""
    keys = (_CONTAINER,) if protos.attribute(node, "embed_mode", 1) else (_CONTEXT, _CONTAINER)
    names = {key: protos.attribute(node, key, b"").decode(errors="replace") for key in keys}
    return {key: name for key, name in names.items() if name}


def _with_companions(name: str) -> list[str]:
    """Return a file's name, and those of the files that a provider opens with it and that nothing names."""
    is_ir = name.lower().endswith(_IR_GRAPH)
    return [name, name[: -len(_IR_GRAPH)] + _IR_WEIGHTS] if is_ir else [name]


def side_files(proto: ModelProto, path: Path) -> dict[str, Path]:
    """Return the files of compiled contexts that lie beside a model, by name.

    One that is missing is an error only where it is needed.
    """
    found = {}
    named = (name for node in context_nodes(proto) for name in _file_names(node).values())
    for name in itertools.chain.from_iterable(map(_with_companions, named)):
        with contextlib.suppress(SeamError):
            if (file := resolve_beside(path, name)).is_file():
                found[name] = file
    return found


def _locate_files(model: Model, node: NodeProto) -> dict[str, list[Extent]]:
    """Locate each file that a node names, and then its companions, under the rules for files of weights."""
    _require_own_file_name(node)
    found = {}
    for key, name in _file_names(node).items():
        files = [
            model.side_files.get(each) or resolve_beside(model.path, each) for each in _with_companions(name)
        ]
        if files[0].is_file():
            found[key] = [Extent(file, 0, file.stat().st_size) for file in files if file.is_file()]
        elif _is_main(node):  # the others can do without
            raise SeamError(
                f"the compiled context of the node {protos.label(node)!r} is missing: "
                f"there is no file {name!r} beside the model",
                "Copy that file too, and keep its name. Give the model as a path, not as a ModelProto.",
            )
    return found


def _require_own_file_name(node: NodeProto) -> None:
    """Raise if a function's caller supplies the file's name, as that file would be left behind."""
    supplied = {item.name for item in node.attribute if item.ref_attr_name}
    is_embedded = protos.attribute(node, "embed_mode", 1)
    if supplied & {"embed_mode", _CONTAINER} or (_CONTEXT in supplied and not is_embedded):
        raise SeamError(
            f"the node {protos.label(node)!r} takes its compiled context from a function's attributes",
            "Inline the function first, with onnx.inliner.inline_local_functions.",
        )


class SideFileNamer:
    """Names context binaries after `stem`, so that a stranger's text never becomes a path that is written.

    `deduplicate` gives the one copy that stands for all equal ones.
    """

    def __init__(self, stem: str, deduplicate: Callable[[Extent], Extent] = lambda extent: extent) -> None:
        self._stem, self._deduplicate = stem, deduplicate
        self._names: dict[tuple[str, tuple[Extent, ...]], str] = {}

    def renamed(self, model: Model, file: str | None = None) -> tuple[Model, dict[str, Extent]]:
        """Return the model as it will be written, to `file` if that is known, and the files that it needs."""
        if not context_nodes(model.proto):
            return model, {}
        proto, files = protos.copied(model.proto), dict[str, Extent]()
        for node in context_nodes(proto):
            for key, found in _locate_files(model, node).items():
                extents, suffix = tuple(map(self._deduplicate, found)), _safe_suffix(_file_names(node)[key])
                name = _ir_name(file, extents, files) if file and suffix == _IR_GRAPH else None
                fresh = f"{self._stem}.context{len(self._names) or ''}{suffix}"
                name = name or self._names.setdefault((suffix, extents), fresh)
                files.update(zip(_with_companions(name), extents, strict=False))
                _set_attribute(node, key, name)
        paths = {name: extent.path for name, extent in files.items()}
        return replace(model, proto=proto, side_files=paths), files


def _ir_name(model_file: str, extents: tuple[Extent, ...], files: dict[str, Extent]) -> str | None:
    """Return the name under which OpenVINO looks for a model's IR, unless another file has taken it."""
    names = _with_companions(PurePath(model_file).stem + _IR_GRAPH)
    holders = tuple(files[name] for name in names if name in files)
    return names[0] if model_file not in names and holders in ((), extents) else None


def _safe_suffix(name: str) -> str:
    """Return the suffix to keep for a binary. Some runtimes go by it, but it must not pass for a part."""
    letters = PurePath(name).suffix[1:].lower()
    is_safe = letters.isascii() and letters.isalnum() and len(letters) <= 10 and letters != "onnx"
    return f".{letters}" if is_safe else ".bin"


class ContextIndex:
    """Finds the binary of each EPContext node of a model.

    One binary can serve several nodes. Only the first, the main one, holds or names it.
    """

    def __init__(self, model: Model) -> None:
        self._model = model
        self._mains = list(filter(_is_main, context_nodes(model.proto)))
        self._main_by_partition: dict[bytes, NodeProto | None] = {}

    def main_of(self, node: NodeProto) -> NodeProto | None:
        """Return the node that holds or names this node's binary, or None if there is none."""
        if _is_main(node):
            return node
        compiler, partition = (protos.attribute(node, key, b"") for key in ("source", "partition_name"))
        mains = [main for main in self._mains if protos.attribute(main, "source", b"") == compiler]
        if len(mains) < 2:
            return next(iter(mains), None)
        if partition not in self._main_by_partition:
            self._main_by_partition[partition] = next(
                (main for main in mains if self._lists_partition(main, partition)), None
            )
        return self._main_by_partition[partition]

    def _lists_partition(self, main: NodeProto, partition: bytes) -> bool:
        """Tell whether a binary names a partition. Its format is not public, so it is only searched."""
        wanted, tail = re.compile(re.escape(partition) + rb"(?![0-9_])"), b""
        for chunk in self.binary(main):
            text = tail + chunk
            if (found := wanted.search(text)) and found.end() < len(text):
                return True
            tail = text[-len(partition) :]
        return tail == partition

    def binary(self, main: NodeProto) -> Iterator[bytes]:
        """Yield all that a main node holds or names, in the same chunks whether embedded or in a file."""
        embedded = [in_chunks(protos.attribute(main, _CONTEXT))] if embedded_bytes(main) else []
        return itertools.chain(*embedded, *map(read_chunks, self._files(main)))

    def binary_bytes(self, main: NodeProto) -> int:
        return embedded_bytes(main) + sum(extent.length for extent in self._files(main))

    def _files(self, main: NodeProto) -> list[Extent]:
        return [extent for extents in _locate_files(self._model, main).values() for extent in extents]

    def complete(self, part: ModelProto) -> None:
        """Where a main node has gone to another part, make the first node that relied on it the main one."""
        nodes = context_nodes(part) if self._mains else []
        held = {tuple(node.output) for node in nodes if _is_main(node)}
        for node in nodes:
            if not _is_main(node) and (main := self.main_of(node)) and tuple(main.output) not in held:
                held.add(tuple(main.output))
                _set_attribute(node, "main_context", 1)
                for name, default in (("embed_mode", 1), (_CONTEXT, b"")):
                    _set_attribute(node, name, protos.attribute(main, name, default))
                if container := protos.attribute(main, _CONTAINER):
                    _set_attribute(node, _CONTAINER, container)


def share_binaries(proto: ModelProto) -> None:
    """Undo `ContextIndex.complete`: of the main nodes for one binary's pieces, only the first stays one.

    Only Qualcomm's provider is known to find a piece in another node's binary. OpenVINO's reads every node.
    """
    first_partition: dict[tuple[bytes, bytes], bytes] = {}
    for node in filter(_is_main, context_nodes(proto)):
        compiler, binary, partition = (
            protos.attribute(node, key, b"") for key in ("source", _CONTEXT, "partition_name")
        )
        is_shareable = binary and compiler.lower().startswith(b"qnn")
        if is_shareable and first_partition.setdefault((compiler, binary), partition) != partition:
            _set_attribute(node, "main_context", 0)
            _set_attribute(node, _CONTEXT, b"")


def _set_attribute(node: NodeProto, name: str, value: int | str | bytes) -> None:
    item = next((item for item in node.attribute if item.name == name), None) or node.attribute.add()
    item.CopyFrom(helper.make_attribute(name, value))
