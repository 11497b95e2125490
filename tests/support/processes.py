"""Run the real commands, and watch the processes that they start. Watching needs Linux."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's signals, limits and /proc")


def command(module, *words):
    """Return the words that run `python -m module`."""
    return [sys.executable, "-B", "-m", module, *map(str, words)]


@contextlib.contextmanager
def started(words, **options):
    """Start a command in a process group of its own, and leave nothing of that group running."""
    with subprocess.Popen(
        words, stderr=subprocess.PIPE, text=True, start_new_session=True, **options
    ) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def group_of(process):
    """Return the ids of the live processes in the group that `process` leads."""
    found = []
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if os.getpgid(int(folder.name)) == process.pid and (folder / "cmdline").read_bytes():
                found.append(int(folder.name))
    return found


def eventually(condition):
    """Wait up to a minute for `condition()` to be true, and return its value."""
    deadline = time.monotonic() + 60
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return value
