"""report.json."""

from __future__ import annotations

import math
from dataclasses import asdict
from typing import Any

from partitioner.parts.manifest import to_json
from verifier.results.records import Result

FORMAT = 1


def report_json(result: Result) -> str:
    record: dict[str, Any] = {
        "format": FORMAT,
        "verdict": result.verdict,
        "structure": result.structure,
        "blame": None if result.blame is None else asdict(result.blame),
        "warnings": result.warnings,
        "notes": result.notes,
        "problems": list(map(asdict, result.problems)),
        "changes": list(map(asdict, result.changes)),
        "change_summary": result.change_summary,
        "advice": result.advice,
        "run": result.run,
        "parts": list(map(asdict, result.parts)),
        "tensors": [row.as_record() for row in result.worst_rows],
    }
    if result.layers is not None:
        record["layers"] = asdict(result.layers)
    if result.steps is not None:
        record["steps"] = asdict(result.steps)
    return to_json(_finite(record))


def _finite(value: Any) -> Any:
    """JSON has no NaN or Inf, so they become null."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
