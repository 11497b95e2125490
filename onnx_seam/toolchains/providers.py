"""Find an onnxruntime provider: one that is built in, an installed plugin, or a plugin's library."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import onnxruntime as ort

from onnx_seam.toolchains.vendors import (
    LIBRARY_OPTION,
    check_spelling,
    not_overridden,
    provider_stem,
    providers_with_plugins,
    vendor_of,
)
from onnx_seam.util.errors import SeamError
from onnx_seam.util.imports import missing_extra
from onnx_seam.util.messages import command_line, did_you_mean, one_line
from onnx_seam.util.paths import to_utf8
from onnx_seam.util.processes import printing_to_stderr

CPU = "CPUExecutionProvider"
_LIBRARY_SUFFIXES = (".so", ".dll", ".dylib")
_registered: dict[Path, list[str]] = {}  # the providers in each library; onnxruntime takes one only once
_lock = threading.RLock()


class Provider(NamedTuple):
    """An execution provider that is ready for use, with its vendor's defaults among its options."""

    name: str
    options: dict[str, str]
    devices: list[Any]  # onnxruntime's, if it is a plugin

    @property
    def short_name(self) -> str:
        return self.name.removesuffix("ExecutionProvider")

    @property
    def is_simulated(self) -> bool:
        """Whether it is a plugin that found no accelerator, and so runs on the host's processor."""
        return any(each.device.type == ort.OrtHardwareDeviceType.CPU for each in self.devices)


def find_provider(name: str, given: Mapping[str, str]) -> Provider:
    """Resolve a provider's name or library path, registering its plugin if it is one."""
    options = {key: value for key, value in given.items() if key != LIBRARY_OPTION}
    is_path = name.lower().endswith(_LIBRARY_SUFFIXES) or ".so." in name
    library = name if is_path else given.get(LIBRARY_OPTION)
    if library and (known := _installed_provider(Path(library))):
        name, library, is_path = known, None, False
    full_name = _built_in_name(name) if library is None else None
    if full_name is None:
        full_name = _load_plugin(name, Path(library) if library else _plugin_library(name), is_path)
    check_spelling(full_name, options)
    vendor, is_plugin = vendor_of(full_name), any(full_name in names for names in _registered.values())
    defaults = dict(vendor.defaults)
    if vendor.module and find_spec(vendor.module) and is_plugin and library is None:
        defaults |= vendor.from_plugin(import_module(vendor.module))
    options = not_overridden(defaults, options) | options
    devices = [device for device in ort.get_ep_devices() if device.ep_name == full_name] if is_plugin else []
    return Provider(full_name, options, devices[:1])


def _installed_provider(library: Path) -> str | None:
    """Return the provider of an installed plugin, if this is that plugin's own library."""
    for name, module in providers_with_plugins().items():
        if (
            find_spec(module)
            and Path(import_module(module).get_library_path()).resolve() == library.resolve()
        ):
            return name
    return None


def _built_in_name(name: str) -> str | None:
    """Return the full name of a provider that is built into onnxruntime, or None.

    A plugin is listed as available once it is registered, but it is still added in another way.
    """
    module = vendor_of(name).module
    if module and find_spec(module):
        return None
    available: list[str] = ort.get_available_providers()
    return next((each for each in available if provider_stem(each) == provider_stem(name)), None)


def _plugin_library(name: str) -> Path:
    """Return the library of an installed plugin, or raise with how to install it."""
    vendor = vendor_of(name)
    if vendor.module and find_spec(vendor.module):
        return Path(import_module(vendor.module).get_library_path())
    if vendor.module and vendor.extra:
        raise missing_extra(vendor.module, vendor.extra)
    if vendor.package:
        raise SeamError(
            f"the provider {name} is not installed", f"Run: {command_line('pip', 'install', vendor.package)}"
        )
    available: list[str] = ort.get_available_providers()
    stems = {each.removesuffix("ExecutionProvider") for each in available} - {"CPU"} | {"QNN"}
    raise SeamError(
        f"provider {name!r} is not available in this onnxruntime",
        f"{did_you_mean(name.removesuffix('ExecutionProvider'), stems)}"
        f"Available: {', '.join(available)}. For CUDA or TensorRT, "
        "install onnxruntime-gpu in place of onnxruntime. "
        f"For a plugin, give its file: {name}:{LIBRARY_OPTION}=PATH",
    )


def _load_plugin(name: str, library: Path, is_path: bool) -> str:
    """Register a plugin's library unless that is done, and return the full name of its provider."""
    library, module = library.resolve(), vendor_of(name).module
    if not library.is_file():
        raise SeamError(f"the provider's library {library} does not exist", "Check the path.")
    wanted = library.stem if is_path else name
    if module and find_spec(module):
        wanted = import_module(module).get_ep_name()
    with _lock:
        if library not in _registered:
            _registered[library] = _register(wanted, library)
    names = _registered[library]
    if not names:
        raise SeamError(
            f"the provider {name} finds no device on this machine", "Check its hardware and drivers."
        )
    return next(
        (full_name for full_name in names if provider_stem(full_name) == provider_stem(name)), names[0]
    )


def _register(name: str, library: Path) -> list[str]:
    """Register a library with onnxruntime, and return the providers that this adds."""

    def providers() -> list[str]:
        return [device.ep_name for device in ort.get_ep_devices()]

    before = providers()
    if name in before:  # the calling program has registered it
        return [name]
    try:
        with printing_to_stderr():
            ort.register_execution_provider_library(name, to_utf8(library))
    except Exception as error:
        raise SeamError(
            f"cannot load the provider in {library}: {one_line(error)}",
            "Give a plugin that was built for this version of onnxruntime.",
        ) from error
    return [full_name for full_name in dict.fromkeys(providers()) if full_name not in before]
