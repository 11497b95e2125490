"""Iterate over the user's samples, and run a model on those or on generated ones."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, Sized
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from onnx_seam.backends.base import Backend
from onnx_seam.backends.runner import Runner
from onnx_seam.data.adapter import Adjustment, InputAdapter, LazySample, adapt_samples
from onnx_seam.data.dimensions import VARIANTS
from onnx_seam.data.generator import TEXT_LIKE_IMAGE, InputGenerator, size_edge_cases
from onnx_seam.data.sample_files import FORMATS_REMEDY, samples_in_file
from onnx_seam.data.sample_folders import samples_in_folder
from onnx_seam.graph.index import Graph
from onnx_seam.graph.tensors import TensorSpec, Value, Values
from onnx_seam.util.errors import LoadError, RunError, SeamError
from onnx_seam.util.option_groups import Inputs

_MAX_FOR_CHECKS = 8


class DataLoader:
    """Reads the user's samples one at a time, from paths or dicts, and adapts each to the model.

    `adapter` records how they were read. `count` is None for an iterator, and counts a stack as one.
    """

    def __init__(self, inputs: Inputs, adapter: InputAdapter) -> None:
        self.adapter = adapter
        self._read: list[Values] = []
        self._most_used = 0
        items = [inputs] if isinstance(inputs, str | os.PathLike | Mapping) else inputs
        if not isinstance(items, Iterable):
            raise SeamError(
                f"inputs is a {type(inputs).__name__}", "Give a path, or dicts of arrays by input name."
            )
        self._pending: Iterable[LazySample] = self._lazy_samples(items)
        self.count = len(items) if isinstance(items, Sized) else None
        # Anything else may make its samples as it goes, even if it has a length, and reuse their memory.
        if isinstance(items, list | tuple):
            self._pending = list(self._pending)
            self.count = len(self._pending)

    def __iter__(self) -> Iterator[Values]:
        return (sample for _, sample in self.with_origins())

    def with_origins(self) -> Iterator[tuple[str, Values]]:
        """Yield each sample with the words that name it in a message."""
        is_empty = True
        for where, load in self._pending:
            is_empty = False
            for sample in adapt_samples(load(), self.adapter, where):
                yield where, sample
        if is_empty:
            raise SeamError("the inputs hold no sample", FORMATS_REMEDY)

    @property
    def first_few(self) -> list[Values]:
        """Enough samples for the partitioner's own checks, which may go over them several times."""
        return self.first(_MAX_FOR_CHECKS)

    def first(self, count: int) -> list[Values]:
        """Return the first samples. Each is read once, however many checks ask for it."""
        self._most_used = max(self._most_used, count)
        self._read += itertools.islice(self._unread, self._most_used + 1 - len(self._read))
        self.adapter.forget(Adjustment.FIRST_ONLY)
        if self.has_unused:
            self.adapter.note(Adjustment.FIRST_ONLY, str(self._most_used))
        return self._read[:count]

    @property
    def has_unused(self) -> bool:
        """Whether there are more samples than any call of `first` has asked for."""
        return len(self._read) > self._most_used

    @cached_property
    def _unread(self) -> Iterator[Values]:
        return iter(self)

    def _lazy_samples(self, items: Iterable[object]) -> Iterator[LazySample]:
        for number, item in enumerate(_iterate_user_items(items)):
            if isinstance(item, Mapping):
                yield LazySample(f"sample {number}", partial(_read_mapping, item))
            elif isinstance(item, str | os.PathLike):
                yield from self._samples_at(Path(item))
            else:
                raise SeamError(
                    f"sample {number} is a {type(item).__name__}", "Give a dict of arrays by input name."
                )

    def _samples_at(self, path: Path) -> list[LazySample]:
        if not path.exists():
            raise SeamError(f"the inputs {path} do not exist", FORMATS_REMEDY)
        samples = (samples_in_folder if path.is_dir() else samples_in_file)(path, self.adapter)
        if not samples:
            raise SeamError(f"{path} holds no sample", FORMATS_REMEDY)
        return samples


def _iterate_user_items(items: Iterable[object]) -> Iterator[object]:
    with _user_code():
        for item in items:  # noqa: UP028  (`yield from` would close the user's generator when we stop early)
            yield item


def _read_mapping(sample: Mapping[str, Any]) -> Values:
    with _user_code():
        return dict(sample)


@contextlib.contextmanager
def _user_code() -> Iterator[None]:
    """Report an OSError from the user's own iterable or mapping as theirs, and not as one of our files."""
    try:
        yield
    except OSError as error:
        raise SeamError(
            f"the code that makes the inputs failed: {type(error).__name__}: {error}",
            "Check the files that it reads.",
        ) from error


def run_on_samples(
    graph: Graph,
    backend: Backend,
    specs: Mapping[str, TensorSpec],
    given: DataLoader | None,
    exposed: Iterable[str] = (),
) -> list[Values]:
    """Run the model, and return for each sample its inputs, its outputs and the exposed tensors."""
    return draw_samples(
        Runner(graph, backend, [name for name in exposed if name in graph.producer]), specs, given
    )


def draw_samples(
    runner: Runner,
    specs: Mapping[str, TensorSpec],
    given: DataLoader | None,
    *,
    with_edge_cases: bool = False,
) -> list[Values]:
    """Return the inputs and results of a few runs, on the user's first samples or else on generated ones.

    The edge cases, which come last, have the sizes that `verify` adds for parts that were changed.
    """
    graph = runner.graph

    def run(_: int, feeds: Values) -> Values:
        return runner.run(feeds)

    generator = cache(lambda: InputGenerator(graph, specs))
    with _needing_to_run(graph):
        if given is None:
            drawn = [generator().draw(index, run) for index in range(VARIANTS)]
        else:
            drawn = [(feeds, runner.run(feeds)) for feeds in given.first_few]
        real = {} if given is None else drawn[0][0]
        with contextlib.suppress(SeamError):  # the user's own inputs may be the only ones that can be had
            for case in size_edge_cases(graph) if with_edge_cases else ():
                drawn += filter(None, [generator().draw_edge_case(len(drawn), case._replace(real=real), run)])
    return [feeds | outputs for feeds, outputs in drawn]


def default_samples(
    graph: Graph, backend: Backend, specs: Mapping[str, TensorSpec], idle_below: float
) -> list[Values]:
    """Return the inputs that `verify` generates for this model when it is given no flag.

    If they keep an output under `idle_below`, as noise does a detector's, an edge case follows them.
    """
    generator = InputGenerator(graph, specs)
    runner = Runner(graph, backend, monitors=generator.monitors)

    def run(index: int, feeds: Values) -> Values:
        return runner.run(feeds, index)

    def is_idle(value: Value) -> bool:
        is_float = isinstance(value, np.ndarray) and value.dtype.kind == "f"
        return is_float and bool(np.all(np.abs(value) < idle_below))

    with _needing_to_run(graph):
        drawn = [generator.draw(index, run) for index in range(VARIANTS)]
        if any(all(is_idle(outputs[name]) for _, outputs in drawn) for name in graph.outputs):
            drawn += filter(None, [generator.draw_edge_case(VARIANTS, TEXT_LIKE_IMAGE, run)])
    return [feeds for feeds, _ in drawn]


@contextlib.contextmanager
def _needing_to_run(graph: Graph) -> Iterator[None]:
    """Explain a model's failure to load or to run."""
    try:
        yield
    except (LoadError, RunError) as error:
        raise SeamError(
            f"this needs real values from {graph.model.name}, which will not run: {error.cause}",
            "Give any custom ops with --custom-ops, and check any inputs that you gave.",
        ) from error
