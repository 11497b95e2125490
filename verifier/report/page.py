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
from verifier.report import charts, drawings, glossary, tables, text
from verifier.results import Result

if TYPE_CHECKING:
    import jinja2

_MAX_CHANGES, _MAX_FINDINGS_IN_A_PART = 500, 50
_DRAWN_FIELDS = ("file", "device", "backend", "nodes", "status", "seconds")
_FLAG = re.compile(r"((?<![\w'-])--[a-z][a-z0-9-]*)")
_ROUNDING_DB = 60  # an error below this is not worth looking into


def report_html(result: Result) -> bytes:
    """Render a result's page."""
    worst, case = result.worst_rows, result.run.get("case")
    layers, steps = result.layers, result.steps
    search = result.plan.precision_search if result.plan else None
    return _render(
        "report.html",
        result=result,
        case=case,
        verdict="fail" if case and case["faults"] else result.verdict,
        headline=text.headline(result),
        facts=dict(_key_figures(result)),
        next_steps=_next_steps(result),
        plan=_plan_data(result),
        has_precisions=search is not None,
        precision_curve=search and charts.precision_curve(search),
        errors=charts.error_by_part(result.parts),
        histograms=charts.histograms(worst),
        changes=text.changes_by_relevance(result)[:_MAX_CHANGES],
        tensors=tables.tensor_table(result),
        parts=tables.part_table(result),
        layers=layers
        and {
            "table": tables.layer_table(layers),
            "by_depth": charts.error_by_depth(layers),
            "curve": charts.restored_curve(layers),
            "curve_basis": text.curve_samples_phrase(layers),
            "no_curve": text.NO_CURVE,
        },
        steps=steps
        and {
            "charts": charts.error_by_step(steps),
            "findings": text.step_findings(steps),
            "pairs": text.state_lines(steps),
        },
        timing=charts.time_breakdowns(result),
        limits=_limit_counts(result),
        can_repeat=IN_MEMORY not in result.run["command"],
        terms=glossary.TERMS
        | (glossary.TASK_TERMS if result.tasks else {})
        | (glossary.LAYER_TERMS if layers else {})
        | (glossary.STEP_TERMS if steps else {}),
    )


def index_html(entries: list[dict[str, Any]]) -> bytes:
    """Render the page that lists the cases of a run of pytest."""
    cases = tables.case_table(entries)
    counts = Counter(entry["outcome"] for entry in entries)
    return _render(
        "index.html",
        cases=cases,
        headline=", ".join(f"{counts[outcome]:,} {outcome}" for outcome in cases.results),
        date=datetime.now().astimezone().isoformat(),
        terms=glossary.SUITE_TERMS,
    )


@cache
def _templates() -> jinja2.Environment:
    """Set up Jinja, which is imported only once a page is wanted."""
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
        "drawing": drawings.drawing,
        "sample_name": text.sample_name,
        "task_figure": text.task_figure,
        "duration": text.duration,
        "meaning": glossary.meaning_of,
        "percent": text.percent,
        "sentence": lambda line: line[:1].upper() + line[1:],
        "when": lambda date: f"{datetime.fromisoformat(date):%Y-%m-%d %H:%M UTC%z}".removesuffix("+0000"),
    }
    environment.globals["colors"] = {status: color for status, (_, color) in tables.STATUS_STYLES.items()}
    return environment


def _render(template: str, **values: Any) -> bytes:
    return _templates().get_template(template).render(**values).encode(errors="replace")


def _key_figures(result: Result) -> Iterator[tuple[str, str]]:
    """Yield the figures at the head of the page, over every sample, each with its label."""
    devices = Counter(part.device for part in result.parts)
    on = ", ".join(f"{count:,} on {device}" for device, count in devices.items())
    yield "Parts", on if len(devices) <= 3 else f"{len(result.parts):,} on {len(devices)} devices"
    yield "Structure", result.structure
    if result.run["samples"]:
        yield (
            "Samples",
            f"{result.run['samples'] - len(result.edge_case_samples):,} {text.origin_of_samples(result)}",
        )
    for task in (task for task in result.tasks if task.agreement is not None):
        yield f"Agreement on {task.kind}", text.number(task.agreement, 4)
    if result.steps and result.steps.tokens:
        yield "Tokens that match", f"{result.steps.matching_tokens:,} of {result.steps.tokens:,}"
    rows = without_repeats(result.rows)
    outputs = [
        row.metrics for row in rows if row.mode != ISOLATED and text.is_final_output(row, result.steps)
    ]
    if measured := [metrics for metrics in outputs if metrics.worst_error is not None]:
        worst = max(measured, key=lambda metrics: metrics.worst_error or 0)
        yield "Largest error in the outputs", text.largest_error(worst)
        least = min(math.inf if metrics.sqnr_db is None else metrics.sqnr_db for metrics in measured)
        if math.isfinite(least) and not worst.is_incomparable:
            yield "Lowest SQNR in the outputs", text.decibels(least)


def _limit_counts(result: Result) -> dict[str, int]:
    """Count the tensors that were held to each set of limits."""
    usual, on_edge_cases = dict[str, set[tuple[str, str]]](), dict[str, set[tuple[str, str]]]()
    for row in (row for row in without_repeats(result.rows) if row.mode != ISOLATED):
        held = on_edge_cases if row.sample in result.edge_case_samples else usual
        held.setdefault("; ".join(limit_terms(row.metrics, scaled=True)), set()).add((row.part, row.tensor))
    looser = {
        f"{terms} on edge-case samples,": each for terms, each in on_edge_cases.items() if terms not in usual
    }
    return dict(Counter({terms: len(each) for terms, each in (usual | looser).items()}).most_common())


def _plan_data(result: Result) -> dict[str, Any] | None:
    """Gather what plan.js and part.js draw the plan from."""
    plan, blame = result.plan, result.blame
    if plan is None or not result.parts:
        return None
    findings: dict[str, list[str]] = {}
    converted = {(change.part, change.message) for change in result.conversion_changes}
    for finding in (*result.problems, *text.changes_by_relevance(result)):
        if (finding.part, finding.message) not in converted:
            findings.setdefault(finding.part, []).append(finding.message)
    for file, count in Counter(change.part for change in result.conversion_changes).items():
        findings.setdefault(file, []).append(f"{counted(count, 'change')} that the conversion explains")
    notes: dict[str, list[str]] = {}
    for note in result.notes:
        file, _, rest = note.partition(": ")  # a note about one part starts with its file
        notes.setdefault(file, []).append(rest)
    parts = [
        {
            **vars(contents),
            **{key: getattr(part, key) for key in _DRAWN_FIELDS},
            "color": tables.STATUS_STYLES[part.status][1],
            "running": part.seconds and text.duration(part.seconds),
            "findings": findings.get(part.file, [])[:_MAX_FINDINGS_IN_A_PART],
            "finding_count": len(findings.get(part.file, ())),
            "notes": notes.get(part.file, []),
        }
        for part, contents in zip(result.parts, plan.parts, strict=True)
    ]
    return {
        "parts": parts,
        "tensors": list(map(vars, plan.tensors)),
        "culprit": next((at for at, p in enumerate(result.parts) if blame and p.file == blame.part), None),
    }


class _NextStep(NamedTuple):
    """One suggestion on the first screen."""

    text: str
    command: str | None = None
    section: str | None = None  # of the page, where the rest is


def _next_steps(result: Result) -> list[_NextStep]:
    """Choose what to suggest, the most useful first: advice, the reproducer, or ranking the layers."""
    advice = [_NextStep(each, _command_with(result, each)) for each in result.advice]
    ranking, reproducer = list(_ranking_steps(result)), text.reproducer_command(result)
    reproducing = [_NextStep("Run that layer alone:", reproducer)] if reproducer else []
    blame = result.blame
    if blame is None:
        is_lossy = any(
            row.role == "output" and row.metrics.min_group_sqnr_db < _ROUNDING_DB
            for row in without_repeats(result.rows)
        )
        has_parts = not result.run.get("case", {}).get("partition_command")  # a suite deletes those it made
        is_worth_ranking = is_lossy and (has_parts or result.layers)
        return [*_case_steps(result), *advice, *(ranking if is_worth_ranking else [])]
    changes = text.changes_by_relevance(result)
    is_fault = bool(changes) and changes[0] not in result.conversion_changes
    if blame.is_spread or result.layers:
        steps = [*advice, *ranking, *reproducing]
    elif is_fault:  # looser limits would only hide it
        steps = [*(reproducing or ranking), *advice]
    else:
        steps = [*advice, *reproducing, *ranking]
    return steps or [_fallback_step(result)]


def _command_with(result: Result, advice: str) -> str | None:
    """Return the run's own command with the flags that some advice names, if it spells them out."""
    flags, command = getattr(advice, "facts", {}).get("flags"), result.run["command"]
    if not flags or IN_MEMORY in command:
        return None
    return re.sub(rf" {flags.split()[0]} [\d.e+-]+(?= |$)", "", command) + f" {flags}"  # in place of its own


def _case_steps(result: Result) -> Iterator[_NextStep]:
    """Suggest what to do about a suite's case that misses its baseline or its expectations."""
    case = result.run.get("case")
    if case and case["accept_command"]:
        yield _NextStep("If these results are right, store them as the baseline:", case["accept_command"])
    elif case and case["faults"]:
        yield _NextStep("Change the split to meet what the case expects, or change that in the suite.")


def _fallback_step(result: Result) -> _NextStep:
    """Suggest something for a failure that has no better lead."""
    if result.problems:
        return _NextStep("Replace that part, or partition the model again.")
    return _NextStep(
        "Look at what differs from the source.", section="changes" if result.changes else "tensors"
    )


def _ranking_steps(result: Result) -> Iterator[_NextStep]:
    """Point to what `--layers` found, or suggest running it."""
    layers, command = result.layers, result.run["command"]
    if layers is not None and text.is_spread_widely(layers):
        yield _NextStep(
            f"{text.SPREAD_WIDELY} Try a finer precision, or better calibration.", section="layers"
        )
    elif layers is not None and layers.costly:
        yield _NextStep(
            f"The layer that is most worth restoring is {layers.costly[0].node!r}.", section="layers"
        )
    elif (
        layers is None
        and not result.problems
        and result.verdict != "inconclusive"
        and any(map(_can_be_ranked, without_repeats(result.rows)))
    ):
        advice = "Rank the layers by what each costs the outputs"
        if IN_MEMORY in command:
            yield _NextStep(f"{advice}, with layers=True.")
        else:
            yield _NextStep(f"{advice}:", f"{command} --layers")


def _can_be_ranked(row: TensorResult) -> bool:
    """Tell whether a tensor has an error that layers could explain. What a board did cannot be run again."""
    return row.metrics.status != "exact" and row.mode != RECORDED
