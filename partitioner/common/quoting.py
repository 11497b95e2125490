"""Spell a command so that it can be pasted into this platform's shell."""

from __future__ import annotations

import os
import re
import shlex
import sys

_PLAIN_ON_WINDOWS = re.compile(r"[\w+=:./\\-]+")


def command_line(*words: str | os.PathLike[str]) -> str:
    texts = [os.fspath(word) for word in words]
    if sys.platform != "win32":
        return shlex.join(texts)
    if texts[:1] == ["verify"]:  # cmd.exe has a built-in of that name
        texts[:1] = ["python", "-m", "verifier"]
    return " ".join(map(_quoted_for_windows, texts))


def _quoted_for_windows(word: str) -> str:
    """Double quotes suit both cmd.exe and PowerShell. `subprocess.list2cmdline` leaves & and ( bare."""
    if _PLAIN_ON_WINDOWS.fullmatch(word):
        return word
    # Backslashes are literal, except before a quote, the closing one included.
    doubled = re.sub(r'(\\+)(?="|\Z)', r"\1\1", word)
    return '"' + doubled.replace('"', '\\"') + '"'
