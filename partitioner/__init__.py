"""Split an ONNX model into ordered parts."""

import os
from typing import TYPE_CHECKING

from partitioner.errors import SeamError
from partitioner.lazy import lazy_exports

if TYPE_CHECKING:
    from partitioner.api import partition
    from partitioner.extraction import extract
    from partitioner.manifest import Manifest

__version__ = "1.0.0"
__all__ = ["Manifest", "SeamError", "extract", "partition"]

# Models are confidential, and both runtimes read these switches when they are imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")

_HOMES = {"partition": "api", "extract": "extraction", "Manifest": "manifest"}
__getattr__ = lazy_exports(__name__, _HOMES)
