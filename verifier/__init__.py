"""Show that a model's parts, run in a chain, compute the model."""

from typing import TYPE_CHECKING

from partitioner.common.errors import SeamError
from partitioner.common.lazy import lazy_exports

if TYPE_CHECKING:
    from verifier.api.chain import Chain
    from verifier.api.verify import assert_equivalent, verify
    from verifier.results.records import Result

__all__ = ["Chain", "Result", "SeamError", "assert_equivalent", "verify"]

_HOMES = {
    "verify": "api.verify",
    "assert_equivalent": "api.verify",
    "Chain": "api.chain",
    "Result": "results.records",
}
__getattr__ = lazy_exports(__name__, _HOMES)
