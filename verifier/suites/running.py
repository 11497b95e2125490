"""Run one case: split, verify, and hold the result to its expectations and its baseline."""

from __future__ import annotations

import shutil
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from partitioner.api.partition import partition
from partitioner.common.quoting import command_line
from partitioner.options.spelling import flags_for, spelt_path
from partitioner.parts.loading import find_parts
from verifier.api.verify import verify
from verifier.report.folder import rewrite_pages
from verifier.report.summary import summary
from verifier.results.records import Result
from verifier.suites import baseline
from verifier.suites.inheriting import with_advised
from verifier.suites.reading import PARTITION_KEYS, Case


class Place(NamedTuple):
    """Where a case stands in a run of pytest."""

    test: str  # as pytest's command line selects it
    page: str  # the page of all cases, from the case's report


def run_case(
    case: Case, folder: Path, stored: Path | None, update: bool, place: Place | None = None
) -> tuple[Result, str]:
    """Return the result, and why the case fails, if it does. `stored` is its baseline, if it uses one."""
    source, parts, folder = _near(case.source), _near(case.parts or folder / "parts"), _near(folder)
    splitting, partition_command = {key: _near(value) for key, value in case.partition.items()}, None
    options: dict[str, Any] = {key: _near(value) for key, value in case.verify.items()}
    if case.parts is None:
        options = with_advised(options, partition(source, parts, force=True, **splitting).verify_flags)
        flags = flags_for((PARTITION_KEYS[key], value) for key, value in splitting.items())
        partition_command = command_line(
            "partition", spelt_path(source), "-o", spelt_path(parts), "--force", *flags
        )
    export = folder / "export" if case.verify.get("export") else None
    if export:
        shutil.rmtree(export, ignore_errors=True)
    options |= {"export": export, "report": folder / "report"}
    result = verify(source, parts, **options)
    unmet = list(_unmet_expectations(case, result, parts)) if result.passed else []
    state, missed = _against_baseline(case, result, stored, update, is_sound=result.passed and not unmet)
    faults = unmet + missed
    accept_command = None
    if place and missed and not unmet:
        accept_command = command_line("pytest", place.test, "--seam-baseline", "update")
    record = {
        "name": case.name,
        "faults": faults,
        "baseline": state,
        "index": place and place.page,
        "partition_command": partition_command,
        "accept_command": accept_command,
    }
    result = replace(result, run=result.run | {"case": record})
    rewrite_pages(result, folder / "report")
    if result.passed and not faults:
        if case.parts is None:
            shutil.rmtree(parts)  # those of a failure stay, for the report's command to run on
        return result, ""
    paragraphs = ["\n".join(faults), summary(result, with_warnings=True)]
    return result, "\n\n".join(filter(None, paragraphs))


def _near(value: Any) -> Any:
    """Give paths from the current folder, so that the report's commands also work in another checkout."""
    if isinstance(value, list):
        return list(map(_near, value))
    is_inside = isinstance(value, Path) and value.is_relative_to(Path.cwd())
    return value.relative_to(Path.cwd()) if is_inside else value


def _against_baseline(
    case: Case, result: Result, stored: Path | None, update: bool, is_sound: bool
) -> tuple[str, list[str]]:
    """Return what became of the baseline, and the faults that it shows."""
    if stored is None:
        return "none", []
    if update and is_sound:
        baseline.store(stored, result)
        return "stored", []
    if update:
        return "not stored", ["so no baseline was stored"] if result.passed else []
    if not stored.exists():
        fault = f"there is no baseline at {_near(stored)}; store one with --seam-baseline update"
        return "missing", [fault] if result.passed else []
    if not result.passed:
        return "not checked", []
    regressions = baseline.regressions(stored, result, case.margins)
    return "checked", [f"worse than the baseline: {text}" for text in regressions]


def _unmet_expectations(case: Case, result: Result, parts: Path) -> Iterator[str]:
    if case.max_parts is not None and len(result.parts) > case.max_parts:
        yield f"there are {len(result.parts)} parts, and max_parts is {case.max_parts}"
    work: Counter[str] = Counter()
    for part in find_parts(parts, case.verify.get("subgraphs")).parts if case.min_share else ():
        work[part.device] += len(part.graph.nodes) - len(part.graph.constant)
    for device, least in case.min_share.items():
        if (share := work[device] / max(work.total(), 1)) < least:
            yield f"{device} runs {share:.1%} of the nodes, and its min_share is {least:.1%}"
