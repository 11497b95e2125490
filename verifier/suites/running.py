"""Run one case: split, verify, and hold the result to its expectations and its baseline."""

from __future__ import annotations

import shutil
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from partitioner.api.partition import partition
from partitioner.parts.loading import find_parts
from verifier.api.verify import verify
from verifier.report.summary import summary
from verifier.results.records import Result
from verifier.suites import baseline
from verifier.suites.reading import Case


def run_case(case: Case, folder: Path, stored: Path | None, update: bool) -> tuple[Result, str]:
    """Return the result, and why the case fails, if it does. `stored` is its baseline, if it uses one."""
    parts = case.parts or folder / "parts"
    if case.parts is None:
        partition(case.source, parts, force=True, **case.partition)
    export = folder / "export" if case.verify.get("export") else None
    if export:
        shutil.rmtree(export, ignore_errors=True)
    options: dict[str, Any] = {**case.verify, "export": export, "report": folder / "report"}
    result = verify(case.source, parts, **options)
    faults = list(_unmet_expectations(case, result, parts)) if result.passed else []
    if result.passed and stored is not None:
        if update and not faults:
            baseline.store(stored, result)
        elif update:
            faults.append("so no baseline was stored")
        elif not stored.exists():
            faults.append(f"there is no baseline at {stored}; store one with --seam-baseline update")
        else:
            faults += (
                f"worse than the baseline: {text}"
                for text in baseline.regressions(stored, result, case.margins)
            )
    if result.passed and not faults:
        if case.parts is None:
            shutil.rmtree(parts)  # those of a failure stay, for the report's command to run on
        return result, ""
    paragraphs = ["\n".join(faults), summary(result, with_warnings=True)]
    return result, "\n\n".join(filter(None, paragraphs))


def _unmet_expectations(case: Case, result: Result, parts: Path) -> Iterator[str]:
    if case.max_parts is not None and len(result.parts) > case.max_parts:
        yield f"there are {len(result.parts)} parts, and max_parts is {case.max_parts}"
    work: Counter[str] = Counter()
    for part in find_parts(parts, case.verify.get("subgraphs")).parts if case.min_share else ():
        work[part.device] += len(part.graph.nodes) - len(part.graph.constant)
    for device, least in case.min_share.items():
        if (share := work[device] / max(work.total(), 1)) < least:
            yield f"{device} runs {share:.1%} of the nodes, and its min_share is {least:.1%}"
