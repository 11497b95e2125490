"""The errors that users see."""

from __future__ import annotations

import errno


class SeamError(Exception):
    """The work could not be done. The message gives the cause, then the remedy."""

    def __init__(self, cause: str, remedy: str = "") -> None:
        super().__init__(cause, remedy)
        self.cause = cause
        self.remedy = remedy.strip()

    def __str__(self) -> str:
        return "\n  ".join([self.cause, *self.remedy.splitlines()])


class SetupError(SeamError):
    """The call or the machine is at fault. It says nothing about a part, so it never becomes a verdict."""


class LoadError(SeamError):
    """A backend would not load a model."""


class UnsupportedError(LoadError):
    """A backend lacks an op, a kernel or an opset; the model itself may be sound."""


class CompileTimeout(LoadError):
    """A load ran out of time."""


class MissingOption(LoadError):
    """A load failed while a needed option was not given. The remedy names it, and ends the cause too."""


class RunError(SeamError):
    """A backend loaded a model and then failed to run it."""


class PartCrashError(SeamError):
    """The runtime took the process down while it loaded or ran a part, which is that part's fault."""


class WorkerError(SeamError):
    """A call gave no result. Raised as it is, it means that the method raised, and the worker lives on."""


class WorkerCrash(WorkerError):
    """The process died during a call."""


class WorkerTimeout(WorkerError):
    """A call ran out of time, and the process was ended."""


def is_disk_full(error: OSError) -> bool:
    return error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
