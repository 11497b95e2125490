"""One page and one table over all the cases of a run."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from partitioner.common.atomic import staged_files
from verifier.report.page import index_html
from verifier.report.spreadsheet import csv_line, write_csv

COLUMNS = [
    "case",
    "outcome",
    "verdict",
    "structure",
    "parts",
    "max_abs_error",
    "baseline",
    "seconds",
    "report",
    "message",
]


def write_index(entries: list[dict[str, Any]], folder: Path) -> Path:
    rows = [dict.fromkeys(COLUMNS) | entry for entry in sorted(entries, key=lambda entry: entry["case"])]
    page = folder / "index.html"
    with staged_files(page) as staging:
        write_csv(COLUMNS, (csv_line(map(row.get, COLUMNS)) for row in rows), staging / "index.csv")
        (staging / page.name).write_bytes(index_html(rows))
    return page
