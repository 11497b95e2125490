"""The messages between a worker and its caller: JSON, followed by the raw bytes of any arrays.

Reading one runs no code, so a board that has been tampered with can give wrong values, but no more.
"""

from __future__ import annotations

import json
import os
import struct
from collections.abc import Callable, Mapping
from importlib import import_module
from typing import IO, Any

import numpy as np

_HEAD = struct.Struct("<4sQ")  # a mark, and the length of the JSON
_MARK = b"seam"
_CHUNK = 1 << 18


def send(stream: IO[bytes], value: object, on_progress: Callable[[], None] = lambda: None) -> None:
    """Write a value that is made of JSON's types, dicts with any keys, bytes, paths and arrays."""
    buffers: list[Any] = []
    text = json.dumps([_encoded(value, buffers), list(map(len, buffers))]).encode()
    for buffer in (_HEAD.pack(_MARK, len(text)) + text, *buffers):
        data = memoryview(buffer)
        for start in range(0, len(data), _CHUNK):
            stream.write(data[start : start + _CHUNK])
            on_progress()
    stream.flush()


def receive(stream: IO[bytes], on_progress: Callable[[], None] = lambda: None) -> Any:
    """Read a value, in which tuples have become lists and paths strings. Raise EOFError if there is none."""

    def read(size: int) -> bytearray:
        data = bytearray()
        while len(data) < size:
            if not (chunk := stream.read(min(size - len(data), _CHUNK))):
                raise EOFError
            data += chunk
            on_progress()
        return data

    mark, length = _HEAD.unpack(read(_HEAD.size))
    if mark != _MARK:
        raise EOFError
    tree, sizes = json.loads(read(length))
    return _decoded(tree, list(map(read, sizes)))


def _encoded(value: object, buffers: list[Any]) -> object:
    """Return a value in JSON's types. Each object in it says what it stands for."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, np.ndarray) and value.dtype.kind in "OSU":
        return {"strings": _encoded(value.ravel().tolist(), buffers), "shape": value.shape}
    if isinstance(value, np.ndarray):
        buffers.append(np.ascontiguousarray(value, value.dtype.newbyteorder("=")).reshape(-1).view(np.uint8))
        return {"array": len(buffers) - 1, "dtype": value.dtype.name, "shape": value.shape}
    if isinstance(value, (bytes, bytearray, memoryview)):
        buffers.append(value)
        return {"bytes": len(buffers) - 1}
    if isinstance(value, Mapping):
        return {"dict": _encoded(list(value.items()), buffers)}
    if isinstance(value, (list, tuple)):
        return [_encoded(item, buffers) for item in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _decoded(tree: Any, buffers: list[bytearray]) -> Any:
    if isinstance(tree, list):
        return [_decoded(item, buffers) for item in tree]
    if not isinstance(tree, dict):
        return tree
    if "dict" in tree:
        return dict(_decoded(tree["dict"], buffers))
    if "bytes" in tree:
        return bytes(buffers[tree["bytes"]])
    if "strings" in tree:
        return np.array(_decoded(tree["strings"], buffers), object).reshape(tree["shape"])
    if tree["dtype"] not in np.sctypeDict:
        import_module("ml_dtypes")  # it tells NumPy of bfloat16 and the like
    return np.frombuffer(buffers[tree["array"]], tree["dtype"]).reshape(tree["shape"])
