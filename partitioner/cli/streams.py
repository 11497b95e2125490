"""Standard streams that may be closed or full. Printing never raises, so it cannot pass for a fault."""

from __future__ import annotations

import contextlib
import errno
import os
import sys
from collections.abc import Iterator
from typing import Any, TextIO


class Stream:
    """Stands in for a standard stream, and keeps the first failure for the command to report."""

    def __init__(self, stream: TextIO | None, nowhere: TextIO) -> None:
        self.failure: OSError | None = None
        self._is_closed = stream is None or stream.closed
        self._stream = nowhere if stream is None or stream.closed else stream
        self._nowhere = nowhere
        if hasattr(self._stream, "reconfigure"):
            with self._watched():
                self._stream.reconfigure(errors="backslashreplace")

    def write(self, text: str) -> int:
        if self._is_closed and text:
            self.failure = OSError(errno.EBADF, "it is closed")
        with self._watched():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._watched():
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    @contextlib.contextmanager
    def _watched(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.failure = self.failure or error
            # Python flushes once more as it exits, and would replace our exit status if that failed.
            with contextlib.suppress(OSError):
                os.dup2(self._nowhere.fileno(), self._stream.fileno())


@contextlib.contextmanager
def safe_streams() -> Iterator[Stream]:
    """Replace both output streams, and yield the standard one."""
    _fill_closed_descriptors()
    with open(os.devnull, "w") as nowhere:
        streams: list[Any] = [Stream(stream, nowhere) for stream in (sys.stdout, sys.stderr)]
        with contextlib.redirect_stdout(streams[0]), contextlib.redirect_stderr(streams[1]):
            try:
                yield streams[0]
            finally:
                for stream in streams:
                    stream.flush()


def _fill_closed_descriptors() -> None:
    """Otherwise a file of ours would get the number, and native code would print into that file."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
