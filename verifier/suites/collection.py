"""A suite as pytest sees it: a file of test items."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

from onnx_seam.util.errors import SeamError
from verifier.suites.reader import SUFFIX, Case, read_suite, slug


class CaseFailed(AssertionError):
    """A case's failure. Its message is all that the user needs to see, so it gets no traceback."""


class SuiteFile(pytest.File):
    """A `*.seam.toml` file, which yields an item for each case."""

    def collect(self) -> Iterator[CaseItem]:
        try:
            cases = read_suite(self.path)
        except SeamError as error:
            raise self.CollectError(str(error)) from error
        for case in cases:
            yield CaseItem.from_parent(self, name=case.name, case=case)


class CaseItem(pytest.Item):
    """One case as a test."""

    def __init__(self, *, case: Case, **options: Any) -> None:
        super().__init__(**options)
        self.case = case
        # Its row of the index. pytest-xdist sends on only built-in types, so it holds no Message.
        self.seam_entry: dict[str, Any] = {}
        for name, arguments in case.marks:
            self.add_marker(getattr(pytest.mark, name)(**arguments))

    def runtest(self) -> None:
        """Run the case, and fill in its row of the index."""
        from verifier.report.text import largest_error
        from verifier.suites.runner import CaseLinks, run_case

        root: Path = self.config.invocation_params.dir / self.config.getoption("seam_report")
        suite = self.nodeid.partition("::")[0] or self.path.name
        relative = Path(slug(suite.removesuffix(SUFFIX)), slug(self.name))
        mode, baseline_path = self.config.getoption("seam_baseline"), self._baseline_path()
        self.seam_entry["baseline"] = "not checked" if baseline_path else "none"  # in case of an error
        links = CaseLinks(f"{os.path.relpath(self.path)}::{self.name}", "../../../index.html")
        result, failure = run_case(self.case, root / relative, baseline_path, mode == "update", links)
        incomparable = (largest_error(row.metrics) for row in result.rows if row.metrics.is_incomparable)
        errors = [part.chained_error for part in result.parts if part.chained_error is not None]
        self.seam_entry |= {
            "verdict": result.verdict,
            "structure": result.structure,
            "parts": len(result.parts),
            "max_abs_error": max(errors, default=None),
            "incomparable_error": next(incomparable, None),
            "baseline": result.run["case"]["baseline"],
            "report": (relative / "report" / "report.html").as_posix(),
            "message": failure.partition("\n")[0] or "; ".join(result.warnings),
            "warnings": [] if failure else list(map(str, result.warnings)),  # a failure's text has them
        }
        if failure:
            raise CaseFailed(failure)

    def _baseline_path(self) -> Path | None:
        """Return where the case's baseline belongs, or None if it uses none.

        Once a suite has baselines, every case needs one, unless it opts out.
        """
        folder = self.path.with_name(self.path.name.removesuffix(SUFFIX) + ".baselines")
        wanted = self.case.baseline
        if wanted is None:
            wanted = folder.is_dir() or self.config.getoption("seam_baseline") is not None
        return folder / f"{slug(self.name)}.json" if wanted else None

    def repr_failure(self, excinfo: pytest.ExceptionInfo[BaseException], style: Any = None) -> Any:
        if isinstance(excinfo.value, CaseFailed):
            return str(excinfo.value)
        if isinstance(excinfo.value, SeamError):
            self.seam_entry["message"] = str(excinfo.value.cause)
            return f"error: {excinfo.value}"
        return super().repr_failure(excinfo, style)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, self.name
