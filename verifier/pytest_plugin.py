"""Collect `*.seam.toml` suites. Every pytest run loads this file, so it imports the rest late."""

from __future__ import annotations

from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("seam", "onnx-seam suites (*.seam.toml)")
    group.addoption(
        "--seam-baseline",
        choices=("check", "update"),
        help="update: store each passing case's figures. check: fail any case that has none.",
    )
    group.addoption(
        "--seam-report", default="reports/seam", metavar="DIR", help="where reports and their index go"
    )


def pytest_configure(config: pytest.Config) -> None:
    if not hasattr(config, "workerinput"):  # under pytest-xdist, only the controller sees every case
        config.pluginmanager.register(_IndexWriter(config), "seam-index")


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> pytest.File | None:
    if not file_path.name.endswith(".seam.toml"):
        return None
    from verifier.suites.collection import SuiteFile

    return SuiteFile.from_parent(parent, path=file_path)


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, Any, None]:
    """Put a case's row of the index on its report, which is what reaches pytest-xdist's controller."""
    outcome = yield
    if hasattr(item, "seam_entry"):
        outcome.get_result().seam_entry = dict(item.seam_entry)


class _IndexWriter:
    """Gathers every case's row, writes the index at the end of the run, and prints the warnings."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._entries: dict[str, dict[str, Any]] = {}
        self._last_line = ""

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        entry = getattr(report, "seam_entry", None)
        if entry is not None and (report.when == "call" or not report.passed):
            outcome = "xfailed" if report.skipped and hasattr(report, "wasxfail") else report.outcome
            self._entries[report.nodeid] = entry | {
                "case": report.nodeid,
                "outcome": outcome,
                "seconds": round(report.duration, 2),
            }

    def pytest_sessionfinish(self) -> None:
        if not self._entries:
            return
        from onnx_seam.util.errors import SeamError
        from verifier.report.files import write_index

        folder = self._config.invocation_params.dir / self._config.getoption("seam_report")
        try:
            self._last_line = f"index at {write_index(list(self._entries.values()), folder)}"
        except SeamError as error:
            self._last_line = f"no index: {error.cause}"
        if unchecked := sum(entry.get("baseline") in ("none", "missing") for entry in self._entries.values()):
            self._last_line += (
                f"; {unchecked} of {len(self._entries)} cases had no baseline (see --seam-baseline)"
            )

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        """Print each warning once, with the cases that gave it, and then where the index is."""
        cases: dict[str, list[str]] = {}
        for case, entry in sorted(self._entries.items()):
            for warning in entry.get("warnings", ()):
                cases.setdefault(warning, []).append(case)
        for warning, (first, *others) in cases.items():
            more = f" and {len(others)} more" if others else ""
            terminalreporter.write_line(f"onnx-seam: warning in {first}{more}: {warning}", yellow=True)
        if self._last_line:
            terminalreporter.write_line(f"onnx-seam: {self._last_line}")
