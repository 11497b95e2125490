"""The formats of sample files. To read another, add it to `KINDS` and to `FORMS`."""

from __future__ import annotations

import json
import math
import mmap
import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from onnx import TensorProto, numpy_helper

from onnx_seam.data import arrays, image_files
from onnx_seam.data.adapter import Adjustment, InputAdapter, LazySample
from onnx_seam.graph.storage.model import CHUNK
from onnx_seam.graph.storage.scratch import Scratch
from onnx_seam.graph.tensors import Array, TensorSpec, Value, Values, raw_bytes
from onnx_seam.util.errors import SeamError
from onnx_seam.util.messages import quoted
from onnx_seam.util.paths import to_utf8
from onnx_seam.util.textfiles import UTF8, encoding_of

_USE_NPY = "save an .npy file, which states its dtype and shape"
_STRING = r'"[^"\\]*(?:\\.[^"\\]*)*"'
_TOKEN = re.compile(f"{_STRING}|[{{}}]".encode())
_FIRST_KEY = re.compile(rf"[\s\[]*\{{\s*({_STRING})")
_BETWEEN_OBJECTS = re.compile(rb"(\xef\xbb\xbf)?[\s,\[\]]*")
_HEAD_BYTES = 4096
FORMS = (
    "Give an .npz, .npy, .pb, raw .bin or Polygraphy .json file, a JPEG, PNG or BMP picture, "
    "a folder of those, or test_data_set_* folders."
)


def _looks_raw(path: Path, adapter: InputAdapter) -> bool:
    size = path.stat().st_size
    specs = (adapter.likely[name] for name in adapter.required)
    return any(_can_be_raw(spec) and _shape_for(spec, size) is not None for spec in specs)


def _read_raw(path: Path, name: str, adapter: InputAdapter) -> Array:
    spec = adapter.likely[name]
    if not _can_be_raw(spec):
        raise SeamError(
            f"{path} is raw bytes, whose length does not settle the shape of {name!r}, which is {spec}",
            f"Fix all but one of its sizes with --shape or --dim, or {_USE_NPY}.",
        )
    with arrays.reading(path):
        arrays.check_size(path.stat().st_size)
        data = path.read_bytes()
        if data.startswith(np.lib.format.MAGIC_PREFIX):  # its header would pass for values
            return arrays.read_npy(path)
        shape = _shape_for(spec, len(data))
        # A file of twice the length may hold two samples or a wider dtype, so it is not read as a stack.
        if shape is None:
            least = raw_bytes(spec.dtype, _fixed_count(spec))
            raise SeamError(
                f"{path} has {len(data)} bytes, but {name!r} is {spec}, "
                f"which takes {'' if spec.is_static else 'a multiple of '}{least}",
                f"Save one sample a file, in that dtype and little-endian, or {_USE_NPY}.",
            )
        if spec.dtype == TensorProto.BOOL and data.translate(None, b"\0\1"):
            raise ValueError("it holds bytes other than 0 and 1, which do not fit bool")
        adapter.note(Adjustment.RAW, f"{name!r}, as {spec}")
        return numpy_helper.to_array(TensorProto(data_type=spec.dtype, dims=shape, raw_data=data))


def _can_be_raw(spec: TensorSpec) -> bool:
    if spec.shape is None or spec.dtype in (TensorProto.UNDEFINED, TensorProto.STRING):
        return False
    return sum(not isinstance(size, int) for size in spec.shape) <= 1


def _fixed_count(spec: TensorSpec) -> int:
    return math.prod(size for size in spec.shape or () if isinstance(size, int))


def _shape_for(spec: TensorSpec, length: int) -> list[int] | None:
    bits_a_step = raw_bytes(spec.dtype, 8 * _fixed_count(spec))
    open_size = max(1, 8 * length // max(1, bits_a_step))
    shape = [size if isinstance(size, int) else open_size for size in spec.shape or ()]
    return shape if raw_bytes(spec.dtype, math.prod(shape)) == length else None


def _looks_like_polygraphy(path: Path, adapter: InputAdapter) -> bool:
    """Tell samples from a config.json and the like, by whether the first key is an input."""
    head = _head(path)
    key = _FIRST_KEY.match(head.decode(encoding_of(head), "replace"))
    try:
        return key is not None and json.loads(key[1]) in adapter.specs
    except ValueError:
        return False


def _polygraphy_samples(path: Path, adapter: InputAdapter) -> list[LazySample]:
    file = _Utf8File(path, adapter)
    return [
        LazySample(f"{path}, sample {number}", partial(file.read_object, *span))
        for number, span in enumerate(file.spans())
    ]


def _head(path: Path) -> bytes:
    with arrays.reading(path), path.open("rb") as file:
        return file.read(_HEAD_BYTES)


class _Utf8File:
    """The file itself, or a temporary copy if it is in UTF-16, as PowerShell saves text."""

    def __init__(self, path: Path, adapter: InputAdapter) -> None:
        self._given = self._path = path
        self._scratch = Scratch()
        encoding = encoding_of(_head(path))
        if encoding != UTF8:
            adapter.note(Adjustment.UTF16, repr(to_utf8(path)))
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


def _always(_path: Path, _adapter: InputAdapter) -> bool:
    return True


class OneValue(NamedTuple):
    """A file that holds one input's value. `read` takes the path and that input's name.

    Where a suffix has other uses too, `looks_right` tells a sample from those.
    """

    read: Callable[[Path, str, InputAdapter], Value]
    looks_right: Callable[[Path, InputAdapter], bool] = _always


class WholeSamples(NamedTuple):
    """A file that holds values by name, for one sample or more."""

    loaders: Callable[[Path, InputAdapter], list[LazySample]]
    looks_right: Callable[[Path, InputAdapter], bool] = _always


def _read_pb(path: Path, name: str, adapter: InputAdapter) -> Value:
    adapter.note(Adjustment.PROTOBUF, repr(name))
    return arrays.read_pb(path, adapter.specs[name])


def _looks_like_pb(path: Path, adapter: InputAdapter) -> bool:
    return arrays.is_tensor_pb(path) or any(spec.inner for spec in adapter.required.values())


KINDS: dict[str, OneValue | WholeSamples] = {
    ".npz": WholeSamples(lambda path, _: [LazySample(str(path), partial(arrays.read_npz, path))]),
    ".json": WholeSamples(_polygraphy_samples, _looks_like_polygraphy),
    ".npy": OneValue(lambda path, *_: arrays.read_npy(path)),
    ".pb": OneValue(_read_pb, _looks_like_pb),
    ".bin": OneValue(_read_raw, _looks_raw),
    ".raw": OneValue(_read_raw, _looks_raw),
    **dict.fromkeys((".jpg", ".jpeg", ".png", ".bmp"), OneValue(image_files.read, image_files.looks_right)),
}


def kind_of(path: Path) -> OneValue | WholeSamples | None:
    return KINDS.get(path.suffix.lower())


def loaders_in_file(path: Path, adapter: InputAdapter) -> list[LazySample]:
    kind = kind_of(path)
    if kind is None:
        return []
    if isinstance(kind, WholeSamples):
        return kind.loaders(path, adapter)
    wanted = [name for name in adapter.required if name not in adapter.spare] or list(adapter.required)
    if len(wanted) != 1:
        raise SeamError(
            f"{path} holds one array, but the model needs {quoted(wanted)}",
            "Use an .npz file, or a folder with a file for each input, such as NAME.npy. "
            "With verify, you can also give the other inputs as --value NAME=V.",
        )
    return [loader_of({wanted[0]: path}, adapter)]


def loader_of(files: Mapping[str, Path], adapter: InputAdapter) -> LazySample:
    """Make one sample of a file for each input."""

    def load() -> Values:
        kinds = ((name, path, kind_of(path)) for name, path in files.items())
        return {
            name: kind.read(path, name, adapter) for name, path, kind in kinds if isinstance(kind, OneValue)
        }

    first, *others = files.values()
    return LazySample(" with ".join([str(first), *(path.name for path in others[:2])]), load)
