"""Late imports: of a package's public names, of optional dependencies, and of the user's own code."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from importlib import import_module
from types import ModuleType
from typing import Any

from onnx_seam.util.errors import LoadError, RunError, SeamError, SetupError
from onnx_seam.util.messages import command_line, one_line


def lazy_exports(package: str, modules: dict[str, str]) -> Callable[[str], object]:
    """Return a package's `__getattr__`, which imports each name from its module on first use."""

    def find(name: str) -> object:
        if name not in modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(import_module(modules[name]), name)

    return find


def missing_extra(module: str, extra: str) -> SeamError:
    """Return the error that says which extra to install for a module."""
    install = command_line("pip", "install", f".[{extra}]")
    return SeamError(
        f"{module.partition('.')[0]} is not installed",
        f"Install onnx-seam with its {extra!r} extra, as {install} does in a clone.",
    )


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or raise the error that says which extra to install."""
    try:
        return import_module(module)
    except ImportError as error:
        raise missing_extra(module, extra) from error


def import_from_user(reference: str) -> Any:
    """Return what `module:name` stands for. The module may lie in the current folder."""
    module, _, name = reference.partition(":")
    # A console script, unlike `python -m`, does not search there.
    folder = os.getcwd()
    sys.path.append(folder)
    try:
        return getattr(import_module(module), name)
    finally:
        del sys.path[-1 - sys.path[::-1].index(folder)]  # the last, as it may have been there already


@contextlib.contextmanager
def as_error(kind: type[SeamError]) -> Iterator[None]:
    """Turn whatever a user's code raises into this kind of error, but for Ctrl-C and our own kinds."""
    process = os.getpid()
    try:
        yield
    except (KeyboardInterrupt, LoadError, RunError, SetupError):
        raise
    except BaseException as error:
        if os.getpid() != process:  # it has forked, and the copy must not go on with our work
            os._exit(0 if isinstance(error, SystemExit) and not error.code else 1)
        raise kind(exception_text(error)) from error


def exception_text(error: BaseException) -> str:
    if isinstance(error, SystemExit):
        return f"it called sys.exit({'' if error.code is None else repr(error.code)})"
    return one_line(str(error) or type(error).__name__)
