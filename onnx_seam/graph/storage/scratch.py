"""Temporary files that last as long as something refers to them."""

from __future__ import annotations

import errno
import os
import shutil
import tempfile
import weakref
from collections.abc import Collection
from functools import cached_property
from pathlib import Path

from onnx_seam.graph.storage.wire import Extent
from onnx_seam.util.temporary import TemporaryRoot, temporary_root, using_temporary_space

ALIGNMENT = 64
_MIN_FREE_BYTES = 1 << 16


class Scratch:
    """A temporary folder, made on first use and deleted with this object."""

    @cached_property
    def folder(self) -> Path:
        with using_temporary_space():
            root = temporary_root()
            folder = Path(tempfile.mkdtemp(dir=root.path))
        weakref.finalize(self, _remove, folder, root)
        return folder

    def path(self, name: str) -> Path:
        return self.folder / name

    def write(self, name: str, data: bytes) -> Path:
        with using_temporary_space():
            self.path(name).write_bytes(data)
        return self.path(name)

    def append(self, name: str, data: bytes | memoryview, alignment: int = ALIGNMENT) -> Extent:
        """Add data to a file, padded so that whatever follows is aligned."""
        with using_temporary_space(), self.path(name).open("ab") as file:
            offset = file.tell()
            file.write(data)
            file.write(bytes(-len(data) % alignment))
        return Extent(self.path(name), offset, len(data))

    def check_free_space(self) -> None:
        """Raise if the disk is full. Other projects' code that wrote here may not have said so."""
        with using_temporary_space():
            if shutil.disk_usage(self.folder).free < _MIN_FREE_BYTES:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def common_root(self, files: Collection[Path]) -> tuple[Path, dict[Path, str]]:
        """Return a folder that holds all the files, as a runtime demands, and where in it each one is.

        On Windows no folder holds files from two drives. Those on another drive are then copied here.
        """
        places = {file: file for file in files}
        root = _common_folder(files)
        if root is None:
            for number, file in enumerate(places):
                if _common_folder([file, self.folder]) is None:
                    with using_temporary_space():
                        places[file] = shutil.copyfile(file, self.path(f"copy_{number}.data"))
            root = _common_folder(places.values())
        assert root is not None
        return root, {file: place.relative_to(root).as_posix() for file, place in places.items()}


def _common_folder(files: Collection[Path]) -> Path | None:
    """Return the deepest folder that holds all the files, or None if they are on different drives."""
    try:
        return Path(os.path.commonpath([file.parent for file in files]))
    except ValueError:
        return None


def _remove(folder: Path, _root: TemporaryRoot) -> None:
    """Delete a scratch folder. Being an argument keeps its root alive until now."""
    shutil.rmtree(folder, ignore_errors=True)
