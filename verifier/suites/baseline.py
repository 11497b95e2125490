"""What a case measured when it was last accepted, and whether it has since got worse."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onnx_seam.chain.manifest import FALLBACK_DEVICE, to_json
from onnx_seam.util.atomic import write_text
from onnx_seam.util.textfiles import Table, read_record

if TYPE_CHECKING:
    from onnx_seam.compare.results import TensorResult
    from verifier.results import Result

FORMAT = 1
_ERRORS = ("max_abs_error", "mean_abs_error")
_LEAST_MARGINS = {"error_factor": 1}
_CHANNEL_ERROR = "small_channel_error"  # relative, in the worst group of channels with a scale of its own


@dataclass(frozen=True)
class Margins:
    """An error may grow to `old * error_factor + error_slack`."""

    error_factor: float = 1.25
    error_slack: float = 0
    top1_drop: float = 0.01
    extra_parts: float = 0

    @classmethod
    def read(cls, table: Table) -> Margins:
        table.allow([item.name for item in fields(cls)])
        return cls(**{key: table.number(key, _LEAST_MARGINS.get(key, 0)) or 0 for key in table.values})


def record_of(result: Result) -> dict[str, Any]:
    """Figures have four digits, so that the file changes only when something has."""
    aimed = result.run.get("aimed", {})  # these come and go with the changes, so they are left out
    outputs: dict[str, list[TensorResult]] = {}
    boundaries: list[TensorResult] = []
    for row in result.rows:
        if row.mode != "isolated" and str(row.sample) not in aimed:
            (outputs.setdefault(row.tensor, []) if row.role == "output" else boundaries).append(row)
    work: Counter[str] = Counter()
    for part in result.parts:
        work[part.device] += part.nodes
    loop = {} if result.steps is None else {"steps": result.steps.count}
    return {
        "format": FORMAT,
        "verdict": result.verdict,
        "structure": result.structure,
        "parts": len(result.parts),
        "parts_by_device": dict(sorted(Counter(part.device for part in result.parts).items())),
        "nodes_by_device": dict(sorted(work.items())),
        **loop,
        "boundaries": _figures(boundaries),
        "outputs": {name: _figures(rows) for name, rows in sorted(outputs.items())},
    }


def _figures(rows: list[TensorResult]) -> dict[str, float]:
    figures = {key: max((getattr(row.metrics, key) or 0.0 for row in rows), default=0.0) for key in _ERRORS}
    channels = [row.metrics.channel_sqnr_db for row in rows if row.metrics.channel_sqnr_db is not None]
    figures[_CHANNEL_ERROR] = 10 ** (-max(min(channels, default=math.inf), -600) / 20)
    if rates := [row.metrics.top1_agreement for row in rows if row.metrics.top1_agreement is not None]:
        figures["top1_agreement"] = sum(rates) / len(rates)
    return {key: float(f"{min(value, 1e308):.4g}") for key, value in figures.items()}


def store(path: Path, result: Result) -> None:
    if path.exists():
        read_record(path, FORMAT)  # never replace what a later version wrote
    write_text(path, to_json(record_of(result)))


def regressions(path: Path, result: Result, margins: Margins) -> Iterator[str]:
    old, new = Table(read_record(path, FORMAT), str(path)), record_of(result)
    if old.text("structure") == "identical" != new["structure"]:
        yield "the parts were identical to the source, and are now modified"
    if (steps := old.integer("steps")) != new.get("steps"):
        yield f"the steps went from {steps or 'none'} to {new.get('steps', 'none')}, so store it again"
    yield from _lost_work(old, new)
    parts = _required(old, "parts")
    if new["parts"] > parts + margins.extra_parts:
        yield f"the parts went from {parts} to {new['parts']} (extra_parts is {margins.extra_parts:g})"
    outputs = old.table("outputs")
    for name in sorted(outputs.values.keys() ^ new["outputs"].keys()):
        yield f"the output {name!r} is {'gone' if name in outputs.values else 'not in the baseline'}"
    pairs = [
        (f"output {n!r}", outputs.table(n), now) for n, now in new["outputs"].items() if n in outputs.values
    ]
    for subject, before, now in [*pairs, ("the boundaries", old.table("boundaries"), new["boundaries"])]:
        # Earlier baselines have no figure for channels.
        for key in (*_ERRORS, *before.values.keys() & {_CHANNEL_ERROR}):
            was = _required(before, key)
            if now[key] > (limit := was * margins.error_factor + margins.error_slack):
                yield f"{key} of {subject} went from {was:g} to {now[key]:g}, over the limit of {limit:.4g}"
        rate = before.number("top1_agreement") or 0
        if now.get("top1_agreement", 0) < rate - margins.top1_drop:
            yield f"top-1 agreement of {subject} went from {rate:g} to {now.get('top1_agreement', 0):g}"


def _lost_work(old: Table, new: dict[str, Any]) -> Iterator[str]:
    """Notice nodes going from an accelerator to another device. Earlier baselines count only parts."""
    unit = "nodes" if "nodes_by_device" in old.values else "parts"
    table, now = old.table(f"{unit}_by_device"), Counter(new[f"{unit}_by_device"])
    before = Counter({device: table.integer(device) or 0 for device in table.values})
    for device in sorted(before.keys() - {FALLBACK_DEVICE}):
        has_moved = unit == "nodes" and now.total() - now[device] > before.total() - before[device]
        if now[device] < before[device] and (has_moved or not now[device]):
            yield f"work has left {device}: its {unit} went from {before[device]} to {now[device]}"


def _required(table: Table, key: str) -> float:
    number = table.number(key)
    if number is None:
        raise table.error(f"it lacks {key}", "Store it again with --seam-baseline update.")
    return number
