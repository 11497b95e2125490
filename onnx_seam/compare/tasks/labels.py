"""Tasks that give a label to each row or pixel: classification and segmentation."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Self

import numpy as np

from onnx_seam.compare.numerics import Power
from onnx_seam.compare.tasks.base import (
    Counts,
    Example,
    ImageInput,
    LayoutMismatch,
    Mask,
    ModelTask,
    Options,
    Score,
    View,
    are_probabilities,
    are_whole,
    margin_power,
    power,
    subsampled,
)
from onnx_seam.graph.tensors import Array, Values
from onnx_seam.util.errors import SetupError
from onnx_seam.util.messages import counted
from onnx_seam.util.notation import format_shape

_MASK_SIDE = 128  # as the report draws it
_MAX_SHOWN = 12
_MOST_LABELS = 64  # that one image plausibly has


@dataclass(frozen=True, kw_only=True)
class _Labeling(ModelTask):
    """A task whose output is scores along an `axis`, one score against a `threshold`, or else labels."""

    axis: int | None = None
    threshold: float | None = None
    is_guessed: bool = False  # the threshold, or that there is none, was taken from the first sample's values

    def require_fit(self, ref: Values) -> None:
        if not self.is_guessed or self.threshold == 0:
            return
        value = ref[self.outputs[0]]
        finite = value[np.isfinite(value)]
        if not (are_probabilities(finite) or (self.threshold is None and are_whole(finite))):
            raise SetupError(
                f"{self.outputs[0]!r} was read as {self._source_of_labels}, which a later sample rules out",
                f"For logits give --task {self.kind}:threshold=0, and for labels threshold=none.",
            )

    @property
    def _source_of_labels(self) -> str:
        if self.axis is not None:
            return f"scores along axis {self.axis}"
        return "labels" if self.threshold is None else f"one score, against a threshold of {self.threshold:g}"

    def decisions(self, counts: Counts) -> float | None:
        has_scores = self.axis is not None or self.threshold is not None
        return self._label_count(counts) if has_scores else None

    def _label_count(self, counts: Counts) -> float:
        return counts.get("count", 0)

    def _labels(self, value: Array) -> Array:
        if self.axis is not None:
            return np.asarray(value.argmax(self.axis))
        return np.asarray(np.rint(value) if self.threshold is None else value > self.threshold, np.int64)

    def _power(self, ref: Array, got: Array) -> Power:
        if self.axis is not None:
            return margin_power(np.moveaxis(ref, self.axis, -1), np.moveaxis(got, self.axis, -1))
        if self.threshold is None:
            return Power(ref.size, int(np.count_nonzero(ref != got)))
        return power(ref - self.threshold, got - ref)


def _threshold(name: str, value: Array, options: Options) -> float | None:
    """Return where one score becomes the other class, or None for labels. It is a half, or 0 for a logit."""
    if (text := options.text("threshold")) is not None:
        return None if text == "none" else options.number("threshold")
    if value.dtype == np.uint8 and value.ndim > 2 and len(np.unique(value)) > _MOST_LABELS:
        raise options.ambiguity_error(
            f"{name!r} may hold one score in bytes, or labels", "threshold", "127", "none"
        )
    if value.dtype.kind != "f" or (are_whole(value) and value.min(initial=0) >= 0):
        return None
    return 0.5 if are_probabilities(value) else 0.0


@dataclass(frozen=True, kw_only=True)
class Classification(_Labeling):
    """The share of rows in which the source's top class is among the parts' top `k`."""

    options = ("k", "axis", "threshold", "mask")
    figure = "share of equal classes"
    k: int = 1
    mask: Mask | None = None
    may_be_multi_label: bool = False
    takes_every_class: bool = False  # among its top `k`

    @classmethod
    def read(cls, example: Example, options: Options) -> Self:
        name, value = example.only
        axis = options.integer("axis", -value.ndim, value.ndim - 1)
        axes = [at for at, size in enumerate(value.shape) if size > 1 and (at or size != example.batch)]
        if axis is None and axes and value.dtype.kind == "f" and options.text("threshold") is None:
            if len(axes) > 1 and value.ndim > 3:
                cause = f"in {name!r}, which is {format_shape(value.shape)}, several axes may be the classes"
                raise options.ambiguity_error(cause, "axis", *map(str, axes))
            axis = axes[-1]
        k = options.integer("k", 1, 1 if axis is None else value.shape[axis]) or 1
        # Floats in two axes may be a multi-label classifier's, whose classes are as many as its tokens.
        has_tokens = axis is None and (value.dtype.kind != "f" or options.text("mask") is not None)
        mask = example.mask_for(value, options, rank=2 if has_tokens else 3)
        return cls(
            kind=options.kind,
            outputs=(name,),
            axis=None if axis is None else axis % value.ndim,
            threshold=_threshold(name, value, options) if axis is None else None,
            k=k,
            takes_every_class=axis is not None and k == value.shape[axis],
            mask=mask if axis in (None, -1, 2) else None,
            is_guessed=axis is None and options.text("threshold") is None,
            may_be_multi_label=axis is not None
            and are_probabilities(value)
            and bool(((value > 0.5).sum(axis) > 1).any()),
        )

    @property
    def reading(self) -> str:
        top = f", of which the top {self.k} count" if self.k > 1 else ""
        masked = f", without the padding that {self.mask.name!r} marks" if self.mask else ""
        hint = "; if each is a label of its own, add threshold=0.5" if self.may_be_multi_label else ""
        return self._source_of_labels + top + masked + hint

    def score(self, ref: Values, got: Values, inputs: Values) -> Score:
        wanted, made = ref[self.outputs[0]], got[self.outputs[0]]
        kept = self.mask.tokens(inputs, wanted) if self.mask else ...
        labels, picked = self._labels(wanted), self._labels(made)
        agrees = labels == picked
        if self.k > 1 and self.axis is not None:
            # Of equal scores the first wins, as it does for the top one.
            top = np.argsort(-made, self.axis, kind="stable").take(range(self.k), self.axis)
            agrees = (top == np.expand_dims(labels, self.axis)).any(self.axis)
        labels, picked, agrees = (np.ravel(each[kept]) for each in (labels, picked, np.asarray(agrees)))
        first, second = (", ".join(map(str, each[~agrees][:_MAX_SHOWN])) for each in (labels, picked))
        # Two of the source's classes are enough to show that it picks several.
        counts = {
            "total": int(agrees.sum()),
            "count": agrees.size,
            **dict.fromkeys(np.unique(labels)[:2].tolist(), 1),
        }
        return Score(counts, self._power(wanted, made), View((f"class {first}", f"class {second}")))

    def describe(self, counts: Counts) -> str:
        return f"{counts['total']:,.0f} of {counted(round(counts['count']), 'row')} agree"

    def lack_of_evidence(self, counts: Counts) -> str | None:
        return (
            f"has no class outside its top {self.k}"
            if self.takes_every_class
            else super().lack_of_evidence(counts)
        )

    def only_class(self, counts: Counts) -> int | None:
        """Return the class that the source picks in every row, if it picks no other."""
        classes = [key for key in counts if isinstance(key, int)]
        return classes[0] if len(classes) == 1 else None


@dataclass(frozen=True, kw_only=True)
class Segmentation(_Labeling):
    """The mean, over the classes that either side finds, of their IoU over all the pixels of all samples."""

    options = ("axis", "threshold", "embed_images")
    figure = "mean IoU"
    is_discrete = False
    image: ImageInput | None = None

    @classmethod
    def read(cls, example: Example, options: Options) -> Self:
        (name, value), image = example.only, example.image_input(options)
        if value.ndim < 2:
            raise LayoutMismatch("it has no pixels")
        axis = options.integer("axis", -value.ndim, value.ndim - 1)
        if axis is None and value.dtype.kind == "f" and options.text("threshold") is None:
            axis = _class_axis(name, value.shape, example, image, options)
        axis = None if axis is None or value.shape[axis] == 1 else axis % value.ndim
        threshold = _threshold(name, value, options) if axis is None else None
        is_guessed = axis is None and options.text("threshold") is None
        return cls(
            kind=options.kind,
            outputs=(name,),
            axis=axis,
            threshold=threshold,
            is_guessed=is_guessed,
            image=image,
        )

    @property
    def reading(self) -> str:
        return self._source_of_labels

    def score(self, ref: Values, got: Values, inputs: Values) -> Score:
        wanted, made = ref[self.outputs[0]], got[self.outputs[0]]
        labels, picked = self._labels(wanted), self._labels(made)
        counts: dict[Hashable, float] = {}
        for key, pixels in (("source", labels), ("parts", picked), ("both", labels[labels == picked])):
            classes, sizes = np.unique(pixels, return_counts=True)
            counts |= {(key, each): size for each, size in zip(classes.tolist(), sizes.tolist(), strict=True)}
        return Score(counts, self._power(wanted, made), self._view(labels, picked, inputs))

    def _view(self, labels: Array, picked: Array, inputs: Values) -> View | None:
        """Keep the image, or the slice of a volume, in which most pixels differ."""
        shape = labels.shape[:-1] if labels.ndim > 3 and labels.shape[-1] == 1 else labels.shape
        if len(shape) < 2 or not labels.size:
            return None
        first, second = (each.reshape(-1, *shape[-2:]) for each in (labels, picked))
        item = int((first != second).sum((1, 2)).argmax())
        masks = subsampled(first[item], _MASK_SIDE), subsampled(second[item], _MASK_SIDE)
        image = self.image.thumbnail(inputs, item) if self.image else None
        return View(masks=masks, size=(shape[-1], shape[-2]), image=image)

    def agreement(self, counts: Counts) -> float | None:
        ious = []
        for each in sorted(_classes(counts, "source") | _classes(counts, "parts")):
            source, parts, both = (counts.get((key, each), 0) for key in ("source", "parts", "both"))
            ious.append(both / (source + parts - both))
        return sum(ious) / len(ious) if ious else None

    def describe(self, counts: Counts) -> str:
        pixels, same = _pixels(counts, "source"), _pixels(counts, "both")
        classes = len(_classes(counts, "source") | _classes(counts, "parts"))
        return f"{pixels - same:,.0f} of {counted(round(pixels), 'pixel')} differ, among {classes} classes"

    def lack_of_evidence(self, counts: Counts) -> str | None:
        return "gives every pixel the same class" if len(_classes(counts, "source")) < 2 else None

    def _label_count(self, counts: Counts) -> float:
        return _pixels(counts, "source")


def _pixels(counts: Counts, side: str) -> float:
    return sum(counts[side, each] for each in _classes(counts, side))


def _classes(counts: Counts, side: str) -> set[int]:
    return {key[1] for key, size in counts.items() if size and isinstance(key, tuple) and key[0] == side}


def _class_axis(
    name: str, shape: tuple[int, ...], example: Example, image: ImageInput | None, options: Options
) -> int | None:
    """Return the axis of a segmentation's scores that has the classes, or None if there is none."""
    if len(shape) == 2 or (
        len(shape) == 3 and shape[0] == (example.batch or 1) and _is_image_like(shape[1:], example, image)
    ):
        return None
    first = 0 if len(shape) == 3 and shape[0] != (example.batch or 1) else 1
    maps = {first: shape[first + 1 :], len(shape) - 1: shape[first:-1]}
    fitting = [
        axis for axis, sizes in maps.items() if len(sizes) == 2 and _is_image_like(sizes, example, image)
    ]
    fewest = [axis for axis in maps if shape[axis] < min(maps[axis])]
    for axes in (fitting, fewest):
        if len(axes) == 1:
            return axes[0]
    cause = f"in {name!r}, which is {format_shape(shape)}, the classes may come first or last"
    raise options.ambiguity_error(cause, "axis", *map(str, maps))


def _is_image_like(sizes: tuple[int, ...], example: Example, image: ImageInput | None) -> bool:
    """Tell whether a height and a width are in the input image's proportion, or equal if there is none."""
    width, height = image.size(example.inputs) if image else (1, 1)
    return sizes[0] * width == sizes[1] * height
