"""Hash files. SHA-256 identifies a file to others; CRC-32, far quicker, shows that it is unchanged."""

from __future__ import annotations

import hashlib
import threading
import zlib
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, Protocol

from onnx_seam.graph.storage.model import view_chunks
from onnx_seam.graph.storage.wire import Extent


class Hash(Protocol):
    def update(self, data: bytes | memoryview, /) -> None: ...

    def hexdigest(self) -> str: ...


class Crc32:
    """zlib's CRC-32, with the methods of hashlib's hashes."""

    def __init__(self) -> None:
        self._value = 0

    def update(self, data: bytes | memoryview, /) -> None:
        self._value = zlib.crc32(data, self._value)

    def hexdigest(self) -> str:
        return f"{self._value:08x}"


class Digest(NamedTuple):
    """A file's SHA-256, with a checksum that confirms it without computing it again."""

    sha256: str
    checksum: str  # the CRC-32 of the file's bytes and then of `sha256`, so that neither can change alone


def digest_of(chunks: Iterable[bytes | memoryview]) -> Digest:
    sha256, checksum = hashlib.sha256(), Crc32()
    for chunk in chunks:
        sha256.update(chunk)
        checksum.update(chunk)
    checksum.update(sha256.hexdigest().encode())
    return Digest(sha256.hexdigest(), checksum.hexdigest())


class FileHasher:
    """Hashes files in a background thread, for as long as its `with` block lasts."""

    def __init__(
        self,
        files: Iterable[Path],
        algorithm: Callable[[], Hash] = hashlib.sha256,
        recorded: Mapping[Path, Digest] | None = None,
    ) -> None:
        """A file whose `recorded` checksum still holds is given its recorded SHA-256."""
        self.algorithm, self._recorded = algorithm, recorded or {}
        self._abandoned = threading.Event()
        self._pool = ThreadPoolExecutor(1)
        self._jobs = {path: self._pool.submit(self._hash, path) for path in dict.fromkeys(files)}

    def __enter__(self) -> FileHasher:
        return self

    def __exit__(self, *_: object) -> None:
        self._abandoned.set()
        self._pool.shutdown(cancel_futures=True)

    def get(self, path: Path) -> str | None:
        """Wait for a file's hash. Return None if it was not asked for."""
        return self._jobs[path].result() if path in self._jobs else None

    def _hash(self, path: Path) -> str:
        if recorded := self._recorded.get(path):
            checksum = self._read_into(Crc32(), path)
            checksum.update(recorded.sha256.encode(errors="replace"))
            if checksum.hexdigest() == recorded.checksum:
                return recorded.sha256
        return self._read_into(self.algorithm(), path).hexdigest()

    def _read_into(self, digest: Hash, path: Path) -> Hash:
        for chunk in view_chunks(Extent(path, 0, path.stat().st_size)):
            if self._abandoned.is_set():
                break
            digest.update(chunk)
        return digest
