"""Record how a verification was run, so that a colleague can repeat it."""

from __future__ import annotations

import os
import platform
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from partitioner import __version__
from partitioner.common.paths import to_utf8
from partitioner.common.quoting import command_line
from partitioner.model.storage.reading import ModelSource
from partitioner.options.declaring import FLAG, NUMBERS, SAMPLES, Option
from verifier.api.options import VerifyOptions
from verifier.running.job import Setup

_IN_MEMORY = "<in memory>"


def describe_run(
    source: ModelSource, parts: ModelSource, options: VerifyOptions, setup: Setup
) -> dict[str, Any]:
    repeated = [(option, value) for group in options for option, value in group.given() if option.is_repeated]
    flags = [word for option, value in repeated for word in _words(option, value)]
    given = options.board.recorded if options.inputs.inputs is None else options.inputs.inputs
    libraries = (sys.modules.get(name) for name in ("onnx", "onnxruntime", "openvino", "numpy"))
    return {
        "source": _path(source),
        "parts_path": _path(parts),
        "command": command_line("verify", _path(source), _path(parts), *flags),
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


def _words(option: Option, value: Any) -> Iterator[str]:
    """Spell an option as it would be typed."""
    flag = option.flag
    if option.form is FLAG:
        yield flag
    elif option.form is SAMPLES or isinstance(value, str | os.PathLike):
        yield from (flag, _path(value))
    elif option.form is NUMBERS:
        yield from (flag, ",".join(map(str, np.ravel(value).tolist())))
    elif isinstance(value, Mapping):
        for name, item in value.items():
            yield from (flag, f"{name}={item if isinstance(item, str) else np.asarray(item).tolist()}")
    else:
        for item in value if isinstance(value, list | tuple) else [value]:
            yield from (flag, _path(item) if isinstance(item, str | os.PathLike) else str(item))
