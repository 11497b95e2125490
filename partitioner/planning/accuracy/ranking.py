"""Find which nodes do the damage. Long stretches are tried first, and only those at fault are divided."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Container, Sequence
from typing import NamedTuple

from partitioner.common.narrowing import MOST_THINNED, shortest_run, thinned
from partitioner.common.progress import counting
from partitioner.planning.accuracy.damage import Damage
from partitioner.planning.accuracy.knapsack import cheapest_cover
from partitioner.planning.compilers.patterns import Pattern

Step = tuple[int, ...]  # nodes that move as one
Price = Callable[[Step], float]  # infinite for a step that cannot move

_WAYS = 4  # the pieces that a stretch is divided into
_MOST_TRIALS = 500  # after that, stretches are moved whole
_LOST_IN_DIVIDING = 10  # if the pieces do this many times less harm than the whole, it takes several at once


class Stretch(NamedTuple):
    """Neighbouring steps, and the burden when they alone are on the device."""

    device: str
    steps: tuple[Step, ...]
    burden: float
    is_in_concert: bool = False  # its one step does the damage only beside others, as in a faulty fusion


class Concert(NamedTuple):
    """Nodes that are accurate on a device one by one, but not together."""

    device: str
    pattern: Pattern


class Ranking:
    """Holds stretches that cover what is on the devices, each with the burden that it causes alone."""

    def __init__(
        self,
        damage: Damage,
        parts: Sequence[tuple[str, Sequence[Step]]],
        price: Price,
        concerts: list[Concert],
    ) -> None:
        """`concerts` are those found so far, on any sample. New ones are added to it."""
        self.damage, self._price, self._concerts = damage, price, concerts
        with counting("Measuring each part's error", len(parts)) as self._count:
            self._stretches = [self._measured(device, steps) for device, steps in parts]
            for concert in concerts:
                self._single_out_repeats(concert)

    @property
    def total(self) -> float:
        return sum(stretch.burden for stretch in self._stretches)

    def narrow_to(self, nodes: Container[int]) -> None:
        """Forget the steps that have left the devices."""
        kept = (
            each._replace(steps=tuple(s for s in each.steps if s[0] in nodes)) for each in self._stretches
        )
        self._stretches = [stretch for stretch in kept if stretch.steps]

    def to_move(self, share: float) -> list[Stretch]:
        """Return those that miss the limit alone, or else the cheapest that leave `share` of the error."""
        with counting("Finding the nodes that do the damage") as self._count:
            while True:
                chosen = self._chosen(share)
                coarse = [stretch for stretch in chosen if len(stretch.steps) > 1]
                if not coarse or self.damage.trials >= _MOST_TRIALS:
                    return chosen
                for stretch in sorted(
                    coarse, key=lambda each: -sum(filter(math.isfinite, map(self._price, each.steps)))
                ):
                    if self.damage.trials < _MOST_TRIALS and stretch in self._stretches:
                        self._divide(stretch)

    def _chosen(self, share: float) -> list[Stretch]:
        # Any one step of a stretch may be what is at fault, so it is priced as its cheapest.
        prices = {stretch: min(map(self._price, stretch.steps)) for stretch in self._stretches}
        free = [stretch for stretch, price in prices.items() if price < math.inf]
        if ruinous := [stretch for stretch in free if stretch.burden > 1]:
            return ruinous
        burdens, excess = [stretch.burden for stretch in free], self.total * (1 - share)
        return [free[at] for at in cheapest_cover(burdens, [prices[stretch] for stretch in free], excess)]

    def _divide(self, whole: Stretch) -> None:
        steps = whole.steps
        size = 1 if len(steps) <= 2 * _WAYS else math.ceil(len(steps) / _WAYS)
        pieces = [self._measured(whole.device, steps[at : at + size]) for at in range(0, len(steps), size)]
        self._stretches.remove(whole)
        self._stretches += pieces
        found = sum(piece.burden for piece in pieces)
        if whole.burden > 1 and found <= min(whole.burden / _LOST_IN_DIVIDING, 1):
            needed = self._in_concert(whole)
            self._single_out(whole._replace(steps=(min(needed, key=self._price),), is_in_concert=True))
            pattern = Pattern.of(self.damage.graph, [index for step in needed for index in step])
            self._concerts.append(Concert(whole.device, pattern))
            self._single_out_repeats(self._concerts[-1])

    def _single_out_repeats(self, concert: Concert) -> None:
        """Two trials show whether a repeat has the same fault, which spares a search for each."""
        device = concert.device
        for nodes in concert.pattern.repeats(self.damage.graph):
            held = (each for each in self._stretches if each.device == device and not each.is_in_concert)
            step_of = {index: step for each in held for step in each.steps for index in step}
            if not all(index in step_of for index in nodes) or self.damage.trials >= _MOST_TRIALS:
                continue
            steps = list(dict.fromkeys(step_of[index] for index in nodes))
            culprit, whole = min(steps, key=self._price), self._measured(device, steps)
            if whole.burden > 2 * self._measured(device, [s for s in steps if s != culprit]).burden:
                self._single_out(whole._replace(steps=(culprit,), is_in_concert=True))

    def _single_out(self, culprit: Stretch) -> None:
        (step,) = culprit.steps
        holder = next(each for each in self._stretches if step in each.steps)
        self._stretches.remove(holder)
        self._stretches.append(culprit)
        if rest := [other for other in holder.steps if other != step]:
            self._stretches.append(self._measured(holder.device, rest))

    def _in_concert(self, whole: Stretch) -> list[Step]:
        """Return the steps that the damage takes together."""

        def shows(steps: Sequence[Step]) -> bool:
            return self._measured(whole.device, steps).burden > min(whole.burden / 2, 1)

        run = shortest_run(whole.steps, shows)
        return thinned(run, shows, run[1:-1]) if len(run) <= MOST_THINNED else [run[0], run[-1]]

    def _measured(self, device: str, steps: Sequence[Step]) -> Stretch:
        self._count()
        return Stretch(device, tuple(steps), self.damage.burden(device, itertools.chain(*steps)))
