"""Run a command so that it always ends in one message and a true exit status, even with closed streams."""

from __future__ import annotations

import contextlib
import errno
import gc
import os
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TextIO

from onnx_seam.util.errors import PartCrashError, SeamError
from onnx_seam.util.messages import printable

PARTS_AT_FAULT = 1
CANNOT = 2
INTERRUPTED = 130
_BROKEN_PIPE = 141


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


def guarded(work: Callable[[], int], owns_process: bool, verbosity: int = 0) -> int:
    """Run a command. Whatever goes wrong, the user gets one message, and never status 1 by accident."""
    if verbosity:
        from onnx_seam.cli.terminal import logs_shown  # late, so that --help stays quick

        work = logs_shown(verbosity)(work)
    if owns_process:
        # A large graph is millions of small objects that stay alive, so collecting often only costs time.
        gc.set_threshold(100_000, 20, 100)
        sys.setswitchinterval(0.001)  # the threads that copy and hash need the interpreter often, and briefly
    if owns_process and sys.platform == "linux":  # elsewhere, fork is missing or unsafe
        from onnx_seam.cli.supervisor import run_supervised  # late, so that --help stays quick

        work = partial(run_supervised, work)
    with safe_streams() as output:
        status = _explained(work)
        output.flush()
        if owns_process:
            gc.freeze()  # or Python would go through them all once more as it ends
        if output.failure is None or status in (CANNOT, INTERRUPTED):
            return status
        if isinstance(output.failure, BrokenPipeError):  # the reader has seen enough, as `head` does
            return _BROKEN_PIPE
        _print_error(
            SeamError(
                f"cannot print to standard output: {output.failure.strerror}",
                f"Send it elsewhere, such as to {os.devnull}. Any files were written all the same.",
            )
        )
        return CANNOT


def _explained(work: Callable[[], int]) -> int:
    try:
        return work()
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return INTERRUPTED
    except PartCrashError as crash:
        _print_error(crash)
        return PARTS_AT_FAULT
    except Exception as error:
        if os.environ.get("ONNX_SEAM_DEBUG"):
            import traceback

            traceback.print_exc()
        if isinstance(error, MemoryError):
            error = SeamError("out of memory", "Use smaller sizes (--shape, --dim), or a larger machine.")
        elif not isinstance(error, SeamError):
            remedy = "If the input is sound, please report this. ONNX_SEAM_DEBUG=1 shows where it happened."
            error = SeamError(f"unexpected {type(error).__name__}: {error}", remedy)
        _print_error(error)
        return CANNOT


def _print_error(error: SeamError) -> None:
    print("error:", "\n".join(map(printable, str(error).split("\n"))), file=sys.stderr)
