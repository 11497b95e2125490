"""report.html, and the index of a suite: each one file that needs no network."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterator
from datetime import datetime
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

from onnx_seam.compare.metrics import limit_terms
from onnx_seam.compare.results import ISOLATED, RECORDED, TensorResult, without_repeats
from onnx_seam.util.messages import counted
from onnx_seam.util.options import IN_MEMORY
from verifier.report import charts, tables, text
from verifier.report.text import (
    NO_CURVE,
    SPREAD_WIDELY,
    curve_basis,
    is_spread_widely,
    pair_lines,
    relevant_changes,
    reproducer_command,
    step_findings,
    timing,
)
from verifier.results import Result

if TYPE_CHECKING:
    import jinja2

_MOST_CHANGES, _MOST_CHANGES_IN_A_PART = 500, 3
_DRAWN_FIELDS = ("file", "device", "backend", "nodes", "status", "seconds")
_FLAG = re.compile(r"((?<![\w'-])--[a-z][a-z0-9-]*)")
_ROUNDING_DB = 60  # an error below this is not worth looking into


@cache
def _templates() -> jinja2.Environment:
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "around_flags": _FLAG.split,
        "counted": counted,
        "duration": tables.duration,
        "meaning": tables.meaning_of,
        "percent": tables.percent,
        "sentence": lambda text: text[:1].upper() + text[1:],
        "when": lambda date: f"{datetime.fromisoformat(date):%Y-%m-%d %H:%M UTC%z}".removesuffix("+0000"),
    }
    environment.globals["tones"] = {result: tone for result, (_, tone) in tables.RESULTS.items()}
    return environment


def _render(template: str, **values: Any) -> bytes:
    return _templates().get_template(template).render(**values).encode(errors="replace")


def index_html(entries: list[dict[str, Any]]) -> bytes:
    cases = tables.case_table(entries)
    counts = Counter(entry["outcome"] for entry in entries)
    return _render(
        "index.html",
        cases=cases,
        headline=", ".join(f"{counts[outcome]:,} {outcome}" for outcome in cases.results),
        date=datetime.now().astimezone().isoformat(),
        terms=tables.SUITE_TERMS,
    )


def report_html(result: Result) -> bytes:
    worst, case = result.worst_rows, result.run.get("case")
    layers, steps = result.layers, result.steps
    return _render(
        "report.html",
        result=result,
        case=case,
        verdict="fail" if case and case["faults"] else result.verdict,
        headline=text.headline(result),
        facts=dict(_facts(result)),
        next_steps=next_steps(result),
        plan=_plan(result),
        errors=charts.error_by_part(result.parts),
        histograms=charts.histograms(worst),
        changes=text.relevant_changes(result)[:_MOST_CHANGES],
        tensors=tables.tensor_table(worst, without_repeats(result.rows), result.run.get("aimed", ()), steps),
        parts=tables.part_table(result),
        layers=layers
        and {
            "table": tables.layer_table(layers),
            "by_depth": charts.error_by_depth(layers),
            "curve": charts.restored_curve(layers),
            "curve_basis": curve_basis(layers),
            "no_curve": NO_CURVE,
        },
        steps=steps
        and {
            "charts": charts.error_by_step(steps),
            "findings": step_findings(steps),
            "pairs": pair_lines(steps),
        },
        timing=timing(result),
        limits=_limits(result),
        can_repeat=IN_MEMORY not in result.run["command"],
        terms=tables.TERMS | (tables.LAYER_TERMS if layers else {}) | (tables.STEP_TERMS if steps else {}),
    )


def _facts(result: Result) -> Iterator[tuple[str, str]]:
    """The figures at the head of the page, over every sample."""
    devices = Counter(part.device for part in result.parts)
    on = ", ".join(f"{count:,} on {device}" for device, count in devices.items())
    yield "Parts", on if len(devices) <= 3 else f"{len(result.parts):,} on {len(devices)} devices"
    yield "Structure", result.structure
    if result.run["samples"]:
        origin = "generated" if result.run["inputs"] == "generated" else "given"
        yield "Samples", f"{result.run['samples']:,} {origin}"
    if result.steps and result.steps.tokens:
        yield "Tokens that match", f"{result.steps.matching_tokens:,} of {result.steps.tokens:,}"
    rows = without_repeats(result.rows)
    outputs = [row.metrics for row in rows if row.mode != ISOLATED and text.is_answer(row, result.steps)]
    if measured := [metrics for metrics in outputs if metrics.worst_error is not None]:
        worst = max(measured, key=lambda metrics: metrics.worst_error or 0)
        yield "Largest error in the outputs", text.largest_error(worst)
        least = min(math.inf if metrics.sqnr_db is None else metrics.sqnr_db for metrics in measured)
        if math.isfinite(least) and not worst.is_beyond_figures:
            yield "Lowest SQNR in the outputs", tables.decibels(least)


def _limits(result: Result) -> dict[str, int]:
    """Count the tensors that were held to each set of limits."""
    aimed = result.run.get("aimed", ())
    first: dict[tuple[str, str], TensorResult] = {}
    for row in without_repeats(result.rows):
        if row.mode != ISOLATED and str(row.sample) not in aimed:
            first.setdefault((row.part, row.tensor), row)
    return dict(Counter("; ".join(limit_terms(r.metrics, scaled=True)) for r in first.values()).most_common())


def _plan(result: Result) -> dict[str, Any] | None:
    """What the script draws the plan from."""
    plan, blame = result.plan, result.blame
    if plan is None or not result.parts:
        return None
    remarks: dict[str, list[str]] = {}
    for remark in (*result.problems, *text.relevant_changes(result)):
        remarks.setdefault(remark.part, []).append(remark.message)
    notes: dict[str, list[str]] = {}
    for file, _, words in (note.partition(": ") for note in result.notes):
        notes.setdefault(file, []).append(words)
    parts = [
        {
            **vars(contents),
            **{key: getattr(part, key) for key in _DRAWN_FIELDS},
            "tone": tables.RESULTS[part.status][1],
            "running": part.seconds and tables.duration(part.seconds),
            "remarks": remarks.get(part.file, [])[:_MOST_CHANGES_IN_A_PART],
            "remark_count": len(remarks.get(part.file, ())),
            "notes": notes.get(part.file, []),
        }
        for part, contents in zip(result.parts, plan.parts, strict=True)
    ]
    return {
        "parts": parts,
        "links": list(map(vars, plan.links)),
        "culprit": next((at for at, p in enumerate(result.parts) if blame and p.file == blame.part), None),
    }


class NextStep(NamedTuple):
    words: str
    command: str | None = None
    section: str | None = None  # of the page, where the rest is


def next_steps(result: Result) -> list[NextStep]:
    advice, ranking, alone = list(map(NextStep, result.advice)), list(_ranking(result)), list(_alone(result))
    blame = result.blame
    if blame is None:
        is_lossy = any(
            row.role == "output" and row.metrics.least_sqnr_db < _ROUNDING_DB
            for row in without_repeats(result.rows)
        )
        has_parts = not result.run.get("case", {}).get("partition_command")  # a suite deletes those it made
        is_worth_ranking = is_lossy and (has_parts or result.layers)
        return [*_for_the_case(result), *advice, *(ranking if is_worth_ranking else [])]
    changes = relevant_changes(result)
    is_fault = bool(changes) and changes[0] not in result.conversion_changes
    if blame.is_spread or result.layers:
        steps = [*advice, *(ranking or alone)]
    elif is_fault:  # looser limits would only hide it
        steps = [*(alone or ranking), *advice]
    else:
        steps = [*advice, *alone, *ranking]
    return steps or [_last_resort(result)]


def _for_the_case(result: Result) -> Iterator[NextStep]:
    case = result.run.get("case")
    if case and case["accept_command"]:
        yield NextStep("If these results are right, store them as the baseline:", case["accept_command"])
    elif case and case["faults"]:
        yield NextStep("Change the split to meet what the case expects, or change that in the suite.")


def _alone(result: Result) -> Iterator[NextStep]:
    if command := reproducer_command(result):
        yield NextStep("Run that layer alone:", command)


def _last_resort(result: Result) -> NextStep:
    if result.problems:
        return NextStep("Replace that part, or partition the model again.")
    return NextStep(
        "Look at what differs from the source.", section="changes" if result.changes else "tensors"
    )


def _ranking(result: Result) -> Iterator[NextStep]:
    layers, command = result.layers, result.run["command"]
    if layers is not None and is_spread_widely(layers):
        yield NextStep(f"{SPREAD_WIDELY} Try a finer precision, or better calibration.", section="layers")
    elif layers is not None and layers.costly:
        yield NextStep(
            f"The layer that is most worth restoring is {layers.costly[0].node!r}.", section="layers"
        )
    elif (
        layers is None and not result.problems and any(map(_can_be_taken_apart, without_repeats(result.rows)))
    ):
        words = "Rank the layers by what each costs the outputs"
        is_python = IN_MEMORY in command
        yield (
            NextStep(f"{words}, with layers=True.")
            if is_python
            else NextStep(f"{words}:", f"{command} --layers")
        )


def _can_be_taken_apart(row: TensorResult) -> bool:
    """What a board did cannot be run again here."""
    return row.metrics.status != "exact" and row.mode != RECORDED
