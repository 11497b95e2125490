"""The backends by name, what each can do, and which one the user's options choose for each device.

A backend's library is imported only when it is used. A new one is a module in `toolchains/` and a row of
`_BUILT_IN`, or else a package of its own with an entry point.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from importlib import import_module
from importlib.util import find_spec
from typing import NamedTuple

from onnx_seam.backends.base import ONNXRUNTIME, REFERENCE, BackendChoice, Packing, Toolchain
from onnx_seam.toolchains.openvino import VIRTUAL_DEVICES
from onnx_seam.toolchains.vendors import is_cpu_provider
from onnx_seam.util.errors import SeamError
from onnx_seam.util.messages import did_you_mean, quoted
from onnx_seam.util.notation import Settings, as_list, split_list, whole_number
from onnx_seam.util.option_groups import MAX_THREADS, OPTIMIZATION_LEVELS, BackendOptions, Libraries

ENTRY_POINTS = "onnx_seam.backends"
EVERY_DEVICE = ""
_PROVIDER = re.compile(r"[A-Za-z]:[\\/][^:]*|[^:]*")  # a provider's name, or a library's path
_DEVICE_LIST = re.compile(r"([^=:]+)(?:[:,]|$)")  # the words before the first KEY=VALUE


class Capabilities(NamedTuple):
    """What the options can ask of a built-in backend. The rest is in its own `Description`."""

    optimizes_graphs: bool = False  # it follows `BackendChoice.optimization`
    loads_custom_ops: bool = False
    profiles: bool = False  # its sessions have `end_profiling()`
    infers_output_types: bool = False  # its sessions have `output_types`, without a run
    renames_nodes: bool = False  # in its placements, by adding to their names
    is_quick_to_ask: bool = False  # so that variants of a refused node may be tried, to find the cause
    virtual_devices: tuple[str, ...] = ()  # providers that take a list of others, as HETERO:GPU,CPU does
    default_providers: tuple[str, ...] = ()  # lower-case names that mean the same as no provider
    usual_precision: str | None = None  # for where it is not installed, and so cannot be asked


class NumericQuirks(NamedTuple):
    """How a provider's arithmetic differs from what the graph says."""

    keeps_float32: bool = False  # it keeps float32 between half-precision nodes
    may_saturate: bool = False  # it adds uint8 x int8 products in 16 bits on some CPUs


class _Entry(NamedTuple):
    """Where a backend's class is, and what is known of it without importing it."""

    takes_files: str | None  # the module:Class with the public interface
    takes_models: str | None = None  # one that does without copies of the weights, in this Python
    capabilities: Capabilities = Capabilities()
    quirks: NumericQuirks = NumericQuirks()  # of its default provider


_BUILT_IN = {
    ONNXRUNTIME: _Entry(
        "onnx_seam.toolchains.ort:OnnxRuntime",
        "onnx_seam.backends.ort:OrtBackend",
        Capabilities(
            optimizes_graphs=True,
            loads_custom_ops=True,
            profiles=True,
            infers_output_types=True,
            renames_nodes=True,
            is_quick_to_ask=True,
            default_providers=("cpu", "cpuexecutionprovider"),
        ),
        NumericQuirks(keeps_float32=True, may_saturate=True),
    ),
    REFERENCE: _Entry(None, "onnx_seam.backends.reference:ReferenceBackend"),
    "openvino": _Entry(
        "onnx_seam.toolchains.openvino:OpenVino",
        capabilities=Capabilities(is_quick_to_ask=True, virtual_devices=VIRTUAL_DEVICES),
    ),
    "rknn": _Entry(
        "onnx_seam.toolchains.rknn:Rockchip", capabilities=Capabilities(usual_precision="float16")
    ),
}


def has_onnxruntime() -> bool:
    return find_spec("onnxruntime") is not None


def default_choice(custom_ops: Libraries = None) -> BackendChoice:
    """Return plain onnxruntime, or the reference evaluator where that is not installed."""
    libraries = (
        custom_ops if isinstance(custom_ops, Iterable) and not isinstance(custom_ops, str) else [custom_ops]
    )
    name = ONNXRUNTIME if has_onnxruntime() else REFERENCE
    return BackendChoice(name, custom_ops=tuple(str(library) for library in libraries if library))


def is_built_in(name: str) -> bool:
    return name in _BUILT_IN


def capabilities_of(name: str) -> Capabilities:
    return _entry(name).capabilities


def quirks_of(choice: BackendChoice) -> NumericQuirks:
    quirks = NumericQuirks() if choice.provider else _entry(choice.name).quirks
    return quirks._replace(may_saturate=False) if choice.python else quirks  # this CPU says nothing of that


def file_class_of(choice: BackendChoice) -> str | None:
    """Return the module:Class that takes files, unless the backend has a quicker way in this Python."""
    entry = _entry(choice.name)
    if choice.python and entry.takes_files is None:
        raise SeamError(f"the backend {choice.name} runs only in this Python", "Leave out --python.")
    return entry.takes_files if choice.python or not entry.takes_models else None


def create_backend(choice: BackendChoice) -> Toolchain:
    """Import and create the chosen backend, or raise if it cannot be used."""
    if reference := file_class_of(choice):
        from onnx_seam.backends.adapter import FileBackend

        return FileBackend(choice, reference, choice.keywords(with_settings=is_built_in(choice.name)))
    if choice.name == ONNXRUNTIME and not has_onnxruntime():
        raise SeamError(
            "onnxruntime is not installed", "Run pip install onnxruntime, or use --backend reference."
        )
    module, _, name = str(_entry(choice.name).takes_models).partition(":")
    backend: Toolchain = getattr(import_module(module), name)(choice)
    return backend


def _entry(name: str) -> _Entry:
    if name in _BUILT_IN:
        return _BUILT_IN[name]
    if ":" in name:
        return _Entry(name)
    from importlib.metadata import entry_points

    installed = {each.name: f"{each.module}:{each.attr}" for each in entry_points(group=ENTRY_POINTS)}
    if name in installed:
        return _Entry(installed[name])
    known = [*_BUILT_IN, *installed]
    raise SeamError(
        f"unknown backend {name!r}",
        f"{did_you_mean(name, known)}Choose from {', '.join(known)}, or give module:Class.",
    )


@dataclass(frozen=True)
class Backends:
    """The backend that runs the source (`baseline`), and those that run each device's parts."""

    baseline: BackendChoice
    choices: Mapping[str, BackendChoice]

    @property
    def default(self) -> BackendChoice:
        """The choice for a device that has none of its own."""
        return self.choices[EVERY_DEVICE]

    def of(self, device: str) -> BackendChoice:
        return self.choices.get(device, self.default)

    def with_packing(self, packing: Packing, *, tuned_for_speed: bool = False) -> Backends:
        """Return a copy in which every choice has these settings."""

        def changed(choice: BackendChoice) -> BackendChoice:
            return replace(choice, packing=packing, tuned_for_speed=tuned_for_speed)

        return Backends(changed(self.baseline), {name: changed(each) for name, each in self.choices.items()})

    def create(self, devices: Iterable[str]) -> dict[BackendChoice, Toolchain]:
        """Create the source's backend and those of these devices, or raise if one cannot be used."""
        choices = dict.fromkeys((*map(self.of, devices), self.baseline))
        return {choice: create_backend(choice) for choice in choices}

    def check_here(self) -> None:
        """Raise if a backend that runs in this Python cannot be used."""
        for choice in dict.fromkeys((*self.choices.values(), self.baseline)):
            if not choice.python:
                create_backend(choice)

    def check_devices(self, devices: Collection[str]) -> None:
        """Raise if a choice is for a device that is not among these."""
        for device in self.choices.keys() - {EVERY_DEVICE, *devices}:
            raise SeamError(
                f"a backend, provider or Python is set for {device!r}, but no part is on that device",
                f"The devices are {quoted(sorted(devices))}. For every part, leave out '{device}='.",
            )


def choose_backends(options: BackendOptions) -> Backends:
    """Turn `--backend`, `--provider` and the related options into a choice for each device."""
    level = options.graph_optimization
    if level not in (None, *OPTIMIZATION_LEVELS):
        raise SeamError(
            f"unknown graph optimisation {level!r}", f"Choose from {', '.join(OPTIMIZATION_LEVELS)}."
        )
    threads = whole_number(options.threads, "--threads", 1, MAX_THREADS)
    baseline = replace(default_choice(options.custom_ops), threads=threads)
    names, providers = by_device(options.backend), by_device(options.provider)
    pythons = by_device(options.python)
    general = names.get(EVERY_DEVICE, baseline.name)
    choices = {}
    for device in dict.fromkeys((EVERY_DEVICE, *names, *providers, *pythons)):
        name = names.get(device, general)
        inherited = providers.get(EVERY_DEVICE, "") if name == general else ""
        capabilities = capabilities_of(name)
        provider, provider_options = _parse_provider(providers.get(device, inherited), capabilities)
        # Only the CPU can match the source bit for bit. A device should get the graph that it will be given.
        usual = "off" if is_cpu_provider(provider) else "all"
        choices[device] = replace(
            baseline,
            name=name,
            provider=provider,
            options=provider_options,
            optimization=(level or usual) if capabilities.optimizes_graphs else "off",
            # Asking another backend for custom ops is an error, but one device may leave them to the rest.
            custom_ops=baseline.custom_ops if capabilities.loads_custom_ops or name == general else (),
            python=pythons.get(device, pythons.get(EVERY_DEVICE)),
        )
        if choices[device].python == "":
            raise SeamError("--python has no command", "Write it as --python npu=/opt/vendor/bin/python")
    return Backends(baseline, choices)


def by_device(settings: Settings) -> dict[str, str]:
    """Parse settings of the form `[DEVICE=]VALUE`. One with no device goes under EVERY_DEVICE."""
    if settings is None or isinstance(settings, Mapping):
        return {device: str(value) for device, value in (settings or {}).items()}
    found = {}
    for item in as_list(settings):
        match = re.fullmatch(r"\s*(?:([\w-]+)\s*=)?\s*(.*?)\s*", item, re.DOTALL)
        assert match is not None
        found[match[1] or EVERY_DEVICE] = match[2]
    return found


def _parse_provider(text: str, capabilities: Capabilities) -> tuple[str | None, tuple[tuple[str, str], ...]]:
    """Split `NAME[:KEY=VALUE,...]` into a provider, or None for the backend's default, and its options."""
    provider = next(_PROVIDER.finditer(text))[0]
    rest = text[len(provider) + 1 :]
    if provider.strip().upper() in capabilities.virtual_devices and (devices := _DEVICE_LIST.match(rest)):
        provider, rest = f"{provider.strip()}:{devices[1].replace(' ', '')}", rest[devices.end() :]
    if not rest and provider.lower() in capabilities.default_providers:
        provider = ""
    return provider.strip() or None, tuple(map(_parse_option, split_list(rest)))


def _parse_option(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals:
        raise SeamError(
            f"the provider option {text!r} has no value", "Write it as --provider CUDA:device_id=1"
        )
    return key.strip(), value.strip()
