"""Fill one input with values that suit its role."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from onnx import TensorProto

from onnx_seam.data.dimensions import VARIANTS, Dimensions, Shapes
from onnx_seam.data.roles import InputRole
from onnx_seam.graph.tensors import Array, TensorSpec, Value, dtype_name, is_float, numpy_dtype
from onnx_seam.util.errors import SeamError

# From values that exercise a model most to values that nearly any model accepts.
STYLES = ("varied", "plain", "small", "ones", "zeros")
_WORDS = np.array(["seam", "part", "the model", "caf\u00e9", "A", "42", "split here", "\u4e2d\u6587"], object)
_MOST_KEYS = 256
_NARROW_INTEGERS = {"uint8": (0, 256), "int8": (-128, 128), "uint4": (0, 16), "int4": (-8, 8)}
_NARROW_INTEGERS |= {"uint2": (0, 4), "int2": (-2, 2)}
_ROWS_IN_A_MARK, _COLUMNS_IN_A_MARK = 5, 4  # the last column is the gap before the next
_INKED_SHARE = 0.55
_SIDE_PER_DOT = 48


class Draw(NamedTuple):
    """Everything that decides one input of one sample."""

    name: str
    hint: InputRole
    dimensions: Dimensions
    shapes: Shapes
    style: str
    number: int  # of the sample
    rng: np.random.Generator
    bounds: tuple[Any, Any] | None
    value: Array | None
    image_axes: str  # such as NCHW, if it is to be a picture of marks


def fill(spec: TensorSpec, draw: Draw) -> Value:
    if spec.inner is None:
        return _tensor(spec, draw)
    if spec.kind == "sequence":
        return [fill(spec.inner, draw) for _ in range(2 + draw.number % 2)]
    if spec.kind == "map":
        unknown = _WORDS[:3].tolist() if spec.dtype == TensorProto.STRING else [0, 1, 2]
        keys = draw.hint.categories.get(None, unknown)[:_MOST_KEYS]
        for_values = draw._replace(hint=replace(draw.hint, categories={}))
        return {key: fill(spec.inner, for_values).flat[0] for key in keys}
    return fill(spec.inner, draw)


def _tensor(spec: TensorSpec, draw: Draw) -> Array:
    name, shape, rng = draw.name, draw.shapes[draw.name], draw.rng
    if spec.kind != "tensor" or not spec.dtype:
        raise SeamError(f"cannot generate the input {name!r}, of type {spec.onnx_type()}", "Give --inputs.")
    dtype, hint = numpy_dtype(spec.dtype), draw.hint
    values: Any
    if draw.value is not None:
        values = draw.value
    elif spec.dtype == TensorProto.STRING:
        values = rng.choice(_WORDS, shape)
    elif draw.image_axes:
        dark, light = draw.bounds or _pixel_range(spec.dtype)
        values = dark + (light - dark) * marked_page(draw.image_axes, shape, rng)
    elif draw.bounds is not None:
        values = (
            rng.uniform(*draw.bounds, shape)
            if is_float(spec.dtype)
            else rng.integers(*draw.bounds, shape, endpoint=True)
        )
    elif hint.role == "mask" and draw.style not in ("ones", "zeros"):
        values = _mask(draw) != hint.marks_padding
    elif is_float(spec.dtype):
        values = _floats(hint, draw)
    elif spec.dtype == TensorProto.BOOL:
        values = _booleans(draw)
    else:
        values = _integers(spec.dtype, draw)
    array = np.array(np.broadcast_to(values, shape), order="C").astype(dtype, copy=False)
    if draw.value is None and draw.bounds is None and draw.style in ("varied", "plain"):
        _put_categories(array, draw)
    return array


def _pixel_range(dtype: int) -> tuple[int, int]:
    low, beyond = _NARROW_INTEGERS.get(dtype_name(dtype), (0, 256))
    return (-1, 1) if is_float(dtype) else (low, beyond - 1)


def _put_categories(array: Array, draw: Draw) -> None:
    """Overwrite the columns that an encoder reads. One for a single column overrules one for them all."""
    for column, known in sorted(draw.hint.categories.items(), key=lambda item: item[0] is not None):
        if known and (column is None or (array.shape and -array.shape[-1] <= column < array.shape[-1])):
            cells = array if column is None else array[..., column]
            cells[...] = np.array(known, object if array.dtype == object else None)[
                draw.rng.integers(len(known), size=cells.shape)
            ]


def _integers(dtype: int, draw: Draw) -> Any:
    hint, shape, rng = draw.hint, draw.shapes[draw.name], draw.rng
    if draw.style in ("ones", "zeros"):
        return int(draw.style == "ones")
    if hint.role == "length":
        longest = draw.dimensions.sequence_length(draw.name, draw.shapes)
        lengths = np.asarray(
            rng.integers((longest + 1) // 2 if draw.style == "varied" else longest, longest + 1, shape)
        )
        lengths.flat[:1] = longest
        return lengths
    if hint.role == "position" and shape:
        positions = draw.dimensions.past_length(draw.shapes) + np.arange(shape[-1])
        return positions % hint.limit if hint.limit else positions
    if hint.role == "choice":
        first = hint.compared[0]
        # The last choice takes the other side of the comparisons.
        other = first // 2 if first > 1 else first + 1
        choices = [*hint.compared, other] if draw.style == "varied" else hint.compared
        return (
            rng.choice(choices, shape)
            if math.prod(shape) > 1
            else choices[draw.number % VARIANTS % len(choices)]
        )
    if hint.role in ("count", "positive"):
        return rng.integers(2, 5, shape) if draw.style != "small" else 2
    if draw.style == "small" or (hint.role == "index" and not hint.limit):
        return rng.integers(0, min(2, hint.limit or 2), shape)
    low, high = _NARROW_INTEGERS.get(dtype_name(dtype), (0, hint.limit or 10))
    values = np.asarray(rng.integers(0 if hint.limit else low, min(high, hint.limit or high), shape))
    # Tokens that the model looks for, such as end-of-sequence, go at the end of each row.
    markers = [token for token in hint.compared if 0 <= token < (hint.limit or 0)][:2]
    if markers and shape and shape[-1] > 2 * len(markers):
        values[..., -len(markers) :] = markers
    return values


def _floats(hint: InputRole, draw: Draw) -> Array:
    shape, rng = draw.shapes[draw.name], draw.rng
    if draw.style not in ("varied", "plain"):
        return np.asarray(rng.uniform(0.05, 0.95, shape))
    if hint.role == "positive":
        return np.asarray(rng.uniform(0.6, 1.2, shape))
    # A shifted mean sends a test such as "is the sum positive?" down both branches.
    mean = (0.0, 0.6, -0.6)[draw.number % VARIANTS] if hint.may_branch else 0.0
    return np.asarray(rng.normal(mean, 1, shape) * (0.1 if hint.role == "embedding" else 1))


def _booleans(draw: Draw) -> Any:
    shape = draw.shapes[draw.name]
    if draw.style != "varied":
        return draw.style in ("plain", "ones")
    return draw.rng.random(shape) < 0.5 if math.prod(shape) > 1 else draw.number % 2 == 0


def _mask(draw: Draw) -> Array:
    """Return true for tokens, with rows padded at their ends. Some row of some sample is full."""
    shape = draw.shapes[draw.name]
    # Where the sum of a mask is the end of the cache, padding would have the new tokens overwrite the past.
    guards_a_cache = draw.hint.is_counted and draw.dimensions.past_length(draw.shapes) > 0
    if not shape or draw.style == "plain" or guards_a_cache:
        return np.ones(shape, bool)
    lengths = draw.rng.integers((shape[-1] + 1) // 2, max(shape[-1], 2), (*shape[:-1], 1))
    if lengths.size > 1 or draw.number % VARIANTS == 1:
        lengths.flat[:1] = shape[-1]
    return np.asarray(np.arange(shape[-1]) < lengths)


def marked_page(axes: str, shape: tuple[int, ...], rng: np.random.Generator) -> Array:
    """Return pictures from 0 to 1, of lines of dark marks on a plain ground. `axes` is such as NCHW."""
    sizes = dict(zip(axes, shape, strict=True))
    count, channels, height, width = (sizes.get(axis, 1) for axis in "NCHW")
    dot = max(1, min(height, width) // _SIDE_PER_DOT)
    rows, columns = np.arange(height) // dot, np.arange(width) // dot
    dots = rng.random((count, 1, height // dot + 1, width // dot + 1)) < _INKED_SHARE
    is_in_a_line = rows // _ROWS_IN_A_MARK % 2 == 1
    is_in_a_mark = (columns + 1) % _COLUMNS_IN_A_MARK > 0
    inked = dots[:, :, rows][..., columns] & is_in_a_line[:, None] & is_in_a_mark
    ink = rng.uniform(0, 0.2, (count, channels, 1, 1))
    pages = np.where(inked, ink, 1 - ink)
    missing = [axis for axis in "NC" if axis not in axes]
    return pages.transpose(["NCHW".index(axis) for axis in (*missing, *axes)]).reshape(shape)
