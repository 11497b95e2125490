"""Write models by copying their weights' byte ranges, storing a shared weight once."""

from __future__ import annotations

import hashlib
import io
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from onnx import TensorProto

from onnx_seam.graph.protos import all_tensors, copied
from onnx_seam.graph.storage.contexts import SideFileNamer
from onnx_seam.graph.storage.model import (
    LOCATION_KEY,
    Model,
    is_on_disk,
    read_chunks,
    set_location,
    view_chunks,
)
from onnx_seam.graph.storage.scratch import ALIGNMENT, Scratch
from onnx_seam.graph.storage.wire import (
    RAW_DATA,
    Extent,
    Field,
    Segment,
    Span,
    WireReader,
    field_header,
    rewrite_tensors,
    total_length,
)
from onnx_seam.util.paths import to_utf8

PROTOBUF_LIMIT = 2**31 - 2**20
_FINGERPRINT_BYTES = 256
_MAX_REFERENCE_GROWTH = 16  # what a tensor's offset can add to a model when it moves within a file


@dataclass(frozen=True)
class Layout:
    """The files that will hold a model, the .onnx file first. Their size is known before writing."""

    files: Mapping[str, Sequence[bytes | Extent]]

    @property
    def sizes(self) -> dict[str, int]:
        return {name: total_length(segments) for name, segments in self.files.items()}

    @property
    def size(self) -> int:
        return sum(self.sizes.values())

    def chunks(self, name: str) -> Iterator[bytes | memoryview]:
        for segment in self.files[name]:
            yield from [segment] if isinstance(segment, bytes) else view_chunks(segment)

    def writing(self, folder: Path, name: str) -> Iterator[bytes | memoryview]:
        """Write one file, and yield each chunk while it is at hand."""
        with (folder / name).open("wb") as file:
            for chunk in self.chunks(name):
                file.write(chunk)
                yield chunk

    def write(self, folder: Path) -> list[str]:
        """Write the files, and return their names."""
        for name in self.files:
            deque(self.writing(folder, name), maxlen=0)
        return list(self.files)


def lay_out(model: Model, name: str, *, external: bool) -> Layout:
    """Plan one file, or a data file beside it when asked or when protobuf's limit forces it."""
    model, side_files = SideFileNamer(name).renamed(model, name)
    return Layout(_own_files(model, name, external) | {file: [extent] for file, extent in side_files.items()})


def lay_out_copies(files: Iterable[Path]) -> Layout:
    """Plan copies of files, under their own names."""
    return Layout({path.name: [Extent(path, 0, path.stat().st_size)] for path in files})


def lay_out_shared(models: Mapping[str, Model]) -> list[Layout]:
    """Plan the files of several models, so that a weight which they share is stored once.

    Each set of readers gets a data file, so that no model's files hold anything that it does not need.
    """
    deduplicate = _Deduplicator()
    readers: dict[Extent, dict[str, None]] = {}
    for name, model in models.items():
        for extent in _extents(model):
            readers.setdefault(deduplicate(extent), {})[name] = None
    groups = dict.fromkeys(tuple(names) for names in readers.values() if len(names) > 1)
    files = {group: DataFile(f"shared_{number}.data") for number, group in enumerate(groups)}
    files |= {(name,): DataFile(data_name(name)) for name in models}

    def destination(extent: Extent) -> tuple[DataFile, Extent]:
        return files[tuple(readers[deduplicate(extent)])], deduplicate(extent)

    layouts, side_files = [], SideFileNamer("shared", deduplicate)
    for name, model in models.items():
        renamed, binaries = side_files.renamed(model, name)
        own = _with_data_files(renamed, name, destination)
        layouts.append(Layout(own | {file: [extent] for file, extent in binaries.items()}))
    return layouts


def max_bytes_when_shared(model: Model, name: str) -> int:
    """Bound the bytes of a model and the files that it reads, whichever models it comes to share with."""
    references = sum(1 for _ in _extents(model))
    slack = ALIGNMENT + references * _MAX_REFERENCE_GROWTH if references else 0
    return lay_out(model, name, external=True).size + slack


def pool_weights(models: Sequence[Model]) -> list[Model]:
    """Give the models one root and one set of side files, so that equal bytes have equal references."""
    deduplicate, scratch = _Deduplicator(), Scratch()
    files = {deduplicate(extent).path for model in models for extent in _extents(model)}
    root, places = scratch.common_root(files or [models[0].path.resolve()])
    side_files = SideFileNamer("pooled", deduplicate)
    renamed = [side_files.renamed(model)[0] for model in models]
    common = replace(
        models[0],
        root=root,
        scratch=(scratch, *(each for model in models for each in model.scratch)),
        side_files={name: path for model in renamed for name, path in model.side_files.items()},
    )

    def rebased(model: Model) -> Model:
        proto = copied(model.proto)
        for tensor, _ in all_tensors(proto):
            if is_on_disk(tensor):
                path, offset, length = deduplicate(model.extent(tensor))
                set_location(tensor, to_utf8(places[path]), offset, length)
        return common.with_proto(proto, model.name)

    return list(map(rebased, renamed))


def data_name(model_file: str) -> str:
    """Return the name of the data file that lies beside a model's file."""
    return f"{model_file}.data"


def _own_files(model: Model, name: str, external: bool) -> dict[str, list[bytes | Extent]]:
    """Plan a model's .onnx file and any data file, but not its context binaries."""
    if not external:
        segments = _embedded_segments(model)
        if total_length(segments) <= PROTOBUF_LIMIT:
            return {name: segments}
    data = DataFile(data_name(name))
    return _with_data_files(model, name, lambda extent: (data, extent))


class DataFile:
    """A file of weights, which grows as they are placed in it."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.segments: list[bytes | Extent] = []
        self._offsets: dict[Extent, int] = {}
        self._end = 0

    def place(self, extent: Extent) -> int:
        """Return the aligned offset of a weight in this file, adding the weight if it is new."""
        if extent not in self._offsets:
            padding = -self._end % ALIGNMENT
            self._offsets[extent] = self._end + padding
            self.segments += [bytes(padding), extent]
            self._end += padding + extent.length
        return self._offsets[extent]


def _with_data_files(
    model: Model, name: str, destination: Callable[[Extent], tuple[DataFile, Extent]]
) -> dict[str, list[bytes | Extent]]:
    """Plan a model with external data. `destination` gives each weight's file, and the bytes to put there."""
    proto, files = copied(model.proto), {}
    for tensor, _ in all_tensors(proto):
        if is_on_disk(tensor):
            data, extent = destination(model.extent(tensor))
            set_location(tensor, data.name, data.place(extent), extent.length)
            files[data.name] = data.segments
    return {name: [proto.SerializeToString(deterministic=True)], **files}


def _embedded_segments(model: Model) -> list[bytes | Extent]:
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
        fields = WireReader(io.BytesIO(rest)).fields(0, len(rest))
        at = next((other.start for other in fields if other.number > RAW_DATA), len(rest))
        return [rest[:at] + field_header(RAW_DATA, extent.length), extent, rest[at:]]

    segments = rewrite_tensors(
        WireReader(io.BytesIO(skeleton)),
        len(skeleton),
        embed,
        worth_entering=lambda field: skeleton.find(LOCATION_KEY, field.payload, field.end) >= 0,
    )
    return [skeleton[p.offset : p.offset + p.length] if isinstance(p, Span) else p for p in segments]


class _Deduplicator:
    """Called with a range of bytes, returns the first equal one that it has seen."""

    def __init__(self) -> None:
        self._found: dict[Extent, Extent] = {}
        self._by_fingerprint: dict[tuple[int, bytes], Extent] = {}
        self._by_digest: dict[bytes, Extent] = {}
        self._digested: set[Extent] = set()

    def __call__(self, extent: Extent) -> Extent:
        if extent not in self._found:
            # Few unequal weights share a fingerprint, so most are never read whole.
            similar = self._by_fingerprint.setdefault(_fingerprint(extent), extent)
            if similar != extent and similar not in self._digested:
                self._first_with_digest_of(similar)
            self._found[extent] = extent if similar == extent else self._first_with_digest_of(extent)
        return self._found[extent]

    def _first_with_digest_of(self, extent: Extent) -> Extent:
        """Hash a range whole, and return the first range that had the same hash."""
        digest = hashlib.sha256()
        for chunk in view_chunks(extent):
            digest.update(chunk)
        self._digested.add(extent)
        return self._by_digest.setdefault(digest.digest(), extent)


def _fingerprint(extent: Extent) -> tuple[int, bytes]:
    """Return a cheap key that equal ranges share: the length, and a few bytes from the middle."""
    length = min(extent.length, _FINGERPRINT_BYTES)
    middle = Extent(extent.path, extent.offset + (extent.length - length) // 2, length)
    return extent.length, b"".join(read_chunks(middle))


def _extents(model: Model) -> Iterator[Extent]:
    """Yield where each of a model's on-disk tensors lies."""
    return (model.extent(tensor) for tensor, _ in all_tensors(model.proto) if is_on_disk(tensor))
