"""Both ends of a child process that runs native code for us, and that may crash or hang in it."""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import IO, BinaryIO

import onnx_seam
from onnx_seam.util.processes import end_with_parent


class Worker:
    """Runs `module`, which reads `requests` and writes `answers`. Its temporary files go in `folder`."""

    def __init__(
        self, module: str, folder: Path, *, log: IO[bytes] | None = None, cwd: Path | None = None
    ) -> None:
        home = [str(Path(onnx_seam.__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", module],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log or subprocess.DEVNULL,
            cwd=cwd,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(home), "TMPDIR": str(folder)},
        )
        assert self.process.stdin is not None and self.process.stdout is not None
        self.requests, self.answers = self.process.stdin, self.process.stdout
        self._expired = threading.Event()

    @property
    def has_expired(self) -> bool:
        return self._expired.is_set()

    def expire(self) -> None:
        """End it for taking too long. Another thread may call this, to wake the one that awaits an answer."""
        self._expired.set()
        self.process.kill()

    def stop(self) -> None:
        with contextlib.suppress(OSError), self.process:
            self.process.kill()


@contextlib.contextmanager
def answering() -> Iterator[BinaryIO]:
    """In the child, give the stream for its answers. What libraries print goes to the log instead."""
    end_with_parent()
    with os.fdopen(os.dup(1), "wb") as answers:
        os.dup2(2, 1)
        yield answers
