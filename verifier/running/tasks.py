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
