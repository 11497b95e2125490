"""Messages between processes keep their values, and run no code."""

import io
import json
import pickle
import struct

import ml_dtypes
import numpy as np
import pytest

from onnx_seam.workers import wire


def there_and_back(value):
    stream = io.BytesIO()
    wire.send(stream, value)
    stream.seek(0)
    return wire.receive(stream)


@pytest.mark.parametrize(
    "dtype", ["?", "u1", "i8", "f2", "f4", "c8", ml_dtypes.bfloat16, ml_dtypes.int4, object]
)
@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3), (400, 300)])
def test_an_array_keeps_its_type_shape_and_values(dtype, shape):
    numbers = np.arange(np.prod(shape, dtype=int)).reshape(shape) % 5
    array = np.asarray(numbers.astype(str) if dtype is object else numbers).astype(dtype).T
    got = there_and_back(array)
    assert (got.dtype, got.shape, got.tolist()) == (array.dtype, array.shape, array.tolist())
    assert got.flags.writeable


def test_sequences_maps_and_odd_names_survive():
    value = {"é \udc80\n": [{1: 0.5, -2: float("inf")}, None], "dict": b"\0", "array": {"bytes": 0}}
    assert there_and_back(value) == value


@pytest.mark.parametrize("data", [b"", b"seam", pickle.dumps(print) + bytes(20), b"Welcome to the board\n"])
def test_what_is_no_message_ends_the_stream(data):
    with pytest.raises(EOFError):
        wire.receive(io.BytesIO(data))


def test_bytes_never_become_objects():
    text = json.dumps([{"array": 0, "dtype": "object", "shape": [1]}, [8]]).encode()
    with pytest.raises(ValueError, match="OBJECT"):
        wire.receive(io.BytesIO(struct.pack("<4sQ", b"seam", len(text)) + text + bytes(8)))
