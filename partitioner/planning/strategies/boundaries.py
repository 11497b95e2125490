"""Named cuts in a plan that is found automatically: each divides the islands that hold its tensors."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from partitioner.common.errors import SeamError, quoted
from partitioner.planning.cut_names import Cut
from partitioner.planning.devices.quantised import quantised_form
from partitioner.planning.devices.support import Support
from partitioner.planning.limits import Boundary
from partitioner.planning.strategies.units import Units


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
            moved = quantised_form(graph, support.groups, name)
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
