"""Show that a model's parts, run in a chain, compute the model."""

from typing import TYPE_CHECKING

from partitioner.errors import SeamError
from partitioner.lazy import lazy_exports

if TYPE_CHECKING:
    from verifier.api import assert_equivalent, verify
    from verifier.chain import Chain
    from verifier.results import Result

__all__ = ["Chain", "Result", "SeamError", "assert_equivalent", "verify"]

_HOMES = {"verify": "api", "assert_equivalent": "api", "Chain": "chain", "Result": "results"}
__getattr__ = lazy_exports(__name__, _HOMES)
