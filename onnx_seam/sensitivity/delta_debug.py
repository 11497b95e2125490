"""Delta debugging: reduce a failing set of items to a few that still fail, with few and small trials."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

T = TypeVar("T")
Fails = Callable[[Sequence[T]], bool]
MAX_MINIMIZED = 32  # items; to leave out each of more in turn would take too many trials


def delta_debug(items: Sequence[T], fails: Fails[T], ways: int = 2) -> list[T]:
    """Return few of the items that fail together, given that all of them do.

    It finds the first failing run of neighbours, and minimises that unless it is over `MAX_MINIMIZED` long.
    More `ways` means more trials, of which fewer fail. That pays where the failing ones are slow.
    """
    end = first_failure(items, fails, ways)
    run = items[end - _least(end, lambda count: fails(items[end - count : end]), ways) : end]
    return minimized(run, fails, run[1:-1]) if len(run) <= MAX_MINIMIZED else list(run)


def first_failure(items: Sequence[T], fails: Fails[T], ways: int = 2) -> int:
    """Return the length of the shortest prefix that fails, given that all the items together do."""
    return _least(len(items), lambda count: fails(items[:count]), ways)


def minimized(items: Sequence[T], fails: Fails[T], optional: Iterable[T]) -> list[T]:
    """Shrink a failing set: leave out each of `optional` in turn, for good if the rest still fails."""
    kept = list(items)
    for item in optional:
        rest = [other for other in kept if other != item]
        if rest and fails(rest):
            kept = rest
    return kept


def _least(most: int, is_enough: Callable[[int], bool], ways: int) -> int:
    """Find the least count that is enough, by doubling and then dividing the interval in `ways`."""
    low, high = 0, 1
    while high < most and not is_enough(high):
        low, high = high, high * 2
    high = min(high, most)
    while high - low > 1:
        step = math.ceil((high - low) / ways)
        for count in range(low + step, high, step):
            if is_enough(count):
                high = count
                break
            low = count
    return high
