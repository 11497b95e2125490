"""Say why a file is not a model that can be read. A sound file of another kind is not damaged."""

from __future__ import annotations

import re
from pathlib import Path
from typing import NamedTuple

from onnx import ModelProto

from partitioner.common.errors import SeamError, SetupError
from partitioner.model.storage.wire import LENGTH_DELIMITED, MAX_DEPTH, Reader, WireError

_HEAD_BYTES = 256
_EXPORT = "Export the model to ONNX, and give the .onnx file."
_ORIGINAL = "Give the .onnx file that it was made from."


class _Format(NamedTuple):
    what: str
    start: bytes  # a pattern for the file's first bytes
    suffixes: tuple[str, ...]
    remedy: str


_FORMATS = (
    _Format("in onnxruntime's ORT format", rb"..\0\0ORTM", (".ort",), _ORIGINAL),
    _Format(
        "a TensorFlow Lite model",
        rb"..\0\0TFL3",
        (".tflite",),
        "Convert it to ONNX, as tf2onnx does, and give the .onnx file.",
    ),
    _Format(
        "a PyTorch file",
        rb"PK\x03\x04.*(\.pkl|/data/|/archive_format)|\x80\x02\x8a\x0al\xfc\x9cF",
        (".pt", ".pth", ".pt2"),
        "Export the model with torch.onnx.export, and give the .onnx file.",
    ),
    _Format(
        "a safetensors file, which holds weights but no graph", rb'.{4}\0{4}\{ *"', (".safetensors",), _EXPORT
    ),
    _Format("a GGUF model", rb"GGUF", (), _EXPORT),
    _Format("an ExecuTorch program", rb"..\0\0ET\d\d", (), _EXPORT),
    _Format("an HDF5 file, as Keras saves", rb"\x89HDF\r\n", (), _EXPORT),
    _Format("an OpenVINO model", rb"<\?xml[^>]*>\s*<net\b", (), _ORIGINAL),
    _Format("a NumPy array", rb"\x93NUMPY|PK\x03\x04.*\.npy", (), "Give samples with --inputs."),
    _Format("a Python pickle", rb"\x80[\x02\x03][c}\]]|\x80[\x04\x05]\x95", (), _EXPORT),
    _Format("an archive", rb"PK\x03\x04|\x1f\x8b\x08", (), "Unpack it, and give the .onnx file in it."),
)


def why_unreadable(path: Path, damage: SeamError) -> SeamError:
    """Return `damage`, unless there is a better explanation."""
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
        formats = [each for each in _FORMATS if re.match(each.start, head, re.DOTALL)]
        formats += [each for each in _FORMATS if path.suffix.lower() in each.suffixes]
        if formats:
            return SetupError(f"{path} is {formats[0].what}, not an ONNX model", formats[0].remedy)
        return too_deep(path) if _nests_too_deep(Reader(file), path.stat().st_size) else damage


def too_deep(what: object) -> SetupError:
    return SetupError(
        f"the messages in {what} nest more than {MAX_DEPTH} deep, which is protobuf's limit",
        "About 30 If, Loop or Scan bodies fit inside one another. Export it with fewer levels.",
    )


def _nests_too_deep(reader: Reader, size: int) -> bool:
    pending = [(ModelProto.DESCRIPTOR, 0, size, 0)]
    try:
        while pending:
            message, start, end, depth = pending.pop()
            if depth > MAX_DEPTH:
                return True
            for field in reader.fields(start, end):
                known = message.fields_by_number.get(field.number)
                if known and known.message_type and field.wire_type == LENGTH_DELIMITED:
                    pending.append((known.message_type, field.payload, field.end, depth + 1))
    except WireError:
        return False
    return False
