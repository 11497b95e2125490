"""Tell listeners how far long work has come, and what native code is doing in case it crashes.

The library itself prints nothing: the commands add the listeners.
"""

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

    description: str = ""  # such as "loading part_0.onnx"
    tests_a_part: bool = False  # then a crash is that part's fault
    seconds: float = 0  # after which it counts as hung; 0 is never


progress_listeners: list[Callable[[str, int, int], None]] = []  # each takes label, done and total
activity_listeners: list[Callable[[Activity], None]] = []
_activities: dict[int, Activity] = {}  # by thread
_activities_lock = threading.Lock()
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
def step_counter(label: str, total: int = 0) -> Iterator[Callable[[], None]]:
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
    logger.log(level, "%s%s", label, f", {total:,} to do" if total else "")
    _logged_stages.add(unnumbered)
    _open_stages.append(label)
    try:
        yield
    finally:
        _open_stages.remove(label)


def _report(label: str, done: int, total: int) -> None:
    if threading.current_thread() is threading.main_thread():  # others work on the items that it counts
        for listener in progress_listeners:
            listener(label, done, total)


@contextlib.contextmanager
def crash_context(description: str, *, tests_a_part: bool = False, seconds: float = 0) -> Iterator[None]:
    """Say what the block does, for the error message if native code crashes or hangs in it."""
    _set_activity(Activity(description, tests_a_part, seconds))
    try:
        yield
    finally:
        _set_activity(None)


def _set_activity(own: Activity | None) -> None:
    """Record this thread's activity, and give the listeners those of all threads as one.

    Several threads may be in native code at once, and then a crash may be any one's.
    """
    with _activities_lock:
        _activities.pop(threading.get_ident(), None)
        if own:
            _activities[threading.get_ident()] = own
        current = _activities.values()
        all_test_parts = bool(current) and all(each.tests_a_part for each in current)
        seconds = max((each.seconds for each in current), default=0)
        for listener in activity_listeners:
            listener(Activity(" or ".join(each.description for each in current), all_test_parts, seconds))
