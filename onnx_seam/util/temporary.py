"""This process's temporary folder, and clearing those that killed processes left.

A folder is in use for as long as its owner holds the lock on a file in it.
"""

from __future__ import annotations

import contextlib
import os
import platform
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from onnx_seam.util import locks
from onnx_seam.util.errors import SetupError, is_disk_full

_PREFIX = "onnx-seam-"
_LOCK = "owner.lock"


class TemporaryRoot:
    """Deleted with this object. All of a process's work shares one, since each holds a file open."""

    def __init__(self) -> None:
        remove_abandoned()
        self.path = Path(tempfile.mkdtemp(prefix=_PREFIX)).resolve()
        cleanup = contextlib.ExitStack()
        weakref.finalize(self, cleanup.close)
        cleanup.callback(shutil.rmtree, self.path, ignore_errors=True)
        lock = (self.path / _LOCK).open("wb", buffering=0)
        cleanup.callback(locks.release, lock)
        locks.wait_for_lock(lock)
        lock.write(_signature())


_roots: weakref.WeakValueDictionary[tuple[int, str], TemporaryRoot] = weakref.WeakValueDictionary()


def temporary_root() -> TemporaryRoot:
    key = os.getpid(), tempfile.gettempdir()
    root = _roots.get(key)
    if root is None or not root.path.exists():  # the system clears old temporary files by itself
        root = _roots[key] = TemporaryRoot()
    return root


def _signature() -> bytes:
    """Written once the lock is held. It names the machine, as a lock may not reach the others on a disk."""
    return f"in use on {platform.node()}\n".encode(errors="replace")


def remove_abandoned() -> None:
    with contextlib.suppress(OSError):
        for folder in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
            with contextlib.suppress(OSError):
                if _is_ours(folder) and _is_abandoned((folder / _LOCK).open("r+b")):
                    shutil.rmtree(folder, ignore_errors=True)


def _is_ours(folder: Path) -> bool:
    return not folder.is_symlink() and (not hasattr(os, "getuid") or folder.stat().st_uid == os.getuid())


def _is_abandoned(lock: BinaryIO) -> bool:
    try:
        return locks.try_lock(lock) and lock.read(1024) == _signature()
    finally:
        locks.release(lock)


@contextlib.contextmanager
def using_temporary_space() -> Iterator[None]:
    """Put a failed write down to the temporary folder, and not to whichever model was being handled."""
    try:
        yield
    except OSError as error:
        where = tempfile.tempdir  # None if no candidate would take a file
        if where is None:
            cause = f"every temporary folder is full or read-only: {error.strerror}"
        elif is_disk_full(error):
            cause = f"the temporary folder {where} is full: {error.strerror}"
        else:
            cause = f"cannot write in the temporary folder {where}: {error}"
        raise SetupError(cause, "Free some space, or name another folder in the variable TMPDIR.") from error
