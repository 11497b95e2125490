"""How the model was divided: what each part holds, and what passes between the parts."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Link:
    """A tensor at the edge of a part. Parts are given by their place in the chain."""

    tensor: str
    type: str
    bytes: int | None  # in the sample where it was largest
    maker: int | None  # None for an input of the model, and for a tensor that nothing makes
    is_input: bool
    is_output: bool
    readers: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class Contents:
    ops: list[tuple[str, int]]  # the commonest first
    weight_bytes: int
    fallbacks: list[str]  # why its nodes are not on an earlier device
    rewrites: list[str]


@dataclass(frozen=True)
class Plan:
    parts: list[Contents]  # in the order of the result's parts
    links: list[Link]
    compute_shares: dict[str, float]  # by device, as `partition` estimated them
