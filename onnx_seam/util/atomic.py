"""Publish files so that a failure leaves the old ones or the new ones, whole."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import os
import shutil
import sys
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from onnx_seam.util.errors import SeamError, is_disk_full
from onnx_seam.util.locks import locked
from onnx_seam.util.paths import is_junk


@contextlib.contextmanager
def staged_folder(target: Path, index: str, replaceable: Callable[[Path], Collection[str]]) -> Iterator[Path]:
    """Yield an empty folder whose contents become `target`'s if the block ends well.

    `replaceable` names the entries of an existing target that are ours to delete, or raises. Other
    entries stay. `index` is the file whose presence says that the folder is whole.
    """
    with _explained(target), _parents_made(Path(os.path.realpath(target))) as real:
        if real.exists() and not real.is_dir():
            raise SeamError(f"{target} is a file, not a folder", "Choose another path.")
        # A mount point cannot be renamed, and nothing can be made in a read-only parent.
        inside = real.is_dir() and (os.path.ismount(real) or not os.access(real.parent, os.W_OK))
        home = real if inside else real.parent
        lock, new, old = _working_files(home / real.name)
        with locked(lock):
            try:
                _recover(real, new, old, index)
                ours = set(replaceable(target)) if real.exists() else set()
                new.mkdir()
                yield new
                _publish(real, new, old, ours, index, inside)
            finally:
                _recover(real, new, old, index)


def _working_files(target: Path) -> list[Path]:
    return [target.with_name(f".{target.name}.seam-{role}") for role in ("lock", "new", "old")]


def _is_working_file(name: str) -> bool:
    return name.startswith(".") and ".seam-" in name


def visible_entries(folder: Path) -> list[str]:
    """List what occupies a folder: neither our working files, nor junk such as a .gitkeep."""
    return sorted(name for name in os.listdir(folder) if not _is_working_file(name) and not is_junk(name))


def _publish(target: Path, new: Path, old: Path, ours: set[str], index: str, inside: bool) -> None:
    if not target.exists():
        os.rename(new, target)
        return
    if not os.access(target, os.W_OK):
        raise PermissionError(errno.EACCES, "the folder is read-only")
    others = {name for name in os.listdir(target) if not _is_working_file(name)} - ours
    _refuse_clashes(target, others.intersection(os.listdir(new)))
    if others or inside or Path.cwd().is_relative_to(target):
        _publish_in_place(target, new, old, ours, index)
        return
    shutil.copymode(target, new)
    if not _exchange(new, target):
        os.rename(target, old)
        os.rename(new, target)


def _refuse_clashes(target: Path, names: Collection[str]) -> None:
    if names:
        raise SeamError(
            f"{target / min(names)} is in the way, and is not ours", "Move it, or choose another path."
        )


def _publish_in_place(target: Path, new: Path, old: Path, ours: set[str], index: str) -> None:
    """Move file by file. The index leaves first and comes last, so a mixture never looks whole."""
    old.mkdir()
    for name in sorted(ours, key=lambda name: name != index):
        with contextlib.suppress(FileNotFoundError):
            os.rename(target / name, old / name)
    (old / _ALL_MOVED_OUT).touch()
    _move_all(new, target, index)


_ALL_MOVED_OUT = ".seam-all-moved-out"


def _move_all(source: Path, target: Path, index: str) -> None:
    for name in sorted(os.listdir(source), key=lambda name: name == index):
        os.replace(source / name, target / name)


def _recover(target: Path, new: Path, old: Path, index: str) -> None:
    """Finish or undo a publication that was cut short, and clear what is left of it."""
    if old.exists():
        if not target.exists():
            os.rename(old, target)
        elif new.exists():
            _move_all(new if (old / _ALL_MOVED_OUT).exists() else old, target, index)
    # `new` goes first: without it, what remains of `old` is known to be rubbish.
    shutil.rmtree(new, ignore_errors=True)
    shutil.rmtree(old, ignore_errors=True)


def _exchange(first: Path, second: Path) -> bool:
    """Swap two folders in one step, where the system can."""
    swap = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    current_folder, exchange_flag = -100, 2
    arguments = (current_folder, os.fsencode(first), current_folder, os.fsencode(second), exchange_flag)
    return swap is not None and swap(*arguments) == 0


@contextlib.contextmanager
def staged_files(main: Path) -> Iterator[Path]:
    """Yield an empty folder whose files move beside `main`, `main` last, if the block ends well."""
    with _explained(main), _parents_made(main.absolute()):
        if main.is_dir():
            raise SeamError(f"{main} is a folder", "Give a file name.")
        lock, new, old = _working_files(main)
        with locked(lock):
            try:
                _recover(main.parent, new, old, main.name)
                new.mkdir()
                yield new
                _publish_files(main, new, old)
            finally:
                _recover(main.parent, new, old, main.name)


def _publish_files(main: Path, new: Path, old: Path) -> None:
    names = set(os.listdir(new))
    if names == {main.name}:
        os.replace(new / main.name, main)
        return
    _refuse_clashes(main.parent, [name for name in names if main.with_name(name).is_dir()])
    # An old model beside a new data file would load, and give wrong numbers.
    _publish_in_place(main.parent, new, old, names, main.name)


def write_text(path: Path, text: str) -> None:
    with staged_files(path) as folder:
        (folder / path.name).write_bytes(text.encode("utf-8"))


@contextlib.contextmanager
def _explained(target: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if not _concerns(error, target):
            raise SeamError(f"cannot use {error.filename}: {error.strerror}", "Check that path.") from error
        remedy = "Choose a path that you can write to."
        if is_disk_full(error):
            remedy = "Free some space, or choose another disk."
        raise SeamError(f"cannot write {target}: {error.strerror or error}", remedy) from error


def _concerns(error: OSError, target: Path) -> bool:
    """The work inside a block opens other files too. A failed write names no file."""
    if not isinstance(error.filename, str | os.PathLike):
        return True
    file, real = Path(os.path.realpath(error.filename)), Path(os.path.realpath(target))
    return file.is_relative_to(real) or real.is_relative_to(file) or any(map(_is_working_file, file.parts))


@contextlib.contextmanager
def _parents_made(path: Path) -> Iterator[Path]:
    missing = [parent for parent in path.parents if not parent.exists()]
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield path
    except BaseException:
        for parent in missing:
            with contextlib.suppress(OSError):
                parent.rmdir()
        raise
