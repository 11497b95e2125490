"""The folder that parts are written to, and what may be replaced in it."""

from __future__ import annotations

import contextlib
from functools import partial
from pathlib import Path

from partitioner.common.atomic import staged_folder, visible_entries
from partitioner.common.errors import SeamError
from partitioner.common.paths import StrPath
from partitioner.model.storage.stored import Model
from partitioner.options.splitting import FolderOptions
from partitioner.parts import manifest


def parts_folder(
    target: Path, source: Model, options: FolderOptions, config: StrPath | None
) -> contextlib.AbstractContextManager[Path | None]:
    """Give an empty folder that becomes `target` if all goes well, or none in a dry run."""
    if options.dry_run:
        return contextlib.nullcontext()
    return staged_folder(target, manifest.FILE_NAME, partial(_earlier_parts, source, config, options.force))


def _earlier_parts(source: Model, config: StrPath | None, force: bool, folder: Path) -> list[str]:
    """Name what may be deleted from an existing output folder."""
    entries = visible_entries(folder)
    if not entries:
        return []
    try:
        earlier = manifest.read_manifest(folder)
    except SeamError as error:
        cause = f"{folder} is not empty, and is not a parts folder"
        if manifest.FILE_NAME in entries:
            cause += f" that can be replaced ({error.cause})"
        raise SeamError(
            cause, "Choose another folder with -o. Even --force replaces only an earlier parts folder."
        ) from error
    if not force:
        raise SeamError(
            f"{folder} already holds parts", "Add --force to replace them, or choose another with -o."
        )
    listed = {manifest.FILE_NAME}
    limits = folder / manifest.LIMITS_FILE_NAME
    if limits.is_file() and limits.read_bytes().startswith(manifest.LIMITS_HEADING.encode()):
        if config is not None and Path(config).is_file() and limits.samefile(config):
            raise SeamError(
                f"replacing {folder} would delete {limits}, which --config names",
                "Copy that file out of the folder, or choose another folder with -o.",
            )
        listed.add(limits.name)
    for part in earlier.parts:
        listed.update([part.file, *(data.file for data in part.data)])
    ours = [name for name in entries if name in listed and not (folder / name).is_dir()]
    if any(source.is_stored_in(folder / name) for name in ours):
        raise SeamError(f"replacing {folder} would delete the source model", "Choose another folder with -o.")
    return ours
