"""Paths: confining those that untrusted files name, spelling them in UTF-8, and telling junk from content."""

from __future__ import annotations

import os
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Union

from onnx_seam.util.errors import SeamError

StrPath = Union[str, os.PathLike[str]]

_PLACEHOLDERS = {".gitkeep", ".keep", ".gitignore", ".gitattributes"}
_SYSTEM_FILES = {".ds_store", "__macosx", "thumbs.db", "desktop.ini", ".directory", "lost+found"}
_CACHES = {".ipynb_checkpoints", "__pycache__"}


def is_junk(name: str) -> bool:
    """Tell whether a folder's entry is one that git, a file manager or the like leaves there."""
    return name.lower() in _PLACEHOLDERS | _SYSTEM_FILES | _CACHES or name.startswith("._")


def resolve_beside(anchor: Path, relative: str) -> Path:
    """Locate a file that `anchor` names, refusing any that lies outside its folder.

    Hugging Face's cache links both a model and its data into one other folder, so the folder of the
    anchor's real path counts as its own too. The file may not exist.
    """
    name = PurePosixPath(relative.replace("\\", "/"))
    real_folder = Path(os.path.realpath(anchor)).parent
    if name.parts and not ("\0" in relative or PureWindowsPath(relative).anchor or ".." in name.parts):
        places = [folder / from_utf8(str(name)) for folder in (anchor.parent, real_folder)]
        path = next(filter(os.path.lexists, places), places[0])
        real = Path(os.path.realpath(path))
        if real.is_relative_to(os.path.realpath(anchor.parent)) or real.is_relative_to(real_folder):
            return path
    raise SeamError(
        f"{anchor} refers to {relative!r}, which is outside its folder",
        "Put a real copy of that file in the folder, and refer to it by a relative path.",
    )


def to_utf8(path: StrPath) -> str:
    """Spell a path for native code or a file of ours, whatever the locale."""
    return os.fsencode(path).decode("utf-8", "replace")


def from_utf8(text: str) -> str:
    """Turn a path that was stored as UTF-8 into the one that this locale opens."""
    return os.fsdecode(text.encode("utf-8"))
