"""Every hard limit on a plan, and the check that holds each strategy's result to them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from partitioner.planning.devices.profile import Profile
from partitioner.planning.devices.support import OperatorSupport
from partitioner.planning.plan import Placement, Plan, counts_as_work, invalid_plan_error
from partitioner.planning.request import SizeGoal

Measure = Callable[[Plan], list[int]]  # gives the exact bytes on disk of each part
Boundary = tuple[str, ...]  # the tensors of one named cut


class Quota(NamedTuple):
    """The most parts allowed, on one device or on them all."""

    device: str | None
    most: int
    key: str  # the setting that it comes from, such as max_parts, for messages
    owner: str  # what has that setting: a device, the profile or the split

    def covers(self, device: str) -> bool:
        return self.device in (None, device)

    def excess(self, devices: Iterable[str]) -> int:
        """Return how many parts are over the quota, given the device of each part."""
        return max(0, sum(map(self.covers, devices)) - self.most)


def size_caps(profile: Profile, goal: SizeGoal) -> dict[str, int]:
    """Return the most bytes that a part may have, for each device that has a cap."""
    caps = {device.name: [*filter(None, (device.max_size, goal.max_size))] for device in profile.devices}
    return {name: min(sizes) for name, sizes in caps.items() if sizes}


class Constraints:
    """The hard limits on a plan: device support, pins, size caps, quotas of parts and named cuts."""

    def __init__(self, support: OperatorSupport, goal: SizeGoal, boundaries: Sequence[Boundary]) -> None:
        self.support, self.goal, self.boundaries = support, goal, boundaries
        profile = support.profile
        self.pins = support.pins()
        self.caps = size_caps(profile, goal)
        quotas = [*((device.name, device.max_parts) for device in profile.devices), (None, profile.max_parts)]
        self.quotas = [
            Quota(device, most, profile.quota_key, device or "the profile") for device, most in quotas if most
        ]

    def make_parts_a_quota(self) -> None:
        """From now on, let nodes fall back rather than need more parts than `--parts` asks for."""
        if self.goal.parts:
            self.quotas.append(Quota(None, self.goal.parts, "--parts", "the split"))

    def allows_oversized_node(self, device: str, size: int) -> bool:
        """Tell whether a node of this size may have a part of its own although that is over the cap.

        Samsung's size limit divides CPU parts, but does not refuse a node that is over it alone.
        """
        profile = self.support.profile
        return profile.is_samsung and device == profile.fallback.name and size <= (self.goal.max_size or size)

    def validate(self, plan: Plan, measure: Measure) -> None:
        """Raise if the plan breaks a limit, which would be a fault in the strategy that made it."""
        for violation in self._violations(plan, measure):
            raise invalid_plan_error(violation)

    def _violations(self, plan: Plan, measure: Measure) -> Iterator[str]:
        """Yield a description of each limit that the plan breaks."""
        devices = [placement.device for placement in plan.placements]
        if self.goal.parts not in (None, len(devices)):
            yield f"it has {len(devices)} parts, not {self.goal.parts}"
        for quota in self.quotas:
            if quota.excess(devices):
                yield f"it has more parts than the {quota.key} of {quota.owner}"
        sizes = measure(plan) if self.caps else [0] * len(devices)
        for position, (placement, size) in enumerate(zip(plan.placements, sizes, strict=True)):
            yield from (
                f"part {position} {violation}" for violation in self._part_violations(placement, size)
            )

    def _part_violations(self, placement: Placement, size: int) -> Iterator[str]:
        """Yield a description of each limit that one part breaks."""
        support, graph, device = self.support, self.support.graph, placement.device
        for index in placement.nodes:
            if reason := support.rejection(device, index):
                yield f"holds {graph.label(index)!r}, which {device} rejects: {reason}"
            if self.pins.get(index, device) != device:
                yield f"holds {graph.label(index)!r}, which is pinned to {self.pins[index]}"
        least, cap = support.profile[device].min_island, self.caps.get(device, size)
        if (
            least > 1
            and self._working_nodes(placement) < least
            and self.pins.keys().isdisjoint(placement.nodes)
        ):
            yield f"has fewer nodes than the min_island of {device}"
        if size > cap and not (
            self._working_nodes(placement) <= 1 and self.allows_oversized_node(device, size)
        ):
            yield f"has {size:,} bytes, over the cap of {cap:,}"

    def _working_nodes(self, placement: Placement) -> int:
        return sum(counts_as_work(self.support, index) for index in placement.nodes)
