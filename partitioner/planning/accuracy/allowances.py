"""Write the limits file that lets `verify` pass boundaries which are noisier than the outputs may be."""

from __future__ import annotations

import glob
import json
import math
from dataclasses import replace

from partitioner.metrics.figures import Objection
from partitioner.metrics.limits import Limits, Rule, Tolerances
from partitioner.parts.manifest import LIMITS_HEADING
from partitioner.planning.accuracy.marks import Grade

_CLOSE_CALL = 0.7  # of a boundary's limit; another machine may round a little differently
_BOUNDARY_ROOM_DB = 3
_BY_SIZE = (Objection.METRIC, Objection.CHANNELS, Objection.VALUES, Objection.PICKS)


def limits_for_verify(tolerances: Tolerances, grade: Grade) -> str | None:
    """Return the file's text, or None if no boundary needs it."""
    rules = [_room_for(name, sqnr) for name, sqnr in strained_boundaries(grade).items()]
    return _as_toml(replace(tolerances, rules=(*tolerances.rules, *rules))) if rules else None


def _room_for(name: str, sqnr: float) -> Rule:
    patterns = glob.escape(name), "*", "*"
    if math.isfinite(sqnr):
        return Rule(patterns, Limits(min_sqnr=math.floor(sqnr - _BOUNDARY_ROOM_DB)), "", replaces=True)
    return Rule(patterns, Limits(), "", replaces=False, excuses=True)


def strained_boundaries(grade: Grade) -> dict[str, float]:
    """Return the least SQNR of each boundary that misses its limit, or nearly does.

    It is minus infinity if no limit on SQNR would let the boundary pass.
    """
    marks = [item for sheet in grade.sheets.values() for item in sheet.boundaries]
    strained = {
        name: math.inf
        for name, mark in marks
        if mark.has_failed or (mark.limits.has_metric and mark.burden > _CLOSE_CALL)
    }
    for name, mark in marks:
        if name in strained:
            is_by_size = all(why.kind in _BY_SIZE for why in mark.metrics.objections)
            strained[name] = min(strained[name], mark.metrics.least_sqnr_db if is_by_size else -math.inf)
    return strained


def _as_toml(tolerances: Tolerances) -> str:
    def lines(limits: Limits) -> list[str]:
        return [f"{key} = {value}" for key, value in limits.given().items()]

    text = [LIMITS_HEADING]
    text += lines(tolerances.general)
    for rule in tolerances.rules:
        selectors = zip(("tensor", "part", "device"), rule.patterns, strict=True)
        text += ["", "[[rule]]"]
        text += (
            f"{key} = {json.dumps(pattern, ensure_ascii=False)}"
            for key, pattern in selectors
            if pattern != "*"
        )
        flags = {"replace": rule.replaces, "excuse": rule.excuses}
        text += [*(f"{key} = true" for key, is_set in flags.items() if is_set), *lines(rule.limits)]
    return "\n".join(text) + "\n"
