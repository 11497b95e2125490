"""The folders that a verification writes."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from partitioner.common.paths import StrPath
from verifier.report.folder import report_folder
from verifier.running.board import export_folder


class Folders(NamedTuple):
    report: Path | None = None
    export: Path | None = None


@contextlib.contextmanager
def output_folders(report: StrPath | None, export: StrPath | None) -> Iterator[Folders]:
    """Yield where to write each. They take their names if the block ends well."""
    with contextlib.ExitStack() as stack:
        inside = None if report is None or export is None else _place_within(report, export)
        for_report = for_export = None
        if report is not None and inside is None:
            for_report = stack.enter_context(report_folder(Path(report)))
        if export is not None:
            for_export = stack.enter_context(export_folder(Path(export)))
            if inside is not None:
                # The export replaces its whole folder, so the report has to arrive with it.
                for_report = for_export / inside
                for_report.mkdir(parents=True, exist_ok=True)
        yield Folders(for_report, for_export)


def _place_within(inner: StrPath, outer: StrPath) -> Path | None:
    real_inner, real_outer = Path(os.path.realpath(inner)), Path(os.path.realpath(outer))
    return real_inner.relative_to(real_outer) if real_inner.is_relative_to(real_outer) else None
