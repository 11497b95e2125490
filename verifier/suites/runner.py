"""Run one case: split, verify, and hold the result to its expectations and its baseline."""

from __future__ import annotations

import shutil
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from onnx_seam.backends.registry import EVERY_DEVICE, by_device
from onnx_seam.chain.loader import find_parts
from onnx_seam.cli.flags import add_flags, new_parser, parse
from onnx_seam.util.messages import command_line
from onnx_seam.util.option_groups import LimitOptions
from onnx_seam.util.options import flags_for, spelled_path
from partitioner.api.partition import partition
from verifier.api.verify import verify
from verifier.options import VERIFY
from verifier.report.files import rewrite_pages
from verifier.report.summary import summary
from verifier.results import Result
from verifier.suites import baseline
from verifier.suites.reader import PARTITION_KEYS, Case

_RUNTIME = ("backend", "provider")
_LIMITS = {option.name for option in LimitOptions.declared()}
# Any of the case's keys on the left replaces all of the advised ones on the right.
_REPLACES = ((_LIMITS, _LIMITS), ({"inputs", "recorded"}, {"inputs", "samples"}))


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
            "partition", spelled_path(source), "-o", spelled_path(parts), "--force", *flags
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
