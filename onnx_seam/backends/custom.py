"""A user's own backend, named as `module:Class`."""

from __future__ import annotations

import os
import sys
from copy import deepcopy
from importlib import import_module
from typing import Any

from onnx_seam.backends.base import BackendChoice, temporary_copy
from onnx_seam.graph.storage.model import Model
from onnx_seam.graph.storage.scratch import Scratch
from onnx_seam.graph.tensors import Values
from onnx_seam.util.errors import LoadError, RunError, SeamError
from onnx_seam.util.messages import Message, one_line


class CustomBackend:
    """Adapts a user's class, whose `load(path)` returns an object with a `run` like onnxruntime's."""

    def __init__(self, choice: BackendChoice) -> None:
        module, _, name = choice.name.partition(":")
        options = dict(choice.options) | ({"provider": choice.provider} if choice.provider else {})
        # A console script, unlike `python -m`, does not search the current folder.
        folder = os.getcwd()
        sys.path.append(folder)
        try:
            self._load = getattr(import_module(module), name)(**options).load
        except Exception as error:
            raise SeamError(
                f"cannot create the backend {choice.name}: {type(error).__name__}: {one_line(error)}",
                "Name an importable module and a class in it, whose load(path) returns a session.",
            ) from error
        finally:
            del sys.path[-1 - sys.path[::-1].index(folder)]  # the last, as it may have been there already

    def load(self, model: Model) -> CustomSession:
        return CustomSession(self._load, model)


class CustomSession:
    """A model in a user's backend, which gets it as a temporary file."""

    def __init__(self, load: Any, model: Model) -> None:
        self.notes: list[Message] = []
        self._scratch = Scratch()
        self._outputs = [value.name for value in model.proto.graph.output]
        path = temporary_copy(model, self._scratch)
        try:
            self._session = load(str(path))
        except Exception as error:
            raise LoadError(one_line(error)) from error

    def run(self, feeds: Values) -> Values:
        try:
            # Copies, as a backend that works in place must not reach the values that it is judged by.
            results = self._session.run(list(self._outputs), deepcopy(feeds))
            return dict(zip(self._outputs, deepcopy(list(results)), strict=True))
        except Exception as error:
            raise RunError(one_line(error)) from error
