"""Record how a verification was run, so that a colleague can repeat it."""

from __future__ import annotations

import os
import platform
import sys
from datetime import datetime
from typing import Any

from partitioner import __version__
from partitioner.common.quoting import command_line
from partitioner.model.storage.reading import ModelSource
from partitioner.options.spelling import flags_of, spelt_path, spelt_paths
from verifier.api.options import VerifyOptions
from verifier.running.job import Setup


def describe_run(
    source: ModelSource, parts: ModelSource, options: VerifyOptions, setup: Setup
) -> dict[str, Any]:
    given = options.board.recorded if options.inputs.inputs is None else options.inputs.inputs
    libraries = (sys.modules.get(name) for name in ("onnx", "onnxruntime", "openvino", "numpy"))
    return {
        "source": spelt_path(source),
        "parts_path": spelt_path(parts),
        "command": command_line("verify", spelt_path(source), spelt_path(parts), *flags_of(options)),
        "folder": _folder(),
        "date": datetime.now().astimezone().isoformat(timespec="seconds"),
        "seed": setup.seed,
        "inputs": "generated" if given is None else ", ".join(spelt_paths(given)),
        "limits": setup.tolerances.general.given(),
        "versions": {
            "onnx-seam": __version__,
            **{library.__name__: library.__version__ for library in libraries if library},
            "python": platform.python_version(),
            "platform": f"{platform.system()} {platform.machine()}",
        },
    }


def _folder() -> str:
    try:
        return spelt_path(os.getcwd())
    except OSError:  # it has been deleted, so every path was absolute
        return os.sep
