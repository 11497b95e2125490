"""Host an object in a child process, so that native code which crashes or hangs costs only one call.

`Worker` is what callers use. `_Child` is the parent's end of the connection, and `serve` the child's.
"""

from __future__ import annotations

import contextlib
import logging
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from importlib import import_module
from pathlib import Path
from typing import IO, Any, Protocol

import onnx_seam
from onnx_seam.util import errors
from onnx_seam.util.errors import SeamError, WorkerCrash, WorkerError, WorkerTimeout
from onnx_seam.util.messages import one_line
from onnx_seam.util.processes import end_with_parent, kill_with_descendants, time_limited
from onnx_seam.workers import wire

logger = logging.getLogger(__name__)

_MAX_LOG_LINE = 300
_ERRORS = {name: kind for name, kind in vars(errors).items() if isinstance(kind, type)}
# It puts this package's folder in the place of the current one, whose files could hide any module.
_START = f"import sys; sys.path[0] = sys.argv[1]; from {__name__} import serve; serve()"


class Folder(Protocol):
    """The owner of a temporary folder, which it may make only when that is first needed."""

    @property
    def folder(self) -> Path: ...


class Connection(Protocol):
    """The way to a process that answers requests."""

    @property
    def is_expired(self) -> bool:
        """Whether the process has been ended, or is about to end, although no request has failed."""

    def exchange(self, request: object, seconds: float) -> Any:
        """Send a request, and return the reply as `answer` made it."""

    def close(self) -> None: ...


class Worker:
    """Calls the methods of an object that lives in a child process.

    `host` names the object's class as `module:Class`, so that only the child imports it, and `arguments`
    go to its constructor. The process starts on first use, and again, with a new object, after it has died.
    With `in_scratch_folder` its current folder is a temporary one, for libraries that leave files there.
    """

    def __init__(
        self,
        name: str,
        host: str,
        *arguments: object,
        start_seconds: float,
        scratch: Folder,
        in_scratch_folder: bool = False,
    ) -> None:
        self.generation = 0  # changes whenever the hosted object's state is lost
        self._name, self._host, self._arguments = name, host, arguments
        self._start_seconds, self._in_scratch_folder = start_seconds, in_scratch_folder
        self._scratch = scratch
        self._connection: Connection | None = None

    def start(self) -> None:
        """Start the process and create the object, unless it is running. Raises as `call` does."""
        if self._connection is not None and not self._connection.is_expired:
            return
        self.stop()
        logger.info("starting a worker for %s", self._name)
        self._connection = self._connect()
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

    def _connect(self) -> Connection:
        folder = self._scratch.folder
        return _Child(folder, cwd=folder if self._in_scratch_folder else None)

    def _request(self, method: str, arguments: tuple[object, ...], seconds: float) -> Any:
        """Call a method in the worker and return its result. A worker that is lost or late is stopped."""
        connection = self._connection
        assert connection is not None
        try:
            error_name, *content = connection.exchange((method, arguments), seconds)
        except BaseException as error:  # after an interrupt too, as the next reply would be this request's
            if isinstance(error, WorkerError):
                logger.info("lost the worker for %s in %s(): %s", self._name, method, error.cause)
            self.stop()
            raise
        if connection.is_expired:  # its time ran out just after it replied
            self.stop()
        if error_name:
            raise _ERRORS.get(error_name, WorkerError)(*map(str, content))
        return content[0]


class _Child:
    """The parent's end: a child process that runs `serve`, with its log and temporary files in `folder`."""

    def __init__(self, folder: Path, cwd: Path | None) -> None:
        self._log, self._timed_out = folder / "log", threading.Event()
        self._is_killed = False
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _START, Path(onnx_seam.__file__).parents[1]],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                cwd=cwd,
                env=os.environ | {"TMPDIR": str(folder)},
                start_new_session=True,
            )

    @property
    def is_expired(self) -> bool:
        return self._timed_out.is_set()

    def exchange(self, request: object, seconds: float) -> Any:
        """Send a request and return the reply, or raise WorkerCrash or WorkerTimeout."""
        process, log_offset = self._process, self._log.stat().st_size
        assert process.stdin is not None and process.stdout is not None
        try:
            with time_limited(process.pid, seconds, self._time_out):
                wire.send(process.stdin, request)
                return wire.receive(process.stdout)
        except (OSError, EOFError):
            ending = describe_ending(process.wait(), self._log, log_offset)
            if self._timed_out.is_set():
                raise WorkerTimeout(f"it did not finish in {seconds:g} s") from None
            raise WorkerCrash(f"it crashed {ending}") from None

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


def describe_ending(status: int, log: Path, offset: int = 0) -> str:
    """Say how a process ended, with the last line that it printed after an offset in its log."""
    how = f"signal {signal.Signals(-status).name}" if status < 0 else f"exit status {status}"
    printed = log.read_bytes()[offset:].decode(errors="replace").strip()
    last_line = printed.splitlines()[-1].strip()[-_MAX_LOG_LINE:] if printed else ""
    return f"({how}){': ' if last_line else ''}{last_line}"


def serve() -> None:
    """Reply to each request, in the child. The first creates the object, and the rest call it."""
    end_with_parent()
    host: Any = None

    def call(method: str, arguments: list[Any]) -> Any:
        nonlocal host
        if host is not None:
            return getattr(host, method)(*arguments)
        sys.path[:], reference, arguments = arguments  # so that it finds every module that the parent would
        module, _, name = reference.partition(":")
        host = getattr(import_module(module), name)(*arguments)
        return None

    with claimed_streams() as (requests, replies), contextlib.suppress(EOFError):
        while True:
            wire.send(replies, answer(call, *wire.receive(requests)))


@contextlib.contextmanager
def claimed_streams() -> Iterator[tuple[IO[bytes], IO[bytes]]]:
    """Keep standard input and output for requests and replies. What libraries print goes to the log."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the caller decides what Ctrl-C does
    with os.fdopen(os.dup(0), "rb") as requests, os.fdopen(os.dup(1), "wb") as replies:
        with open(os.devnull, "rb") as nothing:
            os.dup2(nothing.fileno(), 0)
        os.dup2(2, 1)
        yield requests, replies


def answer(function: Callable[..., object], *arguments: object) -> list[object]:
    """Return the reply to a call: None and its result, or else the name, cause and remedy of its error."""
    try:
        return [None, function(*arguments)]
    except SeamError as error:
        name = next(kind.__name__ for kind in type(error).__mro__ if kind.__name__ in _ERRORS)
        return [name, error.cause, error.remedy]
    except Exception as error:
        return [WorkerError.__name__, one_line(error)]
