"""Keep a child process from outliving its parent or its time, and native code off standard output."""

from __future__ import annotations

import contextlib
import os
import re
import signal
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TextIO

TIME_LIMIT_VARIABLE = "ONNX_SEAM_COMPILE_SECONDS"
TIMEOUT_REMEDY = f"If it needs longer, set {TIME_LIMIT_VARIABLE}. A start or a run may take ten times that."
_PR_SET_PDEATHSIG = 1
_IDLE_SHARE = 0.02  # a process that gets no more of a processor than this is blocked, not working
_MIN_POLL_SECONDS = 0.5
_DECORATION = re.compile(r"\x1b\[[\d;]*m|\x00")  # colours, and the high bytes of Windows' wide characters
_redirection_lock = threading.RLock()


def end_with_parent() -> None:
    """On Linux, have the system kill this process, even in native code, when its parent ends."""
    if sys.platform == "linux":
        import ctypes

        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def kill_with_descendants(pid: int) -> None:
    """Kill a process and, on Linux, all that it started, such as a vendor's compiler."""
    parents = {int(stat.parent.name): _status_fields(stat)[1:2] for stat in Path("/proc").glob("[0-9]*/stat")}
    family = [pid]
    for member in family:
        family += (each for each, parent in parents.items() if parent == [b"%d" % member])
    for member in family:
        with contextlib.suppress(OSError):
            os.kill(member, getattr(signal, "SIGKILL", signal.SIGTERM))


@contextlib.contextmanager
def redirected(stream: TextIO, descriptor: int, target: int) -> Iterator[None]:
    """Send what is written to a standard stream, by native code too, to another descriptor."""
    with contextlib.ExitStack() as undo:
        with contextlib.suppress(OSError, ValueError, AttributeError):  # a stream may be closed
            stream.flush()
            saved = os.dup(descriptor)
            undo.callback(os.close, saved)
            undo.callback(os.dup2, saved, descriptor)
            os.dup2(target, descriptor)
            undo.callback(stream.flush)
            if sys.platform != "win32":
                import ctypes

                undo.callback(ctypes.CDLL(None).fflush, None)
        yield


def stdout_to_stderr() -> contextlib.AbstractContextManager[None]:
    """Send what native code prints to standard error, since standard output may be someone's JSON."""
    return redirected(sys.stdout, 1, 2)


@contextlib.contextmanager
def printing_to_stderr() -> Iterator[None]:
    """Send native output to standard error for a short time, in one of several threads."""
    with _redirection_lock, stdout_to_stderr():
        yield


def printed_by(action: Callable[[], object]) -> str:
    """Call `action`, and return what was printed meanwhile, by native code too, without showing it."""
    with _redirection_lock, tempfile.TemporaryFile() as file:
        with redirected(sys.stdout, 1, file.fileno()), redirected(sys.stderr, 2, file.fileno()):
            action()
        file.seek(0)
        return _DECORATION.sub("", file.read().decode(errors="replace"))


@contextlib.contextmanager
def time_limited(pid: int, seconds: float, expire: Callable[[], None]) -> Iterator[None]:
    """Call `expire`, from another thread, if process `pid` hangs for `seconds` during the block.

    A busy machine must not make a healthy compile count as a hang, as that would silently change the plan.
    So once `seconds` have passed, a process that is still working may go on until it has had that much
    processor time. Where the system does not report that time, the limit is on the wall clock.
    """
    is_done, start = threading.Event(), _processor_seconds(pid)

    def watch() -> None:
        wait, used = seconds, 0.0
        while not is_done.wait(wait):
            before, used = used, _processor_seconds(pid) - start
            if used >= seconds or used - before <= wait * _IDLE_SHARE:
                expire()
                return
            wait = max(seconds - used, _MIN_POLL_SECONDS)

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        is_done.set()
        watcher.join()


def _processor_seconds(pid: int) -> float:
    """Return the processor time that a process has had, or 0 where the system does not say.

    The standard library cannot ask this of a running child. Nor can the child time itself: RLIMIT_CPU never
    ends a deadlock, and a thread of its own cannot run while a compiler holds the interpreter's lock.
    """
    ticks = _status_fields(Path(f"/proc/{pid}/stat"))[11:13]
    return sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK") if ticks else 0


def _status_fields(stat: Path) -> list[bytes]:
    """Return the fields after a process's name, which are its state, its parent and so on; or none."""
    try:
        return stat.read_bytes().rpartition(b")")[2].split()
    except OSError:
        return []
