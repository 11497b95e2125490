"""Where a backend's code runs: in this process, in a worker, or in the Python that `--python` starts."""

from __future__ import annotations

import contextlib
import hashlib
import os
import weakref
from collections.abc import Callable, Iterator, MutableMapping
from contextvars import ContextVar
from importlib.machinery import PathFinder
from pathlib import Path
from sys import path as search_path
from typing import Any

from onnx_seam.backends.time_limits import start_time_limit
from onnx_seam.graph.storage.scratch import Scratch
from onnx_seam.graph.storage.writer import Layout
from onnx_seam.toolchains.host import Host
from onnx_seam.util.errors import SetupError
from onnx_seam.util.temporary import using_temporary_space
from onnx_seam.workers.other_python import OtherPython
from onnx_seam.workers.worker import Worker

_HOST = f"{Host.__module__}:{Host.__name__}"


class LocalHost:
    """A `Host` in this process. The others are used in the same way."""

    def __init__(self) -> None:
        self._host = Host()
        self._files: weakref.WeakKeyDictionary[object, Scratch] = weakref.WeakKeyDictionary()

    @property
    def generation(self) -> int:
        """Changes whenever its backends and sessions are lost."""
        return 0

    def start(self) -> None:
        """Make it ready for calls."""

    def stop(self) -> None:
        """End its process, if it has one. A later call starts another."""

    def call(self, method: str, *arguments: object, seconds: float) -> Any:
        return getattr(self._host, method)(*arguments)

    def release(self, session: int) -> None:
        """Free a session. The garbage collector may call this at any moment."""
        self._host.release(session)

    def path_of(self, layout: Layout, owner: object) -> str:
        """Put files within the host's reach, for as long as `owner` lives. Return the first one's path."""
        scratch = self._files[owner] = Scratch()
        with using_temporary_space():
            layout.write(scratch.folder)
        return str(scratch.path(next(iter(layout.files))))

    def write_files(self, write: Callable[[str], list[str]], folder: Path) -> list[str]:
        """Have `write` fill an empty folder of the host's, and bring the files that it names to `folder`."""
        return write(str(folder))


class WorkerHost(LocalHost):
    """A host in a process of its own, so that a crash or a hang costs only one call."""

    def __init__(self, worker: Worker) -> None:
        super().__init__()
        self._worker, self._released = worker, list[int]()

    @classmethod
    def named(cls, name: str) -> WorkerHost:
        return cls(Worker(name, _HOST, start_seconds=start_time_limit(), scratch=Scratch()))

    @property
    def generation(self) -> int:
        return self._worker.generation

    def start(self) -> None:
        self._worker.start()

    def stop(self) -> None:
        self._worker.stop()

    def call(self, method: str, *arguments: object, seconds: float) -> Any:
        while self._released:
            self._worker.call("release", self._released.pop(), seconds=seconds)
        return self._worker.call(method, *arguments, seconds=seconds)

    def release(self, session: int) -> None:
        self._released.append(session)


class RemoteHost(WorkerHost):
    """A host in another Python, which shares no files with this one."""

    def __init__(self, command: str, module: Path | None) -> None:
        """`module` is that of a user's backend, to send along."""
        modules = {module.name: module.read_bytes()} if module else {}
        self.python = OtherPython(
            command, _HOST, modules, start_seconds=start_time_limit(), scratch=Scratch()
        )
        super().__init__(self.python)

    def path_of(self, layout: Layout, owner: object) -> str:
        digest = hashlib.sha256(repr(layout.sizes).encode())
        for chunk in (chunk for name in layout.files for chunk in layout.chunks(name)):
            digest.update(chunk)
        files = {name: layout.chunks(name) for name in layout.files}
        return f"{self.python.folder_with(digest.hexdigest(), files, owner)}/{next(iter(files))}"

    def write_files(self, write: Callable[[str], list[str]], folder: Path) -> list[str]:
        with self.python.output_folder() as remote_folder:
            names = write(remote_folder)
            for name in names:
                if Path(name).name != name or name.startswith("."):
                    raise SetupError(f"the other Python named a file {name!r}", "Check its backend.")
                with using_temporary_space():
                    self.python.fetch(name, folder / name)
        return names


_RemoteHosts = MutableMapping[tuple[int, str, Path | None], RemoteHost]  # by process, command and module
_in_use: _RemoteHosts = weakref.WeakValueDictionary()
_held: ContextVar[_RemoteHosts | None] = ContextVar("held", default=None)


def remote_host(command: str, reference: str) -> RemoteHost:
    """Return the host in a command's Python for the backend `module:Class`. Its users share one."""
    # Only a module that is a single file can be sent. A package must be installed there.
    found = PathFinder.find_spec(name := reference.partition(":")[0], [*search_path, os.getcwd()])
    is_one_file = found and "." not in name and Path(found.origin or "").name == f"{name}.py"
    module = Path(found.origin or "") if found and is_one_file else None
    key, held = (os.getpid(), command, module), _held.get()
    hosts = _in_use if held is None else held
    host = hosts.get(key)
    if host is None or (host.python.loss and held is None):
        host = hosts[key] = RemoteHost(command, module)
    return host


@contextlib.contextmanager
def holding_connections(*, closes: bool = True) -> Iterator[None]:
    """Keep each other Python that the block starts until the block ends.

    Unless it `closes` them then, each lasts for as long as a backend uses it.
    """
    held: _RemoteHosts = {}
    token = _held.set(held)
    try:
        yield
    finally:
        _held.reset(token)
        for host in held.values() if closes else ():
            host.stop()
