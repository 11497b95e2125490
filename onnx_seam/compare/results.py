"""The results of an evaluation, tensor by tensor: the rows of tensors.csv."""

from __future__ import annotations

import itertools
import pickle
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, fields
from functools import lru_cache
from operator import attrgetter
from typing import Any, TypeVar

from onnx_seam.compare.metrics import STATUS_RANK, TensorMetrics, limit_terms, limit_used, severity

CHAINED, ISOLATED, RECORDED = "chained", "isolated", "recorded"
_KEYS = ["sample", "step", "part", "device", "tensor", "role", "mode"]
# The fields of TensorMetrics that are no column of tensors.csv.
_NOT_STORED = (
    "least_atol",
    "gain",
    "violations",
    "unchecked",
    "is_own_fault",
    "top1_rows",
    "top1_only",
    "task_db",
    "min_agreement",
    "histogram",
    "limits",
)
_FIGURES = [item.name for item in fields(TensorMetrics) if item.name not in _NOT_STORED]
COLUMNS = [*_KEYS, *_FIGURES, "limit", "limit_used", "noise_floor", "reason"]
T = TypeVar("T")
_MAX_UNPACKED = 6000
_PACK_ROWS = 1000
_MAX_CACHED = 16  # packs
_figures_of = attrgetter(*(item.name for item in fields(TensorMetrics)))


@dataclass(slots=True)
class TensorResult:
    """The comparison of one tensor on one sample.

    Its `mode` is `chained`, where error builds up along the chain; `isolated`, which has only the part's
    own; or `recorded`, on a board.
    """

    sample: int
    part: str
    device: str
    tensor: str
    role: str  # output, or boundary
    mode: str
    metrics: TensorMetrics
    noise_floor: float | None = None  # the unsplit source's largest error on the same backend
    step: int = 0

    def as_record(self) -> dict[str, Any]:
        return dict(zip(COLUMNS, cells_of(self), strict=True))

    def as_isolated(self) -> TensorResult:
        """Return a copy as the isolated result, for a part whose inputs had no error in the chain."""
        return self._copy(self.sample, ISOLATED)

    def in_sample(self, sample: int) -> TensorResult:
        return self if sample == self.sample else self._copy(sample, self.mode)

    def _copy(self, sample: int, mode: str) -> TensorResult:
        """Copy the row, several times as quickly as dataclasses.replace."""
        return TensorResult(
            sample,
            self.part,
            self.device,
            self.tensor,
            self.role,
            mode,
            self.metrics,
            self.noise_floor,
            self.step,
        )

    @property
    def limit(self) -> str:
        return "; ".join(limit_terms(self.metrics))

    @property
    def limit_used(self) -> float:
        return limit_used(self.metrics)

    @property
    def severity_key(self) -> tuple[int, float, float]:
        """A key that orders the rows of different tensors, the worst last."""
        return STATUS_RANK[self.metrics.status], self.limit_used, self.metrics.tolerance_used


# A row's values, in the order of COLUMNS.
cells_of = attrgetter(*(name if hasattr(TensorResult, name) else f"metrics.{name}" for name in COLUMNS))


def worst_rows(rows: Iterable[TensorResult]) -> list[TensorResult]:
    """Keep the worst sample and step of each part, tensor and mode, in run order."""
    worst: dict[tuple[str, str, str], tuple[tuple[Any, ...], TensorResult]] = {}
    for row in rows:
        key, own = (row.part, row.tensor, row.mode), severity(row.metrics)
        if key not in worst or own > worst[key][0]:
            worst[key] = own, row
    return [row for _, row in worst.values()]


class ResultTable:
    """All rows, in order. After the first few they are compressed in packs, which alike samples share.

    So read them as a stream, and change them only with `amend`.
    """

    def __init__(self) -> None:
        self._first: list[TensorResult] = []
        self._packs: list[tuple[int, bytes]] = []  # each with its sample
        self._shared: dict[bytes, bytes] = {}

    def add(self, rows: list[TensorResult]) -> None:
        """Take the rows of one sample."""
        if not self._packs and len(self._first) + len(rows) <= _MAX_UNPACKED:
            self._first += rows
            return
        for start in range(0, len(rows), _PACK_ROWS):
            self._packs.append((rows[0].sample, self._pack(rows[start : start + _PACK_ROWS])))

    def extend(self, other: ResultTable) -> None:
        """Append another table's rows, without unpacking any."""
        for _, rows in itertools.groupby(other._first, attrgetter("sample")):
            self.add(list(rows))
        self._packs += [(sample, self._shared.setdefault(pack, pack)) for sample, pack in other._packs]

    def __iter__(self) -> Iterator[TensorResult]:
        return (row.in_sample(sample) for sample, row in self.described_rows(lambda row: row))

    def described_rows(self, describe: Callable[[TensorResult], T]) -> Iterator[tuple[int, T]]:
        """Yield each row's sample with its description, which alike samples share."""

        def of_pack(pack: bytes) -> list[T]:
            return list(map(describe, _unpacked(pack, sample=0)))

        cached, uses = lru_cache(_MAX_CACHED)(of_pack), Counter(pack for _, pack in self._packs)
        yield from ((row.sample, describe(row)) for row in self._first)
        for sample, pack in self._packs:
            yield from zip(itertools.repeat(sample), cached(pack) if uses[pack] > 1 else of_pack(pack))

    def without_repeats(self) -> Iterator[TensorResult]:
        """Yield the rows, but those of a shared pack only for its first sample."""
        earliest: dict[bytes, int] = {}
        for sample, pack in self._packs:
            earliest.setdefault(pack, sample)
        return itertools.chain(self._first, *itertools.starmap(_unpacked, earliest.items()))

    def amend(self, change: Callable[[TensorResult], TensorResult]) -> None:
        """Replace each row with what `change` makes of it."""
        self._first, self._shared = list(map(change, self._first)), {}
        self._packs = [
            (sample, self._pack(map(change, _unpacked(pack, sample)))) for sample, pack in self._packs
        ]

    def as_list_if_small(self) -> Iterable[TensorResult]:
        """Return the rows as a plain list, unless they are so many that some are packed."""
        return self if self._packs else self._first

    def _pack(self, rows: Iterable[TensorResult]) -> bytes:
        """Compress rows without their sample number, so that equal samples can share one pack."""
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


def _unpacked(pack: bytes, sample: int) -> Iterator[TensorResult]:
    for (part, device, tensor, role, mode), figures, noise_floor, step in pickle.loads(zlib.decompress(pack)):
        yield TensorResult(
            sample, part, device, tensor, role, mode, TensorMetrics(*figures), noise_floor, step
        )


def without_repeats(rows: Iterable[TensorResult]) -> Iterable[TensorResult]:
    """Skip packed samples that only repeat an earlier one, as a search for a first or worst row may."""
    return rows.without_repeats() if isinstance(rows, ResultTable) else rows


def described_rows(
    rows: Iterable[TensorResult], describe: Callable[[TensorResult], T]
) -> Iterator[tuple[int, T]]:
    """Yield each row's sample with its description. `describe` must not depend on the row's sample."""
    return (
        rows.described_rows(describe)
        if isinstance(rows, ResultTable)
        else ((r.sample, describe(r)) for r in rows)
    )
