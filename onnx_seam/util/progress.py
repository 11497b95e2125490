"""Say what long work is doing, to whoever listens. The library itself prints nothing."""

from __future__ import annotations

import contextlib
import itertools
import logging
import re
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, TypeVar

logger = logging.getLogger(__name__)
T = TypeVar("T")


class Activity(NamedTuple):
    """What native code is doing, so that a crash can be attributed."""

    words: str = ""
    tests_a_part: bool = False  # then a crash is that part's fault


progress_listeners: list[Callable[[str, int, int], None]] = []
activity_listeners: list[Callable[[Activity], None]] = []
_activities: dict[int, Activity] = {}  # by thread
_announcing = threading.Lock()
_open_stages: list[str] = []
_logged_stages: set[str] = set()  # since the outermost open stage began, without their numbers


def with_progress(items: Iterable[T], label: str, total: int) -> Iterator[T]:
    """Yield the items, reporting how many are done. A total that proves too low is reported as 0: unknown."""
    with _stage(label, total):
        _report(label, 0, total)
        for done, item in enumerate(items, 1):
            yield item
            _report(label, done, total if done <= total else 0)


@contextlib.contextmanager
def counting(label: str, total: int = 0) -> Iterator[Callable[[], None]]:
    """Give a function to call at each step of work that is not one loop. A total of 0 is unknown."""
    steps = itertools.count(1)
    with _stage(label, total):
        yield lambda: _report(label, next(steps), total)


@contextlib.contextmanager
def _stage(label: str, total: int) -> Iterator[None]:
    """Log that a labelled piece of work starts.

    Work that repeats inside another stage, as "Sample 7: parts" does, is INFO once and DEBUG after that.
    """
    if not _open_stages:
        _logged_stages.clear()
    unnumbered = re.sub(r"\d+", "", label)
    level = logging.DEBUG if unnumbered in _logged_stages else logging.INFO
    logger.log(level, "%s%s", label, f" ({total:,})" if total else "")
    _logged_stages.add(unnumbered)
    _open_stages.append(label)
    try:
        yield
    finally:
        _open_stages.remove(label)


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
