"""Detection: decode both sides' boxes, and match them by class and overlap."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from onnx_seam.compare.numerics import Power
from onnx_seam.compare.tasks.base import (
    Box,
    Counts,
    Example,
    ImageInput,
    ModelTask,
    Options,
    Score,
    View,
    are_whole,
    is_numeric,
    power,
)
from onnx_seam.compare.tasks.box_layouts import Candidates, Head, Layout, find_layout
from onnx_seam.graph.tensors import Array, Value, Values
from onnx_seam.util.messages import counted

_SCORE, _SUPPRESSION_IOU, _MATCH_IOU = 0.25, 0.45, 0.5  # as YOLO's own tools have them
_MAX_DETECTIONS = 1000  # of an image, so that parts that find something everywhere do not take for ever
_MAX_DRAWN = 100


class _Matching(NamedTuple):
    """Both sides' detections in one image, and for each of the parts' the source's that it matches, or -1."""

    ref: Candidates
    got: Candidates
    partners: Array

    @property
    def matched(self) -> int:
        return int(np.count_nonzero(self.partners >= 0))

    @property
    def unmatched(self) -> int:
        return len(self.ref.scores) + len(self.got.scores) - 2 * self.matched


@dataclass(frozen=True, kw_only=True)
class Detection(ModelTask):
    """The F1 score of the parts' detections, with the source's as the truth."""

    options = (
        "score",
        "nms",
        "iou",
        "layout",
        "classes",
        "columns",
        "boxes",
        "activation",
        "background",
        "embed_images",
    )
    figure = "F1"
    layout: Layout
    min_score: float
    suppression_iou: float  # 1 suppresses nothing
    match_iou: float
    image: ImageInput | None
    count: str | None  # the output that says how many of each image's boxes are real

    @classmethod
    def read(cls, example: Example, options: Options) -> Self:
        score, iou = options.number("score", 0, 1), options.number("iou", 0, 1)
        nms = 1 if options.text("nms") == "none" else options.number("nms", 0, 1)
        count = next((name for name, value in example.outputs.items() if _is_count(name, value)), None)
        example = example._replace(
            outputs={n: v for n, v in example.outputs.items() if n != count} or example.outputs
        )
        image, score = example.image_input(options), _SCORE if score is None else score
        layout = find_layout(example, options, image, score)
        return cls(
            kind=options.kind,
            outputs=(*layout.outputs, *([count] if count else ())),
            count=count,
            layout=layout,
            min_score=score,
            suppression_iou=nms if nms is not None else _SUPPRESSION_IOU if layout.is_dense else 1,
            match_iou=_MATCH_IOU if iou is None else iou,
            image=image,
        )

    @property
    def reading(self) -> str:
        nms = f", suppressed at an IoU of {self.suppression_iou:g}" if self.suppression_iou < 1 else ""
        matched = f"matched at an IoU of {self.match_iou:g}"
        counted_by = f", as many as {self.count!r} says" if self.count else ""
        return f"{self.layout}{counted_by}; from a score of {self.min_score:g}{nms}, and {matched}"

    @property
    def reads_all(self) -> bool:
        return not (isinstance(self.layout, Head) and self.layout.further)

    def skipped(self, value: Array) -> Array:
        return self.layout.further_channels(value) if isinstance(self.layout, Head) else value[:0]

    def can_compare(self, ref: Array, got: Array) -> bool:
        return ref.shape == np.shape(got) or (
            ref.ndim > 0 and self.layout.can_compare(ref.shape, np.shape(got))
        )

    def _candidates(self, values: Values) -> dict[int, Candidates]:
        found = self.layout.candidates(values)
        if self.count is None:
            return found
        counts = np.ravel(values[self.count]).astype(int)
        counts = counts if len(counts) == len(found) else np.full(len(found), counts.sum())
        return {
            item: each.at(np.arange(len(each.scores)) < n)
            for (item, each), n in zip(found.items(), counts, strict=True)
        }

    def score(self, ref: Values, got: Values, inputs: Values) -> Score:
        wanted, made = self._candidates(ref), self._candidates(got)
        pairs = [
            (wanted.get(item, Candidates.none()), made.get(item, Candidates.none()))
            for item in sorted({0, *wanted, *made})
        ]
        matchings = [self._matching(*pair) for pair in pairs]
        matched, total = sum(each.matched for each in matchings), Power()
        counts: Counts = {
            "matched": matched,
            "lost": sum(len(each.ref.scores) for each in matchings) - matched,
            "new": sum(len(each.got.scores) for each in matchings) - matched,
        }
        for pair, matching in zip(pairs, matchings, strict=True):
            total = total.plus(
                self._anchor_power(*pair)
                if self.layout.is_dense and not self.count
                else _matching_power(matching)
            )
        item = max(range(len(matchings)), key=lambda at: matchings[at].unmatched)
        return Score(counts, total, self._view(matchings[item], inputs, item))

    def _matching(self, ref: Candidates, got: Candidates) -> _Matching:
        """Match as COCO does: the parts' detections by score, each to the best overlap that is free."""
        ref, got = self._detections(ref), self._detections(got)
        partners, is_free = np.full(len(got.scores), -1), np.ones(len(ref.scores), bool)
        for at in range(len(partners)) if is_free.size else ():
            overlaps = np.where(is_free & (ref.labels == got.labels[at]), _iou(got.boxes[at], ref.boxes), -1)
            if overlaps.max() >= self.match_iou:
                partners[at] = overlaps.argmax()
                is_free[partners[at]] = False
        return _Matching(ref, got, partners)

    def _detections(self, found: Candidates) -> Candidates:
        """Keep those that reach the threshold, by score, unless a better of their class covers them."""
        order = np.flatnonzero(found.scores >= self.min_score)
        order, kept = order[np.argsort(-found.scores[order], kind="stable")], list[int]()
        while order.size and len(kept) < _MAX_DETECTIONS:
            best, order = order[0], order[1:]
            kept.append(best)
            is_covered = _iou(found.boxes[best], found.boxes[order]) > self.suppression_iou
            order = order[~(is_covered & (found.labels[order] == found.labels[best]))]
        return found.at(np.array(kept, int))

    def _anchor_power(self, ref: Candidates, got: Candidates) -> Power:
        """Compare anchor by anchor, wherever either side comes near to a detection."""
        near = np.flatnonzero(np.maximum(ref.scores, got.scores) >= self.min_score / 2)
        return _power_of_pairs(ref.at(near), got.at(near))

    def _view(self, matching: _Matching, inputs: Values, item: int) -> View:
        boxes = sorted(_drawn_boxes(matching), key=lambda box: box.is_matched)[:_MAX_DRAWN]
        extent = [max((box.corners[at] for box in boxes), default=1) for at in (2, 3)]
        width, height = self.image.size(inputs) if self.image else (max(each, 1) for each in extent)
        if max(extent) <= 2:  # they are shares of the image's sides
            width, height = (width, height) if self.image else (100, 100)
            boxes = [
                box._replace(corners=tuple(np.multiply(box.corners, (width, height) * 2))) for box in boxes
            ]
        image = self.image.thumbnail(inputs, item) if self.image and matching.unmatched else None
        return View(boxes=boxes, size=(width, height), image=image)

    def agreement(self, counts: Counts) -> float | None:
        found = 2 * counts["matched"] + counts["lost"] + counts["new"] if counts else 0
        return 2 * counts["matched"] / found if found else None

    def decisions(self, counts: Counts) -> float | None:
        return 2 * (counts["matched"] + counts["lost"]) if self.layout.is_dense and not self.count else None

    def describe(self, counts: Counts) -> str:
        total = counted(round(counts["matched"] + counts["lost"]), "detection")
        matched, lost, new = (f"{counts[key]:,.0f}" for key in ("matched", "lost", "new"))
        return f"{matched} of {total} kept, {lost} lost and {new} new"

    def lack_of_evidence(self, counts: Counts) -> str | None:
        return None if counts["matched"] + counts["lost"] else "detects nothing"


def _is_count(name: str, value: Value) -> bool:
    """Tell whether an output is a number of detections for each image, such as `num_detections`."""
    is_named = re.search("num|count", name.lower())
    return bool(is_named) and is_numeric(value) and max(value.shape[1:], default=1) == 1 and are_whole(value)


def _iou(box: Array, others: Array) -> Array:
    """Return the area that a box shares with each of others, over that which they cover together."""
    sides = np.minimum(box[2:], others[:, 2:]) - np.maximum(box[:2], others[:, :2])
    shared = np.maximum(sides, 0).prod(-1)
    union = (box[2:] - box[:2]).prod() + (others[:, 2:] - others[:, :2]).prod(-1) - shared
    with np.errstate(all="ignore"):
        overlaps = np.fmax(shared / union, 0)  # which makes 0 of a NaN
    return np.where((others == box).all(-1), 1, overlaps)  # even one with no area


def _power_of_pairs(ref: Candidates, got: Candidates) -> Power:
    """Add up how far scores move, and corners as a share of their box. Another class loses all the score."""
    sides = np.tile(np.maximum(ref.boxes[:, 2:] - ref.boxes[:, :2], 1e-9), 2)
    moves = np.minimum(np.abs(got.boxes - ref.boxes) / sides, 1) * ref.scores[:, None]
    changes = np.where(ref.labels == got.labels, got.scores - ref.scores, np.maximum(ref.scores, got.scores))
    return power(ref.scores, np.append(changes, moves))


def _matching_power(matching: _Matching) -> Power:
    """Compare matched detections. One that has no match is wrong by its whole score."""
    ref, got, partners = matching
    is_matched = partners >= 0
    lost = np.delete(ref.scores, partners[is_matched])
    paired = _power_of_pairs(ref.at(partners[is_matched]), got.at(is_matched))
    return paired.plus(power(lost, np.append(lost, got.scores[~is_matched])))


def _drawn_boxes(matching: _Matching) -> Iterator[Box]:
    ref, got, partners = matching
    sides = (ref, np.isin(np.arange(len(ref.scores)), partners)), (got, partners >= 0)
    for found, are_matched in sides:
        columns = (each.tolist() for each in (found.boxes, found.labels, found.scores, are_matched))
        for corners, label, score, is_matched in zip(*columns, strict=True):
            yield Box(tuple(corners), label, score, found is ref, is_matched)
