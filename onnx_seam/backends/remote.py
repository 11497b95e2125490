"""A backend in a worker process, so that a compiler which crashes or hangs costs only the one request."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from onnx import ModelProto

from onnx_seam.backends.base import BackendChoice, NodePlacement
from onnx_seam.backends.registry import capabilities_of, create_backend
from onnx_seam.backends.time_limits import TIME_LIMIT_VARIABLE, start_time_limit, time_limit
from onnx_seam.backends.worker import Worker, WorkerError, WorkerTimeout
from onnx_seam.graph.storage.model import Model
from onnx_seam.graph.tensors import Values
from onnx_seam.util.errors import LoadError, RunError, SeamError, SetupError
from onnx_seam.util.messages import Message

_Serialized = tuple[bytes, str, Path, Path]


class CompileTimeout(LoadError):
    """A load ran out of time."""


class RemoteBackend:
    """Loads and runs models in a worker, whose crashes and timeouts become LoadError and RunError."""

    def __init__(self, choice: BackendChoice) -> None:
        self._choice = choice
        self._worker = Worker(
            str(choice), f"{__name__}:SessionHost", choice, start_seconds=start_time_limit()
        )
        self._handles = itertools.count()
        self._released: list[int] = []  # handles of sessions that the worker has yet to free

    @property
    def generation(self) -> int:
        """Changes whenever the worker's sessions are lost."""
        return self._worker.generation

    def start(self) -> None:
        """Start the worker, and raise if the backend cannot be used at all."""
        try:
            self._worker.start()
        except WorkerTimeout as error:
            cause = f"starting {self._choice}: {error.cause}"
            raise SeamError(cause, f"If it needs longer, set {TIME_LIMIT_VARIABLE}.") from error
        except SeamError as error:
            remedy = error.remedy or f"Check that {self._choice} is installed."
            raise SeamError(error.cause, remedy) from error

    def stop(self) -> None:
        self._worker.stop()

    def open(self, model: Model, choice: BackendChoice, owner: object) -> tuple[int, list[NodePlacement]]:
        """Load a model, and return a handle that lasts as long as `owner`, and where its nodes run."""
        handle, seconds = next(self._handles), time_limit(model, choice).load
        try:
            placements = self._call("load", handle, _serialized(model), choice, seconds=seconds)
        except WorkerError as error:
            raise (CompileTimeout if isinstance(error, WorkerTimeout) else LoadError)(error.cause) from None
        weakref.finalize(owner, self._released.append, handle)
        return handle, placements

    def run(self, handle: int, feeds: Values, seconds: float) -> Values:
        try:
            outputs: Values = self._call("run", handle, feeds, seconds=seconds)
        except WorkerError as error:
            raise RunError(error.cause) from None
        return outputs

    def refusal_reasons(self, model: Model) -> list[str]:
        """Return the toolchain's own words on the nodes that it does not take. Raises WorkerError."""
        seconds = time_limit(model, self._choice).load
        return list(self._call("refusal_reasons", _serialized(model), self._choice, seconds=seconds))

    def apply(self, function: Callable[[BackendChoice], Any]) -> Any:
        """Call a module's function on the backend's choice, in the worker. Raises WorkerError."""
        return self._call("apply", function, self._choice, seconds=start_time_limit())

    def _call(self, method: str, *arguments: object, seconds: float) -> Any:
        self.start()
        while self._released:
            self._worker.call("release", self._released.pop(), seconds=seconds)
        return self._worker.call(method, *arguments, seconds=seconds)


class RemoteSession:
    """A model that is loaded in a worker. If the worker has died since, a run loads it again.

    `choice` is the backend's own, or differs from it only in settings.
    """

    def __init__(self, backend: RemoteBackend, model: Model, choice: BackendChoice) -> None:
        self.notes: list[Message] = []
        self._backend, self._model, self._choice = backend, model, choice
        self._load()

    def run(self, feeds: Values) -> Values:
        if self._generation != self._backend.generation:
            self._load()
        seconds = time_limit(self._model, self._choice).run
        return self._backend.run(self._handle, feeds, seconds)

    def _load(self) -> None:
        self._handle, self.placements = self._backend.open(self._model, self._choice, owner=self)
        self._generation: int = self._backend.generation


class SessionHost:
    """The object in the worker process: it holds the real backend, and its sessions by handle."""

    def __init__(self, choice: BackendChoice) -> None:
        self._backend_for = cache(create_backend)
        self._backend_for(choice)  # fails now if it cannot be used
        self._sessions: dict[int, Any] = {}

    def load(self, handle: int, serialized: _Serialized, choice: BackendChoice) -> list[NodePlacement]:
        session: Any = self._backend_for(choice).load(_deserialized(*serialized))
        placements: list[NodePlacement] | None = (
            session.placements() if capabilities_of(choice.name).reports_placements else []
        )
        if placements is None:
            raise SetupError(
                "this onnxruntime cannot say which nodes a provider takes", "Run: pip install -U onnxruntime"
            )
        self._sessions[handle] = session
        return placements

    def run(self, handle: int, feeds: Values) -> Values:
        outputs: Values = self._sessions[handle].run(feeds)
        return outputs

    def apply(self, function: Callable[[BackendChoice], Any], choice: BackendChoice) -> Any:
        return function(choice)

    def refusal_reasons(self, serialized: _Serialized, choice: BackendChoice) -> list[str]:
        backend: Any = self._backend_for(choice)
        return list(backend.refusal_reasons(_deserialized(*serialized)))

    def release(self, handle: int) -> None:
        self._sessions.pop(handle, None)


def _serialized(model: Model) -> _Serialized:
    return model.proto.SerializeToString(), model.name, model.path.absolute(), model.root


def _deserialized(proto: bytes, name: str, path: Path, root: Path) -> Model:
    return Model(ModelProto.FromString(proto), name, path, root, {})
