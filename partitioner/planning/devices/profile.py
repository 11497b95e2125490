"""A description of the devices that will run a model's parts."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from onnx_seam.backends.compiler import Compiler
from onnx_seam.chain.manifest import FALLBACK_DEVICE
from onnx_seam.util.messages import Kind, Message
from partitioner.precision.formats import INTEGER_TYPES

ANY_DOMAIN = "*"
OpKey = tuple[str, str]  # domain, op type


class Limit(NamedTuple):
    """The values that a device allows for each element of an attribute."""

    least: float | None = None
    most: float | None = None
    among: tuple[float | str, ...] | None = None

    def allows(self, value: object) -> bool:
        # A float attribute is a float32, so 0.1 in a profile must be read as one too.
        def rounded(limit: Any) -> Any:
            return (
                float(np.float32(limit)) if isinstance(value, float) and isinstance(limit, float) else limit
            )

        if self.among is not None:
            return value in map(rounded, self.among)
        if not isinstance(value, int | float):
            return False
        return (self.least is None or value >= rounded(self.least)) and (
            self.most is None or value <= rounded(self.most)
        )

    def __str__(self) -> str:
        if self.among is not None:
            return " or ".join(map(str, self.among))
        ends = (("at least", self.least), ("at most", self.most))
        return " and ".join(f"{words} {end}" for words, end in ends if end is not None)


@dataclass(frozen=True)
class Device:
    """One device of a profile: which nodes it runs, and what its parts may be like."""

    name: str
    ops: frozenset[OpKey] | None = None  # None: every op of its domains
    deny: frozenset[OpKey] = frozenset()
    domains: frozenset[str] = frozenset()  # beyond the standard one
    dtypes: frozenset[int] | None = None
    max_rank: int | None = None
    static_shapes: bool = False
    attributes: Mapping[str, Mapping[str, Limit]] = field(default_factory=dict)
    constant_inputs: Mapping[str, frozenset[int]] = field(default_factory=dict)  # positions, by op type
    max_opset: int | None = None
    max_size: int | None = None
    max_parts: int | None = None
    min_island: int = 1
    pins: tuple[str, ...] = ()
    precisions: tuple[str, ...] = ()  # cheapest first; with none, nodes stay as they are
    precision_pins: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # by precision
    times: Mapping[str, float] = field(default_factory=dict)  # by op type, or "default"
    backend: str | None = None  # spelt as in the flag, like the next
    provider: str | None = None
    python: str | None = None  # only ever from the flag
    compiler: Compiler | None = None  # made from those three

    def with_max_opset(self, limit: int | None) -> Device:
        """Return the device under a further limit on its opset, of which the lower holds."""
        return replace(self, max_opset=min(filter(None, (self.max_opset, limit)), default=None))

    def lists(self, op_type: str) -> bool:
        """Tell whether a standard op is among its ops, leaving other limits aside."""
        return ("", op_type) not in self.deny and (self.ops is None or ("", op_type) in self.ops)

    @property
    def quantizes(self) -> bool:
        return any(precision in INTEGER_TYPES for precision in self.precisions)

    @property
    def float_precisions(self) -> tuple[str, ...]:
        return tuple(precision for precision in self.precisions if precision not in INTEGER_TYPES)

    @property
    def all_pins(self) -> list[str]:
        """The patterns of the nodes that are pinned to the device, or to one of its precisions."""
        return [*self.pins, *(pattern for patterns in self.precision_pins.values() for pattern in patterns)]

    @property
    def denies_constants(self) -> bool:
        return ("", "Constant") in self.deny

    def time(self, op_type: str) -> float | None:
        return self.times.get(op_type, self.times.get("default"))


CPU = Device(FALLBACK_DEVICE, domains=frozenset([ANY_DOMAIN]))


@dataclass(frozen=True)
class Profile:
    """The devices of a split in priority order, of which the last is the fallback, and their joint limits."""

    devices: tuple[Device, ...] = (CPU,)
    max_parts: int | None = None
    time_per_tensor: float = 0
    time_per_mb: float = 0
    warnings: tuple[Message, ...] = ()
    is_samsung: bool = False

    @property
    def quota_key(self) -> str:
        """What the user's file calls the most parts allowed."""
        return "max_subgraphs" if self.is_samsung else "max_parts"

    @property
    def max_opset(self) -> int | None:
        """The newest opset that some accelerator takes, beyond which no rewrite can help. None for any."""
        limits = [device.max_opset for device in self.accelerators or self.devices]
        return max(filter(None, limits)) if all(limits) else None

    @property
    def accelerators(self) -> tuple[Device, ...]:
        return self.devices[:-1]

    @property
    def compilers(self) -> dict[str, Compiler]:
        return {device.name: device.compiler for device in self.devices if device.compiler}

    @property
    def quantizes(self) -> bool:
        return any(device.quantizes for device in self.devices)

    @property
    def precisions(self) -> set[str]:
        """The precisions that any device was given."""
        return {precision for device in self.devices for precision in device.precisions}

    @property
    def fallback(self) -> Device:
        return self.devices[-1]

    def without_quantizing(self) -> Profile:
        """Return the devices in floats wherever they have any, in which they take the most nodes."""
        devices = (
            replace(
                each,
                precisions=each.float_precisions[-1:] or each.precisions,
                pins=tuple(each.all_pins),
                precision_pins={},
            )
            for each in self.devices
        )
        return replace(self, devices=tuple(devices))

    def transfer_time(self, size: int) -> float:
        """Return how long a tensor of so many bytes takes to reach another device."""
        return self.time_per_tensor + self.time_per_mb * size / 10**6

    def __getitem__(self, name: str) -> Device:
        return next(device for device in self.devices if device.name == name)


class Rejection(Kind):
    """Why a node is not on a device."""

    # The device cannot run the node.
    DENIED = "{op} is denied"
    NOT_LISTED = "{op} is not among its ops"
    DOMAIN = "{domain} is not among its domains"
    ATTRIBUTE = "{op} {attribute} is {value}, and must be {limit}"
    NOT_CONSTANT = "input {position} of {op} is not a constant"
    DTYPE = "{dtype} is not among its dtypes"
    RANK = "rank {rank} is over its limit of {limit}"
    DYNAMIC = "a shape is dynamic (--shape or --dim may fix it)"
    IN_BODY = "in a body of {op}, {reason}"
    OPSET = "{op} cannot be lowered to opset {opset}: {why}"
    ONCE_LOWERED = "with {op} lowered to opset {opset}, {reason}"
    NO_PRECISION = "{why}"
    # Its compiler says so.
    UNSUPPORTED = "{compiler} does not take this {op}"
    UNSUPPORTED_DYNAMIC = "{compiler} does not take this {op}, whose shapes are not fixed"
    EXPLAINED = "{compiler} does not take this {op}: {why}"
    COMPILE_FAILURE = "{compiler} fails to compile {ops}: {words}"
    RUN_FAILURE = "{compiler} fails to run {ops}: {words}"
    # It could, but the model's outputs would then miss their limit.
    FLOAT16_OVERFLOW = "its values are too large for float16"
    INT32_OVERFLOW = "its integers are too large for int32"
    OVER_LIMIT_ALONE = "this {op} alone costs more accuracy than the limit allows"
    FUSION_ERROR = "this {op} and its neighbours are inaccurate when compiled together"
    MOST_SENSITIVE = "it adds the most error for its compute"
    ROUNDING = "its rounding adds the most error for its compute"
    WORSE_ON_DEVICE = "in a cheaper precision, the device computes it far less accurately than the CPU"
    TOO_LITTLE_WORK = "too little work between nodes that were moved for accuracy"
    INACCURATE = "nothing less met the accuracy limit"
    # It could, but the plan would then break a limit, or be slower.
    TOO_LARGE = "over its size cap of {cap}"
    SLOWER = "slower, once transfers are counted"
    IDLE = "it would be in a part that only moves data"
    SMALL_ISLAND = "in an island of fewer than {least} nodes"
    FOR_MIN_ISLAND = "given up to meet the min_island of {owner} ({least})"
    OVER_QUOTA = "beyond the {key} of {owner} ({most})"


class FallbackReason(NamedTuple):
    """How a node came to a device other than the first. With no rejections, a pin sent it there."""

    device: str
    rejections: dict[str, Message]  # by each device that was tried before

    def __str__(self) -> str:
        return format_rejections(self.rejections) or f"pinned to {self.device}"


def format_rejections(rejections: dict[str, Message]) -> str:
    """Join each device's reason into one line."""
    return "; ".join(f"{device}: {reason}" for device, reason in rejections.items())
