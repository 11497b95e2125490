"""CSV that a spreadsheet opens as it was meant."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pandas


def write_csv(frame: pandas.DataFrame, path: Path) -> None:
    """The byte-order mark tells Excel that the text is UTF-8."""
    for column in frame.columns:
        if frame[column].dtype.kind not in "biuf":
            frame[column] = frame[column].map(_inert, na_action="ignore")
    frame.to_csv(path, index=False, encoding="utf-8-sig", errors="replace", lineterminator="\r\n")


def _inert(cell: object) -> object:
    """An apostrophe keeps a name from being run as a formula."""
    if isinstance(cell, str) and (
        cell.lstrip().startswith(("=", "+", "-", "@")) or cell.startswith(("\t", "\r", "'"))
    ):
        return f"'{cell}"
    return cell
