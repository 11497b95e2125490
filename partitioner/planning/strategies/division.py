"""Divide islands into parts: as few as the size caps allow, or as many as `--parts` asks for."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property

from onnx_seam.graph.qdq import quantized_form
from onnx_seam.shapes.costs import Costs
from onnx_seam.util.errors import SeamError
from onnx_seam.util.messages import quoted
from onnx_seam.util.notation import format_size
from partitioner.planning.constraints import Boundary, Constraints
from partitioner.planning.cuts import Cut
from partitioner.planning.devices.support import Support
from partitioner.planning.strategies import loads
from partitioner.planning.strategies.balance import Run, earliest_ends
from partitioner.planning.strategies.ordering import inside_layers, widths
from partitioner.planning.strategies.units import Units

Grouping = list[list[int]]  # the units of each part


class Divider:
    """`sizes` are the units' bytes, and `room` is how many of them a part on each device may have."""

    def __init__(
        self,
        units: Units,
        limits: Constraints,
        costs: Costs,
        sizes: Sequence[loads.Load],
        room: Mapping[str, int],
    ) -> None:
        self._units, self._limits, self._costs, self._sizes, self._room = units, limits, costs, sizes, room
        self._goal = limits.goal
        self._runs: dict[tuple[int, ...], Run] = {}

    @cached_property
    def _loads(self) -> Sequence[loads.Load]:
        if self._goal.balance == "compute":
            return loads.compute_loads(self._units, self._costs.compute)
        return self._sizes

    def _run(self, island: list[int]) -> Run:
        if (key := tuple(island)) not in self._runs:
            units, device = self._units, self._units.device_of(island)
            earliest = earliest_ends(units, island, device)
            if units.is_pinned(island):  # it may stay whole, however small it is
                earliest[0] = min(earliest[0], len(island))
            sizes, balanced = ([each[at] for at in island] for each in (self._sizes, self._loads))
            self._runs[key] = Run(sizes, balanced, self._room.get(device), earliest)
        return self._runs[key]

    def can_divide(self, island: list[int]) -> bool:
        """Tell whether the island can be cut into parts that are neither too small nor too large."""
        if self._sizes:
            return bool(self._run(island).counts)
        return not self._units.is_small(island) or self._units.is_pinned(island)

    def fewest(self, islands: Grouping) -> Grouping:
        if not self._room:
            return islands
        return self._cut(islands, [self._run(island).counts[0] for island in islands], even=False)

    def exactly(self, islands: Grouping, wanted: int) -> Grouping:
        return self._cut(islands, self._allot(islands, wanted), even=True)

    def _cut(self, islands: Grouping, counts: list[int], *, even: bool) -> Grouping:
        parts = []
        for island, count in zip(islands, counts, strict=True):
            cuts = [0, len(island)]
            if count > 1:
                width = widths(self._units, island, self._costs.reluctance)
                cuts = self._run(island).cuts(count, width, inside_layers(self._units, island), even=even)
            parts += [island[start:end] for start, end in itertools.pairwise(cuts)]
        return parts

    def _allot(self, islands: Grouping, wanted: int) -> list[int]:
        """Share the wanted number of parts among the islands, each further one to the heaviest."""
        runs, devices = list(map(self._run, islands)), list(map(self._units.device_of, islands))
        counts = [run.counts[0] for run in runs]
        if sum(counts) > wanted:
            demands = "the size cap needs" if len(runs) == 1 else "the devices need"
            raise SeamError(
                f"--parts is {wanted}, but {demands} {sum(counts)}", f"Ask for {sum(counts)} or more."
            )
        left = {
            quota: quota.most - sum(itertools.compress(counts, map(quota.covers, devices)))
            for quota in self._limits.quotas
        }
        heaviest = [(-run.weight / counts[at], at) for at, run in enumerate(runs)]
        heapq.heapify(heaviest)
        spare = wanted - sum(counts)
        while heaviest and spare:
            _, at = heapq.heappop(heaviest)
            quotas = [quota for quota in left if quota.covers(devices[at])]
            if counts[at] + 1 in runs[at].counts and all(left[quota] for quota in quotas):
                counts[at], spare = counts[at] + 1, spare - 1
                left |= {quota: left[quota] - 1 for quota in quotas}
                heapq.heappush(heaviest, (-runs[at].weight / counts[at], at))
        if spare:
            is_limited = left or any(self._units.support.profile[name].min_island > 1 for name in devices)
            limits = " and the profile's limits" if is_limited else ""
            raise SeamError(
                f"--parts is {wanted}, but the model's nodes{limits} allow only {sum(counts)}",
                f"Ask for {sum(counts)} or fewer.",
            )
        return counts

    def balance_note(self, parts: Grouping) -> str:
        balanced = self._loads
        heaviest = max(loads.total(balanced[at] for at in part) for part in parts)
        bound = max(loads.total(balanced) / len(parts), max(loads.each(balanced)))
        by_compute = self._goal.balance == "compute"
        described = (
            f"does about {heaviest:.3g} operations" if by_compute else f"holds {format_size(heaviest)}"
        )
        return f"The heaviest part {described}, {heaviest / bound - 1:.1%} above the lower bound."


def usable_boundaries(support: Support, cuts: list[Cut]) -> tuple[list[Boundary], list[str]]:
    """Move each cut out of any quantised group. Return the boundaries, and warnings."""
    graph, live = support.graph, set(support.graph.live if cuts else ())
    boundaries, warnings = [], []
    for cut in cuts:
        tensors: list[str] = []
        for name in cut.tensors:
            if graph.is_constant(name) or graph.producer[name] not in live:
                why = "it is made from weights alone" if graph.is_constant(name) else "no output needs it"
                raise SeamError(
                    f"a split by device cannot be cut at {name!r}, as {why}",
                    "Drop that cut, or name a tensor between the model's inputs and its outputs.",
                )
            moved = quantized_form(graph, support.groups, name)
            if moved != [name]:
                warnings.append(
                    f"the cut at {name!r} was moved to {quoted(moved)}, to keep a quantised group whole"
                )
            tensors += moved
        boundaries.append(tuple(dict.fromkeys(tensors)))
    return boundaries, warnings


def divided(units: Units, islands: list[list[int]], boundaries: Sequence[Boundary]) -> list[list[int]]:
    for boundary in boundaries:
        makers = {units.maker[name] for name in boundary if name in units.maker}
        islands = list(itertools.chain.from_iterable(_halves(units, each, makers) for each in islands))
    return islands


def _halves(units: Units, island: list[int], makers: set[int]) -> Iterator[list[int]]:
    """The makers go first with all that they need, unless nothing in the rest reads from them."""
    first = makers.intersection(island)
    for at in reversed(island) if first else ():
        if at in first:
            first.update(units.before[at])
    rest = [at for at in island if at not in first]
    if any(not makers.isdisjoint(first.intersection(units.before[at])) for at in rest):
        yield [at for at in island if at in first]
        yield rest
    else:
        yield island
