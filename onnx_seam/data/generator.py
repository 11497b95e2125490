"""Generate seeded inputs that exercise a model, searching for sizes and values that it accepts."""

from __future__ import annotations

import contextlib
import copy
import logging
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from onnx_seam.backends.base import BackendChoice
from onnx_seam.backends.runner import Monitor
from onnx_seam.data.dimensions import VARIANTS, Dimensions, Shapes, SizeChoice
from onnx_seam.data.images import image_layout
from onnx_seam.data.overrides import parse_range, parse_value, spec_for_value
from onnx_seam.data.random_values import STYLES, FillContext, random_value
from onnx_seam.data.roles import InputRole, find_roles, weight_sizes
from onnx_seam.data.size_checks import FrameCheck, PoolingCheck
from onnx_seam.graph.index import Graph
from onnx_seam.graph.tensors import Array, TensorSpec, Value, Values, is_float, is_integer
from onnx_seam.shapes.input_sizes import input_settings, shape_flag
from onnx_seam.util.errors import RunError, SeamError
from onnx_seam.util.messages import command_line
from onnx_seam.util.notation import Settings, format_shape, format_size

logger = logging.getLogger(__name__)

MAX_GENERATED_BYTES = 2**31
_MAX_SHOWN = 6
Run = Callable[[int, Values], Values]  # takes the sample's index and its inputs

_FOLLOWING_SIZES = ("mask", "position", "length", "count")  # the roles whose values depend on the sizes


class EdgeCase(NamedTuple):
    """An extra sample that is meant to reach something in particular, such as odd sizes or certain ids."""

    description: str  # for the report
    # Made from the first sample's sizes. The first on which the model runs is taken.
    choices: Callable[[SizeChoice], list[SizeChoice]] = lambda first: [first]
    ids: Mapping[str, Array] = MappingProxyType({})  # by input: the values to fill it with, in turn
    has_text_like_images: bool = False  # each image input gets text-like lines in place of noise
    real: Mapping[str, Value] = MappingProxyType({})  # a sample whose values it has, cropped or repeated


TEXT_LIKE_IMAGE = EdgeCase("an image of text-like marks", has_text_like_images=True)


def size_edge_cases(source: Graph) -> Iterator[EdgeCase]:
    """Yield the sizes at which changed padding, or a Squeeze that lost its axes, would show."""
    yield EdgeCase("odd sizes", lambda first: _odd_sizes(first, +1))
    yield EdgeCase("odd sizes", lambda first: _odd_sizes(first, -1) if _has_images(source) else [])
    yield EdgeCase("a batch of 1", lambda first: [first._replace(batch=1)])
    yield EdgeCase(
        "sizes of 1", lambda first: [SizeChoice(1, 1, 1, 1, False), first._replace(length=1, spread=False)]
    )


def _has_images(source: Graph) -> bool:
    return any(len(spec.shape or ()) > 2 and not is_integer(spec.dtype) for spec in source.inputs.values())


def _odd_sizes(first: SizeChoice, step: int) -> list[SizeChoice]:
    """Return the next odd sizes above or below the first sample's.

    Halving 65 and rounding up keeps it odd at every depth, and so does halving 63 and rounding down.
    """
    side, length = (max(size + step * (1 + size % 2), 1) for size in (first.side, first.length))
    return [
        first._replace(side=side, length=length),
        first._replace(side=side),
        first._replace(length=length),
    ]


class NoRunnableInputsError(SeamError):
    """The model ran on no generated inputs. `failure` is the error from the likeliest ones."""

    failure: RunError


class _Trial(NamedTuple):
    """Inputs on which the model ran, how they were chosen, and its outputs."""

    style: str
    choice: SizeChoice
    feeds: Values
    outputs: Values


class InputGenerator:
    """Generates samples for a model, trying other sizes and values until it runs.

    Sample `index` depends only on the seed and the index, so any process can draw it.
    """

    def __init__(
        self,
        graph: Graph,
        specs: Mapping[str, TensorSpec] | None = None,
        *,
        seed: int = 0,
        ranges: Settings = None,
        values: Settings = None,
        later_tokens: int = 0,
        is_for_fused_attention: bool = False,
        typing: BackendChoice | None = None,
    ) -> None:
        """`later_tokens` is how many a loop will add to the cache after the generated ones.

        With `is_for_fused_attention`, the sizes also suit another model's GroupQueryAttention.
        `typing` is the backend that infers the sizes behind custom ops.
        """
        self._is_for_fused_attention = is_for_fused_attention
        self._graph, self._seed = graph, seed
        every = graph.all_inputs | dict(specs or {})
        self._ranges = {
            n: parse_range(n, r, every[n]) for n, r in input_settings(ranges, "--range", every).items()
        }
        self._values = {
            n: parse_value(n, v, every[n]) for n, v in input_settings(values, "--value", every).items()
        }
        chosen = (*graph.inputs, *self._ranges, *self._values)
        self._specs = {name: spec_for_value(name, every[name], self._values.get(name)) for name in chosen}
        self._positions = {name: position for position, name in enumerate(self._specs)}
        self._roles = dict.fromkeys(self._specs, InputRole()) | find_roles(graph, typing)
        for role in (role for role in self._roles.values() if role.kind == "mask"):
            role.gives_cache_length |= is_for_fused_attention
        declared = {name: graph.all_inputs[name] for name in self._specs}
        self._dimensions = Dimensions(declared, self._specs, self._roles, later_tokens)
        self._weight_sizes = weight_sizes(graph)
        self._pooling = PoolingCheck(graph)
        floats = (name for name, spec in self._specs.items() if is_float(spec.dtype))
        has_a_signal = not self._dimensions.caches and any(map(self._dimensions.has_free_length, floats))
        self._frames = FrameCheck(graph, self._specs, typing, has_a_signal=has_a_signal)
        self._working: dict[int, tuple[str, SizeChoice]] = {}  # by variant: the style and the sizes that ran
        self._edge_case_shapes: list[Shapes] = []
        self._given: Values = {}

    @property
    def monitors(self) -> list[Monitor]:
        """The shapes that `run` should return too, so that sizes stay as large as the pooling kernels."""
        return self._pooling.monitors

    def draw(self, index: int, run: Run) -> tuple[Values, Values]:
        """Return inputs on which `run` succeeds, and what it returned."""
        variant = index % VARIANTS
        if index != variant and variant not in self._working:
            self.draw(variant, run)
        trial = self._with_fewest_non_finite(index, self._search(index, run), run)
        if index == variant:
            self._working[variant] = trial.style, trial.choice
        return trial.feeds, trial.outputs

    def complete_sample(self, given: Values, run: Run) -> tuple[Values, Values]:
        """Add the inputs that `given` lacks, at sizes that agree with it. Raise RunError if none run."""
        arrays = {n: v for n, v in given.items() if n in self._specs and isinstance(v, np.ndarray)}
        other = copy.copy(self)
        other._dimensions = self._dimensions.pinned_to({name: array.shape for name, array in arrays.items()})
        other._given = given
        try:
            trial = other._search(0, run)
        except NoRunnableInputsError as error:
            raise error.failure from error
        return trial.feeds, trial.outputs

    def redraw(self, index: int, step: int, feeds: Values, names: Iterable[str]) -> Values:
        """Return new values for some inputs of sample `index`, in the shapes that `feeds` has."""
        style = self._working[index % VARIANTS][0] if index % VARIANTS in self._working else STYLES[0]
        shapes = {name: np.shape(value) for name, value in feeds.items() if isinstance(value, np.ndarray)}
        return {name: self._random_value(name, index, style, shapes, step) for name in names}

    def draw_edge_case(self, index: int, case: EdgeCase, run: Run) -> tuple[Values, Values] | None:
        """Return an edge case's inputs and outputs, or None if the model fails on it or it is nothing new."""
        if 0 not in self._working:
            self.draw(0, run)
        style, first = self._working[0]
        seen = [
            self._dimensions.shapes(choice) for _, choice in self._working.values()
        ] + self._edge_case_shapes
        ids, images = self.allowed_ids(case.ids), self._image_inputs() if case.has_text_like_images else {}
        for choice in self._suitable(case.choices(first), index):
            shapes = self._dimensions.shapes(choice)
            is_for_length = choice.length != first.length and choice.side == first.side
            has_no_length = shapes == self._dimensions.shapes(choice._replace(length=first.length))
            if (shapes in seen or (is_for_length and has_no_length)) and not ids and not images:
                return None
            feeds = self._feeds(index, style, choice)
            feeds |= self._real_values(case.real, feeds)
            for name, axes in images.items():
                feeds[name] = self._random_value(name, index, style, shapes, image_axes=axes)
            for name, wanted in ids.items():
                feeds[name] = np.resize(wanted, feeds[name].shape).astype(feeds[name].dtype)
            with contextlib.suppress(RunError):
                outputs = run(index, feeds)
                if self._pooling.passes(outputs):
                    self._edge_case_shapes.append(shapes)
                    return feeds, outputs
        return None

    def _real_values(self, real: Mapping[str, Value], feeds: Values) -> Values:
        """Fit a real sample to the shapes of `feeds`, except for inputs such as masks and lengths."""
        fitted = {}
        for name, value in real.items():
            wanted = feeds.get(name)
            if not (isinstance(value, np.ndarray) and isinstance(wanted, np.ndarray)):
                continue
            if value.size and value.ndim == wanted.ndim and self._roles[name].kind not in _FOLLOWING_SIZES:
                places = (
                    np.arange(size) % have for size, have in zip(wanted.shape, value.shape, strict=True)
                )
                fitted[name] = value[np.ix_(*places)] if value.ndim else value
        return fitted

    def allowed_ids(self, ids: Mapping[str, Array]) -> dict[str, Array]:
        """Leave out the ids that --value or --range rules out."""
        allowed = {}
        for name in ids.keys() - self._values.keys():
            low, high = self._ranges.get(name, (-math.inf, math.inf))
            allowed[name] = ids[name][(low <= ids[name]) & (ids[name] <= high)]
        return {name: kept for name, kept in allowed.items() if kept.size}

    def _image_inputs(self) -> dict[str, str]:
        """Return the axes, such as NCHW, of each image input that has no other role and no `--value`."""
        taken = {*self._values, *self._dimensions.caches}
        layouts = {
            name: image_layout(self._graph, name, spec)
            for name, spec in self._specs.items()
            if name not in taken and not self._roles[name].kind and spec.shape
        }
        return {name: layout.axes for name, layout in layouts.items() if layout and "C" in layout.axes}

    def _attempts(self, index: int) -> Iterator[tuple[str, SizeChoice]]:
        """Yield the styles and sizes to try, beginning with any that worked for this variant."""
        variant = index % VARIANTS
        if index != variant:
            yield self._working[variant]
        choices = self._dimensions.candidates(variant, self._weight_sizes)
        choices = self._suitable(choices, index) or choices
        for style in STYLES:
            too_short = []
            for choice in choices:
                if self._frames.passes(self._dimensions.shapes(choice)):
                    yield style, choice
                else:
                    too_short.append(choice)
            yield from ((style, choice) for choice in too_short)

    def _suitable(self, choices: list[SizeChoice], index: int) -> list[SizeChoice]:
        """Leave out the sizes that only the other model would refuse, through no fault of its own."""
        if not self._is_for_fused_attention:
            return choices
        dimensions = self._dimensions
        return [
            each
            for each in choices
            if not dimensions.has_prompts_after_a_past(dimensions.shapes(each), index)
        ]

    def _search(self, index: int, run: Run) -> _Trial:
        """Return the first attempt that runs, but prefer one whose sizes fit the pooling kernels."""
        first_failure, undersized = None, None
        for style, choice in self._attempts(index):
            if undersized and (style != undersized.style or index >= VARIANTS):
                break
            feeds = self._feeds(index, style, choice)
            try:
                trial = _Trial(style, choice, feeds, run(index, feeds))
            except RunError as error:
                logger.debug(
                    "sample %d did not run with %s values at %s: %s", index, style, choice, error.cause
                )
                if first_failure is None:
                    logger.info("sample %d did not run; trying other sizes and values", index)
                first_failure = first_failure or (self._dimensions.shapes(choice), error)
                continue
            if self._pooling.passes(trial.outputs):
                return trial
            undersized = undersized or trial
        if undersized:
            return undersized
        assert first_failure is not None
        raise self._no_inputs_error(*first_failure)

    def _no_inputs_error(self, shapes: Shapes, failure: RunError) -> NoRunnableInputsError:
        """Make the error for a failed search, with the flags that correct the guessed sizes."""
        symbols, unnamed = self._dimensions.guessed(shapes)
        flags = [command_line("--dim", f"{symbol}={size}") for symbol, size in symbols.items()]
        flags += [command_line(*shape_flag(name, TensorSpec(shape=shapes[name]))) for name in unnamed]
        others = (
            "shapes with --shape NAME=1,3,224,224, values with --range NAME=LO,HI or --value NAME=V, "
            "or real data with --inputs FILE."
        )
        remedy = f"Give {others}"
        if flags:
            more = f", and {len(flags) - _MAX_SHOWN} more" if len(flags) > _MAX_SHOWN else ""
            guesses = " ".join(flags[:_MAX_SHOWN])
            remedy = f"Correct the sizes that were guessed: {guesses}{more}\nOr give {others}"
        error = NoRunnableInputsError(
            f"{self._graph.model.name} did not run on any generated inputs: {failure.cause}", remedy
        )
        error.failure = failure
        return error

    def _with_fewest_non_finite(self, index: int, best: _Trial, run: Run) -> _Trial:
        """Where outputs hold NaN or Inf, try small values instead, and return the better trial."""
        share = self._finite_share(best.outputs)
        if share < 1 and best.style != "small":
            feeds = self._feeds(index, "small", best.choice)
            with contextlib.suppress(RunError):
                outputs = run(index, feeds)
                if self._finite_share(outputs) > share:
                    return _Trial("small", best.choice, feeds, outputs)
        return best

    def _finite_share(self, outputs: Values) -> float:
        """Return the share of finite values, averaged over the float outputs."""
        arrays = [outputs.get(name) for name in self._graph.outputs]
        floats = [a for a in arrays if isinstance(a, np.ndarray) and a.dtype.kind == "f" and a.size]
        return sum(np.count_nonzero(np.isfinite(a)) / a.size for a in floats) / len(floats) if floats else 1.0

    def _feeds(self, index: int, style: str, choice: SizeChoice) -> Values:
        """Generate every input of one sample, except those that were given."""
        shapes = self._dimensions.shapes(choice)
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
        return {name: self._random_value(name, index, style, shapes) for name in wanted} | self._given

    def _random_value(
        self, name: str, index: int, style: str, shapes: Shapes, *step: int, image_axes: str = ""
    ) -> Value:
        """Generate one input, from a random stream of its own for each sample and step."""
        rng = np.random.default_rng([self._seed, index, self._positions[name], *step])
        context = FillContext(
            name=name,
            role=self._roles[name],
            dimensions=self._dimensions,
            shapes=shapes,
            style=style,
            number=index,
            rng=rng,
            bounds=self._ranges.get(name),
            value=self._values.get(name),
            image_axes=image_axes,
        )
        return random_value(self._specs[name], context)
