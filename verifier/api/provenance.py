"""Record how a verification was run, so that a colleague can repeat it."""

from __future__ import annotations

import os
import platform
import shlex
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from partitioner import __version__
from partitioner.common.paths import to_utf8
from verifier.running.walk import Setup

_IN_MEMORY = "<in memory>"


def describe_run(
    arguments: Mapping[str, Any], defaults: Mapping[str, Any] | None, setup: Setup
) -> dict[str, Any]:
    source, parts = (_path(arguments[key]) for key in ("source", "parts"))
    flags = [
        word for key, default in (defaults or {}).items() for word in _flag(key, arguments[key], default)
    ]
    given = arguments["inputs"] if arguments["inputs"] is not None else arguments["recorded"]
    libraries = (sys.modules.get(name) for name in ("onnx", "onnxruntime", "openvino", "numpy"))
    return {
        "source": source,
        "parts_path": parts,
        "command": shlex.join(["verify", source, parts, *flags]),
        "seed": setup.seed,
        "inputs": "generated" if given is None else _path(given),
        "limits": setup.tolerances.general.given(),
        "versions": {
            "onnx-seam": __version__,
            **{library.__name__: library.__version__ for library in libraries if library},
            "python": platform.python_version(),
            "platform": f"{platform.system()} {platform.machine()}",
        },
    }


def _path(value: object) -> str:
    return to_utf8(value) if isinstance(value, str | os.PathLike) else _IN_MEMORY


def _flag(key: str, value: Any, default: Any) -> Iterator[str]:
    flag = "--" + key.replace("_", "-")
    if value is None or key in ("report", "export") or (key != "inputs" and value == default):
        return
    if value is True:
        yield flag
    elif key == "inputs" or isinstance(value, str | os.PathLike):
        yield from (flag, _path(value))
    elif isinstance(value, Mapping):
        for name, item in value.items():
            yield from (flag, f"{name}={item if isinstance(item, str) else np.asarray(item).tolist()}")
    else:
        for item in value if isinstance(value, list | tuple) else [value]:
            yield from (flag, _path(item) if isinstance(item, str | os.PathLike) else str(item))
