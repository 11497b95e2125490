"""Host an object in a child process, so that native code which crashes or hangs costs only one call.

`Worker` is what callers use. How the process is started and how requests travel is known only to
`_Connection`, the parent's end, and `serve`, the child's.
"""

from __future__ import annotations

import contextlib
import logging
import os
import pickle
import signal
import subprocess
import sys
import threading
from importlib import import_module
from pathlib import Path
from typing import Any

import onnx_seam
from onnx_seam.graph.storage.scratch import Scratch
from onnx_seam.util.errors import SeamError
from onnx_seam.util.messages import one_line
from onnx_seam.util.processes import end_with_parent, kill_with_descendants, time_limited
from onnx_seam.util.temporary import using_temporary_space

logger = logging.getLogger(__name__)

_MAX_LOG_LINE = 300


class WorkerError(SeamError):
    """A call gave no result. Raised as it is, it means that the method raised, and the worker lives on."""


class WorkerCrash(WorkerError):
    """The process died during a call."""


class WorkerTimeout(WorkerError):
    """A call ran out of time, and the process was ended."""


class Worker:
    """Calls the methods of an object that lives in a child process.

    `host` names the object's class as `module:Class`, so that only the child imports it, and `arguments`
    go to its constructor. The process starts on first use, and again, with a new object, after it has died.
    With `in_scratch_folder` its current folder is a temporary one, for libraries that leave files there.
    """

    def __init__(
        self, name: str, host: str, *arguments: object, start_seconds: float, in_scratch_folder: bool = False
    ) -> None:
        self.generation = 0  # changes whenever the hosted object's state is lost
        self._name, self._host, self._arguments = name, host, arguments
        self._start_seconds, self._in_scratch_folder = start_seconds, in_scratch_folder
        self._scratch = Scratch()
        self._connection: _Connection | None = None

    def start(self) -> None:
        """Start the process and create the object, unless it is running. Raises as `call` does."""
        if self._connection is not None:
            return
        logger.info("starting a worker for %s", self._name)
        folder = self._scratch.folder
        self._connection = _Connection(folder, cwd=folder if self._in_scratch_folder else None)
        try:
            self._request("start", (sys.path, self._host, self._arguments), self._start_seconds)
        except SeamError:
            self.stop()
            raise

    def call(self, method: str, *arguments: object, seconds: float) -> Any:
        """Return what the method returns. A SeamError that it raises is raised here, as is a WorkerError."""
        self.start()
        return self._request(method, arguments, seconds)

    def stop(self) -> None:
        if self._connection is not None:
            self._connection.close()
            self._connection = None
            self.generation += 1

    def _request(self, method: str, arguments: tuple[object, ...], seconds: float) -> Any:
        """Call a method in the worker and return its reply. A worker that is lost or late is stopped."""
        connection = self._connection
        assert connection is not None
        try:
            reply = connection.exchange((method, arguments), seconds)
        except BaseException as error:  # after an interrupt too, as the next reply would be this request's
            if isinstance(error, WorkerError):
                logger.info("lost the worker for %s in %s(): %s", self._name, method, error.cause)
            self.stop()
            raise
        if connection.has_timed_out:  # just after it replied
            self.stop()
        if isinstance(reply, SeamError):
            raise reply
        return reply


class _Connection:
    """The parent's end: a child process that runs `serve`, with its log and temporary files in `folder`."""

    def __init__(self, folder: Path, cwd: Path | None) -> None:
        search_path = [str(Path(onnx_seam.__file__).parents[1]), os.environ.get("PYTHONPATH")]
        variables = {"PYTHONPATH": os.pathsep.join(filter(None, search_path)), "TMPDIR": str(folder)}
        self._log, self._timed_out = folder / "log", threading.Event()
        self._is_killed = False
        with using_temporary_space():
            log = self._log.open("wb")
        with log:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                cwd=cwd,
                env=os.environ | variables,
                process_group=None if sys.platform == "win32" else 0,
            )

    @property
    def has_timed_out(self) -> bool:
        return self._timed_out.is_set()

    def exchange(self, request: object, seconds: float) -> Any:
        """Send a request and return the reply, or raise WorkerCrash or WorkerTimeout."""
        process, log_offset = self._process, self._log.stat().st_size
        assert process.stdin is not None and process.stdout is not None
        try:
            with time_limited(process.pid, seconds, self._time_out):
                pickle.dump(request, process.stdin)
                process.stdin.flush()
                return pickle.load(process.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            status = process.wait()
            if self.has_timed_out:
                raise WorkerTimeout(f"it did not finish in {seconds:g} s") from None
            raise WorkerCrash(self._describe_crash(status, log_offset)) from None

    def close(self) -> None:
        with contextlib.suppress(OSError), self._process:
            self._kill()

    def _time_out(self) -> None:
        """Kill the process from the timer's thread, which wakes the thread that awaits the reply."""
        self._timed_out.set()
        self._kill()

    def _kill(self) -> None:
        """End the process, and whatever it started, even if it has crashed and left that behind."""
        if sys.platform != "win32" and not self._is_killed:
            self._is_killed = True  # since its number may go to another process afterwards
            if self._process.poll() is None:  # some may have left its group
                kill_with_descendants(self._process.pid)
            with contextlib.suppress(OSError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()

    def _describe_crash(self, status: int, log_offset: int) -> str:
        """Say how the process ended, with the last line that it printed during the call."""
        how = f"signal {signal.Signals(-status).name}" if status < 0 else f"exit status {status}"
        printed = self._log.read_bytes()[log_offset:].decode(errors="replace").strip()
        last_line = printed.splitlines()[-1].strip()[-_MAX_LOG_LINE:] if printed else ""
        return f"it crashed ({how}){': ' if last_line else ''}{last_line}"


def serve() -> None:
    """Reply to each request, in the child. The first creates the object, and the rest call it."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what Ctrl-C does
    end_with_parent()
    host: Any = None
    with os.fdopen(os.dup(1), "wb") as replies:
        os.dup2(2, 1)  # what libraries print goes to the log, and not among the replies
        while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
            method, arguments = pickle.load(sys.stdin.buffer)
            try:
                if host is None:
                    host, reply = _create_host(*arguments), None
                else:
                    reply = getattr(host, method)(*arguments)
            except SeamError as error:
                reply = error
            except Exception as error:
                reply = WorkerError(one_line(error))
            pickle.dump(reply, replies)
            replies.flush()


def _create_host(search_path: list[str], host: str, arguments: tuple[object, ...]) -> Any:
    sys.path[:] = search_path  # so that it finds every module that the parent would
    module, _, name = host.partition(":")
    return getattr(import_module(module), name)(*arguments)
