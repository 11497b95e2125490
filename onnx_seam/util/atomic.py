"""Publish files so that a failure leaves the old ones or the new ones, whole.

A write to `parts` holds `.parts.seam-lock`, fills `.parts.seam-new`, moves what it replaces to
`.parts.seam-old`, and moves the new files in. If it is cut short, `_recover` finishes or undoes it: at once,
or after a kill, in the next write to that target.
"""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from onnx_seam.util.errors import SeamError, is_disk_full
from onnx_seam.util.locks import locked
from onnx_seam.util.paths import is_junk

_ALL_MOVED_OUT = ".seam-all-moved-out"  # in the old folder: from here on, recovery finishes and does not undo


@contextlib.contextmanager
def staged_folder(target: Path, index: str, replaceable: Callable[[Path], Collection[str]]) -> Iterator[Path]:
    """Yield an empty folder whose contents become `target`'s if the block ends well.

    `replaceable` names the entries of an existing target that may be deleted, or raises. Other
    entries stay. `index` is the file whose presence says that the folder is whole.
    """
    real = Path(os.path.realpath(target))
    with _explain_os_errors(target), _make_parents(real):
        if real.exists() and not real.is_dir():
            raise SeamError(f"{target} is a file, not a folder", "Choose another path.")
        # A mount point cannot be renamed, and nothing can be made in a read-only parent.
        stage_inside = real.is_dir() and (os.path.ismount(real) or not os.access(real.parent, os.W_OK))
        with _stage(real, index, named_after=real / real.name if stage_inside else real) as staging:
            replaced = set(replaceable(target)) if real.exists() else set()
            yield staging.new
            _publish_folder(staging, replaced)


@contextlib.contextmanager
def staged_files(main: Path) -> Iterator[Path]:
    """Yield an empty folder whose files move beside `main`, `main` last, if the block ends well."""
    with _explain_os_errors(main), _make_parents(main.absolute()):
        if main.is_dir():
            raise SeamError(f"{main} is a folder", "Give a file name.")
        with _stage(main.parent, main.name, named_after=main) as staging:
            yield staging.new
            _publish_files(staging)


def write_text(path: Path, text: str) -> None:
    """Replace one file with UTF-8 text, in one step."""
    with staged_files(path) as folder:
        (folder / path.name).write_bytes(text.encode("utf-8"))


def visible_entries(folder: Path) -> list[str]:
    """List what occupies a folder: neither our working files, nor junk such as a .gitkeep."""
    return sorted(name for name in os.listdir(folder) if not _is_working_file(name) and not is_junk(name))


@dataclass(frozen=True)
class _Staging:
    """The folders of one write."""

    target: Path  # where the files end up
    index: str  # the file that leaves first and arrives last, so that a mixture never looks whole
    new: Path
    old: Path


@contextlib.contextmanager
def _stage(target: Path, index: str, named_after: Path) -> Iterator[_Staging]:
    """Lock a target and make an empty folder for its new files, recovering both before and afterwards."""
    lock, new, old = (
        named_after.with_name(f".{named_after.name}.seam-{role}") for role in ("lock", "new", "old")
    )
    staging = _Staging(target, index, new, old)
    with locked(lock):
        _recover(staging)
        try:
            new.mkdir()
            yield staging
        finally:
            _recover(staging)


def _is_working_file(name: str) -> bool:
    return name.startswith(".") and ".seam-" in name


def _publish_folder(staging: _Staging, replaced: set[str]) -> None:
    """Rename the new folder into place, or move its files in if the target folder itself has to stay."""
    target, new = staging.target, staging.new
    if target.exists():
        if not os.access(target, os.W_OK):
            raise PermissionError(errno.EACCES, "the folder is read-only")
        kept = {name for name in os.listdir(target) if not _is_working_file(name)} - replaced
        _refuse_clashes(target, kept.intersection(os.listdir(new)))
        if kept or new.parent == target or Path.cwd().is_relative_to(target):
            _publish_in_place(staging, replaced)
            return
        shutil.copymode(target, new)
        os.rename(target, staging.old)
    os.rename(new, target)


def _publish_files(staging: _Staging) -> None:
    """Move the new files into the target folder, over any of the same names."""
    target, index = staging.target, staging.index
    names = set(os.listdir(staging.new))
    if names == {index}:
        os.replace(staging.new / index, target / index)
        return
    _refuse_clashes(target, [name for name in names if (target / name).is_dir()])
    # An old model beside a new data file would load, and give wrong numbers.
    _publish_in_place(staging, names)


def _publish_in_place(staging: _Staging, replaced: set[str]) -> None:
    """Move the replaced entries out of the target one by one, and then the new ones in."""
    staging.old.mkdir()
    for name in sorted(replaced, key=lambda name: name != staging.index):
        with contextlib.suppress(FileNotFoundError):
            os.rename(staging.target / name, staging.old / name)
    (staging.old / _ALL_MOVED_OUT).touch()
    _move_into_target(staging.new, staging)


def _move_into_target(folder: Path, staging: _Staging) -> None:
    for name in sorted(os.listdir(folder), key=lambda name: name == staging.index):
        os.replace(folder / name, staging.target / name)


def _recover(staging: _Staging) -> None:
    """Finish or undo a write that was cut short, and clear what is left of it. It overwrites nothing."""
    new, old = staging.new, staging.old
    if old.exists():
        if not staging.target.exists():
            os.rename(old, staging.target)
        elif new.exists():
            source = new if (old / _ALL_MOVED_OUT).exists() else old
            if clashes := set(os.listdir(source)).intersection(os.listdir(staging.target)):
                raise SeamError(
                    f"an earlier run was cut short and left its files in {source}, "
                    f"and since then {staging.target / min(clashes)} has been put in their place",
                    f"Move what you want to keep out of {old} and {new}, and delete both.",
                )
            _move_into_target(source, staging)
    # `new` goes first: without it, what remains of `old` is known to be rubbish.
    shutil.rmtree(new, ignore_errors=True)
    shutil.rmtree(old, ignore_errors=True)


def _refuse_clashes(target: Path, names: Collection[str]) -> None:
    if names:
        raise SeamError(
            f"{target / min(names)} is in the way, and is not ours", "Move it, or choose another path."
        )


@contextlib.contextmanager
def _explain_os_errors(target: Path) -> Iterator[None]:
    """Turn an OSError in the block into a SeamError that names the target, or the other file at fault."""
    try:
        yield
    except OSError as error:
        if not _is_about_target(error, target):
            raise SeamError(f"cannot use {error.filename}: {error.strerror}", "Check that path.") from error
        remedy = "Choose a path that you can write to."
        if is_disk_full(error):
            remedy = "Free some space, or choose another disk."
        raise SeamError(f"cannot write {target}: {error.strerror or error}", remedy) from error


def _is_about_target(error: OSError, target: Path) -> bool:
    """Tell an error in writing the target from one in another file that the block opened."""
    if not isinstance(error.filename, str | os.PathLike):  # a failed write names no file
        return True
    file, real = Path(os.path.realpath(error.filename)), Path(os.path.realpath(target))
    return file.is_relative_to(real) or real.is_relative_to(file) or any(map(_is_working_file, file.parts))


@contextlib.contextmanager
def _make_parents(path: Path) -> Iterator[None]:
    """Make the missing folders above `path`, and remove them again if the block fails."""
    missing = [parent for parent in path.parents if not parent.exists()]
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield
    except BaseException:
        for parent in missing:
            with contextlib.suppress(OSError):
                parent.rmdir()
        raise
