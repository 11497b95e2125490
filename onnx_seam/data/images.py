"""Image inputs: which axis is which, how pixels are normalised, and how a file is read to fit."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from onnx_seam.graph import protos
from onnx_seam.graph.index import Graph
from onnx_seam.graph.tensors import Array, Dim, TensorSpec, dtype_name, is_float, is_integer, numpy_dtype
from onnx_seam.util.errors import SeamError
from onnx_seam.util.imports import import_extra
from onnx_seam.util.notation import format_shape, split_list
from onnx_seam.util.option_groups import IMAGE_ORDERS, ImageOptions, Numbers

_CHANNELS = (1, 3, 4)
_MIN_SIDE = 5  # a fixed size below this is taken for channels
MAX_PIXELS = 120 * 10**6
_FORMATS = ("JPEG", "PNG", "BMP")
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_HUGE_PIXELS = 25 * 10**6
_REDUCING_GAP = 16  # times the final size, which leaves the result within a level or two of a direct resize
_BAND_PIXELS = 10**6
_EXIF_ORIENTATION = 0x0112
# By orientation. Pillow's exif_transpose also rewrites the other tags, and fails on any of a wrong type.
_TURNS_IN_PLACE = ("FLIP_LEFT_RIGHT", "ROTATE_180", "FLIP_TOP_BOTTOM")
_TURNS: dict[object, str] = dict(
    enumerate((*_TURNS_IN_PLACE, "TRANSPOSE", "ROTATE_270", "TRANSVERSE", "ROTATE_90"), 2)
)

NoteChange = Callable[[str], None]  # is told, in a few words, of each change that is made to an image


class ImageLayout(NamedTuple):
    """The order and the sizes of an image input's axes."""

    axes: str  # such as NCHW
    sizes: dict[str, Dim]

    @property
    def channels(self) -> int:
        size = self.sizes.get("C", 1)
        return size if isinstance(size, int) else 3

    def fixed(self, axis: str) -> int | None:
        """Return the size of an axis, such as "H", if it is there and static."""
        size = self.sizes.get(axis)
        return size if isinstance(size, int) else None


def image_layout(graph: Graph, name: str, spec: TensorSpec) -> ImageLayout | None:
    """Return an input's layout as an image, or None if it cannot be one."""
    shape = spec.shape or ()
    if spec.inner is not None or not (is_float(spec.dtype) or is_integer(spec.dtype)):
        return None
    if spec.shape is None and _convolved_channels(graph, name):
        shape = (None,) * 4
    candidates = {4: ("NCHW", "NHWC"), 3: ("CHW", "HWC", "NHW"), 2: ("HW",)}.get(len(shape), ())
    fitting = []
    for layout in (ImageLayout(axes, dict(zip(axes, shape, strict=True))) for axes in candidates):
        sides = [layout.fixed(axis) for axis in "HW"]
        has_channels = layout.fixed("C") in (None, *_CHANNELS) if "C" in layout.axes else None not in sides
        least = 1 if layout.fixed("C") and len(shape) == 4 else _MIN_SIDE
        if has_channels and all(side is None or side >= least for side in sides):
            fitting.append(layout)
    stated = [each for each in fitting if each.fixed("C") or "C" not in each.axes]
    if stated or not fitting:
        return next(iter(stated), None)
    # Nothing in the shape says where the channels are, so go by what reads it.
    if (channels := _convolved_channels(graph, name)) in _CHANNELS:
        return fitting[0]._replace(sizes=fitting[0].sizes | {"C": channels})
    is_transposed = any(node.op_type == "Transpose" for node in graph.reader_nodes(name))
    return (fitting[-1] if is_transposed else fitting[0]) if len(shape) == 4 else None


def _convolved_channels(graph: Graph, name: str) -> int | None:
    """Return the number of channels that a 2-D Conv which reads this tensor takes, if there is one."""
    for node in graph.reader_nodes(name):
        if node.op_type == "Conv" and len(dims := graph.weight_shape(node.input[1])) == 4:
            return int(dims[1] * protos.attribute(node, "group", 1))
    return None


class Normalization(NamedTuple):
    """How pixels become a model's values: `(pixel - mean) / std`, with the channels in `order`.

    An empty mean or std takes the default for the input's type.
    """

    mean: tuple[float, ...]
    std: tuple[float, ...]
    order: str

    @classmethod
    def from_options(cls, options: ImageOptions) -> Normalization:
        order = str(options.image_order).lower()
        if order not in IMAGE_ORDERS:
            raise SeamError(f"--image-order is {options.image_order!r}", "Choose rgb or bgr.")
        std = _parse_numbers(options.image_std, "--image-std")
        if 0 in std:
            raise SeamError(
                "--image-std holds a 0, and pixels are divided by it", "Give 1 to leave them as they are."
            )
        return cls(_parse_numbers(options.image_mean, "--image-mean"), std, order)

    @property
    def looks_too_small(self) -> bool:
        """Whether the mean and std seem to be meant for pixels from 0 to 1."""
        return bool(self.std) and max(map(abs, (*self.mean, *self.std))) < 1

    def color_order(self, channels: int) -> str:
        return self.order.upper() + "A"[: channels - 3] if channels > 1 else "grey"

    def formula(self, dtype: int) -> str:
        """Spell the arithmetic, for a message."""
        mean, std = (",".join(f"{number:g}" for number in side) for side in self._mean_and_std(dtype))
        return "raw bytes" if (mean, std) == ("0", "1") else f"(pixel - {mean}) / {std}"

    def apply(self, pixels: Array, dtype: int) -> Array:
        """Normalise `pixels`, whose channels are last and in the model's order, and cast them to `dtype`."""
        mean, std = self._mean_and_std(dtype)
        for flag, numbers in (("--image-mean", mean), ("--image-std", std)):
            if len(numbers) not in (1, pixels.shape[-1]):
                raise SeamError(
                    f"{flag} has {len(numbers)} numbers, for {pixels.shape[-1]}-channel images",
                    "Give one for each channel, or one for all.",
                )
        values: Array = (pixels.astype(np.float32) - np.array(mean, np.float32)) / np.array(std, np.float32)
        if is_float(dtype):
            return values.astype(numpy_dtype(dtype))
        values = np.rint(values)
        if not np.array_equal(values.astype(numpy_dtype(dtype)), values):
            raise SeamError(
                f"{self.formula(dtype)} gives values that do not fit the input's {dtype_name(dtype)}",
                "Correct --image-mean and --image-std, or leave them out.",
            )
        return values.astype(numpy_dtype(dtype))

    def _mean_and_std(self, dtype: int) -> tuple[tuple[float, ...], tuple[float, ...]]:
        mean, std = 128 if dtype_name(dtype) == "int8" else 0, 255 if is_float(dtype) else 1
        return self.mean or (mean,), self.std or (std,)


def _parse_numbers(given: Numbers, flag: str) -> tuple[float, ...]:
    """Read `--image-mean` or `--image-std`: one number, or one for each channel."""
    if given is None:
        return ()
    try:
        numbers = np.array(
            split_list(given.strip("[]() ")) if isinstance(given, str) else given, float
        ).ravel()
    except (TypeError, ValueError):
        numbers = np.array([])
    if not numbers.size or not np.isfinite(numbers).all():
        raise SeamError(f"{flag} is {given!r}", "Give one number, or one for each channel: 123.7,116.3,103.5")
    return tuple(numbers.tolist())


def read_image(
    path: Path, layout: ImageLayout, normalization: Normalization, dtype: int, note: NoteChange
) -> Array:
    """Read a JPEG, PNG or BMP file as the value of an input with this layout and dtype."""
    pixels = _read_pixels(path, layout, note)
    if layout.channels > 1 and normalization.order == "bgr":
        pixels = pixels[..., [2, 1, 0, 3][: layout.channels]]
    values = normalization.apply(pixels, dtype)[None]
    if (batch := layout.fixed("N") or 1) > 1:
        note(f"repeated to fill the batch of {batch}")
        values = values.repeat(batch, 0)
    return np.ascontiguousarray(transpose_images(values, "NHWC", layout.axes))


def transpose_images(images: Array, axes: str, wanted: str) -> Array:
    """Reorder a 4-D batch from `axes` to `wanted`, which may leave out a batch or channel axis of size 1."""
    missing = [axis for axis in "NC" if axis not in wanted]
    moved = images.transpose([axes.index(axis) for axis in (*missing, *wanted)])
    return moved.reshape(moved.shape[len(missing) :])


def _read_pixels(path: Path, layout: ImageLayout, note: NoteChange) -> Array:
    """Decode an image to bytes in [height, width, channel], with the layout's size and channels."""
    pillow = import_extra("PIL.Image", "images")
    try:
        with warnings.catch_warnings(action="ignore"), pillow.open(path, formats=_FORMATS) as opened:
            if opened.width * opened.height > MAX_PIXELS:
                raise pillow.DecompressionBombError
            turn = _TURNS.get(_orientation(opened))
            is_sideways = turn not in (None, *_TURNS_IN_PLACE)
            width, height = opened.size[:: -1 if is_sideways else 1]
            size = _target_size(width, height, layout)
            if size[0] * size[1] > MAX_PIXELS:
                raise SeamError(
                    f"the image {path} would be {size[0]:,} by {size[1]:,} once it is scaled to the input, "
                    f"which is more than {MAX_PIXELS // 10**6} million pixels",
                    "Crop it, or fix both sides with --shape.",
                )
            if width * height > _HUGE_PIXELS:
                image = _reduced(opened, size[:: -1 if is_sideways else 1], layout.channels, note)
            else:
                image = _with_channels(opened, layout.channels, note)
            if turn:
                note("turned upright by their EXIF tags")
                image = image.transpose(pillow.Transpose[turn])
            if size != (width, height):
                note(f"resized to {format_shape([layout.fixed(axis) for axis in 'HW'])} (bilinear)")
                image = image.resize(size, pillow.Resampling.BILINEAR)
            return np.asarray(image).reshape(size[1], size[0], layout.channels)
    except pillow.DecompressionBombError:
        raise SeamError(
            f"the image {path} has more than {MAX_PIXELS // 10**6} million pixels", "Scale it down first."
        ) from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        cause = (
            "it is not a JPEG, PNG or BMP file" if isinstance(error, pillow.UnidentifiedImageError) else error
        )
        raise SeamError(f"cannot read the image {path}: {cause}", "Replace it, or take it out.") from error


def _orientation(image: Any) -> object:
    try:
        return image.getexif().get(_EXIF_ORIENTATION)
    except SyntaxError:  # damaged tags, which a viewer passes over too
        return None


def _reduced(image: Any, size: tuple[int, ...], channels: int, note: NoteChange) -> Any:
    """Convert a huge image and average it down towards `size`, in bands, as each conversion makes a copy."""
    pillow, least = import_extra("PIL.Image", "images"), [side * _REDUCING_GAP for side in size]
    image.draft(None, least)  # a JPEG can be decoded at a fraction of its size
    width, height = map(min, image.size, least)
    narrow, rows = pillow.new(_MODES[channels], (width, image.height)), max(1, _BAND_PIXELS // image.width)
    for top in range(0, image.height, rows):
        band = _with_channels(
            image.crop((0, top, image.width, min(top + rows, image.height))), channels, note
        )
        narrow.paste(band.resize((width, band.height), pillow.Resampling.BOX), (0, top))
    return narrow.resize((width, height), pillow.Resampling.BOX)


def _with_channels(image: Any, channels: int, note: NoteChange) -> Any:
    """Convert to 8-bit grey, RGB or RGBA. Transparency that cannot be kept is laid on white."""
    pillow = import_extra("PIL.Image", "images")
    if image.mode.startswith("I"):  # Pillow would clip 16-bit grey to a byte
        levels, transparent = np.asarray(image), image.info.get("transparency")
        image = pillow.fromarray(np.rint(levels / 257).astype(np.uint8))
        if transparent is not None:
            image.putalpha(pillow.fromarray((levels != transparent).astype(np.uint8) * 255))
    is_gray = image.mode in ("1", "L", "LA")
    if image.has_transparency_data and channels < 4:
        note("laid on white where they are transparent")
        image = pillow.alpha_composite(pillow.new("RGBA", image.size, "white"), image.convert("RGBA"))
    if is_gray != (channels == 1):
        note("repeated from grey into each colour" if is_gray else "made grey")
    return image.convert(_MODES[channels])


def _target_size(width: int, height: int, layout: ImageLayout) -> tuple[int, int]:
    """Return the width and height to resize to. Where only one is fixed, the aspect ratio is kept."""
    fixed_width, fixed_height = layout.fixed("W"), layout.fixed("H")
    scale = fixed_width / width if fixed_width else fixed_height / height if fixed_height else 1
    return fixed_width or max(1, round(width * scale)), fixed_height or max(1, round(height * scale))
