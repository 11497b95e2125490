"""A worker in the Python that a user's command starts: a vendor's environment, or a board over ssh.

That Python is sent the few modules that it needs, and runs `relay.py`. All goes over the command's standard
input and output, and the only words that are added to the command are fixed ones.
"""

from __future__ import annotations

import contextlib
import logging
import os
import subprocess
import threading
import time
import weakref
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import onnx_seam
from onnx_seam.util.errors import SeamError, SetupError, WorkerCrash, WorkerError, WorkerTimeout
from onnx_seam.util.messages import split_command
from onnx_seam.util.processes import kill_with_descendants
from onnx_seam.workers import relay, wire
from onnx_seam.workers.worker import Connection, Folder, Worker, describe_ending

logger = logging.getLogger(__name__)

SENT_MODULES = (
    "__init__.py workers/*.py toolchains/*.py util/__init__.py util/errors.py util/imports.py "
    "util/messages.py util/paths.py util/processes.py"
).split()
SILENCE_SECONDS = 60  # with no byte in either direction, after which the connection counts as lost
_ENDING_SECONDS = 5
_CHUNK = 1 << 22
_KEPT_BYTES = 1 << 30  # of files that nothing uses, since a board's temporary folder may be its memory
# ssh passes its arguments through a shell, and other commands do not. Read either way, this runs one line.
_RUN_A_LINE = r""""exec(input())" '\'' and exec(input()) #'"""
_BOOTSTRAP = """
import sys
sys.path[:] = [entry for entry in sys.path if entry]
if sys.version_info < (3, 9):
    sys.exit("it is Python %d.%d, and 3.9 is needed" % sys.version_info[:2])
import pathlib, tempfile
sys.dont_write_bytecode = True
with tempfile.TemporaryDirectory(prefix="onnx-seam-") as folder:
    for name, data in SOURCES.items():
        path = pathlib.Path(folder, "code", name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
    sys.path.insert(0, str(pathlib.Path(folder, "code")))
    from onnx_seam.workers.relay import serve
    serve(folder)
"""
_CHECK_COMMAND = "Check that the command starts Python 3.9 or later, with NumPy, and asks no question."


class OtherPython(Worker):
    """Calls the methods of an object in another Python, and keeps files there for it.

    A crash or a hang of the object raises as in any worker. A lost connection is a SetupError, from then on.
    """

    def __init__(
        self, command: str, host: str, modules: Mapping[str, bytes], *, start_seconds: float, scratch: Folder
    ) -> None:
        """`modules` are sources to send along, by their files' names."""
        super().__init__(command, host, start_seconds, start_seconds=start_seconds, scratch=scratch)
        self.loss: SetupError | None = None
        self._modules, self._lock = modules, threading.RLock()
        self._folders: dict[str, tuple[str, int]] = {}  # the path and bytes of each, the latest used last
        self._owners: weakref.WeakKeyDictionary[object, str] = weakref.WeakKeyDictionary()

    def start(self) -> None:
        with self._lock:
            if self.loss:
                raise self.loss
            super().start()

    def call(self, method: str, *arguments: object, seconds: float) -> Any:
        try:
            return self._relay("forward", method, arguments, seconds)
        except (WorkerCrash, WorkerTimeout):
            self.generation += 1
            raise

    def stop(self) -> None:
        with self._lock:
            super().stop()
            self._folders.clear()

    def folder_with(self, key: str, files: Mapping[str, Iterable[bytes | memoryview]], owner: object) -> str:
        """Return the path of a folder there with these files. Those of one `key` are sent only once.

        The folder stays for at least as long as `owner` does.
        """
        with self._lock:
            self.start()
            self._owners[owner] = key
            if key not in self._folders:
                self._make_room()
                logger.info("sending %s to %s", ", ".join(files), self._name)
                path, size = self._on_files("make_folder", key), 0
                for name, chunks in files.items():
                    for data in _in_chunks(chunks):
                        self._on_files("append", f"{key}/{name}", data)
                        size += len(data)
                self._folders[key] = path, size
            self._folders[key] = self._folders.pop(key)
            return self._folders[key][0]

    @contextlib.contextmanager
    def output_folder(self) -> Iterator[str]:
        """Yield the path of an empty folder there, whose files `fetch` brings here."""
        with self._lock:
            yield self._on_files("make_folder", "output")
            self._on_files("remove_folder", "output")

    def fetch(self, name: str, target: Path) -> None:
        with target.open("wb") as file:
            while data := self._on_files("read", f"output/{name}", file.tell(), _CHUNK):
                file.write(data)

    def _make_room(self) -> None:
        used = set(self._owners.values())
        unused = {key: size for key, (_, size) in self._folders.items() if key not in used}
        while sum(unused.values()) > _KEPT_BYTES:
            key = next(iter(unused))
            del unused[key], self._folders[key]
            self._on_files("remove_folder", key)

    def _on_files(self, method: str, *arguments: object) -> Any:
        try:
            return self._relay(method, *arguments)
        except WorkerError as error:
            raise SetupError(
                f"cannot keep a file where {self._name!r} runs: {error.cause}",
                "Free some space there, or name another folder with env TMPDIR=... in the command.",
            ) from None

    def _relay(self, method: str, *arguments: object) -> Any:
        with self._lock:
            try:
                return super().call(method, *arguments, seconds=SILENCE_SECONDS)
            except SetupError as error:
                self.loss = self.loss or (error if self._connection is None else None)
                raise

    def _connect(self) -> Connection:
        package = Path(onnx_seam.__file__).parent
        paths = (path for pattern in SENT_MODULES for path in package.glob(pattern))
        sources = {path.relative_to(package.parent).as_posix(): path.read_bytes() for path in paths}
        return _Command(self._name, {**self._modules, **sources}, self._scratch, self._start_seconds)


def _in_chunks(pieces: Iterable[bytes | memoryview]) -> Iterator[bytes]:
    """Join pieces, so that few calls carry them. Even none give one chunk."""
    data = bytearray()
    for piece in pieces:
        data += piece
        if len(data) >= _CHUNK:
            yield bytes(data)
            data.clear()
    yield bytes(data)


def _command_words(command: str) -> list[str]:
    """Split a command as a shell would. The path of a program may hold spaces, though."""
    try:
        first, *rest = [command] if os.path.isfile(command) else split_command(command)
    except ValueError:
        raise SeamError(
            f"--python has {command!r}, which is no command",
            'Write it as --python npu=/opt/vendor/bin/python or --python "npu=ssh pi@board python3".',
        ) from None
    return [os.path.expanduser(first), *rest]


class _Command:
    """The caller's end of the connection to a relay."""

    def __init__(self, command: str, sources: Mapping[str, bytes], scratch: Folder, seconds: float) -> None:
        self._command, self._log = command, scratch.folder / "log"
        self._silent_seconds, self._is_given_up, self._last_request = 0, False, time.monotonic()
        try:
            with self._log.open("wb") as log:
                self._process = subprocess.Popen(
                    [*_command_words(command), "-c", _RUN_A_LINE],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=log,
                    env=os.environ | {"TMPDIR": str(scratch.folder)},
                )
        except OSError as error:
            raise SetupError(f"cannot run {command!r}: {error.strerror}", _CHECK_COMMAND) from None
        self.close = weakref.finalize(self, _end, self._process, scratch)
        assert self._process.stdin is not None and self._process.stdout is not None
        self._requests, self._replies = self._process.stdin, self._process.stdout
        with self._watched(seconds, f"{command!r} did not start Python", _CHECK_COMMAND):
            self._requests.write(f"exec({_BOOTSTRAP!r}, {{'SOURCES': {sources!a}}})\n".encode())
            self._requests.flush()
            # A login script may print something first.
            if not any(line.endswith(relay.READY) for line in self._replies):
                raise EOFError

    @property
    def is_expired(self) -> bool:
        return time.monotonic() - self._last_request > relay.IDLE_SECONDS - SILENCE_SECONDS

    def exchange(self, request: object, seconds: float) -> Any:
        """Send a request and return the reply. The relay limits its time; `seconds` limits only silence."""
        remedy = "Check the other machine and the way to it, and run again."
        with self._watched(seconds, f"the connection to {self._command!r} was lost", remedy):
            wire.send(self._requests, request, self._note_progress)
            while (reply := wire.receive(self._replies, self._note_progress)) is None:
                pass  # a sign of life
        self._last_request = time.monotonic()
        return reply

    def _note_progress(self) -> None:
        self._silent_seconds = 0

    @contextlib.contextmanager
    def _watched(self, seconds: float, what: str, remedy: str) -> Iterator[None]:
        """Raise SetupError if the command ends during the block, or is silent for `seconds`."""
        is_done = threading.Event()

        def watch() -> None:
            # It counts seconds and does not read the clock, as this process may have been suspended.
            while not is_done.wait(1):
                self._silent_seconds += 1
                if self._silent_seconds >= seconds:
                    self._is_given_up = True
                    kill_with_descendants(self._process.pid)
                    break

        self._note_progress()
        threading.Thread(target=watch, daemon=True).start()
        try:
            yield
        except BaseException as error:
            is_done.set()
            self.close()
            if not isinstance(error, (OSError, EOFError, ValueError)):
                raise
            ending = describe_ending(self._process.returncode, self._log)
            why = f"(it was silent for {seconds:g} s)" if self._is_given_up else ending
            raise SetupError(f"{what} {why}", remedy) from None
        finally:
            is_done.set()


def _end(process: subprocess.Popen[bytes], _scratch: Folder) -> None:
    """Hang up, which makes the relay clear up and end. Being an argument keeps the folder until then."""
    for stream in filter(None, (process.stdout, process.stdin)):
        with contextlib.suppress(OSError):
            stream.close()
    try:
        process.wait(_ENDING_SECONDS)
    except subprocess.TimeoutExpired:
        kill_with_descendants(process.pid)
        process.wait()
