"""JSON with an object for each sample, as Polygraphy saves it. The file may hold more than fits in memory."""

from __future__ import annotations

import json
import mmap
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from partitioner.common.paths import to_utf8
from partitioner.common.textfiles import UTF8, encoding_of
from partitioner.inputs import arrays
from partitioner.inputs.intake import Intake, Loader, Taken
from partitioner.model.storage.scratch import Scratch
from partitioner.model.storage.stored import CHUNK
from partitioner.model.tensors import Values

_STRING = r'"[^"\\]*(?:\\.[^"\\]*)*"'
_TOKEN = re.compile(f"{_STRING}|[{{}}]".encode())
_FIRST_KEY = re.compile(rf"[\s\[]*\{{\s*({_STRING})")
_BETWEEN_OBJECTS = re.compile(rb"(\xef\xbb\xbf)?[\s,\[\]]*")
_HEAD_BYTES = 4096


def looks_right(path: Path, intake: Intake) -> bool:
    """Tell samples from a config.json and the like, by whether the first key is an input."""
    head = _head(path)
    key = _FIRST_KEY.match(head.decode(encoding_of(head), "replace"))
    try:
        return key is not None and json.loads(key[1]) in intake.specs
    except ValueError:
        return False


def loaders(path: Path, intake: Intake) -> list[Loader]:
    file = _Utf8File(path, intake)
    return [
        Loader(f"{path}, sample {number}", partial(file.read_object, *span))
        for number, span in enumerate(file.spans())
    ]


def _head(path: Path) -> bytes:
    with arrays.reading(path), path.open("rb") as file:
        return file.read(_HEAD_BYTES)


class _Utf8File:
    """The file itself, or a temporary copy if it is in UTF-16, as PowerShell saves text."""

    def __init__(self, path: Path, intake: Intake) -> None:
        self._given = self._path = path
        self._scratch = Scratch()
        encoding = encoding_of(_head(path))
        if encoding != UTF8:
            intake.note(Taken.UTF16, repr(to_utf8(path)))
            self._path = self._scratch.write("utf8.json", b"")
            with arrays.reading(path), path.open(encoding=encoding) as file:
                while text := file.read(CHUNK):
                    self._scratch.append(self._path.name, text.encode(), alignment=1)

    def spans(self) -> list[tuple[int, int]]:
        """Find the outermost objects without parsing them."""
        with arrays.reading(self._given), self._path.open("rb") as file:
            if not self._path.stat().st_size:
                return []
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                spans = list(_outermost_objects(data))
                edges = [0, *(edge for span in spans for edge in span), len(data)]
                rest = b"".join(data[a:b] for a, b in zip(edges[::2], edges[1::2], strict=True))
            if spans and not _BETWEEN_OBJECTS.fullmatch(rest):
                raise ValueError("it holds something other than an object for each sample")
            if rest.count(b"[") != rest.count(b"]"):
                raise ValueError("its brackets do not match, so it may be truncated")
        return spans

    def read_object(self, start: int, end: int) -> Values:
        with arrays.reading(self._given), self._path.open("rb") as file:
            arrays.check_size(end - start)
            file.seek(start)
            items = json.loads(file.read(end - start))
            return {name: arrays.from_polygraphy(item) for name, item in items.items()}


def _outermost_objects(data: mmap.mmap) -> Iterator[tuple[int, int]]:
    depth = start = 0
    # Only positions are kept, as a live match would stop the map from closing.
    for position in [token.start() for token in _TOKEN.finditer(data)]:
        if data[position] == ord("{"):
            start, depth = start if depth else position, depth + 1
        elif data[position] == ord("}"):
            depth -= 1
            if not depth:
                yield start, position + 1
    if depth:
        raise ValueError("its braces do not match, so it may be truncated")
