"""The folder that `partition` writes, and which files of an earlier one it may replace."""

from __future__ import annotations

import contextlib
from functools import partial
from pathlib import Path

from onnx_seam.chain import manifest
from onnx_seam.graph.storage.model import Model
from onnx_seam.util.atomic import staged_folder, visible_entries
from onnx_seam.util.errors import SeamError
from onnx_seam.util.paths import StrPath
from partitioner.options import FolderOptions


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
    limits = folder / manifest.OLD_LIMITS_FILE_NAME
    if limits.is_file() and limits.read_bytes().startswith(manifest.OLD_LIMITS_HEADING.encode()):
        if config is not None and Path(config).is_file() and limits.samefile(config):
            raise SeamError(
                f"replacing {folder} would delete {limits}, which --config names",
                "Copy that file out of the folder, or choose another folder with -o.",
            )
        listed.add(limits.name)
    for part in earlier.parts:
        listed.update([part.file, *(each.file for each in (*part.data, *part.compiled))])
    replaced = [name for name in entries if name in listed and not (folder / name).is_dir()]
    if any(source.is_stored_in(folder / name) for name in replaced):
        raise SeamError(f"replacing {folder} would delete the source model", "Choose another folder with -o.")
    return replaced
