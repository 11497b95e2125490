"""Use a backend that has the public interface, which takes files, wherever its host is."""

from __future__ import annotations

import contextlib
import itertools
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from onnx_seam.backends.base import (
    ONNXRUNTIME,
    BackendChoice,
    BackendNote,
    NodePlacement,
    Toolchain,
    placement_notes,
)
from onnx_seam.backends.hosts import LocalHost, remote_host
from onnx_seam.backends.time_limits import start_time_limit, time_limit
from onnx_seam.graph import protos
from onnx_seam.graph.editing import remove_named
from onnx_seam.graph.index import interface_of, weights_of
from onnx_seam.graph.storage.model import Model
from onnx_seam.graph.storage.writer import Layout, lay_out, lay_out_copies
from onnx_seam.graph.tensors import Values
from onnx_seam.toolchains.host import Description
from onnx_seam.util.errors import (
    CompileTimeout,
    LoadError,
    RunError,
    SeamError,
    SetupError,
    WorkerError,
    WorkerTimeout,
)
from onnx_seam.util.messages import Message, quoted
from onnx_seam.util.processes import TIMEOUT_REMEDY
from onnx_seam.util.progress import crash_context

_session_numbers = itertools.count()


def as_file(model: Model) -> Layout:
    return lay_out(model, "model.onnx", external=False)


class FileBackend(Toolchain):
    """The class that `reference` names as module:Class, created in a host with these keywords.

    With `tolerates_crashes`, a host's crash or hang is the model's failure to load or run. Otherwise it ends
    the work. `lay_out` gives the files in which the class takes a model.
    """

    def __init__(
        self,
        choice: BackendChoice,
        reference: str,
        keywords: dict[str, Any],
        host: LocalHost | None = None,
        *,
        tolerates_crashes: bool = False,
        lay_out: Callable[[Model], Layout] = as_file,
    ) -> None:
        self.choice, self.lay_out, self._tolerates_crashes = choice, lay_out, tolerates_crashes
        self.host = host or (remote_host(choice.python, reference) if choice.python else LocalHost())
        self._creation, self._key = (reference, keywords), repr((reference, keywords))
        self._generation: int | None = None
        self.prepare()

    def prepare(self) -> str:
        """Create the backend in its host, again if that has died. Return its key there."""
        choice = self.choice
        try:
            self.host.start()
            if self._generation != self.host.generation:
                is_here = type(self.host) is LocalHost  # or else the host limits the time
                with crash_context(f"starting {choice.name}", seconds=start_time_limit() * is_here):
                    facts = self.host.call("create", self._key, *self._creation, seconds=start_time_limit())
                self.description, self._generation = Description(*facts), self.host.generation
        except WorkerError as error:
            remedy = TIMEOUT_REMEDY if isinstance(error, WorkerTimeout) else "Check its install."
            raise SetupError(f"starting {choice}: {error.cause}", remedy) from error
        except SeamError as error:
            if not choice.python or isinstance(error, SetupError):
                raise
            remedy = "Install it there." if error.cause.endswith("is not installed") else error.remedy
            raise SeamError(f"in the Python of {choice.python!r}, {error.cause}", remedy) from error
        return self._key

    def load(self, model: Model) -> FileSession:
        return FileSession(self, model)

    def load_compiled(self, model: Model, files: Sequence[Path]) -> FileSession:
        return FileSession(self, model, files)

    def compile(self, model: Model, prefix: Path, samples: list[Values] | None = None) -> list[str]:
        seconds = time_limit(model, self.choice).load * (1 + len(samples or ()))
        with self._staged(model, "compiling") as (key, path):

            def write(folder: str) -> list[str]:
                arguments = key, path, f"{folder}/{prefix.name}", samples
                return list(self.host.call("compile", *arguments, seconds=seconds))

            return self.host.write_files(write, prefix.parent)

    def refusal_reasons(self, model: Model) -> list[str]:
        seconds = time_limit(model, self.choice).load
        with self._staged(model, "examining") as (key, path):
            return list(self.host.call("refusal_reasons", key, path, seconds=seconds))

    @contextlib.contextmanager
    def _staged(self, model: Model, doing: str) -> Iterator[tuple[str, str]]:
        """Keep a model's files in the host for the block. Yield the backend's key there, and their path."""
        owner = _FileOwner()
        key, path = self.prepare(), self.host.path_of(self.lay_out(model), owner)
        with self.reporting(f"{doing} {model.name}", LoadError):
            yield key, path

    @contextlib.contextmanager
    def reporting(self, doing: str, kind: type[SeamError]) -> Iterator[None]:
        """Put the host's crash or hang into words, as an error of this kind if those are tolerated."""
        try:
            yield
        except WorkerError as error:
            is_late = isinstance(error, WorkerTimeout)
            if self._tolerates_crashes:
                raise (CompileTimeout if is_late and kind is LoadError else kind)(error.cause) from None
            remedy = TIMEOUT_REMEDY if is_late else "Try another backend or version."
            raise SetupError(f"{self.choice} was {doing}, and {error.cause}", remedy) from None


class _FileOwner:
    """Keeps files in a host for as long as it lives."""


class FileSession:
    """A model in a host, or else its `compiled` files. If the host has died since, a run loads it again."""

    def __init__(self, backend: FileBackend, model: Model, compiled: Sequence[Path] = ()) -> None:
        self.notes: list[Message] = []
        self.compile_seconds = self.transfer_seconds = 0.0
        self._backend, self._model, self._compiled = backend, model, compiled
        graph, self._limit = model.proto.graph, time_limit(model, backend.choice)
        self._inputs = [value.name for value in graph.input]
        self._defaults = interface_of(model.proto, weights_of(graph)).defaults
        self._outputs = {value.name: value.type.HasField("tensor_type") for value in graph.output}
        self._number = next(_session_numbers)
        weakref.finalize(self, backend.host.release, self._number)
        self._load(frozenset())

    def run(self, feeds: Values) -> Values:
        backend, requested = self._backend, time.perf_counter()
        backend.prepare()
        overridden = frozenset(feeds.keys() & self._defaults)
        if (overridden, backend.host.generation) != self._loaded:
            self._load(overridden)
        ordered, started = {name: feeds[name] for name in self._inputs if name in feeds}, time.perf_counter()
        with backend.reporting(f"running {self._model.name}", RunError):
            outputs, seconds, compiling, of_backend, own = backend.host.call(
                "run", self._number, self._outputs, ordered, seconds=self._limit.run
            )
        ended = time.perf_counter()
        self.notes = [
            *self._lasting_notes,
            *(BackendNote.OF_BACKEND(words=words) for words in of_backend),
            *(BackendNote.OF_MODEL(words=words) for words in own),
        ]
        self.compile_seconds = started - requested + compiling + time.perf_counter() - ended
        self.transfer_seconds = max(ended - started - seconds - compiling, 0) if backend.choice.python else 0
        return dict(outputs)

    @cached_property
    def placements(self) -> list[NodePlacement] | None:
        """Where each layer runs, or None if the backend does not say. It compiles, if loading has not."""
        layers = self._ask("placements")
        return None if layers is None else list(itertools.starmap(NodePlacement, layers))

    def own_notes(self) -> list[str]:
        """Return what the backend has to say of this model, before any run."""
        return list(self._ask("notes"))

    @cached_property
    def _lasting_notes(self) -> list[Message]:
        choice, facts = self._backend.choice, self._backend.description
        notes = [BackendNote.PROVIDER_WARNING(provider=choice.label, words=words) for words in facts.warnings]
        if choice.python:
            runtime = facts.version or choice.name
            notes.append(BackendNote.ELSEWHERE(command=choice.python, runtime=runtime, machine=facts.machine))
        try:
            if self.placements is None and choice.name == ONNXRUNTIME:
                return [*notes, BackendNote.FALLBACKS_UNKNOWN()]
            return notes + placement_notes(self.placements or [], choice.label)
        except LoadError:  # it failed while it looked at the graph, and so left all of it
            return [*notes, BackendNote.TOOK_NOTHING(provider=choice.label)]

    def _ask(self, method: str) -> Any:
        with self._backend.reporting(f"loading {self._model.name}", LoadError):
            return self._backend.host.call(method, self._number, seconds=self._limit.load)

    def _load(self, overridden: frozenset[str]) -> None:
        """Load the model, with plain inputs for the defaults that are `overridden`.

        Left alone, most compilers make a constant of every default.
        """
        backend, model = self._backend, self._model
        if overridden and self._compiled:
            raise RunError(f"the compiled files hold the default of {quoted(overridden)}, and take no other")
        if overridden:
            model = model.with_proto(protos.copied(model.proto))
            remove_named(model.proto.graph.initializer, overridden)
        layout = lay_out_copies(self._compiled) if self._compiled else backend.lay_out(model)
        key, path = backend.prepare(), backend.host.path_of(layout, self)
        with backend.reporting(f"loading {model.name}", LoadError):
            backend.host.call("load", self._number, key, path, bool(self._compiled), seconds=self._limit.load)
        self._loaded = overridden, backend.host.generation
