"""Iterate over the user's samples, from files, folders or Python."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, Sized
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from onnx_seam.data.adapter import Adjustment, InputAdapter, LazySample, adapt_samples
from onnx_seam.data.sample_files import FORMATS_REMEDY, samples_in_file
from onnx_seam.data.sample_folders import samples_in_folder
from onnx_seam.graph.tensors import Values
from onnx_seam.util.errors import SeamError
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
