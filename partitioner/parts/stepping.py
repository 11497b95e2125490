"""Take one sample along a chain of parts."""

from __future__ import annotations

import copy
from collections.abc import Container, Sequence

from partitioner.metrics.precision import adapted_feeds
from partitioner.model.tensors import Values
from partitioner.parts.part import Part
from partitioner.runtime.runner import Runner


class Stepper:
    """Holds a sample's tensors, and drops each after the last part that reads it, unless it is in `keep`.

    For each part in turn, the caller runs it as often as it likes, and then advances with one result.
    """

    def __init__(self, parts: Sequence[Part], feeds: Values, keep: Container[str] = ()) -> None:
        self.values = dict(feeds)
        last_use = {
            name: position
            for position, part in enumerate(parts)
            for name in (*part.outputs, *part.inputs, *part.defaults)
        }
        self._spent: list[list[str]] = [[] for _ in parts]
        for name, position in last_use.items():
            if name not in keep:
                self._spent[position].append(name)
        self._position = 0

    def run(self, runner: Runner, seed: int | None = 0, instead: Values | None = None) -> Values:
        """Run the next part on the chain's tensors, but on those of `instead` wherever it has them."""
        specs, instead = runner.graph.inputs | runner.graph.defaults, instead or {}
        feeds = {name: instead.get(name, self.values[name]) for name in specs if name in self.values}
        return runner.run(adapted_feeds(feeds, specs), seed)

    def advance(self, made: Values) -> list[str]:
        """Take `made` as the next part's outputs. Return the names that no later part reads."""
        self.values |= made
        spent = self._spent[self._position]
        for name in spent:
            self.values.pop(name, None)
        self._position += 1
        return spent

    def fork(self) -> Stepper:
        """Return a stepper at the same place, which can go on with other results."""
        other = copy.copy(self)
        other.values = dict(self.values)
        return other
