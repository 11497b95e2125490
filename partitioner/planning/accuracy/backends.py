"""Backends that the search puts around real ones: to reuse their results, and to imitate another CPU."""

from __future__ import annotations

import hashlib
import threading
from collections.abc import Callable, Container, Hashable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from onnx_seam.backends.base import Backend, Session, Toolchain
from onnx_seam.compare.thresholds import SEARCH_PERTURBATION
from onnx_seam.graph.storage.model import Model
from onnx_seam.graph.tensors import Value, Values, bytes_of
from onnx_seam.util.messages import Message

_CACHED_BYTES = 1 << 28


class ResultCache:
    """The latest results of some runs, as far as they fit. Several threads may use it."""

    def __init__(self) -> None:
        self._results: dict[Hashable, Values] = {}  # with the one that was used longest ago first
        self._held, self._lock = 0, threading.Lock()

    def get(self, key: Hashable, run: Callable[[], Values]) -> Values:
        with self._lock:
            known = self._take(key)
        result = known or run()
        with self._lock:
            self._take(key)  # another thread may have made it too
            self._results[key] = result
            self._held += bytes_of(result.values())
            while self._held > _CACHED_BYTES:
                self._take(next(iter(self._results)))
        return result

    def _take(self, key: Hashable) -> Values:
        result = self._results.pop(key, {})
        self._held -= bytes_of(result.values())
        return result


class CachingBackend(NamedTuple):
    """Runs a part only if the part or its inputs have changed, since a device's runs are slow."""

    backend: Backend
    name: str  # of the backend, among all that share the cache
    cache: ResultCache

    def load(self, model: Model) -> Session:
        return _CachingSession(self, model)

    def load_compiled(self, model: Model, files: Sequence[Path]) -> Session:
        assert isinstance(self.backend, Toolchain)
        return self.backend.load_compiled(model, files)


class _CachingSession:
    """Looks each run up by a hash of the model and the feeds, and loads the model only on a miss."""

    def __init__(self, owner: CachingBackend, model: Model) -> None:
        self.notes: list[Message] = []
        self._owner, self._model = owner, model
        self._digest = hashlib.sha256(owner.name.encode() + model.proto.SerializeToString())
        self._session: Session | None = None
        self._loading = threading.Lock()

    def run(self, feeds: Values) -> Values:
        if not all(isinstance(value, np.ndarray) and value.dtype != object for value in feeds.values()):
            return self._run(feeds)
        digest = self._digest.copy()
        for name, value in feeds.items():
            digest.update(repr((name, value.shape)).encode())
            digest.update(value.tobytes())
        return self._owner.cache.get(digest.digest(), lambda: self._run(feeds))

    def _run(self, feeds: Values) -> Values:
        with self._loading:
            self._session = self._session or self._owner.backend.load(self._model)
        return self._session.run(feeds)


class PerturbedBackend(NamedTuple):
    """Gives float32 boundaries whose last bits differ, as another CPU's would."""

    backend: Backend
    seed: int
    boundaries: Container[str]

    def load(self, model: Model) -> Session:
        return _PerturbedSession(self, self.backend.load(model))


@dataclass
class _PerturbedSession:
    owner: PerturbedBackend
    session: Session
    notes: list[Message] = field(default_factory=list)

    def run(self, feeds: Values) -> Values:
        made = self.session.run(feeds)
        return made | {name: self._perturbed(made[name]) for name in made if name in self.owner.boundaries}

    def _perturbed(self, value: Value) -> Value:
        """Change the last bits, except of whole numbers, which may be counts or a mask."""
        if not isinstance(value, np.ndarray) or value.dtype != np.float32:
            return value
        factors = 1 - SEARCH_PERTURBATION * np.random.default_rng(self.owner.seed).random(value.shape)
        return np.where(value == np.round(value), value, value * factors).astype(np.float32)
