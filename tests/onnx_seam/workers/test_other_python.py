"""--python: a backend in another Python, on this machine or behind a real sshd."""

import ast
import getpass
import logging
import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import onnx_seam
from onnx_seam.backends.base import BackendNote
from onnx_seam.workers import other_python
from partitioner import SeamError, partition
from tests.support import plugged
from tests.support.availability import unavailable
from tests.support.hexagon import QNN
from tests.support.judge import run_plain
from tests.support.messages import facts
from tests.support.models import IO, THREE_LAYERS, build, change_weight, normal, save
from tests.support.processes import eventually
from verifier import Chain, verify

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")]

PACKAGE = Path(onnx_seam.__file__).parent
HIDING = """
import sys

class Hidden:
    def find_spec(name, *_):
        if name.partition(".")[0] in ("onnx", "google", "ml_dtypes", "filelock", "rich", "tests", "verifier"):
            raise ModuleNotFoundError(f"No module named {name!r}")

sys.meta_path.insert(0, Hidden)
"""


@pytest.fixture
def board():
    """The command for a Python that lacks onnx, in a folder of its own, after a login script's banner."""
    for folder in ("board/tmp", "board/site"):
        Path(folder).mkdir(parents=True)
    home = Path("board").absolute()
    (home / "site/sitecustomize.py").write_text(HIDING)
    (home / "python").write_text(
        f'#!/bin/sh\necho "Welcome"\ncd {home}\nexport TMPDIR={home}/tmp PYTHONPATH={home}/site\n'
        f'export ORT_DISABLE_TELEMETRY=1\necho $$ >> pids\nexec {sys.executable} "$@"\n'
    )
    (home / "python").chmod(0o755)
    shutil.copyfile(plugged.__file__, "own_backend.py")
    partition(save(build(THREE_LAYERS, IO)), ops="npu=MatMul")
    return str(home / "python")


def events():
    log = Path("board/events.log")
    return [line.split() for line in log.read_text().splitlines()] if log.exists() else []


def is_cleared():
    """Whether every process that ran on the board has ended, and its temporary folder is empty."""

    def is_running(pid):
        try:
            return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
        except OSError:
            return False

    pids = {*Path("board/pids").read_text().split(), *(event[1] for event in events())}
    return not any(map(is_running, pids)) and not os.listdir("board/tmp")


def test_what_is_sent_needs_only_numpy_and_python_3_9():
    sent = {path for pattern in other_python.SENT_MODULES for path in PACKAGE.glob(pattern)}
    modules = {
        ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")
        for path in sent
    }
    trees = [ast.parse(path.read_text(), feature_version=(3, 9)) for path in sent]
    nodes = [node for tree in trees for node in ast.walk(tree)]
    imported = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    imported |= {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    foreign = {name for name in imported - modules if name.partition(".")[0] not in sys.stdlib_module_names}
    assert foreign == {"numpy", "onnxruntime"}


def test_parts_run_there_once_sent_and_the_report_names_the_machine(board, caplog):
    caplog.set_level(logging.INFO, other_python.__name__)
    result = verify(
        "model.onnx", "parts", backend="npu=own_backend:Plain", provider="npu=slow", python={"npu": board}
    )
    assert result.passed and is_cleared() and Path("board/pids").read_text().count("\n") == 1
    assert len([line for line in caplog.messages if line.startswith("sending")]) == 3  # the npu's parts
    assert "Linux" in facts(result.notes, BackendNote.ELSEWHERE)["machine"]
    assert "Python 3." in result.run["versions"]["for npu"]
    for part in result.parts:
        assert (
            (part.seconds >= 0.2 and part.transfer_seconds > 0)
            if part.device == "npu"
            else not part.transfer_seconds
        )


def test_a_fault_is_found_there_and_names_stay_text(board):
    model = build(THREE_LAYERS, IO)
    model.graph.output[0].name = model.graph.node[-1].output[0] = "$(touch hit); `touch hit` '\"\n"
    partition(save(model, "$(touch hit).onnx"), "a b; touch hit", cuts="b")
    assert verify("$(touch hit).onnx", "a b; touch hit", python=board).verdict == "exact"
    change_weight("a b; touch hit/part_1.onnx", "w2", lambda w: w * 1.1)
    assert verify("$(touch hit).onnx", "a b; touch hit", python=board).blame.node == "MatMul_c"
    assert not list(Path().rglob("hit")) and is_cleared()


def test_qualcomm_compiles_there_and_a_chain_runs_the_files_there(board, run):
    status, out, _ = run(
        "partition", "model.onnx", "--provider", QNN, "--python", f"npu={board}", "--compile", "--force"
    )
    assert status == 0 and is_cleared() and len(list(Path("parts").glob("*.bin"))) == 1
    assert "ran from their compiled files" in run(*shlex.split(out.rpartition("Next: ")[2])).out
    chain, feed = Chain("parts", python={"npu": board}), {"x": normal(2, 4)}
    np.testing.assert_allclose(chain.run(None, feed)[0], run_plain("model.onnx", feed)["y"], atol=0.02)
    assert not is_cleared() and chain.warnings == []
    del chain
    eventually(is_cleared)


def test_a_command_is_never_taken_from_a_manifest(board):
    partition("model.onnx", backend="npu=own_backend:Plain", python={"npu": board}, force=True)
    Path("board/pids").unlink()
    result = verify("model.onnx", "parts")
    assert result.verdict == "inconclusive" and board in result.advice[0] and not Path("board/pids").exists()


@pytest.mark.parametrize(("mode", "words"), [("crashes", "SIGSEGV"), ("hangs", "did not finish in 1 s")])
def test_a_crash_or_a_hang_there_is_an_error_and_leaves_nothing(board, monkeypatch, mode, words):
    monkeypatch.setenv("ONNX_SEAM_COMPILE_SECONDS", "0.1")
    monkeypatch.setattr(
        "onnx_seam.backends.adapter.time_limit", lambda *_: type("Limit", (), {"load": 60, "run": 1})
    )
    with pytest.raises(SeamError, match=words):
        verify(
            "model.onnx",
            "parts",
            backend="npu=own_backend:Plain",
            provider=f"npu={mode}",
            python={"npu": board},
        )
    assert is_cleared()


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("/no/such/python", "cannot run '/no/such/python'"),
        ("sh -c 'echo denied >&2; exit 255' --", "did not start Python (exit status 255): denied"),
        (f"{sys.executable} -S", "No module named 'numpy'"),
        ("ssh 'board", "is no command"),
    ],
)
def test_a_command_that_starts_no_usable_python_is_named(refused, monkeypatch, command, words):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    assert words in refused("verify", save(build(THREE_LAYERS)), "model.onnx", "--python", f"cpu={command}")


@pytest.fixture
def ssh(board):
    """The command that reaches the board's Python through an sshd on 127.0.0.1, with keys of its own."""
    places = f"/usr/sbin{os.pathsep}{PACKAGE.parent / '.cache/sshd/usr/sbin'}"
    if not ((sshd := shutil.which("sshd", path=places)) and shutil.which("ssh")):
        unavailable("OpenSSH is not installed")
    here = Path.cwd()
    for key in ("host_key", "user_key"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    Path("sshd_config").write_text(
        f"ListenAddress 127.0.0.1:{port}\nHostKey {here}/host_key\nAuthorizedKeysFile {here}/user_key.pub\n"
        "StrictModes no\nPidFile none\nPasswordAuthentication no\nKbdInteractiveAuthentication no\n"
    )
    Path("known_hosts").write_text(f"[127.0.0.1]:{port} {Path('host_key.pub').read_text()}")
    with subprocess.Popen([sshd, "-D", "-e", "-f", here / "sshd_config"], stderr=subprocess.PIPE) as server:
        try:
            assert b"listening" in (line := server.stderr.readline()), line
            options = f"-F /dev/null -o BatchMode=yes -o UserKnownHostsFile={here}/known_hosts"
            options += f" -o IdentitiesOnly=yes -i {here}/user_key"
            client = f"ssh {options} -p {port} {getpass.getuser()}@127.0.0.1"
            yield f"""sh -c 'echo $$ > {here}/ssh.pid; exec "$@"' -- {client} {board}"""
        finally:
            server.terminate()


def test_verify_runs_over_ssh(ssh, run):
    status, out, _ = run("verify", "model.onnx", "parts", "--python", f"npu={ssh}")
    assert status == 0 and "with onnxruntime 1." in out and is_cleared()


@pytest.mark.parametrize(
    ("cut", "words"), [(signal.SIGKILL, "signal SIGKILL"), (signal.SIGSTOP, "silent for 5 s")]
)
def test_a_connection_that_is_cut_in_a_run_is_an_error_and_leaves_nothing(ssh, run, monkeypatch, cut, words):
    def cut_it():
        eventually(lambda: any(event[0] == "run" for event in events()))
        os.kill(int(Path("ssh.pid").read_text()), cut)

    monkeypatch.setattr(other_python, "SILENCE_SECONDS", 5)
    (cutter := threading.Thread(target=cut_it)).start()
    flags = "--backend", "npu=own_backend:Plain", "--provider", "npu=hangs", "--python", f"npu={ssh}"
    status, out, err = run("verify", "model.onnx", "parts", *flags)
    cutter.join()
    assert (status, out) == (2, "") and "was lost" in err and words in err
    eventually(is_cleared)
    assert not Path(f"/proc/{Path('ssh.pid').read_text().strip()}").exists()


def test_the_other_side_ends_by_itself_once_it_hears_nothing(board):
    code = "import sys; from onnx_seam.workers import relay; relay.IDLE_SECONDS = 0.1; relay.serve('.')"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], cwd=PACKAGE.parent, **pipes) as process:
        assert process.wait(60) == 1 and process.stdout.read() == b"onnx-seam is ready\n"
