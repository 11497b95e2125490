"""The report folder, written whole or not at all."""

from __future__ import annotations

from contextlib import AbstractContextManager
from pathlib import Path

from partitioner.common.atomic import staged_files, staged_folder, visible_entries
from partitioner.common.errors import SeamError
from partitioner.common.textfiles import read_record
from verifier.diagnosis.reproducer import REPRODUCER
from verifier.report.page import report_html
from verifier.report.record import FORMAT, report_json
from verifier.report.spreadsheet import write_csv
from verifier.results.layers import LAYER_COLUMNS
from verifier.results.records import Result
from verifier.results.rows import COLUMNS
from verifier.running.profiling import PROFILES

_INDEX = "report.json"
_LAYERS = "layers.csv"
_FILES = (_INDEX, "report.html", "tensors.csv")


def report_folder(target: Path) -> AbstractContextManager[Path]:
    return staged_folder(target, _INDEX, _earlier_report)


def _earlier_report(folder: Path) -> list[str]:
    """Name what an earlier report put in the folder. Whatever else is there stays."""
    entries = visible_entries(folder)
    if _INDEX not in entries:
        return [name for name in entries if name in _FILES]
    record = read_record(folder / _INDEX, FORMAT)
    if not isinstance(record.get("run"), dict):
        raise SeamError(f"{folder / _INDEX} is not a report of ours", "Choose another folder with --report.")
    had = {
        REPRODUCER: (record.get("blame") or {}).get("reproducer"),
        PROFILES: "profile" in record["run"],
        _LAYERS: "layers" in record,
    }
    return [name for name in entries if name in _FILES or had.get(name)]


def write_report(result: Result, folder: Path) -> None:
    write_csv(COLUMNS, (row.as_record() for row in result.rows), folder / "tensors.csv")
    if result.layers is not None:
        write_csv(LAYER_COLUMNS, map(vars, result.layers.rows), folder / _LAYERS)
    _write_pages(result, folder)


def rewrite_pages(result: Result, folder: Path) -> None:
    """Bring a report up to date with what has since been added to the result's `run`."""
    with staged_files(folder / _INDEX) as staging:
        _write_pages(result, staging)


def _write_pages(result: Result, folder: Path) -> None:
    (folder / "report.html").write_bytes(report_html(result))
    (folder / _INDEX).write_bytes(report_json(result).encode())
