"""JPEG, PNG and BMP files as the values of an image input."""

from __future__ import annotations

import warnings
from pathlib import Path
from typing import Any

import numpy as np

from partitioner.common.errors import SeamError, import_extra
from partitioner.common.notation import format_shape
from partitioner.inputs.intake import Intake, Taken
from partitioner.inputs.layouts import Layout, picture_layout
from partitioner.model.tensors import Array

MAX_PIXELS = 120 * 10**6
_FORMATS = ("JPEG", "PNG", "BMP")
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_ORIENTATION, _TURNED = 0x0112, range(2, 9)


def looks_right(_: Path, intake: Intake) -> bool:
    """Beside other samples, a picture for a model that takes none is only a bystander."""
    name = intake.only_input
    return name is not None and picture_layout(intake.graph, name, intake.likely[name]) is not None


def read(path: Path, name: str, intake: Intake) -> Array:
    spec = intake.likely[name]
    layout = picture_layout(intake.graph, name, spec)
    if layout is None:
        raise SeamError(
            f"{path} is a picture, but the input {name!r} is {spec}, which is not the shape of one",
            "If it is, give its sizes with --shape. Otherwise save the model's input as an .npy file.",
        )
    pixels = _pixels(path, layout, intake)
    is_colour = layout.channels > 1
    if is_colour and intake.scaling.order == "bgr":
        pixels = pixels[..., [2, 1, 0, 3][: layout.channels]]
    values = intake.scaling.apply(pixels, spec.dtype)[None]
    if (batch := layout.fixed("N") or 1) > 1:
        intake.note(Taken.PICTURE_CHANGES, f"repeated to fill the batch of {batch}")
        values = values.repeat(batch, 0)
    missing = "".join(axis for axis in "NC" if axis not in layout.axes)
    values = values.transpose(["NHWC".index(axis) for axis in missing + layout.axes])
    colours = intake.scaling.order.upper() + "A"[: layout.channels - 3] if is_colour else "grey"
    intake.note(Taken.PICTURES, f"{name!r} as {colours}, {layout.axes}, {intake.scaling.formula(spec.dtype)}")
    return np.ascontiguousarray(values.reshape(values.shape[len(missing) :]))


def _pixels(path: Path, layout: Layout, intake: Intake) -> Array:
    """Return bytes, as [height, width, channel]."""
    image = import_extra("PIL.Image", "images")
    try:
        with warnings.catch_warnings(action="ignore"), image.open(path, formats=_FORMATS) as opened:
            if opened.width * opened.height > MAX_PIXELS:
                raise image.DecompressionBombError
            opened.load()
            picture = _in_mode(_upright(opened, intake), layout.channels, intake)
            size = _size(picture.width, picture.height, layout)
            if size != picture.size:
                fixed = format_shape([layout.fixed(axis) for axis in "HW"])
                intake.note(Taken.PICTURE_CHANGES, f"resized to {fixed} (bilinear)")
                picture = picture.resize(size, image.Resampling.BILINEAR)
            return np.asarray(picture).reshape(size[1], size[0], layout.channels)
    except image.DecompressionBombError:
        raise SeamError(
            f"the picture {path} has more than {MAX_PIXELS // 10**6} million pixels", "Scale it down first."
        ) from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        cause = (
            "it is not a JPEG, PNG or BMP file" if isinstance(error, image.UnidentifiedImageError) else error
        )
        raise SeamError(f"cannot read the picture {path}: {cause}", "Replace it, or take it out.") from error


def _upright(picture: Any, intake: Intake) -> Any:
    try:
        is_turned = picture.getexif().get(_ORIENTATION) in _TURNED
    except SyntaxError:  # damaged tags, which a viewer passes over too
        is_turned = False
    if not is_turned:
        return picture
    intake.note(Taken.PICTURE_CHANGES, "turned upright by their EXIF tags")
    return import_extra("PIL.ImageOps", "images").exif_transpose(picture)


def _in_mode(picture: Any, channels: int, intake: Intake) -> Any:
    image = import_extra("PIL.Image", "images")
    if picture.mode.startswith("I"):  # Pillow would clip 16-bit grey to a byte
        levels, clear = np.asarray(picture), picture.info.get("transparency")
        picture = image.fromarray(np.rint(levels / 257).astype(np.uint8))
        if clear is not None:
            picture.putalpha(image.fromarray((levels != clear).astype(np.uint8) * 255))
    is_grey = picture.mode in ("1", "L", "LA")
    if picture.has_transparency_data and channels < 4:
        intake.note(Taken.PICTURE_CHANGES, "laid on white where they are transparent")
        picture = image.alpha_composite(image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    if is_grey != (channels == 1):
        intake.note(Taken.PICTURE_CHANGES, "repeated from grey into each colour" if is_grey else "made grey")
    return picture.convert(_MODES[channels])


def _size(width: int, height: int, layout: Layout) -> tuple[int, int]:
    """Where only one side is fixed, the other keeps the picture's proportions."""
    wide, high = layout.fixed("W"), layout.fixed("H")
    scale = wide / width if wide else high / height if high else 1
    return wide or max(1, round(width * scale)), high or max(1, round(height * scale))
