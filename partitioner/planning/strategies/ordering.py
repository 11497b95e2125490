"""Line units up so that little is alive at any point, since size strategies cut that line."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

from partitioner.planning.strategies.units import Units

_SHRINKS = 8


def widths(units: Units, members: Sequence[int], crossing: Callable[[str], int]) -> list[int]:
    """Return the bytes that would cross before each member, and after the last."""
    position = {at: place for place, at in enumerate(members)}
    last_read = {name: place for place, at in enumerate(members) for name in units.items[at].reads}
    changes = [0] * (len(members) + 1)
    for name, place in last_read.items():
        if (made := position.get(units.maker.get(name, -1))) is not None:
            size = crossing(name)
            changes[made + 1] += size
            changes[place + 1] -= size
    return list(itertools.accumulate(changes))


def narrow_order(units: Units, members: list[int], crossing: Callable[[str], int]) -> list[int]:
    """Keep the file's order, unless making each tensor just before it is needed is clearly narrower."""
    if len(members) < 3 or all(a in units.before[b] for a, b in itertools.pairwise(members)):
        return members  # there is no other
    other = _on_demand(units, members, crossing)
    return (
        other
        if sum(widths(units, other, crossing)) < 0.95 * sum(widths(units, members, crossing))
        else members
    )


def _on_demand(units: Units, members: list[int], crossing: Callable[[str], int]) -> list[int]:
    """Go depth first from the ends, along the longest path first."""
    depth: dict[int, int] = {}
    for at in members:
        depth[at] = 1 + max((depth.get(before, 0) for before in units.before[at]), default=0)
    pending = sorted(members, key=depth.__getitem__)
    order: dict[int, None] = {}
    opened = set()
    while pending:
        at = pending.pop()
        if at in order:
            continue
        missing = [] if at in opened else [b for b in units.before[at] if b in depth and b not in order]
        if missing:
            opened.add(at)
            pending += [at, *sorted(missing, key=depth.__getitem__)]
            continue
        order[at] = None
        # A reader that boils one tensor down, as Shape does, goes at once so as not to keep it alive.
        for name in units.made[at]:
            for reader in units.readers[name]:
                is_alone = reader in depth and len(units.items[reader].reads) == 1
                if is_alone and sum(map(crossing, units.made[reader])) * _SHRINKS <= crossing(name):
                    pending.append(reader)
    return list(order)
