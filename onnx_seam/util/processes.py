"""Keep a child process from outliving its parent, or its time."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

_SET_PARENT_DEATH_SIGNAL = 1
_IDLE_SHARE = 0.02  # of a processor
_LEAST_WAIT = 0.5


def end_with_parent() -> None:
    """On Linux, have the system kill this process, even in native code, when its parent ends."""
    if sys.platform == "linux":
        import ctypes

        ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)


@contextlib.contextmanager
def time_limited(pid: int, seconds: float, expire: Callable[[], None]) -> Iterator[None]:
    """Call `expire` if the block outlasts `seconds`.

    A busy machine is no hang, so a process that is still working may go on until it has had that much
    processor time.
    """
    is_done, start = threading.Event(), _processor_seconds(pid)

    def watch() -> None:
        wait, used = seconds, 0.0
        while not is_done.wait(wait):
            before, used = used, _processor_seconds(pid) - start
            if used >= seconds or used - before <= wait * _IDLE_SHARE:
                expire()
                return
            wait = max(seconds - used, _LEAST_WAIT)

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        is_done.set()
        watcher.join()


def _processor_seconds(pid: int) -> float:
    """Return 0 where the system does not say."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return 0
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")
