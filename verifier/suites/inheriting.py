"""A case that splits is verified as `partition` advises, wherever the case itself is silent."""

from __future__ import annotations

from typing import Any

from partitioner.cli.flags import add_flags, new_parser, parse
from partitioner.options.shared import LimitOptions
from partitioner.runtime.choosing import EVERY_DEVICE, by_device
from verifier.api.options import VERIFY

_RUNTIME = ("backend", "provider")
_LIMITS = {option.name for option in LimitOptions.declared()}
# Any of the case's keys on the left replaces all of the advised ones on the right.
_REPLACES = ((_LIMITS, _LIMITS), ({"inputs", "recorded"}, {"inputs", "samples"}))


def with_advised(own: dict[str, Any], verify_flags: list[str]) -> dict[str, Any]:
    """Add to a case's keywords for `verify` those that the manifest's flags stand for."""
    parser = new_parser("verify", "", "", None)
    add_flags(parser, VERIFY)
    said = {key for key, value in own.items() if value is not False}
    replaced = set[str]().union(*(advised for keys, advised in _REPLACES if keys & said))
    advised = {key: value for key, value in parse(parser, verify_flags).items() if key not in replaced}
    return _without_runtimes(advised) | own | _runtimes(own, advised)


def _without_runtimes(keywords: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in keywords.items() if key not in _RUNTIME}


def _runtimes(own: dict[str, Any], advised: dict[str, Any]) -> dict[str, Any]:
    """A device keeps its advised runtime unless the case sets one for it, or for every device."""
    named = {device for key in _RUNTIME for device in by_device(own.get(key))}
    runtimes = {}
    for key in () if EVERY_DEVICE in named else _RUNTIME:
        if kept := {
            device: name for device, name in by_device(advised.get(key)).items() if device not in named
        }:
            runtimes[key] = kept | by_device(own.get(key))
    return runtimes
