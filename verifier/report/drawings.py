"""Turn what both sides made of a sample into the shapes, images and marked text that the page draws."""

from __future__ import annotations

import base64
import difflib
import io
from typing import Any

import numpy as np

from onnx_seam.compare.tasks.base import Box, View
from onnx_seam.graph.tensors import Array
from onnx_seam.util.imports import import_extra

_MAX_CLASSES_DRAWN = 24


def drawing(view: View | None) -> dict[str, Any] | None:
    """Return what tasks.html needs to draw one sample."""
    if view is None:
        return None
    return {
        "size": view.size,
        "image": None if view.image is None else _data_url(view.image),
        "boxes": _with_label_lines(
            [box for box in view.boxes if np.isfinite(box.corners).all()], view.size[0]
        )[::-1],
        "masks": view.masks and _masks(*view.masks),
        "texts": view.texts and _marked(*view.texts),
    }


def _with_label_lines(boxes: list[Box], width: float) -> list[tuple[Box, int]]:
    """Give each box the line for its label: the next, for each earlier label that it would cover."""
    corners = np.array([box.corners[:2] for box in boxes])
    return [
        (box, int((np.abs(corners[:at] - corners[at]) < (width / 2.5, width / 20)).all(1).sum()))
        for at, box in enumerate(boxes)
    ]


def _data_url(pixels: Array) -> str:
    image, file = import_extra("PIL.Image", "images"), io.BytesIO()
    image.fromarray(pixels if pixels.shape[-1] == 3 else pixels[..., 0]).save(file, "JPEG", quality=80)
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"


def _masks(source: Array, parts: Array) -> dict[str, Any]:
    """Return paths for each side's classes, and for where they differ. The commonest is the background."""
    classes, sizes = np.unique(source, return_counts=True)
    background, differs = classes[sizes.argmax()], source != parts
    drawn = [each for each in np.union1d(source, parts).tolist() if each != background][:_MAX_CLASSES_DRAWN]
    return {
        "shape": source.shape,
        "sides": [[(at, _path(side == each)) for at, each in enumerate(drawn)] for side in (source, parts)],
        "classes": drawn,
        "lost": _path(differs & (source != background)),
        "new": _path(differs & (source == background)),
    }


def _path(pixels: Array) -> str:
    """Return an SVG path with a rectangle for each run of true pixels in a row."""
    rows, edges = np.nonzero(np.diff(pixels, axis=1, prepend=False, append=False))
    runs = zip(rows[::2].tolist(), edges[::2].tolist(), edges[1::2].tolist(), strict=True)
    return "".join(f"M{start} {row}H{end}v1H{start}z" for row, start, end in runs)


def _marked(source: str, parts: str) -> list[list[tuple[str, bool]]]:
    """Cut each side's text into pieces, each with whether the other side lacks it."""
    edits = difflib.SequenceMatcher(None, source, parts, autojunk=False).get_opcodes()
    return [
        [(source[start:end], kind != "equal") for kind, start, end, _, _ in edits],
        [(parts[start:end], kind != "equal") for kind, _, _, start, end in edits],
    ]
