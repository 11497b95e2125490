"""A streaming model's given samples are its chunks, one for each step."""

from __future__ import annotations

import itertools
import math
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from partitioner.common.errors import counted, quoted
from partitioner.common.temporary import using_temporary_space
from partitioner.model.tensors import Value, Values
from verifier.running.loop.roles import Loop
from verifier.running.tasks import Task

_MOST_IN_MEMORY = 1 << 20


class _Spooled(NamedTuple):
    start: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]


class Chunks:
    """Keeps their arrays in a temporary file, since blame goes over them again. A worker is sent a list."""

    def __init__(self, chunks: Iterable[Values]) -> None:
        self._file = tempfile.SpooledTemporaryFile(_MOST_IN_MEMORY)  # noqa: SIM115  (it lives as long as this)
        weakref.finalize(self, self._file.close)
        self._chunks = [{name: self._stored(value) for name, value in chunk.items()} for chunk in chunks]

    def __len__(self) -> int:
        return len(self._chunks)

    def __iter__(self) -> Iterator[Values]:
        return ({name: self._loaded(value) for name, value in chunk.items()} for chunk in self._chunks)

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)

    def _stored(self, value: Value) -> Value:
        if not isinstance(value, np.ndarray) or value.dtype.kind in "OUS":
            return value
        with using_temporary_space():
            place = _Spooled(self._file.tell(), value.dtype, value.shape)
            self._file.write(value.tobytes())
        return place

    def _loaded(self, value: Value) -> Value:
        if not isinstance(value, _Spooled):
            return value
        self._file.seek(value.start)
        data = self._file.read(math.prod(value.shape) * value.dtype.itemsize)
        return np.frombuffer(data, value.dtype).reshape(value.shape).copy()


def looped_tasks(loop: Loop, samples: Iterable[Values], warnings: list[str]) -> Iterator[Task]:
    """A decoder's samples are prompts. Those of a streaming model are taken a loop's worth at a time."""
    remaining, state = iter(samples), set(loop.carried.values())
    ignored: dict[str, None] = {}

    def without_state(sample: Values) -> Values:
        ignored.update(dict.fromkeys(name for name in sample if name in state))
        return {name: value for name, value in sample.items() if name not in state}

    for number, first in enumerate(remaining):
        if not loop.chunks:
            yield Task(number, first, loop.steps - 1)
            continue
        chunks = Chunks(map(without_state, itertools.islice(remaining, loop.steps - 1)))
        if ignored and not number:
            warnings.append(f"only the first chunk's {quoted(ignored)} was used, since state is carried")
        given = len(chunks) + 1
        if given < loop.steps:
            rest = f"so sample {number} ends there" if number else "so the rest were generated"
            warnings.append(f"the inputs had {counted(given, 'chunk')} left for {loop.steps} steps, {rest}")
        yield Task(number, first, (given if number else loop.steps) - 1, chunks)
