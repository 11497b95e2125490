"""What both commands share: exit statuses, one message for any error, and surviving a native crash."""

from __future__ import annotations

import contextlib
import gc
import mmap
import os
import signal
import sys
from collections.abc import Callable
from typing import NoReturn

from partitioner.common import progress
from partitioner.common.errors import SeamError, printable

PARTS_AT_FAULT = 1
CANNOT = 2
INTERRUPTED = 130
_BROKEN_PIPE = 141
_ACTIVITY_BYTES = 1024
_CRASHES = ("SIGSEGV", "SIGABRT", "SIGBUS", "SIGFPE", "SIGILL", "SIGKILL")


def guarded(work: Callable[[], int], owns_process: bool) -> int:
    """Run a command. Whatever goes wrong, the user gets one message, and never status 1 by accident."""
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    if owns_process:
        # A large graph is millions of small objects that stay alive, so collecting often only costs time.
        gc.set_threshold(100_000)
    if owns_process and sys.platform == "linux":  # elsewhere, fork is missing or unsafe
        return _supervised(lambda: _explained(work))
    return _explained(work)


def _explained(work: Callable[[], int]) -> int:
    try:
        status = work()
        sys.stdout.flush()
        return status
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return INTERRUPTED
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _BROKEN_PIPE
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


def _supervised(work: Callable[[], int]) -> int:
    """Work in a child process, so that someone is left to name the part that crashed the runtime."""
    board = mmap.mmap(-1, _ACTIVITY_BYTES)
    child = os.fork()
    if not child:
        import ctypes

        def post(activity: progress.Activity) -> None:
            message = bytes([activity.tests_a_part]) + activity.words.encode(errors="replace")
            board[:] = message[:_ACTIVITY_BYTES].ljust(_ACTIVITY_BYTES, b"\0")

        set_parent_death_signal = 1
        ctypes.CDLL(None).prctl(set_parent_death_signal, signal.SIGKILL)
        progress.activity_listeners.append(post)
        signal.signal(signal.SIGINT, _interrupt_once)
        return work()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: _forward_interrupt(child))
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if status >= 0 or signal.Signals(-status).name not in _CRASHES:
        return status if status >= 0 else 128 - status
    activity = progress.Activity(board[1:].rstrip(b"\0").decode(errors="replace"), bool(board[0]))
    _print_error(_crash(signal.Signals(-status), activity))
    return PARTS_AT_FAULT if activity.tests_a_part else CANNOT


def _crash(ended_by: signal.Signals, activity: progress.Activity) -> SeamError:
    doing = activity.words or "working"
    if ended_by == signal.SIGKILL:
        return SeamError(
            f"the process was killed, most likely for lack of memory, while {doing}",
            "Use smaller sizes (--shape, --dim) or smaller parts.",
        )
    return SeamError(
        f"the process crashed ({ended_by.name}) while {doing}", "Try another backend or version."
    )


def _forward_interrupt(child: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.kill(child, signal.SIGINT)
    # Native code may not notice the first; a second one ends both processes at once.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)


def _interrupt_once(*_: object) -> NoReturn:
    """Ctrl-C arrives twice, from the terminal and from the parent. The second must not disturb clean-up."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    raise KeyboardInterrupt
