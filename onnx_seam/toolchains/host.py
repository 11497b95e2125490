"""Call a backend through its public interface, and check what comes back. docs/own-backend.md describes it.

This is the only code that does so, whether in this process or in another Python.
"""

from __future__ import annotations

import os
import platform
import time
from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from inspect import signature
from typing import Any, NamedTuple

import numpy as np

from onnx_seam.util.errors import LoadError, RunError, SeamError, SetupError
from onnx_seam.util.imports import as_error, exception_text, import_from_user
from onnx_seam.util.messages import counted, quoted

PRECISIONS = ("w8a8", "w8a16", "fp16", "bf16", "fp32")
_RETURN_ALL = "Return a list with a value for each name that it is given, or a dict by those names."


class Description(NamedTuple):
    """What a backend declares, and which of the optional methods it has."""

    precisions: Sequence[str] = ()  # empty if it does not say
    max_opset: int | None = None
    static_shapes: bool = False
    compiles: bool = False
    calibrates: bool = False  # its `compile` takes samples
    loads_compiled: bool = False
    notes: Sequence[str] = ()  # for wherever its results are shown
    warnings: Sequence[str] = ()
    version: str = ""
    machine: str = ""


class Host:
    """Holds backends and their sessions, each by a key that the caller chooses."""

    def __init__(self) -> None:
        self._backends: dict[str, Any] = {}
        self._sessions: dict[int, Any] = {}
        self._owners: dict[int, Any] = {}  # the backend of each session

    def create(self, backend: str, reference: str, keywords: Mapping[str, Any]) -> Description:
        """Create the class that `reference` names as module:Class, unless that is done."""
        try:
            if backend not in self._backends:
                self._backends[backend] = import_from_user(reference)(**keywords)
            return description_of(self._backends[backend])
        except SeamError:
            raise
        except (Exception, SystemExit) as error:
            raise SeamError(
                f"cannot create the backend {reference}: {type(error).__name__}: {exception_text(error)}",
                "Name an importable module and a class in it, whose load(path) returns a session.",
            ) from error

    def load(self, session: int, backend: str, path: str, is_compiled: bool) -> None:
        with as_error(LoadError):
            loader = self._owners[session] = self._backends[backend]
            self._sessions[session] = loader.load_compiled(path) if is_compiled else loader.load(path)

    def placements(self, session: int) -> list[tuple[str, str, bool]] | None:
        """Return each layer's name and op, and whether it is on the device; or None if that is not known."""
        with as_error(LoadError):
            layers = getattr(self._sessions[session], "placements", lambda: None)()
        try:
            return None if layers is None else [(str(n), str(op), bool(is_on)) for n, op, is_on in layers]
        except (TypeError, ValueError) as error:
            raise SetupError(
                f"the backend's placements() cannot be read: {error}",
                "Return (name, op, is_on_device) for each layer.",
            ) from None

    def notes(self, session: int) -> list[str]:
        return _strings(self._sessions[session], "notes")

    def run(
        self, session: int, outputs: Mapping[str, bool], feeds: Mapping[str, Any]
    ) -> tuple[dict[str, Any], float, float, list[str], list[str]]:
        """Return the outputs, the seconds of running and of compiling, and the backend's and session's notes.

        `outputs` says of each name whether it is a tensor.
        """
        # Copies, as a backend that works in place must not reach the values that it is judged by.
        own, feeds = self._sessions[session], deepcopy(feeds)
        with as_error(RunError):
            started = time.perf_counter()
            results = own.run(list(outputs), feeds)
            results = list(results) if isinstance(results, Iterator) else results
            seconds, compiling = time.perf_counter() - started, float(getattr(own, "compile_seconds", 0))
            results = deepcopy(results)
        named = _by_name(results, list(outputs)).items()
        values = {name: _as_array(name, value) if outputs[name] else value for name, value in named}
        of_backend = _strings(self._owners[session], "notes")
        return values, seconds - compiling, compiling, of_backend, self.notes(session)

    def compile(
        self, backend: str, path: str, prefix: str, samples: list[dict[str, Any]] | None
    ) -> list[str]:
        """Compile into the empty folder of `prefix`. Return the files' names, the one to load first."""
        with as_error(LoadError):
            keywords = {} if samples is None else {"samples": samples}
            first = self._backends[backend].compile(path, prefix, **keywords)
        folder = os.path.dirname(prefix)
        names = sorted(os.listdir(folder))
        if (first := os.path.basename(str(first))) not in names:
            raise SetupError(
                f"the backend's compile() returned {first!r}, but wrote {quoted(names)}",
                "Return the path of the file to load, which starts with the prefix that it is given.",
            )
        return [first, *(name for name in names if name != first)]

    def refusal_reasons(self, backend: str, path: str) -> list[str]:
        with as_error(LoadError):
            return list(map(str, getattr(self._backends[backend], "refusal_reasons", lambda _: ())(path)))

    def release(self, session: int) -> None:
        self._sessions.pop(session, None)
        self._owners.pop(session, None)


def description_of(backend: Any) -> Description:
    """Read what a backend declares, or raise if it is no backend."""
    if isinstance(ready := getattr(backend, "description", None), Description):
        return ready
    if not hasattr(backend, "load"):
        raise TypeError("it has no method load")
    precisions, max_opset = _strings(backend, "precisions"), getattr(backend, "max_opset", None)
    if unknown := [each for each in precisions if each not in PRECISIONS]:
        raise SeamError(f"the backend declares {quoted(unknown)}", f"Precisions are {', '.join(PRECISIONS)}.")
    compile_part = getattr(backend, "compile", None)
    return Description(
        precisions=precisions,
        max_opset=None if max_opset is None else int(max_opset),
        static_shapes=bool(getattr(backend, "static_shapes", False)),
        compiles=callable(compile_part),
        calibrates=callable(compile_part) and "samples" in signature(compile_part).parameters,
        loads_compiled=callable(getattr(backend, "load_compiled", None)),
        notes=_strings(backend, "notes"),
        warnings=_strings(backend, "warnings"),
        version=str(getattr(backend, "version", "")),
        machine=f"Python {platform.python_version()} on {platform.system()} {platform.machine()}",
    )


def _strings(owner: object, name: str) -> list[str]:
    value = getattr(owner, name, ())
    return [value] if isinstance(value, str) else list(map(str, value)) if isinstance(value, Sequence) else []


def _by_name(results: object, names: list[str]) -> dict[str, Any]:
    """Name the results. A wrong number of them is the backend's mistake, and says nothing of a part."""
    if isinstance(results, Mapping):
        if missing := [name for name in names if name not in results]:
            raise SetupError(f"the backend's run() left out {quoted(missing)}", _RETURN_ALL)
        return {name: results[name] for name in names}
    if not isinstance(results, Sequence) or len(results) != len(names):
        given = (
            counted(len(results), "value") if isinstance(results, Sequence) else f"a {type(results).__name__}"
        )
        cause = f"the backend's run() returned {given}, where {counted(len(names), 'output')} should come"
        raise SetupError(cause, _RETURN_ALL)
    return dict(zip(names, results))


def _as_array(name: str, value: object) -> Any:
    """Refuse what is no array where a tensor should come. NumPy's own scalars are taken as arrays."""
    if not hasattr(value, "__array__"):
        cause = f"the backend's run() gave a {type(value).__name__} for the tensor {name!r}"
        raise SetupError(cause, "Return a NumPy array for each tensor.")
    return np.asarray(value)
