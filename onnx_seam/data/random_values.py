"""Generate one input's values, to suit its role."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from onnx import TensorProto

from onnx_seam.data.dimensions import VARIANTS, Dimensions, Shapes
from onnx_seam.data.images import transpose_images
from onnx_seam.data.roles import InputRole
from onnx_seam.graph.tensors import Array, TensorSpec, Value, dtype_name, is_float, numpy_dtype
from onnx_seam.util.errors import SeamError

# From values that exercise a model most to values that nearly any model accepts.
STYLES = ("varied", "plain", "small", "ones", "zeros")
_WORDS = np.array(["seam", "part", "the model", "caf\u00e9", "A", "42", "split here", "\u4e2d\u6587"], object)
_MAX_KEYS = 256
_NARROW_INTEGERS = {"uint8": (0, 256), "int8": (-128, 128), "uint4": (0, 16), "int4": (-8, 8)}
_NARROW_INTEGERS |= {"uint2": (0, 4), "int2": (-2, 2)}
_GLYPH_ROWS, _GLYPH_COLUMNS = 5, 4  # the last column is the gap before the next
_INKED_SHARE = 0.55
_SIDE_PER_DOT = 48


class FillContext(NamedTuple):
    """Everything that decides one input of one sample."""

    name: str
    role: InputRole
    dimensions: Dimensions
    shapes: Shapes
    style: str  # one of STYLES
    number: int  # of the sample
    rng: np.random.Generator
    bounds: tuple[Any, Any] | None  # from --range
    value: Array | None  # from --value
    image_axes: str  # such as NCHW, if it is to be a text-like image


def random_value(spec: TensorSpec, context: FillContext) -> Value:
    """Generate a value of any type: a tensor, a sequence, a map or an optional."""
    if spec.inner is None:
        return _random_tensor(spec, context)
    if spec.kind == "sequence":
        return [random_value(spec.inner, context) for _ in range(2 + context.number % 2)]
    if spec.kind == "map":
        unknown = _WORDS[:3].tolist() if spec.dtype == TensorProto.STRING else [0, 1, 2]
        keys = context.role.categories.get(None, unknown)[:_MAX_KEYS]
        for_values = context._replace(role=replace(context.role, categories={}))
        return {key: random_value(spec.inner, for_values).flat[0] for key in keys}
    return random_value(spec.inner, context)


def _random_tensor(spec: TensorSpec, context: FillContext) -> Array:
    """Generate a tensor: from `--value` or `--range` if given, and otherwise by its dtype and role."""
    name, shape, rng = context.name, context.shapes[context.name], context.rng
    if spec.kind != "tensor" or not spec.dtype:
        raise SeamError(f"cannot generate the input {name!r}, of type {spec.onnx_type()}", "Give --inputs.")
    dtype, role = numpy_dtype(spec.dtype), context.role
    values: Any
    if context.value is not None:
        values = context.value
    elif spec.dtype == TensorProto.STRING:
        values = rng.choice(_WORDS, shape)
    elif context.image_axes:
        dark, light = context.bounds or _pixel_range(spec.dtype)
        values = dark + (light - dark) * _text_like_images(context.image_axes, shape, rng)
    elif context.bounds is not None:
        values = (
            rng.uniform(*context.bounds, shape)
            if is_float(spec.dtype)
            else rng.integers(*context.bounds, shape, endpoint=True)
        )
    elif role.kind == "mask" and context.style not in ("ones", "zeros"):
        values = np.where(_random_mask(context), *role.attend_and_ignore())
    elif is_float(spec.dtype):
        values = _random_floats(role, context)
    elif spec.dtype == TensorProto.BOOL:
        values = _random_booleans(context)
    else:
        values = _random_integers(spec.dtype, context)
    array = np.array(np.broadcast_to(values, shape), order="C").astype(dtype, copy=False)
    if context.value is None and context.bounds is None and context.style in ("varied", "plain"):
        _put_categories(array, context)
    return array


def _pixel_range(dtype: int) -> tuple[int, int]:
    """Return the values of a black and of a white pixel in this dtype."""
    low, beyond = _NARROW_INTEGERS.get(dtype_name(dtype), (0, 256))
    return (-1, 1) if is_float(dtype) else (low, beyond - 1)


def _put_categories(array: Array, context: FillContext) -> None:
    """Overwrite the columns that an encoder reads with values that it knows.

    An encoder of a single column overrules one of them all.
    """
    for column, known in sorted(context.role.categories.items(), key=lambda item: item[0] is not None):
        if known and (column is None or (array.shape and -array.shape[-1] <= column < array.shape[-1])):
            cells = array if column is None else array[..., column]
            cells[...] = np.array(known, object if array.dtype == object else None)[
                context.rng.integers(len(known), size=cells.shape)
            ]


def _random_integers(dtype: int, context: FillContext) -> Any:
    """Return integers that suit the input's role, as an array or a scalar that broadcasts to its shape."""
    role, shape, rng = context.role, context.shapes[context.name], context.rng
    if count := role.count:
        dimensions, shapes = context.dimensions, context.shapes
        past = dimensions.past_length(shapes, context.number)
        values = count.value(past, dimensions.new_length(shapes)) + (
            np.arange(shape[-1]) if count.is_per_token else 0
        )
        return values % role.limit if role.limit and count.is_per_token else values
    if context.style in ("ones", "zeros"):
        return int(context.style == "ones")
    if role.kind == "length":
        longest = context.dimensions.sequence_length(context.name, context.shapes)
        lengths = np.asarray(
            rng.integers((longest + 1) // 2 if context.style == "varied" else longest, longest + 1, shape)
        )
        lengths.flat[:1] = longest
        return lengths
    if role.kind == "position" and shape:
        positions = context.dimensions.past_length(context.shapes, context.number) + np.arange(shape[-1])
        return positions % role.limit if role.limit else positions
    if role.kind == "choice":
        first = role.compared[0]
        # The last choice takes the other side of the comparisons.
        other = first // 2 if first > 1 else first + 1
        choices = [*role.compared, other] if context.style == "varied" else role.compared
        return (
            rng.choice(choices, shape)
            if math.prod(shape) > 1
            else choices[context.number % VARIANTS % len(choices)]
        )
    if role.kind in ("count", "positive"):
        return rng.integers(2, 5, shape) if context.style != "small" else 2
    if context.style == "small" or (role.kind == "index" and not role.limit):
        return rng.integers(0, min(2, role.limit or 2), shape)
    low, high = _NARROW_INTEGERS.get(dtype_name(dtype), (0, role.limit or 10))
    values = np.asarray(rng.integers(0 if role.limit else low, min(high, role.limit or high), shape))
    # Tokens that the model looks for, such as end-of-sequence, go at the end of each row.
    special_tokens = [token for token in role.compared if 0 <= token < (role.limit or 0)][:2]
    if special_tokens and shape and shape[-1] > 2 * len(special_tokens):
        values[..., -len(special_tokens) :] = special_tokens
    return values


def _random_floats(role: InputRole, context: FillContext) -> Array:
    """Return floats that suit the input's role: mostly, normally distributed noise."""
    shape, rng = context.shapes[context.name], context.rng
    if context.style not in ("varied", "plain"):
        return np.asarray(rng.uniform(0.05, 0.95, shape))
    if role.kind == "positive":
        return np.asarray(rng.uniform(0.6, 1.2, shape))
    # A shifted mean sends a test such as "is the sum positive?" down both branches.
    mean = (0.0, 0.6, -0.6)[context.number % VARIANTS] if role.may_branch else 0.0
    return np.asarray(rng.normal(mean, 1, shape) * (0.1 if role.kind == "embedding" else 1))


def _random_booleans(context: FillContext) -> Any:
    shape = context.shapes[context.name]
    if context.style != "varied":
        return context.style in ("plain", "ones")
    return context.rng.random(shape) < 0.5 if math.prod(shape) > 1 else context.number % 2 == 0


def _random_mask(context: FillContext) -> Array:
    """Return true for tokens, with rows padded at their ends. Some row of some sample is full."""
    shape = context.shapes[context.name]
    # Where the sum of a mask is the end of the cache, padding would have the new tokens overwrite the past.
    ends_the_cache = (
        context.role.gives_cache_length and context.dimensions.past_length(context.shapes, context.number) > 0
    )
    if not shape or context.style == "plain" or ends_the_cache:
        return np.ones(shape, bool)
    lengths = context.rng.integers((shape[-1] + 1) // 2, max(shape[-1], 2), (*shape[:-1], 1))
    if lengths.size > 1 or context.number % VARIANTS == 1:
        lengths.flat[:1] = shape[-1]
    return np.asarray(np.arange(shape[-1]) < lengths)


def _text_like_images(axes: str, shape: tuple[int, ...], rng: np.random.Generator) -> Array:
    """Return images from 0 to 1, of lines of dark glyphs on a plain ground. `axes` is such as NCHW."""
    sizes = dict(zip(axes, shape, strict=True))
    count, channels, height, width = (sizes.get(axis, 1) for axis in "NCHW")
    dot = max(1, min(height, width) // _SIDE_PER_DOT)
    rows, columns = np.arange(height) // dot, np.arange(width) // dot
    dots = rng.random((count, 1, height // dot + 1, width // dot + 1)) < _INKED_SHARE
    is_in_a_line = rows // _GLYPH_ROWS % 2 == 1
    is_in_a_glyph = (columns + 1) % _GLYPH_COLUMNS > 0
    inked = dots[:, :, rows][..., columns] & is_in_a_line[:, None] & is_in_a_glyph
    ink = rng.uniform(0, 0.2, (count, channels, 1, 1))
    images = np.where(inked, ink, 1 - ink)
    return transpose_images(images, "NCHW", axes)
