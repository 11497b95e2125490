"""One tensor's figures for one sample, and the table of them all."""

from __future__ import annotations

import itertools
import pickle
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, fields
from functools import lru_cache
from operator import attrgetter
from typing import Any

from partitioner.metrics.figures import Metrics
from verifier.results.standing import STATUS_RANK, limit_terms, limit_used, severity

CHAINED, ISOLATED, RECORDED = "chained", "isolated", "recorded"

_KEYS = ["sample", "part", "device", "tensor", "role", "mode"]
_NOT_STORED = (
    "least_atol",
    "gain",
    "objections",
    "unseen",
    "is_own_fault",
    "top1_rows",
    "top1_only",
    "histogram",
    "limits",
)
_ADDED = ["channel_sqnr_db", "limit", "limit_used"]  # these go last, so that no earlier column moves
_MEASURES = [item.name for item in fields(Metrics) if item.name not in (*_NOT_STORED, *_ADDED)]
COLUMNS = [*_KEYS, *_MEASURES, "noise_floor", "reason", *_ADDED, "step"]
_MOST_UNPACKED = 6000


@dataclass(slots=True)
class Row:
    """One tensor of one sample. `chained` error builds up along the chain; `isolated` is the part's own."""

    sample: int
    part: str
    device: str
    tensor: str
    role: str  # output, or boundary
    mode: str
    metrics: Metrics
    noise_floor: float | None = None  # the unsplit source's largest error on the same backend
    step: int = 0

    def as_record(self) -> dict[str, Any]:
        return dict(zip(COLUMNS, _read_cells(self), strict=True))

    @property
    def limit(self) -> str:
        return "; ".join(limit_terms(self.metrics))

    @property
    def limit_used(self) -> float:
        return limit_used(self.metrics)

    @property
    def badness(self) -> tuple[int, float, float]:
        """For ordering the rows of different tensors."""
        return STATUS_RANK[self.metrics.status], self.limit_used, self.metrics.tolerance_used


_read_cells = attrgetter(*(name if hasattr(Row, name) else f"metrics.{name}" for name in COLUMNS))


class Rows:
    """All rows, in order. Those of a long run are packed by the sample, and samples that are alike share.

    So read them as a stream, and change them only with `amend`.
    """

    def __init__(self) -> None:
        self._first: list[Row] = []
        self._packed: list[tuple[int, bytes]] = []
        self._distinct: dict[bytes, bytes] = {}

    def add(self, rows: list[Row]) -> None:
        """Take the rows of one sample."""
        if len(self._first) < _MOST_UNPACKED:
            self._first += rows
        elif rows:
            self._packed.append((rows[0].sample, self._pack(rows)))

    def __iter__(self) -> Iterator[Row]:
        return itertools.chain(self._first, itertools.chain.from_iterable(self._unpacked()))

    def amend(self, change: Callable[[Row], Row]) -> None:
        self._first, self._distinct = list(map(change, self._first)), {}
        self._packed = [(rows[0].sample, self._pack(map(change, rows))) for rows in self._unpacked()]

    def for_a_result(self) -> Iterable[Row]:
        """A plain list, unless that would take too much room."""
        return self if self._packed else self._first

    def _pack(self, rows: Iterable[Row]) -> bytes:
        cells = [(r.part, r.device, r.tensor, r.role, r.mode, r.metrics, r.noise_floor, r.step) for r in rows]
        data = zlib.compress(pickle.dumps(cells), 1)
        return self._distinct.setdefault(data, data)

    def _unpacked(self) -> Iterator[list[Row]]:
        unpack = lru_cache(4)(lambda data: pickle.loads(zlib.decompress(data)))
        return ([Row(sample, *cells) for cells in unpack(data)] for sample, data in self._packed)


def worst_rows(rows: Iterable[Row]) -> list[Row]:
    """Keep the worst sample and step of each part, tensor and mode, in run order."""
    worst: dict[tuple[str, str, str], tuple[tuple[Any, ...], Row]] = {}
    for row in rows:
        key, own = (row.part, row.tensor, row.mode), severity(row.metrics)
        if key not in worst or own > worst[key][0]:
            worst[key] = own, row
    return [row for _, row in worst.values()]
