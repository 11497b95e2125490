"""A task of the user's own: a function that scores one sample."""

from __future__ import annotations

import threading
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from onnx_seam.compare.numerics import Power
from onnx_seam.compare.tasks.base import Counts, Example, ModelTask, Options, Score
from onnx_seam.graph.tensors import Array, Values
from onnx_seam.util.errors import SetupError
from onnx_seam.util.imports import as_error, import_from_user
from onnx_seam.util.messages import counted

_USAGE = "It is called as function(reference, candidate, inputs), with dicts of arrays, and returns a number."
_calling = threading.RLock()  # samples and layers are scored in threads, which a function may not expect


@dataclass(frozen=True, kw_only=True)
class CustomTask(ModelTask):
    """The mean of what a function returns. Its `kind` is the function's `module:name`."""

    figure = "mean"
    is_discrete = False
    function: Callable[..., Any] | None = None  # if it was given in Python, and so need not be importable

    @classmethod
    def read(cls, example: Example, options: Options) -> Self:
        return cls(kind=options.kind, outputs=tuple(example.outputs))

    @property
    def reading(self) -> str:
        return "arrays, for the function to judge"

    def can_compare(self, ref: Array, got: Array) -> bool:
        """Accept other sizes, since only those that the data decides can differ."""
        return np.ndim(ref) == np.ndim(got)

    def score(self, ref: Values, got: Values, inputs: Values) -> Score:
        try:
            with _calling, as_error(SetupError):
                function = self.function or import_from_user(self.kind)
                # Copies, as a function that works in place must not reach the values of the comparison.
                returned = function(*deepcopy((ref, got, inputs)))
                values = np.ravel([] if returned is None else np.asarray(returned, np.float64))
        except SetupError as error:
            kind = type(error.__cause__ or error).__name__
            raise SetupError(f"the task {self.kind} failed: {kind}: {error.cause}", _USAGE) from error
        if not np.isfinite(values).all():
            raise SetupError(
                f"the task {self.kind} returned NaN or Inf", "To leave a sample out, return None."
            )
        total = float(values.sum())
        return Score({"total": total, "count": values.size}, Power(values.size, max(values.size - total, 0)))

    def describe(self, counts: Counts) -> str:
        return f"over {counted(round(counts['count']), 'value')}"
