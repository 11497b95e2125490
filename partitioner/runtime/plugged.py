"""A user's own backend, named as `module:Class`."""

from __future__ import annotations

import os
import sys
from copy import deepcopy
from importlib import import_module
from typing import Any

from partitioner.common.errors import LoadError, RunError, SeamError
from partitioner.common.reasons import Reason
from partitioner.model.storage.scratch import Scratch
from partitioner.model.storage.stored import Model
from partitioner.model.tensors import Values
from partitioner.runtime.backend import BackendChoice, brief, temporary_copy


class PluggedBackend:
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
                f"cannot create the backend {choice.name}: {type(error).__name__}: {brief(error)}",
                "Name an importable module and a class in it, whose load(path) returns a session.",
            ) from error
        finally:
            del sys.path[-1 - sys.path[::-1].index(folder)]  # the last, as it may have been there already

    def load(self, model: Model) -> PluggedSession:
        return PluggedSession(self._load, model)


class PluggedSession:
    def __init__(self, load: Any, model: Model) -> None:
        self.notes: list[Reason] = []
        self._scratch = Scratch()
        self._outputs = [value.name for value in model.proto.graph.output]
        path = temporary_copy(model, self._scratch)
        try:
            self._session = load(str(path))
        except Exception as error:
            raise LoadError(brief(error)) from error

    def run(self, feeds: Values) -> Values:
        try:
            # Copies, as a backend that works in place must not reach the values that it is judged by.
            results = self._session.run(list(self._outputs), deepcopy(feeds))
            return dict(zip(self._outputs, deepcopy(list(results)), strict=True))
        except Exception as error:
            raise RunError(brief(error)) from error
