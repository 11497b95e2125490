"""CSV that a spreadsheet opens as it was meant."""

from __future__ import annotations

import csv
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path


def write_csv(columns: Sequence[str], records: Iterable[Mapping[str, object]], path: Path) -> None:
    """The byte-order mark tells Excel that the text is UTF-8."""
    with path.open("w", encoding="utf-8-sig", errors="replace", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(columns)
        writer.writerows([_cell(record[column]) for column in columns] for record in records)


def _cell(value: object) -> object:
    """An apostrophe keeps a name from being run as a formula. NaN is left empty, as None is."""
    if isinstance(value, str):
        is_live = value.lstrip().startswith(("=", "+", "-", "@")) or value.startswith(("\t", "\r", "'"))
        return f"'{value}" if is_live else value
    if isinstance(value, float):
        return float(value) if value == value else None
    return value
