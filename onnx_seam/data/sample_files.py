"""Read samples from one file, in the format that its suffix names.

To read another format, add it to `FORMATS`, at the end, and name it in `FORMATS_REMEDY`.
"""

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

from onnx_seam.data import arrays
from onnx_seam.data.adapter import Adjustment, InputAdapter, LazySample
from onnx_seam.data.images import image_layout, read_image
from onnx_seam.graph.tensors import Array, TensorSpec, Value, Values, raw_bytes
from onnx_seam.util.errors import SeamError
from onnx_seam.util.messages import quoted

_USE_NPY = "save an .npy file, which states its dtype and shape"
_STRING = r'"[^"\\]*(?:\\.[^"\\]*)*"'
_TOKEN = re.compile(f"{_STRING}|[{{}}]".encode())
_FIRST_KEY = re.compile(rf"[\s\[]*\{{\s*({_STRING})")
_BETWEEN_OBJECTS = re.compile(rb"(\xef\xbb\xbf)?[\s,\[\]]*")
_HEAD_BYTES = 4096
FORMATS_REMEDY = (
    "Give an .npz, .npy, .pb, raw .bin or Polygraphy .json file, a JPEG, PNG or BMP image, "
    "a folder of those, or test_data_set_* folders."
)


def _always(_path: Path, _adapter: InputAdapter) -> bool:
    return True


class ValueFormat(NamedTuple):
    """A file format that holds one input's value. `read` takes the path and that input's name.

    Where a suffix has other uses too, `is_sample` tells a sample from those.
    """

    read: Callable[[Path, str, InputAdapter], Value]
    is_sample: Callable[[Path, InputAdapter], bool] = _always


class SampleFormat(NamedTuple):
    """A file format that holds values by name, for one sample or more."""

    samples: Callable[[Path, InputAdapter], list[LazySample]]
    is_sample: Callable[[Path, InputAdapter], bool] = _always


def format_of(path: Path) -> ValueFormat | SampleFormat | None:
    return FORMATS.get(path.suffix.lower())


def samples_in_file(path: Path, adapter: InputAdapter) -> list[LazySample]:
    """Return the samples in one file, or none if its suffix is unknown."""
    file_format = format_of(path)
    if file_format is None:
        return []
    if isinstance(file_format, SampleFormat):
        return file_format.samples(path, adapter)
    wanted = [name for name in adapter.required if name not in adapter.fill_values] or list(adapter.required)
    if len(wanted) != 1:
        raise SeamError(
            f"{path} holds one array, but the model needs {quoted(wanted)}",
            "Use an .npz file, or a folder with a file for each input, such as NAME.npy. "
            "With verify, you can also give the other inputs as --value NAME=V.",
        )
    return [sample_from_files({wanted[0]: path}, adapter)]


def sample_from_files(files: Mapping[str, Path], adapter: InputAdapter) -> LazySample:
    """Make one sample of a file for each input."""

    def load() -> Values:
        formats = ((name, path, format_of(path)) for name, path in files.items())
        return {
            name: file_format.read(path, name, adapter)
            for name, path, file_format in formats
            if isinstance(file_format, ValueFormat)
        }

    first, *others = files.values()
    return LazySample(" with ".join([str(first), *(path.name for path in others[:2])]), load)


def _read_pb(path: Path, name: str, adapter: InputAdapter) -> Value:
    adapter.note(Adjustment.PROTOBUF, repr(name))
    return arrays.read_pb(path, adapter.specs[name])


def _looks_like_pb(path: Path, adapter: InputAdapter) -> bool:
    """Tell a sample from other protobuf files. Only a tensor can be told by its content."""
    return arrays.is_tensor_pb(path) or any(spec.inner for spec in adapter.required.values())


def _takes_images(_: Path, adapter: InputAdapter) -> bool:
    """Tell whether the model's one input is an image. If not, an image file beside samples is skipped."""
    name = adapter.only_input
    return name is not None and image_layout(adapter.graph, name, adapter.likely[name]) is not None


def _read_image(path: Path, name: str, adapter: InputAdapter) -> Array:
    """Read an image as the value of this input, and note how it was converted."""
    spec, normalization = adapter.likely[name], adapter.normalization
    layout = image_layout(adapter.graph, name, spec)
    if layout is None:
        raise SeamError(
            f"{path} is an image, but the input {name!r} is {spec}, which is not the shape of one",
            "If it is, give its sizes with --shape. Otherwise save the model's input as an .npy file.",
        )
    value = read_image(
        path, layout, normalization, spec.dtype, partial(adapter.note, Adjustment.IMAGE_CHANGES)
    )
    colors = normalization.color_order(layout.channels)
    adapter.note(
        Adjustment.IMAGES, f"{name!r} as {colors}, {layout.axes}, {normalization.formula(spec.dtype)}"
    )
    return value


def _looks_like_raw(path: Path, adapter: InputAdapter) -> bool:
    """Tell whether the file's length fits some input."""
    size = path.stat().st_size
    specs = (adapter.likely[name] for name in adapter.required)
    return any(_can_be_raw(spec) and _raw_shape(spec, size) is not None for spec in specs)


def _read_raw(path: Path, name: str, adapter: InputAdapter) -> Array:
    """Read bare little-endian values, in the input's dtype and shape."""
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
        shape = _raw_shape(spec, len(data))
        # A file of twice the length may hold two samples or a wider dtype, so it is not read as a stack.
        if shape is None:
            least = raw_bytes(spec.dtype, _static_elements(spec))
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
    """Tell whether a file's length is enough to give the shape: at most one size may be dynamic."""
    if spec.shape is None or spec.dtype in (TensorProto.UNDEFINED, TensorProto.STRING):
        return False
    return sum(not isinstance(size, int) for size in spec.shape) <= 1


def _static_elements(spec: TensorSpec) -> int:
    """Return the product of the static sizes."""
    return math.prod(size for size in spec.shape or () if isinstance(size, int))


def _raw_shape(spec: TensorSpec, length: int) -> list[int] | None:
    """Return the shape in which the input takes exactly `length` bytes, if there is one."""
    bits_per_row = raw_bytes(spec.dtype, 8 * _static_elements(spec))
    dynamic_size = max(1, 8 * length // max(1, bits_per_row))
    shape = [size if isinstance(size, int) else dynamic_size for size in spec.shape or ()]
    return shape if raw_bytes(spec.dtype, math.prod(shape)) == length else None


def _looks_like_polygraphy(path: Path, adapter: InputAdapter) -> bool:
    """Tell samples from a config.json and the like, by whether the first key is an input."""
    head = _head(path)
    key = _FIRST_KEY.match(head.decode(json.detect_encoding(head), "replace"))
    try:
        return key is not None and json.loads(key[1]) in adapter.specs
    except ValueError:
        return False


def _polygraphy_samples(path: Path, _: InputAdapter) -> list[LazySample]:
    """Return a sample for each object. The file may be gigabytes long, so only one is parsed at a time."""
    encoding = json.detect_encoding(_head(path))
    if not encoding.startswith("utf-8"):
        raise SeamError(
            f"{path} is in {encoding.upper()}, and samples in JSON are read only from UTF-8",
            "Save it as UTF-8.",
        )
    return [
        LazySample(f"{path}, sample {number}", partial(_read_object, path, *span))
        for number, span in enumerate(_object_spans(path))
    ]


def _head(path: Path) -> bytes:
    with arrays.reading(path), path.open("rb") as file:
        return file.read(_HEAD_BYTES)


def _read_object(path: Path, start: int, end: int) -> Values:
    """Parse the JSON object between two byte offsets as one sample."""
    with arrays.reading(path), path.open("rb") as file:
        arrays.check_size(end - start)
        file.seek(start)
        items = json.loads(file.read(end - start))
        return {name: arrays.from_polygraphy(item) for name, item in items.items()}


def _object_spans(path: Path) -> list[tuple[int, int]]:
    """Return the byte offsets of a JSON file's outermost objects, and check that it holds nothing else."""
    with arrays.reading(path), path.open("rb") as file:
        if not path.stat().st_size:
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


def _outermost_objects(data: mmap.mmap) -> Iterator[tuple[int, int]]:
    """Yield where each outermost JSON object starts and ends, by matching braces outside strings."""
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


FORMATS: dict[str, ValueFormat | SampleFormat] = {
    ".npz": SampleFormat(lambda path, _: [LazySample(str(path), partial(arrays.read_npz, path))]),
    ".json": SampleFormat(_polygraphy_samples, _looks_like_polygraphy),
    ".npy": ValueFormat(lambda path, *_: arrays.read_npy(path)),
    ".pb": ValueFormat(_read_pb, _looks_like_pb),
    ".bin": ValueFormat(_read_raw, _looks_like_raw),
    ".raw": ValueFormat(_read_raw, _looks_like_raw),
    **dict.fromkeys((".jpg", ".jpeg", ".png", ".bmp"), ValueFormat(_read_image, _takes_images)),
}
