"""Arithmetic on shapes whose sizes may be dynamic."""

from __future__ import annotations

import math
from collections.abc import Iterable

from onnx_seam.graph.tensors import Shape


def permuted(shape: Shape, order: Iterable[int]) -> Shape:
    return tuple(shape[axis] for axis in order)


def product(sizes: Shape) -> int | None:
    """Multiply sizes, or return None if any of them is dynamic."""
    known = [size for size in sizes if isinstance(size, int)]
    return math.prod(known) if len(known) == len(sizes) else None


def count_dynamic(sizes: Shape) -> int:
    return sum(not isinstance(size, int) for size in sizes)


def merge_axes(*groups: Shape) -> Shape:
    """Return the shape that has one axis for each group of sizes. A lone axis keeps its symbol."""
    return tuple(group[0] if len(group) == 1 else product(group) for group in groups)


def reshape_target(old: Shape, new: Shape) -> list[int] | None:
    """Return the constant shape of a Reshape, if it has one. Dynamic sizes that stay in place are 0.

    A lone one may be -1. Beside a size that may be 0, as any dynamic one may, -1 has no answer.
    """
    sizes = [size if isinstance(size, int) else -1 for size in new]
    for axis, (before, after) in enumerate(zip(old, new, strict=False)):
        if before != after or before is None:
            break
        sizes[axis] = max(sizes[axis], 0)
    return None if 0 in new or (-1 in sizes and count_dynamic(new) > 1) else sizes


def around_dynamic(shape: Shape) -> list[int | str | None]:
    """Return the dynamic sizes in order, with the product of the fixed ones before, between and after."""
    found: list[int | str | None] = []
    fixed = 1
    for size in shape:
        found, fixed = (found, fixed * size) if isinstance(size, int) else ([*found, fixed, size], 1)
    return [*found, fixed]
