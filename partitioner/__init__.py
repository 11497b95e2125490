"""Split an ONNX model into ordered parts."""

from typing import TYPE_CHECKING

from onnx_seam import __version__ as __version__
from onnx_seam.util.errors import SeamError
from onnx_seam.util.imports import lazy_exports

if TYPE_CHECKING:
    from onnx_seam.chain.manifest import Manifest
    from partitioner.api.extract import extract
    from partitioner.api.merge import merge
    from partitioner.api.partition import partition

__all__ = ["Manifest", "SeamError", "extract", "merge", "partition"]

_HOMES = {
    "partition": "partitioner.api.partition",
    "extract": "partitioner.api.extract",
    "merge": "partitioner.api.merge",
    "Manifest": "onnx_seam.chain.manifest",
}
__getattr__ = lazy_exports(__name__, _HOMES)
