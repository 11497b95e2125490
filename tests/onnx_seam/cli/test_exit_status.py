import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.support.models import build, save
from tests.support.processes import command, linux_only

pytestmark = [pytest.mark.slow, linux_only]
VERIFY = command("verifier", "model.onnx", "model.onnx", "--samples", 1)


@pytest.fixture(autouse=True)
def _a_model_that_earns_a_warning():
    save(build("y = Sub(x, x)"))


def redirected(words, redirection, **options):
    line = ["sh", "-c", f'exec "$@" {redirection}', "sh", *words]
    return subprocess.run(line, capture_output=True, text=True, **options)


@pytest.mark.parametrize(
    ("redirection", "cause"), [(">/dev/full", "No space left"), ("<&- >&-", "it is closed")]
)
@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_a_result_that_cannot_be_printed_is_no_verdict(redirection, cause, unbuffered):
    done = redirected(VERIFY, redirection, env=os.environ | {"PYTHONUNBUFFERED": unbuffered})
    *_, error, _remedy = done.stderr.splitlines()
    assert done.returncode == 2 and error.startswith(f"error: cannot print to standard output: {cause}")
    assert json.loads(Path("reports/model/report.json").read_text())["verdict"] == "exact"


@pytest.mark.parametrize("redirection", ["2>/dev/full", "2>&-"])
def test_without_standard_error_the_status_and_the_output_stand(redirection):
    done = redirected([*VERIFY, "--json"], redirection)
    assert done.returncode == 0 and "constant" in json.loads(done.stdout)["warnings"][0]
    for words in (["missing.onnx", "--cuts", "a"], ["--no-such-flag"]):
        done = redirected(command("partitioner", *words), redirection)
        assert (done.returncode, done.stdout) == (2, "")


@pytest.mark.parametrize(
    ("flag", "redirection", "unbuffered"),
    [("--help", ">/dev/full", ""), ("--help", ">/dev/full", "1"), ("--version", ">&-", "")],
)
def test_help_that_cannot_be_printed_says_so(flag, redirection, unbuffered):
    environment = os.environ | {"PYTHONUNBUFFERED": unbuffered}
    done = redirected(command("partitioner", flag), redirection, env=environment)
    assert done.returncode == 2 and done.stderr.startswith("error: cannot print to standard output")


def test_a_reader_that_stops_early_gets_the_usual_status_and_no_message():
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer) as pipe:
        done = subprocess.run(
            command("partitioner", "inspect", "model.onnx"), stdout=pipe, stderr=subprocess.PIPE
        )
    assert (done.returncode, done.stderr) == (141, b"")
