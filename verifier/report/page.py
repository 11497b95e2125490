"""report.html, and the index of a suite: each one file that needs no network."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterator
from datetime import datetime
from functools import cache
from typing import TYPE_CHECKING, Any

from partitioner.common.errors import counted
from partitioner.options.spelling import IN_MEMORY
from verifier.report import findings, grid, plots, tables, terms
from verifier.report.layer_lines import NO_CURVE, curve_basis
from verifier.report.next_steps import next_steps
from verifier.report.step_lines import pair_lines, step_findings
from verifier.report.timing import timing
from verifier.results.packing import without_repeats
from verifier.results.records import Result
from verifier.results.rows import ISOLATED, Row
from verifier.results.standing import limit_terms

if TYPE_CHECKING:
    import jinja2

_MOST_CHANGES, _MOST_CHANGES_IN_A_PART = 500, 3
_DRAWN_FIELDS = ("file", "device", "backend", "nodes", "status", "seconds")
_FLAG = re.compile(r"((?<![\w'-])--[a-z][a-z0-9-]*)")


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
        "duration": grid.duration,
        "meaning": terms.meaning_of,
        "percent": grid.percent,
        "sentence": lambda text: text[:1].upper() + text[1:],
        "when": lambda date: f"{datetime.fromisoformat(date):%Y-%m-%d %H:%M UTC%z}".removesuffix("+0000"),
    }
    environment.globals["tones"] = {result: tone for result, (_, tone) in grid.RESULTS.items()}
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
        terms=terms.SUITE_TERMS,
    )


def report_html(result: Result) -> bytes:
    worst, case = result.worst_rows, result.run.get("case")
    layers, steps = result.layers, result.steps
    return _render(
        "report.html",
        result=result,
        case=case,
        verdict="fail" if case and case["faults"] else result.verdict,
        headline=findings.headline(result),
        facts=dict(_facts(result)),
        next_steps=next_steps(result),
        plan=_plan(result),
        errors=plots.error_by_part(result.parts),
        histograms=plots.histograms(worst),
        changes=findings.relevant_changes(result)[:_MOST_CHANGES],
        tensors=tables.tensor_table(worst, without_repeats(result.rows), result.run.get("aimed", ()), steps),
        parts=tables.part_table(result),
        layers=layers
        and {
            "table": tables.layer_table(layers),
            "by_depth": plots.error_by_depth(layers),
            "curve": plots.restored_curve(layers),
            "curve_basis": curve_basis(layers),
            "no_curve": NO_CURVE,
        },
        steps=steps
        and {
            "charts": plots.error_by_step(steps),
            "findings": step_findings(steps),
            "pairs": pair_lines(steps),
        },
        timing=timing(result),
        limits=_limits(result),
        can_repeat=IN_MEMORY not in result.run["command"],
        terms=terms.TERMS | (terms.LAYER_TERMS if layers else {}) | (terms.STEP_TERMS if steps else {}),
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
    outputs = [row.metrics for row in rows if row.mode != ISOLATED and findings.is_answer(row, result.steps)]
    if measured := [metrics for metrics in outputs if metrics.worst_error is not None]:
        worst = max(measured, key=lambda metrics: metrics.worst_error or 0)
        yield "Largest error in the outputs", findings.largest_error(worst)
        least = min(math.inf if metrics.sqnr_db is None else metrics.sqnr_db for metrics in measured)
        if math.isfinite(least) and not worst.is_beyond_figures:
            yield "Lowest SQNR in the outputs", grid.decibels(least)


def _limits(result: Result) -> dict[str, int]:
    """Count the tensors that were held to each set of limits."""
    aimed = result.run.get("aimed", ())
    first: dict[tuple[str, str], Row] = {}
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
    for remark in (*result.problems, *findings.relevant_changes(result)):
        remarks.setdefault(remark.part, []).append(remark.message)
    notes: dict[str, list[str]] = {}
    for file, _, words in (note.partition(": ") for note in result.notes):
        notes.setdefault(file, []).append(words)
    parts = [
        {
            **vars(contents),
            **{key: getattr(part, key) for key in _DRAWN_FIELDS},
            "tone": grid.RESULTS[part.status][1],
            "running": part.seconds and grid.duration(part.seconds),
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
