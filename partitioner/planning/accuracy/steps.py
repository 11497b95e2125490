"""Choose the cheapest nodes to raise to a wider precision.

The roundings' errors roughly add up, so what any change would gain can be told without running it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from itertools import groupby
from typing import NamedTuple

from partitioner.planning.accuracy.rounding import REGION_NODES, Region, Rounding, RoundingSensitivity
from partitioner.planning.cost_model import PART_COST
from partitioner.planning.devices.precisions import Precisions
from partitioner.precision.formats import FP16, FP32, INTEGER_TYPES, W8A8, W8A16, is_wider
from partitioner.precision.lowering import input_scaling, output_scaling

_CPU = "cpu"  # the last level, where nothing is rounded
_COSTS = {W8A8: 1, W8A16: 2, FP16: 4, FP32: 8, _CPU: 32}  # of a multiply-add, roughly as on an NPU
_UNMEASURED_SHARE = 0.5  # of the error that is to be left; it may lie in regions that are only estimated
_ELEMENT_COST = 4  # multiply-adds that cost as much as one op on an element, such as a conversion


class Step(NamedTuple):
    """Nodes to raise together, and where to. With no precision they go to the CPU."""

    device: str
    nodes: tuple[int, ...]
    precision: str | None


_Change = tuple[tuple[int, ...], str]  # nodes, and their new level


class RoundingRanking:
    """Predicts a plan's error and cost, and takes the steps that remove the most error for their cost."""

    def __init__(
        self,
        sensitivity: RoundingSensitivity,
        precisions: Precisions,
        devices: Mapping[int, str],
        share: float,
    ) -> None:
        """`devices` has each node's in the present plan. The steps are to leave `share` of its error."""
        self._sensitivity, self._precisions, self._share = sensitivity, precisions, share
        self._recipe, self._devices = precisions.recipe, devices
        self._graph, self._operators = self._recipe.typed.graph, self._recipe.operators
        self._levels = {
            index: precision
            for index in self._operators.nodes
            if index in devices and (precision := precisions.of(devices[index], index))
        }
        self._tensors = self._operators.activations(self._levels)
        self._touched = {index: self._operators.activations([index]) for index in self._levels}
        costs = self._recipe.typed.costs
        self._products = {index: count for index in self._levels if (count := costs.multiply_adds(index))}
        self._work = {at: self._products.get(at, costs.compute(at) * _ELEMENT_COST) for at in self._levels}
        self._part_cost = PART_COST * _COSTS[_CPU] * sum(self._work.values())
        if not sensitivity.is_screened:
            sensitivity.screen(list(self._regions()))
        roundings = self._roundings(self._levels, self._tensors)
        sensitivity.measure_worst(roundings, share * _UNMEASURED_SHARE)
        self.error = math.fsum(map(sensitivity.expected, roundings))
        self.has_wider_precision = any(precisions.wider(devices[at], at) for at in self._levels)

    def to_raise(self, most_compute: float, may_leave: Container[int]) -> list[Step]:
        """Return the cheapest steps that leave the share of the error; none if no step removes any.

        They end early once they have raised `most_compute` of the multiply-accumulates. Only the nodes in
        `may_leave` can go to the CPU.
        """
        room, steps = most_compute * max(sum(self._products.values()), 1), list[Step]()
        left, gains = self.error, dict[_Change, tuple[float, float]]()
        stale: set[str] = set(self._tensors)
        while True:
            self._update(gains, stale, may_leave)
            # A step that costs nothing, as it saves conversions, is always taken.
            change = max(gains, key=lambda each: _gain_per_cost(*gains[each]), default=None)
            if (
                change is None
                or _gain_per_cost(*gains[change]) <= 0
                or ((left <= self.error * self._share or room <= 0) and gains[change][1] > 0)
            ):
                return steps
            nodes, level = change
            stale = {name for index in nodes for name in self._touched[index]}
            gain, _ = self._gain_and_cost(change, self._measured_error)
            if gain < gains[change][0] / 2:  # the wider precision has errors of its own
                continue
            self._levels |= dict.fromkeys(nodes, level)
            steps.append(Step(self._devices[nodes[0]], nodes, None if level == _CPU else level))
            left -= gain
            room -= sum(self._products.get(index, 0) for index in nodes)

    def _regions(self) -> Iterator[Region]:
        """Divide the plan into runs of a few nodes, each on one device, and yield those that round."""
        places = sorted(self._levels)
        for (_, device), run in groupby(places, lambda at: (at // REGION_NODES, self._devices[at])):
            precisions = {index: self._levels[index] for index in run}
            if roundings := self._roundings(precisions, self._operators.activations(precisions)):
                yield Region(device, precisions, roundings)

    def _update(
        self, gains: dict[_Change, tuple[float, float]], stale: set[str], may_leave: Container[int]
    ) -> None:
        """Work out again every change that involves one of these tensors."""
        near = set(stale)
        for change in list(gains):
            touched = [name for index in change[0] for name in self._touched[index]]
            if not stale.isdisjoint(touched):
                near.update(touched)
                del gains[change]
        for name in sorted(near):
            for change in self._changes_at(name, may_leave):
                if change not in gains:
                    gains[change] = self._gain_and_cost(change, self._expected_error)

    def _changes_at(self, name: str, may_leave: Container[int]) -> Iterator[_Change]:
        """Yield each way to spare a tensor a rounding: raise all its nodes, all but products, or one."""
        around = self._nodes_at(name)
        for level in dict.fromkeys(self._levels[index] for index in around):
            own = [index for index in around if self._levels[index] == level]
            every = self._with_same_quantizer(own)
            cheap = [index for index in every if index not in self._products]
            for group in filter(None, (every, cheap, *([index] for index in own))):
                nodes = tuple(sorted({member for index in group for member in self._precisions.units[index]}))
                places = {(self._levels.get(index), self._devices.get(index)) for index in nodes}
                if len(places) == 1:
                    shared = set.intersection(
                        *(set(self._wider(index, index in may_leave)) for index in nodes)
                    )
                    yield from ((nodes, wider) for wider in _COSTS if wider in shared)

    def _with_same_quantizer(self, nodes: list[int]) -> list[int]:
        """Add the nodes that would round the same values a little later or earlier, as after a Reshape."""
        found = list(nodes)
        for index in found:
            if self._operators.keeps_scale(self._graph.nodes[index]):
                near = (other for name in self._touched[index] for other in self._nodes_at(name))
                found += (at for at in near if self._levels[at] == self._levels[index] and at not in found)
        return found

    def _wider(self, index: int, can_leave: bool) -> list[str]:
        if (level := self._levels[index]) == _CPU:
            return []
        wider = self._precisions.wider(self._devices[index], index, level)
        return [*wider, _CPU] if can_leave and FP32 not in (level, *wider) else wider

    def _nodes_at(self, name: str) -> list[int]:
        graph = self._graph
        return [
            at for at in (graph.producer.get(name, -1), *graph.readers.get(name, ())) if at in self._levels
        ]

    def _gain_and_cost(
        self, change: _Change, error: Callable[[Iterable[int], Iterable[str]], float]
    ) -> tuple[float, float]:
        nodes, level = change
        tensors = list(dict.fromkeys(name for index in nodes for name in self._touched[index]))
        before = {index: self._levels[index] for index in nodes}
        old = error(nodes, tensors), self._cost(nodes, tensors)
        self._levels |= dict.fromkeys(nodes, level)
        new = error(nodes, tensors), self._cost(nodes, tensors)
        self._levels |= before
        return old[0] - new[0], new[1] - old[1]

    def _cost(self, nodes: Iterable[int], tensors: Iterable[str]) -> float:
        cost = math.fsum(self._work[index] * _COSTS[self._levels[index]] for index in nodes)
        for name in tensors:
            levels = {self._levels[index] for index in self._nodes_at(name)}
            cost += (
                (len(levels) - 1) * _ELEMENT_COST * _COSTS[W8A16] * self._recipe.typed.costs.elements(name)
            )
            cost += self._part_cost if _CPU in levels and len(levels) > 1 else 0
        return cost

    def _expected_error(self, nodes: Iterable[int], tensors: Iterable[str]) -> float:
        return math.fsum(map(self._sensitivity.expected, self._roundings(nodes, tensors)))

    def _measured_error(self, nodes: Iterable[int], tensors: Iterable[str]) -> float:
        self._sensitivity.measure(self._roundings(nodes, tensors))
        return self._expected_error(nodes, tensors)

    def _roundings(self, nodes: Iterable[int], tensors: Iterable[str]) -> list[Rounding]:
        graph = self._graph
        of_weights = (
            Rounding(graph.writes[index][0], self._levels[index], self._devices[index])
            for index in nodes
            if self._rounds(index) and self._operators.has_constant_operand(index)
        )
        of_tensors = (
            Rounding(name, level)
            for name in tensors
            for level in {
                self._levels[index] for index in self._nodes_at(name) if self._rounds_at(index, name)
            }
        )
        return [*of_weights, *of_tensors]

    def _rounds(self, index: int) -> bool:
        """A device's own float16 is not seen on the CPU."""
        level, target = self._levels[index], self._precisions.targets[self._devices[index]]
        return level in INTEGER_TYPES or (level == FP16 and target.casts)

    def _rounds_at(self, index: int, name: str) -> bool:
        """Tell whether a node rounds one of its tensors with that tensor's own quantiser."""
        graph, recipe, target = self._graph, self._recipe, self._precisions.targets[self._devices[index]]
        node, producer = graph.nodes[index], graph.producer.get(name, -1)

        def precision_of(at: int) -> str | None:
            is_here = self._devices.get(at) == self._devices[index] and self._levels.get(at) != _CPU
            return self._levels.get(at) if is_here else None

        if not self._rounds(index):
            return False
        if index == producer:
            return not (
                self._operators.keeps_scale(node) or output_scaling(recipe, index, precision_of, target)
            )
        made_in = precision_of(producer)
        if made_in and self._rounds(producer) and not is_wider(made_in, self._levels[index]):
            return False
        return not (name == node.input[0] and input_scaling(recipe, index, precision_of, target))


def _gain_per_cost(gain: float, cost: float) -> float:
    """Return the error that a step removes for its cost."""
    if cost <= 0:
        return math.inf if gain > 0 or (gain == 0 and cost < 0) else 0
    return gain / cost
