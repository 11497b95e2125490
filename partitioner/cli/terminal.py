"""Print results and progress. Everything from a model is plain text here, never markup."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

from rich.console import Console
from rich.table import Table
from rich.text import Text

from partitioner import progress
from partitioner.errors import printable

T = TypeVar("T")
_QUIET_SECONDS = 1
_LOG_SECONDS = 15


def _console(stderr: bool = False) -> Console:
    is_terminal = (sys.stderr if stderr else sys.stdout).isatty()
    return Console(
        stderr=stderr, width=None if is_terminal else 400, force_terminal=is_terminal, highlight=False
    )


def say(text: str = "", style: str = "", *, stderr: bool = False) -> None:
    _console(stderr).print(Text(printable(text), style), soft_wrap=True)


def warn(warnings: Sequence[str], most: int = 12) -> None:
    for warning in warnings[:most]:
        say(f"warning: {warning}", "yellow", stderr=True)
    if len(warnings) > most:
        say(f"warning: and {len(warnings) - most} more; --json lists them all", "yellow", stderr=True)


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """A heading that starts with > is aligned to the right. A cell that is a list has a line for each item."""
    grid = Table(box=None, pad_edge=False, header_style="bold")
    for heading in headings:
        is_number = heading.startswith(">")
        grid.add_column(
            heading.lstrip(">"), justify="right" if is_number else "left", overflow="fold", no_wrap=is_number
        )
    for row in rows:
        cells = (cell if isinstance(cell, list) else [cell] for cell in row)
        grid.add_row(*(Text("\n".join(printable(str(line)) for line in cell)) for cell in cells))
    console = _console()
    with console.capture() as captured:
        console.print(grid)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))


def shortened(lines: list[str], most: int) -> list[str]:
    return lines if len(lines) <= most else [*lines[: most - 1], f"and {len(lines) - most + 1} more"]


@contextlib.contextmanager
def progress_shown() -> Iterator[None]:
    """Show a bar on a terminal once work has taken a second; elsewhere, a plain line now and then."""
    is_terminal = sys.stderr.isatty()
    due = time.monotonic() + (_QUIET_SECONDS if is_terminal else _LOG_SECONDS)
    bar: Any = None

    def show(label: str, done: int, total: int) -> None:
        nonlocal bar, due
        if time.monotonic() < due:
            return
        if not is_terminal:
            print(f"{label}: {done}" + f" of {total}" * bool(total), file=sys.stderr)
            due = time.monotonic() + _LOG_SECONDS
            return
        if bar is None:
            from rich.progress import MofNCompleteColumn, Progress

            bar = Progress(
                *Progress.get_default_columns()[:2],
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
