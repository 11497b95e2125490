"""Temporary files that last as long as something refers to them."""

from __future__ import annotations

import shutil
import tempfile
import weakref
from functools import cached_property
from pathlib import Path

from partitioner.model.storage.wire import Extent

ALIGNMENT = 64


class Scratch:
    """A temporary folder, made on first use and deleted with this object."""

    @cached_property
    def folder(self) -> Path:
        folder = Path(tempfile.mkdtemp(prefix="onnx-seam-")).resolve()
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        return folder

    def path(self, name: str) -> Path:
        return self.folder / name

    def append(self, name: str, data: bytes) -> Extent:
        """Add data to a file, padded so that whatever follows is aligned."""
        with self.path(name).open("ab") as file:
            offset = file.tell()
            file.write(data)
            file.write(bytes(-len(data) % ALIGNMENT))
        return Extent(self.path(name), offset, len(data))
