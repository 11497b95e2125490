"""Work in a child process, so that someone is left to explain a crash, to end a hang, and to clear up."""

from __future__ import annotations

import contextlib
import itertools
import mmap
import os
import signal
import struct
import threading
from collections.abc import Callable
from functools import partial
from typing import NoReturn

from onnx_seam.util import progress
from onnx_seam.util.errors import PartCrashError, SeamError
from onnx_seam.util.processes import TIMEOUT_REMEDY, end_with_parent, kill_with_descendants, time_limited
from onnx_seam.util.temporary import remove_abandoned

_ACTIVITY_BYTES = 1024
_INTERRUPTS = (signal.SIGINT, signal.SIGTERM)
_CRASHES = ("SIGSEGV", "SIGABRT", "SIGBUS", "SIGFPE", "SIGILL", "SIGKILL")
_POLL_SECONDS = 0.25
_ENDING_SECONDS = 10
_NO_STATUS = 255
_final_status = mmap.mmap(-1, 1)  # shared with the child, like all that is mapped before a fork


def run_supervised(work: Callable[[], int]) -> int:
    """Fork, do the work in the child, and wait for it in the parent.

    This returns in both processes, with the exit status for each. The child must then `record_status`. If
    it crashes, hangs or ends before that, the parent raises a SeamError that says what it was doing.
    """
    shared, _final_status[0] = _SharedActivity(), _NO_STATUS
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
    watchdog = _Watchdog(child, shared)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    watchdog.stop()
    if status or _final_status[0] == _NO_STATUS:
        remove_abandoned()
    if _final_status[0] != _NO_STATUS:  # whatever a library did as the process was ending
        return _final_status[0]
    doing = shared.read().description or "working"
    if hung := watchdog.hung:
        raise SeamError(
            f"the backend did not finish {hung.description} in {hung.seconds:g} s", TIMEOUT_REMEDY
        )
    if status >= 0:
        raise SeamError(
            f"the process was ended, with status {status} and no result, while {doing}",
            "A backend must raise an error, and not exit.",
        )
    if signal.Signals(-status).name in _CRASHES:
        raise _crash_error(signal.Signals(-status), shared.read())
    return 128 - status


def record_status(status: int) -> None:
    """Tell the parent that the command has ended in its own way, with this status."""
    _final_status[0] = status
    for listener in progress.activity_listeners:  # a library's thread may keep the process from ending
        listener(progress.Activity("ending", seconds=_ENDING_SECONDS))


class _SharedActivity:
    """The child's current activity, in memory that the parent can read at any time, and after a crash."""

    _HEAD = struct.Struct("Qd?")  # how many there have been, the time limit, and whether it tests a part

    def __init__(self) -> None:
        self._memory, self._written = mmap.mmap(-1, _ACTIVITY_BYTES), itertools.count(1)

    def write(self, activity: progress.Activity) -> None:
        head = self._HEAD.pack(next(self._written), activity.seconds, activity.tests_a_part)
        data = head + activity.description.encode(errors="replace")
        self._memory[:] = data[:_ACTIVITY_BYTES].ljust(_ACTIVITY_BYTES, b"\0")

    @property
    def number(self) -> int:
        """Changes with each activity."""
        return int(self._HEAD.unpack_from(self._memory)[0])

    def read(self) -> progress.Activity:
        _, seconds, tests_a_part = self._HEAD.unpack_from(self._memory)
        description = self._memory[self._HEAD.size :].rstrip(b"\0").decode(errors="replace")
        return progress.Activity(description, tests_a_part, seconds)


class _Watchdog:
    """Kills the child once it has been at one activity for longer than that one's limit."""

    def __init__(self, child: int, shared: _SharedActivity) -> None:
        self.hung: progress.Activity | None = None
        self._child, self._shared, self._has_ended = child, shared, threading.Event()
        threading.Thread(target=self._watch, daemon=True).start()

    def stop(self) -> None:
        self._has_ended.set()

    def _watch(self) -> None:
        while not self._has_ended.wait(_POLL_SECONDS):
            number, activity = self._shared.number, self._shared.read()
            if activity.seconds:
                with time_limited(self._child, activity.seconds, partial(self._expire, number, activity)):
                    while self._shared.number == number and not self._has_ended.wait(_POLL_SECONDS):
                        pass

    def _expire(self, number: int, activity: progress.Activity) -> None:
        if self._shared.number == number and not self._has_ended.is_set():
            self.hung = activity
            kill_with_descendants(self._child)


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
