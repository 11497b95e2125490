"""How long a device's toolchain may take over a model before it counts as hung."""

from __future__ import annotations

import os
from typing import NamedTuple

from onnx_seam.backends.base import ONNXRUNTIME, REFERENCE, BackendChoice
from onnx_seam.graph import protos
from onnx_seam.graph.storage.model import Model
from onnx_seam.graph.tensors import stored_bytes
from onnx_seam.toolchains.vendors import vendor_of
from onnx_seam.util.errors import SeamError
from onnx_seam.util.processes import TIME_LIMIT_VARIABLE

_BASE_SECONDS, _SECONDS_PER_MB, _SECONDS_PER_NODE = 20, 2, 0.1
_START_SECONDS = 120
_RUN_TIME_FACTOR = 10  # a run on a simulator may take this many times the limit on a compile


class TimeLimit(NamedTuple):
    """Seconds for loading a model, and for running it once. 0 is no limit."""

    load: float
    run: float


NO_TIME_LIMIT = TimeLimit(0, 0)


def start_time_limit() -> float:
    """Return the seconds that a toolchain may take to be imported and set up."""
    given = _given_seconds()
    return max(given * _RUN_TIME_FACTOR, _BASE_SECONDS) if given else _START_SECONDS


def _given_seconds() -> float:
    given = os.environ.get(TIME_LIMIT_VARIABLE, "")
    if given and not (given.replace(".", "", 1).isdecimal() and float(given) > 0):
        raise SeamError(f"{TIME_LIMIT_VARIABLE} is {given!r}", "Give a number of seconds above 0.")
    return float(given or 0)


def time_limit(model: Model, choice: BackendChoice) -> TimeLimit:
    """Return the user's limit, or one that grows with the model."""
    given = _given_seconds()
    size = 0 if given else sum(stored_bytes(tensor) for tensor, _ in protos.all_tensors(model.proto))
    usual = _BASE_SECONDS + size / 1e6 * _SECONDS_PER_MB + len(model.proto.graph.node) * _SECONDS_PER_NODE
    seconds = float(given or round(usual * vendor_of(choice.provider).compile_time_factor))
    return TimeLimit(seconds, seconds * _RUN_TIME_FACTOR)


def time_limit_on_device(model: Model, choice: BackendChoice) -> TimeLimit:
    """Return the limit for this process to keep: none on the CPU's own backends, which are only ever slow.

    Another Python keeps its own.
    """
    is_on_cpu = choice.name in (ONNXRUNTIME, REFERENCE) and not choice.provider
    return NO_TIME_LIMIT if is_on_cpu or choice.python else time_limit(model, choice)
