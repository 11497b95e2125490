"""Show that a model's parts, run in a chain, compute the model."""

from typing import TYPE_CHECKING

from onnx_seam.util.errors import SeamError
from onnx_seam.util.imports import lazy_exports

if TYPE_CHECKING:
    from verifier.api.chain import Chain
    from verifier.api.verify import assert_equivalent, verify
    from verifier.results import Result

__all__ = ["Chain", "Result", "SeamError", "assert_equivalent", "verify"]

_HOMES = {
    "verify": "verifier.api.verify",
    "assert_equivalent": "verifier.api.verify",
    "Chain": "verifier.api.chain",
    "Result": "verifier.results",
}
__getattr__ = lazy_exports(__name__, _HOMES)
