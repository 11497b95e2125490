"""Work in a child process, so that someone is left to explain a crash and to clear up after it."""

from __future__ import annotations

import contextlib
import mmap
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from typing import NoReturn

from onnx_seam.util import progress
from onnx_seam.util.errors import PartCrashError, SeamError
from onnx_seam.util.processes import end_with_parent
from onnx_seam.util.temporary import remove_abandoned

_ACTIVITY_BYTES = 1024
_INTERRUPTS = (signal.SIGINT, signal.SIGTERM)
_CRASHES = ("SIGSEGV", "SIGABRT", "SIGBUS", "SIGFPE", "SIGILL", "SIGKILL")
_SWEEP_PAUSES = (0.05, 0.25, 1)  # a large process takes a while to die
_SWEEP = f"import sys; sys.path.insert(0, sys.argv[1]); from {__name__} import sweep; sweep()"
_HOME = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))  # of the package


def _crash_error(ended_by: signal.Signals, activity: progress.Activity) -> SeamError:
    doing = activity.words or "working"
    if ended_by == signal.SIGKILL:
        cause = f"the process was killed, most likely for lack of memory, while {doing}"
        remedy = "Use smaller sizes (--shape, --dim) or smaller parts."
    else:
        cause = f"the process crashed ({ended_by.name}) while {doing}"
        remedy = "Try another backend or version."
    return (PartCrashError if activity.tests_a_part else SeamError)(cause, remedy)


def supervised(work: Callable[[], int]) -> int:
    """This returns in both processes, with the status for each. In the parent a crash raises SeamError."""
    board = mmap.mmap(-1, _ACTIVITY_BYTES)
    parent = os.getpid()
    # Interrupts wait until each process has its own handler.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _INTERRUPTS)
    child = os.fork()
    if not child:

        def post(activity: progress.Activity) -> None:
            message = bytes([activity.tests_a_part]) + activity.words.encode(errors="replace")
            board[:] = message[:_ACTIVITY_BYTES].ljust(_ACTIVITY_BYTES, b"\0")

        # Ctrl-C arrives twice, from the terminal and from the parent. The second must not disturb clean-up.
        _on_interrupt(first=_raise_interrupt, later=lambda _: None)
        end_with_parent()
        if os.getppid() != parent:  # it has ended already
            os._exit(1)
        progress.activity_listeners.append(post)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        return work()
    # Native code may not notice the first; a second one ends both processes at once.
    _on_interrupt(first=lambda _: _forward_interrupt(child), later=_die_of)
    with _swept_if_killed():
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if status:
        remove_abandoned()
    if status >= 0 or signal.Signals(-status).name not in _CRASHES:
        return status if status >= 0 else 128 - status
    activity = progress.Activity(board[1:].rstrip(b"\0").decode(errors="replace"), bool(board[0]))
    raise _crash_error(signal.Signals(-status), activity)


@contextlib.contextmanager
def _swept_if_killed() -> Iterator[None]:
    """Keep a small process waiting, which deletes the temporary files if this one is killed too.

    It keeps the interrupts blocked, as they are when it starts.
    """
    reader, writer = os.pipe()
    sweeper = os.fork()
    if not sweeper:
        try:
            os.setsid()  # a kill is often aimed at the whole process group
            os.close(writer)
            os.dup2(reader, 0)
            os.set_inheritable(0, True)
            os.closerange(1, 3)
            with contextlib.suppress(OSError):  # a shell waits in far less memory than Python
                os.execv(
                    "/bin/sh",
                    ["sh", "-c", 'read _; exec "$@"', "sh", sys.executable, "-I", "-c", _SWEEP, _HOME],
                )
            os.read(0, 1)
            sweep()
        finally:
            os._exit(0)
    yield
    os.kill(sweeper, signal.SIGKILL)
    os.waitpid(sweeper, 0)
    os.close(reader)
    os.close(writer)


def sweep() -> None:
    for pause in _SWEEP_PAUSES:
        time.sleep(pause)
        remove_abandoned()


def _on_interrupt(first: Callable[[int], None], later: Callable[[int], None]) -> None:
    """One handler stays in place, as Python prints an error for a pending signal whose handler has gone."""
    responses = iter([first])
    for number in _INTERRUPTS:
        signal.signal(number, lambda arrived, _: next(responses, later)(arrived))


def _raise_interrupt(_: int) -> NoReturn:
    raise KeyboardInterrupt


def _forward_interrupt(child: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.kill(child, signal.SIGINT)


def _die_of(number: int) -> None:
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
