"""The layouts in which detectors give their boxes, and how to tell them apart by shapes and values."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from onnx_seam.compare.tasks.base import (
    Example,
    ImageInput,
    LayoutMismatch,
    Options,
    are_probabilities,
    are_whole,
    is_numeric,
)
from onnx_seam.graph.tensors import Array, Values
from onnx_seam.util.errors import SeamError
from onnx_seam.util.messages import counted, quoted
from onnx_seam.util.notation import format_shape

_CORNERS = ("x1", "y1", "x2", "y2")
_COLUMN_ORDERS = [  # the usual one first
    tuple(order.replace("box", "/".join(_CORNERS)).split("/"))
    for order in (
        "box/score/class box/class/score class/score/box score/class/box "
        "batch/box/class/score batch/box/score/class batch/class/score/box box/score"
    ).split()
]
_CHOICES = {
    "boxes": ("xyxy", "cxcywh"),
    "activation": ("softmax", "sigmoid", "none"),
    "background": ("first", "last", "none"),
}
_MOST_QUERIES = 1000  # a model with more candidates than this has anchors, whose boxes overlap
_ANCHORS_PER_CELL = {"yolov8": 21, "yolov5": 63}  # of 32 pixels, over strides of 8, 16 and 32


class Candidates(NamedTuple):
    """Some boxes of one image, each with its best class."""

    boxes: Array  # x1, y1, x2, y2
    scores: Array
    labels: Array

    @classmethod
    def none(cls) -> Candidates:
        return cls(np.zeros((0, 4)), np.zeros(0), np.zeros(0, int))

    @classmethod
    def of(cls, boxes: Array, scores: Array, *, are_centered: bool) -> Candidates:
        """Take boxes that have a score for each class."""
        corners = _from_centers(boxes) if are_centered else boxes
        return cls(corners.astype(np.float64), scores.max(-1).astype(np.float64), scores.argmax(-1))

    def at(self, places: Array) -> Candidates:
        return Candidates(self.boxes[places], self.scores[places], self.labels[places])


class Layout(Protocol):
    """One way to read a detector's outputs. Its `str` says which."""

    @property
    def outputs(self) -> tuple[str, ...]: ...

    @property
    def is_dense(self) -> bool:
        """Whether it has a box for every anchor, so that both sides' line up and overlapping ones remain."""

    def candidates(self, values: Values) -> dict[int, Candidates]:
        """Return the boxes of each image of the batch."""

    def can_compare(self, ref: tuple[int, ...], got: tuple[int, ...]) -> bool:
        """Tell whether an output may have this shape, where the source's has that one."""


@dataclass(frozen=True)
class Head:
    """A raw YOLO head: each anchor's centre and size, in YOLOv5 an objectness, and the classes' scores."""

    outputs: tuple[str, ...]
    version: str
    axis: int  # of those channels
    classes: int
    further: int  # channels after those, such as a mask's coefficients, keypoints or an angle
    is_dense = True

    def __str__(self) -> str:
        version = self.version.replace("yolo", "YOLO")
        classes = f"{self.classes} classes" if self.classes > 1 else "one class"
        rest = (
            f", and {counted(self.further, 'further channel')} under the usual limits" if self.further else ""
        )
        return f"a {version} head with {classes} along axis {self.axis}{rest}"

    def further_channels(self, value: Array) -> Array:
        rows = _anchor_rows(value, self.axis)
        return rows[..., rows.shape[-1] - self.further :]

    def candidates(self, values: Values) -> dict[int, Candidates]:
        rows, first = _anchor_rows(values[self.outputs[0]], self.axis), 4 + (self.version == "yolov5")
        scores = rows[..., first : first + self.classes] * (rows[..., 4:5] if first > 4 else 1)
        return {at: Candidates.of(rows[at, :, :4], scores[at], are_centered=True) for at in range(len(rows))}

    def can_compare(self, ref: tuple[int, ...], got: tuple[int, ...]) -> bool:
        return ref == got


@dataclass(frozen=True)
class _Rows:
    """A row for each detection. A second output may hold their classes."""

    outputs: tuple[str, ...]
    columns: tuple[str, ...]
    is_dense = False

    def __str__(self) -> str:
        return f"rows of {','.join(self.columns)}" + "".join(
            f", with labels in {n!r}" for n in self.outputs[1:]
        )

    def candidates(self, values: Values) -> dict[int, Candidates]:
        value = values[self.outputs[0]].astype(np.float64)
        table = self._by_column(value)
        labels = next(
            (values[name].ravel() for name in self.outputs[1:]), table.get("class", 0 * table["score"])
        )
        found = Candidates(
            np.stack([table[each] for each in _CORNERS], -1), table["score"], np.rint(labels).astype(int)
        )
        items = table.get("batch", np.arange(len(found.scores)) // max(value.shape[-2], 1))
        return {int(item): found.at(items == item) for item in np.unique(items)}

    def can_compare(self, ref: tuple[int, ...], got: tuple[int, ...]) -> bool:
        if len(self.outputs) > 1:
            return len(ref) == len(got) and sum(a != b for a, b in zip(ref, got, strict=True)) <= 1
        return len(ref) == len(got) and (ref[:-2], ref[-1]) == (got[:-2], got[-1])

    def _by_column(self, value: Array) -> dict[str, Array]:
        return dict(zip(self.columns, value.reshape(-1, len(self.columns)).T, strict=True))

    def fits(self, value: Array) -> bool:
        """Tell whether each column holds what it should. A row with no score is padding."""
        table = self._by_column(value)
        is_used = table["score"] > 0
        are_ordered = all(
            (table[low] <= table[high])[is_used].all() for low, high in (("x1", "x2"), ("y1", "y2"))
        )
        has_integers = all(are_whole(table[key]) for key in ("class", "batch") if key in table)
        scores = table["score"][is_used]
        return (
            are_ordered
            and has_integers
            and are_probabilities(scores)
            and not (value.any() and are_whole(scores))
        )


@dataclass(frozen=True)
class _SeparateOutputs:
    """Boxes and scores in outputs of their own: a score for each class, or else one score and a label."""

    outputs: tuple[str, ...]
    are_centered: bool
    is_dense: bool
    activation: str = "none"
    background: str = "none"

    def __str__(self) -> str:
        boxes, scores, *labels = map(repr, self.outputs)
        words = [f"boxes as {'cx,cy,w,h' if self.are_centered else 'x1,y1,x2,y2'} in {boxes}"]
        words += [
            f"scores in {scores}" + ("" if self.activation == "none" else f" after a {self.activation}")
        ]
        words += [f"labels in {each}" for each in labels]
        return ", ".join(
            words + ([] if self.background == "none" else [f"the {self.background} class for no object"])
        )

    def candidates(self, values: Values) -> dict[int, Candidates]:
        boxes, scores, *labels = (values[name] for name in self.outputs)
        shape = (len(boxes) if boxes.ndim > 2 else 1, boxes.shape[-2])
        scores = scores.reshape(*shape, scores.shape[-1] if scores.ndim == boxes.ndim else 1).astype(
            np.float64
        )
        if self.activation == "softmax":
            scores = np.exp(scores - scores.max(-1, keepdims=True))
            scores /= scores.sum(-1, keepdims=True)
        elif self.activation == "sigmoid":
            scores = (1 + np.tanh(scores / 2)) / 2
        if self.background != "none":
            scores[..., 0 if self.background == "first" else -1] = 0
        found = {
            at: Candidates.of(boxes.reshape(*shape, 4)[at], scores[at], are_centered=self.are_centered)
            for at in range(shape[0])
        }
        for each in labels:
            found = {
                at: own._replace(labels=np.rint(each.reshape(shape)[at]).astype(int))
                for at, own in found.items()
            }
        return found

    def can_compare(self, ref: tuple[int, ...], got: tuple[int, ...]) -> bool:
        """Accept another number of boxes, if the model suppresses some itself."""
        differing = sum(a != b for a, b in zip(ref, got, strict=False))
        return len(ref) == len(got) and differing <= (not self.is_dense and self.activation == "none")


def find_layout(example: Example, options: Options, image: ImageInput | None, min_score: float) -> Layout:
    """Return the one layout that fits. Raise LayoutMismatch if none does, and SeamError if several do."""
    arrays = {name: value for name, value in example.outputs.items() if is_numeric(value)}
    wanted = options.choice("layout", "yolov8", "yolov5", "rows", "separate")
    for key, choices in _CHOICES.items():  # a typo is one even where the option is not needed
        options.choice(key, *choices)
    if len(example.outputs) == 2 and wanted in (None, "rows") and (labeled := _rows_with_labels(arrays)):
        return labeled
    if len(example.outputs) > 1:
        if wanted not in (None, "separate"):
            raise LayoutMismatch("that layout has one output")
        return _separate(arrays, options)
    name, value = example.only
    is_wrapped = value.ndim == 4 and value.shape[:2] == (1, 1)  # as Caffe's and OpenVINO's SSD have it
    if not (value.ndim in (2, 3) or is_wrapped) or wanted == "separate":
        raise LayoutMismatch("it has no rows of boxes")
    rows = (
        _rows(name, value, options, is_required=wanted == "rows" or is_wrapped)
        if wanted in (None, "rows")
        else None
    )
    if is_wrapped and not rows:
        raise LayoutMismatch("it has no rows of boxes")
    return rows or _head(
        name, value, options, wanted, image.size(example.inputs) if image else None, min_score
    )


def _rows_with_labels(arrays: Values) -> _Rows | None:
    """Find boxes with their scores in one output, and their labels in the other, as MMDeploy has them."""
    for name, other in itertools.permutations(arrays, 2):
        rows, value = _Rows((name, other), _COLUMN_ORDERS[-1]), arrays[name]
        if value.shape == (*arrays[other].shape, 5) and are_whole(arrays[other]) and rows.fits(value):
            return rows
    return None


def _rows(name: str, value: Array, options: Options, *, is_required: bool) -> _Rows | None:
    if (text := options.text("columns")) is not None:
        columns = tuple(text.split("/"))
        if len(columns) != value.shape[-1] or any(columns.count(each) != 1 for each in _COLUMN_ORDERS[-1]):
            raise SeamError(
                f"columns={text} does not fit {name!r}, which is {format_shape(value.shape)}",
                f"Name every column, as in columns={'/'.join(_COLUMN_ORDERS[0])}. Others may be batch, or _.",
            )
        return _Rows((name,), columns)
    sized = [_Rows((name,), order) for order in _COLUMN_ORDERS if len(order) == value.shape[-1]]
    fitting = [
        each
        for each in sized
        if each.fits(value) and (is_required or value.shape[-2] <= _MOST_QUERIES or value.shape[-1] > 5)
    ]
    if (fitting or is_required) and sized and (fitting or sized)[0].columns == _COLUMN_ORDERS[0]:
        return sized[0]
    if len(fitting) > 1 or (is_required and not fitting):
        orders = ("/".join(each.columns) for each in fitting or sized[:1] or [_Rows((), _COLUMN_ORDERS[0])])
        raise options.ambiguity_error(
            f"the values of {name!r} do not show what its columns are", "columns", *orders
        )
    return next(iter(fitting), None)


def _head(
    name: str,
    value: Array,
    options: Options,
    version: str | None,
    size: tuple[int, int] | None,
    min_score: float,
) -> Head:
    """Find the axis on which scores follow a box, and tell whether the first of them is an objectness."""
    classes = {axis: _leading_scores(_anchor_rows(value, axis)) for axis in range(value.ndim - 2, value.ndim)}
    axes = [axis for axis, count in classes.items() if count]
    if not axes:
        raise LayoutMismatch("it has no boxes with scores from 0 to 1")
    if len(axes) > 1 and value.shape[-1] == value.shape[-2] and version is None:
        raise options.ambiguity_error(
            f"{name!r} is {format_shape(value.shape)}, which fits two layouts", "layout", "yolov8", "yolov5"
        )
    axis = min(axes if version != "yolov5" else axes[::-1], key=lambda at: value.shape[at])
    rows = _anchor_rows(value, axis)
    cells = size and size[0] * size[1] / 32**2
    by_anchors = (
        each for each, count in _ANCHORS_PER_CELL.items() if cells and rows.shape[1] == cells * count
    )
    version = version or next(by_anchors, None)
    if version is None:
        objectness, others = rows[..., 4], rows[..., 5 : 4 + classes[axis]].max(-1, initial=0)
        # Class scores that are conditional on an objectness are high beside it, or are high everywhere.
        are_both_high = (np.minimum(objectness, others) >= min_score).any()
        is_conditional = are_both_high or np.median(others) >= min_score / 2
        is_v5 = axis == value.ndim - 1 and (is_conditional or not (others >= min_score).any())
        version = "yolov5" if is_v5 and classes[axis] > 1 else "yolov8"
    first = 4 + (version == "yolov5")
    if (count := classes[axis] + 4 - first) < 1:
        raise LayoutMismatch("it has no class beside its objectness")
    # Most anchors hold nothing. So a channel that is high at most, after some that are not, is no class.
    are_high = np.median(rows[..., first : first + count], (0, 1)) >= min_score / 2
    if version == "yolov8" and are_high.any() and not are_high[0]:
        count = int(are_high.argmax())
    count = options.integer("classes", 1, rows.shape[-1] - first) or count
    return Head((name,), version, axis, count, rows.shape[-1] - first - count)


def _anchor_rows(value: Array, axis: int) -> Array:
    """Return a head as [batch, anchor, channel]."""
    rows = np.moveaxis(value, axis, -1)
    return rows if rows.ndim == 3 else rows[None]


def _leading_scores(rows: Array) -> int:
    """Count the channels after a box that hold scores; or return 0 if the box has a negative size."""
    if rows.shape[-1] < 5 or not rows.size or rows[..., 2:4].min() < -0.01 * rows[..., :4].max():
        return 0
    are_scores = [are_probabilities(rows[..., at]) for at in range(4, rows.shape[-1])]
    return [*are_scores, False].index(False)


def _separate(arrays: Values, options: Options) -> _SeparateOutputs:
    """Find the boxes, and the scores and any labels that have a value for each box."""
    holding = [name for name, value in arrays.items() if value.ndim in (2, 3) and value.shape[-1] == 4]
    if len(holding) > 1:  # there are four classes
        holding = [name for name in holding if "box" in name.lower()] or [
            n for n in holding if arrays[n].min(initial=0) >= 0
        ]
    if len(holding) != 1:
        raise LayoutMismatch("no one output of these holds the boxes")
    boxes = arrays[holding[0]]
    rest = {
        n: v for n, v in arrays.items() if n != holding[0] and boxes.shape[:-1] in (v.shape, v.shape[:-1])
    }
    single = [
        name for name, value in rest.items() if value.shape in (boxes.shape[:-1], (*boxes.shape[:-1], 1))
    ]
    labels = [name for name in single if rest[name].dtype.kind != "f" or "label" in name or "class" in name]
    labels = labels or [name for name in single if len(single) > 1 and are_whole(rest[name])]
    scores = [name for name in rest if name not in labels]
    scores = scores if len(scores) == 1 else [name for name in scores if "logit" in name or "score" in name]
    if len(scores) != 1 or len(labels) > 1:
        raise LayoutMismatch(f"no one output holds the scores for the boxes in {quoted(holding)}")
    are_ordered = bool((boxes[..., :2] <= boxes[..., 2:]).all())
    are_centered = (options.text("boxes") or ("xyxy" if are_ordered else "cxcywh")) == "cxcywh"
    outputs, is_dense = (holding[0], scores[0], *labels), boxes.shape[-2] > _MOST_QUERIES
    return _SeparateOutputs(
        outputs,
        are_centered,
        is_dense,
        *_activation(scores[0], arrays[scores[0]], scores[0] in single, options),
    )


def _activation(name: str, scores: Array, is_single: bool, options: Options) -> tuple[str, str]:
    """Return what makes probabilities of the scores, and which class stands for no object.

    Most boxes hold nothing. So with a softmax that class wins most of them, and with a sigmoid most are low.
    """
    winners = np.zeros(0) if is_single or not scores.size else scores.argmax(-1)
    ends = {"first": 0, "last": scores.shape[-1] - 1}
    common = next(
        (place for place, at in ends.items() if winners.size and np.mean(winners == at) > 0.5), None
    )
    activation = options.text("activation")
    if activation is None and are_probabilities(scores):
        activation = "none"
    elif activation is None:
        are_low = np.median(scores if is_single else scores.max(-1)) < 0
        if not (common or are_low or is_single):
            raise options.ambiguity_error(
                f"{name!r} holds logits, and nothing shows their activation",
                "activation",
                "softmax",
                "sigmoid",
            )
        activation = "sigmoid" if are_low or is_single else "softmax"
    is_exclusive = activation == "softmax" or (not is_single and np.allclose(scores.sum(-1), 1, atol=0.01))
    background = options.text("background")
    return activation, background or ((common or "last") if is_exclusive else "none")


def _from_centers(boxes: Array) -> Array:
    return np.concatenate([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2], -1)
