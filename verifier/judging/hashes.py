"""Hold the files to the hashes in their manifest."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from partitioner.common.errors import quoted
from partitioner.model.graph import Graph
from partitioner.model.storage.hashing import Hashes
from partitioner.parts.findings import Finding
from partitioner.parts.loading import PartSet


class ListedFile(NamedTuple):
    part: str  # one that reads it
    path: Path
    sha256: str | None  # as the manifest gives it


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


def as_written(found: PartSet, hashes: Hashes) -> set[str]:
    """Name the parts that are, byte for byte, what their manifest says was written."""
    files = files_with_hashes(found)
    edited = {file.part for file in files if file.sha256 is None or file.sha256 != hashes.get(file.path)}
    return {file.part for file in files} - edited


def hash_warnings(source: Graph, found: PartSet, hashes: Hashes, changes: list[Finding]) -> Iterator[str]:
    edited = {
        file.part: None
        for file in files_with_hashes(found)
        if file.sha256 not in (None, hashes.get(file.path))
    }
    if edited:
        same = (
            ""
            if {change.part for change in changes} & edited.keys()
            else ", though not in any node or weight"
        )
        yield f"changed since the manifest was written (its hash differs){same}: {quoted(edited)}"
    if changes and found.manifest and found.manifest.source.sha256:
        record, model = found.manifest.source, source.model
        with Hashes(model.files) as actual:
            recorded = [record.sha256, *(data.sha256 for data in record.data)]
            if list(map(actual.get, model.files))[: len(recorded)] != recorded:
                yield (
                    f"the parts were cut from another file than this {model.name}: "
                    "its hash differs from the manifest's"
                )
