import shlex
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from onnx_seam.util import messages
from onnx_seam.util.imports import missing_extra
from tests.support.models import TWO_LAYERS, build, change_weight, save
from verifier import verify
from verifier.report.text import reproducer_command

ROOT = Path(__file__).parents[3]


@pytest.fixture
def _on_windows(monkeypatch):
    monkeypatch.setattr(messages, "sys", SimpleNamespace(platform="win32"))


@pytest.mark.skipif(sys.platform == "win32", reason="quotes for a POSIX shell")
def test_a_posix_shell_gets_the_words_back():
    words = ["verify", "it's here.onnx", "", "x:[1,3]", "$HOME", "a\\b"]
    assert shlex.split(messages.command_line(*words)) == words


@pytest.mark.usefixtures("_on_windows")
@pytest.mark.parametrize(
    ("word", "typed"),
    [
        (r"C:\models\net.onnx", r"C:\models\net.onnx"),
        (r"C:\my models\net.onnx", r'"C:\my models\net.onnx"'),
        ("my parts\\", r'"my parts\\"'),
        ("R&D(1)", '"R&D(1)"'),
        ("x:[1,3]", '"x:[1,3]"'),
        ("it's", '"it\'s"'),
        (r"a\"b", r'"a\\\"b"'),
        ("", '""'),
    ],
)
def test_windows_gets_double_quotes_where_its_shells_need_them(word, typed):
    assert messages.command_line("partition", word) == f"partition {typed}"


@pytest.mark.usefixtures("_on_windows")
def test_every_printed_command_is_quoted_for_the_platform(run, refused):
    source = save(build(TWO_LAYERS + "  z = Add(cut, x)", "(float[2,4] x) => (float[2,4] z)"), "my net.onnx")
    start = 'python -m verifier "my net.onnx" "my parts"'
    assert f"Next: {start}\n" in run("partition", source, "--cuts", "cut", "-o", "my parts").out
    change_weight("my parts/part_0.onnx", "w1", lambda w: w * 2)
    result = verify(source, "my parts", report="my report")
    assert result.run["command"] == start
    assert reproducer_command(result).startswith('python -m verifier "my report')
    assert 'extract "my net.onnx"' in refused("partition", "extract", source, "--inputs", "cut", "-o", "s")
    assert 'inspect "my net.onnx" --find "*ghost*"' in refused("partition", source, "--cuts", "ghost")
    Path("pins.toml").write_text('[devices.npu]\nops = ["Tanh"]\npin = ["ghost"]')
    assert 'inspect "my net.onnx" --find "*"' in refused("partition", source, "--devices", "pins.toml")
    assert missing_extra("dask", "cluster").remedy.endswith('pip install ".[cluster]" does in a clone.')


def test_nothing_else_quotes_for_a_shell():
    sources = [
        path
        for package in ("onnx_seam", "partitioner", "verifier")
        for path in (ROOT / package).rglob("*.py")
    ]
    assert [path.name for path in sources if "shlex" in path.read_text("utf-8")] == ["messages.py"]
