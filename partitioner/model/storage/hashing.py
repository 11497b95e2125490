"""Hash files on another thread, while other work goes on."""

from __future__ import annotations

import hashlib
import threading
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from partitioner.model.storage.stored import view_chunks
from partitioner.model.storage.wire import Extent


class Hashes:
    def __init__(self, files: Iterable[Path]) -> None:
        self._abandoned = threading.Event()
        self._pool = ThreadPoolExecutor(1)
        self._jobs = {path: self._pool.submit(self._hash, path) for path in dict.fromkeys(files)}

    def __enter__(self) -> Hashes:
        return self

    def __exit__(self, *_: object) -> None:
        self._abandoned.set()
        self._pool.shutdown(cancel_futures=True)

    def get(self, path: Path) -> str | None:
        """Wait for a file's SHA-256. Return None if it was not asked for."""
        return self._jobs[path].result() if path in self._jobs else None

    def _hash(self, path: Path) -> str:
        digest = hashlib.sha256()
        for chunk in view_chunks(Extent(path, 0, path.stat().st_size)):
            if self._abandoned.is_set():
                break
            digest.update(chunk)
        return digest.hexdigest()
