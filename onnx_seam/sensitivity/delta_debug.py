"""Find the few items that cause something, with few trials and mostly small ones."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

T = TypeVar("T")
MOST_MINIMIZED = 32


def shortest_run(items: Sequence[T], shows: Callable[[Sequence[T]], bool], ways: int = 2) -> Sequence[T]:
    """Return the first run of neighbours that shows it, given that all the items together do.

    More `ways` means more trials, of which fewer show it. That pays where those are the slow ones.
    """
    end = _least(len(items), lambda count: shows(items[:count]), ways)
    return items[end - _least(end, lambda count: shows(items[end - count : end]), ways) : end]


def _least(most: int, is_enough: Callable[[int], bool], ways: int) -> int:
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


def minimized(items: Sequence[T], shows: Callable[[Sequence[T]], bool], spare: Iterable[T]) -> list[T]:
    """Leave out each of `spare` in turn, for good if the rest still shows it."""
    kept = list(items)
    for item in spare:
        rest = [other for other in kept if other != item]
        if rest and shows(rest):
            kept = rest
    return kept
