"""Say what `partition` checked on the devices, and with which flags `verify` repeats that."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from partitioner.options.declaring import Group
from partitioner.options.shared import BackendOptions, ImageOptions, InputOptions, LimitOptions
from partitioner.options.spelling import flags_of
from partitioner.parts.manifest import LIMITS_FILE_NAME, Manifest
from partitioner.parts.part import Part
from partitioner.parts.presets import preset_elsewhere
from partitioner.planning.devices.profile import Profile
from partitioner.planning.devices.runtimes import runtime_options

if TYPE_CHECKING:
    from partitioner.planning.accuracy.target import Target


@dataclass(frozen=True)
class Checked:
    parts: list[Part]
    profile: Profile | None
    running: BackendOptions
    limits: LimitOptions
    inputs: InputOptions
    images: ImageOptions
    target: Target | None

    def added_to(self, manifest: Manifest, output: Path, folder: Path | None) -> Manifest:
        """Any file that the flags name is written into `folder`, which is to become `output`."""
        used = {part.device for part in manifest.parts}
        devices = (
            tuple(device for device in self.profile.devices if device.name in used) if self.profile else ()
        )
        groups: list[Group] = [runtime_options(Profile(devices), self.running)]
        notes = [
            f"{device.compiler.name} loaded every {device.name} part with fallback forbidden."
            for device in devices
            if device.compiler
        ]
        warnings = [
            f"{device} got no part, so nothing runs on {compiler.name}"
            for device, compiler in (self.profile.compilers if self.profile else {}).items()
            if device not in used
        ]
        if target := self.target:
            limits = self.limits
            if target.limits_file:
                limits = LimitOptions(config=output / LIMITS_FILE_NAME)
                notes.append(
                    f"Some boundaries are noisier than the outputs may be, so verify needs {limits.config}."
                )
                if folder:
                    (folder / LIMITS_FILE_NAME).write_bytes(target.limits_file.encode())
            groups += [limits, replace(self.inputs, samples=target.samples_if_not_all), self.images]
            notes += target.notes()
            warnings += target.warnings()
        elif preset := self._preset():
            groups.append(LimitOptions(config=preset))
            notes.append(
                f"Accuracy was not checked, and the preset {preset} is loose. For a limit, give --min-sqnr."
            )
        return replace(
            manifest,
            notes=[*manifest.notes, *notes],
            warnings=[*manifest.warnings, *warnings],
            verify_flags=flags_of(groups),
        )

    def _preset(self) -> str | None:
        compilers = self.profile.compilers if self.profile else {}
        return preset_elsewhere(
            (part, compilers[part.device].choice) for part in self.parts if part.device in compilers
        )
