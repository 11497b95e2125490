"""What the devices make of one graph. All that rewriting knows of a device, it learns here."""

from __future__ import annotations

import math
from collections.abc import Iterable
from functools import cached_property

from partitioner.common.errors import SeamError
from partitioner.planning.compilers.review import support_for
from partitioner.planning.devices.profile import Profile
from partitioner.planning.devices.support import Support
from partitioner.planning.strategies.fewest import fewest_parts, least_parts
from partitioner.planning.strategies.units import Units
from partitioner.rewrite.edits import Edit
from partitioner.shapes.typed import TypedGraph


def has_limits(profile: Profile) -> bool:
    """Tell whether a plan may differ from what an assessment counts."""
    return bool(profile.max_parts) or any(d.min_island > 1 or d.max_parts or d.times for d in profile.devices)


class Assessment:
    def __init__(self, support: Support) -> None:
        self.graph, self.support = support.graph, support
        self.devices = [device.name for device in support.profile.devices]

    @classmethod
    def of(cls, typed: TypedGraph, profile: Profile) -> Assessment:
        """This may run a compiler, so a search makes only a few, each of a whole graph."""
        return cls(support_for(typed, profile))

    def place(self, nodes: Iterable[int]) -> int:
        """Return how far down the list of devices the worst of the nodes goes: 0 is the first device."""
        return max(map(self._place, nodes), default=0)

    def place_of(self, edit: Edit) -> int:
        """Return the same for the nodes of an edit that has been made, less those that any device may run."""
        made = (node.output[0] for node in edit.nodes if node.output[0] not in edit.asides)
        return self.place(self.graph.producer[name] for name in made if name in self.graph.producer)

    def _place(self, index: int) -> int:
        accepting = (at for at, name in enumerate(self.devices) if not self.support.rejection(name, index))
        return next(accepting, len(self.devices))

    @cached_property
    def units(self) -> Units | None:
        """None if no plan is possible."""
        try:
            return Units(self.support, self.support.pins(), {})
        except SeamError:
            return None

    @cached_property
    def parts(self) -> float:
        """The fewest parts, leaving size caps and times aside."""
        return math.inf if self.units is None else least_parts(self.units)

    @cached_property
    def islands(self) -> list[list[int]]:
        return [] if self.units is None else fewest_parts(self.units, lambda _: 1)

    def stranded(self) -> list[int]:
        """Return the nodes whose results leave a part that has no inputs."""
        units = self.units
        if units is None:
            return []
        found: list[int] = []
        for island in self.islands:
            members = set(island)
            if all(units.maker.get(name) in members for at in island for name in units.items[at].reads):
                for at in island:
                    readers = (reader for name in units.made[at] for reader in units.readers[name])
                    if not units.made[at] or not members.issuperset(readers):
                        found += units.items[at].own
        return found
