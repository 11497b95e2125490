"""Read onnxruntime's log, which is the only place where a provider says that it ignored an option."""

from __future__ import annotations

import contextlib
import re
import sys
import tempfile
import threading
from collections.abc import Iterator
from typing import NamedTuple

from onnx_seam.util.messages import one_line
from onnx_seam.util.processes import redirected
from onnx_seam.util.temporary import using_temporary_space

_ENTRY = re.compile(r"\[([WE]):onnxruntime:[^\]]*\] (.*)")
_DECORATION = re.compile(r"\x1b\[[\d;]*m|\x00")  # colours, and the high bytes of Windows' wide characters
_lock = threading.RLock()


class LogEntry(NamedTuple):
    """A warning or an error in the log."""

    text: str
    is_error: bool


@contextlib.contextmanager
def captured_log() -> Iterator[list[LogEntry]]:
    """Keep what native code prints in the block off standard error. The list is filled when it ends."""
    entries: list[LogEntry] = []
    with using_temporary_space():
        file = tempfile.TemporaryFile()  # noqa: SIM115
    with _lock, file:
        with redirected(sys.stderr, 2, file.fileno()):
            yield entries
        file.seek(0)
        found = _ENTRY.findall(_DECORATION.sub("", file.read().decode(errors="replace")))
    entries += dict.fromkeys(LogEntry(one_line(text), level == "E") for level, text in found)
