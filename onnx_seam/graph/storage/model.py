"""A model whose large tensors stay on disk, and the reading of their bytes."""

from __future__ import annotations

import contextlib
import mmap
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from onnx import ModelProto, TensorProto, numpy_helper

from onnx_seam.graph.protos import all_tensors, copied
from onnx_seam.graph.storage.scratch import Scratch
from onnx_seam.graph.storage.wire import Extent
from onnx_seam.graph.tensors import Array, array_dtype, needs_ml_dtypes, numpy_dtype, stored_bytes
from onnx_seam.util.errors import SeamError
from onnx_seam.util.paths import from_utf8, to_utf8

# Shape inference and runtimes need the values of small tensors, such as a Reshape's target.
INLINE_BYTES = 1024
_INLINE_INDEX_BYTES = 64 * 1024
LOCATION_KEY = b"\x0a\x08location"  # as it is serialised in a tensor's external data
CHUNK = 1 << 18
_MAP_BYTES = 1 << 23  # how much of a file is mapped at a time


class StoredWeight(NamedTuple):
    """A weight that is in no model yet. With an extent, its data is there and not in the tensor."""

    tensor: TensorProto
    extent: Extent | None = None


@dataclass(frozen=True)
class Model:
    """A model's graph in memory, with the files that hold its weights.

    `proto` holds every large tensor as external data, even those embedded in the file. Their locations are
    relative to `root`, and have been checked against the files.
    """

    proto: ModelProto
    name: str
    path: Path
    root: Path
    data_files: dict[str, Path]  # the file's own external data, by the location that it gave
    scratch: tuple[Scratch, ...] = ()  # temporary folders that must live as long as the model
    side_files: dict[str, Path] = field(default_factory=dict)  # its compiled contexts, likewise by name

    @property
    def named_files(self) -> dict[str, Path]:
        """The files that the .onnx file refers to, by the names that it gives them."""
        return self.data_files | self.side_files

    @property
    def files(self) -> list[Path]:
        return [self.path, *self.named_files.values()]

    def with_proto(self, proto: ModelProto, name: str | None = None) -> Model:
        return replace(self, proto=proto, name=name or self.name)

    def is_stored_in(self, file: Path) -> bool:
        """Tell whether this is one of the model's files, under any path."""
        return file.exists() and any(map(file.samefile, self.files))

    def extent(self, tensor: TensorProto) -> Extent:
        """Return where the bytes of an on-disk tensor lie."""
        location, offset, length = (entry.value for entry in tensor.external_data)
        return Extent(_path_of(self.root, location), int(offset), int(length))

    def chunks(self, tensor: TensorProto) -> Iterator[bytes]:
        """Yield a numeric tensor's bytes as `raw_data` would hold them."""
        return read_chunks(self.extent(tensor)) if is_on_disk(tensor) else in_chunks(as_raw_data(tensor))

    def array(self, tensor: TensorProto) -> Array:
        """Return a tensor's values, mapped from their file where NumPy can do that."""
        if is_on_disk(tensor) and not needs_ml_dtypes(tensor.data_type):
            path, offset, _ = self.extent(tensor)
            return np.asarray(np.memmap(path, numpy_dtype(tensor.data_type), "r", offset, tuple(tensor.dims)))
        whole = copied(tensor)
        self.inline(whole)
        return numpy_helper.to_array(whole)

    def inline(self, tensor: TensorProto) -> None:
        """Read a tensor's data into the tensor, if it is on disk."""
        if is_on_disk(tensor):
            set_inline(tensor, self.extent(tensor))

    def with_weights(self, weights: Iterable[tuple[str, Array]]) -> Model:
        """Add initializers. Each large one goes to disk before the next is asked for."""
        scratch = Scratch()
        return self.with_stored((store(name, array, scratch) for name, array in weights), scratch)

    def with_stored(self, weights: Iterable[StoredWeight], scratch: Scratch) -> Model:
        """Add initializers whose data lies in the model's own files, or in `scratch`."""
        proto = copied(self.proto)
        stored = [(tensor, self.extent(tensor)) for tensor, _ in all_tensors(proto) if is_on_disk(tensor)]
        for tensor, place in weights:
            proto.graph.initializer.append(tensor)
            if place is not None:
                stored.append((proto.graph.initializer[-1], place))
        root, places = scratch.common_root({extent.path for _, extent in stored} or [self.path.resolve()])
        for tensor, extent in stored:
            set_location(tensor, to_utf8(places[extent.path]), extent.offset, extent.length)
        return replace(self, proto=proto, root=root, scratch=(*self.scratch, scratch))


@lru_cache
def _path_of(root: Path, location: str) -> Path:
    """Join a location to its root. It is cached, as thousands of weights share a file."""
    return root / from_utf8(location)


def store(name: str, array: Array, scratch: Scratch) -> StoredWeight:
    """Make a weight of an array. A large one goes to disk, with no copy if it is contiguous."""
    tensor = TensorProto(name=name, data_type=array_dtype(array), dims=array.shape)
    if not belongs_on_disk(tensor):
        return StoredWeight(numpy_helper.from_array(array, name))
    if needs_ml_dtypes(tensor.data_type):  # which onnx may pack
        return StoredWeight(tensor, scratch.append("added.data", numpy_helper.from_array(array).raw_data))
    return StoredWeight(tensor, scratch.append("added.data", np.ravel(array).view(np.uint8).data))


def belongs_on_disk(tensor: TensorProto) -> bool:
    """Tell whether a tensor is too large to be kept in the proto."""
    is_index = tensor.data_type in (TensorProto.INT64, TensorProto.INT32) and len(tensor.dims) <= 1
    min_bytes = _INLINE_INDEX_BYTES if is_index else INLINE_BYTES
    return tensor.data_type != TensorProto.STRING and stored_bytes(tensor) >= min_bytes


def is_on_disk(tensor: TensorProto) -> bool:
    return bool(tensor.data_location == TensorProto.EXTERNAL)


def may_refer_to_files(proto: ModelProto) -> bool:
    """Return False if a model surely has no external data. It is quicker than a walk over the nodes."""
    return LOCATION_KEY in proto.SerializeToString()


def set_location(tensor: TensorProto, location: str, offset: int, length: int) -> None:
    """Make a tensor refer to external data."""
    tensor.data_location = TensorProto.EXTERNAL
    del tensor.external_data[:]
    for key, value in (("location", location), ("offset", offset), ("length", length)):
        tensor.external_data.add(key=key, value=str(value))


def set_inline(tensor: TensorProto, extent: Extent) -> None:
    """Read these bytes into a tensor, and drop its reference to external data."""
    tensor.raw_data = b"".join(read_chunks(extent))
    tensor.ClearField("external_data")
    tensor.ClearField("data_location")


def as_raw_data(tensor: TensorProto) -> bytes:
    """Return the values that a tensor holds, in whichever field, as `raw_data` would hold them."""
    return bytes(tensor.raw_data or numpy_helper.from_array(numpy_helper.to_array(tensor)).raw_data)


def in_chunks(data: bytes) -> Iterator[bytes]:
    return (data[at : at + CHUNK] for at in range(0, len(data), CHUNK))


def read_chunks(extent: Extent) -> Iterator[bytes]:
    with _opened(extent) as file:
        file.seek(extent.offset)
        for done in range(0, extent.length, CHUNK):
            yield file.read(min(CHUNK, extent.length - done))


def view_chunks(extent: Extent) -> Iterator[bytes | memoryview]:
    """Yield large views of a file, each valid until the next, without copying them into memory.

    A thread that hashes or writes these seldom has to wait for the interpreter.
    """
    if extent.length <= CHUNK:
        yield from read_chunks(extent)
        return
    with _opened(extent) as file:
        for start in range(extent.offset, extent.offset + extent.length, _MAP_BYTES):
            lead = start % mmap.ALLOCATIONGRANULARITY
            length = lead + min(_MAP_BYTES, extent.offset + extent.length - start)
            try:
                mapped = mmap.mmap(file.fileno(), length, access=mmap.ACCESS_READ, offset=start - lead)
            except OSError:  # a file system that cannot map
                yield from read_chunks(Extent(extent.path, start, length - lead))
                continue
            with mapped, memoryview(mapped) as whole, whole[lead:] as view:
                yield view


@contextlib.contextmanager
def _opened(extent: Extent) -> Iterator[BinaryIO]:
    """Open an extent's file, and check that it still holds the extent."""
    with extent.path.open("rb") as file:
        if os.fstat(file.fileno()).st_size < extent.offset + extent.length:
            raise SeamError(f"{extent.path} shrank while it was being read", "Run again once it is whole.")
        yield file
