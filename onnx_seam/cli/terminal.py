"""Print results, logs and progress. Everything from a model is plain text here, never markup."""

from __future__ import annotations

import contextlib
import logging
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from itertools import zip_longest
from typing import TYPE_CHECKING, Any

from onnx_seam.util import progress
from onnx_seam.util.messages import align_table, printable

if TYPE_CHECKING:
    from rich.console import Console


_MAX_UNWRAPPED_WIDTH = 18  # a column this narrow is never wrapped to fit the terminal
_QUIET_SECONDS = 1
_PLAIN_LINE_SECONDS = 15
_MAX_WARNINGS = 12
_PACKAGES = ("onnx_seam", "partitioner", "verifier")


def print_line(text: str = "", style: str = "", *, stderr: bool = False) -> None:
    """Print one line of plain text, in a rich style if the stream is a terminal."""
    stream = sys.stderr if stderr else sys.stdout
    if style and stream.isatty():
        _console(stderr).print(printable(text), style=style, markup=False, emoji=False, soft_wrap=True)
    else:
        print(printable(text), file=stream)


def print_warnings(warnings: Sequence[str]) -> None:
    """Print the first few warnings to standard error, and how many more there are."""
    for warning in warnings[:_MAX_WARNINGS]:
        print_line(f"warning: {warning}", "yellow", stderr=True)
    if len(warnings) > _MAX_WARNINGS:
        print_line(
            f"warning: and {len(warnings) - _MAX_WARNINGS} more; --json lists them all",
            "yellow",
            stderr=True,
        )


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print aligned columns, wrapped to fit if the output is a terminal.

    A heading that starts with > is aligned right. A cell that is a list has a line for each item.
    """
    lines = [
        [printable(str(text)) for text in line]
        for row in rows
        for line in zip_longest(*(cell if isinstance(cell, list) else [cell] for cell in row), fillvalue="")
    ]
    if not sys.stdout.isatty():
        print(*align_table(headings, lines), sep="\n")
        return
    from rich.table import Table
    from rich.text import Text

    grid = Table(box=None, pad_edge=False, header_style="bold")
    for at, heading in enumerate(headings):
        is_number = heading.startswith(">")
        is_short = is_number or max((len(line[at]) for line in lines), default=0) <= _MAX_UNWRAPPED_WIDTH
        grid.add_column(
            heading.lstrip(">"), justify="right" if is_number else "left", overflow="fold", no_wrap=is_short
        )
    for line in lines:
        grid.add_row(*map(Text, line))
    _console().print(grid)


def truncate_lines(lines: list[str], limit: int) -> list[str]:
    return lines if len(lines) <= limit else [*lines[: limit - 1], f"and {len(lines) - limit + 1} more"]


@contextlib.contextmanager
def show_logs(verbosity: int) -> Iterator[None]:
    """Print our own packages' logs to standard error: INFO at verbosity 1, and DEBUG above that."""
    handler = _ElapsedTimeHandler()
    with contextlib.ExitStack() as undo:
        for logger in map(logging.getLogger, _PACKAGES):
            undo.callback(logger.setLevel, logger.level)
            undo.callback(setattr, logger, "propagate", logger.propagate)
            undo.callback(logger.removeHandler, handler)
            logger.setLevel(logging.INFO if verbosity == 1 else logging.DEBUG)
            logger.propagate = False  # or a handler that some library gave the root would repeat each line
            logger.addHandler(handler)
        yield


class _ElapsedTimeHandler(logging.Handler):
    """Prints each record as one line of plain text, after the seconds since the handler was made."""

    def __init__(self) -> None:
        super().__init__()
        self._start = time.monotonic()

    def emit(self, record: logging.LogRecord) -> None:
        try:
            # The stream is looked up each time: a progress bar replaces it, to keep lines above itself.
            sys.stderr.write(f"[{time.monotonic() - self._start:6.1f}s] {printable(self.format(record))}\n")
        except Exception:
            self.handleError(record)


@contextlib.contextmanager
def show_progress() -> Iterator[None]:
    """Show a bar on a terminal once work has taken a second; elsewhere, a plain line now and then."""
    is_terminal = sys.stderr.isatty()
    due = time.monotonic() + (_QUIET_SECONDS if is_terminal else _PLAIN_LINE_SECONDS)
    bar: Any = None

    def show(label: str, done: int, total: int) -> None:
        nonlocal bar, due
        if time.monotonic() < due:
            return
        label = printable(label)
        if not is_terminal:
            print(f"{label}: {done} of {total}" if total else f"{label}: {done}", file=sys.stderr)
            due = time.monotonic() + _PLAIN_LINE_SECONDS
            return
        if bar is None:
            from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

            bar = Progress(
                TextColumn("{task.description}", markup=False),
                BarColumn(),
                MofNCompleteColumn(),
                console=_console(True),
                transient=True,
            )
            bar.add_task(label)
            bar.start()
        bar.update(bar.task_ids[0], description=label, completed=done, total=total or None)

    progress.progress_listeners.append(show)
    try:
        yield
    finally:
        progress.progress_listeners.remove(show)
        if bar is not None:
            bar.stop()


def _console(stderr: bool = False) -> Console:
    from rich.console import Console

    return Console(stderr=stderr, highlight=False)
