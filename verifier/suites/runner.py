"""Run one case: split, verify, and hold the result to its expectations and its baseline."""

from __future__ import annotations

import logging
import shutil
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from onnx_seam.backends.registry import EVERY_DEVICE, by_device
from onnx_seam.chain.loader import find_parts
from onnx_seam.cli.flags import add_flags, new_parser, parse
from onnx_seam.util.messages import Kind, Message, command_line
from onnx_seam.util.options import arguments_of_options, path_argument
from partitioner.api.partition import partition
from verifier.api.verify import verify
from verifier.options import VERIFY
from verifier.report.files import rewrite_pages
from verifier.report.summary import summary
from verifier.results import Result
from verifier.suites import baseline
from verifier.suites.reader import LIMIT_KEYS, PARTITION_KEYS, Case

logger = logging.getLogger(__name__)

_RUNTIME = ("backend", "provider")
# Any of the case's keys on the left replaces all of the advised ones on the right.
_REPLACES = (
    (LIMIT_KEYS, LIMIT_KEYS),
    ({"task"}, {"task", "min_agreement"}),
    ({"inputs", "recorded"}, {"inputs", "samples"}),
)


class CaseFault(Kind):
    """Why a case fails although its parts match the source."""

    TOO_MANY_PARTS = "there are {parts} parts, and max_parts is {most}"
    SHARE_TOO_LOW = "{device} runs {share:.1%} of the nodes, and its min_share is {least:.1%}"
    NO_BASELINE = "there is no baseline at {path}; store one with --seam-baseline update"
    NOT_STORED = "so no baseline was stored"
    REGRESSION = "worse than the baseline: {regression}"


class CaseLinks(NamedTuple):
    """How a case's report refers to the run of pytest that it belongs to."""

    test: str  # as pytest's command line selects it
    index_page: str  # the page of all cases, from the case's report


class CaseOutcome(NamedTuple):
    """A case's verification, and the text of its failure, which is empty if it passes."""

    result: Result
    failure: str


def run_case(
    case: Case, folder: Path, baseline_path: Path | None, update: bool, links: CaseLinks | None = None
) -> CaseOutcome:
    """Run a case, and write its report into `folder`. With `update`, store its baseline if it passes."""
    logger.info("running the case %s", case.name)
    source, parts, folder = map(_relative_to_cwd, (case.source, case.parts or folder / "parts", folder))
    options: dict[str, Any] = _relative_to_cwd(case.verify)
    partition_command = None
    if case.parts is None:
        keywords = _relative_to_cwd(case.partition)
        options = _with_advised_flags(options, partition(source, parts, force=True, **keywords).verify_flags)
        partition_command = _partition_command(source, parts, keywords)
    export = folder / "export" if case.verify.get("export") else None
    if export:
        shutil.rmtree(export, ignore_errors=True)
    options |= {"export": export, "report": folder / "report"}
    result = verify(source, parts, **options)
    unmet = list(_unmet_expectations(case, result, parts)) if result.passed else []
    if baseline_path is None:
        state, baseline_faults = "none", list[Message]()
    elif update:
        state, baseline_faults = _update_baseline(baseline_path, result, unmet)
    else:
        state, baseline_faults = _check_baseline(baseline_path, result, case.margins)
    faults, accept_command = unmet + baseline_faults, None
    if links and baseline_faults and not unmet:
        accept_command = command_line("pytest", links.test, "--seam-baseline", "update")
    record = {
        "name": case.name,
        "faults": faults,
        "baseline": state,
        "index": links and links.index_page,
        "partition_command": partition_command,
        "accept_command": accept_command,
    }
    result = replace(result, run=result.run | {"case": record})
    rewrite_pages(result, folder / "report")
    if result.passed and not faults:
        if case.parts is None:
            shutil.rmtree(parts)  # those of a failure stay, for the report's command to run on
        return CaseOutcome(result, "")
    paragraphs = ["\n".join(faults), summary(result, with_warnings=True)]
    return CaseOutcome(result, "\n\n".join(filter(None, paragraphs)))


def _relative_to_cwd(value: Any) -> Any:
    """Give paths from the current folder, so that the report's commands also work in another checkout."""
    if isinstance(value, dict):
        return {key: _relative_to_cwd(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_relative_to_cwd, value))
    is_inside = isinstance(value, Path) and value.is_relative_to(Path.cwd())
    return value.relative_to(Path.cwd()) if is_inside else value


def _partition_command(source: Path, parts: Path, keywords: dict[str, Any]) -> str:
    flags = arguments_of_options((PARTITION_KEYS[key], value) for key, value in keywords.items())
    return command_line("partition", path_argument(source), "-o", path_argument(parts), "--force", *flags)


def _unmet_expectations(case: Case, result: Result, parts: Path) -> Iterator[Message]:
    """Hold the parts to the case's `expect` table."""
    if case.max_parts is not None and len(result.parts) > case.max_parts:
        yield CaseFault.TOO_MANY_PARTS(parts=len(result.parts), most=case.max_parts)
    nodes: Counter[str] = Counter()
    for part in find_parts(parts, case.verify.get("subgraphs")).parts if case.min_share else ():
        nodes[part.device] += len(part.graph.nodes) - len(part.graph.constant)
    for device, least in case.min_share.items():
        if (share := nodes[device] / max(nodes.total(), 1)) < least:
            yield CaseFault.SHARE_TOO_LOW(device=device, share=share, least=least)


def _update_baseline(path: Path, result: Result, unmet: list[Message]) -> tuple[str, list[Message]]:
    """Store the baseline of a case that passes. Return its state for the index, and any faults."""
    if not result.passed or unmet:
        return "not stored", [CaseFault.NOT_STORED()] if result.passed else []
    baseline.store(path, result)
    return "stored", []


def _check_baseline(path: Path, result: Result, margins: baseline.Margins) -> tuple[str, list[Message]]:
    """Compare a result with its baseline. Return the baseline's state for the index, and any faults."""
    if not path.exists():
        return "missing", [CaseFault.NO_BASELINE(path=str(_relative_to_cwd(path)))] if result.passed else []
    if not result.passed:
        return "not checked", []
    return "checked", [
        CaseFault.REGRESSION(regression=each) for each in baseline.regressions(path, result, margins)
    ]


def _with_advised_flags(own: dict[str, Any], verify_flags: list[str]) -> dict[str, Any]:
    """Add to a case's keywords for `verify` those that the manifest's flags stand for."""
    parser = new_parser("verify", "", "", None)
    add_flags(parser, VERIFY)
    given = {key for key, value in own.items() if value is not False}
    replaced = set[str]().union(*(advised for keys, advised in _REPLACES if keys & given))
    advised = {key: value for key, value in parse(parser, verify_flags).items() if key not in replaced}
    others = {key: value for key, value in advised.items() if key not in _RUNTIME}
    return others | own | _merged_runtimes(own, advised)


def _merged_runtimes(own: dict[str, Any], advised: dict[str, Any]) -> dict[str, Any]:
    """Merge the case's `backend` and `provider` with the advised ones, device by device.

    A device keeps its advised runtime unless the case sets one for it, or for every device.
    """
    named = {device for key in _RUNTIME for device in by_device(own.get(key))}
    runtimes = {}
    for key in () if EVERY_DEVICE in named else _RUNTIME:
        if kept := {
            device: name for device, name in by_device(advised.get(key)).items() if device not in named
        }:
            runtimes[key] = kept | by_device(own.get(key))
    return runtimes
