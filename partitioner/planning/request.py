"""What the user asked of a split: checked once, with its files read once."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from onnx_seam.backends.compiler import Compiler
from onnx_seam.backends.hosts import holding_connections
from onnx_seam.backends.precision import Precision
from onnx_seam.chain.loader import Subgraph, read_subgraphs
from onnx_seam.graph.index import Graph
from onnx_seam.util.errors import SeamError
from onnx_seam.util.notation import Settings, parse_size, whole_number
from onnx_seam.util.option_groups import WEIGHT_PLACES, BackendOptions
from partitioner.options import BALANCES, Cuts, SplitOptions
from partitioner.planning.devices.profile import Device, Profile
from partitioner.planning.devices.reader import (
    profile_from_ops,
    profile_of_runtimes,
    read_profile,
    with_precisions,
)
from partitioner.planning.devices.runtimes import devices_named, with_runtimes
from partitioner.precision.formats import FP32


@dataclass(frozen=True)
class SizeGoal:
    """What `--parts`, `--max-size` and `--balance` ask for."""

    parts: int | None = None
    max_size: int | None = None
    balance: str = SplitOptions.balance
    counts_compiled: bool = False  # in a part's size, as with --compile


@dataclass(frozen=True)
class Request:
    """How to split: spelt out by `cuts` or `subgraphs`, or to be found from `profile` and `goal`.

    With a profile, `cuts` are extra boundaries.
    """

    cuts: Cuts | None = None
    subgraphs: list[Subgraph] | None = None
    profile: Profile | None = None
    goal: SizeGoal = SizeGoal()
    weights: str | None = None

    @property
    def has_real_device(self) -> bool:
        """Whether any device has a provider or a backend, on which its parts can be compiled and run."""
        return bool(self.profile and self.profile.compilers)

    @property
    def changes_values(self) -> bool:
        """Whether the parts will round otherwise than the source, so that their accuracy must be checked."""
        return self.has_real_device or bool(self.profile and self.profile.precisions)

    @contextlib.contextmanager
    def compilers_running(self) -> Iterator[Request]:
        """Start the devices' compilers for the block, so that an unusable one fails before any work.

        Yield the request with the limits that they declare.
        """
        if self.profile is None or not self.has_real_device:
            yield self
            return
        with holding_connections(), contextlib.ExitStack() as stack:
            devices = []
            for device in self.profile.devices:
                if device.compiler:
                    stack.callback(device.compiler.stop)
                    declared = device.compiler.description
                    _require_precisions(device, device.compiler)
                    is_static = device.static_shapes or declared.static_shapes
                    device = replace(device.with_max_opset(declared.max_opset), static_shapes=is_static)
                devices.append(device)
            yield replace(self, profile=replace(self.profile, devices=tuple(devices)))


def _require_precisions(device: Device, compiler: Compiler) -> None:
    """Refuse a precision that a device is known not to have."""
    declared = compiler.description.precisions
    for precision in device.precisions:
        lacks_float32 = precision == FP32 and compiler.precision in (Precision.FLOAT16, Precision.BFLOAT16)
        if lacks_float32 or (declared and precision not in declared):
            has = f"only in {', '.join(declared)}" if declared else f"float32 in {compiler.precision}"
            raise SeamError(
                f"{device.name} has no {precision}: {compiler.name} computes {has}",
                f"Leave {precision} out of --precision. A node that needs it then goes to the CPU.",
            )


def read_request(
    options: SplitOptions, source: Graph, backends: BackendOptions | None = None, precision: Settings = None
) -> Request:
    """Validate the options of a split, and read the profile or the list of subgraphs that they name.

    `source` tells a profile's custom ops from its typing mistakes.
    """
    if options.weights not in (None, *WEIGHT_PLACES):
        raise SeamError(f"--weights is {options.weights!r}", f"Choose from {', '.join(WEIGHT_PLACES)}.")
    backends = backends or BackendOptions()
    request = _where_to_split(options, source, devices_named(backends), has_precisions=bool(precision))
    profile = request.profile or (Profile() if precision else None)
    profile = profile and with_precisions(with_runtimes(profile, backends), precision)
    return replace(request, profile=profile, weights=options.weights)


def _where_to_split(
    options: SplitOptions, source: Graph, runtime_devices: list[str], *, has_precisions: bool
) -> Request:
    """Build the request from the flags that say where to split, and refuse those that conflict."""
    goal = _read_goal(options)
    devices = Path(options.devices) if options.devices else None
    is_listed = devices is not None and devices.suffix.lower() == ".txt"
    by_device, by_size = devices or options.ops or runtime_devices, goal.parts or goal.max_size
    if options.cuts is None and not (by_device or by_size or has_precisions):
        raise SeamError(
            "nothing says where to split", "Give --cuts, --parts, --max-size, --ops, --devices or --provider."
        )
    if devices and options.ops:
        raise SeamError("--devices and --ops both describe the devices", "Give one of them.")
    if options.cuts is not None and by_size:
        raise SeamError(
            "named cuts cannot be combined with --parts or --max-size",
            "Either name the cuts, or let them be chosen. A profile's max_size does combine with them.",
        )
    if is_listed and (by_size or options.cuts is not None):
        raise SeamError(
            "a list of subgraphs cannot be combined with --cuts, --parts or --max-size",
            "The list already says where each part ends. Leave the other flag out.",
        )
    if is_listed and runtime_devices:
        raise SeamError(
            f"{devices} fixes where each node runs, so no provider can be asked",
            "Give the provider to verify instead.",
        )
    if is_listed and has_precisions:
        raise SeamError(
            f"{devices} fixes each part, so no precision can be chosen", "Describe the devices with --ops."
        )
    if options.ops:
        return Request(options.cuts, profile=profile_from_ops(options.ops, source), goal=goal)
    if devices is None and runtime_devices:
        return Request(options.cuts, profile=profile_of_runtimes(runtime_devices, source), goal=goal)
    if devices is None:
        return Request(profile=Profile(), goal=goal) if options.cuts is None else Request(options.cuts)
    if is_listed:
        return Request(subgraphs=read_subgraphs(devices))
    return Request(options.cuts, profile=read_profile(devices, source, runtime_devices), goal=goal)


def _read_goal(options: SplitOptions) -> SizeGoal:
    if options.balance not in BALANCES:
        raise SeamError(f"cannot balance {options.balance!r}", "Choose weights or compute.")
    return SizeGoal(
        None if options.parts is None else whole_number(options.parts, "--parts", 1),
        None if options.max_size is None else parse_size(options.max_size),
        options.balance,
    )
