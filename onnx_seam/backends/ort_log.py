"""Read onnxruntime's log, which is the only place where a provider says what it ignored or refused."""

from __future__ import annotations

import re
import sys
import tempfile
import threading
from collections.abc import Callable
from typing import NamedTuple

from onnx_seam.util.messages import one_line
from onnx_seam.util.processes import redirected
from onnx_seam.util.temporary import using_temporary_space

LOG_VERBOSE, LOG_WARNINGS, LOG_FATAL_ONLY = 0, 2, 4
_SOURCE_LOCATION = re.compile(
    r"\[ONNXRuntimeError\] : \d+ : |/\S+\.(?:cc|cpp|h):\d+ .*?\)(?: const)?(?: \[with .*?\])? "
)
_ENTRY = re.compile(r"\[([WE]):onnxruntime:[^\]]*\] (.*)")
_DECORATION = re.compile(r"\x1b\[[\d;]*m|\x00")  # colours, and the high bytes of Windows' wide characters
_lock = threading.RLock()


class LogEntry(NamedTuple):
    """A warning or an error in the log."""

    text: str
    is_error: bool


def printed_by(action: Callable[[], object]) -> str:
    """Call `action`, and return what native code printed meanwhile, which is kept off standard error."""
    with using_temporary_space():
        file = tempfile.TemporaryFile()  # noqa: SIM115
    with _lock, file:
        with redirected(sys.stderr, 2, file.fileno()):
            action()
        file.seek(0)
        return _DECORATION.sub("", file.read().decode(errors="replace"))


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
