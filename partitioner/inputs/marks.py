"""A picture with edges and plain ground in it, for a model that finds nothing in noise."""

from __future__ import annotations

import numpy as np

from partitioner.model.tensors import Array

_ROWS_IN_A_MARK, _COLUMNS_IN_A_MARK = 5, 4  # the last column is the gap before the next
_INKED_SHARE = 0.55
_SIDE_PER_DOT = 48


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
