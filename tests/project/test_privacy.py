import os
import subprocess
import sys

import pytest

from tests.support.models import THREE_LAYERS, build, save

WATCHED = """
import os, sys
def watch(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.sendto",
                 "urllib.Request", "pickle.find_class"):
        os._exit(print(event, arguments, flush=True) or 9)
    if event == "import" and arguments[0] == "onnxruntime" and os.environ.get("ORT_DISABLE_TELEMETRY") != "1":
        os._exit(8)
sys.addaudithook(watch)
from partitioner import partition
from verifier import verify
partition("model.onnx", parts=2)
assert verify("model.onnx", "parts", backend="openvino", report="report").passed
assert "openvino_telemetry" not in sys.modules
"""


@pytest.mark.slow
def test_telemetry_is_off_by_default_and_nothing_connects_or_unpickles():
    """The hook ends the process before any such call, or an unguarded import of onnxruntime, can happen."""
    save(build(THREE_LAYERS))
    environment = {key: value for key, value in os.environ.items() if key != "ORT_DISABLE_TELEMETRY"}
    done = subprocess.run([sys.executable, "-c", WATCHED], capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stdout + done.stderr
