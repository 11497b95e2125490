"""Follow the values of small tensors, since exported models compute their shapes at run time."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from onnx import TensorProto, numpy_helper

from onnx_seam.graph.ops import (
    VIEWS,
)
from onnx_seam.graph.tensors import Array, Dim, TensorSpec, numpy_dtype
from onnx_seam.shapes.context import CANNOT_TELL, InferenceContext, TensorInfo, is_small

_EXACT = (TensorProto.INT64, TensorProto.INT32, TensorProto.BOOL)
_REAL = (TensorProto.FLOAT, TensorProto.DOUBLE)


def constant_fact(tensor: TensorProto) -> TensorInfo:
    spec = TensorSpec(tensor.data_type, tuple(tensor.dims))
    # A list of sizes can be long, as for a Split into hundreds of outputs.
    is_list = tensor.data_type in _EXACT and len(tensor.dims) == 1
    if tensor.data_type not in _EXACT + _REAL or tensor.data_location or not (is_list or is_small(spec)):
        return TensorInfo(spec, None, True)
    try:
        value = numpy_helper.to_array(tensor)
    except ValueError:
        return TensorInfo(spec, None, True)
    return TensorInfo(spec, value.astype(object) if tensor.data_type in _EXACT else value, True)


def propagate_data(site: InferenceContext, result: TensorSpec) -> Array | None:
    """Return the node's output, as far as it can be known."""
    rule = _RULES.get(site.op)
    if rule is None or result.dtype not in _EXACT + _REAL or not is_small(result):
        return None
    try:
        with np.errstate(all="raise"):
            value = np.asarray(
                rule(site, result), object if result.dtype in _EXACT else numpy_dtype(result.dtype)
            )
        limit = 2**31 if result.dtype == TensorProto.INT32 else 2**63
        overflows = any(isinstance(item, int) and not -limit <= item < limit for item in value.flat)
        return None if overflows else value.reshape(result.shape)  # type: ignore[arg-type]
    except CANNOT_TELL:
        return None


def _cast(site: InferenceContext, result: TensorSpec) -> Any:
    value = site.value(0)
    if value.dtype == object and result.dtype in (TensorProto.INT64, TensorProto.INT32):
        return np.frompyfunc(lambda item: int(item) if isinstance(item, int) else item, 1, 1)(value)
    if not site.operands[0].is_concrete:
        raise LookupError
    return value.astype(numpy_dtype(result.dtype)).astype(object)


def _gather(site: InferenceContext, _: TensorSpec) -> Any:
    if not site.operands[1].is_concrete:
        raise LookupError
    return np.take(site.value(0), site.value(1).astype(np.int64), site.attribute("axis", 0))


def _slice(site: InferenceContext, _: TensorSpec) -> Array:
    value = site.value(0)
    for axis, start, end, step in site.slices():
        if None in (start, end, step):
            raise LookupError
        value = np.take(value, np.arange(value.shape[axis])[start:end:step], axis)
    return value


def _arithmetic(
    exact: Callable[[InferenceContext, Any, Any], Dim], real: Any = None
) -> Callable[[InferenceContext, TensorSpec], Any]:
    def rule(site: InferenceContext, _: TensorSpec) -> Any:
        values = [site.value(position) for position in range(len(site.operands))]
        combine = np.frompyfunc(functools.partial(exact, site), 2, 1) if values[0].dtype == object else real
        return functools.reduce(combine, values)

    return rule


def _numbers_only(operation: Callable[[int, int], int]) -> Callable[[InferenceContext, Any, Any], Dim]:
    return lambda _, a, b: operation(a, b) if isinstance(a, int) and isinstance(b, int) else None


def _divide(site: InferenceContext, a: Dim, b: Dim) -> Dim:
    if isinstance(a, int) and isinstance(b, int):
        return abs(a) // abs(b) * (-1 if (a < 0) != (b < 0) else 1)
    return site.symbols.quotient([a], [b])


def _equal(_: InferenceContext, a: Dim, b: Dim) -> bool | None:
    numbers = [item for item in (a, b) if isinstance(item, int)]
    if len(numbers) == 2:
        return a == b
    return False if None not in (a, b) and numbers and numbers[0] < 0 else None


def _where(site: InferenceContext, _: TensorSpec) -> Any:
    if site.value(1).dtype != object:
        raise LookupError
    choose = np.frompyfunc(lambda flag, a, b: None if flag is None else a if flag else b, 3, 1)
    return choose(site.value(0), site.value(1), site.value(2))


def _filled(site: InferenceContext, result: TensorSpec) -> Any:
    filler = site.attribute("value")
    return np.full(result.shape, 0 if filler is None else numpy_helper.to_array(filler).item())


_RULES: dict[str, Callable[[InferenceContext, TensorSpec], Any]] = {
    **dict.fromkeys(VIEWS, lambda site, _: site.value(0)),
    "Shape": lambda site, _: site.shape(0)[site.attribute("start") : site.attribute("end")],
    "Size": lambda site, _: site.symbols.product(site.shape(0)),
    "ReduceProd": lambda site, _: site.symbols.product(site.value(0).flat),
    "Cast": _cast,
    "Slice": _slice,
    "Gather": _gather,
    "Concat": lambda site, _: np.concatenate(
        list(map(site.value, range(len(site.operands)))), site.attribute("axis")
    ),
    "Transpose": lambda site, _: np.transpose(site.value(0), site.attribute("perm")),
    "Expand": lambda site, result: np.broadcast_to(site.value(0), result.shape),  # type: ignore[arg-type]
    "ConstantOfShape": _filled,
    "Where": _where,
    "Equal": _arithmetic(_equal),
    "Add": _arithmetic(lambda site, a, b: site.symbols.total([a, b]), np.add),
    "Sub": _arithmetic(_numbers_only(lambda a, b: a - b), np.subtract),
    "Mul": _arithmetic(lambda site, a, b: site.symbols.product([a, b]), np.multiply),
    "Div": _arithmetic(_divide, np.divide),
    "Mod": _arithmetic(lambda _, a, b: a % b if a >= 0 and b > 0 else None),
    "Max": _arithmetic(_numbers_only(max)),
    "Min": _arithmetic(_numbers_only(min)),
    "Floor": lambda site, _: np.floor(site.value(0)),
    "Ceil": lambda site, _: np.ceil(site.value(0)),
}
