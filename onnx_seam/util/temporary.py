"""This process's temporary folder, and clearing those that killed processes left.

A folder is in use for as long as its owner holds the lock file beside it. That file is made first and deleted
last, so a process killed at any moment leaves no folder without one.
"""

from __future__ import annotations

import contextlib
import os
import platform
import shutil
import stat
import tempfile
import weakref
import zlib
from collections.abc import Iterator
from pathlib import Path

from onnx_seam.util.errors import SetupError, is_disk_full
from onnx_seam.util.locks import locked


class TemporaryRoot:
    """A private folder under TMPDIR, deleted with this object.

    All of a process's work shares one, since each holds a file open.
    """

    def __init__(self) -> None:
        remove_abandoned()
        self.path = Path(tempfile.gettempdir()).resolve() / f"{_prefix()}{os.urandom(6).hex()}"
        cleanup = contextlib.ExitStack()
        weakref.finalize(self, cleanup.close)
        cleanup.enter_context(locked(self.path.with_suffix(".lock")))
        self.path.mkdir(mode=0o700)
        cleanup.callback(shutil.rmtree, self.path, ignore_errors=True)


_roots: weakref.WeakValueDictionary[tuple[int, str], TemporaryRoot] = weakref.WeakValueDictionary()


def temporary_root() -> TemporaryRoot:
    """Return this process's temporary folder, making it if need be."""
    key = os.getpid(), tempfile.gettempdir()
    root = _roots.get(key)
    if root is None or not root.path.exists():  # the system clears old temporary files by itself
        root = _roots[key] = TemporaryRoot()
    return root


def remove_abandoned() -> None:
    """Delete this user's temporary folders whose processes have ended."""
    with contextlib.suppress(OSError):
        for lock in Path(tempfile.gettempdir()).glob(f"{_prefix()}*.lock"):
            with contextlib.suppress(OSError):
                if _is_own_file(lock):
                    with locked(lock, wait=False):
                        shutil.rmtree(lock.with_suffix(""), ignore_errors=True)


def _prefix() -> str:
    """Start the names with a mark of this machine, as a lock may not reach others that share the disk."""
    return f"onnx-seam-{zlib.crc32(platform.node().encode(errors='replace')):08x}-"


def _is_own_file(path: Path) -> bool:
    status = path.lstat()
    return stat.S_ISREG(status.st_mode) and (not hasattr(os, "getuid") or status.st_uid == os.getuid())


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
