"""A model whose large tensors stay on disk."""

from __future__ import annotations

import contextlib
import mmap
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO

from onnx import ModelProto, TensorProto, numpy_helper

from partitioner.common.errors import SeamError
from partitioner.common.paths import from_utf8
from partitioner.model.protos import copied
from partitioner.model.storage.wire import Extent
from partitioner.model.tensors import Array

CHUNK = 1 << 18
_VIEW = 1 << 23


@dataclass(frozen=True)
class Model:
    """`proto` holds every large tensor as external data, even those embedded in the file.

    Their locations are relative to `root`, and have been checked against the files.
    """

    proto: ModelProto
    name: str
    path: Path
    root: Path
    data_files: dict[str, Path]  # the file's own external data, by the location that it gave
    scratch: object = None  # a temporary folder that must live as long as the model

    @property
    def files(self) -> list[Path]:
        return [self.path, *self.data_files.values()]

    def with_proto(self, proto: ModelProto, name: str | None = None) -> Model:
        return replace(self, proto=proto, name=name or self.name)

    def is_stored_in(self, file: Path) -> bool:
        return file.exists() and any(map(file.samefile, self.files))

    def extent(self, tensor: TensorProto) -> Extent:
        location, offset, length = (entry.value for entry in tensor.external_data)
        return Extent(self.root / from_utf8(location), int(offset), int(length))

    def chunks(self, tensor: TensorProto) -> Iterator[bytes]:
        """Yield a numeric tensor's bytes as `raw_data` would hold them."""
        if is_on_disk(tensor):
            yield from read_chunks(self.extent(tensor))
            return
        data = tensor.raw_data or numpy_helper.from_array(numpy_helper.to_array(tensor)).raw_data
        yield from (data[at : at + CHUNK] for at in range(0, len(data), CHUNK))

    def inline(self, tensor: TensorProto) -> None:
        if is_on_disk(tensor):
            set_inline(tensor, self.extent(tensor))

    def array(self, tensor: TensorProto) -> Array:
        loaded = copied(tensor)
        self.inline(loaded)
        return numpy_helper.to_array(loaded)


def is_on_disk(tensor: TensorProto) -> bool:
    return bool(tensor.data_location == TensorProto.EXTERNAL)


def set_location(tensor: TensorProto, location: str, offset: int, length: int) -> None:
    tensor.data_location = TensorProto.EXTERNAL
    del tensor.external_data[:]
    for key, value in (("location", location), ("offset", offset), ("length", length)):
        tensor.external_data.add(key=key, value=str(value))


def set_inline(tensor: TensorProto, extent: Extent) -> None:
    tensor.raw_data = b"".join(read_chunks(extent))
    tensor.ClearField("external_data")
    tensor.ClearField("data_location")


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
        for start in range(extent.offset, extent.offset + extent.length, _VIEW):
            lead = start % mmap.ALLOCATIONGRANULARITY
            length = lead + min(_VIEW, extent.offset + extent.length - start)
            try:
                mapped = mmap.mmap(file.fileno(), length, access=mmap.ACCESS_READ, offset=start - lead)
            except OSError:  # a file system that cannot map
                yield from read_chunks(Extent(extent.path, start, length - lead))
                continue
            with mapped, memoryview(mapped) as whole, whole[lead:] as view:
                yield view


@contextlib.contextmanager
def _opened(extent: Extent) -> Iterator[BinaryIO]:
    with extent.path.open("rb") as file:
        if os.fstat(file.fileno()).st_size < extent.offset + extent.length:
            raise SeamError(f"{extent.path} shrank while it was being read", "Run again once it is whole.")
        yield file
