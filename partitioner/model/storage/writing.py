"""Write a model by copying its weights' byte ranges, hashing on the way."""

from __future__ import annotations

import hashlib
import io
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass
from pathlib import Path

from onnx import TensorProto

from partitioner.model.protos import all_tensors, copied
from partitioner.model.storage.contexts import SideFiles
from partitioner.model.storage.scratch import ALIGNMENT
from partitioner.model.storage.stored import LOCATION_KEY, Model, is_on_disk, set_location, view_chunks
from partitioner.model.storage.wire import (
    RAW_DATA,
    Extent,
    Field,
    Reader,
    Segment,
    Span,
    field_header,
    rewrite_tensors,
    total_length,
)

PROTOBUF_LIMIT = 2**31 - 2**20


@dataclass(frozen=True)
class Layout:
    """The files that will hold a model, the .onnx file first. Their size is known before writing."""

    files: dict[str, list[bytes | Extent]]

    @property
    def sizes(self) -> dict[str, int]:
        return {name: total_length(segments) for name, segments in self.files.items()}

    @property
    def size(self) -> int:
        return sum(self.sizes.values())

    def _chunks(self, name: str) -> Iterator[bytes | memoryview]:
        for segment in self.files[name]:
            yield from [segment] if isinstance(segment, bytes) else view_chunks(segment)

    def write(self, folder: Path, skipped: Container[str] = ()) -> dict[str, str]:
        """Write the files and return their SHA-256 hashes."""
        hashes = {}
        for name in (name for name in self.files if name not in skipped):
            digest = hashlib.sha256()
            with (folder / name).open("wb") as file:
                for chunk in self._chunks(name):
                    digest.update(chunk)
                    file.write(chunk)
            hashes[name] = digest.hexdigest()
        return hashes


def lay_out(model: Model, name: str, *, external: bool) -> Layout:
    """Plan one file, or a data file beside it when asked or when protobuf's limit forces it."""
    model, side_files = SideFiles(name).renamed(model)
    return Layout(_own_files(model, name, external) | {file: [extent] for file, extent in side_files.items()})


def _own_files(model: Model, name: str, external: bool) -> dict[str, list[bytes | Extent]]:
    if not external:
        segments = embedded(model)
        if total_length(segments) <= PROTOBUF_LIMIT:
            return {name: segments}
    data = DataFile(data_name(name))
    return with_data_files(model, name, lambda extent: (data, extent))


def data_name(model_file: str) -> str:
    return f"{model_file}.data"


class DataFile:
    """A file of weights, which grows as they are placed in it."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.segments: list[bytes | Extent] = []
        self._offsets: dict[Extent, int] = {}
        self._end = 0

    def place(self, extent: Extent) -> int:
        if extent not in self._offsets:
            padding = -self._end % ALIGNMENT
            self._offsets[extent] = self._end + padding
            self.segments += [bytes(padding), extent]
            self._end += padding + extent.length
        return self._offsets[extent]


def with_data_files(
    model: Model, name: str, home: Callable[[Extent], tuple[DataFile, Extent]]
) -> dict[str, list[bytes | Extent]]:
    """`home` gives the file for each weight, and the bytes to put there."""
    proto, files = copied(model.proto), {}
    for tensor, _ in all_tensors(proto):
        if is_on_disk(tensor):
            data, extent = home(model.extent(tensor))
            set_location(tensor, data.name, data.place(extent), extent.length)
            files[data.name] = data.segments
    return {name: [proto.SerializeToString(deterministic=True)], **files}


def embedded(model: Model) -> list[bytes | Extent]:
    """Return the segments of the model as one message, with every weight inside."""
    skeleton = model.proto.SerializeToString(deterministic=True)
    if LOCATION_KEY not in skeleton:
        return [skeleton]

    def embed(field: Field) -> list[Segment] | None:
        tensor = TensorProto.FromString(skeleton[field.payload : field.end])
        if not is_on_disk(tensor):
            return None
        extent = model.extent(tensor)
        tensor.ClearField("external_data")
        tensor.ClearField("data_location")
        rest = tensor.SerializeToString()
        # Fields go in number order, as protobuf writes them, so loading and saving changes no byte.
        fields = Reader(io.BytesIO(rest)).fields(0, len(rest))
        at = next((other.start for other in fields if other.number > RAW_DATA), len(rest))
        return [rest[:at] + field_header(RAW_DATA, extent.length), extent, rest[at:]]

    segments = rewrite_tensors(
        Reader(io.BytesIO(skeleton)),
        len(skeleton),
        embed,
        worth_entering=lambda field: skeleton.find(LOCATION_KEY, field.payload, field.end) >= 0,
    )
    return [skeleton[p.offset : p.offset + p.length] if isinstance(p, Span) else p for p in segments]
