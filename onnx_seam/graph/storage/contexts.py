"""EPContext nodes: pieces of a model that a vendor's compiler has replaced by a binary of its own."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from onnx import ModelProto, NodeProto, helper

from onnx_seam.graph import protos
from onnx_seam.graph.storage.model import Model, in_chunks, read_chunks
from onnx_seam.graph.storage.wire import Extent
from onnx_seam.util.errors import SeamError
from onnx_seam.util.paths import resolve_beside

_CONTEXT = "ep_cache_context"  # the binary itself, or the name of its file
STORAGE_ATTRIBUTES = (_CONTEXT, "embed_mode", "main_context")  # they say where a binary is, not what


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


def _file_name(node: NodeProto) -> str:
    """Return the name of an EPContext node's file, or nothing if its binary is embedded."""
    is_embedded = protos.attribute(node, "embed_mode", 1)
    return "" if is_embedded else str(protos.attribute(node, _CONTEXT, b"").decode(errors="replace"))


def side_files(proto: ModelProto, path: Path) -> dict[str, Path]:
    """Return the context binaries that lie beside a model, by name.

    One that is missing is an error only where it is needed.
    """
    found = {}
    for name in filter(None, map(_file_name, context_nodes(proto))):
        with contextlib.suppress(SeamError):
            if (file := resolve_beside(path, name)).is_file():
                found[name] = file
    return found


def side_file(model: Model, node: NodeProto) -> Extent | None:
    """Locate the file that holds a node's binary, under the same rules as a file of weights."""
    _require_own_file_name(node)
    if not (name := _file_name(node)):
        return None
    file = model.side_files.get(name) or resolve_beside(model.path, name)
    if file.is_file():
        return Extent(file, 0, file.stat().st_size)
    if not _is_main(node):  # runtimes do not read its name
        return None
    raise SeamError(
        f"the compiled context of the node {protos.label(node)!r} is missing: "
        f"there is no file {name!r} beside the model",
        "Copy that file too, and keep its name. Give the model as a path, not as a ModelProto.",
    )


def _require_own_file_name(node: NodeProto) -> None:
    """Raise if a function's caller supplies the file's name, as that file would be left behind."""
    supplied = {item.name for item in node.attribute if item.ref_attr_name}
    if "embed_mode" in supplied or (_CONTEXT in supplied and not protos.attribute(node, "embed_mode", 1)):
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
        self._names: dict[Extent, str] = {}

    def renamed(self, model: Model) -> tuple[Model, dict[str, Extent]]:
        """Return the model as it will be written, and the files that it then names."""
        if not context_nodes(model.proto):
            return model, {}
        proto, files = protos.copied(model.proto), dict[str, Extent]()
        for node in context_nodes(proto):
            if found := side_file(model, node):
                extent = self._deduplicate(found)
                fresh = f"{self._stem}.context{len(self._names) or ''}{_safe_suffix(extent.path)}"
                name = self._names.setdefault(extent, fresh)
                files[name] = extent
                _set_attribute(node, _CONTEXT, name)
        paths = {name: extent.path for name, extent in files.items()}
        return replace(model, proto=proto, side_files=paths), files


def _safe_suffix(file: Path) -> str:
    """Return the suffix to keep for a binary. Some runtimes go by it, but it must not pass for a part."""
    letters = file.suffix[1:]
    is_safe = letters.isascii() and letters.isalnum() and len(letters) <= 10 and letters.lower() != "onnx"
    return file.suffix if is_safe else ".bin"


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
        """Yield a main node's binary, in the same chunks whether it is embedded or in a file."""
        if extent := side_file(self._model, main):
            return read_chunks(extent)
        return in_chunks(protos.attribute(main, _CONTEXT, b""))

    def binary_bytes(self, main: NodeProto) -> int:
        extent = side_file(self._model, main)
        return extent.length if extent else embedded_bytes(main)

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


def share_binaries(proto: ModelProto) -> None:
    """Undo `ContextIndex.complete`: of the main nodes for one binary's pieces, only the first stays one."""
    first_partition: dict[tuple[bytes, bytes], bytes] = {}
    for node in filter(_is_main, context_nodes(proto)):
        compiler, binary, partition = (
            protos.attribute(node, key, b"") for key in ("source", _CONTEXT, "partition_name")
        )
        if first_partition.setdefault((compiler, binary), partition) != partition:
            _set_attribute(node, "main_context", 0)
            _set_attribute(node, _CONTEXT, b"")


def _set_attribute(node: NodeProto, name: str, value: int | str | bytes) -> None:
    item = next((item for item in node.attribute if item.name == name), None) or node.attribute.add()
    item.CopyFrom(helper.make_attribute(name, value))
