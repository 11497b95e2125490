"""Follow the values of small tensors, since exported models compute their shapes at run time."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from onnx import TensorProto, numpy_helper

from onnx_seam.graph.ops import VIEWS
from onnx_seam.graph.tensors import Array, Dim, TensorSpec, numpy_dtype
from onnx_seam.shapes.context import UNKNOWN_OPERAND_ERRORS, InferenceContext, TensorInfo, is_small

_SYMBOLIC_DTYPES = (TensorProto.INT64, TensorProto.INT32, TensorProto.BOOL)
_FLOAT_DTYPES = (TensorProto.FLOAT, TensorProto.DOUBLE)


def constant_info(tensor: TensorProto) -> TensorInfo:
    """Return a weight's type, with its value if that could be a shape, an axis or a scale."""
    spec = TensorSpec(tensor.data_type, tuple(tensor.dims))
    # A list of sizes can be long, as for a Split into hundreds of outputs.
    is_list = tensor.data_type in _SYMBOLIC_DTYPES and len(tensor.dims) == 1
    if (
        tensor.data_type not in _SYMBOLIC_DTYPES + _FLOAT_DTYPES
        or tensor.data_location
        or not (is_list or is_small(spec))
    ):
        return TensorInfo(spec, None, True)
    try:
        value = numpy_helper.to_array(tensor)
    except ValueError:
        return TensorInfo(spec, None, True)
    return TensorInfo(spec, value.astype(object) if tensor.data_type in _SYMBOLIC_DTYPES else value, True)


def propagate_data(ctx: InferenceContext, result: TensorSpec) -> Array | None:
    """Return the value of a node's output as far as it can be known, or None."""
    rule = _RULES.get(ctx.op)
    if rule is None or result.dtype not in _SYMBOLIC_DTYPES + _FLOAT_DTYPES or not is_small(result):
        return None
    try:
        with np.errstate(all="raise"):
            value = np.asarray(
                rule(ctx, result), object if result.dtype in _SYMBOLIC_DTYPES else numpy_dtype(result.dtype)
            )
        limit = 2**31 if result.dtype == TensorProto.INT32 else 2**63
        overflows = any(isinstance(item, int) and not -limit <= item < limit for item in value.flat)
        return None if overflows else value.reshape(result.shape)  # type: ignore[arg-type]
    except UNKNOWN_OPERAND_ERRORS:
        return None


def _cast(ctx: InferenceContext, result: TensorSpec) -> Any:
    """Compute a Cast. Symbols survive only a cast between integer types."""
    value = ctx.value(0)
    if value.dtype == object and result.dtype in (TensorProto.INT64, TensorProto.INT32):
        return np.frompyfunc(lambda item: int(item) if isinstance(item, int) else item, 1, 1)(value)
    if not ctx.operands[0].is_concrete:
        raise LookupError
    return value.astype(numpy_dtype(result.dtype)).astype(object)


def _gather(ctx: InferenceContext, _: TensorSpec) -> Any:
    if not ctx.operands[1].is_concrete:
        raise LookupError
    return np.take(ctx.value(0), ctx.value(1).astype(np.int64), ctx.attribute("axis", 0))


def _slice(ctx: InferenceContext, _: TensorSpec) -> Array:
    value = ctx.value(0)
    for axis, start, end, step in ctx.slices():
        if None in (start, end, step):
            raise LookupError
        value = np.take(value, np.arange(value.shape[axis])[start:end:step], axis)
    return value


def _arithmetic(
    symbolic: Callable[[InferenceContext, Any, Any], Dim], on_floats: Any = None
) -> Callable[[InferenceContext, TensorSpec], Any]:
    """Make an elementwise rule from one function for integers and symbols, and one for floats."""

    def rule(ctx: InferenceContext, _: TensorSpec) -> Any:
        values = [ctx.value(position) for position in range(len(ctx.operands))]
        combine = (
            np.frompyfunc(functools.partial(symbolic, ctx), 2, 1) if values[0].dtype == object else on_floats
        )
        return functools.reduce(combine, values)

    return rule


def _numbers_only(operation: Callable[[int, int], int]) -> Callable[[InferenceContext, Any, Any], Dim]:
    """Wrap an operation so that it gives None for a symbol or an unknown."""
    return lambda _, a, b: operation(a, b) if isinstance(a, int) and isinstance(b, int) else None


def _divide(ctx: InferenceContext, a: Dim, b: Dim) -> Dim:
    """Divide as ONNX does, rounding towards zero."""
    if isinstance(a, int) and isinstance(b, int):
        return abs(a) // abs(b) * (-1 if (a < 0) != (b < 0) else 1)
    return ctx.symbols.quotient([a], [b])


def _equal(_: InferenceContext, a: Dim, b: Dim) -> bool | None:
    """Compare two elements, if that can be decided. A symbol is a size, so it equals nothing negative."""
    numbers = [item for item in (a, b) if isinstance(item, int)]
    if len(numbers) == 2:
        return a == b
    return False if None not in (a, b) and numbers and numbers[0] < 0 else None


def _where(ctx: InferenceContext, _: TensorSpec) -> Any:
    if ctx.value(1).dtype != object:
        raise LookupError
    choose = np.frompyfunc(lambda flag, a, b: None if flag is None else a if flag else b, 3, 1)
    return choose(ctx.value(0), ctx.value(1), ctx.value(2))


def _constant_of_shape(ctx: InferenceContext, result: TensorSpec) -> Any:
    filler = ctx.attribute("value")
    return np.full(result.shape, 0 if filler is None else numpy_helper.to_array(filler).item())


_RULES: dict[str, Callable[[InferenceContext, TensorSpec], Any]] = {
    **dict.fromkeys(VIEWS, lambda ctx, _: ctx.value(0)),
    "Shape": lambda ctx, _: ctx.shape(0)[ctx.attribute("start") : ctx.attribute("end")],
    "Size": lambda ctx, _: ctx.symbols.product(ctx.shape(0)),
    "ReduceProd": lambda ctx, _: ctx.symbols.product(ctx.value(0).flat),
    "Cast": _cast,
    "Slice": _slice,
    "Gather": _gather,
    "Concat": lambda ctx, _: np.concatenate(
        list(map(ctx.value, range(len(ctx.operands)))), ctx.attribute("axis")
    ),
    "Transpose": lambda ctx, _: np.transpose(ctx.value(0), ctx.attribute("perm")),
    "Expand": lambda ctx, result: np.broadcast_to(ctx.value(0), result.shape),  # type: ignore[arg-type]
    "ConstantOfShape": _constant_of_shape,
    "Where": _where,
    "Equal": _arithmetic(_equal),
    "Add": _arithmetic(lambda ctx, a, b: ctx.symbols.total([a, b]), np.add),
    "Sub": _arithmetic(_numbers_only(lambda a, b: a - b), np.subtract),
    "Mul": _arithmetic(lambda ctx, a, b: ctx.symbols.product([a, b]), np.multiply),
    "Div": _arithmetic(_divide, np.divide),
    "Mod": _arithmetic(lambda _, a, b: a % b if a >= 0 and b > 0 else None),
    "Max": _arithmetic(_numbers_only(max)),
    "Min": _arithmetic(_numbers_only(min)),
    "Floor": lambda ctx, _: np.floor(ctx.value(0)),
    "Ceil": lambda ctx, _: np.ceil(ctx.value(0)),
}
