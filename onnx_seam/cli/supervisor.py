"""Work in a child process, so that someone is left to explain a crash and to clear up after it."""

from __future__ import annotations

import contextlib
import mmap
import os
import signal
from collections.abc import Callable
from typing import NoReturn

from onnx_seam.util import progress
from onnx_seam.util.errors import PartCrashError, SeamError
from onnx_seam.util.processes import end_with_parent
from onnx_seam.util.temporary import remove_abandoned

_ACTIVITY_BYTES = 1024
_INTERRUPTS = (signal.SIGINT, signal.SIGTERM)
_CRASHES = ("SIGSEGV", "SIGABRT", "SIGBUS", "SIGFPE", "SIGILL", "SIGKILL")


def run_supervised(work: Callable[[], int]) -> int:
    """Fork, do the work in the child, and wait for it in the parent.

    This returns in both processes, with the exit status for each. If the child crashes, the parent raises a
    SeamError that says what it was doing.
    """
    shared = _SharedActivity()
    parent = os.getpid()
    # Interrupts wait until each process has its own handler.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _INTERRUPTS)
    child = os.fork()
    if not child:
        # Ctrl-C arrives twice, from the terminal and from the parent. The second must not disturb clean-up.
        _on_interrupt(first=_raise_interrupt, later=lambda _: None)
        end_with_parent()
        if os.getppid() != parent:  # it has ended already
            os._exit(1)
        progress.activity_listeners.append(shared.write)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        return work()
    # Native code may not notice the first; a second one ends both processes at once.
    _on_interrupt(first=lambda _: _forward_interrupt(child), later=_end_by_signal)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if status:
        remove_abandoned()
    if status < 0 and signal.Signals(-status).name in _CRASHES:
        raise _crash_error(signal.Signals(-status), shared.read())
    return status if status >= 0 else 128 - status


class _SharedActivity:
    """The child's current activity, in memory that the parent can still read after a crash."""

    def __init__(self) -> None:
        self._memory = mmap.mmap(-1, _ACTIVITY_BYTES)

    def write(self, activity: progress.Activity) -> None:
        data = bytes([activity.tests_a_part]) + activity.description.encode(errors="replace")
        self._memory[:] = data[:_ACTIVITY_BYTES].ljust(_ACTIVITY_BYTES, b"\0")

    def read(self) -> progress.Activity:
        description = self._memory[1:].rstrip(b"\0").decode(errors="replace")
        return progress.Activity(description, tests_a_part=bool(self._memory[0]))


def _crash_error(ended_by: signal.Signals, activity: progress.Activity) -> SeamError:
    doing = activity.description or "working"
    if ended_by == signal.SIGKILL:
        cause = f"the process was killed, most likely for lack of memory, while {doing}"
        remedy = "Use smaller sizes (--shape, --dim) or smaller parts."
    else:
        cause = f"the process crashed ({ended_by.name}) while {doing}"
        remedy = "Try another backend or version."
    return (PartCrashError if activity.tests_a_part else SeamError)(cause, remedy)


def _on_interrupt(first: Callable[[int], None], later: Callable[[int], None]) -> None:
    """Answer the first SIGINT or SIGTERM in one way, and all later ones in another.

    One handler stays in place, as Python prints an error for a pending signal whose handler has gone.
    """
    responses = iter([first])
    for number in _INTERRUPTS:
        signal.signal(number, lambda arrived, _: next(responses, later)(arrived))


def _raise_interrupt(_: int) -> NoReturn:
    raise KeyboardInterrupt


def _forward_interrupt(child: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.kill(child, signal.SIGINT)


def _end_by_signal(number: int) -> None:
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
