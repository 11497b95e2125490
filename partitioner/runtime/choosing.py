"""Which backend runs each device's parts."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from partitioner.common.errors import SeamError, quoted
from partitioner.common.notation import Settings, as_list, split_list, whole_number
from partitioner.options.shared import OPTIMIZATION_LEVELS, BackendOptions
from partitioner.runtime.backend import Backend, BackendChoice, Packing
from partitioner.runtime.registry import abilities_of, create_backend, default_choice

EVERY_DEVICE = ""
_PROVIDER = re.compile(r"[A-Za-z]:[\\/][^:]*|[^:]*")  # a provider's name, or a library's path
_DEVICE_LIST = re.compile(r"([^=:]+)(?:[:,]|$)")  # the words before the first KEY=VALUE


@dataclass(frozen=True)
class Backends:
    """`baseline` runs the source; `choices` are by device."""

    baseline: BackendChoice
    choices: Mapping[str, BackendChoice]

    @property
    def general(self) -> BackendChoice:
        return self.choices[EVERY_DEVICE]

    def of(self, device: str) -> BackendChoice:
        return self.choices.get(device, self.general)

    def with_packing(self, packing: Packing, *, is_for_speed: bool = False) -> Backends:
        def changed(choice: BackendChoice) -> BackendChoice:
            return replace(choice, packing=packing, is_for_speed=is_for_speed)

        return Backends(changed(self.baseline), {name: changed(each) for name, each in self.choices.items()})

    def create(self) -> dict[BackendChoice, Backend]:
        """Fail now, before any work, if one cannot be used."""
        return {
            choice: create_backend(choice)
            for choice in dict.fromkeys((*self.choices.values(), self.baseline))
        }

    def check_devices(self, devices: Collection[str]) -> None:
        for device in self.choices.keys() - {EVERY_DEVICE, *devices}:
            raise SeamError(
                f"a backend or provider is set for {device!r}, but no part is on that device",
                f"The devices are {quoted(sorted(devices))}. For every part, leave out '{device}='.",
            )


def choose_backends(options: BackendOptions) -> Backends:
    level = options.graph_optimization
    if level not in OPTIMIZATION_LEVELS:
        raise SeamError(
            f"unknown graph optimisation {level!r}", f"Choose from {', '.join(OPTIMIZATION_LEVELS)}."
        )
    threads = whole_number(options.threads, "--threads", 1)
    baseline = replace(default_choice(options.custom_ops), threads=threads)
    names, providers = by_device(options.backend), by_device(options.provider)
    general = names.get(EVERY_DEVICE, baseline.name)
    choices = {}
    for device in dict.fromkeys((EVERY_DEVICE, *names, *providers)):
        name = names.get(device, general)
        inherited = providers.get(EVERY_DEVICE, "") if name == general else ""
        text = providers.get(device, inherited)
        chosen = next(_PROVIDER.finditer(text))[0]
        listed = text[len(chosen) + 1 :]
        can = abilities_of(name)
        if chosen.strip().upper() in can.combiners and (devices := _DEVICE_LIST.match(listed)):
            chosen, listed = f"{chosen.strip()}:{devices[1].replace(' ', '')}", listed[devices.end() :]
        if not listed and chosen.lower() in can.default_providers:
            chosen = ""
        choices[device] = replace(
            baseline,
            name=name,
            provider=chosen.strip() or None,
            options=tuple(map(_option, split_list(listed))),
            optimization=level if can.optimises_graphs else "off",
            # Asking another backend for custom ops is an error, but one device may leave them to the rest.
            custom_ops=baseline.custom_ops if can.loads_custom_ops or name == general else (),
        )
    return Backends(baseline, choices)


def by_device(settings: Settings) -> dict[str, str]:
    if settings is None or isinstance(settings, Mapping):
        return {device: str(value) for device, value in (settings or {}).items()}
    found = {}
    for item in as_list(settings):
        match = re.fullmatch(r"\s*(?:([\w-]+)\s*=)?\s*(.*?)\s*", item, re.DOTALL)
        assert match is not None
        found[match[1] or EVERY_DEVICE] = match[2]
    return found


def _option(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals:
        raise SeamError(
            f"the provider option {text!r} has no value", "Write it as --provider CUDA:device_id=1"
        )
    return key.strip(), value.strip()
