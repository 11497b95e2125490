"""Write a report's JSON, CSV and HTML files, and the index of a suite, each whole or not at all."""

from __future__ import annotations

import csv
import math
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict, astuple
from pathlib import Path
from typing import Any

from onnx_seam.compare.results import COLUMNS, cells_of, described_rows
from onnx_seam.util.atomic import staged_files, staged_folder, visible_entries
from onnx_seam.util.errors import SeamError
from onnx_seam.util.textfiles import read_record, to_json
from verifier.diagnosis.profiles import PROFILES
from verifier.diagnosis.reproducer import REPRODUCER
from verifier.report.page import index_html, report_html
from verifier.results import LAYER_COLUMNS, Result, TaskResult

_REPORT_JSON = "report.json"
_LAYERS_CSV = "layers.csv"
_ALWAYS_WRITTEN = (_REPORT_JSON, "report.html", "tensors.csv")
FORMAT = 1
_INDEX_COLUMNS = "case outcome verdict structure parts max_abs_error baseline seconds report message".split()


def report_folder(target: Path) -> AbstractContextManager[Path]:
    """Give an empty folder whose files replace those of any earlier report in `target`, if all goes well."""
    return staged_folder(target, _REPORT_JSON, _earlier_report_entries)


def _earlier_report_entries(folder: Path) -> list[str]:
    """Name what an earlier report put in the folder. Whatever else is there stays.

    This is the only reader of stored reports. Every version has marked its optional files in this way, so
    older reports need no upgrade.
    """
    entries = visible_entries(folder)
    if _REPORT_JSON not in entries:
        return [name for name in entries if name in _ALWAYS_WRITTEN]
    record = read_record(folder / _REPORT_JSON, FORMAT)
    if not isinstance(record.get("run"), dict):
        raise SeamError(
            f"{folder / _REPORT_JSON} is not a report of ours", "Choose another folder with --report."
        )
    was_written = {
        REPRODUCER: (record.get("blame") or {}).get("reproducer"),
        PROFILES: "profile" in record["run"],
        _LAYERS_CSV: "layers" in record,
    }
    return [name for name in entries if name in _ALWAYS_WRITTEN or was_written.get(name)]


def write_report(result: Result, folder: Path) -> None:
    """Write the CSV files, the page and report.json."""
    # The sample comes first, and the rest of a line is often that of an earlier sample.
    lines = described_rows(result.rows, lambda row: _csv_line(cells_of(row)[1:]))
    _write_csv(COLUMNS, (f"{sample},{rest}" for sample, rest in lines), folder / "tensors.csv")
    if result.layers is not None:
        _write_csv(
            LAYER_COLUMNS, (_csv_line(astuple(row)) for row in result.layers.rows), folder / _LAYERS_CSV
        )
    _write_pages(result, folder)


def rewrite_pages(result: Result, folder: Path) -> None:
    """Bring a report up to date with what has since been added to the result's `run`."""
    with staged_files(folder / _REPORT_JSON) as staging:
        _write_pages(result, staging)


def _write_pages(result: Result, folder: Path) -> None:
    (folder / "report.html").write_bytes(report_html(result))
    (folder / _REPORT_JSON).write_bytes(report_json(result).encode())


def report_json(result: Result) -> str:
    """Return the text of report.json."""
    record: dict[str, Any] = {
        "format": FORMAT,
        "verdict": result.verdict,
        "structure": result.structure,
        "blame": None if result.blame is None else asdict(result.blame),
        "warnings": result.warnings,
        "notes": result.notes,
        "problems": list(map(asdict, result.problems)),
        "changes": list(map(asdict, result.changes)),
        "change_summary": result.change_summary,
        "advice": result.advice,
        "run": result.run,
        "parts": list(map(asdict, result.parts)),
        "tasks": list(map(_task_record, result.tasks)),
        "tensors": [row.as_record() for row in result.worst_rows],
    }
    if result.layers is not None:
        record["layers"] = asdict(result.layers)
    if result.steps is not None:
        record["steps"] = asdict(result.steps)
    return to_json(_nulls_for_non_finite(record))


def _task_record(task: TaskResult) -> dict[str, Any]:
    """Describe a task without the drawings, which may hold the user's images."""
    worst = [{key: value for key, value in vars(each).items() if key != "view"} for each in task.worst]
    return vars(task) | {"worst": worst}


def _nulls_for_non_finite(value: Any) -> Any:
    """Replace NaN and Inf, which JSON lacks, by None at any depth."""
    if isinstance(value, dict):
        return {key: _nulls_for_non_finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_nulls_for_non_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


class _Echo:
    """As the file of a csv.writer, it makes `writerow` return the line."""

    def write(self, line: str) -> str:
        return line


def _csv_line(cells: Iterable[object]) -> str:
    line: str = csv.writer(_Echo()).writerow(map(_csv_cell, cells))
    return line


def _write_csv(columns: Sequence[str], lines: Iterable[str], path: Path) -> None:
    """Write lines that come from `_csv_line`. The byte-order mark tells Excel that the text is UTF-8."""
    with path.open("w", encoding="utf-8-sig", errors="replace", newline="") as file:
        file.write(_csv_line(columns))
        file.writelines(lines)


def _csv_cell(value: object) -> object:
    """Make a value safe for a spreadsheet: an apostrophe disarms a formula, and NaN is left empty."""
    if isinstance(value, str):
        needs_escape = value.lstrip().startswith(("=", "+", "-", "@")) or value.startswith(("\t", "\r", "'"))
        return f"'{value}" if needs_escape else value
    if isinstance(value, float):
        return None if math.isnan(value) else float(value)
    return value


def write_index(entries: list[dict[str, Any]], folder: Path) -> Path:
    """Write index.html and index.csv for the cases of a run of pytest, and return the page's path."""
    rows = [
        dict.fromkeys(_INDEX_COLUMNS) | entry for entry in sorted(entries, key=lambda entry: entry["case"])
    ]
    page = folder / "index.html"
    with staged_files(page) as staging:
        _write_csv(
            _INDEX_COLUMNS, (_csv_line(map(row.get, _INDEX_COLUMNS)) for row in rows), staging / "index.csv"
        )
        (staging / page.name).write_bytes(index_html(rows))
    return page
