"""Why a node does not go to a device."""

from __future__ import annotations

from typing import NamedTuple

from partitioner.common.reasons import Kind, Reason


class Rejection(Kind):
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
    # Its compiler says so.
    NOT_TAKEN = "{compiler} does not take this {op}"
    NOT_TAKEN_DYNAMIC = "{compiler} does not take this {op}, whose shapes are not fixed"
    CHOKES = "{compiler} fails to compile {ops}: {words}"
    # It could, but the model's outputs would then miss their limit.
    OVERFLOWS = "its values are too large for float16"
    NARROWED = "its integers are too large for int32"
    RUINOUS = "this {op} alone costs more accuracy than the limit allows"
    IN_CONCERT = "this {op} and its neighbours are inaccurate when compiled together"
    NOISY = "it adds the most error for its compute"
    LEFT_OVER = "too little work between nodes that were moved for accuracy"
    INACCURATE = "nothing less met the accuracy limit"
    # It could, but the plan would then break a limit, or be slower.
    TOO_LARGE = "over its size cap of {cap}"
    SLOWER = "slower, once transfers are counted"
    IDLE = "it would be in a part that only moves data"
    SMALL_ISLAND = "in an island of fewer than {least} nodes"
    FOR_ISLAND = "given up to meet the min_island of {owner} ({least})"
    SURPLUS = "beyond the {key} of {owner} ({most})"


class Detour(NamedTuple):
    """How a node came to a device other than the first. With no rejections, a pin sent it there."""

    device: str
    rejections: dict[str, Reason]  # by each device that was tried before

    def __str__(self) -> str:
        return listed(self.rejections) or f"pinned to {self.device}"


def listed(rejections: dict[str, Reason]) -> str:
    return "; ".join(f"{device}: {reason}" for device, reason in rejections.items())
