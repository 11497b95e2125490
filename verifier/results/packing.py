"""Hold the rows of a long run in little memory."""

from __future__ import annotations

import itertools
import pickle
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import fields
from functools import lru_cache
from operator import attrgetter
from typing import TypeVar

from partitioner.metrics.figures import Metrics
from verifier.results.rows import Row

T = TypeVar("T")
_MOST_UNPACKED = 6000
_PACK_ROWS = 1000
_MOST_REMEMBERED = 16  # packs
_figures_of = attrgetter(*(item.name for item in fields(Metrics)))


class Rows:
    """All rows, in order. After the first few they are compressed in packs, which alike samples share.

    So read them as a stream, and change them only with `amend`.
    """

    def __init__(self) -> None:
        self._first: list[Row] = []
        self._packs: list[tuple[int, bytes]] = []  # each with its sample
        self._shared: dict[bytes, bytes] = {}

    def add(self, rows: list[Row]) -> None:
        """Take the rows of one sample."""
        if not self._packs and len(self._first) + len(rows) <= _MOST_UNPACKED:
            self._first += rows
            return
        for start in range(0, len(rows), _PACK_ROWS):
            self._packs.append((rows[0].sample, self._pack(rows[start : start + _PACK_ROWS])))

    def __iter__(self) -> Iterator[Row]:
        return (row.in_sample(sample) for sample, row in self.described(lambda row: row))

    def described(self, describe: Callable[[Row], T]) -> Iterator[tuple[int, T]]:
        """Yield each row's sample with its description, which alike samples share."""

        def of_pack(pack: bytes) -> list[T]:
            return list(map(describe, _unpacked(pack, sample=0)))

        remembered, uses = lru_cache(_MOST_REMEMBERED)(of_pack), Counter(pack for _, pack in self._packs)
        yield from ((row.sample, describe(row)) for row in self._first)
        for sample, pack in self._packs:
            yield from zip(itertools.repeat(sample), remembered(pack) if uses[pack] > 1 else of_pack(pack))

    def without_repeats(self) -> Iterator[Row]:
        earliest: dict[bytes, int] = {}
        for sample, pack in self._packs:
            earliest.setdefault(pack, sample)
        return itertools.chain(self._first, *itertools.starmap(_unpacked, earliest.items()))

    def amend(self, change: Callable[[Row], Row]) -> None:
        self._first, self._shared = list(map(change, self._first)), {}
        self._packs = [
            (sample, self._pack(map(change, _unpacked(pack, sample)))) for sample, pack in self._packs
        ]

    def for_a_result(self) -> Iterable[Row]:
        """A plain list, unless that would take too much room."""
        return self if self._packs else self._first

    def _pack(self, rows: Iterable[Row]) -> bytes:
        cells = [
            (
                (row.part, row.device, row.tensor, row.role, row.mode),
                _figures_of(row.metrics),
                row.noise_floor,
                row.step,
            )
            for row in rows
        ]
        pack = zlib.compress(pickle.dumps(cells), 1)
        return self._shared.setdefault(pack, pack)


def _unpacked(pack: bytes, sample: int) -> Iterator[Row]:
    for (part, device, tensor, role, mode), figures, noise_floor, step in pickle.loads(zlib.decompress(pack)):
        yield Row(sample, part, device, tensor, role, mode, Metrics(*figures), noise_floor, step)


def without_repeats(rows: Iterable[Row]) -> Iterable[Row]:
    """For finding a first or a worst row: skip packed samples that only repeat an earlier one."""
    return rows.without_repeats() if isinstance(rows, Rows) else rows


def described(rows: Iterable[Row], describe: Callable[[Row], T]) -> Iterator[tuple[int, T]]:
    """Yield each row's sample with its description. `describe` must not depend on the row's sample."""
    return rows.described(describe) if isinstance(rows, Rows) else ((r.sample, describe(r)) for r in rows)
