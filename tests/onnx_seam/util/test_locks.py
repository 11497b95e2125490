"""Windows is simulated: locks on byte ranges, and no deleting of a file that is open."""

import errno
import os
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest

from onnx_seam.util import atomic, locks
from partitioner import SeamError


class Windows:
    LK_UNLCK, LK_LOCK, LK_NBLCK = range(3)

    def __init__(self):
        self.busy_seconds = self.waited = self.denied_opens = 0
        self.files, self.locked = [], set()

    def locking(self, descriptor, mode, _length):
        if mode == self.LK_UNLCK:
            self.locked.remove(descriptor)
        elif self.waited < self.busy_seconds:
            raise OSError(errno.EACCES if mode == self.LK_NBLCK else errno.EDEADLK, "held")
        else:
            self.locked.add(descriptor)

    def sleep(self, seconds):
        self.waited += seconds


@pytest.fixture
def windows(monkeypatch):
    system, real_open, real_unlink = Windows(), Path.open, Path.unlink

    def opened(path, *arguments, **options):
        if system.denied_opens:
            system.denied_opens -= 1
            raise PermissionError(errno.EACCES, "it is being deleted")
        system.files.append(real_open(path, *arguments, **options))
        return system.files[-1]

    def unlink(path):
        if any(file.name == str(path) and not file.closed for file in system.files):
            raise PermissionError(errno.EACCES, "it is open")
        real_unlink(path)

    monkeypatch.setattr(locks, "sys", SimpleNamespace(platform="win32"))
    monkeypatch.setattr(locks, "time", system)
    monkeypatch.setitem(sys.modules, "msvcrt", system)
    monkeypatch.setattr(Path, "open", opened)
    monkeypatch.setattr(Path, "unlink", unlink)
    return system


def test_on_windows_the_lock_is_released_and_its_file_deleted(windows):
    with locks.locked(Path("lock")):
        assert windows.locked and os.listdir() == ["lock"]
    assert not windows.locked and os.listdir() == []


def test_on_windows_a_run_waits_for_as_long_as_the_other_takes(windows):
    windows.busy_seconds, windows.denied_opens = 60, 2
    with locks.locked(Path("lock")):
        assert windows.locked and windows.waited >= 60


def test_a_run_never_waits_for_itself():
    with atomic.staged_files(Path("out")) as folder:
        (folder / "out").touch()
        with pytest.raises(SeamError, match="already writes there"):
            atomic.write_text(Path("out"), "")
    assert os.listdir() == ["out"]


def test_threads_take_turns():
    thread = threading.Thread(target=atomic.write_text, args=(Path("out"), "second"))
    with atomic.staged_files(Path("out")) as folder:
        thread.start()
        thread.join(0.1)
        (folder / "out").write_text("first")
    thread.join()
    assert Path("out").read_text() == "second" and os.listdir() == ["out"]
