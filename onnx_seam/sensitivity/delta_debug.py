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


def first_failure(items: Sequence[T], fails: Fails[T], ways: int = 2, growth: int = 2) -> int:
    """Return the length of the shortest prefix that fails, given that all the items together do.

    The prefix grows by a factor of `growth` until it fails. More means fewer trials, but larger ones.
    """
    return _least(len(items), lambda count: fails(items[:count]), ways, growth)


def failing_group(prefix: Sequence[T], fails: Fails[T], most: int, growth: int = 2) -> list[T] | None:
    """Reduce a shortest failing prefix to the items that it needs, or return None if it needs over `most`.

    Each is found by a search of its own, outward from the one before, so they may lie far apart.
    """
    kept, rest = [len(prefix) - 1], list(range(len(prefix) - 1))

    def fails_with(others: Sequence[int]) -> bool:
        return fails([prefix[at] for at in sorted([*kept, *others])])

    while rest and not fails_with([]):
        if len(kept) == most:
            return None
        rest.reverse()
        del rest[first_failure(rest, fails_with, growth=growth) :]
        kept.append(rest.pop())
    return [prefix[at] for at in sorted(kept)]


def minimized(items: Sequence[T], fails: Fails[T], optional: Iterable[T]) -> list[T]:
    """Shrink a failing set: leave out each of `optional` in turn, for good if the rest still fails."""
    kept = list(items)
    for item in optional:
        rest = [other for other in kept if other != item]
        if rest and fails(rest):
            kept = rest
    return kept


def _least(most: int, is_enough: Callable[[int], bool], ways: int, growth: int = 2) -> int:
    """Find the least count that is enough, by growing it and then dividing the interval in `ways`."""
    low, high = 0, 1
    while high < most and not is_enough(high):
        low, high = high, high * growth
    high = min(high, most)
    while high - low > 1:
        step = math.ceil((high - low) / ways)
        for count in range(low + step, high, step):
            if is_enough(count):
                high = count
                break
            low = count
    return high
