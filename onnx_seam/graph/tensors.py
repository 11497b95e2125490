"""Data types, the type of a value that flows through a graph, and casts between compatible types."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import numpy.typing as npt
from onnx import TensorProto, TypeProto, helper

from onnx_seam.util.errors import SeamError
from onnx_seam.util.messages import did_you_mean
from onnx_seam.util.notation import format_shape

Array = npt.NDArray[Any]
Value = Any
"""An array, a list of values (sequence), a dict (map) or None (empty optional)."""
Values = dict[str, Value]
Fetch = Callable[[str], Value]  # gives any tensor of a graph, on the sample in hand
Dim = int | str | None
Shape = tuple[Dim, ...]
_ONNX_NAMES = {number: name.lower() for name, number in TensorProto.DataType.items() if number}
_NUMPY_NAMES = _ONNX_NAMES | {TensorProto.FLOAT: "float32", TensorProto.DOUBLE: "float64"}
_DTYPES_BY_NAME = {name: number for names in (_ONNX_NAMES, _NUMPY_NAMES) for number, name in names.items()}
_PACKED_BITS = {"int4": 4, "uint4": 4, "float4e2m1": 4, "int2": 2, "uint2": 2}
_PACKED_BITS |= {"float6e2m3": 6, "float6e3m2": 6}
HALF_TYPES = (TensorProto.FLOAT16, TensorProto.BFLOAT16)
FLOAT16_MAX = float(np.finfo(np.float16).max)
_CASTABLE_FLOATS = ("float32", "float64", "float16", "bfloat16")
_ID_TYPES = (TensorProto.INT64, TensorProto.INT32, TensorProto.UINT32)


def dtype_name(dtype: int) -> str:
    """Return an ONNX data type's name as NumPy spells it, such as `float32`."""
    return _NUMPY_NAMES.get(dtype, "unknown")


def parse_dtype(name: str) -> int:
    """Return the ONNX data type for a name in NumPy's or ONNX's spelling."""
    number = _DTYPES_BY_NAME.get(name.strip().lower())
    if number is None:
        known = ", ".join(_NUMPY_NAMES.values())
        raise SeamError(f"unknown dtype {name!r}", f"{did_you_mean(name, _DTYPES_BY_NAME)}Dtypes: {known}.")
    return int(number)


@lru_cache
def numpy_dtype(dtype: int) -> np.dtype[Any]:
    if dtype not in _ONNX_NAMES:
        raise SeamError(
            f"unknown ONNX data type number {dtype}",
            "The model is damaged, or newer than the installed onnx package: pip install -U onnx",
        )
    return helper.tensor_dtype_to_np_dtype(dtype)


def array_dtype(array: Array) -> int:
    """Return the ONNX data type of an array."""
    return _onnx_dtype(array.dtype)


def dtype_of(value: Value) -> int:
    """Return a tensor's data type, and 0 for any other value."""
    return array_dtype(value) if isinstance(value, np.ndarray) else 0


@lru_cache
def _onnx_dtype(dtype: np.dtype[Any]) -> int:
    return int(TensorProto.STRING if dtype.kind in "OUS" else helper.np_dtype_to_tensor_dtype(dtype))


def is_float(dtype: int) -> bool:
    return dtype_name(dtype).startswith(("float", "bfloat", "complex"))


def is_integer(dtype: int) -> bool:
    return dtype_name(dtype).startswith(("int", "uint"))


def float_limits(dtype: int) -> Any:
    """Return a float type's `min`, `max` and `eps`, also if NumPy lacks it."""
    return ml_dtypes.finfo(numpy_dtype(dtype))  # type: ignore[no-untyped-call]


def needs_ml_dtypes(dtype: int) -> bool:
    """Tell whether NumPy itself lacks the type."""
    return dtype >= TensorProto.BFLOAT16


def raw_bytes(dtype: int, count: int) -> int:
    """Return the size of `count` elements as ONNX packs them. A string counts as a pointer."""
    bits = _PACKED_BITS.get(dtype_name(dtype)) or numpy_dtype(dtype).itemsize * 8
    return (count * bits + 7) // 8


def bytes_of(values: Iterable[Value]) -> int:
    """Return the memory that the arrays among some values take."""
    return sum(getattr(value, "nbytes", 0) for value in values)


def stored_bytes(tensor: TensorProto) -> int:
    """Return the size of a tensor's data, wherever that lies."""
    if tensor.data_type == TensorProto.STRING:
        return sum(map(len, tensor.string_data))
    return raw_bytes(tensor.data_type, math.prod(tensor.dims))


class TensorSpec(NamedTuple):
    """The type of a value. `dtype` 0 is unknown, and so is the rank when `shape` is None.

    A sequence, optional or map has its element's type in `inner`; a map's `dtype` is its keys'.
    """

    dtype: int = 0
    shape: Shape | None = None
    kind: str = "tensor"
    inner: TensorSpec | None = None

    @classmethod
    def from_proto(cls, proto: TypeProto) -> TensorSpec:
        field = proto.WhichOneof("value")
        if field is None:
            return cls()
        kind, body = field.removesuffix("_type"), getattr(proto, field)
        if kind == "map":
            return cls(body.key_type, None, kind, cls.from_proto(body.value_type))
        if kind in ("sequence", "optional"):
            return cls(0, None, kind, cls.from_proto(body.elem_type))
        if kind == "opaque":
            return cls(0, None, kind)
        shape = tuple(map(_read_dim, body.shape.dim)) if body.HasField("shape") else None
        return cls(body.elem_type, shape, kind)

    def to_proto(self) -> TypeProto:
        proto = TypeProto()
        body = getattr(proto, f"{self.kind}_type")
        body.SetInParent()
        if self.dtype:
            setattr(body, "key_type" if self.kind == "map" else "elem_type", self.dtype)
        if self.inner is not None:
            (body.value_type if self.kind == "map" else body.elem_type).CopyFrom(self.inner.to_proto())
        elif self.shape is not None:
            body.shape.SetInParent()
            for size in self.shape:
                dim = body.shape.dim.add()
                if size is not None:
                    setattr(dim, "dim_param" if isinstance(size, str) else "dim_value", size)
        return proto

    @property
    def leaf(self) -> TensorSpec:
        """The tensor type inside any sequences, optionals and maps."""
        return self if self.inner is None else self.inner.leaf

    @property
    def is_typed(self) -> bool:
        """Whether the element type is known."""
        return (self.dtype != 0 or self.kind == "opaque") if self.inner is None else self.inner.is_typed

    @property
    def is_static(self) -> bool:
        """Whether the rank and every size are fixed."""
        return self.shape is not None and all(isinstance(size, int) for size in self.shape)

    def map_dims(self, change: Callable[[Dim], Dim]) -> TensorSpec:
        """Return the type with `change` applied to each dimension, inside any container too."""
        if self.inner is not None:
            return self._replace(inner=self.inner.map_dims(change))
        if self.shape is None:
            return self
        return TensorSpec(self.dtype, tuple(map(change, self.shape)), self.kind)

    def without_shape(self) -> TensorSpec:
        return self._replace(shape=None, inner=self.inner and self.inner.without_shape())

    def accepts(self, shape: Shape) -> bool:
        """Tell whether a tensor of this shape fits the declared one."""
        if self.shape is None:
            return True
        if len(shape) != len(self.shape):
            return False
        # A plain loop is quickest, and a chain asks this of every input for every token.
        for axis, size in enumerate(self.shape):
            if isinstance(size, int) and shape[axis] != size:
                return False
        return True

    def type_name(self) -> str:
        """Spell the type without its shape, such as `sequence(float32)`."""
        own = dtype_name(self.dtype)
        if self.inner is None:
            return own
        return f"{self.kind}({own + ',' if self.kind == 'map' else ''}{self.inner.type_name()})"

    def onnx_type(self) -> str:
        """Spell the type as onnxruntime does, such as `seq(tensor(float))`."""
        own = _ONNX_NAMES.get(self.dtype, "undefined")
        inside = own if self.inner is None else f"{own + ',' if self.dtype else ''}{self.inner.onnx_type()}"
        return f"{'seq' if self.kind == 'sequence' else self.kind}({inside})"

    @classmethod
    def from_text(cls, text: str) -> TensorSpec:
        """Read either spelling of a type."""
        kind, _, inside = text.removesuffix(")").partition("(") if "(" in text else ("tensor", "", text)
        if kind == "map":
            key, _, inside = inside.partition(",")
            return cls(_DTYPES_BY_NAME[key], None, kind, cls.from_text(inside))
        if kind in ("seq", "sequence", "optional"):
            return cls(0, None, "sequence" if kind == "seq" else kind, cls.from_text(inside))
        return cls(_DTYPES_BY_NAME.get(inside.lower(), 0), None, kind)

    def __str__(self) -> str:
        return self.type_name() + (format_shape(self.shape) if self.inner is None else "")


Specs = Mapping[str, TensorSpec]


def min_bytes(spec: TensorSpec) -> int:
    """Return a tensor's size with each dynamic dimension at 1."""
    leaf = spec.leaf
    fixed_sizes = (size for size in leaf.shape or () if isinstance(size, int))
    return raw_bytes(leaf.dtype, math.prod(fixed_sizes)) if leaf.dtype else 0


def may_be_same_shape(first: Shape | None, second: Shape | None) -> bool:
    """Tell whether some tensor could have both shapes."""
    if first is None or second is None:
        return True
    return len(first) == len(second) and all(
        a == b for a, b in zip(first, second, strict=True) if isinstance(a, int) and isinstance(b, int)
    )


def fill_unknown_dims(spec: TensorSpec, other: TensorSpec) -> TensorSpec:
    """Fill in the unknown sizes of `spec` from another type of the same rank."""
    if spec.shape is None or other.shape is None or len(spec.shape) != len(other.shape):
        return spec
    pairs = zip(spec.shape, other.shape, strict=True)
    return spec._replace(shape=tuple(fallback if size is None else size for size, fallback in pairs))


def spec_of_array(array: Array) -> TensorSpec:
    return TensorSpec(array_dtype(array), array.shape)


def common_spec(first: TensorSpec, second: TensorSpec) -> TensorSpec:
    """Return the narrowest type that covers both."""
    if first.kind != second.kind:
        return (second if second.kind == "optional" or not first.is_typed else first).without_shape()
    if first.inner is not None and second.inner is not None:
        return first._replace(inner=common_spec(first.inner, second.inner))
    shape = None
    if first.shape is not None and second.shape is not None and len(first.shape) == len(second.shape):
        shape = tuple(a if a == b else None for a, b in zip(first.shape, second.shape, strict=True))
    return TensorSpec(first.dtype or second.dtype, shape, first.kind)


def _read_dim(dim: Any) -> Dim:
    """Return a declared dimension, or None for any of the ways in which exporters write "unknown"."""
    if dim.HasField("dim_value"):
        return int(dim.dim_value) if dim.dim_value >= 0 else None
    return None if dim.dim_param in ("", "?", "-1", "None") else str(dim.dim_param)


def half_type_in_cast(value: Value, dtype: int) -> int:
    """Return the half type involved if `value` must be cast to become `dtype`, and otherwise 0."""
    own = dtype_of(value)
    return 0 if own == dtype else _half_in_cast(own, dtype)


def _half_in_cast(*dtypes: int) -> int:
    """Return the half type among these, if they are all ordinary floats; and otherwise 0."""
    if not all(dtype_name(dtype) in _CASTABLE_FLOATS for dtype in dtypes):
        return 0
    return max((dtype for dtype in dtypes if dtype in HALF_TYPES), default=0)


def is_castable(given: int, wanted: int) -> bool:
    """Tell whether `cast_if_compatible` casts from the one type to the other."""
    return (given in _ID_TYPES and wanted in _ID_TYPES) or bool(_half_in_cast(given, wanted))


def cast_if_compatible(value: Value, dtype: int) -> Value:
    """Cast to or from half precision, and between the integer types of ids, where the values fit."""
    if (own := dtype_of(value)) == dtype:
        return value
    if own in _ID_TYPES and dtype in _ID_TYPES:
        converted = value.astype(numpy_dtype(dtype), copy=False)
        return converted if converted is value or np.array_equal(converted, value) else value
    if not half_type_in_cast(value, dtype):
        return value
    with np.errstate(over="ignore"):
        return value.astype(numpy_dtype(dtype))


def cast_feeds(values: Values, specs: Mapping[str, TensorSpec]) -> Values:
    """Return the values that `specs` names, each cast to its dtype where that is compatible."""
    return {
        name: cast_if_compatible(values[name], spec.dtype) for name, spec in specs.items() if name in values
    }
