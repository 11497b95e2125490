"""Text for users: messages that keep their kind and facts, and the wording of lists, tables and commands."""

from __future__ import annotations

import difflib
import heapq
import os
import re
import shlex
import sys
from collections.abc import Iterable, Sequence
from enum import Enum
from typing import Any

_MAX_LISTED = 6
_PLAIN_ON_WINDOWS = re.compile(r"[\w+=:./\\-]+")


class Kind(str, Enum):
    """A family of messages. A member's value is its sentence, with a field for each fact.

    With `DENIED = "{op} is denied"`, the call `DENIED(op="Erf")` makes a Message that reads "Erf is denied".
    """

    def __call__(self, **facts: Any) -> Message:
        return Message(self, facts)


class Message(str):
    """A sentence for the user that keeps its kind and facts, so that no code or test depends on its words.

    A fact may itself be a Message.
    """

    kind: Kind
    facts: dict[str, Any]

    def __new__(cls, kind: Kind, facts: dict[str, Any]) -> Message:
        message = super().__new__(cls, kind.value.format_map(facts))
        message.kind, message.facts = kind, facts
        return message

    def __reduce__(self) -> tuple[Any, ...]:
        return Message, (self.kind, self.facts)


class Diagnostics:
    """Collects the notes and warnings of a piece of work, each once and in order."""

    def __init__(self) -> None:
        self._notes: dict[Message, None] = {}
        self._warnings: dict[Message, None] = {}

    @property
    def notes(self) -> list[Message]:
        return list(self._notes)

    @property
    def warnings(self) -> list[Message]:
        return list(self._warnings)

    def note(self, *messages: Message) -> None:
        self._notes.update(dict.fromkeys(messages))

    def warn(self, *messages: Message) -> None:
        self._warnings.update(dict.fromkeys(messages))

    def merge(self, other: Diagnostics) -> None:
        self._notes |= other._notes
        self._warnings |= other._warnings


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


def quoted(names: Iterable[str], most: int = _MAX_LISTED) -> str:
    """List names for a message, cutting a long list short."""
    return join_shortened(map(repr, names), most)


def join_shortened(items: Iterable[str], most: int = _MAX_LISTED) -> str:
    """Join the first `most` items with commas, and say how many more there are."""
    items = list(items)
    shown = ", ".join(items[:most]) or "none"
    return shown if len(items) <= most else f"{shown} and {len(items) - most} more"


def printable(text: str) -> str:
    """Escape control characters, so that a name from a model cannot steer the terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def counted(count: int, noun: str) -> str:
    """Return a count with its noun, such as "1 node" or "1,200 nodes"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def align_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> list[str]:
    """Lay out a table as lines of text. A column whose heading starts with > is aligned to the right."""
    lines = [[heading.lstrip(">") for heading in headings], *rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    pads = [str.rjust if heading.startswith(">") else str.ljust for heading in headings]
    return [
        "  ".join(pad(text, width) for pad, text, width in zip(pads, line, widths, strict=True)).rstrip()
        for line in lines
    ]


def command_line(*words: str | os.PathLike[str]) -> str:
    """Join words into a command that can be pasted into this system's shell."""
    texts = [os.fspath(word) for word in words]
    if sys.platform != "win32":
        return shlex.join(texts)
    if texts[:1] == ["verify"]:  # cmd.exe has a built-in of that name
        texts[:1] = ["python", "-m", "verifier"]
    return " ".join(map(_quoted_for_windows, texts))


def split_command(command: str) -> list[str]:
    """Split a command as this system's shell would. Raises ValueError if a quote is left open."""
    if sys.platform != "win32":
        return shlex.split(command)
    return [word.strip('"') for word in shlex.split(command, posix=False)]  # a backslash is no escape there


def _quoted_for_windows(word: str) -> str:
    """Put a word in double quotes if it needs them, which suits both cmd.exe and PowerShell.

    `subprocess.list2cmdline` leaves & and ( bare.
    """
    if _PLAIN_ON_WINDOWS.fullmatch(word):
        return word
    # Backslashes are literal, except before a quote, the closing one included.
    doubled = re.sub(r'(\\+)(?="|\Z)', r"\1\1", word)
    return '"' + doubled.replace('"', '\\"') + '"'


def one_line(error: BaseException | str) -> str:
    """Put a library's message on one line."""
    text = " ".join(str(error).split()) or type(error).__name__
    return text if len(text) <= 700 else f"{text[:300]} ... {text[-350:]}"
