"""JPEG, PNG and BMP files as the values of an image input."""

from __future__ import annotations

import warnings
from pathlib import Path
from typing import Any

import numpy as np

from onnx_seam.data.adapter import Adjustment, InputAdapter
from onnx_seam.data.images import ImageLayout, image_layout
from onnx_seam.graph.tensors import Array
from onnx_seam.util.errors import SeamError
from onnx_seam.util.imports import import_extra
from onnx_seam.util.notation import format_shape

MAX_PIXELS = 120 * 10**6
_FORMATS = ("JPEG", "PNG", "BMP")
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_ORIENTATION, _TURNED = 0x0112, range(2, 9)


def looks_right(_: Path, adapter: InputAdapter) -> bool:
    """Beside other samples, a picture for a model that takes none is only a bystander."""
    name = adapter.only_input
    return name is not None and image_layout(adapter.graph, name, adapter.likely[name]) is not None


def read(path: Path, name: str, adapter: InputAdapter) -> Array:
    spec = adapter.likely[name]
    layout = image_layout(adapter.graph, name, spec)
    if layout is None:
        raise SeamError(
            f"{path} is a picture, but the input {name!r} is {spec}, which is not the shape of one",
            "If it is, give its sizes with --shape. Otherwise save the model's input as an .npy file.",
        )
    pixels = _pixels(path, layout, adapter)
    is_color = layout.channels > 1
    if is_color and adapter.scaling.order == "bgr":
        pixels = pixels[..., [2, 1, 0, 3][: layout.channels]]
    values = adapter.scaling.apply(pixels, spec.dtype)[None]
    if (batch := layout.fixed("N") or 1) > 1:
        adapter.note(Adjustment.IMAGE_CHANGES, f"repeated to fill the batch of {batch}")
        values = values.repeat(batch, 0)
    missing = "".join(axis for axis in "NC" if axis not in layout.axes)
    values = values.transpose(["NHWC".index(axis) for axis in missing + layout.axes])
    colors = adapter.scaling.order.upper() + "A"[: layout.channels - 3] if is_color else "grey"
    adapter.note(
        Adjustment.IMAGES, f"{name!r} as {colors}, {layout.axes}, {adapter.scaling.formula(spec.dtype)}"
    )
    return np.ascontiguousarray(values.reshape(values.shape[len(missing) :]))


def _pixels(path: Path, layout: ImageLayout, adapter: InputAdapter) -> Array:
    """Return bytes, as [height, width, channel]."""
    image = import_extra("PIL.Image", "images")
    try:
        with warnings.catch_warnings(action="ignore"), image.open(path, formats=_FORMATS) as opened:
            if opened.width * opened.height > MAX_PIXELS:
                raise image.DecompressionBombError
            opened.load()
            image = _in_mode(_upright(opened, adapter), layout.channels, adapter)
            size = _size(image.width, image.height, layout)
            if size != image.size:
                fixed = format_shape([layout.fixed(axis) for axis in "HW"])
                adapter.note(Adjustment.IMAGE_CHANGES, f"resized to {fixed} (bilinear)")
                image = image.resize(size, image.Resampling.BILINEAR)
            return np.asarray(image).reshape(size[1], size[0], layout.channels)
    except image.DecompressionBombError:
        raise SeamError(
            f"the picture {path} has more than {MAX_PIXELS // 10**6} million pixels", "Scale it down first."
        ) from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        cause = (
            "it is not a JPEG, PNG or BMP file" if isinstance(error, image.UnidentifiedImageError) else error
        )
        raise SeamError(f"cannot read the picture {path}: {cause}", "Replace it, or take it out.") from error


def _upright(image: Any, adapter: InputAdapter) -> Any:
    try:
        is_turned = image.getexif().get(_ORIENTATION) in _TURNED
    except SyntaxError:  # damaged tags, which a viewer passes over too
        is_turned = False
    if not is_turned:
        return image
    adapter.note(Adjustment.IMAGE_CHANGES, "turned upright by their EXIF tags")
    return import_extra("PIL.ImageOps", "images").exif_transpose(image)


def _in_mode(image: Any, channels: int, adapter: InputAdapter) -> Any:
    image = import_extra("PIL.Image", "images")
    if image.mode.startswith("I"):  # Pillow would clip 16-bit grey to a byte
        levels, clear = np.asarray(image), image.info.get("transparency")
        image = image.fromarray(np.rint(levels / 257).astype(np.uint8))
        if clear is not None:
            image.putalpha(image.fromarray((levels != clear).astype(np.uint8) * 255))
    is_grey = image.mode in ("1", "L", "LA")
    if image.has_transparency_data and channels < 4:
        adapter.note(Adjustment.IMAGE_CHANGES, "laid on white where they are transparent")
        image = image.alpha_composite(image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    if is_grey != (channels == 1):
        adapter.note(
            Adjustment.IMAGE_CHANGES, "repeated from grey into each colour" if is_grey else "made grey"
        )
    return image.convert(_MODES[channels])


def _size(width: int, height: int, layout: ImageLayout) -> tuple[int, int]:
    """Where only one side is fixed, the other keeps the picture's proportions."""
    wide, high = layout.fixed("W"), layout.fixed("H")
    scale = wide / width if wide else high / height if high else 1
    return wide or max(1, round(width * scale)), high or max(1, round(height * scale))
