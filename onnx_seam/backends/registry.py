"""The backends by name, what each can do, and which one the user's options choose for each device.

A backend's library is imported only when it is used. A new backend is a module here and a row of
`_BUILT_IN`.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from importlib import import_module
from importlib.util import find_spec
from typing import NamedTuple

from onnx_seam.backends.base import Backend, BackendChoice, Packing
from onnx_seam.util.errors import SeamError
from onnx_seam.util.messages import did_you_mean, quoted
from onnx_seam.util.notation import Settings, as_list, split_list, whole_number
from onnx_seam.util.option_groups import MAX_THREADS, OPTIMIZATION_LEVELS, BackendOptions, Libraries

ONNXRUNTIME, REFERENCE = "onnxruntime", "reference"
EVERY_DEVICE = ""
_PROVIDER = re.compile(r"[A-Za-z]:[\\/][^:]*|[^:]*")  # a provider's name, or a library's path
_DEVICE_LIST = re.compile(r"([^=:]+)(?:[:,]|$)")  # the words before the first KEY=VALUE


class Capabilities(NamedTuple):
    """What a backend offers beyond loading and running a model."""

    optimizes_graphs: bool = False  # it follows `BackendChoice.optimization`
    loads_custom_ops: bool = False
    profiles: bool = False  # its sessions have `end_profiling()`
    infers_output_types: bool = False  # its sessions have `output_types`, without a run
    reports_placements: bool = False  # its sessions have `placements()`, which compiles if loading has not
    explains_refusals: bool = False  # it has `refusal_reasons(model)`: its own words on nodes that it leaves
    virtual_devices: tuple[str, ...] = ()  # providers that take a list of others, as HETERO:GPU,CPU does
    default_providers: tuple[str, ...] = ()  # lower-case names that mean the same as no provider
    max_opset: int | None = None  # the newest that it loads, to which `partition` lowers its parts


class NumericQuirks(NamedTuple):
    """How a provider's arithmetic differs from what the graph says."""

    keeps_float32: bool = False  # it keeps float32 between half-precision nodes
    may_saturate: bool = False  # it adds uint8 x int8 products in 16 bits on some CPUs


class _Entry(NamedTuple):
    """Where a backend's class is, and what is known of it without importing it."""

    module: str
    class_name: str
    capabilities: Capabilities = Capabilities()
    quirks: NumericQuirks = NumericQuirks()  # of its default provider


_BUILT_IN = {
    ONNXRUNTIME: _Entry(
        "ort",
        "OrtBackend",
        Capabilities(
            optimizes_graphs=True,
            loads_custom_ops=True,
            profiles=True,
            infers_output_types=True,
            reports_placements=True,
            explains_refusals=True,
            default_providers=("cpu", "cpuexecutionprovider"),
        ),
        NumericQuirks(keeps_float32=True, may_saturate=True),
    ),
    REFERENCE: _Entry("reference", "ReferenceBackend"),
    "openvino": _Entry(
        "openvino",
        "OpenVinoBackend",
        Capabilities(reports_placements=True, virtual_devices=("AUTO", "HETERO", "MULTI", "BATCH")),
    ),
}
_CUSTOM = _Entry("custom", "CustomBackend")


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
    return NumericQuirks() if choice.provider else _entry(choice.name).quirks


def create_backend(choice: BackendChoice) -> Backend:
    """Import and create the chosen backend, or raise if it cannot be used."""
    entry = _entry(choice.name)
    if choice.name == ONNXRUNTIME and not has_onnxruntime():
        raise SeamError(
            "onnxruntime is not installed", "Run pip install onnxruntime, or use --backend reference."
        )
    backend: Backend = getattr(import_module(f"{__package__}.{entry.module}"), entry.class_name)(choice)
    return backend


def _entry(name: str) -> _Entry:
    if name in _BUILT_IN:
        return _BUILT_IN[name]
    if ":" in name:
        return _CUSTOM
    raise SeamError(
        f"unknown backend {name!r}",
        f"{did_you_mean(name, _BUILT_IN)}Choose from {', '.join(_BUILT_IN)}, or give module:Class.",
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

    def create(self) -> dict[BackendChoice, Backend]:
        """Create each distinct backend, so that one which cannot be used fails before any work."""
        return {
            choice: create_backend(choice)
            for choice in dict.fromkeys((*self.choices.values(), self.baseline))
        }

    def check_devices(self, devices: Collection[str]) -> None:
        """Raise if a choice is for a device that is not among these."""
        for device in self.choices.keys() - {EVERY_DEVICE, *devices}:
            raise SeamError(
                f"a backend or provider is set for {device!r}, but no part is on that device",
                f"The devices are {quoted(sorted(devices))}. For every part, leave out '{device}='.",
            )


def choose_backends(options: BackendOptions) -> Backends:
    """Turn `--backend`, `--provider` and the related options into a choice for each device."""
    level = "off" if options.graph_optimization is None else options.graph_optimization
    if level not in OPTIMIZATION_LEVELS:
        raise SeamError(
            f"unknown graph optimisation {level!r}", f"Choose from {', '.join(OPTIMIZATION_LEVELS)}."
        )
    threads = whole_number(options.threads, "--threads", 1, MAX_THREADS)
    baseline = replace(default_choice(options.custom_ops), threads=threads)
    names, providers = by_device(options.backend), by_device(options.provider)
    general = names.get(EVERY_DEVICE, baseline.name)
    choices = {}
    for device in dict.fromkeys((EVERY_DEVICE, *names, *providers)):
        name = names.get(device, general)
        inherited = providers.get(EVERY_DEVICE, "") if name == general else ""
        capabilities = capabilities_of(name)
        provider, provider_options = _parse_provider(providers.get(device, inherited), capabilities)
        choices[device] = replace(
            baseline,
            name=name,
            provider=provider,
            options=provider_options,
            optimization=level if capabilities.optimizes_graphs else "off",
            # Asking another backend for custom ops is an error, but one device may leave them to the rest.
            custom_ops=baseline.custom_ops if capabilities.loads_custom_ops or name == general else (),
        )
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
