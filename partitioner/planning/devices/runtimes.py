"""Give a profile's devices the runtimes that the flags, or the profile itself, name for them."""

from __future__ import annotations

import re
from dataclasses import replace

from partitioner.common.errors import SeamError, did_you_mean, quoted
from partitioner.common.textfiles import Table
from partitioner.options.shared import BackendOptions
from partitioner.planning.devices.profile import CPU, Device, Profile
from partitioner.runtime.choosing import EVERY_DEVICE, by_device, choose_backends
from partitioner.runtime.compiler import Compiler
from partitioner.runtime.registry import abilities_of, is_built_in

_WORD = re.compile(r"[\w.+-]*", re.ASCII)
_NAMES_A_FILE = re.compile(
    r"path|dir|file|folder|lib|package|config|cache|dump|prefix|\.(so|dll|dylib)\b", re.I
)


def devices_named(options: BackendOptions) -> list[str]:
    """Return the devices that the flags give a runtime, in their order."""
    names: list[str] = []
    for flag, settings in (("--provider", options.provider), ("--backend", options.backend)):
        found = by_device(settings)
        if EVERY_DEVICE in found:
            raise SeamError(
                f"{flag} {found[EVERY_DEVICE]} names no device",
                f"Write it as {flag} npu={found[EVERY_DEVICE]}",
            )
        names += found
    return list(dict.fromkeys(names))


def read_runtime(table: Table) -> tuple[str | None, str | None]:
    """Return its backend and provider. A profile may come from a stranger, so it names no code or file."""
    backend, provider = table.text("backend"), table.text("provider")
    remedy = "A profile may not load code or name files. If you trust it, give this with"
    if backend is not None and ":" not in backend:
        try:
            abilities_of(backend)
        except SeamError as error:  # a slip, and no attempt to load code
            raise table.error(error.cause, error.remedy) from None
    if backend is not None and not is_built_in(backend):
        raise table.error(f"its backend {backend!r} is not a built-in one", f"{remedy} --backend DEVICE=...")
    for word in re.split(r"[:,=]", provider or ""):
        if not _WORD.fullmatch(word.strip()) or _NAMES_A_FILE.search(word):
            raise table.error(
                f"its provider may name a file, with {word!r}", f"{remedy} --provider DEVICE=..."
            )
    return backend, provider


def with_runtimes(profile: Profile, options: BackendOptions) -> Profile:
    """A device that the flags name takes nothing from the profile's own `backend` and `provider`."""
    named, known = devices_named(options), [device.name for device in profile.devices]
    for name in named:
        if name not in known:
            raise SeamError(
                f"a backend or provider is set for {name!r}, which is not one of the devices",
                f"{did_you_mean(name, known)}The devices are {quoted(known)}.",
            )
    backends, providers = by_device(options.backend), by_device(options.provider)
    devices = [
        replace(device, backend=backends.get(device.name), provider=providers.get(device.name))
        if device.name in named
        else device
        for device in profile.devices
    ]
    return replace(profile, devices=tuple(_with_compiler(device, options) for device in devices))


def runtime_options(profile: Profile, options: BackendOptions) -> BackendOptions:
    """Return the options with which `verify` runs each part where it was compiled."""
    return replace(
        options,
        backend={device.name: device.backend for device in profile.devices if device.backend} or None,
        provider={device.name: device.provider for device in profile.devices if device.provider} or None,
    )


def _with_compiler(device: Device, options: BackendOptions) -> Device:
    if not (device.backend or device.provider):
        return device
    choice = choose_backends(runtime_options(Profile((device,)), options)).of(device.name)
    # Which domains it has is for the runtime to say, unless the profile says so.
    domains = device.domains or (CPU.domains if device.ops is None else frozenset())
    return replace(device, compiler=Compiler(choice), domains=domains)
