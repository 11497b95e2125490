"""Every hard limit on a plan, and the one validator that holds each strategy's result to them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from partitioner.planning.devices.profile import Profile
from partitioner.planning.devices.support import Support
from partitioner.planning.plan import Placement, Plan, broken_plan, counts_as_work
from partitioner.planning.request import Goal

Measure = Callable[[Plan], list[int]]  # gives the exact bytes on disk of each part
Boundary = tuple[str, ...]  # the tensors of one named cut


class Quota(NamedTuple):
    """The most parts allowed, on one device or on them all."""

    device: str | None
    most: int
    key: str  # the setting that it comes from, for messages
    owner: str  # of that setting

    def covers(self, device: str) -> bool:
        return self.device in (None, device)

    def excess(self, devices: Iterable[str]) -> int:
        """Return by how many parts, given as their devices, it is overrun."""
        return max(0, sum(map(self.covers, devices)) - self.most)


def size_caps(profile: Profile, goal: Goal) -> dict[str, int]:
    caps = {device.name: [*filter(None, (device.max_size, goal.max_size))] for device in profile.devices}
    return {name: min(sizes) for name, sizes in caps.items() if sizes}


class Constraints:
    def __init__(self, support: Support, goal: Goal, boundaries: Sequence[Boundary] = ()) -> None:
        self.support, self.goal, self.boundaries = support, goal, boundaries
        profile = support.profile
        self.pins = support.pins()
        self.caps = size_caps(profile, goal)
        quotas = [*((device.name, device.max_parts) for device in profile.devices), (None, profile.max_parts)]
        self.quotas = [
            Quota(device, most, profile.quota_key, device or "the profile") for device, most in quotas if most
        ]

    def make_parts_a_quota(self) -> None:
        """From now on, let devices give up work rather than need more parts than `--parts` asks for."""
        if self.goal.parts:
            self.quotas.append(Quota(None, self.goal.parts, "--parts", "the split"))

    def spares_lone_node(self, device: str, size: int) -> bool:
        """Samsung's size limit divides CPU parts, but does not refuse a node that is over it alone."""
        profile = self.support.profile
        return (
            profile.is_samsungs and device == profile.fallback.name and size <= (self.goal.max_size or size)
        )

    def require(self, plan: Plan, measure: Measure) -> None:
        for breach in self._breaches(plan, measure):
            raise broken_plan(breach)

    def _breaches(self, plan: Plan, measure: Measure) -> Iterator[str]:
        devices = [placement.device for placement in plan.placements]
        if self.goal.parts not in (None, len(devices)):
            yield f"it has {len(devices)} parts, not {self.goal.parts}"
        for quota in self.quotas:
            if quota.excess(devices):
                yield f"it has more parts than the {quota.key} of {quota.owner}"
        sizes = measure(plan) if self.caps else [0] * len(devices)
        for position, (placement, size) in enumerate(zip(plan.placements, sizes, strict=True)):
            yield from (f"part {position} {breach}" for breach in self._part_breaches(placement, size))

    def _part_breaches(self, placement: Placement, size: int) -> Iterator[str]:
        support, graph, device = self.support, self.support.graph, placement.device
        for index in placement.nodes:
            if reason := support.rejection(device, index):
                yield f"holds {graph.label(index)!r}, which {device} rejects: {reason}"
            if self.pins.get(index, device) != device:
                yield f"holds {graph.label(index)!r}, which is pinned to {self.pins[index]}"
        least, cap = support.profile[device].min_island, self.caps.get(device, size)
        if least > 1 and self._work(placement) < least and self.pins.keys().isdisjoint(placement.nodes):
            yield f"has fewer nodes than the min_island of {device}"
        if size > cap and not (self._work(placement) <= 1 and self.spares_lone_node(device, size)):
            yield f"has {size:,} bytes, over the cap of {cap:,}"

    def _work(self, placement: Placement) -> int:
        return sum(counts_as_work(self.support, index) for index in placement.nodes)
