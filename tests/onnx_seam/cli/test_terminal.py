"""What -v prints, how it shares standard error with the progress bar, and tables on a terminal."""

import contextlib
import json
import logging
import os
import re
import subprocess
import sys

import pytest

from onnx_seam.cli.terminal import print_table, show_logs
from partitioner import commands, partition
from tests.support.processes import command, linux_only
from verifier import verify

LOG_LINE = re.compile(r"^\[ *\d+\.\ds\] (.*)$", re.MULTILINE)
LOGGERS = [logging.getLogger(name) for name in ("", "onnx_seam", "partitioner", "verifier")]
logger = logging.getLogger("partitioner.test")


@pytest.mark.usefixtures("three_parts")
@pytest.mark.parametrize(
    "line",
    [
        "partition model.onnx --cuts b --force",
        "partition inspect model.onnx",
        "partition extract model.onnx --outputs b -o piece.onnx",
        "partition merge parts -o whole.onnx",
        "verify model.onnx parts",
    ],
)
def test_every_command_logs_only_when_asked_and_json_stays_whole(run, line):
    before = [(each.level, each.propagate, list(each.handlers)) for each in LOGGERS]
    verbose, quiet = run(*line.split(), "--json", "-v"), run(*line.split(), "--json")
    assert LOG_LINE.search(verbose.err) and not LOG_LINE.search(quiet.err)
    assert verbose.status == 0 and json.loads(verbose.out).keys() == json.loads(quiet.out).keys()
    assert [(each.level, each.propagate, each.handlers) for each in LOGGERS] == before


@pytest.mark.parametrize(
    ("line", "shown"),
    [
        ("extract m -o f --verbose", ["info"]),
        ("-v extract m -o f", ["info"]),
        ("extract m -o f --inputs -v", ["info"]),
        ("extract m -o f --inputs -vv", ["info", "debug"]),
        ("-v extract m -o f -v", ["info", "debug"]),
        ("extract m -o f --inputs -value", []),
    ],
)
def test_the_flag_may_stand_anywhere_and_turns_on_our_logs_alone(run, monkeypatch, line, shown):
    def extract(**_):
        logger.info("info")
        logger.debug("debug")
        logging.getLogger("onnxscript").info("another library's")

    monkeypatch.setattr(commands, "extract", extract)
    status, _, err = run("partition", *line.split())
    assert (status, LOG_LINE.findall(err), len(err.splitlines())) == (0, shown, len(shown))


@pytest.mark.usefixtures("three_parts")
def test_more_samples_make_no_more_lines(run):
    few, many = (run("verify", "model.onnx", "parts", "-v", "--samples", count).err for count in (3, 12))
    assert len(LOG_LINE.findall(few)) == len(LOG_LINE.findall(many)) > 1


@pytest.mark.slow
@pytest.mark.usefixtures("three_parts")
def test_the_real_command_logs_from_its_child_process():
    done = subprocess.run(command("verifier", "model.onnx", "parts", "-v"), capture_output=True, text=True)
    assert done.returncode == 0 and LOG_LINE.search(done.stderr) and not LOG_LINE.search(done.stdout)


@pytest.mark.usefixtures("three_parts")
def test_the_library_logs_and_prints_nothing(capfd, caplog):
    with caplog.at_level(logging.INFO):
        partition("model.onnx", cuts="b", force=True)
        verify("model.onnx", "parts")
    assert caplog.records and capfd.readouterr() == ("", "")


def test_a_name_cannot_steer_the_terminal_or_forge_a_line(capfd):
    with show_logs(1):
        logger.info("trying %s", "\x1b[2J\nerror: 100%s")
    assert LOG_LINE.fullmatch(capfd.readouterr().err.rstrip())[1] == r"trying \x1b[2J\nerror: 100%s"


UNDER_A_BAR = """
import logging
from onnx_seam.cli import terminal
from onnx_seam.util.progress import with_progress

terminal._QUIET_SECONDS = 0
with terminal.show_logs(1), terminal.show_progress():
    for _ in with_progress(range(1), "Reading [/part]", 1):
        logging.getLogger("verifier").info("trying [bold]node")
"""


@linux_only
def test_on_a_terminal_a_line_goes_above_the_bar_and_neither_is_markup():
    screen, terminal = os.openpty()
    environment = os.environ | {"TERM": "xterm"}
    done = subprocess.run([sys.executable, "-c", UNDER_A_BAR], stderr=terminal, env=environment)
    os.close(terminal)
    printed = b""
    with open(screen, "rb", buffering=0) as file, contextlib.suppress(OSError):  # which marks the end
        while chunk := file.read(4096):
            printed += chunk
    erased_line_then_log_then_bar = rb"\x1b\[2K\[ *\d+\.\ds\] trying \[bold\]node\r\nReading \[/part\]"
    assert done.returncode == 0 and re.search(erased_line_then_log_then_bar, printed), printed


def test_on_a_terminal_a_table_holds_no_markup(capsys, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    print_table(("tensor", ">count"), [(["[bold]a", "b"], 3)])
    assert [line.split() for line in capsys.readouterr().out.splitlines()[1:]] == [["[bold]a", "3"], ["b"]]
