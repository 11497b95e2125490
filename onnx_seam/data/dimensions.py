"""Choose sizes for dynamic dimensions: the likeliest first, then others in case those do not run."""

from __future__ import annotations

import copy
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from onnx import NodeProto

from onnx_seam.backends.runner import Monitor
from onnx_seam.data.roles import InputRole
from onnx_seam.graph import protos
from onnx_seam.graph.index import Graph
from onnx_seam.graph.tensors import Dim, TensorSpec, Values
from onnx_seam.util.notation import evaluate_formula

Shapes = dict[str, tuple[int, ...]]
_LADDER = (16, 32, 64, 128, 224, 256, 288, 320, 384, 512, 576, 640, 1024, 2048, 16000, 80, 28, 8, 4, 3, 2)
_LARGEST_SIDE = 640
_LONGEST_FOR_A_CACHE = 128
_MOST_SEARCHED_ELEMENTS = 1 << 24


class SizeChoice(NamedTuple):
    batch: int
    length: int
    side: int  # of an image
    past: int  # tokens already in a cache
    spread: bool = True  # give different symbols different sizes
    rank: int = 2  # of an input that declares none
    summed: int | None = None  # which of three lengths is the sum of the other two


FIRST_RECIPES = (SizeChoice(2, 12, 64, 3), SizeChoice(3, 7, 96, 5), SizeChoice(2, 17, 128, 2))
VARIANTS = len(FIRST_RECIPES)


class Dimensions:
    """Dimensions with one key get one size. The key is the symbol, or the role of an unnamed one."""

    def __init__(
        self,
        declared: Mapping[str, TensorSpec],
        fixed: Mapping[str, TensorSpec],
        hints: Mapping[str, InputRole],
    ) -> None:
        self._shapes = {name: spec.leaf.shape for name, spec in fixed.items()}
        self._roles: dict[str, str] = {}
        self._pinned: dict[str, int] = {}
        self._keys: dict[str, list[str]] = {}
        self._needed: set[str] = set()  # the keys whose size a weight dictates
        self.caches = {
            name
            for name, shape in self._shapes.items()
            if shape and (hints[name].is_cache or re.search("past|cache", name.lower()))
        }
        self._has_a_window = any(hints[name].is_window for name in self.caches)
        masks = [name for name in declared if hints[name].role == "mask" and name not in self.caches]
        others = [name for name in declared if name not in self.caches and name not in masks]
        for name in (*others, *sorted(self.caches), *masks):
            self._assign(name, declared[name].leaf.shape, hints[name])

    def _assign(self, name: str, declared: tuple[Dim, ...] | None, hint: InputRole) -> None:
        shape = self._shapes[name] or ()
        self._keys[name] = keys = []
        for axis, size in enumerate(declared or shape):
            role = "fixed" if isinstance(size, int) else self._role(name, declared or shape, axis, hint)
            needed = hint.sizes.get(axis, hint.sizes.get(axis - len(shape)))
            if needed and role == "past":
                role = "fixed"
            unnamed = (
                f"{name}/{axis}" if needed or role == "fixed" else f"{role}/{0 if role == 'batch' else axis}"
            )
            keys.append(size if isinstance(size, str) else unnamed)
            self._roles.setdefault(keys[-1], role)
            self._needed.update(keys[-1:] if needed else ())
            if (pinned := shape[axis] if isinstance(shape[axis], int) else needed) is not None:
                self._pinned.setdefault(keys[-1], int(pinned))

    def _role(self, name: str, shape: tuple[Dim, ...], axis: int, hint: InputRole) -> str:
        symbol = str(shape[axis] or "").lower()
        is_sequence = re.search("seq|len|time|frame|token|sample|past", symbol)
        leading = axis == 0 and not is_sequence and (len(shape) > 1 or hint.role == "length")
        # A recurrent state is [layers, batch, width].
        in_state = (
            axis == 1 and len(shape) == 3 and not symbol and re.search("state|hidden|^[hc][0n]?$", name)
        )
        if "batch" in symbol or leading or (in_state and isinstance(shape[0], int)):
            return "batch"
        if name in self.caches:
            return "past"
        has_a_past = self._has_a_window or "past" in self._roles.values()
        if hint.role == "mask" and axis == len(shape) - 1 and has_a_past:
            return "total"
        return "side" if len(shape) >= 4 and hint.role != "mask" else "length"

    def pinned_to(self, given: Shapes) -> Dimensions:
        """Return dimensions in which the other inputs agree with these, and share their batch size."""
        other = copy.copy(self)
        other._pinned = dict(self._pinned)
        for name, shape in given.items():
            other._pinned.update(zip(self._keys[name], shape, strict=False))
        batches = [key for key, role in self._roles.items() if role == "batch"]
        known = [other._pinned[key] for name in given for key in self._keys[name] if key in batches]
        if known:
            other._pinned = dict.fromkeys(batches, known[0]) | other._pinned
        return other

    def free_axes(self, name: str) -> list[int]:
        """Return the dynamic axes of an input that are neither its batch nor dictated by a weight."""
        keys = enumerate(self._keys[name])
        return [
            at for at, key in keys if self._roles[key] not in ("batch", "fixed") and key not in self._needed
        ]

    def guessed(self, shapes: Shapes) -> tuple[dict[str, int], list[str]]:
        """Return the sizes that were only guesses: of each symbol, and the inputs that have unnamed ones."""
        symbols, unnamed = {}, []
        for name, declared in self._shapes.items():
            if declared is None:
                unnamed.append(name)
            for key, size, chosen in zip(self._keys[name], declared or (), shapes[name], strict=False):
                if key not in self._pinned and key == size:
                    symbols[key] = chosen
                elif key not in self._pinned and not isinstance(size, int):
                    unnamed.append(name)
        return symbols, list(dict.fromkeys(unnamed))

    def past_length(self, shapes: Shapes) -> int:
        past, total, new = (
            next((size for _, size in self._with_role(role, shapes)), 0)
            for role in ("past", "total", "length")
        )
        # Where every cache is a window, only the mask says how many tokens have gone by.
        return past if "past" in self._roles.values() else max(total - (new or 1), 0)

    def sequence_length(self, name: str, shapes: Shapes) -> int:
        """Return the length of the sequence that the input `name` measures."""

        def kinship(other: str) -> int:
            return sum(a == b for a, b in zip(name, other, strict=False))

        for role in ("length", "side"):
            if found := [(other, size) for other, size in self._with_role(role, shapes) if other != name]:
                return max(found, key=lambda item: kinship(item[0]))[1]
        others = [other for other, shape in shapes.items() if len(shape) > 1 and other != name]
        if not others:
            return FIRST_RECIPES[0].length
        shape = shapes[max(others, key=kinship)]
        is_time_major = shapes[name] and shape[0] != shapes[name][0] == shape[1]
        return shape[0 if is_time_major else 1]

    def _with_role(self, role: str, shapes: Shapes) -> Iterator[tuple[str, int]]:
        for name, keys in self._keys.items():
            yield from (
                (name, shapes[name][axis]) for axis, key in enumerate(keys) if self._roles[key] == role
            )

    def candidates(self, variant: int, other_sizes: Sequence[int]) -> list[SizeChoice]:
        """Return one recipe for each distinct set of shapes."""
        found: dict[tuple[Any, ...], SizeChoice] = {}
        first_largest = max(map(math.prod, self.shapes(FIRST_RECIPES[variant]).values()), default=0)
        recipes = list(_recipes(FIRST_RECIPES[variant], other_sizes))
        telling = "past" if "past" in self._roles.values() else "total"
        has_a_past = any(role == telling and key not in self._pinned for key, role in self._roles.items())
        for recipe in _for_a_cache(variant, recipes) if has_a_past else recipes:
            shapes = self.shapes(recipe)
            if max(map(math.prod, shapes.values()), default=0) <= max(_MOST_SEARCHED_ELEMENTS, first_largest):
                found.setdefault(tuple(shapes.values()), recipe)
        return list(found.values())

    def shapes(self, recipe: SizeChoice) -> Shapes:
        sizes, used = dict(self._pinned), dict.fromkeys(("length", "side"), 0)
        first: dict[str, int] = {}
        for key, role in self._roles.items():
            if key not in sizes and role != "total":
                sizes[key] = getattr(recipe, role)
                if role in used and recipe.spread:
                    sizes[key] += used[role] % 3 * (32 if role == "side" else 2)
                    used[role] += 1
            first.setdefault(role, sizes.get(key, 0))
        for key, role in self._roles.items():
            if key not in self._pinned and role == "total":
                sizes[key] = first.get("past", recipe.past) + first.get("length", first.get("side", 1))
            elif key not in self._pinned and not key.isidentifier():
                sizes[key] = evaluate_formula(key, sizes) or sizes[key]
        lengths = [key for key, role in self._roles.items() if role in used and key not in self._pinned]
        if recipe.summed is not None and len(lengths) == 3:
            sizes[lengths[recipe.summed]] = sum(sizes[key] for key in lengths) - sizes[lengths[recipe.summed]]
        unranked = (recipe.batch, *[recipe.length] * 3)[: recipe.rank]
        return {
            name: unranked
            if shape is None
            else tuple(
                s if isinstance(s, int) else sizes[k] for s, k in zip(shape, self._keys[name], strict=True)
            )
            for name, shape in self._shapes.items()
        }


def _for_a_cache(variant: int, recipes: list[SizeChoice]) -> list[SizeChoice]:
    """A fused attention may take any two of a batch, a prompt and a past, but not all three.

    So each of the three samples gives up another. The first gives up the batch, and the past only if it must.
    """
    first = recipes[0]
    even = first._replace(spread=False)
    if variant == 1:
        return recipes
    single, one_token = even._replace(batch=1), even._replace(length=1)
    likeliest = [single, one_token] if variant == 0 else [one_token, single]
    with_a_past = [recipe for recipe in recipes if recipe.past and recipe.length <= _LONGEST_FOR_A_CACHE]
    return [first, even, *likeliest, single._replace(length=1), *with_a_past, *recipes]


def _recipes(first: SizeChoice, other_sizes: Sequence[int]) -> Iterator[SizeChoice]:
    """Yield sizes above 1 before any that are 1, since those hide faults."""
    yield first
    for batch in (first.batch, 1):
        even = first._replace(batch=batch, spread=False)
        yield from (even, even._replace(past=0))
        yield from (even._replace(rank=rank) for rank in (1, 3, 4, 0))
        yield from (even._replace(summed=which) for which in range(3))
        for size in (*_LADDER, *other_sizes):
            yield even._replace(length=size, side=min(size, _LARGEST_SIDE))
        yield from (SizeChoice(size, size, size, size, spread=False) for size in (first.batch, 4, 8))
    for batch in (first.batch, 1):
        yield first._replace(batch=batch, length=1, spread=False)
    yield SizeChoice(1, 1, 1, 1, spread=False)


class Kernels:
    def __init__(self, graph: Graph) -> None:
        is_dynamic = not all(spec.is_static for spec in graph.inputs.values())
        nodes = (graph.nodes[index] for index in graph.live) if is_dynamic else ()
        pools = [node for node in nodes if protos.is_op(node, "MaxPool", "AveragePool", "LpPool")]
        self._least = [(Monitor(node.input[0], "Shape"), _least_sides(node)) for node in pools]
        self.gauges = [gauge for gauge, _ in self._least]

    def fit(self, outputs: Values) -> bool:
        return all(
            side >= least
            for gauge, leasts in self._least
            for side, least in zip(outputs.get(gauge.name, ())[2:], leasts, strict=False)
        )


def _least_sides(pool: NodeProto) -> list[int]:
    kernel = protos.attribute(pool, "kernel_shape", [])
    if protos.attribute(pool, "auto_pad", b"").startswith(b"SAME"):
        return []
    dilations = protos.attribute(pool, "dilations", [1] * len(kernel))
    pads = protos.attribute(pool, "pads", [0] * 2 * len(kernel))
    return [
        dilation * (size - 1) + 1 - sum(pads[axis :: len(kernel)])
        for axis, (size, dilation) in enumerate(zip(kernel, dilations, strict=False))
    ]
