"""Check the files of the parts, and of the source, against the hashes in the manifest."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from onnx_seam.chain.loader import PartSet
from onnx_seam.chain.manifest import Manifest
from onnx_seam.chain.parts import Finding
from onnx_seam.graph.index import Graph
from onnx_seam.graph.storage.hashing import Crc32, Digest, FileHasher
from onnx_seam.graph.storage.model import Model
from onnx_seam.util.messages import Kind, Message, quoted


class HashWarning(Kind):
    """A file that is not the one which the manifest describes."""

    PARTS_EDITED = "changed since the manifest was written (its hash differs){unchanged}: {listed}"
    OTHER_SOURCE = (
        "the parts were cut from another file than this {source}: its hash differs from the manifest's"
    )


class _ListedFile(NamedTuple):
    """A part's model or data file, with the hash that the manifest has for it."""

    part: str  # one that reads it
    path: Path
    sha256: str | None
    checksum: str | None


def _listed_files(found: PartSet) -> list[_ListedFile]:
    """List each part's files. One that several parts share is there for each of them."""
    listed = {part.file: part for part in found.manifest.parts} if found.manifest else {}
    checksums, files = found.manifest.file_checksums if found.manifest else {}, []
    for part in found.parts:
        if record := listed.get(part.file):
            digests = {record.file: record.sha256} | {data.file: data.sha256 for data in record.data}
            paths = {record.file: part.model.path} | part.model.named_files
            files += [
                _ListedFile(part.file, path, digests.get(name), checksums.get(name))
                for name, path in paths.items()
            ]
    return files


def parts_hasher(found: PartSet) -> FileHasher:
    """Start hashing the files that a manifest lists."""
    files = _listed_files(found)
    recorded = {
        each.path: Digest(each.sha256, each.checksum) for each in files if each.sha256 and each.checksum
    }
    return FileHasher((each.path for each in files), recorded=recorded)


def as_written(found: PartSet, hashes: FileHasher) -> set[str]:
    """Name the parts that are, byte for byte, what their manifest says was written."""
    files = _listed_files(found)
    edited = {file.part for file in files if file.sha256 is None or file.sha256 != hashes.get(file.path)}
    return {file.part for file in files} - edited


def hash_warnings(
    source: Graph, found: PartSet, hashes: FileHasher, changes: list[Finding]
) -> Iterator[Message]:
    """Warn of parts, and of a source, whose hashes are not those in the manifest."""
    files = _listed_files(found)
    if edited := list(dict.fromkeys(f.part for f in files if f.sha256 not in (None, hashes.get(f.path)))):
        is_changed = any(change.part in edited for change in changes)
        unchanged = "" if is_changed else ", though not in any node or weight"
        yield HashWarning.PARTS_EDITED(unchanged=unchanged, listed=quoted(edited), parts=edited)
    if changes and found.manifest and _is_other_source(source.model, found.manifest):
        yield HashWarning.OTHER_SOURCE(source=source.model.name)


def _is_other_source(model: Model, manifest: Manifest) -> bool:
    source, crc32 = manifest.source, manifest.source_crc32
    if not (source.sha256 or crc32):
        return False
    recorded = crc32 or [source.sha256 or "", *(data.sha256 or "" for data in source.data)]
    with FileHasher(model.files, Crc32) if crc32 else FileHasher(model.files) as actual:
        return list(map(actual.get, model.files))[: len(recorded)] != recorded
