"""EPContext nodes: pieces of a model that a vendor's compiler has replaced by a binary of its own."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path

from onnx import ModelProto, NodeProto, helper

from partitioner.common.errors import SeamError
from partitioner.common.paths import beside
from partitioner.model import protos
from partitioner.model.storage.stored import Model, read_chunks
from partitioner.model.storage.wire import Extent

_CONTEXT = "ep_cache_context"  # the binary itself, or the name of its file


def context_nodes(proto: ModelProto) -> list[NodeProto]:
    if "com.microsoft" not in protos.opsets_of(proto):
        return []
    return list(filter(is_context, protos.all_nodes(proto)))


def is_context(node: NodeProto) -> bool:
    return bool(node.op_type == "EPContext" and node.domain == "com.microsoft")


def _is_main(node: NodeProto) -> bool:
    return bool(protos.attribute(node, "main_context", 1))


def embedded_bytes(node: NodeProto) -> int:
    return len(protos.attribute(node, _CONTEXT, b"")) if protos.attribute(node, "embed_mode", 1) else 0


def side_file(model: Model, node: NodeProto) -> Extent | None:
    """Locate the file that holds a node's binary, under the same rules as a file of weights."""
    if protos.attribute(node, "embed_mode", 1) or not (name := protos.attribute(node, _CONTEXT)):
        return None
    file = beside(model.path, name.decode(errors="replace"))
    if file.is_file():
        return Extent(file, 0, file.stat().st_size)
    if not _is_main(node):  # runtimes do not read its name
        return None
    raise SeamError(
        f"the compiled context of the node {protos.label(node)!r} is missing: "
        f"there is no file {name.decode(errors='replace')!r} beside the model",
        "Copy that file too, and keep its name. Give the model as a path, not as a ModelProto.",
    )


def with_side_files_renamed(model: Model, stem: str) -> tuple[Model, dict[str, Extent]]:
    """Return the model as it will be written, and the files that it then names.

    They are named after the model, so that a stranger's text never becomes a path that we write to.
    """
    if not context_nodes(model.proto):
        return model, {}
    proto, names = protos.copied(model.proto), dict[Extent, str]()
    for node in context_nodes(proto):
        if extent := side_file(model, node):
            name = f"{stem}.context{len(names) or ''}{_plain_suffix(extent.path)}"
            _set(node, _CONTEXT, names.setdefault(extent, name))
    return model.with_proto(proto), {name: extent for extent, name in names.items()}


def _plain_suffix(file: Path) -> str:
    """Some runtimes go by it, but a context must not pass for a part."""
    letters = file.suffix[1:]
    is_plain = letters.isascii() and letters.isalnum() and len(letters) <= 10 and letters.lower() != "onnx"
    return file.suffix if is_plain else ".bin"


class Contexts:
    """One binary can serve several nodes. Only the first, the main one, holds or names it."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._mains = list(filter(_is_main, context_nodes(model.proto)))
        self._found: dict[bytes, NodeProto | None] = {}

    def main_of(self, node: NodeProto) -> NodeProto | None:
        if _is_main(node):
            return node
        compiler, partition = (protos.attribute(node, key, b"") for key in ("source", "partition_name"))
        mains = [main for main in self._mains if protos.attribute(main, "source", b"") == compiler]
        if len(mains) < 2:
            return next(iter(mains), None)
        if partition not in self._found:
            self._found[partition] = next((main for main in mains if self._mentions(main, partition)), None)
        return self._found[partition]

    def _mentions(self, main: NodeProto, partition: bytes) -> bool:
        """A binary lists its pieces by name. Its format is the vendor's secret, so it is only searched."""
        wanted, tail = re.compile(re.escape(partition) + rb"(?![0-9_])"), b""
        for chunk in self._binary(main):
            text = tail + chunk
            if (found := wanted.search(text)) and found.end() < len(text):
                return True
            tail = text[-len(partition) :]
        return tail == partition

    def _binary(self, main: NodeProto) -> Iterator[bytes]:
        extent = side_file(self._model, main)
        return read_chunks(extent) if extent else iter([protos.attribute(main, _CONTEXT, b"")])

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
                _set(node, "main_context", 1)
                for name, default in (("embed_mode", 1), (_CONTEXT, b"")):
                    _set(node, name, protos.attribute(main, name, default))


def _set(node: NodeProto, name: str, value: int | str | bytes) -> None:
    item = next((item for item in node.attribute if item.name == name), None) or node.attribute.add()
    item.CopyFrom(helper.make_attribute(name, value))
