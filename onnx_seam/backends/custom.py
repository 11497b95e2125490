"""A user's own backend, named as `module:Class`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from typing import Any

import numpy as np

from onnx_seam.backends.base import BackendChoice, temporary_copy
from onnx_seam.backends.time_limits import start_time_limit
from onnx_seam.graph.storage.model import Model
from onnx_seam.graph.storage.scratch import Scratch
from onnx_seam.graph.tensors import Value, Values
from onnx_seam.util.errors import LoadError, RunError, SeamError, SetupError
from onnx_seam.util.imports import as_error, import_from_user, words_of
from onnx_seam.util.messages import Message, counted, quoted
from onnx_seam.util.progress import crash_context

_RETURN_ALL = "Return a list with a value for each name that it is given, or a dict by those names."


class CustomBackend:
    """Adapts a user's class, whose `load(path)` returns an object with a `run` like onnxruntime's."""

    def __init__(self, choice: BackendChoice) -> None:
        options = dict(choice.options) | ({"provider": choice.provider} if choice.provider else {})
        try:
            with crash_context(f"starting {choice.name}", seconds=start_time_limit()):
                self._load = import_from_user(choice.name)(**options).load
        except (Exception, SystemExit) as error:
            raise SeamError(
                f"cannot create the backend {choice.name}: {type(error).__name__}: {words_of(error)}",
                "Name an importable module and a class in it, whose load(path) returns a session.",
            ) from error

    def load(self, model: Model) -> CustomSession:
        return CustomSession(self._load, model)


class CustomSession:
    """A model in a user's backend, which gets it as a temporary file."""

    def __init__(self, load: Any, model: Model) -> None:
        self.notes: list[Message] = []
        self._scratch = Scratch()
        self._outputs = {value.name: value.type for value in model.proto.graph.output}
        path = temporary_copy(model, self._scratch)
        with as_error(LoadError):
            self._session = load(str(path))

    def run(self, feeds: Values) -> Values:
        with as_error(RunError):
            # Copies, as a backend that works in place must not reach the values that it is judged by.
            results = self._session.run(list(self._outputs), deepcopy(feeds))
            results = deepcopy(list(results) if isinstance(results, Iterator) else results)
        return {name: self._checked(name, value) for name, value in self._by_name(results).items()}

    def _checked(self, name: str, value: Value) -> Value:
        """Refuse what is no array where a tensor should come. NumPy's own scalars are taken as arrays."""
        if not self._outputs[name].HasField("tensor_type") or isinstance(value, np.ndarray):
            return value
        if not hasattr(value, "__array__"):
            cause = f"the backend's run() gave a {type(value).__name__} for the tensor {name!r}"
            raise SetupError(cause, "Return a NumPy array for each tensor.")
        return np.asarray(value)

    def _by_name(self, results: object) -> Values:
        """Name the results. A wrong number of them is the backend's mistake, and says nothing of a part."""
        names = list(self._outputs)
        if isinstance(results, Mapping):
            if missing := [name for name in names if name not in results]:
                raise SetupError(f"the backend's run() left out {quoted(missing)}", _RETURN_ALL)
            return {name: results[name] for name in names}
        if not isinstance(results, Sequence) or len(results) != len(names):
            given = (
                counted(len(results), "value")
                if isinstance(results, Sequence)
                else f"a {type(results).__name__}"
            )
            cause = f"the backend's run() returned {given}, where {counted(len(names), 'output')} should come"
            raise SetupError(cause, _RETURN_ALL)
        return dict(zip(names, results, strict=True))
