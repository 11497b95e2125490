"""Choose what to run. A task describes a sample that is yet to be run, or with --steps a whole loop."""

from __future__ import annotations

import itertools
import math
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from onnx_seam.data.adapter import InputAdapter
from onnx_seam.data.dimensions import VARIANTS
from onnx_seam.data.loader import DataLoader
from onnx_seam.graph.index import Graph
from onnx_seam.graph.tensors import Value, Values
from onnx_seam.util.messages import Kind, Message, counted, quoted
from onnx_seam.util.option_groups import InputOptions
from onnx_seam.util.temporary import using_temporary_space
from verifier.job.input_sizes import InputSizes

if TYPE_CHECKING:
    from onnx_seam.loop.roles import Loop

_MAX_IN_MEMORY = 1 << 20


class ChunkWarning(Kind):
    """The chunks that were given to a streaming model do not fit its loop."""

    STATE_IGNORED = "only the first chunk's {listed} was used, since state is carried"
    REST_GENERATED = "the inputs had {chunks} left for {steps} steps, so the rest were generated"
    ENDS_EARLY = "the inputs had {chunks} left for {steps} steps, so sample {sample} ends there"


class Task(NamedTuple):
    """A sample that is yet to be run, on any worker."""

    number: int
    feeds: Values | None  # None: generate them
    step: int | None = None  # in a loop, the last one to run
    chunks: Iterable[Values] = ()  # given for the steps after the first
    origin: str = ""  # where the user's sample was read from
    is_in_default_session: bool = False  # it is for `Job.in_default_session`

    @property
    def file(self) -> str | None:
        """The file that the sample was read from. One that was given as arrays has none."""
        return None if self.origin in ("", f"sample {self.number}") else self.origin


class Tasks(NamedTuple):
    """All the samples of a run. Those of the user are read only as they are needed."""

    items: Iterable[Task]
    total: int  # 0 if it is not known in advance
    are_given: bool


def choose_tasks(
    source: Graph,
    options: InputOptions,
    *,
    recordings: list[list[Path]],
    sizes: InputSizes,
    adapter: InputAdapter,
    loop: Loop | None,
) -> Tasks:
    """Take the user's samples, or else those that a board was given, or else generate some."""
    count, inputs = options.samples, options.inputs
    if recordings:
        count = min(count or len(recordings), len(recordings))
        if inputs is None and source.inputs:
            inputs = [folder for folders in recordings for folder in folders]
    if inputs is None:
        total = count or VARIANTS
        last = loop.steps - 1 if loop else None
        return Tasks((Task(number, None, last) for number in range(total)), total, are_given=False)
    given = DataLoader(inputs, adapter)
    total = given.count or 0
    samples = sizes.checked(given)
    if loop is None:
        tasks: Iterator[Task] = (
            Task(number, feeds, origin=where) for number, (where, feeds) in enumerate(samples)
        )
    elif recordings and options.inputs is None:
        tasks, total = _recorded_loops(recordings, (feeds for _, feeds in samples)), len(recordings)
    else:
        tasks = _loop_tasks(loop, (feeds for _, feeds in samples), adapter.reader_diagnostics.warn)
        total = math.ceil(total / loop.steps) if loop.chunks else total
    if loop and recordings:
        tasks = (
            task._replace(step=min(task.step or 0, len(recordings[task.number]) - 1))
            for task in itertools.islice(tasks, count)
        )
    return Tasks(itertools.islice(tasks, count), min(filter(None, (total, count)), default=0), are_given=True)


def _recorded_loops(recordings: list[list[Path]], steps: Iterator[Values]) -> Iterator[Task]:
    """Make loops in which each step has all the inputs that the board had, whatever this CPU would make."""
    for number, folders in enumerate(recordings):
        first = next(steps)
        yield Task(number, first, len(folders) - 1, _SpooledChunks(itertools.islice(steps, len(folders) - 1)))


def _loop_tasks(loop: Loop, samples: Iterable[Values], warn: Callable[[Message], None]) -> Iterator[Task]:
    """Make a loop of each prompt of a decoder, or of each --steps chunks of a streaming model."""
    remaining, state = iter(samples), set(loop.carried.values())
    ignored: dict[str, None] = {}

    def without_state(sample: Values) -> Values:
        ignored.update(dict.fromkeys(name for name in sample if name in state))
        return {name: value for name, value in sample.items() if name not in state}

    for number, first in enumerate(remaining):
        if not loop.chunks:
            yield Task(number, first, loop.steps - 1)
            continue
        chunks = _SpooledChunks(map(without_state, itertools.islice(remaining, loop.steps - 1)))
        if ignored and not number:
            warn(ChunkWarning.STATE_IGNORED(listed=quoted(ignored), names=list(ignored)))
        given = len(chunks) + 1
        if given < loop.steps:
            kind = ChunkWarning.ENDS_EARLY if number else ChunkWarning.REST_GENERATED
            warn(kind(chunks=counted(given, "chunk"), given=given, steps=loop.steps, sample=number))
        yield Task(number, first, (given if number else loop.steps) - 1, chunks)


class _Spooled(NamedTuple):
    """Where an array lies in the temporary file."""

    start: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]


class _SpooledChunks:
    """The inputs of a streaming model's steps, kept in a temporary file since blame goes over them again.

    A worker is sent a plain list.
    """

    def __init__(self, chunks: Iterable[Values]) -> None:
        self._file = tempfile.SpooledTemporaryFile(_MAX_IN_MEMORY)  # noqa: SIM115  (it lives as long as this)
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
