"""CSV that a spreadsheet opens as it was meant."""

from __future__ import annotations

import csv
import math
from collections.abc import Iterable, Sequence
from pathlib import Path


class _Echo:
    """As the file of a csv.writer, it makes `writerow` return the line."""

    def write(self, line: str) -> str:
        return line


def csv_line(cells: Iterable[object]) -> str:
    line: str = csv.writer(_Echo()).writerow(map(_cell, cells))
    return line


def write_csv(columns: Sequence[str], lines: Iterable[str], path: Path) -> None:
    """Each line comes from `csv_line`. The byte-order mark tells Excel that the text is UTF-8."""
    with path.open("w", encoding="utf-8-sig", errors="replace", newline="") as file:
        file.write(csv_line(columns))
        file.writelines(lines)


def _cell(value: object) -> object:
    """An apostrophe keeps a name from being run as a formula. NaN is left empty, as None is."""
    if isinstance(value, str):
        is_live = value.lstrip().startswith(("=", "+", "-", "@")) or value.startswith(("\t", "\r", "'"))
        return f"'{value}" if is_live else value
    if isinstance(value, float):
        return None if math.isnan(value) else float(value)
    return value
