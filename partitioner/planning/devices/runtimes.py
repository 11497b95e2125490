"""Give a profile's devices their compilers, from `--backend`, `--provider` and `--python`."""

from __future__ import annotations

from dataclasses import replace

from onnx_seam.backends.compiler import Compiler
from onnx_seam.backends.registry import EVERY_DEVICE, by_device, choose_backends
from onnx_seam.util.errors import SeamError
from onnx_seam.util.messages import command_line, did_you_mean, quoted
from onnx_seam.util.option_groups import BackendOptions
from partitioner.planning.devices.profile import CPU, Device, Profile


def devices_named(options: BackendOptions) -> list[str]:
    """Return the devices that the flags give a runtime, in their order."""
    names: list[str] = []
    for flag, settings in (
        ("--provider", options.provider),
        ("--backend", options.backend),
        ("--python", options.python),
    ):
        found = by_device(settings)
        if EVERY_DEVICE in found:
            raise SeamError(
                f"{flag} {found[EVERY_DEVICE]} names no device",
                f"Write it as {command_line(flag, f'npu={found[EVERY_DEVICE]}')}",
            )
        names += found
    return list(dict.fromkeys(names))


def with_runtimes(profile: Profile, options: BackendOptions) -> Profile:
    """Apply `--backend` and `--provider` to the profile, and give the devices their compilers.

    A device that either flag names takes nothing from the profile's own `backend` and `provider`.
    """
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
        if device.name in backends | providers
        else device
        for device in profile.devices
    ]
    devices = [replace(device, python=by_device(options.python).get(device.name)) for device in devices]
    return replace(profile, devices=tuple(_with_compiler(device, options) for device in devices))


def runtime_options(profile: Profile, options: BackendOptions) -> BackendOptions:
    """Return the options with which `verify` runs each part where it was compiled."""
    return replace(
        options,
        backend={device.name: device.backend for device in profile.devices if device.backend} or None,
        provider={device.name: device.provider for device in profile.devices if device.provider} or None,
        python={device.name: device.python for device in profile.devices if device.python} or None,
    )


def _with_compiler(device: Device, options: BackendOptions) -> Device:
    """Give a device the compiler that its backend, provider and Python name, if it has any of those."""
    if not (device.backend or device.provider or device.python):
        return device
    # It is asked about the nodes as they are, and tries an optimised graph as well.
    options = replace(runtime_options(Profile((device,)), options), graph_optimization="off")
    choice = choose_backends(options).of(device.name)
    # Which domains it has is for the runtime to say, unless the profile says so.
    domains = device.domains or (CPU.domains if device.ops is None else frozenset())
    return replace(device, compiler=Compiler(choice), domains=domains)
