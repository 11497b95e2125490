"""The user's own samples, read one at a time and checked against the model."""

from __future__ import annotations

import json
import mmap
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from partitioner.common.errors import SeamError, did_you_mean, quoted
from partitioner.common.notation import format_shape, natural_key
from partitioner.inputs import arrays
from partitioner.model.tensors import TensorSpec, Value, Values, is_float, numpy_dtype
from partitioner.options.shared import Inputs

_Loader = tuple[str, Callable[[], Mapping[str, Any]]]

_JSON_TOKEN = re.compile(rb'"[^"\\]*(?:\\.[^"\\]*)*"|[{}]')
_FORMS = "Give an .npz, .npy or Polygraphy .json file, a folder of those, or test_data_set_* folders."


class GivenSamples:
    """`count` is None when the samples come from an iterator, which is read only once."""

    def __init__(
        self, inputs: Inputs, required: Mapping[str, TensorSpec], optional: Mapping[str, TensorSpec]
    ) -> None:
        self._required, self._specs = required, {**required, **optional}
        items = [inputs] if isinstance(inputs, str | os.PathLike | Mapping) else inputs
        if not isinstance(items, Iterable):
            raise SeamError(
                f"inputs is a {type(inputs).__name__}", "Give a path, or dicts of arrays by input name."
            )
        loaders = (loader for number, item in enumerate(items) for loader in self._loaders(item, number))
        self._pending: Iterable[_Loader] = list(loaders) if isinstance(items, Sized) else loaders
        self.count = len(self._pending) if isinstance(self._pending, list) else None

    def __iter__(self) -> Iterator[Values]:
        empty = True
        for where, load in self._pending:
            empty = False
            yield self._checked(load(), where)
        if empty:
            raise SeamError("the inputs hold no sample", _FORMS)

    def _loaders(self, item: object, number: int) -> list[_Loader]:
        if isinstance(item, Mapping):
            return [(f"sample {number}", lambda: item)]
        if not isinstance(item, str | os.PathLike):
            raise SeamError(
                f"sample {number} is a {type(item).__name__}", "Give a dict of arrays by input name."
            )
        path = Path(item)
        if not path.exists():
            raise SeamError(f"the inputs {path} do not exist", _FORMS)
        loaders = self._in_folder(path) if path.is_dir() else self._in_file(path)
        if not loaders:
            raise SeamError(f"{path} holds no sample", _FORMS)
        return loaders

    def _in_file(self, path: Path) -> list[_Loader]:
        suffix = path.suffix.lower()
        if suffix == ".npz":
            return [(str(path), partial(arrays.read_npz, path))]
        if suffix == ".npy":
            return [(str(path), partial(self._read_only_input, path))]
        if suffix == ".json":
            spans = enumerate(_json_objects(path))
            return [(f"{path}, sample {n}", partial(_read_json_object, path, *span)) for n, span in spans]
        return []

    def _in_folder(self, folder: Path) -> list[_Loader]:
        entries = sorted(
            (p for p in folder.iterdir() if not p.name.startswith(".")), key=lambda p: natural_key(p.name)
        )
        if protobufs := [path for path in entries if re.fullmatch(r"input_\d+\.pb", path.name)]:
            return [(str(folder), partial(self._read_test_data, protobufs))]
        named = [path for path in entries if path.suffix == ".npy"]
        if any(path.stem in self._specs for path in named):
            return [(str(folder), lambda: {path.stem: arrays.read_npy(path) for path in named})]
        subfolders = [path for path in entries if path.is_dir() and not path.is_symlink()]
        nested = [loader for path in subfolders for loader in self._in_folder(path)]
        # Beside other samples, a .json file is a model's own, such as data.json or config.json.
        files = [path for path in entries if path.is_file()]
        others = [
            loader for path in files if path.suffix != ".json" for loader in self._in_file(path)
        ] + nested
        return others or [loader for path in files for loader in self._in_file(path)]

    def _read_only_input(self, path: Path) -> Values:
        if len(self._required) != 1:
            raise SeamError(
                f"{path} holds one array, but the model needs {quoted(self._required)}",
                "Use an .npz file, or a folder with a NAME.npy for each input.",
            )
        return {next(iter(self._required)): arrays.read_npy(path)}

    def _read_test_data(self, paths: list[Path]) -> Values:
        if not len(self._required) <= len(paths) <= len(self._specs):
            raise SeamError(
                f"{paths[0].parent} has {len(paths)} input files, "
                f"but the model needs {quoted(self._required)}",
                "Give one input_N.pb for each input, in order.",
            )
        names = [arrays.name_in_pb(path) for path in paths]
        if len(set(names) & self._specs.keys()) < len(names):
            names = list(self._specs)
        return {
            name: arrays.read_pb(path, self._specs[name]) for name, path in zip(names, paths, strict=False)
        }

    def _checked(self, sample: Mapping[str, Any], where: str) -> Values:
        unknown = [name for name in sample if name not in self._specs]
        missing = [n for n, spec in self._required.items() if n not in sample and spec.kind != "optional"]
        if unknown or missing:
            cause = f"has no input named {unknown[0]!r}" if unknown else f"also needs {quoted(missing)}"
            raise SeamError(
                f"{where}: the model {cause}",
                f"{did_you_mean(str(unknown[0]), self._specs) if unknown else ''}"
                f"Expected {quoted(self._required, 20)}; given {quoted(sample, 20)}.",
            )
        values = {
            name: conform(value, self._specs[name], f"{where}: input {name!r}")
            for name, value in sample.items()
        }
        return dict.fromkeys(self._required) | values


def conform(value: Any, spec: TensorSpec, what: str) -> Value:
    """Check a value against its type. Python numbers and lists are converted; arrays never are."""
    if spec.kind == "map" or not spec.is_typed or (value is None and spec.kind == "optional"):
        return value
    if spec.inner is not None:
        if spec.kind == "optional":
            return conform(value, spec.inner, what)
        return [conform(item, spec.inner, what) for item in value]
    dtype = numpy_dtype(spec.dtype)
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise SeamError(f"{what} is not an array: {error}", f"Give {spec}.") from error
    array = arrays.restored(array, spec.dtype)
    if isinstance(value, list | tuple | int | float) and array.dtype.kind in "biuf" and dtype.kind != "O":
        converted = array.astype(dtype)
        array = converted if is_float(spec.dtype) or np.array_equal(converted, array) else array
    if array.dtype != dtype or not spec.accepts(array.shape):
        remedy = (
            f"Convert it with .astype({dtype.name!r})." if array.dtype != dtype else "Give it that shape."
        )
        raise SeamError(
            f"{what}: expected {spec}, given {array.dtype.name}{format_shape(array.shape)}", remedy
        )
    return array


def _json_objects(path: Path) -> list[tuple[int, int]]:
    """Find the outermost objects without parsing them, as the file may hold more than fits in memory."""
    spans, depth, start = [], 0, 0
    with (
        arrays.reading(path),
        path.open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data,
    ):
        for position in [token.start() for token in _JSON_TOKEN.finditer(data)]:
            if data[position] == ord("{"):
                start, depth = start if depth else position, depth + 1
            elif data[position] == ord("}"):
                depth -= 1
                spans += [] if depth else [(start, position + 1)]
        if depth:
            raise ValueError("its braces do not match, so it may be truncated")
    return spans


def _read_json_object(path: Path, start: int, end: int) -> Values:
    with arrays.reading(path), path.open("rb") as file:
        arrays.check_size(end - start)
        file.seek(start)
        return {
            name: arrays.from_polygraphy(item) for name, item in json.loads(file.read(end - start)).items()
        }
