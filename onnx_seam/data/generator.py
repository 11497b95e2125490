"""Seeded inputs that exercise a model, and the search for ones that it accepts."""

from __future__ import annotations

import contextlib
import copy
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from onnx_seam.backends.runner import Monitor
from onnx_seam.data.dimensions import VARIANTS, Dimensions, Kernels, Shapes, SizeChoice
from onnx_seam.data.images import image_layout
from onnx_seam.data.overrides import fitted, parse_range, parse_value
from onnx_seam.data.random_values import STYLES, Draw, fill
from onnx_seam.data.roles import InputRole, find_roles, weight_sizes
from onnx_seam.graph.index import Graph
from onnx_seam.graph.tensors import Array, TensorSpec, Value, Values
from onnx_seam.shapes.input_sizes import input_settings
from onnx_seam.util.errors import RunError, SeamError
from onnx_seam.util.messages import command_line
from onnx_seam.util.notation import Settings, format_shape, format_size

MAX_GENERATED_BYTES = 2**31
_MOST_SHOWN = 6
Run = Callable[[int, Values], Values]  # takes the sample's index and its inputs


class EdgeCase(NamedTuple):
    """A sample beyond the usual ones, which is meant to reach something in particular."""

    words: str
    # Made from the first sample's sizes. The first on which the model runs is taken.
    recipes: Callable[[SizeChoice], list[SizeChoice]] = lambda first: [first]
    ids: Mapping[str, Array] = MappingProxyType({})  # by input: the values to fill it with, in turn
    has_marks: bool = False  # in each input that is a picture, in place of noise


class NothingRan(SeamError):
    """No generated inputs suit the model. `failure` is what the likeliest ones met with."""

    failure: RunError


class _Drawn(NamedTuple):
    style: str
    recipe: SizeChoice
    feeds: Values
    outputs: Values


class InputGenerator:
    """Sample `index` depends only on the seed and the index, so any process can draw it."""

    def __init__(
        self,
        graph: Graph,
        specs: Mapping[str, TensorSpec] | None = None,
        *,
        seed: int = 0,
        ranges: Settings = None,
        values: Settings = None,
    ) -> None:
        self._graph, self._seed = graph, seed
        every = graph.inputs | graph.defaults | dict(specs or {})
        self._ranges = {
            n: parse_range(n, r, every[n]) for n, r in input_settings(ranges, "--range", every).items()
        }
        self._values = {
            n: parse_value(n, v, every[n]) for n, v in input_settings(values, "--value", every).items()
        }
        chosen = (*graph.inputs, *self._ranges, *self._values)
        self._specs = {name: fitted(name, every[name], self._values.get(name)) for name in chosen}
        self._positions = {name: position for position, name in enumerate(self._specs)}
        self._hints = dict.fromkeys(self._specs, InputRole()) | find_roles(graph)
        declared = {name: (graph.inputs | graph.defaults)[name] for name in self._specs}
        self._dimensions = Dimensions(declared, self._specs, self._hints)
        self._weight_sizes = weight_sizes(graph)
        self._kernels = Kernels(graph)
        self._found: dict[int, tuple[str, SizeChoice]] = {}
        self._aimed_shapes: list[Shapes] = []
        self._given: Values = {}

    @property
    def gauges(self) -> list[Monitor]:
        """Where `run` returns these too, sizes are kept no smaller than the model's kernels."""
        return self._kernels.gauges

    def draw(self, index: int, run: Run) -> tuple[Values, Values]:
        """Return inputs on which `run` succeeds, and what it returned."""
        variant = index % VARIANTS
        if index != variant and variant not in self._found:
            self.draw(variant, run)
        drawn = self._most_finite(index, self._search(index, run), run)
        if index == variant:
            self._found[variant] = drawn.style, drawn.recipe
        return drawn.feeds, drawn.outputs

    def draw_around(self, given: Values, run: Run) -> tuple[Values, Values]:
        """Add the inputs that `given` lacks, at sizes that agree with it. Raise RunError if none run."""
        arrays = {n: v for n, v in given.items() if n in self._specs and isinstance(v, np.ndarray)}
        other = copy.copy(self)
        other._dimensions = self._dimensions.pinned_to({name: array.shape for name, array in arrays.items()})
        other._given = given
        try:
            drawn = other._search(0, run)
        except NothingRan as error:
            raise error.failure from error
        return drawn.feeds, drawn.outputs

    def redraw(self, index: int, step: int, feeds: Values, names: Iterable[str]) -> Values:
        """Return new values for some inputs of sample `index`, in the shapes that `feeds` has."""
        style = self._found[index % VARIANTS][0] if index % VARIANTS in self._found else STYLES[0]
        shapes = {name: np.shape(value) for name, value in feeds.items() if isinstance(value, np.ndarray)}
        return {name: self._filled(name, index, style, shapes, step) for name in names}

    def draw_aimed(self, index: int, aim: EdgeCase, run: Run) -> tuple[Values, Values] | None:
        """Return None if the model does not run so, or if that would be nothing new."""
        if 0 not in self._found:
            self.draw(0, run)
        style, first = self._found[0]
        seen = [self._dimensions.shapes(recipe) for _, recipe in self._found.values()] + self._aimed_shapes
        ids, images = self._allowed(aim.ids), self._images() if aim.has_marks else {}
        for recipe in aim.recipes(first):
            shapes = self._dimensions.shapes(recipe)
            if shapes in seen and not ids and not images:
                return None
            feeds = self._feeds(index, style, recipe)
            for name, axes in images.items():
                feeds[name] = self._filled(name, index, style, shapes, image_axes=axes)
            for name, wanted in ids.items():
                feeds[name] = np.resize(wanted, feeds[name].shape).astype(feeds[name].dtype)
            with contextlib.suppress(RunError):
                outputs = run(index, feeds)
                if self._kernels.fit(outputs):
                    self._aimed_shapes.append(shapes)
                    return feeds, outputs
        return None

    def _allowed(self, ids: Mapping[str, Array]) -> dict[str, Array]:
        """Leave out the ids that --value or --range rules out."""
        allowed = {}
        for name in ids.keys() - self._values.keys():
            low, high = self._ranges.get(name, (-math.inf, math.inf))
            allowed[name] = ids[name][(low <= ids[name]) & (ids[name] <= high)]
        return {name: kept for name, kept in allowed.items() if kept.size}

    def _images(self) -> dict[str, str]:
        """Return the axes of each input that is a picture, and that is free to be any."""
        taken = {*self._values, *self._dimensions.caches}
        layouts = {
            name: image_layout(self._graph, name, spec)
            for name, spec in self._specs.items()
            if name not in taken and not self._hints[name].role and spec.shape
        }
        return {name: layout.axes for name, layout in layouts.items() if layout and "C" in layout.axes}

    def _attempts(self, index: int) -> Iterator[tuple[str, SizeChoice]]:
        variant = index % VARIANTS
        if index != variant:
            yield self._found[variant]
        yield from itertools.product(STYLES, self._dimensions.candidates(variant, self._weight_sizes))

    def _search(self, index: int, run: Run) -> _Drawn:
        first_failure, undersized = None, None
        for style, recipe in self._attempts(index):
            if undersized and (style != undersized.style or index >= VARIANTS):
                break
            feeds = self._feeds(index, style, recipe)
            try:
                drawn = _Drawn(style, recipe, feeds, run(index, feeds))
            except RunError as error:
                first_failure = first_failure or (self._dimensions.shapes(recipe), error)
                continue
            if self._kernels.fit(drawn.outputs):
                return drawn
            undersized = undersized or drawn
        if undersized:
            return undersized
        assert first_failure is not None
        raise self._nothing_ran(*first_failure)

    def _nothing_ran(self, shapes: Shapes, failure: RunError) -> NothingRan:
        symbols, unnamed = self._dimensions.guessed(shapes)
        flags = [command_line("--dim", f"{symbol}={size}") for symbol, size in symbols.items()]
        flags += [command_line("--shape", f"{name}={','.join(map(str, shapes[name]))}") for name in unnamed]
        others = (
            "shapes with --shape NAME=1,3,224,224, values with --range NAME=LO,HI or --value NAME=V, "
            "or real data with --inputs FILE."
        )
        remedy = f"Give {others}"
        if flags:
            more = f", and {len(flags) - _MOST_SHOWN} more" if len(flags) > _MOST_SHOWN else ""
            guesses = " ".join(flags[:_MOST_SHOWN])
            remedy = f"Correct the sizes that were guessed: {guesses}{more}\nOr give {others}"
        error = NothingRan(
            f"{self._graph.model.name} did not run on any generated inputs: {failure.cause}", remedy
        )
        error.failure = failure
        return error

    def _most_finite(self, index: int, best: _Drawn, run: Run) -> _Drawn:
        """Where outputs hold NaN or Inf, see whether tamer values avoid that."""
        share = self._finite_share(best.outputs)
        if share < 1 and best.style != "small":
            feeds = self._feeds(index, "small", best.recipe)
            with contextlib.suppress(RunError):
                outputs = run(index, feeds)
                if self._finite_share(outputs) > share:
                    return _Drawn("small", best.recipe, feeds, outputs)
        return best

    def _finite_share(self, outputs: Values) -> float:
        arrays = [outputs.get(name) for name in self._graph.outputs]
        floats = [a for a in arrays if isinstance(a, np.ndarray) and a.dtype.kind == "f" and a.size]
        return sum(np.count_nonzero(np.isfinite(a)) / a.size for a in floats) / len(floats) if floats else 1.0

    def _feeds(self, index: int, style: str, recipe: SizeChoice) -> Values:
        shapes = self._dimensions.shapes(recipe)
        # Values are drawn as 8-byte numbers, whatever the input's type.
        size = sum(math.prod(shape) * 8 for shape in shapes.values())
        if size > MAX_GENERATED_BYTES:
            largest = max(shapes, key=lambda name: math.prod(shapes[name]))
            raise SeamError(
                f"generating {largest!r} as {format_shape(shapes[largest])} would take {format_size(size)}, "
                f"over the limit of {format_size(MAX_GENERATED_BYTES)}",
                "Choose smaller sizes with --shape or --dim, or give data with --inputs.",
            )
        wanted = (name for name in self._specs if name not in self._given)
        return {name: self._filled(name, index, style, shapes) for name in wanted} | self._given

    def _filled(
        self, name: str, index: int, style: str, shapes: Shapes, *step: int, image_axes: str = ""
    ) -> Value:
        rng = np.random.default_rng([self._seed, index, self._positions[name], *step])
        chosen = self._ranges.get(name), self._values.get(name)
        return fill(
            self._specs[name],
            Draw(name, self._hints[name], self._dimensions, shapes, style, index, rng, *chosen, image_axes),
        )
