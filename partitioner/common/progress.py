"""Say what long work is doing, to whoever listens. The library itself prints nothing."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")

progress_listeners: list[Callable[[str, int, int], None]] = []
activity_listeners: list[Callable[[str], None]] = []


def tracked(items: Iterable[T], label: str, total: int) -> Iterator[T]:
    """Yield the items, reporting how many are done."""
    _report(label, 0, total)
    for done, item in enumerate(items, 1):
        yield item
        _report(label, done, total)


def _report(label: str, done: int, total: int) -> None:
    for listener in progress_listeners:
        listener(label, done, total)


def announce(activity: str) -> None:
    """Record what native code is about to do, so that a crash can be attributed."""
    for listener in activity_listeners:
        listener(activity)
