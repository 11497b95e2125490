"""Write a parts folder: all of it, checked, or nothing."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from partitioner.common.atomic import visible_entries
from partitioner.common.errors import SeamError
from partitioner.common.progress import tracked
from partitioner.model.storage.reading import load_model
from partitioner.model.storage.stored import Model
from partitioner.parts import manifest
from partitioner.parts.building import Piece
from partitioner.parts.checks import check_loads
from partitioner.runtime.backend import BackendChoice

_WRITERS = 2


class Written(NamedTuple):
    size: int
    hashes: dict[str, str | None]
    warnings: list[str]


def replaceable(source: Model, force: bool) -> Callable[[Path], list[str]]:
    """Return the rule for what may be deleted from an existing output folder."""

    def earlier_parts(folder: Path) -> list[str]:
        entries = visible_entries(folder)
        if not entries:
            return []
        try:
            earlier = manifest.read_manifest(folder)
        except SeamError as error:
            raise SeamError(
                f"{folder} is not empty, and is not a parts folder"
                + f" that can be replaced ({error.cause})" * (manifest.FILE_NAME in entries),
                "Choose another folder with -o. Even --force replaces only an earlier parts folder.",
            ) from error
        if not force:
            raise SeamError(
                f"{folder} already holds parts", "Add --force to replace them, or choose another with -o."
            )
        listed = {manifest.FILE_NAME}
        listed.update(
            file for part in earlier.parts for file in (part.file, *(data.file for data in part.data))
        )
        ours = [name for name in entries if name in listed and not (folder / name).is_dir()]
        if any(source.is_stored_in(folder / name) for name in ours):
            raise SeamError(
                f"replacing {folder} would delete the source model", "Choose another folder with -o."
            )
        return ours

    return earlier_parts


def write_pieces(pieces: list[Piece], folder: Path | None, choice: BackendChoice) -> list[Written]:
    """Write and check each piece. With no folder, only check them."""

    def write(piece: Piece) -> Written:
        layout = piece.layout()
        return Written(layout.size, dict(layout.write(folder) if folder else dict.fromkeys(layout.files)), [])

    # Copying and hashing release the interpreter, so they overlap with each other and with the checks.
    pool = ThreadPoolExecutor(_WRITERS)
    try:
        results = []
        jobs = [pool.submit(write, piece) for piece in pieces]
        for piece, job in tracked(zip(pieces, jobs, strict=True), "Writing parts", len(pieces)):
            written = job.result()
            model = load_model(folder / piece.model.name) if folder else piece.model
            results.append(written._replace(warnings=check_loads(model, choice)))
        return results
    finally:
        pool.shutdown(cancel_futures=True)
