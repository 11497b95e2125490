"""Runs take turns at a lock file, and leave none behind."""

import errno
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import filelock
import pytest

from onnx_seam.util import atomic, locks
from partitioner import SeamError


@pytest.fixture
def windows(monkeypatch):
    """Simulate Windows' files: none is deleted while it is open, nor opened while it is being deleted."""
    system = SimpleNamespace(denied_opens=0, files=[], unlocked=[])
    real_open, real_unlink = Path.open, Path.unlink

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
    monkeypatch.setattr(filelock, "unlock_descriptor", system.unlocked.append)
    monkeypatch.setattr(Path, "open", opened)
    monkeypatch.setattr(Path, "unlink", unlink)
    return system


@pytest.mark.parametrize("denied_opens", [0, 2])
def test_on_windows_the_lock_is_released_and_its_file_deleted(windows, denied_opens):
    windows.denied_opens = denied_opens
    with locks.locked(Path("lock")):
        assert not windows.unlocked and os.listdir() == ["lock"]
    assert windows.unlocked and os.listdir() == []


def test_a_lock_has_one_holder_although_each_deletes_its_file():
    def count(_):
        with locks.locked(Path("lock")):
            Path("count").write_text(str(int(Path("count").read_text()) + 1))

    Path("count").write_text("0")
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(count, range(400)))
    assert Path("count").read_text() == "400" and os.listdir() == ["count"]


def test_without_locks_a_write_goes_ahead_but_no_lock_counts_as_free(monkeypatch):
    def unsupported(*_, **__):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(filelock, "lock_descriptor", unsupported)
    atomic.write_text(Path("out"), "text")
    assert os.listdir() == ["out"]
    with pytest.raises(OSError, match="No locks"), locks.locked(Path("lock"), wait=False):
        pass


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
