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

Step = tuple[int, ...]  # nodes that move as one
Price = Callable[[Step], float]  # infinite for a step that cannot move

_WAYS = 4
_MOST_TRIALS = 500  # after that, stretches are moved whole
_LOST_IN_DIVIDING = 10


class Stretch(NamedTuple):
    device: str
    steps: tuple[Step, ...]
    burden: float


class Ranking:
    """Holds stretches that cover what is on the devices, each with the burden that it causes alone."""

    def __init__(self, damage: Damage, parts: Sequence[tuple[str, Sequence[Step]]], price: Price) -> None:
        self.damage, self._price = damage, price
        with counting("Measuring each part's error", len(parts)) as self._count:
            self._stretches = [self._measured(device, steps) for device, steps in parts]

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
                    if self.damage.trials < _MOST_TRIALS:
                        self._stretches.remove(stretch)
                        self._stretches += self._divided(stretch)

    def _chosen(self, share: float) -> list[Stretch]:
        # Any one step of a stretch may be what is at fault, so it is priced as its cheapest.
        prices = {stretch: min(map(self._price, stretch.steps)) for stretch in self._stretches}
        free = [stretch for stretch, price in prices.items() if price < math.inf]
        if ruinous := [stretch for stretch in free if stretch.burden > 1]:
            return ruinous
        burdens, excess = [stretch.burden for stretch in free], self.total * (1 - share)
        return [free[at] for at in cheapest_cover(burdens, [prices[stretch] for stretch in free], excess)]

    def _divided(self, whole: Stretch) -> list[Stretch]:
        steps = whole.steps
        size = 1 if len(steps) <= 2 * _WAYS else math.ceil(len(steps) / _WAYS)
        pieces = [self._measured(whole.device, steps[at : at + size]) for at in range(0, len(steps), size)]
        if whole.burden <= 1 or sum(piece.burden for piece in pieces) > min(
            whole.burden / _LOST_IN_DIVIDING, 1
        ):
            return pieces
        culprit = self._in_concert(whole)
        rest = (piece._replace(steps=tuple(s for s in piece.steps if s != culprit)) for piece in pieces)
        return [whole._replace(steps=(culprit,)), *(piece for piece in rest if piece.steps)]

    def _in_concert(self, whole: Stretch) -> Step:
        """The damage takes several steps together, as in a faulty fusion. Return the cheapest of them."""

        def shows(steps: Sequence[Step]) -> bool:
            return self._measured(whole.device, steps).burden > min(whole.burden / 2, 1)

        run = shortest_run(whole.steps, shows)
        needed = thinned(run, shows, run[1:-1]) if len(run) <= MOST_THINNED else [run[0], run[-1]]
        return min(needed, key=self._price)

    def _measured(self, device: str, steps: Sequence[Step]) -> Stretch:
        self._count()
        return Stretch(device, tuple(steps), self.damage.burden(device, itertools.chain(*steps)))
