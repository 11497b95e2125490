"""Split an ONNX model into ordered parts."""

import os
from typing import TYPE_CHECKING

from partitioner.common.errors import SeamError
from partitioner.common.lazy import lazy_exports

if TYPE_CHECKING:
    from partitioner.api.extract import extract
    from partitioner.api.merge import merge
    from partitioner.api.partition import partition
    from partitioner.parts.manifest import Manifest

__version__ = "1.0.0"
__all__ = ["Manifest", "SeamError", "extract", "merge", "partition"]

# Models are confidential, and both runtimes read these switches when they are imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")

_HOMES = {
    "partition": "api.partition",
    "extract": "api.extract",
    "merge": "api.merge",
    "Manifest": "parts.manifest",
}
__getattr__ = lazy_exports(__name__, _HOMES)
