"""A case that splits is verified as `partition` advises, wherever the case itself is silent."""

from __future__ import annotations

from typing import Any

from partitioner.cli.flags import add_flags, new_parser, parse
from partitioner.options.shared import ImageOptions, LimitOptions
from verifier.api.options import VERIFY

_RUNTIME = {"backend", "provider"}
_LIMITS = {option.name for option in LimitOptions.declared()}
_SAMPLES = {"inputs", "samples", *(option.name for option in ImageOptions.declared())}
# Any of the case's keys on the left replaces all of the advised ones on the right.
_REPLACES = ((_RUNTIME, _RUNTIME), (_LIMITS, _LIMITS), ({"inputs", "recorded"}, _SAMPLES))


def inherited(verify_flags: list[str], own: dict[str, Any]) -> dict[str, Any]:
    """Return the keywords of `verify` that the manifest's flags add to the case's own."""
    parser = new_parser("verify", "", "", None)
    add_flags(parser, VERIFY)
    replaced = set(own).union(*(advised for keys, advised in _REPLACES if keys & own.keys()))
    return {key: value for key, value in parse(parser, verify_flags).items() if key not in replaced}
