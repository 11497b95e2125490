"""Lock files that are deleted after use. The system releases a lock when its holder ends, however it ends.

`filelock` does the locking on each system. Its `FileLock` class is not used, since on Unix it leaves the file
behind, and from Python 3.12 it adds an audit hook to the caller's process for good.
"""

from __future__ import annotations

import contextlib
import errno
import logging
import os
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

logger = logging.getLogger(__name__)
_RETRY_SECONDS = 0.05
_OPEN_ATTEMPTS = 10
_LOCKS_UNSUPPORTED = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)
_held: set[tuple[int, int, int]] = set()  # by thread, device and inode


@contextlib.contextmanager
def locked(path: Path, *, wait: bool = True) -> Iterator[None]:
    """Hold the lock file `path` for the block, and then delete it.

    Raise OSError if this thread holds it already, or, without `wait`, if it cannot be locked at once.
    """
    with _acquire(path, wait) as file:
        identity = _identity(file)
        _held.add(identity)
        try:
            yield
        finally:
            _held.remove(identity)
            if sys.platform == "win32":
                import filelock

                # An open file cannot be deleted there. If another run has it open, that run deletes it.
                with file, contextlib.suppress(OSError):
                    filelock.unlock_descriptor(file.fileno())
            with contextlib.suppress(OSError):
                path.unlink()


def _acquire(path: Path, wait: bool) -> BinaryIO:
    """Open and lock the file at `path`, and start again if its last holder deleted it meanwhile."""
    while True:
        with contextlib.ExitStack() as stack:
            file = stack.enter_context(_open(path))
            if _identity(file) in _held:
                raise OSError(errno.EDEADLK, "this run already writes there, under another name")
            _lock(file, wait)
            with contextlib.suppress(FileNotFoundError):
                if os.path.samestat(os.fstat(file.fileno()), path.stat()):
                    stack.pop_all()
                    return file


def _lock(file: BinaryIO, wait: bool) -> None:
    import filelock  # late, as a run that writes nothing does not need it

    try:
        if not filelock.lock_descriptor(file.fileno(), blocking=False):
            if not wait:
                raise BlockingIOError(errno.EAGAIN, "another run holds it")
            logger.info("Waiting for the run that holds %s", file.name)
            filelock.lock_descriptor(file.fileno())
    except OSError as error:
        # Some network file systems have no locks; working without one beats not working.
        if not wait or error.errno not in _LOCKS_UNSUPPORTED:
            raise


def _open(path: Path) -> BinaryIO:
    """Open or create a lock file. Windows denies access to one for the moment that it takes to delete it."""
    for _ in range(_OPEN_ATTEMPTS if sys.platform == "win32" else 0):
        with contextlib.suppress(PermissionError):
            return path.open("ab")
        time.sleep(_RETRY_SECONDS)
    return path.open("ab")


def _identity(file: BinaryIO) -> tuple[int, int, int]:
    """Identify this thread's use of a file, by whatever name it was opened."""
    status = os.fstat(file.fileno())
    # Some network drives number no file, so there the path has to tell them apart.
    return threading.get_ident(), status.st_dev, status.st_ino or hash(file.name)
