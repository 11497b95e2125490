"""Check the files of the parts, and of the source, against the hashes in the manifest."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from onnx_seam.chain.loader import PartSet
from onnx_seam.chain.parts import Finding
from onnx_seam.graph.index import Graph
from onnx_seam.graph.storage.model import FileHasher
from onnx_seam.util.messages import Kind, Message, quoted


class HashWarning(Kind):
    """A file that is not the one which the manifest describes."""

    PARTS_EDITED = "changed since the manifest was written (its hash differs){unchanged}: {listed}"
    OTHER_SOURCE = (
        "the parts were cut from another file than this {source}: its hash differs from the manifest's"
    )


class ListedFile(NamedTuple):
    """A part's model or data file, with the hash that the manifest has for it."""

    part: str  # one that reads it
    path: Path
    sha256: str | None


def files_with_hashes(found: PartSet) -> list[ListedFile]:
    """List each part's files. One that several parts share is there for each of them."""
    listed = {part.file: part for part in found.manifest.parts} if found.manifest else {}
    files = []
    for part in found.parts:
        if record := listed.get(part.file):
            digests = {data.file: data.sha256 for data in record.data}
            files.append(ListedFile(part.file, part.model.path, record.sha256))
            files += [
                ListedFile(part.file, path, digests.get(name))
                for name, path in part.model.named_files.items()
            ]
    return files


def as_written(found: PartSet, hashes: FileHasher) -> set[str]:
    """Name the parts that are, byte for byte, what their manifest says was written."""
    files = files_with_hashes(found)
    edited = {file.part for file in files if file.sha256 is None or file.sha256 != hashes.get(file.path)}
    return {file.part for file in files} - edited


def hash_warnings(
    source: Graph, found: PartSet, hashes: FileHasher, changes: list[Finding]
) -> Iterator[Message]:
    """Warn of parts, and of a source, whose hashes are not those in the manifest."""
    files = files_with_hashes(found)
    if edited := list(dict.fromkeys(f.part for f in files if f.sha256 not in (None, hashes.get(f.path)))):
        is_changed = any(change.part in edited for change in changes)
        unchanged = "" if is_changed else ", though not in any node or weight"
        yield HashWarning.PARTS_EDITED(unchanged=unchanged, listed=quoted(edited), parts=edited)
    if changes and found.manifest and found.manifest.source.sha256:
        record, model = found.manifest.source, source.model
        with FileHasher(model.files) as actual:
            recorded = [record.sha256, *(data.sha256 for data in record.data)]
            if list(map(actual.get, model.files))[: len(recorded)] != recorded:
                yield HashWarning.OTHER_SOURCE(source=model.name)
