"""Any backend in a worker process, so that a compiler which crashes or hangs costs only the one request."""

from __future__ import annotations

import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from onnx import ModelProto

from onnx_seam.backends.adapter import FileBackend, as_file
from onnx_seam.backends.base import BackendChoice
from onnx_seam.backends.hosts import LocalHost, WorkerHost, remote_host
from onnx_seam.backends.registry import create_backend, file_class_of, is_built_in
from onnx_seam.graph.storage.model import Model
from onnx_seam.graph.storage.reader import load_model
from onnx_seam.graph.storage.writer import Layout
from onnx_seam.graph.tensors import Values
from onnx_seam.workers import wire


class Isolated:
    """One host for a backend, which may be created there with several settings. It starts on first use."""

    def __init__(self, choice: BackendChoice) -> None:
        self._choice = choice
        self._host: LocalHost | None = None
        self._backends: dict[BackendChoice, FileBackend] = {}

    def backend(self, choice: BackendChoice | None = None) -> FileBackend:
        """Return the backend, with the settings of `choice` if that is given. Raise if it cannot be used."""
        choice = choice or self._choice
        if choice not in self._backends:
            own = file_class_of(choice)
            reference = own or f"{__name__}:{_InMemory.__name__}"
            self._host = self._host or (
                remote_host(choice.python, reference) if choice.python else WorkerHost.named(str(choice))
            )
            self._backends[choice] = FileBackend(
                choice,
                reference,
                choice.keywords(with_settings=is_built_in(choice.name)),
                self._host,
                tolerates_crashes=True,
                lay_out=as_file if own else _without_weights,
            )
        return self._backends[choice]

    def stop(self) -> None:
        if self._host:
            self._host.stop()


def _without_weights(model: Model) -> Layout:
    """Lay out a file with a model's graph, and only the places of its weights, which stay where they are."""
    content = io.BytesIO()
    wire.send(content, (model.proto.SerializeToString(), model.name, model.path.absolute(), model.root))
    return Layout({"model": [content.getvalue()]})


def _read_model(file: str) -> Model:
    with open(file, "rb") as content:
        proto, name, path, root = wire.receive(content)
    return Model(ModelProto.FromString(proto), name, Path(path), Path(root), {})


class _InMemory:
    """Gives the public interface, in the worker, to a backend that takes a Model and not its file."""

    def __init__(self, provider: str | None = None, *, settings: Mapping[str, Any], **options: str) -> None:
        self._backend = create_backend(BackendChoice.of(provider, options, settings))
        self.description = self._backend.description

    def load(self, path: str) -> _Session:
        return _Session(self._backend.load(_read_model(path)))

    def load_compiled(self, path: str) -> _Session:
        return _Session(self._backend.load(load_model(path)))

    def compile(self, path: str, prefix: str) -> str:
        return self._backend.compile(_read_model(path), Path(prefix))[0]

    def refusal_reasons(self, path: str) -> list[str]:
        return self._backend.refusal_reasons(_read_model(path))


class _Session:
    def __init__(self, session: Any) -> None:
        self._session, self.placements = session, getattr(session, "placements", list)

    def run(self, names: Sequence[str], feeds: Values) -> Any:
        return self._session.run(feeds)
