"""Choose sizes for dynamic dimensions: the likeliest first, then others in case those do not run."""

from __future__ import annotations

import copy
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from onnx_seam.data.caches import CACHE_NAME, ENCODER_NAME, Update
from onnx_seam.data.roles import InputRole
from onnx_seam.graph.tensors import Dim, TensorSpec, is_float
from onnx_seam.util.notation import evaluate_formula

Shapes = dict[str, tuple[int, ...]]
_USUAL_SIZES = (16, 32, 64, 128, 224, 256, 288, 320, 384, 512, 576, 640, 1024, 2048, 16000, 80, 28)
_LARGEST_SIDE = 640
_LONGEST_FOR_A_CACHE = 128
_MAX_SEARCHED_ELEMENTS = 1 << 24


class SizeChoice(NamedTuple):
    """A size for each kind of dynamic dimension, from which the shapes of all the inputs follow."""

    batch: int
    length: int
    side: int  # of an image
    past: int  # tokens already in a cache
    spread: bool = True  # give different symbols different sizes
    rank: int = 2  # of an input that declares none
    summed: int | None = None  # which of three lengths is the sum of the other two


FIRST_CHOICES = (SizeChoice(2, 12, 64, 3), SizeChoice(3, 7, 96, 5), SizeChoice(2, 17, 128, 2))
VARIANTS = len(FIRST_CHOICES)  # sample `index` has the sizes of variant `index % VARIANTS`


def find_sequence(data: Mapping[str, TensorSpec]) -> tuple[str, int] | None:
    """Return the first of these inputs that has a sequence of tokens or frames, and the axis of that."""
    for name, spec in data.items():
        shape = spec.shape or ()
        # With two axes, floats are a batch of single frames unless the second is open.
        is_sequence = len(shape) == 2 and not (is_float(spec.dtype) and isinstance(shape[1], int))
        if (is_sequence or len(shape) in (3, 4)) and not ENCODER_NAME.search(name):
            return name, 2 if len(shape) == 4 else 1  # states that are split by head have those first
    return None


class Dimensions:
    """Groups the inputs' dimensions by which must be equal, and turns a SizeChoice into shapes.

    Dimensions with one key get one size. The key is the symbol, or else comes from the dimension's kind.
    `declared` has the model's own shapes, and `fixed` those with the user's sizes too. A prompt leaves room
    in a cache of fixed size for `later_tokens` more.
    """

    def __init__(
        self,
        declared: Mapping[str, TensorSpec],
        fixed: Mapping[str, TensorSpec],
        roles: Mapping[str, InputRole],
        later_tokens: int = 0,
    ) -> None:
        self._shapes = {name: spec.leaf.shape for name, spec in fixed.items()}
        self._kinds: dict[str, str] = {}  # by key
        self._pinned: dict[str, int] = {}  # by key: the sizes that are already decided
        self._keys: dict[str, list[str]] = {}  # by input: one for each axis
        self._set_by_weights: set[str] = set()  # the keys whose size a weight dictates
        self.caches = {
            name
            for name, shape in self._shapes.items()
            if shape and (roles[name].cache or CACHE_NAME.search(name)) and not roles[name].count
        }
        uses = {name: cache for name in self.caches if (cache := roles[name].cache)}
        self._has_fixed_cache = any(
            roles[name].sizes.get(c.axis, roles[name].sizes.get(-2)) for name, c in uses.items()
        )
        masks = [name for name in declared if roles[name].kind == "mask" and name not in self.caches]
        others = [name for name in declared if name not in self.caches and name not in masks]
        for name in (*others, *sorted(self.caches), *masks):
            self._assign(name, declared[name].leaf.shape, roles[name])
        self._later_tokens = later_tokens
        self.sequence = find_sequence({name: declared[name] for name in others if not roles[name].count})
        # The most tokens that the caches hold, if they are filled by a count and do not grow.
        counts = [role.count for role in roles.values() if role.count and role.count.addresses_cache]
        filled = (
            self._keys[name][cache.axis] for name, cache in uses.items() if cache.update != Update.WHOLE
        )
        sizes = [*map(self._pinned.get, filled), *(count.limit for count in counts)] if counts else []
        grows = any(kind == "past" and key not in self._pinned for key, kind in self._kinds.items())
        self.capacity = None if grows else min(filter(None, sizes), default=None)
        # The same for any cache of fixed size. Where its axis is not known, its mask is about as long.
        keys = [self._keys[name][cache.axis] for name, cache in uses.items()]
        keys = keys or [self._keys[name][-1] for name in masks if self.caches and self._keys[name]]
        fixed_rows = (self._pinned.get(key) for key in keys if "past" not in self._kinds.values())
        self._rows = self.capacity or min(filter(None, fixed_rows), default=None)

    def _assign(self, name: str, declared: tuple[Dim, ...] | None, role: InputRole) -> None:
        """Give each axis of an input its key and its kind, and pin the sizes that are already known."""
        shape = self._shapes[name] or ()
        self._keys[name] = keys = []
        for axis, size in enumerate(declared or shape):
            kind = "fixed" if isinstance(size, int) else self._kind_of(name, declared or shape, axis, role)
            needed = role.sizes.get(axis, role.sizes.get(axis - len(shape)))
            if needed and kind == "past":
                kind = "fixed"
            unnamed = (
                f"{name}/{axis}" if needed or kind == "fixed" else f"{kind}/{0 if kind == 'batch' else axis}"
            )
            keys.append(size if isinstance(size, str) else unnamed)
            self._kinds.setdefault(keys[-1], kind)
            self._set_by_weights.update(keys[-1:] if needed else ())
            if (pinned := shape[axis] if isinstance(shape[axis], int) else needed) is not None:
                self._pinned.setdefault(keys[-1], int(pinned))

    def _kind_of(self, name: str, shape: tuple[Dim, ...], axis: int, role: InputRole) -> str:
        """Guess what a dynamic axis is: batch, length, side, past, or total (past plus length)."""
        symbol = str(shape[axis] or "").lower()
        is_sequence = re.search("seq|len|time|frame|token|sample|past", symbol)
        leading = axis == 0 and not is_sequence and (len(shape) > 1 or role.kind == "length")
        # A recurrent state is [layers, batch, width].
        in_state = (
            axis == 1 and len(shape) == 3 and not symbol and re.search("state|hidden|^[hc][0n]?$", name)
        )
        if "batch" in symbol or leading or (in_state and isinstance(shape[0], int)):
            return "batch"
        if name in self.caches:
            return "past"
        has_a_past = self._has_fixed_cache or "past" in self._kinds.values()
        if role.kind == "mask" and axis == len(shape) - 1 and has_a_past:
            return "total"
        return "side" if len(shape) >= 4 and role.kind != "mask" else "length"

    def pinned_to(self, given: Shapes) -> Dimensions:
        """Return dimensions in which the other inputs agree with these, and share their batch size."""
        other = copy.copy(self)
        other._pinned = dict(self._pinned)
        for name, shape in given.items():
            other._pinned.update(zip(self._keys[name], shape, strict=False))
        batches = [key for key, kind in self._kinds.items() if kind == "batch"]
        known = [other._pinned[key] for name in given for key in self._keys[name] if key in batches]
        if known:
            other._pinned = dict.fromkeys(batches, known[0]) | other._pinned
        return other

    def has_free_length(self, name: str) -> bool:
        return any(self._kinds[key] == "length" and key not in self._pinned for key in self._keys[name])

    def is_batch(self, name: str, axis: int) -> bool:
        return self._kinds[self._keys[name][axis]] == "batch"

    def free_axes(self, name: str) -> list[int]:
        """Return the dynamic axes of an input that are neither its batch nor dictated by a weight."""
        keys = enumerate(self._keys[name])
        return [
            at
            for at, key in keys
            if self._kinds[key] not in ("batch", "fixed") and key not in self._set_by_weights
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

    def new_length(self, shapes: Shapes) -> int:
        """Return how many tokens these shapes add to a cache."""
        return shapes[self.sequence[0]][self.sequence[1]] if self.sequence else 1

    def past_length(self, shapes: Shapes, number: int) -> int:
        """Return how many tokens sample `number`, with these shapes, has in the cache before the new ones."""
        new = self.new_length(shapes)
        if self._rows and (self.capacity or "total" not in self._kinds.values()):
            # The variants have it half full, empty, and then full.
            return max(self._rows - new, 0) * (1, 0, 2)[number % VARIANTS] // 2
        past, total = (
            next((size for _, size in self._sizes_of_kind(kind, shapes)), 0) for kind in ("past", "total")
        )
        # Where every cache is a window, only the mask says how many tokens have gone by.
        return past if "past" in self._kinds.values() else max(total - new, 0)

    def has_prompts_after_a_past(self, shapes: Shapes, number: int) -> bool:
        """Tell whether these shapes have a batch, several new tokens and past ones, all at once."""
        batch = next((size for _, size in self._sizes_of_kind("batch", shapes)), 1)
        return batch > 1 and self.new_length(shapes) > 1 and self.past_length(shapes, number) > 0

    def sequence_length(self, name: str, shapes: Shapes) -> int:
        """Return the length of the sequence that the input `name` measures."""

        def name_similarity(other: str) -> int:
            return sum(a == b for a, b in zip(name, other, strict=False))

        for kind in ("length", "side"):
            if found := [(other, size) for other, size in self._sizes_of_kind(kind, shapes) if other != name]:
                return max(found, key=lambda item: name_similarity(item[0]))[1]
        others = [other for other, shape in shapes.items() if len(shape) > 1 and other != name]
        if not others:
            return FIRST_CHOICES[0].length
        shape = shapes[max(others, key=name_similarity)]
        is_time_major = shapes[name] and shape[0] != shapes[name][0] == shape[1]
        return shape[0 if is_time_major else 1]

    def _sizes_of_kind(self, kind: str, shapes: Shapes) -> Iterator[tuple[str, int]]:
        """Yield the input and the size of each axis of this kind."""
        for name, keys in self._keys.items():
            yield from (
                (name, shapes[name][axis]) for axis, key in enumerate(keys) if self._kinds[key] == kind
            )

    def candidates(self, variant: int, other_sizes: Sequence[int]) -> list[SizeChoice]:
        """Return the choices to try for a variant, likeliest first: one for each distinct set of shapes."""
        found: dict[tuple[Any, ...], SizeChoice] = {}
        first_largest = max(map(math.prod, self.shapes(FIRST_CHOICES[variant]).values()), default=0)
        choices = list(_size_choices(FIRST_CHOICES[variant], other_sizes))
        cache_kind = "past" if "past" in self._kinds.values() else "total"
        has_a_past = any(kind == cache_kind and key not in self._pinned for key, kind in self._kinds.items())
        for choice in _cache_choices(variant, choices) if has_a_past or self.capacity else choices:
            shapes = self.shapes(choice)
            if max(map(math.prod, shapes.values()), default=0) <= max(_MAX_SEARCHED_ELEMENTS, first_largest):
                found.setdefault(tuple(shapes.values()), choice)
        return list(found.values())

    def shapes(self, choice: SizeChoice) -> Shapes:
        """Return the shape of every input under one choice of sizes."""
        sizes = self._sizes_by_key(choice)
        unknown_rank = (choice.batch, *[choice.length] * 3)[: choice.rank]
        shapes = dict.fromkeys(self._shapes, unknown_rank)
        for name, shape in self._shapes.items():
            if shape is not None:
                pairs = zip(shape, self._keys[name], strict=True)
                shapes[name] = tuple(size if isinstance(size, int) else sizes[key] for size, key in pairs)
        return shapes

    def _sizes_by_key(self, choice: SizeChoice) -> dict[str, int]:
        """Size the independent dimensions first, and then those that are totals or formulas of them."""
        sizes, used = dict(self._pinned), dict.fromkeys(("length", "side"), 0)
        first: dict[str, int] = {}
        for key, kind in self._kinds.items():
            if key not in sizes and kind != "total":
                sizes[key] = getattr(choice, kind)
                if kind in used and choice.spread:
                    sizes[key] += used[kind] % 3 * (32 if kind == "side" else 2)
                    used[kind] += 1
                if self.capacity and self.sequence and key == self._keys[self.sequence[0]][self.sequence[1]]:
                    sizes[key] = max(
                        min(sizes[key], self.capacity - (self._later_tokens or self.capacity // 4)), 1
                    )
            first.setdefault(kind, sizes.get(key, 0))
        for key, kind in self._kinds.items():
            if key not in self._pinned and kind == "total":
                new = first.get("length", first.get("side", 1))
                sizes[key] = self.capacity or first.get("past", choice.past) + new
            elif key not in self._pinned and not key.isidentifier():
                sizes[key] = evaluate_formula(key, sizes) or sizes[key]
        lengths = [key for key, kind in self._kinds.items() if kind in used and key not in self._pinned]
        if choice.summed is not None and len(lengths) == 3:
            total = lengths[choice.summed]
            sizes[total] = sum(sizes[key] for key in lengths if key != total)
        return sizes


def _cache_choices(variant: int, choices: list[SizeChoice]) -> list[SizeChoice]:
    """Put first the choices that a fused attention takes: any two of a batch, a prompt and a past.

    Each of the three variants gives up another. The first gives up the batch, and the past only if it must.
    """
    first = choices[0]
    equal = first._replace(spread=False)
    if variant == 1:
        return choices
    single, one_token = equal._replace(batch=1), equal._replace(length=1)
    likeliest = [single, one_token] if variant == 0 else [one_token, single]
    with_a_past = [choice for choice in choices if choice.past and choice.length <= _LONGEST_FOR_A_CACHE]
    return [first, equal, *likeliest, single._replace(length=1), *with_a_past, *choices]


def _size_choices(first: SizeChoice, other_sizes: Sequence[int]) -> Iterator[SizeChoice]:
    """Yield the choices to try, from `first` on. Sizes of 1 come last, since they hide faults."""
    yield first
    for batch in (first.batch, 1):
        equal = first._replace(batch=batch, spread=False)
        yield from (equal, equal._replace(past=0))
        yield from (equal._replace(rank=rank) for rank in (1, 3, 4, 0))
        yield from (equal._replace(summed=which) for which in range(3))
        for size in (*_USUAL_SIZES, 8, 4, 3, 2, *other_sizes):
            yield equal._replace(length=size, side=min(size, _LARGEST_SIDE))
        yield from (SizeChoice(size, size, size, size, spread=False) for size in (first.batch, 4, 8))
    for batch in (first.batch, 1):
        yield first._replace(batch=batch, length=1, spread=False)
    yield SizeChoice(1, 1, 1, 1, spread=False)
