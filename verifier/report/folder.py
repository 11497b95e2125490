"""The report folder, written whole or not at all."""

from __future__ import annotations

from contextlib import AbstractContextManager
from dataclasses import astuple
from pathlib import Path

from partitioner.common.atomic import staged_files, staged_folder, visible_entries
from partitioner.common.errors import SeamError
from partitioner.common.textfiles import read_record
from verifier.diagnosis.reproducer import REPRODUCER
from verifier.report.page import report_html
from verifier.report.record import FORMAT, report_json
from verifier.report.spreadsheet import csv_line, write_csv
from verifier.results.layers import LAYER_COLUMNS
from verifier.results.packing import described
from verifier.results.records import Result
from verifier.results.rows import COLUMNS, cells_of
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
    # The sample comes first, and the rest of a line is often that of an earlier sample.
    lines = described(result.rows, lambda row: csv_line(cells_of(row)[1:]))
    write_csv(COLUMNS, (f"{sample},{rest}" for sample, rest in lines), folder / "tensors.csv")
    if result.layers is not None:
        write_csv(LAYER_COLUMNS, (csv_line(astuple(row)) for row in result.layers.rows), folder / _LAYERS)
    _write_pages(result, folder)


def rewrite_pages(result: Result, folder: Path) -> None:
    """Bring a report up to date with what has since been added to the result's `run`."""
    with staged_files(folder / _INDEX) as staging:
        _write_pages(result, staging)


def _write_pages(result: Result, folder: Path) -> None:
    (folder / "report.html").write_bytes(report_html(result))
    (folder / _INDEX).write_bytes(report_json(result).encode())
