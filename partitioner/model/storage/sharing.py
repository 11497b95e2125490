"""Store a weight once for all the models that have it."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from partitioner.common.paths import to_utf8
from partitioner.model.protos import all_tensors, copied
from partitioner.model.storage.contexts import SideFiles
from partitioner.model.storage.scratch import ALIGNMENT, Scratch
from partitioner.model.storage.stored import Model, is_on_disk, read_chunks, set_location, view_chunks
from partitioner.model.storage.wire import Extent
from partitioner.model.storage.writing import DataFile, Layout, data_name, lay_out, with_data_files

_GLANCE_BYTES = 256
_LONGER_REFERENCE = 16  # what a tensor's offset can add to a model when it moves within a file


class Originals:
    """Called with a range of bytes, gives the first equal one that it has seen."""

    def __init__(self) -> None:
        self._found: dict[Extent, Extent] = {}
        self._by_glance: dict[tuple[int, bytes], Extent] = {}
        self._by_digest: dict[bytes, Extent] = {}
        self._digested: set[Extent] = set()

    def __call__(self, extent: Extent) -> Extent:
        if extent not in self._found:
            # Few unequal weights are alike at a glance, so most are never read whole.
            alike = self._by_glance.setdefault(_glance(extent), extent)
            if alike != extent and alike not in self._digested:
                self._first_with_digest_of(alike)
            self._found[extent] = extent if alike == extent else self._first_with_digest_of(extent)
        return self._found[extent]

    def _first_with_digest_of(self, extent: Extent) -> Extent:
        digest = hashlib.sha256()
        for chunk in view_chunks(extent):
            digest.update(chunk)
        self._digested.add(extent)
        return self._by_digest.setdefault(digest.digest(), extent)


def _glance(extent: Extent) -> tuple[int, bytes]:
    length = min(extent.length, _GLANCE_BYTES)
    middle = Extent(extent.path, extent.offset + (extent.length - length) // 2, length)
    return extent.length, b"".join(read_chunks(middle))


def lay_out_shared(models: Mapping[str, Model]) -> list[Layout]:
    """Give each set of readers a data file, so that no model's files hold anything that it does not need."""
    original = Originals()
    readers: dict[Extent, dict[str, None]] = {}
    for name, model in models.items():
        for extent in _extents(model):
            readers.setdefault(original(extent), {})[name] = None
    groups = dict.fromkeys(tuple(names) for names in readers.values() if len(names) > 1)
    files = {group: DataFile(f"shared_{number}.data") for number, group in enumerate(groups)}
    files |= {(name,): DataFile(data_name(name)) for name in models}

    def home(extent: Extent) -> tuple[DataFile, Extent]:
        return files[tuple(readers[original(extent)])], original(extent)

    layouts, side_files = [], SideFiles("shared", original)
    for name, model in models.items():
        renamed, binaries = side_files.renamed(model)
        own = with_data_files(renamed, name, home)
        layouts.append(Layout(own | {file: [extent] for file, extent in binaries.items()}))
    return layouts


def pooled(models: Sequence[Model]) -> list[Model]:
    """Give the models one root and one set of side files, so that equal bytes have equal references."""
    original, scratch = Originals(), Scratch()
    files = {original(extent).path for model in models for extent in _extents(model)}
    root, places = scratch.under_one_root(files or [models[0].path.resolve()])
    side_files = SideFiles("pooled", original)
    renamed = [side_files.renamed(model)[0] for model in models]
    common = replace(
        models[0],
        root=root,
        scratch=(scratch, *(each for model in models for each in model.scratch)),
        side_files={name: path for model in renamed for name, path in model.side_files.items()},
    )

    def moved(model: Model) -> Model:
        proto = copied(model.proto)
        for tensor, _ in all_tensors(proto):
            if is_on_disk(tensor):
                path, offset, length = original(model.extent(tensor))
                set_location(tensor, to_utf8(places[path]), offset, length)
        return common.with_proto(proto, model.name)

    return list(map(moved, renamed))


def most_when_shared(model: Model, name: str) -> int:
    """Bound the bytes of a model and the files that it reads, whichever models it comes to share with."""
    references = sum(1 for _ in _extents(model))
    room = ALIGNMENT + references * _LONGER_REFERENCE if references else 0
    return lay_out(model, name, external=True).size + room


def _extents(model: Model) -> Iterator[Extent]:
    return (model.extent(tensor) for tensor, _ in all_tensors(model.proto) if is_on_disk(tensor))
