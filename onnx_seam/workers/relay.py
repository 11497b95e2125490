"""What runs first in another Python: it keeps the files that it is sent, and passes calls on to a worker.

It runs no vendor's code itself. So it outlives a crash, can end a hang, and notices when its caller is gone.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import sys
import threading
import time
from pathlib import Path
from typing import IO, Any

from onnx_seam.workers import wire
from onnx_seam.workers.worker import Worker, answer, claimed_streams

READY = b"onnx-seam is ready\n"
HEARTBEAT_SECONDS = 0.5  # between the signs of life that it sends during a call
IDLE_SECONDS = 600  # after which it ends, since a cable that is pulled closes no connection


class Relay:
    """The methods that the caller may call. Paths are within `folder`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.worker: Worker | None = None

    def start(self, _search_path: list[str], host: str, arguments: list[Any]) -> None:
        self.worker = Worker(host, host, start_seconds=arguments[0], scratch=self)

    def forward(self, method: str, arguments: list[Any], seconds: float) -> Any:
        assert self.worker is not None
        return self.worker.call(method, *arguments, seconds=seconds)

    def make_folder(self, name: str) -> str:
        """Return the path of a new and empty folder."""
        shutil.rmtree(self.folder / name, ignore_errors=True)
        (self.folder / name).mkdir()
        return str(self.folder / name)

    def remove_folder(self, name: str) -> None:
        shutil.rmtree(self.folder / name, ignore_errors=True)

    def append(self, name: str, data: bytes) -> None:
        with (self.folder / name).open("ab") as file:
            file.write(data)

    def read(self, name: str, offset: int, size: int) -> bytes:
        with (self.folder / name).open("rb") as file:
            file.seek(offset)
            return file.read(size)


class _Replies:
    """Sends replies, and signs of life while one is awaited. It ends the process once nobody listens."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream, self._lock = stream, threading.Lock()
        self._idle_since: float | None = time.monotonic()
        threading.Thread(target=self._watch, daemon=True).start()

    def mark_busy(self) -> None:
        self._idle_since = None

    def send(self, reply: object) -> None:
        with self._lock:
            self._idle_since = time.monotonic()
            wire.send(self._stream, reply)

    def _watch(self) -> None:
        with contextlib.suppress(OSError, ValueError):
            while (since := self._idle_since) is None or time.monotonic() - since < IDLE_SECONDS:
                time.sleep(HEARTBEAT_SECONDS)
                if self._lock.acquire(blocking=False):
                    try:
                        if self._idle_since is None:
                            wire.send(self._stream, None)
                    finally:
                        self._lock.release()
        os.kill(os.getpid(), signal.SIGTERM)


def serve(folder: str) -> None:
    """Reply to each request until the connection ends. The caller of this function deletes the folder."""
    endings = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]

    def on_ending(handler: Any) -> None:
        for number in endings:
            signal.signal(number, handler)

    relay = Relay(Path(folder))
    on_ending(lambda *_: sys.exit(1))
    try:
        with contextlib.suppress(EOFError, OSError), claimed_streams() as (requests, stream):
            stream.write(READY)
            stream.flush()
            replies = _Replies(stream)
            while True:
                method, arguments = wire.receive(requests)
                replies.mark_busy()
                replies.send(answer(getattr(relay, method), *arguments))
    finally:
        on_ending(signal.SIG_IGN)  # nothing may disturb the clearing up
        if relay.worker:
            relay.worker.stop()
