"""What a case measured when it was last accepted, and whether it has since got worse."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onnx_seam.chain.manifest import FALLBACK_DEVICE
from onnx_seam.util.atomic import write_text
from onnx_seam.util.messages import Kind, Message
from onnx_seam.util.textfiles import Table, read_record, to_json

if TYPE_CHECKING:
    from onnx_seam.compare.results import TensorResult
    from verifier.results import Result

FORMAT = 1
_ABSOLUTE_ERRORS = ("max_abs_error", "mean_abs_error")
_MIN_MARGINS = {"error_factor": 1}
_CHANNEL_ERROR = "small_channel_error"  # relative, in the worst group of channels with a scale of its own
_LARGEST_FIGURE = 1e308  # JSON has no Inf


class Regression(Kind):
    """How a case has become worse than its baseline."""

    MODIFIED = "the parts were identical to the source, and are now modified"
    STEPS = "the steps went from {before} to {now}, so store it again"
    WORK_LEFT = "work has left {device}: its {unit} went from {before} to {now}"
    MORE_PARTS = "the parts went from {before} to {now} (extra_parts is {margin:g})"
    OUTPUT_GONE = "the output {output!r} is gone"
    OUTPUT_NEW = "the output {output!r} is not in the baseline"
    ERROR = "{figure} of {subject} went from {before:g} to {now:g}, over the limit of {limit:.4g}"
    TASK_GONE = "{task} is no longer measured"
    AGREEMENT = "the agreement on {task} went from {before:g} to {now:g}"
    TOP1 = "top-1 agreement of {subject} went from {before:g} to {now:g}"


@dataclass(frozen=True)
class Margins:
    """How much worse than its baseline a case may be. An error may be `old * error_factor + error_slack`."""

    error_factor: float = 1.25
    error_slack: float = 0
    top1_drop: float = 0.01
    agreement_drop: float = 0.01
    extra_parts: float = 0

    @classmethod
    def read(cls, table: Table) -> Margins:
        table.allow([item.name for item in fields(cls)])
        return cls(**{key: table.number(key, _MIN_MARGINS.get(key, 0)) or 0 for key in table.values})


def baseline_record(result: Result) -> dict[str, Any]:
    """Return the content of a result's baseline file."""
    outputs: dict[str, list[TensorResult]] = {}
    boundaries: list[TensorResult] = []
    for row in result.rows:
        # Edge-case samples come and go with the changes to the parts, so they are left out.
        if row.mode != "isolated" and row.sample not in result.edge_case_samples:
            (outputs.setdefault(row.tensor, []) if row.role == "output" else boundaries).append(row)
    nodes: Counter[str] = Counter()
    for part in result.parts:
        nodes[part.device] += part.nodes
    tasks: dict[str, float] = {}
    for task in (task for task in result.tasks if not task.is_top1_limit):
        name = f"{task.kind} of {', '.join(task.outputs)}"
        tasks[name] = min(float(f"{task.agreement or 0:.6g}"), tasks.get(name, math.inf))
    loop = {} if result.steps is None else {"steps": result.steps.count}
    return {
        "format": FORMAT,
        "verdict": result.verdict,
        "structure": result.structure,
        "parts": len(result.parts),
        "parts_by_device": dict(sorted(Counter(part.device for part in result.parts).items())),
        "nodes_by_device": dict(sorted(nodes.items())),
        **loop,
        "boundaries": _figures(boundaries),
        "outputs": {name: _figures(rows) for name, rows in sorted(outputs.items())},
        **({"tasks": tasks} if tasks else {}),
    }


def _figures(rows: list[TensorResult]) -> dict[str, float]:
    """Return the largest errors and the mean top-1 agreement of some rows.

    Each has four digits, so that the file changes only when something has.
    """
    figures = {
        key: max((getattr(row.metrics, key) or 0.0 for row in rows), default=0.0) for key in _ABSOLUTE_ERRORS
    }
    channels = [row.metrics.channel_sqnr_db for row in rows if row.metrics.channel_sqnr_db is not None]
    figures[_CHANNEL_ERROR] = 10 ** (-max(min(channels, default=math.inf), -600) / 20)
    if rates := [row.metrics.top1_agreement for row in rows if row.metrics.top1_agreement is not None]:
        figures["top1_agreement"] = sum(rates) / len(rates)
    return {key: float(f"{min(value, _LARGEST_FIGURE):.4g}") for key, value in figures.items()}


def store(path: Path, result: Result) -> None:
    """Write a result's baseline."""
    if path.exists():
        read_record(path, FORMAT)  # never replace what a later version wrote
    write_text(path, to_json(baseline_record(result)))


def regressions(path: Path, result: Result, margins: Margins) -> Iterator[Message]:
    """Yield each way in which a result is worse than the baseline at `path`, beyond the margins."""
    old, new = _upgrade(Table(read_record(path, FORMAT), str(path))), baseline_record(result)
    if old.text("structure") == "identical" != new["structure"]:
        yield Regression.MODIFIED()
    if (steps := old.integer("steps")) != new.get("steps"):
        yield Regression.STEPS(before=steps or "none", now=new.get("steps", "none"))
    yield from _lost_work(old, new)
    parts = _required(old, "parts")
    if new["parts"] > parts + margins.extra_parts:
        yield Regression.MORE_PARTS(before=parts, now=new["parts"], margin=margins.extra_parts)
    outputs = old.table("outputs")
    for name in sorted(outputs.values.keys() ^ new["outputs"].keys()):
        yield (Regression.OUTPUT_GONE if name in outputs.values else Regression.OUTPUT_NEW)(output=name)
    for name, figures in new["outputs"].items():
        if name in outputs.values:
            yield from _worse_figures(f"output {name!r}", outputs.table(name), figures, margins)
    yield from _worse_figures("the boundaries", old.table("boundaries"), new["boundaries"], margins)
    tasks = old.table("tasks")
    for task in tasks.values:
        before, now = tasks.number(task, -math.inf) or 0, new.get("tasks", {}).get(task)
        if now is None:
            yield Regression.TASK_GONE(task=task)
        elif now < before - margins.agreement_drop:
            yield Regression.AGREEMENT(task=task, before=before, now=now)


def _upgrade(stored: Table) -> Table:
    """Turn an older baseline into today's. What it did not record gets a value that nothing is worse than."""

    def with_channels(figures: Table) -> dict[str, Any]:
        return {_CHANNEL_ERROR: _LARGEST_FIGURE, **figures.values}

    outputs = stored.table("outputs")
    record = {"structure": "modified", "nodes_by_device": {}, **stored.values}
    record["boundaries"] = with_channels(stored.table("boundaries"))
    record["outputs"] = {name: with_channels(outputs.table(name)) for name in outputs.values}
    return Table(record, stored.where)


def _lost_work(old: Table, new: dict[str, Any]) -> Iterator[Message]:
    """Notice an accelerator that has lost nodes to another device, or has lost all its parts."""
    before, now = _counts(old.table("nodes_by_device")), Counter(new["nodes_by_device"])
    parts_before = _counts(old.table("parts_by_device"))
    for device in sorted({*before, *parts_before} - {FALLBACK_DEVICE}):
        others_gained = now.total() - now[device] > before.total() - before[device]
        if now[device] < before[device] and (others_gained or not now[device]):
            yield Regression.WORK_LEFT(device=device, unit="nodes", before=before[device], now=now[device])
        elif parts_before[device] and device not in new["parts_by_device"]:
            yield Regression.WORK_LEFT(device=device, unit="parts", before=parts_before[device], now=0)


def _worse_figures(subject: str, old: Table, new: dict[str, float], margins: Margins) -> Iterator[Message]:
    """Compare the errors and the top-1 agreement of one output, or of all the boundaries."""
    for figure in (*_ABSOLUTE_ERRORS, _CHANNEL_ERROR):
        before = _required(old, figure)
        if new[figure] > (limit := before * margins.error_factor + margins.error_slack):
            yield Regression.ERROR(
                figure=figure, subject=subject, before=before, now=new[figure], limit=limit
            )
    before, now = old.number("top1_agreement") or 0, new.get("top1_agreement", 0)
    if now < before - margins.top1_drop:
        yield Regression.TOP1(subject=subject, before=before, now=now)


def _counts(table: Table) -> Counter[str]:
    return Counter({device: table.integer(device) or 0 for device in table.values})


def _required(table: Table, key: str) -> float:
    number = table.number(key)
    if number is None:
        raise table.error(f"it lacks {key}", "Store it again with --seam-baseline update.")
    return number
