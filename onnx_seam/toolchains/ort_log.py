"""Read onnxruntime's log, which is the only place where a provider says what it ignored or refused."""

from __future__ import annotations

import re
from typing import NamedTuple

from onnx_seam.util.messages import one_line

LOG_VERBOSE, LOG_WARNINGS, LOG_FATAL_ONLY = 0, 2, 4
_SOURCE_LOCATION = re.compile(
    r"\[ONNXRuntimeError\] : \d+ : |/\S+\.(?:cc|cpp|h):\d+ .*?\)(?: const)?(?: \[with .*?\])? "
)
_ENTRY = re.compile(r"\[([WE]):onnxruntime:[^\]]*\] (.*)")


class LogEntry(NamedTuple):
    """A warning or an error in the log."""

    text: str
    is_error: bool


def entries_in(log: str) -> list[LogEntry]:
    """Return a log's warnings and errors, each once."""
    found = [LogEntry(one_line(text), level == "E") for level, text in _ENTRY.findall(log)]
    # onnxruntime repeats a provider's error inside one of its own.
    return [
        each for at, each in enumerate(found) if not any(before.text in each.text for before in found[:at])
    ]


def error_text(error: Exception | str) -> str:
    """Return onnxruntime's message on one line, without its C++ source locations."""
    return one_line(_SOURCE_LOCATION.sub("", str(error)).strip() or error)
