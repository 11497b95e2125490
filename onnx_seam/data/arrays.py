"""Single values: read and write them as .npy, .npz and .pb files, and check them against their types.

Nothing is ever read through pickle.
"""

from __future__ import annotations

import base64
import contextlib
import io
import math
import tokenize
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import numpy_helper

from onnx_seam.graph.storage.wire import WireError, WireReader
from onnx_seam.graph.tensors import Array, TensorSpec, Value, is_float, numpy_dtype
from onnx_seam.util.errors import SeamError
from onnx_seam.util.messages import quoted
from onnx_seam.util.notation import format_shape, format_size

MAX_SAMPLE_BYTES = 2**32
_PARSE_ERRORS = (
    *(ValueError, TypeError, KeyError, EOFError, SyntaxError, RecursionError, NotImplementedError),
    *(DecodeError, zipfile.BadZipFile, zlib.error, tokenize.TokenError),
)


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn whatever a missing or damaged file raises into a SeamError that names it."""
    try:
        yield
    except OSError as error:
        raise SeamError(f"cannot read {path}: {error.strerror or error}", "Check the path.") from error
    except _PARSE_ERRORS as error:
        raise SeamError(
            f"cannot read {path}: {error}", "Save it again, with plain numeric or text arrays."
        ) from error


def check_size(size: int) -> None:
    """Raise ValueError, for `reading` to report, if a sample of this many bytes is over the limit."""
    if size > MAX_SAMPLE_BYTES:
        raise ValueError(
            f"it holds {format_size(size)}, over the limit of {format_size(MAX_SAMPLE_BYTES)} a sample"
        )


def _read_array(file: IO[bytes], size: int) -> Array:
    """Read .npy data of `size` bytes, after checking that its header is safe to act on."""
    check_size(size)
    version = np.lib.format.read_magic(file)
    read_header = (
        np.lib.format.read_array_header_1_0 if version == (1, 0) else np.lib.format.read_array_header_2_0
    )
    shape, _, dtype = read_header(file)
    if dtype.hasobject:
        raise ValueError("it holds pickled objects, which are never loaded")
    if math.prod(shape) * dtype.itemsize > size:
        raise ValueError(f"it claims the shape {list(shape)}, but has only {size} bytes")
    file.seek(0)
    return np.lib.format.read_array(file, allow_pickle=False)


def read_npy(path: Path) -> Array:
    with reading(path), path.open("rb") as file:
        return _read_array(file, path.stat().st_size)


def read_npz(path: Path) -> dict[str, Array]:
    with reading(path), zipfile.ZipFile(path) as archive:
        check_size(sum(entry.file_size for entry in archive.infolist()))
        arrays = {}
        for entry in archive.infolist():
            with archive.open(entry) as file:
                arrays[entry.filename.removesuffix(".npy")] = _read_array(file, entry.file_size)
        return arrays


def restore_dtype(array: Array, dtype: int) -> Array:
    """Undo what .npy files do to strings, to byte order and to the types that NumPy lacks."""
    if array.dtype.kind in "US":
        return (np.char.decode(array, "utf-8") if array.dtype.kind == "S" else array).astype(object)
    is_bare_bytes = array.dtype.name.startswith("void") and array.dtype.names is None
    if is_bare_bytes and array.itemsize == numpy_dtype(dtype).itemsize:
        return array.view(numpy_dtype(dtype))
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def from_polygraphy(item: Any) -> Any:
    """Decode an array of Polygraphy's JSON. Plain numbers and lists pass through."""
    while isinstance(item, dict) and "values" in item:
        item = item["values"]
    if not isinstance(item, dict):
        return item
    data = base64.b64decode(item["array"])
    return _read_array(io.BytesIO(data), len(data))


def read_pb(path: Path, spec: TensorSpec) -> Value:
    """Read a value of ONNX's test data. The file does not say what kind it is, so `spec` does."""
    with reading(path):
        check_size(path.stat().st_size)
        data = path.read_bytes()
        if spec.kind == "sequence":
            return _with_text_keys(numpy_helper.to_list(onnx.SequenceProto.FromString(data)))
        if spec.kind == "optional":
            return numpy_helper.to_optional(onnx.OptionalProto.FromString(data))
        if spec.kind == "map":
            return _with_text_keys(numpy_helper.to_dict(onnx.MapProto.FromString(data)))
        tensor = onnx.TensorProto.FromString(data)
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            raise ValueError("it refers to external data")
        return numpy_helper.to_array(tensor)


def _with_text_keys(value: Value) -> Value:
    """Give maps the str keys and plain values that runtimes use."""
    if isinstance(value, dict):
        return {key.decode() if isinstance(key, bytes) else key: item.item() for key, item in value.items()}
    return list(map(_with_text_keys, value)) if isinstance(value, list) else value


def write_pb(path: Path, name: str, value: Value, spec: TensorSpec) -> None:
    """Write a value in the format of ONNX's test data."""
    message: Any
    if spec.kind == "optional" or value is None:
        message = numpy_helper.from_optional(value, name)
    elif isinstance(value, list):
        items = [_with_array_values(item) if isinstance(item, dict) else item for item in value]
        message = numpy_helper.from_list(items, name)
    elif isinstance(value, dict):
        message = numpy_helper.from_dict(_with_array_values(value), name)
    else:
        message = numpy_helper.from_array(value, name)
    path.write_bytes(message.SerializeToString())


def _with_array_values(mapping: dict[Any, Any]) -> dict[Any, Array]:
    return {key: np.asarray(value) for key, value in mapping.items()}


def name_in_pb(path: Path) -> str:
    """Return the name that a tensor of test data carries, if it is a tensor and has one."""
    with reading(path), path.open("rb") as file:
        reader = WireReader(file)
        names = [field for field in reader.fields(0, path.stat().st_size) if field.number == 8]
        return reader.read(names[-1].payload, names[-1].end - names[-1].payload).decode() if names else ""


def is_tensor_pb(path: Path) -> bool:
    """Tell a tensor from other protobuf files, such as a TensorFlow graph, by its data type field."""
    with reading(path), path.open("rb") as file:
        try:
            fields = WireReader(file).fields(0, path.stat().st_size)
            return any((field.number, field.wire_type) == (2, 0) for field in fields)
        except WireError:
            return False


def conform(value: Any, spec: TensorSpec, what: str) -> Value:
    """Check a value against its type. Python numbers and lists are converted; arrays never are."""
    return map_tensors(value, spec, what, _conform_tensor)


def map_tensors(
    value: Any,
    spec: TensorSpec,
    what: str,
    change: Callable[[Any, TensorSpec, str], Array],
    otherwise: Callable[[Any], Value] = lambda value: value,
) -> Value:
    """Apply `change` to the tensors in a value, inside any sequences and optionals.

    A map, an untyped value and an empty optional get `otherwise`. `what` names the value in errors.
    """
    if spec.kind == "map" or not spec.is_typed or (value is None and spec.kind == "optional"):
        return otherwise(value)
    if spec.inner is None:
        return change(value, spec, what)
    if spec.kind == "optional":
        return map_tensors(value, spec.inner, what, change, otherwise)
    if not isinstance(value, Iterable) or getattr(value, "ndim", None) == 0:
        raise SeamError(f"{what} is not a sequence", f"Give a list, for {spec}.")
    return [map_tensors(item, spec.inner, what, change, otherwise) for item in value]


def as_array(value: Any, spec: TensorSpec, what: str) -> Array:
    """Convert to an array without casting it to the spec's dtype. `what` names the value in errors."""
    try:
        return restore_dtype(np.asarray(value), spec.dtype)
    except ValueError as error:
        raise SeamError(f"{what} is not an array: {error}", f"Give {spec}.") from error


def is_python_value(value: Any) -> bool:
    """Tell whether a value is Python's own, and so has no dtype that the user chose."""
    return isinstance(value, list | tuple | int | float)


def mismatch_error(array: Array, spec: TensorSpec, what: str, remedy: str) -> SeamError:
    """Make the error for an array whose dtype or shape is not that of `spec`."""
    given = f"records of {quoted(array.dtype.names)} " if array.dtype.names else array.dtype.name
    return SeamError(f"{what}: expected {spec}, given {given}{format_shape(array.shape)}", remedy)


def _conform_tensor(value: Any, spec: TensorSpec, what: str) -> Array:
    array, dtype = as_array(value, spec, what), numpy_dtype(spec.dtype)
    if is_python_value(value) and array.dtype.kind in "biuf" and dtype.kind != "O":
        converted = array.astype(dtype)
        array = converted if is_float(spec.dtype) or np.array_equal(converted, array) else array
    if array.dtype != dtype:
        raise mismatch_error(array, spec, what, f"Convert it with .astype({dtype.name!r}).")
    if not spec.accepts(array.shape):
        raise mismatch_error(array, spec, what, "Give it that shape.")
    return array
