"""Profiles, suites, tolerance files and subgraph lists are all decoded by `read_text`."""

from pathlib import Path

import pytest

from onnx_seam.util.errors import SeamError
from onnx_seam.util.textfiles import read_text


@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("text", ["# caf\u00e9\r\nrtol = 1\r", "\r\n[a]", ""])
def test_text_is_read_with_or_without_a_byte_order_mark(text, encoding, mark):
    Path("file").write_bytes((mark + text).encode(encoding))
    assert read_text(Path("file")) == text.replace("\r\n", "\n").replace("\r", "\n")


def test_another_encoding_is_refused_with_the_line():
    Path("file").write_bytes("a = 1\n# caf\u00e9\n".encode("cp1252"))
    with pytest.raises(SeamError, match="line 2: not UTF-8 or UTF-16"):
        read_text(Path("file"))
