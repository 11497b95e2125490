"""What every kind of task has: a reading of the outputs, counts that add up over samples, and a figure."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Self

import numpy as np

from onnx_seam.compare.numerics import Power
from onnx_seam.data.images import image_layout, transpose_images
from onnx_seam.data.roles import find_roles
from onnx_seam.graph.index import Graph
from onnx_seam.graph.tensors import Array, Value, Values, spec_of_array
from onnx_seam.util.errors import SeamError
from onnx_seam.util.messages import did_you_mean, quoted

Counts = Mapping[Hashable, float]
_THUMBNAIL_SIDE = 400


class LayoutMismatch(SeamError):
    """Some outputs cannot be read as a kind of task's."""


class Box(NamedTuple):
    """A detection, as the report draws it."""

    corners: tuple[float, ...]  # x1, y1, x2, y2
    label: int
    score: float
    is_from_source: bool
    is_matched: bool


class View(NamedTuple):
    """What the two sides made of one sample, small enough to keep."""

    texts: tuple[str, str] | None = None  # the source's, and the parts'
    boxes: Sequence[Box] = ()
    masks: tuple[Array, Array] | None = None  # of labels, likewise
    size: tuple[float, float] = (1, 1)  # the width and height that the boxes or masks lie in
    image: Array | None = None  # as bytes in [height, width, channel], only if the user asked


class Score(NamedTuple):
    """How the two sides agree on some samples."""

    counts: Counts
    # Of the values that the task's decisions rest on. Unlike the counts it is smooth, so layers rank by it.
    power: Power
    view: View | None = None

    def plus(self, other: Score) -> Score:
        return Score(added(self.counts, other.counts), self.power.plus(other.power))

    @property
    def db(self) -> float:
        return self.power.db


def added(first: Counts, second: Counts, times: int = 1) -> Counts:
    """Add counts key by key. A Counter's own sum would drop a negative one, such as a cosine."""
    return {key: first.get(key, 0) + times * second.get(key, 0) for key in {**first, **second}}


class Options:
    """The `K=V` settings of one `--task`."""

    def __init__(self, kind: str, values: Mapping[str, str], known: Sequence[str]) -> None:
        self.kind, self._values = kind, values
        if (key := next((key for key in values if key not in known), None)) is not None:
            listed = f"Its options are {quoted(known, 12)}." if known else "It takes none."
            raise SeamError(f"--task {kind} has no option {key!r}", f"{did_you_mean(key, known)}{listed}")

    def text(self, key: str) -> str | None:
        return self._values.get(key)

    def choice(self, key: str, *choices: str) -> str | None:
        if (value := self._values.get(key)) is not None and value not in choices:
            raise SeamError(f"--task {self.kind} has {key}={value}", f"Choose from {', '.join(choices)}.")
        return value

    def number(self, key: str, low: float = -math.inf, high: float = math.inf) -> float | None:
        if (text := self._values.get(key)) is None:
            return None
        try:
            value = float(text)
        except ValueError:
            value = math.nan
        if not (low <= value <= high and math.isfinite(value)):
            bounds = f" from {low:g} to {high:g}" if math.isfinite(high) else ""
            raise SeamError(f"--task {self.kind} has {key}={text}", f"Give a number{bounds}.")
        return value

    def integer(self, key: str, low: int, high: int) -> int | None:
        if (value := self.number(key, low, high)) is not None and not value.is_integer():
            raise SeamError(f"--task {self.kind} has {key}={value:g}", "Give a whole number.")
        return None if value is None else int(value)

    def ambiguity_error(self, cause: str, key: str, *choices: str) -> SeamError:
        """Return the error for outputs that can be read in several ways."""
        flags = " or ".join(f"--task {self.kind}:{key}={choice}" for choice in choices)
        return SeamError(cause, f"Say which, with {flags}")


class Example(NamedTuple):
    """One run of the source, from whose shapes and values a task works out its layout."""

    source: Graph
    inputs: Values
    outputs: Values  # those that the task may read
    is_bgr: bool = False  # of its images' channels

    @property
    def only(self) -> tuple[str, Array]:
        """The one output, which must be a tensor of numbers."""
        name, value = next(iter(self.outputs.items()))
        if len(self.outputs) > 1 or not is_numeric(value):
            raise LayoutMismatch("it reads one tensor of numbers")
        return name, value

    @property
    def batch(self) -> int | None:
        """The first size that all inputs with several axes share."""
        sizes = {len(value) for value in self.inputs.values() if np.ndim(value) > 1}
        return sizes.pop() if len(sizes) == 1 else None

    def mask_for(self, value: Array, options: Options, rank: int = 3) -> Mask | None:
        """Return the input that marks which rows, as [batch, length], are padding, from this `rank` on."""
        fitting = [
            name for name, each in self.inputs.items() if value.ndim >= rank and _has_rows(each, value)
        ]
        if (given := options.text("mask")) not in (None, "none", *fitting):
            raise SeamError(
                f"--task {options.kind} has mask={given}, which is no input with a value for each token",
                f"Those are {quoted(fitting)}." if fitting else "This output has no such input.",
            )
        roles = find_roles(self.source, None) if fitting else {}
        known = {name: role.mask_values[0] for name, role in roles.items() if role.mask_values}
        name = given or next((name for name in fitting if name in known or "mask" in name.lower()), "none")
        return None if name == "none" else Mask(name, known.get(name))

    def image_input(self, options: Options) -> ImageInput | None:
        """Return the first input that is an image. Only on request are its pixels kept."""
        arrays = (
            (name, value) for name, value in self.inputs.items() if is_numeric(value) and value.ndim > 2
        )
        layouts = ((name, image_layout(self.source, name, spec_of_array(value))) for name, value in arrays)
        is_kept = options.choice("embed_images", "0", "1") == "1"
        return next(
            (ImageInput(name, layout.axes, is_kept, self.is_bgr) for name, layout in layouts if layout), None
        )


class Mask(NamedTuple):
    """The input that tells tokens from padding."""

    name: str
    token_value: float | None = None  # if the source's attention shows it

    def tokens(self, inputs: Values, value: Array) -> Array:
        """Return which rows of a value are tokens, as [batch, length]. No row is ever all padding."""
        if not _has_rows(inputs[self.name], value):
            return np.ones(value.shape[:2], bool)
        mask = inputs[self.name].reshape(value.shape[:2])
        if self.token_value is not None and (mask == self.token_value).any(1).all():
            return np.asarray(mask == self.token_value)
        # Hugging Face marks tokens by the larger value, also when it is added to scores, and may pad on the
        # left. PyTorch marks the padding, so under any other name the first token says which value is which.
        is_larger = "attention_mask" in self.name
        return np.asarray(
            mask == (mask.max(1, keepdims=True, initial=mask.min(initial=0)) if is_larger else mask[:, :1])
        )


def _has_rows(mask: Value, value: Array) -> bool:
    """Tell whether an input has one number for each row of a value. It may have further axes of 1."""
    shape: Sequence[int] = mask.shape if is_numeric(mask) else ()
    return len(shape) > 1 and (shape[0], shape[-1]) == value.shape[:2] and math.prod(shape[1:-1]) == 1


class ImageInput(NamedTuple):
    """The input over which boxes or masks are drawn."""

    name: str
    axes: str  # such as NCHW
    is_kept: bool
    is_bgr: bool

    def size(self, inputs: Values) -> tuple[int, int]:
        """Return its width and height."""
        shape = inputs[self.name].shape
        return shape[self.axes.index("W")], shape[self.axes.index("H")]

    def thumbnail(self, inputs: Values, item: int) -> Array | None:
        """Return a small copy of one image of the batch, with each channel stretched to fill a byte."""
        if not self.is_kept:
            return None
        missing = "".join(axis for axis in "NC" if axis not in self.axes)
        value = inputs[self.name]
        images = transpose_images(
            value.reshape((1,) * len(missing) + value.shape), missing + self.axes, "NHWC"
        )
        image = subsampled(images[min(item, len(images) - 1)], _THUMBNAIL_SIDE)[..., :3].astype(np.float32)
        image = image[..., ::-1] if self.is_bgr else image
        image -= image.min((0, 1))
        return np.asarray(np.nan_to_num(image * 255 / np.maximum(image.max((0, 1)), 1e-12)), np.uint8)


@dataclass(frozen=True, kw_only=True)
class ModelTask(ABC):
    """What some outputs are for, and how to read them. It holds no tensors, so a worker can be sent it."""

    options: ClassVar[tuple[str, ...]] = ()
    figure: ClassVar[str]  # what its agreement is
    is_discrete: ClassVar[bool] = True  # a sample that agrees at all agrees wholly
    kind: str
    outputs: tuple[str, ...]

    @classmethod
    @abstractmethod
    def read(cls, example: Example, options: Options) -> Self:
        """Work out the layout. Raise LayoutMismatch if no reading fits, and SeamError if several do."""

    @property
    @abstractmethod
    def reading(self) -> str:
        """How the outputs are read, in words."""

    @abstractmethod
    def score(self, ref: Values, got: Values, inputs: Values) -> Score:
        """Compare both sides' real values for one sample. They are of shapes that it `can_compare`."""

    def can_compare(self, ref: Array, got: Array) -> bool:
        return np.shape(got) == np.shape(ref)

    @property
    def reads_all(self) -> bool:
        """Whether it looks at all that its outputs hold. What it skips keeps the usual limits."""
        return True

    def skipped(self, value: Array) -> Array:
        """Return what it does not look at, of its first output."""
        return value[:0]

    def require_fit(self, ref: Values) -> None:
        """Raise if the source's values on a later sample rule out the reading that the first one gave."""
        return

    def agreement(self, counts: Counts) -> float | None:
        """Return the figure for some counts, or None if nothing was counted. By default it is a mean."""
        return counts["total"] / counts["count"] if counts.get("count") else None

    def decisions(self, counts: Counts) -> float | None:
        """Return how many decisions some counts hold, if those are taken on scores that stay in their places.

        Twice the error in such scores then changes about twice as many.
        """
        return None

    @abstractmethod
    def describe(self, counts: Counts) -> str:
        """Give the counts behind the figure, in words."""

    def lack_of_evidence(self, counts: Counts) -> str | None:
        """Say what the source did, if that leaves agreement with it meaningless."""
        return None if counts.get("count") else "gives nothing to compare"


def is_numeric(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in "biuf"


def are_probabilities(values: Array) -> bool:
    return bool(values.min(initial=0) >= -0.01 and values.max(initial=0) <= 1.01)  # quantised ones overshoot


def are_whole(values: Array) -> bool:
    return values.dtype.kind != "f" or bool(np.all(values == np.rint(values)))


def subsampled(image: Array, side: int) -> Array:
    """Keep evenly spaced rows and columns, so that there are at most `side` of either."""
    step = max(math.ceil(max(image.shape[:2]) / side), 1)
    return np.array(image[::step, ::step])


def margin_power(ref: Array, got: Array) -> Power:
    """Return the source's lead of its top class over the runner-up, and how far that moves.

    Both have their classes last. The runner-up is whichever other class the parts rate highest.
    """
    if ref.shape[-1] < 2 or not ref.size:
        return Power()
    is_top = np.arange(ref.shape[-1]) == ref.argmax(-1)[..., None]
    rival = np.where(is_top, -np.inf, got).argmax(-1)[..., None]
    with np.errstate(invalid="ignore"):
        before, after = (
            np.nan_to_num(side[is_top] - np.take_along_axis(side, rival, -1).ravel(), posinf=0, neginf=0)
            for side in (ref, got)
        )
    return power(before, after - before)


def power(signal: Array, noise: Array) -> Power:
    return Power(*(float(np.square(each, dtype=np.float64).sum()) for each in (signal, noise)))
