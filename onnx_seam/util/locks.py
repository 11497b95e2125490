"""File locks, which the system releases when their holder ends, however it ends."""

from __future__ import annotations

import contextlib
import errno
import os
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

_RETRY_SECONDS = 0.05
_OPEN_ATTEMPTS = 10
_NO_LOCKS_HERE = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)
_held: set[tuple[int, int, int]] = set()  # by thread, device and inode


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """Wait for any other run that uses this lock file, and delete the file afterwards."""
    with _acquired(path) as file:
        identity = _identity(file)
        _held.add(identity)
        try:
            yield
        finally:
            _held.remove(identity)
            if sys.platform == "win32":
                # An open file cannot be deleted there. If another run has it open, that run deletes it.
                release(file)
            with contextlib.suppress(OSError):
                path.unlink()


def _acquired(path: Path) -> BinaryIO:
    while True:
        with contextlib.ExitStack() as stack:
            file = stack.enter_context(_opened(path))
            if _identity(file) in _held:
                raise OSError(errno.EDEADLK, "this run already writes there, under another name")
            wait_for_lock(file)
            # The last holder deletes the file, so the one locked here may no longer be the lock.
            with contextlib.suppress(FileNotFoundError):
                if os.path.samestat(os.fstat(file.fileno()), path.stat()):
                    stack.pop_all()
                    return file


def _opened(path: Path) -> BinaryIO:
    """Windows denies access to a file for the moment that it takes to delete it."""
    for _ in range(_OPEN_ATTEMPTS if sys.platform == "win32" else 0):
        with contextlib.suppress(PermissionError):
            return path.open("ab")
        time.sleep(_RETRY_SECONDS)
    return path.open("ab")


def _identity(file: BinaryIO) -> tuple[int, int, int]:
    status = os.fstat(file.fileno())
    # Some network drives number no file, so there the path has to tell them apart.
    return threading.get_ident(), status.st_dev, status.st_ino or hash(file.name)


def wait_for_lock(file: BinaryIO) -> None:
    """Ask again and again, as Windows' own wait gives up after ten seconds."""
    try:
        while not try_lock(file):
            time.sleep(_RETRY_SECONDS)
    except OSError as error:
        # Some network file systems have no locks; working without one beats not working.
        if error.errno not in _NO_LOCKS_HERE:
            raise


def try_lock(file: BinaryIO) -> bool:
    """Return False if someone else holds the lock."""
    try:
        if sys.platform == "win32":
            import msvcrt

            file.seek(0)
            msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    return True


def release(file: BinaryIO) -> None:
    """Unlock a file and close it. Windows may take its time over a lock that was only closed."""
    with file:
        if sys.platform == "win32":
            import msvcrt

            with contextlib.suppress(OSError):
                file.seek(0)
                msvcrt.locking(file.fileno(), msvcrt.LK_UNLCK, 1)
