"""Late imports: of a package's public names, and of optional dependencies."""

from __future__ import annotations

from collections.abc import Callable
from importlib import import_module
from types import ModuleType

from onnx_seam.util.errors import SeamError
from onnx_seam.util.messages import command_line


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
        f"{module} is not installed", f"Install the {extra!r} extra. In a clone of onnx-seam: {install}"
    )


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or raise the error that says which extra to install."""
    try:
        return import_module(module)
    except ImportError as error:
        raise missing_extra(module, extra) from error
