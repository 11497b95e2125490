"""The errors that users see, and help with wording them."""

from __future__ import annotations

import difflib
import errno
import heapq
from collections.abc import Iterable
from importlib import import_module
from types import ModuleType

from partitioner.common.quoting import command_line

_MOST_LISTED = 6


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


class RunError(SeamError):
    """A backend loaded a model and then failed to run it."""


def is_disk_full(error: OSError) -> bool:
    return error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def did_you_mean(name: str, choices: Iterable[str]) -> str:
    """Return a sentence, ending in a space, that suggests the nearest choice; or nothing."""
    wanted = name.strip().casefold()
    pairs = {wanted[at : at + 2] for at in range(len(wanted) - 1)}
    folded = {choice.casefold(): choice for choice in choices if choice}
    # difflib is too slow for the 100,000 names of a large graph, so it sees a shortlist.
    shortlist = heapq.nlargest(200, folded, lambda text: sum(pair in text for pair in pairs) - len(text) / 99)
    nearest = difflib.get_close_matches(wanted, shortlist, n=1, cutoff=0.5)
    nearest = nearest or [text for text in shortlist if wanted and wanted in text]
    return f"Did you mean {folded[nearest[0]]!r}? " if nearest else ""


def quoted(names: Iterable[str], most: int = _MOST_LISTED) -> str:
    """List names for a message, cutting a long list short."""
    return shortened(map(repr, names), most)


def shortened(items: Iterable[str], most: int = _MOST_LISTED) -> str:
    items = list(items)
    shown = ", ".join(items[:most]) or "none"
    return shown if len(items) <= most else f"{shown} and {len(items) - most} more"


def printable(text: str) -> str:
    """Keep a name from a model from steering the terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def missing_extra(module: str, extra: str) -> SeamError:
    install = command_line("pip", "install", f".[{extra}]")
    return SeamError(
        f"{module} is not installed", f"Install the {extra!r} extra. In a clone of onnx-seam: {install}"
    )


def import_extra(module: str, extra: str) -> ModuleType:
    try:
        return import_module(module)
    except ImportError as error:
        raise missing_extra(module, extra) from error
