"""A streaming model's given samples are its chunks, one for each step."""

from __future__ import annotations

import itertools
import pickle
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

from partitioner.common.errors import counted, quoted
from partitioner.common.temporary import using_temporary_space
from partitioner.model.tensors import Values
from verifier.running.loop.roles import Loop
from verifier.running.tasks import Task

_MOST_IN_MEMORY = 1 << 20


class Chunks:
    """Keeps them in a nameless temporary file, since blame goes over them again. A worker gets a list."""

    def __init__(self, chunks: Iterable[Values]) -> None:
        self._file = tempfile.SpooledTemporaryFile(_MOST_IN_MEMORY)  # noqa: SIM115  (closed on the next line's terms)
        weakref.finalize(self, self._file.close)
        self._starts = []
        for chunk in chunks:
            with using_temporary_space():
                self._starts.append(self._file.tell())
                pickle.dump(chunk, self._file)

    def __len__(self) -> int:
        return len(self._starts)

    def __iter__(self) -> Iterator[Values]:
        for start in self._starts:
            self._file.seek(start)
            yield pickle.load(self._file)

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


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
