"""Write parts, and check that each loads."""

from __future__ import annotations

from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from partitioner.common.errors import SeamError
from partitioner.common.notation import format_size
from partitioner.common.progress import tracked
from partitioner.model.storage.reading import load_model
from partitioner.model.storage.sharing import lay_out_shared
from partitioner.model.storage.writing import Layout, data_name
from partitioner.options.splitting import INSIDE, SHARED
from partitioner.parts.checking import LoadCheck
from partitioner.parts.part import Part
from partitioner.shapes.typed import TypedGraph

_THREADS = 2
_Files = tuple[dict[str, int], dict[str, str]]  # the sizes of those that a part reads, and the new hashes


class Written(NamedTuple):
    part: Part
    sizes: Mapping[str, int]  # of each file that it reads, its own first
    hashes: Mapping[str, str | None]  # by file
    warnings: list[str]


def write_parts(parts: list[Part], folder: Path | None, source: TypedGraph) -> list[Written]:
    """Write and check each part. With no folder, only check them."""
    is_shared = any(part.weights == SHARED for part in parts)
    shared = lay_out_shared({part.file: part.model for part in parts}) if is_shared else []
    # A file is written with the first part that reads it.
    writer = {
        file: position for position, layout in reversed(list(enumerate(shared))) for file in layout.files
    }

    def write(position: int) -> _Files:
        layout = shared[position] if shared else _own_layout(parts[position])
        others = {file for file in layout.files if writer.get(file, position) != position}
        return layout.sizes, layout.write(folder, others) if folder else {}

    def checked(part: Part, needed: list[Future[_Files]]) -> list[str]:
        for job in needed:
            job.result()
        return check.warnings(load_model(folder / part.file) if folder else part.model)

    # Copying, hashing and most of loading release the interpreter, so they all overlap.
    writers = ThreadPoolExecutor(_THREADS)
    checkers = ThreadPoolExecutor(1 if source.choice.custom_ops else _THREADS)  # those may not expect threads
    try:
        writes = [writers.submit(write, position) for position in range(len(parts))]
        check = LoadCheck(source)
        checks = [
            checkers.submit(checked, part, writes[: at + 1] if shared else [writes[at]])
            for at, part in enumerate(parts)
        ]
        results, hashes = [], dict[str, str]()
        for at, part in enumerate(tracked(parts, "Writing parts", len(parts))):
            sizes, new_hashes = writes[at].result()
            hashes |= new_hashes
            results.append(
                Written(part, sizes, {file: hashes.get(file) for file in sizes}, checks[at].result())
            )
        return results
    finally:
        for pool in (writers, checkers):
            pool.shutdown(wait=False, cancel_futures=True)
        for pool in (writers, checkers):
            pool.shutdown()


def _own_layout(part: Part) -> Layout:
    layout = part.layout()
    if part.weights == INSIDE and data_name(part.file) in layout.files:
        raise SeamError(
            f"{part.file} is {format_size(layout.size)}, and an .onnx file cannot hold more than 2 GiB",
            "Add --max-size 2GB, or use --weights beside.",
        )
    return layout
