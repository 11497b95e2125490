import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"

from typing import NamedTuple

import pytest
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("tests.support")

settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.register_profile("long", settings.get_profile("quick"), max_examples=10_000, derandomize=False)
settings.load_profile("quick")


class Ran(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run(capfd):
    """Run `partition ...` or `verify ...` in this process."""
    from partitioner import cli as partition_cli
    from verifier import cli as verify_cli

    def command(name, *words):
        capfd.readouterr()
        try:
            status = {"partition": partition_cli, "verify": verify_cli}[name].main(list(map(str, words)))
        except SystemExit as stop:
            status = stop.code
        return Ran(status, *capfd.readouterr())

    return command


@pytest.fixture
def refused(run):
    """Run a command that must exit 2 with one message and leave nothing behind, and return the message."""

    def command(*words):
        before = sorted(os.listdir())
        status, out, err = run(*words)
        assert (status, out) == (2, "")
        assert err.startswith("error: ") and "\nerror: " not in err
        assert "Traceback" not in err
        assert "ONNX_SEAM_DEBUG" not in err
        assert len(err.splitlines()) >= 2, "a remedy follows the cause"
        assert sorted(os.listdir()) == before
        return err

    return command


@pytest.fixture
def three_parts():
    """model.onnx in ./parts: [a b] [c d] [e y], with w1, w2 and w3. `a` skips to the second part."""
    from partitioner import partition
    from tests.support.models import DYNAMIC, THREE_LAYERS, build, save

    partition(save(build(THREE_LAYERS, DYNAMIC)), cuts="b,d")
