"""Say what long work is doing, to whoever listens. The library itself prints nothing."""

from __future__ import annotations

import contextlib
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, TypeVar

T = TypeVar("T")


class Activity(NamedTuple):
    """What native code is doing, so that a crash can be attributed."""

    words: str = ""
    tests_a_part: bool = False  # then a crash is that part's fault


progress_listeners: list[Callable[[str, int, int], None]] = []
activity_listeners: list[Callable[[Activity], None]] = []
_activities: dict[int, Activity] = {}  # by thread
_announcing = threading.Lock()


def with_progress(items: Iterable[T], label: str, total: int) -> Iterator[T]:
    """Yield the items, reporting how many are done. A total that proves too low is reported as 0: unknown."""
    _report(label, 0, total)
    for done, item in enumerate(items, 1):
        yield item
        _report(label, done, total if done <= total else 0)


@contextlib.contextmanager
def counting(label: str, total: int = 0) -> Iterator[Callable[[], None]]:
    """Give a function to call at each step of work that is not one loop. A total of 0 is unknown."""
    steps = itertools.count(1)
    yield lambda: _report(label, next(steps), total)


def _report(label: str, done: int, total: int) -> None:
    for listener in progress_listeners:
        listener(label, done, total)


@contextlib.contextmanager
def crash_context(words: str, *, tests_a_part: bool = False) -> Iterator[None]:
    _announce(Activity(words, tests_a_part))
    try:
        yield
    finally:
        _announce(None)


def _announce(own: Activity | None) -> None:
    """Several threads may be in native code at once, and then a crash may be any one's."""
    with _announcing:
        _activities.pop(threading.get_ident(), None)
        if own:
            _activities[threading.get_ident()] = own
        current = _activities.values()
        is_a_test = bool(current) and all(each.tests_a_part for each in current)
        for listener in activity_listeners:
            listener(Activity(" or ".join(each.words for each in current), is_a_test))
