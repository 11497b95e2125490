"""A sample that is yet to be run, and the place of one within a loop."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import NamedTuple

from partitioner.model.tensors import Array, Values


class Task(NamedTuple):
    number: int
    feeds: Values | None  # None: generate them
    step: int | None = None  # in a loop, the last one to run
    chunks: Iterable[Values] = ()  # given for the steps after the first
    origin: str = ""  # where the user's sample was read from

    @property
    def file(self) -> str | None:
        """A sample that was given as arrays has only its number for an origin."""
        return None if self.origin in ("", f"sample {self.number}") else self.origin


class Tasks(NamedTuple):
    items: Iterable[Task]
    total: int  # 0 if it is not known in advance
    are_given: bool


class Turn(NamedTuple):
    """One step of a loop."""

    step: int
    pairs: dict[str, str]  # the input that each output goes to at the next
    picks: Callable[[Array], Array] | None  # from a decoder's scores, the next token of each row
    notes: list[str]
