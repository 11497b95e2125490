"""Bare bytes, as `tofile` writes them. The dtype is the input's, and the length gives the shape."""

from __future__ import annotations

import math
from pathlib import Path

import numpy as np
from onnx import TensorProto, numpy_helper

from partitioner.common.errors import SeamError
from partitioner.inputs import arrays
from partitioner.inputs.intake import Intake, Taken
from partitioner.model.tensors import Array, TensorSpec, raw_bytes

_USE_NPY = "save an .npy file, which states its dtype and shape"


def looks_right(path: Path, intake: Intake) -> bool:
    size = path.stat().st_size
    specs = (intake.likely[name] for name in intake.required)
    return any(_can_be_raw(spec) and _shape_for(spec, size) is not None for spec in specs)


def read(path: Path, name: str, intake: Intake) -> Array:
    spec = intake.likely[name]
    if not _can_be_raw(spec):
        raise SeamError(
            f"{path} is raw bytes, whose length does not settle the shape of {name!r}, which is {spec}",
            f"Fix all but one of its sizes with --shape or --dim, or {_USE_NPY}.",
        )
    with arrays.reading(path):
        arrays.check_size(path.stat().st_size)
        data = path.read_bytes()
        if data.startswith(np.lib.format.MAGIC_PREFIX):  # its header would pass for values
            return arrays.read_npy(path)
        shape = _shape_for(spec, len(data))
        # A file of twice the length may hold two samples or a wider dtype, so it is not read as a stack.
        if shape is None:
            least = raw_bytes(spec.dtype, _fixed_count(spec))
            raise SeamError(
                f"{path} has {len(data)} bytes, but {name!r} is {spec}, "
                f"which takes {'' if spec.is_static else 'a multiple of '}{least}",
                f"Save one sample a file, in that dtype and little-endian, or {_USE_NPY}.",
            )
        if spec.dtype == TensorProto.BOOL and data.translate(None, b"\0\1"):
            raise ValueError("it holds bytes other than 0 and 1, which do not fit bool")
        intake.note(Taken.RAW, f"{name!r}, as {spec}")
        return numpy_helper.to_array(TensorProto(data_type=spec.dtype, dims=shape, raw_data=data))


def _can_be_raw(spec: TensorSpec) -> bool:
    if spec.shape is None or spec.dtype in (TensorProto.UNDEFINED, TensorProto.STRING):
        return False
    return sum(not isinstance(size, int) for size in spec.shape) <= 1


def _fixed_count(spec: TensorSpec) -> int:
    return math.prod(size for size in spec.shape or () if isinstance(size, int))


def _shape_for(spec: TensorSpec, length: int) -> list[int] | None:
    bits_a_step = raw_bytes(spec.dtype, 8 * _fixed_count(spec))
    open_size = max(1, 8 * length // max(1, bits_a_step))
    shape = [size if isinstance(size, int) else open_size for size in spec.shape or ()]
    return shape if raw_bytes(spec.dtype, math.prod(shape)) == length else None
