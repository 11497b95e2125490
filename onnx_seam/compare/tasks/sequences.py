"""Tasks on sequences: embeddings that are pooled over tokens, and text that is decoded from frames."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from onnx_seam.compare.numerics import Power
from onnx_seam.compare.tasks.base import (
    Counts,
    Example,
    LayoutMismatch,
    Mask,
    ModelTask,
    Options,
    Score,
    View,
    margin_power,
)
from onnx_seam.graph.tensors import Array, Values
from onnx_seam.util.errors import SeamError
from onnx_seam.util.messages import counted
from onnx_seam.util.notation import format_shape
from onnx_seam.util.textfiles import read_text

_LEAST_BLANK_SHARE = 0.3  # of the frames; a trained model gives the blank more, and no character gets so many


@dataclass(frozen=True, kw_only=True)
class Embedding(ModelTask):
    """The mean cosine between the two sides' vectors."""

    options = ("pooling", "mask")
    figure = "mean cosine"
    is_discrete = False
    pooling: str
    mask: Mask | None

    @classmethod
    def read(cls, example: Example, options: Options) -> Self:
        name, value = example.only
        if value.dtype.kind != "f" or value.size < 2 or value.shape[1:] == (1,):
            raise LayoutMismatch("it holds no vectors of floats")
        has_tokens = value.ndim == 3 and value.shape[-1] > 1
        pooling = options.choice("pooling", "mean", "first", "none") or ("mean" if has_tokens else "none")
        if pooling != "none" and not has_tokens:
            raise LayoutMismatch("it has no axis of tokens to pool over")
        return cls(kind=options.kind, outputs=(name,), pooling=pooling, mask=example.mask_for(value, options))

    @property
    def reading(self) -> str:
        tokens = f"the tokens that {self.mask.name!r} does not mark as padding" if self.mask else "all tokens"
        ways = {"mean": f"the mean over {tokens}", "first": "the first token"}
        return ways.get(
            self.pooling, f"a vector for each of {tokens}" if self.mask else "each vector as it is"
        )

    def score(self, ref: Values, got: Values, inputs: Values) -> Score:
        wanted, made = (
            self._vectors(side[self.outputs[0]].astype(np.float64), inputs) for side in (ref, got)
        )
        first, second = np.linalg.norm(wanted, axis=1), np.linalg.norm(made, axis=1)
        with np.errstate(all="ignore"):
            cosines = np.clip(np.nan_to_num(np.einsum("ij,ij->i", wanted, made) / first / second), -1, 1)
        cosines = np.where((wanted == made).all(1), 1, cosines)[(first > 0) | (second > 0)]
        total = float(cosines.sum())
        return Score({"total": total, "count": len(cosines)}, Power(len(cosines), 2 * (len(cosines) - total)))

    def _vectors(self, value: Array, inputs: Values) -> Array:
        if value.ndim != 3 or value.shape[-1] == 1:
            return value.reshape(len(value) if value.ndim > 1 else 1, -1)
        if self.pooling == "first":
            return value[:, 0]
        tokens = self.mask.tokens(inputs, value) if self.mask else np.ones(value.shape[:2], bool)
        # The sum has the mean's direction, which is all that a cosine sees.
        return np.asarray(value[tokens] if self.pooling == "none" else value.sum(1, where=tokens[..., None]))

    def describe(self, counts: Counts) -> str:
        return f"over {counted(round(counts['count']), 'vector')}"


@dataclass(frozen=True, kw_only=True)
class Ctc(ModelTask):
    """One minus the character error rate between the two sides' greedy decodings."""

    options = ("blank", "layout", "alphabet")
    figure = "1 minus the character error rate"
    layout: str  # the axes: batch, time and, unless the output holds labels, class
    blank: int
    alphabet: tuple[str, ...]  # by class, to show the decodings; empty if it is not known

    @classmethod
    def read(cls, example: Example, options: Options) -> Self:
        name, value = example.only
        axes = "btc" if value.dtype.kind == "f" else "bt"
        if value.ndim not in (len(axes), len(axes) - 1) or not value.size:
            raise LayoutMismatch("it has no scores for each frame")
        layout = axes[-value.ndim :]
        if value.ndim == 3:
            layout = options.choice("layout", "btc", "tbc", "bct") or _axis_order(
                name, value, example.batch, options
            )
        labels = _frame_labels(value, layout)
        classes = value.shape[layout.index("c")] if "c" in layout else 2**31
        last = classes - 1
        blank = last if options.text("blank") == "last" else options.integer("blank", -classes, last)
        if blank is None:
            blank = last if np.mean(labels == last) > max(np.mean(labels == 0), _LEAST_BLANK_SHARE) else 0
        alphabet = _alphabet(example, options, classes if "c" in layout else None, blank % classes)
        return cls(
            kind=options.kind, outputs=(name,), layout=layout, blank=blank % classes, alphabet=alphabet
        )

    @property
    def reading(self) -> str:
        axes = ", ".join({"b": "batch", "t": "time", "c": "class"}[axis] for axis in self.layout)
        return f"[{axes}], with class {self.blank} as the blank"

    def score(self, ref: Values, got: Values, inputs: Values) -> Score:
        from rapidfuzz.distance import Levenshtein

        wanted, made = ref[self.outputs[0]], got[self.outputs[0]]
        texts = list(zip(self._decoded(wanted), self._decoded(made), strict=True))
        edits = [Levenshtein.distance(*pair) for pair in texts]
        counts: Counts = {"edits": sum(edits), "count": sum(len(text) for text, _ in texts)}
        power = Power(wanted.size, int(np.count_nonzero(wanted != made)))
        if "c" in self.layout:
            power = margin_power(*(np.moveaxis(each, self.layout.index("c"), -1) for each in (wanted, made)))
        first, second = texts[int(np.argmax(edits))] if texts else ([], [])
        return Score(counts, power, View((self._spelled(first), self._spelled(second))))

    def decisions(self, counts: Counts) -> float | None:
        return counts.get("count") if "c" in self.layout else None

    def _decoded(self, value: Array) -> list[list[int]]:
        """Take each frame's best class, join its repeats, and drop the blanks."""
        rows = _frame_labels(value, self.layout)
        return [row[(np.diff(row, prepend=-1) != 0) & (row != self.blank)].tolist() for row in rows]

    def _spelled(self, classes: list[int]) -> str:
        is_known = max(classes, default=0) < len(self.alphabet)
        return "".join(self.alphabet[each] for each in classes) if is_known else " ".join(map(str, classes))

    def agreement(self, counts: Counts) -> float | None:
        if not counts.get("count"):
            return 0.0 if counts.get("edits") else None
        return max(1 - counts["edits"] / counts["count"], 0)

    def describe(self, counts: Counts) -> str:
        return f"{counted(round(counts['edits']), 'edit')} in {counted(round(counts['count']), 'character')}"

    def lack_of_evidence(self, counts: Counts) -> str | None:
        return None if counts.get("count") else "decodes to no text"


def _axis_order(name: str, value: Array, batch: int | None, options: Options) -> str:
    """Tell the order of the scores' axes, from the inputs' batch size and from where the blank wins."""
    fitting = [
        order for order, size in zip(("btc", "tbc"), value.shape, strict=False) if size == (batch or 1)
    ]
    if len(fitting) != 1 and value.shape[:2] != (1, 1):
        cause = f"in {name!r}, which is {format_shape(value.shape)}, the batch or the time may come first"
        raise options.ambiguity_error(cause, "layout", "btc", "tbc")
    if fitting == ["tbc"]:
        return "tbc"
    # Along the axis of the classes, the blank wins many frames.
    winners = (value.argmax(axis) for axis in (2, 1))
    last, middle = (
        max(np.mean(each == 0), np.mean(each == size - 1))
        for each, size in zip(winners, value.shape[:0:-1], strict=True)
    )
    is_middle = value.shape[1] > 2 and last < _LEAST_BLANK_SHARE <= middle
    # But a line may be full of text, and an end frame may be where most classes peak, though only just.
    return "bct" if is_middle and _usual_lead(value, 1) > _usual_lead(value, 2) else "btc"


def _usual_lead(value: Array, axis: int) -> float:
    """Return by how much the largest score along an axis usually beats the next."""
    return float(
        np.median(np.diff(np.sort(np.moveaxis(value, axis, -1))[..., -2:], prepend=-np.inf)[..., -1])
    )


def _frame_labels(value: Array, layout: str) -> Array:
    """Return the best class of each frame, as [batch, time]."""
    labels = value.argmax(layout.index("c")) if "c" in layout else value
    return np.atleast_2d(labels.T if layout.startswith("tb") else labels).astype(np.int64)


def _alphabet(example: Example, options: Options, classes: int | None, blank: int) -> tuple[str, ...]:
    """Return the symbol of each class: from the user's file, or from the metadata that PaddleOCR leaves."""
    file = options.text("alphabet")
    stored = {each.key: each.value for each in example.source.model.proto.metadata_props}
    text = stored.get("character", "") if file is None else read_text(Path(file))
    symbols = [line.strip(" ") or line[:1] for line in text.rstrip("\n").split("\n")]  # one may be a space
    if classes is None or len(symbols) < classes:
        symbols.insert(blank, "")
    symbols += [" "] * (len(symbols) + 1 == classes)  # such lists leave out a last class, for the space
    if file is not None and classes not in (None, len(symbols)):
        raise SeamError(
            f"{file} does not have a symbol for each of the {classes} classes",
            "Put one on each line, in the order of the classes. The blank may be left out.",
        )
    return tuple(symbols) if text and classes in (None, len(symbols)) else ()
