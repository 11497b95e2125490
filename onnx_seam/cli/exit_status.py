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
ERROR = 2  # the command could not do its work, which is no verdict
INCONCLUSIVE = 3
INTERRUPTED = 130
_BROKEN_PIPE = 141


def run_command(work: Callable[[], int], *, owns_process: bool, verbosity: int = 0) -> int:
    """Do a command's work, and return its exit status.

    Whatever goes wrong, the user gets one message, and never status 1 by accident. `owns_process` says that
    the process is there for this command alone, so that it may fork and tune the interpreter.
    """
    if verbosity:
        from onnx_seam.cli.terminal import show_logs  # late, so that --help stays quick

        work = show_logs(verbosity)(work)
    if owns_process:
        # A large graph is millions of small objects that stay alive, so collecting often only costs time.
        gc.set_threshold(100_000, 20, 100)
        sys.setswitchinterval(0.001)  # the threads that copy and hash need the interpreter often, and briefly
    if not (owns_process and sys.platform == "linux"):  # elsewhere, fork is missing or unsafe
        return _status_with_output(work, owns_process)
    from onnx_seam.cli.supervisor import record_status, run_supervised  # late, so that --help stays quick

    status = _status_with_output(partial(run_supervised, work), owns_process)
    record_status(status)
    return status


def _status_with_output(work: Callable[[], int], owns_process: bool) -> int:
    """Return the work's status, unless what it printed could not be written."""
    with _fail_safe_streams() as output:
        status = _status_of(work)
        output.flush()
        if owns_process:
            gc.freeze()  # or Python would go through them all once more as it ends
            with contextlib.suppress(OSError):
                os.dup2(2, 1)  # and a library may print then
        if output.failure is None or status in (ERROR, INTERRUPTED):
            return status
        if isinstance(output.failure, BrokenPipeError):  # the reader has seen enough, as `head` does
            return _BROKEN_PIPE
        _print_error(
            SeamError(
                f"cannot print to standard output: {output.failure.strerror}",
                f"Send it elsewhere, such as to {os.devnull}. Any files were written all the same.",
            )
        )
        return ERROR


def _status_of(work: Callable[[], int]) -> int:
    """Return the work's own status, or print what stopped it and return the status for that."""
    try:
        return work()
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return INTERRUPTED
    except PartCrashError as crash:
        _print_error(crash)
        return PARTS_AT_FAULT
    except SystemExit as error:  # a library's, whose status is no verdict
        _print_error(SeamError(f"a library called sys.exit({error.code!r}) before the work was done"))
        return ERROR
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
        return ERROR


def _print_error(error: SeamError) -> None:
    print("error:", "\n".join(map(printable, str(error).split("\n"))), file=sys.stderr)


@contextlib.contextmanager
def _fail_safe_streams() -> Iterator[_FailSafeStream]:
    """Replace standard output and standard error with streams that never raise, and yield the former."""
    _fill_closed_descriptors()
    with open(os.devnull, "w") as null_device:
        streams: list[Any] = [_FailSafeStream(stream, null_device) for stream in (sys.stdout, sys.stderr)]
        with contextlib.redirect_stdout(streams[0]), contextlib.redirect_stderr(streams[1]):
            try:
                yield streams[0]
            finally:
                for stream in streams:
                    stream.flush()


def _fill_closed_descriptors() -> None:
    """Open the null device on whichever of descriptors 0 to 2 is closed.

    Otherwise a file of ours would get the number, and native code would print into that file.
    """
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


class _FailSafeStream:
    """Stands in for a standard stream, and keeps the first failure for the command to report."""

    def __init__(self, stream: TextIO | None, null_device: TextIO) -> None:
        self.failure: OSError | None = None
        self._is_closed = stream is None or stream.closed
        self._stream = null_device if stream is None or stream.closed else stream
        self._null_device = null_device
        if hasattr(self._stream, "reconfigure"):
            with self._record_failure():
                self._stream.reconfigure(errors="backslashreplace")

    def write(self, text: str) -> int:
        if self._is_closed and text:
            self.failure = OSError(errno.EBADF, "it is closed")
        with self._record_failure():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._record_failure():
            self._stream.flush()

    def close(self) -> None:
        """Leave the stream open, as it is the command's, whichever library asks."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    @contextlib.contextmanager
    def _record_failure(self) -> Iterator[None]:
        """Keep an OSError from the block, and send the stream's later output to the null device."""
        try:
            yield
        except OSError as error:
            self.failure = self.failure or error
            # Python flushes once more as it exits, and would replace our exit status if that failed.
            with contextlib.suppress(OSError):
                os.dup2(self._null_device.fileno(), self._stream.fileno())
                self._stream.flush()
